"""The vector axis, register blocks and tiles of a direct kernel, chosen by estimated cycles."""

from __future__ import annotations

import functools
import math
from typing import NamedTuple

from jconv.cpu_kernels.codegen.register_blocking import (
    ContractionShape,
    RegisterBlock,
    WindowShape,
    choose_register_block,
)
from jconv.cpu_kernels.layouts import VectorAxis
from jconv.cpu_kernels.machine import Machine
from jconv.cpu_kernels.partition import (
    MEMORY_CYCLES_PER_BYTE,
    Extents,
    Partition,
    TileCost,
    choose_partition,
    estimate_transfer_cycles,
    get_totals,
)
from jconv.cpu_kernels.problem import Image, KernelProblem, get_other_image
from jconv.cpu_kernels.sizes import cdiv, round_up
from jconv.cpu_kernels.windows import Window, make_window

_IMAGE_CACHE_SHARE = 0.15
_GOOD_UTILIZATION = 0.9  # of the lanes, above which no other vector axis is considered
_UNALIGNED_LOAD_COST = 5  # in aligned loads; it spans two cache lines
_TRANSPOSITION_CYCLES = 7  # for each vector


class PassPlan(NamedTuple):
    """How one contraction is vectorized and unrolled.

    Its *columns* are the channels of the output image, or the features of a filter gradient. Its
    *rows* are the other channels. Lanes along channels run along the columns, unless the pass
    ``vectorizes_rows``, which suits few columns.
    """

    vector_axis: VectorAxis
    vectorizes_rows: bool
    windows: tuple[Window, ...]
    block: RegisterBlock
    cycles: float  # of the multiply-adds of the whole problem, on one thread

    @property
    def vectorizes_columns(self) -> bool:
        return self.vector_axis is VectorAxis.CHANNELS and not self.vectorizes_rows

    def get_column_block(self, lanes: int) -> int:
        return self.block.columns * (lanes if self.vectorizes_columns else 1)

    def get_row_block(self, lanes: int) -> int:
        return self.block.rows * (lanes if self.vectorizes_rows else 1)


class DirectPlan(NamedTuple):
    """One stage, whose tasks compute the output image, the filter gradient, or both."""

    problem: KernelProblem
    image_pass: PassPlan | None
    filter_pass: PassPlan | None
    partition: Partition


@functools.lru_cache(maxsize=1024)
def plan_stages(problem: KernelProblem, machine: Machine) -> tuple[DirectPlan, ...]:
    """One stage that loads the output gradient once for both passes, or one for each if faster."""
    passes = problem.split_passes()
    combined = _plan_stage(problem, machine)
    weight_bytes = problem.weight_count * problem.accumulator_dtype.itemsize
    if len(passes) == 1 or weight_bytes < machine.cache_bytes / 8:
        return (combined,)
    separate = tuple(_plan_stage(each, machine) for each in passes)
    is_faster = sum(plan.partition.cycles for plan in separate) < combined.partition.cycles
    return separate if is_faster else (combined,)


def _list_vectorizations(
    problem: KernelProblem, lanes: int, image: Image
) -> list[tuple[VectorAxis, bool]]:
    """``(vector axis, vectorizes rows)`` worth estimating, for the columns of ``image``."""
    if problem.is_segmented:  # the mask of a product is the same in all lanes
        return [(VectorAxis.GROUPS, False)]
    counts = {
        VectorAxis.CHANNELS: problem.get_group_width(image),
        VectorAxis.GROUPS: problem.group_count,
    }
    utilizations = {axis: count / round_up(count, lanes) for axis, count in counts.items()}
    best = max(utilizations, key=utilizations.__getitem__)
    if utilizations[best] > _GOOD_UTILIZATION:
        # A channels-first image needs no transposition for lanes along positions.
        is_planar = problem.output_image and problem.axes[-1].get_memory_stride(image) == 1
        return [(best, False), *[(VectorAxis.POSITIONS, False)] * bool(is_planar)]
    options = [(axis, False) for axis, count in counts.items() if count > 1]
    if problem.get_group_width(get_other_image(image)) > lanes // 2:
        options.append((VectorAxis.CHANNELS, True))
    return [*options, (VectorAxis.POSITIONS, False)]


def _needs_transposition(problem: KernelProblem, vector_axis: VectorAxis, image: Image) -> bool:
    """Whether the vector axis is not contiguous in the buffer of ``image``."""
    if vector_axis is VectorAxis.POSITIONS:
        last = problem.axes[-1]
        return last.get_memory_stride(image) * (last.stride if image == "x" else 1) > 1
    stride = getattr(problem.channel_strides, image)
    return stride * (problem.get_group_width(image) if vector_axis is VectorAxis.GROUPS else 1) > 1


