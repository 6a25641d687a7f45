"""A pass on the implicit GEMM kernels: space-to-depth, the kernel, and the inverse transform."""

from __future__ import annotations

import jax
import jax.numpy as jnp
from jax import lax

from jconv.algorithms.pallas import common
from jconv.algorithms.pallas.hopper.gemm_config import HopperGemmConfig
from jconv.core.epilogue import compute_bias_grad
from jconv.core.operands import Operands, Outputs
from jconv.core.problem import Problem
from pallas_kernels.common.epilogue import KernelEpilogue
from pallas_kernels.gpu import gemm
from pallas_kernels.gpu.gemm.nan_correction import mark_real_zeros

Array = jax.Array


def run_pass(
    problem: Problem, config: HopperGemmConfig, operands: Operands[Array]
) -> Outputs[Array]:
    """Compute the outputs of ``problem`` from ``operands``, with ``config``."""
    # config.problem may have flattened positions.
    operands = _reshape_arrays(operands, config.problem.get_operand_types())
    lhs, rhs = operands.lhs, operands.rhs
    if isinstance(config.plan, gemm.GemmFilterGradPlan):
        outputs = _run_filter_grad(config, config.plan, lhs, rhs, operands.activation_residual)
    else:
        epilogue = common.make_kernel_epilogue(config.problem, operands)
        outputs = Outputs(_run_conv(config, config.plan, lhs, rhs, epilogue))
    return _reshape_arrays(outputs, problem.get_output_types())


def _reshape_arrays[Tree](arrays: Tree, types: object) -> Tree:
    """Give each leaf of ``arrays`` the shape of the same leaf of ``types``."""
    return jax.tree.map(lambda array, spec: array.reshape(spec.shape), arrays, types)


def _run_conv(
    config: HopperGemmConfig,
    plan: gemm.GemmForwardPlan,
    lhs: Array,
    weights: Array,
    epilogue: KernelEpilogue,
) -> Array:
    """Compute the forward pass if ``lhs`` is ``x``, or the input gradient if it is ``dy``."""
    problem, transform = config.problem, config.transform
    is_forward = problem.conv_kind == "forward"
    input_tensor, output_tensor = ("x", "y") if is_forward else ("y", "x")
    if plan.needs_nan_correction:
        weights = mark_real_zeros(weights)
    output = gemm.compute_conv(
        transform.transform_tensor(input_tensor, lhs),
        transform.transform_filter(weights),
        transform.transform_epilogue(output_tensor, epilogue),
        plan=plan,
        output_shape=transform.geometry.get_shape(output_tensor),
    )
    return transform.restore_tensor(output_tensor, output)


def _run_filter_grad(
    config: HopperGemmConfig,
    plan: gemm.GemmFilterGradPlan,
    x: Array,
    dy: Array,
    activation_residual: Array | None,
) -> Outputs[Array]:
    """Compute the weight gradient, then the bias and preactivation gradients if requested."""
    problem, transform = config.problem, config.transform
    apply_activation_grad = (
        problem.activation_grad.multiply_by_derivative if problem.activation_grad else None
    )
    if plan.config.is_fused:
        weight_grad, bias_grad, preactivation_grad = gemm.compute_filter_grad(
            transform.transform_tensor("x", x),
            *jax.tree.map(
                lambda array: transform.transform_tensor("y", array), (dy, activation_residual)
            ),
            plan=plan,
            apply_activation_grad=apply_activation_grad,
        )
        if bias_grad is not None:
            bias_grad = transform.restore_bias_grad(bias_grad)
        if preactivation_grad is not None:
            preactivation_grad = transform.restore_tensor("y", preactivation_grad)
    else:
        rhs = dy
        if apply_activation_grad and activation_residual is not None:
            rhs = apply_activation_grad(activation_residual, dy)
        kernel_x, kernel_dy = _split_into_bfloat16(x, rhs) if x.dtype == jnp.float32 else (x, rhs)
        if plan.problem.has_inserted_zeros:
            kernel_dy = mark_real_zeros(kernel_dy)
        weight_grad = gemm.compute_filter_grad(
            transform.transform_tensor("x", kernel_x),
            transform.transform_tensor("y", kernel_dy),
            plan=plan,
        ).weight_grad
        bias_grad = compute_bias_grad(rhs) if plan.returns_bias_grad else None
        preactivation_grad = rhs if plan.returns_preactivation_grad else None

    weight_grad = transform.restore_filter_grad(weight_grad).astype(problem.out_dtype)
    return Outputs(weight_grad, bias_grad=bias_grad, preactivation_grad=preactivation_grad)


def _split_into_bfloat16(x: Array, dy: Array) -> tuple[Array, Array]:
    """Return bfloat16 arrays of three times the batch, whose products approximate ``x`` by ``dy``.

    TF32 products can contract only the last axis, and the filter gradient contracts the positions.
    """

    def split_high_low(array: Array) -> tuple[Array, Array]:
        limit = float(jnp.finfo(jnp.bfloat16).max)
        high = lax.reduce_precision(array.clip(-limit, limit), exponent_bits=8, mantissa_bits=7)
        return high.astype(jnp.bfloat16), (array - high).astype(jnp.bfloat16)

    (x_high, x_low), (dy_high, dy_low) = split_high_low(x), split_high_low(dy)
    return jnp.concatenate([x_high, x_high, x_low]), jnp.concatenate([dy_high, dy_low, dy_high])
