"""A circular buffer in shared memory, through which one warpgroup prefetches its own operands.

``plgpu.emit_pipeline`` does not fit. It gives each step one block of an operand, whereas a step
here reads a sliding window of chunks that are each loaded once. It also issues its own copies,
which would omit the bounds checks and the emulation of :class:`TmaBuffers`.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import NamedTuple

from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.common.index_math import Index, divmod_index
from pallas_kernels.gpu.allocation import allocate_buffers
from pallas_kernels.gpu.buffers import TmaBuffers
from pallas_kernels.gpu.kernel_types import Ref
from pallas_kernels.gpu.launch import GpuLaunchConfig
from pallas_kernels.gpu.tma import TmaBox

PREFETCH_DEPTH = 2  # chunks in flight beyond those being read
MAX_WINDOW_SIZE = 32 - PREFETCH_DEPTH  # Mosaic GPU keeps a barrier array's phases in one word


class CircularBufferScratch(NamedTuple):
    """The slots of one or more circular buffers, with a barrier for each slot."""

    buffers: TmaBuffers
    load_barriers: Ref


def get_slot_count(window_size: int = 1) -> int:
    """Return the slots of a circular buffer whose steps each read ``window_size`` chunks."""
    return window_size + PREFETCH_DEPTH


def allocate_circular_buffers(
    box: TmaBox, launch_config: GpuLaunchConfig, window_size: int = 1, buffer_count: int = 1
) -> CircularBufferScratch:
    """Return the scratch type for ``buffer_count`` circular buffers whose chunks are ``box``."""
    slot_count = buffer_count * get_slot_count(window_size)
    return CircularBufferScratch(
        allocate_buffers(box, slot_count, launch_config), plgpu.Barrier(num_barriers=slot_count)
    )


@dataclasses.dataclass(frozen=True)
class CircularBuffer:
    """A stream of chunks, of which step ``i`` reads ``i`` to ``i + window_size - 1``.

    Attributes:
        scratch: The slots and their barriers.
        array_ref: The array in global memory.
        get_chunk_starts: Maps a chunk's index to its start coordinates in ``array_ref``.
        step_count: The number of steps.
        window_size: The number of chunks that a step reads.
        first_slot: The first of this buffer's slots, where several buffers share ``scratch``.
    """

    scratch: CircularBufferScratch
    array_ref: Ref
    get_chunk_starts: Callable[[Index], Sequence[Index]]
    step_count: Index
    window_size: int = 1
    first_slot: Index = 0

    def issue_initial_loads(self) -> None:
        """Start a load for every slot."""
        pl.loop(0, get_slot_count(self.window_size))(self._issue_load)

    def wait_for_initial_chunks(self) -> None:
        """Wait for all chunks of step 0 but the last. Call this once, before that step."""
        for chunk in range(self.window_size - 1):
            self.wait_for_chunk(chunk)

    def wait_for_chunk(self, chunk: Index) -> Ref:
        """Wait for the load of ``chunk``, which must happen once, and return its reference."""
        slot = self._get_slot(chunk)
        plgpu.barrier_wait(self.scratch.load_barriers.at[slot])
        return self.scratch.buffers[slot]

    def wait_for_window(self, step: Index) -> list[Ref]:
        """Wait for the last chunk of ``step``, and return references to all of its chunks."""
        self.wait_for_chunk(step + self.window_size - 1)
        return self.get_window(step)

    def get_window(self, step: Index) -> list[Ref]:
        """Return references to the chunks of ``step``, without waiting."""
        chunks = (step + offset for offset in range(self.window_size))
        return [self.scratch.buffers[self._get_slot(chunk)] for chunk in chunks]

    def refill_slot(self, step: Index) -> None:
        """Start the load that overwrites the first chunk of ``step``.

        All threads must have passed a barrier since they read that chunk.
        """
        self._issue_load(step + self.window_size + PREFETCH_DEPTH)

    def _get_slot(self, chunk: Index) -> Index:
        return self.first_slot + divmod_index(chunk, get_slot_count(self.window_size))[1]

    def _issue_load(self, chunk: Index) -> None:
        @pl.when(chunk < self.step_count + self.window_size - 1)
        def _() -> None:
            buffers, load_barriers = self.scratch
            slot = self._get_slot(chunk)
            starts = self.get_chunk_starts(chunk)
            buffers.issue_load(self.array_ref, starts, slot, load_barriers.at[slot])
