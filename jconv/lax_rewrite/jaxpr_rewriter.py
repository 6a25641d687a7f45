"""Replacing the lax convolutions of a jaxpr, and of every jaxpr and rule inside it."""

from __future__ import annotations

import dataclasses
import functools
import weakref
from collections.abc import Callable
from typing import Any

import jax
from jax.extend import core
from jax.extend.core.primitives import conv_general_dilated_p, remat_p

from jconv import fusion
from jconv.core import jax_internals, pytrees
from jconv.lax_rewrite import (
    epilogue_matcher,
    input_matcher,
    lax_to_problem,
    patch_matcher,
    placeholder,
)
from jconv.lax_rewrite.lax_to_problem import LaxConv
from jconv.lax_rewrite.scopes import Scope
from jconv.primitive import conv_p


class Rewriter:
    """Replaces lax convolutions with jconv's, which get ``fast_math`` and ``implementation``."""

    def __init__(self, fast_math: bool, implementation: str | None) -> None:
        self._fast_math, self._implementation = fast_math, implementation
        # JAX's caches know a jaxpr by its identity. None stands for one that needs no change.
        self._rewritten: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()
        self._rule_wrappers: dict[str, Callable[..., Any]] = {
            **dict.fromkeys(jax_internals.LAZY_JAXPR_PARAMS, self._rewrite_lazy_jaxpr),
            jax_internals.BACKWARD_RULE_PARAM: self.call_function,
        }

    def call_function(self, fn: Callable[..., Any], *args: Any) -> Any:
        """``fn(*args)`` with jconv's convolutions. It is traced anew; no value need be an array."""
        traced = jax.make_jaxpr(lambda: pytrees.partition_arrays(fn(*args)), return_shape=True)
        jaxpr, (_, rest) = traced()
        return rest.combine_arrays(self.evaluate_jaxpr(jaxpr))

    def evaluate_jaxpr(self, jaxpr: core.Jaxpr, *arrays: Any) -> list[jax.Array]:
        return core.jaxpr_as_fun(fusion.enclose_in_regions(self._rewrite_value(jaxpr)))(*arrays)

    def _rewrite_value(self, value: Any) -> Any:
        """A parameter with its jaxprs rewritten, or the same object if nothing changes."""
        if isinstance(value, tuple):
            entries = [self._rewrite_value(entry) for entry in value]
            if all(new is old for new, old in zip(entries, value)):
                return value
            return type(value)(*entries) if hasattr(value, "_fields") else tuple(entries)
        if not isinstance(value, core.Jaxpr):
            return value
        if value not in self._rewritten:
            self._rewritten[value] = self._rewrite_jaxpr(value)
        return self._rewritten[value] or value

    def _rewrite_jaxpr(self, jaxpr: core.Jaxpr) -> core.Jaxpr | None:
        """The rewritten jaxpr, or None if it has no lax convolution."""
        eqns: dict[int, core.JaxprEqn] = dict(enumerate(jaxpr.eqns))
        get_dataflow = functools.cache(lambda: epilogue_matcher.Dataflow(jaxpr))
        get_scope = functools.cache(lambda: Scope(jaxpr))
        for index, eqn in enumerate(jaxpr.eqns):
            if eqn.primitive is conv_general_dilated_p and lax_to_problem.is_translatable(eqn):
                conv = LaxConv.from_equation(eqn, self._fast_math, self._implementation)
                fused_indices, replacement = _fuse_neighbors(eqn, conv, get_dataflow(), get_scope())
                get_dataflow().mark_fused(fused_indices)
                for removed_index in (index, *fused_indices):
                    del eqns[removed_index]
                eqns[max((index, *fused_indices))] = replacement  # by then the bias exists
            elif (
                eqns.get(index) is eqn
                and eqn.primitive.name not in jax_internals.KERNEL_PRIMITIVE_NAMES
            ):
                eqns[index] = self._rewrite_params(eqn)
        is_unchanged = all(eqns.get(index) is eqn for index, eqn in enumerate(jaxpr.eqns))
        return None if is_unchanged else jaxpr.replace(eqns=[eqns[i] for i in sorted(eqns)])

    def _rewrite_params(self, eqn: core.JaxprEqn) -> core.JaxprEqn:
        params = {name: self._rewrite_value(value) for name, value in eqn.params.items()}
        for name in params.keys() & self._rule_wrappers.keys():
            params[name] = jax_internals.wrap_rule(params[name], self._rule_wrappers[name])
        if all(params[name] is value for name, value in eqn.params.items()):
            return eqn
        if eqn.primitive is remat_p and params["policy"]:
            params["policy"] = _CheckpointPolicy(params["policy"])
        return eqn.replace(params=params)

    def _rewrite_lazy_jaxpr(self, thunk: Callable[..., Any], *args: Any) -> tuple[Any, ...]:
        jaxpr, *rest = thunk(*args)
        return self._rewrite_value(jaxpr), *rest


@functools.cache
def get_rewriter(fast_math: bool, implementation: str | None = None) -> Rewriter:
    """The one rewriter for these options, whose cache all accelerated functions share."""
    return Rewriter(fast_math, implementation)


def _fuse_neighbors(
    eqn: core.JaxprEqn, conv: LaxConv, dataflow: epilogue_matcher.Dataflow, scope: Scope
) -> tuple[tuple[int, ...], core.JaxprEqn]:
    """The indices of the later equations that fuse with ``eqn``, and the one that replaces all.

    Earlier equations that it absorbs stay in the jaxpr, as dead code unless they have another use.
    """
    (_, rhs), (outvar,) = eqn.invars, eqn.outvars
    if patches := patch_matcher.match_patches(eqn, conv, scope):
        return (), placeholder.make_equation(eqn, patches, eqn.invars, outvar)
    conv, lhs = input_matcher.match_input(eqn, conv, scope)
    if conv.is_filter_grad:
        return (), placeholder.make_equation(eqn, conv, (lhs, rhs), outvar)
    reversal = dataflow.get_producer(rhs, "rev")  # which an input gradient has
    if reversal and set(reversal.params["dimensions"]) == set(conv.dimension_numbers.rhs_spec[2:]):
        conv, (rhs,) = dataclasses.replace(conv, has_flipped_rhs=True), reversal.invars
    is_input_unchanged = lhs is eqn.invars[0]
    if is_input_unchanged and (
        sums := input_matcher.match_summed_output(eqn, conv, scope, dataflow)
    ):
        conv, indices, outvar = sums
        return indices, placeholder.make_equation(eqn, conv, (lhs, rhs), outvar)
    match = dataflow.match_epilogue(outvar, conv.dimension_numbers.out_spec[1])
    conv = dataclasses.replace(conv, activation=match.activation)
    operands = (lhs, rhs, match.bias) if match.bias else (lhs, rhs)
    return match.equation_indices, placeholder.make_equation(eqn, conv, operands, match.outvar)


@dataclasses.dataclass(frozen=True)
class _CheckpointPolicy:
    """A checkpoint ``policy`` that treats jconv's convolutions as it did lax's."""

    policy: Callable[..., Any]

    def __call__(self, primitive: core.Primitive, *avals: Any, **params: Any) -> Any:
        decision = self.policy(primitive, *avals, **params)
        if primitive is not conv_p or decision is True:
            return decision
        return self.policy(conv_general_dilated_p, *avals[:2])
