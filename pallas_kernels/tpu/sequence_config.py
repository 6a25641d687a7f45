"""Tile sizes and block specs of the sequence kernels."""

from __future__ import annotations

import dataclasses
import functools
import itertools
from typing import NamedTuple

import jax
import numpy as np

from pallas_kernels.common import ranking
from pallas_kernels.common.index_math import Index, cdiv, clamp_index
from pallas_kernels.tpu.device_info import LANE_COUNT
from pallas_kernels.tpu.launch import KernelSpec, OperandBlock
from pallas_kernels.tpu.problem import TpuSequenceProblem

MAX_TAPS = 64  # all taps are unrolled
MAX_SEGMENTED_TAPS = 31  # each tap has one bit of an int32 mask
INNER_TILE_LENGTH = 128  # an accumulator of this many rows takes a quarter of the registers

_MAX_UNROLLED_PRODUCTS = 1024  # inner tiles times taps in a kernel body
_STEP_OVERHEAD_CYCLES = 600


class TpuSequenceConfig(NamedTuple):
    """The tunable parameters of a sequence kernel."""

    tile_length: int
    tile_channels: int

    def __str__(self) -> str:
        """The config's name in the autotuning cache, which must not change."""
        return f"length={self.tile_length} width={self.tile_channels}"


class InputRange(NamedTuple):
    """The rows of one input block: a tile, or one of its halos."""

    start: int  # relative to the tile's first row
    length: int


@dataclasses.dataclass(frozen=True)
class TpuSequencePlan:
    """The sizes that follow from running ``problem`` with ``config``."""

    problem: TpuSequenceProblem
    config: TpuSequenceConfig

    @property
    def halos(self) -> tuple[int, int]:
        """The rows read before and after a tile: 0, or a power of two that divides its length."""
        offsets, min_length = self.problem.tap_offsets, _get_min_block_length(self.problem)

        def round_halo(row_count: int) -> int:
            return max(min_length, 1 << (row_count - 1).bit_length()) if row_count > 0 else 0

        return round_halo(-offsets[0]), round_halo(offsets[-1])

    @property
    def input_ranges(self) -> list[InputRange]:
        (before, after), length = self.halos, self.config.tile_length
        ranges = InputRange(-before, before), InputRange(0, length), InputRange(length, after)
        return [rows for rows in ranges if rows.length]

    @property
    def grid(self) -> tuple[int, int, int]:
        """Batch, channel tiles and position tiles."""
        problem, config = self.problem, self.config
        channel_tiles = cdiv(problem.channels, config.tile_channels)
        return problem.batch, channel_tiles, cdiv(problem.axis.output_length, config.tile_length)

    def _make_input_block(self, rows: InputRange) -> OperandBlock:
        blocks_per_tile = self.config.tile_length // rows.length
        last_block = cdiv(self.problem.axis.input_length, rows.length) - 1

        def get_index(batch: Index, channel: Index, tile: Index) -> tuple[Index, ...]:
            block = tile * blocks_per_tile + rows.start // rows.length
            return batch, clamp_index(block, last_block), channel

        shape = 1, rows.length, self.config.tile_channels
        return OperandBlock(shape, self.problem.types.dtype, get_index)

    def _make_output_block(self, dtype: np.dtype) -> OperandBlock:
        shape = 1, self.config.tile_length, self.config.tile_channels
        return OperandBlock(shape, dtype, lambda batch, channel, tile: (batch, tile, channel))

    @functools.cached_property
    def kernel_spec(self) -> KernelSpec:
        problem, types, (tile_length, tile_channels) = self.problem, self.problem.types, self.config
        input_blocks = [self._make_input_block(rows) for rows in self.input_ranges]
        mask = OperandBlock(
            (1, tile_length, 1), np.dtype(np.int32), lambda batch, _, tile: (batch, tile, 0)
        )
        inputs = [input_blocks, mask if problem.is_segmented else None]
        if problem.is_filter_grad:
            inputs.append(self._make_output_block(types.dtype))
            output = OperandBlock(
                (1, problem.tap_count + 1, 1, tile_channels),  # the last row is the bias gradient
                types.accumulator_dtype,
                lambda batch, channel, _: (batch, 0, 0, channel),
            )
        else:
            parameters = OperandBlock(
                (problem.tap_count + types.channel_vector_count, 1, tile_channels),
                types.accumulator_dtype,
                lambda batch, channel, tile: (0, 0, channel),
            )
            residual = None
            if types.residual_dtype is not None:
                residual = self._make_output_block(types.residual_dtype)
            inputs += [parameters, residual]
            output = self._make_output_block(types.out_dtype)
        scratch_shape = tile_channels // LANE_COUNT, tile_length + sum(self.halos), LANE_COUNT
        output_size = problem.batch * problem.axis.output_length * problem.channels
        return KernelSpec(
            name="sequence_filter_grad" if problem.is_filter_grad else "sequence",
            device=problem.device,
            grid=self.grid,
            parallel_axis_count=2 if problem.is_filter_grad else 3,
            inputs=inputs,
            outputs=[output],
            scratch=[jax.ShapeDtypeStruct(scratch_shape, types.accumulator_dtype)],
            largest_value_bytes=problem.device.get_tiled_bytes(
                scratch_shape[1:], types.accumulator_dtype
            ),
            flops=2 * output_size * problem.tap_count,
        )

    @property
    def estimated_cycles(self) -> float:
        """The cost of one batch element."""
        _, channel_tiles, position_tiles = self.grid
        row_count = self.config.tile_length + sum(self.halos) / 2
        step_cycles = row_count * self.config.tile_channels / LANE_COUNT + _STEP_OVERHEAD_CYCLES
        return channel_tiles * position_tiles * step_cycles

    @property
    def is_feasible(self) -> bool:
        """Whether the halos fit in adjacent tiles, and code size and VMEM are within limits."""
        tile_length, tile_channels = self.config
        inner_tile_count = cdiv(tile_length, INNER_TILE_LENGTH) * tile_channels // LANE_COUNT
        return (
            max(self.halos) <= tile_length
            and inner_tile_count * self.problem.tap_count <= _MAX_UNROLLED_PRODUCTS
            and self.kernel_spec.is_within_vmem_budget
        )


def _get_min_block_length(problem: TpuSequenceProblem) -> int:
    """Return a row count that is a whole number of hardware tiles in every dtype."""
    return problem.device.get_tile_rows(np.dtype(np.int8))


@functools.lru_cache(maxsize=256)
def get_plans(problem: TpuSequenceProblem) -> list[TpuSequencePlan]:
    """Return the best feasible plan of each tile length for ``problem``, by estimated cost."""
    tile_lengths = [_get_min_block_length(problem) << shift for shift in range(6)]
    channel_counts = range(LANE_COUNT, 8 * LANE_COUNT + 1, LANE_COUNT)
    plans = [
        TpuSequencePlan(problem, TpuSequenceConfig(tile_length, tile_channels))
        for tile_length, tile_channels in itertools.product(tile_lengths, channel_counts)
    ]
    return ranking.rank_configs(
        (plan for plan in plans if plan.is_feasible),
        get_family=lambda plan: plan.config.tile_length,
        get_cost=lambda plan: plan.estimated_cycles,
    )
