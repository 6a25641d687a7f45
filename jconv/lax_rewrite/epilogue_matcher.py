"""Matches the bias and the activation that follow a convolution in a jaxpr."""

from __future__ import annotations

import collections
import functools
import itertools
import math
from collections.abc import Hashable, Iterable, Iterator
from typing import NamedTuple

import jax
import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn, Literal

from jconv.core import activations, dtypes, jax_internals
from jconv.core.activations import Activation
from jconv.core.arguments import Shape
from jconv.lax_rewrite.scopes import Atom

# An elementwise expression in one input: _INPUT, a number, or an operation and its operands.
type Expression = Hashable

_INPUT = "input"
_MAX_ACTIVATION_EQUATIONS = 12
_VALUE_PRESERVING_PRIMITIVES = ("broadcast_in_dim", "convert_element_type", "pvary")


class EpilogueMatch(NamedTuple):
    """The equations after a convolution that can be fused with it."""

    outvar: Atom  # that the last of them defines
    equation_indices: tuple[int, ...] = ()
    bias: Atom | None = None
    activation: Activation | None = None


class Dataflow:
    """The producer and the consumers of each variable of a jaxpr."""

    def __init__(self, jaxpr: Jaxpr) -> None:
        self._eqns = jaxpr.eqns
        self._producers = {var: eqn for eqn in self._eqns for var in eqn.outvars}
        # Equation indices, where len(eqns) stands for a use that no epilogue may hide.
        self._consumers: dict[Atom, list[int]] = collections.defaultdict(list)
        for index, atoms in enumerate([*(eqn.invars for eqn in self._eqns), jaxpr.outvars]):
            self._add_consumer(atoms, index)

    def _add_consumer(self, atoms: Iterable[Atom], index: int) -> None:
        for atom in atoms:
            if not isinstance(atom, Literal):
                self._consumers[atom].append(index)

    def get_producer(self, atom: Atom, primitive_name: str) -> JaxprEqn | None:
        """The equation that defines ``atom``, if its primitive is ``primitive_name``."""
        eqn = None if isinstance(atom, Literal) else self._producers.get(atom)
        return eqn if eqn and eqn.primitive.name == primitive_name else None

    def mark_fused(self, indices: Iterable[int]) -> None:
        """Keeps these equations out of any other epilogue, as in a sum of two convolutions."""
        for index in indices:
            self._add_consumer(self._eqns[index].invars, len(self._eqns))

    def match_epilogue(self, outvar: Atom, channel_axis: int) -> EpilogueMatch:
        """All that can be fused after ``outvar``, which has its channels on ``channel_axis``."""
        # Reshapes are fused only if a bias or an activation follows them.
        match = candidate = EpilogueMatch(outvar)
        if not dtypes.is_floating(outvar.aval.dtype):
            return match
        channel_key = _get_axis_key(outvar.aval.shape, channel_axis)
        while (index := self._get_only_consumer(candidate.outvar)) is not None:
            eqn, indices = self._eqns[index], (*candidate.equation_indices, index)
            name = eqn.primitive.name
            if name == "squeeze" or (name == "reshape" and eqn.params["dimensions"] is None):
                candidate = candidate._replace(outvar=eqn.outvars[0], equation_indices=indices)
            elif (
                name == "add"
                and not match.bias
                and (bias := _match_bias(eqn, candidate.outvar, channel_key))
            ):
                match = candidate = EpilogueMatch(eqn.outvars[0], indices, bias)
            else:
                break
        return self._match_activation(candidate) or match

    def generate_consumer_chain(self, var: Atom, max_length: int) -> Iterator[int]:
        """Yields the indices of the equations after ``var`` that pass on one value each."""
        for _ in range(max_length):
            index = self._get_only_consumer(var)
            if index is None or len(self._eqns[index].outvars) != 1 or self._eqns[index].effects:
                return
            yield index
            var = self._eqns[index].outvars[0]

    def _get_only_consumer(self, var: Atom) -> int | None:
        consumers = self._consumers[var]
        return consumers[0] if len(consumers) == 1 and consumers[0] < len(self._eqns) else None

    def _match_activation(self, prefix: EpilogueMatch) -> EpilogueMatch | None:
        """``prefix`` and the longest activation of its result that hides no used value."""
        preactivation = prefix.outvar
        start = min(self._consumers[preactivation], default=len(self._eqns))
        expressions: dict[Atom, Expression] = {preactivation: _INPUT}
        indices: list[int] = []
        match = None
        for index, eqn in enumerate(self._eqns[start : start + _MAX_ACTIVATION_EQUATIONS], start):
            if (expression := _get_equation_expression(eqn, expressions)) is None:
                break
            indices.append(index)
            consumers = {consumer for var in expressions for consumer in self._consumers[var]}
            outvar: Atom = eqn.outvars[0]
            expressions[outvar] = expression
            is_fusible = outvar.aval == preactivation.aval and consumers <= set(indices)
            if is_fusible and (activation := _identify_activation(expression, outvar.aval.dtype)):
                all_indices = (*prefix.equation_indices, *indices)
                match = EpilogueMatch(outvar, all_indices, prefix.bias, activation)
        return match


