"""A register-blocked sum of products of two arrays in scratch memory.

It is the only multiply-add loop in the kernels. Every pass, layout and algorithm is a choice of its
dimensions and their strides.
"""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

from jconv.cpu_kernels.codegen.builder import Builder, Pointer
from jconv.cpu_kernels.codegen.function import Index, Value, get_upper_bound
from jconv.cpu_kernels.sizes import choose_block_size

type Indices = Mapping[str, Index]  # by the name of the dimension

MAX_CHUNK_TERMS = 1280  # so that the rounding error does not grow with the length of a sum


@dataclasses.dataclass(frozen=True)
class Dimension:
    """One index of a contraction.

    Attributes:
        name: Its key in the contraction's indices.
        count: Its extent. An output dimension is rounded up to whole blocks, so the output needs
            room for that, and the extra results are garbage. A reduction dimension is exact.
        lhs: Its stride in that array, as are ``rhs``, ``output`` and ``bias``.
        block: The number of consecutive indices that are unrolled.
        step: The distance between the starts of blocks, if it is not ``block``.
        is_vector: Whether the lanes run along it. An operand in which its stride is 0 is broadcast.
        chunk: For a reduction, how many indices are summed before the output is updated.
    """

    name: str
    count: Index
    lhs: int = 0
    rhs: int = 0
    output: int = 0
    bias: int = 0
    block: int = 1
    step: int | None = None
    is_vector: bool = False
    chunk: int | None = None


class SourceBounds(NamedTuple):
    """Products are zero unless ``0 <= start + output * output_step + reduction * step < size``.

    ``output`` and ``reduction`` name two dimensions. A block skips the reduction indices for which
    none of its products is within the bounds.
    """

    output: str
    reduction: str
    start: Index
    output_step: int
    step: int
    size: int


@dataclasses.dataclass(frozen=True)
class Contraction:
    """``output = sum(lhs * rhs) + bias``, with loops nested as ``outer``, ``inner``, ``reduction``.

    Attributes:
        outer: Output dimensions outside the loops over chunks of the reduction.
        inner: Output dimensions inside them, which reuse a chunk of ``rhs`` from the cache.
        earlier_sums: If it is positive, the sum is added to the output in place of the bias.
        epilogue: Applied to each result as it is stored. The reduction must have one chunk.
        get_mask: Given the indices of a product, the lanes in which it counts.
    """

    lhs: Pointer
    rhs: Pointer
    output: Pointer
    outer: Sequence[Dimension]
    inner: Sequence[Dimension]
    reduction: Sequence[Dimension]
    earlier_sums: Index = 0
    bias: Pointer | None = None
    bounds: Sequence[SourceBounds] = ()
    get_mask: Callable[[Indices], Value] | None = None
    epilogue: Callable[[Value], Value] | None = None


class _Element(NamedTuple):
    """A position in an unrolled block, with its offset in each array."""

    indices: tuple[int, ...]
    lhs: int
    rhs: int
    output: int
    bias: int


class _Step(NamedTuple):
    """One body of the reduction loops."""

    indices: dict[str, Index]
    blocks: tuple[int, ...]  # of the reduction dimensions
    length: Index | None  # of a partial vector along the reduction


def divide_reduction(
    builder: Builder, reduction: Sequence[Dimension], max_terms: int = MAX_CHUNK_TERMS
) -> list[Dimension]:
    """``reduction`` in chunks of about ``max_terms`` vectors, dividing outer dimensions first."""
    limit, divided = min(max_terms, MAX_CHUNK_TERMS), []
    for dimension in reversed(reduction):
        count = max(1, get_upper_bound(dimension.count))
        scale = builder.lanes if dimension.is_vector else 1
        chunk = choose_block_size(count, limit * scale, dimension.block)
        limit = limit * scale // chunk
        divided.append(dataclasses.replace(dimension, chunk=chunk))
    return divided[::-1]


def emit_contraction(builder: Builder, contraction: Contraction) -> None:
    with builder.outline():
        _ContractionEmitter(builder, contraction).emit_loops()


