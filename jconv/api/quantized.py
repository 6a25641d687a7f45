"""``quantized_conv``: the checks of its arguments, whose dtypes select a scheme."""

from __future__ import annotations

import dataclasses
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from jconv.api import convolution
from jconv.core import arguments, dtypes
from jconv.core.activations import Activation, ActivationLike
from jconv.core.arguments import Ints
from jconv.core.dtypes import PrecisionLike
from jconv.core.operands import Operands
from jconv.core.padding import Padding
from jconv.core.prepared import Prepared
from jconv.core.problem import Problem
from jconv.primitive import calling
from jconv.quantization import int16, params, schemes, zero_point
from jconv.quantization.layer import LayerParams, QuantizedLayer
from jconv.quantization.params import Quant

_INT8, _INT32 = np.dtype(np.int8), np.dtype(np.int32)


def quantized_conv(
    x: ArrayLike,
    w: ArrayLike | Prepared,
    bias: ArrayLike | None = None,
    *,
    x_quant: Quant | None,
    w_quant: Quant,
    y_quant: Quant | None,
    activation: ActivationLike = None,
    rounding: str = "litert",
    bias_dtype: DTypeLike | None = None,
    stride: Ints = 1,
    padding: Padding = "SAME",
    dilation: Ints = 1,
    groups: int = 1,
    layout: str | None = None,
    kernel_layout: str | None = None,
    precision: PrecisionLike = None,
    out_dtype: DTypeLike | None = None,
    implementation: str | None = None,
) -> Array:
    """The output of a runtime's quantized convolution, bit for bit.

    Args:
        x: uint8, int8 or int16; or floats, which are quantized example by example.
        w: uint8 for uint8 input, and otherwise int8.
        bias: Integers at the scale ``x_quant.scale * w_quant.scale``; floats for float input.
        x_quant: None for float input.
        w_quant: It may have a scale for each output channel.
        y_quant: None for float input, or to get the int32 sums of 8-bit input.
        activation: ``"relu"``, ``"relu6"`` or ``"relu1"``.
        rounding: ``"litert"`` (its reference kernels), ``"onert"`` or ``"onnx"`` (QLinearConv).
        bias_dtype: For int16 input, the bias's dtype in the model, by which LiteRT chooses its
            rounding. Other arguments are those of :func:`jconv.conv`.
    """
    inputs, weights, shapes = convolution.check_forward_arguments(
        x, w, stride, padding, dilation, groups, layout, kernel_layout
    )
    geometry = shapes.geometry
    rounding = arguments.check_choice("rounding", rounding, params.ROUNDINGS)
    schemes.check_dtypes(inputs.dtype, weights.dtype, rounding)
    dtypes.canonicalize_precision(precision)  # checked, though integers are exact at any precision
    params.check_quant("w_quant", w_quant, weights.dtype, geometry.out_channels)
    if weights.dtype == _INT8 and rounding != "onnx":
        schemes.check_symmetric("w_quant", w_quant, 'for int8 weights, unless rounding="onnx"')
    has_symmetric_weights = weights.dtype == _INT8 and w_quant.is_symmetric
    term_count = geometry.tap_count * geometry.group_in_channels
    if term_count > (max_term_count := zero_point.get_max_term_count(has_symmetric_weights)):
        raise ValueError(
            f"w has shape {weights.shape}, so each output sums {term_count} products, which could "
            f"overflow an int32; the most is {max_term_count}"
        )

    bias_values: Any = None if bias is None else calling.check_bias(bias, geometry.out_channels)
    clamp = schemes.check_clamp_activation(activation)
    mode: schemes.RoundingMode = "float" if rounding == "onnx" else "fixed_point"
    if dtypes.is_inexact(inputs.dtype):
        returned_dtype = _check_hybrid_arguments(inputs, bias_values, x_quant, y_quant, out_dtype)
    else:
        params.check_quant("x_quant", x_quant, inputs.dtype)
        returned_dtype = _check_integer_output(
            inputs, bias_values, clamp, y_quant, out_dtype, rounding
        )
        if inputs.dtype == np.int16:
            assert x_quant and y_quant
            schemes.check_symmetric("x_quant", x_quant, "for int16 input")
            schemes.check_symmetric("y_quant", y_quant, "for int16 input")
            mode = "int64_bias" if _has_int64_bias(bias_values, bias_dtype) else mode
        elif rounding == "onert" and inputs.dtype == np.uint8 and not np.ndim(w_quant.scale):
            mode = "float32_product"
        bias_values = _convert_integer_bias(bias_values, geometry.out_channels, inputs.dtype)

    scaling = None
    if x_quant and y_quant:  # before the jit, where the scales may still be known
        output_type = jax.ShapeDtypeStruct(geometry.get_shape("y"), returned_dtype)
        scaling = schemes.compute_scaling(x_quant, w_quant, y_quant, mode, clamp, output_type)
    prepared = weights if isinstance(weights, Prepared) else None
    shapes, weights = calling.unwrap_weights(shapes, weights)
    problem, operands = Problem("forward", geometry, _INT8, _INT32), Operands(inputs, weights)
    if prepared and has_symmetric_weights and prepared.has_transform_for(problem):
        problem = dataclasses.replace(problem, weight_transform=prepared.weight_transform)
        operands = operands._replace(transformed_weights=prepared.transformed_weights)
    weight_sums = prepared.weight_sums if prepared else None
    return calling.run_in_caller_layout(
        calling.make_call(problem, shapes, implementation, returned_dtype),
        QuantizedLayer(rounding, mode, has_symmetric_weights, clamp),
        operands,
        LayerParams(bias_values, x_quant, w_quant, weight_sums, scaling),
    )


