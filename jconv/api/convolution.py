"""The public convolution functions."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike

from jconv import fusion
from jconv.api import eager_cache, normalization
from jconv.core import arguments, dtypes, epilogue, layouts, shape_inference
from jconv.core.activations import ActivationLike
from jconv.core.arguments import Ints
from jconv.core.dtypes import PrecisionLike
from jconv.core.layouts import Layout
from jconv.core.padding import Padding, PaddingMode, canonicalize_padding_mode
from jconv.core.prepared import Prepared
from jconv.core.shape_inference import ConvShapes
from jconv.primitive import calling
from jconv.primitive.calling import ComputeOptions


def check_forward_arguments(
    x: ArrayLike, w: ArrayLike | Prepared, *options: Any, upsample: Ints = 1
) -> tuple[jax.Array, jax.Array | Prepared, ConvShapes]:
    """``x``, ``w`` and their shapes, for the ``options`` of ``shape_inference.check_options``.

    The shapes are those of ``x`` enlarged by ``upsample``.
    """
    inputs = arguments.check_array("x", x)
    weights = w if isinstance(w, Prepared) else arguments.check_array("w", w)
    conv_options = shape_inference.check_options(weights.shape, *options)
    if isinstance(weights, Prepared):
        weights.check_options(conv_options)
    factors = arguments.check_per_axis_ints("upsample", upsample, conv_options.layout.rank)
    shapes = shape_inference.infer_shapes(
        conv_options, inputs.shape, weights.shape, upsample=factors
    )
    return inputs, weights, shapes


@eager_cache.jit_with_static_options
def conv(
    x: ArrayLike,
    w: ArrayLike | Prepared,
    bias: ArrayLike | None = None,
    *,
    stride: Ints = 1,
    padding: Padding = "SAME",
    dilation: Ints = 1,
    groups: int = 1,
    activation: ActivationLike = None,
    residual: ArrayLike | None = None,
    input_scale: ArrayLike | None = None,
    input_shift: ArrayLike | None = None,
    input_activation: ActivationLike = None,
    padding_mode: PaddingMode = "zeros",
    upsample: Ints = 1,
    layout: str | None = None,
    kernel_layout: str | None = None,
    precision: PrecisionLike = None,
    out_dtype: DTypeLike | None = None,
    fast_math: bool = False,
    implementation: str | None = None,
) -> jax.Array:
    """``activation(cross_correlation(x, w) + bias + residual)``, in ``w.ndim - 2`` dimensions.

    Args:
        x: The input, with any number of batch axes.
        w: The kernel. Its axis ``I`` has ``channels / groups`` entries. It may come from
            :func:`prepare`.
        bias: One value for each output channel.
        stride: An int, or one for each spatial axis.
        padding: ``"SAME"``, ``"SAME_LOWER"``, ``"VALID"``, ``"CAUSAL"``, ``"FULL"``, ``"HALF"``,
            an int, or for each axis a name, an int or ``(before, after)``. Negative amounts crop.
        dilation: The distance between taps: an int, or one for each spatial axis.
        groups: The number of independent blocks of channels.
        activation: A name such as ``"relu"``, an :class:`Activation`, or any callable.
        residual: An array that broadcasts to the output.
        input_scale: With ``input_shift`` and ``input_activation``, replaces ``x`` by
            ``input_activation(x * input_scale + input_shift)``, which is then padded. The scale
            and the shift are ``[channels]`` or ``[batch, channels]``.
        padding_mode: ``"zeros"``, ``"reflect"``, ``"symmetric"``, ``"replicate"`` or
            ``"circular"``, or one of them for each spatial axis.
        upsample: Convolves the nearest-neighbor enlargement of ``x`` by this factor: an int, or one
            for each spatial axis. The other options apply to the enlarged input.
        layout: Channels-last by default, or ``"NCW"``, ``"NCHW"``, ``"NCDHW"``.
        kernel_layout: Any order of the kernel's axes. The default is ``"HWIO"`` for
            channels-last and ``"OIHW"`` for channels-first.
        precision: As for ``lax``. ``"highest"`` also overrides ``fast_math``.
        out_dtype: The result's dtype. By default the operands promote as in ``jnp``, and
            integers of up to 32 bits give int32.
        fast_math: Whether this pass and its gradients may use Winograd or the FFT, whose rounding
            is relative to a tile or a whole signal. By default every result is a direct sum.
        implementation: ``None`` to let jconv choose for each pass, ``"lax"``, ``"pallas"``,
            ``"gpu_interpret"``, ``"tpu_interpret"``, or an algorithm's name.
    """
    inputs, weights, shapes = check_forward_arguments(
        x, w, stride, padding, dilation, groups, layout, kernel_layout, upsample=upsample
    )
    rank = shapes.geometry.rank

    def run_layer() -> jax.Array:
        return calling.run_convolution(
            "forward",
            shapes,
            normalization.normalize_input(
                inputs, shapes, input_scale, input_shift, input_activation
            ),
            weights,
            ComputeOptions(precision, out_dtype, fast_math, implementation),
            bias=bias,
            residual=residual,
            activation=activation,
            pad_mode=canonicalize_padding_mode(padding_mode, rank),
            upsample=arguments.check_per_axis_ints("upsample", upsample, rank),
        )

    is_normalized = any(each is not None for each in (input_scale, input_shift, input_activation))
    return fusion.call_fused(run_layer) if is_normalized else run_layer()


@eager_cache.jit_with_static_options
def conv_transpose(
    x: ArrayLike,
    w: ArrayLike,
    bias: ArrayLike | None = None,
    *,
    output_padding: Ints = 0,
    output_shape: Ints | None = None,
    activation: ActivationLike = None,
    stride: Ints = 1,
    padding: Padding = "SAME",
    dilation: Ints = 1,
    groups: int = 1,
    padding_mode: PaddingMode = "zeros",
    layout: str | None = None,
    kernel_layout: str | None = None,
    precision: PrecisionLike = None,
    out_dtype: DTypeLike | None = None,
    fast_math: bool = False,
    implementation: str | None = None,
) -> jax.Array:
    """The adjoint of ``conv(·, w)`` with the same options, then the bias and the activation.

    The channels of ``x`` lie on axis ``O`` of ``w``. With ``layout="NCHW"`` this is PyTorch's
    ``conv_transpose2d``, weights included. ``"SAME"`` gives ``input * stride``; other paddings give
    the smallest size that ``conv`` maps to the size of ``x``.

    Args:
        output_padding: Added to that smallest size, at the end of each axis.
        output_shape: The output's spatial sizes or its whole shape, in place of
            ``output_padding``. Other arguments are those of :func:`conv`.
    """
    inputs, weights = arguments.check_array("x", x), arguments.check_array("w", w)
    options = shape_inference.check_options(
        weights.shape, stride, padding, dilation, groups, layout, kernel_layout
    )
    shapes = shape_inference.infer_transposed_shapes(
        options, inputs.shape, weights.shape, output_padding, output_shape
    )
    modes = canonicalize_padding_mode(padding_mode, shapes.geometry.rank)
    compute_options = ComputeOptions(precision, out_dtype, fast_math, implementation)
    return calling.run_convolution(
        "input_grad", shapes, inputs, weights, compute_options,
        bias=bias, activation=activation, pad_mode=modes,
    )  # fmt: skip


@eager_cache.jit_with_static_options
def conv_input_grad(
    dy: ArrayLike,
    w: ArrayLike,
    input_shape: Ints,
    *,
    stride: Ints = 1,
    padding: Padding = "SAME",
    dilation: Ints = 1,
    groups: int = 1,
    padding_mode: PaddingMode = "zeros",
    layout: str | None = None,
    kernel_layout: str | None = None,
    precision: PrecisionLike = None,
    out_dtype: DTypeLike | None = None,
    fast_math: bool = False,
    implementation: str | None = None,
) -> jax.Array:
    """The gradient of ``conv(x, w)`` for an ``x`` of ``input_shape``, given the output's."""
    output_grad, weights = arguments.check_array("dy", dy), arguments.check_array("w", w)
    x_shape = arguments.check_int_sequence("input_shape", input_shape)
    options = shape_inference.check_options(
        weights.shape, stride, padding, dilation, groups, layout, kernel_layout
    )
    shapes = shape_inference.infer_shapes(options, x_shape, weights.shape, input_name="input_shape")
    shapes.check_output_grad_shape(output_grad.shape)
    modes = canonicalize_padding_mode(padding_mode, shapes.geometry.rank)
    compute_options = ComputeOptions(precision, out_dtype, fast_math, implementation)
    return calling.run_convolution(
        "input_grad", shapes, output_grad, weights, compute_options, pad_mode=modes
    )


