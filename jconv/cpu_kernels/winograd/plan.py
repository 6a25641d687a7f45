"""The cells, the chunks of channels and the tiles of one Winograd pass."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from jconv.cpu_kernels.machine import Machine
from jconv.cpu_kernels.partition import (
    MEMORY_CYCLES_PER_BYTE,
    Extents,
    Partition,
    TileCost,
    choose_partition,
    estimate_transfer_cycles,
    get_totals,
)
from jconv.cpu_kernels.problem import Image, KernelProblem
from jconv.cpu_kernels.sizes import cdiv, choose_block_size, round_up
from jconv.cpu_kernels.windows import Span
from jconv.cpu_kernels.winograd.transforms import (
    AxisTransform,
    estimate_transform_cycles,
    get_max_cell_size,
    make_transform,
)

# The relative error in float32 is about 2e-7 times the growth of all axes, and must be under 1e-5.
_MAX_GROWTH = 25
_MAX_PRODUCTS = 1000  # of one cell
_CANDIDATE_COUNT = 3  # of cell shapes that are partitioned
_CHUNK_SIZE, _MAX_SHARED_CHUNK_SIZE = 32, 256  # channels
_MAX_SHARED_BYTES = 24 << 20
_CACHE_SHARE = 1.5  # of the level-2 cache; a pass accesses its arrays one after another


class WinogradPlan(NamedTuple):
    """One pass.

    Attributes:
        chunk_size: The channels of its source that an image pass transforms at a time.
        shares_weights: Whether an earlier stage transforms the weights once, for all tasks.
        column_block: The columns of one panel of the weights, and of one register block.
    """

    problem: KernelProblem
    transforms: tuple[AxisTransform, ...]
    chunk_size: int
    shares_weights: bool
    column_block: int
    partition: Partition


def get_spans(transforms: Sequence[AxisTransform], tile: Extents, is_source: bool) -> list[Span]:
    """Of a tile's source or output. A value outside the image would reach the rest of its cell."""
    return [
        (each.source if is_source else each.output).get_span(each.get_last_cell_start(size), True)
        for each, size in zip(transforms, tile.grid)
    ]


def _list_cell_shapes(problem: KernelProblem) -> Iterator[tuple[AxisTransform, ...]]:
    """Those that save multiplications within the accuracy contract."""
    image = problem.output_image or "y"
    options = []
    for axis in problem.axes:
        limit = get_max_cell_size(axis, image)
        options.append([make_transform(axis, image, size) for size in range(1, limit + 1)])
    for transforms in itertools.product(*options):
        is_accurate = math.prod(each.growth for each in transforms) <= _MAX_GROWTH
        is_small = math.prod(each.product_count for each in transforms) <= _MAX_PRODUCTS
        if is_accurate and is_small:
            yield transforms


@functools.lru_cache(maxsize=1024)
def plan_pass(problem: KernelProblem, machine: Machine) -> WinogradPlan | None:
    """The fastest plan for a problem with one pass, or None if its cells would be too large."""
    totals = get_totals(problem)

    def rank_cells(transforms: Sequence[AxisTransform]) -> float:
        """Per channel and feature: the products, and the transform of the weights."""
        cell_count = math.prod(
            cdiv(size, each.period) * each.interleaving
            for size, each in zip(totals.grid, transforms)
        )
        return math.prod(each.product_count for each in transforms) * (cell_count + 8)

    lanes = machine.get_lane_count(problem.accumulator_dtype)
    depth = problem.get_group_width(problem.source_image)
    vector_count = cdiv(problem.get_group_width(problem.output_image or "y"), lanes)
    column_block = lanes * (3 if vector_count % 6 == 3 else min(vector_count, 2))
    widths = {"x": lanes, "y": column_block}
    if problem.output_image:
        widths = {problem.output_image: column_block, problem.source_image: depth}

    plans = []
    for transforms in sorted(_list_cell_shapes(problem), key=rank_cells)[:_CANDIDATE_COUNT]:
        units = Extents(1, widths["x"], widths["y"], tuple(each.period for each in transforms))
        for chunk_size, shares_weights in _list_weight_options(problem, transforms, lanes):
            estimator = _TileEstimator(problem, machine, transforms, chunk_size, shares_weights)
            partition = choose_partition(problem, machine, totals, units, estimator)
            if shares_weights:
                cycles = estimator.estimate_shared_cycles() / machine.thread_count
                partition = partition._replace(cycles=partition.cycles + cycles)
            plans.append(
                WinogradPlan(
                    problem, transforms, chunk_size, shares_weights, column_block, partition
                )
            )
    return min(plans, key=lambda plan: plan.partition.cycles, default=None)


