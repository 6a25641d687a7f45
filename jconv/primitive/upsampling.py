"""Passes on the nearest-neighbor enlargement of ``x``, as sub-pixel convolutions.

Repeating each position ``factor`` times is a transposed convolution with a filter of ``factor``
ones. With the layer that follows it, that is one transposed convolution of stride ``factor``, whose
*merged* filter holds the sums of the weights that multiply the same input. Three taps after a
twofold enlargement become four, of which each output uses two.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
import operator

import jax.core
import jax.numpy as jnp
from jax import Array, lax

from jconv.algorithms.common import tensor_ops
from jconv.core import dtypes, padding
from jconv.core.arguments import Shape, is_provably_true
from jconv.core.geometry import Geometry
from jconv.core.layouts import Layout
from jconv.core.operands import Operands
from jconv.core.padding import PadModes
from jconv.core.problem import ConvKind, Problem
from jconv.primitive import boundaries
from jconv.primitive.definition import bind_pass

_ADJOINT_KINDS: dict[ConvKind, ConvKind] = {
    "forward": "input_grad",
    "input_grad": "forward",
    "filter_grad": "filter_grad",
}


def run_upsampled_pass(
    problem: Problem,
    operands: Operands[Array],
    factors: Shape,
    modes: PadModes,
    implementation: str | None,
) -> Array:
    """The result of ``problem``, whose geometry describes ``x`` enlarged by ``factors``.

    The ``x`` among ``operands``, or the one whose gradient is returned, is not enlarged. An input
    gradient must have zero padding in ``modes``, and only factors that can be merged.
    """
    modes = boundaries.drop_unused_modes(problem.geometry.pads, modes)
    merged_factors = get_mergeable_factors(problem.geometry, factors, modes)
    if dtypes.is_float8(problem.dtype) or problem.geometry.is_empty:
        merged_factors = (1,) * len(factors)  # float8 is too narrow for sums of weights
    for axis, (factor, merged_factor) in enumerate(zip(factors, merged_factors), 1):
        if merged_factor != factor:
            operands = operands._replace(lhs=jnp.repeat(operands.lhs, factor, axis))
    if max(merged_factors) == 1:
        return boundaries.run_padded_pass(problem, operands, modes, implementation)
    if not padding.is_zero_padding(modes):
        problem, padded = _pad_before_enlarging(problem, operands.lhs, merged_factors, modes)
        operands = operands._replace(lhs=padded)

    geometry, adjoint = problem.geometry, _make_adjoint_problem(problem, merged_factors)
    if problem.conv_kind != "filter_grad":
        merged = _merge_taps(
            operands.rhs.astype(problem.accumulator_dtype), geometry, merged_factors
        )
        weights = tensor_ops.transpose_filter(merged.astype(problem.dtype), geometry.groups)
        return bind_pass(adjoint, operands._replace(rhs=weights), implementation).result
    adjoint = dataclasses.replace(adjoint, out_dtype=problem.accumulator_dtype)
    gradient = bind_pass(adjoint, Operands(operands.rhs, operands.lhs), implementation).result
    merged_grad = tensor_ops.transpose_filter(gradient, geometry.groups)
    return _split_taps(merged_grad, geometry, merged_factors).astype(problem.out_dtype)


def get_mergeable_factors(geometry: Geometry, factors: Shape, modes: PadModes) -> Shape:
    """``factors``, with 1 for each axis whose enlargement cannot be merged into the filter."""

    def is_mergeable(axis: int, factor: int) -> bool:
        # With gaps between the taps, the merged filter would multiply inputs by zeros.
        has_gaps = geometry.kernel_size[axis] > 1 and geometry.dilation[axis] > factor
        # Beyond the first input's copies, a reflection is not the enlargement of any padding.
        is_short = all(is_provably_true(operator.lt, pad, factor) for pad in geometry.pads[axis])
        return max(geometry.stride) == 1 and not has_gaps and (modes[axis] != "reflect" or is_short)

    return tuple(factor if is_mergeable(axis, factor) else 1 for axis, factor in enumerate(factors))


def _pad_before_enlarging(
    problem: Problem, x: Array, factors: Shape, modes: PadModes
) -> tuple[Problem, Array]:
    """The pass with zero padding that equals ``problem``, and its ``x`` before the enlargement."""
    copied_pads, remaining_pads, input_size = [], [], []
    axes = zip(problem.geometry.input_size, problem.geometry.pads, factors, modes)
    for size, pads, factor, mode in axes:
        before, after = (
            0 if mode == "constant" else jax.core.max_dim(-(-pad // factor), 0) for pad in pads
        )
        copied_pads.append((before, after))
        remaining_pads.append((pads[0] - before * factor, pads[1] - after * factor))
        input_size.append(size + (before + after) * factor)
    modes = tuple(
        "edge" if mode == "reflect" and factor > 1 else mode for mode, factor in zip(modes, factors)
    )
    padded = boundaries.pad_input(problem, x, tuple(copied_pads), modes)
    return problem.replace_geometry(
        input_size=tuple(input_size), pads=tuple(remaining_pads)
    ), padded


def _make_adjoint_problem(problem: Problem, factors: Shape) -> Problem:
    """``problem`` as a pass of the strided layer that maps its ``y`` to its unenlarged ``x``."""
    geometry = problem.geometry
    windows = geometry.dilated_kernel_size
    kernel_size = tuple(
        size if factor == 1 else window + factor - 1
        for size, window, factor in zip(geometry.kernel_size, windows, factors)
    )
    dilation = tuple(step if factor == 1 else 1 for step, factor in zip(geometry.dilation, factors))
    adjoint_geometry = Geometry(
        geometry.batch, geometry.output_size, geometry.out_channels, geometry.in_channels,
        kernel_size, factors, dilation, geometry.input_grad_padding, geometry.groups,
    )  # fmt: skip
    # The merged filter is stored as the forward layer's, so exchanging its channels is not a copy.
    rank = geometry.rank
    channel_axes = (rank + 1, rank) if geometry.groups == 1 else (rank, rank + 1)
    channels_first = bool(problem.memory_layout and problem.memory_layout.channels_first)
    layout = Layout(rank, channels_first, (*range(rank), *channel_axes))
    return dataclasses.replace(
        problem,
        conv_kind=_ADJOINT_KINDS[problem.conv_kind],
        geometry=adjoint_geometry,
        memory_layout=layout.get_memory_layout(),
    )


def _merge_taps(w: Array, geometry: Geometry, factors: Shape) -> Array:
    """The merged filter of ``w``, with its taps in the transposed layer's order."""
    flipped, zero = lax.rev(w, range(geometry.rank)), jnp.zeros((), w.dtype)
    axis_shifts = [
        [
            (offset, factor - 1 - offset, dilation - 1 if factor > 1 else 0)
            for offset in range(factor)
        ]
        for factor, dilation in zip(factors, geometry.dilation)
    ]
    # One sum over all axes, since XLA would store the terms of a sum along each axis.
    all_shifts = itertools.product(*axis_shifts, [(0, 0, 0)], [(0, 0, 0)])
    return functools.reduce(lax.add, (lax.pad(flipped, zero, shift) for shift in all_shifts))


def _split_taps(merged_grad: Array, geometry: Geometry, factors: Shape) -> Array:
    """The adjoint of :func:`_merge_taps`: the filter gradient, given that of the merged filter."""
    gradient = merged_grad
    for axis, (factor, dilation) in enumerate(zip(factors, geometry.dilation)):
        if factor > 1:
            window = geometry.dilated_kernel_size[axis]
            terms = (
                lax.slice_in_dim(gradient, offset, offset + window, dilation, axis)
                for offset in range(factor)
            )
            gradient = functools.reduce(lax.add, terms)
    return lax.rev(gradient, range(geometry.rank))