class _ContractionEmitter:
    def __init__(self, builder: Builder, contraction: Contraction) -> None:
        self._builder, self._contraction = builder, contraction
        outputs = [*contraction.outer, *contraction.inner]
        self._dimensions = {d.name: d for d in (*outputs, *contraction.reduction)}
        self._output_names = [dimension.name for dimension in outputs]
        self._outputs = self._list_elements(outputs, [dimension.block for dimension in outputs])
        (self._vector,) = (d for d in self._dimensions.values() if d.is_vector)
        loops = [d for d in contraction.reduction if get_upper_bound(d.count) > d.block]
        self._innermost = loops[-1] if loops else None
        overread = max(max(element.lhs, element.rhs, element.bias) for element in self._outputs)
        builder.reserve_overread(overread + builder.lanes)

    def _list_elements(
        self, dimensions: Sequence[Dimension], blocks: Sequence[int]
    ) -> list[_Element]:
        ranges = [
            range(0, block, self._builder.lanes if dimension.is_vector else 1)
            for dimension, block in zip(dimensions, blocks)
        ]
        strides = [[getattr(d, array) for d in dimensions] for array in _Element._fields[1:]]
        return [
            _Element(indices, *(sum(map(int.__mul__, indices, row)) for row in strides))
            for indices in itertools.product(*ranges)
        ]

    def _get_offset(self, array: str, indices: Indices) -> Index:
        dimensions = self._dimensions
        return sum(index * getattr(dimensions[name], array) for name, index in indices.items())

    def _emit_block_loops(self, dimensions: Sequence[Dimension]) -> Iterator[dict[str, Index]]:
        counts, steps = [d.count for d in dimensions], [d.step or d.block for d in dimensions]
        for indices in self._builder.emit_nested_loops(counts, steps):
            yield {dimension.name: index for dimension, index in zip(dimensions, indices)}

    def emit_loops(self) -> None:
        builder, contraction = self._builder, self._contraction
        # An empty reduction still has one chunk, which writes the output.
        counts = [max(1, get_upper_bound(dimension.count)) for dimension in contraction.reduction]
        chunks = [d.chunk or count for d, count in zip(contraction.reduction, counts)]
        for outer_indices in self._emit_block_loops(contraction.outer):
            for starts in builder.emit_nested_loops(counts, chunks):
                ranges = {
                    d.name: (start, builder.emit_minimum(start + chunk, d.count))
                    for d, start, chunk in zip(contraction.reduction, starts, chunks)
                }
                earlier_sums = sum(starts, contraction.earlier_sums)
                for inner_indices in self._emit_block_loops(contraction.inner):
                    self._emit_block(outer_indices | inner_indices, ranges, earlier_sums)

    def _emit_block(
        self, indices: dict[str, Index], ranges: dict[str, tuple[Index, Index]], earlier_sums: Index
    ) -> None:
        builder, contraction = self._builder, self._contraction
        ranges = ranges | {
            bounds.reduction: self._clip_range(bounds, indices, *ranges[bounds.reduction])
            for bounds in contraction.bounds
        }
        accumulators = [builder.create_variable(builder.zero) for _ in self._outputs]
        lhs = contraction.lhs + self._get_offset("lhs", indices)
        rhs = contraction.rhs + self._get_offset("rhs", indices)
        for step in self._emit_reduction_loops(contraction.reduction, ranges):
            self._emit_step(lhs, rhs, indices, step, accumulators)
        self._store_sums(indices, list(map(builder.read_variable, accumulators)), earlier_sums)

    def _clip_range(
        self, bounds: SourceBounds, indices: Indices, start: Index, stop: Index
    ) -> tuple[Index, Index]:
        builder = self._builder
        first = bounds.start + indices[bounds.output] * bounds.output_step
        last = first + (self._dimensions[bounds.output].block - 1) * bounds.output_step
        start = builder.emit_maximum(start, builder.count_steps(-last, bounds.step, stop))
        return start, builder.count_steps(bounds.size - first, bounds.step, stop)

    def _emit_reduction_loops(
        self, dimensions: Sequence[Dimension], ranges: dict[str, tuple[Index, Index]]
    ) -> Iterator[_Step]:
        if not dimensions:
            yield _Step({}, (), None)
            return
        dimension = dimensions[0]
        for index, block, length in self._emit_reduction_loop(dimension, *ranges[dimension.name]):
            for inner in self._emit_reduction_loops(dimensions[1:], ranges):
                yield _Step(
                    {dimension.name: index} | inner.indices,
                    (block, *inner.blocks),
                    inner.length if length is None else length,
                )

    def _emit_reduction_loop(
        self, dimension: Dimension, start: Index, stop: Index
    ) -> Iterator[tuple[Index, int, Index | None]]:
        """Yields ``(index, block, vector length)`` for the whole blocks and for the remainder."""
        builder, block, count = self._builder, dimension.block, dimension.count
        is_clipped = any(bounds.reduction == dimension.name for bounds in self._contraction.bounds)
        is_divisible = isinstance(count, int) and count % block == 0 and not is_clipped
        remainder: Index = 0
        if block > 1 and not (is_divisible and (dimension.chunk or 0) % block == 0):
            remainder = builder.emit_maximum(stop - start, 0) % block
        is_innermost = dimension is self._innermost
        for index in builder.emit_loop(start, stop - remainder, block, is_innermost):
            yield index, block, None
        if remainder == 0:
            return
        if dimension.is_vector:
            for _ in builder.emit_if(builder.emit_less(0, remainder)):
                yield stop - remainder, block, remainder
        else:
            for index in builder.emit_loop(stop - remainder, stop):
                yield index, 1, None

    def _order_products(self, terms: Sequence[_Element]) -> list[tuple[int, int]]:
        """``(term, output)`` pairs, in an order that keeps few loaded operands in registers."""
        outputs = self._outputs
        products = list(itertools.product(range(len(terms)), range(len(outputs))))
        lhs_count = len({output.lhs for output in outputs})
        rhs_count = len({output.rhs for output in outputs})
        if len({terms[t].lhs + outputs[o].lhs for t, o in products}) < lhs_count * len(terms):
            # A sliding window: each element of lhs is loaded once, for all the terms that use it.
            return sorted(products, key=lambda p: terms[p[0]].lhs + outputs[p[1]].lhs)
        streamed = "lhs" if lhs_count >= rhs_count else "rhs"
        return sorted(products, key=lambda p: (p[0], getattr(outputs[p[1]], streamed)))

    def _emit_step(
        self, lhs: Pointer, rhs: Pointer, indices: Indices, step: _Step, accumulators: list[str]
    ) -> None:
        builder, contraction = self._builder, self._contraction
        pointers = {
            "lhs": (lhs + self._get_offset("lhs", step.indices)).make_opaque(),
            "rhs": (rhs + self._get_offset("rhs", step.indices)).make_opaque(),
        }
        loaded: dict[tuple[str, int], Value] = {}

        def load_operand(array: str, offset: int) -> Value:
            if (array, offset) not in loaded:
                loaded[array, offset] = self._load(array, pointers[array] + offset, step.length)
            return loaded[array, offset]

        terms = self._list_elements(contraction.reduction, step.blocks)
        sums = list(map(builder.read_variable, accumulators))
        for term_index, output_index in self._order_products(terms):
            term, output = terms[term_index], self._outputs[output_index]
            updated = builder.emit_multiply_add(
                load_operand("lhs", term.lhs + output.lhs),
                load_operand("rhs", term.rhs + output.rhs),
                sums[output_index],
            )
            if contraction.get_mask:
                origin = {**indices, **step.indices}
                shifts = zip([*self._output_names, *step.indices], output.indices + term.indices)
                mask = contraction.get_mask({name: origin[name] + shift for name, shift in shifts})
                updated = builder.emit_select(mask, updated, sums[output_index])
            sums[output_index] = updated
        for accumulator, total in zip(accumulators, sums):
            builder.write_variable(accumulator, total)

    def _load(self, array: str, pointer: Pointer, length: Index | None = None) -> Value:
        if getattr(self._vector, array):
            return self._builder.load_vector(pointer, length)
        return self._builder.load_unconverted_broadcast(pointer)

    def _store_sums(self, indices: Indices, sums: list[Value], earlier_sums: Index) -> None:
        builder, contraction = self._builder, self._contraction
        output = (contraction.output + self._get_offset("output", indices)).make_opaque()
        length = 1 if self._vector in contraction.reduction else None
        if length == 1:
            sums = list(map(builder.sum_lanes, sums))
        totals = list(map(builder.create_variable, sums))
        for is_update in builder.emit_branch(builder.emit_less(0, earlier_sums)):
            if is_update:
                addends = [builder.load_vector(output + e.output, length) for e in self._outputs]
            elif contraction.bias:
                bias = (contraction.bias + self._get_offset("bias", indices)).make_opaque()
                offsets = dict.fromkeys(element.bias for element in self._outputs)
                biases = {offset: self._load("bias", bias + offset) for offset in offsets}
                addends = [biases[element.bias] for element in self._outputs]
            else:
                continue
            for total, vector, addend in zip(totals, sums, addends):
                builder.write_variable(total, builder.emit_add(vector, addend))
        for element, total in zip(self._outputs, totals):
            vector = builder.read_variable(total)
            vector = contraction.epilogue(vector) if contraction.epilogue else vector
            builder.store_vector(output + element.output, vector, length)
