"""The ``"shifts"`` algorithm: a sum of shifted products, which XLA can shard along every axis."""

from __future__ import annotations

import functools

import jax
import jax.numpy as jnp
from jax import Array, lax

from jconv.algorithms import base
from jconv.algorithms.common import tensor_ops
from jconv.algorithms.common.segment_masks import make_segment_masks
from jconv.algorithms.common.tap_shifts import get_tap_offsets, shift_to_input, shift_to_output
from jconv.core import dtypes
from jconv.core.epilogue import apply_epilogue, compute_bias_grad
from jconv.core.operands import Operands, Outputs
from jconv.core.problem import Problem
from jconv.core.target import Target

MAX_UNROLLED_TAPS = 64  # more are slow to compile
_ACCUMULATOR_COUNT = 4


def _sum_terms(terms: list[Array]) -> Array:
    """Sum ``terms`` in several accumulators, so that consecutive additions are independent."""
    accumulator_count = min(_ACCUMULATOR_COUNT, len(terms))
    partial_sums = (
        functools.reduce(lax.add, terms[index::accumulator_count])
        for index in range(accumulator_count)
    )
    return functools.reduce(lax.add, partial_sums)


def compute_filter_grad_by_taps(problem: Problem, x: Array, dy: Array) -> Array:
    """Compute the filter gradient of ``problem`` from ``x`` and ``dy``, for any group size.

    Each tap is one matrix product, in nested loops that rotate ``x`` along each spatial axis.
    """
    geometry = problem.geometry
    dy = dy.reshape(*dy.shape[:-1], geometry.groups, geometry.group_out_channels)

    def scan_taps(x: Array, axis: int) -> Array:
        if axis == geometry.rank:
            inputs = shift_to_output(geometry, x, (0,) * geometry.rank)
            return jnp.einsum(
                "...gc,...gk->cgk",
                inputs.reshape(*dy.shape[:-1], geometry.group_in_channels),
                dy,
                precision=problem.precision,
                preferred_element_type=problem.accumulator_dtype,
            )
        dilation, (pad, _) = geometry.dilation[axis], geometry.pads[axis]

        def compute_tap(rotated: Array, offset: Array) -> tuple[Array, Array]:
            position = offset + lax.broadcasted_iota(jnp.int32, rotated.shape, axis + 1)
            in_bounds = (position >= 0) & (position < geometry.input_size[axis])
            shifted = jnp.where(in_bounds, rotated, 0)
            return jnp.roll(rotated, -dilation, axis + 1), scan_taps(shifted, axis + 1)

        offsets = jnp.arange(geometry.kernel_size[axis], dtype=jnp.int32) * dilation - pad
        _, dw = lax.scan(compute_tap, jnp.roll(x, pad, axis + 1), offsets)
        return dw

    axes = zip(geometry.input_size, geometry.output_size, geometry.stride)
    pads = [
        (0, jax.core.max_dim(output_length * stride - input_length, 0))
        for input_length, output_length, stride in axes
    ]
    return scan_taps(tensor_ops.pad_spatial(x, pads), 0).reshape(geometry.get_shape("w"))


def _convolve_in_loop(problem: Problem, lhs: Array, rhs: Array, first_valid_tap: Array) -> Array:
    """Convolve ``lhs`` and ``rhs`` for a segmented ``problem`` with too many taps to unroll."""
    geometry = problem.geometry
    (output_length,), (dilation,) = geometry.output_size, geometry.dilation
    (padded_length,) = geometry.used_input_size
    pads, taps = (
        geometry.get_pads_for_size(geometry.used_input_size),
        jnp.arange(geometry.tap_count, dtype=jnp.int32),
    )
    if problem.conv_kind != "input_grad":
        lhs = tensor_ops.pad_spatial(lhs, pads)

    def multiply_masked(tap: Array, left: Array, right: Array) -> Array:
        return jnp.where(first_valid_tap <= tap, left * right, 0)

    def slice_tap(padded: Array, tap: Array) -> Array:
        return lax.dynamic_slice_in_dim(padded, tap * dilation, output_length, axis=1)

    if problem.conv_kind == "filter_grad":
        dw = lax.map(
            lambda tap: compute_bias_grad(multiply_masked(tap, slice_tap(lhs, tap), rhs)), taps
        )
        return dw.reshape(geometry.get_shape("w"))

    def accumulate_tap(accumulator: Array, tap: Array) -> tuple[Array, None]:
        weights = lax.dynamic_slice_in_dim(rhs, tap, 1)
        if problem.conv_kind == "forward":
            return accumulator + multiply_masked(tap, slice_tap(lhs, tap), weights), None
        update = slice_tap(accumulator, tap) + multiply_masked(tap, lhs, weights)
        return lax.dynamic_update_slice_in_dim(accumulator, update, tap * dilation, axis=1), None

    length = output_length if problem.conv_kind == "forward" else padded_length
    zeros = jnp.zeros((geometry.batch, length, geometry.in_channels), lhs.dtype)
    accumulator, _ = lax.scan(accumulate_tap, zeros, taps)
    if problem.conv_kind == "forward":
        return accumulator
    return tensor_ops.pad_spatial(accumulator, [(-before, -after) for before, after in pads])


