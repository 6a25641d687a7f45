"""``conv_sgd_step``: the filter and bias gradients, and an update by SGD with momentum."""

from __future__ import annotations

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from jconv.algorithms.candidate import canonicalize_implementation
from jconv.api import convolution
from jconv.core import arguments, dtypes
from jconv.core.arguments import Ints
from jconv.core.dtypes import PrecisionLike
from jconv.core.padding import Padding
from jconv.core.shape_inference import ConvShapes
from jconv.primitive import calling
from jconv.primitive.calling import ComputeOptions

type ParamPair = tuple[Array, Array | None]  # for the weights and for the bias


def conv_sgd_step(
    x: ArrayLike,
    dy: ArrayLike,
    params: tuple[ArrayLike, ArrayLike | None],
    velocity: tuple[ArrayLike, ArrayLike | None] | None = None,
    *,
    learning_rate: ArrayLike,
    momentum: ArrayLike = 0.0,
    weight_decay: ArrayLike = 0.0,
    stride: Ints = 1,
    padding: Padding = "SAME",
    dilation: Ints = 1,
    groups: int = 1,
    layout: str | None = None,
    kernel_layout: str | None = None,
    precision: PrecisionLike = None,
    out_dtype: DTypeLike | None = None,
    fast_math: bool = False,
    implementation: str | None = None,
) -> tuple[ParamPair, ParamPair]:
    """New parameters and velocity for ``conv(x, w, bias)``, given the output's gradient ``dy``.

    ``v = learning_rate * (dw + weight_decay * w) + momentum * v``, and then ``w -= v``. The bias
    has no decay. Each array keeps its dtype, so that ``jax.jit`` can update a donated one in place.

    Args:
        params: ``(w, bias)``. The bias may be None.
        velocity: The same pair as the last step returned it, or None for zeros.
        learning_rate: Like the momentum and the decay, a number that may be traced. Other
            arguments are those of the forward call.
    """
    output_grad, parameters = arguments.check_array("dy", dy), _check_pair("params", params)
    inputs, _, shapes = convolution.check_forward_arguments(
        x, parameters[0], stride, padding, dilation, groups, layout, kernel_layout
    )
    shapes.check_output_grad_shape(output_grad.shape)
    velocities = None if velocity is None else _check_pair("velocity", velocity)
    actual, expected = (jax.tree.map(jnp.shape, pair) for pair in (velocities, parameters))
    if velocities and actual != expected:
        raise ValueError(f"velocity has shapes {actual}, but params has {expected}")
    scalars = {"learning_rate": learning_rate, "momentum": momentum, "weight_decay": weight_decay}
    for name, value in scalars.items():
        if callable(value) or jnp.ndim(value):
            raise TypeError(f"{name}={value!r} must be one number; call a schedule first")
    options = ComputeOptions(  # checked here, since they are a static argument
        dtypes.canonicalize_precision(precision),
        out_dtype,
        arguments.check_bool("fast_math", fast_math),
        canonicalize_implementation(implementation),
    )
    return _run_step(shapes, options, inputs, output_grad, parameters, velocities, **scalars)


def _check_pair(name: str, value: Any) -> ParamPair:
    if not isinstance(value, (tuple, list)) or len(value) != 2 or value[0] is None:
        raise TypeError(f"{name} must be a pair for the kernel and the bias, as in (w, None)")
    bias = None if value[1] is None else arguments.check_array(name, value[1])
    pair = arguments.check_array(name, value[0]), bias
    if not all(dtypes.is_inexact(array.dtype) for array in jax.tree.leaves(pair)):
        raise TypeError(f"{name} must hold floats; quantized weights cannot take a step")
    return pair


@functools.partial(jax.jit, static_argnums=(0, 1), inline=True)
def _run_step(
    shapes: ConvShapes,
    options: ComputeOptions,
    x: Array,
    dy: Array,
    params: ParamPair,
    velocity: ParamPair | None,
    *,
    learning_rate: ArrayLike,
    momentum: ArrayLike,
    weight_decay: ArrayLike,
) -> tuple[ParamPair, ParamPair]:
    def run_layer(params: ParamPair) -> Array:
        return calling.run_convolution("forward", shapes, x, params[0], options, bias=params[1])

    def update_param(
        param: Array | None, gradient: Array, last_velocity: Array | None, decay: ArrayLike
    ) -> tuple[Any, Any]:
        if param is None:
            return None, None
        widen = functools.partial(jnp.asarray, dtype=dtypes.get_accumulator_dtype(param.dtype))
        step = widen(learning_rate) * (widen(gradient) + widen(decay) * widen(param))
        velocity_dtype = param.dtype
        if last_velocity is not None:
            step += widen(momentum) * widen(last_velocity)
            velocity_dtype = last_velocity.dtype
        return (widen(param) - step).astype(param.dtype), step.astype(velocity_dtype)

    y, pull_back = jax.vjp(run_layer, params)  # y itself is never computed
    (gradients,) = pull_back(dy.astype(y.dtype))
    updates = map(update_param, params, gradients, velocity or (None, None), (weight_decay, 0))
    (w, w_velocity), (bias, bias_velocity) = updates
    return (w, bias), (w_velocity, bias_velocity)
