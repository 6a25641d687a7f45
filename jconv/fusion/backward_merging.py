"""Merges the separate passes of a layer's gradient into one backward pass.

A program that was differentiated before its convolutions were replaced has one equation for each.
"""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Sequence

import jax
from jax.extend.core import JaxprEqn

from jconv.core.backward import BackwardProblem, Gradients
from jconv.core.problem import Problem
from jconv.fusion import jaxprs, operations
from jconv.fusion.jaxprs import Atom
from jconv.primitive import conv_p
from jconv.primitive.backward import backward_p


def merge_backward_passes(eqns: Sequence[JaxprEqn]) -> list[JaxprEqn]:
    """``eqns``, with each filter gradient joined by the input and bias gradients of its ``dy``."""
    producers = {var: eqn for eqn in eqns for var in eqn.outvars}
    consumers: dict[Atom, list[JaxprEqn]] = collections.defaultdict(list)
    for eqn in eqns:
        for var in jaxprs.get_variables(eqn.invars):
            consumers[var].append(eqn)

    replacements: dict[int, JaxprEqn | None] = {}
    for eqn in eqns:
        if not (_is_plain_pass(eqn) and eqn.params["problem"].conv_kind == "filter_grad"):
            continue
        for is_transposed in (False, True):
            layer_input, output_grad = eqn.invars[:: -1 if is_transposed else 1]
            candidates = [each for each in consumers[output_grad] if id(each) not in replacements]
            match = _match_gradients(eqn, is_transposed, output_grad, candidates)
            merged_eqns = jax.tree.leaves(match, is_leaf=lambda each: isinstance(each, JaxprEqn))
            if len(merged_eqns) > 1 and not _has_dependency(merged_eqns, producers):
                merged = _make_backward_equation(match, is_transposed, layer_input, output_grad)
                replacements |= dict.fromkeys(map(id, merged_eqns)) | {id(eqn): merged}
                producers |= dict.fromkeys(merged.outvars, merged)
                break
    kept = [each for eqn in eqns if (each := replacements.get(id(eqn), eqn))]
    return jaxprs.sort_topologically(kept)


def _is_plain_pass(eqn: JaxprEqn) -> bool:
    """Whether ``eqn`` is a pass of two variables without any fused operation."""
    if eqn.primitive is not conv_p or len(jaxprs.get_variables(eqn.invars)) != len(eqn.invars):
        return False
    problem: Problem = eqn.params["problem"]
    is_plain = problem == problem.strip_epilogue() and not problem.is_segmented
    return is_plain and problem.dtype == problem.out_dtype


def _get_layer_key(eqn: JaxprEqn) -> tuple[object, ...]:
    """What the passes of one layer have in common, and then the kind of the pass ``eqn``.

    They may disagree on the weights' order in memory, which is only a hint.
    """
    problem: Problem = eqn.params["problem"]
    is_channels_first = bool(problem.memory_layout and problem.memory_layout.channels_first)
    layer = dataclasses.replace(problem, conv_kind="forward", memory_layout=None)
    return layer, is_channels_first, eqn.params["implementation"], problem.conv_kind


def _match_gradients(
    filter_eqn: JaxprEqn, is_transposed: bool, output_grad: Atom, candidates: Sequence[JaxprEqn]
) -> Gradients:
    """The equation for each gradient of the layer: ``filter_eqn``, and any among ``candidates``."""
    conv_kind = "forward" if is_transposed else "input_grad"
    input_key = (*_get_layer_key(filter_eqn)[:-1], conv_kind)
    position_axes = tuple(range(output_grad.aval.ndim - 1))
    input_eqn = bias_eqn = None
    for eqn in candidates:
        if (
            _is_plain_pass(eqn)
            and _get_layer_key(eqn) == input_key
            and eqn.invars[0] is output_grad
        ):
            input_eqn = eqn
        elif operations.is_sum(eqn) and tuple(eqn.params["axes"]) == position_axes:
            bias_eqn = eqn
    # The input of an ordinary layer may have such a sum too, which is no reason to transpose it.
    return Gradients(input_eqn, filter_eqn, bias_eqn if input_eqn or not is_transposed else None)


def _has_dependency(eqns: Sequence[JaxprEqn], producers: dict[Atom, JaxprEqn]) -> bool:
    """Whether one of ``eqns`` needs the result of another."""
    targets, visited = set(map(id, eqns)), set()
    pending = [var for eqn in eqns for var in eqn.invars]
    while pending:
        producer = producers.get(pending.pop())
        if producer is None or id(producer) in visited:
            continue
        if id(producer) in targets:
            return True
        visited.add(id(producer))
        pending += jaxprs.get_variables(producer.invars)
    return False


def _make_backward_equation(
    eqns: Gradients, is_transposed: bool, layer_input: Atom, output_grad: Atom
) -> JaxprEqn:
    conv_kind = "input_grad" if is_transposed else "forward"
    layer = dataclasses.replace(eqns.weights.params["problem"], conv_kind=conv_kind)
    problem = BackwardProblem(layer, None, Gradients(*(eqn is not None for eqn in eqns)))
    weights = [eqns.input.invars[1]] if eqns.input else []
    return eqns.weights.replace(
        primitive=backward_p,
        invars=[layer_input, *weights, output_grad],
        outvars=[eqn.outvars[0] for eqn in eqns if eqn],
        params=eqns.weights.params | {"problem": problem},
    )
