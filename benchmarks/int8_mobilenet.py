"""Time the convolutions of MobileNetV2 as one program, in int8 and in float32.

Both forms have the same layers, folded biases, ReLU6 and residual additions, with prepared weights
and random values. They end with the pooled features.
"""

from __future__ import annotations

import argparse
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import jconv
from benchmarks.support.compilation import compile_call, time_calls
from benchmarks.support.networks import MOBILENET_V2_STAGES
from jconv.cli import terminal

Array = jax.Array
Parameters = tuple[jconv.Prepared, Array]  # the weights and the bias of a layer

# One scale for all activations, so that a residual is added without another requantization.
ACTIVATION_QUANT = jconv.Quant(6 / 127, -3)


class LayerSpec(NamedTuple):
    out_channels: int
    kernel_size: int = 1
    stride: int = 1
    groups: int = 1
    activation: str | None = "relu6"
    residual_distance: int = 0  # how many layers back the added tensor is; 0 for none

    @property
    def options(self) -> dict[str, Any]:
        return {"stride": self.stride, "groups": self.groups}


def list_layers() -> list[LayerSpec]:
    layers = [LayerSpec(32, 3, 2)]
    for expansion, out_channels, block_count, first_stride, kernel_size in MOBILENET_V2_STAGES:
        for stride in [first_stride] + [1] * (block_count - 1):
            in_channels = layers[-1].out_channels
            hidden = expansion * in_channels
            if expansion > 1:
                layers.append(LayerSpec(hidden))
            layers.append(LayerSpec(hidden, kernel_size, stride, hidden))
            distance = 3 if in_channels == out_channels else 0
            layers.append(LayerSpec(out_channels, activation=None, residual_distance=distance))
    return [*layers, LayerSpec(1280)]


def run_network(
    layers: Sequence[LayerSpec],
    layer_functions: Sequence[Callable[..., Array]],
    parameters: Sequence[Parameters],
    x: Array,
) -> Array:
    tensors = [x]
    for layer, run_layer, (w, bias) in zip(layers, layer_functions, parameters):
        residual = tensors[-layer.residual_distance] if layer.residual_distance else None
        tensors.append(run_layer(layer, tensors[-1], w, bias, residual))
    return tensors[-1].astype(jnp.float32).mean((1, 2))


def run_float_layer(
    layer: LayerSpec, x: Array, w: jconv.Prepared, bias: Array, residual: Array | None
) -> Array:
    return jconv.conv(x, w, bias, residual=residual, activation=layer.activation, **layer.options)


def run_int8_layer(
    w_quant: jconv.Quant,
    layer: LayerSpec,
    x: Array,
    w: jconv.Prepared,
    bias: Array,
    residual: Array | None,
) -> Array:
    y = jconv.quantized_conv(
        x, w, bias, x_quant=ACTIVATION_QUANT, w_quant=w_quant, y_quant=ACTIVATION_QUANT,
        activation=layer.activation, **layer.options,
    )  # fmt: skip
    if residual is None:
        return y
    total = y.astype(jnp.int32) + residual - ACTIVATION_QUANT.zero_point
    return jnp.clip(total, -128, 127).astype(jnp.int8)


def make_network(dtype: str, batch: int, image_size: int) -> tuple[Callable[..., Array], tuple]:
    """Return the network in ``dtype`` and its arguments. Both dtypes get the same real values."""
    rng, layers = np.random.default_rng(0), list_layers()
    x = rng.standard_normal((batch, image_size, image_size, 3), np.float32)
    size, channels = image_size, 3
    functions: list[Callable[..., Array]] = []
    parameters = []
    for layer in layers:
        shape = layer.kernel_size, layer.kernel_size, channels // layer.groups, layer.out_channels
        w = rng.standard_normal(shape, np.float32) / np.float32(np.sqrt(np.prod(shape[:-1])))
        bias = rng.standard_normal(layer.out_channels, np.float32) / 10
        if dtype == "int8":
            w_quant = jconv.Quant(np.abs(w).max((0, 1, 2)) / 127)
            w = np.rint(w / w_quant.scale).astype(np.int8)
            bias = np.rint(bias / (w_quant.scale * ACTIVATION_QUANT.scale)).astype(np.int32)
            functions.append(functools.partial(run_int8_layer, w_quant))
        else:
            functions.append(run_float_layer)
        parameters.append((jconv.prepare(w, (batch, size, size, channels), **layer.options), bias))
        size, channels = -(-size // layer.stride), layer.out_channels
    image = jconv.quantize(x, ACTIVATION_QUANT, "int8") if dtype == "int8" else x
    return functools.partial(run_network, layers, functions), jax.device_put((parameters, image))


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batch", type=int, default=1, help="default: 1")
    parser.add_argument("--image-size", type=int, default=224, help="default: 224")
    args = parser.parse_args(argv)
    calls = {}
    for dtype in ("float32", "int8"):
        network, arguments = make_network(dtype, args.batch, args.image_size)
        calls[dtype] = compile_call(network, *arguments).call
    seconds = dict(zip(calls, time_calls(list(calls.values()), max_seconds_per_call=3)))
    table = terminal.make_table("dtype", "ms", "× float32", numeric=["ms", "× float32"])
    for dtype, elapsed in seconds.items():
        table.add_row(dtype, f"{elapsed * 1e3:.2f}", f"{seconds['float32'] / elapsed:.2f}")
    terminal.print_sections(f"MobileNetV2, jax {jax.__version__}, batch {args.batch}\n", table)


if __name__ == "__main__":
    main()
