"""The generated CPU kernels: memory safety, other processors, plans and fused operations."""

import dataclasses
import functools
import math
import random
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jconv
from jconv import algorithms
from jconv.algorithms.cpu import adapter
from jconv.benchmarking import workloads
from jconv.core import activations
from jconv.core.backward import BackwardProblem, Gradients
from jconv.core.operands import Operands
from jconv.core.problem import Problem
from jconv.core.target import Target
from jconv.cpu_kernels import machine as machines
from jconv.cpu_kernels import partition
from jconv.cpu_kernels.codegen.kernel import format_module
from jconv.cpu_kernels.direct import generator as direct
from jconv.cpu_kernels.direct.plan import plan_stages
from jconv.cpu_kernels.layouts import VectorAxis
from jconv.cpu_kernels.runtime import compiler, registry
from jconv.cpu_kernels.winograd import generator as winograd
from tests.support import fuzz_cpu_kernels, guard_pages, reference
from tests.support.helpers import (
    assert_trees_close,
    check_passes,
    make_case,
    make_geometry,
    make_normal_arrays,
    run_lax_conv,
)

FLOAT32 = np.dtype(np.float32)
SUITE = workloads.read_workloads(workloads.SUITE_PATH, on_cpu=True)


def describe_step(geometry, dtype=FLOAT32, activation="relu"):
    """The kernel problems of a layer's forward pass and of its backward pass."""
    product, activation = Problem("forward", geometry, dtype, dtype), jconv.Activation(activation)
    forward = dataclasses.replace(product, has_bias=True, activation=activation)
    backward = BackwardProblem(product, activation, Gradients(True, True, True, False))
    return adapter.describe_pass(forward), adapter.describe_backward(backward)


@pytest.mark.parametrize(
    "first_seed", [make_case(seed, is_default=seed == 0) for seed in range(0, 240, 60)]
)
def test_random_problems_between_guard_pages(first_seed):
    checked = {fuzz_cpu_kernels.check_seed(seed) for seed in range(first_seed, first_seed + 60)}
    assert {name for name, _ in checked} == {"direct", "winograd"}
    assert {vector_bytes for _, vector_bytes in checked} == {16, 32, 64}


@pytest.mark.parametrize(
    ("machine", "multiply_add"),
    [
        (machines.AVX2, r"vfmadd\w+ps\s.*%ymm"),
        (machines.AVX512, r"vfmadd\w+ps\s.*%zmm"),
        (machines.NEON, r"fmla\s+v\d+\.4s"),
    ],
    ids=["AVX2", "AVX-512", "NEON"],
)
@pytest.mark.parametrize(
    ("generator", "geometry", "dtype", "activation"),
    [
        (direct, make_geometry((2, 13, 13, 50), (3, 3, 50, 70), stride=2), "bfloat16", "gelu"),
        (direct, make_geometry((2, 13, 13, 72), (3, 3, 3, 48), groups=24), "float16", "silu"),
        (direct, make_geometry((2, 67, 67, 3), (5, 5, 3, 1)), "float32", "elu"),
        (winograd, make_geometry((2, 13, 13, 80), (3, 3, 80, 40)), "float32", "relu"),
    ],
    ids=["dense", "grouped", "few channels", "winograd"],
)
def test_cross_compilation(machine, multiply_add, generator, geometry, dtype, activation):
    for problem in describe_step(geometry, np.dtype(dtype), activation):
        source = format_module(generator.generate_kernel(problem, machine))
        assembly = compiler.compile_assembly(source, machine)
        assert re.search(multiply_add, assembly)
        callees = re.findall(r"^\s*(?:callq|bl)\s+(\S+)", assembly, re.MULTILINE)
        assert all(callee.startswith("stage") for callee in callees)  # no runtime library


def test_offsets_past_two_to_the_31(monkeypatch):
    """The input is mostly pages that are never touched."""
    geometry = make_geometry((5, 1 << 20, 512), (1, 512, 2), stride=4096, padding="VALID")
    x, (w,) = (
        np.zeros(geometry.get_shape("x"), jnp.bfloat16),
        make_normal_arrays(geometry.get_shape("w")),
    )
    x[:, ::4096] = make_normal_arrays((5, 256, 512))[0]
    assert x[:4].size >= 2**31

    def call_kernel(kernel, types, operands, flop_count):
        output = np.zeros(*types["output"][:2])
        guard_pages.run_tasks(kernel, [*operands.values(), output], random.Random(0))
        return {"output": output}

    monkeypatch.setattr(adapter, "call_kernel", call_kernel)
    problem, w = Problem("forward", geometry, x.dtype, FLOAT32), w.astype(x.dtype)
    y = algorithms.ALGORITHMS["direct"].run(problem, Target("cpu"), Operands(x, w)).result
    reference.assert_close(y, reference.compute_forward(x[:, ::4096], w))


@pytest.mark.parametrize("vector_axis", VectorAxis)
def test_each_vector_axis_is_chosen_and_right(vector_axis):
    geometry = {
        VectorAxis.CHANNELS: make_geometry((2, 7, 11, 32), (3, 3, 32, 48), stride=2),
        VectorAxis.GROUPS: make_geometry((2, 7, 11, 32), (3, 3, 1, 32), groups=32),
        VectorAxis.POSITIONS: make_geometry((2, 7, 131, 1), (5, 5, 1, 1)),
    }[vector_axis]
    (plan,) = plan_stages(describe_step(geometry)[1], registry.get_host_machine())
    assert plan.image_pass.vector_axis is plan.filter_pass.vector_axis is vector_axis
    check_passes(geometry, "direct")


