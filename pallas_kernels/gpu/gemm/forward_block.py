"""A thread block of the forward kernel: its shared memory and its producer."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax

from pallas_kernels.common.index_math import Index, ravel_index
from pallas_kernels.gpu.allocation import allocate_buffers
from pallas_kernels.gpu.buffers import TmaBuffers
from pallas_kernels.gpu.circular_buffer import (
    CircularBufferScratch,
    allocate_circular_buffers,
)
from pallas_kernels.gpu.device_info import WGMMA_M
from pallas_kernels.gpu.gemm import nan_correction
from pallas_kernels.gpu.gemm.forward_config import (
    CONSUMER_WARPGROUP_COUNT,
    STORE_SLOT_COUNT,
    GemmForwardPlan,
)
from pallas_kernels.gpu.gemm.pipeline import GemmPipeline, allocate_pipeline
from pallas_kernels.gpu.gemm.polyphase_layout import get_box_starts, make_tile_box
from pallas_kernels.gpu.gemm.tile_scheduler import GemmTile, loop_over_tiles
from pallas_kernels.gpu.kernel_types import Ref
from pallas_kernels.gpu.tma import TmaBox


class GemmForwardOperands(NamedTuple):
    """The operands of the forward kernel: arrays outside it, and references inside."""

    bias: Ref | None
    requantization_params: Sequence[Ref]
    residual: Ref | None
    lhs: Ref
    weights: Ref


class GemmForwardScratch(NamedTuple):
    """The shared memory of a thread block."""

    pipeline: GemmPipeline
    input_buffers: TmaBuffers
    weight_buffers: TmaBuffers  # a slot for each stage and tap
    store_buffers: TmaBuffers
    residual_buffers: CircularBufferScratch | None
    nan_detector: nan_correction.NanDetector | None


def allocate_scratch(plan: GemmForwardPlan) -> GemmForwardScratch:
    """Return the scratch type of a thread block of ``plan``."""
    config, dtype, launch_config = plan.config, plan.problem.dtype, plan.problem.launch_config
    input_box = make_tile_box(plan.input_tile_shape, dtype, config.tile_k)
    weight_box = TmaBox((1, config.tile_n, config.tile_k), dtype, matrix_width=config.tile_k)
    if plan.has_n_major_weights:
        extents = 1, config.tile_k, config.tile_n
        weight_box = TmaBox(extents, dtype, matrix_width=config.tile_n, tile_width=config.tile_k)
    # An epilogue tile is the innermost WGMMA_M positions of a tile.
    epilogue_shape = tuple(
        max(1, min(extent, WGMMA_M // math.prod(config.tile_shape[axis + 1 :])))
        for axis, extent in enumerate(config.tile_shape)
    )
    output_box = make_tile_box(epilogue_shape, plan.out_dtype, plan.epilogue_tile_n)
    residual_buffers = None
    if plan.has_residual:
        residual_box = make_tile_box(epilogue_shape, plan.residual_dtype, plan.epilogue_tile_n)
        residual_buffers = allocate_circular_buffers(
            residual_box, launch_config, buffer_count=CONSUMER_WARPGROUP_COUNT
        )
    nan_detector = nan_correction.allocate_nan_detector(CONSUMER_WARPGROUP_COUNT)
    return GemmForwardScratch(
        allocate_pipeline(
            plan.stage_count,
            launch_config,
            arrival_count=1 + config.taps_per_load,  # the input and each tap's weights
            warpgroups_per_group=config.warpgroups_per_tile,
            group_count=plan.consumer_group_count,
        ),
        allocate_buffers(input_box, plan.stage_count, launch_config),
        allocate_buffers(weight_box, plan.stage_count * config.taps_per_load, launch_config),
        allocate_buffers(output_box, CONSUMER_WARPGROUP_COUNT * STORE_SLOT_COUNT, launch_config),
        residual_buffers,
        nan_detector if plan.needs_nan_correction else None,
    )


def run_producer(
    plan: GemmForwardPlan, refs: GemmForwardOperands, scratch: GemmForwardScratch
) -> None:
    """Load the input and the weights in ``refs`` to ``scratch``, for every step of every tile."""
    spatial_axes, config, pipeline = plan.problem.spatial_axes, plan.config, scratch.pipeline

    def issue_loads(tile: GemmTile, loop_indices: Sequence[Index], step: Index) -> None:
        taps = list(map(operator.mul, loop_indices, plan.taps_per_load_by_axis))
        k_start = loop_indices[-1] * config.tile_k
        group_start = tile.group_index * plan.merged_problem.group_in_channels
        in_channel_start = group_start + k_start
        spatial_starts = [
            axis.get_input_start(phase, start, extent, tap)
            for axis, phase, start, extent, tap in zip(
                spatial_axes, tile.phase_indices, tile.starts, config.tile_shape, taps
            )
        ]
        input_starts = get_box_starts(tile.starts[-1], spatial_starts, in_channel_start)
        stage = pipeline.acquire_stage(step)
        barrier = pipeline.get_full_barrier(step, tile.consumer_group)
        scratch.input_buffers.issue_load(refs.lhs, input_starts, stage, barrier)
        for offset in range(config.taps_per_load):
            starts = _get_weight_starts(plan, tile, [taps[0] + offset, *taps[1:]], k_start)
            slot = stage * config.taps_per_load + offset
            scratch.weight_buffers.issue_load(refs.weights, starts, slot, barrier)

    def run_loop_nest(tile: GemmTile, step: Index, loop_indices: Sequence[Index] = ()) -> Index:
        """Run the loops inside ``loop_indices`` from ``step``, and return the next step."""
        loop_ranges = [*tile.load_ranges, (0, plan.k_tile_count)]
        if len(loop_indices) == len(loop_ranges):
            issue_loads(tile, loop_indices, step)
            return step + 1
        start, stop = loop_ranges[len(loop_indices)]
        return lax.fori_loop(
            start, stop, lambda index, step: run_loop_nest(tile, step, [*loop_indices, index]), step
        )

    def load_correction_rounds(tile: GemmTile, step: Index) -> Index:
        return lax.fori_loop(
            0, nan_correction.ROUND_COUNT, lambda _, step: run_loop_nest(tile, step), step
        )

    step_count = loop_over_tiles(plan, run_loop_nest, jnp.int32(0))
    if scratch.nan_detector:
        step_count = lax.cond(
            scratch.nan_detector.has_nan(),
            lambda step: loop_over_tiles(plan, load_correction_rounds, step),
            lambda step: step,
            step_count,
        )
    pipeline.wait_for_consumers(step_count)


def _get_weight_starts(
    plan: GemmForwardPlan, tile: GemmTile, taps: Sequence[Index], k_start: Index
) -> list[Index]:
    """Return the coordinates of the weights of ``tile``, from input channel ``k_start``.

    ``taps`` has an index among the taps of the tile's phase, for each spatial axis.
    """
    problem = plan.problem
    filter_shape = [axis.tap_count for axis in problem.spatial_axes]
    axes = zip(problem.spatial_axes, tile.phase_indices, taps)
    flat_tap = ravel_index(
        [axis.get_tap_index(phase, tap) for axis, phase, tap in axes], filter_shape
    )
    if plan.has_n_major_weights:
        return [flat_tap, k_start, tile.out_channel_start]
    if not problem.is_input_grad:
        return [flat_tap, tile.out_channel_start, k_start]
    # The filter is flipped, and its groups lie along the contracted axis.
    n_start = tile.out_channel_start - tile.group_index * plan.merged_problem.group_out_channels
    group_start = tile.group_index * plan.k_tile_count * plan.config.tile_k
    return [math.prod(filter_shape) - 1 - flat_tap, n_start, group_start + k_start]
