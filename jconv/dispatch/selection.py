"""Selection of one algorithm for one pass, as a pure function of the pass and its cached results.

Heuristics select among the algorithms other than Pallas kernels. Another candidate replaces that
default only if autotuning found it correct and faster, on the same problem and device kind.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping, Sequence

import jax

from jconv import algorithms
from jconv.algorithms import Algorithm, cpu
from jconv.algorithms.candidate import (
    INTERPRETER_PLATFORMS,
    Candidate,
    get_baseline,
    get_candidates,
    get_first_candidate,
    get_ineligible_reason,
    get_requested_algorithms,
)
from jconv.autotuning import autotuner
from jconv.autotuning.autotuner import CachedResults
from jconv.autotuning.cache import BenchmarkResult
from jconv.core.backward import BackwardFunction, BackwardProblem
from jconv.core.problem import Problem
from jconv.core.target import Target
from jconv.dispatch import heuristics
from jconv.dispatch.report import Selection

# A candidate must be faster than the default by this factor to replace it, as timings vary.
_MIN_SPEEDUP_OVER_DEFAULT = 1.03


def select_algorithm(
    problem: Problem,
    target: Target,
    implementation: str | None,
    cached: CachedResults | None = None,
) -> Selection:
    """The best algorithm for ``problem`` on ``target`` among those that ``implementation`` names.

    This starts no benchmark and reads and writes no file. ``cached`` is the result of
    ``autotuner.load_cached_results``; None stands for an empty cache.

    Raises:
        ValueError: None of the algorithms that ``implementation`` names can run ``problem``.
    """
    if implementation in INTERPRETER_PLATFORMS:
        target = Target(INTERPRETER_PLATFORMS[implementation], interpret=True)
        cached = None  # the results of a device do not apply to an interpreter
    cached = cached or CachedResults()
    named = algorithms.ALGORITHMS.get(implementation or "")
    if named and named.is_generated and cpu.get_unavailable_reason(problem, target):
        implementation = None  # a portable algorithm replaces it, as in an export

    requested = get_requested_algorithms(target, implementation)
    reasons = {
        algorithm.name: _get_exclusion_reason(algorithm, problem, target, implementation, cached)
        for algorithm in requested
    }
    eligible = [algorithm for algorithm in requested if not reasons[algorithm.name]]
    results = _get_usable_results(eligible, problem, target, implementation, cached)
    selected: Candidate | None
    if problem.weight_transform:
        selected = Candidate(problem.weight_transform.algorithm)
    elif implementation is None:
        selected = _select_default_or_fastest(eligible, problem, target, results)
        for algorithm in eligible:
            reasons[algorithm.name] = _get_not_default_reason(algorithm, problem, target, cached)
    else:
        selected = _select_requested(eligible, problem, target, implementation, results)
    # In ascending order, so that each algorithm is described by its fastest config.
    for candidate in sorted(results, key=lambda candidate: results[candidate].speedup):
        reasons[candidate.algorithm] = str(results[candidate])

    if selected is None:
        details = "; ".join(f"{name}: {reason}" for name, reason in reasons.items())
        raise ValueError(
            f"implementation={implementation!r} cannot run {problem} "
            f"({details or f'there is no Pallas kernel for {target.platform}'}); "
            "pass implementation=None to let jconv choose"
        )
    not_requested = f"implementation={implementation!r} was requested"
    rejected = tuple(
        (name, reasons.get(name, not_requested) or f"{selected.algorithm} is preferred")
        for name in algorithms.ALGORITHMS
        if name != selected.algorithm
    )
    pending = autotuner.get_pending_candidates(problem, target, implementation, eligible, cached)
    return Selection(
        problem,
        target,
        selected.algorithm,
        rejected,
        selected.config_name,
        results.get(selected),
        bool(pending),
    )


def _get_exclusion_reason(
    algorithm: Algorithm,
    problem: Problem,
    target: Target,
    implementation: str | None,
    cached: CachedResults,
) -> str | None:
    """Why ``algorithm`` is ineligible, or is a kernel that failed validation and is not named."""
    if reason := get_ineligible_reason(algorithm, problem, target, implementation):
        return reason
    has_failed = cached.validation_results.get(algorithm.name) is False
    if algorithm.kernel_platform and has_failed and implementation != algorithm.name:
        return f"failed `jconv check` on {target.device_kind}"
    return None


def _get_usable_results(
    eligible: Sequence[Algorithm],
    problem: Problem,
    target: Target,
    implementation: str | None,
    cached: CachedResults,
) -> dict[Candidate, BenchmarkResult]:
    """The cached results of the configs that ``problem`` has.

    Timings outlive an upgrade and validation does not, so by default a kernel's timings count only
    while it is validated.
    """
    benchmarked_names = {candidate.algorithm for candidate in cached.benchmark_results}
    usable = [
        each
        for each in eligible
        if each.name in benchmarked_names
        and (implementation or not each.kernel_platform or cached.validation_results.get(each.name))
    ]
    return {
        candidate: cached.benchmark_results[candidate]
        for candidate in get_candidates(usable, problem, target)
        if candidate in cached.benchmark_results
    }


def _select_default_or_fastest(
    eligible: Sequence[Algorithm],
    problem: Problem,
    target: Target,
    results: Mapping[Candidate, BenchmarkResult],
) -> Candidate:
    """The heuristics' default, unless ``results`` show another candidate to be clearly faster."""
    algorithm = heuristics.select_default_algorithm(eligible, problem, target)
    default = get_first_candidate(algorithm, problem, target)
    speedups = {get_baseline(problem, target): 1.0}
    speedups |= {candidate: result.speedup for candidate, result in results.items()}
    fastest = max(speedups, key=speedups.__getitem__)
    required_speedup = _MIN_SPEEDUP_OVER_DEFAULT * speedups.get(default, math.inf)
    return fastest if speedups[fastest] > required_speedup else default


