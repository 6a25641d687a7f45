"""The problem that a depthwise kernel solves, and the index map of a tile along one axis."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import math
from typing import Literal, NamedTuple

import numpy as np

from pallas_kernels.common.conv_axis import ConvAxis
from pallas_kernels.gpu.kernel_types import Shape
from pallas_kernels.gpu.launch import GpuLaunchConfig
from pallas_kernels.gpu.tma import align_channels


@dataclasses.dataclass(frozen=True)
class DepthwiseProblem:
    """One pass of a depthwise convolution, or both gradients: ``"backward"``.

    The kernel tiles its output. In the filter gradient, "output" means ``dy``. The backward
    kernel tiles ``dx``.

    Attributes:
        conv_kind: The pass.
        batch_size: The size of the batch axis.
        conv_axes: The spatial axes of the forward convolution.
        channel_count: The number of channels.
        dtype: The dtype of the multiplied operands.
        out_dtype: The dtype of the output.
        has_residual: Whether the kernel reads a residual or, in the filter gradient and the
            backward kernel, an activation residual.
        stores_output: Whether the kernel stores tiles. In the filter gradient, they are those of
            the preactivation gradient.
        launch_config: Where and how the kernel runs.
        is_segmented: Whether a mask excludes some products. This is for 1-D problems only, and a
            vector then holds a single batch element.
    """

    conv_kind: Literal["forward", "input_grad", "filter_grad", "backward"]
    batch_size: int
    conv_axes: tuple[ConvAxis, ...]
    channel_count: int
    dtype: np.dtype
    out_dtype: np.dtype
    has_residual: bool
    stores_output: bool
    launch_config: GpuLaunchConfig
    is_segmented: bool = False

    @property
    def is_transposed(self) -> bool:
        return self.conv_kind in ("input_grad", "backward")

    @property
    def tap_count(self) -> int:
        return math.prod(axis.tap_count for axis in self.conv_axes)

    @property
    def tiled_operand_count(self) -> int:
        """The number of operands that have the shape of the output."""
        if self.conv_kind == "backward":  # x alone: the activation residual has the shape of dy
            return 1
        return self.has_residual + (self.conv_kind == "filter_grad")

    @property
    def input_count(self) -> int:
        """The number of operands that have the shape of the input."""
        return 1 + (self.conv_kind == "backward" and self.has_residual)

    @property
    def narrowest_dtype(self) -> np.dtype:
        return min(self.dtype, self.out_dtype, key=lambda dtype: dtype.itemsize)

    @property
    def aligned_output_shape(self) -> Shape:
        """The shape of the output in memory, with its channels aligned for TMA."""
        sizes = (
            axis.input_length if self.is_transposed else axis.output_length
            for axis in self.conv_axes
        )
        return self.batch_size, *sizes, align_channels(self.channel_count, self.narrowest_dtype)


class AxisProduct(NamedTuple):
    """The coordinates of one product along one axis, relative to its tile."""

    output_offset: int
    tap_offset: int
    input_offset: int


@dataclasses.dataclass(frozen=True)
class TileAxis:
    """A tile along one spatial axis."""

    output_extent: int
    input_step: int  # the distance in the input from one tile to the next
    input_origin: int  # the first input position of the first tile; negative in the padding
    products: tuple[AxisProduct, ...]

    @functools.cached_property
    def input_extent(self) -> int:
        """The number of input positions that a tile spans."""
        return 1 + max(product.input_offset for product in self.products)


@functools.lru_cache(maxsize=1024)
def make_tile_axis(axis: ConvAxis, y_extent: int, is_transposed: bool) -> TileAxis:
    """Return the tile along ``axis`` that covers ``y_extent`` positions of ``y``.

    With ``is_transposed``, the kernel's input is ``dy`` and its output is ``dx``.
    """
    x_extent = y_extent * axis.stride
    if not is_transposed:
        products = tuple(
            AxisProduct(y_offset, tap, y_offset * axis.stride + tap * axis.dilation)
            for y_offset, tap in itertools.product(range(y_extent), range(axis.tap_count))
        )
        return TileAxis(y_extent, x_extent, -axis.pad, products)
    reads = []
    for x_offset, tap in itertools.product(range(x_extent), range(axis.tap_count)):
        y_index, remainder = divmod(x_offset + axis.pad - tap * axis.dilation, axis.stride)
        if remainder == 0:
            reads.append((x_offset, tap, y_index))
    origin = min(y_index for _, _, y_index in reads)
    products = tuple(
        AxisProduct(x_offset, tap, y_index - origin) for x_offset, tap, y_index in reads
    )
    return TileAxis(x_extent, y_extent, origin, products)
