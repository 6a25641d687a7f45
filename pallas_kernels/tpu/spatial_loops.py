"""The loops in a spatial kernel's body: over the inner tiles of a tile, and over their taps."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, Ref, lax
from jax.experimental import pallas as pl

from pallas_kernels.common.index_math import Index, unravel_index
from pallas_kernels.tpu.spatial_plan import FIRST_SPATIAL_GRID_AXIS, TpuSpatialPlan

_MAX_UNROLLED_TAPS = 49


class SpatialInnerTile(NamedTuple):
    """Consecutive outputs of one phase along the last spatial axis, which are computed at once."""

    starts: list[Index]  # within the tile, in outputs per phase
    phases: tuple[int, ...]
    output_index: tuple[Index | pl.Slice, ...]  # into the output block


class PaddedInputBlock:
    """The input block of the current grid step, zero-padded where it meets the input's edge."""

    def __init__(self, plan: TpuSpatialPlan, block_ref: Ref, scratch_ref: Ref | None) -> None:
        """Copy ``block_ref`` into ``scratch_ref`` if ``plan`` has one, or else use it in place."""
        self._plan = plan
        self._ref = block_ref if scratch_ref is None else scratch_ref
        self._origins = [
            tiled.get_origin(pl.program_id(grid_axis))
            for grid_axis, tiled in enumerate(plan.tiled_axes, FIRST_SPATIAL_GRID_AXIS)
        ]
        if scratch_ref is not None:
            self._zero_padding()
            self._copy_block(block_ref)

    def _zero_padding(self) -> None:
        for axis, tiled in enumerate(self._plan.tiled_axes):
            before, after = tiled.padding
            for start, length in ((0, before), (before + tiled.block_length, after)):
                if length:
                    zero_slice(self._ref, axis, start, length)

    def _copy_block(self, block_ref: Ref) -> None:
        offsets = [tiled.padding[0] for tiled in self._plan.tiled_axes]

        def copy_position(indices: list[Index]) -> None:
            values = block_ref[*indices].astype(self._ref.dtype)
            self._ref[*(index + offset for index, offset in zip(indices, offsets))] = values

        _loop_over_indices(block_ref.shape[:-2], copy_position)

    def _load_strided(self, starts: list[Index]) -> Array:
        """Load an inner tile's inputs from ``starts``, without using a strided load."""
        stride, length = self._plan.problem.axes[-1].stride, self._plan.config.inner_tile_length
        values = self._ref[*starts[:-1], pl.ds(starts[-1], length * stride)]
        return values if stride == 1 else values.reshape(length, stride, *values.shape[1:])[:, 0]

    def _load_tap(
        self, tile: SpatialInnerTile, tap_indices: Sequence[Index]
    ) -> tuple[Index, Array]:
        """Return the flat filter index and the inputs of one tap of ``tile``.

        ``tap_indices`` has its index among the taps of the tile's phase along each axis.
        """
        flat_tap, starts = 0, []
        for axis, phase, index, start, origin in zip(
            self._plan.problem.axes, tile.phases, tap_indices, tile.starts, self._origins
        ):
            taps = axis.phase_taps[phase]
            tap_spacing = taps[1] - taps[0] if len(taps) > 1 else 0
            flat_tap = flat_tap * sum(map(len, axis.phase_taps)) + taps[0] + index * tap_spacing
            first_input = origin + start * axis.stride + axis.first_offsets[phase]
            starts.append(first_input + index * axis.tap_step)
        return flat_tap, self._load_strided(starts)

    def reduce_over_taps[T](
        self, tile: SpatialInnerTile, accumulate: Callable[[T, Index, Array], T], initial: T
    ) -> T:
        """Reduce the taps of ``tile`` by ``accumulate(carry, tap, inputs)``, from ``initial``.

        The trailing axes are unrolled up to ``_MAX_UNROLLED_TAPS``; the others form a loop.
        """
        axes = self._plan.problem.axes
        tap_counts = [len(axis.phase_taps[phase]) for axis, phase in zip(axes, tile.phases)]
        if not all(tap_counts):
            return initial
        looped_rank = 0
        while math.prod(tap_counts[looped_rank:]) > _MAX_UNROLLED_TAPS:
            looped_rank += 1
        looped_counts, unrolled_counts = tap_counts[:looped_rank], tap_counts[looped_rank:]

        def accumulate_unrolled(loop_index: Index, carry: T) -> T:
            looped_indices = unravel_index(loop_index, looped_counts)
            for unrolled_indices in itertools.product(*map(range, unrolled_counts)):
                tap, inputs = self._load_tap(tile, (*looped_indices, *unrolled_indices))
                carry = accumulate(carry, tap, inputs)
            return carry

        if not looped_counts:
            return accumulate_unrolled(0, initial)
        return lax.fori_loop(0, math.prod(looped_counts), accumulate_unrolled, initial)


def _loop_over_indices(shape: Sequence[int], body: Callable[[list[Index]], None]) -> None:
    """Call ``body(indices)`` for each element of ``shape``, in one flat loop."""
    pl.loop(0, math.prod(shape))(lambda index: body(unravel_index(index, shape)))


def loop_over_inner_tiles(plan: TpuSpatialPlan, body: Callable[[SpatialInnerTile], None]) -> None:
    """Call ``body`` for each inner tile of a tile of ``plan``. Phases are unrolled."""
    phase_counts = [axis.phase_count for axis in plan.problem.axes]
    length = plan.config.inner_tile_length

    def run_phases(indices: list[Index]) -> None:
        starts = [*indices[:-1], indices[-1] * length]
        for phases in itertools.product(*map(range, phase_counts)):
            outer_axes = zip(starts[:-1], phase_counts, phases)
            outer_index = [start * phase_count + phase for start, phase_count, phase in outer_axes]
            output_index = *outer_index, pl.ds(starts[-1], length), phases[-1]
            body(SpatialInnerTile(starts, phases, output_index))

    *outer_shape, last_length = plan.config.tile_shape
    _loop_over_indices([*outer_shape, last_length // length], run_phases)


def zero_slice(ref: Ref, axis: int, start: int, length: int) -> None:
    """Zero ``length`` indices of ``ref`` from ``start`` along ``axis``, one of the untiled axes.

    It stores one matrix (the last two axes) at a time, so that no large value is created.
    """
    starts, shape = [0] * (len(ref.shape) - 2), list(ref.shape[:-2])
    starts[axis], shape[axis] = start, length

    def zero_matrix(indices: list[Index]) -> None:
        zeros = jnp.zeros(ref.shape[-2:], ref.dtype)
        ref[*(offset + index for offset, index in zip(starts, indices))] = zeros

    _loop_over_indices(shape, zero_matrix)
