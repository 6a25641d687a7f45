"""Dead code elimination: a primitive stops computing the results that nothing uses.

JAX's default rule would keep an unused equation for the effects of an interpreted kernel.
"""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Sequence

import jax
from jax.extend.core import JaxprEqn

from jconv.core import jax_internals
from jconv.core.backward import BackwardProblem, Gradients
from jconv.core.epilogue import compute_bias_grad
from jconv.core.problem import Problem
from jconv.primitive.backward import backward_p, tangent_p
from jconv.primitive.definition import conv_p

type _DceResult = tuple[list[bool], JaxprEqn | None]  # the operands that are used, the new equation


def _remove_if_unused(is_used: Sequence[bool], eqn: JaxprEqn) -> _DceResult:
    return [any(is_used)] * len(eqn.invars), eqn if any(is_used) else None


def _remove_unused_outputs(is_used: Sequence[bool], eqn: JaxprEqn) -> _DceResult:
    if all(is_used) or not any(is_used):
        return _remove_if_unused(is_used, eqn)
    problem: Problem = eqn.params["problem"]
    used_outputs = problem.unflatten_outputs(is_used)
    outvars = list(itertools.compress(eqn.outvars, is_used))
    if used_outputs.result:
        problem = dataclasses.replace(problem, returns_preactivation=False, returns_bias_grad=False)
    elif used_outputs.preactivation:
        problem = dataclasses.replace(problem, returns_preactivation=False, activation=None)
    else:  # only the bias gradient, which is a sum of dy
        dy_index = problem.unflatten_operands(range(len(eqn.invars))).rhs
        dy = eqn.invars[dy_index]
        with jax_internals.enter_equation_context(eqn):
            (sum_eqn,) = jax.make_jaxpr(jax.jit(compute_bias_grad))(dy.aval).eqns
        is_operand_used = [index == dy_index for index in range(len(eqn.invars))]
        return is_operand_used, sum_eqn.replace(invars=[dy], outvars=outvars)
    params = {**eqn.params, "problem": problem}
    return [True] * len(eqn.invars), eqn.replace(params=params, outvars=outvars)


def _remove_unused_gradients(is_used: Sequence[bool], eqn: JaxprEqn) -> _DceResult:
    if not any(is_used):
        return _remove_if_unused(is_used, eqn)
    problem: BackwardProblem = eqn.params["problem"]
    required = Gradients(*map(bool, problem.unflatten_gradients(is_used)))
    reduced = dataclasses.replace(problem, required=required)
    saved_indices, linear_indices = problem.split_saved_values(range(len(eqn.invars)))
    used_indices = jax.tree.leaves((reduced.select_saved_values(saved_indices), linear_indices))
    return [index in used_indices for index in range(len(eqn.invars))], eqn.replace(
        params={**eqn.params, "problem": reduced},
        invars=[eqn.invars[index] for index in used_indices],
        outvars=list(itertools.compress(eqn.outvars, is_used)),
    )


jax_internals.register_dce_rule(conv_p, _remove_unused_outputs)
jax_internals.register_dce_rule(backward_p, _remove_unused_gradients)
jax_internals.register_dce_rule(tangent_p, _remove_if_unused)
