"""Runs autotuning tasks in the worker and caches their results.

The baseline is timed first, as it may leave too little to gain. The remaining candidates are
compiled in parallel and timed one at a time.
"""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import logging
import os
from collections.abc import Callable, Iterator, Sequence

from jconv.algorithms.candidate import Candidate, get_baseline
from jconv.autotuning import cache, measurement, worker
from jconv.autotuning.cache import BenchmarkResult
from jconv.core.problem import Problem
from jconv.core.target import Target

CANDIDATE_TIMEOUT_SECONDS = 120  # including its compilation

# A problem is skipped if lax takes less than this, which is about the cost of a dispatch,
MIN_BASELINE_SECONDS = 20e-6
# or less than this multiple of the roofline bound.
MIN_ROOFLINE_RATIO = 1.15

_logger = logging.getLogger("jconv")


@dataclasses.dataclass
class AutotuningTask:
    """The candidates to benchmark on one problem.

    Attributes:
        may_skip: Whether to benchmark none of them if the baseline is fast enough.
        transient_failures: Receives the failures that are not cached, by candidate.
    """

    problem: Problem
    target: Target
    candidates: Sequence[Candidate]
    may_skip: bool
    transient_failures: dict[Candidate, str] = dataclasses.field(default_factory=dict)

    @property
    def canonical_problem(self) -> Problem:
        return dataclasses.replace(self.problem, memory_layout=None)

    @property
    def baseline(self) -> Candidate:
        return get_baseline(self.problem, self.target)


type _Step = tuple[AutotuningTask, Candidate]


def run_tasks(
    tasks: Sequence[AutotuningTask], report_progress: Callable[[str], None] | None = None
) -> None:
    """Benchmark the candidates of ``tasks``, calling ``report_progress`` before each step.

    Raises:
        WorkerUnavailableError: The worker did not start, or could not run lax on a problem. The
            other problems are still autotuned.
    """
    errors: list[worker.WorkerUnavailableError] = []

    def run_steps(steps: Sequence[_Step], label: str, run_step: Callable[..., None]) -> None:
        for index, (task, candidate) in enumerate(_compile_ahead(steps)):
            if task.baseline in task.transient_failures:
                continue
            if report_progress:
                report_progress(f"timing {label} {index + 1} of {len(steps)}")
            try:
                run_step(task, candidate)
            except worker.WorkerUnavailableError as error:
                task.transient_failures[task.baseline] = f"the benchmark could not run: {error}"
                errors.append(error)

    try:
        run_steps([(task, task.baseline) for task in tasks], "baseline", _run_baseline_step)
        candidate_steps = [
            (task, candidate)
            for task in tasks
            if task.baseline not in task.transient_failures
            and not (task.may_skip and cache.read_skip_reason(task.problem, task.target))
            for candidate in task.candidates
        ]
        run_steps(candidate_steps, "candidate", _run_candidate_step)
    finally:
        measurement.release_memory()  # on a TPU, the benchmarks ran in this process
    if errors:
        raise errors[0]


@contextlib.contextmanager
def warn_if_cache_unwritable() -> Iterator[None]:
    """Log a warning for an ``OSError`` in the block. The result still holds for this process."""
    try:
        yield
    except OSError as error:
        _logger.warning(
            "jconv cannot write its autotuning cache (%s); set JCONV_CACHE_DIR to move it", error
        )


def _compile_ahead(steps: Sequence[_Step]) -> Iterator[_Step]:
    """Yield ``steps`` in batches, each first compiled in parallel with its references.

    If a compilation crashes or hangs, those of its batch are repeated one at a time as their steps
    run, which attributes the failure to one candidate.
    """
    for target, group in itertools.groupby(steps, key=lambda step: step[0].target):
        for batch in itertools.batched(group, os.cpu_count() or 1):
            jobs: list[measurement.CompilationJob] = []
            for task, candidate in batch:
                jobs.append((task.canonical_problem, target, candidate))
                reference_job = task.canonical_problem, target, None
                if candidate != task.baseline and reference_job not in jobs:
                    jobs.append(reference_job)
            if len(batch) > 1:
                with contextlib.suppress(worker.WorkerError, worker.WorkerUnavailableError):
                    worker.run_on_target(
                        target, CANDIDATE_TIMEOUT_SECONDS, measurement.compile_in_parallel, jobs
                    )
            yield from batch


def _run_trusted[T](task: AutotuningTask, function: Callable[[Problem, Target], T]) -> T:
    """Run ``function``, which runs only lax, so that its failure is no candidate's fault."""
    timeout = worker.STARTUP_TIMEOUT_SECONDS
    try:
        return worker.run_on_target(
            task.target, timeout, function, task.canonical_problem, task.target
        )
    except worker.WorkerError as error:
        raise worker.WorkerUnavailableError(f"the baseline failed: {error}") from None


def _run_baseline_step(task: AutotuningTask, baseline: Candidate) -> None:
    _run_trusted(task, measurement.check_device_kind)
    if task.may_skip and (reason := _get_skip_reason(task)):
        _logger.info("%s: skipped, as %s", task.problem, reason)
        with warn_if_cache_unwritable():
            cache.write_skip_reason(task.problem, task.target, reason)


def _get_skip_reason(task: AutotuningTask) -> str | None:
    seconds = _run_trusted(task, measurement.benchmark_baseline)
    if seconds < MIN_BASELINE_SECONDS:
        return f"lax takes only {seconds * 1e6:.0f} µs"
    # The bound is for a direct sum of floats; Winograd and the FFT do fewer operations.
    if task.problem.fast_math or task.problem.dtype.kind == "i":
        return None
    roofline_seconds = _run_trusted(task, measurement.estimate_roofline_seconds)
    if seconds < MIN_ROOFLINE_RATIO * roofline_seconds:
        return f"lax is within {MIN_ROOFLINE_RATIO - 1:.0%} of the roofline bound"
    return None


def _run_candidate_step(task: AutotuningTask, candidate: Candidate) -> None:
    _run_trusted(task, measurement.prepare_benchmark)
    problem, target = task.canonical_problem, task.target
    try:
        result = worker.run_on_target(
            target,
            CANDIDATE_TIMEOUT_SECONDS,
            measurement.benchmark_candidate,
            problem,
            target,
            candidate,
        )
    except worker.WorkerUnavailableError as error:  # out of memory, which depends on other programs
        _logger.warning("%s: %s could not run: %s", problem, candidate, error)
        task.transient_failures[candidate] = str(error)
        return
    except worker.WorkerError as error:
        result = BenchmarkResult(failure=str(error))
    _logger.info("%s: %s %s", problem, candidate, result)
    with warn_if_cache_unwritable():
        cache.write_benchmark_result(problem, target, candidate, result)
