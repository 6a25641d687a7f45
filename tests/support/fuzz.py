"""Fuzz every algorithm with random edge-case problems, against the float64 reference.

    python -m tests.support.fuzz 0 20000                       # the algorithms for a CPU
    python -m tests.support.fuzz 0 200 --kernel hopper_dense   # a Pallas kernel, in its interpreter

Each seed gives one case, and a failure prints it. Seeds change meaning whenever the generator does,
so add a failing case to tests/algorithms/test_regressions.py as a literal ``FuzzCase``.
"""

import argparse
import collections
import contextlib
import dataclasses
import random
import traceback

import jax
import numpy as np

from jconv import algorithms
from jconv.autotuning import random_problems
from jconv.core import activations, dtypes
from jconv.core.geometry import Geometry, get_dilated_size
from jconv.core.problem import CONV_KINDS, Problem
from jconv.core.target import Target
from jconv.dispatch import selection
from tests.support import helpers, reference

DTYPES = ["float32"] * 6 + ["bfloat16", "float16", "float64", "complex64", "int32"]
JAX_MODES = {
    "default": contextlib.nullcontext,
    "strict_dtype_promotion": lambda: jax.numpy_dtype_promotion("strict"),
    "no_rank_promotion": lambda: jax.numpy_rank_promotion("raise"),
    "internal_checks": jax.enable_checks,
}
MAX_ATTEMPTS = 10_000  # to generate a problem that a kernel supports


@dataclasses.dataclass(frozen=True)
class FuzzCase:
    """A problem, changes to its normally distributed operands, and the JAX mode to run it in."""

    problem: Problem
    lhs_mean: float = 0
    lhs_scale: float = 1  # rhs is scaled by lhs_scale ** -0.3, so that results stay finite
    lhs_overrides: tuple[tuple[int, float], ...] = ()  # (flat index, value)
    jax_mode: str = "default"
    enable_x64: bool = False


@contextlib.contextmanager
def set_global_x64(is_enabled):
    """Set ``jax_enable_x64`` for every thread, as the interpreters start their own threads."""
    was_enabled = jax.config.jax_enable_x64
    jax.config.update("jax_enable_x64", is_enabled)
    try:
        yield
    finally:
        jax.config.update("jax_enable_x64", was_enabled)


