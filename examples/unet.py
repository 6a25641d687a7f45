"""A small denoising U-Net. ``layers`` is ``jconv.nnx`` or ``flax.nnx``; nothing else differs."""

from __future__ import annotations

from types import ModuleType

import jax
import jax.numpy as jnp
from flax import nnx


class InvertedResidualBlock(nnx.Module):
    """A depthwise 5×5 layer and a layer normalization, then two 1×1 layers, added to the input."""

    def __init__(self, layers: ModuleType, channels: int, rngs: nnx.Rngs) -> None:
        self.spatial = layers.Conv(
            channels, channels, (5, 5), feature_group_count=channels, rngs=rngs
        )
        self.norm = nnx.LayerNorm(channels, rngs=rngs)
        self.expand = layers.Conv(channels, 2 * channels, (1, 1), rngs=rngs)
        self.project = layers.Conv(2 * channels, channels, (1, 1), rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        return x + self.project(nnx.relu(self.expand(self.norm(self.spatial(x)))))


class UNet(nnx.Module):
    """Predicts and subtracts the noise in RGB images of any size."""

    def __init__(self, layers: ModuleType, rngs: nnx.Rngs, channels: int = 24) -> None:
        self.stem = layers.Conv(3, channels, (3, 3), rngs=rngs)
        self.encode1 = InvertedResidualBlock(layers, channels, rngs)
        self.down1 = layers.Conv(channels, 2 * channels, (3, 3), 2, rngs=rngs)
        self.encode2 = InvertedResidualBlock(layers, 2 * channels, rngs)
        self.down2 = layers.Conv(2 * channels, 4 * channels, (3, 3), 2, rngs=rngs)
        self.middle1 = layers.Conv(4 * channels, 4 * channels, (3, 3), rngs=rngs)
        self.middle2 = layers.Conv(4 * channels, 4 * channels, (3, 3), rngs=rngs)
        self.up2 = layers.ConvTranspose(4 * channels, 2 * channels, (2, 2), 2, rngs=rngs)
        self.decode2 = InvertedResidualBlock(layers, 2 * channels, rngs)
        self.up1 = layers.ConvTranspose(2 * channels, channels, (2, 2), 2, rngs=rngs)
        self.decode1 = InvertedResidualBlock(layers, channels, rngs)
        self.head = layers.Conv(channels, 3, (3, 3), kernel_init=nnx.initializers.zeros, rngs=rngs)

    def __call__(self, noisy: jax.Array) -> jax.Array:
        _, height, width, _ = noisy.shape
        x = jnp.pad(noisy - 0.5, ((0, 0), (0, -height % 4), (0, -width % 4), (0, 0)))
        full = self.encode1(self.stem(x))
        half = self.encode2(nnx.relu(self.down1(full)))
        quarter = nnx.relu(self.down2(half))
        quarter += self.middle2(nnx.relu(self.middle1(quarter)))
        half = self.decode2(half + self.up2(quarter))
        full = self.decode1(full + self.up1(half))
        return noisy - self.head(full)[:, :height, :width]
