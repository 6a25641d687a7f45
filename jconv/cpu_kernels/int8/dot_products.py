"""Instructions that add the exact dot product of two 32-bit words to each int32 lane.

x86's ``pmaddubsw`` is not among them, since it saturates.
"""

from __future__ import annotations

import functools
from typing import NamedTuple

import numpy as np

from jconv.cpu_kernels.codegen.builder import Builder
from jconv.cpu_kernels.codegen.function import Value
from jconv.cpu_kernels.int8.vectors import cast_bits
from jconv.cpu_kernels.machine import Machine

_PMADDWD_BY_VECTOR_BYTES = {
    16: "x86.sse2.pmadd.wd",
    32: "x86.avx2.pmadd.wd",
    64: "x86.avx512.pmaddw.d.512",
}


class DotProduct(NamedTuple):
    """One such instruction. The weights are always signed.

    Attributes:
        depth: The number of elements in a word: two int16 values, or four bytes.
        intrinsic: LLVM's name for it, or None for the equivalent portable IR.
        accumulates: Whether the intrinsic takes the sum that it adds to.
        has_unsigned_input: Whether the elements of the input are unsigned.
    """

    depth: int
    intrinsic: str | None = None
    accumulates: bool = False
    has_unsigned_input: bool = False

    @property
    def element_dtype(self) -> np.dtype:
        return np.dtype(f"int{32 // self.depth}")

    def emit(self, builder: Builder, total: Value, inputs: Value, weights: Value) -> Value:
        """``total`` plus the dot products of the words of ``inputs`` and ``weights``."""
        inputs, weights = (cast_bits(builder, each, 32 // self.depth) for each in (inputs, weights))
        if self.intrinsic is None:
            return builder.emit_add(total, self._emit_portable(builder, inputs, weights))
        arguments = f"{total}, {inputs}, {weights}" if self.accumulates else f"{inputs}, {weights}"
        result = builder.emit_value(
            total.type, f"call {total.type} @llvm.{self.intrinsic}({arguments})"
        )
        return result if self.accumulates else builder.emit_add(total, result)

    def _emit_portable(self, builder: Builder, inputs: Value, weights: Value) -> Value:
        element_count = builder.lanes * self.depth
        wide_type = f"<{element_count} x i32>"
        opcode = "zext" if self.has_unsigned_input else "sext"
        products = builder.emit_binary(
            "mul",
            builder.emit_value(wide_type, f"{opcode} {inputs} to {wide_type}"),
            builder.emit_value(wide_type, f"sext {weights} to {wide_type}"),
        )
        terms = [
            builder.emit_shuffle(products, None, range(index, element_count, self.depth))
            for index in range(self.depth)
        ]
        return functools.reduce(builder.emit_add, terms)


def select_dot_product(machine: Machine, has_weight_zero_point: bool) -> DotProduct:
    """The fastest instruction of ``machine``. Weights less a zero point do not fit in bytes."""
    features, vector_bytes = machine.features.split(","), machine.vector_bytes
    if not machine.triple.startswith("x86_64"):
        if "+dotprod" in features and vector_bytes == 16 and not has_weight_zero_point:
            return DotProduct(4, "aarch64.neon.sdot.v4i32.v16i8", accumulates=True)
        return DotProduct(2)
    has_avx512 = "+avx512bw" in features or machine.cpu_name == "x86-64-v4"
    if vector_bytes == 64 and not has_avx512:
        return DotProduct(2)
    if "+avx512vnni" in features or ("+avxvnni" in features and vector_bytes < 64):
        if has_weight_zero_point:
            return DotProduct(2, f"x86.avx512.vpdpwssd.{8 * vector_bytes}", accumulates=True)
        intrinsic = f"x86.avx512.vpdpbusd.{8 * vector_bytes}"
        return DotProduct(4, intrinsic, accumulates=True, has_unsigned_input=True)
    return DotProduct(2, _PMADDWD_BY_VECTOR_BYTES[vector_bytes])
