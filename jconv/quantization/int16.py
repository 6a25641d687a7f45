"""int16 input: two int8 passes, whose sums are combined in pairs of 32-bit words."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jconv.core.requantization import FixedPointScale, OutputRange

type WordPair = tuple[Any, Any]  # the signed upper word and the lower one, both as int32

_MAX_BIAS = 1 << 60  # far past saturation


def split_words(values: Any) -> WordPair:
    """The two words of integer ``values``. They may be NumPy's int64, which JAX would narrow."""
    if values.dtype.itemsize < 8:
        return values >> 31, values
    values = values.clip(-_MAX_BIAS, _MAX_BIAS)
    return (values >> 32).astype(np.int32), values.astype(np.int32)


def _add_word_pairs(a: WordPair, b: WordPair) -> WordPair:
    lower = a[1] + b[1]
    carry = lower.astype(jnp.uint32) < a[1].astype(jnp.uint32)
    return a[0] + b[0] + carry.astype(jnp.int32), lower


def _split_bytes(values: Array) -> tuple[Array, Array]:
    """Both bytes as int8. The lower is offset by -128, in a value as in its zero point."""
    return (values >> 8).astype(jnp.int8), ((values & 255) - 128).astype(jnp.int8)


def run_int16_layer(
    compute_sums: Callable[[Array, Array], Array],
    x: Array,
    zero_point: Array,
    bias: WordPair,
    output_range: OutputRange,
    scale: FixedPointScale,
) -> Array:
    """The result in int32, from ``compute_sums(int8 input, zero point)``."""
    high_sums, low_sums = (
        compute_sums(x_byte, zero_point_byte.astype(jnp.int32))
        for x_byte, zero_point_byte in zip(_split_bytes(x), _split_bytes(zero_point))
    )
    bias, output_range, scale = jax.tree.map(
        lambda vector: jnp.broadcast_to(vector, low_sums.shape), (bias, output_range, scale)
    )
    sums = _add_word_pairs((high_sums >> 24, high_sums << 8), split_words(low_sums))
    upper, lower = _add_word_pairs(sums, bias)
    is_negative = upper < 0
    upper = jnp.where(is_negative, ~upper + (lower == 0).astype(jnp.int32), upper)
    magnitude = scale.scale_magnitude(is_negative, jnp.where(is_negative, -lower, lower), upper)
    return output_range.clamp_and_shift(is_negative, magnitude)
