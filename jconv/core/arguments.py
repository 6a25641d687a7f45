"""Checks of the scalars, sequences and arrays that callers pass, with errors that name them."""

from __future__ import annotations

import difflib
import operator
from collections.abc import Callable, Collection, Sequence
from typing import Any

import jax
import jax.core
import numpy as np

Shape = tuple[int, ...]
Ints = int | np.integer | Sequence[int] | np.ndarray


def is_sequence(value: object) -> bool:
    """Whether ``value`` holds several entries: a list, a tuple or an array with an axis."""
    return isinstance(value, (list, tuple, range)) or getattr(value, "ndim", 0) > 0


def is_provably_true(compare: Callable[[int, int], bool], left: int, right: int) -> bool:
    """``compare(left, right)``, or False where symbolic sizes leave it undecided."""
    try:
        return bool(compare(left, right))
    except jax.errors.InconclusiveDimensionOperation:
        return False


def check_bool(name: str, value: Any) -> bool:
    """``value`` as a Python bool. A string or a traced value is a ``TypeError``."""
    if not isinstance(value, (int, np.bool_)) or value not in (0, 1):
        raise TypeError(f"{name}={value!r} must be True or False")
    return bool(value)


def check_int(name: str, value: Any, minimum: int | None = None) -> int:
    """``value`` as a Python int of at least ``minimum``. A symbolic size passes through."""
    if type(value) is not int and not jax.export.is_symbolic_dim(value):
        if isinstance(value, jax.core.Tracer):
            raise TypeError(f"{name} is traced, but must be static; list it in static_argnames")
        if isinstance(value, bool) or not hasattr(value, "__index__") or is_sequence(value):
            raise TypeError(f"{name}={value!r} is a {type(value).__name__}; pass an int")
        value = operator.index(value)
    if minimum is not None and is_provably_true(operator.lt, value, minimum):
        raise ValueError(f"{name}={value} must be at least {minimum}")
    return value


def check_per_axis_ints(name: str, value: Ints, rank: int, minimum: int = 1) -> Shape:
    """One int for each of ``rank`` spatial axes, from a ``value`` with one for all or for each."""
    if not is_sequence(value):
        return (check_int(name, value, minimum),) * rank
    values = check_int_sequence(name, value, minimum)
    if len(values) != rank:
        raise ValueError(
            f"{name}={values} has {len(values)} entries for a {rank}-D convolution; "
            f"pass an int, or one for each of the {rank} spatial axes"
        )
    return values


def check_int_sequence(name: str, value: Any, minimum: int = 0) -> Shape:
    """``value`` as a tuple of ints of at least ``minimum``, such as a shape."""
    if not is_sequence(value):
        raise TypeError(f"{name}={value!r} must be a sequence of ints, such as an array's .shape")
    return tuple(check_int(f"{name}[{index}]", entry, minimum) for index, entry in enumerate(value))


def check_choice(name: str, value: object, choices: Collection[str]) -> str:
    """The member of ``choices`` that equals ``value``, ignoring letter case."""
    choices_by_lowercase = {choice.lower(): choice for choice in choices}
    if isinstance(value, str) and value.lower() in choices_by_lowercase:
        return choices_by_lowercase[value.lower()]
    choice_list = ", ".join(map(repr, choices))
    if not isinstance(value, str):
        raise TypeError(f"{name}={value!r} must be a name: one of {choice_list}")
    matches = difflib.get_close_matches(value.lower(), choices_by_lowercase, n=1)
    hint = f"did you mean {choices_by_lowercase[matches[0]]!r}? " if matches else ""
    raise ValueError(f"{name}={value!r} is unknown; {hint}Choose from {choice_list}")


def check_array(name: str, value: Any) -> jax.Array:
    """``value`` as a JAX or NumPy array with a numeric dtype. Nested lists are converted."""
    if isinstance(value, jax.Array):
        return value
    if type(value) in (int, float, complex):  # weakly typed, so that it widens nothing
        return jax.numpy.asarray(value)
    if hasattr(value, "__jax_array__"):
        return value.__jax_array__()
    try:
        array: Any = np.asarray(value)
        jax.typeof(array)
    except (TypeError, ValueError):
        raise TypeError(
            f"{name} is a {type(value).__name__} that does not hold numbers; pass an array"
        ) from None
    return array
