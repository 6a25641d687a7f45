"""Conversions between the canonical layout and the padded layout of the spatial kernels.

XLA moves the batch axis next to the channels, where it also keeps it for its own convolutions.
"""

from __future__ import annotations

import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels.common import group_merging
from pallas_kernels.common.tensor_ops import pad_or_crop
from pallas_kernels.tpu.launch import Shape
from pallas_kernels.tpu.problem import TpuSpatialProblem
from pallas_kernels.tpu.spatial_plan import TpuSpatialPlan


def _pad_channels(
    problem: TpuSpatialProblem, array: Array, group_channels: int, lanes: int
) -> Array:
    """Pad each merged group on the last axis of ``array`` to ``lanes`` channels.

    Before merging, a group has ``group_channels`` channels.
    """
    leading_shape, merged_channels = array.shape[:-1], problem.groups_per_tile * group_channels
    array = pad_or_crop(array, (*leading_shape, problem.merged_group_count * merged_channels))
    array = array.reshape(*leading_shape, -1, merged_channels)
    return lax.collapse(pad_or_crop(array, (*array.shape[:-1], lanes)), -2)


def pad_out_channels(problem: TpuSpatialProblem, array: Array) -> Array:
    """Pad the last axis of ``array`` to ``problem.output_lanes`` for each merged group."""
    return _pad_channels(problem, array, problem.group_out_channels, problem.output_lanes)


def crop_out_channels(problem: TpuSpatialProblem, array: Array) -> Array:
    """Remove the padding of each merged group of ``problem`` from the last axis of ``array``."""
    array = array.reshape(*array.shape[:-1], problem.merged_group_count, -1)
    array = array[..., : problem.groups_per_tile * problem.group_out_channels]
    return lax.collapse(array, -2)[..., : problem.groups * problem.group_out_channels]


def to_input_layout(plan: TpuSpatialPlan, array: Array) -> Array:
    """Pad and transpose the canonical ``array`` to ``[*spatial, batch, channels]`` for ``plan``."""
    problem = plan.problem
    array = pad_or_crop(array, (plan.padded_batch, *array.shape[1:]))
    array = _pad_channels(problem, array, problem.group_in_channels, problem.input_lanes)
    return jnp.moveaxis(array, 0, -2)


def to_output_layout(plan: TpuSpatialPlan, array: Array) -> Array:
    """Pad and transpose the canonical ``array`` to ``plan.output_shape``."""
    *outer_shape, last_length, phase_count, batch, channels = plan.output_shape
    array = pad_out_channels(plan.problem, array)
    array = pad_or_crop(array, (batch, *outer_shape, last_length * phase_count, channels))
    return jnp.moveaxis(array, 0, -2).reshape(plan.output_shape)


def from_output_layout(problem: TpuSpatialProblem, output: Array, shape: Shape) -> Array:
    """Transpose and crop the ``output`` of the kernel for ``problem`` to canonical ``shape``."""
    output = jnp.moveaxis(lax.collapse(output, -4, -2), -2, 0)
    return pad_or_crop(crop_out_channels(problem, output), shape)


def to_weight_layout(problem: TpuSpatialProblem, w: Array) -> Array:
    """Merge and pad the groups of ``w`` to ``[taps, input lanes or 1, channels]``."""
    w = w.reshape(problem.tap_count, *w.shape[-2:]).astype(problem.compute_dtype)
    if not problem.is_depthwise:
        w = group_merging.merge_groups(w, problem.groups, problem.groups_per_tile)
        w = pad_or_crop(w, (problem.tap_count, problem.input_lanes, w.shape[-1]))
    return pad_out_channels(problem, w)
