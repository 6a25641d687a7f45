"""Padding and cropping of a kernel's operands and outputs."""

from __future__ import annotations

from collections.abc import Sequence

import jax
import jax.numpy as jnp


def pad_or_crop(array: jax.Array, shape: Sequence[int]) -> jax.Array:
    """Crop or zero-pad the end of each axis of ``array`` to give it ``shape``."""
    if array.shape == tuple(shape):
        return array
    padding = [(0, new_size - size, 0) for size, new_size in zip(array.shape, shape)]
    return jax.lax.pad(array, jnp.zeros((), array.dtype), padding)
