"""JAX's transformations of a region, each of which gives regions again."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
from jax import Array
from jax.experimental import jet
from jax.extend import core
from jax.extend.core import Jaxpr, JaxprEqn, Literal
from jax.interpreters import ad, batching, partial_eval

from jconv.core import jax_internals
from jconv.fusion import jaxprs, recomputation
from jconv.fusion.region import bind_region, region_p
from jconv.primitive import composite


class _Linearization(NamedTuple):
    """A region's derivative.

    Attributes:
        forward: From ``constants`` and the primals to the results, and then the saved values.
        linear: From ``constants``, the primals, the saved values and the nonzero tangents to the
            nonzero tangents of the results.
    """

    constants: list[Any]
    forward: Jaxpr
    linear: Jaxpr
    has_result_tangent: list[bool]


@jaxprs.cache_by_jaxpr
def _linearize_jaxpr(jaxpr: Jaxpr, has_tangent: tuple[bool, ...]) -> _Linearization:
    indices = list(itertools.compress(range(len(has_tangent)), has_tangent))
    primal_count, result_count = len(jaxpr.invars), len(jaxpr.outvars)

    def run_jvp(*arrays: Array) -> list[Array]:
        primals, tangents = arrays[:primal_count], arrays[primal_count:]
        function = composite.bind_constants(core.jaxpr_as_fun(jaxpr), primals, {})
        results, apply_linear = jax.linearize(function, {i: primals[i] for i in indices})
        return [*results, *apply_linear(dict(zip(indices, tangents)))]

    tangent_avals = [jaxpr.in_avals[index].to_tangent_aval() for index in indices]
    traced = jaxprs.trace_flat_function(run_jvp, [*jaxpr.in_avals, *tangent_avals])
    traced, constants = jaxprs.hoist_constants(traced)
    traced = jaxprs.inline_calls(traced, inlines_custom_rules=False)

    primal_vars, tangent_vars = traced.invars[: -len(indices)], traced.invars[-len(indices) :]
    linear_vars, primal_eqns, linear_eqns = set(tangent_vars), [], []
    for eqn in traced.eqns:
        if linear_vars.isdisjoint(jaxprs.get_variables(eqn.invars)):
            primal_eqns.append(eqn)
        else:
            linear_eqns.append(eqn)
            linear_vars.update(eqn.outvars)
    result_vars, result_tangents = traced.outvars[:result_count], traced.outvars[result_count:]
    has_result_tangent = [
        not isinstance(atom, Literal) and atom in linear_vars for atom in result_tangents
    ]

    recomputed_eqns, saved_vars = recomputation.choose_saved_values(primal_eqns, linear_eqns)
    forward = jax_internals.make_jaxpr(jaxpr, primal_vars, [*result_vars, *saved_vars], primal_eqns)
    linear = jax_internals.make_jaxpr(
        jaxpr,
        [*primal_vars, *saved_vars, *tangent_vars],
        list(itertools.compress(result_tangents, has_result_tangent)),
        [*recomputed_eqns, *linear_eqns],
    )
    return _Linearization(constants, forward, linear, has_result_tangent)


def _differentiate_region(
    primals: Sequence[Array], tangents: Sequence[Any], *, jaxpr: Jaxpr
) -> tuple[list[Array], list[Any]]:
    has_tangent = tuple(not isinstance(tangent, ad.Zero) for tangent in tangents)
    constants, forward, linear, has_result_tangent = _linearize_jaxpr(jaxpr, has_tangent)
    outputs = bind_region(forward, [*constants, *primals])
    results, saved = outputs[: len(jaxpr.outvars)], outputs[len(jaxpr.outvars) :]
    operands = [*constants, *primals, *saved, *itertools.compress(tangents, has_tangent)]
    # An unused operand would be kept alive as a residual.
    linear, is_used = partial_eval.dce_jaxpr(linear, [True] * len(linear.outvars))
    nonzero_tangents = iter(bind_region(linear, list(itertools.compress(operands, is_used))))
    return results, [
        next(nonzero_tangents) if is_nonzero else ad.Zero(aval.to_tangent_aval())
        for is_nonzero, aval in zip(has_result_tangent, jaxpr.out_avals)
    ]


@jaxprs.cache_by_jaxpr
def _transpose_jaxpr(
    jaxpr: Jaxpr, is_linear: tuple[bool, ...], has_cotangent: tuple[bool, ...]
) -> Jaxpr:
    """From the known operands and the nonzero cotangents to the linear operands' gradients."""
    known_indices = [index for index, flag in enumerate(is_linear) if not flag]
    linear_avals = {index: jaxpr.in_avals[index] for index, flag in enumerate(is_linear) if flag}

    def run_transposed(*arrays: Array) -> list[Array]:
        known = dict(zip(known_indices, arrays))

        def run_linear(linear: dict[int, Array]) -> list[Array]:
            operands = known | linear
            results = core.jaxpr_as_fun(jaxpr)(*(operands[index] for index in range(len(operands))))
            return list(itertools.compress(results, has_cotangent))

        (gradients,) = jax.linear_transpose(run_linear, linear_avals)(list(arrays[len(known) :]))
        return list(gradients.values())

    known_avals = [jaxpr.in_avals[index] for index in known_indices]
    cotangent_avals = [
        aval.to_ct_aval() for aval in itertools.compress(jaxpr.out_avals, has_cotangent)
    ]
    return jaxprs.trace_flat_function(run_transposed, [*known_avals, *cotangent_avals])


def _transpose_region(
    cotangents: Sequence[Any], *operands: Any, jaxpr: Jaxpr
) -> list[Array | None]:
    is_linear = tuple(map(ad.is_undefined_primal, operands))
    has_cotangent = tuple(not isinstance(cotangent, ad.Zero) for cotangent in cotangents)
    if not any(has_cotangent):
        return [None] * len(operands)
    known = [operand for operand, flag in zip(operands, is_linear) if not flag]
    transposed = _transpose_jaxpr(jaxpr, is_linear, has_cotangent)
    gradients = iter(
        bind_region(transposed, [*known, *itertools.compress(cotangents, has_cotangent)])
    )
    return [next(gradients) if flag else None for flag in is_linear]


def _batch_region(
    axis_data: Any, arrays: Sequence[Array], axes: Sequence[int | None], *, jaxpr: Jaxpr
) -> tuple[list[Array], Sequence[int | None]]:
    batched, result_axes = jax_internals.batch_jaxpr(jaxpr, axis_data, axes)
    return bind_region(batched, arrays), result_axes


def _remove_unused_results(
    is_used: Sequence[bool], eqn: JaxprEqn
) -> tuple[list[bool], JaxprEqn | None]:
    if not any(is_used):
        return [False] * len(eqn.invars), None
    body, is_operand_used = partial_eval.dce_jaxpr(eqn.params["jaxpr"], list(is_used))
    return is_operand_used, eqn.replace(
        invars=list(itertools.compress(eqn.invars, is_operand_used)),
        outvars=list(itertools.compress(eqn.outvars, is_used)),
        params={"jaxpr": body},
        effects=body.effects,
    )


ad.primitive_jvps[region_p] = _differentiate_region
ad.primitive_transposes[region_p] = _transpose_region
batching.fancy_primitive_batchers[region_p] = _batch_region
jet.jet_rules[region_p] = functools.partial(composite.propagate_series, region_p.impl)
jax_internals.register_dce_rule(region_p, _remove_unused_results)
jax_internals.register_checkify_call(region_p)
