"""Training on eight devices gives lax's results, and never gathers the batch or an image."""

import contextlib
import functools
import math
import os
import re
import socket
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import pytest
from jax import P

import jconv
from jconv.primitive import partitioning
from jconv.primitive.sharding import MeshSplit
from tests.support.helpers import (
    assert_trees_close,
    make_covering_cases,
    make_normal_arrays,
    run_lax_conv,
)
from tests.support.meshes import AUTO, EXPLICIT, get_collective_sizes, shard_arrays

ROOT = Path(__file__).parents[2]
BATCH_SPECS = (P("d"), P(), P())


def differentiate(f):
    return jax.value_and_grad(lambda *args: jnp.sum(jnp.sin(f(*args))), (0, 1, 2))


def map_over_shards(f, **options):
    return jax.shard_map(f, in_specs=BATCH_SPECS, out_specs=P("d"), **options)


def map_over_examples(f):
    return jax.vmap(lambda x, w, b: f(x[None], w, b)[0], (0, None, None))


def make_layers(groups=1, features=8, size=(6, 6), kernel=3, batch=8, **options):
    def jconv_layer(x, w, b):
        return jconv.conv(x, w, b, groups=groups, activation="relu", **options)

    def lax_layer(x, w, b):
        y = run_lax_conv(x, w, groups=groups, **options)
        return jax.nn.relu(y + jax.lax.broadcast_to_rank(b, y.ndim))

    x, w, b = make_normal_arrays(
        (batch, *size, 8), (*[kernel] * len(size), 8 // groups, features), (features,)
    )
    return jconv_layer, lax_layer, [x, w / 4, b]


def compile_and_check_step(axis_type, jconv_layer, lax_layer, args, specs):
    """The compiled training step, after a comparison with lax on one device."""
    mesh, sharded = shard_arrays(axis_type, args, specs)
    with jax.set_mesh(mesh):
        compiled = jax.jit(differentiate(jconv_layer)).lower(*sharded).compile()
        actual = compiled(*sharded)
    assert_trees_close(actual, jax.jit(differentiate(lax_layer))(*args))
    return compiled


SHARDING_MODES = {
    "shard_map": (EXPLICIT, map_over_shards),
    "partly manual": (AUTO, lambda f: map_over_shards(f, axis_names={"d"})),
    "partly manual, Explicit": (EXPLICIT, lambda f: map_over_shards(f, axis_names={"d"})),
    "Explicit": (EXPLICIT, lambda f: f),
    "Explicit vmap": (EXPLICIT, map_over_examples),
    "Auto": (AUTO, lambda f: f),
    "Auto vmap": (AUTO, map_over_examples),
    "annotated": (AUTO, jconv.sharded(batch="d")),
    "annotated vmap": (AUTO, lambda f: jconv.sharded(batch="d")(map_over_examples(f))),
}
LAYER_KINDS = {"dense": (1, 8), "grouped": (4, 8), "depthwise": (8, 8), "multiplier": (8, 16)}


@pytest.mark.parametrize(
    ("layer", "mode"), make_covering_cases(list(LAYER_KINDS), list(SHARDING_MODES))
)
def test_the_batch_is_not_gathered(mode, layer):
    (jconv_layer, lax_layer, args), (axis_type, wrap) = (
        make_layers(*LAYER_KINDS[layer]),
        SHARDING_MODES[mode],
    )
    assert get_collective_sizes(
        compile_and_check_step(axis_type, wrap(jconv_layer), lax_layer, args, BATCH_SPECS)
    ).keys() == {"all-reduce"}


@pytest.mark.parametrize(
    ("layer", "axis_type"), make_covering_cases(list(LAYER_KINDS), [EXPLICIT, AUTO])
)
def test_lax_on_an_accelerator_does_not_gather(axis_type, layer, select_for_platform):
    select_for_platform("cuda")
    compiled = compile_and_check_step(
        axis_type, *make_layers(*LAYER_KINDS[layer], size=(8, 4)), (P("d", "m"), P(), P())
    )
    assert get_collective_sizes(compiled).keys() == {"all-reduce", "collective-permute"}


@pytest.mark.parametrize("platform", ["cpu", "cuda"])
@pytest.mark.parametrize(
    ("options", "specs"),
    [
        ({"groups": 8}, BATCH_SPECS),
        ({"size": (4,), "kernel": 4, "stride": 2}, (P("m", "d"), P("m"), P())),
        ({"size": (8,), "kernel": 8, "stride": 2}, (P(None, "d"), P("m"), P())),
        ({"size": (8, 4), "kernel": 2, "padding": [(1, 1), (5, 1)]}, (P(None, "m"), P("m"), P())),
    ],
    ids=["batch groups", "few rows", "long window", "short window"],
)
def test_an_unused_mesh_axis_does_not_scale_a_sum(options, specs, platform, select_for_platform):
    """As it does in lax before jax 0.12."""
    select_for_platform(platform)
    jconv_layer, lax_layer, args = make_layers(**options)
    compiled = compile_and_check_step(AUTO, jconv_layer, lax_layer, args, specs)
    meshless = jax.jit(differentiate(jconv_layer), in_shardings=compiled.input_shardings[0])
    assert_trees_close(meshless(*args), differentiate(lax_layer)(*args))


@pytest.mark.parametrize("mode", SHARDING_MODES)
def test_the_bias_gradient_alone(mode):
    (jconv_layer, lax_layer, args), (axis_type, wrap) = make_layers(), SHARDING_MODES[mode]
    mesh, sharded = shard_arrays(axis_type, args, BATCH_SPECS)
    with jax.set_mesh(mesh):
        actual = jax.jit(lambda *a: differentiate(wrap(jconv_layer))(*a)[1][2])(*sharded)
    assert_trees_close(actual, differentiate(lax_layer)(*args)[1][2])


@pytest.mark.parametrize(("axis_type", "names"), [(EXPLICIT, None), (AUTO, None), (AUTO, "d")])
def test_without_a_mesh_context(axis_type, names):
    jconv_layer, lax_layer, args = make_layers()
    with jconv.sharded(names) if names else contextlib.nullcontext():
        y = jax.jit(jconv_layer)(*shard_arrays(axis_type, args, BATCH_SPECS)[1])
    assert y.sharding.spec[0] == "d"
    assert_trees_close(y, lax_layer(*args))


# The layer, the image's spec, and the most rows that a shard needs from a neighbour.
SPATIAL_CASES = {
    **{
        name: ({"groups": g, "features": f}, P(None, "d"), 1)
        for name, (g, f) in LAYER_KINDS.items()
    },
    "strided": ({"stride": 2}, P(None, "d"), 1),
    "strided depthwise": ({"stride": 2, "groups": 8, "kernel": 5}, P(None, "d"), 3),
    "even kernel": ({"kernel": 4}, P("m", "d"), 2),
    "two mesh axes": ({"groups": 2}, P(None, ("d", "m")), 1),
    "two spatial axes": ({"size": (32, 32)}, P(None, "d", "m"), 1),
    "volume": ({"size": (32, 3, 4)}, P(None, "d"), 1),
    "causal": ({"size": (64,), "padding": [(3, 0)], "kernel": 4, "groups": 8}, P(None, "d"), 3),
    "large kernel": ({"size": (64, 2), "kernel": 9, "groups": 8}, P(None, "d"), 4),
}


@pytest.mark.parametrize(
    ("case", "mode"), make_covering_cases(list(SPATIAL_CASES), ["Explicit", "Auto", "annotated"])
)
def test_a_spatial_split_exchanges_only_its_halo(mode, case):
    options, spec, halo = SPATIAL_CASES[case]
    jconv_layer, lax_layer, args = make_layers(**{"size": (64, 4), "batch": 2, **options})
    jconv_layer = (
        jconv.sharded(spec[0], spatial=spec[1:])(jconv_layer)
        if mode == "annotated"
        else jconv_layer
    )
    collective_sizes = get_collective_sizes(
        compile_and_check_step(
            SHARDING_MODES[mode][0], jconv_layer, lax_layer, args, (spec, P(), P())
        )
    )
    row = 2 * math.prod(args[0].shape[2:-1]) * len(args[2])
    assert collective_sizes.keys() == {"collective-permute", "all-reduce"}
    assert (
        collective_sizes["collective-permute"] <= halo * row
        and collective_sizes["all-reduce"] <= args[1].size
    )


@pytest.mark.parametrize(
    "options",
    [
        {"size": (8, 3), "kernel": 7},
        {"size": (4,), "kernel": 13, "groups": 8},
        {"size": (16, 5), "kernel": 5, "padding": "VALID", "groups": 2},
        {"size": (12, 3), "stride": 2},
        {"size": (8, 3), "stride": 2, "kernel": 1},
        {"size": (8,), "padding": [(-3, 5)]},
        {"size": (8,), "stride": 2, "padding": [(2, 4)], "groups": 4},
    ],
    ids=["wide halo", "halo past the image", "valid", "odd shards", "skips", "cropped", "padded"],
)
@pytest.mark.parametrize("mode", ["Explicit", "Auto", "annotated"])
def test_unaligned_shards(mode, options):
    jconv_layer, lax_layer, args = make_layers(**options)
    jconv_layer = jconv.sharded(spatial="d")(jconv_layer) if mode == "annotated" else jconv_layer
    assert get_collective_sizes(
        compile_and_check_step(
            SHARDING_MODES[mode][0], jconv_layer, lax_layer, args, (P(None, "d"), P(), P())
        )
    )


@pytest.mark.parametrize("axis_type", [EXPLICIT, AUTO])
def test_a_transposed_layer_exchanges_only_its_halo(axis_type):
    layer = functools.partial(jconv.conv_transpose, stride=2, activation="silu")
    args = make_normal_arrays((2, 32, 3, 8), (4, 4, 4, 8), (4,))
    collective_sizes = get_collective_sizes(
        compile_and_check_step(axis_type, layer, layer, args, (P(None, "d"), P(), P()))
    )
    assert (
        "all-gather" not in collective_sizes and collective_sizes["collective-permute"] <= 2 * 6 * 4
    )


CHANNEL_SPEC, WEIGHT_SPEC = P("d", None, None, "m"), P(None, None, None, "m")
CHANNEL_CASES = {
    "features": (1, (P("d"), WEIGHT_SPEC, P("m"))),
    "channels": (1, (CHANNEL_SPEC, P(None, None, "m"), P())),
    "groups": (4, (CHANNEL_SPEC, WEIGHT_SPEC, P("m"))),
    "depthwise": (8, (CHANNEL_SPEC, WEIGHT_SPEC, P("m"))),
    "channels and features": (1, (CHANNEL_SPEC, WEIGHT_SPEC, P("m"))),
    "part of a group": (2, (P(None, None, None, "d"), P(), P())),
    "kernel over the batch's axis": (1, (P("d"), P(None, None, None, "d"), P("d"))),
}


@pytest.mark.parametrize(
    ("case", "mode"), make_covering_cases(list(CHANNEL_CASES), ["Explicit", "Auto", "annotated"])
)
def test_channels_may_be_sharded(mode, case):
    groups, specs = CHANNEL_CASES[case]
    jconv_layer, lax_layer, args = make_layers(groups)
    jconv_layer = (
        jconv.sharded("d", features="m")(jconv_layer) if mode == "annotated" else jconv_layer
    )
    collective_sizes = get_collective_sizes(
        compile_and_check_step(SHARDING_MODES[mode][0], jconv_layer, lax_layer, args, specs)
    )
    if case in ("features", "depthwise") or (mode != "Auto" and case == "groups"):
        assert collective_sizes.keys() == {"all-reduce"}


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.int8])
def test_sharded_channels_are_summed_before_the_epilogue(dtype):
    args = [(3 * a).astype(dtype) for a in make_layers()[2]]
    layer = functools.partial(jconv.conv, activation="relu6")
    mesh, sharded = shard_arrays(EXPLICIT, args, CHANNEL_CASES["channels"][1])
    with jax.set_mesh(mesh):
        actual = jax.jit(layer)(*sharded)
    assert_trees_close(actual, layer(*args), 1e-2)


