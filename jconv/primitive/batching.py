"""``vmap``: the mapped axis is merged into the batch, the channels or the groups of one pass."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import mapped_aval
from jax.interpreters import batching

from jconv.core import epilogue
from jconv.core.arguments import Shape
from jconv.core.operands import Operands, Outputs
from jconv.core.problem import Problem, Tensor
from jconv.primitive import sharding
from jconv.primitive.definition import bind_pass, conv_p

type MappedAxes = Operands[Any]  # each operand's mapped axis, or None


class _Destination(NamedTuple):
    """The axis of a tensor that the mapped axis is merged into.

    That axis is divided into ``block_count`` blocks, and the mapped axis is outermost in each.
    """

    axis: int
    block_count: int = 1


def _merge_into_problem(
    problem: Problem, mapped_tensors: set[Tensor], size: int
) -> tuple[Problem, dict[Tensor, _Destination]]:
    """One larger pass, for a mapped axis of ``size`` that two or three of x, w and y share."""
    geometry = problem.geometry
    in_channels, out_channels = geometry.in_channels * size, geometry.out_channels * size
    if mapped_tensors == {"x", "y"}:
        merged = problem.replace_geometry(batch=geometry.batch * size)
        return merged, dict.fromkeys(("x", "y", "first_valid_tap"), _Destination(0))

    in_each_group = _Destination(-1, geometry.groups)
    destinations: dict[Tensor, _Destination]
    is_depthwise = geometry.group_in_channels == 1  # stays depthwise, and keeps its algorithms
    if mapped_tensors == {"w", "y"} and not is_depthwise:
        merged = problem.replace_geometry(out_channels=out_channels)
        destinations = {"w": in_each_group, "y": in_each_group}
    elif mapped_tensors == {"x", "w"} and not is_depthwise:
        merged = problem.replace_geometry(in_channels=in_channels)
        destinations = {"x": in_each_group, "w": _Destination(-2)}
    else:
        merged = problem.replace_geometry(
            in_channels=in_channels, out_channels=out_channels, groups=geometry.groups * size
        )
        destinations = dict.fromkeys(("x", "w", "y"), _Destination(-1))
    if problem.bias_tensor in destinations:
        destinations["channel_vector"] = destinations[problem.bias_tensor]
    return merged, destinations


def _merge_mapped_axis(stacked: Array, destination: _Destination) -> Array:
    """``stacked`` with its leading axis merged into ``destination``."""
    size, *shape = stacked.shape
    axis, block_count = destination.axis % len(shape), destination.block_count
    outer, length, inner = shape[:axis], shape[axis], shape[axis + 1 :]
    blocks = stacked.reshape(size, *outer, block_count, length // block_count, *inner)
    return jnp.moveaxis(blocks, 0, axis + 1).reshape(*outer, size * length, *inner)


def _split_mapped_axis(merged: Array, destination: _Destination, size: int, shape: Shape) -> Array:
    """The inverse of :func:`_merge_mapped_axis`: a stack of ``size`` arrays of ``shape``."""
    axis, block_count = destination.axis % len(shape), destination.block_count
    outer, length, inner = shape[:axis], shape[axis], shape[axis + 1 :]
    blocks = merged.reshape(*outer, block_count, size, length // block_count, *inner)
    return jnp.moveaxis(blocks, axis + 1, 0).reshape(size, *shape)


def _run_mapped_pass(
    problem: Problem,
    implementation: str | None,
    size: int,
    axes: MappedAxes,
    operands: Operands[Array],
) -> Outputs[Array]:
    """The outputs of a pass that is mapped over ``axes``, each with the mapped axis first."""
    product_problem, product_axes = problem.strip_epilogue(), axes.strip_epilogue()

    def map_epilogue(product: Array, product_axis: int | None) -> Outputs[Array]:
        apply_epilogue = functools.partial(epilogue.apply_epilogue, problem)
        return jax.vmap(apply_epilogue, (product_axis, axes))(product, operands)

    if size == 0:
        return map_epilogue(
            jnp.zeros(problem.get_shape(problem.result_tensor), problem.sum_dtype), None
        )
    if not jax.tree.leaves(product_axes):  # only the epilogue's operands are mapped
        product = bind_pass(product_problem, operands.strip_epilogue(), implementation).result
        return map_epilogue(product, None)

    tensors = problem.operand_tensors
    pairs = (tensors.lhs, axes.lhs), (tensors.rhs, axes.rhs)
    mapped_tensors = {tensor for tensor, axis in pairs if axis is not None} | {
        problem.result_tensor
    }
    if axes.first_valid_tap is not None:
        if "w" in mapped_tensors:  # the channels of one pass cannot differ in their segments
            return _run_sequentially(problem, implementation, axes, operands)
        mapped_tensors = {"x", "y"}
    merged_problem, destinations = _merge_into_problem(problem, mapped_tensors, size)

    has_mapped_vector = jax.tree.leaves((axes.bias, axes.requantization_params))
    if (has_mapped_vector or problem.returns_bias_grad) and "channel_vector" not in destinations:
        products = _run_mapped_pass(
            product_problem, implementation, size, product_axes, operands.strip_epilogue()
        )
        return map_epilogue(products.result, 0)

    def merge_operand(tensor: Tensor, operand: Array, axis: int | None) -> Array:
        if tensor not in destinations:
            return operand
        return _merge_mapped_axis(batching.bdim_at_front(operand, axis, size), destinations[tensor])

    def split_output(tensor: Tensor, output: Array) -> Array:
        return _split_mapped_axis(output, destinations[tensor], size, problem.get_shape(tensor))

    merged_operands = jax.tree.map(merge_operand, tensors, operands, axes)
    merged_outputs = bind_pass(merged_problem, merged_operands, implementation)
    return jax.tree.map(split_output, problem.output_tensors, merged_outputs)


def _run_sequentially(
    problem: Problem, implementation: str | None, axes: MappedAxes, operands: Operands[Array]
) -> Outputs[Array]:
    """The outputs of a mapped pass, from a loop with one pass for each index of the mapped axis."""

    def stack_operand(operand: Array, axis: int | None) -> Array | None:
        return None if axis is None else jnp.moveaxis(operand, axis, 0)

    def run_one(slices: Operands[Any]) -> Outputs[Array]:
        selected = jax.tree.map(lambda whole, row: whole if row is None else row, operands, slices)
        return bind_pass(problem, selected, implementation)

    return jax.lax.map(run_one, jax.tree.map(stack_operand, operands, axes))


def _batch_pass(
    axis_data: Any,
    arrays: Sequence[Array],
    flat_axes: Sequence[int | None],
    *,
    problem: Problem,
    implementation: str | None,
) -> tuple[list[Array], list[int | None]]:
    operands, axes = problem.unflatten_operands(arrays), problem.unflatten_operands(flat_axes)
    if not jax.tree.leaves(axes):
        results = jax.tree.leaves(bind_pass(problem, operands, implementation))
        return results, [None] * len(results)
    size = next(array.shape[axis] for array, axis in zip(arrays, flat_axes) if axis is not None)
    avals = [jax.typeof(array) for array in arrays]

    def run(operands: Operands[Array]) -> list[Array]:
        mapped_problem, mapped_axes = problem, axes
        if jax.tree.leaves((axes.rhs, axes.transformed_weights)):
            mapped_problem, operands = problem.strip_weight_transform(operands)
            mapped_axes = axes._replace(transformed_weights=())
        outputs = _run_mapped_pass(mapped_problem, implementation, size, mapped_axes, operands)
        return jax.tree.leaves(outputs)

    if any(any(aval.sharding.spec) for aval in avals):
        # Merging reshapes across sharded axes, which Explicit meshes refuse: leave that to XLA.
        shardings = _infer_mapped_shardings(problem, avals, flat_axes)
        results = sharding.use_auto_axes(run, sharding.get_mesh(avals), shardings)(operands)
    else:
        results = run(operands)
    return results, [0] * len(results)


def _infer_mapped_shardings(
    problem: Problem, avals: Sequence[Any], axes: Sequence[int | None]
) -> list[jax.NamedSharding]:
    """The sharding of each output of a mapped pass, whose mapped axis is first."""
    pairs = list(zip(avals, axes))
    mapped_entry = next(aval.sharding.spec[axis] for aval, axis in pairs if axis is not None)
    slice_avals: Operands[Any] = problem.unflatten_operands(
        aval if axis is None else mapped_aval(aval.shape[axis], axis, aval) for aval, axis in pairs
    )
    shardings = jax.tree.leaves(sharding.infer_output_shardings(problem, slice_avals))
    return [each.update(spec=jax.P(mapped_entry, *each.spec)) for each in shardings]


batching.fancy_primitive_batchers[conv_p] = _batch_pass
