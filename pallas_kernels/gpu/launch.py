"""Launch options, and the wrapper of ``plgpu.kernel`` that applies them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu

REDUCTION_SCRATCH_BYTES = 1024  # shared memory for reductions across warps


class GpuLaunchConfig(NamedTuple):
    """Where and how a kernel runs.

    Attributes:
        sm_count: The number of streaming multiprocessors of the device.
        interpret: Whether to run in Pallas's interpreter, with race detection.
        uses_basic_tma: Whether to use only copies that the interpreter runs without emulation:
            no negative coordinates and no aliased buffers.
    """

    sm_count: int
    interpret: bool = False
    uses_basic_tma: bool = False


def make_kernel(
    body: Callable[..., None],
    launch_config: GpuLaunchConfig,
    *,
    name: str,
    output_types: Sequence[jax.ShapeDtypeStruct],
    scratch_types: Sequence[object],
    block_count: int,
    warpgroup_count: int = 1,
) -> Callable[..., Sequence[jax.Array]]:
    """Return a function that runs ``body(*inputs, *outputs, *scratch)`` on each thread block.

    Automatic barriers are disabled, so ``body`` must synchronize its own threads.
    """
    thread_options: dict[str, Any] = {}
    if warpgroup_count > 1:
        thread_options = {"num_threads": warpgroup_count, "thread_name": "warpgroup"}
    kernel = plgpu.kernel(
        body,
        out_type=output_types,
        scratch_types=list[Any](scratch_types),
        grid=(block_count,),
        grid_names=("block",),
        kernel_name=name,
        compiler_params=plgpu.CompilerParams(
            unsafe_no_auto_barriers=True,
            reduction_scratch_bytes=REDUCTION_SCRATCH_BYTES,
            # Every layout is explicit, and inferring them takes half a minute for a 7×7 filter.
            lowering_semantics=plgpu.LoweringSemantics.Lane,
        ),
        interpret=plgpu.InterpretGPUParams(detect_races=True) if launch_config.interpret else None,
        **thread_options,
    )
    return jax.enable_x64(False)(kernel)


def get_block_index() -> jax.Array:
    """Return the index of the current thread block."""
    return lax.axis_index("block")


def get_warpgroup_index() -> jax.Array:
    """Return the index of the current warpgroup, in a kernel with ``warpgroup_count > 1``."""
    return lax.axis_index("warpgroup")