def _check_hybrid_arguments(
    x: Array,
    bias: Array | None,
    x_quant: Quant | None,
    y_quant: Quant | None,
    out_dtype: DTypeLike | None,
) -> np.dtype:
    """The result's dtype for the float input ``x``."""
    if x_quant is not None or y_quant is not None:
        raise ValueError(
            f"x has dtype {x.dtype}, so it is quantized as it arrives, and x_quant and y_quant "
            "must be None; for integer results, pass jconv.quantize(x, x_quant, dtype)"
        )
    if bias is not None and not dtypes.is_floating(bias.dtype):
        raise TypeError(f"bias has dtype {bias.dtype}, but float input needs a float bias")
    if out_dtype is not None and not dtypes.is_floating(out_dtype):
        raise TypeError(f"out_dtype={out_dtype} must be a float dtype for float input")
    return jax.dtypes.canonicalize_dtype(x.dtype if out_dtype is None else out_dtype)


def _check_integer_output(
    x: Array,
    bias: Array | None,
    activation: Activation | None,
    y_quant: Quant | None,
    out_dtype: DTypeLike | None,
    rounding: str,
) -> np.dtype:
    """The result's dtype for the integer input ``x``."""
    if y_quant is None and x.dtype.itemsize == 1:
        if bias is not None or activation or np.dtype(out_dtype or _INT32) != _INT32:
            raise ValueError(
                "y_quant=None gives the int32 sums alone, with no bias, activation or other "
                "out_dtype; pass the output's Quant"
            )
        return _INT32
    dtype = schemes.check_result_dtype(x.dtype, out_dtype, rounding)
    params.check_quant("y_quant", y_quant, dtype)
    return dtype


def _has_int64_bias(bias: Array | np.ndarray | None, bias_dtype: DTypeLike | None) -> bool:
    """Whether the model stores the bias of a layer with int16 input as int64."""
    if bias_dtype is not None:
        name = arguments.check_choice("bias_dtype", np.dtype(bias_dtype).name, ("int32", "int64"))
        return name == "int64"
    if isinstance(bias, jax.Array) and bias.dtype == _INT32 and not jax.config.jax_enable_x64:
        raise ValueError(
            "bias is an int32 JAX array, which is also what JAX makes of int64, and for int16 "
            'input LiteRT rounds the two differently; pass bias_dtype="int64" or "int32", or a '
            "NumPy array from outside jit, which keeps all 64 bits"
        )
    return bias is None or bias.dtype.itemsize == 8


def _convert_integer_bias(bias: Any, channel_count: int, x_dtype: np.dtype) -> Any:
    """``bias`` in int32, or as two words for int16 input. None stands for zeros."""
    bias = np.zeros(channel_count, np.int32) if bias is None else bias
    if bias.dtype.kind != "i":
        raise TypeError(
            f"bias has dtype {bias.dtype}, but must hold signed integers; pass "
            "jconv.quantize(bias, jconv.Quant(x_quant.scale * w_quant.scale), 'int32')"
        )
    is_int64 = bias.dtype.itemsize == 8
    if x_dtype == np.int16:
        return int16.split_words(bias if is_int64 else bias.astype(np.int32))
    if is_int64 and (isinstance(bias, jax.core.Tracer) or np.any(bias != bias.astype(np.int32))):
        raise ValueError(
            f"bias has dtype int64, but for {x_dtype} input it must be known to fit int32"
        )
    return bias.astype(np.int32)
