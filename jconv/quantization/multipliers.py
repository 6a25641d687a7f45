"""Exact quotients of float32 scales: by NumPy where they are known, or else by long division.

XLA's own division may multiply by a reciprocal, is approximate on a GPU, and lacks float64.
"""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jconv.core.requantization import get_array_module

_IMPLICIT_BIT = 1 << 23  # a float32's leading bit
_HALF_BITS = 12  # of its significand


def _split_float(value: ArrayLike) -> tuple[Array, Array]:
    """The 24-bit significand and the exponent of the positive float32 ``value``."""
    bits = lax.bitcast_convert_type(jnp.asarray(value, jnp.float32), jnp.int32)
    significand = (bits & (_IMPLICIT_BIT - 1) | _IMPLICIT_BIT).astype(jnp.uint32)
    return significand, (bits >> 23 & 255) - 150


def _multiply_significands(a: Array, b: Array) -> tuple[Array, Array]:
    """The upper 24 bits of the 48-bit ``a * b``, and its lower 24 at the top of a word."""
    (a_high, a_low), (b_high, b_low) = (divmod(each, 1 << _HALF_BITS) for each in (a, b))
    middle = a_high * b_low + a_low * b_high + (a_low * b_low >> _HALF_BITS)
    return a_high * b_high + (middle >> _HALF_BITS), a * b << 8


@jax.jit
def _compute_quotient(a: ArrayLike, b: ArrayLike, c: ArrayLike) -> tuple[Array, Array, Array]:
    """``a * b / c`` as ``(high + low / 2**32) * 2**(exponent - 31)``, truncated to 55 bits."""
    (a, a_exponent), (b, b_exponent), (c, c_exponent) = map(_split_float, (a, b, c))
    dividend_high, dividend_low = _multiply_significands(a, b)
    high, remainder = divmod(dividend_high, c)
    low = jnp.zeros_like(high)
    for digit_index in range(7):  # long division in base 256
        digit, remainder = divmod(remainder << 8 | dividend_low >> 24, c)
        dividend_low <<= 8
        if digit_index < 3:
            high = high << 8 | digit
        else:
            low = low << 8 | digit
    shift = lax.clz(high) - 1
    exponent = 31 - shift.astype(jnp.int32) + a_exponent + b_exponent - c_exponent
    return high << shift | low >> (32 - shift), low << shift, exponent


def compute_fixed_point_multiplier(a: Any, b: Any, c: Any) -> tuple[Any, Any]:
    """LiteRT's multiplier and exponent for the float64 ``a * b / c``."""
    array_module = get_array_module(a, b, c)
    if array_module is jnp:
        high, low, exponent = _compute_quotient(a, b, c)
        # Rounds up from just under a half, since LiteRT first rounds the quotient to float64.
        multiplier = high + (low >= (1 << 31) - (1 << 9)).astype(jnp.uint32)
    else:
        fraction, exponent = np.frexp(np.float64(a) * np.float64(b) / np.float64(c))
        multiplier = np.uint32(fraction * 2**31 + 0.5)
    carry = multiplier >> 31
    multiplier, exponent = (multiplier >> carry).astype(np.int32), exponent + carry.astype(np.int32)
    underflows = exponent < -31
    return array_module.where(underflows, 0, multiplier), array_module.where(
        underflows, 0, exponent
    )


def divide_exactly(dividend: Any, divisor: Any) -> Any:
    """``dividend / divisor`` correctly rounded to a finite float32. Neither may be negative."""
    if get_array_module(dividend, divisor) is np:  # float64 has enough digits for rounding twice
        quotient = np.float64(dividend) / np.float64(divisor)
        return np.float32(np.minimum(quotient, np.finfo(np.float32).max))
    high, _, exponent = _compute_quotient(dividend, 1, divisor)
    bits = (jnp.clip(exponent, -125, 127) + 125 << 23) + ((high + 64) >> 7).astype(jnp.int32)
    return jnp.where(jnp.asarray(dividend) == 0, 0, lax.bitcast_convert_type(bits, jnp.float32))
