"""Which element of a source array each element of a padded, repeated or gathered array holds.

An *index map* has a vector for each axis of the array. The sum of an element's entries is its flat
index in the source, or NaN for a zero. Tracing equations on these maps proves what they compute,
whichever function emitted them, at a cost that is linear in the sizes of the axes.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from jax.extend.core import JaxprEqn, Literal

from jconv.core.arguments import Shape
from jconv.core.geometry import replace_entry
from jconv.lax_rewrite.scopes import (
    MAX_DEPTH,
    Atom,
    Scope,
    UnsupportedPatternError,
    get_size,
    has_static_shape,
    require_pattern,
)

type IndexMap = tuple[np.ndarray, ...]

COPYING_PRIMITIVES = (
    "broadcast_in_dim", "concatenate", "gather", "pad", "reshape", "rev", "slice", "squeeze",
)  # fmt: skip
SUMMING_PRIMITIVES = ("reduce_sum", "reshape", "scatter-add", "squeeze", "broadcast_in_dim")
_MAX_VECTOR_SIZE = 1 << 22


def make_identity_map(shape: Shape) -> IndexMap:
    """The index map of a source of ``shape`` itself."""
    require_pattern(shape and min(shape) > 0 and max(shape) <= _MAX_VECTOR_SIZE)
    return tuple(
        np.arange(size, dtype=float) * math.prod(shape[axis + 1 :])
        for axis, size in enumerate(shape)
    )


def split_by_axis(index_map: IndexMap, source_shape: Shape) -> list[np.ndarray]:
    """For each axis, the index along the same axis of the source at each position; -1 for zero."""
    origin, vectors = _subtract_origin(index_map)
    axis_indices = []
    for axis, start in enumerate(np.unravel_index(int(origin), source_shape)):
        indices = start + vectors[axis] / math.prod(source_shape[axis + 1 :])
        is_valid = (indices >= 0) & (indices < source_shape[axis]) & (indices % 1 == 0)
        require_pattern(np.all(is_valid | np.isnan(indices)))
        axis_indices.append(np.nan_to_num(indices, nan=-1).astype(int))
    return axis_indices


def trace_copies(scope: Scope, result: Atom, source: Atom) -> IndexMap:
    """The index map of ``result``, whose elements must be zeros or copied from ``source``."""
    maps: dict[tuple[Scope, Atom], IndexMap] = {
        (scope, source): make_identity_map(source.aval.shape)
    }

    def get_map(scope: Scope, atom: Atom, depth: int) -> IndexMap:
        require_pattern(
            depth <= MAX_DEPTH and not isinstance(atom, Literal) and has_static_shape(atom)
        )
        if (scope, atom) in maps:
            return maps[scope, atom]
        if alias := scope.get_alias(atom):
            return get_map(*alias, depth + 1)
        eqn = scope.get_producer(atom)
        if eqn is None or eqn.primitive.name not in COPYING_PRIMITIVES or get_size(atom) == 0:
            raise UnsupportedPatternError
        if eqn.primitive.name == "concatenate":
            parts = [get_map(scope, part, depth + 1) for part in eqn.invars if get_size(part) != 0]
            maps[scope, atom] = _concatenate(parts, eqn.params["dimension"])
        else:
            maps[scope, atom] = _apply_copy(scope, eqn, get_map(scope, eqn.invars[0], depth + 1))
        return maps[scope, atom]

    return get_map(scope, result, 0)


def trace_sums(scope: Scope, result: Atom, source: Atom) -> IndexMap:
    """For each element of ``source``, the element of ``result`` that it is added to.

    ``result`` must consist of such sums alone. This is the transpose of :func:`trace_copies`.
    """
    root, atom, index_map = scope, result, make_identity_map(result.aval.shape)
    while scope is not root or atom is not source:
        if alias := scope.get_alias(atom):
            scope, atom = alias
            continue
        eqn = scope.get_producer(atom)
        if eqn is None or eqn.primitive.name not in SUMMING_PRIMITIVES:
            raise UnsupportedPatternError
        atom = eqn.invars[-1]
        require_pattern(has_static_shape(atom) and get_size(atom) != 0)
        index_map = _transpose_sum(scope, eqn, index_map)
    return index_map


def _apply_copy(scope: Scope, eqn: JaxprEqn, operand: IndexMap) -> IndexMap:
    """The index map of the result of ``eqn``, given that of its first ``operand``."""
    params, shape = eqn.params, _get_shape(eqn.outvars[0])
    match eqn.primitive.name:
        case "broadcast_in_dim":
            return _broadcast(operand, shape, params["broadcast_dimensions"])
        case "rev":
            axes = params["dimensions"]
            return tuple(each[::-1] if axis in axes else each for axis, each in enumerate(operand))
        case "slice":
            strides = params["strides"] or (1,) * len(shape)
            slices = map(slice, params["start_indices"], params["limit_indices"], strides)
            return tuple(vector[each] for vector, each in zip(operand, slices))
        case "pad":
            require_pattern(scope.evaluate_constant(eqn.invars[1]) == 0)
            return tuple(map(_pad_vector, operand, params["padding_config"], shape))
        case "gather":
            numbers = params["dimension_numbers"]
            axis = _get_indexed_axis(len(operand), *numbers)
            full_sizes = replace_entry(tuple(map(len, operand)), axis, 1)
            require_pattern(tuple(params["slice_sizes"]) == full_sizes)
            return _take(operand, axis, scope.evaluate_constant(eqn.invars[1]))
    require_pattern(eqn.primitive.name == "squeeze" or params["dimensions"] is None)
    return _reshape(operand, shape)


def _transpose_sum(scope: Scope, eqn: JaxprEqn, result: IndexMap) -> IndexMap:
    """The index map of the last operand of ``eqn``, given that of its ``result``."""
    params, shape = eqn.params, _get_shape(eqn.invars[-1])
    match eqn.primitive.name:
        case "reduce_sum":
            kept_axes = [axis for axis in range(len(shape)) if axis not in params["axes"]]
            return _broadcast(result, shape, kept_axes)
        case "scatter-add":
            require_pattern(_is_zeros(scope, eqn.invars[0]))
            axis = _get_indexed_axis(len(result), *params["dimension_numbers"])
            updates = _take(result, axis, scope.evaluate_constant(eqn.invars[1]))
            require_pattern(tuple(map(len, updates)) == shape)
            return updates
        case "broadcast_in_dim":  # which may only insert axes of size 1
            axes = list(params["broadcast_dimensions"])
            require_pattern(
                math.prod(shape) == math.prod(map(len, result)) and axes == sorted(axes)
            )
        case "reshape":
            require_pattern(params["dimensions"] is None)
    return _reshape(result, shape)


def _get_shape(atom: Atom) -> Shape:
    require_pattern(atom.aval.shape and max(atom.aval.shape) <= _MAX_VECTOR_SIZE)
    return atom.aval.shape


def _is_zeros(scope: Scope, atom: Atom) -> bool:
    """Whether ``atom`` is a broadcast zero, which may be too large to evaluate."""
    eqn = scope.get_producer(atom)
    if eqn and eqn.primitive.name in ("broadcast_in_dim", "pvary"):
        return _is_zeros(scope, eqn.invars[0])
    return not scope.evaluate_constant(atom).any()


def _get_indexed_axis(rank: int, *dimension_numbers: Any) -> int:
    """The axis of a gather or scatter whose ``dimension_numbers`` index whole slices of one."""
    window_axes, collapsed_axes, indexed_axes, *batching_axes = map(tuple, dimension_numbers)
    require_pattern(len(indexed_axes) == 1 and collapsed_axes == indexed_axes)
    other_axes = tuple(axis for axis in range(rank) if axis not in indexed_axes)
    require_pattern(window_axes == other_axes and not any(batching_axes))
    return indexed_axes[0]


def _take(operand: IndexMap, axis: int, indices: np.ndarray) -> IndexMap:
    require_pattern(indices.ndim == 2 and np.all((indices >= 0) & (indices < len(operand[axis]))))
    return replace_entry(operand, axis, operand[axis][indices[:, 0]])


def _broadcast(operand: IndexMap, shape: Shape, axes: Sequence[int]) -> IndexMap:
    vectors = dict(zip(axes, operand))
    return tuple(np.broadcast_to(vectors.get(axis, 0.0), size) for axis, size in enumerate(shape))


def _pad_vector(vector: np.ndarray, config: tuple[int, int, int], size: int) -> np.ndarray:
    before, _, interior = config
    positions = before + np.arange(len(vector)) * (interior + 1)
    is_kept = (positions >= 0) & (positions < size)
    padded = np.full(size, np.nan)
    padded[positions[is_kept]] = vector[is_kept]
    return padded


def _subtract_origin(index_map: IndexMap) -> tuple[float, IndexMap]:
    """The index of the first element that is not a zero, and the vectors relative to it."""
    numbers = [vector[~np.isnan(vector)] for vector in index_map]
    require_pattern(all(map(len, numbers)))
    firsts = [each[0] for each in numbers]
    return sum(firsts), tuple(vector - first for vector, first in zip(index_map, firsts))


def _concatenate(parts: Sequence[IndexMap], axis: int) -> IndexMap:
    origins, relative_parts = zip(*map(_subtract_origin, parts))
    for part in relative_parts:
        for other_axis, (actual, expected) in enumerate(zip(part, relative_parts[0])):
            require_pattern(other_axis == axis or np.array_equal(actual, expected, equal_nan=True))
    joined = np.concatenate([origin + part[axis] for origin, part in zip(origins, relative_parts)])
    return replace_entry(relative_parts[0], axis, joined)


def _reshape(operand: IndexMap, shape: Shape) -> IndexMap:
    """Each shortest run of axes of ``shape`` is split from as many elements of ``operand``."""
    pending, result = list(operand), []
    block, block_shape = np.zeros(1), []
    for size in shape:
        block_shape.append(size)
        while block.size < math.prod(block_shape):
            require_pattern(block.size * len(pending[0]) <= _MAX_VECTOR_SIZE)
            block = np.add.outer(block, pending.pop(0)).ravel()
        if block.size == math.prod(block_shape):
            result += _split_block(block.reshape(block_shape))
            block, block_shape = np.zeros(1), []
    return (*result[:-1], sum(pending, result[-1]))  # the pending axes have size 1


def _split_block(block: np.ndarray) -> list[np.ndarray]:
    """A vector for each axis, whose outer sum is ``block``."""
    edges = [np.moveaxis(block, axis, 0).reshape(n, -1)[:, 0] for axis, n in enumerate(block.shape)]
    vectors = [edges[0], *(edge - edge[0] for edge in edges[1:])]
    require_pattern(np.array_equal(functools.reduce(np.add.outer, vectors), block, equal_nan=True))
    return vectors