@pytest.mark.parametrize("mode", ["shard_map", "Explicit", "annotated"])
def test_selection_sees_one_shard(mode):
    (jconv_layer, _, args), (axis_type, wrap) = make_layers(4), SHARDING_MODES[mode]
    mesh, sharded = shard_arrays(axis_type, args, BATCH_SPECS)
    with jax.set_mesh(mesh):
        selections = jconv.explain(differentiate(wrap(jconv_layer)), *sharded)
    assert [(c.problem.geometry.batch, c.target.is_partitioned) for c in selections] == [
        (2, False)
    ] * 3


@pytest.mark.parametrize("inside", [False, True], ids=["around jit", "inside jit"])
def test_annotations_reach_an_accelerated_model(inside):
    _, lax_layer, args = make_layers(4)
    mesh, sharded = shard_arrays(AUTO, args, BATCH_SPECS)
    accelerated, annotate = jconv.accelerate(differentiate(lax_layer)), jconv.sharded(batch="d")
    step = jax.jit(annotate(accelerated)) if inside else annotate(jax.jit(accelerated))
    with jax.set_mesh(mesh):
        selections = jconv.explain(annotate(accelerated), *sharded)
        assert {each.problem.geometry.batch for each in selections} == {2}
        actual = step(*sharded)
    assert_trees_close(actual, differentiate(lax_layer)(*args))