def generate_axis(rng, rank):
    """Return the input length, tap count, stride, dilation and pads of one of ``rank`` axes."""
    tap_count = rng.choice([1, 2, 3, 3, 4, 5, 7, 11] if rank < 3 else [1, 2, 3, 3])
    stride, dilation = rng.choice([1, 1, 1, 2, 2, 3, 5, 9]), rng.choice([1, 1, 1, 2, 3])
    extent = get_dilated_size(tap_count, dilation)
    random_pads = tuple(rng.choices(range(-3, extent + 3), k=2))
    pads = rng.choice([(0, 0), (extent // 2, extent // 2), random_pads])
    length = max(1, extent - sum(pads)) + rng.choice([0, 0, 1, 2, rng.randrange(30 // rank)])
    return length, tap_count, stride, dilation, pads


def generate_geometry(rng):
    rank = rng.choice([1, 1, 2, 2, 2, 3])
    input_size, *window = zip(*(generate_axis(rng, rank) for _ in range(rank)))
    count = rng.choice([1, 2, 3, 5, 8, 17])
    groups, group_in_channels, group_out_channels = rng.choice(
        [
            (1, count, rng.choice([1, 3, 16])),
            (count, 1, 1),
            (count, 1, 2),
            (3, count, rng.randint(1, 4)),
        ]
    )
    channel_counts = groups * group_in_channels, groups * group_out_channels
    return Geometry(rng.randint(1, 3), input_size, *channel_counts, *window, groups)


def generate_problem(rng):
    conv_kind, dtype = rng.choice(CONV_KINDS), np.dtype(rng.choice(DTYPES))
    out_dtype = rng.choice([dtype, dtypes.get_accumulator_dtype(dtype)])
    bias_field = "returns_bias_grad" if conv_kind == "filter_grad" else "has_bias"
    geometry = generate_geometry(rng)
    problem = Problem(conv_kind, geometry, dtype, out_dtype, **{bias_field: rng.random() < 0.3})
    if dtype.kind in "ci" or rng.random() < 0.7:
        return problem
    activation = activations.Activation(rng.choice(activations.NAMES))
    has_residual = rng.random() < 0.5
    if conv_kind == "filter_grad":
        return dataclasses.replace(
            problem,
            out_dtype=dtype,
            returns_preactivation_grad=has_residual,
            activation_grad=activation,
        )
    return dataclasses.replace(problem, has_residual=has_residual, activation=activation)


def generate_kernel_problem(rng, kernel_name):
    """Return a problem that the Pallas algorithm ``kernel_name`` supports."""
    algorithm = algorithms.ALGORITHMS[kernel_name]
    for _ in range(MAX_ATTEMPTS):
        problem = generate_problem(rng)
        if problem.geometry.groups == 1 and problem.geometry.tap_count < 16 and rng.random() < 0.2:
            # hopper_batch_major needs whole tiles of the batch and the channels.
            problem = problem.replace_geometry(batch=8, in_channels=64, out_channels=64)
        if not algorithm.get_rejection_reason(
            problem, Target(algorithm.kernel_platform, interpret=True)
        ):
            return problem
    raise AssertionError(f"{kernel_name} supports none of {MAX_ATTEMPTS} random problems")


def generate_case(seed, kernel_name=None):
    """Return the case for ``seed``; if ``kernel_name`` is given, one that it supports."""
    rng = random.Random(seed)
    problem = generate_kernel_problem(rng, kernel_name) if kernel_name else generate_problem(rng)
    changes = {}
    distribution = rng.choice(["normal", "large_mean", "extreme_scale", "nonfinite"])
    if problem.dtype.kind in "ci" or problem.activation or problem.activation_grad:
        distribution = "normal"
    if distribution == "large_mean":
        changes["lhs_mean"] = 20
    elif distribution == "extreme_scale" and problem.dtype != "float16":
        changes["lhs_scale"] = rng.choice([1e37, 1e-30])
    elif distribution == "nonfinite":
        value = rng.choice([np.nan, np.inf, -np.inf])
        indices = rng.choices(range(problem.get_operand_types().lhs.size), k=2)
        changes["lhs_overrides"] = tuple((index, value) for index in indices)
    jax_mode = rng.choice(list(JAX_MODES))
    return FuzzCase(problem, **changes, jax_mode=jax_mode, enable_x64=seed % 5 == 0)


def make_operands(case):
    operands = random_problems.generate_operands(case.problem)
    to_dtype = case.problem.dtype.type
    lhs = operands.lhs * to_dtype(case.lhs_scale) + to_dtype(case.lhs_mean)
    for index, value in case.lhs_overrides:
        lhs.flat[index] = value
    return operands._replace(lhs=lhs, rhs=operands.rhs * to_dtype(case.lhs_scale**-0.3))


def assert_matches_reference(algorithm, problem, operands, outputs):
    """Check the types, the non-finite positions and the error of ``outputs`` for ``operands``."""
    message = f"{algorithm.name}, {problem}"
    pairs = reference.pair_with_expected(problem, operands, outputs)
    output_types = jax.tree.leaves(problem.get_output_types())
    for (actual, expected), output_type in zip(pairs, output_types, strict=True):
        assert (actual.shape, actual.dtype) == (output_type.shape, output_type.dtype), message
        tolerance = helpers.get_tolerance(algorithm, problem)
        actual, is_finite = reference.widen_dtype(actual), np.isfinite(expected)
        np.testing.assert_array_equal(np.isfinite(actual), is_finite, message)
        error = reference.compute_relative_error(
            np.where(is_finite, actual, 0), np.where(is_finite, expected, 0)
        )
        assert error <= tolerance, f"error {error} exceeds {tolerance}: {message}"


def check_case(case, kernel_name=None):
    """Check each CPU algorithm, or only ``kernel_name``, on ``case``; return the names checked."""
    problem, operands = case.problem, make_operands(case)
    cpu_names = [name for name, entry in algorithms.ALGORITHMS.items() if not entry.kernel_platform]
    functions = {}
    with JAX_MODES[case.jax_mode](), set_global_x64(case.enable_x64 or problem.dtype == "float64"):
        for name in [kernel_name] if kernel_name else cpu_names:
            algorithm = algorithms.ALGORITHMS[name]
            target = Target(algorithm.kernel_platform or "cpu", interpret=bool(kernel_name))
            if not algorithm.get_rejection_reason(problem, target):
                functions[name] = selection.select_algorithm(problem, target, name).run

        def run_all(operands):
            return {name: function(operands) for name, function in functions.items()}

        outputs_by_name = jax.device_get(jax.jit(run_all)(operands))
    for name, outputs in outputs_by_name.items():
        assert_matches_reference(algorithms.ALGORITHMS[name], problem, operands, outputs)
    return list(outputs_by_name)


def main():
    kernel_names = [name for name, entry in algorithms.ALGORITHMS.items() if entry.kernel_platform]
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("first_seed", type=int)
    parser.add_argument("end_seed", type=int, help="exclusive")
    parser.add_argument("--kernel", choices=kernel_names)
    args = parser.parse_args()
    counts = collections.Counter()
    for seed in range(args.first_seed, args.end_seed):
        case = generate_case(seed, args.kernel)
        try:
            counts.update(check_case(case, args.kernel))
        except Exception:
            counts["FAILED"] += 1
            print(f"Seed {seed}: {case}\n{traceback.format_exc(limit=-2)}", flush=True)
        if seed % 100 == 99:
            jax.clear_caches()
            print(f"Up to seed {seed}: {dict(counts)}", flush=True)
    return counts["FAILED"] > 0


if __name__ == "__main__":
    raise SystemExit(main())
