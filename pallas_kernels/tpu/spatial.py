"""The spatial kernels: depthwise on the vector unit, and dense or grouped on the matrix unit."""

from __future__ import annotations

import jax.numpy as jnp
from jax import Array, Ref, lax
from jax.experimental import pallas as pl

from pallas_kernels.common import group_merging
from pallas_kernels.common.epilogue import KernelEpilogue
from pallas_kernels.common.index_math import Index
from pallas_kernels.tpu import spatial_layout
from pallas_kernels.tpu.launch import Shape, launch_kernel
from pallas_kernels.tpu.spatial_loops import (
    PaddedInputBlock,
    SpatialInnerTile,
    loop_over_inner_tiles,
    zero_slice,
)
from pallas_kernels.tpu.spatial_plan import BATCH_GRID_AXIS, TpuSpatialPlan


def run_conv(
    lhs: Array,
    w: Array,
    epilogue: KernelEpilogue,
    *,
    plan: TpuSpatialPlan,
    output_shape: Shape,
    precision: lax.Precision,
) -> Array:
    """Compute a forward pass on ``lhs = x``, or an input gradient on ``lhs = dy``.

    For an input gradient, ``w`` is already flipped and transposed. The result has ``output_shape``
    in the canonical layout. ``precision`` applies to products on the matrix unit.
    """
    problem, config = plan.problem, plan.config
    accumulator_dtype = problem.types.accumulator_dtype
    accumulator_shape = config.inner_tile_length, config.tile_batch, config.tile_n

    def compute_tile(
        input_ref: Ref,
        w_ref: Ref,
        vectors_ref: Ref,
        residual_ref: Ref | None,
        output_ref: Ref,
        scratch_ref: Ref | None = None,
    ) -> None:
        input_block = PaddedInputBlock(plan, input_ref, scratch_ref)

        def accumulate_tap(accumulator: Array, tap: Index, inputs: Array) -> Array:
            if problem.is_depthwise:
                return accumulator + inputs * jnp.broadcast_to(w_ref[tap], accumulator_shape)
            product = jnp.dot(
                _flatten_rows(inputs),
                w_ref[tap],
                precision=precision,
                preferred_element_type=accumulator_dtype,
            )
            return accumulator + product.reshape(accumulator_shape)

        def compute_inner_tile(tile: SpatialInnerTile) -> None:
            bias, *requantization_params = [
                jnp.broadcast_to(vectors_ref[index], accumulator_shape)
                for index in range(problem.types.channel_vector_count)
            ]
            zeros = jnp.zeros(accumulator_shape, accumulator_dtype)
            accumulator = input_block.reduce_over_taps(tile, accumulate_tap, zeros) + bias
            if residual_ref is not None:
                accumulator += residual_ref[tile.output_index].astype(accumulator_dtype)
            result = epilogue.apply(accumulator, *requantization_params)
            output_ref[tile.output_index] = result.astype(output_ref.dtype)

        loop_over_inner_tiles(plan, compute_inner_tile)

    bias, residual = epilogue.bias, epilogue.residual
    if bias is None:
        bias = jnp.zeros(output_shape[-1], accumulator_dtype)
    channel_vectors = jnp.stack([bias, *epilogue.requantization_params])[:, None]
    channel_vectors = spatial_layout.pad_out_channels(problem, channel_vectors)
    if residual is not None:
        residual = spatial_layout.to_output_layout(plan, residual)
    lhs = spatial_layout.to_input_layout(plan, lhs)
    inputs = lhs, spatial_layout.to_weight_layout(problem, w), channel_vectors, residual
    (output,) = launch_kernel(plan.kernel_spec, compute_tile, inputs, [plan.output_shape])
    return spatial_layout.from_output_layout(problem, output, output_shape)


def run_filter_grad(
    x: Array, dy: Array, *, plan: TpuSpatialPlan, precision: lax.Precision
) -> tuple[Array, Array]:
    """Compute the filter gradient and the bias gradient from ``x`` and ``dy``, in float32.

    The filter gradient is ``[taps, group input channels, output channels]``. ``precision`` applies
    to products on the matrix unit.
    """
    problem = plan.problem

    def accumulate_tile(
        x_ref: Ref, dy_ref: Ref, dw_ref: Ref, bias_grad_ref: Ref, scratch_ref: Ref | None = None
    ) -> None:
        reduction_axes = range(BATCH_GRID_AXIS, len(plan.grid))

        @pl.when(sum(map(pl.program_id, reduction_axes)) == 0)
        def zero_outputs() -> None:
            for ref in (dw_ref, bias_grad_ref):
                zero_slice(ref, axis=0, start=0, length=ref.shape[0])

        input_block = PaddedInputBlock(plan, x_ref, scratch_ref)

        def accumulate_inner_tile(tile: SpatialInnerTile) -> None:
            output_grad = dy_ref[tile.output_index].astype(dw_ref.dtype)
            bias_grad_ref[0, 0] += output_grad.sum(0)
            if not problem.is_depthwise:  # dw is transposed, so this is the only transpose
                output_grad = _flatten_rows(output_grad).T.astype(problem.types.dtype)

            def accumulate_tap(_: None, tap: Index, inputs: Array) -> None:
                if problem.is_depthwise:
                    dw_ref[0, tap] += (inputs * output_grad).sum(0)
                else:
                    dw_ref[0, tap] += jnp.dot(
                        output_grad,
                        _flatten_rows(inputs),
                        precision=precision,
                        preferred_element_type=dw_ref.dtype,
                    )

            input_block.reduce_over_taps(tile, accumulate_tap, None)

        loop_over_inner_tiles(plan, accumulate_inner_tile)

    inputs = spatial_layout.to_input_layout(plan, x), spatial_layout.to_output_layout(plan, dy)
    dw, bias_grad = launch_kernel(plan.kernel_spec, accumulate_tile, inputs, plan.gradient_shapes)
    # Every input channel tile has computed the same bias gradient.
    bias_grad = spatial_layout.crop_out_channels(problem, bias_grad[:, 0].sum((0, 1)))
    if problem.is_depthwise:
        return spatial_layout.crop_out_channels(problem, dw.sum((0, 2))[:, None]), bias_grad
    dw = dw.sum(0).mT[:, : problem.groups_per_tile * problem.group_in_channels]
    dw = spatial_layout.crop_out_channels(problem, dw)
    return group_merging.separate_groups(dw, problem.groups, problem.groups_per_tile), bias_grad


def _flatten_rows(values: Array) -> Array:
    """Reshape ``values [positions, batch, channels]`` to ``[positions * batch, channels]``."""
    return values.reshape(-1, values.shape[-1])
