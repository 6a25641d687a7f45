"""The producer warpgroup of the filter gradient kernel, which may also modify what it loads."""

from __future__ import annotations

import functools
import itertools
import math
import operator

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.common.index_math import Index, divmod_index, unravel_index
from pallas_kernels.gpu.device_info import WGMMA_M
from pallas_kernels.gpu.gemm import nan_correction
from pallas_kernels.gpu.gemm.filter_grad_block import (
    GemmFilterGradOperands,
    GemmFilterGradScratch,
    get_split_k_slice,
)
from pallas_kernels.gpu.gemm.filter_grad_config import CHANNEL_TILE_SIZE, GemmFilterGradPlan
from pallas_kernels.gpu.gemm.polyphase_layout import get_box_starts
from pallas_kernels.gpu.kernel_types import ActivationGradFunction, Ref
from pallas_kernels.gpu.launch import get_block_index

Array = jax.Array


class GemmFilterGradProducer:
    """The producer of the current thread block, which loads ``refs`` to ``scratch``.

    In a fused config, it applies ``apply_activation_grad``, if that is given, to ``dy``.
    """

    def __init__(
        self,
        plan: GemmFilterGradPlan,
        refs: GemmFilterGradOperands,
        scratch: GemmFilterGradScratch,
        apply_activation_grad: ActivationGradFunction | None,
    ) -> None:
        self._plan = plan
        self._refs = refs
        self._scratch = scratch
        self._apply_activation_grad = apply_activation_grad
        self._grid_index = unravel_index(get_block_index(), plan.grid_shape)
        _, self._group_index, n_index, self._m_block_index = self._grid_index
        group_start = self._group_index * plan.merged_problem.group_out_channels
        self._out_channel_start = group_start + n_index * plan.config.tile_n
        self._first_tile, self._step_count = get_split_k_slice(plan)

    def load_steps(self, bias_grad_ref: Ref | None, preactivation_grad_ref: Ref | None) -> None:
        """Load the operands of every step, and again if the thread block has computed a NaN.

        A fused config also writes ``bias_grad_ref`` and ``preactivation_grad_ref``, if given.
        """
        step_count, detector = self._step_count, self._scratch.nan_detector
        if self._plan.config.is_fused:
            self._load_and_process_steps(bias_grad_ref, preactivation_grad_ref)
        else:
            pl.loop(0, step_count)(self._issue_step_loads)
        if detector:
            has_nan = detector.has_nan()
            pl.when(has_nan)(self._load_correction_rounds)
            step_count *= jnp.where(has_nan, 1 + nan_correction.ROUND_COUNT, 1)
        self._scratch.pipeline.wait_for_consumers(step_count)

    def _load_and_process_steps(
        self, bias_grad_ref: Ref | None, preactivation_grad_ref: Ref | None
    ) -> None:
        """Load every step, and apply the activation gradient before the consumers read ``dy``."""
        scratch, config = self._scratch, self._plan.config
        apply_activation_grad = self._apply_activation_grad
        prefetch_depth = self._plan.stage_count - 1
        rows = range(0, math.prod(config.tile_shape), WGMMA_M)
        columns = range(0, config.tile_n, CHANNEL_TILE_SIZE)

        def process_step(step: Index, bias_accumulators: dict[int, Array]) -> dict[int, Array]:
            bias_accumulators = dict(bias_accumulators)
            stage = scratch.pipeline.get_stage(step)
            plgpu.barrier_wait(scratch.load_barriers.at[stage])
            for row, column in itertools.product(rows, columns):
                subtile = pl.ds(row, WGMMA_M), pl.ds(column, CHANNEL_TILE_SIZE)
                grad = _load_as_float32(scratch.dy_buffers[stage].at[subtile])
                if apply_activation_grad and scratch.residual_buffers is not None:
                    residual = _load_as_float32(scratch.residual_buffers[stage].at[subtile])
                    grad = apply_activation_grad(residual, grad)
                    scratch.dy_buffers[stage][subtile] = grad.astype(self._plan.problem.dtype)
                if bias_accumulators:
                    bias_accumulators[column] += grad
            plgpu.commit_smem()
            plgpu.barrier_arrive(scratch.pipeline.get_full_barrier(step))
            if preactivation_grad_ref is not None:
                starts = self._get_dy_starts(step)
                pl.when(self._m_block_index == 0)(
                    lambda: scratch.dy_buffers.issue_store(stage, preactivation_grad_ref, starts)
                )
                # Wait for the store from the stage that the next load overwrites.
                plgpu.wait_smem_to_gmem(1, wait_read_only=True)
            pl.when(step + prefetch_depth < self._step_count)(
                lambda: self._issue_step_loads(step + prefetch_depth)
            )
            return bias_accumulators

        pl.loop(0, jnp.minimum(prefetch_depth, self._step_count))(self._issue_step_loads)
        zero = jnp.zeros((WGMMA_M, CHANNEL_TILE_SIZE), jnp.float32)
        zeros = dict.fromkeys(columns, plgpu.layout_cast(zero, plgpu.Layout.WGMMA))
        if bias_grad_ref is None:
            lax.fori_loop(0, self._step_count, process_step, {})
        else:
            bias_accumulators = lax.fori_loop(0, self._step_count, process_step, zeros)
            for column, accumulator in bias_accumulators.items():
                column_sums = accumulator.sum(0)
                bias_grad_ref[*self._grid_index, pl.ds(column, CHANNEL_TILE_SIZE)] = column_sums
        plgpu.wait_smem_to_gmem(0)

    def _load_correction_rounds(self) -> None:
        """Load and rewrite every step of this block once for each round of the NaN correction."""
        scratch, step_count = self._scratch, self._step_count
        prefetch_depth = self._plan.stage_count - 1
        index_count = nan_correction.ROUND_COUNT * step_count

        def issue_loads(index: Index) -> None:
            stage = scratch.pipeline.acquire_stage(step_count + index)
            barrier = scratch.correction_barriers.at[stage]
            self._issue_loads(lax.rem(index, step_count), stage, barrier, barrier)

        def rewrite_step(index: Index) -> None:
            stage = scratch.pipeline.get_stage(step_count + index)
            plgpu.barrier_wait(scratch.correction_barriers.at[stage])
            self._rewrite_stage(lax.div(index, step_count), lax.rem(index, step_count), stage)
            plgpu.commit_smem()
            for _ in range(self._plan.config.consumer_warpgroup_count + 1):  # one for each load
                plgpu.barrier_arrive(scratch.pipeline.get_full_barrier(step_count + index))

        @pl.loop(-prefetch_depth, index_count)
        def _(index: Array) -> None:
            pl.when(index >= 0)(lambda: rewrite_step(index))
            next_index = index + prefetch_depth
            pl.when(next_index < index_count)(lambda: issue_loads(next_index))

    def _rewrite_stage(self, round_index: Index, step: Index, stage: Index) -> None:
        """Replace the operands of ``step`` in ``stage`` by those of round ``round_index``."""
        scratch, consumer_count = self._scratch, self._plan.config.consumer_warpgroup_count

        def rewrite_x(first_row: Index, x: Array) -> Array:
            return nan_correction.rewrite_lhs(round_index, x)

        def rewrite_dy(
            first_row: Index, dy: Array, activation_residual: Array | None = None
        ) -> Array:
            is_real = self._is_row_in_bounds(step, first_row, dy.shape)
            if self._plan.problem.has_inserted_zeros:
                is_real &= nan_correction.is_real_element(dy)
            if self._apply_activation_grad and activation_residual is not None:
                dy = self._apply_activation_grad(activation_residual, dy)
            return nan_correction.rewrite_rhs(round_index, dy, is_real)

        @pl.loop(0, consumer_count)
        def _(consumer_index: Array) -> None:
            x_ref = scratch.x_buffers[stage * consumer_count + consumer_index]
            nan_correction.rewrite_buffer(x_ref, CHANNEL_TILE_SIZE, rewrite_x)

        residual_refs = (
            [] if scratch.residual_buffers is None else [scratch.residual_buffers[stage]]
        )
        dy_ref = scratch.dy_buffers[stage]
        nan_correction.rewrite_buffer(dy_ref, CHANNEL_TILE_SIZE, rewrite_dy, *residual_refs)

    def _is_row_in_bounds(self, step: Index, first_row: Index, shape: tuple[int, ...]) -> Array:
        """Return where a chunk of ``shape``, from ``first_row`` of ``step``, lies inside ``dy``."""
        layout = nan_correction.get_chunk_layout(CHANNEL_TILE_SIZE)
        rows = first_row + plgpu.broadcasted_iota(jnp.int32, shape, 0, layout=layout)
        batch_start, spatial_starts = self._get_tile_starts(step)
        tile_shape, conditions = self._plan.config.tile_shape, []
        for axis, start in enumerate((*spatial_starts, batch_start)):
            # The extents of a tile are powers of two.
            inner_bit_count = math.prod(tile_shape[axis + 1 :]).bit_length() - 1
            offsets = (rows >> inner_bit_count) & (tile_shape[axis] - 1)
            conditions.append(offsets < self._plan.problem.phase_shape[axis] - start)
        return functools.reduce(operator.and_, conditions)

    def _get_tile_starts(self, step: Index) -> tuple[Index, list[Index]]:
        """Return the batch start and the spatial starts in ``dy`` of the tile of ``step``."""
        tile_shape = self._plan.config.tile_shape
        *spatial_counts, batch_count = self._plan.problem.count_tiles(tile_shape)
        batch_index, *indices = unravel_index(
            self._first_tile + step, [batch_count, *spatial_counts]
        )
        batch_start = batch_index * tile_shape[-1]
        return batch_start, [index * extent for index, extent in zip(indices, tile_shape)]

    def _get_dy_starts(self, step: Index) -> list[Index]:
        batch_start, starts = self._get_tile_starts(step)
        spatial_starts = [(start, 0) for start in starts]
        channel_tile_index = divmod_index(self._out_channel_start, CHANNEL_TILE_SIZE)[0]
        if self._plan.has_split_channel_axis:
            return get_box_starts(batch_start, spatial_starts, channel_tile_index, 0)
        return get_box_starts(batch_start, spatial_starts, self._out_channel_start)

    def _issue_step_loads(self, step: Index) -> None:
        scratch = self._scratch
        stage = scratch.pipeline.acquire_stage(step)
        x_barrier = scratch.pipeline.get_full_barrier(step)
        dy_barrier = scratch.load_barriers.at[stage] if self._plan.config.is_fused else x_barrier
        self._issue_loads(step, stage, x_barrier, dy_barrier)

    def _issue_loads(self, step: Index, stage: Index, x_barrier: Ref, dy_barrier: Ref) -> None:
        """Start loading the position tile of ``step`` to ``stage``."""
        plan, config, scratch, refs = self._plan, self._plan.config, self._scratch, self._refs
        consumer_count = config.consumer_warpgroup_count
        batch_start, starts = self._get_tile_starts(step)
        scratch.dy_buffers.issue_load(refs.dy, self._get_dy_starts(step), stage, dy_barrier)
        if scratch.residual_buffers is not None:
            scratch.residual_buffers.issue_load(
                refs.activation_residual, self._get_dy_starts(step), stage, dy_barrier
            )
        for consumer_index in range(consumer_count):
            # A consumer without an M tile repeats the last one, and its result is discarded.
            m_index = self._m_block_index * consumer_count + consumer_index
            m_index = jnp.minimum(m_index, math.prod(plan.m_tile_counts) - 1)
            load_index, *other_taps, channel_tile_index = unravel_index(m_index, plan.m_tile_counts)
            taps = load_index * config.taps_per_load, *other_taps
            spatial_starts = [
                axis.get_input_start(0, start, extent, tap)
                for axis, start, extent, tap in zip(
                    plan.problem.spatial_axes, starts, config.tile_shape, taps
                )
            ]
            group_start = self._group_index * plan.merged_problem.group_in_channels
            channel_start = group_start + channel_tile_index * CHANNEL_TILE_SIZE
            x_starts = get_box_starts(batch_start, spatial_starts, channel_start)
            slot = stage * consumer_count + consumer_index
            scratch.x_buffers.issue_load(refs.x, x_starts, slot, x_barrier)


def _load_as_float32(ref: Ref) -> Array:
    return plgpu.load(ref, layout=plgpu.Layout.WGMMA).astype(jnp.float32)
