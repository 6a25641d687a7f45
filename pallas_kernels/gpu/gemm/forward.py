"""The implicit GEMM for the forward pass and the input gradient.

Thread blocks are persistent. A producer warpgroup loads boxes of the input and of the weights.
Two consumer warpgroups multiply them, apply the epilogue and store the output.
"""

from __future__ import annotations

import math

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels.common import group_merging
from pallas_kernels.common.epilogue import KernelEpilogue
from pallas_kernels.common.tensor_ops import pad_or_crop
from pallas_kernels.gpu.gemm import forward_block, polyphase_layout
from pallas_kernels.gpu.gemm.forward_block import GemmForwardOperands, GemmForwardScratch
from pallas_kernels.gpu.gemm.forward_config import CONSUMER_WARPGROUP_COUNT, GemmForwardPlan
from pallas_kernels.gpu.gemm.forward_consumer import GemmForwardConsumer
from pallas_kernels.gpu.gemm.pipeline import run_warp_specialized
from pallas_kernels.gpu.kernel_types import Ref, Shape
from pallas_kernels.gpu.launch import get_warpgroup_index, make_kernel
from pallas_kernels.gpu.tma import align_channels

Array = jax.Array


def compute_conv(
    lhs: Array,
    weights: Array,
    epilogue: KernelEpilogue,
    *,
    plan: GemmForwardPlan,
    output_shape: Shape,
) -> Array:
    """Return the output of the forward pass or the input gradient.

    Args:
        lhs: ``x`` for the forward pass, or ``dy`` for the input gradient.
        weights: Those of the forward pass, as ``[*taps, input channels of a group, output
            channels]``. If ``plan.needs_nan_correction``, their real zeros must be marked.
        epilogue: The fused operations and their operands.
        plan: The problem and its config.
        output_shape: ``[batch, *sizes, output channels]``.
    """
    phase_counts = plan.problem.get_output_phase_counts(plan.config.tile_shape)
    operands = _prepare_operands(lhs, weights, epilogue, plan)
    stored_shape = polyphase_layout.get_polyphase_shape(output_shape, phase_counts, plan.out_dtype)

    def run_block(
        operand_refs: GemmForwardOperands, output_ref: Ref, scratch: GemmForwardScratch
    ) -> None:
        run_warp_specialized(
            get_warpgroup_index() == CONSUMER_WARPGROUP_COUNT,
            lambda: forward_block.run_producer(plan, operand_refs, scratch),
            lambda: GemmForwardConsumer(
                plan, operand_refs, output_ref, scratch, epilogue.apply
            ).compute_tiles(),
            reallocates_registers=True,
        )

    kernel = make_kernel(
        run_block,
        plan.problem.launch_config,
        name="gemm_convolve",
        output_types=[jax.ShapeDtypeStruct(stored_shape, plan.out_dtype)],
        scratch_types=[forward_block.allocate_scratch(plan)],
        block_count=plan.block_count,
        warpgroup_count=CONSUMER_WARPGROUP_COUNT + 1,
    )
    (output,) = kernel(operands)
    return polyphase_layout.from_polyphase(output, output_shape)


def _prepare_operands(
    lhs: Array, weights: Array, epilogue: KernelEpilogue, plan: GemmForwardPlan
) -> GemmForwardOperands:
    """Convert the operands to the kernel's layouts, and pad the vectors to whole tiles."""
    problem, tile_shape = plan.problem, plan.config.tile_shape
    lhs = polyphase_layout.to_polyphase(lhs, problem.get_input_phase_counts(tile_shape))
    weights = _prepare_weights(weights, plan)
    padded_channel_count = math.prod(plan.tile_counts[-2:]) * plan.config.tile_n
    bias, requantization_params = jax.tree.map(
        lambda vector: pad_or_crop(vector, [padded_channel_count]),
        (epilogue.bias, epilogue.requantization_params),
    )
    residual = epilogue.residual
    if residual is not None:
        phase_counts = problem.get_output_phase_counts(tile_shape)
        residual = polyphase_layout.to_polyphase(residual, phase_counts)
    return GemmForwardOperands(bias, requantization_params, residual, lhs, weights)


def _prepare_weights(weights: Array, plan: GemmForwardPlan) -> Array:
    """Return ``weights`` as one matrix for each tap, with their groups merged.

    The contracted axis is last, unless ``plan.has_n_major_weights``.
    """
    problem = plan.problem
    if weights.dtype == jnp.float32:  # round to TF32, because tensor cores would truncate
        weights = lax.reduce_precision(weights, exponent_bits=8, mantissa_bits=10)
    weights = group_merging.merge_groups(weights, problem.group_count, plan.config.groups_per_tile)
    weights = lax.collapse(weights, 0, -2)
    if plan.has_n_major_weights:
        return weights
    if not problem.is_input_grad:
        weights = weights.swapaxes(1, 2)
    elif plan.reads_next_group:  # pad each group to whole steps
        group_shape = plan.merged_problem.group_count, plan.merged_problem.group_in_channels
        outer_shape = weights.shape[:2]
        weights = pad_or_crop(weights, (*outer_shape, math.prod(group_shape)))
        weights = weights.reshape(*outer_shape, *group_shape)
        padded_shape = *weights.shape[:-1], plan.k_tile_count * plan.config.tile_k
        weights = lax.collapse(pad_or_crop(weights, padded_shape), 2)
    aligned_length = align_channels(weights.shape[-1], weights.dtype)
    return pad_or_crop(weights, (*weights.shape[:-1], aligned_length))
