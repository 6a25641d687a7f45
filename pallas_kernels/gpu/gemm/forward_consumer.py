"""The consumer warpgroups of the forward kernel: the products, the epilogue and the stores."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.common.epilogue import get_accumulator_dtype
from pallas_kernels.common.index_math import Index, divmod_index, unravel_index
from pallas_kernels.gpu.circular_buffer import (
    CircularBuffer,
)
from pallas_kernels.gpu.device_info import WGMMA_M
from pallas_kernels.gpu.gemm import nan_correction
from pallas_kernels.gpu.gemm.forward_block import GemmForwardOperands, GemmForwardScratch
from pallas_kernels.gpu.gemm.forward_config import (
    RESIDUAL_SLOT_COUNT,
    STORE_SLOT_COUNT,
    GemmForwardPlan,
)
from pallas_kernels.gpu.gemm.pipeline import WgmmaOperands
from pallas_kernels.gpu.gemm.polyphase_layout import get_box_starts
from pallas_kernels.gpu.gemm.tile_scheduler import GemmTile, loop_over_tiles
from pallas_kernels.gpu.kernel_types import Ref
from pallas_kernels.gpu.launch import get_warpgroup_index

Array = jax.Array
_WGMMA_LAYOUT = plgpu.Layout.WGMMA


class GemmForwardConsumer:
    """The current consumer warpgroup, which multiplies tiles and stores them to ``output_ref``.

    ``apply_epilogue`` takes the sum of the products, the bias and the residual, followed by the
    requantization parameters.
    """

    def __init__(
        self,
        plan: GemmForwardPlan,
        refs: GemmForwardOperands,
        output_ref: Ref,
        scratch: GemmForwardScratch,
        apply_epilogue: Callable[..., Array],
    ) -> None:
        self._plan = plan
        self._refs = refs
        self._output_ref = output_ref
        self._scratch = scratch
        self._apply_epilogue = apply_epilogue
        self._warpgroup_index = get_warpgroup_index()
        self._consumer_group, index_in_group = divmod_index(
            self._warpgroup_index, plan.config.warpgroups_per_tile
        )
        self._first_row = index_in_group * plan.warpgroup_tile_m

    def compute_tiles(self) -> None:
        """Compute this warpgroup's tiles, and repeat them if the block has computed a NaN."""
        detector = self._scratch.nan_detector
        zero = plgpu.layout_cast(jnp.zeros(WGMMA_M, jnp.float32), _WGMMA_LAYOUT.reduce(1))
        step_count, checksums = self._visit_tiles(jnp.int32(0), [zero] if detector else [], False)
        if detector:
            detector.publish_checksum(*checksums)

            @pl.when(detector.has_nan())
            def _() -> None:
                plgpu.wait_smem_to_gmem(0)  # the first stores must not land after the second
                self._visit_tiles(step_count, [], is_correction=True)

        plgpu.wait_smem_to_gmem(0)

    def _visit_tiles(
        self, first_step: Index, checksums: list[Array], is_correction: bool
    ) -> tuple[Index, list[Array]]:
        """Compute the tiles from pipeline step ``first_step``; return the next step and checksums.

        ``checksums`` has zero or one vectors, to which the accumulators' row sums are added.
        """
        plan = self._plan
        round_count = nan_correction.ROUND_COUNT if is_correction else 1

        def visit_tile(
            tile: GemmTile, carry: tuple[Index, list[Array]]
        ) -> tuple[Index, list[Array]]:
            first_step, checksums = carry
            load_counts = (stop - start for start, stop in tile.load_ranges)
            step_count = math.prod(load_counts, start=plan.k_tile_count)
            multiply_tile = functools.partial(
                self._multiply_tile, first_step, step_count, is_correction
            )
            compute_tile = functools.partial(self._compute_tile, tile, multiply_tile)
            if plan.consumer_group_count == 1:
                checksums = compute_tile(checksums)
            else:
                is_assigned = tile.consumer_group == self._consumer_group
                checksums = lax.cond(is_assigned, compute_tile, list, checksums)
            return first_step + round_count * step_count, checksums

        return loop_over_tiles(plan, visit_tile, (first_step, checksums))

    def _multiply_tile(self, first_step: Index, step_count: Index, is_correction: bool) -> Array:
        """Return the accumulator of a tile of ``step_count`` steps, or steps in each round."""
        plan, pipeline = self._plan, self._scratch.pipeline
        shapes = [(plan.warpgroup_tile_m, plan.config.tile_n)]
        steps = {
            "first_step": first_step,
            "step_count": step_count,
            "consumer_group": self._consumer_group,
        }
        if is_correction:
            (accumulator,) = nan_correction.accumulate_rounds(
                pipeline,
                self._get_wgmma_operands,
                shapes,
                rewrite_stage=self._rewrite_stage,
                **steps,
            )
        else:
            dtype = get_accumulator_dtype(plan.problem.dtype)
            (accumulator,) = pipeline.accumulate_products(
                self._get_wgmma_operands, shapes, accumulator_dtype=dtype, **steps
            )
        return accumulator

    def _rewrite_stage(self, round_index: Index, stage: Index) -> None:
        """Replace the operands in ``stage`` by those of correction round ``round_index``."""
        scratch, config = self._scratch, self._plan.config

        def rewrite_input(first_row: Index, values: Array) -> Array:
            return nan_correction.rewrite_lhs(round_index, values)

        def rewrite_weights(first_row: Index, values: Array) -> Array:
            is_real = nan_correction.is_real_element(values)
            return nan_correction.rewrite_rhs(round_index, values, is_real)

        nan_correction.rewrite_buffer(scratch.input_buffers[stage], config.tile_k, rewrite_input)

        @pl.loop(0, config.taps_per_load)
        def _(tap: Array) -> None:
            weights_ref = scratch.weight_buffers[stage * config.taps_per_load + tap]
            nan_correction.rewrite_buffer(weights_ref, config.tile_k, rewrite_weights)

        plgpu.commit_smem()

    def _compute_tile(
        self, tile: GemmTile, multiply_tile: Callable[[], Array], checksums: list[Array]
    ) -> list[Array]:
        """Store the result of ``multiply_tile`` as ``tile``, and add its rows to ``checksums``."""
        plan, scratch = self._plan, self._scratch
        columns = range(0, plan.config.tile_n, plan.epilogue_tile_n)
        rows = range(0, plan.warpgroup_tile_m, WGMMA_M)
        residual_buffer = None
        if scratch.residual_buffers:
            residual_buffer = CircularBuffer(
                scratch.residual_buffers,
                self._refs.residual,
                functools.partial(self._get_epilogue_starts, tile),
                step_count=len(columns) * len(rows),
                first_slot=self._warpgroup_index * RESIDUAL_SLOT_COUNT,
            )
            residual_buffer.issue_initial_loads()
        accumulator = multiply_tile()

        load_vectors = functools.cache(lambda column: self._load_channel_vectors(tile, column))
        for index, (column, row) in enumerate(itertools.product(columns, rows)):
            values = accumulator[row : row + WGMMA_M, column : column + plan.epilogue_tile_n]
            checksums = [checksum + values.sum(1) for checksum in checksums]
            bias, requantization_params = load_vectors(column)
            if bias is not None:
                values += bias
            if residual_buffer:
                (residual_ref,) = residual_buffer.wait_for_window(index)
                values += plgpu.load(residual_ref, layout=_WGMMA_LAYOUT).astype(values.dtype)
            values = self._apply_epilogue(values, *requantization_params)
            self._store_epilogue_tile(values, tile, index)
            if residual_buffer:
                residual_buffer.refill_slot(index)
        return checksums

    def _get_wgmma_operands(self, stage: Index) -> list[WgmmaOperands]:
        plan, config = self._plan, self._plan.config
        input_ref = self._scratch.input_buffers[stage]
        row_stride = plan.problem.get_tap_row_stride(config.tile_shape)
        products = []
        for tap in range(config.taps_per_load):
            rows = pl.ds(self._first_row + tap * row_stride, plan.warpgroup_tile_m)
            weights_ref = self._scratch.weight_buffers[stage * config.taps_per_load + tap]
            rhs_ref = weights_ref if plan.has_n_major_weights else weights_ref.T
            products.append(WgmmaOperands(0, input_ref.at[rows], rhs_ref))
        return products

    def _get_epilogue_starts(self, tile: GemmTile, index: Index) -> list[Index]:
        """Return the coordinates in the output of epilogue tile ``index`` of ``tile``."""
        plan, tile_shape = self._plan, self._plan.config.tile_shape
        column_index, row_index = divmod_index(index, plan.warpgroup_tile_m // WGMMA_M)
        offsets = unravel_index(self._first_row + row_index * WGMMA_M, tile_shape)
        *starts, batch_start = map(sum, zip(tile.starts, offsets))
        channel_start = tile.out_channel_start + column_index * plan.epilogue_tile_n
        spatial_starts = [
            axis.get_output_start(phase, start, extent)
            for axis, phase, start, extent in zip(
                plan.problem.spatial_axes, tile.phase_indices, starts, tile_shape
            )
        ]
        return get_box_starts(batch_start, spatial_starts, channel_start)

    def _load_channel_vectors(
        self, tile: GemmTile, column: int
    ) -> tuple[Array | None, list[Array]]:
        """Load the bias and the requantization parameters for the epilogue tile at ``column``."""
        width = self._plan.epilogue_tile_n

        def load_and_broadcast(vector_ref: Ref) -> Array:
            slice_ref = vector_ref.at[pl.ds(tile.out_channel_start + column, width)]
            vector = plgpu.load(slice_ref, layout=_WGMMA_LAYOUT.reduce(0), optimized=False)
            return lax.broadcast_in_dim(vector, (WGMMA_M, width), [1])

        return jax.tree.map(load_and_broadcast, (self._refs.bias, self._refs.requantization_params))

    def _store_epilogue_tile(self, values: Array, tile: GemmTile, index: int) -> None:
        """Start storing ``values`` as epilogue tile ``index`` of ``tile``."""
        buffers = self._scratch.store_buffers
        slot = self._warpgroup_index * STORE_SLOT_COUNT + index % STORE_SLOT_COUNT
        plgpu.wait_smem_to_gmem(min(index, STORE_SLOT_COUNT - 1), wait_read_only=True)
        buffers[slot][...] = values.astype(self._plan.out_dtype)
        plgpu.commit_smem()  # also the barrier that refilling the residual's slot requires
        buffers.issue_store(slot, self._output_ref, self._get_epilogue_starts(tile, index))
