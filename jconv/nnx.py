"""Flax NNX layers, with Flax's parameters and initial values, so that checkpoints match."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax
from flax import nnx
from flax.nnx.nn.linear import default_kernel_init
from jax import lax

from jconv.api import flax_adapter
from jconv.core.activations import ActivationLike
from jconv.core.arguments import Ints

__all__ = ["Conv", "ConvTranspose"]


def _get_operands(layer: Any, inputs: jax.Array) -> tuple[Any, ...]:
    """The input, the kernel and the bias in the layer's dtype."""
    kernel = flax_adapter.apply_mask(layer, layer.kernel[...])
    bias = None if layer.bias is None else layer.bias[...]
    return layer.promote_dtype((inputs, kernel, bias), dtype=layer.dtype)


class Conv(nnx.Conv):
    """``flax.nnx.Conv``, computed by :func:`jconv.conv`.

    Args:
        upsample: As for :func:`jconv.conv`.
        activation: Applied after the bias, and fused where it is one that jconv knows.
        fast_math: As for :func:`jconv.conv`.
        implementation: As for :func:`jconv.conv`. Other arguments are Flax's.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        kernel_size: int | Sequence[int],
        strides: int | Sequence[int] | None = 1,
        *,
        feature_group_count: int = 1,
        upsample: Ints = 1,
        activation: ActivationLike = None,
        fast_math: bool = False,
        implementation: str | None = None,
        **kwargs: Any,
    ) -> None:
        shape = flax_adapter.get_weight_shape(
            kernel_size, in_features, out_features, feature_group_count
        )
        super().__init__(
            in_features,
            out_features,
            kernel_size,
            strides,
            feature_group_count=feature_group_count,
            **kwargs,
        )
        self.kernel_shape = shape
        self.upsample = upsample
        self.activation = activation
        self.fast_math = fast_math
        self.implementation = implementation

    def __call__(self, inputs: jax.Array, out_sharding: Any = None) -> jax.Array:
        has_custom_convolution = self.conv_general_dilated is not lax.conv_general_dilated
        if has_custom_convolution:
            inputs = flax_adapter.enlarge_input(self, inputs)
            return flax_adapter.apply_activation(self, super().__call__(inputs, out_sharding))
        y = flax_adapter.run_conv(self, *_get_operands(self, inputs))
        return y if out_sharding is None else jax.sharding.reshard(y, out_sharding)


class ConvTranspose(nnx.ConvTranspose):
    """``flax.nnx.ConvTranspose``, computed by :func:`jconv.conv_transpose`.

    Args:
        feature_group_count: Divides the kernel's second-last axis, as in ``Conv``.
        output_padding: Added to the output's size, at the end of each axis.
        activation: Applied after the bias, and fused where it is one that jconv knows.
        fast_math: As for :func:`jconv.conv`.
        implementation: As for :func:`jconv.conv`. Other arguments are Flax's.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        kernel_size: int | Sequence[int],
        strides: int | Sequence[int] | None = None,
        *,
        feature_group_count: int = 1,
        output_padding: Ints = 0,
        activation: ActivationLike = None,
        fast_math: bool = False,
        implementation: str | None = None,
        kernel_init: Any = default_kernel_init,
        transpose_kernel: bool = False,
        **kwargs: Any,
    ) -> None:
        shape = flax_adapter.get_weight_shape(
            kernel_size, in_features, out_features, feature_group_count, transpose_kernel
        )
        super().__init__(
            in_features,
            out_features,
            kernel_size,
            strides,
            kernel_init=lambda key, _, dtype: kernel_init(key, shape, dtype),  # Flax has no groups
            transpose_kernel=transpose_kernel,
            **kwargs,
        )
        self.kernel_shape = shape
        self.feature_group_count = feature_group_count
        self.output_padding = output_padding
        self.activation = activation
        self.fast_math = fast_math
        self.implementation = implementation

    def __call__(self, inputs: jax.Array) -> jax.Array:
        return flax_adapter.run_conv_transpose(self, *_get_operands(self, inputs))
