"""The depthwise kernel for a whole backward pass: ``dx``, ``dw`` and the bias gradient.

It tiles ``x`` as the input gradient does. Each vector of the preactivation gradient is multiplied
by a tap's weights for ``dx``, and by ``x`` for ``dw``, so that gradient is never stored.
"""

from __future__ import annotations

import functools
import itertools
import operator
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.common.index_math import Index
from pallas_kernels.common.tensor_ops import pad_or_crop
from pallas_kernels.gpu.circular_buffer import CircularBuffer
from pallas_kernels.gpu.depthwise import partial_sums, thread_block
from pallas_kernels.gpu.depthwise.config import DepthwisePlan
from pallas_kernels.gpu.depthwise.thread_block import (
    DepthwiseBlockContext,
    DepthwiseScratch,
    Position,
    add_if,
)
from pallas_kernels.gpu.kernel_types import ActivationGradFunction, Ref

Array = jax.Array


class DepthwiseBackwardOperands(NamedTuple):
    """The operands of the backward kernel: arrays outside it, and references inside."""

    x: Ref
    weights: Ref
    dy: Ref
    activation_residual: Ref | None
    segment_mask: Ref | None  # [batch, position, tap]: the products of each position of x


def compute_backward(
    operands: DepthwiseBackwardOperands,
    *,
    plan: DepthwisePlan,
    apply_activation_grad: ActivationGradFunction | None,
) -> tuple[Array, Array, Array]:
    """Return ``dx``, the weight gradient as ``[taps, channels]``, and the bias gradient.

    ``apply_activation_grad`` is applied to ``operands.dy``, and needs ``activation_residual``.
    """
    problem = plan.problem
    x_shape = problem.aligned_output_shape
    dy, origin = thread_block.pad_input(operands.dy, plan)
    residual = operands.activation_residual
    kernel_operands = DepthwiseBackwardOperands(
        pad_or_crop(operands.x, x_shape),
        thread_block.pack_parameters(operands.weights, [], plan),
        dy,
        None if residual is None else pad_or_crop(residual, dy.shape),
        thread_block.pack_segment_mask(operands.segment_mask, plan),
    )

    def run_block(
        refs: DepthwiseBackwardOperands, dx_ref: Ref, sums_ref: Ref, scratch: DepthwiseScratch
    ) -> None:
        block = _BackwardBlock(plan, refs, scratch, origin, apply_activation_grad)
        partial_sums.store_accumulators(block.compute_tiles(dx_ref), sums_ref)
        plgpu.wait_smem_to_gmem(0)

    output_types = [
        jax.ShapeDtypeStruct(x_shape, problem.dtype),
        partial_sums.get_output_type(plan),
    ]
    dx, sums = thread_block.make_depthwise_kernel(run_block, plan, output_types)(kernel_operands)
    return dx[..., : problem.channel_count], *partial_sums.reduce_partial_sums(sums, plan)


class _BackwardBlock:
    """The current thread block. A chunk is one box of ``dy``, whose first starts at ``origin``."""

    def __init__(
        self,
        plan: DepthwisePlan,
        refs: DepthwiseBackwardOperands,
        scratch: DepthwiseScratch,
        origin: Position,
        apply_activation_grad: ActivationGradFunction | None,
    ) -> None:
        self._plan = plan
        self._refs = refs
        self._apply_activation_grad = apply_activation_grad
        self._context = context = DepthwiseBlockContext(plan, scratch, refs.dy, origin, [refs.x])
        self._residual_buffer = None
        if scratch.activation_residual_buffer:
            self._residual_buffer = CircularBuffer(
                scratch.activation_residual_buffer,
                refs.activation_residual,
                context.input_buffer.get_chunk_starts,
                step_count=context.step_count + plan.window_size - 1,
            )
            self._residual_buffer.issue_initial_loads()

    def compute_tiles(self, dx_ref: Ref) -> list[Array]:
        """Store this block's tiles to ``dx_ref``, and return the sums of each tap and the bias."""
        plan, context = self._plan, self._context
        tap_weights = context.load_parameters(self._refs.weights)
        *tap_sums, zero = partial_sums.make_accumulators(plan)

        def prepare_initial_chunk(chunk: Array, bias_sum: Array) -> Array:
            bias_sum += self._prepare_chunk(chunk, zero)
            plgpu.commit_smem()  # the barrier that refilling a slot requires
            self._refill_residual(chunk)
            return bias_sum

        def compute_tile(step: Array, sums: list[Array]) -> list[Array]:
            sums, last_chunk = list(sums), step + plan.window_size - 1
            sums[-1] += self._prepare_chunk(last_chunk, zero)
            is_in_segment = context.load_segment_mask(self._refs.segment_mask, step)
            is_in_dy = functools.cache(functools.partial(context.is_input_in_bounds, step=step))
            x_tile = context.load_tile(context.tiled_buffers[0], step)
            dx_tile = dict.fromkeys(x_tile, zero)
            products = context.load_product_inputs(context.input_buffer.get_window(step))
            for position, tap, dy_position, gradient in products:
                condition = is_in_segment(position, tap)
                dx_tile[position] = add_if(
                    condition, dx_tile[position], gradient * tap_weights[tap]
                )
                if condition is None:  # the zeros outside dy must not multiply a NaN in x
                    condition = is_in_dy(dy_position)
                sums[tap] = add_if(condition, sums[tap], gradient * x_tile[position])
            context.store_tile(dx_tile, dx_ref, step)
            context.refill_buffers(step)
            self._refill_residual(last_chunk)
            return sums

        bias_sum = lax.fori_loop(0, plan.window_size - 1, prepare_initial_chunk, zero)
        return lax.fori_loop(0, context.step_count, compute_tile, [*tap_sums, bias_sum])

    def _prepare_chunk(self, chunk: Index, zero: Array) -> Array:
        """Wait for ``chunk``, apply the activation gradient in place, and return its bias sum.

        Each thread later reads only the elements that it has written, so no barrier is needed.
        """
        plan, context = self._plan, self._context
        chunk_ref = context.input_buffer.wait_for_chunk(chunk)
        residual_ref = (
            self._residual_buffer.wait_for_chunk(chunk) if self._residual_buffer else None
        )
        # Neighbouring tiles share their halos. The last tile along an axis counts its halo.
        is_last_tile = [
            jnp.int32(index) == count - 1
            for index, count in zip(context.grid_index[1:-1], plan.grid_shape[1:-1])
        ]
        total = zero
        for position in itertools.product(*map(range, plan.input_box.extents[1:-1])):
            gradient = thread_block.load_vector(plan, chunk_ref.at[:, *position])
            if self._apply_activation_grad and residual_ref is not None:
                residual = thread_block.load_vector(plan, residual_ref.at[:, *position])
                gradient = self._apply_activation_grad(residual, gradient)
                chunk_ref[:, *position] = gradient.astype(chunk_ref.dtype)
            conditions = [
                is_last
                for is_last, offset, axis in zip(is_last_tile, position, plan.tile_axes)
                if offset >= axis.input_step
            ]
            condition = functools.reduce(operator.and_, conditions) if conditions else None
            total = add_if(condition, total, gradient)
        return add_if((chunk < context.step_count) | is_last_tile[0], zero, total)

    def _refill_residual(self, chunk: Index) -> None:
        if self._residual_buffer:
            self._residual_buffer.refill_slot(chunk)
