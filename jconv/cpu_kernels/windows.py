"""Which source positions each output reads along one axis, and which a tile keeps in scratch.

Tiles partition a *grid*. A grid point is one position of ``y``, and ``stride`` positions of ``x``.
The adjoint of a strided layer is split into phases, the residues of a position modulo the stride,
so it does no work on inserted zeros.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from typing import NamedTuple

from jconv.cpu_kernels.problem import Axis, Image
from jconv.cpu_kernels.sizes import cdiv


class Span(NamedTuple):
    """The positions of an image that a tile keeps in scratch along one axis.

    Index ``i`` of plane ``p`` holds the position
    ``first_grid_point * scale + origin + p * plane_step + i * sampling``.
    """

    scale: int
    origin: int
    extent: int
    sampling: int = 1
    plane_count: int = 1
    plane_step: int = 0
    needs_zeros: bool = False  # at the positions outside the image

    @property
    def size(self) -> int:
        return self.plane_count * self.extent

    def contains(self, other: Span) -> bool:
        """Whether both spans are plain ranges, and this one includes ``other``."""
        is_plain = all(span.sampling == span.plane_count == 1 for span in (self, other))
        ends_later = self.origin + self.extent >= other.origin + other.extent
        return is_plain and self.scale == other.scale and self.origin <= other.origin and ends_later


class Phase(NamedTuple):
    """The taps ``first_tap + j * tap_increment``, for ``j`` in ``range(tap_count)``."""

    output_offset: int  # of the position that they contribute to, within its grid point
    first_tap: int
    tap_count: int
    source_offset: int  # the position that first_tap reads for grid point 0
    plane: int = 0


@dataclasses.dataclass(frozen=True, eq=False)
class Window:
    """A phase's tap ``j`` reads ``point * source_scale + source_offset + j * tap_distance``."""

    source_size: int
    output_size: int
    source_scale: int
    output_scale: int
    tap_distance: int
    tap_increment: int
    phases: tuple[Phase, ...]
    plane_step: int = 0

    @functools.cached_property
    def grid_size(self) -> int:
        return cdiv(self.output_size, self.output_scale)

    @functools.cached_property
    def max_tap_count(self) -> int:
        return max(phase.tap_count for phase in self.phases)

    @functools.cached_property
    def padding(self) -> int:
        """The larger number of positions outside the source that are read at either end."""
        first, last = self._get_offset_range(plane_step=0)
        last += (self.grid_size - 1) * self.source_scale
        return max(0, -first, last + 1 - self.source_size)

    def _get_offset_range(self, plane_step: int) -> tuple[int, int]:
        offsets = [
            phase.source_offset - phase.plane * plane_step + j * self.tap_distance
            for phase in self.phases
            if phase.tap_count
            for j in (0, phase.tap_count - 1)
        ]
        return min(offsets, default=0), max(offsets, default=0)

    @functools.cached_property
    def _unit_span(self) -> Span:
        """The source of one grid point."""
        first, last = self._get_offset_range(self.plane_step)
        sampling = math.gcd(self.source_scale, self.tap_distance if self.max_tap_count > 1 else 0)
        extent, plane_count = (last - first) // sampling + 1, self.phases[-1].plane + 1
        return Span(
            self.source_scale, first, extent, sampling, plane_count, self.plane_step,
            needs_zeros=self.padding > 0,
        )  # fmt: skip

    def has_plane_per_tap(self, tile_size: int) -> bool:
        """Whether the taps are so far apart that each is better given its own copy of the tile."""
        if len(self.phases) > 1:
            return False
        return 3 * self.max_tap_count * tile_size < 2 * self._get_contiguous_extent(tile_size)

    def _get_contiguous_extent(self, tile_size: int) -> int:
        unit = self._unit_span
        return unit.extent + (tile_size - 1) * self.source_scale // unit.sampling

    def get_source_span(self, tile_size: int) -> Span:
        unit = self._unit_span
        if self.has_plane_per_tap(tile_size):
            planes = max(1, self.max_tap_count), self.tap_distance
            return Span(unit.scale, unit.origin, tile_size, unit.scale, *planes, unit.needs_zeros)
        return Span(unit.scale, unit.origin, self._get_contiguous_extent(tile_size), *unit[3:])

    def get_output_span(self, tile_size: int, is_vectorized: bool) -> Span:
        """Along a vectorized axis each phase has its own plane, in which it is contiguous."""
        scale = self.output_scale
        if is_vectorized:
            return Span(scale, 0, tile_size, scale, len(self.phases) if scale > 1 else 1, 1)
        return Span(scale, 0, tile_size * scale)


def get_tile_span(axis: Axis, image: Image, tile_size: int) -> Span:
    """The positions of ``image`` that belong to a tile's own grid points."""
    scale = axis.stride if image == "x" else 1
    return Span(scale, 0, tile_size * scale)


@functools.lru_cache(maxsize=1024)
def make_window(axis: Axis, output_image: Image, is_vectorized: bool = False) -> Window:
    """The window that computes ``output_image``. A vectorized axis needs contiguous grid points."""
    return _make_adjoint(axis) if output_image == "x" else _make_forward(axis, is_vectorized)


def _make_forward(axis: Axis, is_vectorized: bool) -> Window:
    period = axis.stride // math.gcd(axis.stride, axis.dilation) if is_vectorized else 1
    phases = tuple(
        Phase(0, tap, cdiv(axis.kernel_size - tap, period), tap * axis.dilation - axis.padding, tap)
        for tap in range(min(period, axis.kernel_size))
    )
    return Window(
        axis.input_size, axis.output_size, axis.stride, 1,
        tap_distance=period * axis.dilation, tap_increment=period, phases=phases,
        plane_step=axis.dilation,
    )  # fmt: skip


def _make_adjoint(axis: Axis) -> Window:
    divisor = math.gcd(axis.stride, axis.dilation)
    period, tap_distance = axis.stride // divisor, axis.dilation // divisor
    phases = []
    for residue in range(min(axis.stride, axis.input_size)):
        # A tap reaches this phase if tap * dilation = residue + padding, modulo the stride.
        quotient, remainder = divmod(residue + axis.padding, divisor)
        taps = range(quotient * pow(tap_distance, -1, period) % period, axis.kernel_size, period)
        if remainder or not taps:
            phases.append(Phase(residue, 0, 0, 0))
            continue
        source_offset = (residue + axis.padding - taps[-1] * axis.dilation) // axis.stride
        phases.append(Phase(residue, taps[-1], len(taps), source_offset))
    return Window(
        axis.output_size, axis.input_size, 1, axis.stride,
        tap_distance=tap_distance, tap_increment=-period, phases=tuple(phases),
    )  # fmt: skip
