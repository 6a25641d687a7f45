"""Tests that every registered algorithm must pass. Pallas kernels run in their interpreters."""

import dataclasses
import itertools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jconv
from jconv import algorithms, primitive
from jconv.algorithms.candidate import INTERPRETER_PLATFORMS
from jconv.algorithms.xla import blocking
from jconv.autotuning import random_problems
from jconv.core.problem import CONV_KINDS, Problem
from jconv.core.target import Target
from jconv.dispatch.report import record_selections
from tests.support import reference
from tests.support.fuzz import assert_matches_reference
from tests.support.gpu import GPU_ALGORITHMS
from tests.support.helpers import make_geometry

pytestmark = pytest.mark.usefixtures("assert_no_races")

INTERPRETER_BY_PLATFORM = {platform: name for name, platform in INTERPRETER_PLATFORMS.items()}
# "int8" has only quantized passes, which tests/cpu_kernels/test_int8.py covers.
ALGORITHM_NAMES = [name for name in algorithms.ALGORITHMS if name != "int8"]
PALLAS_ALGORITHMS = [name for name, entry in algorithms.ALGORITHMS.items() if entry.kernel_platform]
TPU_ALGORITHMS = [name for name in PALLAS_ALGORITHMS if name not in GPU_ALGORITHMS]
CPU_ALGORITHMS = [name for name in ALGORITHM_NAMES if name not in PALLAS_ALGORITHMS]
DTYPES = ["bfloat16", "float16", "float64", "complex64", "int32"]  # besides float32
# Keyed by the start of an algorithm's name. Every other combination must be supported in each pass.
UNSUPPORTED_DTYPES = {
    "hopper": ["float64", "complex64", "int32"],
    "tpu": ["float16", "float64", "complex64", "int32"],
    "fft": ["int32"],
    "winograd": ["int32"],
}
# XLA's default level. conftest.py sets level 0, to compile faster.
OPTIMIZED = {"xla_backend_optimization_level": 3}
INTERPRETER_SAMPLE_SIZE = 12  # an interpreter runs the cheapest of this many problems


def get_unsupported_dtypes(name):
    return UNSUPPORTED_DTYPES.get(name.split("_")[0], [])


def make_param(name, *values, is_default=True):
    """Return test parameters for the algorithm ``name``; ``exhaustive`` unless ``is_default``."""
    marks = [pytest.mark.kernel] if algorithms.ALGORITHMS[name].kernel_platform else []
    return pytest.param(
        name, *values, marks=marks if is_default else [*marks, pytest.mark.exhaustive]
    )


def make_pass_params(name, *values, rotation):
    """Return parameters for each pass. All but one, chosen by ``rotation``, are exhaustive.

    Rotations 0, 1 and 2 select different passes.
    """
    default_kind = CONV_KINDS[
        (list(algorithms.ALGORITHMS).index(name) + rotation) % len(CONV_KINDS)
    ]
    return [make_param(name, kind, *values, is_default=kind == default_kind) for kind in CONV_KINDS]


@pytest.fixture
def algorithm(name, monkeypatch):
    """The algorithm ``name``, alone in the registry so that no other kernel can be selected."""
    monkeypatch.setattr(algorithms, "ALGORITHMS", {name: algorithms.ALGORITHMS[name]})
    return algorithms.ALGORITHMS[name]


def get_target(algorithm):
    return Target(algorithm.kernel_platform or "cpu", interpret=bool(algorithm.kernel_platform))


def estimate_interpreter_cost(algorithm, problem):
    geometry = problem.geometry
    if algorithm.kernel_platform == "tpu":  # milliseconds for each tap of each row
        row_count = math.prod(geometry.output_size[:-1])
        return geometry.tap_count * row_count + math.prod(geometry.padded_size)
    position_count = sum(math.prod(geometry.get_shape(tensor)[:-1]) for tensor in "xy")
    grid_size = geometry.groups if algorithm.name == "hopper_toeplitz" else 1
    return geometry.tap_count * position_count * grid_size**2


