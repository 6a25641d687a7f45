"""Partitioning of a pytree into its arrays and a static remainder."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Iterable, Sequence
from typing import Any

import jax
import numpy as np

ARRAY_TYPES = (jax.Array, np.ndarray, jax.Ref)


class _DynamicLeaf:
    """The type that is recorded for a leaf which was removed from the pytree."""


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class StaticTree:
    """A pytree without its arrays. Each leaf is stored with its type, as ``1 == 1.0 == True``."""

    treedef: jax.tree_util.PyTreeDef
    typed_leaves: tuple[tuple[type, object], ...]

    def combine_arrays(self, arrays: Iterable[object]) -> Any:
        """The original pytree, with ``arrays`` as the leaves that were removed."""
        remaining = iter(arrays)
        leaves = [
            next(remaining) if leaf_type is _DynamicLeaf else leaf
            for leaf_type, leaf in self.typed_leaves
        ]
        return jax.tree.unflatten(self.treedef, leaves)


def partition_leaves(
    leaves: Sequence[object],
    treedef: jax.tree_util.PyTreeDef,
    dynamic_indices: Collection[int] = (),
) -> tuple[list[Any], StaticTree]:
    """The arrays in ``leaves`` together with those at ``dynamic_indices``, and the remainder."""
    arrays: list[object] = []
    typed_leaves: list[tuple[type, object]] = []
    for index, leaf in enumerate(leaves):
        if index in dynamic_indices or isinstance(leaf, ARRAY_TYPES):
            arrays.append(leaf)
            typed_leaves.append((_DynamicLeaf, None))
        else:
            typed_leaves.append((type(leaf), leaf))
    return arrays, StaticTree(treedef, tuple(typed_leaves))


def partition_arrays(tree: object) -> tuple[list[Any], StaticTree]:
    """The arrays in the pytree ``tree``, and the static remainder."""
    return partition_leaves(*jax.tree.flatten(tree))