def list_kernel_calls(compiled):
    """The result types and the name of each call of a generated kernel."""
    return sorted(re.findall(r'= (.*?) custom-call\(.*target="(jconv_\w+)"', compiled.as_text()))


@pytest.mark.parametrize("layer", LAYER_KINDS)
def test_an_auto_mesh_runs_the_kernels_of_shard_map(layer):
    jconv_layer, lax_layer, args = make_layers(*LAYER_KINDS[layer])
    automatic = compile_and_check_step(AUTO, jconv_layer, lax_layer, args, BATCH_SPECS)
    manual = compile_and_check_step(
        EXPLICIT, map_over_shards(jconv_layer), lax_layer, args, BATCH_SPECS
    )
    assert len(list_kernel_calls(automatic)) == 2
    assert list_kernel_calls(automatic) == list_kernel_calls(manual)


@pytest.mark.parametrize("axis_type", [EXPLICIT, AUTO])
def test_mesh_axes_in_reverse_order(axis_type):
    specs = (P(None, ("m", "d")), P(), P())
    compiled = compile_and_check_step(axis_type, *make_layers(size=(16, 3)), specs)
    assert "all-gather" not in get_collective_sizes(compiled)


def test_a_mesh_axis_that_a_reshape_divides():
    jconv_layer, lax_layer, args = make_layers(size=(4, 3))

    def merge_rows(layer):
        return lambda x, w, b: layer(x.reshape(2, 16, 3, 8), w, b)

    compiled = compile_and_check_step(
        AUTO, merge_rows(jconv_layer), merge_rows(lax_layer), args, BATCH_SPECS
    )
    assert list_kernel_calls(compiled) and "all-gather" not in get_collective_sizes(compiled)


