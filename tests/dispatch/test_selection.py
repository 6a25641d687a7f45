"""The default algorithms, and selection as a pure function of cached results."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jconv
from jconv.algorithms.candidate import Candidate
from jconv.autotuning import cache, worker
from jconv.autotuning.autotuner import CachedResults
from jconv.autotuning.cache import BenchmarkResult
from jconv.core.backward import BackwardProblem, Gradients, SavedValues
from jconv.core.geometry import Geometry
from jconv.core.problem import CONV_KINDS, Problem
from jconv.core.target import Target
from jconv.dispatch import report, selection
from tests.support.helpers import assert_trees_close, list_passes, make_normal_arrays, run_lax_conv

CPU = Target("cpu", "cpu")
FLOAT32 = np.dtype(np.float32)
PROBLEM = Problem(
    "forward", Geometry(2, (6,), 4, 4, (3,), (1,), (1,), ((1, 1),), 1), FLOAT32, FLOAT32
)


def make_abstract_arrays(*shapes, dtype=jnp.float32):
    return [jax.ShapeDtypeStruct(shape, dtype) for shape in shapes]


def make_training_step(layer, **options):
    def run_step(x, w):
        y, vjp = jax.vjp(lambda x, w: layer(x, w, **options), x, w)
        return y, vjp(y)

    return run_step


def list_lowered_convolutions(function, platform, *args):
    text = jax.jit(function).trace(*args).lower(lowering_platforms=(platform,)).as_text()
    lines = [line for line in text.splitlines() if "stablehlo.convolution" in line]
    return sorted(line.split(")", 1)[1] for line in lines)


@pytest.mark.parametrize(
    ("x", "w", "options", "default", "with_fast_math", "in_export"),
    [
        ((4, 24, 24, 96), (3, 3, 96, 96), {}, "direct", "winograd", "lax"),
        ((1, 16, 32, 32, 32), (3, 3, 3, 32, 32), {}, "direct", "winograd", "lax"),
        ((4, 32, 32, 128), (5, 5, 128, 128), {}, "direct", "winograd", "lax"),
        ((1, 65536, 1), (16384, 1, 1), {}, "direct", "fft", "lax"),
        ((4, 24, 24, 96), (5, 5, 1, 96), {"groups": 96}, "depthwise", "depthwise", "shifts"),
        ((4, 32, 32, 64), (3, 3, 4, 64), {"groups": 16}, "direct", "direct", "matmul"),
        ((4, 24, 24, 96), (1, 1, 96, 40), {}, "direct", "direct", "matmul"),
    ],
)
def test_default_algorithms(x, w, options, default, with_fast_math, in_export):
    args = make_abstract_arrays(x, w)
    step = make_training_step(jconv.conv, **options)
    fast_math_step = make_training_step(jconv.conv, **options, fast_math=True)
    assert dict(list_passes(step, *args)) == dict.fromkeys(CONV_KINDS, default)
    assert dict(list_passes(fast_math_step, *args)) == dict.fromkeys(CONV_KINDS, with_fast_math)
    with report.record_selections() as selections:
        jax.export.export(jax.jit(step))(*args)
    assert [each.algorithm for each in selections] == [in_export] * len(CONV_KINDS)


def test_exported_transposed_layer_does_not_multiply_inserted_zeros():
    layer = jax.jit(lambda x, w: jconv.conv_transpose(x, w, stride=128))
    with report.record_selections() as selections:
        jax.export.export(layer)(*make_abstract_arrays((1, 64, 256), (512, 1, 256)))
    assert [each.algorithm for each in selections] == ["matmul"]


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
@pytest.mark.parametrize("groups", [1, 4, 96])
def test_accelerator_default_lowers_to_the_convolutions_of_lax(platform, groups):
    args = make_abstract_arrays((4, 24, 24, 96), (3, 3, 96 // groups, 96), dtype=jnp.bfloat16)
    actual, expected = (
        list_lowered_convolutions(
            make_training_step(layer, groups=groups, stride=2), platform, *args
        )
        for layer in (jconv.conv, run_lax_conv)
    )
    assert len(actual) == 3
    assert actual == expected


def test_one_traced_function_is_selected_separately_for_each_platform():
    traced = jax.jit(jconv.conv).trace(*make_abstract_arrays((2, 6, 4), (3, 4, 4)))
    cpu, cuda = (traced.lower(lowering_platforms=(name,)).as_text() for name in ("cpu", "cuda"))
    assert "@jconv_direct" in cpu and "@jconv_direct" not in cuda


def test_selection_depends_only_on_its_arguments(install_fake_kernels, monkeypatch):
    install_fake_kernels("correct")
    monkeypatch.setattr(worker, "run_in_worker", lambda *_: pytest.fail("the worker was called"))
    monkeypatch.setattr(cache, "_read_file", lambda *_: pytest.fail("the cache was read"))
    timings = {Candidate("correct"): BenchmarkResult(0.5, 1.0)}
    cases = [
        (None, "lax"),
        (CachedResults({"correct": True}), "lax"),
        (CachedResults({}, timings), "lax"),
        (CachedResults({"correct": False}, timings), "lax"),
        (CachedResults({"correct": True}, timings), "correct"),
    ]
    with report.record_selections() as selections:
        for cached, expected in cases:
            assert selection.select_algorithm(PROBLEM, CPU, None, cached).algorithm == expected
    assert selections == []


@pytest.mark.parametrize(
    ("implementations", "is_fused"),
    [
        (("fused_backward", "fused_backward"), True),
        (("fused_backward", "matmul"), False),
        (("matmul", "matmul"), False),
    ],
)
def test_backward_is_fused_only_if_every_pass_selects_the_kernel(
    install_fake_kernels, implementations, is_fused
):
    install_fake_kernels("fused_backward")
    problem = BackwardProblem(PROBLEM, None, Gradients(True, True, False, False))
    selections = [
        selection.select_algorithm(each, CPU, implementation)
        for each, implementation in zip(problem.list_passes(), implementations, strict=True)
    ]
    run_backward = selection.make_fused_backward(problem, selections)
    assert (run_backward is not None) == is_fused
    if run_backward:
        x, w, output_grad = make_normal_arrays((2, 6, 4), (3, 4, 4), (2, 6, 4))
        gradients = jax.jit(run_backward)(SavedValues(x, w), output_grad)
        assert_trees_close(gradients[:2], jax.vjp(run_lax_conv, x, w)[1](output_grad))


@pytest.mark.parametrize(("length", "expected"), [(8, "lax"), (256, "direct")])
def test_few_positions_do_not_repay_packing_large_weights(length, expected):
    x, w = make_abstract_arrays((1, length, 512), (3, 512, 512))
    assert jconv.explain(jconv.conv, x, w)[0].algorithm == expected
