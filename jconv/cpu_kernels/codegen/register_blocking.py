"""The choice of a contraction's register block, by a count of its loads and multiply-adds."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from jconv.cpu_kernels.sizes import cdiv, list_block_sizes

_MULTIPLY_ADD_LATENCY = 4
_MAX_COLUMNS, _MAX_UNROLL = 6, 8
_MAX_PRODUCTS = 72  # in one loop body; more are slow to compile
_OVERHANG_COST = 1.08
_MIN_PRODUCTS = 24  # that amortize a loop's own instructions


class WindowShape(NamedTuple):
    """An output index and a reduction index that both advance along one axis of ``lhs``.

    The steps are their distances there. ``step`` is 0 if they never reach the same element.
    """

    output_count: int
    reduction_count: int
    output_step: int
    step: int


class ContractionShape(NamedTuple):
    """The extents of a contraction. That of the vector dimension counts vectors.

    Attributes:
        row_count: Outputs that only ``lhs`` depends on.
        column_count: Outputs that only ``rhs`` depends on.
        depth: The extent of the reduction apart from the windows.
        lhs_load_cost: In aligned loads. An unaligned vector often spans two cache lines.
        can_unroll_last_window: False if that window's reduction index is the vector dimension.
        has_vector_depth: Whether the lanes run along the depth, and are summed for each output.
    """

    windows: tuple[WindowShape, ...]
    row_count: int
    column_count: int
    depth: int
    lhs_load_cost: float = 1
    can_unroll_last_window: bool = True
    has_vector_depth: bool = False


class RegisterBlock(NamedTuple):
    """The unrolled extent of each dimension, and the estimated cycles of the whole contraction."""

    outputs: tuple[int, ...]  # for each window
    terms: tuple[int, ...]  # for each window
    rows: int
    columns: int
    depth: int
    cycles: float


@functools.lru_cache(maxsize=1024)
def choose_register_block(shape: ContractionShape, register_count: int) -> RegisterBlock:
    counts = (*(window.output_count for window in shape.windows), shape.row_count)
    candidates = (
        block
        for columns in list_block_sizes(shape.column_count, _MAX_COLUMNS)
        for *outputs, rows in _list_boxes(counts, (register_count - 2) // columns)
        for block in _list_unrollings(shape, tuple(outputs), rows, columns, register_count)
    )
    return min(candidates, key=lambda block: block.cycles)


def _list_boxes(
    counts: Sequence[int], limit: int, free_axis_count: int = 1
) -> Iterator[tuple[int, ...]]:
    """Boxes of at most ``limit`` elements.

    An axis extends only if at most ``free_axis_count`` of the axes after it are divided.
    """
    if not counts:
        yield ()
        return
    sizes = list_block_sizes(counts[-1], limit if free_axis_count >= 0 else 1)
    for size in sizes:
        is_divided = size < counts[-1]
        for outer in _list_boxes(counts[:-1], limit // size, free_axis_count - is_divided):
            yield (*outer, size)


def _list_unrollings(
    shape: ContractionShape, outputs: tuple[int, ...], rows: int, columns: int, register_count: int
) -> Iterator[RegisterBlock]:
    """The ways to unroll the reduction of one block of accumulators that fit the registers."""
    lhs_count = math.prod(outputs) * rows
    accumulator_count = lhs_count * columns
    free_registers = register_count - accumulator_count - 1
    if min(lhs_count, columns) > free_registers:
        return
    block_count = cdiv(shape.row_count, rows) * cdiv(shape.column_count, columns)
    term_count = shape.depth
    for window, size in zip(shape.windows, outputs):
        block_count *= cdiv(window.output_count, size)
        term_count *= window.reduction_count
    # Blocks that overhang the output go through scratch memory.
    is_exact = all(window.output_count % size == 0 for window, size in zip(shape.windows, outputs))
    block_cost = block_count * (1 if is_exact else _OVERHANG_COST)

    store_cycles = 7 if shape.has_vector_depth else 1.5

    def estimate_step(unroll: int, lhs_loads: int) -> float:
        products, loads = accumulator_count * unroll, lhs_loads + columns * unroll
        load_cycles = (loads + lhs_loads * (shape.lhs_load_cost - 1)) / 2
        issue_cycles = (products + loads + 3) / 4
        limit = max(products / 2, load_cycles, issue_cycles, _MULTIPLY_ADD_LATENCY * unroll)
        return limit + 0.2 * load_cycles + 0.3 * columns * unroll + 0.5

    def estimate_total(count: int, unroll: int, lhs_loads: int) -> float:
        loop = count // unroll * estimate_step(unroll, lhs_loads) + 2
        loop += count % unroll * estimate_step(1, lhs_count)
        return block_cost * (term_count / count * loop + store_cycles * accumulator_count + 15)

    ones = (1,) * len(outputs)
    if shape.depth > 1:
        limit = 4 if shape.depth <= 4 else cdiv(_MIN_PRODUCTS, accumulator_count)
        limit = 1 if shape.has_vector_depth else limit
        unroll = max(n for n in (1, 2, 3, 4) if n <= limit and shape.depth % n == 0)
        cycles = estimate_total(shape.depth, unroll, lhs_count * unroll)
        yield RegisterBlock(outputs, ones, rows, columns, unroll, cycles)
    else:
        cycles = estimate_total(term_count, 1, lhs_count)
        yield RegisterBlock(outputs, ones, rows, columns, 1, cycles)

    # LLVM interleaves the steps of a sliding window, for which it needs spare registers.
    limit = min(_MAX_UNROLL, (free_registers - 2) // columns, _MAX_PRODUCTS // accumulator_count)
    unrollable = shape.windows if shape.can_unroll_last_window else shape.windows[:-1]
    sliding_axes = [
        axis for axis, window in enumerate(unrollable)
        if window.step and min(window.output_count, window.reduction_count) > 1
    ]  # fmt: skip
    for axis in sliding_axes[-1:]:
        window, size = shape.windows[axis], outputs[axis]
        count = window.reduction_count
        # A remainder doubles the code, so only a long loop may have one.
        unrolls = [
            n for n in range(limit, 1, -1) if count % n == 0 or count > max(3 * n, _MAX_UNROLL)
        ]
        for unroll in unrolls[:3] if size > 1 else ():
            distance = (size - 1) * window.output_step + (unroll - 1) * window.step
            distinct = min(size * unroll, distance // math.gcd(window.output_step, window.step) + 1)
            cycles = estimate_total(window.reduction_count, unroll, lhs_count // size * distinct)
            terms = (*ones[:axis], unroll, *ones[axis + 1 :])
            yield RegisterBlock(outputs, terms, rows, columns, 1, cycles)
