"""The configs of the Hopper kernels, and the problems that the kernels reject."""

import jax
import pytest

from jconv.core.problem import Problem
from jconv.core.target import Target
from jconv.dispatch import selection
from pallas_kernels.gpu.tma import TmaBox
from tests.support.gpu import (
    BF16,
    F32,
    H100,
    SUITE,
    get_ranked_configs,
    make_layer_geometry,
    make_training_pass,
)

# The first config of an algorithm for a workload's pass. Autotuning caches store these names.
CONFIG_NAMES = {
    ("hopper_batch_major", "resnet_3x3_14", "filter_grad"): (
        "tile=1x1x64 width=256 reuse=1 warpgroups=2 merge=1"
    ),
    ("hopper_batch_major", "resnet_3x3_14", "forward"): (
        "tile=1x1x128 width=128 depth=64 reuse=1 team=1 merge=1"
    ),
    ("hopper_dense", "resnet_3x3_14", "filter_grad"): (
        "tile=2x2x16 width=64 reuse=3 warpgroups=3 merge=1 fused"
    ),
    ("hopper_dense", "resnet_3x3_14", "forward"): (
        "tile=2x1x64 width=128 depth=32 reuse=3 team=1 merge=1"
    ),
    ("hopper_dense", "resnet_stem", "filter_grad"): (
        "block=1x4 shifted tile=8x4x2 width=128 reuse=2 warpgroups=2 merge=1 fused"
    ),
    ("hopper_dense", "resnet_stem", "forward"): (
        "block=1x1 tile=16x1x16 width=64 depth=16 reuse=4 team=1 merge=1"
    ),
    ("hopper_depthwise", "mobilenet_dw3_s2", "filter_grad"): ("tile=1x7 channels=64 bands=2"),
    ("hopper_depthwise", "mobilenet_dw3_s2", "forward"): ("tile=1x7 channels=64 bands=2"),
    ("hopper_depthwise", "mobilenet_dw3_s2", "input_grad"): ("tile=8x2 channels=32 bands=1"),
    ("hopper_depthwise_padded", "mamba_causal", "filter_grad"): ("tile=16 channels=256 bands=16"),
    ("hopper_depthwise_padded", "mamba_causal", "forward"): ("tile=16 channels=256 bands=16"),
    ("hopper_grouped", "resnext_g32", "filter_grad"): (
        "tile=4x4x4 width=64 reuse=3 warpgroups=3 merge=8 fused"
    ),
    ("hopper_grouped", "resnext_g32", "forward"): (
        "tile=4x1x64 width=32 depth=32 reuse=3 team=1 merge=4"
    ),
    ("hopper_toeplitz", "long_causal", "filter_grad"): (
        "block=64 tile=16x8 width=64 reuse=4 warpgroups=2 merge=1"
    ),
    ("hopper_toeplitz", "long_causal", "forward"): (
        "block=64 tile=4x64 width=64 depth=32 reuse=4 team=1 merge=1"
    ),
}


@pytest.mark.parametrize(("name", "workload", "conv_kind"), CONFIG_NAMES)
def test_config_names_are_stable(name, workload, conv_kind):
    problem = make_training_pass(conv_kind, SUITE[workload].geometry, BF16)
    assert str(get_ranked_configs(name, problem)[0]) == CONFIG_NAMES[name, workload, conv_kind]


@pytest.mark.parametrize(
    ("geometry", "fields", "target", "reason"),
    [
        (make_layer_geometry((2**10, 2**9, 2**9, 8), 3), {}, H100, r"2\^31"),
        (
            make_layer_geometry((1, 9, 9, 8), 3),
            {"precision": jax.lax.Precision.HIGHEST},
            H100,
            "highest",
        ),
        (
            make_layer_geometry((1, 9, 9, 8), 3, groups=8),
            {},
            Target("cuda", "A100", "8.0"),
            "not A100",
        ),
        (make_layer_geometry((1, 9, 9, 8), 3), {}, Target("cuda", "B200", "10.0"), "not B200"),
    ],
)
def test_unsupported_problem_raises_with_the_reason(geometry, fields, target, reason):
    with pytest.raises(ValueError, match=reason):
        selection.select_algorithm(
            Problem("forward", geometry, F32, F32, **fields), target, "pallas"
        )


@pytest.mark.parametrize(
    ("extents", "array_shape", "expected"),
    [
        ((1, 1, 9, 256), (1, 2, 17, 256), True),
        ((2, 1, 1, 128), (2, 2, 1, 64), True),
        ((1, 1, 9, 256), (1, 2, 18, 256), False),
        ((1, 1, 9, 256), (1, 2, 17, 512), False),
    ],
)
def test_store_overrun_is_detected(extents, array_shape, expected):
    assert TmaBox(extents, F32).has_store_overrun(array_shape) == expected


def test_no_depthwise_plan_has_a_store_overrun():
    y_shape = (1, 2, 17, 256)
    problem = Problem("forward", make_layer_geometry(y_shape, 3, groups=256), F32, F32)
    plans = get_ranked_configs("hopper_depthwise", problem)
    assert plans
    assert not any(plan.output_box.has_store_overrun(y_shape) for plan in plans)
