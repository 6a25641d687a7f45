"""The ``"lax"`` algorithm: ``lax.conv_general_dilated``, the default and the baseline."""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jconv.algorithms.base import Algorithm
from jconv.algorithms.common import tensor_ops
from jconv.algorithms.xla import blocking, lax_segmented, lax_workarounds
from jconv.core import dtypes, epilogue
from jconv.core.arguments import Shape
from jconv.core.geometry import Geometry
from jconv.core.operands import Operands, Outputs
from jconv.core.padding import Pads, clamp_negative_pads
from jconv.core.problem import Problem
from jconv.core.target import Target


def _get_canonical_dimension_numbers(rank: int) -> lax.ConvDimensionNumbers:
    input_spec = (0, rank + 1, *range(1, rank + 1))
    return lax.ConvDimensionNumbers(input_spec, (rank + 1, rank, *range(rank)), input_spec)


def _swap_leading_axes(spec: Sequence[int]) -> Shape:
    return (spec[1], spec[0], *spec[2:])


def _call_lax(
    lhs: Array, rhs: Array, stride: Shape, pads: Pads, *, may_crop: bool, **options: Any
) -> Array:
    """lax's convolution, after any padding that it cannot be left to do."""
    is_symbolic = any(map(jax.export.is_symbolic_dim, itertools.chain(*pads)))
    # XLA mistakes such an axis for a group when it swaps the operands, and then aborts.
    looks_like_group = (2, (0, 0)) in zip(options.get("lhs_dilation", ()), pads)
    if is_symbolic or looks_like_group or not (may_crop or clamp_negative_pads(pads) == pads):
        input_dilation = options.pop("lhs_dilation", (1,) * len(pads))
        lhs, pads = tensor_ops.dilate_input(lhs, input_dilation, pads), ((0, 0),) * len(pads)
    return lax.conv_general_dilated(lhs, rhs, stride, pads, **options)


def _run_standard_conv(problem: Problem, lhs: Array, rhs: Array, *, may_crop: bool) -> Array:
    """The convolution that JAX's own derivative rules give, which XLA matches to its libraries."""
    geometry = problem.geometry
    numbers = _get_canonical_dimension_numbers(geometry.rank)
    input_spec, weight_spec = numbers.lhs_spec, numbers.rhs_spec
    convolve = functools.partial(
        _call_lax,
        may_crop=may_crop,
        precision=problem.precision,
        preferred_element_type=problem.sum_dtype,
    )
    if problem.conv_kind == "forward":
        return convolve(
            lhs, rhs, geometry.stride, geometry.pads, rhs_dilation=geometry.dilation,
            dimension_numbers=numbers, feature_group_count=geometry.groups,
        )  # fmt: skip
    if problem.conv_kind == "input_grad":
        w = rhs.reshape(*rhs.shape[:-1], geometry.groups, geometry.group_out_channels)
        w = lax.collapse(w.swapaxes(-2, -3), geometry.rank, geometry.rank + 2)
        numbers = lax.ConvDimensionNumbers(input_spec, _swap_leading_axes(weight_spec), input_spec)
        return convolve(
            lhs, lax.rev(w, range(geometry.rank)), (1,) * geometry.rank,
            geometry.input_grad_padding, lhs_dilation=geometry.stride,
            rhs_dilation=geometry.dilation, dimension_numbers=numbers,
            feature_group_count=geometry.groups,
        )  # fmt: skip
    specs = map(_swap_leading_axes, (input_spec, input_spec, weight_spec))
    return convolve(
        lhs, rhs, geometry.dilation, geometry.get_pads_for_size(geometry.used_input_size),
        rhs_dilation=geometry.stride, dimension_numbers=lax.ConvDimensionNumbers(*specs),
        batch_group_count=geometry.groups,
    )  # fmt: skip


def _run_cpu_conv(problem: Problem, lhs: Array, rhs: Array) -> Array:
    """Any pass as an NHWC, HWIO convolution without negative padding, in the accumulator's dtype.

    XLA's CPU backend has a fast path for that form alone, and does not bring a convolution inside
    a loop or a branch into it. It sums float16 in float16, and some versions get cropping wrong.
    """
    geometry, dtype = problem.geometry, dtypes.get_cpu_gemm_dtype(problem.dtype)
    lhs, rhs = lhs.astype(dtype), rhs.astype(dtype)
    convolve = functools.partial(
        _call_lax,
        may_crop=False,
        dimension_numbers=_get_canonical_dimension_numbers(geometry.rank),
        feature_group_count=geometry.groups,
        precision=problem.precision,
        preferred_element_type=problem.accumulator_dtype,
    )
    if problem.conv_kind == "forward":
        return convolve(lhs, rhs, geometry.stride, geometry.pads, rhs_dilation=geometry.dilation)
    if problem.conv_kind == "input_grad":
        w = tensor_ops.flip_and_transpose_filter(rhs, geometry.groups)
        return convolve(
            lhs, w, (1,) * geometry.rank, geometry.input_grad_padding,
            lhs_dilation=geometry.stride, rhs_dilation=geometry.dilation,
        )  # fmt: skip
    x, dy = _swap_batch_and_channels(geometry, lhs), jnp.moveaxis(rhs, 0, -2)
    pads = geometry.get_pads_for_size(geometry.used_input_size)
    return jnp.moveaxis(
        convolve(x, dy, geometry.dilation, pads, rhs_dilation=geometry.stride), 0, -2
    )


def _swap_batch_and_channels(geometry: Geometry, x: Array) -> Array:
    """``x`` with each group's channels as the batch, and the batch as each group's channels."""
    x = x.reshape(*x.shape[:-1], geometry.groups, geometry.group_in_channels).swapaxes(0, -1)
    return lax.collapse(x, x.ndim - 2)


def _convolve(problem: Problem, target: Target, lhs: Array, rhs: Array) -> Array:
    """The product of ``lhs`` and ``rhs`` for a ``problem`` that is not segmented."""
    if target.platform == "cpu":
        return lax_workarounds.convolve_safely(_run_cpu_conv, problem, target, lhs, rhs)
    convolve = functools.partial(_run_standard_conv, may_crop=not target.is_partitioned)
    return lax_workarounds.convolve_safely(convolve, problem, target, lhs, rhs)


def run_lax(problem: Problem, target: Target, operands: Operands[Array]) -> Outputs[Array]:
    """The outputs of ``problem``, by lax's convolution."""
    if operands.first_valid_tap is not None:
        product = lax_segmented.convolve_segments(problem, operands)
        return epilogue.apply_epilogue(problem, product, operands)

    def convolve_block(geometry: Geometry, lhs: Array, rhs: Array) -> Array:
        return _convolve(dataclasses.replace(problem, geometry=geometry), target, lhs, rhs)

    copies_operands = problem.conv_kind == "filter_grad"
    block_size = blocking.choose_block_size(problem, copies_operands=copies_operands)
    return blocking.run_in_blocks(problem, target, block_size, convolve_block, operands)


def get_unsupported_reason(problem: Problem, target: Target) -> str | None:
    is_integer = problem.dtype.kind == "i"
    if target.is_gpu and is_integer and not (problem.is_segmented or problem.geometry.is_symbolic):
        return "XLA has no integer convolution for GPUs"
    return None


ALGORITHM = Algorithm(
    "lax", run_lax, get_unsupported_reason, supports_segments=True, supports_float8=True
)
