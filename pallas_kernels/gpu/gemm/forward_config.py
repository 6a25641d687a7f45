"""Tunable parameters of the forward and input gradient GEMM, their derived sizes and their cost."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from pallas_kernels.common import ranking
from pallas_kernels.common.index_math import cdiv, round_up
from pallas_kernels.common.polyphase_axis import PolyphaseAxis
from pallas_kernels.gpu.circular_buffer import get_slot_count
from pallas_kernels.gpu.device_info import (
    SWIZZLE_BYTES,
    SWIZZLE_ROWS,
    WARPGROUP_THREADS,
    WGMMA_K_BYTES,
    WGMMA_M,
    WGMMA_MAX_N,
)
from pallas_kernels.gpu.gemm import cost_model
from pallas_kernels.gpu.gemm.nan_correction import MIN_TILE_WIDTH
from pallas_kernels.gpu.gemm.pipeline import get_max_stage_count
from pallas_kernels.gpu.gemm.problem import GemmProblem
from pallas_kernels.gpu.kernel_types import Shape
from pallas_kernels.gpu.tma import align_channels

CONSUMER_WARPGROUP_COUNT = 2
STORE_SLOT_COUNT = 2  # of each consumer, which writes one slot while TMA stores the other
RESIDUAL_SLOT_COUNT = get_slot_count()  # of each consumer
_MAX_WGMMAS_PER_STEP = 32  # their descriptors occupy registers too


class GemmForwardConfig(NamedTuple):
    """The tunable parameters of the forward kernel. A tile lies in one group and one phase.

    Attributes:
        tile_shape: The output positions of a tile, as ``[*spatial extents, batch extent]``.
        tile_n: The output channels of a tile.
        tile_k: The input channels that a pipeline step loads.
        taps_per_load: The taps along the first axis that share one load of the input.
        warpgroups_per_tile: 2 for the cooperative schedule. 1 for the ping-pong schedule, in which
            one consumer multiplies while the other runs its epilogue.
        groups_per_tile: The groups that are multiplied as one block-diagonal group.
    """

    tile_shape: Shape
    tile_n: int
    tile_k: int
    taps_per_load: int
    warpgroups_per_tile: int
    groups_per_tile: int


def format_config_name(config: GemmForwardConfig) -> str:
    """Return the name of ``config`` in the autotuning cache. Changing it invalidates entries."""
    tile = "x".join(map(str, config.tile_shape))
    return (
        f"tile={tile} width={config.tile_n} depth={config.tile_k} reuse={config.taps_per_load} "
        f"team={config.warpgroups_per_tile} merge={config.groups_per_tile}"
    )


@dataclasses.dataclass(frozen=True)
class GemmForwardPlan:
    """A ``config`` applied to a ``problem`` and its epilogue, with the sizes that follow."""

    problem: GemmProblem
    config: GemmForwardConfig
    out_dtype: np.dtype
    has_residual: bool

    def __str__(self) -> str:
        return format_config_name(self.config)

    @functools.cached_property
    def merged_problem(self) -> GemmProblem:
        return self.problem.merge_groups(self.config.groups_per_tile)

    @property
    def taps_per_load_by_axis(self) -> Shape:
        return self.config.taps_per_load, *[1] * (len(self.problem.spatial_axes) - 1)

    @property
    def input_tile_shape(self) -> Shape:
        return self.problem.get_input_tile_shape(self.config.tile_shape, self.config.taps_per_load)

    @property
    def consumer_group_count(self) -> int:
        return CONSUMER_WARPGROUP_COUNT // self.config.warpgroups_per_tile

    @property
    def warpgroup_tile_m(self) -> int:
        """The rows of a tile that one consumer warpgroup computes."""
        return math.prod(self.config.tile_shape) // self.config.warpgroups_per_tile

    @property
    def k_tile_count(self) -> int:
        return cdiv(self.merged_problem.group_in_channels, self.config.tile_k)

    @property
    def residual_dtype(self) -> np.dtype:
        return np.dtype(np.int32) if self.problem.dtype.kind == "i" else self.out_dtype

    @property
    def epilogue_tile_n(self) -> int:
        """The output channels of an epilogue tile, which has ``WGMMA_M`` rows."""
        widths = (byte_count // self.residual_dtype.itemsize for byte_count in SWIZZLE_BYTES)
        return next(width for width in widths if self.config.tile_n % width == 0)

    @property
    def tile_counts(self) -> Shape:
        """The tiles along the batch, each spatial axis, the phases, the groups and the channels."""
        *spatial_counts, batch_count = self.problem.count_tiles(self.config.tile_shape)
        phase_count = math.prod(axis.phase_count for axis in self.problem.spatial_axes)
        merged = self.merged_problem
        n_tile_count = cdiv(merged.group_out_channels, self.config.tile_n)
        return batch_count, *spatial_counts, phase_count, merged.group_count, n_tile_count

    @property
    def block_count(self) -> int:
        return min(math.prod(self.tile_counts), self.problem.launch_config.sm_count)

    @property
    def _stage_row_counts(self) -> tuple[int, int]:
        """The rows of ``tile_k`` elements in a stage, of the input and of the weights."""
        return math.prod(self.input_tile_shape), self.config.taps_per_load * self.config.tile_n

    @functools.cached_property
    def stage_count(self) -> int:
        bytes_per_element = STORE_SLOT_COUNT * self.out_dtype.itemsize
        bytes_per_element += self.has_residual * RESIDUAL_SLOT_COUNT * self.residual_dtype.itemsize
        epilogue_elements = CONSUMER_WARPGROUP_COUNT * WGMMA_M * self.epilogue_tile_n
        row_bytes = self.config.tile_k * self.problem.dtype.itemsize
        stage_bytes = [row_count * row_bytes for row_count in self._stage_row_counts]
        return get_max_stage_count(stage_bytes, epilogue_elements * bytes_per_element)

    @property
    def reads_next_group(self) -> bool:
        """Whether the last step of a group also loads input channels of the next group."""
        merged = self.merged_problem
        return merged.group_count > 1 and merged.group_in_channels % self.config.tile_k > 0

    @property
    def has_n_major_weights(self) -> bool:
        """Whether the output channels are the last axis of the weights in shared memory.

        That is how the forward pass has them stored, but wgmma reads it only in 16-bit dtypes, and
        in tiles with the width of the input's.
        """
        problem, tile_k = self.problem, self.config.tile_k
        return (
            not problem.is_input_grad
            and problem.dtype.itemsize == 2
            and self.merged_problem.group_in_channels % SWIZZLE_ROWS == 0
            and problem.group_count * problem.group_out_channels % tile_k == 0
            and self.config.tile_n % tile_k == 0
        )

    @property
    def reads_stored_weights(self) -> bool:
        """Whether the kernel reads the caller's weights, without a copy."""
        problem = self.problem
        if self.config.groups_per_tile > 1 or self.needs_nan_correction:
            return False
        if not problem.is_input_grad:
            return self.has_n_major_weights
        row_length = problem.group_count * problem.group_in_channels
        is_aligned = align_channels(row_length, problem.dtype) == row_length
        return is_aligned and problem.dtype.itemsize == 2

    @property
    def needs_nan_correction(self) -> bool:
        """Whether the input is multiplied by zero weights that the convolution does not have."""
        has_other_groups = self.config.groups_per_tile > 1 or self.reads_next_group
        is_float = self.problem.dtype.kind != "i"
        return is_float and (has_other_groups or self.problem.has_inserted_zeros)

    @property
    def is_feasible(self) -> bool:
        """Whether shared memory and the NaN correction support the config."""
        config = self.config
        # A consumer rewrites a stage in place, so it must be the only one that reads it.
        can_rewrite = config.warpgroups_per_tile == 1 and config.tile_k >= MIN_TILE_WIDTH
        return self.stage_count >= 2 and (can_rewrite or not self.needs_nan_correction)

    @property
    def config_family(self) -> tuple[int, ...]:
        """The key among whose plans only the best is offered to the autotuner."""
        return self.config.tile_n, self.config.tile_k, self.config.groups_per_tile

    @functools.cached_property
    def estimated_cycles(self) -> float:
        problem, config = self.problem, self.config
        load_count = _estimate_load_count(problem, config.tile_shape, config.taps_per_load)
        row_bytes = config.tile_k * problem.dtype.itemsize
        wgmma_count = _count_wgmmas(config.taps_per_load, math.prod(config.tile_shape), row_bytes)
        step_cycles = cost_model.estimate_step_cycles(
            compute_cycles=wgmma_count * cost_model.estimate_wgmma_cycles(config.tile_n),
            loaded_bytes=sum(self._stage_row_counts) * max(row_bytes, 48),  # short rows are slow
            stage_count=self.stage_count,
        )
        main_loop_cycles = self.k_tile_count * load_count * step_cycles + 100

        epilogue_tile_count = self.warpgroup_tile_m // WGMMA_M
        epilogue_tile_count *= config.tile_n // self.epilogue_tile_n
        epilogue_cycles = epilogue_tile_count * (120 + 2 * self.epilogue_tile_n)
        overlapped_cycles = (main_loop_cycles + epilogue_cycles) / self.consumer_group_count
        tile_cycles = max(main_loop_cycles, overlapped_cycles)

        wave_count = cdiv(math.prod(self.tile_counts), problem.launch_config.sm_count)
        overhead_cycles = cost_model.estimate_padding_cycles(problem, config.tile_shape)
        overhead_cycles += (not self.reads_stored_weights) * cost_model.LAUNCH_CYCLES
        return wave_count * tile_cycles + epilogue_cycles + overhead_cycles


