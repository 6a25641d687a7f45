"""What one device runs: its shard of a pass, after a halo exchange and before a sum of partials."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import AbstractMesh

from jconv.algorithms.xla import blocking
from jconv.core import epilogue
from jconv.core.backward import BackwardFunction, BackwardProblem, Gradients, SavedValues
from jconv.core.geometry import Geometry
from jconv.core.mesh_axes import AxisNames
from jconv.core.operands import Operands, Outputs
from jconv.core.problem import PassRunner, Problem, Tensor
from jconv.primitive.sharding import MeshSplit, count_shards


def is_axis_aligned(geometry: Geometry, axis: int, shard_count: int) -> bool:
    """Whether along ``axis`` each shard of ``x`` has the same offset from its shard of ``y``."""
    input_size, output_size = geometry.get_shape("x")[axis], geometry.get_shape("y")[axis]
    stride = (1, *geometry.stride)[axis]
    return output_size % shard_count == 0 and input_size == output_size * stride


def is_split_aligned(geometry: Geometry, split: MeshSplit, mesh: AbstractMesh) -> bool:
    """Whether all devices can run the same shard problem under ``split``."""
    return all(
        is_axis_aligned(geometry, axis, count_shards(mesh, mesh_axes))
        for axis, mesh_axes in enumerate(split.positions)
        if mesh_axes
    )


def get_shard_problem(
    problem: Problem, split: MeshSplit, mesh: AbstractMesh
) -> tuple[Problem, dict[int, int]]:
    """One shard of ``problem``, and for each split axis the first lhs row that the shard reads.

    That row is relative to the shard's own first row, so a halo makes it negative.
    """
    geometry, count = problem.geometry, functools.partial(count_shards, mesh)
    shard_problem = problem.replace_geometry(
        groups=geometry.groups // count(split.groups),
        in_channels=geometry.in_channels // count(split.groups + split.in_channels),
        out_channels=geometry.out_channels // count(split.groups + split.out_channels),
    )
    divided_shape = geometry.get_shape("x" if problem.conv_kind == "input_grad" else "y")
    first_rows = {}
    for axis, mesh_axes in enumerate(split.positions):
        if mesh_axes:
            row_count = divided_shape[axis] // count(mesh_axes)
            shard_problem, first_rows[axis] = blocking.get_block_problem(
                shard_problem, axis, row_count
            )
    return shard_problem, first_rows


def run_pass_shard(
    run_pass: PassRunner,
    split: MeshSplit,
    mesh: AbstractMesh,
    problem: Problem,
    operands: Operands[Array],
) -> Outputs[Array]:
    """This device's shards of the outputs of ``problem``, from its shards of the ``operands``."""
    shard_problem, first_rows = get_shard_problem(problem, split, mesh)
    lhs_tensor = problem.operand_tensors.lhs
    # lhs is read beyond its shard, and so is a mask with the same positions.
    halo_tensors = {lhs_tensor, "first_valid_tap"} if lhs_tensor == "y" else {lhs_tensor}

    def add_halo(tensor: Tensor, operand: Array) -> Array:
        if tensor in halo_tensors:
            for axis, first_row in first_rows.items():
                row_count = shard_problem.get_shape(lhs_tensor)[axis]
                operand = _gather_rows(
                    operand, first_row, row_count, axis, split.positions[axis], mesh
                )
        return operand

    operands = jax.tree.map(add_halo, problem.operand_tensors, operands)
    if problem.conv_kind == "filter_grad":
        outputs = run_pass(shard_problem, operands)
        result, bias_grad = _sum_shards((outputs.result, outputs.bias_grad), split.position_axes)
        return outputs._replace(result=result, bias_grad=bias_grad)
    contracted_axes = split.in_channels if problem.conv_kind == "forward" else split.out_channels
    if not contracted_axes:
        return run_pass(shard_problem, operands)
    partial_problem = dataclasses.replace(
        shard_problem.strip_epilogue(), out_dtype=problem.accumulator_dtype
    )
    partial_sums = run_pass(partial_problem, operands.strip_epilogue()).result
    return epilogue.apply_epilogue(
        shard_problem, _sum_shards(partial_sums, contracted_axes), operands
    )


def run_backward_shard(
    run_pass: PassRunner,
    select_fused_kernel: Callable[[BackwardProblem], BackwardFunction | None],
    split: MeshSplit,
    mesh: AbstractMesh,
    problem: BackwardProblem,
    saved: SavedValues,
    output_grad: Array,
) -> Gradients:
    """This device's shards of the gradients, from its shards of ``saved`` and ``output_grad``."""
    if split.has_independent_shards:
        shard_layer, _ = get_shard_problem(problem.layer, split, mesh)
        if run_kernel := select_fused_kernel(dataclasses.replace(problem, layer=shard_layer)):
            gradients = run_kernel(saved, output_grad)
            weights, bias = _sum_shards((gradients.weights, gradients.bias), split.position_axes)
            return gradients._replace(weights=weights, bias=bias)

    def sum_positions(gradient: Array) -> Array:
        return _sum_shards(epilogue.compute_bias_grad(gradient), split.position_axes)

    run_shard = functools.partial(run_pass_shard, run_pass, split, mesh)
    return problem.run_separately(run_shard, saved, output_grad, True, sum_positions)


def _sum_shards[T](partial_sums: T, mesh_axes: AxisNames) -> T:
    return lax.psum(partial_sums, mesh_axes) if mesh_axes else partial_sums


def _gather_rows(
    shard: Array,
    first_row: int,
    row_count: int,
    axis: int,
    mesh_axes: AxisNames,
    mesh: AbstractMesh,
) -> Array:
    """``row_count`` rows from ``first_row``, counted from ``shard``'s; zeros outside the array."""
    shard_size, shard_count = shard.shape[axis], lax.axis_size(mesh_axes)
    if (first_row, row_count) == (0, shard_size):
        return shard
    # ppermute numbers the devices in the mesh's order of the axes, which the split need not have.
    sorted_axes = tuple(sorted(mesh_axes, key=mesh.axis_names.index))
    devices = np.arange(shard_count).reshape([mesh.shape[name] for name in sorted_axes])
    device_by_shard = (
        devices.transpose([sorted_axes.index(name) for name in mesh_axes]).ravel().tolist()
    )
    parts = []
    for distance in range(first_row // shard_size, (first_row + row_count - 1) // shard_size + 1):
        start = first_row - distance * shard_size
        part = lax.slice_in_dim(shard, max(start, 0), min(start + row_count, shard_size), axis=axis)
        if distance:
            receivers = [
                index for index in range(shard_count) if 0 <= index + distance < shard_count
            ]
            permutation = [
                (device_by_shard[index + distance], device_by_shard[index]) for index in receivers
            ]
            part = (
                lax.ppermute(part, sorted_axes, permutation) if receivers else jnp.zeros_like(part)
            )
        parts.append(part)
    return jnp.concatenate(parts, axis)