@eager_cache.jit_with_static_options
def conv_filter_grad(
    x: ArrayLike,
    dy: ArrayLike,
    kernel_shape: Ints,
    *,
    stride: Ints = 1,
    padding: Padding = "SAME",
    dilation: Ints = 1,
    groups: int = 1,
    padding_mode: PaddingMode = "zeros",
    layout: str | None = None,
    kernel_layout: str | None = None,
    precision: PrecisionLike = None,
    out_dtype: DTypeLike | None = None,
    fast_math: bool = False,
    implementation: str | None = None,
) -> jax.Array:
    """The gradient of ``conv(x, w)`` for a ``w`` of ``kernel_shape``, summed over the batch."""
    inputs, output_grad = arguments.check_array("x", x), arguments.check_array("dy", dy)
    w_shape = arguments.check_int_sequence("kernel_shape", kernel_shape)
    options = shape_inference.check_options(
        w_shape, stride, padding, dilation, groups, layout, kernel_layout, "kernel_shape"
    )
    shapes = shape_inference.infer_shapes(
        options, inputs.shape, w_shape, weight_name="kernel_shape"
    )
    shapes.check_output_grad_shape(output_grad.shape)
    modes = canonicalize_padding_mode(padding_mode, shapes.geometry.rank)
    compute_options = ComputeOptions(precision, out_dtype, fast_math, implementation)
    return calling.run_convolution(
        "filter_grad", shapes, inputs, output_grad, compute_options, pad_mode=modes
    )


def conv_bias_grad(dy: ArrayLike, layout: str | None = None) -> jax.Array:
    """The gradient of the bias: ``dy`` summed over every axis but its channels."""
    output_grad = arguments.check_array("dy", dy)
    channels_first, letters = layouts.parse_layout(layout)
    rank = len(letters) if letters else max(output_grad.ndim - 2, 0)
    batch_shape, _, _ = Layout(rank, channels_first, ()).split_shape("dy", output_grad.shape)
    channels_last = jnp.moveaxis(output_grad, len(batch_shape) if channels_first else -1, -1)
    returned_dtype = dtypes.infer_call_dtypes([output_grad], [], None).returned
    return epilogue.compute_bias_grad(channels_last).astype(returned_dtype)
