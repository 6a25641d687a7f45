"""The result of algorithm selection, its recording during lowering, and its text form."""

from __future__ import annotations

import contextlib
import contextvars
import dataclasses
from collections.abc import Iterator, Sequence

import jax

from jconv import algorithms
from jconv.algorithms.candidate import Candidate
from jconv.autotuning.cache import BenchmarkResult
from jconv.core.geometry import Geometry
from jconv.core.operands import Operands, Outputs
from jconv.core.problem import Problem
from jconv.core.target import Target

_COLUMN_NAMES = ("pass", "shapes", "dtype", "fused", "algorithm", "config", "speedup")
_OPTIONAL_COLUMN_NAMES = ("speedup",)  # omitted if empty in every row

_recorded_selections: contextvars.ContextVar[list[Selection]] = contextvars.ContextVar("selections")


@dataclasses.dataclass(frozen=True)
class Selection:
    """The algorithm that computes a pass, and why each other algorithm does not.

    Attributes:
        algorithm: Its name.
        rejected: A ``(name, reason)`` pair for every other algorithm.
        setting: The name of the algorithm's config; empty if it has none.
        benchmark_result: The cached result of that config, if it has been benchmarked.
        is_autotuning_pending: Whether compiling the pass would first benchmark candidates, one of
            which may then be selected instead.
        fused_program_names: The operations around the pass that its kernel computes as well.
    """

    problem: Problem
    target: Target
    algorithm: str
    rejected: tuple[tuple[str, str], ...]
    setting: str = ""
    benchmark_result: BenchmarkResult | None = None
    is_autotuning_pending: bool = False
    fused_program_names: tuple[str, ...] = ()

    def run(self, operands: Operands[jax.Array]) -> Outputs[jax.Array]:
        """The results of the pass for ``operands``, by the selected algorithm."""
        candidate = Candidate(self.algorithm, self.setting)
        return candidate.make_function(self.problem, self.target)(operands)

    def __str__(self) -> str:
        location = "in the interpreter" if self.target.interpret else f"on {self.target.platform}"
        summary = f"  runs {self.algorithm} {location}"
        if self.setting:
            summary += f", with {self.setting}"
        if self.benchmark_result:
            summary += f"; it {self.benchmark_result}"
        reasons = [
            f"  not {name}: {reason}"
            for name, reason in self.rejected
            if not _is_for_other_platform(name, self.target)
        ]
        return "\n".join([str(self.problem), summary, *reasons])


@contextlib.contextmanager
def record_selections() -> Iterator[list[Selection]]:
    """Collect the selection of every pass that this thread lowers inside the block."""
    selections: list[Selection] = []
    token = _recorded_selections.set(selections)
    try:
        yield selections
    finally:
        _recorded_selections.reset(token)


def report_selection(selection: Selection) -> None:
    """Add ``selection`` to the innermost :func:`record_selections` block, if there is one."""
    _recorded_selections.get([]).append(selection)


def format_table(selections: Sequence[Selection]) -> str:
    """A table with a header and one row for each of ``selections``."""
    columns = [
        column
        for column in zip(_COLUMN_NAMES, *map(_format_row, selections))
        if column[0] not in _OPTIONAL_COLUMN_NAMES or any(column[1:])
    ]
    widths = [max(map(len, column)) for column in columns]
    lines = [
        "  ".join((cell or "-").ljust(width) for cell, width in zip(row, widths)).rstrip()
        for row in zip(*columns)
    ]
    if any(selection.is_autotuning_pending for selection in selections):
        lines.append("* will be autotuned when it is compiled, which may select another algorithm")
    return "\n".join(lines)


def _format_row(selection: Selection) -> tuple[str, ...]:
    problem, result = selection.problem, selection.benchmark_result
    algorithm = selection.algorithm
    if selection.target.interpret:
        algorithm += " (interpreted)"
    if problem.weight_transform:
        algorithm += " (prepared)"
    if selection.is_autotuning_pending:
        algorithm += "*"
    fused_op_names = [*problem.fused_op_names, *(["segment mask"] if problem.is_segmented else [])]
    return (
        problem.conv_kind,
        _format_shapes(problem.geometry),
        problem.dtype.name,
        ", ".join([*fused_op_names, *selection.fused_program_names]),
        algorithm,
        selection.setting,
        f"{result.speedup:.2f}×" if result and not result.failure else "",
    )


def _format_shapes(geometry: Geometry) -> str:
    """The input's and the weights' shapes, and a stride, dilation or group count other than 1."""

    def format_sizes(sizes: Sequence[int]) -> str:
        return "x".join(map(str, sizes))

    parts = [
        f"x {format_sizes(geometry.get_shape('x'))}",
        f"w {format_sizes(geometry.get_shape('w'))}",
    ]
    if max(geometry.stride) > 1:
        parts.append(f"stride {format_sizes(geometry.stride)}")
    if max(geometry.dilation) > 1:
        parts.append(f"dilation {format_sizes(geometry.dilation)}")
    if geometry.groups != 1:
        parts.append(f"groups {geometry.groups}")
    return ", ".join(parts)


def _is_for_other_platform(name: str, target: Target) -> bool:
    algorithm = algorithms.ALGORITHMS[name]
    platform = "cpu" if algorithm.is_generated else algorithm.kernel_platform
    return platform not in (None, target.platform)
