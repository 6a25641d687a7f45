"""A call of a generated kernel from JAX."""

from __future__ import annotations

import math
import sys
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import jax
import numpy as np
from jax import lax

from jconv.cpu_kernels.codegen.kernel import Kernel
from jconv.cpu_kernels.programs.program import DTYPE, Program
from jconv.cpu_kernels.runtime import registry
from jconv.cpu_kernels.sizes import compute_strides

_MIN_HUGE_PAGE_BYTES = 1 << 20


class BufferType(NamedTuple):
    """An array, and the order of its axes in memory, outermost first.

    The kernel receives a complex array as its real and imaginary parts, interleaved.
    """

    shape: tuple[int, ...]
    dtype: np.dtype
    order: tuple[int, ...]

    @property
    def strides(self) -> tuple[int, ...]:
        ordered = compute_strides([self.shape[axis] for axis in self.order])
        return tuple(ordered[self.order.index(axis)] for axis in range(len(self.shape)))


def get_program_types(program: Program) -> dict[str, BufferType]:
    """The type of each input and output of ``program``, as a flat array."""
    buffers = {name: (each.extent, each.dtype) for name, each in program.inputs.items()}
    buffers |= {name: (each.extent, DTYPE) for name, each in program.outputs_by_name.items()}
    return {
        name: BufferType((program.shape.get_size(extent),), dtype, (0,))
        for name, (extent, dtype) in buffers.items()
    }


def _get_huge_page_bytes(result_type: BufferType) -> int:
    byte_count = math.prod(result_type.shape) * result_type.dtype.itemsize
    return byte_count if byte_count >= _MIN_HUGE_PAGE_BYTES and sys.platform == "linux" else 0


def _declare_flops(results: Sequence[jax.Array], flop_count: int) -> Sequence[jax.Array]:
    """``results``, beside a branch that is never taken and has ``flop_count`` additions.

    XLA counts nothing for a custom call, and the larger branch of a conditional. Barriers keep the
    conditional in the lowered program, and compilation removes both.
    """

    def add_padding(value: jax.Array) -> jax.Array:
        pads = [(flop_count // 2, flop_count - flop_count // 2)]
        return lax.reduce_window(value, np.float32(0), lax.add, (flop_count + 1,), (1,), pads)

    is_taken, value = lax.optimization_barrier((False, np.zeros(1, np.float32)))
    unused = lax.cond(is_taken, add_padding, lambda value: value, value)
    return lax.optimization_barrier((results, unused))[0]


def call_kernel(
    kernel: Kernel,
    types: Mapping[str, BufferType],
    operands: Mapping[str, jax.Array],
    flop_count: int = 0,
) -> dict[str, jax.Array]:
    """The buffers of ``kernel`` that are not among ``operands``, by name.

    ``flop_count`` is what the cost analysis of the lowered program reports for the call.
    """
    for name, operand in operands.items():
        # The kernel does not check sizes, so a mismatch would corrupt memory.
        if (operand.shape, operand.dtype) != types[name][:2]:
            raise TypeError(
                f"the operand {name} of a CPU kernel is {operand.dtype}{list(operand.shape)}, "
                f"but must be {types[name].dtype}{list(types[name].shape)}"
            )
    operand_names = [name for name in kernel.buffer_dtypes if name in operands]
    result_names = [name for name in kernel.buffer_dtypes if name not in operands]
    result_types = [types[name] for name in result_names]
    if kernel.workspace_size:
        result_types.append(BufferType((kernel.workspace_size,), kernel.dtype, (0,)))
    huge_page_bytes = [0] * len(operand_names) + list(map(_get_huge_page_bytes, result_types))
    # Transposing here cancels the caller's own transposition. XLA would copy for a custom layout.
    ordered_types = [
        jax.ShapeDtypeStruct(tuple(each.shape[axis] for axis in each.order), each.dtype)
        for each in result_types
    ]
    call = jax.ffi.ffi_call(registry.register_kernel(kernel, huge_page_bytes), ordered_types)
    results = call(*(lax.transpose(operands[name], types[name].order) for name in operand_names))
    if flop_count:
        results = _declare_flops(results, flop_count)
    return {
        name: lax.transpose(result, np.argsort(types[name].order).tolist())
        for name, result in zip(result_names, results)
    }
