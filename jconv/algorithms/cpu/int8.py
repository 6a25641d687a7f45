"""The generated kernels for forward passes on 8-bit operands."""

from __future__ import annotations

import dataclasses
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jconv.algorithms import base
from jconv.algorithms.cpu import adapter
from jconv.core.operands import Operands, Outputs
from jconv.core.problem import Problem
from jconv.core.requantization import Scaling
from jconv.core.target import Target
from jconv.cpu_kernels.int8 import generator, packing
from jconv.cpu_kernels.int8.plan import plan_kernel
from jconv.cpu_kernels.int8.problem import Int8Problem
from jconv.cpu_kernels.runtime import registry
from jconv.cpu_kernels.runtime.calling import BufferType, call_kernel

# With fewer channels, most lanes are idle, whereas `direct` vectorizes along the positions.
_MIN_CHANNEL_COUNT = 3


class ZeroPoints(NamedTuple):
    """The int32 zero points of a pass: one for ``x``, and for ``w`` one or one for each channel."""

    x: Array
    w: Array | None = None  # None where it is known to be 0


def _describe_pass(problem: Problem) -> Int8Problem:
    sizes = adapter.describe_pass(dataclasses.replace(problem, memory_layout=None))
    return Int8Problem(sizes, requantization_mode=problem.requantization_mode)


def _get_unsupported_reason(problem: Problem, target: Target) -> str | None:
    if problem.dtype != np.int8:
        return f"needs int8 operands, not {problem.dtype}"
    if problem.conv_kind != "forward":
        return "computes only forward passes"
    if problem.activation or problem.out_dtype.itemsize != (
        1 if problem.requantization_mode else 4
    ):
        return "returns only int32 sums or requantized bytes, without an activation"
    if reason := adapter.get_unavailable_reason(problem, target):
        return reason
    plan = plan_kernel(_describe_pass(problem), registry.get_host_machine())
    return adapter.get_scratch_reason(problem, plan.partition)


def _get_not_preferred_reason(problem: Problem, target: Target) -> str | None:
    geometry = problem.geometry
    if max(geometry.in_channels, geometry.out_channels) < _MIN_CHANNEL_COUNT:
        return f"needs {_MIN_CHANNEL_COUNT} input or output channels to be faster"
    is_depthwise = geometry.groups == geometry.in_channels == geometry.out_channels
    if is_depthwise and max(geometry.kernel_size) > packing.MAX_UNROLLED_TAPS:
        return f"is slow for a depthwise filter of over {packing.MAX_UNROLLED_TAPS} taps on an axis"
    return None


def _transform_weights(problem: Problem, w: Array) -> list[Array]:
    chosen = packing.choose_packing(_describe_pass(problem), registry.get_host_machine())
    return [packing.pack_weights(chosen, w)]


def _has_host_layout(problem: Problem, packed: Array) -> bool:
    """Whether the prepared ``packed`` has this machine's layout, as another machine's may not."""
    chosen = packing.choose_packing(_describe_pass(problem), registry.get_host_machine())
    return packed.shape == chosen.packed_shape


def run_with_zero_points(
    problem: Problem,
    operands: Operands[Array],
    zero_points: ZeroPoints,
    requantization_bias: Array | None = None,
    scaling: Scaling | None = None,
) -> Array:
    """The result of ``problem`` on ``operands`` less their ``zero_points``. Padding adds nothing.

    Unlike in a pass, ``operands.lhs`` may be uint8, and so may weights with a zero point.
    ``requantization_bias`` and ``scaling`` replace ``operands.requantization_params``.
    """
    channel_shape = problem.get_shape("channel_vector")
    has_packed_weights = zero_points.w is None and any(
        _has_host_layout(problem, packed) for packed in operands.transformed_weights
    )
    kernel_problem = dataclasses.replace(
        _describe_pass(problem),
        has_unsigned_input=operands.lhs.dtype == np.uint8,
        has_unsigned_weights=operands.rhs.dtype == np.uint8,
        has_weight_zero_point=zero_points.w is not None,
        has_packed_weights=has_packed_weights,
    )
    arrays = {
        "x": operands.lhs,
        "w": operands.transformed_weights[0] if has_packed_weights else operands.rhs,
        "x_zero_point": jnp.reshape(zero_points.x, 1),
    }
    if zero_points.w is not None:
        arrays["w_zero_point"] = jnp.broadcast_to(zero_points.w, channel_shape)
    if operands.bias is not None:
        arrays["bias"] = operands.bias
    if operands.residual is not None:
        arrays["residual"] = operands.residual
    if requantization_bias is not None and scaling is not None:
        if isinstance(scaling, tuple):
            scaling = jnp.stack([jnp.broadcast_to(row, channel_shape) for row in scaling])
        arrays |= {"requantization_bias": requantization_bias, "scaling": scaling}

    machine = registry.get_host_machine()
    shapes = {
        "x": problem.get_shape("x"),
        "w": arrays["w"].shape if has_packed_weights else problem.get_shape("w"),
        "x_zero_point": (1,),
        "residual": problem.get_shape("y"),
        "scaling": (len(problem.operand_tensors.requantization_params) - 1, *channel_shape),
        "output": problem.get_shape("y"),
    }
    dtypes = kernel_problem.buffer_dtypes | {"output": problem.out_dtype}
    dtypes |= {name: np.dtype(np.uint8) for name in "xw" if arrays[name].dtype == np.uint8}
    types = {}
    for name, dtype in dtypes.items():
        shape = shapes.get(name, channel_shape)
        types[name] = BufferType(shape, dtype, tuple(range(len(shape))))
    kernel = generator.generate_kernel(kernel_problem, machine)
    return call_kernel(kernel, types, arrays, problem.geometry.unpadded_flops)["output"]


def _run_pass(problem: Problem, target: Target, operands: Operands[Array]) -> Outputs[Array]:
    bias, *rows = operands.requantization_params or [None]
    zero_points = ZeroPoints(jnp.int32(0))
    return Outputs(run_with_zero_points(problem, operands, zero_points, bias, tuple(rows)))


INT8 = base.Algorithm(
    "int8",
    _run_pass,
    _get_unsupported_reason,
    _get_not_preferred_reason,
    is_generated=True,
    transform_weights=_transform_weights,
)
