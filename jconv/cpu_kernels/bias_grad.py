"""The bias gradient, summed from the tiles of the output gradient that a task has in scratch."""

from __future__ import annotations

from collections.abc import Sequence

from jconv.cpu_kernels.codegen.builder import Builder
from jconv.cpu_kernels.codegen.contraction import (
    Contraction,
    Dimension,
    divide_reduction,
    emit_contraction,
)
from jconv.cpu_kernels.codegen.function import Index, get_upper_bound
from jconv.cpu_kernels.layouts import VectorAxis
from jconv.cpu_kernels.partial_sums import PartialSums
from jconv.cpu_kernels.partition import ChannelRanges, Extents, Range
from jconv.cpu_kernels.problem import Image, KernelProblem, get_other_image
from jconv.cpu_kernels.sizes import cdiv
from jconv.cpu_kernels.transfers import ImageTile, Transfers, allocate_bias

_MAX_VECTORS = 4  # that are summed at once


class BiasGradient:
    """One task's sums, initially zero."""

    def __init__(
        self,
        builder: Builder,
        problem: KernelProblem,
        ranges: ChannelRanges,
        tile: Extents,
        vector_axis: VectorAxis,
    ) -> None:
        self._builder, self._problem, self._ranges = builder, problem, ranges
        self.image: Image = problem.gradient_image or "y"
        self._sums = allocate_bias(builder, vector_axis, tile.groups, tile.get_width(self.image))
        builder.fill_scratch(self._sums.pointer, self._sums.layout.size, builder.zero)
        # Every range of the other image's channels would compute the same sums.
        self._is_owner = builder.emit_less(ranges.get_range(get_other_image(self.image)).start, 1)

    def accumulate(self, gradient: ImageTile, grid: Sequence[Range]) -> None:
        """Adds the positions of ``gradient`` that belong to ``grid``, as products with one."""
        builder, layout, ranges = self._builder, gradient.layout, self._ranges

        def make_channels(vector_axis: VectorAxis, count: Index, stride: str) -> Dimension:
            is_vector = layout.vector_axis is vector_axis
            vector_count = cdiv(get_upper_bound(count), builder.lanes)
            vectors = max(n for n in range(1, _MAX_VECTORS + 1) if vector_count % n == 0)
            return Dimension(
                stride, count,
                rhs=getattr(layout, stride), output=getattr(self._sums.layout, stride),
                block=vectors * builder.lanes if is_vector else 1, is_vector=is_vector,
            )  # fmt: skip

        channel_count = ranges.get_range(self.image).length
        channels = [
            make_channels(VectorAxis.GROUPS, ranges.groups.length, "group_stride"),
            make_channels(VectorAxis.CHANNELS, channel_count, "channel_stride"),
        ]
        for _ in builder.emit_if(self._is_owner):
            one = builder.allocate_stack(builder.lanes)
            builder.store_vector(one, builder.make_constant(1))
            first = gradient.pointer + sum(layout.get_offset(axis, 0) for axis in range(len(grid)))
            positions = [self._make_positions(gradient, *pair) for pair in enumerate(grid)]
            reduction = divide_reduction(builder, positions)
            emit_contraction(
                builder, Contraction(one, first, self._sums.pointer, channels, [], reduction, 1)
            )

    def _make_positions(self, gradient: ImageTile, axis: int, points: Range) -> Dimension:
        builder, layout, axes = self._builder, gradient.layout, self._problem.axes
        scale = layout.spans[axis].scale
        remaining = axes[axis].get_size(self.image) - points.start * scale
        is_vector = layout.vector_axis is VectorAxis.POSITIONS and axis == len(axes) - 1
        return Dimension(
            f"position {axis}", builder.count_steps(remaining, 1, points.length * scale),
            rhs=layout.axis_strides[axis], block=builder.lanes if is_vector else 1,
            is_vector=is_vector,
        )  # fmt: skip

    def store(self, partial_sums: PartialSums, run: Index) -> None:
        for _ in self._builder.emit_if(self._is_owner):
            destination = partial_sums.get_destination(self._builder, "bias_grad", run)
            transfers = Transfers(self._builder, self._problem, self._ranges)
            transfers.store_bias_grad(self.image, self._sums, destination)
