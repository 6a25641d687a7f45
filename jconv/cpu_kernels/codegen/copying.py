"""A copy between two strided boxes, with a transposition in registers where it needs one."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from jconv.cpu_kernels.codegen.builder import Builder
from jconv.cpu_kernels.codegen.function import Index, Value, compute_offset, get_upper_bound

type Reader = Callable[[Index, Index], Value]  # (source offset, length) -> vector
type Writer = Callable[[Index, Value, Index], None]  # (destination offset, vector, length)


class CopyDimension(NamedTuple):
    length: Index
    source_stride: int
    destination_stride: int


def emit_copy(
    builder: Builder,
    dimensions: Sequence[CopyDimension],
    read: Reader,
    write: Writer,
    max_row_length: int | None = None,
) -> None:
    """Passes every element of a box from ``read`` to ``write``, and accesses nothing outside it.

    ``dimensions`` are in loop order, outermost first. No count may be negative. With
    ``max_row_length``, no vector that is read crosses a multiple of that source offset.
    """
    is_nonempty = builder.emit_less(0, _get_least_count(builder, dimensions))
    for _ in builder.emit_if(is_nonempty):
        merged = _merge_dimensions(dimensions, max_row_length)
        source_axes = [axis for axis, d in enumerate(merged) if d.source_stride == 1]
        destination_axes = [axis for axis, d in enumerate(merged) if d.destination_stride == 1]
        if not (source_axes and destination_axes):
            _copy_rows(builder, merged, 1, read, write)
        elif source_axes[-1] == destination_axes[-1]:
            row = merged.pop(source_axes[-1])
            _copy_rows(builder, merged, row.length, read, write)
        else:
            _copy_transposed(
                builder,
                merged,
                source_axes[-1],
                destination_axes[-1],
                read,
                write,
                max_row_length is None,
            )


def _get_least_count(builder: Builder, dimensions: Sequence[CopyDimension]) -> Index:
    least: Index = 1
    for dimension in dimensions:
        least = builder.emit_minimum(least, dimension.length)
    return least


def _merge_dimensions(
    dimensions: Sequence[CopyDimension], max_row_length: int | None
) -> list[CopyDimension]:
    """Drops dimensions of one element, and joins neighbours that are contiguous on both sides."""
    merged: list[CopyDimension] = []
    for inner in dimensions:
        if get_upper_bound(inner.length) <= 1:
            continue
        if merged and isinstance(inner.length, int):
            extents = inner.length * inner.source_stride, inner.length * inner.destination_stride
            crosses_rows = inner.source_stride < (max_row_length or 0) <= extents[0]
            if extents == merged[-1][1:] and not crosses_rows:
                inner = inner._replace(length=merged.pop().length * inner.length)
        merged.append(inner)
    return merged


def _get_offsets(
    indices: Sequence[Index], dimensions: Sequence[CopyDimension]
) -> tuple[Index, Index]:
    return (
        compute_offset(indices, [dimension.source_stride for dimension in dimensions]),
        compute_offset(indices, [dimension.destination_stride for dimension in dimensions]),
    )


def _copy_rows(
    builder: Builder,
    dimensions: Sequence[CopyDimension],
    row_length: Index,
    read: Reader,
    write: Writer,
) -> None:
    for indices in builder.emit_nested_loops([dimension.length for dimension in dimensions]):
        source, destination = _get_offsets(indices, dimensions)
        for offset, length in builder.emit_vector_loop(row_length):
            write(destination + offset, read(source + offset, length), length)


def _copy_transposed(
    builder: Builder,
    dimensions: Sequence[CopyDimension],
    source_axis: int,
    destination_axis: int,
    read: Reader,
    write: Writer,
    may_join_rows: bool,
) -> None:
    """Reads rows along ``source_axis`` and writes rows along ``destination_axis``, in blocks."""
    steps, lanes = [1] * len(dimensions), builder.lanes
    longer, shorter = sorted(
        (source_axis, destination_axis), key=lambda axis: -get_upper_bound(dimensions[axis].length)
    )
    short_count = min(get_upper_bound(dimensions[shorter].length), lanes)
    steps[longer] = lanes
    steps[shorter] = 3 if short_count == 3 else 1 << (short_count - 1).bit_length()
    width, height = steps[source_axis], steps[destination_axis]
    block, transposed_block = (builder.allocate_stack(width * height + lanes) for _ in range(2))

    counts = [dimension.length for dimension in dimensions]
    for indices in builder.emit_nested_loops(counts, steps):
        source, destination = _get_offsets(indices, dimensions)
        column_count = builder.emit_minimum(counts[source_axis] - indices[source_axis], width)
        row_count = builder.emit_minimum(
            counts[destination_axis] - indices[destination_axis], height
        )
        stride = dimensions[destination_axis].source_stride
        for offset, block_offset, length in _emit_row_loop(
            builder, row_count, column_count, stride, width, may_join_rows
        ):
            builder.store_vector(block + block_offset, read(source + offset, length))

        offsets = range(0, width * height, lanes)
        vectors = [builder.load_vector(block + offset) for offset in offsets]
        for block_offset, vector in zip(offsets, _transpose_block(builder, vectors, height, width)):
            builder.store_vector(transposed_block + block_offset, vector)

        stride = dimensions[source_axis].destination_stride
        for offset, block_offset, length in _emit_row_loop(
            builder, column_count, row_count, stride, height
        ):
            write(
                destination + offset, builder.load_vector(transposed_block + block_offset), length
            )


def _emit_row_loop(
    builder: Builder,
    row_count: Index,
    row_length: Index,
    stride: int,
    block_stride: int,
    may_join_rows: bool = True,
) -> Iterator[tuple[Index, Index, Index]]:
    """Yields ``(offset in the box, offset in the block, length)`` for each vector of a block."""
    if may_join_rows and row_length == stride == block_stride:  # adjacent rows share vectors
        for offset, length in builder.emit_vector_loop(row_count * stride):
            yield offset, offset, length
    else:
        for row in builder.emit_loop(0, row_count):
            yield row * stride, row * block_stride, row_length


def _transpose_block(
    builder: Builder, vectors: list[Value], height: int, width: int
) -> list[Value]:
    """Transposes a row-major matrix. One side is a vector; the other is 3 or a power of two."""
    lanes, half = builder.lanes, len(vectors) // 2
    if len(vectors) == 3:
        first = builder.emit_shuffle(vectors[0], vectors[1], range(2 * lanes))
        second = builder.emit_shuffle(vectors[2], None, range(2 * lanes))
        order = [row * width + column for column in range(width) for row in range(height)]
        starts = range(0, 3 * lanes, lanes)
        return [builder.emit_shuffle(first, second, order[i : i + lanes]) for i in starts]
    # Each stage rotates the bits of an element's index by one position.
    for _ in range(len(vectors).bit_length() - 1):
        if height == lanes:
            vectors = [
                builder.emit_shuffle(even, odd, range(parity, 2 * lanes, 2))
                for parity in (0, 1)
                for even, odd in zip(vectors[::2], vectors[1::2])
            ]
        else:
            interleaved = [lane + side * lanes for lane in range(lanes) for side in (0, 1)]
            vectors = [
                builder.emit_shuffle(low, high, interleaved[start : start + lanes])
                for low, high in zip(vectors[:half], vectors[half:])
                for start in (0, lanes)
            ]
    return vectors
