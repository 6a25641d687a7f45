"""Runs a generated kernel without XLA, with each of its buffers next to an inaccessible page."""

import ctypes
import itertools
import math
import mmap

import numpy as np

from jconv.cpu_kernels.codegen.kernel import MAX_BUFFER_COUNT, format_module
from jconv.cpu_kernels.runtime import compiler
from jconv.cpu_kernels.runtime.calling import BufferType

TASK_FUNCTION = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64, ctypes.c_void_p)
PROT_NONE = 0
HEADER_SIZE = 3 + MAX_BUFFER_COUNT  # the 64-bit fields before the stages
library_indices = itertools.count()


def allocate_guarded(byte_count, guards_end):
    """Bytes that start or end at a guard page. As floats of any width they are NaNs."""
    inner_size = -(-byte_count // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, inner_size + 2 * mmap.PAGESIZE), np.uint8)
    memory[:] = 0xFF
    for offset in (0, mmap.PAGESIZE + inner_size):
        address = ctypes.c_void_p(memory.ctypes.data + offset)
        assert ctypes.CDLL(None).mprotect(address, mmap.PAGESIZE, PROT_NONE) == 0
    start = mmap.PAGESIZE + (inner_size - byte_count if guards_end else 0)
    return memory[start : start + byte_count]


def allocate_buffer(buffer_type, guards_end):
    shape, dtype, order = buffer_type
    memory = allocate_guarded(math.prod(shape) * dtype.itemsize, guards_end)
    return memory.view(dtype).reshape([shape[axis] for axis in order]).transpose(np.argsort(order))


def run_tasks(kernel, buffers, rng):
    """Runs the tasks of each stage in a random order, each with poisoned scratch memory."""
    object_code = compiler.compile_object(format_module(kernel), kernel.machine)
    name = f"guarded{next(library_indices)}"
    library = compiler.load_library(name, object_code, ["kernel"], {})
    fields = (ctypes.c_int64 * (HEADER_SIZE + 3 * len(kernel.stages))).from_address(
        library["kernel"]
    )
    scratch = allocate_guarded(fields[2] - 64, guards_end=rng.random() < 0.8)  # less the alignment
    addresses = (ctypes.c_void_p * len(buffers))(*(buffer.ctypes.data for buffer in buffers))
    for function, stage in zip(fields[HEADER_SIZE::3], kernel.stages):
        for task in rng.sample(range(stage.task_count), stage.task_count):
            scratch[:] = 0xFF
            TASK_FUNCTION(function)(addresses, task, scratch.ctypes.data)


def call_kernel(rng, kernel, types, operands, flop_count=0):
    """In place of ``calling.call_kernel``."""
    buffers = {
        name: allocate_buffer(types[name], guards_end=rng.random() < 0.7)
        for name in kernel.buffer_dtypes
    }
    for name, operand in operands.items():
        buffers[name][...] = operand
    workspace = BufferType((kernel.workspace_size,), kernel.dtype, (0,))
    run_tasks(kernel, [*buffers.values(), allocate_buffer(workspace, guards_end=True)], rng)
    for name, operand in operands.items():
        assert buffers[name].tobytes() == np.asarray(operand).tobytes(), f"{name} was modified"
    return {name: buffer.copy() for name, buffer in buffers.items() if name not in operands}
