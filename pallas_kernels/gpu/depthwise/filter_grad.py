"""The depthwise kernel for the filter gradient."""

from __future__ import annotations

import functools
import operator

import jax
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.common.tensor_ops import pad_or_crop
from pallas_kernels.gpu.depthwise import partial_sums, thread_block
from pallas_kernels.gpu.depthwise.config import DepthwisePlan
from pallas_kernels.gpu.depthwise.thread_block import DepthwiseBlockContext
from pallas_kernels.gpu.kernel_types import ActivationGradFunction, GpuFilterGradOutputs, Ref

Array = jax.Array


def compute_filter_grad(
    x: Array,
    dy: Array,
    activation_residual: Array | None,
    *,
    plan: DepthwisePlan,
    apply_activation_grad: ActivationGradFunction | None,
    segment_mask: Array | None,
) -> GpuFilterGradOutputs:
    """Compute the gradients of the weights, as ``[taps, channels]``, and of the bias.

    Args:
        x: The input of the forward pass.
        dy: The gradient of its output.
        activation_residual: The first argument of ``apply_activation_grad``, if that is given.
        plan: The problem and its config. With ``plan.problem.stores_output``, the preactivation
            gradient is returned too.
        apply_activation_grad: Applied to ``dy`` before the products.
        segment_mask: ``[batch, position, tap]``: the products that each position of ``dy`` is in.
    """
    problem = plan.problem
    y_shape = problem.aligned_output_shape
    x, input_origin = thread_block.pad_input(x, plan)
    tiled_operands = [
        pad_or_crop(array, y_shape) for array in (dy, activation_residual) if array is not None
    ]

    def run_block(
        x_ref: Ref, tiled_refs: list[Ref], mask_ref: Ref | None, partial_sums_ref: Ref, *refs: Ref
    ) -> None:
        *preactivation_grad_refs, scratch = refs
        context = DepthwiseBlockContext(plan, scratch, x_ref, input_origin, tiled_refs)
        context.input_buffer.wait_for_initial_chunks()

        def accumulate_tile(step: Array, accumulators: list[Array]) -> list[Array]:
            accumulators = list(accumulators)
            is_in_segment = context.load_segment_mask(mask_ref, step)
            grad_tile = context.load_tile(context.tiled_buffers[0], step)
            if apply_activation_grad:
                for position, residual in context.load_tile(context.tiled_buffers[1], step).items():
                    grad_tile[position] = apply_activation_grad(residual, grad_tile[position])
            for ref in preactivation_grad_refs:
                context.store_tile(grad_tile, ref, step)
            # The zeros past the end of dy must not multiply a NaN in x that no output reads.
            in_bounds = {position: context.is_in_bounds(position, step) for position in grad_tile}
            box_refs = context.input_buffer.wait_for_window(step)
            for position, tap, _, vector in context.load_product_inputs(box_refs):
                condition = (
                    is_in_segment(position, tap) if problem.is_segmented else in_bounds[position]
                )
                accumulators[tap] = thread_block.add_if(
                    condition, accumulators[tap], vector * grad_tile[position]
                )
            accumulators[-1] += functools.reduce(operator.add, grad_tile.values())
            plgpu.commit_smem()  # the barrier that refill_buffers requires
            context.refill_buffers(step)
            return accumulators

        zeros = partial_sums.make_accumulators(plan)
        accumulators = lax.fori_loop(0, context.step_count, accumulate_tile, zeros)
        partial_sums.store_accumulators(accumulators, partial_sums_ref)
        plgpu.wait_smem_to_gmem(0)

    output_types = [partial_sums.get_output_type(plan)]
    if problem.stores_output:
        output_types.append(jax.ShapeDtypeStruct(y_shape, dy.dtype))
    kernel = thread_block.make_depthwise_kernel(run_block, plan, output_types)
    sums, *stored_outputs = kernel(
        x, tiled_operands, thread_block.pack_segment_mask(segment_mask, plan)
    )
    preactivation_grad = stored_outputs[0][..., : problem.channel_count] if stored_outputs else None
    return GpuFilterGradOutputs(*partial_sums.reduce_partial_sums(sums, plan), preactivation_grad)
