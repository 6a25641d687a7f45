"""Forward-mode derivatives of a pass. Reverse mode transposes them: see ``transpose.py``."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.interpreters import ad

from jconv.core.backward import BackwardProblem, Gradients, SavedValues
from jconv.core.operands import Operands, Outputs
from jconv.core.problem import Problem
from jconv.primitive import backward
from jconv.primitive.definition import bind_pass, conv_p


def _differentiate_pass(
    flat_primals: Sequence[Array],
    flat_tangents: Sequence[Array | ad.Zero],
    *,
    problem: Problem,
    implementation: str | None,
) -> tuple[list[Array], list[Array | ad.Zero]]:
    tangents: Operands[Any] = problem.unflatten_operands(
        None if isinstance(tangent, ad.Zero) else tangent for tangent in flat_tangents
    )
    if jax.tree.leaves(tangents.transformed_weights):
        raise TypeError(
            "prepared weights are constant, and an update would leave their transform stale; "
            "differentiate the w that jconv.prepare is given, or use jax.lax.stop_gradient"
        )
    problem, primals = problem.strip_weight_transform(problem.unflatten_operands(flat_primals))
    is_filter_grad = problem.conv_kind == "filter_grad"
    differentiate = _differentiate_filter_grad if is_filter_grad else _differentiate_layer
    outputs, output_tangents = differentiate(problem, implementation, primals, tangents)
    return jax.tree.leaves(outputs), [each for each in output_tangents if each is not None]


def _differentiate_layer(
    problem: Problem, implementation: str | None, primals: Operands[Array], tangents: Operands[Any]
) -> tuple[Outputs[Array], Outputs[Any]]:
    """The outputs of a forward or transposed layer and their tangents. None is a zero tangent."""
    activation, layer = problem.activation, problem.strip_epilogue()
    saves_preactivation = activation is not None and not activation.output_determines_derivative
    saving_problem = dataclasses.replace(problem, returns_preactivation=saves_preactivation)
    outputs = bind_pass(saving_problem, primals, implementation)
    activation_residual = outputs.preactivation if saves_preactivation else outputs.result
    saved = SavedValues(primals.lhs, primals.rhs, activation_residual, primals.first_valid_tap)
    if not problem.returns_preactivation:
        outputs = Outputs(outputs.result)

    nonzero = Gradients(tangents.lhs, tangents.rhs, tangents.bias, tangents.residual)
    has_product = nonzero.input is not None or nonzero.weights is not None
    if has_product and problem.dtype == problem.out_dtype and not problem.returns_preactivation:
        # The usual case: one primitive, which transposes to the fused backward pass.
        required = Gradients(*(tangent is not None for tangent in nonzero))
        backward_problem = BackwardProblem(layer, activation, required)
        tangent = backward.bind_tangent(backward_problem, implementation, saved, nonzero)
        return outputs, Outputs(tangent)

    if not has_product and nonzero.residual is None:  # gives the bias's tangent its shape
        nonzero = nonzero._replace(residual=jnp.zeros_like(outputs.result))
    tangent = preactivation_tangent = backward.compute_tangent(
        layer, implementation, saved, nonzero
    )
    if activation:
        tangent = activation.multiply_by_derivative(saved.activation_residual, tangent)
    return outputs, Outputs(
        tangent, preactivation_tangent if problem.returns_preactivation else None
    )


def _differentiate_filter_grad(
    problem: Problem, implementation: str | None, primals: Operands[Array], tangents: Operands[Any]
) -> tuple[Outputs[Array], Outputs[Any]]:
    """The outputs of a filter gradient and their tangents. None is a zero tangent."""
    outputs = bind_pass(problem, primals, implementation)
    terms: list[Array] = []
    bias_tangent: Array | ad.Zero | None = None
    if outputs.bias_grad is not None:
        bias_tangent = ad.Zero(jax.typeof(outputs.bias_grad).to_tangent_aval())
    if tangents.lhs is not None:
        operands = primals._replace(lhs=tangents.lhs)
        terms.append(bind_pass(problem.strip_epilogue(), operands, implementation).result)
    if tangents.rhs is not None:
        from_rhs = bind_pass(problem, primals._replace(rhs=tangents.rhs), implementation)
        terms.append(from_rhs.result)
        bias_tangent = from_rhs.bias_grad
    return outputs, Outputs(sum(terms[1:], terms[0]), bias_grad=bias_tangent)


ad.primitive_jvps[conv_p] = _differentiate_pass
