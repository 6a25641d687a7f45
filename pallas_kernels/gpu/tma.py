"""The boxes that the Tensor Memory Accelerator (TMA) copies, and the alignment that it needs."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence

import numpy as np

from pallas_kernels.common.index_math import round_up
from pallas_kernels.gpu.device_info import TMA_ALIGNMENT_BYTES
from pallas_kernels.gpu.kernel_types import Shape


@dataclasses.dataclass(frozen=True)
class TmaBox:
    """The part of an array in global memory that one TMA copy moves.

    Attributes:
        extents: The size along each axis of the array. At most four may exceed 1, or five if
            the array has no other axis longer than 1.
        dtype: The element type.
        axis_order: The axes in shared memory, outermost first. Empty for the array's own order.
        matrix_width: If given, the kernel accesses the box as a swizzled matrix with this many
            columns, as wgmma requires. The last extent is then 32, 64 or 128 bytes. In a wider
            matrix, the axis that counts these column tiles must precede the last eight rows in
            ``axis_order``.
        tile_width: If given, the box is a matrix of whole swizzled tiles with this many columns,
            which Mosaic GPU copies by its own tiling. The array must divide into such tiles.
    """

    extents: Shape
    dtype: np.dtype
    axis_order: tuple[int, ...] = ()
    matrix_width: int | None = None
    tile_width: int | None = None

    @property
    def byte_count(self) -> int:
        return math.prod(self.extents) * self.dtype.itemsize

    @property
    def view_shape(self) -> Shape:
        """The shape of the reference through which the kernel accesses the box."""
        if self.matrix_width is None:
            return self.extents
        return math.prod(self.extents) // self.matrix_width, self.matrix_width

    @property
    def non_unit_axes(self) -> list[int]:
        return [axis for axis, extent in enumerate(self.extents) if extent > 1]

    @property
    def squeezed_extents(self) -> Shape:
        """The extents that exceed 1, in the array's order."""
        return tuple(self.extents[axis] for axis in self.non_unit_axes)

    @property
    def permutation(self) -> tuple[int, ...]:
        """The transposition of the squeezed box from global to shared memory."""
        axes = self.non_unit_axes
        return tuple(axes.index(axis) for axis in self.axis_order or axes if axis in axes)

    @property
    def inverse_permutation(self) -> tuple[int, ...]:
        """The transposition of the squeezed box from shared to global memory."""
        return tuple(np.argsort(self.permutation).tolist())

    @property
    def shared_memory_extents(self) -> Shape:
        """The extents that exceed 1, in the order of shared memory."""
        return tuple(self.squeezed_extents[axis] for axis in self.permutation)

    def has_store_overrun(self, array_shape: Sequence[int]) -> bool:
        """Return whether tiling ``array_shape`` with stores could write past the end of a row.

        Mosaic GPU lowers the store of a contiguous, unswizzled box to a copy that is clipped only
        at the end of the array.
        """
        is_contiguous = all(
            math.prod(self.extents[axis + 1 :]) == math.prod(array_shape[axis + 1 :])
            for axis in self.non_unit_axes
        )
        if self.matrix_width or not is_contiguous:
            return False
        outer_axis = self.non_unit_axes[0]
        has_partial_box = array_shape[outer_axis] % self.extents[outer_axis] > 0
        has_several_rows = math.prod(array_shape[:outer_axis]) > 1
        is_inner_shape_equal = self.extents[outer_axis + 1 :] == (*array_shape[outer_axis + 1 :],)
        return (has_partial_box and has_several_rows) or not is_inner_shape_equal


def align_channels(channel_count: int, dtype: np.dtype) -> int:
    """Round ``channel_count`` up to a stride, in elements of ``dtype``, that TMA supports."""
    return round_up(channel_count, TMA_ALIGNMENT_BYTES // dtype.itemsize)
