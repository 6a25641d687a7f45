"""Causal depthwise convolution along a sequence, with carried state and packed segments."""

from __future__ import annotations

import functools
import math
import operator
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from jconv.algorithms.candidate import canonicalize_implementation
from jconv.core import activations, arguments
from jconv.core.activations import Activation, ActivationLike
from jconv.core.arguments import Shape
from jconv.core.geometry import Geometry
from jconv.core.layouts import Layout
from jconv.core.shape_inference import ConvShapes
from jconv.primitive import calling, explicit_axes

Array = jax.Array

_LAYOUT = Layout.from_names(1, None, None)


def causal_conv1d(
    x: ArrayLike,
    w: ArrayLike,
    bias: ArrayLike | None = None,
    *,
    state: ArrayLike | None = None,
    segment_ids: ArrayLike | None = None,
    lengths: ArrayLike | None = None,
    dilation: int = 1,
    activation: ActivationLike = None,
    fast_math: bool = False,
    implementation: str | None = None,
) -> tuple[Array, Array]:
    """``y[t] = activation(sum(w[k] * x[t - (K - 1 - k) * dilation] for k in range(K)) + bias)``.

    Args:
        x: ``[N, L, C]``. It may have several batch axes. One sequence ``[L, C]`` needs a ``state``,
            ``segment_ids`` or ``lengths`` without a batch axis, which tells it from ``[N, C]``.
        w: ``[K, C]``. The last tap reads the current position.
        bias: ``[C]``.
        state: ``[N, (K - 1) * dilation, C]``: the inputs before ``x``, or None for zeros.
        segment_ids: Integers ``[N, L]``. No tap crosses a change in them. ``state`` belongs to the
            first segment.
        lengths: Integers ``[N]``: how many positions of each sequence precede its padding. The
            returned state ends there. Other arguments are those of :func:`conv`.

    Returns:
        ``y``, and the state for the next call, which holds only inputs of the last segment.
    """
    inputs, weights = arguments.check_array("x", x), arguments.check_array("w", w)
    dilation = arguments.check_int("dilation", dilation, minimum=1)
    optional = {"bias": bias, "state": state, "segment_ids": segment_ids, "lengths": lengths}
    bias, state, segment_ids, lengths = (
        None if value is None else arguments.check_array(name, value)
        for name, value in optional.items()
    )
    _check_shapes(inputs, weights, dilation, state, segment_ids, lengths)
    function = activations.canonicalize_activation(activation)
    fused_activation = function if isinstance(function, Activation) else None
    options = calling.ComputeOptions(
        fast_math=arguments.check_bool("fast_math", fast_math),
        implementation=canonicalize_implementation(implementation),
    )
    y, next_state = _run_on_auto_axes(
        dilation, fused_activation, options, inputs, weights, bias, state, segment_ids, lengths
    )
    # Outside the jit, so that a new lambda on each call compiles nothing.
    return function(y) if function and not fused_activation else y, next_state


def _check_shapes(
    x: Array,
    w: Array,
    dilation: int,
    state: Array | None,
    segment_ids: Array | None,
    lengths: Array | None,
) -> None:
    if w.ndim != 2 or w.shape[0] == 0:
        raise ValueError(
            f"w has shape {w.shape}, but must be [taps, channels], with at least one tap; "
            "for PyTorch's [channels, 1, taps], pass w[:, 0].T"
        )
    if x.ndim < 2 or x.shape[-1] != w.shape[1]:
        raise ValueError(
            f"x has shape {x.shape} and w has shape {w.shape}, but they must be "
            "[batch, length, channels] and [taps, channels]; are the channels last in both?"
        )
    optional_arrays = (state, 2), (segment_ids, 1), (lengths, 0)  # with their ranks for [L, C]
    is_unbatched = [array.ndim == ndim for array, ndim in optional_arrays if array is not None]
    if x.ndim == 2 and not any(is_unbatched):
        raise ValueError(
            f"x has shape {x.shape}, but must be [batch, length, channels]; pass x[:, None] for "
            "one token of each sequence, or x[None] for one sequence"
        )
    state_shape = (*x.shape[:-2], (len(w) - 1) * dilation, x.shape[-1])
    if state is not None and state.shape != state_shape:
        raise ValueError(
            f"state has shape {state.shape}, but must be [batch, (taps - 1) * dilation, channels] "
            f"= {state_shape}; pass the state that the last call returned, or None"
        )
    if segment_ids is not None:
        _check_integer_array("segment_ids", segment_ids, "[batch, length]", x.shape[:-1], "iub")
    if lengths is not None:
        _check_integer_array("lengths", lengths, "[batch]", x.shape[:-2], "iu")


