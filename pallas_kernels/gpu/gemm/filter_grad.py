"""The implicit GEMM for the filter gradient: ``xᵀ dy``, contracted over the positions.

Split-K divides the positions among thread blocks. Each writes its own partial sums, which XLA adds
in a fixed order. The producer warpgroup can also apply the activation gradient to ``dy`` in shared
memory, and sum the bias gradient.
"""

from __future__ import annotations

import math

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels.common.index_math import divmod_index, ravel_index
from pallas_kernels.gpu.gemm import filter_grad_block, polyphase_layout
from pallas_kernels.gpu.gemm.filter_grad_block import GemmFilterGradOperands
from pallas_kernels.gpu.gemm.filter_grad_config import CHANNEL_TILE_SIZE, GemmFilterGradPlan
from pallas_kernels.gpu.gemm.filter_grad_producer import GemmFilterGradProducer
from pallas_kernels.gpu.gemm.pipeline import run_warp_specialized
from pallas_kernels.gpu.kernel_types import ActivationGradFunction, GpuFilterGradOutputs, Ref
from pallas_kernels.gpu.launch import get_warpgroup_index, make_kernel

Array = jax.Array


def compute_filter_grad(
    x: Array,
    dy: Array,
    activation_residual: Array | None = None,
    *,
    plan: GemmFilterGradPlan,
    apply_activation_grad: ActivationGradFunction | None = None,
) -> GpuFilterGradOutputs:
    """Compute the weight gradient, as ``[*taps, input channels of a group, output channels]``.

    Args:
        x: The input of the forward pass, in a 16-bit dtype.
        dy: The gradient of its output. With ``plan.problem.has_inserted_zeros``, its real zeros
            must be marked.
        activation_residual: The first argument of ``apply_activation_grad``, if that is given.
        plan: The problem and its config. With ``plan.config.is_fused``, the bias gradient and the
            preactivation gradient are returned too, where the plan's flags request them.
        apply_activation_grad: Applied to ``dy`` before the products. It requires a fused config.
    """
    config, consumer_count = plan.config, plan.config.consumer_warpgroup_count
    x = polyphase_layout.to_polyphase(x, plan.problem.get_input_phase_counts(config.tile_shape))
    kernel_dy, kernel_residual = jax.tree.map(
        lambda array: _to_dy_layout(array, plan), (dy, activation_residual)
    )

    block_shape = consumer_count, config.taps_per_load, CHANNEL_TILE_SIZE, config.tile_n
    output_types = {"weights": jax.ShapeDtypeStruct((*plan.grid_shape, *block_shape), jnp.float32)}
    if config.is_fused and plan.returns_bias_grad:
        output_types["bias"] = jax.ShapeDtypeStruct((*plan.grid_shape, config.tile_n), jnp.float32)
    if config.is_fused and plan.returns_preactivation_grad:
        output_types["preactivation"] = jax.ShapeDtypeStruct(kernel_dy.shape, dy.dtype)

    def run_block(operand_refs: GemmFilterGradOperands, *refs: Ref) -> None:
        grad_refs, scratch = dict(zip(output_types, refs)), refs[-1]

        def run_producer() -> None:
            GemmFilterGradProducer(plan, operand_refs, scratch, apply_activation_grad).load_steps(
                grad_refs.get("bias"), grad_refs.get("preactivation")
            )

        run_warp_specialized(
            get_warpgroup_index() == consumer_count,
            run_producer,
            lambda: filter_grad_block.run_consumer(plan, scratch, grad_refs["weights"]),
            reallocates_registers=consumer_count == 2 and not config.is_fused,
        )

    kernel = make_kernel(
        run_block,
        plan.problem.launch_config,
        name="gemm_filter_grad",
        output_types=list(output_types.values()),
        scratch_types=[filter_grad_block.allocate_scratch(plan)],
        block_count=math.prod(plan.grid_shape),
        warpgroup_count=consumer_count + 1,
    )
    grads = dict(zip(output_types, kernel(GemmFilterGradOperands(kernel_dy, kernel_residual, x))))

    if config.groups_per_tile > 1:
        weight_grad = _sum_diagonal_blocks(grads["weights"], plan)
    else:
        weight_grad = _assemble_weight_grad(grads["weights"].sum(0), plan)
    bias_grad = preactivation_grad = None
    if "bias" in grads:  # all thread blocks along M compute the same sums
        bias_grad = _merge_n_tiles(grads["bias"][:, :, :, 0].sum(0), plan)
    if "preactivation" in grads:
        preactivation_grad = _from_dy_layout(grads["preactivation"], dy.shape)
    return GpuFilterGradOutputs(weight_grad, bias_grad, preactivation_grad)


