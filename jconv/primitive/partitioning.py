"""Running a function of shards on every device, with a split that is known or that XLA chooses.

On an Auto mesh the types of arrays do not say how they are split. ``custom_partitioning`` makes XLA
call back once it has propagated the shardings, and the algorithm is selected then, for one shard.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax import Array, lax
from jax.core import ShapedArray
from jax.experimental import xla_metadata
from jax.experimental.custom_partitioning import custom_partitioning
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec

from jconv.core.geometry import Geometry
from jconv.core.mesh_axes import AxisNames
from jconv.core.problem import Problem, Tensor
from jconv.primitive import per_shard, sharding
from jconv.primitive.sharding import MeshSplit, count_shards

type FlatFunction = Callable[..., list[Array]]


@dataclasses.dataclass(frozen=True)
class ShardedComputation:
    """A pass or a backward pass, with its operands and results as flat lists.

    Attributes:
        layer: The pass that gives the tensors their shapes.
        run_shard: ``(split, mesh, *operand shards) -> result shards``, which may use collectives.
    """

    layer: Problem
    operand_tensors: list[Tensor]
    result_tensors: list[Tensor]
    run_shard: Callable[..., list[Array]]

    def get_specs(self, split: MeshSplit) -> tuple[tuple[PartitionSpec, ...], list[PartitionSpec]]:
        """How ``split`` divides each operand, and each result."""
        return (
            tuple(split.get_spec(self.layer, tensor) for tensor in self.operand_tensors),
            [split.get_spec(self.layer, tensor) for tensor in self.result_tensors],
        )


def partition_as(
    computation: ShardedComputation, split: MeshSplit, mesh: AbstractMesh
) -> FlatFunction:
    """``computation`` on whole arrays, divided by ``split``. The axes of ``mesh`` must be Auto."""
    in_specs, out_specs = computation.get_specs(split)
    return jax.shard_map(
        lambda *shards: computation.run_shard(split, mesh, *shards),
        in_specs=in_specs,
        out_specs=out_specs,
        axis_names=set(mesh.axis_names) - set(mesh.manual_axes),
        check_vma=False,
    )


def partition_automatically(
    computation: ShardedComputation, result_types: Sequence[ShapedArray], fingerprint: str
) -> FlatFunction:
    """``computation`` on whole arrays, divided as XLA's sharding propagation suggests.

    The program must run on several devices, outside any ``shard_map``.

    Args:
        result_types: The shape and dtype of each result.
        fingerprint: Identifies the computation. JAX's persistent cache cannot see into the
            callback, and would otherwise confuse two layers with equal shapes.
    """
    uses_x64 = jax.config.jax_enable_x64  # a context that the callback may run outside of

    def partition(mesh: Mesh, operands: Sequence[Any], results: Sequence[Any]) -> tuple[Any, ...]:
        specs: dict[Tensor, list[AxisNames]] = {}
        tensors = computation.operand_tensors + computation.result_tensors
        for tensor, value in zip(tensors, [*operands, *results]):
            if not any(specs.get(tensor, ())):
                specs[tensor] = _decode_sharding(value.sharding, len(value.shape), mesh)
        geometry, abstract_mesh = computation.layer.geometry, mesh.abstract_mesh
        split = sharding.infer_split(geometry, abstract_mesh, specs)
        split = _align_split(geometry, split, abstract_mesh)

        def run_shard(*shards: Array) -> list[Array]:
            # Under the caller's mesh, operations would get constraints that XLA no longer reads.
            with jax.enable_x64(uses_x64), jax.sharding.use_abstract_mesh(AbstractMesh((), ())):
                return computation.run_shard(split, abstract_mesh, *shards)

        in_shardings, out_shardings = jax.tree.map(
            lambda spec: NamedSharding(mesh, spec), computation.get_specs(split)
        )
        return mesh, run_shard, out_shardings, in_shardings

    def declare_results(*arrays: Array) -> list[Array]:
        """With several devices JAX reads only the types from this, and never lowers it."""
        return [lax.empty(each.shape, each.dtype) for each in result_types]

    partitioned = custom_partitioning(declare_results)
    partitioned.def_partition(partition, decode_shardings=False, **_make_sharding_rule(computation))
    return xla_metadata.set_xla_metadata(jconv=fingerprint)(partitioned)


def _make_sharding_rule(computation: ShardedComputation) -> dict[str, Any]:
    """The keywords that tell Shardy which axes of the operands and results are split together."""
    layer, rank = computation.layer, computation.layer.geometry.rank
    spatial, taps = ([f"{letter}{axis}" for axis in range(rank)] for letter in "sk")
    channels = {"x": "i", "y": "o"} if layer.geometry.groups == 1 else {"x": "o", "y": "o"}
    factors: dict[str, list[str]] = {
        "x": ["n", *spatial, channels["x"]],
        "y": ["n", *spatial, channels["y"]],
        "w": [*taps, "i", channels["y"]],
        "channel_vector": [channels[layer.bias_tensor]],
        "first_valid_tap": ["n", *spatial, "m"],
    }
    operands, results = (
        ", ".join(" ".join(factors[tensor]) for tensor in tensors)
        for tensors in (computation.operand_tensors, computation.result_tensors)
    )
    return {"sharding_rule": f"{operands} -> {results}", "permutation_factors": tuple(spatial)}


def make_callback_mesh(axis_sizes: Sequence[int]) -> Mesh:
    """The mesh that the callback of :func:`partition_automatically` gets, for ``axis_sizes``.

    It has one axis for each prime factor, as XLA may split over a part of a mesh axis. Its devices
    only label the positions of the program's own.
    """
    sizes = []
    for size in axis_sizes:
        for divisor in range(2, size + 1):
            while size % divisor == 0:
                sizes.append(divisor)
                size //= divisor
    names = tuple(f"factor{index}" for index in range(len(sizes)))
    return Mesh(np.array(jax.devices()[: math.prod(sizes)]).reshape(sizes), names)


def _decode_sharding(
    array_sharding: jax.sharding.Sharding, ndim: int, mesh: Mesh
) -> list[AxisNames]:
    """The axes of ``mesh`` that ``array_sharding`` splits each array axis over, outermost first.

    An inexact answer costs only a resharding, because XLA obeys the shardings that it is given.
    """
    slices = array_sharding.devices_indices_map((mesh.size,) * ndim)
    steps = {}  # for each mesh axis, how far the shard moves along each array axis
    for name, index in zip(mesh.axis_names, np.eye(len(mesh.axis_names), dtype=int)):
        steps[name] = [each.start or 0 for each in slices[mesh.devices[tuple(index)]]]
    return [
        tuple(
            sorted(
                (name for name in steps if steps[name][axis]), key=lambda name: -steps[name][axis]
            )
        )
        for axis in range(ndim)
    ]


def _align_split(geometry: Geometry, split: MeshSplit, mesh: AbstractMesh) -> MeshSplit:
    """``split`` with each mesh axis that gives unaligned shards moved to a dimension it divides.

    A mesh axis that divides no dimension is dropped, so its devices compute the same shard.
    """
    positions: list[AxisNames] = [()] * len(split.positions)

    def try_position(axis: int, name: Any) -> bool:
        mesh_axes = (*positions[axis], name)
        is_aligned = per_shard.is_axis_aligned(geometry, axis, count_shards(mesh, mesh_axes))
        if is_aligned:
            positions[axis] = mesh_axes
        return is_aligned

    unaligned = [
        name
        for axis, mesh_axes in enumerate(split.positions)
        for name in mesh_axes
        if not try_position(axis, name)
    ]
    is_grouped = geometry.groups > 1
    channel_count = geometry.groups if is_grouped else geometry.out_channels
    channel_axes = split.groups if is_grouped else split.out_channels
    for name in unaligned:
        is_moved = any(try_position(axis, name) for axis in range(len(positions)))
        if not is_moved and channel_count % count_shards(mesh, (*channel_axes, name)) == 0:
            channel_axes += (name,)
    split = split._replace(positions=tuple(positions))
    return (
        split._replace(groups=channel_axes)
        if is_grouped
        else split._replace(out_channels=channel_axes)
    )


def guess_data_parallel_shard(problem: Problem, device_count: int) -> Problem:
    """The shard of ``problem`` if its batch is split over as many devices as divide it."""
    batch = problem.geometry.batch
    return problem.replace_geometry(batch=batch // math.gcd(batch, device_count))
