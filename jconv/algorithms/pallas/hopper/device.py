"""The device requirements and the launch configuration of the Mosaic GPU kernels."""

from __future__ import annotations

from collections.abc import Collection
from typing import TYPE_CHECKING

from jconv.algorithms.pallas import common
from jconv.core.problem import Problem
from jconv.core.target import Target
from pallas_kernels.gpu import device_info

if TYPE_CHECKING:
    from pallas_kernels.gpu.launch import GpuLaunchConfig

_FLOAT_DTYPES = ("bfloat16", "float16", "float32")
_INTERPRETER_SM_COUNT = 2  # so that even a small pass gives each thread block several tiles


def get_unsupported_reason(
    problem: Problem,
    target: Target,
    compute_capabilities: Collection[str],
    integer_dtypes: Collection[str],
) -> str | None:
    """Return why a kernel cannot run ``problem`` on ``target``, or None if it can.

    The kernel supports ``compute_capabilities``, the float dtypes and ``integer_dtypes``.
    """
    if target.compute_capability not in (None, *compute_capabilities):
        supported = " or ".join(compute_capabilities)
        return f"needs compute capability {supported}, not {target.device_kind}"
    return common.get_unsupported_reason(problem, target, (*_FLOAT_DTYPES, *integer_dtypes))


def make_launch_config(target: Target, uses_basic_tma: bool) -> GpuLaunchConfig:
    """Return the launch configuration for ``target``: an H100's, unless a device is attached."""
    from pallas_kernels.gpu.launch import GpuLaunchConfig

    default_sm_count = _INTERPRETER_SM_COUNT if target.interpret else device_info.SM_COUNT
    return GpuLaunchConfig(target.sm_count or default_sm_count, target.interpret, uses_basic_tma)