def _convolve_unrolled(
    problem: Problem, lhs: Array, rhs: Array, first_valid_tap: Array | None
) -> Array:
    """Convolve ``lhs`` and ``rhs`` with one term per tap. ``first_valid_tap`` masks segments."""
    geometry = problem.geometry
    channel_multiplier = geometry.group_out_channels
    if problem.conv_kind != "input_grad" and channel_multiplier > 1:
        lhs = jnp.repeat(lhs, channel_multiplier, axis=-1)
    terms = []
    for tap, offsets in enumerate(get_tap_offsets(geometry)):
        if problem.conv_kind == "filter_grad":
            terms.append(shift_to_output(geometry, lhs, offsets) * rhs)
            continue
        weights = rhs.reshape(geometry.tap_count, *[1] * (geometry.rank + 1), -1)[tap]
        if problem.conv_kind == "forward":
            terms.append(shift_to_output(geometry, lhs, offsets) * weights)
        else:
            terms.append(shift_to_input(geometry, lhs * weights, offsets))
    if first_valid_tap is not None:
        tap_masks = make_segment_masks(problem, first_valid_tap)
        terms = [jnp.where(mask, term, 0) for mask, term in zip(tap_masks, terms)]
    if problem.conv_kind == "filter_grad":
        return jnp.stack([compute_bias_grad(term) for term in terms]).reshape(
            geometry.get_shape("w")
        )
    result = _sum_terms(terms)
    if problem.conv_kind == "input_grad" and channel_multiplier > 1:
        result = result.reshape(*geometry.get_shape("x"), channel_multiplier).sum(-1, result.dtype)
    return result


def run_shift_add(problem: Problem, target: Target, operands: Operands[Array]) -> Outputs[Array]:
    """Compute the outputs of the depthwise ``problem`` from ``operands``, on any ``target``."""
    dtype, first_valid_tap = problem.accumulator_dtype, operands.first_valid_tap
    lhs, rhs = operands.lhs.astype(dtype), operands.rhs.astype(dtype)
    if first_valid_tap is not None and problem.geometry.tap_count > MAX_UNROLLED_TAPS:
        product = _convolve_in_loop(problem, lhs, rhs, first_valid_tap)
    else:
        product = _convolve_unrolled(problem, lhs, rhs, first_valid_tap)
    return apply_epilogue(problem, product, operands)


def _get_unsupported_reason(problem: Problem, target: Target) -> str | None:
    is_symbolic = any(map(jax.export.is_symbolic_dim, problem.geometry.kernel_size))
    return base.get_not_depthwise_reason(problem) or (
        "needs a static kernel size" if is_symbolic else None
    )


def _get_not_preferred_reason(problem: Problem, target: Target) -> str | None:
    geometry, is_cpu = problem.geometry, target.platform == "cpu"
    is_integer = not dtypes.is_inexact(problem.dtype)
    if problem.is_segmented:  # lax has no such convolution
        return None
    if geometry.groups == 1 or not (is_cpu or target.is_partitioned or is_integer):
        return "is for depthwise layers that run on a CPU, are sharded, or have integer operands"
    if not is_cpu and geometry.group_out_channels == 1 and not is_integer:
        return f"is tuned for CPUs, not {target.platform}"
    return (
        f"would unroll {geometry.tap_count} taps"
        if geometry.tap_count > MAX_UNROLLED_TAPS
        else None
    )


ALGORITHM = base.Algorithm(
    "shifts",
    run_shift_add,
    _get_unsupported_reason,
    _get_not_preferred_reason,
    supports_segments=True,
)