def _to_dy_layout(array: Array, plan: GemmFilterGradPlan) -> Array:
    """Convert ``array``, which has the shape of ``dy``, to the layout that the kernel loads."""
    array = polyphase_layout.to_polyphase(array, [1] * len(plan.problem.spatial_axes))
    if plan.has_split_channel_axis:
        return array.reshape(*array.shape[:-1], -1, CHANNEL_TILE_SIZE)
    return array


def _from_dy_layout(array: Array, dy_shape: tuple[int, ...]) -> Array:
    """Convert ``array`` from the kernel's layout to ``dy_shape``."""
    channel_axis = 1 + 2 * (len(dy_shape) - 2)
    return polyphase_layout.from_polyphase(array.reshape(*array.shape[:channel_axis], -1), dy_shape)


def _merge_n_tiles(tiles: Array, plan: GemmFilterGradPlan) -> Array:
    """Convert ``[..., merged groups, N tiles, tile_n]`` to ``[..., output channels]``."""
    groups = lax.collapse(tiles, -2)[..., : plan.merged_problem.group_out_channels]
    channel_count = plan.problem.group_count * plan.problem.group_out_channels
    return lax.collapse(groups, -2)[..., :channel_count]


def _assemble_weight_grad(tiles: Array, plan: GemmFilterGradPlan) -> Array:
    """Convert the accumulators of all consumer warpgroups to the layout of the weights.

    ``tiles`` is ``[groups, N tiles, M blocks, consumers, taps_per_load, channels, tile_n]``.
    """
    grad = jnp.moveaxis(lax.collapse(tiles, 2, 4), (0, 1), (-3, -2))
    grad = _merge_n_tiles(grad, plan)  # [M tiles, taps_per_load, channels, output channels]
    grad = grad[: math.prod(plan.m_tile_counts)].reshape(*plan.m_tile_counts, *grad.shape[1:])
    grad = lax.collapse(jnp.moveaxis(grad, -3, 1), 0, 2)  # join the taps of the first axis
    grad = lax.collapse(grad, -3, -1)  # join the tiles of the input channels
    return grad[: plan.filter_shape[0], ..., : plan.problem.group_in_channels, :]


def _sum_diagonal_blocks(partial_sums: Array, plan: GemmFilterGradPlan) -> Array:
    """Add the split-K slices of merged groups, and return each group's own block as weights.

    ``partial_sums`` is ``[slices, merged groups, N tiles, M blocks, consumers, taps_per_load,
    channels, tile_n]``. XLA fuses a gather into the sum, whereas a mask would be another launch.
    """
    problem, config = plan.problem, plan.config
    out_channel_count = problem.group_count * problem.group_out_channels
    shape = *plan.filter_shape, problem.group_in_channels, out_channel_count
    first_tap, *other_taps, in_channel, out_channel = (
        lax.broadcasted_iota(jnp.int32, shape, axis) for axis in range(len(shape))
    )
    merged_group, column = divmod_index(out_channel, plan.merged_problem.group_out_channels)
    n_tile, tile_column = divmod_index(column, config.tile_n)
    group_in_tile, _ = divmod_index(column, problem.group_out_channels)
    row = group_in_tile * problem.group_in_channels + in_channel
    channel_tile, tile_row = divmod_index(row, CHANNEL_TILE_SIZE)
    load_index, tap_in_load = divmod_index(first_tap, config.taps_per_load)
    m_tile = ravel_index([load_index, *other_taps, channel_tile], plan.m_tile_counts)
    m_block, consumer = divmod_index(m_tile, config.consumer_warpgroup_count)
    coordinates = merged_group, n_tile, m_block, consumer, tap_in_load, tile_row, tile_column
    indices = ravel_index(coordinates, partial_sums.shape[1:])
    return jnp.take(lax.collapse(partial_sums, 1), indices, axis=1, mode="clip").sum(0)
