"""Other forms of the grouped and sharded convolutions that XLA gets wrong, or gathers."""

from __future__ import annotations

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

from jconv.algorithms.xla import shift_add
from jconv.core.problem import Problem
from jconv.core.target import Target

type Convolve = Callable[[Problem, Array, Array], Array]  # (problem, lhs, rhs) -> their product

# Where these versions split a convolution's window or batch groups, they sum over every device,
# and so multiply the result by the size of any mesh axis that it is not split over.
_SUMS_REPLICAS = jax.__version_info__ < (0, 12)


def convolve_safely(
    convolve: Convolve, problem: Problem, target: Target, lhs: Array, rhs: Array
) -> Array:
    """``convolve(problem, lhs, rhs)``, or an equivalent where XLA mishandles that on ``target``."""
    geometry, is_cpu = problem.geometry, target.platform == "cpu"
    is_grouped = geometry.groups > 1
    if not target.is_partitioned:
        # For these dtypes XLA makes the groups one dense layer, whose zeros spread a NaN.
        is_densified = is_cpu and problem.accumulator_dtype.name.startswith(("float64", "complex"))
        if is_grouped and is_densified:
            return _convolve_each_group(convolve, problem, lhs, rhs)
        return convolve(problem, lhs, rhs)

    may_sum_replicas = _SUMS_REPLICAS and not target.is_on_one_mesh_axis
    if problem.conv_kind == "filter_grad":
        if may_sum_replicas or (is_cpu and is_grouped):  # the second is slow
            return shift_add.compute_filter_grad_by_taps(problem, lhs, rhs)
        return convolve(problem, lhs, rhs)
    if may_sum_replicas:
        rhs = _replicate_taps(rhs)
    is_forward = problem.conv_kind == "forward"
    contracted_channels = geometry.group_in_channels if is_forward else geometry.group_out_channels
    if is_grouped and contracted_channels > 1:
        return _convolve_each_group(convolve, problem, lhs, rhs)
    return convolve(problem, lhs, rhs)


def _convolve_each_group(convolve: Convolve, problem: Problem, lhs: Array, rhs: Array) -> Array:
    """A loop of dense convolutions, for which XLA gathers neither the batch nor a spatial axis."""
    geometry = problem.geometry
    dense_problem = problem.replace_geometry(
        groups=1, in_channels=geometry.group_in_channels, out_channels=geometry.group_out_channels
    )
    stacks = [
        jnp.moveaxis(operand.reshape(*operand.shape[:-1], geometry.groups, -1), -2, 0)
        for operand in (lhs, rhs)
    ]
    results = lax.map(lambda pair: convolve(dense_problem, *pair), stacks)
    return lax.collapse(jnp.moveaxis(results, 0, -2), -2)


def _replicate_taps(w: Array) -> Array:
    """``w``, constrained so that XLA does not split its spatial axes."""
    spec = jax.P(*[None] * (w.ndim - 2), jax.P.UNCONSTRAINED, jax.P.UNCONSTRAINED)
    return lax.with_sharding_constraint(w, spec)
