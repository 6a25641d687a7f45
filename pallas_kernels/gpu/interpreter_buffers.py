"""Emulation of what Pallas's interpreter lacks: negative TMA coordinates and aliased buffers."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.common.index_math import Index
from pallas_kernels.gpu.buffers import TmaBuffers
from pallas_kernels.gpu.device_info import SWIZZLE_ROWS
from pallas_kernels.gpu.kernel_types import Ref


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class EmulatedBuffers(TmaBuffers):
    """Buffers whose copies are rearranged in software.

    ``refs`` holds the kernel's view, a load buffer in global memory and a store buffer in shared
    memory. The copies through these remain asynchronous, so the interpreter can detect races.
    A matrix is laid out in shared memory as ``[row tiles, column tiles, *tile_shape]``.
    """

    @property
    def _tile_shape(self) -> tuple[int, int]:
        return SWIZZLE_ROWS if self.box.matrix_width else 1, self.box.extents[-1]

    @property
    def _column_tile_count(self) -> int:
        return self.box.view_shape[-1] // self.box.extents[-1]

    def _copy_to_shared(
        self, array_ref: Ref, starts: Sequence[Index], slot: Index, barrier: Ref
    ) -> None:
        view, load_buffer, _ = self.refs
        values = array_ref[...]
        for axis, start in enumerate(starts):
            indices = start + jnp.arange(self.box.extents[axis])
            indices = jnp.where(indices < 0, array_ref.shape[axis], indices)  # do not wrap around
            values = jnp.take(values, indices, axis, fill_value=0)
        values = values.reshape(self.box.squeezed_extents).transpose(self.box.permutation)
        tiles = values.reshape(-1, self._column_tile_count, *self._tile_shape)
        load_buffer[slot] = tiles.swapaxes(1, 2).reshape(self.box.view_shape)
        plgpu.copy_gmem_to_smem(load_buffer.at[slot], view.at[slot], barrier)

    def _copy_to_global(self, slot: Index, destination_ref: Ref) -> None:
        view, _, store_buffer = self.refs
        tile_height, tile_width = self._tile_shape
        tiles = view[slot].reshape(-1, tile_height, self._column_tile_count, tile_width)
        values = tiles.swapaxes(1, 2).reshape(self.box.shared_memory_extents)
        store_buffer[slot] = values.transpose(self.box.inverse_permutation)
        plgpu.commit_smem()
        plgpu.copy_smem_to_gmem(store_buffer.at[slot], destination_ref)
