"""The TPU kernels lowered for each chip, their VMEM use, and the problems that they reject."""

import functools
import itertools
import math

import jax
import jax.extend
import numpy as np
import pytest
from jax.experimental.pallas import tpu as pltpu

from benchmarks import generate_workloads
from jconv import algorithms, primitive
from jconv.benchmarking import workloads
from jconv.core import activations
from jconv.core.problem import CONV_KINDS, Problem
from jconv.core.target import Target
from jconv.dispatch import selection
from pallas_kernels.tpu import device_info
from tests.support.gpu import BF16, make_layer_geometry, make_training_passes
from tests.support.tpu import CHIPS, count_lowered_kernels, use_abstract_tpu

pytestmark = pytest.mark.kernel

FLOAT32 = np.dtype(np.float32)
WORKLOADS = {
    workload.name: workload
    for workload in workloads.read_workloads(workloads.SUITE_PATH, on_cpu=False)
}
# On these chips, some pass of these workloads has no tile that fits in the VMEM budget.
VMEM_LIMITED_CHIPS = "TPU v2", "TPU v3", "TPU v4 lite", "TPU v4", "TPU8t"
LARGE_FILTER_WORKLOADS = "replknet_dw31", "long_causal"
SMALL_LAYERS = {
    "tpu_sequence": make_layer_geometry((2, 70, 130), 2, groups=130),
    "tpu_depthwise": make_layer_geometry((40, 4, 4, 8), (1, 2), groups=8),
    "tpu_grouped": make_layer_geometry((40, 5, 64), 2, groups=2),
    "tpu_dense": make_layer_geometry((40, 5, 64), 2),
}


def get_training_passes(workload, dtype):
    return make_training_passes(workload.geometry, dtype, "relu", workload.transposed)


def make_target(device_kind):
    return Target("tpu", device_kind, process_count=0)


def assert_lowers_to_one_kernel(device_kind, problem, implementation="pallas"):
    function = functools.partial(primitive.bind_pass, problem, implementation=implementation)
    assert count_lowered_kernels(device_kind, function, problem.get_operand_types()) == 1


def find_pallas_call(jaxpr):
    calls = (equation for equation in jaxpr.eqns if equation.primitive.name == "pallas_call")
    nested_calls = map(find_pallas_call, jax.extend.core.subjaxprs(jaxpr))
    return next(filter(None, itertools.chain(calls, nested_calls)), None)


def check_resources(device_kind, problem):
    """Count VMEM from the traced kernel, independently of the planner's estimate."""
    spec = CHIPS[device_kind]
    with use_abstract_tpu(device_kind):
        run = selection.select_algorithm(problem, Target("tpu"), "pallas").run
        params = find_pallas_call(jax.make_jaxpr(run)(problem.get_operand_types()).jaxpr).params
    block_count, used_bytes = len(params["grid_mapping"].block_mappings), 0
    for index, variable in enumerate(params["jaxpr"].invars):
        *leading_shape, rows, lanes = variable.aval.shape
        tile_rows = spec.sublane_count * 4 // variable.aval.dtype.itemsize
        tile_count = math.prod(leading_shape) * math.ceil(rows / tile_rows) * math.ceil(lanes / 128)
        buffer_count = 2 if index < block_count else 1  # scratch is not double-buffered
        used_bytes += buffer_count * tile_count * spec.sublane_count * 128 * 4
    assert used_bytes < params["compiler_params"].vmem_limit_bytes <= spec.vmem_mebibytes << 20
    assert params["cost_estimate"].flops >= problem.geometry.flops // 2
    assert "parallel" in params["compiler_params"].dimension_semantics


def get_device_kinds(workload_name, dtype):
    """Return the chips that must have a kernel for every pass of the workload in ``dtype``."""
    unsupported_chips = VMEM_LIMITED_CHIPS if workload_name in LARGE_FILTER_WORKLOADS else ()
    return [
        device_kind
        for device_kind, spec in CHIPS.items()
        if dtype.name in spec.dtypes and device_kind not in unsupported_chips
    ]


def list_workload_cases(name):
    return [
        (device_kind, problem)
        for dtype in (BF16, FLOAT32)
        for device_kind in get_device_kinds(name, dtype)
        for problem in get_training_passes(WORKLOADS[name], dtype)
    ]


@pytest.mark.parametrize("name", list(WORKLOADS)[::3])
def test_one_pass_of_a_workload_fits_in_vmem_and_lowers(name):
    cases = list_workload_cases(name)
    # The prime step varies the chip, the dtype and the pass between workloads.
    device_kind, problem = cases[13 * list(WORKLOADS).index(name) % len(cases)]
    check_resources(device_kind, problem)
    assert_lowers_to_one_kernel(device_kind, problem)


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", WORKLOADS)
def test_every_pass_of_each_workload_fits_in_vmem_and_lowers_on_every_chip(name):
    for device_kind, problem in list_workload_cases(name):
        check_resources(device_kind, problem)
        assert_lowers_to_one_kernel(device_kind, problem)


