"""Scratch types for the shared-memory buffers that suit a box and a launch configuration."""

from __future__ import annotations

from typing import Any

from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.gpu.buffers import AliasedTmaBuffers, TmaBuffers
from pallas_kernels.gpu.device_info import SWIZZLE_ROWS
from pallas_kernels.gpu.interpreter_buffers import EmulatedBuffers
from pallas_kernels.gpu.launch import GpuLaunchConfig
from pallas_kernels.gpu.tma import TmaBox

_RefUnion: Any = getattr(pl, "RefUnion", None) or plgpu.RefUnion  # jax 0.11.2 has only the latter
# mypy does not see the constructors of these dataclasses.
_TilingTransform: Any = plgpu.TilingTransform
_SwizzleTransform: Any = plgpu.SwizzleTransform


def allocate_buffers(box: TmaBox, slot_count: int, launch_config: GpuLaunchConfig) -> TmaBuffers:
    """Return the scratch type for ``slot_count`` slots that each hold ``box``.

    With ``launch_config.uses_basic_tma``, no copy may start at a negative coordinate, and a matrix
    must be a 2-D box of whole tiles.
    """
    tiling: tuple[Any, ...] = ()
    swizzle: tuple[Any, ...] = ()
    if box.matrix_width:
        swizzle_bytes = plgpu.find_swizzle(
            8 * (box.tile_width or box.extents[-1]) * box.dtype.itemsize
        )
        swizzle = (_SwizzleTransform(swizzle_bytes),)
        tiling = (_TilingTransform((SWIZZLE_ROWS, swizzle_bytes // box.dtype.itemsize)),)
    view = plgpu.SMEM((slot_count, *box.view_shape), box.dtype, transforms=tiling + swizzle)
    if launch_config.uses_basic_tma or box.tile_width:
        return TmaBuffers((view,), box)
    if launch_config.interpret:
        load_buffer = plgpu.GMEM((slot_count, *box.view_shape), box.dtype)
        store_buffer = plgpu.SMEM((slot_count, *box.squeezed_extents), box.dtype)
        return EmulatedBuffers((view, load_buffer, store_buffer), box)
    if box.matrix_width:
        tma_shape = slot_count, *box.shared_memory_extents
        tma_view = plgpu.SMEM(tma_shape, box.dtype, transforms=swizzle)
        return AliasedTmaBuffers(_RefUnion(view, tma_view), box)
    return TmaBuffers((view,), box)
