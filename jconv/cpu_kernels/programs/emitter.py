"""The loops that run a program over rows, and sum its outputs."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping

import numpy as np

from jconv.cpu_kernels.codegen import elementwise
from jconv.cpu_kernels.codegen.builder import Builder, Pointer
from jconv.cpu_kernels.codegen.function import Index, Value
from jconv.cpu_kernels.partition import Range
from jconv.cpu_kernels.programs.program import Constant, Extent, Input, Program


def _get_offset(program: Program, extent: Extent, row: Index, channel: Index) -> Index:
    """The offset in an array of ``extent`` of ``channel`` in ``row``, which counts all examples."""
    _, position_count, channel_count = program.shape
    match extent:
        case Extent.FULL:
            return row * channel_count + channel
        case Extent.EXAMPLE_CHANNEL:
            return row // position_count * channel_count + channel
        case Extent.CHANNEL:
            return channel
        case Extent.ROW:
            return row
    return 0


def evaluate_program(
    builder: Builder,
    program: Program,
    buffers: Mapping[str, Pointer],
    row: Index,
    channel: Index,
    length: Index,
) -> list[Value]:
    """The value of each output for ``length`` channels of ``row`` from ``channel``, before any sum.

    The lanes after ``length`` are unspecified.
    """
    values: list[Value] = []
    for instruction in program.instructions:
        if isinstance(instruction, Input):
            offset = _get_offset(program, instruction.extent, row, channel)
            pointer = buffers[program.get_input_name(instruction)] + offset
            if instruction.extent in (Extent.SCALAR, Extent.ROW):
                value = builder.load_unconverted_broadcast(pointer)
            else:
                value = builder.load_unconverted_vector(pointer, length)
            if instruction.dtype == np.bool_:
                value = builder.emit_comparison(
                    "icmp ne", value, Value(value.type, "zeroinitializer")
                )
        elif isinstance(instruction, Constant):
            number = np.frombuffer(instruction.data, instruction.dtype)[0]
            value = elementwise.make_typed_constant(builder, number)
        else:
            operands = [values[index] for index in instruction.operands]
            value = elementwise.emit_primitive(
                builder, instruction.name, operands, instruction.parameter
            )
        values.append(value)
    return [values[output.instruction] for output in program.outputs]


class RowEmitter:
    """Runs ``program`` on blocks of rows in one task.

    A sum over positions has two levels, which bounds its rounding error: each block is summed in
    scratch memory, and then added to the task's partial sum.

    Args:
        buffers: Where each input and output of the program is. For a sum over positions, that is
            the task's partial sum, of which it owns the channels that it is asked to run.
    """

    def __init__(self, builder: Builder, program: Program, buffers: Mapping[str, Pointer]) -> None:
        self._builder, self._program, self._buffers = builder, program, buffers
        self._block_sums = {
            name: builder.allocate_scratch(program.shape.channel_count)
            for name in program.channel_sum_sizes
        }

    def clear_partial_sums(self, channels: Range) -> None:
        builder, channel_count = self._builder, self._program.shape.channel_count
        for name, size in self._program.channel_sum_sizes.items():
            for start in builder.emit_loop(0, size, channel_count):
                for offset, length in builder.emit_vector_loop(channels.length):
                    pointer = self._buffers[name] + (start + channels.start + offset)
                    builder.store_vector(pointer, builder.zero, length)

    def emit_block(
        self, emit_rows: Callable[[], Iterable[Index]], example: Index, channels: Range
    ) -> None:
        """Runs ``channels`` of the rows that ``emit_rows`` loops over.

        If an output is summed for each example, the rows must all belong to ``example``. If one is
        summed for each row, ``channels`` must be all channels.
        """
        builder, program = self._builder, self._program
        for block_sum in self._block_sums.values():
            builder.fill_scratch(block_sum, channels.length, builder.zero)
        for row in emit_rows():
            self._emit_row(row, channels)
        for name, block_sum in self._block_sums.items():
            first_row = example * program.shape.position_count
            start = _get_offset(
                program, program.outputs_by_name[name].extent, first_row, channels.start
            )
            for offset, length in builder.emit_vector_loop(channels.length):
                self._accumulate(
                    self._buffers[name] + (start + offset),
                    builder.load_vector(block_sum + offset),
                    length,
                )

    def _emit_row(self, row: Index, channels: Range) -> None:
        builder, program, outputs = self._builder, self._program, self._program.outputs_by_name
        row_sums = {
            name: builder.create_variable(builder.zero)
            for name, output in outputs.items()
            if output.extent is Extent.ROW
        }
        for offset, length in builder.emit_vector_loop(channels.length):
            channel = channels.start + offset
            values = evaluate_program(builder, program, self._buffers, row, channel, length)
            for name, value in zip(outputs, values):
                if name in row_sums:
                    total = builder.read_variable(row_sums[name])
                    builder.write_variable(
                        row_sums[name], builder.emit_add(total, builder.clear_lanes(value, length))
                    )
                elif name in self._block_sums:
                    self._accumulate(self._block_sums[name] + offset, value, builder.lanes)
                else:
                    pointer = self._buffers[name] + _get_offset(program, Extent.FULL, row, channel)
                    builder.store_vector(pointer, value, length)
        for name, variable in row_sums.items():
            total = builder.sum_lanes(builder.read_variable(variable))
            builder.store_vector(self._buffers[name] + row, total, 1)

    def _accumulate(self, pointer: Pointer, value: Value, length: Index) -> None:
        total = self._builder.emit_add(self._builder.load_vector(pointer, length), value)
        self._builder.store_vector(pointer, total, length)
