"""Runs a convolution kernel's ``output_program`` on each tile, while the tile is in the cache."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence

from jconv.cpu_kernels.codegen.builder import Builder, Pointer
from jconv.cpu_kernels.codegen.function import Index, compute_offset, get_lower_bound
from jconv.cpu_kernels.partition import ChannelRanges, Range
from jconv.cpu_kernels.problem import Image, KernelProblem
from jconv.cpu_kernels.programs.emitter import RowEmitter
from jconv.cpu_kernels.programs.program import Extent
from jconv.cpu_kernels.windows import Span


class OutputProgramEmitter:
    """The output program of one task, which has the channels ``ranges``.

    ``destinations`` holds the task's partial sums, which this clears.
    """

    def __init__(
        self,
        builder: Builder,
        problem: KernelProblem,
        ranges: ChannelRanges,
        destinations: dict[str, Pointer],
    ) -> None:
        assert problem.output_program and problem.output_image
        self._builder, self._problem, self._ranges = builder, problem, ranges
        self._program = problem.output_program
        self._image: Image = problem.output_image
        aliases = dict.fromkeys(problem.output_aliases, builder.buffers["output"])
        self._emitter = RowEmitter(builder, self._program, builder.buffers | destinations | aliases)
        for channels in self._emit_channel_ranges():
            self._emitter.clear_partial_sums(channels)

    def _emit_channel_ranges(self) -> Iterator[Range]:
        """Yields each contiguous range of the task's output channels."""
        groups, channels = self._ranges.groups, self._ranges.get_range(self._image)
        width = self._problem.get_group_width(self._image)
        if get_lower_bound(channels.length) == width:
            yield Range(groups.start * width, groups.length * width)
            return
        for group in self._builder.emit_loop(0, groups.length):
            yield Range((groups.start + group) * width + channels.start, channels.length)

    def emit_tile(self, grid: Sequence[Range], spans: Sequence[Span]) -> None:
        """Runs the program on the tile at ``grid``, whose ``spans`` give its positions."""
        builder, axes, image = self._builder, self._problem.axes, self._image
        starts = [points.start * span.scale for points, span in zip(grid, spans)]
        counts = [
            builder.count_steps(axis.get_size(image) - start, 1, points.length * span.scale)
            for axis, start, points, span in zip(axes, starts, grid, spans)
        ]
        channel_count = self._program.shape.channel_count
        row_strides = [axis.get_memory_stride(image) // channel_count for axis in axes]
        first_row = compute_offset(starts, row_strides)

        def emit_rows(first_row: Index, first_axis: int) -> Iterator[Index]:
            for indices in builder.emit_nested_loops(counts[first_axis:]):
                yield first_row + compute_offset(indices, row_strides[first_axis:])

        for channels in self._emit_channel_ranges():
            if not self._program.has_output(Extent.EXAMPLE_CHANNEL):
                self._emitter.emit_block(functools.partial(emit_rows, first_row, 0), 0, channels)
                continue
            for index in builder.emit_loop(0, counts[0]):  # the first axis is the batch
                emit_example = functools.partial(emit_rows, first_row + index * row_strides[0], 1)
                self._emitter.emit_block(emit_example, starts[0] + index, channels)
