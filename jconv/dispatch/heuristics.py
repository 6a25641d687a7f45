"""The default algorithm for a problem, from its sizes alone."""

from __future__ import annotations

from collections.abc import Sequence

from jconv.algorithms import Algorithm
from jconv.algorithms.candidate import get_eligible_algorithms
from jconv.core.problem import Problem, WeightTransformInfo
from jconv.core.target import Target


def select_default_algorithm(
    eligible: Sequence[Algorithm], problem: Problem, target: Target
) -> Algorithm:
    """The first of ``eligible`` that is neither a Pallas kernel nor excluded by a heuristic."""
    return next(
        algorithm
        for algorithm in eligible
        if not algorithm.kernel_platform and not algorithm.get_not_preferred_reason(problem, target)
    )


def select_weight_transform(
    problem: Problem, target: Target, implementation: str | None
) -> WeightTransformInfo | None:
    """The transform of constant weights that the algorithm for ``problem`` needs, if any."""
    if not target.is_unsharded_cpu or problem.geometry.is_symbolic or problem.geometry.is_empty:
        return None
    for algorithm in get_eligible_algorithms(problem, target, implementation):
        if implementation or not algorithm.get_not_preferred_reason(problem, target):
            if algorithm.transform_weights is None:
                return None
            return WeightTransformInfo(algorithm.name, problem.get_weight_key())
    return None


def is_weight_transform_usable(
    transform: WeightTransformInfo, target: Target, implementation: str | None
) -> bool:
    """Whether a pass on ``target`` with this ``implementation`` uses weights with ``transform``."""
    return target.is_unsharded_cpu and implementation in (None, transform.algorithm)
