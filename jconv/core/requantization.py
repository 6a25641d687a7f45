"""From integer sums to a quantized result, exactly, in 32-bit operations that any kernel has.

Both of LiteRT's fixed-point rules come to ``(magnitude * multiplier + offset) >> shift`` on the
magnitude of the sum, with an offset that is one less for a negative sum. An int32 here often
stands for an unsigned word.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

Array = jax.Array
RequantizationMode = Literal["fixed", "float"]
# The parameters after the bias, as int32 rows that broadcast to the output channels. Known values
# are one matrix, which a CPU kernel reads as a constant, and traced ones are a tuple.
type Scaling = Any

_HALF_WORD_MASK = 0xFFFF
_SATURATED = 1 << 30  # beyond any result's range


def get_array_module(*values: Any) -> Any:
    """``jax.numpy`` if one of ``values`` is traced, or else NumPy, whose results are constants."""
    return jnp if any(isinstance(value, jax.core.Tracer) for value in values) else np


class FixedPointScale(NamedTuple):
    """Scales each output channel by ``multiplier * 2**(left_shift - right_shift - 32)``."""

    multiplier: Array
    left_shift: Array
    overflow_mask: Array  # the bits that the left shift would lose
    offset_low: Array  # the words of a negative sum's offset
    offset_high: Array
    right_shift: Array

    @classmethod
    def from_multiplier(
        cls, multiplier: Any, exponent: Any, *, rounds_twice: bool
    ) -> FixedPointScale:
        """For ``multiplier * 2**(exponent - 31)``, with a product rounded once or twice.

        The fields are NumPy arrays unless an argument is traced.
        """
        xp, sign_bit = get_array_module(multiplier, exponent), np.iinfo(np.int32).min
        multiplier, exponent = xp.asarray(multiplier), xp.asarray(exponent)
        left, right = xp.clip(exponent + 1, 0, 31), xp.maximum(-exponent - 1, 0)
        first_rounding = xp.where(rounds_twice & (exponent < 0), 1 << 30, 0)
        low = first_rounding + xp.where(right == 0, sign_bit, 0)
        high = ((1 << right) >> 1) - (low == 0).astype(np.int32)
        overflow_mask = (sign_bit >> left) << 1
        fields = multiplier, left, overflow_mask, low - 1, high, right
        return cls(*(field.astype(np.int32) for field in fields))

    def scale_magnitude(
        self, is_negative: Array, magnitude: Array, upper: Array | None = None
    ) -> Array:
        """The scaled ``magnitude`` of a sum, which may have an ``upper`` word too."""
        magnitude = jnp.where(magnitude & self.overflow_mask == 0, magnitude << self.left_shift, -1)
        word = _multiply_add_high(
            magnitude, self.multiplier, self.offset_low, jnp.where(is_negative, 0, 1)
        )
        word += self.offset_high
        if upper is None:
            return _shift_right(word, self.right_shift)
        upper_product = _multiply_add_high(upper, self.multiplier, word, 0)
        result = upper_product << (32 - self.right_shift) | _shift_right(
            upper * self.multiplier + word, self.right_shift
        )
        return jnp.where(
            (_shift_right(upper_product, self.right_shift) == 0) & (result >= 0), result, _SATURATED
        )


class FloatScale(NamedTuple):
    """The scaling of each output channel by a float32, with ties to even."""

    bits: Array

    def scale_magnitude(self, is_negative: Array, magnitude: Array) -> Array:
        low, high = (half.astype(jnp.float32) for half in _split_halves(magnitude))
        product = (high * 65536 + low) * lax.bitcast_convert_type(self.bits, jnp.float32)
        product = jnp.minimum(product, float(_SATURATED))
        return lax.round(product, lax.RoundingMethod.TO_NEAREST_EVEN).astype(jnp.int32)


class OutputRange(NamedTuple):
    """The result's zero point, and its bounds counted from that."""

    zero_point: Array
    low: Array
    high: Array

    def clamp_and_shift(self, is_negative: Array, magnitude: Array) -> Array:
        value = jnp.where(is_negative, -magnitude, magnitude)
        return jnp.minimum(jnp.maximum(value, self.low), self.high) + self.zero_point


_SCALE_CLASSES: dict[RequantizationMode, Any] = {"fixed": FixedPointScale, "float": FloatScale}


def make_requantization_params(
    bias: Array, bounds: OutputRange, scaling: FixedPointScale | FloatScale
) -> list[Array]:
    """The parameters of :func:`requantize`, as one int32 vector each."""
    return list(jnp.broadcast_arrays(bias, *bounds, *scaling))


def count_requantization_params(mode: RequantizationMode | None) -> int:
    return 1 + len(OutputRange._fields) + len(_SCALE_CLASSES[mode]._fields) if mode else 0


def split_scaling(mode: RequantizationMode, rows: Iterable[Array]) -> tuple[OutputRange, Any]:
    """The output range and the scale, from the parameters that follow the bias."""
    zero_point, low, high, *scale_fields = rows
    return OutputRange(zero_point, low, high), _SCALE_CLASSES[mode](*scale_fields)


def requantize(mode: RequantizationMode, sums: Array, bias: Array, *params: Array) -> Array:
    """The int32 result, from ``params`` that broadcast to ``sums``. Adding ``bias`` cannot wrap."""
    bounds, scaling = split_scaling(mode, params)
    is_negative, total = sums <= ~bias, sums + bias
    return bounds.clamp_and_shift(
        is_negative, scaling.scale_magnitude(is_negative, jnp.where(is_negative, -total, total))
    )


def _shift_right(word: Array, bits: Array | int) -> Array:
    return lax.shift_right_logical(word, jnp.int32(bits))


def _split_halves(word: Array) -> tuple[Array, Array]:
    return word & _HALF_WORD_MASK, _shift_right(word, 16)


def _multiply_add_high(a: Array, b: Array, c: Array, carry: Array | int) -> Array:
    """``(a * b + c + carry) >> 32`` for unsigned words, and a carry of 0 or 1."""
    (a0, a1), (b0, b1), (c0, c1) = map(_split_halves, (a, b, c))
    middle, carry_out = _split_halves(a1 * b0 + _shift_right(a0 * b0 + c0 + carry, 16) + c1)
    return a1 * b1 + carry_out + _shift_right(a0 * b1 + middle, 16)
