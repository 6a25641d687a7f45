"""What a worker runs for the JAX programs of a device run."""

from __future__ import annotations

import dataclasses
import functools
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.stages import Compiled, Lowered

from benchmarks.device.programs import Program
from benchmarks.support import compilation
from jconv import algorithms
from jconv.algorithms.candidate import Candidate, get_baseline, get_eligible_algorithms
from jconv.api import explain
from jconv.autotuning import measurement, timing, validation_cases
from jconv.benchmarking import comparison
from jconv.cli.terminal import JsonObject
from jconv.core.problem import Problem
from jconv.core.target import Target
from jconv.dispatch.report import record_selections

MAX_SECONDS_PER_PROGRAM = 0.5


class RankedCandidate(NamedTuple):
    """``candidate``, whose config its algorithm's cost model puts at index ``rank``."""

    candidate: Candidate
    rank: int
    estimated_cycles: float | None


class LoweredProgram(NamedTuple):
    lowered: Lowered
    selected: list[Candidate]  # for each pass
    seconds: float


def generate_cases(name: str, target: Target) -> list[validation_cases.ValidationCase]:
    return validation_cases.generate_validation_cases(algorithms.ALGORITHMS[name], target)


def list_passes(program: Program) -> list[Problem]:
    """The distinct passes of ``program``."""
    function, types = program.make_function("jconv")
    problems = [selected.problem for selected in explain.explain(function, *types)]
    return list(dict.fromkeys(dataclasses.replace(each, memory_layout=None) for each in problems))


def rank_candidates(
    problem: Problem, target: Target, names: Sequence[str]
) -> list[RankedCandidate]:
    """The candidates for ``problem`` of the algorithms ``names``, in order of preference."""
    return [
        RankedCandidate(
            Candidate(algorithm.name, config_name), rank, getattr(config, "estimated_cycles", None)
        )
        for algorithm in get_eligible_algorithms(problem, target)
        if algorithm.name in names and algorithm.name != get_baseline(problem, target).algorithm
        for rank, (config_name, config) in enumerate(
            algorithm.get_configs_by_name(problem, target).items()
        )
    ]


def benchmark_candidate(problem: Problem, target: Target, candidate: Candidate) -> JsonObject:
    """The times that autotuning would cache, and the time of each launch; or a failure."""
    result = measurement.benchmark_candidate(problem, target, candidate)
    if result.failure:
        return {"failure": result.failure}
    return {
        "seconds": result.seconds,
        "lax_seconds": result.baseline_seconds,
        "launches": measurement.profile_candidate(problem, target, candidate),
        "lax_launches": measurement.profile_candidate(
            problem, target, get_baseline(problem, target)
        ),
    }


@functools.cache
def _lower_program(program: Program, variant: str) -> LoweredProgram:
    function, types = program.make_function(variant)
    start = time.perf_counter()
    with record_selections() as selections:
        lowered = jax.jit(function).lower(*types)
    selected = [Candidate(each.algorithm, each.setting) for each in selections]
    return LoweredProgram(lowered, selected, time.perf_counter() - start)


@functools.cache
def _compile_program(program: Program, variant: str) -> tuple[Compiled, float]:
    lowered, _, lowering_seconds = _lower_program(program, variant)
    start = time.perf_counter()
    return lowered.compile(), lowering_seconds + time.perf_counter() - start


@functools.lru_cache(maxsize=1)
def _make_arguments(program: Program) -> Sequence[Any]:
    return jax.block_until_ready(program.make_arguments())


def lower_program(program: Program, variant: str) -> list[Candidate] | str:
    """The selected candidate for each pass, or the reason that ``variant`` has none for one."""
    try:
        return _lower_program(program, variant).selected
    except ValueError as error:
        if variant == "pallas" and str(error).startswith("implementation="):
            return str(error)
        raise


def compile_program(program: Program, variant: str) -> JsonObject:
    compiled, seconds = _compile_program(program, variant)
    return {"compile_seconds": seconds, "peak_bytes": compilation.get_peak_bytes(compiled)}


def prepare_arguments(program: Program) -> None:
    _make_arguments(program)


def _run_program(program: Program, variant: str) -> Any:
    compiled, _ = _compile_program(program, variant)
    return program.select_compared_outputs(compiled(*_make_arguments(program)))


def compute_error(program: Program, variant: str) -> float:
    """The largest ‖actual − expected‖ / ‖expected‖ among the outputs, against the lax variant."""
    actual, expected = _run_program(program, variant), _run_program(program, "lax")
    errors = jax.tree.map(comparison.compute_relative_error, actual, expected)
    return float(np.max(jax.tree.leaves(errors)))


def time_program(program: Program, variant: str, platform: str) -> JsonObject:
    compiled, _ = _compile_program(program, variant)
    arguments = _make_arguments(program)
    jax.block_until_ready(compiled(*arguments))
    (seconds,) = timing.get_wall_timer(platform).benchmark_interleaved(
        [compiled], *arguments, max_seconds_per_function=MAX_SECONDS_PER_PROGRAM
    )
    return {"seconds": seconds, "launches": timing.profile_launches(platform, compiled, *arguments)}


def release_memory() -> None:
    """Free the arrays and executables of earlier requests, so that programs are lowered anew."""
    measurement.release_memory()
    for function in (_lower_program, _compile_program, _make_arguments):
        function.cache_clear()
