"""Fourier transforms of ``x``, ``w`` and ``y`` on one periodic grid."""

from __future__ import annotations

import itertools
import math

import jax.numpy as jnp
from jax import Array, lax

from jconv.core.arguments import Shape
from jconv.core.geometry import Geometry


def _is_fast_fft_length(length: int) -> bool:
    """Return whether ``length`` has no prime factors other than 2, 3 and 5."""
    return pow(2 * 3 * 5, length.bit_length(), length) == 0


def get_fft_shape(geometry: Geometry) -> Shape:
    """Return the smallest fast grid for ``geometry``.

    The grid is periodic, so the leading padding also serves as the trailing padding.
    """
    used_size = geometry.used_input_size
    shape = []
    for used_length, pads, extent in zip(
        used_size, geometry.get_pads_for_size(used_size), geometry.dilated_kernel_size
    ):
        shared_padding = max(0, min(pads))
        min_length = max(used_length - shared_padding, extent, used_length - extent + 1)
        shape.append(next(filter(_is_fast_fft_length, itertools.count(min_length))))
    return tuple(shape)


def _get_grid_padding(geometry: Geometry, tensor: str) -> list[tuple[int, int, int]]:
    """Return the ``lax.pad`` config that maps ``tensor``, with spatial axes last, to the grid."""
    fft_shape = get_fft_shape(geometry)
    padding = [(0, 0, 0)] * 2
    if tensor == "x":
        return padding + [
            (before, after, 0) for before, after in geometry.get_pads_for_size(fft_shape)
        ]
    lengths = geometry.kernel_size if tensor == "w" else geometry.output_size
    steps = geometry.dilation if tensor == "w" else geometry.stride
    return padding + [
        (0, fft_length - (length - 1) * step - 1, step - 1)
        for fft_length, length, step in zip(fft_shape, lengths, steps)
    ]


def _get_non_spatial_axes(tensor: str) -> tuple[int, int]:
    return (-2, -1) if tensor == "w" else (0, -1)


def _sum_compensated(values: Array, axes: Shape) -> Array:
    """Sum ``values`` over ``axes`` almost exactly.

    Adding and subtracting a large offset leaves high-order parts that sum without rounding.
    """
    if jnp.iscomplexobj(values):
        return lax.complex(_sum_compensated(values.real, axes), _sum_compensated(values.imag, axes))
    offset = 4 * jnp.abs(values).sum(axes, keepdims=True)
    high_parts = lax.optimization_barrier(values + offset) - offset
    return high_parts.sum(axes, keepdims=True) + (values - high_parts).sum(axes, keepdims=True)


def compute_spectrum(geometry: Geometry, tensor: str, array: Array) -> Array:
    """Transform ``array``, which is the ``tensor`` ``"x"``, ``"w"`` or ``"y"`` of ``geometry``.

    The result is ``[batch, groups, group channels, *frequencies]``. For ``"w"``, the first axis is
    a group's input channels.
    """
    values = jnp.moveaxis(array, _get_non_spatial_axes(tensor), (0, 1))
    axes, zero = tuple(range(2, array.ndim)), jnp.zeros((), array.dtype)
    grid = lax.pad(values, zero, _get_grid_padding(geometry, tensor))
    if tensor == "x":
        # A large mean would add rounding error to every frequency, so it is subtracted here and
        # added to the DC term. It thereby also fills the part of the grid that no output reads.
        used = grid[(..., *map(slice, geometry.used_input_size))]
        mean = used.mean(axes, keepdims=True)
        padding = [
            (0, length - used_length, 0) for length, used_length in zip(grid.shape, used.shape)
        ]
        grid = lax.pad(used - mean, zero, padding)
    run_fft = jnp.fft.fftn if jnp.iscomplexobj(grid) else jnp.fft.rfftn
    spectrum = run_fft(grid, axes=axes)
    dc_index = (..., *[slice(1)] * geometry.rank)
    if tensor == "x":
        dc_term = mean * math.prod(get_fft_shape(geometry))
        spectrum = spectrum.at[dc_index].add(dc_term.astype(spectrum.dtype))
    elif tensor == "w":  # its DC term multiplies the mean of x, so it must be accurate
        spectrum = spectrum.at[dc_index].set(_sum_compensated(values, axes).astype(spectrum.dtype))
    return spectrum.reshape(spectrum.shape[0], geometry.groups, -1, *spectrum.shape[2:])


def invert_spectrum(geometry: Geometry, tensor: str, spectrum: Array, is_complex: bool) -> Array:
    """Transform ``spectrum`` back to the ``tensor`` of ``geometry``, in the canonical layout.

    ``is_complex`` says whether the tensor has a complex dtype.
    """
    run_inverse_fft = jnp.fft.ifftn if is_complex else jnp.fft.irfftn
    axes = range(2, geometry.rank + 2)
    grid = run_inverse_fft(lax.collapse(spectrum, 1, 3), get_fft_shape(geometry), axes)
    padding = _get_grid_padding(geometry, tensor)
    crops = [(-before, -after, 0) for before, after, _ in padding]
    values = lax.pad(grid, jnp.zeros((), grid.dtype), crops)
    values = values[tuple(slice(None, None, interior + 1) for _, _, interior in padding)]
    return jnp.moveaxis(values, (0, 1), _get_non_spatial_axes(tensor))
