"""The Hopper kernels in Pallas's interpreter, which also detects data races."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jconv
from jconv.algorithms.candidate import Candidate
from jconv.autotuning import measurement, random_problems
from jconv.core.problem import CONV_KINDS, Problem
from tests.support import reference
from tests.support.gpu import (
    BF16,
    F32,
    INTERPRETER,
    assert_interpreter_matches_reference,
    bind_config,
    get_ranked_configs,
    get_tuned_configs,
    make_case,
    make_layer_geometry,
    make_training_pass,
)
from tests.support.helpers import assert_trees_close, list_passes, make_normal_arrays, run_lax_conv

pytestmark = [pytest.mark.kernel, pytest.mark.usefixtures("assert_no_races")]

EDGE_CASES = {
    "split first axis": ("hopper_depthwise", make_layer_geometry((1, 33, 2, 8), 3, groups=8)),
    "partial vector": (
        "hopper_depthwise",
        make_layer_geometry((3, 2, 19, 136), 3, stride=2, groups=136),
    ),
    "partial tile": ("hopper_depthwise_padded", make_layer_geometry((1, 3, 17, 8), 5, groups=8)),
    "padded sequence": ("hopper_depthwise_padded", make_layer_geometry((1, 7, 8), 3, groups=8)),
    "one row": ("hopper_depthwise", make_layer_geometry((2, 1, 5, 12), 3, groups=12)),
    "prime length": (
        "hopper_depthwise",
        make_layer_geometry((1, 37, 8), 4, groups=8, padding="CAUSAL"),
    ),
    "contiguous rows": ("hopper_depthwise", make_layer_geometry((1, 2, 17, 256), 3, groups=256)),
    "partial group tile": ("hopper_grouped", make_layer_geometry((1, 5, 20), 3, groups=5)),
    "odd size": ("hopper_dense", make_layer_geometry((1, 5, 3, 48), 3, 8, stride=2)),
    "stem": ("hopper_dense", make_layer_geometry((1, 9, 10, 3), 3, 4, stride=2)),
    "toeplitz": (
        "hopper_toeplitz",
        make_layer_geometry((1, 30, 2), 25, groups=2, padding="CAUSAL"),
    ),
}
DEFAULT_EDGE_CASES = {"prime length", "padded sequence"}  # see also test_gpu_nan_correction.py


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize(
    "case", [make_case(case, is_default=case in DEFAULT_EDGE_CASES) for case in EDGE_CASES]
)
@pytest.mark.parametrize("conv_kind", CONV_KINDS)
def test_nonfinite_values_reach_only_dependent_outputs(conv_kind, case):
    name, geometry = EDGE_CASES[case]
    problem = make_training_pass(conv_kind, geometry, F32)
    problem = dataclasses.replace(problem, has_residual=conv_kind != "filter_grad")
    operands = random_problems.generate_operands(problem)
    operands.lhs.flat[[0, -1]] = -np.inf, np.nan  # where a partial tile reads past the outputs
    config = get_ranked_configs(name, problem, INTERPRETER)[0]
    outputs = jax.jit(bind_config(name, config, problem, INTERPRETER))(operands)
    with np.errstate(invalid="ignore"):
        for actual, expected in reference.pair_with_expected(problem, operands, outputs):
            is_finite = np.isfinite(expected)
            np.testing.assert_array_equal(np.isfinite(actual), is_finite)
            np.testing.assert_allclose(actual[is_finite], expected[is_finite], atol=2e-2)


@pytest.mark.exhaustive
@pytest.mark.parametrize("conv_kind", CONV_KINDS)
def test_stride_that_does_not_divide_the_size(conv_kind):
    problem = Problem(
        conv_kind, make_layer_geometry((128, 57, 57, 96), 3, 144, stride=2), BF16, BF16
    )
    config = get_ranked_configs("hopper_dense", problem)[0]
    small_problem = problem.replace_geometry(batch=2, input_size=(3, 3))
    assert_interpreter_matches_reference("hopper_dense", config, small_problem)


@pytest.mark.parametrize("rank", [make_case(rank, is_default=rank == 0) for rank in range(3)])
@pytest.mark.parametrize("conv_kind", CONV_KINDS)
def test_batch_major_with_several_channel_tiles(conv_kind, rank):
    problem = make_training_pass(
        conv_kind, make_layer_geometry((8, 3, 2, 64), 3, 128, stride=2), BF16
    )
    config = get_tuned_configs("hopper_batch_major", problem, INTERPRETER)[rank]
    assert_interpreter_matches_reference("hopper_batch_major", config, problem)


@pytest.mark.parametrize(
    ("groups", "activation", "name"),
    [
        make_case(8, "silu", "hopper_depthwise", is_default=True),
        make_case(2, "tanh", "hopper_grouped", is_default=False),
        make_case(1, "relu", "hopper_dense", is_default=False),
    ],
)
def test_training_step_runs_a_kernel_in_each_pass(groups, activation, name):
    args = make_normal_arrays((2, 3, 8), (2, 8 // groups, 8), (8,))

    def run_step(run_layer, x, w, b):
        y, pullback = jax.vjp(run_layer, x, w, b)
        return y, pullback(y)

    def run_lax_layer(x, w, b):
        return getattr(jax.nn, activation)(run_lax_conv(x, w, groups=groups) + b[None, None])

    run_jconv_layer = functools.partial(
        jconv.conv, groups=groups, activation=activation, implementation="gpu_interpret"
    )
    run_jconv_step = functools.partial(run_step, run_jconv_layer)
    assert set(list_passes(run_jconv_step, *args)) == {
        (conv_kind, name) for conv_kind in CONV_KINDS
    }
    expected = jax.jit(functools.partial(run_step, run_lax_layer))(*args)
    assert_trees_close(jax.jit(run_jconv_step)(*args), expected, 5e-3)


def test_device_validation_accepts_an_interpreted_kernel():
    problem = make_training_pass("forward", make_layer_geometry((1, 3, 8), 2, groups=8), F32)
    config = get_ranked_configs("hopper_depthwise", problem, INTERPRETER)[0]
    candidate = Candidate("hopper_depthwise", str(config))
    assert measurement.get_mismatch(problem, INTERPRETER, candidate) is None


TRANSFORMATIONS = {
    "eager grad": lambda conv, x, w: jax.grad(lambda w: conv(x, w).sum())(w),
    "jvp": lambda conv, x, w: jax.jvp(conv, (x, w), (x, w)),
    "vmap": lambda conv, x, w: jax.vmap(conv, (None, 0))(x, jnp.stack([w, -w])),
    "scan": lambda conv, x, w: jax.lax.scan(lambda x, _: (conv(x, w), None), x, length=2)[0],
}


@pytest.mark.parametrize(
    "name", [make_case(name, is_default=name == "vmap") for name in TRANSFORMATIONS]
)
def test_transformed_kernel_matches_lax(name):
    args = make_normal_arrays((1, 2, 8), (2, 1, 8))
    jconv_conv = functools.partial(jconv.conv, groups=8, implementation="gpu_interpret")
    actual = TRANSFORMATIONS[name](jconv_conv, *args)
    assert_trees_close(
        actual, TRANSFORMATIONS[name](functools.partial(run_lax_conv, groups=8), *args)
    )
