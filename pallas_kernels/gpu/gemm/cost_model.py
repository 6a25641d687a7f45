"""Cycle estimates that the implicit GEMM kernels share. They are uncalibrated, and only rank."""

from __future__ import annotations

import math
import operator

from pallas_kernels.gpu.device_info import L2_BYTES_PER_CYCLE, MEMORY_BYTES_PER_CYCLE
from pallas_kernels.gpu.gemm.problem import GemmProblem
from pallas_kernels.gpu.kernel_types import Shape

LAUNCH_CYCLES = 4000  # of an XLA kernel that does little work


def estimate_memory_cycles(problem: GemmProblem, element_count: int) -> float:
    """Return the cycles in which all SMs move ``element_count`` elements of ``problem.dtype``."""
    byte_count = element_count * problem.dtype.itemsize
    return byte_count / MEMORY_BYTES_PER_CYCLE / problem.launch_config.sm_count


def estimate_padding_cycles(problem: GemmProblem, tile_shape: Shape) -> float:
    """Return the cycles to pad the input and the output to the phases that ``tile_shape`` needs."""
    input_sizes = [axis.input_length for axis in problem.spatial_axes]
    output_sizes = [axis.output_length for axis in problem.spatial_axes]
    elements_per_group = 0
    if any(map(operator.mod, input_sizes, problem.get_input_phase_counts(tile_shape))):
        elements_per_group += math.prod(input_sizes) * problem.group_in_channels
    if any(map(operator.mod, output_sizes, problem.get_output_phase_counts(tile_shape))):
        elements_per_group += math.prod(output_sizes) * problem.group_out_channels
    element_count = problem.batch_size * problem.group_count * elements_per_group
    return estimate_memory_cycles(problem, 2 * element_count)


def estimate_wgmma_cycles(tile_n: int) -> float:
    """Return the cycles of one wgmma with ``tile_n`` columns.

    It is bound by arithmetic, or by reading both operands from shared memory while TMA writes.
    """
    return max(tile_n / 2, 1.25 * (16 + tile_n / 4))


def estimate_step_cycles(compute_cycles: float, loaded_bytes: float, stage_count: int) -> float:
    """Return the cycles of a pipeline step that overlaps ``compute_cycles`` with ``loaded_bytes``.

    With a ``stage_count`` below 4, they overlap less.
    """
    cycles = max(compute_cycles, loaded_bytes / L2_BYTES_PER_CYCLE) + 40
    return cycles * {2: 1.3, 3: 1.05}.get(stage_count, 1)
