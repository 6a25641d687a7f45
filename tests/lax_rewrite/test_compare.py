"""``compare``: what it measures, and that it leaves its arguments unchanged."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jconv
from jconv.api.compare import _compute_differences
from jconv.dispatch.report import record_selections
from tests.support.helpers import make_normal_arrays, run_lax_conv

X, W = map(jnp.asarray, make_normal_arrays((2, 6, 6, 4), (4, 4, 4, 4)))


def test_report_has_times_and_the_difference_of_the_results():
    report = jconv.compare(run_lax_conv, X, W, padding="VALID", implementation="fft")
    actual = jconv.accelerate(run_lax_conv, implementation="fft")(X, W, padding="VALID")
    expected = run_lax_conv(X, W, padding="VALID")
    difference = float(abs(actual - expected).max())
    assert report.max_difference == pytest.approx(difference) and difference > 0
    assert report.max_relative_difference == pytest.approx(difference / float(abs(expected).max()))
    assert 0 < report.jax_seconds < report.jax_compile_seconds
    assert 0 < report.jconv_seconds < report.jconv_compile_seconds
    assert f"Speedup: {report.jax_seconds / report.jconv_seconds:.2f}x" in str(report)


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["plain", "jitted"])
def test_baseline_of_accelerated_function_is_stock_jax(wrap):
    accelerated = jconv.accelerate(wrap(lambda x, w: run_lax_conv(x, w)), implementation="fft")
    with record_selections() as choices:
        jconv.compare(accelerated, X, W, implementation="matmul")
    assert {choice.algorithm for choice in choices} == {"matmul"}


def test_donated_arguments_and_references_are_unchanged():
    @functools.partial(
        jax.jit, donate_argnums=0, compiler_options={"xla_embed_ir_in_executable": True}
    )
    def step(x, total, key, unused):
        total[...] += 1
        return x + 1, jax.random.split(key)

    x, total = jnp.zeros(3), jax.new_ref(jnp.zeros(()))
    assert jconv.compare(step, x, total, jax.random.key(0), np.ones(2)).max_difference == 0
    assert x.tolist() == [0] * 3 and total[...] == 0


def update(total, x):
    total[...] += run_lax_conv(x, W)


@pytest.mark.parametrize("binding", ["argument", "partial", "cached_partial"])
def test_model_updates_are_compared_but_not_applied(binding):
    total, modes = nnx.Variable(jnp.zeros_like(X)), {"graph": True, "graph_updates": True}
    args = {
        "argument": (update, total),
        "partial": (functools.partial(update, total),),
        "cached_partial": (nnx.cached_partial(nnx.jit(update, **modes), total, **modes),),
    }[binding]
    assert 0 < jconv.compare(*args, X, implementation="fft").max_relative_difference < 1e-5
    assert not total[...].any()


@pytest.mark.parametrize(
    ("actual", "expected", "differences"),
    [
        ([np.nan, np.inf, 3], [np.nan, np.inf, 4], (1, 0.25)),
        ([np.nan, 1], [0, 1], (math.inf, math.inf)),
        ([1], [0], (1, math.inf)),
        ([], [], (0, 0)),
    ],
)
def test_differences_of_special_values(actual, expected, differences):
    assert _compute_differences([jnp.array(actual)], [jnp.array(expected)]) == differences
