"""The generated kernels for Winograd's algorithm."""

from __future__ import annotations

from jconv.algorithms import base
from jconv.algorithms.cpu import adapter
from jconv.core.problem import Problem
from jconv.core.target import Target
from jconv.cpu_kernels.direct.plan import plan_stages
from jconv.cpu_kernels.runtime import registry
from jconv.cpu_kernels.sizes import cdiv
from jconv.cpu_kernels.winograd import generator
from jconv.cpu_kernels.winograd.plan import plan_pass
from jconv.cpu_kernels.winograd.toom_cook import MAX_PRODUCTS

_MIN_ESTIMATED_SPEEDUP = 1.15  # over the direct kernel, as estimates are inexact
_MIN_GROUP_WIDTH = 8  # channels and features, below which the transforms cost more than they save


def _get_unsupported_reason(problem: Problem, target: Target) -> str | None:
    if reason := adapter.get_unavailable_reason(problem, target) or base.get_exact_result_reason(
        problem
    ):
        return reason
    geometry = problem.geometry
    if geometry.rank > 3 or any(
        k > (MAX_PRODUCTS - 1) * s for k, s in zip(geometry.kernel_size, geometry.stride)
    ):
        return f"needs at most three axes, with up to {MAX_PRODUCTS - 1} taps for each stride"
    # Taps in the padding add rounding errors and no signal.
    if any(
        2 * cdiv(n, d) < k
        for n, k, d in zip(geometry.input_size, geometry.kernel_size, geometry.dilation)
    ):
        return "needs an image that holds at least half of the taps along each axis"
    plan = plan_pass(adapter.describe_pass(problem), registry.get_host_machine())
    return adapter.get_scratch_reason(problem, plan.partition) if plan else "has too many products"


def _get_not_preferred_reason(problem: Problem, target: Target) -> str | None:
    geometry = problem.geometry
    if (
        not geometry.has_overlapping_windows
        or min(geometry.group_in_channels, geometry.group_out_channels) < _MIN_GROUP_WIDTH
    ):
        return f"needs overlapping windows and {_MIN_GROUP_WIDTH} channels in a group to be faster"
    kernel_problem, machine = adapter.describe_pass(problem), registry.get_host_machine()
    plan, (direct_plan,) = plan_pass(kernel_problem, machine), plan_stages(kernel_problem, machine)
    if plan and plan.partition.cycles * _MIN_ESTIMATED_SPEEDUP < direct_plan.partition.cycles:
        return None
    return "is not estimated to be faster than a direct sum at these sizes"


WINOGRAD = adapter.make_algorithm(
    "winograd",
    generator.generate_kernel,
    _get_unsupported_reason,
    _get_not_preferred_reason,
    requires_fast_math=True,
)
