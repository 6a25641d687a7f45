"""``conv_with_moments``: a convolution, and the statistics that normalize its output."""

from __future__ import annotations

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jconv import fusion
from jconv.api import convolution, eager_cache
from jconv.core import dtypes, layouts
from jconv.core.prepared import Prepared


@eager_cache.jit_with_static_options
def conv_with_moments(
    x: ArrayLike, w: ArrayLike | Prepared, bias: ArrayLike | None = None, **options: Any
) -> tuple[Array, Array, Array]:
    """``y = conv(x, w, bias, **options)``, and its mean and variance over the spatial axes.

    Both are ``[batch, features]``, in the accumulator's dtype, and differentiable. The variance is
    the population's, and stays accurate when the mean is much larger than the standard deviation.
    """

    def run_layer() -> tuple[Array, Array, Array]:
        y = convolution.conv(x, w, bias, **options)
        if not dtypes.is_floating(y.dtype):
            raise TypeError(
                f"the result has dtype {y.dtype}, but moments need real floats; convert x and w, "
                "or pass out_dtype"
            )
        rank = len(w.shape if isinstance(w, Prepared) else np.shape(w)) - 2
        channels_first, _ = layouts.parse_layout(options.get("layout"))
        first_axis = y.ndim - rank - (not channels_first)
        return y, *_compute_moments(y, tuple(range(first_axis, first_axis + rank)))

    return fusion.call_fused(run_layer)


def _compute_moments(y: Array, axes: tuple[int, ...]) -> tuple[Array, Array]:
    """The mean and the variance of ``y`` over ``axes``, from its deviations from a first estimate.

    They do not depend on the estimate, so it has no derivative, and the gradient is elementwise.
    """
    y = y.astype(dtypes.get_accumulator_dtype(y.dtype))
    estimate = lax.stop_gradient(y.mean(axes, keepdims=True))
    deviations = y - estimate
    correction = deviations.mean(axes)
    variance = jnp.square(deviations).mean(axes) - jnp.square(correction)
    # Rounding can make the variance of a constant slightly negative.
    return estimate.squeeze(axes) + correction, variance - lax.stop_gradient(
        jnp.minimum(variance, 0)
    )
