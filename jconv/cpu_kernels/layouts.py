"""How tiles of images and blocks of weights are laid out in scratch memory."""

from __future__ import annotations

import dataclasses
import enum
import math
from collections.abc import Sequence
from typing import NamedTuple

from jconv.cpu_kernels.codegen.builder import Builder
from jconv.cpu_kernels.machine import CACHE_LINE_BYTES
from jconv.cpu_kernels.sizes import cdiv, compute_strides, round_up
from jconv.cpu_kernels.windows import Span


class VectorAxis(enum.Enum):
    """What the lanes of a vector run along."""

    CHANNELS = enum.auto()  # of one group: dense layers and wide groups
    GROUPS = enum.auto()  # depthwise layers and narrow groups
    POSITIONS = enum.auto()  # of the last spatial axis: layers with few channels


def pad_stride(builder: Builder, size: int) -> int:
    """A stride of at least ``size`` that keeps vectors aligned and uses every cache set."""
    if size < builder.lanes:
        return size
    size, line = round_up(size, builder.lanes), CACHE_LINE_BYTES // builder.dtype.itemsize
    return size + line if size % (4 * line) == 0 else size


@dataclasses.dataclass(frozen=True)
class ImageLayout:
    """The strides of a tile. Planes are outermost, and the vector axis is innermost."""

    vector_axis: VectorAxis
    spans: tuple[Span, ...]
    plane_strides: tuple[int, ...]
    axis_strides: tuple[int, ...]
    group_stride: int
    channel_stride: int
    row_count: int  # of channels, each with its own row of the last axis; 1 if they are innermost
    size: int

    def get_offset(self, axis: int, position: int, plane: int = 0) -> int:
        """The offset of ``position``, counted from the tile's first grid point, in ``plane``."""
        span = self.spans[axis]
        index = (position - span.origin - plane * span.plane_step) // span.sampling
        return plane * self.plane_strides[axis] + index * self.axis_strides[axis]

    def get_stride(self, axis: int, distance: int) -> int:
        """The offset between two positions of one plane that are ``distance`` apart."""
        return distance // self.spans[axis].sampling * self.axis_strides[axis]


def make_image_layout(
    builder: Builder,
    vector_axis: VectorAxis,
    spans: Sequence[Span],
    group_count: int,
    group_width: int,
) -> ImageLayout:
    extents, row_count = [span.extent for span in spans], 1
    if vector_axis is VectorAxis.POSITIONS:
        channel_stride = pad_stride(builder, extents[-1])
        group_stride, row_count = group_width * channel_stride, group_count * group_width
        plane_size = math.prod(extents[:-1]) * row_count * channel_stride
        axis_strides = (*compute_strides(extents[:-1], row_count * channel_stride), 1)
    else:
        if vector_axis is VectorAxis.GROUPS:
            group_stride, channel_stride = 1, round_up(group_count, builder.lanes)
            pixel_stride = pad_stride(builder, group_width * channel_stride)
        else:
            group_stride, channel_stride = group_width, 1
            pixel_stride = pad_stride(builder, group_count * group_width)
        plane_size = math.prod(extents) * pixel_stride
        axis_strides = compute_strides(extents, pixel_stride)
    plane_counts = [span.plane_count for span in spans]
    return ImageLayout(
        vector_axis, tuple(spans), compute_strides(plane_counts, plane_size), axis_strides,
        group_stride, channel_stride, row_count, math.prod(plane_counts) * plane_size,
    )  # fmt: skip


class WeightLayout(NamedTuple):
    """Panels of ``[*taps, row, column, group]``, each of which one register block reads in order.

    The panels are ordered as ``[group block, column block]``.
    """

    group_block: int
    column_block: int
    group_block_stride: int
    column_block_stride: int
    tap_strides: tuple[int, ...]
    row_stride: int
    column_stride: int
    size: int


def make_weight_layout(
    tap_counts: Sequence[int],
    row_count: int,
    column_count: int,
    column_block: int,
    group_count: int,
    group_block: int,
    has_contiguous_rows: bool = False,
) -> WeightLayout:
    """``has_contiguous_rows`` exchanges the rows and the columns within a panel."""
    block_counts = cdiv(group_count, group_block), cdiv(column_count, column_block)
    shape = (*block_counts, *tap_counts, row_count, column_block)
    group_block_stride, column_block_stride, *tap_strides, row_stride, column_stride = (
        compute_strides(shape, group_block)
    )
    if has_contiguous_rows:
        row_stride, column_stride = group_block, row_count * group_block
    return WeightLayout(
        group_block, column_block, group_block_stride, column_block_stride, tuple(tap_strides),
        row_stride, column_stride, math.prod(shape) * group_block,
    )  # fmt: skip