def generate_problems(algorithm, conv_kind, dtype, count, seed, scale=1):
    """Return ``count`` supported problems, and fail if there are fewer.

    An interpreter gets the cheapest problems with several taps from a larger sample, at scale 1.
    """
    is_interpreted = algorithm.kernel_platform is not None
    stream = random_problems.generate_problems(
        algorithm, get_target(algorithm), conv_kind, [dtype], seed, 1 if is_interpreted else scale
    )
    problems = list(
        itertools.islice(stream, count * INTERPRETER_SAMPLE_SIZE if is_interpreted else count)
    )
    if is_interpreted:
        problems = [p for p in problems if p.geometry.tap_count > 1 and p.geometry.has_tap_in_input]
        problems.sort(key=lambda problem: estimate_interpreter_cost(algorithm, problem))
    assert len(problems) >= count, f"{algorithm.name} supports no {conv_kind} problem in {dtype}"
    return problems[:count]


def compile_pass(algorithm, problem, compiler_options=None):
    """Compile ``problem`` with ``compiler_options``, and check that ``algorithm`` was selected."""
    implementation = INTERPRETER_BY_PLATFORM.get(algorithm.kernel_platform, algorithm.name)
    function = jax.jit(
        lambda operands: primitive.bind_pass(problem, operands, implementation),
        compiler_options=compiler_options,
    )
    with record_selections() as selections:
        lowered = function.lower(problem.get_operand_types())
    assert [selected.algorithm for selected in selections] == [algorithm.name]
    return lowered.compile()


def check_problem(algorithm, problem, compiler_options=None):
    operands = random_problems.generate_operands(problem)
    outputs = compile_pass(algorithm, problem, compiler_options)(operands)
    assert_matches_reference(algorithm, problem, operands, outputs)


@pytest.mark.parametrize("conv_kind", CONV_KINDS)
@pytest.mark.parametrize("name", CPU_ALGORITHMS)
def test_random_problems_match_the_reference(algorithm, conv_kind):
    for problem in generate_problems(algorithm, conv_kind, "float32", 2, seed=0):
        check_problem(algorithm, problem)


@pytest.mark.exhaustive
@pytest.mark.parametrize("conv_kind", CONV_KINDS)
@pytest.mark.parametrize("name", [make_param(name) for name in ALGORITHM_NAMES])
def test_many_random_problems_match_the_reference(algorithm, conv_kind):
    count = 4 if algorithm.kernel_platform else 10
    for problem in generate_problems(algorithm, conv_kind, "float32", count, seed=1):
        check_problem(algorithm, problem)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("conv_kind", CONV_KINDS)
@pytest.mark.parametrize(
    "name", [name for name in CPU_ALGORITHMS if algorithms.ALGORITHMS[name].supports_segments]
)
def test_segmented_passes_match_the_reference(algorithm, conv_kind):
    """A NaN must not cross a segment boundary either."""
    geometry = make_geometry((2, 19, 3), (4, 1, 3), padding=((7, -1),), dilation=2, groups=3)
    float32 = np.dtype(np.float32)
    problem = Problem(conv_kind, geometry, float32, float32, is_segmented=True)
    function = compile_pass(algorithm, problem)
    check_direct_sum(algorithm, problem, function)
    check_nonfinite_propagation(algorithm, problem, function)


def list_dtype_params():
    params = []
    for name in ALGORITHM_NAMES:
        for index, dtype in enumerate(DTYPES):
            if dtype in get_unsupported_dtypes(name):
                continue
            if name in PALLAS_ALGORITHMS and dtype == "float16":
                params += [make_param(name, kind, dtype, is_default=False) for kind in CONV_KINDS]
            else:
                params += make_pass_params(name, dtype, rotation=index)
    return params


@pytest.mark.parametrize(("name", "conv_kind", "dtype"), list_dtype_params())
def test_supported_dtypes_match_the_reference(algorithm, conv_kind, dtype):
    with jax.enable_x64(dtype == "float64"):
        (problem,) = generate_problems(algorithm, conv_kind, dtype, 1, dtype)
        check_problem(algorithm, problem)


