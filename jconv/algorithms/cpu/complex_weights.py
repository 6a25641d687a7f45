"""A complex layer as a real one with twice the channels and features.

A complex image already holds its real and imaginary parts as adjacent channels. Each weight
becomes the 2×2 matrix of its multiplication, which has the same four real products.
"""

from __future__ import annotations

import jax
import jax.numpy as jnp
from jax import lax

from jconv.core.arguments import Shape

Array = jax.Array


def get_real_shape(weight_shape: Shape) -> Shape:
    *kernel_size, channels, features = weight_shape
    return (*kernel_size, 2 * channels, 2 * features)


def expand_weights(w: Array, is_adjoint: bool) -> Array:
    """The real weights. Their adjoint conjugates ``w``, which an input gradient must not do."""
    real, imaginary = w.real, -w.imag if is_adjoint else w.imag
    rows = jnp.stack([real, imaginary], -1), jnp.stack([-imaginary, real], -1)
    return jnp.stack(rows, -3).reshape(get_real_shape(w.shape))


def contract_gradient(gradient: Array) -> Array:
    """The complex filter gradient, from that of the real weights."""
    *kernel_size, channels, features = gradient.shape
    parts = gradient.reshape(*kernel_size, channels // 2, 2, features // 2, 2)
    return lax.complex(
        parts[..., 0, :, 0] - parts[..., 1, :, 1], parts[..., 0, :, 1] + parts[..., 1, :, 0]
    )
