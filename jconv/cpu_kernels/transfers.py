"""Copies between a kernel's buffers and scratch memory, with the fused elementwise operations."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from jax.extend.core import Jaxpr

from jconv.cpu_kernels.codegen import elementwise
from jconv.cpu_kernels.codegen.builder import Builder, Pointer
from jconv.cpu_kernels.codegen.copying import CopyDimension, Reader, Writer, emit_copy
from jconv.cpu_kernels.codegen.function import Index, Value, compute_offset
from jconv.cpu_kernels.layouts import ImageLayout, VectorAxis, WeightLayout, make_image_layout
from jconv.cpu_kernels.partition import ChannelRanges, Range
from jconv.cpu_kernels.problem import Activation, Image, KernelProblem, get_other_image
from jconv.cpu_kernels.programs.emitter import evaluate_program
from jconv.cpu_kernels.sizes import round_up


class ImageTile(NamedTuple):
    pointer: Pointer
    layout: ImageLayout


class WeightBlock(NamedTuple):
    """Weights whose columns are the channels of ``column_image``, and whose rows are the others."""

    pointer: Pointer
    layout: WeightLayout
    column_image: Image


class _Box(NamedTuple):
    """Corresponding elements of a buffer and of scratch. The buffer is the dimensions' source."""

    buffer_offset: Index
    scratch: Pointer
    dimensions: list[CopyDimension]


def allocate_tile(builder: Builder, layout: ImageLayout) -> ImageTile:
    return ImageTile(builder.allocate_scratch(layout.size), layout)


def allocate_bias(builder: Builder, vector_axis: VectorAxis, groups: int, width: int) -> ImageTile:
    """A tile without positions, for a bias or its gradient."""
    if vector_axis is VectorAxis.POSITIONS:
        vector_axis = VectorAxis.CHANNELS
    elif vector_axis is VectorAxis.CHANNELS:
        width = round_up(width, builder.lanes)
    return allocate_tile(builder, make_image_layout(builder, vector_axis, (), groups, width))


@functools.lru_cache(maxsize=256)
def trace_activation(activation: Activation, dtype: np.dtype, is_gradient: bool) -> Jaxpr:
    function: Callable[..., object] = (
        activation.multiply_by_derivative if is_gradient else activation.apply_in_kernel
    )
    return elementwise.trace_function(function, dtype, 2 if is_gradient else 1)


def _load_box(builder: Builder, box: _Box, read: Reader, max_row_length: int | None = None) -> None:
    def write(offset: Index, vector: Value, length: Index) -> None:
        builder.store_vector(box.scratch + offset, vector, length)

    emit_copy(
        builder, sorted(box.dimensions, key=lambda d: -d.source_stride), read, write, max_row_length
    )


def _store_box(builder: Builder, box: _Box, write: Writer, checksum: str | None) -> None:
    def read(offset: Index, length: Index) -> Value:
        if checksum is None:
            return builder.load_vector(box.scratch + offset)
        vector = builder.load_vector(box.scratch + offset, length)
        total = builder.emit_multiply_add(vector, builder.zero, builder.read_variable(checksum))
        builder.write_variable(checksum, total)
        return vector

    dimensions = [
        CopyDimension(count, scratch_stride, buffer_stride)
        for count, buffer_stride, scratch_stride in sorted(box.dimensions, key=lambda d: -d[1])
    ]
    emit_copy(builder, dimensions, read, write)


def _load_from_buffer(builder: Builder, box: _Box, buffer: Pointer) -> None:
    start = buffer + box.buffer_offset
    _load_box(builder, box, lambda offset, length: builder.load_vector(start + offset, length))


def _store_to_buffer(builder: Builder, box: _Box, buffer: Pointer, checksum: str | None) -> None:
    start = buffer + box.buffer_offset

    def write(offset: Index, vector: Value, length: Index) -> None:
        builder.store_vector(start + offset, vector, length)

    _store_box(builder, box, write, checksum)


