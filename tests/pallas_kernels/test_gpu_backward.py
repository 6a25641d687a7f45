"""The depthwise kernel that computes all the gradients of a layer at once."""

import dataclasses
import functools

import jax
import numpy as np
import pytest

import jconv
from jconv.algorithms.pallas.hopper import depthwise
from jconv.autotuning import random_problems
from jconv.benchmarking import cross_compile
from jconv.core.backward import BackwardProblem, Gradients, SavedValues
from jconv.core.problem import Problem
from jconv.primitive.backward import bind_backward
from tests.support import reference
from tests.support.gpu import (
    BF16,
    F16,
    F32,
    H100,
    INTERPRETER,
    SUITE,
    assert_efficient_machine_code,
    count_kernel_calls,
    lower_for_cuda,
    make_case,
    make_layer_geometry,
    requires_compiler,
)

PARAMETERS = Gradients(input=True, weights=True, bias=True, residual=False)


def make_depthwise_geometry(shape, kernel_size, **options):
    return make_layer_geometry(shape, kernel_size, groups=shape[-1], **options)


def make_backward(geometry, dtype, activation, required=PARAMETERS, is_segmented=False):
    layer = Problem("forward", geometry, dtype, dtype, is_segmented=is_segmented)
    return BackwardProblem(layer, activation and jconv.Activation(activation), required)


def generate_inputs(problem):
    """Return random saved values and an output gradient for the backward ``problem``."""
    layer = problem.layer
    operands = random_problems.generate_operands(layer)
    y_type = layer.get_output_types().result
    _, activation_residual, dy = random_problems.generate_arrays([y_type] * 3)
    saved = SavedValues(operands.lhs, operands.rhs, activation_residual, operands.first_valid_tap)
    return problem.select_saved_values(saved), dy


def assert_matches_reference(problem, saved, dy, gradients):
    gradient = reference.widen_dtype(dy)
    if problem.activation:
        gradient *= reference.compute_derivative(problem.activation.name, saved.activation_residual)
    linear = dataclasses.replace(problem, activation=None)
    with np.errstate(invalid="ignore"):
        expected = linear.run_separately(reference.compute_outputs, saved, gradient)

    def assert_close(actual, expected):
        scale = abs(expected[np.isfinite(expected)]).max()
        tolerance = scale * reference.TOLERANCE[problem.layer.dtype.name]
        np.testing.assert_allclose(reference.widen_dtype(actual), expected, atol=tolerance)

    jax.tree.map(assert_close, gradients, expected)


# The problem, and the tile and the steps of each thread block.
CASES = {
    "several bands": (make_backward(make_depthwise_geometry((1, 21, 8), 4), F32, "silu"), (2,), 6),
    "partial tiles": (
        make_backward(make_depthwise_geometry((3, 3, 5, 12), (3, 2)), BF16, "relu"),
        (2, 2),
        1,
    ),
    "strided": (
        make_backward(make_depthwise_geometry((1, 5, 7, 8), 3, stride=2), F32, "tanh"),
        (1, 2),
        2,
    ),
    "segmented": (
        make_backward(
            make_depthwise_geometry((2, 9, 8), 3, padding="CAUSAL"), F32, "silu", is_segmented=True
        ),
        (4,),
        2,
    ),
    "full padding": (
        make_backward(
            make_depthwise_geometry((1, 3, 4, 8), 2, padding="FULL", dilation=2),
            F16,
            None,
            PARAMETERS._replace(residual=True),
        ),
        (2, 2),
        1,
    ),
    "cropped": (
        make_backward(
            make_depthwise_geometry((2, 13, 8), 2, stride=3, padding=[(0, -2)]), F32, None
        ),
        (2,),
        2,
    ),
    "three axes": (
        make_backward(make_depthwise_geometry((1, 2, 3, 3, 8), 2), F32, "gelu"),
        (1, 2, 2),
        2,
    ),
}
DEFAULT_CASES = {"several bands", "strided", "segmented"}


@pytest.mark.kernel
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize(
    "case", [make_case(case, is_default=case in DEFAULT_CASES) for case in CASES]
)
def test_gradients_match_the_reference(case, assert_no_races):
    problem, y_tile_shape, steps_per_block = CASES[case]
    plan, *_ = depthwise.get_backward_plans(problem, INTERPRETER)
    config = plan.config._replace(y_tile_shape=y_tile_shape, steps_per_block=steps_per_block)
    plan = dataclasses.replace(plan, config=config)
    assert plan.is_feasible
    saved, dy = generate_inputs(problem)
    saved.input.flat[[0, -1]] = np.inf, np.nan  # where some taps reach outside dy
    gradients = jax.jit(functools.partial(depthwise.run_backward_kernel, problem, plan))(saved, dy)
    assert_matches_reference(problem, saved, dy, gradients)


SMALL = make_depthwise_geometry((1, 3, 8), 2)
SEPARATE_CASES = {
    "residual": make_backward(SMALL, F32, "relu", PARAMETERS._replace(residual=True)),
    "outputs of only padding": make_backward(
        make_depthwise_geometry((1, 3, 8), 2, padding=[(3, 0)]), F32, "relu"
    ),
}


@pytest.mark.kernel
@pytest.mark.parametrize("problem", SEPARATE_CASES.values(), ids=SEPARATE_CASES)
def test_unsupported_backward_pass_runs_two_kernels(problem, assert_no_races):
    saved, dy = generate_inputs(problem)
    assert not depthwise.DEPTHWISE.has_backward_kernel(problem, H100)
    assert (
        count_kernel_calls(
            lower_for_cuda(functools.partial(bind_backward, problem, "hopper_depthwise"), saved, dy)
        )
        == 2
    )
    gradients = jax.jit(functools.partial(bind_backward, problem, "gpu_interpret"))(saved, dy)
    assert_matches_reference(problem, saved, dy, gradients)


@pytest.mark.compile
@requires_compiler
@pytest.mark.parametrize(
    ("workload", "dtype", "activation"),
    [
        make_case(name, dtype, activation, is_default=(name, dtype) == ("mobilenet_dw3", BF16))
        for name, workload in SUITE.items()
        if workload.family == "depthwise" and name != "convnext_dw7"
        for dtype, activation in [(BF16, "silu"), (F32, "gelu")]
    ],
)
def test_backward_pass_compiles_to_one_kernel(workload, dtype, activation):
    problem = make_backward(SUITE[workload].geometry, dtype, activation)
    types, y_type = problem.layer.get_operand_types(), problem.layer.get_output_types().result
    run_backward = functools.partial(depthwise.DEPTHWISE.run_backward, problem, H100)
    saved = SavedValues(types.lhs, types.rhs, y_type)
    (kernel,) = cross_compile.compile_kernels(run_backward, saved, y_type)
    assert kernel.name == "depthwise_backward"
    assert_efficient_machine_code(kernel)
