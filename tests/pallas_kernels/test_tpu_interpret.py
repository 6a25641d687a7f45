"""The TPU kernels in Pallas's interpreter, with race detection and bounds checks."""

import dataclasses
import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.pallas import tpu as pltpu

import jconv
from jconv import algorithms
from jconv.autotuning import random_problems
from jconv.core.problem import CONV_KINDS, Problem
from jconv.core.target import Target
from pallas_kernels.tpu import device_info, launch, sequence
from pallas_kernels.tpu.sequence_config import TpuSequenceConfig
from tests.support import quantized_reference, reference
from tests.support.gpu import make_layer_geometry
from tests.support.helpers import assert_trees_close, list_passes, make_normal_arrays
from tests.support.tpu import CHIPS, count_lowered_kernels

pytestmark = [pytest.mark.kernel, pytest.mark.usefixtures("assert_no_races")]

FLOAT32 = np.dtype(np.float32)
INTERPRETER_TARGET = Target("tpu", interpret=True)
EDGE_CASES = {
    "strided": ("tpu_depthwise", make_layer_geometry((9, 5, 3, 3), (3, 2), stride=2, groups=3)),
    "lane blocks": ("tpu_depthwise", make_layer_geometry((2, 5, 256), 2, stride=3, groups=256)),
    "looped taps": ("tpu_depthwise", make_layer_geometry((1, 2, 2, 2), (2, 25), groups=2)),
    "wide padding": (
        "tpu_dense",
        make_layer_geometry((9, 3, 40), 2, 130, padding=[(5, 4)], dilation=2),
    ),
    "cropped": ("tpu_dense", make_layer_geometry((1, 7, 640), 3, 8, padding=[(-2, -1)])),
    "three axes": ("tpu_dense", make_layer_geometry((1, 3, 2, 3, 40), 2, 40, stride=(1, 1, 2))),
    "partial merged group": (
        "tpu_grouped",
        make_layer_geometry((1, 5, 7 * 24), 3, 7 * 20, groups=7),
    ),
    "wide groups": ("tpu_grouped", make_layer_geometry((1, 3, 260), 1, 280, groups=2)),
    "segmented": (
        "tpu_sequence",
        make_layer_geometry((2, 70, 130), 4, groups=130, padding="CAUSAL"),
    ),
    "both halos": (
        "tpu_sequence",
        make_layer_geometry((1, 75, 3), 5, groups=3, padding="FULL", dilation=7),
    ),
}
QUANTIZED_LAYERS = {
    "tpu_dense": ((2, 2, 3, 40), (2, 2, 40, 6)),
    "tpu_grouped": ((2, 5, 8), (3, 2, 8)),
    "tpu_depthwise": ((2, 2, 3, 8), (2, 2, 1, 8)),
    "tpu_sequence": ((2, 9, 8), (3, 1, 8)),
}


def make_params(cases, variants):
    """Pair all ``cases`` and ``variants``. All but one variant of each case are exhaustive."""
    return [
        pytest.param(
            case, variant, marks=[pytest.mark.exhaustive] if (i - j) % len(variants) else []
        )
        for (i, case), (j, variant) in itertools.product(enumerate(cases), enumerate(variants))
    ]


def make_small_tile_config(name, problem):
    """Return a config of the algorithm ``name`` that divides ``problem`` into many tiles."""
    kernel_config = algorithms.ALGORITHMS[name].get_configs(problem, INTERPRETER_TARGET)[0]
    kernel_problem, config = kernel_config.plan.problem, kernel_config.plan.config
    sublane_count = kernel_problem.device.sublane_count
    if name == "tpu_sequence":
        config = TpuSequenceConfig(tile_length=4 * sublane_count, tile_channels=128)
    else:
        rank = problem.geometry.rank
        can_split_k = kernel_problem.is_depthwise or kernel_problem.is_filter_grad
        config = config._replace(
            tile_shape=(2,) * rank,
            inner_tile_length=1 + rank % 2,
            tile_batch=sublane_count,
            tile_k=min(config.tile_k, 128) if can_split_k else config.tile_k,
            tile_n=min(config.tile_n, 128),
        )
    plan = dataclasses.replace(kernel_config.plan, config=config)
    return dataclasses.replace(kernel_config, plan=plan)


def check_edge_case(case, conv_kind):
    name, geometry = EDGE_CASES[case]
    is_filter_grad = conv_kind == "filter_grad"
    problem = Problem(
        conv_kind,
        geometry,
        FLOAT32,
        FLOAT32,
        has_bias=not is_filter_grad,
        has_residual=not is_filter_grad,
        returns_bias_grad=is_filter_grad,
        is_segmented=case == "segmented",
    )
    config = make_small_tile_config(name, problem)
    operands = random_problems.generate_operands(problem)
    outputs = jax.jit(functools.partial(config.run, problem, INTERPRETER_TARGET))(operands)
    for actual, expected in reference.pair_with_expected(problem, operands, outputs):
        reference.assert_close(actual, expected)


