"""The functions that are timed, tuned or inspected for a layer: each pass and a training step."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jconv.api import convolution
from jconv.autotuning import random_problems
from jconv.autotuning.roofline import MinimumCost
from jconv.benchmarking.workloads import Workload
from jconv.core.problem import CONV_KINDS

Array = jax.Array
LayerFunction = Callable[..., Array]  # (x, w, bias=None, activation=None) -> y

PASSES = (*CONV_KINDS, "step")


def get_operand_types(workload: Workload, dtype: np.dtype) -> list[jax.ShapeDtypeStruct]:
    """Return the types of the input, weights, bias and output gradient of ``workload``."""
    input_shape, output_shape = workload.input_shape, workload.output_shape
    shapes = input_shape, workload.geometry.get_shape("w"), output_shape[-1:], output_shape
    return [jax.ShapeDtypeStruct(shape, dtype) for shape in shapes]


def make_random_operands(workload: Workload, dtype: np.dtype) -> list[Array]:
    """Return a random input, weights, bias and output gradient for ``workload``, on the device."""
    return [
        jnp.asarray(array)
        for array in random_problems.generate_arrays(get_operand_types(workload, dtype))
    ]


def make_program[Operand: (Array, jax.ShapeDtypeStruct)](
    pass_name: str, layer: LayerFunction, x: Operand, w: Operand, bias: Operand, dy: Operand
) -> tuple[Callable[..., Any], tuple[Operand, ...]]:
    """Return the function that computes ``pass_name`` of ``layer``, and the operands it takes.

    ``pass_name`` is one of ``PASSES``. The operands are arrays, or their types.
    """

    def compute_output(x: Array, w: Array) -> Array:
        return layer(x, w)

    def compute_input_grad(dy: Array, w: Array) -> Array:
        return _apply_transpose(lambda x: layer(x, w), x, dy)

    def compute_filter_grad(x: Array, dy: Array) -> Array:
        return _apply_transpose(lambda w: layer(x, w), w, dy)

    programs: dict[str, tuple[Callable[..., Any], tuple[Operand, ...]]] = {
        "forward": (compute_output, (x, w)),
        "input_grad": (compute_input_grad, (dy, w)),
        "filter_grad": (compute_filter_grad, (x, dy)),
        "step": (make_training_step(layer), (x, w, bias, dy)),
    }
    return programs[pass_name]


def make_training_step(layer: LayerFunction) -> Callable[..., tuple[Array, ...]]:
    """Return a function from ``(x, w, bias, dy)`` to ``layer``'s ReLU output and its gradients."""

    def run_step(x: Array, w: Array, bias: Array, dy: Array) -> tuple[Array, ...]:
        y, vjp = jax.vjp(functools.partial(layer, activation=jax.nn.relu), x, w, bias)
        return y, *vjp(dy)

    return run_step


def get_minimum_cost(pass_name: str, workload: Workload, dtype: np.dtype) -> MinimumCost:
    """Return the arithmetic and the memory traffic that ``pass_name`` of ``workload`` requires."""
    geometry = workload.geometry
    byte_count = dtype.itemsize * sum(math.prod(geometry.get_shape(tensor)) for tensor in "xwy")
    if pass_name == "step":  # three passes, over each tensor and its gradient
        return MinimumCost(3 * geometry.flops, 2 * byte_count)
    return MinimumCost(geometry.flops, byte_count)


def make_jconv_layer(
    workload: Workload, implementation: str | None, fast_math: bool = False
) -> LayerFunction:
    """Return ``workload`` as a jconv call with the options ``implementation`` and ``fast_math``."""
    geometry = workload.geometry
    function: LayerFunction = convolution.conv
    if workload.transposed:
        function = functools.partial(convolution.conv_transpose, output_shape=geometry.input_size)
    return functools.partial(
        function,
        stride=geometry.stride,
        padding=geometry.pads,
        dilation=geometry.dilation,
        groups=geometry.groups,
        fast_math=fast_math,
        implementation=implementation,
    )


def make_lax_layer(workload: Workload) -> LayerFunction:
    """Return ``workload`` as a call of ``lax.conv_general_dilated``, with JAX's own gradients."""
    geometry = workload.geometry
    spatial_axes = "".join(map(str, range(geometry.rank)))
    convolve = functools.partial(
        lax.conv_general_dilated,
        window_strides=geometry.stride,
        padding=geometry.pads,
        rhs_dilation=geometry.dilation,
        dimension_numbers=(f"N{spatial_axes}C", f"{spatial_axes}IO", f"N{spatial_axes}C"),
        feature_group_count=geometry.groups,
    )

    def apply_layer(
        x: Array,
        w: Array,
        bias: Array | None = None,
        activation: Callable[[Array], Array] | None = None,
    ) -> Array:
        if workload.transposed:
            output_type = jax.ShapeDtypeStruct(workload.output_shape, x.dtype)
            y = _apply_transpose(lambda primal: convolve(primal, w), output_type, x)
        else:
            y = convolve(x, w)
        if bias is not None:
            y += lax.broadcast_to_rank(bias, y.ndim)
        return activation(y) if activation else y

    return apply_layer


def _apply_transpose(
    linear_function: Callable[[Array], Array],
    primal: Array | jax.ShapeDtypeStruct,
    cotangent: Array,
) -> Array:
    """Apply the transpose of ``linear_function``, whose argument has the type of ``primal``."""
    (result,) = jax.linear_transpose(linear_function, primal)(cotangent)
    return result
