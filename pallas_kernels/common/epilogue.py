"""The operations that a kernel applies to its accumulator before storing it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np


class KernelEpilogue(NamedTuple):
    """The output is ``apply(accumulator + bias + residual, *requantization_params)``.

    ``bias`` and each of ``requantization_params`` have one value per output channel.
    """

    bias: jax.Array | None
    residual: jax.Array | None
    apply: Callable[..., jax.Array]
    requantization_params: Sequence[jax.Array]


def get_accumulator_dtype(dtype: np.dtype) -> np.dtype:
    """Return int32 for an integer operand ``dtype``, and float32 otherwise."""
    return np.dtype(np.int32 if jnp.issubdtype(dtype, jnp.integer) else np.float32)
