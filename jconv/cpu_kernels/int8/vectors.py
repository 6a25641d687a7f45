"""Vector operations that int8 kernels add to those of a ``Builder`` for int32."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import numpy as np

from jconv.cpu_kernels.codegen.builder import ELEMENT_TYPES, Builder, Pointer
from jconv.cpu_kernels.codegen.function import Index, Value


@contextlib.contextmanager
def use_vector_dtype(builder: Builder, dtype: np.dtype) -> Iterator[None]:
    """Makes ``builder`` emit vectors of the integer ``dtype``, with as many bytes as its own."""
    original = builder.dtype, builder.lanes, builder.element_type, builder.vector_type, builder.zero
    builder.lanes = builder.lanes * builder.dtype.itemsize // dtype.itemsize
    builder.dtype, builder.element_type = dtype, ELEMENT_TYPES[dtype.name]
    builder.vector_type = builder.get_vector_type(builder.element_type)
    builder.zero = Value(builder.vector_type, "zeroinitializer")
    yield
    builder.dtype, builder.lanes, builder.element_type, builder.vector_type, builder.zero = original


def cast_pointer(pointer: Pointer, dtype: np.dtype) -> Pointer:
    return Pointer(pointer.function, pointer.name, dtype, ELEMENT_TYPES[dtype.name])


def cast_bits(builder: Builder, vector: Value, element_bits: int) -> Value:
    """The bits of a whole ``vector``, as integers of ``element_bits`` bits."""
    vector_type = (
        f"<{builder.lanes * builder.dtype.itemsize * 8 // element_bits} x i{element_bits}>"
    )
    return builder.emit_value(vector_type, f"bitcast {vector} to {vector_type}")


def load_bytes(builder: Builder, pointer: Pointer, length: Index, is_unsigned: bool) -> Value:
    """``length`` int8 or uint8 values, each widened to a lane of ``builder``."""
    vector = builder.load_vector(pointer, length)
    if is_unsigned and builder.dtype.itemsize > 1:
        return builder.emit_binary("and", vector, 255)
    return vector


def convert_to_float_bits(builder: Builder, integers: Value) -> Value:
    """The float32 values of ``integers``, in a vector of int32 as scratch memory holds them."""
    return builder.emit_cast("bitcast", builder.emit_cast("sitofp", integers, "float"), "i32")
