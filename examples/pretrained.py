"""Two of timm's ImageNet networks. ``layers`` is ``jconv.linen`` or ``flax.linen``."""

from __future__ import annotations

import collections
import dataclasses
import itertools
import json
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

import jax
import safetensors.numpy
from flax import linen
from huggingface_hub import constants, hf_hub_download

Array = jax.Array
Weights = dict[str, dict[str, Any]]  # by layer, then by parameter

# Some mirrors have users set this to decades, which overflows the timeout in httpcore2 2.19.
constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, 24 * 60 * 60)


def read_config(repository: str) -> dict[str, Any]:
    return json.loads(Path(hf_hub_download(repository, "config.json")).read_bytes())


def read_weights(repository: str) -> Weights:
    """Download ``repository``'s tensors, and give convolution weights Flax's name and layout."""
    weights: Weights = collections.defaultdict(dict)
    tensors = safetensors.numpy.load_file(hf_hub_download(repository, "model.safetensors"))
    for key, tensor in tensors.items():
        layer, name = key.rsplit(".", 1)
        if tensor.ndim == 4:
            name, tensor = "kernel", tensor.transpose(2, 3, 1, 0)
        weights[layer][name] = tensor
    return jax.device_put(dict(weights))


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    """Pretrained ``weights``, applied by layer name with the ``Conv`` class of ``layers``."""

    layers: ModuleType
    weights: Weights

    def apply_conv(self, name: str, x: Array, stride: int = 1, padding: int = 0) -> Array:
        params = self.weights[name]
        *kernel_size, group_in_channels, out_channels = params["kernel"].shape
        layer = self.layers.Conv(
            out_channels, kernel_size, stride, padding,
            feature_group_count=x.shape[-1] // group_in_channels, use_bias="bias" in params,
        )  # fmt: skip
        return layer.apply({"params": params}, x)

    def apply_batch_norm(self, name: str, x: Array) -> Array:
        params = self.weights[name]
        scale = params["weight"] * jax.lax.rsqrt(params["running_var"] + 1e-5)
        return (x - params["running_mean"]) * scale + params["bias"]

    def apply_layer_norm(self, name: str, x: Array) -> Array:
        params = self.weights[name]
        return jax.nn.standardize(x, epsilon=1e-6) * params["weight"] + params["bias"]

    def apply_linear(self, name: str, x: Array) -> Array:
        return x @ self.weights[name]["weight"].T + self.weights[name]["bias"]

    def iterate_numbered_layers(self, prefix: str) -> Iterator[str]:
        names = (f"{prefix}.{i}" for i in itertools.count())
        return itertools.takewhile(self.weights.__contains__, names)


def apply_resnet18(checkpoint: Checkpoint, x: Array) -> Array:
    x = jax.nn.relu(checkpoint.apply_batch_norm("bn1", checkpoint.apply_conv("conv1", x, 2, 3)))
    x = linen.max_pool(x, (3, 3), (2, 2), ((1, 1), (1, 1)))
    for stage, index in itertools.product(range(1, 5), range(2)):
        block, stride = f"layer{stage}.{index}", 2 if stage > 1 and index == 0 else 1
        y = jax.nn.relu(
            checkpoint.apply_batch_norm(
                f"{block}.bn1", checkpoint.apply_conv(f"{block}.conv1", x, stride, 1)
            )
        )
        y = checkpoint.apply_batch_norm(
            f"{block}.bn2", checkpoint.apply_conv(f"{block}.conv2", y, 1, 1)
        )
        if stride > 1:
            x = checkpoint.apply_batch_norm(
                f"{block}.downsample.1", checkpoint.apply_conv(f"{block}.downsample.0", x, 2)
            )
        x = jax.nn.relu(x + y)
    return checkpoint.apply_linear("fc", x.mean((1, 2)))


def apply_convnext_atto(checkpoint: Checkpoint, x: Array) -> Array:
    x = checkpoint.apply_layer_norm("stem.1", checkpoint.apply_conv("stem.0", x, 4))
    for stage in (f"stages.{i}" for i in range(4)):
        if f"{stage}.downsample.0" in checkpoint.weights:
            x = checkpoint.apply_conv(
                f"{stage}.downsample.1", checkpoint.apply_layer_norm(f"{stage}.downsample.0", x), 2
            )
        for block in checkpoint.iterate_numbered_layers(f"{stage}.blocks"):
            y = checkpoint.apply_layer_norm(
                f"{block}.norm", checkpoint.apply_conv(f"{block}.conv_dw", x, 1, 3)
            )
            y = jax.nn.gelu(checkpoint.apply_conv(f"{block}.mlp.fc1", y), approximate=False)
            x += checkpoint.weights[block]["gamma"] * checkpoint.apply_conv(f"{block}.mlp.fc2", y)
    return checkpoint.apply_linear(
        "head.fc", checkpoint.apply_layer_norm("head.norm", x.mean((1, 2)))
    )


NETWORKS = {
    "timm/resnet18.a1_in1k": apply_resnet18,
    "timm/convnext_atto.d2_in1k": apply_convnext_atto,
}
