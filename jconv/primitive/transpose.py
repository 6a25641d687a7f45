"""Reverse-mode derivatives, defined by a ``jax.custom_vjp``.

A bare ``custom_vjp`` forbids forward mode. So the primitive has a JVP rule, and the transpose rules
here pull back through :func:`linearized_layer`, whose rule gives the input, filter and bias
gradients.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import ShapedArray
from jax.interpreters import ad

from jconv.core import dtypes
from jconv.core.backward import BackwardProblem, Gradients, SavedValues
from jconv.core.epilogue import compute_bias_grad
from jconv.core.operands import Operands, Outputs
from jconv.core.problem import ConvKind, Problem
from jconv.primitive import backward, composite
from jconv.primitive.definition import bind_pass, conv_p

Array = jax.Array


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1, 2))
def linearized_layer(
    problem: BackwardProblem,
    implementation: str | None,
    avals: Gradients,
    saved: SavedValues,
    tangents: Gradients,
) -> Array:
    """The tangent of a layer's output, as a linear function of ``tangents`` of types ``avals``."""
    return backward.bind_tangent(problem, implementation, saved, tangents)


def _linearized_layer_fwd(
    problem: BackwardProblem,
    implementation: str | None,
    avals: Gradients,
    saved: SavedValues,
    tangents: Gradients,
) -> tuple[Array, SavedValues]:
    # Bind the primitive: a call of `linearized_layer` here would break jax.hessian.
    return backward.bind_tangent(problem, implementation, saved, tangents), saved


def _linearized_layer_bwd(
    problem: BackwardProblem,
    implementation: str | None,
    avals: Gradients,
    saved: SavedValues,
    output_grad: Array,
) -> tuple[None, Gradients]:
    gradients = backward.bind_backward(problem, implementation, saved, output_grad)
    return None, jax.tree.map(_match_operand, gradients, avals)


linearized_layer.defvjp(_linearized_layer_fwd, _linearized_layer_bwd)


def _match_operand(gradient: Array, aval: Any) -> Array:
    """``gradient`` with the dtype and the sharding of its operand."""
    gradient = gradient.astype(aval.dtype)
    if jax.typeof(gradient).sharding.spec == aval.sharding.spec:
        return gradient
    return jax.sharding.reshard(gradient, aval.sharding)


@functools.partial(jax.jit, static_argnums=(0, 1, 2))  # jit drops the unused forward pass
def _pull_back(
    problem: BackwardProblem,
    implementation: str | None,
    avals: Gradients,
    saved: SavedValues,
    output_grad: Array,
) -> Gradients:
    layer = functools.partial(linearized_layer, problem, implementation, avals, saved)
    tangent, pull_back = jax.vjp(layer, jax.tree.map(ad.zeros_like_aval, avals))
    return pull_back(_match_operand(output_grad, jax.typeof(tangent)))[0]


def _get_linear_aval(value: Any) -> ShapedArray | None:
    """The type of an operand ``value`` that is being transposed; None for a known operand."""
    return value.aval if ad.is_undefined_primal(value) else None


def _transpose_tangent(
    cotangents: Sequence[Any], *values: Any, problem: BackwardProblem, implementation: str | None
) -> list[Array | None]:
    saved, tangents = problem.split_saved_values(values)
    if any(map(ad.is_undefined_primal, saved)) or not all(map(ad.is_undefined_primal, tangents)):
        return composite.transpose_decomposition(
            backward.decompose_tangent, cotangents, *values,
            problem=problem, implementation=implementation,
        )  # fmt: skip
    avals = problem.unflatten_gradients(map(_get_linear_aval, tangents))
    output_grad = ad.instantiate_zeros(cotangents[0])
    gradients = _pull_back(problem, implementation, avals, saved, output_grad)
    return [*[None] * (len(values) - len(tangents)), *jax.tree.leaves(gradients)]


def _transpose_pass(
    flat_cotangents: Sequence[Any], *values: Any, problem: Problem, implementation: str | None
) -> list[Array | None]:
    operands = problem.unflatten_operands(values)
    avals = problem.unflatten_operands(map(_get_linear_aval, values))
    if problem.activation or (avals.lhs and avals.rhs):
        raise ValueError(f"{problem} is not linear in these operands; use jax.vjp to pull back")
    cotangents = problem.unflatten_outputs(map(ad.instantiate_zeros, flat_cotangents))
    indices: Operands[Any] = problem.unflatten_operands(range(len(values)))
    gradients: dict[int | None, Array] = {}
    if avals.lhs or avals.rhs:
        index = indices.lhs if avals.lhs else indices.rhs
        gradients[index] = _transpose_product(problem, implementation, operands, cotangents)
    if avals.bias:
        gradients[indices.bias] = compute_bias_grad(cotangents.result)
    if avals.residual:
        gradients[indices.residual] = cotangents.result
    return [
        _match_operand(gradients[index], value.aval) if index in gradients else None
        for index, value in enumerate(values)
    ]


def _transpose_product(
    problem: Problem,
    implementation: str | None,
    operands: Operands[Any],
    cotangents: Outputs[Array],
) -> Array:
    """The gradient of the one of ``operands.lhs`` and ``operands.rhs`` that is being transposed."""
    dtype = _get_gradient_dtype(problem)
    product = dataclasses.replace(problem.strip_epilogue(), dtype=dtype, out_dtype=dtype)
    is_lhs_linear = ad.is_undefined_primal(operands.lhs)
    linear, known = (operands.lhs, operands.rhs) if is_lhs_linear else (operands.rhs, operands.lhs)
    known, cotangent = known.astype(dtype), cotangents.result.astype(dtype)
    first_valid_tap = operands.first_valid_tap

    if problem.conv_kind == "filter_grad":  # its cotangent takes the place of the weights
        bias = None if is_lhs_linear else cotangents.bias_grad
        conv_kind: ConvKind = "input_grad" if is_lhs_linear else "forward"
        adjoint = dataclasses.replace(product, conv_kind=conv_kind, has_bias=bias is not None)
        adjoint_operands = Operands(known, cotangent, bias, first_valid_tap=first_valid_tap)
        return bind_pass(adjoint, adjoint_operands, implementation).result

    aval = linear.aval.update(dtype=dtype)
    avals = Gradients(input=aval) if is_lhs_linear else Gradients(weights=aval)
    layer = BackwardProblem(product, None, Gradients(*(each is not None for each in avals)))
    saved = layer.select_saved_values(SavedValues(known, known, None, first_valid_tap))
    (gradient,) = jax.tree.leaves(_pull_back(layer, implementation, avals, saved, cotangent))
    return gradient


def _get_gradient_dtype(problem: Problem) -> np.dtype:
    """The operands' dtype, unless its range may be too small for a wider result's cotangent."""
    if dtypes.is_float8(problem.dtype):
        return dtypes.BFLOAT16
    return problem.out_dtype if problem.dtype == jnp.float16 else problem.dtype


ad.primitive_transposes[conv_p] = _transpose_pass
ad.primitive_transposes[backward.tangent_p] = _transpose_tangent
