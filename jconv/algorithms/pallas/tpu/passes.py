"""Adapters from a ``Problem`` and its operands to the TPU kernels."""

from __future__ import annotations

import dataclasses
import functools
import math

import numpy as np
from jax import Array, lax

from jconv.algorithms.common import space_to_depth, tensor_ops
from jconv.algorithms.common.segment_masks import make_segment_masks
from jconv.algorithms.common.space_to_depth import SpaceToDepth
from jconv.algorithms.pallas import common
from jconv.algorithms.xla import nonfinite
from jconv.core.geometry import Geometry
from jconv.core.operands import Operands, Outputs
from jconv.core.problem import Problem
from jconv.core.target import Target
from pallas_kernels.common import ranking
from pallas_kernels.tpu import sequence, sequence_config, spatial, spatial_config
from pallas_kernels.tpu.device_info import TpuDeviceInfo
from pallas_kernels.tpu.problem import OperandTypes, TpuSequenceProblem, TpuSpatialProblem
from pallas_kernels.tpu.sequence_config import TpuSequencePlan
from pallas_kernels.tpu.spatial_plan import TpuSpatialPlan

_COPY_CYCLES_PER_BYTE = 1 / 150  # for a tensor that XLA copies for space-to-depth


def _get_operand_types(problem: Problem) -> OperandTypes:
    vector_count = 1 + len(problem.operand_tensors.requantization_params)
    if problem.conv_kind == "filter_grad":
        return OperandTypes(problem.dtype, problem.dtype, None, vector_count)
    # uint8 is stored as int8 with the same bits: JAX does not test unsigned casts on TPUs.
    out_dtype = np.dtype(np.int8) if problem.out_dtype == np.uint8 else problem.out_dtype
    residual_dtype = problem.sum_dtype if problem.has_residual else None
    return OperandTypes(problem.dtype, out_dtype, residual_dtype, vector_count)


def _make_filter_grad_outputs(problem: Problem, dw: Array, bias_grad: Array) -> Outputs[Array]:
    dw = dw.reshape(problem.get_shape("w")).astype(problem.out_dtype)
    return Outputs(dw, bias_grad=bias_grad if problem.returns_bias_grad else None)


def _orient_filter(problem: Problem, w: Array) -> Array:
    """Return ``w``, flipped and transposed if ``problem`` is an input gradient."""
    if problem.conv_kind == "forward":
        return w
    return tensor_ops.flip_and_transpose_filter(w, problem.geometry.groups)


@dataclasses.dataclass(frozen=True)
class TpuSequenceKernelConfig:
    """An autotuning candidate of the sequence kernels."""

    plan: TpuSequencePlan

    def __str__(self) -> str:
        return str(self.plan.config)

    def run(self, problem: Problem, target: Target, operands: Operands[Array]) -> Outputs[Array]:
        """Compute the outputs of ``problem`` from ``operands``."""
        lhs, rhs, first_valid_tap = operands.lhs, operands.rhs, operands.first_valid_tap
        tap_masks = [] if first_valid_tap is None else make_segment_masks(problem, first_valid_tap)
        if problem.conv_kind == "filter_grad":
            dw, bias_grad = sequence.run_filter_grad(lhs, rhs, plan=self.plan, masks=tap_masks)
            return _make_filter_grad_outputs(problem, dw, bias_grad)
        output = sequence.run_conv(
            lhs,
            _orient_filter(problem, rhs),
            common.make_kernel_epilogue(problem, operands),
            plan=self.plan,
            masks=tap_masks if problem.conv_kind == "forward" else tap_masks[::-1],
        )
        return Outputs(output.view(problem.out_dtype))


def get_sequence_configs(problem: Problem, device: TpuDeviceInfo) -> list[TpuSequenceKernelConfig]:
    """Return the sequence kernels' configs for ``problem`` on ``device``, by estimated cost."""
    (axis,) = common.get_polyphase_axes(problem.geometry, problem.conv_kind)
    kernel_problem = TpuSequenceProblem(
        device,
        _get_operand_types(problem),
        is_filter_grad=problem.conv_kind == "filter_grad",
        batch=problem.geometry.batch,
        axis=axis,
        channels=problem.geometry.in_channels,
        is_segmented=problem.is_segmented,
    )
    return [TpuSequenceKernelConfig(plan) for plan in sequence_config.get_plans(kernel_problem)]


