"""Quantization-aware training: the integer result forward, and straight-through gradients."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from jconv.api import convolution
from jconv.api.quantized import quantized_conv
from jconv.core import arguments, dtypes, shape_inference
from jconv.core.activations import ActivationLike
from jconv.quantization import params, schemes
from jconv.quantization.params import Quant


def fake_quantized_conv(
    x: ArrayLike,
    w: ArrayLike,
    bias: ArrayLike | None = None,
    *,
    x_quant: Quant,
    w_quant: Quant,
    y_quant: Quant,
    dtype: DTypeLike = "int8",
    activation: ActivationLike = None,
    rounding: str = "litert",
    **options: Any,
) -> Array:
    """:func:`quantized_conv` of float operands, which it quantizes, dequantized to float32.

    Gradients are those of the float convolution at the quantized values. They are zero where an
    operand is out of range or an output is at a bound, and for scales.

    Args:
        dtype: That of the integer input and output. Weights are uint8 with uint8, or else int8.
        options: The stride, padding and other keywords of :func:`jconv.conv`.
    """
    inputs, weights = arguments.check_array("x", x), arguments.check_array("w", w)
    dtype_name = arguments.check_choice("dtype", np.dtype(dtype).name, ("int8", "uint8", "int16"))
    x_dtype = np.dtype(dtype_name)
    w_dtype = x_dtype if x_dtype.itemsize == 1 else np.dtype(np.int8)
    rounding = arguments.check_choice("rounding", rounding, params.ROUNDINGS)
    if "out_dtype" in options:
        raise TypeError("fake_quantized_conv returns float32, and takes no out_dtype")
    layout = shape_inference.check_options(
        weights.shape, layout=options.get("layout"), kernel_layout=options.get("kernel_layout")
    ).layout
    channel_axis = layout.kernel_axes[-1]
    params.check_quant("x_quant", x_quant, x_dtype)
    params.check_quant("w_quant", w_quant, w_dtype, weights.shape[channel_axis])
    params.check_quant("y_quant", y_quant, x_dtype)

    operands = [
        _fake_quantize("x", inputs, x_quant, x_dtype, -1, rounding),
        _fake_quantize("w", weights, w_quant, w_dtype, channel_axis, rounding),
    ]
    if bias is not None:
        bias_quant = Quant(x_quant.scale * w_quant.scale)
        operands.append(_fake_quantize("bias", bias, bias_quant, np.dtype("int32"), -1, rounding))
    integer_operands, float_operands = zip(*operands)
    y = quantized_conv(
        *integer_operands, x_quant=x_quant, w_quant=w_quant, y_quant=y_quant,
        activation=activation, rounding=rounding, bias_dtype="int64", **options,
    )  # fmt: skip

    scaled_bounds = schemes.scale_clamp_bounds(schemes.check_clamp_activation(activation), y_quant)
    zero_point, low, high = schemes.compute_output_range(scaled_bounds, y_quant.zero_point, x_dtype)
    centered = y.astype(jnp.int32) - zero_point
    is_in_range = (low < centered) & (centered < high)
    surrogate = jnp.where(is_in_range, convolution.conv(*float_operands, **options), 0)
    return _replace_gradient(params.dequantize(y, y_quant), surrogate)


def _fake_quantize(
    name: str, value: ArrayLike, quant: Quant, dtype: np.dtype, axis: int, rounding: str
) -> tuple[Array, Array]:
    """The integers of the operand ``value``, and the real numbers that they stand for."""
    real = jnp.asarray(arguments.check_array(name, value))
    if not dtypes.is_floating(real.dtype):
        raise TypeError(f"{name} has dtype {real.dtype}; pass floats, or use quantized_conv")
    unclamped, limits = (
        params.quantize_unclamped(real, quant, dtype, axis, rounding),
        np.iinfo(dtype),
    )
    integers = params.convert_saturating(unclamped, dtype)
    is_clamped = (unclamped < float(limits.min)) | (unclamped > float(limits.max))
    surrogate = jnp.where(is_clamped, 0, real.astype(jnp.float32))
    return integers, _replace_gradient(params.dequantize(integers, quant, axis=axis), surrogate)


@jax.custom_jvp
def _replace_gradient(value: Array, surrogate: Array) -> Array:
    """``value``, with the gradient of ``surrogate``, whose own value ``jit`` never computes."""
    return value


@_replace_gradient.defjvp
def _replace_gradient_jvp(
    primals: tuple[Array, Array], tangents: tuple[Array, Array]
) -> tuple[Array, Array]:
    return _replace_gradient(*primals), tangents[1]
