"""A call as a flat list of arrays and a static remainder, for arguments that jit cannot take."""

from __future__ import annotations

import dataclasses
import functools
import inspect
import itertools
from collections.abc import Collection, Hashable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jconv.core import pytrees
from jconv.lax_rewrite import model_state, static_values
from jconv.lax_rewrite.jit_internals import Function
from jconv.lax_rewrite.scalar_arguments import Indices
from jconv.lax_rewrite.static_values import MutableValueError, StaticValue

_SCALAR_TYPES = (int, float, complex, np.generic)


class Arguments(NamedTuple):
    """All the inputs of a call, as one pytree."""

    bound_models: list[Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class DeclaredStatic:
    """An argument in ``static_argnums`` or ``static_argnames``, compared as ``jax.jit`` does."""

    value_type: type
    value: object


@dataclasses.dataclass(frozen=True)
class _StaticArguments:
    """The static argument of the flat function."""

    tree: pytrees.StaticTree
    donation_mask: tuple[bool, ...]  # for each dynamic leaf
    has_static_results: bool  # results that are not arrays stay Python values


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True, eq=False)
class _StaticResults:
    """How to rebuild the result and the updates. Unchanged model state is not copied."""

    result_tree: pytrees.StaticTree
    updates_tree: pytrees.StaticTree
    update_sources: tuple[int | None, ...]  # for each array, the dynamic leaf that it is


class FlatCall:
    """The ``arguments`` of one call of ``fn``, after ``model_state.split_models``."""

    def __init__(
        self,
        fn: Function,
        arguments: Arguments,
        donate_argnums: Collection[int],
        donate_argnames: Collection[str],
    ) -> None:
        self._arguments = arguments
        self.leaves, self._treedef = jax.tree.flatten(arguments)
        self._donation_mask = [False] * len(self.leaves)
        if donate_argnums or donate_argnames:
            self._donation_mask = _get_donation_mask(arguments, donate_argnums, donate_argnames)
        self.has_static_leaves = False
        scalar_indices = []
        for index, leaf in enumerate(self.leaves):
            if not _is_jax_type(leaf):
                self.has_static_leaves = True
                try:
                    self.leaves[index] = static_values.make_static_value(leaf)
                except MutableValueError as error:
                    raise _make_mutable_argument_error(fn, arguments, index, error) from None
            elif isinstance(leaf, _SCALAR_TYPES):
                scalar_indices.append(index)
        self.scalar_indices = frozenset(scalar_indices)

    @functools.cached_property
    def signature(self) -> Hashable:
        """Everything about the arguments but the values of the arrays and the scalars."""
        return self._treedef, *(
            leaf
            if isinstance(leaf, StaticValue)
            else (index in self.scalar_indices, jax.typeof(leaf))
            for index, leaf in enumerate(self.leaves)
        )

    def get_traceable_indices(self) -> list[int]:
        """The scalars that are traced if possible, in a call that ``jax.jit`` refuses.

        Flags are excluded, as they have only two values. So are the fields of Equinox modules,
        which ``equinox.filter_grad`` would differentiate if they were traced.
        """
        module_types = model_state.get_imported_types("equinox", "Module")
        nodes = jax.tree.leaves(self._arguments, lambda node: isinstance(node, module_types))
        is_module_field = [
            isinstance(node, module_types) for node in nodes for _ in jax.tree.leaves(node)
        ]
        return [
            index
            for index in sorted(self.scalar_indices)
            if not is_module_field[index] and not isinstance(self.leaves[index], (bool, np.bool_))
        ]

    def get_flat_arguments(
        self, static_indices: Indices | None
    ) -> tuple[_StaticArguments, list[Any], list[Any]]:
        """The arguments of ``call_flat``, with the scalars at ``static_indices`` static.

        With None, every scalar is traced and every result is an array, as under ``jax.jit``.
        """
        leaves = list(self.leaves)
        for index in static_indices or ():
            leaves[index] = static_values.make_static_value(leaves[index])
        dynamic_indices = [i for i, leaf in enumerate(leaves) if not isinstance(leaf, StaticValue)]
        dynamic_leaves, tree = pytrees.partition_leaves(leaves, self._treedef, set(dynamic_indices))
        mask = tuple(self._donation_mask[index] for index in dynamic_indices)
        donated = [leaf if is_donated else None for leaf, is_donated in zip(dynamic_leaves, mask)]
        retained = [None if is_donated else leaf for leaf, is_donated in zip(dynamic_leaves, mask)]
        return _StaticArguments(tree, mask, static_indices is not None), donated, retained

    def run(self, jitted: Function, static_indices: Indices | None) -> tuple[Any, Any]:
        """The result and the model updates, where ``jitted`` is the compiled ``call_flat``."""
        static, donated, retained = self.get_flat_arguments(static_indices)
        result_arrays, update_arrays, results = jitted(static, donated, retained)
        remaining = iter(update_arrays)
        updates = results.updates_tree.combine_arrays(
            next(remaining) if source is None else retained[source]
            for source in results.update_sources
        )
        return results.result_tree.combine_arrays(result_arrays), updates