@dataclasses.dataclass(frozen=True)
class TpuSpatialKernelConfig:
    """An autotuning candidate: a space-to-depth ``transform``, and a ``plan`` for its result."""

    transform: SpaceToDepth
    plan: TpuSpatialPlan

    def __str__(self) -> str:
        return f"{self.transform} {self.plan.config}".strip()

    @property
    def estimated_cycles(self) -> float:
        """The cost of the kernel and of the transform's copies."""
        copied_size = sum(
            math.prod(self.transform.geometry.get_shape(tensor))
            for tensor in "xy"
            if self.transform.requires_copy(tensor)
        )
        copied_bytes = copied_size * self.plan.problem.types.dtype.itemsize
        return spatial_config.estimate_cycles(self.plan) + copied_bytes * _COPY_CYCLES_PER_BYTE

    def run(self, problem: Problem, target: Target, operands: Operands[Array]) -> Outputs[Array]:
        """Compute the outputs of ``problem`` from ``operands``, with lax on ``target`` for NaNs."""
        run_kernel = functools.partial(self._run_kernel, problem)
        if self.plan.needs_nonfinite_fallback or self.transform.needs_nan_correction(
            problem.conv_kind
        ):
            return nonfinite.run_with_nonfinite_fallback(problem, target, run_kernel, operands)
        return run_kernel(operands)

    def _run_kernel(self, problem: Problem, operands: Operands[Array]) -> Outputs[Array]:
        lhs, rhs = operands.lhs, operands.rhs
        transform = self.transform
        # Mosaic has no precision between one bfloat16 pass and full float32.
        needs_float32 = problem.dtype == "float32" and problem.precision != lax.Precision.DEFAULT
        precision = lax.Precision.HIGHEST if needs_float32 else lax.Precision.DEFAULT
        if problem.conv_kind == "filter_grad":
            x, dy = transform.transform_tensor("x", lhs), transform.transform_tensor("y", rhs)
            dw, bias_grad = spatial.run_filter_grad(x, dy, plan=self.plan, precision=precision)
            dw = transform.restore_filter_grad(dw.reshape(transform.geometry.get_shape("w")))
            return _make_filter_grad_outputs(problem, dw, transform.restore_bias_grad(bias_grad))
        input_tensor, output_tensor = ("x", "y") if problem.conv_kind == "forward" else ("y", "x")
        epilogue = common.make_kernel_epilogue(problem, operands)
        output = spatial.run_conv(
            transform.transform_tensor(input_tensor, lhs),
            _orient_filter(problem, transform.transform_filter(rhs)),
            transform.transform_epilogue(output_tensor, epilogue),
            plan=self.plan,
            output_shape=transform.geometry.get_shape(output_tensor),
            precision=precision,
        )
        return Outputs(transform.restore_tensor(output_tensor, output).view(problem.out_dtype))


def _get_transforms(geometry: Geometry, is_depthwise: bool) -> dict[Geometry, SpaceToDepth]:
    """Return the transforms to consider for ``geometry``, keyed by the geometry that each gives."""
    if geometry.groups == 1:
        transforms = list(space_to_depth.generate_stem_transforms(geometry))
    else:
        transforms = list(space_to_depth.get_identity_transform(geometry))
    if not is_depthwise:  # one that only moves the strides into the channels
        block = tuple(int(stride > 1) for stride in geometry.stride)
        transforms.append(SpaceToDepth(geometry, block))
    return space_to_depth.deduplicate_transforms(transforms)


@functools.lru_cache(maxsize=256)
def get_spatial_configs(
    problem: Problem, device: TpuDeviceInfo, is_depthwise: bool
) -> list[TpuSpatialKernelConfig]:
    """Return the best config of each family for ``problem`` on ``device``, by estimated cost.

    ``is_depthwise`` selects the vector unit instead of the matrix unit.
    """
    configs = []
    for geometry, transform in _get_transforms(problem.geometry, is_depthwise).items():
        in_channels, out_channels = common.get_group_channel_counts(geometry, problem.conv_kind)
        kernel_problem = TpuSpatialProblem(
            device,
            _get_operand_types(problem),
            is_filter_grad=problem.conv_kind == "filter_grad",
            is_depthwise=is_depthwise,
            batch=geometry.batch,
            axes=common.get_polyphase_axes(geometry, problem.conv_kind),
            groups=geometry.groups,
            group_in_channels=in_channels,
            group_out_channels=out_channels,
        )
        plans = spatial_config.get_plans(kernel_problem)
        configs += [TpuSpatialKernelConfig(transform, plan) for plan in plans]
    return ranking.rank_configs(
        configs,
        get_family=lambda config: spatial_config.get_config_family(config.plan),
        get_cost=lambda config: config.estimated_cycles,
    )
