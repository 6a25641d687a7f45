"""Results that each run of tiles sums a part of, and the stage that adds those parts."""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections.abc import Mapping

from jconv.cpu_kernels.codegen.builder import Builder, Pointer
from jconv.cpu_kernels.codegen.function import Index
from jconv.cpu_kernels.codegen.kernel import Stage
from jconv.cpu_kernels.sizes import cdiv, round_up

_ALIGNMENT = 64  # elements, so that no two runs write one cache line
_ELEMENTS_PER_TASK = 1 << 16  # read by one task of the final sum


@dataclasses.dataclass(frozen=True)
class PartialSums:
    """The workspace holds ``run_count`` copies of the results. One run writes them directly.

    Attributes:
        sizes: The size of each result, by the name of its buffer.
    """

    sizes: Mapping[str, int]
    run_count: int

    @functools.cached_property
    def _offsets(self) -> list[int]:
        """Of each result within a run's copy, and then of the next copy."""
        aligned_sizes = (round_up(size, _ALIGNMENT) for size in self.sizes.values())
        return list(itertools.accumulate(aligned_sizes, initial=0))

    @property
    def workspace_size(self) -> int:
        return self.run_count * self._offsets[-1] if self.run_count > 1 else 0

    def get_destination(self, builder: Builder, name: str, run: Index) -> Pointer:
        """Where ``run`` writes its part of the result ``name``."""
        if not self.workspace_size:
            return builder.buffers[name]
        offset = self._offsets[list(self.sizes).index(name)]
        return builder.buffers["workspace"] + run * self._offsets[-1] + offset

    def get_destinations(self, builder: Builder, run: Index) -> dict[str, Pointer]:
        return {name: self.get_destination(builder, name, run) for name in self.sizes}

    def make_stages(self) -> list[Stage]:
        if not self.workspace_size:
            return []
        slice_size = round_up(cdiv(_ELEMENTS_PER_TASK, self.run_count), _ALIGNMENT)
        task_count = cdiv(max(self.sizes.values()), slice_size)
        return [Stage(functools.partial(self._emit_sum, slice_size), task_count)]

    def _emit_sum(self, slice_size: int, builder: Builder) -> None:
        start = builder.task * slice_size
        for name, size in self.sizes.items():
            partials = self.get_destination(builder, name, 0) + start
            result = builder.buffers[name] + start
            for offset, length in builder.emit_vector_loop(
                builder.count_steps(size - start, 1, slice_size)
            ):
                total = builder.create_variable(builder.zero)
                for run_offset in builder.emit_loop(0, self.workspace_size, self._offsets[-1]):
                    term = builder.load_vector(partials + offset + run_offset)
                    builder.write_variable(
                        total, builder.emit_add(builder.read_variable(total), term)
                    )
                builder.store_vector(result + offset, builder.read_variable(total), length)
