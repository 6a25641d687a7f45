"""The ``"matmul"`` algorithm: each pass as a GEMM on the patches of ``x`` (im2col).

If patches do not overlap, as when the kernel size is 1 or equals the stride, extracting them is a
reshape.
"""

from __future__ import annotations

import math

import numpy as np
from jax import Array

from jconv.algorithms import base
from jconv.algorithms.xla import blocking, gemm, patches
from jconv.core import dtypes
from jconv.core.geometry import Geometry
from jconv.core.operands import Operands, Outputs
from jconv.core.problem import Problem
from jconv.core.target import Target

_BLOCK_BYTES = 8 << 20
_MIN_DENSE_BLOCK_SIZE = 512  # positions, to amortize reading the weights
_MAX_PATCH_BYTES = 2 << 30  # on an accelerator, where patches are not extracted in blocks
_MAX_TAP_SLICES = 32  # along one axis; more are slow to compile


def _get_block_size(problem: Problem) -> int:
    geometry = problem.geometry
    if geometry.is_pointwise:  # only an epilogue or a dtype conversion makes a copy
        return blocking.choose_block_size(problem, copies_operands=False)
    patch_bytes = (
        geometry.tap_count
        * geometry.in_channels
        * dtypes.get_cpu_gemm_dtype(problem.dtype).itemsize
    )
    output_bytes = geometry.out_channels * problem.accumulator_dtype.itemsize
    min_block_size = _MIN_DENSE_BLOCK_SIZE if geometry.groups == 1 else 1
    return max(min_block_size, _BLOCK_BYTES // (patch_bytes + output_bytes))


def _split_groups(geometry: Geometry, array: Array) -> Array:
    """Rearrange ``array``, which is ``w`` or ``y``, as ``[groups, rows, group out channels]``."""
    return array.reshape(-1, geometry.groups, geometry.group_out_channels).swapaxes(0, 1)


def _run_im2col_gemm(problem: Problem, target: Target, operands: Operands[Array]) -> Outputs[Array]:
    conv_kind, precision = problem.conv_kind, problem.precision
    dtype = dtypes.get_cpu_gemm_dtype(problem.dtype) if target.platform == "cpu" else problem.dtype

    def convolve_block(geometry: Geometry, lhs: Array, rhs: Array) -> Array:
        if conv_kind == "input_grad":
            dy = _split_groups(geometry, lhs.astype(dtype))
            patch_grads = gemm.run_batched_gemm(conv_kind, dy, rhs, precision)
            return patches.accumulate_patches(geometry, patch_grads)
        x_patches = patches.extract_patches(geometry, lhs.astype(dtype), target)
        if conv_kind == "filter_grad":
            rhs = _split_groups(geometry, rhs.astype(dtype))
        product = gemm.run_batched_gemm(conv_kind, x_patches, rhs, precision)
        return product.swapaxes(0, 1).reshape(geometry.get_shape(problem.result_tensor))

    if conv_kind != "filter_grad":  # the weights are rearranged once for all blocks
        weights = _split_groups(problem.geometry, operands.rhs.astype(dtype))
        operands = operands._replace(rhs=weights)
    return blocking.run_in_blocks(
        problem, target, _get_block_size(problem), convolve_block, operands
    )


def _get_unsupported_reason(problem: Problem, target: Target) -> str | None:
    geometry = problem.geometry
    if target.platform != "cpu" and dtypes.is_inexact(problem.dtype) and not geometry.is_symbolic:
        patch_count = geometry.batch * math.prod(geometry.output_size)
        patch_bytes = (
            patch_count * geometry.tap_count * geometry.in_channels * problem.dtype.itemsize
        )
        if geometry.has_overlapping_windows and patch_bytes > _MAX_PATCH_BYTES:
            return f"would allocate {patch_bytes / 1e9:.0f} GB of im2col patches at once"
    return base.get_symbolic_size_reason(problem)


def _get_not_preferred_reason(problem: Problem, target: Target) -> str | None:
    geometry, is_int8 = problem.geometry, problem.dtype == np.int8
    has_integer_conv = target.platform == "cpu" or (target.platform == "tpu" and is_int8)
    if not dtypes.is_inexact(problem.dtype) and not has_integer_conv:
        return None  # XLA has no int32 convolution for GPUs
    if reason := base.get_not_unsharded_cpu_reason(problem, target):
        return reason
    lax_dilates_input = problem.conv_kind == "input_grad" and max(geometry.stride) > 1
    has_slow_groups = geometry.groups > 1 and geometry.rank > 1
    if not (geometry.tap_count == 1 or lax_dilates_input or has_slow_groups or is_int8):
        return "copies the patches, which is faster only where lax has groups or input dilation"
    axis_slices = [patches.get_tap_slices(geometry, axis) for axis in range(geometry.rank)]
    slice_count = max(len(tap_slices) for _, tap_slices in axis_slices)
    return f"would unroll {slice_count} slices" if slice_count > _MAX_TAP_SLICES else None


ALGORITHM = base.Algorithm(
    "matmul", _run_im2col_gemm, _get_unsupported_reason, _get_not_preferred_reason
)
