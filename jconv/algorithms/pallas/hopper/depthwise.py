"""The algorithms that run the depthwise kernels. Pallas is imported only once one may run."""

from __future__ import annotations

import dataclasses
import functools
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp

from jconv.algorithms import base
from jconv.algorithms.common.segment_masks import make_segment_masks
from jconv.algorithms.pallas import common
from jconv.algorithms.pallas.hopper import device
from jconv.core.backward import BackwardProblem, Gradients, SavedValues
from jconv.core.operands import Operands, Outputs
from jconv.core.problem import Problem
from jconv.core.target import Target

if TYPE_CHECKING:
    from pallas_kernels.gpu.depthwise import DepthwisePlan, DepthwiseProblem

Array = jax.Array


def _make_kernel_problem(
    problem: Problem, target: Target, uses_basic_tma: bool
) -> DepthwiseProblem:
    from pallas_kernels.gpu import depthwise

    geometry, is_filter_grad = problem.geometry, problem.conv_kind == "filter_grad"
    return depthwise.DepthwiseProblem(
        conv_kind=problem.conv_kind,
        batch_size=geometry.batch,
        conv_axes=common.get_conv_axes(geometry),
        channel_count=geometry.in_channels,
        dtype=problem.dtype,
        out_dtype=problem.dtype if is_filter_grad else problem.out_dtype,
        has_residual=bool(problem.activation_grad) if is_filter_grad else problem.has_residual,
        stores_output=not is_filter_grad or problem.returns_preactivation_grad,
        launch_config=device.make_launch_config(target, uses_basic_tma),
        is_segmented=problem.is_segmented,
    )


def _get_plans(problem: Problem, target: Target, uses_basic_tma: bool) -> list[DepthwisePlan]:
    from pallas_kernels.gpu import depthwise

    return depthwise.get_plans(_make_kernel_problem(problem, target, uses_basic_tma))


def _make_segment_mask(problem: Problem, first_valid_tap: Array | None) -> Array | None:
    if first_valid_tap is None:
        return None
    return jnp.concatenate(make_segment_masks(problem, first_valid_tap), -1)


def _run_pass(
    problem: Problem, target: Target, operands: Operands[Array], *, config: DepthwisePlan
) -> Outputs[Array]:
    from pallas_kernels.gpu import depthwise

    lhs, rhs, activation = operands.lhs, operands.rhs, problem.activation_grad
    segment_mask = _make_segment_mask(problem, operands.first_valid_tap)
    if problem.conv_kind != "filter_grad":
        epilogue = common.make_kernel_epilogue(problem, operands)
        return Outputs(
            depthwise.compute_conv(lhs, rhs, epilogue, plan=config, segment_mask=segment_mask)
        )
    weight_grad, bias_grad, preactivation_grad = depthwise.compute_filter_grad(
        lhs,
        rhs,
        operands.activation_residual,
        plan=config,
        apply_activation_grad=activation.multiply_by_derivative if activation else None,
        segment_mask=segment_mask,
    )
    return Outputs(
        weight_grad.reshape(problem.get_shape("w")).astype(problem.out_dtype),
        bias_grad=bias_grad if problem.returns_bias_grad else None,
        preactivation_grad=preactivation_grad,
    )


def get_backward_plans(problem: BackwardProblem, target: Target) -> list[DepthwisePlan]:
    """Return the plans of the backward kernel; none if the passes should run separately."""
    from pallas_kernels.gpu import depthwise

    layer, required = problem.layer, problem.required
    # A residual's gradient is the preactivation gradient, which the kernel does not store.
    stores_gradient = required.residual and problem.activation
    if problem.is_transposed or stores_gradient or not (required.input and required.weights):
        return []
    if layer.geometry.tap_count > depthwise.MAX_BACKWARD_TAPS:
        return []
    kernel_problem = dataclasses.replace(
        _make_kernel_problem(problem.input_pass, target, uses_basic_tma=False),
        conv_kind="backward",
        has_residual=problem.activation is not None,
    )
    return depthwise.get_plans(kernel_problem)


def run_backward_kernel(
    problem: BackwardProblem, plan: DepthwisePlan, saved: SavedValues, output_grad: Array
) -> Gradients:
    """Return the required gradients of ``problem``, from one kernel with ``plan``."""
    from pallas_kernels.gpu import depthwise

    layer, required, activation = problem.layer, problem.required, problem.activation
    segment_mask = _make_segment_mask(problem.input_pass, saved.first_valid_tap)
    input_grad, weight_grad, bias_grad = depthwise.compute_backward(
        depthwise.DepthwiseBackwardOperands(
            saved.input, saved.weights, output_grad, saved.activation_residual, segment_mask
        ),
        plan=plan,
        apply_activation_grad=activation.multiply_by_derivative if activation else None,
    )
    return Gradients(
        input_grad,
        weight_grad.reshape(layer.get_shape("w")).astype(layer.dtype),
        bias_grad if required.bias else None,
        output_grad if required.residual else None,
    )


def _run_backward(
    problem: BackwardProblem, target: Target, saved: SavedValues, output_grad: Array
) -> Gradients:
    return run_backward_kernel(problem, get_backward_plans(problem, target)[0], saved, output_grad)


def _get_unsupported_reason(problem: Problem, target: Target, uses_basic_tma: bool) -> str | None:
    if reason := device.get_unsupported_reason(problem, target, ("9.0", "10.0"), ("int8", "int16")):
        return reason
    if reason := common.get_not_depthwise_reason(problem.geometry):
        return reason
    if problem.has_residual and problem.dtype.kind == "i":
        return f"does not support a residual with dtype {problem.dtype}"
    from pallas_kernels.gpu import depthwise

    tap_count = problem.geometry.tap_count
    if tap_count > depthwise.MAX_TAPS:
        return f"keeps at most {depthwise.MAX_TAPS} taps in registers, not {tap_count}"
    if not _get_plans(problem, target, uses_basic_tma):
        return (
            f"has no tile that fits in shared memory with stride={problem.geometry.stride} "
            f"and dilation={problem.geometry.dilation}"
        )
    return None


def _make_algorithm(name: str, uses_basic_tma: bool) -> base.Algorithm:
    return base.Algorithm(
        name,
        _run_pass,
        functools.partial(_get_unsupported_reason, uses_basic_tma=uses_basic_tma),
        run_backward=None if uses_basic_tma else _run_backward,
        supports_backward=lambda problem, target: bool(get_backward_plans(problem, target)),
        kernel_platform="cuda",
        get_configs=functools.partial(_get_plans, uses_basic_tma=uses_basic_tma),
        supports_fused_activation_grad=True,
        supports_segments=True,
        revision=1 if uses_basic_tma else 2,
    )


DEPTHWISE = _make_algorithm("hopper_depthwise", uses_basic_tma=False)
# Reads a copy of the input that includes the leading padding, so that no coordinate is negative.
DEPTHWISE_PADDED = _make_algorithm("hopper_depthwise_padded", uses_basic_tma=True)
