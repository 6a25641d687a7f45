"""Cases in which the fuzzer has found a bug, and a smoke test of the fuzzer."""

import numpy as np
import pytest

import jconv
from jconv.core.problem import Problem
from tests.support import fuzz
from tests.support.fuzz import FuzzCase
from tests.support.helpers import make_geometry


def make_problem(conv_kind, dtype, geometry, **epilogue):
    return Problem(conv_kind, geometry, np.dtype(dtype), np.dtype(dtype), **epilogue)


CASES = {
    "infinity in float64 groups": FuzzCase(
        make_problem(
            "input_grad",
            "float64",
            make_geometry((1, 4, 7, 9), (2, 3, 3, 3), (3, 9), ((0, 0), (-1, -2)), (3, 1), groups=3),
        ),
        lhs_overrides=((1, -np.inf), (2, -np.inf)),
    ),
    "NaN in a float64 grouped filter gradient": FuzzCase(
        make_problem(
            "filter_grad",
            "float64",
            make_geometry((1, 1, 17), (7, 1, 34), groups=17),
            returns_bias_grad=True,
        ),
        lhs_overrides=((4, np.nan), (16, np.nan)),
    ),
    "every tap in the padding": FuzzCase(
        make_problem(
            "forward",
            "float32",
            make_geometry((3, 1, 1, 3), (4, 4, 1, 12), 1, ((2, 2), (5, 5)), (1, 3), groups=3),
        ),
        lhs_mean=20,
        enable_x64=True,
    ),
    "every tap of a filter gradient in the padding": FuzzCase(
        make_problem(
            "filter_grad",
            "float32",
            make_geometry(
                (2, 1, 1, 17), (4, 3, 1, 17), (3, 1), ((8, 1), (1, 5)), (2, 1), groups=17
            ),
            returns_bias_grad=True,
        ),
        lhs_mean=20,
    ),
    "an axis that XLA mistakes for a group": FuzzCase(
        make_problem(
            "input_grad",
            "float64",
            make_geometry((3, 12, 33, 8), (2, 11, 1, 8), 2, ((1, 1), (0, 0)), (1, 3), groups=8),
        ),
        lhs_mean=20,
        jax_mode="internal_checks",
    ),
    "an int32 sum with x64 and strict promotion": FuzzCase(
        make_problem(
            "filter_grad",
            "int32",
            make_geometry((1, 5, 4, 3), (5, 4, 1, 9), (9, 1), "VALID", groups=3),
        ),
        jax_mode="strict_dtype_promotion",
        enable_x64=True,
    ),
    "six of seven taps in the padding": FuzzCase(
        make_problem("forward", "float32", make_geometry((2, 1, 5), (7, 5, 1)), has_bias=True),
        lhs_mean=20,
        jax_mode="strict_dtype_promotion",
    ),
    "four of five dilated taps in the padding": FuzzCase(
        make_problem(
            "forward",
            "float32",
            make_geometry((1, 2, 15), (5, 5, 3), 2, ((6, 6),), 3, groups=3),
            activation=jconv.Activation("relu"),
        )
    ),
}


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_regression_cases_match_the_reference(case):
    assert {"lax", "matmul"} <= set(fuzz.check_case(case))


@pytest.mark.parametrize("seed", range(2))
def test_the_fuzzer_checks_cpu_algorithms(seed):
    assert "lax" in fuzz.check_case(fuzz.generate_case(seed))


@pytest.mark.kernel
@pytest.mark.parametrize(
    "name", [pytest.param("hopper_depthwise", marks=pytest.mark.exhaustive), "tpu_grouped"]
)
def test_the_fuzzer_checks_an_interpreted_kernel(name):
    assert fuzz.check_case(fuzz.generate_case(0, name), name) == [name]