@pytest.mark.parametrize(("case", "conv_kind"), make_params(EDGE_CASES, CONV_KINDS))
def test_small_tiles_match_the_reference(case, conv_kind):
    check_edge_case(case, conv_kind)


@pytest.mark.parametrize(
    ("case", "conv_kind"), [("both halos", "input_grad"), ("lane blocks", "filter_grad")]
)
def test_sixteen_sublanes_match_the_reference(monkeypatch, case, conv_kind):
    """TPU 8t has 16 sublanes, which changes the tile sizes and the aligned loads."""
    monkeypatch.setattr(
        device_info, "INTERPRETER", device_info.INTERPRETER._replace(sublane_count=16)
    )
    check_edge_case(case, conv_kind)


def test_the_interpreter_detects_a_race(monkeypatch, capfd):
    def launch_with_parallel_reduction(spec, *args):
        return launch.launch_kernel(spec._replace(parallel_axis_count=len(spec.grid)), *args)

    monkeypatch.setattr(sequence, "launch_kernel", launch_with_parallel_reduction)
    problem = Problem("filter_grad", make_layer_geometry((1, 64, 2), 2, groups=2), FLOAT32, FLOAT32)
    config = make_small_tile_config("tpu_sequence", problem)
    run = jax.jit(functools.partial(config.run, problem, INTERPRETER_TARGET))
    try:
        jax.block_until_ready(run(random_problems.generate_operands(problem)))
        report = capfd.readouterr().out
    except RuntimeError as error:
        report = str(error)
        pltpu.reset_tpu_interpret_mode_state()
    assert "RACE" in report or "Revisited" in report


def test_space_to_depth_propagates_a_nan_as_the_reference_does():
    x, w = make_normal_arrays((1, 12, 12, 3), (5, 5, 3, 4))
    conv = jax.jit(functools.partial(jconv.conv, stride=2, implementation="tpu_interpret"))
    assert "block=" in jconv.explain(conv, x, w)[0].setting
    for value in (1, np.nan):
        x[0, 5, 5, 1] = value
        expected = reference.compute_forward(x, w, stride=2, pads=(1, 2))
        np.testing.assert_allclose(conv(x, w), expected, atol=1e-4)


def test_a_causal_layer_with_state_and_segments_matches_the_cpu_kernel():
    args = make_normal_arrays((2, 40, 6), (4, 6), (6,), (2, 3, 6))
    options = {"segment_ids": np.arange(80).reshape(2, 40) // 7, "activation": "silu"}

    def make_step(implementation):
        def compute_loss(x, w, bias, state):
            y, state = jconv.causal_conv1d(
                x, w, bias, state=state, implementation=implementation, **options
            )
            return jnp.sum(jnp.sin(y)) + state.sum()

        return jax.jit(jax.value_and_grad(compute_loss, range(4)))

    step = make_step("tpu_interpret")
    assert set(list_passes(step, *args)) == {
        (conv_kind, "tpu_sequence") for conv_kind in CONV_KINDS
    }
    assert_trees_close(step(*args), make_step("depthwise")(*args))
    assert count_lowered_kernels("TPU v5p", make_step("pallas"), *args) == 3


@pytest.mark.parametrize(
    ("name", "scheme"), make_params(QUANTIZED_LAYERS, ["int8", "uint8", "onnx"])
)
def test_quantized_layers_are_exact_and_lower(name, scheme):
    x_shape, w_shape = QUANTIZED_LAYERS[name]
    (x, w, bias), options = quantized_reference.make_random_layer(scheme, x_shape, w_shape)
    options |= {"padding": 1, "groups": x_shape[-1] // w_shape[-2], "activation": "relu6"}
    conv = functools.partial(jconv.quantized_conv, bias=bias, **options)
    interpreted = functools.partial(conv, implementation="tpu_interpret")
    assert list_passes(interpreted, x, w) == [("forward", name)]
    expected = quantized_reference.quantized_conv(x, w, bias, **options)
    np.testing.assert_array_equal(interpreted(x, w), expected, strict=True)
    compiled = functools.partial(conv, implementation="pallas")
    for device_kind in (kind for kind, spec in CHIPS.items() if "int8" in spec.dtypes):
        assert count_lowered_kernels(device_kind, compiled, x, w) == 1
