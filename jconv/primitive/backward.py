"""Two primitives that are each other's transpose: a layer's tangent, and its backward pass.

Keeping the tangents of all operands in one primitive lets its transpose compute all gradients in
one kernel. The operands of both start with the saved values, which the linear operands follow.
"""

from __future__ import annotations

import dataclasses
import functools

import jax
import jax.numpy as jnp
from jax import Array, lax

from jconv.core.backward import BackwardProblem, Gradients, SavedValues
from jconv.core.operands import Operands
from jconv.core.problem import Problem
from jconv.primitive.composite import define_composite
from jconv.primitive.definition import bind_pass, unify_varying_axes


def compute_tangent(
    layer: Problem, implementation: str | None, saved: SavedValues, tangents: Gradients
) -> Array:
    """The tangent of ``layer(input, weights) + bias + residual``. ``layer`` has no epilogue."""
    terms: list[Array] = jax.tree.leaves(tangents.residual)
    bias = tangents.bias
    for lhs, rhs in ((tangents.input, saved.weights), (saved.input, tangents.weights)):
        if lhs is not None and rhs is not None:
            problem = dataclasses.replace(layer, has_bias=bias is not None)
            operands = Operands(lhs, rhs, bias, first_valid_tap=saved.first_valid_tap)
            terms.append(bind_pass(problem, operands, implementation).result)
            bias = None
    if bias is not None:
        # Broadcast before narrowing, so that the bias gradient is summed in its own dtype.
        zeros = jnp.zeros_like(terms[0], bias.dtype)
        terms.append((zeros + lax.broadcast_to_rank(bias, zeros.ndim)).astype(layer.out_dtype))
    return sum(terms[1:], terms[0])


def decompose_tangent(
    *arrays: Array, problem: BackwardProblem, implementation: str | None
) -> list[Array]:
    """``tangent_p`` as separate passes."""
    saved, flat_tangents = problem.split_saved_values(arrays)
    tangents = problem.unflatten_gradients(flat_tangents)
    tangent = compute_tangent(problem.layer, implementation, saved, tangents)
    return [problem.apply_derivative(saved, tangent)]


def decompose_backward(
    *arrays: Array,
    problem: BackwardProblem,
    implementation: str | None,
    fuses_activation: bool = False,
) -> list[Array]:
    """``backward_p`` as separate passes.

    ``fuses_activation`` is only for lowering: no other rule accepts an ``activation_grad``.
    """
    saved, (output_grad,) = problem.split_saved_values(arrays)
    run_pass = functools.partial(bind_pass, implementation=implementation)
    return jax.tree.leaves(problem.run_separately(run_pass, saved, output_grad, fuses_activation))


tangent_p = define_composite("jconv_tangent", decompose_tangent)
backward_p = define_composite("jconv_backward", decompose_backward)


def bind_tangent(
    problem: BackwardProblem, implementation: str | None, saved: SavedValues, tangents: Gradients
) -> Array:
    """The tangent of the layer's output. That of the input or of the weights must be given."""
    arrays = jax.tree.leaves((problem.select_saved_values(saved), tangents))
    return tangent_p.bind(*arrays, problem=problem, implementation=implementation)[0]


def bind_backward(
    problem: BackwardProblem, implementation: str | None, saved: SavedValues, output_grad: Array
) -> Gradients:
    """The required gradients of the layer, given ``output_grad``."""
    arrays = unify_varying_axes(jax.tree.leaves((problem.select_saved_values(saved), output_grad)))
    results = backward_p.bind(*arrays, problem=problem, implementation=implementation)
    return problem.unflatten_gradients(results)
