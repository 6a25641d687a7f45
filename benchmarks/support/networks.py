"""Image networks in ordinary Flax linen, in training mode. torch_networks.py has their twins."""

from __future__ import annotations

from collections.abc import Callable
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
from flax import linen as nn
from flax.typing import VariableDict

Array = jax.Array

CLASS_COUNT = 1000
SEGMENTATION_CLASS_COUNT = 2
LEARNING_RATE = 1e-3
NORM_EPSILON = 1e-5  # PyTorch's default

# Each stage's expansion ratio, output channels, block count, first stride and kernel size.
MOBILENET_V2_STAGES = (
    (1, 16, 1, 1, 3),
    (6, 24, 2, 2, 3),
    (6, 32, 3, 2, 3),
    (6, 64, 4, 2, 3),
    (6, 96, 3, 1, 3),
    (6, 160, 3, 2, 3),
    (6, 320, 1, 1, 3),
)
EFFICIENTNET_B0_STAGES = (
    (1, 16, 1, 1, 3),
    (6, 24, 2, 2, 3),
    (6, 40, 2, 2, 5),
    (6, 80, 3, 2, 3),
    (6, 112, 3, 1, 5),
    (6, 192, 4, 2, 5),
    (6, 320, 1, 1, 3),
)
# Each stage's channels and block count.
CONVNEXT_ATTO_STAGES = ((40, 2), (80, 2), (160, 6), (320, 2))
REGNET_Y_400MF_STAGES = ((48, 1), (104, 3), (208, 6), (440, 6))
REGNET_GROUP_WIDTH = 8
RESNET_18_CHANNELS = (64, 128, 256, 512)
UNET_CHANNELS = (32, 64, 128, 256)
UNET_NORM_GROUPS = 8


class FlaxNetwork(nn.Module):
    """A network from NHWC images to logits.

    Attributes:
        layers: The module that provides ``Conv`` and ``ConvTranspose``. With the default, the
            network is stock Flax; the alternative is ``jconv.linen``.
        image_size: The height and width at which the network is benchmarked.
    """

    layers: ModuleType = nn
    image_size: int = 224


def _apply_conv_batch_norm(
    layers: ModuleType, x: Array, features: int, kernel_size: int, stride: int = 1, groups: int = 1
) -> Array:
    x = layers.Conv(
        features,
        (kernel_size, kernel_size),
        stride,
        padding=kernel_size // 2,
        feature_group_count=groups,
        use_bias=False,
    )(x)
    return nn.BatchNorm(use_running_average=False, epsilon=NORM_EPSILON)(x)


def _apply_squeeze_excitation(
    layers: ModuleType, x: Array, squeeze_channels: int, activation: Callable[[Array], Array]
) -> Array:
    scale = x.mean((1, 2), keepdims=True)
    scale = activation(layers.Conv(squeeze_channels, (1, 1))(scale))
    return x * nn.sigmoid(layers.Conv(x.shape[-1], (1, 1))(scale))


