"""Slicing and joining arrays on a mesh with Explicit axes, which reject that along a split axis."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import Array
from jax.core import ShapedArray

from jconv.core import mesh_axes
from jconv.core.arguments import Shape
from jconv.core.layouts import Layout
from jconv.core.operands import Operands
from jconv.core.problem import Problem
from jconv.primitive import sharding


def run_pass_on_auto_axes(
    run_pass: Callable[[Problem, Operands[Array]], Array],
    problem: Problem,
    operands: Operands[Array],
) -> Array:
    """``run_pass(problem, operands)`` with Explicit axes as Auto, typed as the primitive."""
    avals: Operands[ShapedArray] = jax.tree.map(jax.typeof, operands)
    mesh = sharding.get_mesh(jax.tree.leaves(avals))
    if not any(any(aval.sharding.spec) for aval in jax.tree.leaves(avals)):
        return run_pass(problem, operands)
    split = sharding.infer_split_from_types(problem, avals.lhs, avals.rhs, problem.mesh_axes)
    batch_axes, *spatial_axes = split.positions
    axes = mesh_axes.MeshAxes(batch_axes, tuple(spatial_axes), split.groups + split.out_channels)
    annotated = dataclasses.replace(problem, mesh_axes=axes)
    result_sharding = sharding.infer_output_shardings(problem, avals).result
    function = sharding.use_auto_axes(
        lambda operands: [run_pass(annotated, operands)], mesh, [result_sharding]
    )
    return function(operands)[0]


def run_stream_on_auto_axes(
    run_layer: Callable[..., list[Array]], layout: Layout, x: Array, *arrays: Any
) -> list[Array]:
    """``run_layer(x, *arrays)``, which returns an output and a state, with Explicit axes as Auto.

    Both results are split as ``x`` is in ``layout``, except along the state's time axis and along
    any axis whose size the mesh does not divide.
    """
    avals = [jax.typeof(array) for array in jax.tree.leaves((x, arrays))]
    if not any(any(aval.sharding.spec) for aval in avals):
        return run_layer(x, *arrays)
    mesh, x_spec = sharding.get_mesh(avals), tuple(avals[0].sharding.spec)
    entries: Any = layout.split_shape("x", x_spec)
    batch_entries, spatial_entries, channel_entry = entries
    state_spec = layout.join_shape(batch_entries, (None, *spatial_entries[1:]), channel_entry)

    def make_sharding(shape: Shape, spec: Sequence[Any]) -> jax.NamedSharding:
        counts = (sharding.count_shards(mesh, mesh_axes.get_axis_names(entry)) for entry in spec)
        divisible = (None if size % n else entry for size, n, entry in zip(shape, counts, spec))
        return jax.NamedSharding(mesh, jax.P(*divisible))

    types = jax.tree.map(lambda array: jax.ShapeDtypeStruct(array.shape, array.dtype), (x, *arrays))
    y_type, state_type = jax.eval_shape(run_layer, *types)
    shardings = [make_sharding(y_type.shape, x_spec), make_sharding(state_type.shape, state_spec)]
    batch_axes: Any = sum(map(mesh_axes.get_axis_names, batch_entries), ())
    with mesh_axes.sharded(batch_axes, spatial=list(spatial_entries), features=channel_entry):
        return sharding.use_auto_axes(run_layer, mesh, shardings)(x, *arrays)
