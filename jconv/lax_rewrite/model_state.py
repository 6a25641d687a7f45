"""Passing the state of NNX and Keras objects through a pure function, and writing it back.

Neither library is imported here: a program that has not imported one has none of its objects.
The caller uses ``split_models`` and ``apply_updates`` inside one ``open_update_context``; the pure
function between them uses ``call_with_state``.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import inspect
import operator
import sys
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax

from jconv.lax_rewrite.jit_internals import Function

_NNX_CONTEXT_TAG = "jconv.accelerate"
_KERAS_LOOP_METHODS = (
    "fit", "evaluate", "predict", "train_on_batch", "test_on_batch", "predict_on_batch",
)  # fmt: skip


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _NnxState:
    """An NNX object as a pytree of arrays."""

    state: Any
    graphdef: Any = dataclasses.field(metadata={"static": True})


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _KerasState:
    """A Keras object as a pytree of arrays. Freezing a layer changes what it computes."""

    values: list[jax.Array]
    # The address comes first, so that the overloaded == of two Keras variables is never called.
    address_and_model: tuple[int, Any] = dataclasses.field(metadata={"static": True})
    trainable_flags: tuple[bool, ...] = dataclasses.field(metadata={"static": True})

    @property
    def model(self) -> Any:
        return self.address_and_model[1]


class Updates(NamedTuple):
    """The state of the models after a call."""

    nnx_states: list[_NnxState] | None  # None if there is nothing to write
    keras_values: list[jax.Array]


def get_imported_types(module_name: str, *type_names: str) -> tuple[type, ...]:
    """The types ``type_names`` of a module, or none if the program has not imported it."""
    module = sys.modules.get(module_name)
    return tuple(getattr(module, name) for name in type_names) if module else ()


def _get_nnx_types() -> tuple[type, ...]:
    return get_imported_types("flax.nnx", "Pytree", "Variable")


def get_keras_types() -> tuple[type, ...]:
    """The Keras types that have variables."""
    return get_imported_types("keras", "Layer", "Optimizer", "Metric", "Variable")


def _map_instances(function: Function, types: tuple[type, ...], tree: Any) -> Any:
    """``tree`` with ``function`` applied to each instance of ``types`` in it.

    An ``nnx.State`` is not searched: it is the functional form of a model, and is never updated.
    """
    leaf_types = types + get_imported_types("flax.nnx", "State")
    return jax.tree.map(
        lambda node: function(node) if isinstance(node, types) else node,
        tree,
        is_leaf=lambda node: isinstance(node, leaf_types),
    )


def _find_instances(types: tuple[type, ...], tree: Any) -> list[Any]:
    """The instances of ``types`` in ``tree``, in the order of ``_map_instances``."""
    leaf_types = types + get_imported_types("flax.nnx", "State")
    leaves = jax.tree.leaves(tree, lambda node: isinstance(node, leaf_types)) if types else []
    return [leaf for leaf in leaves if isinstance(leaf, types)]


def find_models(tree: Any) -> list[Any]:
    """The NNX and Keras objects in the pytree ``tree``."""
    return _find_instances(_get_nnx_types() + get_keras_types(), tree)


def find_bound_models(fn: Function) -> list[Any]:
    """The models that ``fn`` is, is a method of, or binds as a ``functools.partial``."""
    return find_models(_convert_to_pytree(fn))


def replace_bound_models(fn: Function, models: list[Any]) -> Function:
    """``fn`` with ``models`` in place of those that ``find_bound_models`` returns."""
    if not models:
        return fn
    remaining, model_types = iter(models), _get_nnx_types() + get_keras_types()
    return _map_instances(lambda _: next(remaining), model_types, _convert_to_pytree(fn))


def _convert_to_pytree(fn: Function) -> Function:
    """``fn`` as a pytree that contains the object and the arguments which are bound to it."""
    if isinstance(fn, functools.partial):
        function = _convert_to_pytree(fn.func)
        return jax.tree_util.Partial(operator.call, function, *fn.args, **fn.keywords)
    # The other methods of a Keras model, such as train_step, take its state as an argument.
    if inspect.ismethod(fn) and (
        isinstance(fn.__self__, _get_nnx_types()) or fn.__name__ in ("call", "__call__")
    ):
        return jax.tree_util.Partial(fn.__func__, fn.__self__)
    return fn


def check_not_keras_loop(fn: Function) -> None:
    """Raise if ``fn`` is a Keras function that iterates over data, which cannot be traced.

    Keras removes the values from the model's variables before it calls ``train_function``, so an
    error during that call would be too late to leave the model intact.
    """
    if isinstance(fn, functools.partial):
        check_not_keras_loop(fn.func)
    elif inspect.ismethod(fn) and isinstance(fn.__self__, get_keras_types()):
        if fn.__name__ in _KERAS_LOOP_METHODS:
            raise _make_keras_loop_error(fn.__name__)
    elif inspect.isfunction(fn) and (fn.__module__ or "").startswith("keras."):  # noqa: SIM102
        if "iterator" in inspect.signature(fn).parameters:
            raise _make_keras_loop_error("train_function, test_function or predict_function")


def _make_keras_loop_error(name: str) -> TypeError:
    return TypeError(
        f"fn is a Keras model's {name}, which iterates over data in Python and cannot be compiled; "
        "set model.train_step = jconv.accelerate(model.train_step) before model.compile, and "
        "likewise test_step and predict_step"
    )


def open_update_context(models: list[Any]) -> contextlib.AbstractContextManager[object]:
    """The context in which NNX matches ``models`` with their copies inside the pure function."""
    if any(isinstance(model, _get_nnx_types()) for model in models):
        return sys.modules["flax.nnx"].update_context(_NNX_CONTEXT_TAG)
    return contextlib.nullcontext()


def split_models(tree: Any) -> Any:
    """``tree`` with each model replaced by a pytree of its arrays."""
    if _find_instances(_get_nnx_types(), tree):
        tree = _split_nnx(tree)
    if _find_instances(get_keras_types(), tree):
        tree = _map_instances(_split_keras, get_keras_types(), tree)
    return tree


def _split_nnx(tree: Any) -> Any:
    with sys.modules["flax.nnx"].split_context(_NNX_CONTEXT_TAG) as context:

        def split_model(model: Any) -> _NnxState:
            graphdef, state = context.split(model)
            return _NnxState(state, graphdef)

        return _map_instances(split_model, _get_nnx_types(), tree)


def _merge_nnx(tree: Any, is_inner: bool) -> Any:
    with sys.modules["flax.nnx"].merge_context(_NNX_CONTEXT_TAG, is_inner) as context:
        return _map_instances(
            lambda node: context.merge(node.graphdef, node.state), (_NnxState,), tree
        )


def _get_keras_variables(models: list[Any]) -> list[Any]:
    """The variables of the Keras objects in ``models``. A variable is its own only variable."""
    keras_models = [model for model in models if isinstance(model, get_keras_types())]
    return [variable for model in keras_models for variable in getattr(model, "variables", [model])]


def _split_keras(model: Any) -> _KerasState:
    if not getattr(model, "built", True):
        raise ValueError(f"the Keras object {model.name!r} has no variables yet; build it first")
    variables = _get_keras_variables([model])
    values = [variable.value for variable in variables]
    trainable_flags = tuple(variable.trainable for variable in variables)
    return _KerasState(values, (id(model), model), trainable_flags)


@contextlib.contextmanager
def _open_keras_scope(states: list[_KerasState]) -> Iterator[Callable[[], list[jax.Array]]]:
    """A context in which the Keras variables have the values in ``states``.

    It yields a function that reads their current values. After an error it restores the attributes
    of the objects, as methods like ``fit`` write tracers there without going through the scope.
    """
    if not states:
        yield list
        return
    models = [state.model for state in states]
    variables = _get_keras_variables(models)
    values = [value for state in states for value in state.values]
    saved_attributes = [(owner, dict(vars(owner))) for owner in (*models, *variables)]
    try:
        with sys.modules["keras"].StatelessScope(list(zip(variables, values))) as scope:
            yield lambda: [scope.get_current_value(variable) for variable in variables]
    except BaseException:
        for owner, attributes in saved_attributes:
            vars(owner).clear()
            vars(owner).update(attributes)
        raise


def call_with_state(fn: Function, states: Any, is_donated: bool) -> tuple[Any, Updates]:
    """The result of ``fn(tree)`` and the models' new state, for ``states = split_models(tree)``.

    With ``is_donated``, the caller loses the old arrays, so even unchanged state is returned.
    """
    keras_states = _find_instances((_KerasState,), states)
    tree = _map_instances(lambda state: state.model, (_KerasState,), states)
    if _find_instances((_NnxState,), tree):
        tree = _merge_nnx(tree, is_inner=True)
    nnx_models = _find_instances(_get_nnx_types(), tree)
    old_arrays, old_treedef = _flatten_nnx(nnx_models)
    with _open_keras_scope(keras_states) as get_keras_values:
        result = fn(tree)
        keras_values = get_keras_values()
    new_arrays, new_treedef = _flatten_nnx(nnx_models)
    is_changed = old_treedef != new_treedef or not all(map(operator.is_, old_arrays, new_arrays))
    # NNX refuses any write to a model that an enclosing transformation closes over.
    if nnx_models and (is_changed or is_donated or _find_instances(_get_nnx_types(), result)):
        nnx_states, result = _split_nnx((nnx_models, result))
        return result, Updates(nnx_states, keras_values)
    return result, Updates(None, keras_values)


def _flatten_nnx(models: list[Any]) -> tuple[list[Any], object]:
    return jax.tree.flatten(sys.modules["flax.nnx"].split(models, graph=True) if models else ())


def apply_updates(models: list[Any], result: Any, updates: Updates) -> Any:
    """Write ``updates`` to ``models``, and return ``result`` with its own models restored."""
    if updates.nnx_states is not None:
        _, result = _merge_nnx((updates.nnx_states, result), is_inner=False)
    for variable, value in zip(_get_keras_variables(models), updates.keras_values):
        if value is not variable.value:
            variable.assign(value)
    return result