def _select_requested(
    eligible: Sequence[Algorithm],
    problem: Problem,
    target: Target,
    implementation: str,
    results: Mapping[Candidate, BenchmarkResult],
) -> Candidate | None:
    """The fastest candidate with a timing, or else the first that has not failed or is named."""
    if timed := [candidate for candidate, result in results.items() if not result.failure]:
        return max(timed, key=lambda candidate: results[candidate].speedup)
    failed_names = {candidate.algorithm for candidate in results}
    for algorithm in eligible:
        if algorithm.name not in failed_names or algorithm.name == implementation:
            return get_first_candidate(algorithm, problem, target)
    return None


def _get_not_default_reason(
    algorithm: Algorithm, problem: Problem, target: Target, cached: CachedResults
) -> str | None:
    """Why an eligible ``algorithm`` that has no benchmark result is not the default."""
    if not algorithm.kernel_platform:
        return algorithm.get_not_preferred_reason(problem, target)
    if reason := autotuner.get_untunable_reason(problem, target):
        return f'has not been benchmarked, as {reason}; implementation="pallas" runs it'
    if not cached.validation_results.get(algorithm.name):
        return "has not been validated on this device; run `jconv check` or jconv.autotune"
    reason = cached.skip_reason or cached.disabled_reason
    return f"has not been benchmarked: {reason or 'compiling the pass or jconv.autotune does so'}"


def make_fused_backward(
    problem: BackwardProblem, selections: Sequence[Selection]
) -> BackwardFunction | None:
    """The one kernel for all gradients of ``problem``, if the selected algorithm has one.

    ``selections``, one for each of ``problem.list_passes()``, must all have that algorithm.
    """
    names = {selection.algorithm for selection in selections}
    algorithm = algorithms.ALGORITHMS[names.pop()] if len(names) == 1 else None
    if algorithm is None or algorithm.run_backward is None:
        return None
    if not algorithm.has_backward_kernel(problem, selections[0].target):
        return None
    run_backward = jax.named_call(algorithm.run_backward, name=f"jconv_{algorithm.name}_backward")
    return functools.partial(run_backward, problem, selections[0].target)
