"""The matrices of Winograd's F(m, r), which gives m outputs of r taps from m + r − 1 products."""

from __future__ import annotations

import functools
from typing import NamedTuple

import numpy as np

# In this order they round least. With 1 among them, a signal's mean reaches only one product.
_POINTS = (0, 1, -1, 0.5, -2, 2, -0.5)
MAX_PRODUCTS = len(_POINTS) + 1


class Matrices(NamedTuple):
    """``y = outputs.T @ ((kernel @ w) * (data @ x))``. Each has a row for each product."""

    data: np.ndarray
    kernel: np.ndarray
    outputs: np.ndarray
    growth: float  # of rounding errors, beside the direct sum's


@functools.cache
def get_matrices(outputs: int, taps: int) -> Matrices:
    """By interpolation, with the last row standing for the point at infinity."""
    if taps == 1:
        return Matrices(np.eye(outputs), np.ones((outputs, 1)), np.eye(outputs), 1.0)
    if outputs == 1:
        return Matrices(np.eye(taps), np.eye(taps), np.ones((taps, 1)), 1.0)
    points = np.array(_POINTS[: outputs + taps - 2], float)

    def powers(count: int) -> np.ndarray:
        return np.vstack([np.vander(points, count, increasing=True), np.eye(count)[-1]])

    others = [np.delete(points, i) for i in range(len(points))]
    rows = [np.append(np.atleast_1d(np.poly(roots))[::-1], 0) for roots in others]
    scale = [np.prod(p - roots) for p, roots in zip(points, others)] + [1]
    data = np.array([*rows, np.poly(points)[::-1]])
    three = data, powers(taps) / np.array(scale)[:, None], powers(outputs)
    variances = np.prod([np.square(matrix).sum(1) for matrix in three], axis=0)
    return Matrices(*three, float(np.sqrt(variances.sum() / (outputs * taps))))
