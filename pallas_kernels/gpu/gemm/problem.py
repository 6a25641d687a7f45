"""The problem that an implicit GEMM kernel solves, and the tile shapes that it admits.

A tile shape is ``[*spatial extents, batch extent]``. Each position of a tile is a matrix row.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterator

import numpy as np

from pallas_kernels.common.index_math import cdiv
from pallas_kernels.common.polyphase_axis import PolyphaseAxis
from pallas_kernels.gpu.device_info import SWIZZLE_ROWS, TMA_MAX_EXTENT, WGMMA_M
from pallas_kernels.gpu.kernel_types import Shape
from pallas_kernels.gpu.launch import GpuLaunchConfig
from pallas_kernels.gpu.tma import align_channels


@dataclasses.dataclass(frozen=True)
class GemmProblem:
    """One pass of a convolution, from the kernel's input to its output.

    These are ``dy`` and ``dx`` in the input gradient, and ``x`` and ``y`` in the other passes.
    ``has_inserted_zeros`` says that the weights, or ``dy`` in the filter gradient, contain zeros
    that are not part of the original convolution.
    """

    batch_size: int
    spatial_axes: tuple[PolyphaseAxis, ...]
    group_count: int
    group_in_channels: int
    group_out_channels: int
    dtype: np.dtype
    launch_config: GpuLaunchConfig
    is_input_grad: bool
    has_inserted_zeros: bool

    @property
    def phase_shape(self) -> Shape:
        """The positions of one phase of the output, in the axis order of a tile shape."""
        return *(axis.outputs_per_phase for axis in self.spatial_axes), self.batch_size

    def count_tiles(self, tile_shape: Shape) -> Shape:
        """Return the number of tiles in one output phase, along each axis of ``tile_shape``."""
        return tuple(map(cdiv, self.phase_shape, tile_shape))

    def merge_groups(self, groups_per_tile: int) -> GemmProblem:
        """Return the problem with every ``groups_per_tile`` groups as one; the last may be less."""
        return dataclasses.replace(
            self,
            group_count=cdiv(self.group_count, groups_per_tile),
            group_in_channels=self.group_in_channels * groups_per_tile,
            group_out_channels=self.group_out_channels * groups_per_tile,
        )

    def get_groups_per_tile_options(self, out_channel_alignment: int) -> list[int]:
        """Return the numbers of groups that may be merged, up to the width of a full tile.

        Each merged group starts at an input channel that is aligned for TMA, and at an output
        channel that is a multiple of ``out_channel_alignment``.
        """
        in_channel_alignment = align_channels(1, self.dtype)
        minimum = math.lcm(
            in_channel_alignment // math.gcd(in_channel_alignment, self.group_in_channels),
            out_channel_alignment // math.gcd(out_channel_alignment, self.group_out_channels),
        )
        options = [minimum]
        while options[-1] * max(self.group_in_channels, self.group_out_channels) < WGMMA_M:
            options.append(2 * options[-1])
        return sorted({min(option, self.group_count) for option in options})

    def get_input_phase_counts(self, tile_shape: Shape) -> list[int]:
        """Return the phases into which ``tile_shape`` splits each spatial axis of the input."""
        axes = zip(self.spatial_axes, tile_shape)
        return [axis.stride if extent > 1 else 1 for axis, extent in axes]

    def get_output_phase_counts(self, tile_shape: Shape) -> list[int]:
        """Return the phases into which ``tile_shape`` splits each spatial axis of the output."""
        axes = zip(self.spatial_axes, tile_shape)
        return [axis.phase_count if extent > 1 else 1 for axis, extent in axes]

    def get_input_tile_shape(self, tile_shape: Shape, taps_per_load: int) -> Shape:
        """Return ``tile_shape`` with the halo of ``taps_per_load`` taps along the first axis."""
        return tile_shape[0] + self.spatial_axes[0].get_halo(taps_per_load), *tile_shape[1:]

    def get_tap_row_stride(self, tile_shape: Shape) -> int:
        """Return the rows from one tap to the next in the input tile of ``tile_shape``."""
        return self.spatial_axes[0].tap_step * math.prod(tile_shape[1:])

    def generate_tile_shapes(self, row_count: int, taps_per_load: int) -> Iterator[Shape]:
        """Yield the tile shapes of ``row_count`` positions that TMA and wgmma support.

        Each of the ``taps_per_load`` taps must start at a whole swizzled tile of the input tile.
        """
        if self.launch_config.uses_basic_tma:
            if taps_per_load == 1:
                yield *[1] * len(self.spatial_axes), row_count
            return
        for tile_shape in _get_factorizations(row_count, len(self.phase_shape)):
            input_shape = self.get_input_tile_shape(tile_shape, taps_per_load)
            has_aligned_taps = taps_per_load == 1 or (
                self.spatial_axes[0].stride == 1
                and self.get_tap_row_stride(tile_shape) % SWIZZLE_ROWS == 0
            )
            non_unit_axis_count = sum(extent > 1 for extent in input_shape)
            is_valid_box = max(input_shape) <= TMA_MAX_EXTENT and non_unit_axis_count <= 3
            if has_aligned_taps and is_valid_box and math.prod(input_shape) % SWIZZLE_ROWS == 0:
                yield tile_shape


@functools.cache
def _get_factorizations(row_count: int, rank: int) -> list[Shape]:
    """Return ``row_count`` as ``rank`` powers of two, with the most contiguous tiles first."""
    powers = [1 << exponent for exponent in range(row_count.bit_length())]
    shapes = itertools.product(powers, repeat=rank)
    return sorted(
        (shape for shape in shapes if math.prod(shape) == row_count),
        key=lambda shape: (shape[-1], *shape),
    )
