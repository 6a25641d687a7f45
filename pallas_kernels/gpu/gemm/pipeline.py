"""Pipeline stages in shared memory, which a producer warpgroup fills and consumers multiply.

``plgpu.emit_pipeline_warp_specialized`` does not fit, even with basic TMA. Tiles skip the taps that
lie in the padding, so their step counts are dynamic, and it cannot prefetch across consecutive
pipelines with dynamic grids. Its memory warpgroup only copies, whereas the filter gradient's
producer also computes. It also issues its own copies, which would omit the bounds checks and the
aliased views of ``TmaBuffers``.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from pallas_kernels.common.index_math import Index, clamp_index, divmod_index, round_up
from pallas_kernels.gpu.device_info import SHARED_MEMORY_BYTES_PER_BLOCK
from pallas_kernels.gpu.kernel_types import Ref
from pallas_kernels.gpu.launch import REDUCTION_SCRATCH_BYTES, GpuLaunchConfig

# The registers of a thread when two consumer warpgroups take most of the producer's.
_PRODUCER_REGISTERS = 40
_CONSUMER_REGISTERS = 232
_MAX_STAGES = 8
_BARRIER_BYTES = 2048  # with the checksums of the NaN correction
_BUFFER_ALIGNMENT_BYTES = 1024


class WgmmaOperands(NamedTuple):
    """One product of a pipeline step: ``accumulators[accumulator_index] += lhs_ref @ rhs_ref``."""

    accumulator_index: int
    lhs_ref: Ref
    rhs_ref: Ref


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class GemmPipeline:
    """The barriers of a pipeline in which step ``i`` uses stage ``i % stage_count``.

    A consumer group is the set of warpgroups that multiply the same stage. A warpgroup must observe
    every phase of a barrier that it waits on, so each group has its own ``full_barriers``.
    """

    full_barriers: Ref
    empty_barriers: Ref
    interpret: bool = dataclasses.field(metadata={"static": True})

    @property
    def stage_count(self) -> int:
        return self.empty_barriers.shape[0]

    def get_stage(self, step: Index) -> Index:
        """Return the stage that ``step`` uses."""
        return divmod_index(step, self.stage_count)[1]

    def get_full_barrier(self, step: Index, consumer_group: Index = 0) -> Ref:
        """Return the barrier on which the loads of ``step`` arrive for ``consumer_group``."""
        return self.full_barriers.at[consumer_group * self.stage_count + self.get_stage(step)]

    def acquire_stage(self, step: Index) -> Index:
        """Return the stage of ``step``, after the consumers have released its previous contents."""
        stage = self.get_stage(step)
        pl.when(step >= self.stage_count)(lambda: plgpu.barrier_wait(self.empty_barriers.at[stage]))
        return stage

    def release_stage(self, step: Index) -> None:
        """Signal that the current consumer has finished reading the stage of ``step``."""
        plgpu.barrier_arrive(self.empty_barriers.at[self.get_stage(step)])

    def wait_for_consumers(self, step_count: Index) -> None:
        """Wait until the consumers have released all ``step_count`` steps."""

        @pl.loop(clamp_index(step_count - self.stage_count), step_count)
        def _(step: jax.Array) -> None:
            plgpu.barrier_wait(self.empty_barriers.at[self.get_stage(step)])

    def accumulate_products(
        self,
        get_operands: Callable[[Index], Sequence[WgmmaOperands]],
        accumulator_shapes: Sequence[tuple[int, int]],
        *,
        step_count: Index,
        first_step: Index = 0,
        consumer_group: Index = 0,
        accumulator_dtype: DTypeLike = jnp.float32,
    ) -> list[jax.Array]:
        """Consume ``step_count`` steps from ``first_step``, and return the accumulators.

        ``get_operands`` maps a stage to its products. ``consumer_group`` is that of the caller.
        """

        def run_main_loop(*accumulator_refs: Ref) -> list[jax.Array]:
            @pl.loop(first_step, first_step + step_count)
            def _(step: jax.Array) -> None:
                plgpu.barrier_wait(self.get_full_barrier(step, consumer_group))
                for product_index, operands in enumerate(get_operands(self.get_stage(step))):
                    accumulator_ref = accumulator_refs[operands.accumulator_index]
                    plgpu.wgmma(accumulator_ref, operands.lhs_ref, operands.rhs_ref)
                    if product_index == 0:
                        # Once only this product is in flight, the previous stage is free.
                        plgpu.wgmma_wait(1)
                        pl.when(step > first_step)(lambda: self.release_stage(step - 1))

            return [ref[...] for ref in accumulator_refs]  # reading waits for the products

        accumulator_types = (plgpu.ACC(shape, accumulator_dtype) for shape in accumulator_shapes)
        accumulators = pl.run_scoped(run_main_loop, *accumulator_types)
        pl.when(step_count > 0)(lambda: self.release_stage(first_step + step_count - 1))
        return accumulators

    def add_stage_products(
        self, products: Sequence[WgmmaOperands], accumulators: list[jax.Array]
    ) -> list[jax.Array]:
        """Return ``accumulators`` plus the ``products`` of one stage, after they have completed.

        If products were in flight across a loop whose accumulators do not start from zero, ptxas
        would serialize every wgmma of the kernel.
        """

        def run_products(*accumulator_refs: Ref) -> list[jax.Array]:
            if not self.interpret:  # the interpreter cannot write to an accumulator
                for ref, accumulator in zip(accumulator_refs, accumulators):
                    ref[...] = accumulator
            for accumulator_index, lhs_ref, rhs_ref in products:
                plgpu.wgmma(accumulator_refs[accumulator_index], lhs_ref, rhs_ref)
            return [ref[...] for ref in accumulator_refs]

        shapes = (accumulator.shape for accumulator in accumulators)
        sums = pl.run_scoped(
            run_products, *(plgpu.ACC((rows, columns)) for rows, columns in shapes)
        )
        return list(map(jnp.add, sums, accumulators)) if self.interpret else sums


def allocate_pipeline(
    stage_count: int,
    launch_config: GpuLaunchConfig,
    *,
    arrival_count: int,
    warpgroups_per_group: int,
    group_count: int = 1,
) -> GemmPipeline:
    """Return the scratch type for ``stage_count`` stages that ``arrival_count`` arrivals fill.

    There are ``group_count`` consumer groups of ``warpgroups_per_group`` warpgroups.
    """
    return GemmPipeline(
        plgpu.Barrier(num_arrivals=arrival_count, num_barriers=group_count * stage_count),
        plgpu.Barrier(num_arrivals=warpgroups_per_group, num_barriers=stage_count),
        launch_config.interpret,
    )


def get_max_stage_count(stage_bytes: Sequence[int], reserved_bytes: int = 0) -> int:
    """Return how many stages fit in shared memory beside ``reserved_bytes``.

    ``stage_bytes`` has the size of one stage for each separately allocated buffer.
    """
    available_bytes = SHARED_MEMORY_BYTES_PER_BLOCK - REDUCTION_SCRATCH_BYTES - _BARRIER_BYTES
    for stage_count in range(_MAX_STAGES, 0, -1):
        sizes = (round_up(stage_count * size, _BUFFER_ALIGNMENT_BYTES) for size in stage_bytes)
        if sum(sizes) + reserved_bytes <= available_bytes:
            return stage_count
    return 0


def run_warp_specialized(
    is_producer: jax.Array,
    run_producer: Callable[[], None],
    run_consumer: Callable[[], None],
    reallocates_registers: bool,
) -> None:
    """Call ``run_producer`` on the warpgroup where ``is_producer``, and ``run_consumer`` elsewhere.

    With ``reallocates_registers``, the producer gives most of its registers to two consumers.
    """

    @pl.when(is_producer)
    def _() -> None:
        if reallocates_registers:
            plgpu.set_max_registers(_PRODUCER_REGISTERS, action="decrease")
        run_producer()

    @pl.when(~is_producer)
    def _() -> None:
        if reallocates_registers:
            plgpu.set_max_registers(_CONSUMER_REGISTERS, action="increase")
        run_consumer()