def call_flat(
    fn: Function, static: _StaticArguments, donated: list[Any], retained: list[Any]
) -> tuple[list[Any], list[Any], _StaticResults]:
    """Call ``fn`` as a pure function of the values from ``FlatCall.get_flat_arguments``."""
    dynamic_leaves = [
        donated[index] if is_donated else retained[index]
        for index, is_donated in enumerate(static.donation_mask)
    ]
    typed_leaves = tuple(
        (leaf_type, leaf.value if isinstance(leaf, StaticValue) else leaf)
        for leaf_type, leaf in static.tree.typed_leaves
    )
    states = dataclasses.replace(static.tree, typed_leaves=typed_leaves).combine_arrays(
        dynamic_leaves
    )
    result, updates = model_state.call_with_state(
        functools.partial(call_with_arguments, fn), states, any(static.donation_mask)
    )

    leaves, treedef = jax.tree.flatten(result)
    dynamic_indices = () if static.has_static_results else range(len(leaves))
    result_arrays, result_tree = pytrees.partition_leaves(leaves, treedef, dynamic_indices)
    for _, leaf in result_tree.typed_leaves:
        if not isinstance(leaf, model_state.get_keras_types()):
            static_values.make_static_value(leaf)  # later calls return this same object

    update_arrays, updates_tree = pytrees.partition_arrays(updates)
    index_by_address = {id(leaf): index for index, leaf in enumerate(retained)}
    sources = tuple(index_by_address.get(id(array)) for array in update_arrays)
    changed_arrays = [array for array, source in zip(update_arrays, sources) if source is None]
    return result_arrays, changed_arrays, _StaticResults(result_tree, updates_tree, sources)


def call_with_arguments(fn: Function, arguments: Arguments) -> Any:
    """Call ``fn`` with the bound models, positional and keyword arguments in ``arguments``."""

    def unwrap_static(value: object) -> object:
        return value.value if isinstance(value, DeclaredStatic) else value

    kwargs = {name: unwrap_static(value) for name, value in arguments.kwargs.items()}
    function = model_state.replace_bound_models(fn, arguments.bound_models)
    return function(*map(unwrap_static, arguments.args), **kwargs)


def _is_jax_type(leaf: object) -> bool:
    """Whether ``jax.jit`` can trace ``leaf``. It cannot trace an int that overflows, for one."""
    if isinstance(leaf, jax.Array):
        return True
    try:
        jax.typeof(leaf)
    except (TypeError, ValueError, OverflowError):
        return False
    return True


def _get_donation_mask(
    arguments: Arguments, donate_argnums: Collection[int], donate_argnames: Collection[str]
) -> list[bool]:
    """Whether each leaf of ``arguments`` belongs to a donated argument."""
    groups: list[tuple[object, bool]] = [(arguments.bound_models, False)]
    groups += [(value, index in donate_argnums) for index, value in enumerate(arguments.args)]
    groups += [(arguments.kwargs[k], k in donate_argnames) for k in sorted(arguments.kwargs)]
    return [is_donated for value, is_donated in groups for _ in jax.tree.leaves(value)]


def _get_positional_names(fn: Function) -> Sequence[str]:
    try:
        parameters = inspect.signature(fn).parameters.values()
    except (TypeError, ValueError):
        return []
    positional = itertools.takewhile(lambda p: p.kind < p.VAR_POSITIONAL, parameters)
    return [parameter.name for parameter in positional]


def _make_mutable_argument_error(
    fn: Function, arguments: Arguments, leaf_index: int, error: MutableValueError
) -> TypeError:
    """The error for the leaf of ``arguments`` at ``leaf_index``, which names the argument."""
    (group, key, *path), leaf = jax.tree.leaves_with_path(arguments)[leaf_index]
    if group.name == "kwargs":
        name, option = key.key, f"static_argnames={key.key!r}"
    else:
        names = _get_positional_names(fn) if group.name == "args" else []
        name = names[key.idx] if key.idx < len(names) else f"{group.name}[{key.idx}]"
        option = f"static_argnums={key.idx}"
    relation = "is" if leaf is error.value else "contains"
    return TypeError(
        f"argument {name}{jax.tree_util.keystr(tuple(path))} {relation} an object of type "
        f"{type(error.value).__name__}, whose changes the compiled function would not see; pass "
        "its arrays, or register its class as a pytree (jax.tree_util.register_dataclass), or, if "
        f"it never changes, pass {option} to jconv.accelerate"
    )
