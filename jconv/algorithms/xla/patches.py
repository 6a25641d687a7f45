"""Patch extraction (im2col) and its transpose (col2im).

An ``optimization_barrier`` ends each stage, so that XLA writes its array to memory instead of
recomputing it inside the next stage's loop.
"""

from __future__ import annotations

import functools
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jconv.algorithms.common import tensor_ops
from jconv.core.geometry import Geometry
from jconv.core.padding import clamp_negative_pads
from jconv.core.target import Target

_MIN_GATHER_ROW_SIZE = 8
_MIN_GROUPED_GATHER_ROW_SIZE = 32  # a small group's GEMM does not amortize a slow copy


class TapSlice(NamedTuple):
    """Consecutive taps that fit between two patch starts, so that one reshape extracts them."""

    first_tap: int
    tap_count: int
    offset: int  # of the first tap within a patch


def get_tap_slices(geometry: Geometry, axis: int) -> tuple[int, list[TapSlice]]:
    """Return the distance between patches along ``axis`` of ``geometry``, and its tap slices."""
    tap_count, dilation = geometry.kernel_size[axis], geometry.dilation[axis]
    step = (
        geometry.dilated_kernel_size[axis]
        if geometry.output_size[axis] == 1
        else geometry.stride[axis]
    )
    taps_per_slice = (step - 1) // dilation + 1
    return step, [
        TapSlice(tap, min(taps_per_slice, tap_count - tap), tap * dilation)
        for tap in range(0, tap_count, taps_per_slice)
    ]


def _has_contiguous_patches(geometry: Geometry) -> bool:
    """Return whether patches are undilated, with rows long enough for an efficient gather."""
    row_taps = geometry.kernel_size[-1]
    min_row_size = _MIN_GATHER_ROW_SIZE if geometry.groups == 1 else _MIN_GROUPED_GATHER_ROW_SIZE
    has_long_rows = row_taps > 1 and row_taps * geometry.group_in_channels >= min_row_size
    return geometry.dilated_kernel_size == geometry.kernel_size and has_long_rows


def _move_groups_first(x: Array, groups: int) -> Array:
    return jnp.moveaxis(x.reshape(*x.shape[:-1], groups, -1), -2, 0)


def _gather_patches(geometry: Geometry, x: Array) -> Array:
    """Extract the contiguous patches of ``x`` with one gather."""
    rank, group_channels = geometry.rank, geometry.group_in_channels
    x = tensor_ops.pad_spatial(
        x, clamp_negative_pads(geometry.get_pads_for_size(geometry.used_input_size))
    )
    x = lax.optimization_barrier(_move_groups_first(x, geometry.groups))
    x = lax.collapse(lax.collapse(x, -2), 0, 2)  # [group × batch, ..., last axis × channel]

    index_shape = x.shape[0], *geometry.output_size
    crops = 0, *(max(-before, 0) for before, _ in geometry.pads)
    element_counts = *[1] * rank, group_channels  # in one position along each axis
    axes = zip((1, *geometry.stride), crops, element_counts)
    starts = [
        (lax.broadcasted_iota(jnp.int32, index_shape, axis) * stride + crop) * element_count
        for axis, (stride, crop, element_count) in enumerate(axes)
    ]
    all_axes = tuple(range(rank + 1))
    patches = lax.gather(
        x,
        lax.optimization_barrier(jnp.stack(starts, -1).reshape(-1, rank + 1)),
        lax.GatherDimensionNumbers(
            offset_dims=all_axes[1:], collapsed_slice_dims=(0,), start_index_map=all_axes
        ),
        slice_sizes=(1, *geometry.kernel_size[:-1], geometry.kernel_size[-1] * group_channels),
        mode="promise_in_bounds",
    )
    patches = lax.optimization_barrier(patches)
    return patches.reshape(geometry.groups, -1, geometry.tap_count * group_channels)


