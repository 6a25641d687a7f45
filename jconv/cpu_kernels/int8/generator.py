"""The tasks of an int8 kernel.

A task packs its weights, unless they are prepared. For each tile it copies the input and its halo
to scratch memory, in the form that the multiplications read. Each register block is then summed,
requantized and stored to the output.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, override

from jconv.cpu_kernels.codegen.builder import Builder
from jconv.cpu_kernels.codegen.function import Index, Value, compute_offset
from jconv.cpu_kernels.codegen.kernel import Kernel, Stage
from jconv.cpu_kernels.int8.blocks import Block, BlockEmitter
from jconv.cpu_kernels.int8.epilogue import Epilogue
from jconv.cpu_kernels.int8.packing import TaskColumns, emit_weight_packing
from jconv.cpu_kernels.int8.plan import Int8Plan, get_source_spans, plan_kernel
from jconv.cpu_kernels.int8.problem import INT32, Int8Problem
from jconv.cpu_kernels.int8.vectors import (
    cast_pointer,
    convert_to_float_bits,
    load_bytes,
    use_vector_dtype,
)
from jconv.cpu_kernels.layouts import VectorAxis, make_image_layout
from jconv.cpu_kernels.machine import Machine
from jconv.cpu_kernels.partition import ChannelRanges, Range
from jconv.cpu_kernels.problem import Image
from jconv.cpu_kernels.sizes import cdiv, compute_strides
from jconv.cpu_kernels.transfers import ImageTile, Transfers


def generate_kernel(problem: Int8Problem, machine: Machine) -> Kernel:
    plan = plan_kernel(problem, machine)
    stage = Stage(functools.partial(_emit_task, plan), plan.partition.task_count)
    return Kernel("int8", machine, INT32, problem.buffer_dtypes, [stage])


def _emit_task(plan: Int8Plan, builder: Builder) -> None:
    _Int8TaskEmitter(builder, plan).emit_task()


class _InputTransfers(Transfers):
    """Copies the input to one tile: centered in float32 or int16, or else as bytes."""

    def __init__(self, builder: Builder, plan: Int8Plan, ranges: ChannelRanges) -> None:
        super().__init__(builder, plan.sizes, ranges)
        self._packing, self._is_unsigned = plan.packing, plan.problem.has_unsigned_input
        dot_product, tile = plan.packing.dot_product, plan.partition.tile
        self._dtype = dot_product.element_dtype if dot_product else INT32
        vector_axis = VectorAxis.CHANNELS if dot_product else VectorAxis.GROUPS
        with use_vector_dtype(builder, self._dtype):
            spans = get_source_spans(plan.sizes, tile)
            layout = make_image_layout(builder, vector_axis, spans, tile.groups, tile.x)
        pointer = builder.allocate_scratch(cdiv(layout.size, plan.packing.depth))
        self.tile = ImageTile(cast_pointer(pointer, self._dtype), layout)
        if dot_product is None and (
            plan.sizes.group_count % builder.lanes
            or plan.sizes.axes[-1].output_size % plan.block_positions
        ):  # unused lanes and positions must not hold subnormal floats, which are slow
            builder.fill_scratch(pointer, layout.size, builder.zero)

        self._flips_sign_bit = (
            dot_product is not None
            and not plan.packing.has_centered_input
            and dot_product.has_unsigned_input != self._is_unsigned
        )
        self.zero_point = builder.load_unconverted_broadcast(builder.buffers["x_zero_point"])
        if self._flips_sign_bit:
            self.zero_point = builder.emit_binary(
                "add", self.zero_point, -128 if self._is_unsigned else 128
            )

    def load_tile(self, grid: Sequence[Range]) -> None:
        builder = self._builder
        with use_vector_dtype(builder, self._dtype):
            # The low bits of the int32 zero point: every supported machine is little-endian.
            pointer = cast_pointer(builder.buffers["x_zero_point"], self._dtype)
            self._narrow_zero_point = builder.load_unconverted_broadcast(pointer)
            if not self._packing.has_centered_input:  # the padding is filled with builder.zero
                builder.zero = self._convert_input(self._narrow_zero_point)
            self.load_image("x", self.tile, grid)

    def _convert_input(self, values: Value) -> Value:
        builder = self._builder
        if not self._packing.has_centered_input:
            return builder.emit_binary("xor", values, -128) if self._flips_sign_bit else values
        values = builder.emit_binary("sub", values, self._narrow_zero_point)
        return values if self._packing.dot_product else convert_to_float_bits(builder, values)

    @override
    def _read_image(self, image: Image, box: Any, offset: Index, length: Index) -> Value:
        source = self._builder.buffers[image] + box.buffer_offset + offset
        return self._convert_input(load_bytes(self._builder, source, length, self._is_unsigned))


class _Int8TaskEmitter:
    def __init__(self, builder: Builder, plan: Int8Plan) -> None:
        self._builder, self._plan = builder, plan
        packing, tile, lanes = plan.packing, plan.partition.tile, builder.lanes
        self._run, ranges = plan.partition.emit_task_ranges(builder)
        if packing.dot_product:
            self._columns = TaskColumns(packing, ranges.groups, ranges.y, cdiv(tile.y, lanes))
            vector_count = tile.groups * self._columns.vectors_per_group
        else:
            vector_count = cdiv(tile.groups, lanes)
            self._columns = TaskColumns(packing, Range(0, 1), ranges.groups, vector_count)
        self._input = _InputTransfers(builder, plan, ranges)
        self._blocks = BlockEmitter(builder, plan, self._input.tile.layout)
        self._epilogue = Epilogue(builder, plan.problem, vector_count)
        self._sums = builder.allocate_scratch(plan.block_positions * plan.block_vectors * lanes)
        if plan.problem.has_packed_weights:
            self._group_panel_count = packing.vectors_per_group
            first_panel = self._columns.groups.start * packing.vectors_per_group
            first_panel += self._columns.columns.start // lanes
            self._panels = builder.buffers["w"] + first_panel * packing.panel_size
        else:
            self._group_panel_count = self._columns.vectors_per_group
            self._panels = builder.allocate_scratch(vector_count * packing.panel_size)

    def emit_task(self) -> None:
        builder, plan, columns = self._builder, self._plan, self._columns
        if not plan.problem.has_packed_weights:
            emit_weight_packing(builder, plan.problem, columns, self._panels)
        for group in builder.emit_loop(0, columns.groups.length):
            for vector in columns.emit_vector_loop(builder, group, 0, columns.columns.length):
                offset = vector.first_column - columns.columns.start
                self._epilogue.derive_parameters(vector, self._compute_correction(group, offset))
        block_columns = plan.block_vectors * builder.lanes
        for grid in plan.partition.emit_tile_loop(builder, self._run):
            self._input.load_tile(grid)
            counts = columns.groups.length, columns.columns.length
            for group, offset in builder.emit_nested_loops(counts, (1, block_columns)):
                with builder.outline():
                    self._emit_columns(grid, group, offset)

    def _get_panel_offset(self, group: Index, offset: Index) -> Index:
        """That of the panel of the columns from ``offset``, in the task's ``group``."""
        panel = group * self._group_panel_count + offset // self._builder.lanes
        return panel * self._plan.packing.panel_size

    def _compute_correction(self, group: Index, offset: Index) -> Value:
        """What removes the input's zero point from the sums of the columns from ``offset``."""
        builder, packing = self._builder, self._plan.packing
        if packing.has_centered_input:
            return builder.zero
        panel = self._panels + self._get_panel_offset(group, offset)
        column_sums = builder.load_vector(panel + packing.step_count * builder.lanes)
        product = builder.emit_binary("mul", column_sums, self._input.zero_point)
        return builder.emit_binary("sub", builder.zero, product)

    def _emit_columns(self, grid: Sequence[Range], group: Index, offset: Index) -> None:
        """The register blocks of the tile ``grid``, for ``group``'s columns from ``offset``."""
        builder, plan, columns, tile = self._builder, self._plan, self._columns, self._input.tile
        lanes, block_size = builder.lanes, plan.block_positions
        first_channel = group * tile.layout.group_stride if plan.packing.dot_product else offset
        panels = self._panels + self._get_panel_offset(group, offset)
        first_vector = group * columns.vectors_per_group + offset // lanes
        steps = [*[1] * (len(grid) - 1), block_size]
        for indices in builder.emit_nested_loops([points.length for points in grid], steps):
            position = [points.start + index for points, index in zip(grid, indices)]
            input_offset = first_channel + compute_offset(indices, self._blocks.position_strides)
            initial_sums = [
                self._epilogue.load_initial_sum(first_vector + index)
                for index in range(plan.block_vectors)
            ]
            tile_index = (
                compute_offset(indices, compute_strides(plan.partition.tile.grid)) // block_size
            )
            self._blocks.emit_block(
                Block(
                    tile_index,
                    position,
                    tile.pointer + input_offset,
                    panels,
                    initial_sums,
                    self._sums,
                )
            )
            position_offset = compute_offset(position, [axis.y_stride for axis in plan.sizes.axes])
            position_count: Index = block_size
            if plan.sizes.axes[-1].output_size % block_size:
                position_count = builder.emit_minimum(grid[-1].length - indices[-1], block_size)
            block_columns = plan.block_vectors * lanes
            for vector in columns.emit_vector_loop(builder, group, offset, block_columns):
                sums = self._sums + (vector.task_index - first_vector) * (block_size * lanes)
                self._epilogue.store_block(vector, sums, position_offset, position_count)
