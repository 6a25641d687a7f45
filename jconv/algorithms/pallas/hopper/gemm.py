"""The implicit GEMM algorithms: the geometries and the space-to-depth transforms of each.

Pallas is imported only once one of them may run.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
from jax import lax

from jconv.algorithms import base
from jconv.algorithms.common.space_to_depth import (
    SpaceToDepth,
    generate_stem_transforms,
    get_identity_transform,
)
from jconv.algorithms.pallas import common
from jconv.algorithms.pallas.hopper import device
from jconv.core.geometry import Geometry
from jconv.core.operands import Operands, Outputs
from jconv.core.problem import Problem
from jconv.core.target import Target
from pallas_kernels.gpu.device_info import WGMMA_M

if TYPE_CHECKING:
    from jconv.algorithms.pallas.hopper.gemm_config import HopperGemmConfig

_TOEPLITZ_BLOCK_SIZE = WGMMA_M  # spatial positions
_MIN_TOEPLITZ_TAPS = 25
_TOEPLITZ_ELEMENT_ALLOWANCE = 1 << 25  # the matrices may have this size however small x is


def _generate_toeplitz_transforms(geometry: Geometry) -> Iterator[SpaceToDepth]:
    block_widths = (4, 8, 16, 32) if geometry.rank > 1 else ()
    max_elements = max(_TOEPLITZ_ELEMENT_ALLOWANCE, 2 * math.prod(geometry.get_shape("x")))
    for width, is_shifted in itertools.product(
        (*block_widths, _TOEPLITZ_BLOCK_SIZE), (False, True)
    ):
        block_shape = (0, _TOEPLITZ_BLOCK_SIZE // width, width)[-geometry.rank :]
        transform = SpaceToDepth(geometry, block_shape, is_shifted)
        if math.prod(transform.geometry.get_shape("w")) <= max_elements:
            yield transform


def _get_toeplitz_unsupported_reason(geometry: Geometry) -> str | None:
    is_depthwise = geometry.in_channels == geometry.out_channels == geometry.groups
    if not is_depthwise or max(geometry.stride) > 2:
        return "needs groups = channels = features, and stride 1 or 2"
    if geometry.tap_count < _MIN_TOEPLITZ_TAPS:
        return f"needs at least {_MIN_TOEPLITZ_TAPS} taps, not {geometry.tap_count}"
    if not any(_generate_toeplitz_transforms(geometry)):
        return "needs Toeplitz matrices of more than twice the size of the input"
    return None


def _get_batch_major_unsupported_reason(geometry: Geometry) -> str | None:
    if reason := common.get_not_dense_reason(geometry):
        return reason
    if geometry.batch % 8:
        return f"needs a batch size that is a multiple of 8, not {geometry.batch}"
    if geometry.in_channels % 64 or geometry.out_channels % 64:
        return (
            "needs input and output channels that are multiples of 64, "
            f"not {geometry.in_channels} and {geometry.out_channels}"
        )
    return None


def _make_algorithm(
    name: str,
    get_geometry_unsupported_reason: Callable[[Geometry], str | None],
    generate_transforms: Callable[[Geometry], Iterator[SpaceToDepth]] = get_identity_transform,
    uses_basic_tma: bool = False,
) -> base.Algorithm:
    def get_gemm_configs(problem: Problem, target: Target) -> list[HopperGemmConfig]:
        from jconv.algorithms.pallas.hopper import gemm_config

        launch_config = device.make_launch_config(target, uses_basic_tma)
        return gemm_config.get_ranked_configs(problem, launch_config, generate_transforms)

    def get_gemm_unsupported_reason(problem: Problem, target: Target) -> str | None:
        integer_dtypes = () if uses_basic_tma else ("int8",)
        if reason := device.get_unsupported_reason(problem, target, ("9.0",), integer_dtypes):
            return reason
        if reason := get_geometry_unsupported_reason(problem.geometry):
            return reason
        if problem.dtype == jnp.float32 and problem.precision == lax.Precision.HIGHEST:
            return 'precision="highest" rules out float32 on tensor cores'
        return None if get_gemm_configs(problem, target) else "has no tile that fits this layer"

    return base.Algorithm(
        name,
        _run_pass,
        get_gemm_unsupported_reason,
        kernel_platform="cuda",
        get_configs=get_gemm_configs,
        supports_fused_activation_grad=True,
        revision=2,
    )


def _run_pass(
    problem: Problem, target: Target, operands: Operands[jax.Array], *, config: HopperGemmConfig
) -> Outputs[jax.Array]:
    from jconv.algorithms.pallas.hopper import gemm_passes

    return gemm_passes.run_pass(problem, config, operands)


DENSE = _make_algorithm("hopper_dense", common.get_not_dense_reason, generate_stem_transforms)
GROUPED = _make_algorithm("hopper_grouped", common.get_not_grouped_reason)
TOEPLITZ = _make_algorithm(
    "hopper_toeplitz", _get_toeplitz_unsupported_reason, _generate_toeplitz_transforms
)
# Each row of a tile is another batch element, so that every copy is a basic 2-D one.
BATCH_MAJOR = _make_algorithm(
    "hopper_batch_major", _get_batch_major_unsupported_reason, uses_basic_tma=True
)
