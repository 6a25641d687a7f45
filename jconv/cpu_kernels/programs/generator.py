"""A kernel that runs a program and nothing else."""

from __future__ import annotations

import functools

from jconv.cpu_kernels.codegen.builder import Builder
from jconv.cpu_kernels.codegen.kernel import Kernel, Stage
from jconv.cpu_kernels.machine import Machine
from jconv.cpu_kernels.partial_sums import PartialSums
from jconv.cpu_kernels.partition import Range
from jconv.cpu_kernels.programs.emitter import RowEmitter
from jconv.cpu_kernels.programs.program import DTYPE, Extent, Program
from jconv.cpu_kernels.sizes import cdiv, choose_block_size

_MAX_BLOCK_ROWS = 256  # the length of a sum's first level
_MAX_BLOCK_ELEMENTS = 1 << 15
_MIN_TASK_ELEMENTS = 1 << 15  # fewer are not worth starting a thread for
_TASKS_PER_THREAD = 4
_MIN_ROWS_PER_PARTIAL_SUM = 8  # so that the partial sums are much smaller than the data


def generate_kernel(program: Program, machine: Machine) -> Kernel:
    example_count, position_count, channel_count = program.shape
    max_rows = min(_MAX_BLOCK_ROWS, _MAX_BLOCK_ELEMENTS // channel_count)
    block_rows = choose_block_size(position_count, max_rows)
    blocks_per_example = cdiv(position_count, block_rows)
    block_count = example_count * blocks_per_example

    element_count = program.shape.get_size(Extent.FULL)
    largest_sum = max(program.channel_sum_sizes.values(), default=1)
    task_count = min(
        block_count,
        _TASKS_PER_THREAD * machine.thread_count,
        cdiv(element_count, _MIN_TASK_ELEMENTS),
        cdiv(element_count, _MIN_ROWS_PER_PARTIAL_SUM * largest_sum),
    )
    partial_sums = PartialSums(program.channel_sum_sizes, task_count)

    def emit_task(builder: Builder) -> None:
        buffers = builder.buffers | partial_sums.get_destinations(builder, builder.task)
        emitter, channels = RowEmitter(builder, program, buffers), Range(0, channel_count)
        emitter.clear_partial_sums(channels)
        first_block, end_block = ((builder.task + i) * block_count // task_count for i in (0, 1))
        for block in builder.emit_loop(first_block, end_block):
            example, start = block // blocks_per_example, block % blocks_per_example * block_rows
            first_row = example * position_count + start
            end_row = first_row + builder.emit_minimum(position_count - start, block_rows)
            emitter.emit_block(
                functools.partial(builder.emit_loop, first_row, end_row), example, channels
            )

    buffer_dtypes = {name: each.dtype for name, each in program.inputs.items()}
    buffer_dtypes |= dict.fromkeys(program.outputs_by_name, DTYPE)
    stages = [Stage(emit_task, task_count), *partial_sums.make_stages()]
    return Kernel("program", machine, DTYPE, buffer_dtypes, stages, partial_sums.workspace_size)
