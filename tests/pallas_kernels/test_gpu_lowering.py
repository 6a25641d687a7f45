"""The Hopper kernels lowered for CUDA, which needs neither a GPU nor the CUDA compiler."""

import functools
import itertools
import re

import jax
import pytest
from jax.sharding import AxisType

import jconv
from jconv import algorithms
from jconv.autotuning import random_problems
from jconv.core import activations
from jconv.core.problem import CONV_KINDS, Problem
from tests.support.gpu import (
    BF16,
    GPU_ALGORITHMS,
    H100,
    count_kernel_calls,
    lower_for_cuda,
    lower_problem,
    make_case,
    make_layer_geometry,
    make_training_passes,
)

pytestmark = pytest.mark.kernel

ARGUMENT_SHAPES = [(8, 4, 8), (2, 1, 8), (8,)]  # x, w and b of a depthwise layer
PARTITION_SPECS = jax.P("d"), jax.P(), jax.P()


def run_step(run_layer, x, w, b):
    y, pullback = jax.vjp(run_layer, x, w, b)
    return y, pullback(y)


@pytest.mark.parametrize(("implementation", "kernel_count"), [("pallas", 2), (None, 0)])
def test_training_step_uses_kernels_only_on_request(implementation, kernel_count):
    args = [jax.ShapeDtypeStruct(shape, BF16) for shape in ARGUMENT_SHAPES]
    run_layer = functools.partial(
        jconv.conv, groups=8, activation="silu", implementation=implementation
    )
    stablehlo = lower_for_cuda(functools.partial(run_step, run_layer), *args)
    assert count_kernel_calls(stablehlo) == kernel_count
    assert ("stablehlo.convolution" in stablehlo) == (kernel_count == 0)


@pytest.mark.parametrize("conv_kind", CONV_KINDS)
def test_stride_that_does_not_divide_the_size_needs_no_copy(conv_kind):
    geometry = make_layer_geometry((128, 57, 57, 96), 3, 144, stride=2)
    stablehlo = lower_problem(Problem(conv_kind, geometry, BF16, BF16))
    assert count_kernel_calls(stablehlo) == 1
    assert "stablehlo.pad" not in stablehlo
    assert "x58x" not in stablehlo


@pytest.mark.parametrize("groups", [1, 2])
@pytest.mark.parametrize("conv_kind", ["forward", "input_grad"])
def test_16_bit_weights_are_read_as_stored(conv_kind, groups):
    geometry = make_layer_geometry((64, 8, 8, 128), 3, 256, stride=2, groups=groups)
    stablehlo = lower_problem(Problem(conv_kind, geometry, BF16, BF16))
    assert count_kernel_calls(stablehlo) == 1
    operations = set(re.findall(r"stablehlo\.(\w+)", stablehlo))
    assert operations <= {"reshape", "custom_call"}


@pytest.mark.parametrize(
    ("activation", "groups"),
    [
        make_case(activation, groups, is_default=groups == 64 or activation == "gelu")
        for activation, groups in itertools.product(activations.NAMES, (1, 64))
    ],
)
def test_activation_and_its_gradient_are_fused(activation, groups):
    geometry = make_layer_geometry((64, 8, 8, 64) if groups == 1 else (4, 1, 64), 1, groups=groups)
    forward, _, filter_grad = make_training_passes(geometry, BF16, activation)
    for problem in (forward, filter_grad):
        stablehlo = lower_problem(problem)
        assert count_kernel_calls(stablehlo) == 1
        for operation in ("select", "multiply", "exponential"):
            assert f"stablehlo.{operation}" not in stablehlo


JAX_CONTEXTS = {
    "x64": lambda: jax.enable_x64(True),
    "strict promotion": lambda: jax.numpy_dtype_promotion("strict"),
    "leak check": lambda: jax.check_tracer_leaks(True),
}


@pytest.mark.parametrize(
    ("name", "conv_kind", "context"),
    [
        # By default, each kernel runs one pass in each context.
        make_case(
            name,
            conv_kind,
            context,
            is_default=name in ("hopper_depthwise", "hopper_grouped")
            and CONV_KINDS.index(conv_kind) == (context_index + (name == "hopper_grouped")) % 3,
        )
        for name, conv_kind in itertools.product(GPU_ALGORITHMS, CONV_KINDS)
        for context_index, context in enumerate(JAX_CONTEXTS)
    ],
)
def test_random_problem_lowers_under_jax_option(name, conv_kind, context):
    dtypes = ["bfloat16", "float16", "float32"]
    algorithm = algorithms.ALGORITHMS[name]
    problems = random_problems.generate_problems(algorithm, H100, conv_kind, dtypes, name, scale=8)
    problem = next(itertools.islice(problems, list(JAX_CONTEXTS).index(context), None))
    with JAX_CONTEXTS[context]():
        assert count_kernel_calls(lower_problem(problem, name)) >= 1


