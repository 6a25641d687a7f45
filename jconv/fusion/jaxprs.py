"""Operations on whole jaxprs."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

import jax
from jax.extend import core
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Var
from jax.interpreters import partial_eval

from jconv.core import jax_internals

REGION_NAME = "jconv_region"
PLACEHOLDER_NAME = "jconv_for_lax"  # of the primitive that `lax_rewrite` leaves in a jaxpr

type Atom = Any  # a variable or a literal, whose abstract value has a shape and a dtype


def get_variables(atoms: Iterable[Atom]) -> list[Atom]:
    """``atoms`` without the literals, which cannot be hashed."""
    return [atom for atom in atoms if not isinstance(atom, Literal)]


def cache_by_jaxpr[T](function: Callable[..., T]) -> Callable[..., T]:
    """Caches ``function(jaxpr, *hashables)``, since JAX's own caches know a jaxpr by identity."""
    results: weakref.WeakKeyDictionary[Jaxpr, dict[Hashable, T]] = weakref.WeakKeyDictionary()

    @functools.wraps(function)
    def get_result(jaxpr: Jaxpr, *args: Hashable) -> T:
        cached = results.setdefault(jaxpr, {})
        if args not in cached:
            cached[args] = function(jaxpr, *args)
        return cached[args]

    return get_result


def trace_flat_function(function: Callable[..., Sequence[Any]], avals: Sequence[Any]) -> Jaxpr:
    return jax.make_jaxpr(function)(*avals)


def expand_placeholders(jaxpr: Jaxpr) -> Jaxpr:
    """``jaxpr``, which has no constants, with jconv's primitives in place of its placeholders."""
    inlined = inline_calls(jaxpr, inlines_custom_rules=True)
    if all(eqn.primitive.name != PLACEHOLDER_NAME for eqn in inlined.eqns):
        return inlined
    return trace_flat_function(core.jaxpr_as_fun(inlined), inlined.in_avals)


def hoist_constants(jaxpr: Jaxpr) -> tuple[Jaxpr, list[Any]]:
    """``jaxpr`` with its constants as its first inputs, and those constants."""
    invars = [*jaxpr.constvars, *jaxpr.invars]
    return jax_internals.make_jaxpr(jaxpr, invars, jaxpr.outvars, jaxpr.eqns), list(jaxpr.consts)


def remove_dead_code(jaxpr: Jaxpr) -> Jaxpr:
    """``jaxpr``, which has no constants, without the equations that no result needs."""
    return partial_eval.dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars), instantiate=True)[0]


def get_inlinable_body(eqn: JaxprEqn, inlines_custom_rules: bool) -> Jaxpr | None:
    """The jaxpr that ``eqn`` only calls. Inlining a ``custom_jvp`` loses its derivative rule."""
    if eqn.primitive.name == REGION_NAME:
        return eqn.params["jaxpr"]
    is_custom_call = inlines_custom_rules and eqn.primitive.name == "custom_jvp_call"
    if not (is_custom_call or jax_internals.is_plain_jit(eqn)):
        return None
    body = jax_internals.get_called_jaxpr(eqn)
    return None if body is None or body.constvars else body


def inline_calls(jaxpr: Jaxpr, inlines_custom_rules: bool) -> Jaxpr:
    """``jaxpr``, which has no constants, with the bodies of its calls in their place."""
    eqns: list[JaxprEqn] = []

    def append_body(body: Jaxpr, arguments: Sequence[Atom]) -> list[Atom]:
        substitutions = dict(zip(body.invars, arguments))

        def substitute(atoms: Sequence[Atom]) -> list[Atom]:
            return [atom if isinstance(atom, Literal) else substitutions[atom] for atom in atoms]

        for eqn in body.eqns:
            if inner_body := get_inlinable_body(eqn, inlines_custom_rules):
                results = append_body(inner_body, substitute(eqn.invars))
            else:
                results = [Var(var.aval) for var in eqn.outvars]  # a body may be inlined twice
                eqns.append(eqn.replace(invars=substitute(eqn.invars), outvars=results))
            substitutions.update(zip(eqn.outvars, results))
        return substitute(body.outvars)

    outvars = append_body(jaxpr, jaxpr.invars)
    return jax_internals.make_jaxpr(jaxpr, jaxpr.invars, outvars, eqns)


def sort_topologically(eqns: Sequence[JaxprEqn]) -> list[JaxprEqn]:
    """``eqns`` in their order, but for producers that are moved before their first consumer."""
    producers = {var: eqn for eqn in eqns for var in eqn.outvars}
    ordered: dict[int, JaxprEqn] = {}
    for root in eqns:
        stack = [root]
        while stack:
            pending = (producers.get(var) for var in get_variables(stack[-1].invars))
            producer = next((each for each in pending if each and id(each) not in ordered), None)
            if producer:
                stack.append(producer)
                assert len(stack) <= len(eqns), "the equations depend on each other in a cycle"
            else:
                eqn = stack.pop()
                ordered.setdefault(id(eqn), eqn)
    return list(ordered.values())
