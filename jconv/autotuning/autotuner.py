"""When a problem is autotuned and with which candidates: on a cache miss, or on request."""

from __future__ import annotations

import contextlib
import dataclasses
import logging
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

import jax

from jconv import algorithms
from jconv.algorithms import Algorithm
from jconv.algorithms.candidate import (
    Candidate,
    get_baseline,
    get_candidates,
    get_eligible_algorithms,
)
from jconv.autotuning import benchmark_runner, cache, cache_key, reference, validation
from jconv.autotuning.benchmark_runner import AutotuningTask
from jconv.autotuning.cache import BenchmarkResult
from jconv.core.problem import Problem
from jconv.core.target import Target

_logger = logging.getLogger("jconv")

# An algorithm's other configs are tried only if its first is within this factor of the best time.
_MAX_FIRST_CONFIG_SLOWDOWN = 1.5

# Part of the key of JAX's caches, so that a function that is compiled while autotuning is paused
# is not reused by a later call, which has to autotune.
_is_paused = jax.make_user_context(default_value=False)

# Failures that are not cached, as another process may not have them: out of memory, or no worker.
# One that is recorded for the baseline applies to the whole problem.
_transient_failures: dict[tuple[Problem, Target], dict[Candidate, str]] = {}


@dataclasses.dataclass(frozen=True)
class CachedResults:
    """What validation and autotuning have found for one problem on one device kind.

    Attributes:
        validation_results: Whether each algorithm that has been validated passed, by name.
        benchmark_results: The result of each candidate that has been benchmarked.
        disabled_reason: Why a compilation benchmarks no candidate.
        skip_reason: Why lax is fast enough that no candidate was benchmarked.
    """

    validation_results: Mapping[str, bool] = dataclasses.field(default_factory=dict)
    benchmark_results: Mapping[Candidate, BenchmarkResult] = dataclasses.field(default_factory=dict)
    disabled_reason: str | None = None
    skip_reason: str | None = None


def load_cached_results(problem: Problem, target: Target) -> CachedResults:
    """Read what is known about ``problem`` on ``target``. This writes and runs nothing."""
    validation_results = {}
    for name, algorithm in algorithms.ALGORITHMS.items():
        is_for_platform = algorithm.kernel_platform in (None, target.platform)
        if is_for_platform and validation.requires_validation(algorithm, target):
            has_passed = cache.read_validation_result(target, name)
            if has_passed is not None:
                validation_results[name] = has_passed
    if reason := get_untunable_reason(problem, target):
        return CachedResults(validation_results, disabled_reason=reason)
    failures = dict(_transient_failures.get((problem, target), {}))
    baseline_failure = failures.pop(get_baseline(problem, target), None)
    results = {candidate: BenchmarkResult(failure=text) for candidate, text in failures.items()}
    results |= cache.read_benchmark_results(problem, target)
    disabled_reason = _get_disabled_reason(target) or baseline_failure
    skip_reason = cache.read_skip_reason(problem, target)
    return CachedResults(validation_results, results, disabled_reason, skip_reason)


def get_untunable_reason(problem: Problem, target: Target) -> str | None:
    """Why ``problem`` can never be autotuned on ``target``."""
    if target.device_kind is None:
        return "no such device is attached"
    if problem.weight_transform:
        return "its weights are prepared for one algorithm"
    has_static_sizes = not target.is_partitioned and not problem.geometry.is_symbolic
    if not has_static_sizes or problem.dtype.name not in reference.TOLERANCES:
        return (
            "autotuning needs static sizes on one device, and 16- or 32-bit floats or narrow "
            "integers"
        )
    return None


def _get_disabled_reason(target: Target) -> str | None:
    """Why a compilation for ``target`` autotunes nothing in this process."""
    if target.process_count == 0:
        return "the device can only be compiled for"
    if target.process_count > 1:
        return "with several processes, tune in one first and share its JCONV_CACHE_DIR"
    if os.environ.get("JCONV_TRIALS", "").lower() in ("0", "false", "no", "off"):
        return "JCONV_TRIALS disables autotuning at compile time; jconv.autotune still runs it"
    return None


