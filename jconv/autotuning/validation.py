"""Numerical validation of an algorithm on a device, against lax on seeded random problems."""

from __future__ import annotations

import time
from typing import Literal, NamedTuple

from jconv.algorithms import Algorithm
from jconv.algorithms.candidate import Candidate
from jconv.autotuning import measurement, random_problems, worker
from jconv.autotuning.reference import Computation
from jconv.autotuning.validation_cases import generate_validation_cases
from jconv.core.target import Target

VALIDATION_TIMEOUT_SECONDS = 180  # for all the problems of one algorithm


class ValidationResult(NamedTuple):
    """One row of ``jconv check``. The field names are the keys of its JSON output."""

    algorithm: str
    status: Literal["passed", "failed", "skipped"]
    problems: int = 0  # the number of problems with correct results
    detail: str = ""


def requires_validation(algorithm: Algorithm, target: Target) -> bool:
    """Whether the result of validating ``algorithm`` is cached, and a pass enables autotuning.

    On a CPU, heuristics select among the algorithms other than Pallas kernels.
    """
    return bool(algorithm.kernel_platform) or target.platform != "cpu"


def validate_algorithm(
    algorithm: Algorithm, target: Target, timeout: float = VALIDATION_TIMEOUT_SECONDS
) -> ValidationResult:
    """Compare ``algorithm`` with lax in the worker, for every pass and dtype that it supports.

    That includes its ``run_backward``. It fails if it takes more than ``timeout`` seconds in total.

    Raises:
        WorkerUnavailableError: The worker did not start or ran out of memory, or lax failed on
            every problem.
    """
    name = algorithm.name
    if algorithm.kernel_platform not in (None, target.platform):
        return ValidationResult(name, "skipped", detail=f"a kernel for {algorithm.kernel_platform}")
    cases = generate_validation_cases(algorithm, target)
    if not cases:
        reason = random_problems.get_typical_unsupported_reason(algorithm, target)
        return ValidationResult(name, "skipped", detail=reason or "")
    passed_count = 0
    for case in cases:
        problem, candidate = case
        try:
            worker.run_on_target(
                target,
                worker.STARTUP_TIMEOUT_SECONDS,
                measurement.compute_reference,
                problem,
                target,
            )
        except worker.WorkerError as error:
            reference_error = f"lax {error}"  # which is not the algorithm's fault
            continue
        start = time.monotonic()
        if mismatch := _get_validation_error(problem, target, candidate, timeout):
            return ValidationResult(name, "failed", passed_count, f"{mismatch}, in {case}")
        passed_count += 1
        timeout = max(0, timeout - (time.monotonic() - start))
    if not passed_count:
        raise worker.WorkerUnavailableError(f"{name} has no reference result: {reference_error}")
    return ValidationResult(name, "passed", passed_count)


def _get_validation_error(
    problem: Computation, target: Target, candidate: Candidate, timeout: float
) -> str | None:
    try:
        return worker.run_on_target(
            target, timeout, measurement.get_mismatch, problem, target, candidate
        )
    except worker.WorkerError as error:
        return str(error)
