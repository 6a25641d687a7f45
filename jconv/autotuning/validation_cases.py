"""The problems on which an algorithm is validated: each pass, and its fused backward pass."""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from jconv.algorithms import Algorithm
from jconv.algorithms.candidate import Candidate, get_candidates
from jconv.autotuning import random_problems, reference
from jconv.autotuning.reference import Computation
from jconv.core.activations import Activation
from jconv.core.backward import BackwardProblem, Gradients
from jconv.core.geometry import Geometry
from jconv.core.problem import CONV_KINDS, ConvKind, Problem
from jconv.core.target import Target

# Races between pipeline stages or consecutive tiles show only if a thread block computes several
# tiles. This many elements are four of the largest tiles, 128 x 256, for each of an H100's 132 SMs.
MIN_LARGE_ELEMENT_COUNT = 4 * 132 * 128 * 256
_MAX_LARGE_ELEMENT_COUNT = 4 * MIN_LARGE_ELEMENT_COUNT
_SAMPLES_PER_GROUP = 8
_MAX_SAMPLE_COUNT = 32
_KERNEL_SCALE = 8  # even a kernel's small problems must span several tiles
_DEFAULT_SCALE = 2

_ALL_PARAMETERS = Gradients(input=True, weights=True, bias=True, residual=False)
# A fused backward kernel may accept few geometries and run the others as separate passes, so random
# problems alone could miss it. These are a 3x3, a strided, a 7x7 and a causal depthwise layer, and
# a dense layer.
_COMMON_GEOMETRIES = (
    Geometry(2, (14, 15), 72, 72, (3, 3), (1, 1), (1, 1), ((1, 1), (1, 1)), 72),
    Geometry(2, (14, 15), 72, 72, (3, 3), (2, 2), (1, 1), ((0, 1), (1, 1)), 72),
    Geometry(2, (14, 15), 64, 64, (7, 7), (1, 1), (1, 1), ((3, 3), (3, 3)), 64),
    Geometry(2, (100,), 128, 128, (4,), (1,), (1,), ((3, 0),), 128),
    Geometry(2, (14, 15), 64, 64, (3, 3), (1, 1), (1, 1), ((1, 1), (1, 1)), 1),
)


class ValidationCase(NamedTuple):
    """One comparison of ``candidate`` with lax."""

    computation: Computation
    candidate: Candidate

    def __str__(self) -> str:
        if isinstance(self.computation, Problem):
            return f"{self.computation} {self.candidate.config_name}".strip()
        required, activation = self.computation.required, self.computation.activation
        names = [name for name, is_required in required._asdict().items() if is_required]
        suffix = f", {activation.name}" if activation else ""
        return f"the backward pass ({', '.join(names)}) of {self.computation.layer}{suffix}"


def generate_validation_cases(algorithm: Algorithm, target: Target) -> list[ValidationCase]:
    """The cases for ``run``, in which the configs alternate, and for ``run_backward``."""
    problems = _generate_pass_problems(algorithm, target)
    cases = []
    for index, problem in enumerate(problems):
        candidates = get_candidates([algorithm], problem, target)
        cases.append(ValidationCase(problem, candidates[index // 2 % len(candidates)]))
    if algorithm.run_backward:
        cases += [
            ValidationCase(backward, Candidate(algorithm.name))
            for backward in _generate_backward_problems(problems, algorithm, target)
            if not any(
                algorithm.get_rejection_reason(each, target) for each in backward.list_passes()
            )
            and algorithm.has_backward_kernel(backward, target)
        ]
    return cases


def _generate_backward_problems(
    problems: list[Problem], algorithm: Algorithm, target: Target
) -> Iterator[BackwardProblem]:
    """The backward passes of the layers among ``problems``, and of common layers."""
    required_gradients = itertools.cycle(
        [
            _ALL_PARAMETERS,
            _ALL_PARAMETERS._replace(residual=True),
            _ALL_PARAMETERS._replace(bias=False),
            _ALL_PARAMETERS._replace(input=False),
            _ALL_PARAMETERS._replace(weights=False),
        ]
    )
    for problem in problems:
        if problem.conv_kind != "filter_grad" and problem.dtype.kind != "i":
            layer = dataclasses.replace(problem.strip_epilogue(), out_dtype=problem.dtype)
            yield BackwardProblem(layer, problem.activation, next(required_gradients))
    dtype = np.dtype(np.float32 if target.platform == "cpu" else jnp.bfloat16)
    for geometry, activation in zip(
        _COMMON_GEOMETRIES, itertools.cycle([Activation("relu"), None])
    ):
        layer = Problem("forward", geometry, dtype, dtype)
        if _needs_large_problems(algorithm, target):
            layer = _enlarge_problem(layer)
        yield BackwardProblem(layer, activation, _ALL_PARAMETERS)


def _needs_large_problems(algorithm: Algorithm, target: Target) -> bool:
    return bool(algorithm.kernel_platform) and target.platform != "cpu"


def _generate_pass_problems(algorithm: Algorithm, target: Target) -> list[Problem]:
    """A small problem per pass and dtype, and on an accelerator a large one per kernel pass."""
    scale = _KERNEL_SCALE if algorithm.kernel_platform else _DEFAULT_SCALE
    problems: list[Problem] = []
    for conv_kind, dtype in itertools.product(CONV_KINDS, reference.TOLERANCES):
        if conv_kind == "forward" or not dtype.startswith("int"):
            seed = f"{algorithm.name} {dtype}"
            stream = random_problems.generate_problems(
                algorithm, target, conv_kind, [dtype], seed, scale
            )
            problems += itertools.islice(stream, 1)
    if _needs_large_problems(algorithm, target):
        large = (_generate_large_problem(algorithm, target, conv_kind) for conv_kind in CONV_KINDS)
        problems += filter(None, large)
    return problems


def _generate_large_problem(
    algorithm: Algorithm, target: Target, conv_kind: ConvKind
) -> Problem | None:
    """A supported problem with many tiles, and a long reduction to wrap the pipeline's stages."""
    stream = random_problems.generate_problems(
        algorithm, target, conv_kind, ["bfloat16"], f"{algorithm.name} large", _KERNEL_SCALE
    )
    # In small groups, as each sample costs a run of the kernel's planner.
    for samples in itertools.batched(
        itertools.islice(stream, _MAX_SAMPLE_COUNT), _SAMPLES_PER_GROUP
    ):
        for problem in map(
            _enlarge_problem, sorted(samples, key=_get_reduction_size, reverse=True)
        ):
            fits_in_memory = max(_count_elements(problem)) <= _MAX_LARGE_ELEMENT_COUNT
            if fits_in_memory and not algorithm.get_rejection_reason(problem, target):
                return problem
    return None


def _get_reduction_size(problem: Problem) -> int:
    return problem.geometry.tap_count * problem.geometry.group_in_channels


def _enlarge_problem(problem: Problem) -> Problem:
    """Double the batch and the first spatial axis in turn, until the input and output are large."""
    doubles_batch = True
    while min(_count_elements(problem)) < MIN_LARGE_ELEMENT_COUNT:
        first_size, *other_sizes = problem.geometry.input_size
        if doubles_batch:
            problem = problem.replace_geometry(batch=2 * problem.geometry.batch)
        else:
            problem = problem.replace_geometry(input_size=(2 * first_size, *other_sizes))
        doubles_batch = not doubles_batch
    return problem


def _count_elements(problem: Problem) -> tuple[int, int]:
    """The element counts of the layer's input and output."""
    return math.prod(problem.geometry.get_shape("x")), math.prod(problem.geometry.get_shape("y"))