@pytest.mark.parametrize("name", ALGORITHM_NAMES)
def test_each_dtype_is_supported_in_every_pass_unless_listed(algorithm):
    target = get_target(algorithm)
    for conv_kind in CONV_KINDS:
        stream = random_problems.generate_problems(algorithm, target, conv_kind, ["float32"], 0)
        problem = next(stream, None)
        assert problem is not None, f"{algorithm.name} supports no {conv_kind} problem in float32"
        for dtype in map(np.dtype, DTYPES):
            converted = dataclasses.replace(problem.strip_epilogue(), dtype=dtype, out_dtype=dtype)
            reason = algorithm.get_rejection_reason(converted, target)
            if dtype.name in get_unsupported_dtypes(algorithm.name):
                assert reason and f"not {dtype}" in reason
            else:
                assert reason is None


def test_an_algorithm_that_supports_no_problem_fails():
    algorithm = algorithms.Algorithm("unusable", None, lambda problem, target: "unsupported")
    with pytest.raises(AssertionError, match="unusable supports no forward problem in float32"):
        generate_problems(algorithm, "forward", "float32", 1, seed=0)


@pytest.mark.parametrize("conv_kind", CONV_KINDS)
@pytest.mark.parametrize("name", ["fft", "matmul", "lax"])
def test_small_blocks_match_the_reference(algorithm, conv_kind, monkeypatch):
    """Covers the algorithms that use ``blocking``; the block counts show that the patch applied."""
    original, block_size, block_counts = blocking.run_in_blocks, 6, []

    def run_in_small_blocks(problem, target, _, *arguments):
        block_counts.append(blocking.get_block_geometry(problem, block_size)[1])
        return original(problem, target, block_size, *arguments)

    monkeypatch.setattr(blocking, "run_in_blocks", run_in_small_blocks)
    problems = generate_problems(algorithm, conv_kind, "float32", 20, "blocks", scale=2)
    divisible = [
        problem
        for problem in problems
        if not problem.is_segmented and blocking.get_block_geometry(problem, block_size)[1] > 2
    ]
    check_problem(algorithm, divisible[0])
    assert block_counts and min(block_counts) > 2


def check_determinism(algorithm, problem, function):
    operands = random_problems.generate_operands(problem)
    jax.tree.map(np.testing.assert_array_equal, function(operands), function(operands))


def check_large_mean_and_huge_values(algorithm, problem, function):
    original = random_problems.generate_operands(problem)
    huge = original._replace(
        lhs=original.lhs * np.float32(3e37), rhs=original.rhs * np.float32(1e-10)
    )
    for operands in original._replace(lhs=original.lhs + 1000), huge:
        assert_matches_reference(algorithm, problem, operands, function(operands))


def check_nonfinite_propagation(algorithm, problem, function):
    """NaN and infinity reach the same outputs as in the reference."""
    rng = np.random.default_rng(0)
    for value in (np.nan, np.inf, -np.inf):
        operands = random_problems.generate_operands(problem)
        operands.lhs.flat[[0, -1, rng.integers(operands.lhs.size)]] = value
        assert_matches_reference(algorithm, problem, operands, function(operands))


