"""Kernels for max pooling of channels-last float32 arrays, and for its gradient."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from jconv.cpu_kernels.codegen import elementwise
from jconv.cpu_kernels.codegen.builder import Builder
from jconv.cpu_kernels.codegen.function import Index, Value, compute_offset
from jconv.cpu_kernels.codegen.kernel import Kernel, Stage
from jconv.cpu_kernels.machine import Machine
from jconv.cpu_kernels.programs.program import DTYPE
from jconv.cpu_kernels.sizes import cdiv, choose_block_size, compute_strides

MAX_WINDOW_SIZE = 1 << 24  # a float32 holds the index of each tap exactly


class PoolAxis(NamedTuple):
    """Output ``o`` is the maximum of ``window`` inputs from ``o * stride - padding``."""

    input_size: int
    output_size: int
    window: int
    stride: int
    padding: int


@dataclasses.dataclass(frozen=True)
class PoolProblem:
    """``y`` from ``x``; or with ``is_gradient``, ``dx`` from ``x`` and ``dy``.

    Every window must include an input. The gradient goes to the first maximum of each, as in XLA.
    """

    batch: int
    axes: tuple[PoolAxis, ...]
    channel_count: int
    is_gradient: bool


def generate_kernel(problem: PoolProblem, machine: Machine) -> Kernel:
    """A task has one example and a range of its channels, so overlapping windows do not race."""
    lanes = machine.get_lane_count(DTYPE)
    range_count = cdiv(2 * machine.thread_count, problem.batch)
    range_size = choose_block_size(
        problem.channel_count, cdiv(problem.channel_count, range_count), lanes
    )
    range_count = cdiv(problem.channel_count, range_size)

    def emit_task(builder: Builder) -> None:
        start = builder.task % range_count * range_size
        length = builder.emit_minimum(problem.channel_count - start, range_size)
        _TaskEmitter(builder, problem, builder.task // range_count, start, length).emit_task()

    names = ("dy", "x", "dx") if problem.is_gradient else ("x", "y")
    stages = [Stage(emit_task, problem.batch * range_count)]
    return Kernel("max_pool", machine, DTYPE, dict.fromkeys(names, DTYPE), stages)


class _TaskEmitter:
    def __init__(
        self,
        builder: Builder,
        problem: PoolProblem,
        example: Index,
        first_channel: Index,
        channel_count: Index,
    ) -> None:
        self._builder, self._problem, self._channel_count = builder, problem, channel_count
        self._input_sizes = [axis.input_size for axis in problem.axes]
        self._output_sizes = [axis.output_size for axis in problem.axes]
        self._input_strides = compute_strides(self._input_sizes, problem.channel_count)
        self._input_start, self._output_start = (
            example * math.prod(sizes) * problem.channel_count + first_channel
            for sizes in (self._input_sizes, self._output_sizes)
        )

    def emit_task(self) -> None:
        builder, problem = self._builder, self._problem
        if problem.is_gradient:
            for position in builder.emit_loop(0, math.prod(self._input_sizes)):
                row = builder.buffers["dx"] + (self._input_start + position * problem.channel_count)
                for channel, length in builder.emit_vector_loop(self._channel_count):
                    builder.store_vector(row + channel, builder.zero, length)
        output_strides = compute_strides(self._output_sizes, problem.channel_count)
        emit_vector = self._emit_gradient if problem.is_gradient else self._emit_maximum
        for position_indices in builder.emit_nested_loops(self._output_sizes):
            output_offset = self._output_start + compute_offset(position_indices, output_strides)
            input_offset, tap_counts = self._clip_window(position_indices)
            for channel, length in builder.emit_vector_loop(self._channel_count):
                emit_vector(input_offset + channel, tap_counts, output_offset + channel, length)

    def _clip_window(self, position_indices: Sequence[Index]) -> tuple[Index, list[Index]]:
        """The offset of the window's first input, and its number of inputs along each axis."""
        builder, firsts, counts = self._builder, [], []
        for axis, index in zip(self._problem.axes, position_indices):
            start = index * axis.stride - axis.padding
            firsts.append(builder.emit_maximum(start, 0))
            counts.append(builder.emit_minimum(start + axis.window, axis.input_size) - firsts[-1])
        return self._input_start + compute_offset(firsts, self._input_strides), counts

    def _emit_taps(
        self, offset: Index, tap_counts: Sequence[Index]
    ) -> Iterator[tuple[Index, Value]]:
        """Yields each input's offset, and its number in the window, as a vector of floats."""
        builder = self._builder
        counter = builder.create_variable(builder.zero)
        for taps in builder.emit_nested_loops(tap_counts):
            number = builder.read_variable(counter)
            yield offset + compute_offset(taps, self._input_strides), number
            builder.write_variable(counter, builder.emit_add(number, builder.make_constant(1)))

    def _emit_maximum(
        self, input_offset: Index, tap_counts: Sequence[Index], output_offset: Index, length: Index
    ) -> None:
        builder = self._builder
        maximum = builder.create_variable(builder.make_constant(-math.inf))
        for offset, _ in self._emit_taps(input_offset, tap_counts):
            operands = [
                builder.read_variable(maximum),
                builder.load_vector(builder.buffers["x"] + offset, length),
            ]
            builder.write_variable(maximum, elementwise.emit_primitive(builder, "max", operands, 0))
        builder.store_vector(
            builder.buffers["y"] + output_offset, builder.read_variable(maximum), length
        )

    def _emit_gradient(
        self, input_offset: Index, tap_counts: Sequence[Index], output_offset: Index, length: Index
    ) -> None:
        builder, x = self._builder, self._builder.buffers["x"]
        maximum = builder.create_variable(builder.load_vector(x + input_offset, length))
        selected_tap = builder.create_variable(builder.zero)
        for offset, tap in self._emit_taps(input_offset, tap_counts):
            value = builder.load_vector(x + offset, length)
            is_kept = builder.emit_comparison("fcmp oge", builder.read_variable(maximum), value)
            for variable, candidate in ((maximum, value), (selected_tap, tap)):
                builder.write_variable(
                    variable,
                    builder.emit_select(is_kept, builder.read_variable(variable), candidate),
                )
        gradient = builder.load_vector(builder.buffers["dy"] + output_offset, length)
        for offset, tap in self._emit_taps(input_offset, tap_counts):
            is_selected = builder.emit_comparison(
                "fcmp oeq", builder.read_variable(selected_tap), tap
            )
            pointer = builder.buffers["dx"] + offset
            term = builder.emit_select(is_selected, gradient, builder.zero)
            builder.store_vector(
                pointer, builder.emit_add(builder.load_vector(pointer, length), term), length
            )
