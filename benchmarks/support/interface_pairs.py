"""Each feature and interface of jconv, paired with its equivalent in stock JAX or Flax."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import linen, nnx
from jax import lax

import jconv

Array = jax.Array
ApplyFunction = Callable[[Any, Array], Any]  # (parameters, x)

_DIMENSION_NUMBERS = ("NHWC", "HWIO", "NHWC")


class InterfacePair(NamedTuple):
    name: str
    x: Array
    jconv_layer: tuple[Any, ApplyFunction]  # the parameters and the layer
    stock_layer: tuple[Any, ApplyFunction]
    is_trainable: bool = True  # it is differentiable, and keeps the shape of x


def generate_pairs(x: Array, kernel_size: int, groups: int) -> Iterator[InterfacePair]:
    """Yield the pairs for a layer on ``x`` with a square kernel and unchanged channels."""
    channels, key = x.shape[-1], jax.random.key(0)
    modules = [
        library.Conv(channels, (kernel_size, kernel_size), feature_group_count=groups)
        for library in (jconv.linen, linen)
    ]
    variables = modules[0].init(key, x)
    params = variables["params"]

    def apply_jconv(params: Any, x: Array, conv: Any = jconv.conv) -> Array:
        return conv(x, params["kernel"], params["bias"], groups=groups)

    def apply_stock(
        params: Any, x: Array, conv: Any = lax.conv_general_dilated, **options: Any
    ) -> Array:
        return (
            conv(
                x,
                params["kernel"],
                (1, 1),
                "SAME",
                None,
                None,
                _DIMENSION_NUMBERS,
                groups,
                **options,
            )
            + params["bias"]
        )

    functions: dict[str, ApplyFunction] = {
        "function": apply_jconv,
        "lax signature": functools.partial(apply_stock, conv=jconv.conv_general_dilated),
        "accelerate": jconv.accelerate(apply_stock),
    }
    for name, function in functions.items():
        yield InterfacePair(name, x, (params, function), (params, apply_stock))
    yield InterfacePair("linen", x, (variables, modules[0].apply), (variables, modules[1].apply))
    jconv_module, stock_module = (
        library.Conv(
            channels,
            channels,
            (kernel_size, kernel_size),
            feature_group_count=groups,
            rngs=nnx.Rngs(0),
        )
        for library in (jconv.nnx, nnx)
    )
    yield InterfacePair("nnx", x, (jconv_module, _call_module), (stock_module, _call_module))

    prepared_params = {**params, "kernel": jconv.prepare(params["kernel"], x.shape, groups=groups)}
    yield InterfacePair(
        "prepared", x, (prepared_params, apply_jconv), (params, apply_stock), is_trainable=False
    )
    yield _make_quantized_pair(x, params, groups, apply_stock)
    yield _make_sgd_pair(x, params, groups, apply_stock)
    if groups == 1:
        yield _make_transposed_pair(x, params)
    if groups == channels:
        yield _make_causal_pair(x.reshape(len(x), -1, channels), params)


def _call_module(layer: Any, x: Array) -> Array:
    return layer(x)


def _make_quantized_pair(
    x: Array, params: Any, groups: int, apply_stock: Callable[..., Array]
) -> InterfacePair:
    quant = jconv.Quant(0.05)
    quantized_params = {
        "kernel": jconv.quantize(params["kernel"], quant, jnp.int8),
        "bias": params["bias"].astype(jnp.int32),
    }

    def apply_jconv(params: Any, x: Array) -> Array:
        quants: dict[str, Any] = dict.fromkeys(("x_quant", "w_quant", "y_quant"), quant)
        return jconv.quantized_conv(x, params["kernel"], params["bias"], groups=groups, **quants)

    def apply_baseline(params: Any, x: Array) -> Array:
        accumulator = apply_stock(params, x, preferred_element_type=jnp.int32)
        return jnp.round(accumulator * 0.05).clip(-128, 127).astype(jnp.int8)

    quantized_x = jconv.quantize(x, quant, jnp.int8)
    return InterfacePair(
        "quantized",
        quantized_x,
        (quantized_params, apply_jconv),
        (quantized_params, apply_baseline),
        is_trainable=False,
    )


def _make_sgd_pair(x: Array, params: Any, groups: int, apply_stock: ApplyFunction) -> InterfacePair:
    def apply_jconv(params: Any, x: Array) -> Any:
        weights = params["kernel"], params["bias"]
        return jconv.conv_sgd_step(x, x, weights, learning_rate=0.1, groups=groups)[0]

    def apply_baseline(params: Any, x: Array) -> Any:
        (gradients,) = jax.vjp(lambda params: apply_stock(params, x), params)[1](x)
        return jax.tree.map(lambda value, gradient: value - 0.1 * gradient, params, gradients)

    return InterfacePair(
        "fused update", x, (params, apply_jconv), (params, apply_baseline), is_trainable=False
    )


def _make_transposed_pair(x: Array, params: Any) -> InterfacePair:
    def apply_jconv(params: Any, x: Array) -> Array:
        return jconv.conv_transpose(x[:, ::2, ::2], params["kernel"], params["bias"], stride=2)

    def apply_stock(params: Any, x: Array) -> Array:
        y = lax.conv_transpose(
            x[:, ::2, ::2], params["kernel"], (2, 2), "SAME", transpose_kernel=True
        )
        return y + params["bias"]

    return InterfacePair("transposed", x, (params, apply_jconv), (params, apply_stock))


def _make_causal_pair(x: Array, params: Any) -> InterfacePair:
    causal_params = {**params, "kernel": params["kernel"][0, :, 0]}

    def apply_stock(params: Any, x: Array) -> Array:
        w, dimension_numbers = params["kernel"][:, None], ("NWC", "WIO", "NWC")
        pads, groups = [(len(w) - 1, 0)], x.shape[-1]
        return (
            lax.conv_general_dilated(x, w, (1,), pads, None, None, dimension_numbers, groups)
            + params["bias"]
        )

    def apply_jconv(params: Any, x: Array) -> Array:
        return jconv.causal_conv1d(x, params["kernel"], params["bias"])[0]

    return InterfacePair("causal", x, (causal_params, apply_jconv), (causal_params, apply_stock))
