"""Tunable parameters of the depthwise kernels, their derived sizes and their estimated cost.

A warpgroup's vector is one spatial position of several batch elements and channels, so strides
and taps are only indices into shared memory. A thread block computes consecutive tiles along the
first spatial axis, one in each step.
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
from pallas_kernels.gpu import device_info
from pallas_kernels.gpu.circular_buffer import MAX_WINDOW_SIZE, get_slot_count
from pallas_kernels.gpu.depthwise.problem import DepthwiseProblem, TileAxis, make_tile_axis
from pallas_kernels.gpu.kernel_types import Shape
from pallas_kernels.gpu.tma import TmaBox, align_channels

ELEMENTS_PER_THREAD = 2
VECTOR_SIZE = ELEMENTS_PER_THREAD * device_info.WARPGROUP_THREADS
STORE_SLOT_COUNT = 2  # the threads write one slot while TMA stores the other
MAX_TAPS = 49  # a thread keeps every tap in registers
MAX_BACKWARD_TAPS = 32  # and in the backward kernel, its gradient too
_MAX_TILE_POSITIONS = 16  # a thread also keeps an accumulator for each position of a tile
_MAX_BACKWARD_VECTOR_PAIRS = 40  # in registers: one for each tap and each position of a tile
_MAX_SHARED_MEMORY_BYTES = 108 << 10  # so that two thread blocks fit on an SM


class DepthwiseConfig(NamedTuple):
    """The tunable parameters of the depthwise kernels."""

    y_tile_shape: Shape  # the positions of y that a tile covers along each spatial axis
    vector_channels: int  # the channels in a vector; batch elements fill the rest
    steps_per_block: int = 1


@dataclasses.dataclass(frozen=True)
class DepthwisePlan:
    """A ``config`` applied to a ``problem``, with the sizes that follow from both."""

    problem: DepthwiseProblem
    config: DepthwiseConfig

    def __str__(self) -> str:
        return format_config_name(self)

    @functools.cached_property
    def tile_axes(self) -> tuple[TileAxis, ...]:
        return tuple(
            make_tile_axis(axis, y_extent, self.problem.is_transposed)
            for axis, y_extent in zip(self.problem.conv_axes, self.config.y_tile_shape)
        )

    @property
    def output_tile_shape(self) -> Shape:
        return tuple(axis.output_extent for axis in self.tile_axes)

    @property
    def vector_shape(self) -> tuple[int, int]:
        """The batch elements and the channels of a vector."""
        return VECTOR_SIZE // self.config.vector_channels, self.config.vector_channels

    @property
    def window_size(self) -> int:
        """The number of input boxes that a step reads."""
        return cdiv(self.tile_axes[0].input_extent, self.tile_axes[0].input_step)

    @functools.cached_property
    def input_box(self) -> TmaBox:
        batch_extent, channel_extent = self.vector_shape
        first_axis, *other_axes = self.tile_axes
        extents = first_axis.input_step, *(axis.input_extent for axis in other_axes)
        return TmaBox((batch_extent, *extents, channel_extent), self.problem.dtype)

    @functools.cached_property
    def output_box(self) -> TmaBox:
        batch_extent, channel_extent = self.vector_shape
        extents = batch_extent, *self.output_tile_shape, channel_extent
        return TmaBox(extents, self.problem.out_dtype)

    @functools.cached_property
    def tile_counts(self) -> Shape:
        """The number of tiles along the batch, each spatial axis and the channels."""
        return tuple(map(cdiv, self.problem.aligned_output_shape, self.output_box.extents))

    @property
    def grid_shape(self) -> Shape:
        """The number of thread blocks along the batch, each spatial axis and the channels."""
        batch_tile_count, step_count, *other_counts = self.tile_counts
        return batch_tile_count, cdiv(step_count, self.config.steps_per_block), *other_counts

    @property
    def is_feasible(self) -> bool:
        """Whether the buffers fit in shared memory and TMA can copy the boxes."""
        problem = self.problem
        output_slot_count = problem.tiled_operand_count * get_slot_count()
        output_slot_count += problem.stores_output * STORE_SLOT_COUNT
        input_slot_count = get_slot_count(self.window_size)
        input_slot_count += (problem.input_count - 1) * get_slot_count()
        byte_count = input_slot_count * self.input_box.byte_count
        byte_count += output_slot_count * self.output_box.byte_count
        return (
            byte_count <= _MAX_SHARED_MEMORY_BYTES
            and max(self.input_box.extents) <= device_info.TMA_MAX_EXTENT
            and self.window_size <= MAX_WINDOW_SIZE
            and not self.output_box.has_store_overrun(problem.aligned_output_shape)
            and (problem.conv_kind != "backward" or self._supports_backward)
        )

    @property
    def _supports_backward(self) -> bool:
        pair_count = self.problem.tap_count + math.prod(self.output_tile_shape)
        return pair_count <= _MAX_BACKWARD_VECTOR_PAIRS and self._loads_all_of_dy

    @property
    def _loads_all_of_dy(self) -> bool:
        """Whether the bias gradient sees every position, although some may read only padding."""
        axes = zip(self.tile_axes, self.tile_counts[1:], self.problem.conv_axes)
        return all(
            axis.input_origin <= 0
            and axis.input_origin + (count - 1) * axis.input_step + axis.input_extent
            >= conv_axis.output_length
            for axis, count, conv_axis in axes
        )

    @property
    def config_family(self) -> tuple[int, bool]:
        """The key among whose plans only the best is offered to the autotuner."""
        has_many_waves = math.prod(self.grid_shape) > 4 * self.problem.launch_config.sm_count
        return self.config.vector_channels, has_many_waves

    @functools.cached_property
    def estimated_cycles(self) -> float:
        problem, axes = self.problem, self.tile_axes
        load_count = math.prod(
            len({product.input_offset for product in axis.products}) for axis in axes
        )
        product_count = math.prod(len(axis.products) for axis in axes)
        position_count = math.prod(self.output_tile_shape)
        instruction_count = 3 * load_count + 2 * product_count + 8 * position_count + 150
        if problem.conv_kind == "backward":
            chunk_position_count = math.prod(self.input_box.extents[1:-1])
            instruction_count += 2 * product_count + 3 * position_count
            instruction_count += (5 + 8 * problem.has_residual) * chunk_position_count

        # Only the positions that are new in a step come from beyond the L2 cache.
        new_input_bytes = math.prod(axis.input_step for axis in axes) * VECTOR_SIZE
        new_input_bytes *= problem.input_count * problem.dtype.itemsize
        output_box_count = problem.tiled_operand_count + problem.stores_output
        memory_bytes = new_input_bytes + output_box_count * self.output_box.byte_count
        overhead = _estimate_copy_overhead(problem, self.config.vector_channels)
        loaded_bytes = problem.input_count * self.input_box.byte_count
        load_cycles = overhead * loaded_bytes / device_info.L2_BYTES_PER_CYCLE
        memory_cycles = overhead * memory_bytes / device_info.MEMORY_BYTES_PER_CYCLE
        step_cycles = (
            max(instruction_count, memory_cycles) + load_cycles / 2 + instruction_count / 4
        )

        weight_cycles = problem.tap_count * VECTOR_SIZE * 4 / device_info.L2_BYTES_PER_CYCLE
        weight_cycles *= {"filter_grad": 4, "backward": 5}.get(problem.conv_kind, 1)
        setup_cycles = 500 + (self.window_size - 1) * load_cycles + weight_cycles
        # The last thread block on an SM runs alone, so nothing hides its latency.
        wave_count = cdiv(math.prod(self.grid_shape), problem.launch_config.sm_count) + 0.5
        return wave_count * (self.config.steps_per_block * step_cycles + setup_cycles)


def format_config_name(plan: DepthwisePlan) -> str:
    """Return the name of ``plan`` in the autotuning cache. Changing it invalidates entries."""
    tile = "x".join(map(str, plan.output_tile_shape))
    return f"tile={tile} channels={plan.config.vector_channels} bands={plan.grid_shape[1]}"


@functools.lru_cache(maxsize=256)
def get_plans(problem: DepthwiseProblem) -> list[DepthwisePlan]:
    """Return the best plan of each family, by increasing estimated cost; none if no tile fits."""
    return ranking.rank_configs(
        _generate_plans(problem),
        lambda plan: plan.config_family,
        lambda plan: plan.estimated_cycles,
    )


def _estimate_copy_overhead(problem: DepthwiseProblem, vector_channels: int) -> float:
    """Return the factor by which contiguous rows of ``vector_channels`` slow a copy down."""
    return 1 + 32 / (vector_channels * problem.dtype.itemsize)


def _choose_vector_channels(problem: DepthwiseProblem) -> list[int]:
    """Return the two channel counts that waste the fewest lanes and the least bandwidth."""
    if problem.is_segmented:
        return [VECTOR_SIZE]

    def estimate_cost(vector_channels: int) -> float:
        vector_count = cdiv(problem.batch_size, VECTOR_SIZE // vector_channels)
        vector_count *= cdiv(problem.aligned_output_shape[-1], vector_channels)
        return vector_count * _estimate_copy_overhead(problem, vector_channels)

    minimum = align_channels(1, problem.narrowest_dtype)
    candidates = [count for count in (256, 128, 64, 32, 16, 8) if count >= minimum]
    return sorted(candidates, key=estimate_cost)[:2]


def _generate_y_tile_shapes(problem: DepthwiseProblem) -> Iterator[Shape]:
    """Yield the tiles that fit in registers, each the smallest for its number of tiles."""
    strides = [axis.stride if problem.is_transposed else 1 for axis in problem.conv_axes]
    extents_by_axis = []
    for stride, output_size in zip(strides, problem.aligned_output_shape[1:]):
        y_size = cdiv(output_size, stride)
        tile_counts = (cdiv(y_size, limit) for limit in range(1, _MAX_TILE_POSITIONS + 1))
        extents_by_axis.append(sorted({cdiv(y_size, tile_count) for tile_count in tile_counts}))
    for y_tile_shape in itertools.product(*extents_by_axis):
        if math.prod(y_tile_shape) * math.prod(strides) <= _MAX_TILE_POSITIONS:
            yield y_tile_shape


def _generate_plans(problem: DepthwiseProblem) -> Iterator[DepthwisePlan]:
    sm_count = problem.launch_config.sm_count
    for vector_channels, y_tile_shape in itertools.product(
        _choose_vector_channels(problem), _generate_y_tile_shapes(problem)
    ):
        plan = DepthwisePlan(problem, DepthwiseConfig(y_tile_shape, vector_channels))
        if not plan.is_feasible:
            continue
        step_count = plan.tile_counts[1]
        blocks_per_split = math.prod(plan.tile_counts) // step_count
        split_counts = {
            max(1, wave_count * sm_count // blocks_per_split) for wave_count in (0, 2, 4, 8, 16)
        }
        for split_count in split_counts:
            config = plan.config._replace(steps_per_block=cdiv(step_count, split_count))
            yield DepthwisePlan(problem, config)
