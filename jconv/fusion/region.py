"""The primitive that encloses a region of a program, in which lowering fuses operations.

It means the same as its parameter ``jaxpr``. Each transformation maps it to other regions, so that
the backward pass of a region is fused too, even under a ``jax.grad`` outside it.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
from jax.extend import core
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Primitive, Var

from jconv.core import jax_internals, target
from jconv.fusion import jaxprs, operations
from jconv.primitive import conv_p
from jconv.primitive.backward import backward_p

region_p = Primitive(jaxprs.REGION_NAME)
region_p.multiple_results = True
region_p.def_impl(lambda *arrays, jaxpr: core.jaxpr_as_fun(jaxpr)(*arrays))
region_p.def_effectful_abstract_eval(lambda *_, jaxpr: (jaxpr.out_avals, jaxpr.effects))

_CONVOLUTION_NAMES = (conv_p.name, backward_p.name, jaxprs.PLACEHOLDER_NAME)


def _generate_equations(jaxpr: Jaxpr) -> Iterator[JaxprEqn]:
    """The equations of ``jaxpr``, with those of its calls in their place."""
    for eqn in jaxpr.eqns:
        body = jaxprs.get_inlinable_body(eqn, inlines_custom_rules=True)
        yield from _generate_equations(body) if body else [eqn]


def _find_fusible_convolution(jaxpr: Jaxpr) -> JaxprEqn | None:
    """A convolution in ``jaxpr`` for which a region is likely to be worthwhile, and safe."""
    if target.guess_platform() != "cpu" or not jax_internals.has_only_collective_effects(jaxpr):
        return None
    eqns = list(_generate_equations(jaxpr))
    # A region would hide a named value from the policy of a `jax.checkpoint` around it.
    if any(eqn.primitive.name == "name" for eqn in eqns):
        return None
    if not any(map(operations.is_large_arithmetic, eqns)):
        return None
    convolutions = (eqn for eqn in eqns if eqn.primitive.name in _CONVOLUTION_NAMES)
    return next(
        (eqn for eqn in convolutions if any(map(operations.is_large, (*eqn.invars, *eqn.outvars)))),
        None,
    )


def enclose_in_regions(jaxpr: Jaxpr) -> Jaxpr:
    """``jaxpr`` as a region, as is each body of its control flow, where fusion is likely."""
    return _transform_jaxpr(jaxpr, True) or jaxpr


@jaxprs.cache_by_jaxpr
def _transform_jaxpr(jaxpr: Jaxpr, encloses_itself: bool) -> Jaxpr | None:
    """``jaxpr`` with its regions, or None if it has none, which a cache must not keep alive."""
    eqns = list(map(_enclose_bodies, jaxpr.eqns))
    result = jaxpr if all(map(operator.is_, eqns, jaxpr.eqns)) else jaxpr.replace(eqns=eqns)
    result = _enclose_jaxpr(result) if encloses_itself else result
    return None if result is jaxpr else result


def _enclose_bodies(eqn: JaxprEqn) -> JaxprEqn:
    """``eqn`` with regions in its jaxprs. A checkpoint policy must see each of their equations."""
    if eqn.primitive.name not in jax_internals.CONTROL_FLOW_PRIMITIVE_NAMES or eqn.params.get(
        "policy"
    ):
        return eqn
    is_inlined = jaxprs.get_inlinable_body(eqn, inlines_custom_rules=False) is not None
    params = dict(eqn.params)
    for name, value in eqn.params.items():
        bodies = value if type(value) is tuple else (value,)
        if all(isinstance(body, Jaxpr) for body in bodies):
            enclosed = tuple(_transform_jaxpr(body, not is_inlined) or body for body in bodies)
            if not all(map(operator.is_, enclosed, bodies)):
                params[name] = enclosed if type(value) is tuple else enclosed[0]
    return (
        eqn
        if all(map(operator.is_, params.values(), eqn.params.values()))
        else eqn.replace(params=params)
    )


def _enclose_jaxpr(jaxpr: Jaxpr) -> Jaxpr:
    """``jaxpr`` as one region, or unchanged if nothing in it is likely to be fused."""
    convolution = _find_fusible_convolution(jaxpr)
    if convolution is None:
        return jaxpr
    invars = [*jaxpr.constvars, *jaxpr.invars]
    # A result that is an input or a literal stays outside, where `jax.jit` forwards it.
    input_set = set(invars)
    computed = [
        var for var in dict.fromkeys(jaxprs.get_variables(jaxpr.outvars)) if var not in input_set
    ]
    body = jax_internals.make_jaxpr(jaxpr, invars, computed, jaxpr.eqns)
    results = {var: Var(var.aval) for var in computed}
    eqn = convolution.replace(
        primitive=region_p,
        invars=list(invars),
        outvars=list(results.values()),
        params={"jaxpr": body},
        effects=body.effects,
    )
    outvars = [
        atom if isinstance(atom, Literal) else results.get(atom, atom) for atom in jaxpr.outvars
    ]
    return jaxpr.replace(eqns=[eqn], outvars=outvars)


def bind_region(jaxpr: Jaxpr, arrays: Sequence[Any]) -> list[jax.Array]:
    """The results of ``jaxpr``, which may have constants, for ``arrays``."""
    body, constants = jaxprs.hoist_constants(jaxpr) if jaxpr.constvars else (jaxpr, [])
    return region_p.bind(*constants, *arrays, jaxpr=body)


def call_fused[T](function: Callable[[], T]) -> T:
    """``function()``, traced as one region. It must return a pytree of arrays."""
    jaxpr, result_types = jax.make_jaxpr(function, return_shape=True)()
    results = core.jaxpr_as_fun(enclose_in_regions(jaxpr))()
    return jax.tree.unflatten(jax.tree.structure(result_types), results)