@pytest.mark.exhaustive
@pytest.mark.parametrize("device_kind", CHIPS)
def test_every_workload_has_a_kernel_for_each_pass(device_kind):
    dtype = BF16 if "bfloat16" in CHIPS[device_kind].dtypes else FLOAT32
    kernels = [entry for entry in algorithms.ALGORITHMS.values() if entry.kernel_platform == "tpu"]
    target = make_target(device_kind)
    for name, workload in WORKLOADS.items():
        if device_kind in get_device_kinds(name, dtype):
            for problem in get_training_passes(workload, dtype):
                assert any(
                    not kernel.get_rejection_reason(problem, target) for kernel in kernels
                ), problem


@pytest.mark.parametrize("count", [1, pytest.param(20, marks=pytest.mark.exhaustive)])
def test_random_workloads_lower(tmp_path, capfd, count):
    generate_workloads.main(["--seed", "5", "--count", str(count)])
    path = tmp_path / "workloads.csv"
    path.write_text(capfd.readouterr().out)
    random_workloads = workloads.read_workloads(path, on_cpu=False)
    assert random_workloads
    for device_kind, workload in zip(itertools.cycle(get_device_kinds("", BF16)), random_workloads):
        for problem in get_training_passes(workload, BF16):
            assert_lowers_to_one_kernel(device_kind, problem)


def test_the_tested_chips_are_all_chips_in_jax():
    versions = set()
    for device_kind in CHIPS:
        with use_abstract_tpu(device_kind):
            versions.add(pltpu.get_tpu_info().chip_version)
    assert versions == set(pltpu.ChipVersion)


@pytest.mark.parametrize("device_kind", CHIPS)
def test_device_info_matches_the_hardware_table(device_kind):
    with jax.set_mesh(jax.make_mesh((2,), ("data",))):  # a caller's mesh must not interfere
        device = device_info.get_device_info.__wrapped__(device_kind)
    dtypes = tuple(dtype.name for dtype in device.mxu_dtypes)
    actual = device.core_count, device.vmem_bytes >> 20, device.sublane_count, dtypes
    assert actual == CHIPS[device_kind]


@pytest.mark.parametrize("device_kind", CHIPS)
def test_every_algorithm_lowers_for_every_chip(device_kind):
    dtype = BF16 if "bfloat16" in CHIPS[device_kind].dtypes else FLOAT32
    for index, (name, geometry) in enumerate(SMALL_LAYERS.items(), list(CHIPS).index(device_kind)):
        problem = Problem(CONV_KINDS[index % len(CONV_KINDS)], geometry, dtype, dtype)
        assert_lowers_to_one_kernel(device_kind, problem, name)


@pytest.mark.parametrize("activation", activations.NAMES)
def test_every_activation_lowers(activation):
    forward, *_ = make_training_passes(make_layer_geometry((8, 4, 4, 64), 1), BF16, activation)
    assert_lowers_to_one_kernel("TPU v4", forward)


@pytest.mark.parametrize("name", SMALL_LAYERS)
def test_kernels_lower_with_x64_and_without_a_device_kind(name):
    with jax.enable_x64(True):
        for problem in make_training_passes(SMALL_LAYERS[name], FLOAT32):
            assert_lowers_to_one_kernel(None, problem, name)


@pytest.mark.parametrize(
    ("device_kind", "geometry", "dtype", "reason"),
    [
        (
            "TPU v99",
            make_layer_geometry((8, 9, 64), 3),
            "float32",
            "has hardware data for, not TPU v99",
        ),
        ("TPU v3", make_layer_geometry((8, 9, 64), 3), "bfloat16", "supports bfloat16, not TPU v3"),
        ("TPU v4", make_layer_geometry((8, 9, 64), 3), "int8", "supports int8, not TPU v4"),
        (
            "TPU7x",
            make_layer_geometry((8, 9, 64), 3, groups=64),
            "int16",
            "supports int8, not TPU7x",
        ),
        (
            "TPU v5p",
            make_layer_geometry((8, 9, 64), 3),
            "float16",
            "needs bfloat16, float32, int8, not float16",
        ),
        (
            "TPU v4",
            make_layer_geometry((8, 9, 9, 4096), 5),
            "float32",
            "no tile for this layer that fits in VMEM",
        ),
    ],
)
def test_an_unsupported_problem_reports_the_reason(device_kind, geometry, dtype, reason):
    problem = Problem("forward", geometry, np.dtype(dtype), np.dtype(dtype))
    with pytest.raises(ValueError, match=reason):
        selection.select_algorithm(problem, make_target(device_kind), "pallas")


def test_an_unvalidated_chip_runs_lax_and_names_the_check_command():
    problem = Problem("forward", make_layer_geometry((8, 9, 9, 64), 3, groups=64), BF16, BF16)
    selected = selection.select_algorithm(problem, Target("tpu", "TPU v5 lite"), None)
    assert selected.algorithm == "lax"
    assert "run `jconv check`" in dict(selected.rejected)["tpu_depthwise"]
