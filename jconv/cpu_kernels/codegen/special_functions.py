"""Elementwise primitives that kernels compute from simpler ones, to float32 accuracy."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array

_ERFC_DEGREE = 9
_ERFC_FIT_LIMIT = 10.0  # beyond it, erfc underflows in float32
_ERF_SERIES_LIMIT, _ERF_SERIES_TERMS = 0.75, 8


def _evaluate_polynomial(coefficients: Sequence[float], x: Array) -> Array:
    """The polynomial with ``coefficients``, lowest degree first."""
    result = coefficients[-1] * x + coefficients[-2]
    for coefficient in reversed(coefficients[:-2]):
        result = result * x + coefficient
    return result


@functools.cache
def _fit_erfc() -> list[float]:
    """The polynomial in ``t = 2 / (2 + z)`` that approximates ``erfc(z) * exp(z**2) / t``."""

    def get_ratio(t: float) -> float:
        z = 2 / t - 2
        return math.erfc(z) * math.exp(z * z) / t

    domain = (2 / (2 + _ERFC_FIT_LIMIT), 1)
    series = np.polynomial.Chebyshev.interpolate(np.vectorize(get_ratio), _ERFC_DEGREE, domain)
    return series.convert(kind=np.polynomial.Polynomial).coef.tolist()


def _compute_erfc(x: Array) -> Array:
    t = 2 / (2 + jnp.abs(x))
    tail = t * _evaluate_polynomial(_fit_erfc(), t) * jnp.exp(-(x * x))
    return jnp.where(x < 0, 2 - tail, tail)


def _compute_erf(x: Array) -> Array:
    """By its Taylor series near zero, where ``1 - erfc`` would cancel."""
    coefficients = [
        2 / math.sqrt(math.pi) * (-1) ** term / (math.factorial(term) * (2 * term + 1))
        for term in range(_ERF_SERIES_TERMS)
    ]
    series = x * _evaluate_polynomial(coefficients, x * x)
    return jnp.where(jnp.abs(x) < _ERF_SERIES_LIMIT, series, 1 - _compute_erfc(x))


EXPANSIONS: dict[str, Callable[[Array], Array]] = {
    "square": lambda x: x * x,
    "rsqrt": lambda x: 1 / jnp.sqrt(x),
    "erf": _compute_erf,
    "erfc": _compute_erfc,
}
