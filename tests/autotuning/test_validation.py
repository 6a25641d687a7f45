"""The cases on which an algorithm is validated."""

import math

import pytest

from jconv import algorithms
from jconv.autotuning import reference, validation, validation_cases
from jconv.core.backward import BackwardProblem
from jconv.core.problem import CONV_KINDS, Problem
from jconv.core.target import Target
from tests.autotuning.conftest import CPU
from tests.support import fake_kernels

TARGETS = {"cuda": Target("cuda", "NVIDIA H100", "9.0"), "tpu": Target("tpu", "TPU v5 lite")}
SLOW_KERNELS = ("hopper_toeplitz", "tpu_dense", "tpu_grouped")


def list_kernel_params(platform):
    return [
        pytest.param(kernel, id=name, marks=[pytest.mark.exhaustive] * (name in SLOW_KERNELS))
        for name, kernel in algorithms.ALGORITHMS.items()
        if kernel.kernel_platform == platform
    ]


def list_large_cases(kernel, computation_type):
    return [
        case
        for case in validation_cases.generate_validation_cases(
            kernel, TARGETS[kernel.kernel_platform]
        )
        if isinstance(case.computation, computation_type)
        and math.prod(reference.get_layer(case.computation).get_shape("y"))
        >= validation_cases.MIN_LARGE_ELEMENT_COUNT
    ]


def count_steps_and_stages(plan):
    """A lower bound on the pipeline steps of a thread block of ``plan``, and its buffer slots."""
    from pallas_kernels.gpu import circular_buffer, gemm

    if isinstance(plan, gemm.GemmForwardPlan):
        tiles_per_block = math.prod(plan.tile_counts) // plan.block_count
        assert tiles_per_block >= 2 * plan.consumer_group_count
        return tiles_per_block * plan.k_tile_count, plan.stage_count
    # In the other kernels, each step is one tile.
    if isinstance(plan, gemm.GemmFilterGradPlan):
        return plan.total_step_count // plan.grid_shape[0], plan.stage_count
    return plan.config.steps_per_block, circular_buffer.get_slot_count(plan.window_size)


@pytest.mark.parametrize("kernel", list_kernel_params("cuda"))
def test_each_gpu_pass_has_a_case_that_wraps_the_pipeline_with_several_tiles_per_block(kernel):
    cases = list_large_cases(kernel, Problem)
    assert tuple(case.computation.conv_kind for case in cases) == CONV_KINDS
    for problem, candidate in cases:
        config = kernel.get_configs_by_name(problem, TARGETS["cuda"])[candidate.config_name]
        step_count, stage_count = count_steps_and_stages(getattr(config, "plan", config))
        assert step_count > stage_count >= 2, problem


@pytest.mark.parametrize("kernel", list_kernel_params("tpu"))
def test_each_tpu_pass_has_a_large_case(kernel):
    cases = list_large_cases(kernel, Problem)
    assert tuple(case.computation.conv_kind for case in cases) == CONV_KINDS


def test_each_fused_backward_kernel_has_a_large_case():
    for kernel in algorithms.ALGORITHMS.values():
        if kernel.kernel_platform and kernel.run_backward:
            assert list_large_cases(kernel, BackwardProblem), kernel.name


@pytest.mark.usefixtures("worker_requests")
@pytest.mark.parametrize(
    ("name", "expected_status"), [("fused_backward", "passed"), ("wrong_backward", "failed")]
)
def test_validation_runs_the_fused_backward_kernel(
    install_fake_kernels, monkeypatch, name, expected_status
):
    install_fake_kernels(name)
    monkeypatch.setattr(reference, "TOLERANCES", {"float32": 5e-4})  # fewer problems
    monkeypatch.setattr(validation_cases, "CONV_KINDS", ["forward"])
    monkeypatch.setattr(validation_cases, "_COMMON_GEOMETRIES", ())
    result = validation.validate_algorithm(fake_kernels.KERNELS[name], CPU)
    assert result.status == expected_status
    assert result.problems == 1 + (expected_status == "passed")
    assert ("in the backward pass (input, weights" in result.detail) == (result.status == "failed")
