"""Polyphase decomposition of one axis, with which no pass multiplies an inserted zero."""

from __future__ import annotations

import dataclasses
import math

from pallas_kernels.common.conv_axis import ConvAxis
from pallas_kernels.common.index_math import Index, cdiv, clamp_index, divmod_index, lookup_value


@dataclasses.dataclass(frozen=True)
class PolyphaseAxis:
    """The index map from a pass's output to its input along one axis.

    Output ``o`` of phase ``p`` is at position ``o * phase_count + p``. For each ``j``, it
    multiplies input ``o * stride + first_offsets[p] + j * tap_step`` by tap ``phase_taps[p][j]``.
    The input is ``dy`` for an input gradient, and ``x`` otherwise.
    """

    input_length: int
    output_length: int
    stride: int
    tap_step: int
    first_offsets: tuple[int, ...]
    phase_taps: tuple[tuple[int, ...], ...]

    @classmethod
    def from_forward(cls, axis: ConvAxis) -> PolyphaseAxis:
        """Return the single-phase index map of the forward pass along ``axis``."""
        taps = tuple(range(axis.tap_count))
        return cls(
            axis.input_length, axis.output_length, axis.stride, axis.dilation, (-axis.pad,), (taps,)
        )

    @classmethod
    def from_input_grad(cls, axis: ConvAxis) -> PolyphaseAxis:
        """Return the index map of the input gradient along ``axis``, for a flipped filter."""
        origin = axis.pad - (axis.tap_count - 1) * axis.dilation
        phase_taps, first_offsets = [], []
        for phase in range(axis.stride):
            offsets = [phase + origin + tap * axis.dilation for tap in range(axis.tap_count)]
            taps = tuple(tap for tap, offset in enumerate(offsets) if offset % axis.stride == 0)
            phase_taps.append(taps)
            first_offsets.append(offsets[taps[0]] // axis.stride if taps else 0)
        tap_step = axis.dilation // math.gcd(axis.stride, axis.dilation)
        lengths = axis.output_length, axis.input_length
        return cls(*lengths, 1, tap_step, tuple(first_offsets), tuple(phase_taps))

    @property
    def phase_count(self) -> int:
        return len(self.phase_taps)

    @property
    def outputs_per_phase(self) -> int:
        return cdiv(self.output_length, self.phase_count)

    def get_halo(self, taps_per_load: int) -> int:
        """Return the extra extent with which one load serves ``taps_per_load`` adjacent taps."""
        return (taps_per_load - 1) * self.tap_step

    def get_load_range(
        self, phase: Index, start: Index, extent: int, taps_per_load: int
    ) -> tuple[Index, Index]:
        """Return the half-open range of a tile's loads that are not entirely in the padding.

        The tile has ``extent`` outputs of ``phase`` from ``start``, and each load serves
        ``taps_per_load`` taps.
        """
        load_count = lookup_value([len(taps) // taps_per_load for taps in self.phase_taps], phase)
        origin = start * self.stride + lookup_value(self.first_offsets, phase)
        load_step = self.tap_step * taps_per_load
        last_offset = (extent - 1) * self.stride + self.get_halo(taps_per_load)

        def count_loads(distance: Index) -> Index:
            quotient, _ = divmod_index(clamp_index(distance) + load_step - 1, load_step)
            return clamp_index(quotient, load_count)

        distance_to_start, distance_to_end = -origin - last_offset, self.input_length - origin
        return count_loads(distance_to_start), count_loads(distance_to_end)

    def get_input_start(
        self, phase: Index, start: Index, extent: int, tap: Index
    ) -> tuple[Index, Index]:
        """Return the first input that a tile reads for index ``tap`` among its phase's taps.

        The tile has ``extent`` outputs of ``phase`` from ``start``. The result indexes the input
        axis split as ``[length / stride, stride]``, or as ``[length, 1]`` if ``extent`` is 1.
        """
        offset = lookup_value(self.first_offsets, phase) + tap * self.tap_step
        if extent == 1:
            return start * self.stride + offset, 0
        # Keeps the dividend non-negative.
        margin = cdiv(max(0, -min(self.first_offsets)), self.stride)
        shift, input_phase = divmod_index(offset + margin * self.stride, self.stride)
        return start + shift - margin, input_phase

    def get_output_start(self, phase: Index, start: Index, extent: int) -> tuple[Index, Index]:
        """Return the first output of a tile of ``extent`` outputs of ``phase`` from ``start``.

        The result indexes the output axis split as ``[outputs_per_phase, phase_count]``, or as
        ``[length, 1]`` if ``extent`` is 1.
        """
        return (start * self.phase_count + phase, 0) if extent == 1 else (start, phase)

    @property
    def tap_count(self) -> int:
        return sum(map(len, self.phase_taps))

    def get_tap_index(self, phase: Index, tap: Index) -> Index:
        """Return ``phase_taps[phase][tap]``. The taps of every phase have the same spacing."""
        spacing = next((taps[1] - taps[0] for taps in self.phase_taps if len(taps) > 1), 0)
        first_taps = [taps[0] if taps else 0 for taps in self.phase_taps]
        return lookup_value(first_taps, phase) + tap * spacing
