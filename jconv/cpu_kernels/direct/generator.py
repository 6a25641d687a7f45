"""The tasks of a direct kernel.

For each tile, a task copies the source and its halo to scratch, with zeros for the padding. The
multiply-add loops therefore have no boundary cases, and do not depend on the layout or the dtype of
the buffers. In a backward pass, all gradients are computed from one copy of the output gradient.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

from jconv.cpu_kernels.bias_grad import BiasGradient
from jconv.cpu_kernels.codegen import elementwise
from jconv.cpu_kernels.codegen.builder import Builder
from jconv.cpu_kernels.codegen.contraction import MAX_CHUNK_TERMS
from jconv.cpu_kernels.codegen.kernel import Kernel, Stage
from jconv.cpu_kernels.direct.contractions import TileContractions
from jconv.cpu_kernels.direct.plan import DirectPlan, PassPlan, plan_stages
from jconv.cpu_kernels.layouts import VectorAxis, make_image_layout, make_weight_layout
from jconv.cpu_kernels.machine import Machine
from jconv.cpu_kernels.partial_sums import PartialSums
from jconv.cpu_kernels.partition import Range
from jconv.cpu_kernels.problem import Image, KernelProblem
from jconv.cpu_kernels.programs.output_program import OutputProgramEmitter
from jconv.cpu_kernels.sizes import round_up
from jconv.cpu_kernels.transfers import (
    ImageTile,
    Transfers,
    WeightBlock,
    allocate_bias,
    allocate_tile,
    trace_activation,
)
from jconv.cpu_kernels.windows import Span, get_tile_span


def generate_kernel(problem: KernelProblem, machine: Machine) -> Kernel:
    stages, workspace_size = [], 0
    for plan in plan_stages(problem, machine):
        partial_sums = PartialSums(plan.problem.sum_sizes, plan.partition.run_count)
        emit_task = functools.partial(_emit_task, plan, partial_sums)
        stages += [Stage(emit_task, plan.partition.task_count), *partial_sums.make_stages()]
        workspace_size = max(workspace_size, partial_sums.workspace_size)
    buffer_dtypes = problem.operand_dtypes | problem.result_dtypes
    return Kernel(
        "direct", machine, problem.accumulator_dtype, buffer_dtypes, stages, workspace_size
    )


def _emit_task(plan: DirectPlan, partial_sums: PartialSums, builder: Builder) -> None:
    _TaskEmitter(builder, plan).emit_task(partial_sums)


def _can_store_directly(problem: KernelProblem, plan: PassPlan, lanes: int) -> bool:
    """Whether register blocks can be stored to the output buffer, which overlaps with the sums.

    No block may extend past the output, and the epilogue is emitted once for each register.
    """
    image = problem.output_image or "y"
    width, channel_stride = problem.get_group_width(image), getattr(problem.channel_strides, image)
    if plan.vector_axis is VectorAxis.GROUPS:
        has_whole_vectors = width == 1 and problem.group_count % lanes == 0
    else:
        has_whole_vectors = plan.vectorizes_columns and width % plan.get_column_block(lanes) == 0
    has_whole_blocks = all(
        window.output_size % (block * window.output_scale) == 0
        for window, block in zip(plan.windows, plan.block.outputs)
    )
    tap_count = math.prod(window.max_tap_count for window in plan.windows)
    has_one_chunk = tap_count * problem.get_group_width(problem.source_image) <= MAX_CHUNK_TERMS
    has_long_epilogue = problem.has_residual or problem.returns_preactivation
    if problem.activation:
        jaxpr = trace_activation(problem.activation, problem.accumulator_dtype, False)
        has_long_epilogue |= elementwise.has_exponential(jaxpr)
    is_contiguous = channel_stride == 1 and problem.out_dtype == problem.accumulator_dtype
    fits_output = is_contiguous and has_whole_vectors and has_whole_blocks
    return fits_output and has_one_chunk and not has_long_epilogue


class _TaskEmitter:
    def __init__(self, builder: Builder, plan: DirectPlan) -> None:
        self._builder, self._plan, self._problem = builder, plan, plan.problem
        self._tile = plan.partition.tile
        self._run, self._ranges = plan.partition.emit_task_ranges(builder)
        self._transfers = Transfers(builder, plan.problem, self._ranges)
        self._inputs: list[tuple[Image, ImageTile]] = []

    def emit_task(self, partial_sums: PartialSums) -> None:
        builder, problem, transfers = self._builder, self._problem, self._transfers
        image_pass, filter_pass = self._plan.image_pass, self._plan.filter_pass
        output_image = problem.output_image
        bias_grad = output_program = None

        if image_pass and output_image:
            source = self._request_source(problem.source_image, image_pass)
            output = self._allocate_output(output_image, image_pass)
            weights = self._allocate_packed_weights(output_image, image_pass)
            transfers.load_weights(weights)
            bias = None
            if problem.has_bias:
                width = self._tile.get_width(output_image)
                bias = allocate_bias(builder, image_pass.vector_axis, self._tile.groups, width)
                transfers.load_bias(output_image, bias)
            if problem.output_program:
                destinations = partial_sums.get_destinations(builder, self._run)
                output_program = OutputProgramEmitter(builder, problem, self._ranges, destinations)
        if filter_pass:
            x = self._request_source("x", filter_pass)
            y = self._request_own_positions("y", filter_pass.vector_axis)
            filter_grad = self._allocate_filter_grad(filter_pass)
            builder.fill_scratch(filter_grad.pointer, filter_grad.layout.size, builder.zero)
            if problem.returns_bias_grad:
                vector_axis = filter_pass.vector_axis
                bias_grad = BiasGradient(builder, problem, self._ranges, self._tile, vector_axis)
                gradient = self._request_own_positions(bias_grad.image, vector_axis)

        for grid in self._plan.partition.emit_tile_loop(builder, self._run):
            self._load_inputs(grid)
            contractions = TileContractions(builder, problem, self._ranges, grid, self._tile.grid)
            if filter_pass:
                contractions.emit_filter_grad(filter_pass, x, y, filter_grad)
            if bias_grad:
                bias_grad.accumulate(gradient, grid)
            if image_pass and output_image:
                emit_image = functools.partial(
                    contractions.emit_image, image_pass, source, weights, bias
                )
                if _can_store_directly(problem, image_pass, builder.lanes):
                    target = transfers.locate_output(output_image, output.layout, grid)
                    emit_image(target, transfers.apply_activation)
                else:
                    emit_image(output)
                    transfers.store_output(output_image, output, grid)
                if output_program:
                    output_program.emit_tile(grid, output.layout.spans)

        if filter_pass:
            destination = partial_sums.get_destination(builder, "filter_grad", self._run)
            transfers.store_filter_grad(filter_grad, destination)
        if bias_grad:
            bias_grad.store(partial_sums, self._run)

    def _allocate_image(
        self, image: Image, vector_axis: VectorAxis, spans: Sequence[Span], width: int
    ) -> ImageTile:
        layout = make_image_layout(self._builder, vector_axis, spans, self._tile.groups, width)
        return allocate_tile(self._builder, layout)

    def _request_input(
        self, image: Image, vector_axis: VectorAxis, spans: Sequence[Span]
    ) -> ImageTile:
        """A tile that ``_load_inputs`` fills: an earlier one if that includes ``spans``."""
        for loaded_image, tile in self._inputs:
            if (loaded_image, tile.layout.vector_axis) == (image, vector_axis) and all(
                loaded == span or (loaded.contains(span) and not span.needs_zeros)
                for loaded, span in zip(tile.layout.spans, spans)
            ):
                return tile
        width = min(self._tile.get_width(image), self._problem.get_group_width(image))
        self._inputs.append((image, self._allocate_image(image, vector_axis, spans, width)))
        return self._inputs[-1][1]

    def _request_source(self, image: Image, plan: PassPlan) -> ImageTile:
        spans = [w.get_source_span(size) for w, size in zip(plan.windows, self._tile.grid)]
        return self._request_input(image, plan.vector_axis, spans)

    def _request_own_positions(self, image: Image, vector_axis: VectorAxis) -> ImageTile:
        axes = zip(self._problem.axes, self._tile.grid)
        spans = [get_tile_span(axis, image, size) for axis, size in axes]
        return self._request_input(image, vector_axis, spans)

    def _load_inputs(self, grid: Sequence[Range]) -> None:
        for image, tile in self._inputs:
            self._transfers.load_image(image, tile, grid)

    def _allocate_output(self, image: Image, plan: PassPlan) -> ImageTile:
        vectorized_axis = (
            len(plan.windows) - 1 if plan.vector_axis is VectorAxis.POSITIONS else None
        )
        spans = [
            window.get_output_span(size, axis == vectorized_axis)
            for axis, (window, size) in enumerate(zip(plan.windows, self._tile.grid))
        ]
        return self._allocate_image(image, plan.vector_axis, spans, self._tile.get_width(image))

    def _allocate_weights(
        self, plan: PassPlan, tap_counts: Sequence[int], row_count: int, column_image: Image
    ) -> WeightBlock:
        lanes = self._builder.lanes
        layout = make_weight_layout(
            tap_counts,
            round_up(row_count, lanes if plan.vectorizes_rows else 1),
            column_count=self._tile.get_width(column_image),
            column_block=plan.get_column_block(lanes),
            group_count=self._tile.groups,
            group_block=lanes if plan.vector_axis is VectorAxis.GROUPS else 1,
            has_contiguous_rows=plan.vectorizes_rows,
        )
        return WeightBlock(self._builder.allocate_scratch(layout.size), layout, column_image)

    def _allocate_packed_weights(self, output_image: Image, plan: PassPlan) -> WeightBlock:
        tap_counts = [axis.kernel_size for axis in self._problem.axes]
        row_count = self._problem.get_group_width(self._problem.source_image)
        return self._allocate_weights(plan, tap_counts, row_count, output_image)

    def _allocate_filter_grad(self, plan: PassPlan) -> WeightBlock:
        """With room for whole register blocks."""
        tap_counts = [
            (round_up(window.max_tap_count, block) - 1) * window.tap_increment + len(window.phases)
            for window, block in zip(plan.windows, plan.block.outputs)
        ]
        return self._allocate_weights(
            plan, tap_counts, round_up(self._tile.x, plan.get_row_block(self._builder.lanes)), "y"
        )