def test_a_pallas_kernel_is_lowered_for_each_shard_of_an_auto_mesh(monkeypatch):
    """XLA calls the partition callback only when it compiles, so this test calls it itself."""
    computations = []
    partition = partitioning.partition_automatically
    monkeypatch.setattr(
        partitioning,
        "partition_automatically",
        lambda computation, *args: (
            computations.append(computation) or partition(computation, *args)
        ),
    )
    arrays = make_normal_arrays((8, 16, 16, 64), (3, 3, 1, 64), dtype=jnp.bfloat16)
    mesh, sharded = shard_arrays(AUTO, arrays, BATCH_SPECS)

    def lower_for_cuda(function):
        return jax.jit(function).trace(*sharded).lower(lowering_platforms=("cuda",)).as_text()

    with jax.set_mesh(mesh):
        assert "CustomSPMD" not in lower_for_cuda(functools.partial(jconv.conv, groups=64))
        layer = functools.partial(jconv.conv, groups=64, implementation="pallas")
        assert "CustomSPMDPartitioning" in lower_for_cuda(layer)
        split = MeshSplit((("d",), (), ()), (), (), ())
        text = lower_for_cuda(partitioning.partition_as(computations[0], split, mesh.abstract_mesh))
    assert "mosaic_gpu" in text and "2x16x16x64xbf16" in text


