"""A thread block of the filter gradient kernel: its shared memory and its consumers."""

from __future__ import annotations

import functools
import math
import operator
from typing import NamedTuple

import jax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.common.index_math import Index, cdiv, clamp_index, unravel_index
from pallas_kernels.gpu.allocation import allocate_buffers
from pallas_kernels.gpu.buffers import TmaBuffers
from pallas_kernels.gpu.gemm import nan_correction
from pallas_kernels.gpu.gemm.filter_grad_config import CHANNEL_TILE_SIZE, GemmFilterGradPlan
from pallas_kernels.gpu.gemm.pipeline import GemmPipeline, WgmmaOperands, allocate_pipeline
from pallas_kernels.gpu.gemm.polyphase_layout import make_tile_box
from pallas_kernels.gpu.kernel_types import Ref
from pallas_kernels.gpu.launch import get_block_index, get_warpgroup_index
from pallas_kernels.gpu.tma import TmaBox

Array = jax.Array


class GemmFilterGradOperands(NamedTuple):
    """The operands of the filter gradient kernel: arrays outside it, and references inside."""

    dy: Ref
    activation_residual: Ref | None
    x: Ref


class GemmFilterGradScratch(NamedTuple):
    """The shared memory of a thread block."""

    pipeline: GemmPipeline
    x_buffers: TmaBuffers  # a slot for each stage and consumer
    dy_buffers: TmaBuffers
    residual_buffers: TmaBuffers | None  # for the activation residual
    load_barriers: Ref  # for the loads that a fused producer reads; otherwise None
    nan_detector: nan_correction.NanDetector | None
    correction_barriers: Ref  # for the loads of the NaN correction; None without it


def allocate_scratch(plan: GemmFilterGradPlan) -> GemmFilterGradScratch:
    """Return the scratch type of a thread block of ``plan``."""
    config, dtype, launch_config = plan.config, plan.problem.dtype, plan.problem.launch_config
    stage_count, consumer_count = plan.stage_count, config.consumer_warpgroup_count
    x_box = make_tile_box(plan.input_tile_shape, dtype, CHANNEL_TILE_SIZE)
    column_tile_count = config.tile_n // CHANNEL_TILE_SIZE if plan.has_split_channel_axis else 1
    dy_box = make_tile_box(config.tile_shape, dtype, CHANNEL_TILE_SIZE, column_tile_count)
    if launch_config.uses_basic_tma:
        dy_box = TmaBox((*dy_box.extents[:-1], config.tile_n), dtype, matrix_width=config.tile_n)
    residual_buffers = load_barriers = None
    if plan.loads_activation_residual:
        residual_buffers = allocate_buffers(dy_box, stage_count, launch_config)
    if config.is_fused:
        arrival_count = 1 + plan.loads_activation_residual
        load_barriers = plgpu.Barrier(num_arrivals=arrival_count, num_barriers=stage_count)
    nan_detector = correction_barriers = None
    if plan.needs_nan_correction:
        nan_detector = nan_correction.allocate_nan_detector(consumer_count)
        load_count = consumer_count + 1 + plan.loads_activation_residual
        correction_barriers = plgpu.Barrier(num_arrivals=load_count, num_barriers=stage_count)
    return GemmFilterGradScratch(
        allocate_pipeline(
            stage_count,
            launch_config,
            arrival_count=consumer_count + 1,
            warpgroups_per_group=consumer_count,
        ),
        allocate_buffers(x_box, stage_count * consumer_count, launch_config),
        allocate_buffers(dy_box, stage_count, launch_config),
        residual_buffers,
        load_barriers,
        nan_detector,
        correction_barriers,
    )


def get_split_k_slice(plan: GemmFilterGradPlan) -> tuple[Index, Index]:
    """Return the first position tile of the current thread block, and its number of steps."""
    slice_index, *_ = unravel_index(get_block_index(), plan.grid_shape)
    steps_per_slice = cdiv(plan.total_step_count, plan.grid_shape[0])
    first_tile = slice_index * steps_per_slice
    return first_tile, clamp_index(plan.total_step_count - first_tile, steps_per_slice)


def run_consumer(
    plan: GemmFilterGradPlan, scratch: GemmFilterGradScratch, weight_grad_ref: Ref
) -> None:
    """Accumulate the current warpgroup's M tile, and write it to ``weight_grad_ref``."""
    config, consumer_index = plan.config, get_warpgroup_index()
    grid_index = unravel_index(get_block_index(), plan.grid_shape)
    _, step_count = get_split_k_slice(plan)
    tile_k = math.prod(config.tile_shape)
    row_stride = plan.problem.get_tap_row_stride(config.tile_shape)
    accumulator_shapes = [(CHANNEL_TILE_SIZE, config.tile_n)] * config.taps_per_load

    def get_operands(stage: Index) -> list[WgmmaOperands]:
        x_ref = scratch.x_buffers[stage * config.consumer_warpgroup_count + consumer_index]
        dy_ref = scratch.dy_buffers[stage]
        return [
            WgmmaOperands(tap, x_ref.at[pl.ds(tap * row_stride, tile_k)].T, dy_ref)
            for tap in range(config.taps_per_load)
        ]

    def store_accumulators(accumulators: list[Array]) -> None:
        for tap, accumulator in enumerate(accumulators):
            weight_grad_ref[*grid_index, consumer_index, tap] = accumulator

    accumulators = scratch.pipeline.accumulate_products(
        get_operands, accumulator_shapes, step_count=step_count
    )
    store_accumulators(accumulators)
    if scratch.nan_detector:
        row_sums = (accumulator.sum(1) for accumulator in accumulators)
        scratch.nan_detector.publish_checksum(functools.reduce(operator.add, row_sums))

        @pl.when(scratch.nan_detector.has_nan())
        def _() -> None:
            corrected = nan_correction.accumulate_rounds(
                scratch.pipeline,
                get_operands,
                accumulator_shapes,
                step_count=step_count,
                first_step=step_count,
            )
            store_accumulators(corrected)