@contextlib.contextmanager
def pause_autotuning() -> Iterator[None]:
    """Make :func:`autotune_on_cache_miss` do nothing in this thread, inside the block."""
    with _is_paused(True):
        yield


def get_pending_candidates(
    problem: Problem,
    target: Target,
    implementation: str | None,
    eligible: Sequence[Algorithm],
    cached: CachedResults,
) -> list[Candidate]:
    """The candidates of the ``eligible`` algorithms that a compilation would benchmark next.

    With ``implementation=None``, that is the first config of each algorithm without a result, once
    any algorithm has passed validation. With ``"pallas"``, it is the first kernel that has not
    failed, unless a kernel already has a timing.
    """
    if cached.disabled_reason:
        return []
    if implementation is None:
        has_validated_algorithm = any(cached.validation_results.get(each.name) for each in eligible)
        if cached.skip_reason or not has_validated_algorithm:
            return []
        usable = _select_benchmarked_algorithms(
            eligible, problem, target, cached.validation_results
        )
        return _get_missing_candidates(usable, problem, target, cached.benchmark_results, False)
    if implementation != "pallas":
        return []
    usable = [each for each in eligible if cached.validation_results.get(each.name) is not False]
    results = map(cached.benchmark_results.get, get_candidates(usable, problem, target))
    if any(result and not result.failure for result in results):
        return []
    return _get_missing_candidates(usable, problem, target, cached.benchmark_results, False)[:1]


def _select_benchmarked_algorithms(
    eligible: Sequence[Algorithm],
    problem: Problem,
    target: Target,
    validation_results: Mapping[str, bool],
) -> list[Algorithm]:
    """The validated kernels among ``eligible``, and the other algorithms that are worth compiling.

    On an accelerator that has a kernel for ``problem``, those written for CPUs are not.
    """
    kernels = [
        each for each in eligible if each.kernel_platform and validation_results.get(each.name)
    ]
    return kernels + [
        each
        for each in eligible
        if not each.kernel_platform
        and (
            target.platform == "cpu"
            or not kernels
            or each.requires_fast_math
            or not each.get_not_preferred_reason(problem, target)
        )
    ]


def _get_missing_candidates(
    usable: Iterable[Algorithm],
    problem: Problem,
    target: Target,
    results: Mapping[Candidate, BenchmarkResult],
    exhaustive: bool,
) -> list[Candidate]:
    """The first config of each algorithm without a result.

    If ``exhaustive``, also the other configs of each that is competitive or has only failures.
    """
    best_speedup = max([1.0, *(result.speedup for result in results.values())])
    missing = []
    for algorithm in usable:
        candidates = get_candidates([algorithm], problem, target)
        speedups = [results[each].speedup for each in candidates if each in results]
        if not speedups:
            missing.append(candidates[0])
        elif exhaustive and not 0 < _MAX_FIRST_CONFIG_SLOWDOWN * max(speedups) < best_speedup:
            missing += [candidate for candidate in candidates if candidate not in results]
    return [candidate for candidate in missing if candidate != get_baseline(problem, target)]


def autotune_on_cache_miss(problem: Problem, target: Target, implementation: str | None) -> None:
    """Benchmark the candidates that the selection for ``problem`` lacks results for, if enabled.

    Lowering calls this before it selects an algorithm. If the worker is unavailable, this returns
    normally, and ``explain`` reports the cause.
    """
    if _is_paused.value or implementation not in (None, "pallas"):
        return
    cached = load_cached_results(problem, target)
    if implementation is None and not any(cached.validation_results.values()):
        return  # the usual case on a CPU, which this keeps fast
    eligible = get_eligible_algorithms(problem, target, implementation)
    for _ in eligible:  # "pallas" goes on to the next kernel if one fails
        pending = get_pending_candidates(problem, target, implementation, eligible, cached)
        if not pending:
            return
        # A kernel that is requested explicitly is compared with lax however fast lax is.
        may_skip = implementation is None and _is_baseline_default(eligible)
        try:
            _run_tasks([AutotuningTask(problem, target, pending, may_skip)])
        except OSError as error:
            _logger.warning("%s: not autotuned: %s", problem, error)
            return
        cached = load_cached_results(problem, target)


