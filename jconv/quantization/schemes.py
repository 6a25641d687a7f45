"""Which dtypes and zero points go together, and how each runtime scales the sums."""

from __future__ import annotations

from typing import Any, Literal

import jax
import numpy as np
from jax.typing import DTypeLike

from jconv.core import activations, arguments, dtypes
from jconv.core.activations import Activation, ActivationLike
from jconv.core.requantization import (
    FixedPointScale,
    FloatScale,
    OutputRange,
    RequantizationMode,
    Scaling,
    get_array_module,
)
from jconv.quantization import multipliers
from jconv.quantization.params import Quant

# How the multiplier of the sums is computed and applied:
# - "fixed_point": from the float64 quotient of the scales, with a product that is rounded twice;
# - "float32_product": the same, after the scales of x and w are multiplied in float32;
# - "int64_bias": with 16 bits and one rounding, as LiteRT does for int16 input and an int64 bias;
# - "float": as a float32, with ties to even.
type RoundingMode = Literal["fixed_point", "float32_product", "int64_bias", "float"]

_BYTE_DTYPES = ("int8", "uint8")
# The dtypes of x and w that each runtime takes.
_DTYPE_PAIRS = {
    "litert": [("uint8", "uint8"), ("int8", "int8"), ("int16", "int8"), ("float32", "int8")],
    "onert": [("uint8", "uint8"), ("int8", "int8"), ("float32", "int8")],
    "onnx": [(x, w) for x in _BYTE_DTYPES for w in _BYTE_DTYPES],
}
_UNBOUNDED = 1 << 30


def check_dtypes(x_dtype: np.dtype, w_dtype: np.dtype, rounding: str) -> None:
    """Raises ``TypeError`` unless the runtime ``rounding`` takes this pair of dtypes."""
    pair = "float32" if dtypes.is_floating(x_dtype) else x_dtype.name, w_dtype.name
    if pair in _DTYPE_PAIRS[rounding]:
        return
    supported = ", ".join(f"{x} with {w}" for x, w in _DTYPE_PAIRS[rounding])
    hints = (f"rounding={name!r} takes it" for name, pairs in _DTYPE_PAIRS.items() if pair in pairs)
    raise TypeError(
        f"x of {x_dtype} with w of {w_dtype} is no scheme of rounding={rounding!r}, which takes "
        f"{supported}; {next(hints, 'jconv.quantize gives integers')}"
    )


def check_symmetric(name: str, quant: Quant, reason: str) -> None:
    if not isinstance(quant.zero_point, jax.core.Tracer) and not quant.is_symmetric:
        raise ValueError(f"{name}.zero_point={quant.zero_point} must be 0 {reason}")


def check_result_dtype(x_dtype: np.dtype, out_dtype: DTypeLike | None, rounding: str) -> np.dtype:
    """``out_dtype``, by default ``x_dtype``, if the runtime ``rounding`` can return it."""
    choices = _BYTE_DTYPES if rounding == "onnx" else (x_dtype.name,)
    name = x_dtype.name if out_dtype is None else np.dtype(out_dtype).name
    return np.dtype(arguments.check_choice("out_dtype", name, choices))


def check_clamp_activation(activation: ActivationLike) -> Activation | None:
    """``activation``, if it only clamps, which is all that a quantized layer can fuse."""
    function = activations.canonicalize_activation(activation)
    if function is None:
        return None
    if isinstance(function, Activation) and function.name in activations.CLAMP_BOUNDS:
        return function
    raise ValueError(
        f"activation={activation!r} cannot be fused into a quantized layer; "
        f"choose from {', '.join(map(repr, activations.CLAMP_BOUNDS))}"
    )


def get_requantization_mode(mode: RoundingMode) -> RequantizationMode:
    return "float" if mode == "float" else "fixed"


def scale_clamp_bounds(activation: Activation | None, y_quant: Quant) -> list[Any]:
    """The magnitudes of the activation's bounds, in units of the output's scale, or None."""
    bounds = activations.CLAMP_BOUNDS[activation.name] if activation else (None, None)
    return [
        None if bound is None else multipliers.divide_exactly(abs(bound), y_quant.scale)
        for bound in bounds
    ]


def _round_bound(scaled_bound: Any) -> Any:
    """The int32 nearest to an entry of :func:`scale_clamp_bounds`, with ties upward."""
    if scaled_bound is None:
        return _UNBOUNDED
    xp = get_array_module(scaled_bound)
    whole = xp.floor(xp.minimum(scaled_bound, _UNBOUNDED))
    return whole.astype(np.int32) + (scaled_bound - whole >= 0.5).astype(np.int32)


def compute_output_range(scaled_bounds: list[Any], zero_point: Any, dtype: np.dtype) -> OutputRange:
    """The range of a result of ``dtype``, within the bounds from :func:`scale_clamp_bounds`."""
    below, above = map(_round_bound, scaled_bounds)
    xp, limits = get_array_module(below, above, zero_point), np.iinfo(dtype)
    zero_point = xp.asarray(zero_point, np.int32)
    low = xp.maximum(limits.min - zero_point, -below)
    return OutputRange(zero_point, low, xp.minimum(limits.max - zero_point, above))


def _compute_scale(
    x_quant: Quant, w_quant: Quant, y_quant: Quant, mode: RoundingMode
) -> FixedPointScale | FloatScale:
    """The factor from the sums to the output."""
    x_scale, w_scale, y_scale = x_quant.scale, w_quant.scale, y_quant.scale
    if mode == "float":
        return FloatScale(multipliers.divide_exactly(x_scale * w_scale, y_scale).view(np.int32))
    if mode == "float32_product":
        x_scale, w_scale = x_scale * w_scale, 1
    significand, exponent = multipliers.compute_fixed_point_multiplier(x_scale, w_scale, y_scale)
    if mode == "int64_bias":
        short_significand = ((significand >> 15) + 1) >> 1
        significand = get_array_module(significand).minimum(short_significand, 2**15 - 1) << 16
    return FixedPointScale.from_multiplier(significand, exponent, rounds_twice=mode != "int64_bias")


def compute_scaling(
    x_quant: Quant,
    w_quant: Quant,
    y_quant: Quant,
    mode: RoundingMode,
    activation: Activation | None,
    output_type: jax.ShapeDtypeStruct,
) -> Scaling:
    """The requantization parameters after the bias, for a result of ``output_type``."""
    scaled_bounds = scale_clamp_bounds(activation, y_quant)
    rows = (
        *compute_output_range(scaled_bounds, y_quant.zero_point, output_type.dtype),
        *_compute_scale(x_quant, w_quant, y_quant, mode),
    )
    if get_array_module(*rows) is not np:
        return rows
    matrix = np.empty((len(rows), output_type.shape[-1]), np.int32)
    for index, row in enumerate(rows):
        matrix[index] = row
    return matrix
