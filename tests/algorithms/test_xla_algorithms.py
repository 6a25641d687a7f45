"""Code paths of the fft, matmul and shifts algorithms that the conformance problems miss."""

import functools

import jax
import numpy as np
import pytest

import jconv
from jconv.algorithms.xla import fft, shift_add
from jconv.autotuning import random_problems
from jconv.core.problem import CONV_KINDS, Problem
from jconv.core.target import Target
from tests.support import reference
from tests.support.helpers import (
    check_passes,
    list_primitives,
    make_geometry,
    make_normal_arrays,
    run_lax_conv,
)


def insert_corner_nans(x, w, dy):
    x.flat[[0, -1]] = np.nan
    return x, w, dy


@pytest.mark.parametrize(
    "geometry",
    [
        make_geometry((1, 3001, 2), (40, 1, 2), padding="CAUSAL", groups=2),
        make_geometry((1, 900, 3), (17, 3, 2), stride=3, dilation=2),
        make_geometry((2, 6, 7, 4), (9, 9, 1, 4), groups=4),
    ],
)
def test_fft_with_overlap_save_or_a_filter_larger_than_the_input(monkeypatch, geometry):
    monkeypatch.setattr(fft, "_BLOCK_BYTES", 1024)
    check_passes(geometry, "fft")


@pytest.mark.parametrize(
    ("implementation", "x_shape", "w_shape"),
    [
        ("fft", (2, 600, 8), (64, 1, 8)),
        ("fft", (2, 30, 30, 8), (9, 9, 1, 8)),
        ("winograd", (2, 14, 14, 32), (3, 3, 32, 16)),
        ("winograd", (2, 50, 32), (5, 32, 16)),
    ],
)
def test_a_filter_that_cancels_a_large_mean_is_as_accurate_as_lax(implementation, x_shape, w_shape):
    x, w = make_normal_arrays(x_shape, w_shape)
    x, w = x + 1000, w - w.mean(tuple(range(w.ndim - 2)))
    options = {"groups": x.shape[-1] // w.shape[-2]}
    expected = reference.compute_forward(x, w, pads=0, **options)
    actual = jconv.conv(x, w, padding="VALID", implementation=implementation, **options)
    baseline = run_lax_conv(x, w, padding="VALID", **options)
    assert np.linalg.norm(actual - expected) <= 2 * np.linalg.norm(baseline - expected)


@pytest.mark.parametrize("groups", [1, 3])
def test_matmul_matches_the_reference_in_three_dimensions(groups):
    options = {"stride": (1, 1, 2), "dilation": (2, 1, 1), "groups": groups}
    geometry = make_geometry(
        (2, 6, 5, 7, 6), (2, 2, 3, 6 // groups, 9), padding=((1, -1), (0, 2), 1), **options
    )
    check_passes(geometry, "matmul", insert_corner_nans)


@pytest.mark.parametrize("conv_kind", CONV_KINDS)
@pytest.mark.parametrize("padding", ["CAUSAL", ((5, -2),)])
def test_shifts_loops_over_the_taps_of_a_long_segmented_kernel(monkeypatch, conv_kind, padding):
    monkeypatch.setattr(shift_add, "MAX_UNROLLED_TAPS", 3)
    geometry = make_geometry((2, 30, 3), (7, 1, 3), padding=padding, dilation=2, groups=3)
    problem = Problem(conv_kind, geometry, np.dtype("f4"), np.dtype("f4"), is_segmented=True)
    operands = random_problems.generate_operands(problem)
    run = functools.partial(shift_add.run_shift_add, problem, Target("cpu"))
    assert "scan" in list_primitives(run, operands)
    outputs = jax.jit(run)(operands)
    for actual, expected in reference.pair_with_expected(problem, operands, outputs):
        reference.assert_close(actual, expected)
