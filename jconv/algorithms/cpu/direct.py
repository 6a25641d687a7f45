"""The generated kernels that compute direct sums."""

from __future__ import annotations

import dataclasses
import math

import numpy as np

from jconv.algorithms import base
from jconv.algorithms.cpu import adapter
from jconv.core.problem import Problem
from jconv.core.target import Target
from jconv.cpu_kernels.direct import generator
from jconv.cpu_kernels.direct.plan import plan_stages
from jconv.cpu_kernels.runtime import registry

# From this many terms, and features in a group, XLA's int8 product beats 32-bit multiplications.
_MIN_INT8_PRODUCT_WIDTH = 32
_MAX_UNPACKED_POSITIONS, _MIN_UNPACKED_WEIGHT_BYTES = 16, 1 << 20
_MAX_UNCHECKED_WINDOW = 4096  # positions; the scratch memory of a smaller window is never a problem


def _get_unsupported_reason(problem: Problem, target: Target) -> str | None:
    if reason := adapter.get_unavailable_reason(problem, target):
        return reason
    geometry = problem.geometry
    if (
        math.prod(geometry.dilated_kernel_size) * math.prod(geometry.stride)
        <= _MAX_UNCHECKED_WINDOW
    ):
        return None
    (plan,) = plan_stages(adapter.describe_pass(problem), registry.get_host_machine())
    return adapter.get_scratch_reason(problem, plan.partition)


def _get_depthwise_unsupported_reason(problem: Problem, target: Target) -> str | None:
    return base.get_not_depthwise_reason(problem) or _get_unsupported_reason(problem, target)


def _get_depthwise_not_preferred_reason(problem: Problem, target: Target) -> str | None:
    return "is for layers with several groups" if problem.geometry.groups == 1 else None


def _is_bound_by_weight_packing(problem: Problem) -> bool:
    """Whether a matrix-vector product that reads the weights in place is faster."""
    geometry = problem.geometry
    is_dense_forward = problem.conv_kind == "forward" and geometry.groups == 1
    is_in_place = problem.memory_layout is None and problem.dtype in (np.float32, np.float64)
    weight_bytes = math.prod(geometry.get_shape("w")) * problem.dtype.itemsize
    position_count = geometry.batch * math.prod(geometry.output_size)
    has_little_reuse = (
        position_count <= _MAX_UNPACKED_POSITIONS and weight_bytes >= _MIN_UNPACKED_WEIGHT_BYTES
    )
    return is_dense_forward and is_in_place and has_little_reuse


def _get_not_preferred_reason(problem: Problem, target: Target) -> str | None:
    geometry = problem.geometry
    if _is_bound_by_weight_packing(problem):
        return "packs large weights, which so few output positions do not repay"
    is_deep = geometry.tap_count * geometry.group_in_channels >= _MIN_INT8_PRODUCT_WIDTH
    is_wide = is_deep and (
        geometry.groups == 1 or geometry.group_out_channels >= _MIN_INT8_PRODUCT_WIDTH
    )
    return "multiplies int8 values in 32 bits" if problem.dtype == np.int8 and is_wide else None


DIRECT = adapter.make_algorithm(
    "direct",
    generator.generate_kernel,
    _get_unsupported_reason,
    _get_not_preferred_reason,
    supports_segments=True,
)
# The same generator, under the name that `implementation` has for these layers.
DEPTHWISE = dataclasses.replace(
    DIRECT,
    name="depthwise",
    get_unsupported_reason=_get_depthwise_unsupported_reason,
    get_not_preferred_reason=_get_depthwise_not_preferred_reason,
)
