"""The assignment of output tiles to the persistent thread blocks of the forward kernel."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

from jax import lax

from pallas_kernels.common.index_math import Index, divmod_index, unravel_index
from pallas_kernels.gpu.gemm.forward_config import GemmForwardPlan
from pallas_kernels.gpu.launch import get_block_index


class GemmTile(NamedTuple):
    """The coordinates of one output tile."""

    consumer_group: Index  # that computes the tile
    starts: list[Index]  # within its phase: each spatial axis, then the batch
    phase_indices: list[Index]  # along each spatial axis
    group_index: Index  # among the merged groups
    out_channel_start: Index
    load_ranges: list[tuple[Index, Index]]  # per spatial axis, the loads not wholly in the padding


def loop_over_tiles[Carry](
    plan: GemmForwardPlan, body: Callable[[GemmTile, Carry], Carry], initial_carry: Carry
) -> Carry:
    """Fold ``body`` over every ``plan.block_count``-th tile, from the thread block's own index."""
    # plgpu.nd_loop has the same order, but all its coordinates are traced. Here an axis with one
    # tile has a static 0, so its load range and bounds checks are resolved while tracing.
    remaining_tile_count = math.prod(plan.tile_counts) - get_block_index()
    iteration_count = divmod_index(remaining_tile_count + plan.block_count - 1, plan.block_count)[0]
    return lax.fori_loop(
        0,
        iteration_count,
        lambda iteration, carry: body(_locate_tile(plan, iteration), carry),
        initial_carry,
    )


def _locate_tile(plan: GemmForwardPlan, iteration: Index) -> GemmTile:
    spatial_axes, tile_shape = plan.problem.spatial_axes, plan.config.tile_shape
    # Output channels vary fastest, so that thread blocks which share an input box run together.
    batch_index, *spatial_indices, flat_phase, group_index, n_index = unravel_index(
        get_block_index() + iteration * plan.block_count, plan.tile_counts
    )
    # Phases differ in their tap counts, so rotate them to balance the load across thread blocks.
    phase_counts = [axis.phase_count for axis in spatial_axes]
    flat_phase = divmod_index(
        flat_phase + batch_index + sum(spatial_indices), math.prod(phase_counts)
    )[1]
    phase_indices = unravel_index(flat_phase, phase_counts)
    starts = [index * extent for index, extent in zip((*spatial_indices, batch_index), tile_shape)]
    load_ranges = [
        axis.get_load_range(phase, start, extent, taps_per_load)
        for axis, phase, start, extent, taps_per_load in zip(
            spatial_axes, phase_indices, starts, tile_shape, plan.taps_per_load_by_axis
        )
    ]
    group_start = group_index * plan.merged_problem.group_out_channels
    out_channel_start = group_start + n_index * plan.config.tile_n
    consumer_group = divmod_index(iteration, plan.consumer_group_count)[1]
    return GemmTile(
        consumer_group, starts, phase_indices, group_index, out_channel_start, load_ranges
    )
