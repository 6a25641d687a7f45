"""The configs that the suite's layers get on an H100: interpreted, and compiled."""

import itertools

import pytest

from jconv.benchmarking import cross_compile
from jconv.core.problem import CONV_KINDS
from jconv.dispatch import selection
from tests.support.gpu import (
    BF16,
    F16,
    F32,
    H100,
    SUITE,
    assert_efficient_machine_code,
    assert_interpreter_matches_reference,
    bind_config,
    get_tuned_configs,
    make_case,
    make_training_pass,
    requires_compiler,
)


def make_suite_cases(default_passes):
    """Return the cases of every workload and pass: two dtypes, and the configs after the first.

    Only the first bfloat16 config of the `(workload, conv_kind)` in `default_passes` is a default.
    Configs are chosen when the test runs, so that collection does not rank them.
    """
    assert set(default_passes) <= set(itertools.product(SUITE, CONV_KINDS))
    cases = []
    for (index, workload), conv_kind in itertools.product(enumerate(SUITE), CONV_KINDS):
        variants = {
            "first": (BF16, slice(1)),
            "other configs": (BF16, slice(1, None)),
            "other dtype": (F16 if index % 2 else F32, slice(1)),
        }
        for variant, (dtype, config_slice) in variants.items():
            is_default = variant == "first" and (workload, conv_kind) in default_passes
            case = workload, conv_kind, dtype, config_slice
            cases.append(
                make_case(case, is_default=is_default, id=f"{workload} {conv_kind} {variant}")
            )
    return cases


def select_configs(workload_name, conv_kind, dtype, config_slice):
    """Return a suite case's algorithm name, its problem, and `config_slice` of its configs."""
    workload = SUITE[workload_name]
    problem = make_training_pass(conv_kind, workload.geometry, dtype, "relu", workload.transposed)
    name = selection.select_algorithm(problem, H100, "pallas").algorithm
    configs = get_tuned_configs(name, problem)
    assert configs
    if not configs[config_slice]:
        pytest.skip("the pass has only one config")
    return name, problem, configs[config_slice]


def shrink_problem(name, config, problem):
    """Return a problem like `problem` that is small enough to interpret with `config`."""
    if name == "hopper_toeplitz":
        return problem.replace_geometry(batch=3, in_channels=2, out_channels=2, groups=2)
    if name == "hopper_depthwise":
        max_output_sizes = [extent + 1 for extent in config.output_tile_shape]
        in_channels = out_channels = groups = config.config.vector_channels + 8
    else:
        problem, parameters = config.problem, config.plan.config
        max_output_sizes = [3 * max(extent, 1) for extent in config.transform.block]
        groups = min(problem.geometry.groups, 2 * parameters.groups_per_tile)
        in_limit, out_limit = 72, max(64, parameters.tile_n)
        if problem.conv_kind == "input_grad":
            in_limit, out_limit = out_limit, in_limit
        in_channels = groups * min(problem.geometry.group_in_channels, in_limit)
        out_channels = groups * min(problem.geometry.group_out_channels, out_limit)
    geometry = problem.geometry
    output_sizes = map(min, max_output_sizes, geometry.output_size)
    padded_sizes = [
        (size - 1) * stride + dilated_size
        for size, stride, dilated_size in zip(
            output_sizes, geometry.stride, geometry.dilated_kernel_size
        )
    ]
    input_size = tuple(map(min, geometry.input_size, padded_sizes))
    pads = tuple(
        (before, padded_size - size - before)
        for (before, _), padded_size, size in zip(geometry.pads, padded_sizes, input_size)
    )
    return problem.replace_geometry(
        batch=min(geometry.batch, 3),
        input_size=input_size,
        pads=pads,
        in_channels=in_channels,
        out_channels=out_channels,
        groups=groups,
    )


@pytest.mark.kernel
@pytest.mark.parametrize(
    "case",
    make_suite_cases(
        [
            ("resnet_3x3_14", "forward"),
            ("resnet_3x3_14", "filter_grad"),
            ("mobilenet_dw3_s2", "input_grad"),
        ]
    ),
)
def test_config_matches_the_reference_in_the_interpreter(case, assert_no_races):
    name, problem, configs = select_configs(*case)
    for config in configs:
        assert_interpreter_matches_reference(name, config, shrink_problem(name, config, problem))


@pytest.mark.compile
@requires_compiler
@pytest.mark.parametrize(
    "case",
    make_suite_cases(
        [
            *itertools.product(["resnet_3x3_14", "mobilenet_dw3_s2"], CONV_KINDS),
            ("dcgan_up", "input_grad"),
        ]
    ),
)
def test_config_compiles_to_efficient_machine_code(case):
    name, problem, configs = select_configs(*case)
    for config in configs:
        function = bind_config(name, config, problem, H100)
        kernels = cross_compile.compile_kernels(function, problem.get_operand_types())
        assert kernels[0].name.startswith("depthwise" if name == "hopper_depthwise" else "gemm")
        for kernel in kernels:
            assert kernel.architecture == "sm_90a"
            assert_efficient_machine_code(kernel)
