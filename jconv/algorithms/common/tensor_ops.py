"""Padding, input dilation and filter transposition, in the canonical layout."""

from __future__ import annotations

from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array, lax

from jconv.core.geometry import replace_entry
from jconv.core.padding import PadPair


def pad_spatial(array: Array, pads: Sequence[PadPair]) -> Array:
    """Zero-pad the spatial axes of ``array`` by ``pads``. Negative amounts crop."""
    if not any(before != 0 or after != 0 for before, after in pads):
        return array
    padding = [(0, 0, 0), *((before, after, 0) for before, after in pads), (0, 0, 0)]
    return lax.pad(array, jnp.zeros((), array.dtype), padding)


def pad_axis(array: Array, axis: int, before: int, after: int, interior: int = 0) -> Array:
    """Insert zeros along ``axis`` of ``array``: ``before``, ``after`` and between its elements."""
    padding = replace_entry(((0, 0, 0),) * array.ndim, axis, (before, after, interior))
    return lax.pad(array, jnp.zeros((), array.dtype), padding)


def dilate_input(array: Array, input_dilation: Sequence[int], pads: Sequence[PadPair]) -> Array:
    """Dilate the spatial axes of ``array`` by ``input_dilation``, then pad them by ``pads``.

    It avoids the interior padding of ``lax.pad``, on which XLA's partitioner can abort.
    """
    for axis, dilation in enumerate(input_dilation, 1):
        if dilation > 1:
            interleaved = jnp.stack([array] + [jnp.zeros_like(array)] * (dilation - 1), axis + 1)
            array = lax.collapse(interleaved, axis, axis + 2)
    # The zeros that follow the last element count towards the trailing pad.
    remaining_pads = [
        (before, after - dilation + 1) for (before, after), dilation in zip(pads, input_dilation)
    ]
    return pad_spatial(array, remaining_pads)


def transpose_filter(w: Array, groups: int) -> Array:
    """Exchange the input and output channel axes of ``w`` within each of its ``groups``."""
    if groups == 1:
        return jnp.swapaxes(w, -1, -2)
    *kernel_size, group_in_channels, out_channels = w.shape
    group_out_channels = out_channels // groups
    w = w.reshape(*kernel_size, group_in_channels, groups, group_out_channels)
    w = jnp.swapaxes(w, -1, -3)
    return w.reshape(*kernel_size, group_out_channels, groups * group_in_channels)


def flip_and_transpose_filter(w: Array, groups: int) -> Array:
    """Reverse the taps of ``w`` and exchange its channel axes within each of its ``groups``."""
    return transpose_filter(lax.rev(w, range(w.ndim - 2)), groups)
