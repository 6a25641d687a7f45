"""1-D depthwise kernels with stride 1, on ``[batch, length, channels]`` without a transpose.

Each grid step copies its tile and the halos from the adjacent tiles into 32-bit scratch, where a
tap is a row offset. Steps are independent, and no padded copy of the input is made.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, Ref, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from pallas_kernels.common.epilogue import KernelEpilogue
from pallas_kernels.tpu.device_info import LANE_COUNT
from pallas_kernels.tpu.launch import Shape, launch_kernel
from pallas_kernels.tpu.sequence_config import INNER_TILE_LENGTH, TpuSequencePlan

_POSITION_GRID_AXIS = 2


class _InnerTile(NamedTuple):
    """The part of a tile whose accumulator is held in registers."""

    rows: slice
    lanes: slice
    tap_inputs: list[Array]  # the input values that each tap reads
    tap_masks: list[Array]  # true where each tap's product is valid; empty if not segmented


def run_conv(
    lhs: Array, w: Array, epilogue: KernelEpilogue, *, plan: TpuSequencePlan, masks: Sequence[Array]
) -> Array:
    """Compute a forward pass on ``lhs = x``, or an input gradient on ``dy`` with a flipped ``w``.

    ``masks`` is empty, or has a ``[batch, length, 1]`` array for each tap, which is true at the
    outputs where that tap's product is valid.
    """
    problem = plan.problem
    accumulator_dtype, tap_count = problem.types.accumulator_dtype, problem.tap_count

    def compute_tile(
        input_refs: list[Ref],
        mask_ref: Ref | None,
        parameters_ref: Ref,
        residual_ref: Ref | None,
        output_ref: Ref,
        scratch_ref: Ref,
    ) -> None:
        for tile in _load_inner_tiles(plan, input_refs, mask_ref, scratch_ref):
            parameters = [
                jnp.broadcast_to(parameters_ref[index, :, tile.lanes], tile.tap_inputs[0].shape)
                for index in range(parameters_ref.shape[0])
            ]
            weights, (bias, *requantization_params) = parameters[:tap_count], parameters[tap_count:]
            terms = [values * weight for values, weight in zip(tile.tap_inputs, weights)]
            if tile.tap_masks:
                terms = [jnp.where(mask, term, 0) for mask, term in zip(tile.tap_masks, terms)]
            if residual_ref is not None:
                terms.append(residual_ref[0, tile.rows, tile.lanes].astype(accumulator_dtype))
            accumulator = functools.reduce(operator.add, terms, bias)
            result = epilogue.apply(accumulator, *requantization_params)
            output_ref[0, tile.rows, tile.lanes] = result.astype(output_ref.dtype)

    bias = epilogue.bias
    if bias is None:
        bias = jnp.zeros(problem.channels, accumulator_dtype)
    weights = w.reshape(tap_count, -1).astype(accumulator_dtype)
    parameters = jnp.vstack([weights, bias, *epilogue.requantization_params])[:, None]
    inputs = [lhs] * len(plan.input_ranges), _pack_masks(masks), parameters, epilogue.residual
    output_shape = problem.batch, problem.axis.output_length, problem.channels
    (output,) = launch_kernel(plan.kernel_spec, compute_tile, inputs, [output_shape])
    return output


def run_filter_grad(
    x: Array, dy: Array, *, plan: TpuSequencePlan, masks: Sequence[Array]
) -> tuple[Array, Array]:
    """Compute ``dw [taps, 1, channels]`` and the bias gradient from ``x`` and ``dy``, in float32.

    ``masks`` is empty, or has a ``[batch, length, 1]`` array for each tap, which is true at the
    positions of ``dy`` where that tap's product is valid.
    """
    problem = plan.problem

    def accumulate_tile(
        x_refs: list[Ref], mask_ref: Ref | None, dy_ref: Ref, output_ref: Ref, scratch_ref: Ref
    ) -> None:
        @pl.when(pl.program_id(_POSITION_GRID_AXIS) == 0)
        def zero_output() -> None:
            output_ref[...] = jnp.zeros(output_ref.shape, output_ref.dtype)

        for tile in _load_inner_tiles(plan, x_refs, mask_ref, scratch_ref):
            output_grad = dy_ref[0, tile.rows, tile.lanes].astype(output_ref.dtype)
            positions = _get_positions(plan, tile.rows.start, output_grad.shape)
            in_bounds = positions < problem.axis.output_length
            products = [values * output_grad for values in tile.tap_inputs]
            for row, term in enumerate([*products, output_grad]):
                has_mask = row < len(tile.tap_masks)
                term = jnp.where(
                    in_bounds & tile.tap_masks[row] if has_mask else in_bounds, term, 0
                )
                output_ref[0, row, :, tile.lanes] += term.sum(0, keepdims=True)

    inputs = [x] * len(plan.input_ranges), _pack_masks(masks), dy
    output_shape = problem.batch, problem.tap_count + 1, 1, problem.channels
    (partial_sums,) = launch_kernel(plan.kernel_spec, accumulate_tile, inputs, [output_shape])
    gradients = partial_sums.sum(0)
    return gradients[:-1], gradients[-1, 0]


def _pack_masks(masks: Sequence[Array]) -> Array | None:
    """Pack ``masks[tap]`` into bit ``tap`` of an int32 array. Return None if there are none."""
    bits = [mask.astype(jnp.int32) << tap for tap, mask in enumerate(masks)]
    return functools.reduce(operator.or_, bits) if bits else None


def _get_positions(plan: TpuSequencePlan, start: int, shape: Shape) -> Array:
    """Return the sequence position of each element of ``shape``, from row ``start`` of the tile."""
    first_position = pl.program_id(_POSITION_GRID_AXIS) * plan.config.tile_length + start
    return first_position + lax.broadcasted_iota(jnp.int32, shape, 0)


def _load_rows(
    scratch_ref: Ref, lane_block: int, start: int, row_count: int, sublane_count: int
) -> Array:
    """Load ``row_count`` rows of ``scratch_ref[lane_block]`` from any ``start``.

    If ``start`` is not a multiple of ``sublane_count``, aligned rows are loaded and rotated.
    """
    misalignment = start % sublane_count
    if not misalignment:
        return scratch_ref[lane_block, pl.ds(start, row_count)]
    rows = scratch_ref[lane_block, pl.ds(start - misalignment, row_count + sublane_count)]
    return pltpu.roll(rows, len(rows) - misalignment, 0)[:row_count]


def _load_inner_tiles(
    plan: TpuSequencePlan, input_refs: list[Ref], mask_ref: Ref | None, scratch_ref: Ref
) -> Iterator[_InnerTile]:
    """Copy ``input_refs`` to ``scratch_ref`` with zero padding, and yield each inner tile.

    ``mask_ref`` has one bit per tap if the problem is segmented.
    """
    problem, (tile_length, tile_channels) = plan.problem, plan.config
    leading_halo, _ = plan.halos
    row_count, sublane_count = min(INNER_TILE_LENGTH, tile_length), problem.device.sublane_count
    for lane_block in range(tile_channels // LANE_COUNT):
        lanes = slice(lane_block * LANE_COUNT, (lane_block + 1) * LANE_COUNT)
        for input_ref, (start, length) in zip(input_refs, plan.input_ranges):
            positions = _get_positions(plan, start, (length, LANE_COUNT))
            values = input_ref[0, :, lanes].astype(scratch_ref.dtype)
            in_bounds = (positions >= 0) & (positions < problem.axis.input_length)
            values = jnp.where(in_bounds, values, 0)
            scratch_ref[lane_block, pl.ds(leading_halo + start, length)] = values
        for first_row in range(0, tile_length, row_count):
            rows, origin = slice(first_row, first_row + row_count), leading_halo + first_row
            tap_inputs = [
                _load_rows(scratch_ref, lane_block, origin + offset, row_count, sublane_count)
                for offset in problem.tap_offsets
            ]
            tap_masks = []
            if mask_ref is not None:
                bits = jnp.broadcast_to(mask_ref[0, rows], (row_count, LANE_COUNT))
                tap_masks = [(bits & (1 << tap)) != 0 for tap in range(problem.tap_count)]
            yield _InnerTile(rows, lanes, tap_inputs, tap_masks)
