"""The register block and the tiles of an int8 kernel, from estimates of their cycles."""

from __future__ import annotations

import dataclasses
import functools
import math

from jconv.cpu_kernels import partition
from jconv.cpu_kernels.int8.packing import Packing, choose_packing
from jconv.cpu_kernels.int8.problem import Int8Problem
from jconv.cpu_kernels.machine import Machine
from jconv.cpu_kernels.partition import MEMORY_CYCLES_PER_BYTE, Extents, Partition, TileCost
from jconv.cpu_kernels.problem import KernelProblem
from jconv.cpu_kernels.sizes import cdiv, list_block_sizes, round_up
from jconv.cpu_kernels.windows import Span, make_window

_MAX_BLOCK_POSITIONS = 14
_MAX_BLOCK_VECTORS = 4
_TEMPORARY_REGISTERS = 3  # for the broadcast input and the products
_EPILOGUE_CYCLES = 7  # for each vector of the output
_BLOCK_CYCLES = 25
_PARAMETER_CYCLES = 40  # for each vector of a task's columns
_LEVEL_1_CACHE_BYTES = 32 << 10
_MIN_PREFETCH_BYTES = 32 << 10
_MAX_PREFETCH_TILE_POSITIONS = 256


@dataclasses.dataclass(frozen=True)
class Int8Plan:
    """A register block is ``block_positions`` of the last axis by ``block_vectors`` of columns.

    Attributes:
        sizes: Those of ``problem``, with its groups merged as ``packing`` says.
    """

    problem: Int8Problem
    sizes: KernelProblem
    packing: Packing
    block_positions: int
    block_vectors: int
    partition: Partition

    @property
    def prefetches_weights(self) -> bool:
        """Whether a tile uses its packed weights so few times that their cache misses count."""
        is_small_tile = math.prod(self.partition.tile.grid) <= _MAX_PREFETCH_TILE_POSITIONS
        is_large = 4 * math.prod(self.packing.packed_shape) >= _MIN_PREFETCH_BYTES
        return self.problem.has_packed_weights and is_small_tile and is_large


def get_source_spans(sizes: KernelProblem, tile: Extents) -> list[Span]:
    """The input positions that ``tile`` reads along each axis."""
    return [make_window(axis, "y").get_source_span(n) for axis, n in zip(sizes.axes, tile.grid)]


def _estimate_block_cycles(packing: Packing, positions: int, vectors: int) -> float:
    """Of one register block with its epilogue, on a core with two vector units."""
    accumulator_count = positions * vectors
    if packing.dot_product is None:
        step_cycles = max(accumulator_count / 2 + 0.5, 4)
    elif packing.dot_product.accumulates:
        step_cycles = max(accumulator_count / 2, (positions + vectors) / 2, 5) + 0.5
    else:
        step_cycles = accumulator_count + 0.5
    load_cycles = 0.1 * positions + 0.5 * vectors
    sum_cycles = packing.step_count * (step_cycles + load_cycles)
    return sum_cycles + accumulator_count * _EPILOGUE_CYCLES + _BLOCK_CYCLES + 5 * vectors


def _choose_block(packing: Packing, row_size: int, register_count: int) -> tuple[int, int]:
    """The positions and vectors of the fastest block. Its vectors divide those of a group."""
    if packing.dot_product is None:  # each input stays in a register for the taps that read it
        limits = {1: register_count // 2 - 1}
    else:
        limits = {
            vectors: (register_count - vectors - _TEMPORARY_REGISTERS) // vectors
            for vectors in range(1, _MAX_BLOCK_VECTORS + 1)
            if packing.vectors_per_group % vectors == 0
        }
    blocks = [
        (positions, vectors)
        for vectors, limit in limits.items()
        for positions in list_block_sizes(row_size, min(limit, _MAX_BLOCK_POSITIONS))
    ]

    def estimate_row_cycles(block: tuple[int, int]) -> float:
        positions, vectors = block
        cycles = cdiv(row_size, positions) * _estimate_block_cycles(packing, *block) / vectors
        # The epilogue is unrolled only if every block is whole.
        return cycles + (row_size if row_size % positions else 0)

    return min(blocks, key=estimate_row_cycles)


@functools.lru_cache(maxsize=256)
def plan_kernel(problem: Int8Problem, machine: Machine) -> Int8Plan:
    packing = choose_packing(problem, machine)
    lanes, is_depthwise = packing.lanes, packing.dot_product is None
    sizes = dataclasses.replace(
        problem.sizes,
        group_count=problem.sizes.group_count // packing.merge_count,
        group_channels=problem.sizes.group_channels * packing.merge_count,
        group_features=problem.sizes.group_features * packing.merge_count,
    )
    totals = partition.get_totals(sizes)
    positions, vectors = _choose_block(packing, totals.grid[-1], machine.register_count)
    block_cycles = _estimate_block_cycles(packing, positions, vectors)

    def estimate_tile(tile: Extents) -> TileCost:
        if is_depthwise:
            vector_count = cdiv(tile.groups, lanes)
            position_bytes = 4 * round_up(tile.groups, lanes)
        else:
            vector_count = tile.groups * cdiv(tile.y, lanes)
            position_bytes = tile.groups * tile.x * 4 // packing.depth
        extents = [span.size for span in get_source_spans(sizes, tile)]
        input_bytes = math.prod(extents) * position_bytes
        weight_bytes = 4 * vector_count * packing.panel_size
        cycles = math.prod(tile.grid) / positions * vector_count / vectors * block_cycles
        cycles += partition.estimate_transfer_cycles(
            sizes, "x", tile, extents, lanes * packing.depth, False
        )
        cycles += partition.estimate_transfer_cycles(sizes, "y", tile, tile.grid, 4 * lanes, False)
        if input_bytes > _LEVEL_1_CACHE_BYTES * 0.75:  # then it is written to the next level
            cycles += input_bytes / 24
        if input_bytes > machine.cache_bytes / 2:  # each block of columns reads it again
            cycles += (1 + vector_count / vectors) * input_bytes * MEMORY_CYCLES_PER_BYTE
        if input_bytes + weight_bytes > machine.cache_bytes * 0.6:
            cycles += (
                weight_bytes * MEMORY_CYCLES_PER_BYTE * (1 if problem.has_packed_weights else 2)
            )
        task_cycles = vector_count * _PARAMETER_CYCLES + weight_bytes * MEMORY_CYCLES_PER_BYTE / 2
        if problem.has_packed_weights:
            return TileCost(cycles, task_cycles, input_bytes)
        task_cycles += vector_count * packing.step_count * 3 * packing.depth
        return TileCost(cycles, task_cycles, input_bytes + weight_bytes)

    grid_units = (*[1] * (len(totals.grid) - 1), positions)
    if is_depthwise:
        units = Extents(lanes, 1, 1, grid_units)
    else:
        units = Extents(1, totals.x, vectors * lanes, grid_units)
    chosen = partition.choose_partition(sizes, machine, totals, units, estimate_tile)
    return Int8Plan(problem, sizes, packing, positions, vectors, chosen)