def test_the_persistent_cache_distinguishes_layers_of_equal_shapes(tmp_path):
    script = """if True:
        import sys, jax, numpy as np, jconv
        mesh = jax.sharding.Mesh(jax.devices(), "d")
        x = jax.device_put(-np.ones((8, 4, 4), "f4"), jax.NamedSharding(mesh, jax.P("d")))
        for activation in sys.argv[1:]:
            layer = lambda x: jconv.conv(x, np.ones((1, 4, 4), "f4"), activation=activation)
            print(jax.jit(layer)(x).max())
    """
    environment = os.environ | {
        "JAX_COMPILATION_CACHE_DIR": str(tmp_path),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
        "JAX_REMOVE_CUSTOM_PARTITIONING_PTR_FROM_CACHE_KEY": "1",
    }
    for activations, expected in [("relu relu1", "0.0 -1.0"), ("relu1", "-1.0")]:
        command = [sys.executable, "-c", script, *activations.split()]
        output = subprocess.check_output(command, env=environment, cwd=ROOT, text=True)
        assert output.split() == expected.split()


def test_names_are_checked_against_a_mesh_and_ignored_without_one():
    jconv_layer, lax_layer, args = make_layers()
    jconv_layer = jconv.sharded(batch="data")(jconv_layer)
    assert_trees_close(jconv_layer(*args), lax_layer(*args))
    with pytest.raises(ValueError, match=r"'data', but the mesh has \('d', 'm'\)"):
        jax.jit(jconv_layer)(*shard_arrays(AUTO, args, BATCH_SPECS)[1])
    with pytest.raises(ValueError, match="twice"), jconv.sharded("d", features="d"):
        pass
    with pytest.raises(TypeError, match="batch=0 must be the name"), jconv.sharded(0):
        pass


def test_export_on_an_auto_mesh():
    jconv_layer, lax_layer, args = make_layers(8)
    mesh, sharded = shard_arrays(AUTO, args, BATCH_SPECS)
    with jax.set_mesh(mesh):
        actual = jax.export.export(jax.jit(differentiate(jconv_layer)))(*sharded).call(*sharded)
    assert_trees_close(actual, differentiate(lax_layer)(*args))


@pytest.mark.parametrize("axis_type", [EXPLICIT, AUTO])
def test_lowering_and_export_for_an_abstract_mesh(axis_type):
    jconv_layer, _, args = make_layers()
    mesh = jax.sharding.AbstractMesh((8,), ("d",), (axis_type,))
    types = [
        jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=jax.NamedSharding(mesh, spec))
        for array, spec in zip(args, BATCH_SPECS)
    ]
    step = jax.jit(differentiate(jconv_layer))
    with jax.sharding.use_abstract_mesh(mesh):
        assert step.trace(*types).lower(lowering_platforms=("cuda",)).as_text()
        assert jax.export.export(step, platforms=["cpu"])(*types).nr_devices == 8


def test_an_auto_mesh_of_some_devices_in_another_order():
    jconv_layer, lax_layer, args = make_layers(size=(8, 4))
    mesh = jax.sharding.Mesh([jax.devices()[index] for index in (6, 1, 7, 3)], "d")
    x = jax.device_put(args[0], jax.NamedSharding(mesh, P(None, "d")))
    compiled = jax.jit(differentiate(jconv_layer)).lower(x, *args[1:]).compile()
    assert list_kernel_calls(compiled)
    assert_trees_close(compiled(x, *args[1:]), differentiate(lax_layer)(*args))


def test_two_processes():
    with socket.create_server(("127.0.0.1", 0)) as server:
        address = f"127.0.0.1:{server.getsockname()[1]}"
    command = [sys.executable, "-m", "tests.support.distributed_worker", address]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    env = os.environ | {"PYTHONPATH": str(ROOT)}
    processes = [subprocess.Popen([*command, str(rank)], env=env, **pipes) for rank in range(2)]
    try:
        outputs = [process.communicate(timeout=300)[0] for process in processes]
    finally:
        for process in processes:
            process.kill()
    assert [output.count("agrees with lax") for output in outputs] == [6, 6], outputs
