"""Enumeration and ranking of the spatial kernels' configs."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator

from pallas_kernels.common import ranking
from pallas_kernels.common.index_math import cdiv, round_up
from pallas_kernels.tpu.device_info import LANE_COUNT
from pallas_kernels.tpu.problem import TpuSpatialProblem
from pallas_kernels.tpu.spatial_plan import TpuSpatialConfig, TpuSpatialPlan

_MAX_PHASES = 64  # each phase is unrolled
_MAX_DEPTHWISE_ACCUMULATORS = 16 * 1024  # in an inner tile: a quarter of the registers
_MAX_GEMM_ROWS = 512  # in an inner tile: enough to amortize loading the weights
_HBM_BYTES_PER_CYCLE = 600
_STEP_OVERHEAD_CYCLES = 600
_PARTIAL_TILE_PENALTY = 1.3


def estimate_cycles(plan: TpuSpatialPlan) -> float:
    """Estimate the run time of ``plan`` from its compute and its memory traffic per grid step."""
    problem, config, device = plan.problem, plan.config, plan.problem.device
    row_count = config.inner_tile_length * config.tile_batch
    product_count = math.prod(config.tile_shape) // config.inner_tile_length * problem.tap_count
    if problem.is_depthwise:
        product_cycles = row_count * round_up(config.tile_n, LANE_COUNT) / 2048 + 4
    else:
        weight_tiles = cdiv(config.tile_k, device.mxu_size) * cdiv(config.tile_n, device.mxu_size)
        # Loading a tile of weights takes as long as multiplying `mxu_size` rows by it.
        product_cycles = max(row_count, device.mxu_size) * weight_tiles / 4
    compute_cycles = product_count * product_cycles

    output_dtype = problem.types.dtype if problem.is_filter_grad else problem.types.out_dtype
    blocks = plan.input_block, plan.make_output_block(output_dtype)
    block_bytes = sum(device.get_tiled_bytes(block.shape, block.dtype) for block in blocks)
    shorter, longer = sorted((compute_cycles, block_bytes / _HBM_BYTES_PER_CYCLE))
    step_cycles = longer + shorter / 4 + _STEP_OVERHEAD_CYCLES
    step_count = cdiv(math.prod(plan.grid), device.core_count) + 1  # one step fills the pipeline
    return step_count * step_cycles


def get_config_family(plan: TpuSpatialPlan) -> tuple[int, int]:
    """Return the parameters of ``plan`` in which autotuning candidates must differ."""
    return plan.config.tile_batch, plan.config.tile_n


def _get_channel_tile_sizes(lanes: int) -> list[int]:
    """Return the multiples of 128 up to 512 that divide ``lanes``, or else ``lanes`` itself."""
    sizes = range(LANE_COUNT, 4 * LANE_COUNT + 1, LANE_COUNT)
    return [size for size in sizes if lanes % size == 0] or [lanes]


def _balance_tile_length(length: int, max_tile_length: int) -> int:
    """Return the shortest tile that covers ``length`` in as few tiles as ``max_tile_length``."""
    return cdiv(length, cdiv(length, max_tile_length))


def _generate_configs(problem: TpuSpatialProblem) -> Iterator[TpuSpatialConfig]:
    tile_rows = problem.device.get_tile_rows(problem.types.dtype, problem.types.out_dtype)
    padded_batch = round_up(problem.batch, tile_rows)
    batch_sizes = [n * tile_rows for n in (1, 2, 4) if padded_batch % (n * tile_rows) == 0]
    # Three axes have more combinations, so each gets fewer lengths.
    limits = [2**i for i in range(0, 10, 1 if len(problem.axes) < 3 else 2)]
    tile_lengths = [
        {_balance_tile_length(axis.outputs_per_phase, limit) for limit in limits}
        for axis in problem.axes
    ]
    channel_sizes = _get_channel_tile_sizes(problem.output_lanes)
    for tile_batch, tile_n in itertools.product(batch_sizes, channel_sizes):
        if problem.is_depthwise:
            tile_k, max_rows = tile_n, _MAX_DEPTHWISE_ACCUMULATORS // round_up(tile_n, LANE_COUNT)
        elif problem.is_filter_grad:
            tile_k, max_rows = _get_channel_tile_sizes(problem.input_lanes)[-1], _MAX_GEMM_ROWS
        else:
            tile_k, max_rows = problem.input_lanes, _MAX_GEMM_ROWS
        for *outer_lengths, last_length in itertools.product(*tile_lengths):
            inner_tile_length = _balance_tile_length(last_length, max(1, max_rows // tile_batch))
            tile_shape = *outer_lengths, round_up(last_length, inner_tile_length)
            yield TpuSpatialConfig(tile_shape, inner_tile_length, tile_batch, tile_k, tile_n)


@functools.lru_cache(maxsize=256)
def get_plans(problem: TpuSpatialProblem) -> list[TpuSpatialPlan]:
    """Return the best plan of each family that fits in VMEM for ``problem``, by estimated cost."""
    if math.prod(axis.phase_count for axis in problem.axes) > _MAX_PHASES:
        return []

    def get_cost(plan: TpuSpatialPlan) -> float:
        return estimate_cycles(plan) * (_PARTIAL_TILE_PENALTY if plan.has_partial_tiles else 1)

    plans = (TpuSpatialPlan(problem, config) for config in _generate_configs(problem))
    feasible_plans = (plan for plan in plans if plan.kernel_spec.is_within_vmem_budget)
    return ranking.rank_configs(feasible_plans, get_config_family, get_cost)
