"""The operations that are fused with a pass, in plain JAX, for algorithms that cannot fuse them."""

from __future__ import annotations

import dataclasses

import jax
import jax.numpy as jnp
from jax import Array, lax

from jconv.core import dtypes, requantization
from jconv.core.operands import Operands, Outputs
from jconv.core.problem import PassRunner, Problem


def compute_bias_grad(dy: Array) -> Array:
    """``dy`` summed over all axes but the last, in the accumulator's dtype."""
    return jnp.sum(dy, tuple(range(dy.ndim - 1)), dtypes.get_accumulator_dtype(dy.dtype))


def apply_epilogue(problem: Problem, product: Array, operands: Operands[Array]) -> Outputs[Array]:
    """The outputs of ``problem``, given the ``product`` of its lhs and rhs."""
    if problem.conv_kind == "filter_grad":
        bias_grad = compute_bias_grad(operands.rhs) if problem.returns_bias_grad else None
        return Outputs(product.astype(problem.out_dtype), bias_grad=bias_grad)
    # The sum is in the product's own dtype, so that XLA can fuse it into a cuDNN call.
    result = product
    for addend in jax.tree.leaves((operands.bias, operands.residual)):
        result += lax.broadcast_to_rank(addend.astype(result.dtype), result.ndim)
    preactivation = result.astype(problem.out_dtype) if problem.returns_preactivation else None
    if problem.activation:
        result = problem.activation(result)
    if problem.requantization_mode:
        params = (jnp.broadcast_to(each, result.shape) for each in operands.requantization_params)
        result = requantization.requantize(problem.requantization_mode, result, *params)
    return Outputs(result.astype(problem.out_dtype), preactivation)


def run_with_unfused_activation_grad(
    run_pass: PassRunner, problem: Problem, operands: Operands[Array]
) -> Outputs[Array]:
    """The outputs of ``problem``, from a ``run_pass`` that cannot fuse an ``activation_grad``."""
    if problem.activation_grad is None:
        return run_pass(problem, operands)
    assert operands.activation_residual is not None
    gradient = problem.activation_grad.multiply_by_derivative(
        operands.activation_residual, operands.rhs
    )
    unfused = dataclasses.replace(problem, activation_grad=None, returns_preactivation_grad=False)
    outputs = run_pass(unfused, Operands(operands.lhs, gradient))
    return outputs._replace(
        preactivation_grad=gradient if problem.returns_preactivation_grad else None
    )


def run_empty_pass(problem: Problem, operands: Operands[Array]) -> Outputs[Array]:
    """The outputs of a pass that has no product to sum, since ``x`` or ``y`` has size zero."""

    def run_pass(problem: Problem, operands: Operands[Array]) -> Outputs[Array]:
        product = jnp.zeros(problem.get_shape(problem.result_tensor), problem.accumulator_dtype)
        return apply_epilogue(problem, product, operands)

    return run_with_unfused_activation_grad(run_pass, problem, operands)