# From EfficientNet, ShuffleNet, Inception, RegNet, DeepLab, SLaK, SegNeXt, AlexNet, wav2vec 2.0,
# Hyena, R(2+1)D, ViViT and image generators. None is in the suite.
OTHER_NETWORKS = [
    make_layer_geometry((1, 75, 75, 144), 5, stride=2, groups=144),
    make_layer_geometry((7, 28, 28, 58), 3, groups=58),
    make_layer_geometry((7, 28, 28, 58), 1, 58),
    make_layer_geometry((32, 17, 17, 160), (1, 7), 192),
    make_layer_geometry((32, 35, 35, 288), 3, 384, stride=2, padding="VALID"),
    make_layer_geometry((16, 14, 14, 152), 3, groups=19),
    make_layer_geometry((16, 28, 28, 168), 3, stride=2, groups=7),
    make_layer_geometry((2, 65, 65, 2048), 3, dilation=18, groups=2048),
    make_layer_geometry((2, 129, 129, 256), 1, 21),
    make_layer_geometry((8, 56, 56, 96), (51, 5), groups=96),
    make_layer_geometry((8, 64, 64, 64), (1, 21), groups=64),
    make_layer_geometry((64, 227, 227, 3), 11, 96, stride=4, padding="VALID"),
    make_layer_geometry((64, 27, 27, 96), 5, 256, groups=2),
    make_layer_geometry((1, 160_000, 1), 10, 512, stride=5, padding="VALID"),
    make_layer_geometry((4, 499, 768), 128, groups=16),
    make_layer_geometry((2, 8192, 256), 8192, groups=256, padding="CAUSAL"),
    make_layer_geometry((4, 16, 112, 112, 3), (1, 7, 7), 45, stride=(1, 2, 2)),
    make_layer_geometry(
        (2, 32, 224, 224, 3), (2, 16, 16), 768, stride=(2, 16, 16), padding="VALID"
    ),
    make_layer_geometry((1, 512, 512, 128), 3, 3),
    make_layer_geometry((8, 32, 32, 32), 3, 64, groups=32),
    make_layer_geometry((8, 64, 64, 64), (49, 1), groups=64),
]


@pytest.mark.exhaustive
@pytest.mark.parametrize("geometry", OTHER_NETWORKS, ids=str)
def test_layer_outside_the_suite_has_kernels(geometry):
    for problem in make_training_passes(geometry, BF16):
        assert count_kernel_calls(lower_problem(problem)) >= 1


def lower_on_mesh(axis_type, wrap_layer):
    """Lower a training step of `wrap_layer(layer)`, with the batch on a mesh of `axis_type`."""
    mesh = jax.make_mesh((4,), ("d",), (axis_type,))
    args = [
        jax.ShapeDtypeStruct(shape, BF16, sharding=jax.NamedSharding(mesh, spec))
        for shape, spec in zip(ARGUMENT_SHAPES, PARTITION_SPECS)
    ]
    run_layer = functools.partial(jconv.conv, groups=8, activation="relu", implementation="pallas")
    with jax.set_mesh(mesh):
        return lower_for_cuda(functools.partial(run_step, wrap_layer(run_layer)), *args)


@pytest.mark.parametrize(
    ("axis_type", "wrap_layer"),
    [
        (AxisType.Explicit, jax.shard_map(in_specs=PARTITION_SPECS, out_specs=jax.P("d"))),
        (AxisType.Explicit, lambda run_layer: run_layer),
        (AxisType.Auto, jconv.sharded(batch="d")),
    ],
    ids=["shard_map", "explicit axes", "jconv.sharded"],
)
def test_kernels_lower_on_a_mesh(axis_type, wrap_layer):
    assert count_kernel_calls(lower_on_mesh(axis_type, wrap_layer)) == 2


def test_unannotated_auto_mesh_uses_custom_partitioning():
    stablehlo = lower_on_mesh(AxisType.Auto, lambda run_layer: run_layer)
    assert stablehlo.count("@CustomSPMDPartitioning") == 2
    assert "stablehlo.convolution" not in stablehlo