def _plan_pass(
    problem: KernelProblem,
    machine: Machine,
    output_image: Image | None,
    vector_axis: VectorAxis,
    vectorizes_rows: bool,
) -> PassPlan:
    """The plan for ``output_image``, or for the filter gradient if that is None."""
    lanes = machine.get_lane_count(problem.accumulator_dtype)
    along_positions = vector_axis is VectorAxis.POSITIONS
    windows, shapes, phase_count = [], [], 1
    for index, axis in enumerate(problem.axes):
        is_vectorized = along_positions and index == len(problem.axes) - 1
        window = make_window(axis, output_image or "y", is_vectorized)
        point_count = cdiv(window.grid_size, lanes if is_vectorized else 1)
        tap_count = cdiv(axis.kernel_size, len(window.phases))
        steps = window.source_scale, 0 if is_vectorized else window.tap_distance
        if output_image:
            shapes.append(WindowShape(point_count, tap_count, *steps))
        else:
            shapes.append(WindowShape(window.max_tap_count, point_count, *steps[::-1]))
        windows.append(window)
        phase_count *= len(window.phases)

    column_count = problem.get_group_width(output_image or "y")
    row_count = problem.group_channels * problem.group_features // column_count
    if vectorizes_rows:
        row_count = cdiv(row_count, lanes)
    elif vector_axis is VectorAxis.CHANNELS:
        column_count = cdiv(column_count, lanes)
    is_unaligned = along_positions and problem.axes[-1].kernel_size > 1
    is_streamed = along_positions or vectorizes_rows  # from the level-2 cache
    lhs_load_cost = _UNALIGNED_LOAD_COST if is_unaligned else 2 if is_streamed else 1
    shape = ContractionShape(
        tuple(shapes),
        row_count=1 if output_image else row_count,
        column_count=column_count,
        depth=row_count if output_image else 1,
        has_vector_depth=vectorizes_rows and output_image is not None,
        lhs_load_cost=lhs_load_cost,
        can_unroll_last_window=not along_positions,
    )
    # Masks take registers as well, and integer products a temporary one.
    register_count = machine.register_count // (2 if problem.is_segmented else 1)
    block = choose_register_block(shape, register_count - (problem.dtype.kind == "i"))
    group_count = cdiv(problem.group_count, lanes if vector_axis is VectorAxis.GROUPS else 1)
    cycles = block.cycles * group_count * phase_count
    return PassPlan(vector_axis, vectorizes_rows, tuple(windows), block, cycles)


def _choose_pass(problem: KernelProblem, machine: Machine, output_image: Image | None) -> PassPlan:
    lanes = machine.get_lane_count(problem.accumulator_dtype)

    def estimate_cycles(plan: PassPlan) -> float:
        cycles = plan.cycles
        for image in ("x", "y"):
            # A copy handles at most the contiguous elements of scratch in one instruction.
            run_length = {
                VectorAxis.CHANNELS: problem.group_count * problem.get_group_width(image),
                VectorAxis.GROUPS: problem.group_count,
                VectorAxis.POSITIONS: problem.axes[-1].get_size(image),
            }[plan.vector_axis]
            is_transposed = _needs_transposition(problem, plan.vector_axis, image)
            vector_count = problem.get_element_count(image) / min(lanes, run_length)
            cycles += vector_count * (2 + is_transposed * _TRANSPOSITION_CYCLES)
        return cycles

    options = _list_vectorizations(problem, lanes, output_image or "y")
    plans = [_plan_pass(problem, machine, output_image, *option) for option in options]
    return min(plans, key=estimate_cycles)


def _plan_stage(problem: KernelProblem, machine: Machine) -> DirectPlan:
    image_pass = filter_pass = None
    if problem.output_image:
        image_pass = _choose_pass(problem, machine, problem.output_image)
    if problem.returns_filter_grad:
        filter_pass = _choose_pass(problem, machine, None)
    totals = get_totals(problem)
    estimator = _TileEstimator(problem, machine, totals, image_pass, filter_pass)
    partition = choose_partition(problem, machine, totals, estimator.get_units(), estimator)
    return DirectPlan(problem, image_pass, filter_pass, partition)


