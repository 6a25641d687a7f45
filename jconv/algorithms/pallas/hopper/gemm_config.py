"""The configs of the implicit GEMM algorithms: a space-to-depth transform and a kernel plan."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Sequence

import jax.numpy as jnp
import numpy as np

from jconv.algorithms.common.space_to_depth import SpaceToDepth, deduplicate_transforms
from jconv.algorithms.pallas import common
from jconv.core.geometry import Geometry
from jconv.core.problem import Problem
from pallas_kernels.common import ranking
from pallas_kernels.gpu import gemm
from pallas_kernels.gpu.gemm.cost_model import estimate_memory_cycles
from pallas_kernels.gpu.launch import GpuLaunchConfig
from pallas_kernels.gpu.tma import align_channels

GemmPlan = gemm.GemmForwardPlan | gemm.GemmFilterGradPlan


@dataclasses.dataclass(frozen=True)
class HopperGemmConfig:
    """One way to run a pass on the implicit GEMM kernels.

    Attributes:
        problem: The pass, with its positions flattened if it is pointwise.
        transform: The space-to-depth transform of ``problem``, which may be the identity.
        plan: The kernel's plan for the transformed problem.
    """

    problem: Problem
    transform: SpaceToDepth
    plan: GemmPlan

    def __str__(self) -> str:
        """Return the name in the autotuning cache. Changing it invalidates entries."""
        return f"{self.transform} {self.plan}".strip()

    @property
    def estimated_cycles(self) -> float:
        """The plan's estimate, bounded by the memory bandwidth, plus the copies that XLA makes."""
        total_size = copied_size = 0
        for tensor in "xwy":
            *outer_shape, channel_count = self.transform.geometry.get_shape(tensor)
            aligned_count = align_channels(channel_count, self.problem.dtype)
            size = math.prod(outer_shape) * aligned_count
            total_size += size
            if tensor == "w":
                is_copied = not self._reads_stored_weights
            else:
                is_copied = aligned_count != channel_count or self.transform.requires_copy(tensor)
            if is_copied:
                copied_size += size
        plan = self.plan
        memory_cycles = estimate_memory_cycles(plan.problem, total_size)
        cycles = max(plan.estimated_cycles, memory_cycles) + plan.estimated_cycles / 10
        return cycles + estimate_memory_cycles(plan.problem, 2 * copied_size)

    @property
    def _reads_stored_weights(self) -> bool:
        if not isinstance(self.plan, gemm.GemmForwardPlan) or any(self.transform.block):
            return False
        return self.plan.reads_stored_weights


@functools.lru_cache(maxsize=256)
def get_ranked_configs(
    problem: Problem,
    launch_config: GpuLaunchConfig,
    generate_transforms: Callable[[Geometry], Iterator[SpaceToDepth]],
) -> list[HopperGemmConfig]:
    """Return the best config of each family for ``problem``, by increasing estimated cost.

    ``generate_transforms`` yields the space-to-depth transforms to consider for a geometry.
    """
    if problem.conv_kind != "filter_grad":
        problem = dataclasses.replace(problem, activation_grad=None)
    if not launch_config.uses_basic_tma:
        problem = _flatten_pointwise(problem)
    configs = (
        HopperGemmConfig(problem, transform, plan)
        for geometry, transform in deduplicate_transforms(
            generate_transforms(problem.geometry)
        ).items()
        if common.is_addressable(geometry)
        for plan in _get_plans(problem, transform, launch_config)
    )
    return ranking.rank_configs(
        configs, lambda config: config.plan.config_family, lambda config: config.estimated_cycles
    )


def make_gemm_problem(
    problem: Problem, transform: SpaceToDepth, launch_config: GpuLaunchConfig
) -> gemm.GemmProblem:
    """Return the kernel's problem for ``problem`` after ``transform``."""
    geometry = transform.geometry
    batch_size, dtype = geometry.batch, problem.dtype
    if problem.conv_kind == "filter_grad" and dtype == jnp.float32:  # as three bfloat16 products
        batch_size, dtype = 3 * batch_size, np.dtype(jnp.bfloat16)
    group_in_channels, group_out_channels = common.get_group_channel_counts(
        geometry, problem.conv_kind
    )
    return gemm.GemmProblem(
        batch_size=batch_size,
        spatial_axes=common.get_polyphase_axes(geometry, problem.conv_kind),
        group_count=geometry.groups,
        group_in_channels=group_in_channels,
        group_out_channels=group_out_channels,
        dtype=dtype,
        launch_config=launch_config,
        is_input_grad=problem.conv_kind == "input_grad",
        has_inserted_zeros=transform.needs_nan_correction(problem.conv_kind),
    )


def _get_plans(
    problem: Problem, transform: SpaceToDepth, launch_config: GpuLaunchConfig
) -> Sequence[GemmPlan]:
    gemm_problem = make_gemm_problem(problem, transform, launch_config)
    if problem.conv_kind != "filter_grad":
        return gemm.get_forward_plans(gemm_problem, problem.out_dtype, problem.has_residual)
    plans = gemm.get_filter_grad_plans(
        gemm_problem,
        has_activation_grad=bool(problem.activation_grad),
        returns_bias_grad=problem.returns_bias_grad,
        returns_preactivation_grad=problem.returns_preactivation_grad,
    )
    # Where XLA copies dy anyway, it fuses the activation gradient into that copy.
    is_dy_copied = problem.dtype == jnp.float32 or transform.requires_copy("y")
    return [plan for plan in plans if not (plan.config.is_fused and is_dy_copied)]


def _flatten_pointwise(problem: Problem) -> Problem:
    """Reshape a 1×1 ``problem`` to batch size 1 and at most 8 columns, which tiles fill evenly."""
    geometry = problem.geometry
    if geometry.tap_count > 1 or max(geometry.stride) > 1 or any(map(any, geometry.pads)):
        return problem
    position_count = math.prod(geometry.get_shape("x")[:-1])
    column_count = math.gcd(position_count, 8)
    return problem.replace_geometry(
        batch=1,
        input_size=(position_count // column_count, column_count),
        kernel_size=(1, 1),
        stride=(1, 1),
        dilation=(1, 1),
        pads=((0, 0), (0, 0)),
    )
