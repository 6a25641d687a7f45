"""What the options of Flax's layers mean, in jconv's functions. Linen and NNX name them alike."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jconv.algorithms.common.tensor_ops import flip_and_transpose_filter
from jconv.api import convolution
from jconv.core import activations, arguments, padding, shape_inference
from jconv.core.arguments import Ints, Shape
from jconv.core.geometry import get_dilated_size
from jconv.core.padding import PaddingRule, PadPair

Array = jax.Array
type Layer = Any  # a linen or an NNX layer, which share no base class

_PADDING_MODES = {"CIRCULAR": "circular", "REFLECT": "reflect"}


def _check_kernel_size(kernel_size: Ints) -> Shape:
    """``kernel_size`` as a tuple. As in Flax, an int means one spatial axis."""
    sizes = kernel_size if arguments.is_sequence(kernel_size) else [kernel_size]
    return arguments.check_int_sequence("kernel_size", sizes, minimum=1)


def get_weight_shape(
    kernel_size: Ints,
    in_channels: int,
    out_channels: int,
    groups: int,
    transpose_kernel: bool = False,
) -> Shape:
    """The shape of a layer's ``kernel`` parameter."""
    groups = arguments.check_int("feature_group_count", groups, minimum=1)
    shape_inference.check_groups_divide("feature_group_count", groups, in_channels, out_channels)
    if transpose_kernel:
        return (*_check_kernel_size(kernel_size), out_channels // groups, in_channels)
    return (*_check_kernel_size(kernel_size), in_channels // groups, out_channels)


def apply_mask(layer: Layer, weights: Array) -> Array:
    if layer.mask is None:
        return weights
    if layer.mask.shape != weights.shape:
        raise ValueError(f"mask has shape {layer.mask.shape}; pass the kernel's, {weights.shape}")
    return weights * layer.mask


def apply_activation(layer: Layer, y: Array) -> Array:
    function = activations.canonicalize_activation(layer.activation)
    return function(y) if function else y


def run_conv(layer: Layer, x: Array, w: Array, bias: Array | None) -> Array:
    """What the ``Conv`` ``layer`` returns for arrays of one dtype."""
    if w.ndim == 2:
        return _run_without_spatial_axes(layer, x, w, bias)
    stride = _get_per_axis_option(layer, "strides")
    input_dilation = _get_per_axis_option(layer, "input_dilation")
    upsample = _get_per_axis_option(layer, "upsample")
    options, windows = _get_conv_options(layer, bias), _get_dilated_kernel_size(layer)
    mode = _PADDING_MODES.get(layer.padding.upper()) if isinstance(layer.padding, str) else None
    pads = [((window - 1) // 2, window // 2) for window in windows] if mode else layer.padding
    if max(input_dilation) > 1:
        x, upsample = enlarge_input(layer, x), (1,) * len(upsample)
        rules = padding.canonicalize_padding("SAME" if mode else pads, len(windows))
        if any(isinstance(rule, str) for rule in rules):
            raise ValueError(
                f"padding={layer.padding!r} has no meaning with input_dilation={input_dilation}; "
                "pass (before, after) pairs, or use ConvTranspose"
            )
        if max(stride) == 1:  # a transposed layer, which does no work on the inserted zeros
            w = flip_and_transpose_filter(w, layer.feature_group_count)
            pads = list(map(_convert_transposed_padding, rules, windows, input_dilation))
            return convolution.conv_transpose(
                x, w, bias, stride=input_dilation, padding=pads, **options
            )
        zero_counts = (
            [0] * (x.ndim - len(windows) - 1) + [step - 1 for step in input_dilation] + [0]
        )
        x = lax.pad(x, jnp.zeros((), x.dtype), [(0, 0, count) for count in zero_counts])
    options |= {"padding_mode": mode or "zeros", "upsample": upsample}
    return convolution.conv(x, w, bias, stride=stride, padding=pads, **options)


def enlarge_input(layer: Layer, x: Array) -> Array:
    """``x`` with each position repeated by the ``upsample`` of the ``Conv`` ``layer``."""
    factors = _get_per_axis_option(layer, "upsample")
    for axis, factor in enumerate(factors, start=x.ndim - len(factors) - 1):
        x = jnp.repeat(x, factor, axis) if factor > 1 else x
    return x


def run_conv_transpose(layer: Layer, x: Array, w: Array, bias: Array | None) -> Array:
    """What the ``ConvTranspose`` ``layer`` returns for arrays of one dtype."""
    if w.ndim == 2:
        is_transposed = layer.transpose_kernel
        w = flip_and_transpose_filter(w[None], layer.feature_group_count)[0] if is_transposed else w
        return _run_without_spatial_axes(layer, x, w, bias)
    stride, windows = _get_per_axis_option(layer, "strides"), _get_dilated_kernel_size(layer)
    options, rank = _get_conv_options(layer, bias), len(windows)
    w = w if layer.transpose_kernel else flip_and_transpose_filter(w, layer.feature_group_count)
    layer_padding = layer.padding
    if isinstance(layer_padding, str):
        layer_padding = arguments.check_choice(
            "padding", layer_padding, ("SAME", "VALID", "CIRCULAR")
        )
    is_circular = isinstance(layer_padding, str) and layer_padding == "CIRCULAR"
    rules = padding.canonicalize_padding("VALID" if is_circular else layer_padding, rank)
    pads = list(map(_convert_transposed_padding, rules, windows, stride))
    if not is_circular:
        return convolution.conv_transpose(
            x, w, bias, stride=stride, padding=pads, output_padding=layer.output_padding, **options
        )
    if any(arguments.check_per_axis_ints("output_padding", layer.output_padding, rank, minimum=0)):
        raise ValueError(
            f'output_padding={layer.output_padding} has no room with padding="CIRCULAR"; pass 0'
        )
    options["activation"] = None
    y = convolution.conv_transpose(x, w, stride=stride, padding=pads, **options)
    for axis, axis_stride in enumerate(stride, start=x.ndim - rank - 1):
        y = _sum_periods(y, axis, x.shape[axis] * axis_stride, layer.transpose_kernel)
    return apply_activation(layer, y if bias is None else y + lax.broadcast_to_rank(bias, y.ndim))


def _run_without_spatial_axes(layer: Layer, x: Array, w: Array, bias: Array | None) -> Array:
    """A layer with ``kernel_size=()``, as a convolution along an axis of size 1."""
    options = _get_conv_options(layer, bias)
    options["dilation"] = 1
    return convolution.conv(x[..., None, :], w[None], bias, **options)[..., 0, :]


def _get_per_axis_option(layer: Layer, name: str) -> Shape:
    """The attribute ``name`` of ``layer`` for each spatial axis. None means 1."""
    value, rank = getattr(layer, name), len(_check_kernel_size(layer.kernel_size))
    return arguments.check_per_axis_ints(name, 1 if value is None else value, rank)


def _get_dilated_kernel_size(layer: Layer) -> Shape:
    dilation = _get_per_axis_option(layer, "kernel_dilation")
    return tuple(map(get_dilated_size, _check_kernel_size(layer.kernel_size), dilation))


def _get_conv_options(layer: Layer, bias: Array | None) -> dict[str, Any]:
    """The keywords that :func:`jconv.conv` and :func:`jconv.conv_transpose` both get."""
    out_dtype = getattr(layer, "preferred_element_type", None)  # linen's Conv has none
    if out_dtype is not None and bias is not None:
        out_dtype = jnp.promote_types(out_dtype, bias.dtype)
    return {
        "dilation": _get_per_axis_option(layer, "kernel_dilation"),
        "groups": layer.feature_group_count,
        "activation": layer.activation,
        "precision": layer.precision,
        "out_dtype": out_dtype,
        "fast_math": layer.fast_math,
        "implementation": layer.implementation,
    }


def _convert_transposed_padding(rule: PaddingRule, window: int, stride: int) -> PadPair:
    """``conv_transpose``'s padding for Flax's ``rule``, which pads the input after dilating it."""
    if not isinstance(rule, str):
        return window - 1 - rule[0], window - 1 - rule[1]
    if arguments.check_choice("padding", rule, ("SAME", "VALID")) == "VALID":
        return 0, min(window - stride, 0)
    before = max(window - stride, 0) // 2
    return before, window - stride - before


def _sum_periods(y: Array, axis: int, period: int, pads_more_after: bool) -> Array:
    """``y`` with ``axis`` wrapped around ``period`` positions and summed, keeping it centered."""
    pad_total = (period - y.shape[axis]) % (2 * period)
    before = pad_total // 2 if pads_more_after else pad_total - pad_total // 2
    pads = [(before, pad_total - before) if index == axis else (0, 0) for index in range(y.ndim)]
    y = jnp.pad(y, pads)
    period_count = y.shape[axis] // period
    return y.reshape(*y.shape[:axis], period_count, period, *y.shape[axis + 1 :]).sum(axis)
