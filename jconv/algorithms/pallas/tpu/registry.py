"""The TPU algorithms, and the problems and devices that each supports.

The kernels are imported inside functions, so that importing jconv does not import Pallas.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import jax
import numpy as np

from jconv.algorithms import base
from jconv.algorithms.pallas import common
from jconv.core.geometry import Geometry
from jconv.core.problem import Problem
from jconv.core.target import Target

if TYPE_CHECKING:
    from pallas_kernels.tpu.device_info import TpuDeviceInfo

_DEFAULT_DEVICE_KIND = "TPU v4"  # no chip has less VMEM
_MATRIX_UNIT_DTYPES = "bfloat16", "float32", "int8"
_VECTOR_UNIT_DTYPES = *_MATRIX_UNIT_DTYPES, "int16"


def _get_device_kind(target: Target) -> str:
    """Return the kind of the device of ``target``, or else of the mesh's abstract device."""
    if target.device_kind:
        return target.device_kind
    device = jax.sharding.get_abstract_mesh().abstract_device
    is_tpu = device is not None and device.platform == "tpu"
    return device.device_kind if is_tpu else _DEFAULT_DEVICE_KIND


def _get_device_info(target: Target) -> TpuDeviceInfo | None:
    from pallas_kernels.tpu import device_info

    if target.interpret:
        return device_info.INTERPRETER
    return device_info.get_device_info(_get_device_kind(target))


def _get_unsupported_device_reason(problem: Problem, target: Target) -> str | None:
    device, device_kind = _get_device_info(target), _get_device_kind(target)
    if device is None:
        return f"needs a TPU that jax {jax.__version__} has hardware data for, not {device_kind}"
    # The depthwise kernels follow the matrix unit's dtypes too; int16 requires int8 support.
    dtype = np.dtype(np.int8) if problem.dtype.kind == "i" else problem.dtype
    if dtype not in device.mxu_dtypes:
        return f"needs a TPU whose matrix unit supports {dtype}, not {device_kind}"
    return None


def _get_not_sequence_reason(geometry: Geometry) -> str | None:
    if reason := common.get_not_depthwise_reason(geometry):
        return reason
    return None if geometry.stride == (1,) else "needs one axis, with stride 1"


def _get_tap_limit_reason(problem: Problem) -> str | None:
    from pallas_kernels.tpu.sequence_config import MAX_SEGMENTED_TAPS, MAX_TAPS

    max_taps, tap_count = (
        MAX_SEGMENTED_TAPS if problem.is_segmented else MAX_TAPS,
        problem.geometry.tap_count,
    )
    return f"unrolls at most {max_taps} taps, not {tap_count}" if tap_count > max_taps else None


def _make_algorithm(
    name: str,
    get_geometry_reason: Callable[[Geometry], str | None],
    *,
    is_depthwise: bool = False,
    is_sequence: bool = False,
) -> base.Algorithm:
    """Return the algorithm ``name`` for the geometries that ``get_geometry_reason`` accepts.

    ``is_depthwise`` selects the vector unit, and ``is_sequence`` the sequence kernels.
    """
    dtypes = _VECTOR_UNIT_DTYPES if is_depthwise else _MATRIX_UNIT_DTYPES

    def get_configs(problem: Problem, target: Target) -> Sequence[common.RunnableConfig]:
        from jconv.algorithms.pallas.tpu import passes

        device = _get_device_info(target)
        if device is None:
            return []
        if is_sequence:
            return passes.get_sequence_configs(problem, device)
        return passes.get_spatial_configs(problem, device, is_depthwise)

    def get_reason(problem: Problem, target: Target) -> str | None:
        reason = (
            common.get_unsupported_reason(problem, target, dtypes)
            or get_geometry_reason(problem.geometry)
            or _get_unsupported_device_reason(problem, target)
            or (_get_tap_limit_reason(problem) if is_sequence else None)
        )
        if reason is None and not get_configs(problem, target):
            return "has no tile for this layer that fits in VMEM"
        return reason

    return base.Algorithm(
        name,
        common.run_config,
        get_reason,
        kernel_platform="tpu",
        get_configs=get_configs,
        supports_segments=is_sequence,
    )


SEQUENCE = _make_algorithm(
    "tpu_sequence", _get_not_sequence_reason, is_depthwise=True, is_sequence=True
)
DEPTHWISE = _make_algorithm("tpu_depthwise", common.get_not_depthwise_reason, is_depthwise=True)
GROUPED = _make_algorithm("tpu_grouped", common.get_not_grouped_reason)
DENSE = _make_algorithm("tpu_dense", common.get_not_dense_reason)
