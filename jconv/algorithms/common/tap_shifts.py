"""Shifts between the input positions and the output positions of a single tap."""

from __future__ import annotations

import itertools

from jax import Array

from jconv.algorithms.common import tensor_ops
from jconv.core.arguments import Shape
from jconv.core.geometry import Geometry


def get_tap_offsets(geometry: Geometry) -> list[Shape]:
    """Return, for each tap of ``geometry``, the input position that the first output reads."""
    axes = zip(geometry.kernel_size, geometry.dilation, geometry.pads)
    axis_offsets = [
        [tap * dilation - before for tap in range(tap_count)]
        for tap_count, dilation, (before, _) in axes
    ]
    return list(itertools.product(*axis_offsets))


def shift_to_output(geometry: Geometry, x: Array, offsets: Shape) -> Array:
    """Return the element of ``x`` that each output of ``geometry`` reads at tap ``offsets``.

    Each tap pads ``x`` separately, as one padded input for all taps would have uneven shards.
    """
    axes = zip(offsets, x.shape[1:], geometry.output_size, geometry.stride)
    pads = [
        (-offset, offset + output_length * stride - input_length)
        for offset, input_length, output_length, stride in axes
    ]
    strided_slices = [slice(None, None, stride) for stride in geometry.stride]
    return tensor_ops.pad_spatial(x, pads)[:, *strided_slices]


def shift_to_input(geometry: Geometry, y: Array, offsets: Shape) -> Array:
    """Move each element of ``y`` to the input position that it reads at tap ``offsets``.

    The other input positions of ``geometry`` are zero.
    """
    axes = zip(offsets, geometry.input_size, geometry.output_size, geometry.stride)
    pads = [
        (offset, input_length - offset - (output_length - 1) * stride - 1)
        for offset, input_length, output_length, stride in axes
    ]
    return tensor_ops.dilate_input(y, geometry.stride, pads)
