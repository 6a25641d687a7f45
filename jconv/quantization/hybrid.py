"""Float input with int8 weights: each example is quantized dynamically."""

from __future__ import annotations

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

from jconv.quantization import params
from jconv.quantization.multipliers import divide_exactly


def quantize_examples(x: Array, rounding: str) -> tuple[Array, Array, Array]:
    """The int8 values of the batch ``x``, and each example's scale and zero point."""
    axes = tuple(range(1, x.ndim))
    low, high = x.min(axes, keepdims=True, initial=0), x.max(axes, keepdims=True, initial=0)
    extent = high - low
    scale = divide_exactly(extent, 255)
    if rounding == "onert":  # which subtracts and divides in float64
        rounding_error = jnp.minimum(high, -low) - (extent - jnp.maximum(high, -low))
        scale += (extent - 256 * scale + scale + rounding_error) / 255
    scale = jnp.where(extent == 0, 1, scale)
    zero_point = jnp.where(extent == 0, 0, _round_to_int8(divide_exactly(-low, scale) - 128))
    # The clip changes no result, but keeps XLA from fusing the product into the sum.
    unrounded = jnp.clip(x * divide_exactly(1, scale), -512, 512) + zero_point.astype(jnp.float32)
    return _round_to_int8(unrounded), jnp.where(jnp.isfinite(extent), scale, jnp.nan), zero_point


def _round_to_int8(values: Array) -> Array:
    return params.convert_saturating(lax.round(values), jnp.dtype(jnp.int8))


def run_hybrid_layer(
    compute_sums: Callable[[Array, Array], Array], x: Array, weight_scale: Array, rounding: str
) -> Array:
    """The float32 result without its bias, from ``compute_sums(int8 input, zero point)``."""
    values, scale, zero_points = quantize_examples(x.astype(jnp.float32), rounding)
    sum_examples = jax.vmap(lambda example, zero_point: compute_sums(example[None], zero_point)[0])
    sums = sum_examples(values, zero_points.ravel().astype(jnp.int32))
    return sums.astype(jnp.float32) * lax.broadcast_to_rank(weight_scale, x.ndim) * scale
