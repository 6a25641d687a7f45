"""A pass with zero points as one primitive, so that the int8 CPU kernel can subtract them itself.

Only lowering knows whether that kernel runs. If it does not, and under most transformations, the
primitive stands for the padding, the corrections and the pass of ``zero_point.run_int8_pass``.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.interpreters import batching, mlir

from jconv.algorithms.cpu import int8
from jconv.core import target
from jconv.core.operands import Operands
from jconv.core.problem import Problem
from jconv.core.requantization import Scaling
from jconv.dispatch import report
from jconv.primitive import composite
from jconv.primitive.definition import unify_varying_axes
from jconv.primitive.lowering import EquationLowering
from jconv.quantization import zero_point
from jconv.quantization.zero_point import QuantizedWeights


class _PassArguments(NamedTuple):
    """The operands of the primitive are the leaves of this pytree."""

    x: Array
    x_zero_point: Array
    weights: QuantizedWeights
    bias: Array | None
    scaling: Scaling | None


def run_quantized_pass(
    problem: Problem,
    implementation: str | None,
    x: Array,
    x_zero_point: Array,
    weights: QuantizedWeights,
    bias: Array | None = None,
    scaling: Scaling | None = None,
) -> Array:
    """The int32 sums for the 8-bit input ``x``; or with ``bias`` and ``scaling``, the result."""
    arguments = _PassArguments(x, x_zero_point, weights, bias, scaling)
    leaves, tree = jax.tree.flatten(arguments)
    options: dict[str, Any] = {"tree": tree, "problem": problem, "implementation": implementation}
    if implementation not in (None, int8.INT8.name) or target.guess_platform() != "cpu":
        return _decompose(*leaves, **options)[0]
    return quantized_pass_p.bind(*unify_varying_axes(leaves), **options)[0]


def _decompose(
    *leaves: Array, tree: Any, problem: Problem, implementation: str | None
) -> list[Array]:
    problem = dataclasses.replace(problem, weight_transform=None)
    return [zero_point.run_int8_pass(problem, implementation, *jax.tree.unflatten(tree, leaves))]


quantized_pass_p = composite.define_composite("jconv_quantized", _decompose)
_batch_decomposition = batching.fancy_primitive_batchers[quantized_pass_p]


def _batch_examples(
    axis_data: Any, leaves: Sequence[Array], axes: Sequence[int | None], **options: Any
) -> tuple[list[Array], list[int | None]]:
    """Merges the mapped axis into the batch, if only ``x`` has it and is not sharded."""
    (x, *other_leaves), (x_axis, *other_axes) = leaves, axes
    has_other_axes = any(axis is not None for axis in other_axes)
    if x_axis is None or has_other_axes or any(jax.typeof(x).sharding.spec):
        return _batch_decomposition(axis_data, leaves, axes, **options)
    stacked = jnp.moveaxis(x, x_axis, 0)
    merged = lax.collapse(stacked, 0, 2)
    options["problem"] = options["problem"].replace_geometry(batch=merged.shape[0])
    (result,) = quantized_pass_p.bind(merged, *other_leaves, **options)
    return [result.reshape(*stacked.shape[:2], *result.shape[1:])], [0]


def _select_kernel(lowering: EquationLowering, problem: Problem) -> report.Selection | None:
    """The selection for ``problem``, if it is the int8 kernel for the whole pass."""
    if lowering.is_partitioned or problem.geometry.is_empty:
        return None
    dispatcher = lowering.dispatcher
    plain_problem = dataclasses.replace(problem, weight_transform=None)
    selected = dispatcher.select_algorithm(dispatcher.localize_problem(plain_problem))
    if selected.algorithm != int8.INT8.name:
        return None
    return dataclasses.replace(selected, problem=dispatcher.localize_problem(problem))


def _lower_for_cpu(
    ctx: Any, *values: Any, tree: Any, problem: Problem, implementation: str | None
) -> Any:
    lowering = EquationLowering(ctx, "cpu", implementation)
    selected = _select_kernel(lowering, problem)
    if selected is None:
        return composite.lower_decomposition(
            _decompose, ctx, *values, tree=tree, problem=problem, implementation=implementation
        )
    report.report_selection(selected)

    @functools.partial(jax.named_call, name="jconv_int8_forward")
    def run_kernel(*leaves: Array) -> list[Array]:
        x, x_zero_point, weights, bias, scaling = jax.tree.unflatten(tree, leaves)
        operands = Operands(x, weights.values, transformed_weights=weights.packed)
        zero_points = int8.ZeroPoints(x_zero_point, weights.zero_point)
        return [int8.run_with_zero_points(problem, operands, zero_points, bias, scaling)]

    return lowering.lower_function(run_kernel, values)


batching.fancy_primitive_batchers[quantized_pass_p] = _batch_examples
mlir.register_lowering(quantized_pass_p, _lower_for_cpu, "cpu")