def _slice_patches(geometry: Geometry, x: Array) -> Array:
    """Extract the patches of ``x`` by concatenating slices, one axis at a time."""
    axis_slices = [get_tap_slices(geometry, axis) for axis in range(geometry.rank)]
    padded_size = tuple(
        output_length * step + tap_slices[-1].offset
        for output_length, (step, tap_slices) in zip(geometry.output_size, axis_slices)
    )
    x = tensor_ops.pad_spatial(x, geometry.get_pads_for_size(padded_size))
    x = _move_groups_first(x, geometry.groups)
    is_materialized = False
    for spatial_axis, (step, tap_slices) in reversed(list(enumerate(axis_slices))):
        length, dilation = geometry.output_size[spatial_axis], geometry.dilation[spatial_axis]
        axis, has_overlap = spatial_axis + 2, len(tap_slices) > 1
        if has_overlap and not is_materialized:
            x = lax.optimization_barrier(x)
        slices = []
        for _, tap_count, offset in tap_slices:
            values = lax.slice_in_dim(x, offset, offset + length * step, axis=axis)
            values = values.reshape(*x.shape[:axis], length, step, *x.shape[axis + 1 :])
            values = lax.slice_in_dim(values, 0, (tap_count - 1) * dilation + 1, dilation, axis + 1)
            slices.append(jnp.moveaxis(values, axis + 1, -2))
        x, is_materialized = jnp.concatenate(slices, -2), has_overlap
        x = lax.collapse(lax.optimization_barrier(x) if is_materialized else x, -2)
    if not is_materialized:
        x = lax.optimization_barrier(x)
    return x.reshape(geometry.groups, -1, x.shape[-1])


def extract_patches(geometry: Geometry, x: Array, target: Target) -> Array:
    """Return the patches of ``x`` as ``[groups, output positions, taps × group input channels]``.

    ``geometry`` defines the patches, and ``target`` selects between a gather and slices.
    """
    if geometry.is_pointwise:
        return x.reshape(1, -1, geometry.in_channels)
    if _has_contiguous_patches(geometry) and target.is_unsharded_cpu:
        return _gather_patches(geometry, x)
    return _slice_patches(geometry, x)


def accumulate_patches(geometry: Geometry, patches: Array) -> Array:
    """Sum ``patches`` into an array with the input shape of ``geometry``.

    ``patches`` is ``[groups, output positions, taps × group input channels]``.
    """
    x = patches.reshape(geometry.groups, geometry.batch, *geometry.output_size, -1)
    axis_slices = [get_tap_slices(geometry, axis) for axis in range(geometry.rank)]
    has_overlap = [len(tap_slices) > 1 for _, tap_slices in axis_slices]
    for spatial_axis, (step, tap_slices) in enumerate(axis_slices):
        dilation, (pad, _) = geometry.dilation[spatial_axis], geometry.pads[spatial_axis]
        axis, terms = spatial_axis + 2, []
        x = x.reshape(*x.shape[:-1], geometry.kernel_size[spatial_axis], -1)
        for first_tap, tap_count, offset in tap_slices:
            values = lax.slice_in_dim(x, first_tap, first_tap + tap_count, axis=-2)
            values = jnp.moveaxis(values, -2, axis + 1)
            gap = step - (tap_count - 1) * dilation - 1
            values = tensor_ops.pad_axis(values, axis + 1, 0, gap, interior=dilation - 1)
            values = lax.collapse(values, axis, axis + 2)
            after = geometry.input_size[spatial_axis] + pad - offset - values.shape[axis]
            terms.append(tensor_ops.pad_axis(values, axis, offset - pad, after))
        x = functools.reduce(lax.add, terms)
        if has_overlap[spatial_axis] and any(has_overlap[spatial_axis + 1 :]):
            x = lax.optimization_barrier(x)
    x = jnp.moveaxis(x, 0, -2)
    return lax.collapse(lax.optimization_barrier(x) if geometry.groups > 1 else x, -2)
