"""The depthwise kernel for the forward pass and the input gradient."""

from __future__ import annotations

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.common.epilogue import KernelEpilogue, get_accumulator_dtype
from pallas_kernels.common.tensor_ops import pad_or_crop
from pallas_kernels.gpu.depthwise import thread_block
from pallas_kernels.gpu.depthwise.config import DepthwisePlan
from pallas_kernels.gpu.depthwise.thread_block import DepthwiseBlockContext, DepthwiseScratch
from pallas_kernels.gpu.kernel_types import Ref

Array = jax.Array


def compute_conv(
    lhs: Array,
    weights: Array,
    epilogue: KernelEpilogue,
    *,
    plan: DepthwisePlan,
    segment_mask: Array | None,
) -> Array:
    """Compute the forward pass or the input gradient, followed by ``epilogue``.

    Args:
        lhs: ``x`` for the forward pass, or ``dy`` for the input gradient.
        weights: ``[*taps, 1, channels]``.
        epilogue: The fused operations and their operands.
        plan: The problem and its config.
        segment_mask: ``[batch, position, tap]``: the products that each output position includes.
    """
    problem = plan.problem
    output_shape = problem.aligned_output_shape
    lhs, input_origin = thread_block.pad_input(lhs, plan)
    residuals = [] if epilogue.residual is None else [pad_or_crop(epilogue.residual, output_shape)]

    def run_block(
        input_ref: Ref,
        parameters_ref: Ref,
        residual_refs: list[Ref],
        mask_ref: Ref | None,
        output_ref: Ref,
        scratch: DepthwiseScratch,
    ) -> None:
        context = DepthwiseBlockContext(plan, scratch, input_ref, input_origin, residual_refs)
        parameters = context.load_parameters(parameters_ref)
        tap_weights = parameters[: problem.tap_count]
        bias, *requantization_params = parameters[problem.tap_count :]
        context.input_buffer.wait_for_initial_chunks()

        @pl.loop(0, context.step_count)
        def _(step: Array) -> None:
            accumulators = dict.fromkeys(thread_block.get_tile_positions(plan), bias)
            is_in_segment = context.load_segment_mask(mask_ref, step)
            box_refs = context.input_buffer.wait_for_window(step)
            for position, tap, _, vector in context.load_product_inputs(box_refs):
                accumulators[position] = thread_block.add_if(
                    is_in_segment(position, tap), accumulators[position], vector * tap_weights[tap]
                )
            for residual_buffer in context.tiled_buffers:
                for position, residual in context.load_tile(residual_buffer, step).items():
                    accumulators[position] += residual
            output_tile = {
                position: epilogue.apply(accumulator, *requantization_params)
                for position, accumulator in accumulators.items()
            }
            context.store_tile(output_tile, output_ref, step)
            context.refill_buffers(step)

        plgpu.wait_smem_to_gmem(0)

    output_type = jax.ShapeDtypeStruct(output_shape, problem.out_dtype)
    kernel = thread_block.make_depthwise_kernel(run_block, plan, [output_type])
    bias = epilogue.bias
    if bias is None:
        bias = jnp.zeros(problem.channel_count, get_accumulator_dtype(weights.dtype))
    vectors = [bias, *epilogue.requantization_params]
    parameters = thread_block.pack_parameters(weights, vectors, plan)
    (output,) = kernel(
        lhs, parameters, residuals, thread_block.pack_segment_mask(segment_mask, plan)
    )
    return output[..., : problem.channel_count]
