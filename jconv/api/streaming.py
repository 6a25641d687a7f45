"""Convolutions of a stream that arrives in chunks along the first spatial axis, which is time.

The state of both layers is their latest inputs, never partial sums. Each output is therefore one
direct sum, with its bias and activation fused, whatever the division into chunks.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.core
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

from jconv.api import eager_cache
from jconv.core import arguments, shape_inference
from jconv.core.activations import ActivationLike
from jconv.core.arguments import Ints, Shape
from jconv.core.dtypes import PrecisionLike
from jconv.core.geometry import get_dilated_size, replace_entry
from jconv.core.padding import (
    Padding,
    PaddingMode,
    PadPair,
    canonicalize_padding_mode,
    compute_pad_pair,
)
from jconv.core.prepared import Prepared
from jconv.core.shape_inference import ConvOptions, ConvShapes
from jconv.primitive import calling, explicit_axes


@eager_cache.jit_with_static_options
def streaming_conv(
    x: ArrayLike,
    w: ArrayLike | Prepared,
    bias: ArrayLike | None = None,
    *,
    state: ArrayLike | None = None,
    stride: Ints = 1,
    dilation: Ints = 1,
    groups: int = 1,
    padding: Padding | None = None,
    activation: ActivationLike = None,
    residual: ArrayLike | None = None,
    padding_mode: PaddingMode = "zeros",
    layout: str | None = None,
    kernel_layout: str | None = None,
    precision: PrecisionLike = None,
    out_dtype: DTypeLike | None = None,
    fast_math: bool = False,
    implementation: str | None = None,
) -> tuple[Array, Array]:
    """One chunk of :func:`conv`. The chunks' outputs, concatenated in time, equal one pass.

    Args:
        x: A chunk, whose length in time is a multiple of the stride.
        state: What the previous call returned, or None to start a stream.
        padding: By default ``"CAUSAL"`` in time and ``"SAME"`` on other axes. In time it must have
            the form ``(before, 0)``.
        padding_mode: In time, ``"zeros"`` or ``"replicate"``, which repeats the first time step.
            Other arguments are those of :func:`conv`.

    Returns:
        The outputs that the chunk completes, and the state for the next call: the inputs that later
        outputs read, in the layout of ``x``.
    """
    inputs = arguments.check_array("x", x)
    weights = w if isinstance(w, Prepared) else arguments.check_array("w", w)
    options = _check_options(
        weights.shape, "CAUSAL", stride, padding, dilation, groups, layout, kernel_layout
    )
    if isinstance(weights, Prepared):
        weights.check_options(options)
    time_mode, *other_modes = _check_modes(padding_mode, options, ("zeros", "replicate"))
    axis, window = _get_time_axis(options, inputs.shape), _get_time_window(options, weights.shape)
    length, step = inputs.shape[axis], options.stride[0]
    before = _check_time_padding(options, window)
    if length % step != 0:
        raise ValueError(
            f"x has shape {inputs.shape}, with {length} time steps on axis {axis}, which is not a "
            f"multiple of stride={step}; pass a chunk of {length - length % step + step} steps"
        )

    # How many inputs precede a chunk in its first window, once the stream has produced an output.
    # It is negative if the stride skips the chunk's first inputs.
    steady_lead = window - 1 - (window - 1 - before) % step
    lead = before
    if state is not None:
        leads = [steady_lead, before, *range(before, steady_lead, step)]
        state = _check_state(state, inputs.shape, axis, [max(each, 0) for each in leads])
        lead = state.shape[axis] or min(steady_lead, 0)
    elif time_mode == "edge" and before > 0 and length == 0:
        raise ValueError('padding_mode="replicate" needs a first chunk with at least one time step')
    output_count = jax.core.max_dim((lead + length - window) // step + 1, 0)
    # A chunk that completes no window is padded to one, and no output is kept.
    time_pads = min(lead, 0), jax.core.max_dim(window - lead - length, 0)
    buffer_shape = replace_entry(inputs.shape, axis, max(lead, 0) + length)
    shapes = shape_inference.infer_shapes(
        _replace_time_padding(options, time_pads), buffer_shape, weights.shape
    )
    if output_count == 0:
        shapes = _replace_time_geometry(
            shapes, buffer_shape[axis], (time_pads[0], time_pads[1] - 1)
        )
    compute_options = calling.ComputeOptions(precision, out_dtype, fast_math, implementation)

    def run_pass(buffer: Array, weights: Array | Prepared, bias: Any, residual: Any) -> Array:
        return calling.run_convolution(
            "forward", shapes, buffer, weights, compute_options,
            bias=bias, residual=residual, activation=activation,
            pad_mode=("constant", *other_modes),
        )  # fmt: skip

    next_length = jax.core.max_dim(lead + length - output_count * step, 0)
    run_chunk = functools.partial(_run_chunk, run_pass, axis, max(lead, 0), next_length, time_mode)
    operands = weights, _check_optional("bias", bias), _check_optional("residual", residual)
    y, state = explicit_axes.run_stream_on_auto_axes(
        run_chunk, options.layout, inputs, state, *operands
    )
    return y, state


@eager_cache.jit_with_static_options
def streaming_conv_transpose(
    x: ArrayLike,
    w: ArrayLike,
    bias: ArrayLike | None = None,
    *,
    state: ArrayLike | None = None,
    stride: Ints = 1,
    dilation: Ints = 1,
    groups: int = 1,
    padding: Padding | None = None,
    activation: ActivationLike = None,
    padding_mode: PaddingMode = "zeros",
    layout: str | None = None,
    kernel_layout: str | None = None,
    precision: PrecisionLike = None,
    out_dtype: DTypeLike | None = None,
    fast_math: bool = False,
    implementation: str | None = None,
) -> tuple[Array, Array]:
    """One chunk of :func:`conv_transpose`, which gives ``stride`` time steps for each of ``x``.

    The chunks' outputs, concatenated in time, are the first ``length * stride`` steps of one pass
    with ``"VALID"`` padding in time.

    Args:
        x: A chunk of any length.
        state: What the previous call returned, or None to start a stream.
        padding: By default ``"VALID"`` in time and ``"SAME"`` on other axes. In time it must
            be zero.
        padding_mode: In time, ``"zeros"``. Other arguments are those of :func:`conv_transpose`.

    Returns:
        The outputs, and the state for the next call: the inputs that later outputs read, in the
        layout of ``x``.
    """
    inputs, weights = arguments.check_array("x", x), arguments.check_array("w", w)
    options = _check_options(
        weights.shape, "VALID", stride, padding, dilation, groups, layout, kernel_layout
    )
    modes = _check_modes(padding_mode, options, ("zeros",))
    if options.padding[0] not in ("VALID", (0, 0)):
        raise ValueError(
            f"padding={padding!r} has {options.padding[0]!r} in time, the first spatial axis; "
            'pass "VALID" or (0, 0) there, and drop the outputs that are not needed'
        )
    axis, window = _get_time_axis(options, inputs.shape), _get_time_window(options, weights.shape)
    length, step = inputs.shape[axis], options.stride[0]
    state_length = (window - 1) // step
    if state is not None:
        state = _check_state(state, inputs.shape, axis, [state_length])
    one_step_shape = replace_entry(inputs.shape, axis, 1)
    shapes = shape_inference.infer_transposed_shapes(options, one_step_shape, weights.shape)
    # The padding of a transposed layer crops: here the state's outputs, and the incomplete ones.
    shapes = _replace_time_geometry(shapes, length * step, (state_length * step, window - step))
    compute_options = calling.ComputeOptions(precision, out_dtype, fast_math, implementation)

    def run_pass(buffer: Array, weights: Array, bias: Any) -> Array:
        return calling.run_convolution(
            "input_grad", shapes, buffer, weights, compute_options,
            bias=bias, activation=activation, pad_mode=modes,
        )  # fmt: skip

    run_chunk = functools.partial(_run_chunk, run_pass, axis, state_length, state_length, modes[0])
    y, state = explicit_axes.run_stream_on_auto_axes(
        run_chunk, options.layout, inputs, state, weights, _check_optional("bias", bias)
    )
    return y, state


def _run_chunk(
    run_pass: Callable[..., Array],
    axis: int,
    state_length: int,
    next_state_length: int,
    time_mode: str,
    x: Array,
    state: Array | None,
    *operands: Any,
) -> list[Array]:
    """``run_pass`` on ``state`` followed by ``x`` along ``axis``, and the next state.

    Without a ``state``, ``x`` is padded by ``state_length`` in the ``jnp.pad`` mode ``time_mode``.
    The next state keeps the dtype of ``state``, so that it can be donated or carried by a scan.
    """
    if state is None:
        buffer = jnp.pad(x, replace_entry(((0, 0),) * x.ndim, axis, (state_length, 0)), time_mode)
    else:
        buffer = jnp.concatenate([state.astype(x.dtype), x], axis)
    next_state = lax.slice_in_dim(buffer, buffer.shape[axis] - next_state_length, None, axis=axis)
    return [run_pass(buffer, *operands), next_state.astype((x if state is None else state).dtype)]


def _check_options(
    weight_shape: Shape, time_padding: str, stride: Ints, padding: Padding | None, *options: Any
) -> ConvOptions:
    """As ``shape_inference.check_options``. By default, time has ``time_padding``."""
    if padding is None:
        padding = [time_padding, *["SAME"] * (len(weight_shape) - 3)]
    return shape_inference.check_options(weight_shape, stride, padding, *options)


def _check_modes(
    padding_mode: PaddingMode, options: ConvOptions, time_choices: tuple[str, ...]
) -> tuple[str, ...]:
    """``padding_mode`` as modes of ``jnp.pad``. In time it must be one of ``time_choices``."""
    modes = canonicalize_padding_mode(padding_mode, options.layout.rank)
    if modes[0] not in canonicalize_padding_mode(time_choices, len(time_choices)):
        raise ValueError(
            f"padding_mode={padding_mode!r} would read inputs that have not arrived; pass one mode "
            f"for each spatial axis, of which the first is one of {time_choices}"
        )
    return modes


def _check_time_padding(options: ConvOptions, window: int) -> int:
    """The padding before the first time step, for a filter that covers ``window`` steps."""
    rule, step = options.padding[0], options.stride[0]
    before, after = compute_pad_pair(rule, step, window, step)
    minimum = min(window - step, 0)
    if after != 0 or before < minimum:
        raise ValueError(
            f"padding gives {(before, after)} in time, the first spatial axis, but a stream has no "
            f'end to pad; pass "CAUSAL" there, or (before, 0) with before of at least {minimum}'
        )
    return before


def _check_state(value: ArrayLike, x_shape: Shape, axis: int, lengths: list[int]) -> Array:
    """The state ``value``, which is shaped like ``x`` but for one of ``lengths`` along ``axis``."""
    state = arguments.check_array("state", value)
    shapes = [replace_entry(x_shape, axis, length) for length in lengths]
    if state.shape not in shapes:
        raise ValueError(
            f"state has shape {state.shape}, but for x of shape {x_shape} this layer carries "
            f"{shapes[0]}; pass the state that its last call returned, or None to start a stream"
        )
    return state


def _check_optional(name: str, value: ArrayLike | None) -> Array | None:
    return None if value is None else arguments.check_array(name, value)


def _get_time_axis(options: ConvOptions, x_shape: Shape) -> int:
    batch_shape, _, _ = options.layout.split_shape("x", x_shape)
    return len(batch_shape) + options.layout.channels_first


def _get_time_window(options: ConvOptions, weight_shape: Shape) -> int:
    """How many time steps the filter covers."""
    return get_dilated_size(weight_shape[options.layout.kernel_axes[0]], options.dilation[0])


def _replace_time_padding(options: ConvOptions, pads: PadPair) -> ConvOptions:
    return dataclasses.replace(options, padding=replace_entry(options.padding, 0, pads))


def _replace_time_geometry(shapes: ConvShapes, input_length: int, pads: PadPair) -> ConvShapes:
    """``shapes`` with the ``input_length`` and ``pads`` of the forward direction along time."""
    geometry = dataclasses.replace(
        shapes.geometry,
        input_size=replace_entry(shapes.geometry.input_size, 0, input_length),
        pads=replace_entry(shapes.geometry.pads, 0, pads),
    )
    return dataclasses.replace(shapes, geometry=geometry)
