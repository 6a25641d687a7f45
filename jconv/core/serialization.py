"""Registration of jconv's pytree classes with Flax's checkpoint format."""

from __future__ import annotations

import functools
from typing import Any

import jax


@functools.cache
def register_with_flax(cls: type) -> None:
    """Lets ``flax.serialization`` store the leaves of the pytree class ``cls``, by their paths.

    A constructor calls it, because importing jconv must not import Flax.
    """
    from flax import serialization

    serialization.register_serialization_state(cls, _get_state, _restore_state)


def _get_state(tree: Any) -> dict[str, Any]:
    leaves = jax.tree.leaves_with_path(tree)
    return {jax.tree_util.keystr(path, simple=True, separator="."): leaf for path, leaf in leaves}


def _restore_state(template: Any, state: dict[str, Any]) -> Any:
    names = list(_get_state(template))
    if set(names) != set(state):
        raise ValueError(
            f"the stored {type(template).__name__} has the arrays {sorted(state)}, but the target "
            f"has {sorted(names)}; create the target with the same arguments"
        )
    return jax.tree.unflatten(jax.tree.structure(template), [state[name] for name in names])