def _list_weight_options(
    problem: KernelProblem, transforms: Sequence[AxisTransform], lanes: int
) -> Iterator[tuple[int, bool]]:
    """``(chunk_size, shares_weights)``."""
    depth = problem.get_group_width(problem.source_image)
    if not problem.output_image or depth <= 2 * _CHUNK_SIZE:
        yield depth, False
        return
    product_count = math.prod(each.product_count for each in transforms)
    shared_bytes = problem.weight_count / problem.tap_count * product_count
    if shared_bytes * problem.accumulator_dtype.itemsize <= _MAX_SHARED_BYTES:
        yield min(depth, choose_block_size(depth, _MAX_SHARED_CHUNK_SIZE, lanes)), True
    yield choose_block_size(depth, _CHUNK_SIZE, lanes), False


class _TileEstimator:
    """Estimates the cycles and the scratch memory of a tile."""

    def __init__(
        self,
        problem: KernelProblem,
        machine: Machine,
        transforms: Sequence[AxisTransform],
        chunk_size: int,
        shares_weights: bool,
    ) -> None:
        self._problem, self._machine = problem, machine
        self._transforms, self._chunk_size = transforms, chunk_size
        self._shares_weights = shares_weights
        self._lanes = machine.get_lane_count(problem.accumulator_dtype)
        self._vector_memory_cycles = machine.vector_bytes * MEMORY_CYCLES_PER_BYTE
        self._product_count = math.prod(each.product_count for each in transforms)
        self._source_cycles = estimate_transform_cycles([t.source.matrix for t in transforms])
        self._output_cycles = estimate_transform_cycles([t.output.matrix.T for t in transforms])
        self._weight_cycles = estimate_transform_cycles([t.weights for t in transforms])
        self._weight_cycles += problem.tap_count * (4 + self._vector_memory_cycles)

    def estimate_shared_cycles(self) -> float:
        """Of the stage that transforms all weights, on one thread."""
        vector_count = self._problem.weight_count / self._problem.tap_count / self._lanes
        return vector_count * (
            self._weight_cycles + self._product_count * self._vector_memory_cycles
        )

    def __call__(self, tile: Extents) -> TileCost:
        problem, itemsize = self._problem, self._problem.accumulator_dtype.itemsize
        lanes = self._lanes
        column_image: Image = problem.output_image or "y"
        depth, width = tile.get_width(problem.source_image), tile.get_width(column_image)
        chunk_size = min(depth, self._chunk_size)
        cell_count = math.prod(n // each.cell_size for n, each in zip(tile.grid, self._transforms))

        cycles = scratch_size = 0.0
        for image, channel_count, transform_cycles in (
            (problem.source_image, chunk_size, self._source_cycles),
            (column_image, width, self._output_cycles),
        ):
            spans = get_spans(self._transforms, tile, image == problem.source_image)
            extents = [span.extent for span in spans]
            is_transposed = getattr(problem.channel_strides, image) > 1
            one_group = tile._replace(groups=1)
            cycles += estimate_transfer_cycles(
                problem, image, one_group, extents, lanes, is_transposed
            )
            cycles += cell_count * cdiv(tile.get_width(image), lanes) * transform_cycles
            scratch_size += (math.prod(extents) + self._product_count * cell_count) * channel_count

        weight_vectors = depth * cdiv(width, lanes)
        reduction_length = chunk_size if problem.output_image else cell_count
        row_count = cell_count if problem.output_image else depth
        step_cycles = 0.55 * (1 + 6 / reduction_length + 2 / row_count + 0.2 * lanes / width)
        cycles += self._product_count * cell_count * weight_vectors * step_cycles
        if self._shares_weights:  # they stream from memory, partly during the multiplications
            cycles += 0.5 * self._product_count * weight_vectors * self._vector_memory_cycles
        else:
            point_count = self._product_count + problem.tap_count
            scratch_size += point_count * chunk_size * round_up(width, lanes)
        weight_cycles = 0 if self._shares_weights else weight_vectors * self._weight_cycles

        scratch_bytes = int(scratch_size * itemsize)
        overflow = math.log2(max(1, scratch_bytes / (_CACHE_SHARE * self._machine.cache_bytes)))
        chunk_count = cdiv(depth, chunk_size)
        cycles += overflow * scratch_bytes * chunk_count * MEMORY_CYCLES_PER_BYTE
        if chunk_count > 1 or tile.groups > 1:  # the weights are transformed for each tile
            return TileCost(tile.groups * (cycles + weight_cycles), 0, scratch_bytes)
        return TileCost(cycles, weight_cycles, scratch_bytes)
