"""The Hopper kernels and the lax baseline, compiled for a GPU on a host that has none."""

import functools
import json
import math
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import jconv
from jconv import primitive
from jconv.benchmarking import cross_compile
from jconv.core.problem import CONV_KINDS, Problem
from jconv.dispatch import selection
from tests.support.gpu import (
    BF16,
    F16,
    F32,
    H100,
    assert_efficient_machine_code,
    make_case,
    make_layer_geometry,
    make_training_pass,
    requires_compiler,
)
from tests.support.helpers import make_normal_arrays

pytestmark = [pytest.mark.compile, requires_compiler]

ROOT = Path(__file__).parents[2]


def compile_problem(problem, implementation):
    function = selection.select_algorithm(problem, H100, implementation).run
    return cross_compile.compile_kernels(function, problem.get_operand_types())


@pytest.mark.parametrize(
    ("name", "geometry", "dtype"),
    [
        make_case(name, geometry, dtype, is_default=is_default, id=name)
        for name, geometry, dtype, is_default in [
            (
                "hopper_depthwise",
                make_layer_geometry((5, 61, 47, 72), 7, stride=2, groups=72),
                F32,
                False,
            ),
            (
                "hopper_depthwise_padded",
                make_layer_geometry((5, 61, 47, 72), 7, groups=72),
                F16,
                True,
            ),
            ("hopper_batch_major", make_layer_geometry((128, 14, 14, 256), 3), BF16, True),
            ("hopper_dense", make_layer_geometry((1, 61, 47, 80), 3, 144), BF16, False),
        ]
    ],
)
@pytest.mark.parametrize(
    "conv_kind", [make_case(kind, is_default=kind == "filter_grad") for kind in CONV_KINDS]
)
def test_gelu_does_not_spill_registers(conv_kind, name, geometry, dtype):
    kernels = compile_problem(make_training_pass(conv_kind, geometry, dtype, "gelu"), name)
    assert kernels
    for kernel in kernels:
        assert_efficient_machine_code(kernel)


@pytest.mark.parametrize("conv_kind", CONV_KINDS)
def test_segmented_pass_compiles_to_one_kernel(conv_kind):
    geometry = make_layer_geometry((8, 2048, 1024), 4, groups=1024, padding="CAUSAL")
    (kernel,) = compile_problem(
        Problem(conv_kind, geometry, BF16, BF16, is_segmented=True), "pallas"
    )
    assert_efficient_machine_code(kernel)


def print_blackwell_kernels():
    """Print the architecture and the spilled bytes of each depthwise pass on a B200."""
    for conv_kind in CONV_KINDS:
        problem = make_training_pass(
            conv_kind, make_layer_geometry((32, 28, 28, 96), 5, groups=96), BF16
        )
        (kernel,) = cross_compile.compile_kernels(
            functools.partial(primitive.bind_pass, problem, implementation="pallas"),
            problem.get_operand_types(),
            device=cross_compile.B200,
        )
        print(kernel.architecture, kernel.spill_bytes)


@pytest.mark.exhaustive
def test_depthwise_kernels_compile_for_blackwell():
    # A process can compile for only one device.
    script = f"import {__name__} as module; module.print_blackwell_kernels()"
    output = subprocess.check_output([sys.executable, "-c", script], cwd=ROOT, text=True)
    assert output.split() == ["sm_100a", "0"] * 3


@pytest.mark.exhaustive
def test_inspect_reports_the_kernels_and_traffic_of_a_grouped_layer():
    command = [sys.executable, "-m", "jconv", "inspect", "--only", "resnext_g32", "--json"]
    (report,) = json.loads(subprocess.check_output(command, cwd=ROOT))["layers"]
    tensor_bytes = math.prod((128, 28, 28, 256)) * BF16.itemsize
    assert report["least_bytes"] // tensor_bytes == 4
    # x, y; dy, y, x, dz; dz, dx. A copy of an output, as a `lax.cond` makes, would add two.
    assert report["jconv"]["bytes"] // tensor_bytes == 8
    assert report["lax"]["bytes"] // tensor_bytes > 8
    assert report["jconv"]["launches"] <= report["lax"]["launches"]
    entries = report["kernels"]
    assert [entry["algorithm"] for entry in entries] == ["hopper_grouped"] * 3
    for entry in entries:
        assert 0 < entry["occupancy"] <= 1
        assert 0.9 < entry["waves"] <= 1


def test_default_integer_conv_compiles():
    x, w = np.ones((2, 8, 8, 16), np.int8), np.ones((3, 3, 16, 8), np.uint8)
    assert cross_compile.lower_for_gpu(jconv.conv, x, w).compile().out_info.dtype == np.int32


@pytest.mark.parametrize("dtype", [BF16, F32], ids=str)
def test_default_keeps_the_cudnn_fusion_of_bias_and_relu(dtype):
    args = make_normal_arrays((8, 14, 14, 64), (3, 3, 64, 64), (64,), dtype=dtype)
    lowered = cross_compile.lower_for_gpu(functools.partial(jconv.conv, activation="relu"), *args)
    hlo = lowered.compile().as_text()
    if "convBiasActivation" in hlo:  # a custom call, before jax 0.12.2
        assert "kRelu" in next(line for line in hlo.splitlines() if "convBiasActivation" in line)
    else:
        fusion = next(part for part in hlo.split("\n\n") if " convolution(" in part)
        assert f"kind=kCustom, calls={fusion.split()[0]}," in hlo
        assert " add(" in fusion
        assert " maximum(" in fusion
