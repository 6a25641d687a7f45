"""Matches the padding, enlargement and zero insertion that precede a convolution in a jaxpr."""

from __future__ import annotations

import contextlib
import dataclasses
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from jax.extend.core import JaxprEqn, Literal

from jconv.core import padding
from jconv.core.arguments import Shape
from jconv.lax_rewrite import index_maps
from jconv.lax_rewrite.epilogue_matcher import Dataflow
from jconv.lax_rewrite.lax_to_problem import LaxConv
from jconv.lax_rewrite.scopes import (
    MAX_DEPTH,
    Atom,
    Scope,
    UnsupportedPatternError,
    get_size,
    has_static_shape,
    require_pattern,
)

_MAX_SUM_EQUATIONS = 8  # after an input gradient
_MAX_LEADING_PADS = 64  # that are tried for one axis


class AxisPattern(NamedTuple):
    """An axis that is enlarged by ``factor`` or dilated by ``dilation``, and then padded."""

    factor: int
    dilation: int
    leading_pad: int
    mode: str  # of jnp.pad


def match_input(eqn: JaxprEqn, conv: LaxConv, scope: Scope) -> tuple[LaxConv, Atom]:
    """A convolution and an lhs that equal ``eqn``, from before as many copies as possible."""
    lhs: Atom = eqn.invars[0]
    if max(conv.lhs_dilation) > 1 or not all(map(has_static_shape, (*eqn.invars, *eqn.outvars))):
        return conv, lhs
    for source in reversed(list(_generate_sources(scope, lhs))):
        with contextlib.suppress(UnsupportedPatternError):
            index_map = index_maps.trace_copies(scope, lhs, source)
            shape = _align_shape(source.aval.shape, lhs.aval.shape)
            patterns = _match_axes(index_map, shape, conv.dimension_numbers.lhs_spec)
            return _fuse_patterns(eqn, dataclasses.replace(conv, lhs_shape=shape), patterns), source
    return conv, lhs


def match_summed_output(
    eqn: JaxprEqn, conv: LaxConv, scope: Scope, dataflow: Dataflow
) -> tuple[LaxConv, tuple[int, ...], Atom] | None:
    """The gradient of an enlargement, if that follows the input gradient ``eqn``.

    Returns:
        The convolution that includes it, the indices of its equations, and their result.
    """
    outvar: Atom = eqn.outvars[0]
    is_unit_stride = max(*conv.stride, *conv.lhs_dilation) == 1
    is_mergeable = conv.has_flipped_rhs and is_unit_stride and max(conv.rhs_dilation) == 1
    if not is_mergeable:
        return None
    chain = list(dataflow.generate_consumer_chain(outvar, _MAX_SUM_EQUATIONS))
    for count in range(len(chain), 0, -1):
        result: Atom = scope.jaxpr.eqns[chain[count - 1]].outvars[0]
        with contextlib.suppress(UnsupportedPatternError):
            require_pattern(has_static_shape(result) and has_static_shape(outvar))
            index_map = index_maps.trace_sums(scope, result, outvar)
            result_shape = _align_shape(result.aval.shape, outvar.aval.shape)
            patterns = _match_axes(index_map, result_shape, conv.dimension_numbers.out_spec)
            factors = tuple(pattern.factor for pattern in patterns)
            is_unpadded = math.prod(result_shape) * math.prod(factors) == outvar.aval.size
            splits_batch_at_most = not any(outvar.aval.sharding.spec[1:])
            keeps_sharding = result.aval.sharding.spec[0] == outvar.aval.sharding.spec[0]
            require_pattern(max(factors) > 1 and is_unpadded)
            require_pattern(splits_batch_at_most and keeps_sharding)
            result_aval = conv.result_aval.update(shape=result_shape)
            conv = dataclasses.replace(conv, result_aval=result_aval, output_pooling=factors)
            return conv, tuple(chain[:count]), result
    return None


def _generate_sources(root: Scope, atom: Atom) -> Iterator[Atom]:
    """Yields the variables of ``root`` that ``atom`` may be copied from, the nearest first."""
    scope = root
    for _ in range(MAX_DEPTH):
        eqn = scope.get_producer(atom)
        if alias := scope.get_alias(atom):
            scope, atom = alias
        elif eqn and eqn.primitive.name == "concatenate":
            atom = max(eqn.invars, key=lambda part: has_static_shape(part) and get_size(part))
        elif eqn and eqn.primitive.name in index_maps.COPYING_PRIMITIVES:
            atom = eqn.invars[0]
        else:
            return
        if scope is root and not isinstance(atom, Literal) and has_static_shape(atom):
            yield atom


def _align_shape(shape: Shape, target: Shape) -> Shape:
    """``shape`` with the rank of ``target``, which may have gained a batch or channel of size 1."""
    missing_count = len(target) - len(shape)
    unit_axes = [axis for axis, size in enumerate(target) if size == 1]
    require_pattern(0 <= missing_count <= len(unit_axes))
    sizes = iter(shape)
    return tuple(1 if i in unit_axes[:missing_count] else next(sizes) for i in range(len(target)))


def _match_axes(
    index_map: index_maps.IndexMap, shape: Shape, axis_order: Sequence[int]
) -> list[AxisPattern]:
    """The patterns that make ``index_map`` from a source of ``shape``, for each spatial axis.

    ``axis_order`` lists the batch axis, the channel axis and then the spatial axes.
    """
    indices = index_maps.split_by_axis(index_map, shape)
    for axis in axis_order[:2]:
        require_pattern(np.array_equal(indices[axis], np.arange(shape[axis])))
    return [_match_axis(indices[axis], shape[axis]) for axis in axis_order[2:]]


def _match_axis(indices: np.ndarray, size: int) -> AxisPattern:
    """The pattern that makes ``indices`` from an axis of ``size``. -1 stands for a zero."""
    positions = np.flatnonzero(indices >= 0)
    gap = int(positions[1] - positions[0]) if len(positions) > 1 else 1
    min_count = int(np.bincount(indices[positions], minlength=size).min())
    require_pattern(min_count > 0)
    for factor, dilation in dict.fromkeys([(1, 1), (min_count, 1), (1, gap)]):
        inner = np.full((size * factor - 1) * dilation + 1, -1)
        inner[::dilation] = np.arange(size).repeat(factor)
        for before in np.flatnonzero(indices == 0)[:_MAX_LEADING_PADS].tolist():
            after = len(indices) - before - len(inner)
            if not np.array_equal(indices[before : before + len(inner)], inner):
                continue
            for mode in padding.MODES.values():
                padded_indices = padding.get_source_indices(len(inner), (before, after), mode)
                if np.array_equal(indices, np.where(padded_indices < 0, -1, inner[padded_indices])):
                    return AxisPattern(factor, dilation, before, mode)
    raise UnsupportedPatternError


def _fuse_patterns(eqn: JaxprEqn, conv: LaxConv, patterns: list[AxisPattern]) -> LaxConv:
    """``conv``, which ``eqn`` computes, on the lhs from before ``patterns`` were applied to it."""
    factors, dilation, leading_pads, modes = zip(*patterns)
    for mode, pads in zip(modes, eqn.params["padding"]):
        require_pattern(mode == "constant" or max(pads) <= 0)  # an axis has only one mode
    require_pattern(max(dilation) == 1 or (max(factors) == 1 and padding.is_zero_padding(modes)))
    return dataclasses.replace(
        conv,
        leading_pads=tuple(map(sum, zip(conv.leading_pads, leading_pads))),
        lhs_dilation=dilation,
        pad_modes=modes,
        upsample=factors,
    )