class Transfers:
    """Emits the copies of one task, which has the channels ``ranges``.

    The variable ``checksum`` becomes NaN if a sum that is stored is not finite.
    """

    def __init__(
        self,
        builder: Builder,
        problem: KernelProblem,
        ranges: ChannelRanges,
        checksum: str | None = None,
    ) -> None:
        self._builder, self._problem, self._ranges = builder, problem, ranges
        self._checksum = checksum

    def _get_channel_box(self, image: Image, tile: ImageTile, stride: int) -> _Box:
        groups, channels = self._ranges.groups, self._ranges.get_range(image)
        group_stride = stride * self._problem.get_group_width(image)
        dimensions = [
            CopyDimension(groups.length, group_stride, tile.layout.group_stride),
            CopyDimension(channels.length, stride, tile.layout.channel_stride),
        ]
        return _Box(groups.start * group_stride + channels.start * stride, tile.pointer, dimensions)

    def _emit_image_boxes(
        self, image: Image, tile: ImageTile, grid: Sequence[Range], zeroes_padding: bool = False
    ) -> Iterator[_Box]:
        """Yields the part of each plane that is inside the image."""
        builder, layout = self._builder, tile.layout
        channel_stride = getattr(self._problem.channel_strides, image)
        offset, _, channel_dimensions = self._get_channel_box(image, tile, channel_stride)
        for planes in builder.emit_nested_loops([span.plane_count for span in layout.spans]):
            plane = tile.pointer + compute_offset(planes, layout.plane_strides)
            buffer_offset, inside, dimensions = offset, [], []
            for axis, span, points, plane_index, scratch_stride in zip(
                self._problem.axes, layout.spans, grid, planes, layout.axis_strides
            ):
                start = points.start * span.scale + span.origin + plane_index * span.plane_step
                first = builder.count_steps(-start, span.sampling, span.extent)
                end = builder.count_steps(axis.get_size(image) - start, span.sampling, span.extent)
                stride = axis.get_memory_stride(image)
                buffer_offset += (start + first * span.sampling) * stride
                inside.append(Range(first, end - first))
                dimensions.append(
                    CopyDimension(end - first, stride * span.sampling, scratch_stride)
                )
            if zeroes_padding:
                self._zero_outside(plane, layout, inside)
            corner = plane + compute_offset([part.start for part in inside], layout.axis_strides)
            yield _Box(buffer_offset, corner, dimensions + channel_dimensions)

    def _zero_outside(self, plane: Pointer, layout: ImageLayout, inside: Sequence[Range]) -> None:
        """Zeros can overrun into the inside, so this precedes the copy."""
        builder = self._builder
        for axis, (span, stride, part) in enumerate(zip(layout.spans, layout.axis_strides, inside)):
            end = part.start + part.length
            if not span.needs_zeros or (part.start == 0 and end == span.extent):
                continue
            counts, strides = [outer.length for outer in inside[:axis]], layout.axis_strides[:axis]
            corner = plane + compute_offset([outer.start for outer in inside[:axis]], strides)
            if axis == len(inside) - 1:
                counts, strides = [*counts, layout.row_count], (*strides, layout.channel_stride)
            for indices in builder.emit_nested_loops(counts):
                row = corner + compute_offset(indices, strides)
                builder.fill_scratch(row, part.start * stride, builder.zero)
                builder.fill_scratch(row + end * stride, (span.extent - end) * stride, builder.zero)

    def load_image(self, image: Image, tile: ImageTile, grid: Sequence[Range]) -> None:
        """Fills ``tile``. The output gradient is multiplied by the activation's derivative."""
        program = self._problem.get_load_program(image)
        max_row_length = program.shape.channel_count if program else None
        for box in self._emit_image_boxes(image, tile, grid, zeroes_padding=True):
            read = functools.partial(self._read_image, image, box)
            _load_box(self._builder, box, read, max_row_length)

    def _read_image(self, image: Image, box: _Box, offset: Index, length: Index) -> Value:
        builder, activation = self._builder, self._problem.activation_grad
        if program := self._problem.get_load_program(image):
            start, channel_count = box.buffer_offset + offset, program.shape.channel_count
            row = start // channel_count
            channel = start - row * channel_count
            (vector,) = evaluate_program(builder, program, builder.buffers, row, channel, length)
        else:
            vector = builder.load_vector(
                builder.buffers[image] + box.buffer_offset + offset, length
            )
        if activation is None or image != self._problem.gradient_image:
            return vector
        residual = builder.buffers["activation_residual"] + box.buffer_offset
        operands = builder.load_vector(residual + offset, length), vector
        jaxpr = trace_activation(activation, builder.dtype, True)
        return elementwise.emit_jaxpr(builder, jaxpr, operands)[0]

    def store_output(
        self,
        image: Image,
        tile: ImageTile,
        grid: Sequence[Range],
    ) -> None:
        """Adds the residual to the sums in ``tile``, and applies the activation."""
        for box in self._emit_image_boxes(image, tile, grid):
            _store_box(
                self._builder, box, functools.partial(self._write_output, box), self._checksum
            )

    def _write_output(self, box: _Box, offset: Index, vector: Value, length: Index) -> None:
        builder, problem = self._builder, self._problem

        def get_pointer(name: str) -> Pointer:
            return builder.buffers[name] + box.buffer_offset + offset

        if problem.has_residual:
            vector = builder.emit_add(vector, builder.load_vector(get_pointer("residual"), length))
        if problem.returns_preactivation:
            builder.store_vector(get_pointer("preactivation"), vector, length)
        builder.store_vector(get_pointer("output"), self.apply_activation(vector), length)

    def apply_activation(self, vector: Value) -> Value:
        builder, activation = self._builder, self._problem.activation
        if activation is None:
            return vector
        jaxpr = trace_activation(activation, builder.dtype, False)
        return elementwise.emit_jaxpr(builder, jaxpr, [vector])[0]

    def locate_output(self, image: Image, layout: ImageLayout, grid: Sequence[Range]) -> ImageTile:
        """The tile as a part of the output buffer itself, with the spans of ``layout``."""
        stride = getattr(self._problem.channel_strides, image)
        layout = dataclasses.replace(
            layout,
            axis_strides=tuple(axis.get_memory_stride(image) for axis in self._problem.axes),
            group_stride=stride * self._problem.get_group_width(image),
            channel_stride=stride,
        )
        tile = ImageTile(self._builder.buffers["output"], layout)
        starts = [points.start * span.scale for points, span in zip(grid, layout.spans)]
        offset = self._get_channel_box(image, tile, stride).buffer_offset
        return ImageTile(
            tile.pointer + offset + compute_offset(starts, layout.axis_strides), layout
        )

    def load_bias(self, image: Image, tile: ImageTile) -> None:
        box = self._get_channel_box(image, tile, 1)
        _load_from_buffer(self._builder, box, self._builder.buffers["bias"])

    def store_bias_grad(self, image: Image, tile: ImageTile, buffer: Pointer) -> None:
        _store_to_buffer(self._builder, self._get_channel_box(image, tile, 1), buffer, None)

    def _emit_weight_boxes(self, block: WeightBlock) -> Iterator[_Box]:
        """Yields each panel of ``block``."""
        builder, problem, layout = self._builder, self._problem, block.layout
        row_image, groups = get_other_image(block.column_image), self._ranges.groups
        rows, columns = map(self._ranges.get_range, (row_image, block.column_image))
        strides = {"x": problem.channel_strides.w_channel, "y": problem.channel_strides.w_feature}
        row_stride, column_stride = strides[row_image], strides[block.column_image]
        group_stride = strides["y"] * problem.group_features
        steps = layout.group_block, layout.column_block
        for group, column in builder.emit_nested_loops([groups.length, columns.length], steps):
            group_count = builder.emit_minimum(groups.length - group, layout.group_block)
            column_count = builder.emit_minimum(columns.length - column, layout.column_block)
            dimensions = [
                *(
                    CopyDimension(axis.kernel_size, axis.w_stride, stride)
                    for axis, stride in zip(problem.axes, layout.tap_strides)
                ),
                CopyDimension(rows.length, row_stride, layout.row_stride),
                CopyDimension(group_count, group_stride, 1),
                CopyDimension(column_count, column_stride, layout.column_stride),
            ]
            starts = groups.start + group, rows.start, columns.start + column
            panel = block.pointer + compute_offset(
                (group // layout.group_block, column // layout.column_block),
                (layout.group_block_stride, layout.column_block_stride),
            )
            offset = compute_offset(starts, (group_stride, row_stride, column_stride))
            yield _Box(offset, panel, dimensions)

    def load_weights(self, block: WeightBlock) -> None:
        for box in self._emit_weight_boxes(block):
            _load_from_buffer(self._builder, box, self._builder.buffers["w"])

    def store_filter_grad(self, block: WeightBlock, buffer: Pointer) -> None:
        for box in self._emit_weight_boxes(block):
            _store_to_buffer(self._builder, box, buffer, self._checksum)
