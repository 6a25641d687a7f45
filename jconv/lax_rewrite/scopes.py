"""Following values across the ``jit`` calls of a jaxpr, and evaluating those that are constant."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, cast

import numpy as np
from jax.core import ShapedArray
from jax.extend.core import Jaxpr, JaxprEqn, Literal

from jconv.core import jax_internals

type Atom = Any  # a variable or a literal of a jaxpr

MAX_DEPTH = 48  # of the equations that an analysis follows back from a value
_MAX_CONSTANT_SIZE = 1 << 24


class UnsupportedPatternError(Exception):
    """The equations are not of a form that can be analyzed, so they are left as they are."""


def require_pattern(condition: object) -> None:
    """Raises :class:`UnsupportedPatternError` unless ``condition`` is true."""
    if not condition:
        raise UnsupportedPatternError


def get_size(atom: Atom) -> int:
    """The number of elements of the array ``atom``."""
    return atom.aval.size


def has_static_shape(atom: Atom) -> bool:
    """Whether ``atom`` is an array without a symbolic size."""
    return all(isinstance(size, int) for size in getattr(atom.aval, "shape", [None]))


class Scope:
    """A jaxpr, or the body of the ``jit`` equation ``call`` of the scope ``parent``."""

    def __init__(
        self, jaxpr: Jaxpr, parent: Scope | None = None, call: JaxprEqn | None = None
    ) -> None:
        self.jaxpr, self._parent = jaxpr, parent
        self._arguments = dict(zip(jaxpr.invars, call.invars)) if call else {}
        self._producers = {var: eqn for eqn in jaxpr.eqns for var in eqn.outvars}
        self._bodies: dict[int, Scope] = {}
        self._constants: dict[Atom, np.ndarray] = {}

    def get_producer(self, atom: Atom) -> JaxprEqn | None:
        """The equation of this jaxpr that defines ``atom``."""
        return None if isinstance(atom, Literal) else self._producers.get(atom)

    def get_body(self, eqn: JaxprEqn | None) -> Scope | None:
        """The scope of the body of ``eqn``, if that is a ``jit``."""
        body = eqn and eqn.primitive.name == "jit" and jax_internals.get_called_jaxpr(eqn)
        if body and id(eqn) not in self._bodies:
            self._bodies[id(eqn)] = Scope(body, self, eqn)
        return self._bodies.get(id(eqn))

    def get_alias(self, atom: Atom) -> tuple[Scope, Atom] | None:
        """The caller's operand for a parameter ``atom``, or the body's value for a result."""
        if self._parent and not isinstance(atom, Literal) and atom in self._arguments:
            return self._parent, self._arguments[atom]
        eqn = self.get_producer(atom)
        if eqn and (body := self.get_body(eqn)):
            return body, body.jaxpr.outvars[eqn.outvars.index(atom)]
        return None

    def evaluate_constant(self, atom: Atom, depth: int = 0) -> np.ndarray:
        """The value of ``atom``, which must follow from literals by index arithmetic alone."""
        require_pattern(depth < MAX_DEPTH)
        if isinstance(atom, Literal):
            return np.asarray(atom.val, cast(ShapedArray, atom.aval).dtype)
        if alias := self.get_alias(atom):
            return alias[0].evaluate_constant(alias[1], depth + 1)
        if atom not in self._constants:
            eqn = self.get_producer(atom)
            if eqn is None or eqn.primitive.name not in _NUMPY_RULES or not has_static_shape(atom):
                raise UnsupportedPatternError
            require_pattern(isinstance(atom.aval.dtype, np.dtype))
            require_pattern(get_size(atom) <= _MAX_CONSTANT_SIZE)
            operands = [self.evaluate_constant(operand, depth + 1) for operand in eqn.invars]
            with np.errstate(all="ignore"):
                value = np.asarray(_NUMPY_RULES[eqn.primitive.name](eqn.params, *operands))
                value = value.astype(atom.aval.dtype, copy=False)
            self._constants[atom] = np.broadcast_to(value, atom.aval.shape)
        return self._constants[atom]


def _broadcast_in_dim(params: dict[str, Any], operand: np.ndarray) -> np.ndarray:
    axes = list(params["broadcast_dimensions"])
    require_pattern(axes == sorted(axes))
    return np.expand_dims(operand, [i for i in range(len(params["shape"])) if i not in axes])


def _reshape(params: dict[str, Any], operand: np.ndarray) -> np.ndarray:
    require_pattern(params["dimensions"] is None)
    return operand.reshape(params["new_sizes"])


# What jax.image.resize computes its indices with, and jnp.eye its matrix. A rule takes the
# equation's parameters and operands, and its result is converted and broadcast to the right type.
_NUMPY_RULES: dict[str, Callable[..., Any]] = {
    "iota": lambda params: np.indices(params["shape"], sparse=True)[params["dimension"]],
    "add": lambda _, a, b: a + b,
    "mul": lambda _, a, b: a * b,
    "div": lambda _, a, b: a / b,  # converting to an integer truncates, as lax.div does
    "floor": lambda _, a: np.floor(a),
    "lt": lambda _, a, b: a < b,
    "eq": lambda _, a, b: a == b,
    "select_n": lambda _, index, *cases: np.choose(index.astype(int), cases),
    "convert_element_type": lambda _, a: a,
    "pvary": lambda _, a: a,
    "transpose": lambda params, a: a.transpose(params["permutation"]),
    "broadcast_in_dim": _broadcast_in_dim,
    "reshape": _reshape,
}
