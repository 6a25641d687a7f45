"""A fallback to lax for algorithms that would propagate NaN or infinity to extra outputs."""

from __future__ import annotations

import jax.numpy as jnp
from jax import Array, lax

from jconv.algorithms.xla import lax_conv
from jconv.core import dtypes
from jconv.core.operands import Operands, Outputs
from jconv.core.problem import PassFunction, Problem
from jconv.core.target import Target

# The factor by which intermediate values may exceed the product of the operands' norms.
_OVERFLOW_MARGIN = 2.0**32


def run_with_nonfinite_fallback(
    problem: Problem, target: Target, run: PassFunction, operands: Operands[Array]
) -> Outputs[Array]:
    """Return ``run(operands)``, or lax's result for ``problem`` on ``target``.

    lax runs if lhs or rhs has a NaN or an infinity, or if their norms could cause an overflow.
    """
    dtype = problem.accumulator_dtype
    if not dtypes.is_inexact(dtype):
        return run(operands)
    lhs_norm = compute_norm(operands.lhs.astype(dtype))
    if problem.weight_transform:
        *_, rhs_norm = operands.transformed_weights
    else:
        rhs_norm = compute_norm(operands.rhs.astype(dtype))

    def run_lax(operands: Operands[Array]) -> Outputs[Array]:
        unprepared_problem, unprepared_operands = problem.strip_weight_transform(operands)
        return lax_conv.run_lax(unprepared_problem, target, unprepared_operands)

    is_in_range = lhs_norm * rhs_norm < jnp.finfo(dtype).max / _OVERFLOW_MARGIN
    return lax.cond(is_in_range, run, run_lax, operands)


def compute_norm(operand: Array) -> Array:
    """Return the 2-norm of ``operand``. A weight transform stores it as its last array."""
    return jnp.linalg.vector_norm(operand)
