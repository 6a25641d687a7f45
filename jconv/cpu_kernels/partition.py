"""The division of a pass into tasks.

A task owns a range of the channels and a run of consecutive tiles. It packs its weights once, or
keeps its part of the filter gradient in scratch, for the whole run. Runs of a filter gradient write
partial sums, which a later stage adds in a fixed order, so no result depends on scheduling.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from jconv.cpu_kernels.codegen.builder import Builder
from jconv.cpu_kernels.codegen.function import Index, unravel_index
from jconv.cpu_kernels.machine import Machine
from jconv.cpu_kernels.problem import Image, KernelProblem
from jconv.cpu_kernels.programs.program import Extent
from jconv.cpu_kernels.sizes import cdiv, round_up

MAX_PARTIAL_SUM_BYTES = 32 << 20
# Cycles for which a core waits on one byte from outside its level-2 cache.
MEMORY_CYCLES_PER_BYTE = 0.18

_THREAD_START_CYCLES = 40_000
_TASK_CYCLES = 300
# The hardware prefetcher takes some cache lines to detect each contiguous run.
_RUN_START_BYTES = 700
_HALO_MISS_RATE = 0.3
# An image of this size stays in the last-level cache, and costs this share of a larger one.
_CACHED_IMAGE_BYTES, _CACHED_IMAGE_COST = 8 << 20, 0.5


class Extents(NamedTuple):
    """A size along each dimension that tasks divide."""

    groups: int
    x: int  # channels of a group
    y: int  # features of a group
    grid: tuple[int, ...]

    def get_width(self, image: Image) -> int:
        return self.x if image == "x" else self.y


class Range(NamedTuple):
    start: Index
    length: Index


class ChannelRanges(NamedTuple):
    groups: Range
    x: Range
    y: Range

    def get_range(self, image: Image) -> Range:
        return self.x if image == "x" else self.y


class TileCost(NamedTuple):
    """Estimates for one whole tile of one whole range of channels."""

    tile_cycles: float
    task_cycles: float  # once for each run of tiles
    scratch_bytes: int


class Partition(NamedTuple):
    totals: Extents
    tile: Extents
    run_count: int
    scratch_bytes: int  # estimated
    cycles: float  # estimated elapsed time

    @property
    def range_counts(self) -> list[int]:
        return list(map(cdiv, self.totals[:3], self.tile[:3]))

    @property
    def task_count(self) -> int:
        return math.prod(self.range_counts) * self.run_count

    def emit_task_ranges(self, builder: Builder) -> tuple[Index, ChannelRanges]:
        """The run index and the channels of ``builder.task``. Concurrent tasks share a run."""
        run, *indices = unravel_index(builder.task, [self.run_count, *self.range_counts])
        return run, ChannelRanges(*_emit_ranges(builder, indices, self.tile[:3], self.totals[:3]))

    def emit_tile_loop(self, builder: Builder, run: Index) -> Iterator[list[Range]]:
        """Yields the grid points of each tile of ``run``."""
        counts = list(map(cdiv, self.totals.grid, self.tile.grid))
        first, end = ((run + i) * math.prod(counts) // self.run_count for i in (0, 1))
        for tile in builder.emit_loop(first, end):
            indices = unravel_index(tile, counts)
            yield _emit_ranges(builder, indices, self.tile.grid, self.totals.grid)


def _emit_ranges(
    builder: Builder, indices: Sequence[Index], sizes: Sequence[int], totals: Sequence[int]
) -> list[Range]:
    starts = [index * size for index, size in zip(indices, sizes)]
    return [
        Range(start, builder.emit_minimum(total - start, size))
        for start, size, total in zip(starts, sizes, totals)
    ]


def get_totals(problem: KernelProblem) -> Extents:
    """The channels, and a grid that covers every position that is written or summed."""
    sums_x = problem.returns_bias_grad and problem.gradient_image == "x"
    covers_x = problem.output_image == "x" or sums_x
    covers_y = problem.output_image == "y" or problem.returns_filter_grad
    grid = tuple(
        max(covers_x * cdiv(axis.input_size, axis.stride), covers_y * axis.output_size)
        for axis in problem.axes
    )
    return Extents(problem.group_count, problem.group_channels, problem.group_features, grid)


def choose_partition(
    problem: KernelProblem,
    machine: Machine,
    totals: Extents,
    units: Extents,
    estimate_tile: Callable[[Extents], TileCost],
) -> Partition:
    """The fastest partition that a local search finds. Tiles are multiples of ``units``."""
    options = [
        _list_sizes(total, unit)
        for total, unit in zip((*totals[:3], *totals.grid), (*units[:3], *units.grid))
    ]

    @functools.cache
    def get_partition(levels: tuple[int, ...]) -> Partition:
        groups, x, y, *grid = (sizes[level] for sizes, level in zip(options, levels))
        tile = Extents(groups, x, y, tuple(grid))
        return _choose_runs(problem, machine, totals, tile, estimate_tile(tile))

    def get_cycles(levels: tuple[int, ...]) -> float:
        return get_partition(levels).cycles

    def list_neighbours(levels: tuple[int, ...], change: int) -> list[tuple[int, ...]]:
        return [
            (*levels[:axis], level + change, *levels[axis + 1 :])
            for axis, level in enumerate(levels)
            if 0 <= level + change < len(options[axis])
        ]

    # Shrink a single tile greedily, until it fits the cache easily and has become slower.
    best = current = (0,) * len(options)
    while smaller := list_neighbours(current, 1):
        current = min(smaller, key=get_cycles)
        best = min(best, current, key=get_cycles)
        is_small = get_partition(current).scratch_bytes < machine.cache_bytes / 4
        if is_small and get_cycles(current) > 1.1 * get_cycles(best):
            break
    # Then trade one dimension's size for another's.
    while True:
        larger, smaller = list_neighbours(best, -1), list_neighbours(best, 1)
        exchanges = [each for levels in larger for each in list_neighbours(levels, 1)]
        current, best = best, min([best, *larger, *smaller, *exchanges], key=get_cycles)
        if best == current:
            return get_partition(best)


def _list_sizes(total: int, unit: int) -> list[int]:
    """Multiples of ``unit`` that divide ``total`` evenly into 1, 2, 3, 4, 6, 8, 12, ... parts."""
    sizes: dict[int, None] = {}
    part_count = 1
    while unit not in sizes:
        sizes[round_up(cdiv(total, part_count), unit)] = None
        part_count += max(1, 1 << part_count.bit_length() >> 2)
    return list(sizes)


def _choose_runs(
    problem: KernelProblem, machine: Machine, totals: Extents, tile: Extents, cost: TileCost
) -> Partition:
    threads = machine.thread_count
    range_count = math.prod(map(cdiv, totals[:3], tile[:3]))
    tile_count = math.prod(map(cdiv, totals.grid, tile.grid))
    # Tiles at the edges are partial.
    whole_tiles = math.prod((*totals[:3], *totals.grid)) / math.prod((*tile[:3], *tile.grid))
    tiles_cycles = (0.8 * whole_tiles + 0.2 * range_count * tile_count) * cost.tile_cycles
    partial_bytes = problem.returns_filter_grad * problem.weight_count
    partial_bytes *= problem.accumulator_dtype.itemsize
    max_runs = min(tile_count, max(1, MAX_PARTIAL_SUM_BYTES // max(partial_bytes, 1)))

    def estimate_cycles(run_count: int) -> float:
        task_count, overhead = range_count * run_count, cost.task_cycles + _TASK_CYCLES
        total = tiles_cycles + task_count * overhead
        if run_count > 1:
            total += 2 * run_count * partial_bytes * MEMORY_CYCLES_PER_BYTE
        if task_count == 1:
            return total
        longest = cdiv(tile_count, run_count) * cost.tile_cycles + overhead
        elapsed = min(cdiv(task_count, threads) * longest, total / threads + longest)
        # Threads start and run unevenly, which shorter tasks absorb.
        return max(elapsed, total / threads) + 0.15 * longest + _THREAD_START_CYCLES

    run_counts = {1} | {min(max_runs, cdiv(threads * n, range_count)) for n in (1, 2, 4, 12)}
    cycles, run_count = min((estimate_cycles(count), count) for count in run_counts)
    return Partition(totals, tile, run_count, cost.scratch_bytes, cycles)


def estimate_transfer_cycles(
    problem: KernelProblem,
    image: Image,
    tile: Extents,
    extents: Sequence[int],
    lanes: int,
    is_transposed: bool,
) -> float:
    """Of copying a box of ``image`` with ``extents`` positions between memory and scratch."""
    width = problem.get_group_width(image)
    channel_stride = getattr(problem.channel_strides, image)
    dimensions = [
        (channel_stride, min(tile.get_width(image), width)),
        (channel_stride * width, min(tile.groups, problem.group_count)),
        *(
            (axis.get_memory_stride(image), min(extent, axis.get_size(image)))
            for axis, extent in zip(problem.axes, extents)
        ),
    ]
    element_count = contiguous_count = 1
    for stride, count in sorted(dimensions):
        element_count *= count
        contiguous_count *= count if stride == contiguous_count else 1
    array_count, vector_cycles = 1, 1.5
    if program := problem.get_load_program(image):
        array_count = sum(each.extent is Extent.FULL for each in program.inputs.values())
        vector_cycles += program.vector_cycles
    array_count += bool(problem.activation_grad and image == problem.gradient_image)
    # Most of a halo is still in the cache from the previous tile.
    own_count = math.prod(
        min(count, size * (axis.stride if image == "x" else 1))
        for (_, count), size, axis in zip(dimensions[2:], tile.grid, problem.axes)
    )
    own_share = own_count / math.prod(count for _, count in dimensions[2:])
    byte_count = element_count * (problem.dtype.itemsize + _RUN_START_BYTES / contiguous_count)
    byte_count *= own_share + _HALO_MISS_RATE * (1 - own_share)
    if problem.get_element_count(image) * problem.dtype.itemsize < _CACHED_IMAGE_BYTES:
        byte_count *= _CACHED_IMAGE_COST
    memory_cycles = byte_count * array_count * MEMORY_CYCLES_PER_BYTE
    channel_count = dimensions[0][1] * dimensions[1][1]
    vector_count = math.prod(extents) * channel_count / lanes
    return (
        memory_cycles
        + vector_count * vector_cycles
        + is_transposed * element_count / lanes * 7
        + 100
    )
