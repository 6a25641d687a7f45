"""A jit cache, so that an eager call checks its options once and costs little more than jit."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from typing import Any, cast

import jax
import numpy as np
from jax import lax

from jconv.core import pytrees
from jconv.core.activations import Activation

# The types of arguments that a cached call may have. Each new lambda would be compiled again.
_CACHEABLE_TYPES = (str, int, jax.Array, np.dtype, type, Activation, lax.Precision)


def jit_with_static_options[F: Callable[..., Any]](function: F) -> F:
    """``function``, traced once for each set of options and types of arrays."""

    def call_flat(static_tree: pytrees.StaticTree, arrays: list[jax.Array]) -> Any:
        args, kwargs = static_tree.combine_arrays(arrays)
        return function(*args, **kwargs)

    call_flat.__name__ = function.__name__
    jitted = jax.jit(call_flat, static_argnums=0, inline=True)

    @functools.wraps(function)
    def call_cached(*args: Any, **kwargs: Any) -> Any:
        with contextlib.suppress(TypeError):  # an option was an array, or the call below names it
            leaves, treedef = jax.tree.flatten((args, kwargs))
            if all(isinstance(leaf, _CACHEABLE_TYPES) for leaf in leaves):
                arrays, static_tree = pytrees.partition_leaves(leaves, treedef)
                return jitted(static_tree, arrays)
        return function(*args, **kwargs)

    return cast(F, call_cached)
