"""Candidates (an algorithm with one config), and the algorithms that a call permits."""

from __future__ import annotations

import functools
from collections.abc import Iterable
from typing import NamedTuple

from jconv import algorithms
from jconv.algorithms import Algorithm
from jconv.algorithms.xla import lax_conv
from jconv.core import arguments
from jconv.core.problem import PassFunction, Problem
from jconv.core.target import Target

# Each ``implementation`` that runs Pallas kernels in an interpreter, and the kernels' platform.
INTERPRETER_PLATFORMS = {"gpu_interpret": "cuda", "tpu_interpret": "tpu"}


class Candidate(NamedTuple):
    """An algorithm's name and one of its configs. ``config_name`` is empty if it has none."""

    algorithm: str
    config_name: str = ""

    def __str__(self) -> str:
        return f"{self.algorithm} {self.config_name}".strip()

    def make_function(self, problem: Problem, target: Target) -> PassFunction:
        """The function from the operands of ``problem`` to its results on ``target``."""
        algorithm = algorithms.ALGORITHMS[self.algorithm]
        return functools.partial(algorithm.compute_outputs, problem, target, self.config_name)


def canonicalize_implementation(implementation: str | None) -> str | None:
    """Check the ``implementation`` argument and return its canonical spelling."""
    if implementation is None:
        return None
    names = ("pallas", *INTERPRETER_PLATFORMS, *algorithms.ALGORITHMS)
    return arguments.check_choice("implementation", implementation, names)


def get_requested_algorithms(target: Target, implementation: str | None) -> list[Algorithm]:
    """The algorithms that ``implementation`` names on ``target``, in order of preference."""
    registered = algorithms.ALGORITHMS.values()
    if implementation == "pallas" or implementation in INTERPRETER_PLATFORMS:
        return [each for each in registered if each.kernel_platform == target.platform]
    return [each for each in registered if implementation in (None, each.name)]


def get_ineligible_reason(
    algorithm: Algorithm, problem: Problem, target: Target, implementation: str | None = None
) -> str | None:
    """Why ``algorithm`` may not run ``problem``: the platform, ``fast_math`` or its own limits."""
    if algorithm.kernel_platform not in (None, target.platform):
        return f"is a kernel for {algorithm.kernel_platform}, not {target.platform}"
    allows_fast_math = (
        problem.fast_math or problem.weight_transform or implementation == algorithm.name
    )
    if algorithm.requires_fast_math and not allows_fast_math:
        return "needs fast_math=True, as it does not compute a direct sum"
    return algorithm.get_rejection_reason(problem, target)


def get_eligible_algorithms(
    problem: Problem, target: Target, implementation: str | None = None
) -> list[Algorithm]:
    """The algorithms that ``implementation`` names and that may run ``problem`` on ``target``."""
    return [
        algorithm
        for algorithm in get_requested_algorithms(target, implementation)
        if not get_ineligible_reason(algorithm, problem, target, implementation)
    ]


def get_candidates(
    eligible: Iterable[Algorithm], problem: Problem, target: Target
) -> list[Candidate]:
    """Every config of each of the ``eligible`` algorithms for ``problem``."""
    return [
        Candidate(algorithm.name, config_name)
        for algorithm in eligible
        for config_name in algorithm.get_configs_by_name(problem, target)
    ]


def get_first_candidate(algorithm: Algorithm, problem: Problem, target: Target) -> Candidate:
    """``algorithm`` with the config that its cost model ranks first for ``problem``."""
    return get_candidates([algorithm], problem, target)[0]


def get_baseline(problem: Problem, target: Target) -> Candidate:
    """The baseline for ``problem``: lax, or ``matmul`` where lax has no integer convolution."""
    return Candidate("matmul" if lax_conv.get_unsupported_reason(problem, target) else "lax")
