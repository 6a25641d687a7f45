"""The tasks of a Winograd kernel.

A task transforms a tile in its own scratch memory, computes one matrix product for each point of
the transform, and transforms the result back. No transformed image is written to shared memory.

The transforms would spread a NaN, an infinity or an overflow over a cell. Each task therefore tests
its results, and if any is not finite, later stages compute everything again as direct sums.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any

from jconv.cpu_kernels.bias_grad import BiasGradient
from jconv.cpu_kernels.codegen.builder import Builder, Pointer
from jconv.cpu_kernels.codegen.contraction import Contraction, Dimension, emit_contraction
from jconv.cpu_kernels.codegen.function import Index, compute_offset
from jconv.cpu_kernels.codegen.kernel import Kernel, Stage
from jconv.cpu_kernels.direct import generator as direct_generator
from jconv.cpu_kernels.layouts import (
    VectorAxis,
    WeightLayout,
    make_image_layout,
    pad_stride,
)
from jconv.cpu_kernels.machine import Machine
from jconv.cpu_kernels.partial_sums import PartialSums
from jconv.cpu_kernels.partition import ChannelRanges, Range
from jconv.cpu_kernels.problem import Image, KernelProblem
from jconv.cpu_kernels.sizes import choose_block_size, compute_strides, round_up
from jconv.cpu_kernels.transfers import (
    ImageTile,
    Transfers,
    WeightBlock,
    allocate_bias,
    allocate_tile,
)
from jconv.cpu_kernels.windows import get_tile_span
from jconv.cpu_kernels.winograd.plan import WinogradPlan, get_spans, plan_pass
from jconv.cpu_kernels.winograd.transforms import Strided, emit_transform
from jconv.cpu_kernels.winograd.weights import (
    WeightTransform,
    get_shared_layout,
    locate_shared_weights,
    make_shared_stage,
)

_FALLBACK_REGISTER_COUNT = 8  # small register blocks compile quickly
_UNROLL = 2
_MAX_CHUNK_CELLS = 120  # of one sum in registers, whose rounding error grows with its length


def generate_kernel(problem: KernelProblem, machine: Machine) -> Kernel:
    """``plan_pass`` must have a plan for each pass of ``problem``, which has no output program."""
    fallback_machine = dataclasses.replace(machine, register_count=_FALLBACK_REGISTER_COUNT)
    fallback = direct_generator.generate_kernel(problem, fallback_machine)
    plans = [plan for each in problem.split_passes() if (plan := plan_pass(each, machine))]
    partial_sums = [PartialSums(plan.problem.sum_sizes, plan.partition.run_count) for plan in plans]
    # The last element of the workspace is set if any result is not finite.
    sizes = [fallback.workspace_size, *(each.workspace_size for each in partial_sums)]
    flag_offset = max(sizes + [get_shared_layout(p).size for p in plans if p.shares_weights])

    def get_flag(builder: Builder) -> Pointer:
        return builder.buffers["workspace"] + flag_offset

    def clear_flag(builder: Builder) -> None:
        builder.store_vector(get_flag(builder), builder.zero, 1)

    def emit_task(plan: WinogradPlan, sums: PartialSums, builder: Builder) -> None:
        emitter = _TaskEmitter(builder, machine, plan)
        emitter.emit_task(sums)
        for _ in builder.emit_if(builder.has_nan(builder.read_variable(emitter.checksum))):
            builder.store_vector(get_flag(builder), builder.make_constant(math.nan), 1)

    def emit_fallback(stage: Stage, builder: Builder) -> None:
        for _ in builder.emit_if(builder.has_nan(builder.load_vector(get_flag(builder), 1))):
            stage.emit_task(builder)

    stages = [Stage(clear_flag, 1)]
    for plan, sums in zip(plans, partial_sums):
        if plan.shares_weights:
            stages.append(make_shared_stage(plan))
        stages.append(Stage(functools.partial(emit_task, plan, sums), plan.partition.task_count))
        stages += sums.make_stages()
    stages += [Stage(functools.partial(emit_fallback, s), s.task_count) for s in fallback.stages]
    return dataclasses.replace(
        fallback, name="winograd", machine=machine, stages=stages, workspace_size=flag_offset + 1
    )


@dataclasses.dataclass(frozen=True)
class _TransformedTile:
    """An array of ``[point, cell, channel]``."""

    pointer: Pointer
    point_stride: int
    cell_stride: int


class _TaskEmitter:
    def __init__(self, builder: Builder, machine: Machine, plan: WinogradPlan) -> None:
        self._builder, self._plan, self._problem = builder, plan, plan.problem
        self._tile, self._transforms = plan.partition.tile, plan.transforms
        self._run, self._ranges = plan.partition.emit_task_ranges(builder)
        self.checksum = builder.create_variable(builder.zero)

        self._column_image: Image = self._problem.output_image or "y"
        self._width = self._tile.get_width(self._column_image)
        self._depth = min(self._tile.get_width(self._problem.source_image), plan.chunk_size)
        self._point_counts = [transform.product_count for transform in plan.transforms]
        cell_count = math.prod(n // t.cell_size for n, t in zip(self._tile.grid, plan.transforms))
        # An image pass sums over channels, and a filter gradient over cells.
        rows = cell_count if self._problem.output_image else self._depth
        self._column_block, vector_count = plan.column_block, plan.column_block // builder.lanes
        self._row_block = choose_block_size(rows, (machine.register_count - 1) // vector_count - 1)

        self._source = self._allocate_image(self._depth, is_source=True)
        self._columns = self._allocate_image(self._width, is_source=False)
        self._transformed_source = self._allocate_transformed(cell_count, self._depth)
        width = round_up(self._width, self._column_block)
        self._transformed_columns = self._allocate_transformed(cell_count, width)
        row_count = round_up(self._depth, 1 if self._problem.output_image else self._row_block)
        self._weights = None
        if not plan.shares_weights:
            self._weights = WeightTransform(builder, plan, row_count, self._width)

    def _allocate_image(self, width: int, is_source: bool) -> ImageTile:
        builder, spans = self._builder, get_spans(self._transforms, self._tile, is_source)
        layout = make_image_layout(
            builder, VectorAxis.CHANNELS, spans, 1, round_up(width, builder.lanes)
        )
        return allocate_tile(builder, layout)

    def _allocate_transformed(self, cell_count: int, width: int) -> _TransformedTile:
        builder = self._builder
        cell_stride = pad_stride(builder, round_up(width, builder.lanes))
        row_count = round_up(cell_count, self._row_block if self._problem.output_image else 1)
        point_stride = pad_stride(builder, row_count * cell_stride)
        pointer = builder.allocate_scratch(math.prod(self._point_counts) * point_stride)
        return _TransformedTile(pointer, point_stride, cell_stride)

    def emit_task(self, partial_sums: PartialSums) -> None:
        groups = self._ranges.groups
        for group in self._builder.emit_loop(0, groups.length):
            ranges = self._ranges._replace(groups=Range(groups.start + group, 1))
            if self._problem.output_image:
                self._emit_image_pass(ranges)
            else:
                self._emit_filter_pass(ranges, partial_sums)

    def _emit_image_pass(self, ranges: ChannelRanges) -> None:
        builder, problem = self._builder, self._problem
        source_image, depth = problem.source_image, problem.get_group_width(problem.source_image)
        transfers = Transfers(builder, problem, ranges, self.checksum)
        bias = None
        if problem.has_bias:
            bias = allocate_bias(builder, VectorAxis.CHANNELS, 1, self._width)
            transfers.load_bias(self._column_image, bias)
        has_one_chunk = self._depth >= depth
        if self._weights and has_one_chunk:
            self._weights.load_transformed(ranges)
        for grid in self._plan.partition.emit_tile_loop(builder, self._run):
            for start in builder.emit_loop(0, depth, self._depth):
                chunk = Range(start, builder.emit_minimum(depth - start, self._depth))
                chunk_ranges = ranges._replace(**{source_image: chunk})
                if self._weights is None:
                    weights = locate_shared_weights(builder, self._plan, chunk_ranges)
                else:
                    weights = self._weights.transformed
                    if not has_one_chunk:
                        self._weights.load_transformed(chunk_ranges)
                Transfers(builder, problem, chunk_ranges).load_image(
                    source_image, self._source, grid
                )
                self._transform_source(grid, chunk.length)
                self._multiply_weights(grid, chunk_ranges, weights)
            self._transform_output(grid, ranges, bias)
            transfers.store_output(self._column_image, self._columns, grid)

    def _emit_filter_pass(self, ranges: ChannelRanges, partial_sums: PartialSums) -> None:
        builder, problem = self._builder, self._problem
        assert self._weights
        sums = self._weights.transformed
        transfers = Transfers(builder, problem, ranges, self.checksum)
        builder.fill_scratch(sums.pointer, sums.layout.size, builder.zero)
        bias_grad, gradient = None, self._columns
        if problem.returns_bias_grad:
            bias_grad = BiasGradient(builder, problem, ranges, self._tile, VectorAxis.CHANNELS)
        if bias_grad and bias_grad.image == "x":
            spans = [get_tile_span(axis, "x", n) for axis, n in zip(problem.axes, self._tile.grid)]
            gradient = self._source
            if not all(loaded.contains(s) for loaded, s in zip(gradient.layout.spans, spans)):
                layout = make_image_layout(builder, VectorAxis.CHANNELS, spans, 1, self._depth)
                gradient = allocate_tile(builder, layout)

        for grid in self._plan.partition.emit_tile_loop(builder, self._run):
            transfers.load_image("x", self._source, grid)
            self._transform_source(grid, ranges.x.length)
            transfers.load_image("y", self._columns, grid)
            matrices = [transform.output.matrix for transform in self._transforms]
            for image, transformed, _ in self._emit_vector_loops(grid, ranges.y.length, False):
                emit_transform(builder, matrices, image, transformed)
            self._multiply_images(grid, ranges, sums)
            if bias_grad:
                if gradient not in (self._source, self._columns):
                    transfers.load_image("x", gradient, grid)
                bias_grad.accumulate(gradient, grid)

        destination = partial_sums.get_destination(builder, "filter_grad", self._run)
        transfers.store_filter_grad(self._weights.invert_gradient(ranges), destination)
        if bias_grad:
            bias_grad.store(partial_sums, self._run)

    def _count_cells(self, grid: Sequence[Range]) -> list[Index]:
        """For each axis: the sets of interleaved cells, and the cells of a set."""
        counts: list[Index] = []
        for points, transform in zip(grid, self._transforms):
            counts += [(points.length + (transform.period - 1)) // transform.period]
            counts += [transform.interleaving]
        return counts

    def _emit_vector_loops(
        self, grid: Sequence[Range], channel_count: Index, is_source: bool
    ) -> Iterator[tuple[Strided, Strided, Index]]:
        """Yields each cell's vectors of channels: in the image, transformed, and the channel."""
        builder, counts = self._builder, self._count_cells(grid)
        tile = self._source if is_source else self._columns
        transformed = self._transformed_source if is_source else self._transformed_columns
        cell_strides, element_strides = [], []
        for transform, stride in zip(self._transforms, tile.layout.axis_strides):
            positions = transform.source if is_source else transform.output
            cell_strides += [transform.period * positions.scale * stride, stride]
            element_strides.append(positions.spacing * stride)
        point_strides = compute_strides(self._point_counts, transformed.point_stride)
        for indices in builder.emit_nested_loops(counts):
            cell: Index = 0
            for index, count in zip(indices, counts):
                cell = cell * count + index
            image_cell = tile.pointer + compute_offset(indices, cell_strides)
            transformed_cell = transformed.pointer + cell * transformed.cell_stride
            for channel in builder.emit_loop(0, channel_count, builder.lanes):
                image = Strided(image_cell + channel, element_strides)
                yield image, Strided(transformed_cell + channel, point_strides), channel

    def _transform_source(self, grid: Sequence[Range], channel_count: Index) -> None:
        matrices = [transform.source.matrix for transform in self._transforms]
        for image, transformed, _ in self._emit_vector_loops(grid, channel_count, True):
            emit_transform(self._builder, matrices, image, transformed)

    def _transform_output(
        self, grid: Sequence[Range], ranges: ChannelRanges, bias: ImageTile | None
    ) -> None:
        matrices = [transform.output.matrix.T for transform in self._transforms]
        channel_count = ranges.get_range(self._column_image).length
        for image, transformed, channel in self._emit_vector_loops(grid, channel_count, False):
            addend = self._builder.load_vector(bias.pointer + channel) if bias else None
            emit_transform(self._builder, matrices, transformed, image, addend)

    def _make_outer_dimensions(
        self, column_count: Index, layout: WeightLayout, weights_array: str, columns_array: str
    ) -> list[Dimension]:
        """The points and the columns, given the role of each array in the contraction."""
        block = self._column_block
        point_strides: dict[str, Any] = {
            "lhs": self._transformed_source.point_stride,
            weights_array: layout.tap_strides[-1],
            columns_array: self._transformed_columns.point_stride,
        }
        panel_strides: dict[str, Any] = {
            weights_array: layout.column_block_stride // block,
            columns_array: 1,
        }
        return [
            Dimension("point", math.prod(self._point_counts), **point_strides),
            Dimension("column panel", column_count, step=block, **panel_strides),
            Dimension("column", block, rhs=1, output=1, block=block, is_vector=True),
        ]

    def _multiply_weights(
        self, grid: Sequence[Range], ranges: ChannelRanges, weights: WeightBlock
    ) -> None:
        source, products = self._transformed_source, self._transformed_columns
        chunk, columns = map(ranges.get_range, (self._problem.source_image, self._column_image))
        cells = Dimension(
            "cell", math.prod(self._count_cells(grid)), block=self._row_block,
            lhs=source.cell_stride, output=products.cell_stride,
        )  # fmt: skip
        depth = Dimension(
            "depth", chunk.length, lhs=1, rhs=weights.layout.row_stride, block=_UNROLL
        )
        outer = self._make_outer_dimensions(columns.length, weights.layout, "rhs", "output")
        contraction = Contraction(
            source.pointer, weights.pointer, products.pointer, outer, [cells], [depth], chunk.start
        )
        emit_contraction(self._builder, contraction)

    def _multiply_images(
        self, grid: Sequence[Range], ranges: ChannelRanges, sums: WeightBlock
    ) -> None:
        x, y = self._transformed_source, self._transformed_columns
        rows = Dimension(
            "row", ranges.x.length, lhs=1, output=sums.layout.row_stride, block=self._row_block
        )
        cells = Dimension(
            "cell", math.prod(self._count_cells(grid)), lhs=x.cell_stride, rhs=y.cell_stride,
            block=_UNROLL, chunk=_MAX_CHUNK_CELLS,
        )  # fmt: skip
        outer = self._make_outer_dimensions(ranges.y.length, sums.layout, "output", "rhs")
        contraction = Contraction(x.pointer, y.pointer, sums.pointer, outer, [rows], [cells], 1)
        emit_contraction(self._builder, contraction)
