"""What the worker runs: compilation, comparison with the reference result, and timing."""

from __future__ import annotations

import contextlib
import functools
import math
import os
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor

import jax
from jax.stages import Compiled, Lowered

from jconv.algorithms.candidate import Candidate, get_baseline
from jconv.autotuning import reference, roofline, timing
from jconv.autotuning.cache import BenchmarkResult
from jconv.autotuning.reference import Computation, PyTree
from jconv.core.problem import Problem
from jconv.core.target import Target

# A benchmark has the device to itself, unlike the program that will use the candidate. So the
# workspace is limited to a multiple of the operands' and results' bytes, plus a constant.
_MAX_WORKSPACE_RATIO = 3
_WORKSPACE_ALLOWANCE_BYTES = 256 << 20
_MAX_SECONDS_PER_FUNCTION = 0.3

# A candidate of None stands for the reference.
type CompilationJob = tuple[Computation, Target, Candidate | None]

_executables: dict[CompilationJob, Compiled] = {}


class _ProblemData:
    """Random inputs for a computation on the device, and the reference results for them."""

    def __init__(self, computation: Computation, target: Target) -> None:
        self.computation = computation
        self.target = target
        self.inputs = reference.generate_inputs(computation)

    @functools.cached_property
    def baseline(self) -> Compiled:
        """The baseline's executable, warmed up. Only a ``Problem`` has one."""
        assert isinstance(self.computation, Problem)
        executable = _get_executable(_make_baseline_job(self.computation, self.target))
        jax.block_until_ready(executable(self.inputs))
        return executable

    @functools.cached_property
    def expected_outputs(self) -> PyTree:
        executable = _get_executable((self.computation, self.target, None))
        return jax.block_until_ready(executable(self.inputs))

    def compare_results(self, executable: Compiled) -> str | None:
        """How the results of ``executable`` differ from the reference, in even one element."""
        actual, repeated = executable(self.inputs), executable(self.inputs)
        return reference.compare_outputs(self.computation, actual, repeated, self.expected_outputs)


_current_data: _ProblemData | None = None


def _get_problem_data(computation: Computation, target: Target) -> _ProblemData:
    global _current_data
    key = computation, target
    if _current_data is None or (_current_data.computation, _current_data.target) != key:
        _current_data = None  # free the previous problem's arrays before allocating new ones
        _current_data = _ProblemData(computation, target)
    return _current_data


def release_memory() -> None:
    """Free the arrays and executables that this module holds in this process."""
    global _current_data
    _current_data = None
    _executables.clear()


def _make_baseline_job(problem: Problem, target: Target) -> CompilationJob:
    target = Target("cpu") if target.interpret else target
    return problem, target, get_baseline(problem, target)


def _lower_job(job: CompilationJob) -> Lowered:
    computation, target, candidate = job
    if candidate:
        return reference.lower_candidate(computation, target, candidate)
    if isinstance(computation, Problem) and computation.dtype.kind == "i":
        return _lower_job(_make_baseline_job(computation, target))  # which is exact
    return reference.lower_reference(computation, target)


def _get_executable(job: CompilationJob) -> Compiled:
    if job not in _executables:
        _executables[job] = _lower_job(job).compile()
    return _executables[job]


def compile_candidate(computation: Computation, target: Target, candidate: Candidate) -> None:
    """Compile ``candidate`` for a later request."""
    _get_executable((computation, target, candidate))


def compile_in_parallel(jobs: Sequence[CompilationJob]) -> None:
    """Compile ``jobs`` for later requests. One that raises is left to raise in its own request."""
    futures: dict[CompilationJob, Future[Compiled]] = {}
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        for job in jobs:
            if job not in _executables:
                # Lowering holds the interpreter lock, so only compilation gains from threads.
                with contextlib.suppress(Exception):
                    futures[job] = pool.submit(_lower_job(job).compile)
    for job, future in futures.items():
        if future.exception() is None:
            _executables[job] = future.result()


def check_device_kind(problem: Problem, target: Target) -> None:
    """Raise ``RuntimeError`` unless ``problem`` would run on the device kind of ``target``."""
    (device,) = _get_problem_data(problem, target).inputs.lhs.devices()
    if device.device_kind != target.device_kind:
        raise RuntimeError(f"the worker has a {device.device_kind}, not a {target.device_kind}")


def compute_reference(computation: Computation, target: Target) -> None:
    """Compute the reference results now, so that an error is not attributed to a candidate."""
    _ = _get_problem_data(computation, target).expected_outputs


def prepare_benchmark(problem: Problem, target: Target) -> None:
    """Run the reference and the baseline now, so that an error is not attributed to a candidate."""
    compute_reference(problem, target)
    _ = _get_problem_data(problem, target).baseline


def get_mismatch(computation: Computation, target: Target, candidate: Candidate) -> str | None:
    """How the results of ``candidate`` differ from the reference, if they do."""
    executable = _get_executable((computation, target, candidate))
    return _get_problem_data(computation, target).compare_results(executable)


def benchmark_baseline(problem: Problem, target: Target) -> float:
    """The seconds of one call of the baseline on ``problem``."""
    data = _get_problem_data(problem, target)
    (seconds,) = _time_functions(target, [data.baseline], data.inputs)
    return seconds


def benchmark_candidate(problem: Problem, target: Target, candidate: Candidate) -> BenchmarkResult:
    """Check the workspace and the results of ``candidate``, then time it beside the baseline."""
    data = _get_problem_data(problem, target)
    executable = _get_executable((problem, target, candidate))
    if failure := _get_workspace_error(executable) or data.compare_results(executable):
        return BenchmarkResult(failure=failure)
    seconds, baseline_seconds = _time_functions(target, [executable, data.baseline], data.inputs)
    return BenchmarkResult(seconds, baseline_seconds)


def profile_candidate(
    problem: Problem, target: Target, candidate: Candidate
) -> list[timing.LaunchTime]:
    """The time of each GPU kernel that ``candidate`` launches; empty on other platforms."""
    executable = _get_executable((problem, target, candidate))
    inputs = _get_problem_data(problem, target).inputs
    return timing.profile_launches(target.platform, executable, inputs)


def estimate_roofline_seconds(problem: Problem, target: Target) -> float:
    """A lower bound on the time of a direct sum for ``problem``, from measured peak rates."""
    timer = timing.get_wall_timer(target.platform)
    peak_rates = roofline.measure_roofline(timer, problem.dtype, target.platform == "cpu")
    types = jax.tree.leaves((problem.get_operand_types(), problem.get_output_types()))
    byte_count = sum(math.prod(each.shape) * each.dtype.itemsize for each in types)
    return peak_rates.get_minimum_seconds(roofline.MinimumCost(problem.geometry.flops, byte_count))


def _get_workspace_error(executable: Compiled) -> str | None:
    memory = executable.memory_analysis()
    if memory is None:
        return None
    array_bytes = memory.argument_size_in_bytes + memory.output_size_in_bytes
    if memory.temp_size_in_bytes <= _MAX_WORKSPACE_RATIO * array_bytes + _WORKSPACE_ALLOWANCE_BYTES:
        return None
    return f"needs a workspace of {memory.temp_size_in_bytes / 1e6:,.0f} MB"


def _time_functions(target: Target, functions: Sequence[Compiled], inputs: PyTree) -> list[float]:
    return timing.get_wall_timer(target.platform).benchmark_interleaved(
        functions, inputs, max_seconds_per_function=_MAX_SECONDS_PER_FUNCTION
    )
