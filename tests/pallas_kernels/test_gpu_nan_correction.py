"""The GEMM kernels give exactly the reference's NaNs and signed infinities, in one launch."""

import dataclasses

import jax
import numpy as np
import pytest

from jconv.autotuning import random_problems
from jconv.benchmarking import cross_compile
from jconv.core.problem import Problem
from tests.support import reference
from tests.support.gpu import (
    BF16,
    F16,
    F32,
    H100,
    INTERPRETER,
    assert_efficient_machine_code,
    bind_config,
    get_ranked_configs,
    make_case,
    make_layer_geometry,
    make_training_pass,
    requires_compiler,
)

MERGED = make_layer_geometry((2, 9, 32), 3, groups=4)
PARTIAL_K_TILE = make_layer_geometry((1, 7, 160), 2, groups=2)
STEM = make_layer_geometry((1, 9, 11, 3), 3, 4, stride=2)
TOEPLITZ = make_layer_geometry((2, 70, 2), 25, groups=2, padding="VALID")
PARTIAL_TILES = make_layer_geometry((1, 21, 13, 72), (3, 1), 8, padding="VALID")
# The algorithm, the pass, its geometry and dtype, and whether the case runs by default.
CASES = {
    "merged forward": ("hopper_grouped", "forward", MERGED, F16, True),
    "merged input_grad": ("hopper_grouped", "input_grad", MERGED, F32, True),
    "next group forward": ("hopper_grouped", "forward", PARTIAL_K_TILE, BF16, False),
    "next group input_grad": ("hopper_grouped", "input_grad", PARTIAL_K_TILE, BF16, False),
    "stem forward": ("hopper_dense", "forward", STEM, BF16, False),
    "stem input_grad": ("hopper_dense", "input_grad", STEM, F16, False),
    "toeplitz forward": ("hopper_toeplitz", "forward", TOEPLITZ, BF16, True),
    "toeplitz input_grad": ("hopper_toeplitz", "input_grad", TOEPLITZ, F16, False),
    "toeplitz filter_grad": ("hopper_toeplitz", "filter_grad", TOEPLITZ, F16, True),
    "partial tiles filter_grad": ("hopper_dense", "filter_grad", PARTIAL_TILES, BF16, False),
}


def get_corrected_config(name, problem, target, predicate=lambda plan: True):
    """Return the first config of ``name`` that corrects NaNs and whose plan meets ``predicate``."""
    configs = get_ranked_configs(name, problem, target)
    return next(each for each in configs if each.plan.needs_nan_correction and predicate(each.plan))


def check_nonfinite_results(name, problem, config):
    """Interpret ``config`` with scattered non-finite values in lhs, and real zeros in rhs."""
    function = jax.jit(bind_config(name, config, problem, INTERPRETER))
    operands = random_problems.generate_operands(problem)
    rng = np.random.default_rng(0)
    operands.rhs[rng.random(operands.rhs.shape) < 0.1] = 0
    indices = [-1, *rng.choice(operands.lhs.size // 2, 4, replace=False)]
    operands.lhs.flat[indices] = np.inf, np.inf, -np.inf, np.inf, np.nan
    outputs = function(operands)
    for actual, expected in reference.pair_with_expected(problem, operands, outputs):
        tolerance = abs(expected[np.isfinite(expected)]).max() / 100
        np.testing.assert_allclose(reference.widen_dtype(actual), expected, atol=tolerance)
    result = reference.widen_dtype(outputs.result)
    assert np.isnan(result).any() and np.isinf(result).any()


@pytest.mark.kernel
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("case", [make_case(case, is_default=CASES[case][-1]) for case in CASES])
def test_nans_and_infinities_equal_the_reference(case, assert_no_races):
    name, conv_kind, geometry, dtype, _ = CASES[case]
    problem = Problem(conv_kind, geometry, dtype, dtype, has_residual=conv_kind == "forward")
    config = get_corrected_config(name, problem, INTERPRETER)
    if geometry == PARTIAL_K_TILE:
        config = get_corrected_config(
            name, problem, INTERPRETER, lambda plan: plan.reads_next_group
        )
    check_nonfinite_results(name, problem, config)


@pytest.mark.kernel
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_correction_applies_a_fused_activation_gradient(assert_no_races):
    problem = make_training_pass("filter_grad", PARTIAL_TILES, F16)
    config = get_corrected_config(
        "hopper_dense", problem, INTERPRETER, lambda plan: plan.config.is_fused
    )
    check_nonfinite_results("hopper_dense", problem, config)


@pytest.mark.compile
@requires_compiler
@pytest.mark.parametrize(
    ("conv_kind", "geometry", "dtype"),
    [
        make_case(conv_kind, geometry, dtype, is_default=is_default, id=f"{conv_kind} {dtype}")
        for conv_kind, geometry, dtype, is_default in [
            ("forward", make_layer_geometry((8, 28, 28, 256), 3, groups=32), F16, True),
            ("input_grad", make_layer_geometry((8, 28, 28, 168), 3, groups=7), F32, False),
            ("filter_grad", make_layer_geometry((1, 61, 47, 128), 3, groups=2), F16, False),
        ]
    ],
)
def test_correction_is_part_of_the_one_kernel(conv_kind, geometry, dtype):
    problem = make_training_pass(conv_kind, geometry, dtype, "gelu")
    problem = dataclasses.replace(problem, has_residual=conv_kind == "forward")
    config = get_corrected_config("hopper_grouped", problem, H100)
    function = bind_config("hopper_grouped", config, problem, H100)
    (kernel,) = cross_compile.compile_kernels(function, problem.get_operand_types())
    assert_efficient_machine_code(kernel)
