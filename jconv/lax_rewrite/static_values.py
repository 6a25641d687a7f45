"""Cache keys for the arguments that are not arrays, and rejection of those that could go stale."""

from __future__ import annotations

import dataclasses
import enum
import functools
import inspect
import numbers
import pathlib
import types
from collections.abc import Hashable, Mapping

import jax
import numpy as np

from jconv.lax_rewrite import model_state

# Functions count as immutable: as under jax.jit, their closures are read only while tracing.
_IMMUTABLE_TYPES = (
    str, bytes, numbers.Number, np.bool_, range, enum.Enum, pathlib.PurePath, type, np.dtype,
    np.ufunc, types.NoneType, types.EllipsisType, types.FunctionType, types.ModuleType,
    jax.custom_jvp, jax.custom_vjp, jax.numpy.ufunc, jax.Device, jax.P, jax.ShapeDtypeStruct,
    jax.sharding.Sharding, jax.sharding.Mesh, jax.sharding.AbstractMesh,
)  # fmt: skip


class MutableValueError(TypeError):
    """A value could change without a change of its cache key."""

    def __init__(self, value: object) -> None:
        super().__init__(f"an object of type {type(value).__name__} could change between calls")
        self.value = value


@dataclasses.dataclass(frozen=True)
class StaticValue:
    """A static argument, which is compared by ``key``."""

    value: object = dataclasses.field(compare=False)
    key: Hashable


@dataclasses.dataclass(frozen=True)
class _IdentityKey:
    """A key that compares an unhashable object by identity, and keeps it alive."""

    value: object = dataclasses.field(compare=False)
    address: int


def make_static_value(value: object) -> StaticValue:
    """``value`` with its cache key. Raises :class:`MutableValueError` if it can have none."""
    return StaticValue(value, _make_key(value))


def _make_key(value: object) -> Hashable:
    """A key that differs between any two values that a function could distinguish."""
    if isinstance(value, (float, complex, np.inexact)):
        return type(value).__name__, repr(value)  # 0.0 == -0.0, and nan != nan
    if isinstance(value, _IMMUTABLE_TYPES) or type(value) is object:
        return type(value), value
    if isinstance(value, jax.Array) and not isinstance(value, jax.core.Tracer):
        return _IdentityKey(value, id(value))
    if (components := _get_components(value)) is not None:
        return type(value), *map(_make_key, components)
    if callable(value) and hasattr(value, "__wrapped__"):  # a decorated function, as from jax.jit
        return _IdentityKey(value, id(value))
    raise MutableValueError(value)


def _get_components(value: object) -> list[object] | None:
    """The values that fully determine ``value``, or None if they are unknown."""
    if isinstance(value, (tuple, list, frozenset)):
        return list(value)
    if isinstance(value, Mapping):
        return list(value.items())
    if isinstance(value, slice):
        return [value.start, value.stop, value.step]
    if isinstance(value, functools.partial):
        return [value.func, value.args, value.keywords]
    if inspect.ismethod(value):
        return [value.__func__, value.__self__]
    if inspect.isbuiltin(value):
        return [value.__qualname__, value.__self__]
    if dataclasses.is_dataclass(value) and _is_frozen(value):
        return [getattr(value, field.name) for field in dataclasses.fields(value)]
    return None


def _is_frozen(instance: object) -> bool:
    """Whether the fields of a dataclass ``instance`` are read-only."""
    frozen_types = model_state.get_imported_types("flax.linen", "Module")
    frozen_types += model_state.get_imported_types("equinox", "Module")
    parameters = getattr(instance, "__dataclass_params__")  # noqa: B009 (absent from the stubs)
    return parameters.frozen or isinstance(instance, frozen_types)
