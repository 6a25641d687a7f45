"""Problems, targets and assertions for the tests of the Hopper kernels."""

import dataclasses
import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jconv
from jconv import algorithms, primitive
from jconv.autotuning import random_problems
from jconv.benchmarking import cross_compile, workloads
from jconv.core import shape_inference
from jconv.core.problem import Problem
from jconv.core.target import Target
from pallas_kernels.gpu import device_info
from tests.support import reference

GPU_ALGORITHMS = [
    name for name, algorithm in algorithms.ALGORITHMS.items() if algorithm.kernel_platform == "cuda"
]
H100 = Target("cuda", device_info.DEVICE_KIND, "9.0", process_count=0)
INTERPRETER = Target("cuda", interpret=True)
BF16 = np.dtype(jnp.bfloat16)
F16 = np.dtype(np.float16)
F32 = np.dtype(np.float32)
SUITE = {
    workload.name: workload
    for workload in workloads.read_workloads(workloads.SUITE_PATH, on_cpu=False)
}

# --require-gpu-checks turns this skip into an error.
requires_compiler = pytest.mark.skipif(
    not cross_compile.is_available(), reason="needs the test-cuda extra"
)


def make_case(*values, is_default, id=None):
    """Return a pytest parameter set of `values`, marked `exhaustive` unless `is_default`."""
    marks = () if is_default else pytest.mark.exhaustive
    return pytest.param(*values, marks=marks, id=id)


def make_layer_geometry(
    shape, kernel_size, features=None, stride=1, padding="SAME", dilation=1, groups=1
):
    """Return the geometry for an input of `shape`. By default, `features` is its channel count."""
    rank, in_channels = len(shape) - 2, shape[-1]
    options = shape_inference.check_options(
        (1,) * (rank + 2), stride, padding, dilation, groups, None, None
    )
    filter_shape = (kernel_size,) * rank if isinstance(kernel_size, int) else kernel_size
    weight_shape = *filter_shape, in_channels // groups, features or in_channels
    return shape_inference.infer_shapes(options, shape, weight_shape).geometry


def make_training_passes(geometry, dtype, activation="relu", transposed=False):
    """Return the forward, input and filter gradient problems of `activation(conv(x, w) + b)`.

    In a `transposed` layer, the input gradient has the epilogue.
    """
    make_problem = functools.partial(Problem, geometry=geometry, dtype=dtype, out_dtype=dtype)
    activation = jconv.Activation(activation)
    if transposed:
        return [
            make_problem("forward"),
            make_problem("input_grad", has_bias=True, activation=activation),
            make_problem("filter_grad"),
        ]
    return [
        make_problem("forward", has_bias=True, activation=activation),
        make_problem("input_grad"),
        Problem(
            "filter_grad",
            geometry,
            dtype,
            dtype,
            returns_bias_grad=True,
            returns_preactivation_grad=True,
            activation_grad=activation,
        ),
    ]


def make_training_pass(conv_kind, geometry, dtype, activation="relu", transposed=False):
    """Return the problem of `conv_kind` in a training step of the layer with `geometry`."""
    problems = make_training_passes(geometry, dtype, activation, transposed)
    return next(problem for problem in problems if problem.conv_kind == conv_kind)


def get_ranked_configs(name, problem, target=H100):
    """Return the best config of each family of algorithm `name` for `problem`."""
    return algorithms.ALGORITHMS[name].get_configs(problem, target)


def get_tuned_configs(name, problem, target=H100):
    """Return the configs of algorithm `name` that the autotuner benchmarks for `problem`."""
    config_names = algorithms.ALGORITHMS[name].get_configs_by_name(problem, target)
    configs = get_ranked_configs(name, problem, target)
    return [config for config in configs if str(config) in config_names]


def bind_config(name, config, problem, target):
    """Return the function from the operands of `problem` to its outputs under `config`."""
    return functools.partial(algorithms.ALGORITHMS[name].run, problem, target, config=config)


def lower_for_cuda(function, *args):
    """Return the StableHLO text of `function`. This does not need the CUDA compiler."""
    return jax.jit(function).trace(*args).lower(lowering_platforms=("cuda",)).as_text()


def lower_problem(problem, implementation="pallas"):
    """Return the StableHLO text of `problem` for CUDA."""
    function = functools.partial(primitive.bind_pass, problem, implementation=implementation)
    return lower_for_cuda(function, problem.get_operand_types())


def count_kernel_calls(stablehlo):
    return stablehlo.count("custom_call @mosaic_gpu")


def retarget_config(name, config, problem):
    """Return `config`, which may be for a larger layer on an H100, for interpreting `problem`."""
    from jconv.algorithms.pallas.hopper import gemm_config

    if not isinstance(config, gemm_config.HopperGemmConfig):
        kernel_problem = get_ranked_configs(name, problem, INTERPRETER)[0].problem
        steps_per_block = min(config.config.steps_per_block, 6)
        parameters = config.config._replace(steps_per_block=steps_per_block)
        return dataclasses.replace(config, problem=kernel_problem, config=parameters)
    transform = dataclasses.replace(config.transform, original=problem.geometry)
    launch_config = config.plan.problem.launch_config._replace(sm_count=2, interpret=True)
    kernel_problem = gemm_config.make_gemm_problem(problem, transform, launch_config)
    plan = dataclasses.replace(config.plan, problem=kernel_problem)
    return gemm_config.HopperGemmConfig(problem, transform, plan)


def assert_interpreter_matches_reference(name, config, problem):
    """Interpret `problem` with `config` of algorithm `name`, and compare it with float64."""
    operands = random_problems.generate_operands(problem)
    function = bind_config(name, retarget_config(name, config, problem), problem, INTERPRETER)
    outputs = jax.jit(function)(operands)
    for actual, expected in reference.pair_with_expected(problem, operands, outputs):
        np.testing.assert_allclose(
            reference.widen_dtype(actual), expected, atol=abs(expected).max() / 100
        )


def assert_efficient_machine_code(kernel, is_integer=False):
    """Check the compiled `kernel` for spills, atomics, warnings and its expected instructions."""
    assert kernel.spill_bytes == 0
    assert kernel.shared_bytes <= device_info.SHARED_MEMORY_BYTES_PER_BLOCK
    assert not re.search(r"\b(ATOM\w*|RED|REDG|UTMAREDG)\b", kernel.sass)
    # C7519 only inserts a fence. Others report serialized wgmmas or an ignored setmaxnreg.
    assert set(re.findall(r"\(C\d{4}\)", kernel.log)) <= {"(C7519)"}
    if kernel.name.startswith("gemm"):
        assert ("IGMMA" if is_integer else "HGMMA") in kernel.sass
        assert "UTMALDG" in kernel.sass
    elif kernel.name.startswith("depthwise"):
        assert ("IMAD" if is_integer else "FFMA") in kernel.sass
        assert "UTMALDG" in kernel.sass
        assert kernel.blocks_per_sm >= 2
