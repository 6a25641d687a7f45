"""The scale, shift and activation that ``conv`` applies to its input."""

from __future__ import annotations

from jax import Array
from jax.typing import ArrayLike

from jconv.core import activations, arguments
from jconv.core.activations import ActivationLike
from jconv.core.shape_inference import ConvShapes


def normalize_input(
    x: Array,
    shapes: ConvShapes,
    scale: ArrayLike | None,
    shift: ArrayLike | None,
    activation: ActivationLike,
) -> Array:
    """``activation(x * scale + shift)``, where None leaves that step out."""
    if scale is not None:
        x = _align_with_input("input_scale", scale, shapes) * x
    if shift is not None:
        x = _align_with_input("input_shift", shift, shapes) + x
    function = activations.canonicalize_activation(activation)
    return function(x) if function else x


def _align_with_input(name: str, value: ArrayLike, shapes: ConvShapes) -> Array:
    """``value``, with one entry for each channel or for each example's, at the rank of ``x``."""
    array, batch_shape = arguments.check_array(name, value), shapes.batch_shape
    channel_count = shapes.geometry.in_channels
    if array.shape == (channel_count,):
        batch_shape = (1,) * len(batch_shape)
    elif array.shape != (*batch_shape, channel_count):
        raise ValueError(
            f"{name} has shape {array.shape}, but must be [channels] = ({channel_count},) or "
            f"[batch, channels] = {(*batch_shape, channel_count)}"
        )
    spatial_shape = (1,) * shapes.geometry.rank
    return array.reshape(shapes.layout.join_shape(batch_shape, spatial_shape, channel_count))