@pytest.mark.parametrize("workload", SUITE, ids=lambda workload: workload.name)
def test_batch_one_is_divided_among_many_threads(workload):
    geometry = dataclasses.replace(workload.geometry, batch=1)
    for problem in describe_step(geometry):
        single = plan_stages(problem, dataclasses.replace(machines.AVX2, thread_count=1))
        machine = dataclasses.replace(machines.AVX2, thread_count=64)
        # Each task should have at least about 100 microseconds of work.
        expected = min(32, min(plan.partition.cycles for plan in single) // 300_000)
        assert min(plan.partition.task_count for plan in plan_stages(problem, machine)) >= expected
        workspace_bytes = 4 * direct.generate_kernel(problem, machine).workspace_size
        assert workspace_bytes <= 1.01 * partition.MAX_PARTIAL_SUM_BYTES


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("name", activations.NAMES)
def test_fused_activations_match_jax(name, dtype):
    magnitudes = np.concatenate([[0, 1, 3, 6, 1e30], np.geomspace(1e-20, 800, 500)])
    z = np.concatenate([magnitudes, -magnitudes, [np.nan, np.inf]]).astype(dtype)[None, :, None]
    activation, one = jconv.Activation(name), np.ones((1, 1, 1), dtype)

    def run(function):
        y, pull_back = jax.vjp(function, z)
        return y, pull_back(jnp.ones_like(y))[0][:, :-2]

    with jax.enable_x64(dtype == "float64"):
        actual = run(lambda z: jconv.conv(z, one, activation=name, implementation="direct"))
        expected = run(lambda z: jconv.conv(z, one, activation=activation, implementation="lax"))
    tolerance = 40 * np.finfo(dtype).eps
    np.testing.assert_allclose(
        actual[0], expected[0], tolerance, tolerance * (name == "gelu") + 1e-30
    )
    np.testing.assert_allclose(actual[1], expected[1], tolerance, 3 * tolerance)


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_narrow_results_round_to_nearest_even(dtype):
    x = np.arange(1 << 16, dtype=np.uint16).view(dtype).reshape(1, -1, 1)
    is_normal = np.abs(x.astype(np.float32)) > 1e-30  # XLA flushes float32's subnormal numbers
    y = jconv.conv(x, np.full((1, 1, 1), 1.5, dtype), implementation="direct")
    with np.errstate(all="ignore"):
        expected = (x.astype(np.float32) * np.float32(1.5)).astype(dtype)
    np.testing.assert_array_equal(np.float32(y)[is_normal], np.float32(expected)[is_normal])
    assert np.isnan(np.float32(y)[np.isnan(np.float32(x))]).all()


def test_long_sums_of_positive_terms_are_accurate():
    x = np.abs(make_normal_arrays((1, 1 << 20, 1))[0])
    as_forward = jconv.conv(x, x[0, :, None], padding="VALID")
    for result in (as_forward, jconv.conv_filter_grad(x, x, (1, 1, 1))):
        assert math.isclose(result.item(), np.sum(reference.widen_dtype(x) ** 2), rel_tol=1e-5)


def compile_step(function, *args, gradient_indices=(0, 1, 2)):
    def step(*args):
        y, pull_back = jax.vjp(function, *args)
        gradients = pull_back(y)
        return y, [gradients[index] for index in gradient_indices]

    return jax.jit(step).lower(*args).compile()


@pytest.mark.parametrize("activation", ["relu", "gelu"])
@pytest.mark.parametrize("function", [jconv.conv, jconv.conv_transpose])
@pytest.mark.parametrize("layout", ["NHWC", "NCHW"])
def test_training_step_is_two_kernels_and_nothing_else(layout, function, activation):
    shapes = [(2, 9, 9, 6), (3, 3, 6, 6)] if layout == "NHWC" else [(2, 6, 9, 9), (6, 6, 3, 3)]
    args = make_normal_arrays(*shapes, (6,))
    options = {"stride": 2, "activation": activation, "layout": layout}
    step = compile_step(functools.partial(function, **options), *args)
    assert step.as_text().count('custom_call_target="jconv_direct_') == 2
    assert not re.search(r" (fusion|copy|transpose|reduce)\(", step.as_text())
    baseline = compile_step(functools.partial(function, **options, implementation="lax"), *args)
    assert_trees_close(step(*args), baseline(*args))


@pytest.mark.parametrize("gradient_indices", [(0,), (1,), (0, 2), (1, 2), (0, 1, 2, 3)])
def test_backward_kernel_computes_only_used_gradients(gradient_indices, monkeypatch):
    problems, describe_backward = [], adapter.describe_backward

    def record_problem(problem):
        problems.append(describe_backward(problem))
        return problems[-1]

    def run_layer(x, w, bias, residual):
        return jconv.conv(x, w, bias, residual=residual, activation="tanh")

    def run_baseline(x, w, bias, residual):
        return jnp.tanh(run_lax_conv(x, w) + bias[None, None] + residual)

    monkeypatch.setattr(adapter, "describe_backward", record_problem)
    args = make_normal_arrays((2, 5, 3), (3, 3, 4), (4,), (2, 5, 4))
    actual, expected = (
        compile_step(function, *args, gradient_indices=gradient_indices)(*args)
        for function in (run_layer, run_baseline)
    )
    assert_trees_close(actual, expected)
    (problem,) = problems
    assert bool(problem.output_image) == (0 in gradient_indices)
    assert problem.returns_filter_grad == (1 in gradient_indices)