def _apply_inverted_residual_network(
    layers: ModuleType,
    x: Array,
    stages: tuple[tuple[int, ...], ...],
    activation: Callable[[Array], Array],
    has_squeeze_excitation: bool,
) -> Array:
    x = activation(_apply_conv_batch_norm(layers, x, 32, 3, 2))
    for expansion, out_channels, block_count, first_stride, kernel_size in stages:
        for stride in [first_stride] + [1] * (block_count - 1):
            in_channels = x.shape[-1]
            hidden = expansion * in_channels
            y = activation(_apply_conv_batch_norm(layers, x, hidden, 1)) if expansion > 1 else x
            y = activation(_apply_conv_batch_norm(layers, y, hidden, kernel_size, stride, hidden))
            if has_squeeze_excitation:
                y = _apply_squeeze_excitation(layers, y, in_channels // 4, activation)
            y = _apply_conv_batch_norm(layers, y, out_channels, 1)
            x = x + y if in_channels == out_channels else y
    x = activation(_apply_conv_batch_norm(layers, x, 1280, 1))
    return nn.Dense(CLASS_COUNT)(x.mean((1, 2)))


class ResNet18(FlaxNetwork):
    @nn.compact
    def __call__(self, x: Array) -> Array:
        x = nn.relu(_apply_conv_batch_norm(self.layers, x, 64, 7, 2))
        x = nn.max_pool(x, (3, 3), (2, 2), ((1, 1), (1, 1)))
        for channels in RESNET_18_CHANNELS:
            for stride in (1 if channels == 64 else 2, 1):
                y = nn.relu(_apply_conv_batch_norm(self.layers, x, channels, 3, stride))
                y = _apply_conv_batch_norm(self.layers, y, channels, 3)
                if stride > 1:
                    x = _apply_conv_batch_norm(self.layers, x, channels, 1, stride)
                x = nn.relu(x + y)
        return nn.Dense(CLASS_COUNT)(x.mean((1, 2)))


class MobileNetV2(FlaxNetwork):
    """MobileNetV2 without dropout."""

    @nn.compact
    def __call__(self, x: Array) -> Array:
        return _apply_inverted_residual_network(
            self.layers, x, MOBILENET_V2_STAGES, nn.relu6, has_squeeze_excitation=False
        )


class EfficientNetB0(FlaxNetwork):
    """EfficientNet-B0 without dropout and stochastic depth."""

    @nn.compact
    def __call__(self, x: Array) -> Array:
        return _apply_inverted_residual_network(
            self.layers, x, EFFICIENTNET_B0_STAGES, nn.silu, has_squeeze_excitation=True
        )


class RegNetY400MF(FlaxNetwork):
    @nn.compact
    def __call__(self, x: Array) -> Array:
        x = nn.relu(_apply_conv_batch_norm(self.layers, x, 32, 3, 2))
        for channels, block_count in REGNET_Y_400MF_STAGES:
            groups = channels // REGNET_GROUP_WIDTH
            for stride in [2] + [1] * (block_count - 1):
                y = nn.relu(_apply_conv_batch_norm(self.layers, x, channels, 1))
                y = nn.relu(_apply_conv_batch_norm(self.layers, y, channels, 3, stride, groups))
                y = _apply_squeeze_excitation(self.layers, y, x.shape[-1] // 4, nn.relu)
                y = _apply_conv_batch_norm(self.layers, y, channels, 1)
                if stride > 1:
                    x = _apply_conv_batch_norm(self.layers, x, channels, 1, stride)
                x = nn.relu(x + y)
        return nn.Dense(CLASS_COUNT)(x.mean((1, 2)))


class ConvNeXtAtto(FlaxNetwork):
    """ConvNeXt-Atto without layer scale."""

    @nn.compact
    def __call__(self, x: Array) -> Array:
        conv = self.layers.Conv
        x = conv(40, (4, 4), 4, "VALID")(x)
        x = nn.LayerNorm(NORM_EPSILON)(x)
        for channels, block_count in CONVNEXT_ATTO_STAGES:
            if channels != x.shape[-1]:
                x = nn.LayerNorm(NORM_EPSILON)(x)
                x = conv(channels, (2, 2), 2, "VALID")(x)
            for _ in range(block_count):
                y = conv(channels, (7, 7), feature_group_count=channels)(x)
                y = nn.LayerNorm(NORM_EPSILON)(y)
                y = nn.gelu(conv(4 * channels, (1, 1))(y), approximate=False)
                x = x + conv(channels, (1, 1))(y)
        x = nn.LayerNorm(NORM_EPSILON)(x.mean((1, 2)))
        return nn.Dense(CLASS_COUNT)(x)


class GroupNormUNet(FlaxNetwork):
    """A segmentation U-Net with GroupNorm and SiLU, which returns logits for each position."""

    image_size: int = 128

    @nn.compact
    def __call__(self, x: Array) -> Array:
        def apply_block(x: Array, channels: int, first_stride: int = 1) -> Array:
            for stride in (first_stride, 1):
                x = self.layers.Conv(channels, (3, 3), stride, padding=1)(x)
                x = nn.silu(nn.GroupNorm(UNET_NORM_GROUPS, epsilon=NORM_EPSILON)(x))
            return x

        x = apply_block(x, UNET_CHANNELS[0])
        skip_connections = []
        for channels in UNET_CHANNELS[1:]:
            skip_connections.append(x)
            x = apply_block(x, channels, first_stride=2)
        for skip in reversed(skip_connections):
            channels = skip.shape[-1]
            x = self.layers.ConvTranspose(channels, (2, 2), (2, 2), transpose_kernel=True)(x)
            x = apply_block(jnp.concatenate([x, skip], axis=-1), channels)
        return self.layers.Conv(SEGMENTATION_CLASS_COUNT, (1, 1))(x)


NETWORKS: dict[str, type[FlaxNetwork]] = {
    "ResNet-18": ResNet18,
    "MobileNetV2": MobileNetV2,
    "EfficientNet-B0": EfficientNetB0,
    "RegNetY-400MF": RegNetY400MF,
    "ConvNeXt-Atto": ConvNeXtAtto,
    "U-Net": GroupNormUNet,
}


def make_training_step(
    model: nn.Module, transform_loss: Callable[[Any], Any] = lambda function: function
) -> Callable[[VariableDict, Array], tuple[Array, VariableDict]]:
    """Return a function from ``(variables, images)`` to the loss and the variables after SGD.

    The loss is the cross-entropy of ``model``'s logits, with every label equal to 0. The loss
    function passes through ``transform_loss`` before it is differentiated.
    """

    def run_step(variables: VariableDict, images: Array) -> tuple[Array, VariableDict]:
        def compute_loss(params: Any) -> tuple[Array, VariableDict]:
            logits, state = model.apply(
                {**variables, "params": params}, images, mutable="batch_stats"
            )
            return -jnp.mean(nn.log_softmax(logits)[..., 0]), state

        params = variables["params"]
        (loss, state), grads = jax.value_and_grad(transform_loss(compute_loss), has_aux=True)(
            params
        )
        params = jax.tree.map(lambda param, grad: param - LEARNING_RATE * grad, params, grads)
        return loss, {**state, "params": params}

    return run_step
