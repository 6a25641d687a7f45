"""Padding modes and enlargement for the float64 reference, as one matrix for each spatial axis."""

import numpy as np

from tests.support import reference

NUMPY_MODES = {"zeros": "constant", "replicate": "edge", "circular": "wrap"}


def _make_copy_matrices(input_size, pads, modes, upsample):
    """For each axis, the matrix that enlarges, pads and then crops it."""
    rank = len(input_size)
    axes = zip(input_size, pads, np.broadcast_to(modes, rank), np.broadcast_to(upsample, rank))
    for size, (before, after), mode, factor in axes:
        added = [(max(before, 0), max(after, 0)), (0, 0)]
        matrix = np.pad(np.eye(size).repeat(factor, 0), added, NUMPY_MODES.get(mode, str(mode)))
        yield matrix[max(-before, 0) : len(matrix) + min(after, 0)]


def _multiply_axes(matrices, array):
    for axis, matrix in enumerate(matrices, 1):
        array = np.moveaxis(np.tensordot(matrix, array, (1, axis)), 0, axis)
    return array


def compute_passes(x, w, pads, modes="zeros", upsample=1, **options):
    """Return ``y``, and a function from ``dy`` to ``(dx, dw)``. Arrays are channels-last."""
    matrices = list(_make_copy_matrices(x.shape[1:-1], pads, modes, upsample))
    padded = _multiply_axes(matrices, reference.widen_dtype(x))

    def compute_gradients(dy):
        padded_grad = reference.compute_input_grad(dy, w, padded.shape, **options)
        dw = reference.compute_filter_grad(padded, dy, w.shape, **options)
        return _multiply_axes([matrix.T for matrix in matrices], padded_grad), dw

    return reference.compute_forward(padded, w, **options), compute_gradients
