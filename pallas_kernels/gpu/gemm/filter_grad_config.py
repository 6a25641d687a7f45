"""Tunable parameters of the filter gradient GEMM, their derived sizes and their estimated cost.

The GEMM contracts the positions (K). Its columns (N) are output channels. Each consumer warpgroup
computes one M tile: ``CHANNEL_TILE_SIZE`` input channels at ``taps_per_load`` adjacent taps.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

from pallas_kernels.common import ranking
from pallas_kernels.common.index_math import cdiv
from pallas_kernels.gpu.device_info import MEMORY_BYTES_PER_CYCLE, WGMMA_K_BYTES, WGMMA_M
from pallas_kernels.gpu.gemm import cost_model
from pallas_kernels.gpu.gemm.pipeline import get_max_stage_count
from pallas_kernels.gpu.gemm.polyphase_layout import find_swizzle_row_axis
from pallas_kernels.gpu.gemm.problem import GemmProblem
from pallas_kernels.gpu.kernel_types import Shape

CHANNEL_TILE_SIZE = 64  # the 16-bit elements in the widest swizzle
_ELEMENT_BYTES = 2
# The register limits, by the number of consumer warpgroups. A fused producer keeps its share of
# the registers, in which it accumulates tile_n columns of the bias gradient.
_MAX_ACCUMULATOR_COLUMNS = {1: 384, 2: 384, 3: 192}
_MAX_FUSED_ACCUMULATOR_COLUMNS = {1: 384, 2: 256, 3: 192}
_MAX_FUSED_TILE_N = {1: 128, 2: 128, 3: 64}


class GemmFilterGradConfig(NamedTuple):
    """The tunable parameters of the filter gradient kernel.

    Attributes:
        tile_shape: The positions of ``dy`` in a step, as ``[*spatial extents, batch extent]``.
        tile_n: The output channels of a thread block.
        taps_per_load: The taps along the first axis that share one load of ``x``.
        consumer_warpgroup_count: The consumers of a thread block.
        groups_per_tile: The groups that are multiplied as one.
        is_fused: Whether the producer applies the activation gradient, and computes the bias
            gradient and the preactivation gradient. Otherwise the kernel's caller does.
    """

    tile_shape: Shape
    tile_n: int
    taps_per_load: int
    consumer_warpgroup_count: int
    groups_per_tile: int
    is_fused: bool


def format_config_name(config: GemmFilterGradConfig) -> str:
    """Return the name of ``config`` in the autotuning cache. Changing it invalidates entries."""
    tile = "x".join(map(str, config.tile_shape))
    suffix = " fused" if config.is_fused else ""
    return (
        f"tile={tile} width={config.tile_n} reuse={config.taps_per_load} "
        f"warpgroups={config.consumer_warpgroup_count} merge={config.groups_per_tile}{suffix}"
    )


@dataclasses.dataclass(frozen=True)
class GemmFilterGradPlan:
    """A ``config`` applied to a ``problem``, with the sizes that follow.

    The three flags describe the pass. The kernel implements them only if ``config.is_fused``.
    """

    problem: GemmProblem
    config: GemmFilterGradConfig
    has_activation_grad: bool
    returns_bias_grad: bool
    returns_preactivation_grad: bool

    def __str__(self) -> str:
        return format_config_name(self.config)

    @functools.cached_property
    def merged_problem(self) -> GemmProblem:
        return self.problem.merge_groups(self.config.groups_per_tile)

    @property
    def input_tile_shape(self) -> Shape:
        return self.problem.get_input_tile_shape(self.config.tile_shape, self.config.taps_per_load)

    @property
    def filter_shape(self) -> Shape:
        return tuple(len(axis.phase_taps[0]) for axis in self.problem.spatial_axes)

    @property
    def m_tile_counts(self) -> Shape:
        """The number of M tiles along each axis of the filter, and along the input channels."""
        first_size, *other_sizes = self.filter_shape
        channel_tile_count = cdiv(self.merged_problem.group_in_channels, CHANNEL_TILE_SIZE)
        return cdiv(first_size, self.config.taps_per_load), *other_sizes, channel_tile_count

    @property
    def total_step_count(self) -> int:
        """The number of position tiles, which split-K divides among thread blocks."""
        return math.prod(self.problem.count_tiles(self.config.tile_shape))

    @property
    def has_split_channel_axis(self) -> bool:
        """Whether the kernel takes ``dy`` with its channels as ``[tiles, CHANNEL_TILE_SIZE]``."""
        is_wide = self.config.tile_n > CHANNEL_TILE_SIZE
        return is_wide and not self.problem.launch_config.uses_basic_tma

    @property
    def loads_activation_residual(self) -> bool:
        return self.config.is_fused and self.has_activation_grad

    @functools.cached_property
    def grid_shape(self) -> Shape:
        """The thread blocks along the split-K slices, the groups, N and M."""
        merged, sm_count = self.merged_problem, self.problem.launch_config.sm_count
        slice_grid = (
            merged.group_count,
            cdiv(merged.group_out_channels, self.config.tile_n),
            cdiv(math.prod(self.m_tile_counts), self.config.consumer_warpgroup_count),
        )
        split_k_options = {
            max(1, min(self.total_step_count // 4, wave_count * sm_count // math.prod(slice_grid)))
            for wave_count in (1, 2, 3)
        }
        grids = [(split_k_slices, *slice_grid) for split_k_slices in sorted(split_k_options)]
        return min(grids, key=self._estimate_kernel_cycles)

    @property
    def _stage_bytes(self) -> int:
        config = self.config
        x_size = math.prod(self.input_tile_shape) * CHANNEL_TILE_SIZE
        dy_size = math.prod(config.tile_shape) * config.tile_n
        element_count = config.consumer_warpgroup_count * x_size
        element_count += (1 + self.loads_activation_residual) * dy_size
        return _ELEMENT_BYTES * element_count

    @functools.cached_property
    def stage_count(self) -> int:
        return get_max_stage_count([self._stage_bytes])

    @property
    def needs_nan_correction(self) -> bool:
        """Whether values of ``x`` are multiplied by zeros inserted in ``dy`` or past its end."""
        return self.problem.has_inserted_zeros or _has_padding_products(
            self.problem, self.config.tile_shape
        )

    @property
    def is_feasible(self) -> bool:
        """Whether TMA, the registers and shared memory support the config."""
        config, merged = self.config, self.merged_problem
        consumer_count = config.consumer_warpgroup_count
        if config.tile_n > CHANNEL_TILE_SIZE and not self._has_valid_wide_box:
            return False
        max_columns = _MAX_ACCUMULATOR_COLUMNS[consumer_count]
        if config.is_fused:
            has_partial_n_tile = merged.group_out_channels % config.tile_n > 0
            overlaps_next_group = merged.group_count > 1 and has_partial_n_tile
            if overlaps_next_group or config.tile_n > _MAX_FUSED_TILE_N[consumer_count]:
                return False
            max_columns = _MAX_FUSED_ACCUMULATOR_COLUMNS[consumer_count]
        return (
            config.taps_per_load * config.tile_n <= max_columns
            and consumer_count <= math.prod(self.m_tile_counts)
            and self.stage_count >= 2 + config.is_fused
        )

    @property
    def _has_valid_wide_box(self) -> bool:
        """Whether one box can hold several channel tiles of ``dy``."""
        problem, tile_shape = self.problem, self.config.tile_shape
        merged_channels = self.merged_problem.group_out_channels
        total_channels = problem.group_count * problem.group_out_channels
        if merged_channels % CHANNEL_TILE_SIZE or total_channels % CHANNEL_TILE_SIZE:
            return False
        if self.config.tile_n > merged_channels:
            return False
        if not self.has_split_channel_axis:
            return True
        # The channel tiles are one more axis of the box.
        non_unit_axis_count = sum(extent > 1 for extent in tile_shape)
        has_free_axis = len(problem.spatial_axes) < 3 or non_unit_axis_count < 3
        return has_free_axis and find_swizzle_row_axis(tile_shape) is not None

    @property
    def config_family(self) -> tuple[int, ...]:
        """The key among whose plans only the best is offered to the autotuner."""
        return self.config.is_fused, self.config.tile_n, self.config.groups_per_tile

    @functools.cached_property
    def estimated_cycles(self) -> float:
        problem, is_fused = self.problem, self.config.is_fused
        dy_size = math.prod(problem.phase_shape) * problem.group_count * problem.group_out_channels
        dy_cycles = cost_model.estimate_memory_cycles(problem, dy_size)
        array_count = 1 + is_fused * (self.has_activation_grad + self.returns_preactivation_grad)
        cycles = max(self._estimate_kernel_cycles(self.grid_shape), dy_cycles * array_count)
        if (
            self.has_activation_grad or self.returns_bias_grad
        ) and not is_fused:  # XLA's pass over dy
            cycles += dy_cycles * (1 + 2 * self.has_activation_grad) + cost_model.LAUNCH_CYCLES
        return cycles + cost_model.estimate_padding_cycles(problem, self.config.tile_shape)

    def _estimate_kernel_cycles(self, grid_shape: Shape) -> float:
        config, tile_k = self.config, math.prod(self.config.tile_shape)
        accumulator_count = config.consumer_warpgroup_count * config.taps_per_load
        wgmma_count = accumulator_count * tile_k * _ELEMENT_BYTES // WGMMA_K_BYTES
        compute_cycles = wgmma_count * cost_model.estimate_wgmma_cycles(config.tile_n)
        if config.is_fused:  # the producer's pass over dy takes time and shared-memory bandwidth
            producer_cycles = tile_k * config.tile_n / 64 * (1 + 2 * self.has_activation_grad)
            compute_cycles = max(compute_cycles + producer_cycles, 200 + 2 * producer_cycles)
        step_cycles = cost_model.estimate_step_cycles(
            compute_cycles, self._stage_bytes, self.stage_count
        )
        partial_sum_bytes = accumulator_count * WGMMA_M * config.tile_n * 4
        block_cycles = cdiv(self.total_step_count, grid_shape[0]) * step_cycles
        block_cycles += 2 * partial_sum_bytes / MEMORY_BYTES_PER_CYCLE
        wave_count = cdiv(math.prod(grid_shape), self.problem.launch_config.sm_count)
        return wave_count * (block_cycles + 2000)


@functools.lru_cache(maxsize=256)
def get_filter_grad_plans(
    problem: GemmProblem,
    *,
    has_activation_grad: bool,
    returns_bias_grad: bool,
    returns_preactivation_grad: bool,
) -> list[GemmFilterGradPlan]:
    """Return the best plan of each family for a 16-bit ``problem``, by increasing estimate."""
    plans = (
        GemmFilterGradPlan(
            problem, config, has_activation_grad, returns_bias_grad, returns_preactivation_grad
        )
        for config in _generate_configs(problem, has_activation_grad or returns_bias_grad)
    )
    return ranking.rank_configs(
        (plan for plan in plans if plan.is_feasible),
        lambda plan: plan.config_family,
        lambda plan: plan.estimated_cycles,
    )


def _has_padding_products(problem: GemmProblem, tile_shape: Shape) -> bool:
    """Return whether a partial tile of ``dy`` has positions that read inside ``x``."""
    return any(
        axis.outputs_per_phase % extent
        and axis.outputs_per_phase * axis.stride + axis.first_offsets[0] < axis.input_length
        for axis, extent in zip(problem.spatial_axes, tile_shape)
    )


def _choose_tile_shapes(problem: GemmProblem, tile_k: int, taps_per_load: int) -> list[Shape]:
    """Return the tile shape that loads the least, among those with equal overheads and limits."""

    def count_loaded_rows(tile_shape: Shape) -> int:
        input_row_count = math.prod(problem.get_input_tile_shape(tile_shape, taps_per_load))
        return math.prod(problem.count_tiles(tile_shape)) * (2 * tile_k + input_row_count)

    def get_family(tile_shape: Shape) -> tuple[float, bool]:
        return (
            cost_model.estimate_padding_cycles(problem, tile_shape),
            find_swizzle_row_axis(tile_shape) is not None,
        )

    tile_shapes = problem.generate_tile_shapes(tile_k, taps_per_load)
    return ranking.rank_configs(tile_shapes, get_family, count_loaded_rows)


def _generate_configs(
    problem: GemmProblem, has_fusable_ops: bool
) -> Iterator[GemmFilterGradConfig]:
    max_taps_per_load = min(6, len(problem.spatial_axes[0].phase_taps[0]))
    for taps_per_load, tile_k in itertools.product(range(1, max_taps_per_load + 1), (64, 128)):
        for is_fused, groups_per_tile, tile_shape, tile_n, consumer_count in itertools.product(
            (False, True) if has_fusable_ops else (False,),
            problem.get_groups_per_tile_options(out_channel_alignment=8),
            _choose_tile_shapes(problem, tile_k, taps_per_load),
            (64, 128, 192, 256),
            (1, 2, 3),
        ):
            yield GemmFilterGradConfig(
                tile_shape, tile_n, taps_per_load, consumer_count, groups_per_tile, is_fused
            )