def _check_integer_array(
    name: str, array: Array, axis_names: str, shape: Shape, dtype_kinds: str
) -> None:
    if array.shape != shape:
        raise ValueError(f"{name} has shape {array.shape}, but must be {axis_names} = {shape}")
    if array.dtype.kind not in dtype_kinds:
        raise TypeError(f"{name} has dtype {array.dtype}; pass integers")


@functools.partial(jax.jit, static_argnums=(0, 1, 2), inline=True)
def _run_on_auto_axes(
    dilation: int, activation: Activation | None, options: calling.ComputeOptions, *arrays: Any
) -> list[Array]:
    run_layer = functools.partial(_run_layer, dilation, activation, options)
    return explicit_axes.run_stream_on_auto_axes(run_layer, _LAYOUT, *arrays)


def _run_layer(
    dilation: int,
    activation: Activation | None,
    options: calling.ComputeOptions,
    x: Array,
    w: Array,
    bias: Array | None,
    state: Array | None,
    segment_ids: Array | None,
    lengths: Array | None,
) -> list[Array]:
    *batch_shape, length, channels = x.shape
    state_length = (len(w) - 1) * dilation
    positions = first_valid_tap = None
    if segment_ids is not None:
        positions = _get_segment_positions(segment_ids, state_length)
        first_valid_tap = len(w) - 1 - positions[..., None] // dilation

    inputs = x if state is None else jnp.concatenate([state, x], -2)
    input_length = inputs.shape[-2]
    geometry = Geometry(
        math.prod(batch_shape), (input_length,), channels, channels, (len(w),), (1,), (dilation,),
        ((state_length + length - input_length, 0),), channels,
    )  # fmt: skip
    shapes = ConvShapes(geometry, _LAYOUT, tuple(batch_shape))
    y = calling.run_convolution(
        "forward", shapes, inputs, w[:, None], options,
        bias=bias, activation=activation, first_valid_tap=first_valid_tap,
    )  # fmt: skip

    if state is None:
        state = jnp.zeros_like(x, shape=(*batch_shape, state_length, channels))
    if lengths is None or length == 0:
        state = _append_to_state(state, x)
        last_position = None if positions is None or length == 0 else positions[..., -1:]
    else:
        ends = jnp.clip(lengths.astype(jnp.int32), 0, length)[..., None]
        state = _append_prefix_to_state(state, x, ends)
        last_position = None
        if positions is not None:  # the first position keeps all of the state, as an empty x must
            last_position = jnp.take_along_axis(positions, jnp.maximum(ends - 1, 0), -1)
    if last_position is not None:  # clear the inputs of earlier segments
        distance = state_length - 1 - lax.broadcasted_iota(jnp.int32, state.shape, x.ndim - 2)
        state = jnp.where(distance <= last_position[..., None], state, 0)
    return [y, state]


def _append_to_state(state: Array, x: Array) -> Array:
    """The last inputs of ``state`` followed by ``x``, as many as ``state`` holds."""
    length, state_length = x.shape[-2], state.shape[-2]
    is_longer = arguments.is_provably_true(operator.gt, length, state_length)
    tail = x[..., length - state_length :, :] if is_longer else x
    return lax.slice_in_dim(jnp.concatenate([state, tail], -2), tail.shape[-2], None, axis=-2)


def _append_prefix_to_state(state: Array, x: Array, ends: Array) -> Array:
    """The last inputs of ``state`` followed by each sequence of ``x`` up to its ``ends``."""
    state_length = state.shape[-2]
    offsets = lax.broadcasted_iota(jnp.int32, (*state.shape[:-1], 1), x.ndim - 2)
    indices = ends[..., None] + offsets  # in the concatenation, which is not formed
    from_state = jnp.take_along_axis(state, jnp.minimum(indices, state_length - 1), -2)
    from_x = jnp.take_along_axis(x, jnp.maximum(indices - state_length, 0), -2)
    return jnp.where(indices < state_length, from_state, from_x)


def _get_segment_positions(segment_ids: Array, state_length: int) -> Array:
    """Each input's index in its segment, up to ``state_length``. The state starts the first."""
    axis = segment_ids.ndim - 1
    indices = lax.broadcasted_iota(jnp.int32, segment_ids.shape, axis)
    previous_ids = jnp.concatenate([segment_ids[..., :1], segment_ids[..., :-1]], axis)
    starts = lax.cummax(jnp.where(segment_ids != previous_ids, indices, -state_length), axis)
    return jnp.minimum(indices - starts, state_length)
