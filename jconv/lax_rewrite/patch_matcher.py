"""Matches ``lax.conv_general_dilated_patches``: a depthwise convolution with one-hot filters."""

from __future__ import annotations

import dataclasses
import math

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import JaxprEqn

from jconv.core.arguments import Shape
from jconv.core.geometry import get_dilated_size, replace_entry
from jconv.lax_rewrite.lax_to_problem import LaxConv
from jconv.lax_rewrite.scopes import Atom, Scope, UnsupportedPatternError, has_static_shape

# With fewer taps, or channels last, XLA copies overlapping patches no faster than a CPU kernel
# multiplies by the one-hot filters.
_MIN_OVERLAPPING_TAPS = 32


@dataclasses.dataclass(frozen=True)
class PatchExtraction:
    """Computes the convolution ``conv``, whose filters are one-hot, by copying."""

    conv: LaxConv

    def __call__(self, lhs: Array, rhs: Array, bias: Array | None = None) -> Array:
        """The patches of ``lhs``. Only the shape of ``rhs`` is used, and there is no ``bias``."""
        conv = self.conv
        lhs_spec, rhs_spec, out_spec = conv.dimension_numbers
        output_size = [conv.result_aval.shape[axis] for axis in out_spec[2:]]
        patches = lhs.transpose(lhs_spec)
        for index, count in enumerate(output_size):
            patches = self._extract_along(patches, index, rhs.shape[rhs_spec[2 + index]], count)
        tap_axes, patch_axes = range(2, patches.ndim, 2), range(3, patches.ndim, 2)
        axis_groups = [[0], [1, *tap_axes], *([axis] for axis in patch_axes)]
        order = [axis for index in np.argsort(out_spec) for axis in axis_groups[index]]
        result = patches.transpose(order).reshape(conv.result_aval.shape)
        return result.astype(conv.result_aval.dtype)

    def _extract_along(self, x: Array, index: int, tap_count: int, patch_count: int) -> Array:
        """``x`` with the spatial axis ``index`` split into ``tap_count`` by ``patch_count``."""
        stride, dilation = self.conv.stride[index], self.conv.rhs_dilation[index]
        axis, before = 2 + 2 * index, self.conv.leading_pads[index]
        extent = (patch_count - 1) * stride + 1
        after = extent - 1 + get_dilated_size(tap_count, dilation) - before - x.shape[axis]
        pads = replace_entry(((0, 0, 0),) * x.ndim, axis, (before, after, 0))
        x = lax.pad(x, jnp.zeros((), x.dtype), pads) if before or after else x
        if (stride, dilation) == (tap_count, 1):
            x = x.reshape(*x.shape[:axis], patch_count, tap_count, *x.shape[axis + 1 :])
            return x.swapaxes(axis, axis + 1)
        starts = range(0, tap_count * dilation, dilation)
        return jnp.stack([lax.slice_in_dim(x, i, i + extent, stride, axis) for i in starts], axis)


def match_patches(eqn: JaxprEqn, conv: LaxConv, scope: Scope) -> PatchExtraction | None:
    """The copy that replaces the convolution ``eqn``, if it extracts patches and that is faster."""
    lhs: Atom = eqn.invars[0]
    rhs: Atom = eqn.invars[1]
    if not all(map(has_static_shape, (lhs, rhs))):
        return None
    lhs_spec, rhs_spec, out_spec = conv.dimension_numbers
    out_channels, in_channels, *kernel_size = (rhs.aval.shape[axis] for axis in rhs_spec)
    tap_count, groups = math.prod(kernel_size), conv.feature_group_count
    has_patch_shapes = (in_channels, out_channels) == (1, groups * tap_count)
    if not has_patch_shapes or max(conv.batch_group_count, *conv.lhs_dilation) > 1:
        return None
    lhs_axes, out_axes = lhs.aval.sharding.spec, conv.result_aval.sharding.spec
    splits_batch_only = not any(lhs_axes[axis] for axis in lhs_spec[1:])
    keeps_sharding = all(lhs_axes[i] == out_axes[j] for i, j in zip(lhs_spec, out_spec))
    if not (splits_batch_only and keeps_sharding and _is_copy_faster(conv, tuple(kernel_size))):
        return None
    try:
        weights = scope.evaluate_constant(rhs).transpose(rhs_spec)
    except UnsupportedPatternError:
        return None
    is_one_hot = np.all(weights.reshape(groups, tap_count, tap_count) == np.eye(tap_count))
    return PatchExtraction(conv) if is_one_hot else None


def _is_copy_faster(conv: LaxConv, kernel_size: Shape) -> bool:
    is_tiling = conv.stride == kernel_size and max(conv.rhs_dilation) == 1
    _, channel_axis, *spatial_axes = conv.dimension_numbers.out_spec
    is_large = math.prod(kernel_size) >= _MIN_OVERLAPPING_TAPS
    return is_tiling or (is_large and channel_axis < min(spatial_axes))