def _get_axis_key(shape: Shape, axis: int) -> tuple[int, int]:
    """The size and the stride of ``axis``, which identify it across reshapes."""
    return shape[axis], math.prod(shape[axis + 1 :])


def _match_bias(add: JaxprEqn, var: Atom, channel_key: tuple[int, int]) -> Atom | None:
    """The operand of ``add`` beside ``var``, if it has one value for each channel."""
    other: Atom = add.invars[add.invars[0] is var]
    channel_count = channel_key[0]
    if add.outvars[0].aval != var.aval or other.aval.size != channel_count:
        return None
    axes = (axis for axis, size in enumerate(other.aval.shape) if size == channel_count)
    return (
        other if any(_get_axis_key(var.aval.shape, axis) == channel_key for axis in axes) else None
    )


def _get_equation_expression(eqn: JaxprEqn, expressions: dict[Atom, Expression]) -> Expression:
    """The expression of the one result of ``eqn``, or None unless its operands have one."""
    operands = [_get_atom_expression(atom, expressions) for atom in eqn.invars]
    name = eqn.primitive.name
    if None in operands or len(eqn.outvars) != 1 or eqn.effects:
        return None
    if body := jax_internals.get_called_jaxpr(eqn):
        expression = _get_jaxpr_expression(body, operands)
        # With a custom rule, the same values may have another gradient than jax.nn's.
        return (
            expression if name == "jit" else (jax_internals.get_source_location(body), expression)
        )
    if name == "reshard":  # jnp adds it under a mesh, but cached expressions must not depend on one
        return operands[0]
    if name in _VALUE_PRESERVING_PRIMITIVES and isinstance(operands[0], float):
        return operands[0]
    return name, eqn.params.get("y"), *operands  # y is the exponent of integer_pow


def _get_atom_expression(atom: Atom, expressions: dict[Atom, Expression]) -> Expression:
    if not isinstance(atom, Literal):
        return expressions.get(atom)
    value = np.asarray(atom.val)
    return float(value) if value.ndim == 0 and value.dtype.kind != "c" else None


def _get_jaxpr_expression(jaxpr: Jaxpr, operands: list[Expression]) -> Expression:
    """The expression of the first result of ``jaxpr``, or None if it has none."""
    if len(jaxpr.eqns) > _MAX_ACTIVATION_EQUATIONS:
        return None
    expressions: dict[Atom, Expression] = dict(zip(jaxpr.invars, operands))
    for eqn in jaxpr.eqns:
        expressions |= dict.fromkeys(eqn.outvars, _get_equation_expression(eqn, expressions))
    return _get_atom_expression(jaxpr.outvars[0], expressions)


def _collect_constants(expression: Expression) -> set[float]:
    if isinstance(expression, tuple):
        return set(itertools.chain(*map(_collect_constants, expression)))
    return {expression} if isinstance(expression, float) and math.isfinite(expression) else set()


@functools.lru_cache(maxsize=256)
def _identify_activation(expression: Expression, dtype: np.dtype) -> Activation | None:
    """The activation whose function in ``jax.nn`` has this ``expression``."""
    for name in activations.NAMES:
        if hasattr(jax.nn, name) and expression == _trace_activation(name, (), dtype):
            return Activation(name)
    for name, alpha in itertools.product(("leaky_relu", "elu"), _collect_constants(expression)):
        if expression == _trace_activation(name, (alpha,), dtype):
            return Activation(name, alpha=alpha)
    return None


@functools.lru_cache(maxsize=256)
def _trace_activation(name: str, constants: tuple[float, ...], dtype: np.dtype) -> Expression:
    """The expression of the function ``name`` of ``jax.nn``."""
    trace = jax.make_jaxpr(lambda value: getattr(jax.nn, name)(value, *constants))
    return _get_jaxpr_expression(trace(jax.ShapeDtypeStruct((2,), dtype)).jaxpr, [_INPUT])
