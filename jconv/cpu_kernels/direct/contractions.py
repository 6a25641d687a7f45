"""The output image and the filter gradient of one tile, as contractions."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

from jconv.cpu_kernels.codegen.builder import Builder
from jconv.cpu_kernels.codegen.contraction import (
    Contraction,
    Dimension,
    Indices,
    SourceBounds,
    divide_reduction,
    emit_contraction,
)
from jconv.cpu_kernels.codegen.function import Index, Value, compute_offset
from jconv.cpu_kernels.direct.plan import PassPlan
from jconv.cpu_kernels.layouts import ImageLayout, VectorAxis, WeightLayout
from jconv.cpu_kernels.partition import ChannelRanges, Range
from jconv.cpu_kernels.problem import Image, KernelProblem
from jconv.cpu_kernels.transfers import ImageTile, WeightBlock
from jconv.cpu_kernels.windows import Window

# The part of `rhs` that consecutive register blocks reuse from the cache.
_CHUNK_BYTES, _FILTER_CHUNK_BYTES = 64 << 10, 16 << 10


@dataclasses.dataclass(frozen=True)
class TileContractions:
    """Emits the sums of the tile that has the grid points ``grid`` and the channels ``ranges``."""

    builder: Builder
    problem: KernelProblem
    ranges: ChannelRanges
    grid: Sequence[Range]
    tile_shape: Sequence[int]

    def _count_points(self, axis: int, grid_size: int) -> Index:
        """The tile's grid points below ``grid_size``. Two passes can need different grids."""
        points = self.grid[axis]
        return self.builder.count_steps(grid_size - points.start, 1, points.length)

    def _is_vectorized(self, vector_axis: VectorAxis, axis: int) -> bool:
        return vector_axis is VectorAxis.POSITIONS and axis == len(self.grid) - 1

    def _make_channel_dimensions(
        self,
        plan: PassPlan,
        column_image: Image,
        weights: tuple[str, WeightLayout],
        source: ImageLayout,
        others: dict[str, ImageLayout],
    ) -> list[Dimension]:
        """The groups and the columns. ``weights`` and ``others`` name their arrays."""
        array, layout = weights
        group_strides: dict[str, Any] = {name: other.group_stride for name, other in others.items()}
        group_strides["lhs"] = source.group_stride
        column_strides: dict[str, Any] = {
            name: other.channel_stride for name, other in others.items()
        }
        column_count = self.ranges.get_range(column_image).length
        group_panels: dict[str, Any] = {array: layout.group_block_stride // layout.group_block}
        column_panels: dict[str, Any] = {array: layout.column_block_stride // layout.column_block}
        along_groups = plan.vector_axis is VectorAxis.GROUPS
        return [
            Dimension(
                "group panel", self.ranges.groups.length, step=layout.group_block,
                **group_strides, **group_panels,
            ),
            Dimension(
                "column panel", column_count, step=layout.column_block,
                **column_strides, **column_panels,
            ),
            Dimension(
                "group", layout.group_block, block=layout.group_block, is_vector=along_groups,
                **group_strides, **{array: 1},
            ),
            Dimension(
                "column", layout.column_block, block=layout.column_block,
                is_vector=plan.vectorizes_columns,
                **column_strides, **{array: layout.column_stride},
            ),
        ]  # fmt: skip

    def _get_tap_stride(self, axis: int, window: Window, source: ImageLayout) -> int:
        if window.has_plane_per_tap(self.tile_shape[axis]):
            return source.plane_strides[axis]
        return source.get_stride(axis, window.tap_distance)

    def _make_segment_mask(
        self, get_term: Callable[[Indices], tuple[list[Index], Index]]
    ) -> Callable[[Indices], Value] | None:
        """``get_term`` gives a product's position in ``y``, and its tap along the last axis."""
        builder, axes = self.builder, self.problem.axes

        def get_mask(indices: Indices) -> Value:
            positions, tap = get_term(indices)
            # A product outside y is zero or is discarded, so any entry serves.
            clamped = [
                builder.count_steps(position, 1, axis.output_size - 1)
                for position, axis in zip(positions, axes)
            ]
            offset = compute_offset(clamped, [axis.segment_stride for axis in axes])
            first_tap = builder.load_unconverted_broadcast(
                builder.buffers["first_valid_tap"] + offset
            )
            return builder.emit_comparison("icmp sle", first_tap, builder.broadcast_index(tap))

        return get_mask if self.problem.is_segmented else None

    def emit_image(
        self,
        plan: PassPlan,
        source: ImageTile,
        weights: WeightBlock,
        bias: ImageTile | None,
        output: ImageTile,
        epilogue: Callable[[Value], Value] | None = None,
    ) -> None:
        """Writes the sums, plus the bias, to ``output``. An ``epilogue`` forbids chunks."""
        builder, block = self.builder, plan.block
        others = {"output": output.layout} | ({"bias": bias.layout} if bias else {})
        channels = self._make_channel_dimensions(
            plan, weights.column_image, ("rhs", weights.layout), source.layout, others
        )
        depth = Dimension(
            "depth", self.problem.get_group_width(self.problem.source_image),
            block=builder.lanes if plan.vectorizes_rows else block.depth,
            is_vector=plan.vectorizes_rows,
            lhs=source.layout.channel_stride, rhs=weights.layout.row_stride,
        )  # fmt: skip
        for phase_indices in builder.emit_nested_loops([len(w.phases) for w in plan.windows]):
            lhs, rhs, sums = source.pointer, weights.pointer, output.pointer
            earlier_sums: Index = 0
            points, taps, bounds, first_taps, first_positions = [], [], [], [], []
            for axis, (window, phase_index) in enumerate(zip(plan.windows, phase_indices)):
                is_vectorized = self._is_vectorized(plan.vector_axis, axis)
                table = [
                    (
                        source.layout.get_offset(axis, phase.source_offset, phase.plane),
                        output.layout.get_offset(
                            axis, phase.output_offset, phase.output_offset if is_vectorized else 0
                        ),
                        *phase[1:],
                    )
                    for phase in window.phases
                ]
                lhs_offset, output_offset, first_tap, tap_count, source_offset, plane = (
                    builder.look_up_row(table, phase_index)
                )
                lhs, sums = lhs + lhs_offset, sums + output_offset
                rhs += first_tap * weights.layout.tap_strides[axis]
                earlier_sums += plane  # the planes of a source contribute to the same outputs
                point_block = block.outputs[axis] * (builder.lanes if is_vectorized else 1)
                points.append(
                    Dimension(
                        f"point {axis}", self._count_points(axis, window.grid_size),
                        lhs=source.layout.get_stride(axis, window.source_scale),
                        output=output.layout.get_stride(axis, window.output_scale),
                        block=point_block, is_vector=is_vectorized,
                    )
                )  # fmt: skip
                taps.append(
                    Dimension(
                        f"tap {axis}", tap_count, block=block.terms[axis],
                        lhs=self._get_tap_stride(axis, window, source.layout),
                        rhs=window.tap_increment * weights.layout.tap_strides[axis],
                    )
                )  # fmt: skip
                start = self.grid[axis].start * window.source_scale + source_offset
                first_taps.append(first_tap)
                first_positions.append(start)
                if _is_worth_skipping(window, points[-1].block, taps[-1].block):
                    steps = window.source_scale, window.tap_distance
                    names = points[-1].name, taps[-1].name
                    bounds.append(SourceBounds(*names, start, *steps, window.source_size))

            get_term = self._locate_image_term(plan, first_taps[-1], first_positions)
            term_bytes = block.columns * builder.lanes * builder.dtype.itemsize
            reduction = [*taps, depth]
            if epilogue is None:
                reduction = divide_reduction(builder, reduction, _CHUNK_BYTES // term_bytes)
            contraction = Contraction(
                lhs, rhs, sums, channels, points, reduction, earlier_sums,
                bias.pointer if bias else None, bounds, self._make_segment_mask(get_term),
                epilogue,
            )  # fmt: skip
            emit_contraction(builder, contraction)

    def _locate_image_term(
        self, plan: PassPlan, first_tap: Index, first_positions: Sequence[Index]
    ) -> Callable[[Indices], tuple[list[Index], Index]]:
        def get_term(indices: Indices) -> tuple[list[Index], Index]:
            positions = []
            for axis, window in enumerate(plan.windows):
                point, tap = indices[f"point {axis}"], indices[f"tap {axis}"]
                if self.problem.output_image == "y":
                    positions.append(self.grid[axis].start + point)
                else:
                    positions.append(first_positions[axis] + point + tap * window.tap_distance)
            return positions, first_tap + tap * window.tap_increment

        return get_term

    def emit_filter_grad(
        self, plan: PassPlan, x: ImageTile, y: ImageTile, sums: WeightBlock
    ) -> None:
        """Adds the tile's products to ``sums``. Only positions inside ``y`` are multiplied."""
        builder, block = self.builder, plan.block
        channels = self._make_channel_dimensions(
            plan, "y", ("output", sums.layout), x.layout, {"rhs": y.layout}
        )
        rows = Dimension(
            "row", self.ranges.x.length, block=plan.get_row_block(builder.lanes),
            is_vector=plan.vectorizes_rows,
            lhs=x.layout.channel_stride, output=sums.layout.row_stride,
        )  # fmt: skip

        def get_term(indices: Indices) -> tuple[list[Index], Index]:
            positions = [part.start + indices[f"point {i}"] for i, part in enumerate(self.grid)]
            return positions, indices[f"tap {len(self.grid) - 1}"]

        for phase_indices in builder.emit_nested_loops([len(w.phases) for w in plan.windows]):
            lhs, rhs, output = x.pointer, y.pointer, sums.pointer
            points, taps, bounds = [], [], []
            for axis, (window, phase_index) in enumerate(zip(plan.windows, phase_indices)):
                is_vectorized = self._is_vectorized(plan.vector_axis, axis)
                table = [
                    (x.layout.get_offset(axis, phase.source_offset, phase.plane), *phase[1:4])
                    for phase in window.phases
                ]
                lhs_offset, first_tap, tap_count, source_offset = builder.look_up_row(
                    table, phase_index
                )
                lhs, rhs = lhs + lhs_offset, rhs + y.layout.get_offset(axis, 0)
                output += first_tap * sums.layout.tap_strides[axis]
                taps.append(
                    Dimension(
                        f"tap {axis}", tap_count, block=block.outputs[axis],
                        lhs=self._get_tap_stride(axis, window, x.layout),
                        output=window.tap_increment * sums.layout.tap_strides[axis],
                    )
                )  # fmt: skip
                points.append(
                    Dimension(
                        f"point {axis}", self._count_points(axis, window.grid_size),
                        lhs=x.layout.get_stride(axis, window.source_scale),
                        rhs=y.layout.axis_strides[axis], is_vector=is_vectorized,
                        block=builder.lanes if is_vectorized else block.terms[axis],
                    )
                )  # fmt: skip
                if _is_worth_skipping(window, points[-1].block, taps[-1].block):
                    start = self.grid[axis].start * window.source_scale + source_offset
                    steps = window.tap_distance, window.source_scale
                    names = taps[-1].name, points[-1].name
                    bounds.append(SourceBounds(*names, start, *steps, window.source_size))

            term_bytes = block.columns * builder.lanes * builder.dtype.itemsize
            contraction = Contraction(
                lhs, rhs, output, channels, [rows, *taps],
                divide_reduction(builder, points, _FILTER_CHUNK_BYTES // term_bytes),
                earlier_sums=1, bounds=bounds, get_mask=self._make_segment_mask(get_term),
            )  # fmt: skip
            emit_contraction(builder, contraction)


def _is_worth_skipping(window: Window, point_block: int, tap_block: int) -> bool:
    """Whether whole blocks lie in the padding, and are a noticeable share of the work."""
    block_extent = (point_block - 1) * window.source_scale + (tap_block - 1) * window.tap_distance
    return window.padding > block_extent and 50 * window.padding > window.source_size
