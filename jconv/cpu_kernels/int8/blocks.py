"""The sums of one register block: consecutive positions of the last axis, by vectors of columns."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from jconv.cpu_kernels.codegen.builder import Builder, Pointer
from jconv.cpu_kernels.codegen.function import Index, Value, compute_offset
from jconv.cpu_kernels.int8.plan import Int8Plan
from jconv.cpu_kernels.int8.problem import MAX_PRODUCT
from jconv.cpu_kernels.int8.vectors import cast_pointer
from jconv.cpu_kernels.layouts import ImageLayout
from jconv.cpu_kernels.sizes import compute_strides
from jconv.cpu_kernels.windows import make_window

_MAX_EXACT_FLOAT_TERMS = (1 << 24) // MAX_PRODUCT  # every partial sum is then a float32 integer
_MAX_UNROLLED_STEPS = 4


class Block(NamedTuple):
    """The operands of a register block.

    Attributes:
        tile_index: Its index among the blocks of the tile that have the same columns.
        position: The output coordinates of its first position.
        inputs: In the input tile, the first channel that tap 0 of that position reads.
        panels: The packed weights of its first vector of columns.
        initial_sums: One vector for each of its vectors of columns.
        sums: Receives its sums as ``[vector, position, lane]``.
    """

    tile_index: Index
    position: Sequence[Index]
    inputs: Pointer
    panels: Pointer
    initial_sums: Sequence[Value]
    sums: Pointer


class BlockEmitter:
    """Emits the register blocks of ``plan``, for an input tile with ``layout``."""

    def __init__(self, builder: Builder, plan: Int8Plan, layout: ImageLayout) -> None:
        self._builder, self._plan, self._axes = builder, plan, plan.sizes.axes
        self.position_strides = [
            layout.get_stride(index, axis.stride) for index, axis in enumerate(self._axes)
        ]
        self._tap_strides = [
            plane_stride if span.plane_count > 1 else layout.get_stride(index, axis.dilation)
            for index, (axis, span, plane_stride) in enumerate(
                zip(self._axes, layout.spans, layout.plane_strides)
            )
        ]

    def emit_block(self, block: Block) -> None:
        if self._plan.packing.dot_product:
            self._emit_dot_products(block)
        else:
            self._emit_depthwise(block)

    def _emit_taps(self, position: Sequence[Index], axis_count: int) -> Iterator[list[Index]]:
        """Yields the taps of the first ``axis_count`` axes, less those that read only zeros."""
        if axis_count == 0:
            yield []
            return
        builder, axis = self._builder, self._axes[axis_count - 1]
        block_size = self._plan.block_positions if axis_count == len(self._axes) else 1
        block_extent = (block_size - 1) * axis.stride
        first_tap: Index = 0
        end_tap: Index = axis.kernel_size
        if self._plan.packing.has_centered_input and make_window(axis, "y").padding > block_extent:
            start = position[axis_count - 1] * axis.stride - axis.padding
            first_tap = builder.count_steps(-start - block_extent, axis.dilation, axis.kernel_size)
            end_tap = builder.count_steps(axis.input_size - start, axis.dilation, axis.kernel_size)
        for outer_taps in self._emit_taps(position, axis_count - 1):
            for tap in builder.emit_loop(first_tap, end_tap):
                yield [*outer_taps, tap]

    def _emit_runs(
        self, block: Block, axis_count: int, run_size: int
    ) -> Iterator[tuple[Pointer, Pointer]]:
        """Yields the inputs and the ``run_size`` weights of each tap of the first axes."""
        tap_counts = [axis.kernel_size for axis in self._axes[:axis_count]]
        for taps in self._emit_taps(block.position, axis_count):
            inputs = block.inputs + compute_offset(taps, self._tap_strides)
            weights = block.panels + compute_offset(taps, compute_strides(tap_counts, run_size))
            yield inputs, weights

    def _emit_dot_products(self, block: Block) -> None:
        builder, plan, packing = self._builder, self._plan, self._plan.packing
        lanes, step_count = builder.lanes, packing.steps_per_run
        accumulators = [
            [builder.create_variable(initial_sum) for _ in range(plan.block_positions)]
            for initial_sum in block.initial_sums
        ]
        unroll_count = step_count if step_count <= _MAX_UNROLLED_STEPS else 2 - step_count % 2
        axis_count = len(self._axes) - packing.merges_last_axis
        # Successive blocks each prefetch one panel of the columns that follow.
        next_panel = plan.block_vectors + block.tile_index % plan.block_vectors
        prefetch_offset = next_panel * packing.panel_size
        for inputs, weights in self._emit_runs(block, axis_count, step_count * lanes):
            for first_step in builder.emit_loop(0, step_count, unroll_count, is_innermost=True):
                step_inputs = (inputs + first_step * packing.depth).make_opaque()
                step_weights = (weights + first_step * lanes).make_opaque()
                for step in range(unroll_count):
                    if plan.prefetches_weights:
                        address = step_weights + prefetch_offset + step * lanes
                        builder.emit_statement(
                            f"call void @llvm.prefetch.p0({address}, i32 0, i32 2, i32 1)"
                        )
                    self._emit_step(
                        accumulators,
                        step_inputs + step * packing.depth,
                        step_weights + step * lanes,
                    )
        for index, variable in enumerate(each for column in accumulators for each in column):
            builder.store_vector(block.sums + index * lanes, builder.read_variable(variable))

    def _emit_step(self, accumulators: list[list[str]], inputs: Pointer, weights: Pointer) -> None:
        builder, packing = self._builder, self._plan.packing
        assert packing.dot_product is not None
        weight_vectors = [
            builder.load_vector(weights + index * packing.panel_size)
            for index in range(len(accumulators))
        ]
        for position, variables in enumerate(zip(*accumulators)):
            word = cast_pointer(inputs + position * self.position_strides[-1], builder.dtype)
            words = builder.load_unconverted_broadcast(word)
            for variable, weight_vector in zip(variables, weight_vectors):
                total = builder.read_variable(variable)
                total = packing.dot_product.emit(builder, total, words, weight_vector)
                builder.write_variable(variable, total)

    def _emit_depthwise(self, block: Block) -> None:
        """Sums in float32, and adds to the int32 sums before a partial sum could be rounded."""
        builder, lanes = self._builder, self._builder.lanes
        row_taps, positions = self._axes[-1].kernel_size, range(self._plan.block_positions)
        has_one_chunk = math.prod(a.kernel_size for a in self._axes) <= _MAX_EXACT_FLOAT_TERMS
        accumulators = [builder.create_variable(builder.zero) for _ in positions]

        def flush_accumulators(get_addend: Callable[[Pointer], Value]) -> None:
            for position, variable in enumerate(accumulators):
                floats = builder.emit_cast("bitcast", builder.read_variable(variable), "float")
                pointer = block.sums + position * lanes
                integers = builder.emit_cast("fptosi", floats, "i32")
                builder.store_vector(pointer, builder.emit_add(integers, get_addend(pointer)))
                builder.write_variable(variable, builder.zero)

        if not has_one_chunk:
            builder.fill_scratch(block.sums, len(positions) * lanes, block.initial_sums[0])
        for inputs, weights in self._emit_runs(block, len(self._axes) - 1, row_taps * lanes):
            self._emit_depthwise_row(accumulators, inputs.make_opaque(), weights.make_opaque())
            if not has_one_chunk:
                flush_accumulators(builder.load_vector)
        if has_one_chunk:
            flush_accumulators(lambda pointer: block.initial_sums[0])

    def _emit_depthwise_row(
        self, accumulators: list[str], inputs: Pointer, weights: Pointer
    ) -> None:
        builder = self._builder
        callee = f"@llvm.fmuladd.{builder.get_intrinsic_suffix('float')}"

        @functools.cache
        def load_floats(pointer: Pointer, offset: int) -> Value:
            return builder.emit_cast("bitcast", builder.load_vector(pointer + offset), "float")

        for tap in range(self._axes[-1].kernel_size):
            weight = load_floats(weights, tap * builder.lanes)
            for position, variable in enumerate(accumulators):
                offset = position * self.position_strides[-1] + tap * self._tap_strides[-1]
                total = builder.emit_cast("bitcast", builder.read_variable(variable), "float")
                arguments = f"{load_floats(inputs, offset)}, {weight}, {total}"
                total = builder.emit_value(total.type, f"call {total.type} {callee}({arguments})")
                builder.write_variable(variable, builder.emit_cast("bitcast", total, "i32"))