class _TileEstimator:
    """Estimates the cycles and the scratch memory of a tile."""

    def __init__(
        self,
        problem: KernelProblem,
        machine: Machine,
        totals: Extents,
        image_pass: PassPlan | None,
        filter_pass: PassPlan | None,
    ) -> None:
        self._problem, self._machine = problem, machine
        self._image_pass, self._filter_pass = image_pass, filter_pass
        self._passes = [plan for plan in (image_pass, filter_pass) if plan]
        self._lanes = machine.get_lane_count(problem.accumulator_dtype)
        volume = math.prod((*totals[:3], *totals.grid))
        self._unit_cycles = sum(plan.cycles for plan in self._passes) / volume

    def get_units(self) -> Extents:
        """The least tile: whole register blocks, and all the channels that an image pass sums."""
        problem, lanes, plan = self._problem, self._lanes, self._passes[0]
        vector_axes = {each.vector_axis for each in self._passes}
        columns = plan.get_column_block(lanes)
        if problem.output_image:
            widths = {problem.output_image: columns}
            widths[problem.source_image] = problem.get_group_width(problem.source_image)
            grid = list(plan.block.outputs)
            grid[-1] *= lanes if plan.vector_axis is VectorAxis.POSITIONS else 1
        else:
            widths = {
                "x": min(problem.group_channels, max(plan.get_row_block(lanes), lanes)),
                "y": columns,
            }
            grid = list(plan.block.terms)
            grid[-1] *= lanes if plan.vector_axis is VectorAxis.POSITIONS else 1
        groups = lanes if VectorAxis.GROUPS in vector_axes else 1
        return Extents(groups, widths["x"], widths["y"], tuple(grid))

    def _list_transfers(self, tile: Extents) -> list[tuple[Image, VectorAxis, list[int]]]:
        """``(image, vector axis, extents)`` of each tile in scratch."""
        problem, image_pass, filter_pass = self._problem, self._image_pass, self._filter_pass

        def get_extents(plan: PassPlan) -> list[int]:
            return [w.get_source_span(size).size for w, size in zip(plan.windows, tile.grid)]

        transfers: list[tuple[Image, VectorAxis, list[int]]] = []
        if image_pass and problem.output_image:
            extents = [w.output_scale * size for w, size in zip(image_pass.windows, tile.grid)]
            transfers.append((problem.output_image, image_pass.vector_axis, extents))
            transfers.append(
                (problem.source_image, image_pass.vector_axis, get_extents(image_pass))
            )
        if filter_pass:
            shares_source = image_pass and image_pass.vector_axis is filter_pass.vector_axis
            if not (shares_source and problem.source_image == "x"):
                transfers.append(("x", filter_pass.vector_axis, get_extents(filter_pass)))
            if not (shares_source and problem.source_image == "y"):
                transfers.append(("y", filter_pass.vector_axis, list(tile.grid)))
        return transfers

    def __call__(self, tile: Extents) -> TileCost:
        problem, lanes = self._problem, self._lanes
        itemsize = problem.accumulator_dtype.itemsize
        cycles = self._unit_cycles * math.prod((*tile[:3], *tile.grid))
        image_bytes = 0
        for image, vector_axis, extents in self._list_transfers(tile):
            is_transposed = _needs_transposition(problem, vector_axis, image)
            cycles += estimate_transfer_cycles(problem, image, tile, extents, lanes, is_transposed)
            image_bytes += math.prod(extents) * tile.groups * tile.get_width(image) * itemsize

        block_bytes = problem.tap_count * tile.groups * tile.x * tile.y * itemsize
        weight_bytes = block_bytes * len(self._passes)
        # Each tile reads the packed weights, and updates the filter gradient, in the level-2 cache.
        cycles += block_bytes / 64 * (2 * bool(self._image_pass) + 5 * bool(self._filter_pass))
        if self._filter_pass and self._filter_pass.vector_axis is VectorAxis.POSITIONS:
            cycles += block_bytes / itemsize * 8  # the sums of the lanes
        scratch_bytes = image_bytes + weight_bytes
        overflow = math.log2(max(1, scratch_bytes / (0.6 * self._machine.cache_bytes)))
        cycles += (
            overflow * image_bytes + min(overflow, 1) * weight_bytes
        ) * MEMORY_CYCLES_PER_BYTE
        # Leave room for the buffers' own cache lines, and for another thread on the core.
        crowding = math.log2(max(1, image_bytes / (_IMAGE_CACHE_SHARE * self._machine.cache_bytes)))
        cycles += 0.25 * crowding * image_bytes * MEMORY_CYCLES_PER_BYTE
        # Weights that do not fit the cache are packed to memory, often to newly mapped pages.
        weight_overflow = math.log2(max(1, weight_bytes / (0.6 * self._machine.cache_bytes)))
        packing_cycles = weight_bytes * MEMORY_CYCLES_PER_BYTE * (2 + 3 * weight_overflow)
        return TileCost(cycles, packing_cycles, scratch_bytes)