@functools.lru_cache(maxsize=256)
def get_forward_plans(
    problem: GemmProblem, out_dtype: np.dtype, has_residual: bool
) -> list[GemmForwardPlan]:
    """Return the best plan of each family for ``problem``, by increasing estimated cost."""
    plans = (
        GemmForwardPlan(problem, config, out_dtype, has_residual)
        for config in _generate_configs(problem, out_dtype, has_residual)
    )
    return ranking.rank_configs(
        (plan for plan in plans if plan.is_feasible),
        lambda plan: plan.config_family,
        lambda plan: plan.estimated_cycles,
    )


def _count_wgmmas(taps_per_load: int, row_count: int, row_bytes: int) -> int:
    """Return the wgmma instructions of one step for ``row_count`` rows of ``row_bytes``."""
    return taps_per_load * (row_count // WGMMA_M) * (row_bytes // WGMMA_K_BYTES)


@functools.lru_cache(maxsize=1024)
def _estimate_axis_load_count(axis: PolyphaseAxis, tile_extent: int, taps_per_load: int) -> float:
    """Return the mean number of loads along ``axis``, over a sample of up to 32 tiles."""
    tile_starts = range(0, axis.outputs_per_phase, tile_extent)
    sampled_starts = tile_starts[:: cdiv(len(tile_starts), 32)]
    phases, starts = np.meshgrid(range(axis.phase_count), sampled_starts)
    first_load, end_load = axis.get_load_range(phases, starts, tile_extent, taps_per_load)
    return float(np.mean(end_load - first_load))


def _estimate_load_count(problem: GemmProblem, tile_shape: Shape, taps_per_load: int) -> float:
    """Return the mean number of loads for one tile and one ``tile_k`` of input channels."""
    taps_by_axis = taps_per_load, *[1] * len(tile_shape)
    return math.prod(map(_estimate_axis_load_count, problem.spatial_axes, tile_shape, taps_by_axis))


def _choose_tile_n_options(problem: GemmProblem, alignment: int) -> set[int]:
    """Return multiples of ``alignment`` that split the output channels of a group evenly."""
    limits = (64, 128, 160, WGMMA_MAX_N)
    channel_count = problem.group_out_channels
    if problem.group_count > 1:  # a tile must not extend into the next group
        multiples = range(alignment, WGMMA_MAX_N + 1, alignment)
        divisors = [tile_n for tile_n in multiples if channel_count % tile_n == 0]
        return {max(tile_n for tile_n in divisors if tile_n <= limit) for limit in limits}
    even_splits = (cdiv(channel_count, cdiv(channel_count, limit)) for limit in limits)
    return {
        round_up(tile_n, multiple)
        for tile_n in even_splits
        for multiple in (alignment, 64 if tile_n > 32 else alignment)
    }


def _choose_tile_shapes(problem: GemmProblem, tile_m: int, taps_per_load: int) -> list[Shape]:
    """Return the tile shapes with the fewest steps, the fewest loaded rows and least padding."""

    @functools.cache
    def count_steps(tile_shape: Shape) -> float:
        tile_count = math.prod(problem.count_tiles(tile_shape))
        return tile_count * _estimate_load_count(problem, tile_shape, taps_per_load)

    def count_loaded_rows(tile_shape: Shape) -> float:
        input_shape = problem.get_input_tile_shape(tile_shape, taps_per_load)
        return count_steps(tile_shape) * math.prod(input_shape)

    def estimate_padding(tile_shape: Shape) -> float:
        return cost_model.estimate_padding_cycles(problem, tile_shape)

    shapes = sorted(problem.generate_tile_shapes(tile_m, taps_per_load), key=count_loaded_rows)
    criteria = count_steps, count_loaded_rows, estimate_padding
    return list(dict.fromkeys(min(shapes, key=criterion) for criterion in criteria if shapes))


def _get_register_limits(out_dtype: np.dtype, has_residual: bool) -> tuple[int, int]:
    """Return the most rows and accumulator elements that a warpgroup holds without spilling."""
    if out_dtype.itemsize > 1:
        return 4 * WGMMA_M, 160 * WARPGROUP_THREADS
    # The requantization parameters occupy registers too.
    if has_residual:
        return WGMMA_M, 64 * WARPGROUP_THREADS
    return 4 * WGMMA_M, 96 * WARPGROUP_THREADS


def _generate_configs(
    problem: GemmProblem, out_dtype: np.dtype, has_residual: bool
) -> Iterator[GemmForwardConfig]:
    is_basic = problem.launch_config.uses_basic_tma
    alignment = (max(SWIZZLE_BYTES) if is_basic else min(SWIZZLE_BYTES)) // out_dtype.itemsize
    if problem.dtype.kind == "i":
        alignment = max(alignment, 16)  # as the integer wgmma requires
    max_rows, max_accumulator_size = _get_register_limits(out_dtype, has_residual)
    tap_count_gcd = math.gcd(*map(len, problem.spatial_axes[0].phase_taps))

    for taps_per_load, tile_m in itertools.product(range(1, 33), (64, 128, 256, 512)):
        if tap_count_gcd % taps_per_load:
            continue
        for tile_shape, groups_per_tile, warpgroups_per_tile in itertools.product(
            _choose_tile_shapes(problem, tile_m, taps_per_load),
            problem.get_groups_per_tile_options(alignment),
            (1, 2),
        ):
            row_count = tile_m // warpgroups_per_tile
            if not WGMMA_M <= row_count <= max_rows:
                continue
            max_tile_n = min(WGMMA_MAX_N, max_accumulator_size // row_count)
            options = _choose_tile_n_options(problem.merge_groups(groups_per_tile), alignment)
            for tile_n, row_bytes in itertools.product(options, SWIZZLE_BYTES):
                wgmma_count = _count_wgmmas(taps_per_load, row_count, row_bytes)
                if tile_n <= max_tile_n and wgmma_count <= _MAX_WGMMAS_PER_STEP:
                    yield GemmForwardConfig(
                        tile_shape=tile_shape,
                        tile_n=tile_n,
                        tile_k=row_bytes // problem.dtype.itemsize,
                        taps_per_load=taps_per_load,
                        warpgroups_per_tile=warpgroups_per_tile,
                        groups_per_tile=groups_per_tile,
                    )
