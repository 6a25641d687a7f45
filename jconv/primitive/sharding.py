"""Sharding propagation: how a pass is split over a mesh, given how its operands are."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
from jax.core import ShapedArray
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec

from jconv.core.geometry import Geometry
from jconv.core.mesh_axes import AxisNames, MeshAxes, get_axis_names
from jconv.core.operands import Operands, Outputs
from jconv.core.problem import Problem, Tensor

# For some of x, w and y: the mesh axes that each of its axes is split over.
type TensorSpecs = Mapping[Tensor, Sequence[AxisNames]]


class MeshSplit(NamedTuple):
    """The mesh axes that each dimension of a pass is split over.

    Attributes:
        positions: Those of the batch, and then of each spatial axis.
        groups: Those of the groups, if there are several.
        in_channels: Those of the input channels, if there is one group.
        out_channels: Those of the output channels, if there is one group.
    """

    positions: tuple[AxisNames, ...]
    groups: AxisNames
    in_channels: AxisNames
    out_channels: AxisNames

    @property
    def position_axes(self) -> AxisNames:
        return sum(self.positions, ())

    @property
    def has_independent_shards(self) -> bool:
        """Whether only the batch and the groups are split, so that no shard reads another."""
        return not any((*self.positions[1:], self.in_channels, self.out_channels))

    def get_spec(self, problem: Problem, tensor: Tensor) -> PartitionSpec:
        """How ``tensor`` of ``problem`` is split."""
        channel_axes = {
            "x": self.groups + self.in_channels,
            "y": self.groups + self.out_channels,
            "first_valid_tap": (),
        }
        entries: list[AxisNames]
        if tensor == "w":
            entries = [*[()] * problem.geometry.rank, self.in_channels, channel_axes["y"]]
        elif tensor == "channel_vector":
            entries = [channel_axes[problem.bias_tensor]]
        else:
            entries = [*self.positions, channel_axes[tensor]]
        return PartitionSpec(*(entry or None for entry in entries))


def get_mesh(avals: Sequence[ShapedArray]) -> AbstractMesh:
    """The mesh in the types ``avals``. It is empty if none of them has one."""
    meshes: list[Any] = [aval.sharding.mesh for aval in avals]
    return next((mesh for mesh in meshes if not mesh.empty), meshes[0])


def count_shards(mesh: AbstractMesh, axes: AxisNames) -> int:
    return math.prod(mesh.shape[name] for name in axes)


def infer_split(
    geometry: Geometry, mesh: AbstractMesh, specs: TensorSpecs, annotated: MeshAxes | None = None
) -> MeshSplit:
    """The split that follows ``specs``, and ``annotated`` on the Auto axes of ``mesh``.

    Positions keep their mesh axes. Channels get those that remain, where their counts divide.
    """
    used_axes: set[Hashable] = set()

    def claim_first(*candidates: AxisNames, size: int = 0) -> AxisNames:
        for axes in candidates:
            if axes and used_axes.isdisjoint(axes) and size % count_shards(mesh, axes) == 0:
                used_axes.update(axes)
                return axes
        return ()

    def get_axes(tensor: Tensor, axis: int) -> AxisNames:
        return specs[tensor][axis] if tensor in specs else ()

    def keep_auto_axes(axes: AxisNames) -> AxisNames:
        return tuple(name for name in axes if name in mesh.auto_axes)

    annotated = annotated or MeshAxes((), (), ())
    annotated_positions = (annotated.batch, *annotated.spatial, *[()] * geometry.rank)
    positions = tuple(
        claim_first(get_axes("x", axis), get_axes("y", axis))
        + keep_auto_axes(annotated_positions[axis])
        for axis in range(geometry.rank + 1)
    )
    out_candidates = get_axes("y", -1), get_axes("w", -1), keep_auto_axes(annotated.features)
    if geometry.groups > 1:
        group_axes = claim_first(get_axes("x", -1), *out_candidates, size=geometry.groups)
        return MeshSplit(positions, group_axes, (), ())
    out_axes = claim_first(*out_candidates, size=geometry.out_channels)
    in_axes = claim_first(get_axes("x", -1), get_axes("w", -2), size=geometry.in_channels)
    return MeshSplit(positions, (), in_axes, out_axes)


def infer_split_from_types(
    problem: Problem, lhs: ShapedArray, rhs: ShapedArray, annotated: MeshAxes | None = None
) -> MeshSplit:
    """The split of ``problem`` that follows the Explicit shardings of ``lhs`` and ``rhs``."""
    tensors = problem.operand_tensors
    specs = {
        tensor: [get_axis_names(entry) for entry in aval.sharding.spec]
        for tensor, aval in ((tensors.lhs, lhs), (tensors.rhs, rhs))
    }
    return infer_split(problem.geometry, get_mesh([lhs, rhs]), specs, annotated)


def infer_output_shardings(
    problem: Problem, avals: Operands[ShapedArray]
) -> Outputs[NamedSharding]:
    """The shardings in the types of the outputs: as the pass is split, where sizes divide."""
    mesh = get_mesh(jax.tree.leaves(avals))
    spec = infer_split_from_types(problem, avals.lhs, avals.rhs).get_spec(
        problem, problem.result_tensor
    )
    if problem.conv_kind == "filter_grad":
        dy_spec = avals.rhs.sharding.spec
        specs = {"w": spec, "channel_vector": PartitionSpec(dy_spec[-1]), "y": dy_spec}
        return jax.tree.map(
            lambda tensor: NamedSharding(mesh, specs[tensor]), problem.output_tensors
        )
    entries = list(spec)
    if not any(avals.rhs.sharding.spec):  # with replicated weights, the channels are split as lhs's
        entries[-1] = avals.lhs.sharding.spec[-1]
    divisible_entries = (
        entry if size % count_shards(mesh, get_axis_names(entry)) == 0 else None
        for entry, size in zip(entries, problem.get_shape(problem.result_tensor))
    )
    result_sharding = NamedSharding(mesh, PartitionSpec(*divisible_entries))
    return jax.tree.map(lambda _: result_sharding, problem.output_tensors)


def use_auto_axes[T](
    function: Callable[..., T], mesh: AbstractMesh, result_shardings: Sequence[NamedSharding]
) -> Callable[..., T]:
    """``function`` under ``mesh``, with the mesh's Explicit axes left to XLA."""
    if mesh.explicit_axes:
        function = jax.sharding.auto_axes(
            function, axes=mesh.explicit_axes, out_sharding=list(result_shardings)
        )
    return use_mesh(function, mesh)


def use_mesh[T](function: Callable[..., T], mesh: AbstractMesh) -> Callable[..., T]:
    """``function`` with ``mesh`` as the current mesh, unless that is empty."""

    def call_under_mesh(*args: Any) -> T:
        with jax.sharding.use_abstract_mesh(mesh):
            return function(*args)

    return function if mesh.empty else call_under_mesh


def check_axis_names(annotated: MeshAxes, mesh: AbstractMesh) -> None:
    for name in annotated.all_names:
        if not mesh.empty and name not in mesh.axis_names:
            raise ValueError(
                f"jconv.sharded names the axis {name!r}, but the mesh has {mesh.axis_names}"
            )