def autotune_problems(
    passes: Iterable[tuple[Problem, Target]],
    exhaustive: bool,
    report_progress: Callable[[str], None] | None = None,
) -> bool:
    """Validate the kernels for ``passes``, then benchmark each candidate that has no cached result.

    Args:
        passes: Each problem with its target. Those with equal cache keys are autotuned once.
        exhaustive: Whether to go on to the other configs of the algorithms that are competitive.
        report_progress: Called with a description of each step.

    Returns:
        Whether anything was validated or benchmarked.

    Raises:
        OSError: The worker did not start, or could not run lax on one of the problems.
    """
    distinct_passes: dict[tuple[str, Target], Problem] = {}
    for problem, target in passes:
        if not get_untunable_reason(problem, target):
            distinct_passes.setdefault((cache_key.make_file_name(problem), target), problem)
    has_new_results = False
    for (_, target), problem in distinct_passes.items():
        eligible = get_eligible_algorithms(problem, target)
        has_new_results |= _validate_new_kernels(eligible, target, report_progress)
    for has_other_configs in (False, True) if exhaustive else (False,):
        tasks = [
            task
            for (_, target), problem in distinct_passes.items()
            if (task := _make_task(problem, target, has_other_configs))
        ]
        _run_tasks(tasks, report_progress)
        has_new_results |= bool(tasks)
    return has_new_results


def _make_task(problem: Problem, target: Target, exhaustive: bool) -> AutotuningTask | None:
    """The task for the candidates of ``problem`` that have no cached result, if there are any."""
    cached = load_cached_results(problem, target)
    eligible = get_eligible_algorithms(problem, target)
    usable = _select_benchmarked_algorithms(eligible, problem, target, cached.validation_results)
    # A transient failure of an earlier call is retried, but not one of this call's first round.
    results = (
        cached.benchmark_results if exhaustive else cache.read_benchmark_results(problem, target)
    )
    missing = _get_missing_candidates(usable, problem, target, results, exhaustive)
    if not missing or cached.skip_reason:
        return None
    return AutotuningTask(
        problem, target, missing, _is_baseline_default(eligible) and not exhaustive
    )


def _is_baseline_default(eligible: Sequence[Algorithm]) -> bool:
    """Where a generated CPU kernel is the default, the speed of lax says nothing about it."""
    return not any(algorithm.is_generated for algorithm in eligible)


def _validate_new_kernels(
    eligible: Sequence[Algorithm], target: Target, report_progress: Callable[[str], None] | None
) -> bool:
    """Validate the Pallas kernels that have no cached result. Returns whether there were any."""
    kernels = [
        each
        for each in eligible
        if each.kernel_platform and cache.read_validation_result(target, each.name) is None
    ]
    for kernel in kernels:
        if report_progress:
            report_progress(f"validating {kernel.name}")
        result = validation.validate_algorithm(kernel, target)
        with benchmark_runner.warn_if_cache_unwritable():
            has_passed = result.status == "passed"
            cache.write_validation_result(target, kernel.name, has_passed, result.detail)
    return bool(kernels)


def _run_tasks(
    tasks: Sequence[AutotuningTask], report_progress: Callable[[str], None] | None = None
) -> None:
    for task in tasks:
        task.transient_failures = _transient_failures.setdefault((task.problem, task.target), {})
        task.transient_failures.pop(get_baseline(task.problem, task.target), None)
    benchmark_runner.run_tasks(tasks, report_progress)
