"""The problem sizes and dtypes that the TPU kernels are specialized for."""

from __future__ import annotations

import dataclasses
import math
from typing import NamedTuple

import numpy as np

from pallas_kernels.common.epilogue import get_accumulator_dtype
from pallas_kernels.common.index_math import cdiv, round_up
from pallas_kernels.common.polyphase_axis import PolyphaseAxis
from pallas_kernels.tpu.device_info import LANE_COUNT, TpuDeviceInfo

# Up to this count, depthwise channels form one block without lane padding, which saves a copy.
_MAX_UNPADDED_CHANNELS = 1024


class OperandTypes(NamedTuple):
    """The dtypes of a kernel's operands, and which epilogue operands it has."""

    dtype: np.dtype  # of the two multiplied operands
    out_dtype: np.dtype
    residual_dtype: np.dtype | None  # None if there is no residual
    channel_vector_count: int  # the bias and the requantization parameters

    @property
    def accumulator_dtype(self) -> np.dtype:
        return get_accumulator_dtype(self.dtype)


@dataclasses.dataclass(frozen=True)
class TpuSequenceProblem:
    """A 1-D depthwise pass with stride 1."""

    device: TpuDeviceInfo
    types: OperandTypes
    is_filter_grad: bool
    batch: int
    axis: PolyphaseAxis
    channels: int
    is_segmented: bool  # products across segment boundaries are masked

    @property
    def tap_offsets(self) -> list[int]:
        """For each tap, the input position that output 0 reads."""
        axis = self.axis
        return [axis.first_offsets[0] + tap * axis.tap_step for tap in axis.phase_taps[0]]

    @property
    def tap_count(self) -> int:
        return len(self.axis.phase_taps[0])


@dataclasses.dataclass(frozen=True)
class TpuSpatialProblem:
    """A pass with one to three spatial axes.

    Its input has ``groups * group_in_channels`` channels and its output
    ``groups * group_out_channels``. For a filter gradient, those two tensors are ``x`` and ``dy``.
    """

    device: TpuDeviceInfo
    types: OperandTypes
    is_filter_grad: bool
    is_depthwise: bool  # runs on the vector unit instead of the matrix unit
    batch: int
    axes: tuple[PolyphaseAxis, ...]
    groups: int
    group_in_channels: int
    group_out_channels: int

    @property
    def tap_count(self) -> int:
        return math.prod(sum(map(len, axis.phase_taps)) for axis in self.axes)

    @property
    def flops(self) -> int:
        position_count = self.batch * math.prod(axis.outputs_per_phase for axis in self.axes)
        channel_pairs = self.groups * self.group_in_channels * self.group_out_channels
        return 2 * position_count * self.tap_count * channel_pairs

    @property
    def groups_per_tile(self) -> int:
        """The number of groups that are merged into one, to fill the matrix unit."""
        if self.is_depthwise:
            return self.groups
        group_width = max(self.group_in_channels, self.group_out_channels)
        return max(1, min(self.groups, LANE_COUNT // group_width))

    @property
    def merged_group_count(self) -> int:
        return cdiv(self.groups, self.groups_per_tile)

    @property
    def input_lanes(self) -> int:
        """The input channels of a merged group in memory, including padding."""
        return self._count_lanes(self.group_in_channels)

    @property
    def output_lanes(self) -> int:
        """The output channels of a merged group in memory, including padding."""
        return self._count_lanes(self.group_out_channels)

    def _count_lanes(self, group_channels: int) -> int:
        channels = self.groups_per_tile * group_channels
        if self.is_depthwise and channels <= _MAX_UNPADDED_CHANNELS:
            return channels
        return round_up(channels, LANE_COUNT)

    @property
    def padded_out_channels(self) -> int:
        return self.merged_group_count * self.output_lanes

    @property
    def compute_dtype(self) -> np.dtype:
        """The dtype in which inputs and weights are multiplied."""
        return self.types.accumulator_dtype if self.is_depthwise else self.types.dtype
