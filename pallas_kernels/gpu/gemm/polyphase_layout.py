"""The array layout that makes a convolution a sum of matrix products, each with one TMA box.

A stride is a copy-free reshape of an axis to ``[size / stride, stride]``, which makes each phase
addressable on its own. The forward pass reads phases of its input. The input gradient writes
phases of its output, each from its own taps, so nothing is multiplied by an inserted zero. An axis
along which a tile has extent 1 is indexed directly, so there the stride need not divide the size.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Sequence

import jax
import numpy as np

from pallas_kernels.common.index_math import Index, cdiv, round_up
from pallas_kernels.common.tensor_ops import pad_or_crop
from pallas_kernels.gpu.device_info import SWIZZLE_ROWS
from pallas_kernels.gpu.kernel_types import Shape
from pallas_kernels.gpu.tma import TmaBox, align_channels


def get_polyphase_shape(shape: Shape, phase_counts: Sequence[int], dtype: np.dtype) -> Shape:
    """Map ``[batch, *sizes, channels]`` to ``[batch, size / phases, phases, ..., channels]``.

    ``phase_counts`` has the phases of each spatial axis. The channels are aligned for ``dtype``.
    """
    split_axes = ((cdiv(size, count), count) for size, count in zip(shape[1:-1], phase_counts))
    return shape[0], *itertools.chain(*split_axes), align_channels(shape[-1], dtype)


def to_polyphase(array: jax.Array, phase_counts: Sequence[int]) -> jax.Array:
    """Split each spatial axis of ``array`` into its entry of ``phase_counts``.

    This copies only if a phase count does not divide its axis, or the channels are not aligned.
    """
    shape = get_polyphase_shape(array.shape, phase_counts, array.dtype)
    padded_sizes = map(round_up, array.shape[1:-1], phase_counts)
    return pad_or_crop(array, (shape[0], *padded_sizes, shape[-1])).reshape(shape)


def from_polyphase(array: jax.Array, shape: Shape) -> jax.Array:
    """Interleave the phases of ``array``, and crop it to ``shape``."""
    sizes = (size * count for size, count in zip(array.shape[1:-1:2], array.shape[2:-1:2]))
    return pad_or_crop(array.reshape(shape[0], *sizes, array.shape[-1]), shape)


def make_tile_box(
    tile_shape: Shape, dtype: np.dtype, channel_extent: int, column_tile_count: int = 1
) -> TmaBox:
    """Return the box of a polyphase array that is a matrix with a row for each tile position.

    The batch is innermost, so with eight batch elements any offset along the first axis is a whole
    number of swizzled tiles.

    Args:
        tile_shape: ``[*spatial extents, batch extent]``.
        dtype: The element type.
        channel_extent: The channels in one swizzled tile.
        column_tile_count: The swizzled tiles in a row of the matrix. Above 1, the array's last
            axis must be split into ``[column tiles, channel_extent]``.
    """
    *spatial_extents, batch_extent = tile_shape
    extents = batch_extent, *itertools.chain(*((extent, 1) for extent in spatial_extents))
    row_axes = *range(1, len(extents), 2), 0
    channel_axis = len(extents)
    if column_tile_count == 1:
        return TmaBox((*extents, channel_extent), dtype, (*row_axes, channel_axis), channel_extent)
    inner_start = find_swizzle_row_axis(tile_shape)
    axis_order = *row_axes[:inner_start], channel_axis, *row_axes[inner_start:], channel_axis + 1
    matrix_width = column_tile_count * channel_extent
    return TmaBox((*extents, column_tile_count, channel_extent), dtype, axis_order, matrix_width)


def find_swizzle_row_axis(tile_shape: Shape) -> int | None:
    """Return the axis from which ``tile_shape`` multiplies to ``SWIZZLE_ROWS``, or None."""
    axes = range(len(tile_shape))
    return next((axis for axis in axes if math.prod(tile_shape[axis:]) == SWIZZLE_ROWS), None)


def get_box_starts(
    batch_start: Index, spatial_starts: Iterable[tuple[Index, Index]], *channel_starts: Index
) -> list[Index]:
    """Return the coordinates of a tile box. ``spatial_starts`` has a start and a phase per axis."""
    return [batch_start, *itertools.chain(*spatial_starts), *channel_starts]