def check_direct_sum(algorithm, problem, function):
    """Sums of small integers are exact, and an outlier changes only the outputs that read it."""
    rng = np.random.default_rng(0)
    operands = random_problems.generate_operands(problem)
    lhs, rhs = operands.lhs, operands.rhs

    def round_to_sparse_integers(array):
        return np.float32(np.round(2 * array) * (rng.random(array.shape) < 0.3))

    integers = operands._replace(
        lhs=round_to_sparse_integers(lhs), rhs=round_to_sparse_integers(rhs)
    )
    expected = reference.compute_outputs(problem, integers).result
    np.testing.assert_array_equal(function(integers).result, expected, str(problem))

    is_outlier = np.arange(lhs.size).reshape(lhs.shape) == rng.integers(lhs.size)
    indicators = operands._replace(lhs=1.0 * is_outlier, rhs=np.ones_like(rhs))
    use_counts = reference.compute_outputs(problem, indicators).result
    before = function(operands).result
    after = function(operands._replace(lhs=np.where(is_outlier, np.float32(1e15), lhs))).result
    is_unaffected = use_counts == 0
    before, after = np.asarray(before)[is_unaffected], np.asarray(after)[is_unaffected]
    np.testing.assert_array_equal(before, after, str(problem))


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # from NumPy, in an interpreter
@pytest.mark.parametrize("conv_kind", CONV_KINDS)
@pytest.mark.parametrize(
    "name", [make_param(name, is_default=name in CPU_ALGORITHMS) for name in ALGORITHM_NAMES]
)
def test_numerical_guarantees_hold_at_the_default_optimization_level(algorithm, conv_kind):
    """The checks share one executable."""
    (problem,) = generate_problems(algorithm, conv_kind, "float32", 1, "numerics", scale=2)
    problem = problem.strip_epilogue()
    function = compile_pass(algorithm, problem, OPTIMIZED)
    check_determinism(algorithm, problem, function)
    check_large_mean_and_huge_values(algorithm, problem, function)
    check_nonfinite_propagation(algorithm, problem, function)
    if not algorithm.requires_fast_math:
        check_direct_sum(algorithm, problem, function)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize(
    ("name", "conv_kind"),
    [param for name in TPU_ALGORITHMS for param in make_pass_params(name, rotation=2)]
    # tests/pallas_kernels has default tests of this for the Hopper kernels.
    + [make_param(name, kind, is_default=False) for name in GPU_ALGORITHMS for kind in CONV_KINDS],
)
def test_kernels_propagate_nonfinite_values_as_the_reference_does(algorithm, conv_kind):
    (problem,) = generate_problems(algorithm, conv_kind, "float32", 1, "nonfinite")
    problem = problem.strip_epilogue()
    operands = random_problems.generate_operands(problem)
    operands.lhs.flat[[0, operands.lhs.size // 2, -1]] = np.inf, np.nan, -np.inf
    outputs = compile_pass(algorithm, problem)(operands)
    assert_matches_reference(algorithm, problem, operands, outputs)


@pytest.mark.parametrize(
    ("name", "conv_kind"),
    [param for name in ALGORITHM_NAMES for param in make_pass_params(name, rotation=1)],
)
def test_epilogues_match_the_reference(algorithm, conv_kind):
    """Algorithms for a CPU are compiled at XLA's default optimization level."""
    (problem,) = generate_problems(algorithm, conv_kind, "float32", 1, "epilogue")
    activation = jconv.Activation("silu")
    if conv_kind != "filter_grad":
        problem = dataclasses.replace(
            problem, has_bias=True, has_residual=True, activation=activation
        )
    elif not problem.is_segmented:  # a segmented pass has no activation gradient
        problem = dataclasses.replace(
            problem,
            returns_bias_grad=True,
            returns_preactivation_grad=True,
            activation_grad=activation,
        )
    check_problem(algorithm, problem, None if algorithm.kernel_platform else OPTIMIZED)


def test_the_optimization_level_override_changes_the_machine_code(tmp_path):
    def compile_object_files(directory_name, options):
        directory = tmp_path / directory_name
        options = {**options, "xla_dump_to": str(directory)}
        jax.jit(lambda x: jnp.square(x) + 1, compiler_options=options)(np.ones(1000, np.float32))
        return [path.read_bytes() for path in sorted(directory.glob("*.o"))]

    unoptimized = compile_object_files("level_0", {"xla_backend_optimization_level": 0})
    optimized = compile_object_files("level_3", OPTIMIZED)
    assert compile_object_files("inherited", {}) == unoptimized
    assert optimized and unoptimized and optimized != unoptimized
