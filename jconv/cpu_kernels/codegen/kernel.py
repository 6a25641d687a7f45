"""A kernel as a sequence of parallel stages, and its LLVM module."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from jconv.cpu_kernels.codegen.builder import Builder
from jconv.cpu_kernels.machine import CACHE_LINE_BYTES, Machine

MAX_BUFFER_COUNT = 48  # as in dispatcher.ll


class Stage(NamedTuple):
    """Independent tasks. They start when all tasks of the previous stage have completed."""

    emit_task: Callable[[Builder], None]
    task_count: int


@dataclasses.dataclass(frozen=True)
class Kernel:
    """What a generator produces.

    Attributes:
        dtype: That of all vectors, of the scratch memory and of the workspace.
        buffer_dtypes: The operands and then the results, by name. A buffer named ``"workspace"``
            follows them if ``workspace_size`` is not 0.
        workspace_size: The number of elements that stages share. Each thread has its own scratch.
    """

    name: str
    machine: Machine
    dtype: np.dtype
    buffer_dtypes: Mapping[str, np.dtype]
    stages: Sequence[Stage]
    workspace_size: int = 0


def format_module(kernel: Kernel, huge_page_bytes: Sequence[int] = ()) -> str:
    """A module that exports ``@kernel``, laid out as ``%Kernel`` in ``dispatcher.ll``.

    ``huge_page_bytes`` gives, for each buffer, how many bytes to request huge pages for.
    """
    buffer_dtypes = dict(kernel.buffer_dtypes)
    if kernel.workspace_size:
        buffer_dtypes["workspace"] = kernel.dtype
    if len(buffer_dtypes) > MAX_BUFFER_COUNT:
        raise ValueError(
            f"a kernel has {len(buffer_dtypes)} buffers; the most is {MAX_BUFFER_COUNT}"
        )
    definitions, entries = [], []
    first_task = scratch_bytes = 0
    for index, (emit_task, task_count) in enumerate(kernel.stages):
        builder = Builder(f"stage{index}", kernel.machine, kernel.dtype, buffer_dtypes, task_count)
        emit_task(builder)
        definitions.append(builder.format_definitions())
        end_task = first_task + task_count
        entries.append(f"%Stage {{ptr @{builder.name}, i64 {first_task}, i64 {end_task}}}")
        first_task, scratch_bytes = end_task, max(scratch_bytes, builder.scratch_bytes)
    max_threads = max(stage.task_count for stage in kernel.stages)
    allocation_bytes = scratch_bytes + CACHE_LINE_BYTES  # with room for alignment
    sizes = [*huge_page_bytes, *[0] * (MAX_BUFFER_COUNT - len(huge_page_bytes))]
    sizes_type, stages_type = f"[{MAX_BUFFER_COUNT} x i64]", f"[{len(entries)} x %Stage]"
    return f"""%Stage = type {{ptr, i64, i64}}
{"".join(definitions)}
@kernel = constant {{i64, i64, i64, {sizes_type}, {stages_type}}} {{
  i64 {first_task}, i64 {max_threads}, i64 {allocation_bytes},
  {sizes_type} [{", ".join(f"i64 {size}" for size in sizes)}],
  {stages_type} [{", ".join(entries)}]
}}
attributes #0 = {{nounwind "min-legal-vector-width"="512" "prefer-vector-width"="512"}}
"""
