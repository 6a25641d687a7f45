"""Integer arithmetic for kernels. Dividends are never negative, so division may truncate."""

from __future__ import annotations

import math
from collections.abc import Sequence
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

# An int32 scalar in a kernel; an int or a NumPy array on the host. A union of these types would
# need a cast wherever the host uses a result as a size.
Index = Any


def cdiv(dividend: int, divisor: int) -> int:
    """Return ``dividend / divisor``, rounded up."""
    return -(-dividend // divisor)


def round_up(value: int, multiple: int) -> int:
    """Return the smallest multiple of ``multiple`` that is at least ``value``."""
    return cdiv(value, multiple) * multiple


def _get_array_module(*indices: Index) -> ModuleType:
    return jnp if any(isinstance(index, jax.Array) for index in indices) else np


def clamp_index(index: Index, maximum: Index | None = None) -> Index:
    """Limit ``index`` to at least 0 and, if it is given, at most ``maximum``."""
    index = _get_array_module(index).maximum(index, 0)
    if maximum is None:
        return index
    return _get_array_module(index, maximum).minimum(index, maximum)


def divmod_index(index: Index, size: int) -> tuple[Index, Index]:
    """Return the quotient and the remainder of the non-negative ``index`` divided by ``size``."""
    if size == 1:
        return index, 0
    if not isinstance(index, jax.Array):
        return divmod(index, size)
    return lax.div(index, jnp.int32(size)), lax.rem(index, jnp.int32(size))


def unravel_index(index: Index, sizes: Sequence[int]) -> list[Index]:
    """Return the row-major coordinates of the flat ``index``, which is below ``prod(sizes)``."""
    coordinates = []
    for axis in reversed(range(len(sizes))):
        is_outermost = sizes[axis] > 1 and math.prod(sizes[:axis]) == 1
        index, coordinate = (0, index) if is_outermost else divmod_index(index, sizes[axis])
        coordinates.append(coordinate)
    return coordinates[::-1]


def ravel_index(coordinates: Sequence[Index], sizes: Sequence[int]) -> Index:
    """Return the row-major flat index of ``coordinates`` in an array of shape ``sizes``."""
    index: Index = 0
    for coordinate, size in zip(coordinates, sizes, strict=True):
        index = index * size + coordinate
    return index


def lookup_value(values: Sequence[int], index: Index) -> Index:
    """Return ``values[index]`` by a chain of selects, so ``values`` should be short."""
    result: Index = values[0]
    for value_index, value in enumerate(values):
        if value != values[0]:
            result = _get_array_module(index).where(index == value_index, value, result)
    return result
