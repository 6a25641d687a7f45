"""Quantized convolution by the runtimes' formulas, in Python integers, and random layers."""

import math

import numpy as np

import jconv
from tests.support import reference

ACTIVATION_BOUNDS = {None: (None, None), "relu": (0, None), "relu6": (0, 6), "relu1": (-1, 1)}
# The dtypes of x, w and the bias, and the rounding mode.
SCHEMES = {
    "uint8": ("uint8", "uint8", "int32", "litert"),
    "int8": ("int8", "int8", "int32", "litert"),
    "int16": ("int16", "int8", "int64", "litert"),
    "int16 with int32 bias": ("int16", "int8", "int32", "litert"),
    "onert uint8": ("uint8", "uint8", "int32", "onert"),
    "onert int8": ("int8", "int8", "int32", "onert"),
    "onnx": ("uint8", "int8", "int32", "onnx"),
}


def compute_fixed_point_multiplier(multiplier):
    """The pair for which ``multiplier`` is about ``significand * 2**(exponent - 31)``."""
    fraction, exponent = math.frexp(multiplier)
    significand = math.floor(fraction * 2**31 + 0.5)
    if significand == 2**31:
        significand, exponent = 2**30, exponent + 1
    return (0, 0) if exponent < -31 else (significand, exponent)


def _scale_with_double_rounding(accumulator, multiplier):
    """LiteRT's rule for int32: a rounded high product, then a shift with ties away from zero."""
    significand, exponent = compute_fixed_point_multiplier(multiplier)
    left_shift, right_shift = max(exponent, 0), max(-exponent, 0)
    high_product = ((accumulator << left_shift) * significand + 2**30) >> 31
    magnitude = (abs(high_product) + (1 << right_shift) // 2) >> right_shift
    return magnitude if high_product > 0 else -magnitude


def _scale_with_single_rounding(accumulator, multiplier):
    """LiteRT's rule for int64: a 16-bit significand, and one shift with ties upward."""
    significand, exponent = compute_fixed_point_multiplier(multiplier)
    short_significand = min((significand + 2**15) >> 16, 32767)
    product = (accumulator * short_significand) << max(exponent, 0)
    right_shift = 15 - min(exponent, 0)
    return (product + 2 ** (right_shift - 1)) >> right_shift


def quantized_conv(
    x,
    w,
    bias,
    *,
    x_quant,
    w_quant,
    y_quant,
    activation=None,
    rounding="litert",
    padding=0,
    **geometry_options,
):
    """The expected result of ``jconv.quantized_conv`` on channels-last arrays."""
    x_centered = x.astype(np.int64) - x_quant.zero_point
    w_centered = w.astype(np.int64) - w_quant.zero_point
    products = reference.compute_forward(x_centered, w_centered, pads=padding, **geometry_options)
    accumulators = products.astype(object) + bias.astype(object)  # Python integers cannot wrap
    x_scale, w_scale, y_scale = x_quant.scale, w_quant.scale, y_quant.scale
    if rounding == "onnx":
        multipliers = x_scale * w_scale / y_scale
        scaled = np.rint(accumulators.astype(np.float32) * multipliers).astype(float)
    else:
        if rounding == "onert" and x.dtype == np.uint8 and w_scale.ndim == 0:
            product_scale = np.float64(x_scale * w_scale)  # rounded to float32 first
        else:
            product_scale = np.float64(x_scale) * np.float64(w_scale)
        is_int64 = x.dtype == np.int16 and bias.dtype == np.int64
        scale_value = _scale_with_single_rounding if is_int64 else _scale_with_double_rounding
        scaled = np.frompyfunc(scale_value, 2, 1)(accumulators, product_scale / np.float64(y_scale))
    for bound, clamp in zip(ACTIVATION_BOUNDS[activation], (np.maximum, np.minimum)):
        if bound is not None:
            magnitude = math.floor(float(np.float32(abs(bound)) / y_scale) + 0.5)
            scaled = clamp(scaled, magnitude if bound > 0 else -magnitude)
    limits = np.iinfo(x.dtype)
    return np.clip(scaled + int(y_quant.zero_point), limits.min, limits.max).astype(x.dtype)


def _generate_integers(rng, dtype, shape):
    limits = np.iinfo(dtype)
    return rng.integers(limits.min, limits.max, shape, dtype, endpoint=True)


def make_random_layer(scheme, x_shape, w_shape, seed=0, multipliers=None):
    """Full-range ``(x, w, bias)``, and the keyword arguments of ``quantized_conv`` for them.

    Args:
        multipliers: ``x_scale * w_scale / y_scale``. With the default, few outputs saturate.
    """
    x_dtype, w_dtype, bias_dtype, rounding = SCHEMES[scheme]
    rng, out_channels, is_int16 = np.random.default_rng(seed), w_shape[-1], x_dtype == "int16"
    x, w = _generate_integers(rng, x_dtype, x_shape), _generate_integers(rng, w_dtype, w_shape)
    bias = rng.integers(-9999, 9999, out_channels).astype(bias_dtype)
    w_quant_shape = out_channels if w_dtype == "int8" else ()
    x_scale, y_scale = np.float32(rng.uniform(0.02, 0.08, 2) / (256 if is_int16 else 1))
    if multipliers is None:
        multipliers = rng.uniform(0.002, 0.006, w_quant_shape) / math.sqrt(w.size / out_channels)
    else:
        x_scale = y_scale = np.float32(2.0 ** (-13 if is_int16 else -5))
    # Zero points lie near the middle of their dtype's range.
    x_zero_point = y_zero_point = 0
    if not is_int16:
        offset = 85 if x_dtype == "uint8" else 0
        x_zero_point, y_zero_point = _generate_integers(rng, x_dtype, 2) // 3 + offset
    offset = 112 if w_dtype == "uint8" else 0
    w_zero_point = _generate_integers(rng, w_dtype, w_quant_shape) // 8 + offset
    if w_dtype == "int8" and rounding != "onnx":
        w_zero_point = 0
    keywords = {
        "x_quant": jconv.Quant(x_scale, x_zero_point),
        "w_quant": jconv.Quant(multipliers * y_scale / x_scale, w_zero_point),
        "y_quant": jconv.Quant(y_scale, y_zero_point),
        "rounding": rounding,
    }
    return (x, w, bias), keywords
