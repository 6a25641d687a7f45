"""``explain``: the algorithm that each convolution pass of a function gets."""

from __future__ import annotations

from collections.abc import Callable

import jax
import numpy as np

from jconv.api import convolution
from jconv.autotuning import autotuner
from jconv.core.target import Target
from jconv.dispatch import report
from jconv.dispatch.report import Selection

_ARRAY_TYPES = (jax.Array, np.ndarray, jax.ShapeDtypeStruct)
_EMPTY_REPORT = "no jconv convolution runs in this function"


class Explanation(tuple[Selection, ...]):
    """The distinct passes of a function, in order. It prints as a table with a row for each."""

    def __str__(self) -> str:
        return report.format_table(self) if self else _EMPTY_REPORT

    __repr__ = __str__

    def format_reasons(self) -> str:
        """Each pass in full, with the reason against every other algorithm for its platform."""
        return "\n".join(map(str, self)) or _EMPTY_REPORT


def explain(fn: Callable[..., object], /, *args: object, **kwargs: object) -> Explanation:
    """The algorithm for each convolution pass in ``fn(*args, **kwargs)``, and why not the others.

    ``fn`` is lowered as ``jax.jit`` would lower it, but is not compiled, run or autotuned.
    Arguments may be arrays, ``jax.ShapeDtypeStruct`` or pytrees of them; other leaves are passed
    unchanged.
    """
    leaves, treedef = jax.tree.flatten((args, kwargs))
    arrays = {index: leaf for index, leaf in enumerate(leaves) if isinstance(leaf, _ARRAY_TYPES)}

    def call_function(tracers: dict[int, jax.Array]) -> list[jax.Array]:
        traced_leaves = [tracers.get(index, leaf) for index, leaf in enumerate(leaves)]
        traced_args, traced_kwargs = jax.tree.unflatten(treedef, traced_leaves)
        result = fn(*traced_args, **traced_kwargs)
        # The arguments are outputs too, as an NNX training step may only update them in place.
        outputs = jax.tree.leaves((result, traced_args, traced_kwargs))
        return [leaf for leaf in outputs if isinstance(leaf, jax.Array)]

    with autotuner.pause_autotuning(), report.record_selections() as selections:
        jax.jit(call_function).lower(arrays)
    return Explanation(dict.fromkeys(selections))


def get_attached_target() -> Target:
    """The target that a function is compiled for when its arrays are on the default device."""
    operand = jax.ShapeDtypeStruct((1, 1, 1), np.float32)
    return explain(convolution.conv, operand, operand, implementation="lax")[0].target
