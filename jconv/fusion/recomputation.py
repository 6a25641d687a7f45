"""Which values a region's backward pass gets from the forward pass, and which it recomputes."""

from __future__ import annotations

from collections.abc import Sequence

from jax.extend.core import JaxprEqn

from jconv.fusion import jaxprs, operations
from jconv.fusion.jaxprs import Atom


def _is_recomputable(eqn: JaxprEqn) -> bool:
    """Whether ``eqn`` is elementwise, or a call of a function that is."""
    if body := jaxprs.get_inlinable_body(eqn, inlines_custom_rules=True):
        return all(map(_is_recomputable, body.eqns))
    return operations.is_elementwise(eqn)


def choose_saved_values(
    primal_eqns: Sequence[JaxprEqn], linear_eqns: Sequence[JaxprEqn]
) -> tuple[list[JaxprEqn], list[Atom]]:
    """The ``primal_eqns`` that ``linear_eqns`` repeat, and the values that they are given.

    A large array is recomputed if it is an elementwise function of at most one other, such as a
    normalized activation of a convolution's output. A kernel then computes it as it loads that one.
    """
    producers = {var: eqn for eqn in primal_eqns for var in eqn.outvars}
    sources: dict[Atom, set[Atom]] = {}  # of each array that is recomputed
    for eqn in primal_eqns:
        result: Atom = eqn.outvars[0] if len(eqn.outvars) == 1 else None
        if result is not None and operations.is_large(result) and _is_recomputable(eqn):
            operands = [
                var for var in jaxprs.get_variables(eqn.invars) if var.aval.size == result.aval.size
            ]
            result_sources = set().union(*(sources.get(var, {var}) for var in operands))
            if len(result_sources) <= 1:
                sources[result] = result_sources

    needed: dict[Atom, None] = {}
    pending = [var for eqn in linear_eqns for var in jaxprs.get_variables(eqn.invars)]
    while pending:
        var = pending.pop()
        if var in producers and var not in needed:
            needed[var] = None
            pending += jaxprs.get_variables(producers[var].invars) if var in sources else []
    recomputed_eqns = [
        eqn for eqn in primal_eqns if any(var in sources and var in needed for var in eqn.outvars)
    ]
    return recomputed_eqns, [var for var in needed if var not in sources]
