"""The input blocks and zero padding of the output tiles along one spatial axis."""

from __future__ import annotations

import dataclasses
import functools

from pallas_kernels.common.index_math import Index, cdiv, clamp_index
from pallas_kernels.common.polyphase_axis import PolyphaseAxis


@dataclasses.dataclass(frozen=True)
class TiledAxis:
    """``axis`` divided into tiles of ``tile_length`` outputs per phase.

    A tile's input block is shifted to lie inside the input, and is zero-padded in VMEM.
    """

    axis: PolyphaseAxis
    tile_length: int

    @property
    def tile_count(self) -> int:
        return cdiv(self.axis.outputs_per_phase, self.tile_length)

    @functools.cached_property
    def _receptive_field(self) -> tuple[int, int]:
        """The first input position that tile 0 reads, and the number of positions."""
        axis = self.axis
        offsets = [
            first_offset + index * axis.tap_step
            for first_offset, taps in zip(axis.first_offsets, axis.phase_taps)
            for index in range(len(taps))
        ]
        return min(offsets), self.tile_length * axis.stride + max(offsets) - min(offsets)

    @property
    def block_length(self) -> int:
        _, field_length = self._receptive_field
        return min(field_length, self.axis.input_length)

    def get_block_start(self, tile_index: Index) -> Index:
        """Return the first input position of the block of tile ``tile_index``."""
        field_start, _ = self._receptive_field
        start = tile_index * self.tile_length * self.axis.stride + field_start
        return clamp_index(start, self.axis.input_length - self.block_length)

    @functools.cached_property
    def padding(self) -> tuple[int, int]:
        """The number of zeros that a block needs before and after it."""
        (field_start, field_length), last_tile = self._receptive_field, self.tile_count - 1
        field_end = last_tile * self.tile_length * self.axis.stride + field_start + field_length
        block_end = int(self.get_block_start(last_tile)) + self.block_length
        return max(0, -field_start), max(0, field_end - block_end)

    def get_origin(self, tile_index: Index) -> Index:
        """Return the index in the padded block of input offset 0 of tile ``tile_index``."""
        tile_start = self.padding[0] + tile_index * self.tile_length * self.axis.stride
        return tile_start - self.get_block_start(tile_index)
