"""Flax linen layers. They have Flax's class names, so parameter paths and checkpoints match."""

from __future__ import annotations

from typing import Any

import jax
from flax import linen

from jconv.api import flax_adapter
from jconv.core.activations import ActivationLike
from jconv.core.arguments import Ints

__all__ = ["Conv", "ConvTranspose"]


def _get_operands(layer: Any, inputs: jax.Array, transpose_kernel: bool = False) -> list[Any]:
    """The input, the kernel and the bias in the layer's dtype."""
    shape = flax_adapter.get_weight_shape(
        layer.kernel_size,
        inputs.shape[-1],
        layer.features,
        layer.feature_group_count,
        transpose_kernel,
    )
    kernel, bias = layer.param("kernel", layer.kernel_init, shape, layer.param_dtype), None
    if layer.use_bias:
        bias = layer.param("bias", layer.bias_init, (layer.features,), layer.param_dtype)
    return layer.promote_dtype(
        inputs, flax_adapter.apply_mask(layer, kernel), bias, dtype=layer.dtype
    )


class Conv(linen.Conv):
    """``flax.linen.Conv``, computed by :func:`jconv.conv`.

    Attributes:
        activation: Applied after the bias, and fused where it is one that jconv knows.
        implementation: As for :func:`jconv.conv`.
        fast_math: As for :func:`jconv.conv`.
        upsample: As for :func:`jconv.conv`.
    """

    activation: ActivationLike = None
    implementation: str | None = None
    fast_math: bool = False
    upsample: Ints = 1

    @linen.compact
    def __call__(self, inputs: jax.Array) -> jax.Array:
        has_custom_convolution = self.conv_general_dilated or self.conv_general_dilated_cls
        if has_custom_convolution:
            inputs = flax_adapter.enlarge_input(self, inputs)
            return flax_adapter.apply_activation(self, super().__call__(inputs))
        return flax_adapter.run_conv(self, *_get_operands(self, inputs))


class ConvTranspose(linen.ConvTranspose):
    """``flax.linen.ConvTranspose``, computed by :func:`jconv.conv_transpose`.

    Attributes:
        feature_group_count: Divides the kernel's second-last axis, as in ``Conv``.
        output_padding: Added to the output's size, at the end of each axis.
        activation: Applied after the bias, and fused where it is one that jconv knows.
        implementation: As for :func:`jconv.conv`.
        fast_math: As for :func:`jconv.conv`.
    """

    feature_group_count: int = 1
    output_padding: Ints = 0
    activation: ActivationLike = None
    implementation: str | None = None
    fast_math: bool = False

    @linen.compact
    def __call__(self, inputs: jax.Array) -> jax.Array:
        return flax_adapter.run_conv_transpose(
            self, *_get_operands(self, inputs, self.transpose_kernel)
        )
