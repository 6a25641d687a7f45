"""Winograd's transform of the weights: in a task's scratch memory, or once in the workspace."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from jconv.cpu_kernels.codegen.builder import Builder
from jconv.cpu_kernels.codegen.function import compute_offset
from jconv.cpu_kernels.codegen.kernel import Stage
from jconv.cpu_kernels.layouts import WeightLayout, make_weight_layout
from jconv.cpu_kernels.partition import ChannelRanges
from jconv.cpu_kernels.problem import Image
from jconv.cpu_kernels.transfers import Transfers, WeightBlock
from jconv.cpu_kernels.winograd.plan import WinogradPlan
from jconv.cpu_kernels.winograd.transforms import Strided, emit_transform

_ROWS_PER_TASK = 64  # of the stage that fills the workspace


def _get_column_image(plan: WinogradPlan) -> Image:
    return plan.problem.output_image or "y"


def _get_point_counts(plan: WinogradPlan) -> list[int]:
    return [transform.product_count for transform in plan.transforms]


def _make_layout(
    plan: WinogradPlan, tap_counts: Sequence[int], row_count: int, width: int, group_count: int = 1
) -> WeightLayout:
    row_count |= 1  # so that the taps do not share a cache set
    return make_weight_layout(tap_counts, row_count, width, plan.column_block, group_count, 1)


class WeightTransform:
    """A block of ``row_count`` by ``width`` weights in scratch memory, and its transform."""

    def __init__(
        self,
        builder: Builder,
        plan: WinogradPlan,
        row_count: int,
        width: int,
        transformed: WeightBlock | None = None,
    ) -> None:
        def allocate_block(tap_counts: Sequence[int]) -> WeightBlock:
            layout = _make_layout(plan, tap_counts, row_count, width)
            return WeightBlock(
                builder.allocate_scratch(layout.size), layout, _get_column_image(plan)
            )

        self._builder, self._plan = builder, plan
        self._weights = allocate_block([axis.kernel_size for axis in plan.problem.axes])
        self.transformed = transformed or allocate_block(_get_point_counts(plan))

    def _emit_vector_loops(self, ranges: ChannelRanges) -> Iterator[tuple[Strided, Strided]]:
        """Yields each vector of columns: over the taps, and over the points."""
        builder, block = self._builder, self._plan.column_block
        row_count = ranges.get_range(self._plan.problem.source_image).length
        counts = [ranges.get_range(self._weights.column_image).length, row_count * block]
        for column, offset in builder.emit_nested_loops(counts, [block, builder.lanes]):
            weights, transformed = (
                Strided(
                    pointer + column // block * layout.column_block_stride + offset,
                    layout.tap_strides,
                )
                for pointer, layout, _ in (self._weights, self.transformed)
            )
            yield weights, transformed

    def load_transformed(self, ranges: ChannelRanges) -> None:
        Transfers(self._builder, self._plan.problem, ranges).load_weights(self._weights)
        matrices = [transform.weights for transform in self._plan.transforms]
        for weights, transformed in self._emit_vector_loops(ranges):
            emit_transform(self._builder, matrices, weights, transformed)

    def invert_gradient(self, ranges: ChannelRanges) -> WeightBlock:
        """The filter gradient, given that of the transformed weights in ``transformed``."""
        matrices = [transform.weights.T for transform in self._plan.transforms]
        for weights, transformed in self._emit_vector_loops(ranges):
            emit_transform(self._builder, matrices, transformed, weights)
        return self._weights


def get_shared_layout(plan: WinogradPlan) -> WeightLayout:
    """Of all transformed weights, at the start of the workspace."""
    problem = plan.problem
    depth, width = map(problem.get_group_width, (problem.source_image, _get_column_image(plan)))
    return _make_layout(plan, _get_point_counts(plan), depth, width, problem.group_count)


def locate_shared_weights(
    builder: Builder, plan: WinogradPlan, ranges: ChannelRanges
) -> WeightBlock:
    """The shared weights from the first channels of ``ranges`` on."""
    layout, image = get_shared_layout(plan), _get_column_image(plan)
    panel = ranges.get_range(image).start // plan.column_block
    offset = compute_offset(
        (ranges.groups.start, panel, ranges.get_range(plan.problem.source_image).start),
        (layout.group_block_stride, layout.column_block_stride, layout.row_stride),
    )
    return WeightBlock(builder.buffers["workspace"] + offset, layout, image)


def make_shared_stage(plan: WinogradPlan) -> Stage:
    sizes = {_get_column_image(plan): plan.column_block, plan.problem.source_image: _ROWS_PER_TASK}
    tile = plan.partition.tile._replace(groups=1, x=sizes["x"], y=sizes["y"])
    partition = plan.partition._replace(tile=tile, run_count=1)

    def emit_task(builder: Builder) -> None:
        _, ranges = partition.emit_task_ranges(builder)
        shared = locate_shared_weights(builder, plan, ranges)
        transform = WeightTransform(builder, plan, _ROWS_PER_TASK, plan.column_block, shared)
        transform.load_transformed(ranges)

    return Stage(emit_task, partition.task_count)
