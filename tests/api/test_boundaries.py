"""``padding_mode`` and ``upsample`` against the float64 reference."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx
from jax import P, lax

import jconv
from jconv.primitive import boundaries
from tests.support.boundary_reference import compute_passes
from tests.support.helpers import (
    assert_trees_close,
    list_passes,
    make_case,
    make_normal_arrays,
    make_seeds,
)
from tests.support.meshes import AUTO, EXPLICIT, get_collective_sizes, shard_arrays
from tests.support.reference import assert_close

MODES = ["zeros", "reflect", "symmetric", "replicate", "circular"]
SAME = [(1, 1), (1, 1)]
LAYER_OPTIONS = {
    "modes": {"padding_mode": ("circular", "symmetric")},
    "upsample": {"upsample": 2},
    "both": {"upsample": 2, "padding_mode": "reflect"},
}


def compute_same_passes(x, w, padding_mode="zeros", upsample=1):
    return compute_passes(x, w, SAME, padding_mode, upsample)


def generate_layer(seed):
    """A random ``x``, ``w``, ``padding``, ``padding_mode``, and the other options of a layer."""
    rng, rank = np.random.default_rng(seed), 1 + seed % 3
    groups, kernel_size = int(rng.integers(1, 3)), rng.integers(1, 4, rank)
    dilation, stride = rng.integers(1, 4, rank), rng.choice([1, 1, 1, 2], rank)
    size, pads = rng.integers(2, 6, rank), rng.integers(-1, 7, (rank, 2))
    pads[:, 1] = np.maximum(pads[:, 1], dilation * (kernel_size - 1) + 1 - size - pads[:, 0])
    x, w = make_normal_arrays((2, *size, 2 * groups), (*kernel_size, 2, 3 * groups), seed=seed)
    modes = [MODES[(seed + 2 * axis) % 5] for axis in range(rank)]
    options = {"stride": stride.tolist(), "dilation": dilation.tolist(), "groups": groups}
    return x, w, pads.tolist(), modes, options


@pytest.mark.parametrize("seed", make_seeds(5, 60))
def test_all_passes_match_reference_in_each_mode(seed):
    x, w, pads, modes, options = generate_layer(seed)
    y, compute_gradients = compute_passes(x, w, pads, modes, **options)
    dy, bias = make_normal_arrays(y.shape, x.shape[-1])
    dx, dw = compute_gradients(dy)
    options |= {"padding": pads, "padding_mode": modes}

    @jax.jit
    def run_passes(x, w, dy):
        return (
            jconv.conv(x, w, **options),
            jconv.conv_input_grad(dy, w, x.shape, **options),
            jconv.conv_filter_grad(x, dy, w.shape, **options),
            jconv.conv_transpose(dy, w, bias, output_shape=x.shape, activation="relu", **options),
        )

    for actual, expected in zip(run_passes(x, w, dy), (y, dx, dw, np.maximum(dx + bias, 0))):
        assert_close(actual, expected)


@pytest.mark.parametrize("seed", make_seeds(6, 90))
def test_upsampled_layer_and_gradients_match_reference(seed):
    x, w, pads, modes, options = generate_layer(seed)
    upsample = [2 + seed // 3 % 2, 2, 1][: len(pads)]
    y, compute_gradients = compute_passes(x, w, pads, modes, upsample, **options)
    dy, bias = make_normal_arrays(y.shape, y.shape[-1])
    options |= {"padding": pads, "padding_mode": modes, "upsample": upsample}

    @jax.jit
    def run_step(x, w, dy):
        layer = functools.partial(jconv.conv, bias=bias, residual=dy, activation="relu", **options)
        y, vjp = jax.vjp(layer, x, w)
        return y, *vjp(dy)

    y = np.maximum(y + bias + dy, 0)
    for actual, expected in zip(run_step(x, w, dy), (y, *compute_gradients(dy * (y > 0)))):
        assert_close(actual, expected)


@pytest.mark.parametrize("seed", make_seeds(3, 45))
def test_recomputed_strips_match_reference(seed, monkeypatch):
    monkeypatch.setattr(boundaries, "_has_thin_strips", lambda geometry, modes: True)
    x, w, pads, modes, options = generate_layer(seed + 101)
    y, _ = compute_passes(x, w, pads, modes, **options)
    residual, bias = make_normal_arrays(y.shape, y.shape[-1])
    layout, axis = [("channels_last", -1), ("channels_first", 1)][seed % 2]
    actual = jconv.conv(
        np.moveaxis(x, -1, axis), w, bias, residual=np.moveaxis(residual, -1, axis),
        padding=pads, padding_mode=modes, activation="relu",
        layout=layout, kernel_layout="DHW"[-len(pads) :] + "IO", **options,
    )  # fmt: skip
    assert_close(actual, np.moveaxis(np.maximum(y + bias + residual, 0), -1, axis))


def test_large_stencil_has_no_padded_copy_and_keeps_nan_placement():
    x, w, dy = make_normal_arrays((1, 384, 384, 1), (3, 3, 1, 1), (1, 384, 384, 1))
    layer = functools.partial(jconv.conv, padding_mode="circular")
    compiled = jax.jit(layer).lower(x, w).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < x.nbytes / 4
    y, compute_gradients = compute_same_passes(x, w, "circular")
    assert_close(compiled(x, w), y)
    for actual, expected in zip(jax.vjp(layer, x, w)[1](dy), compute_gradients(dy)):
        assert_close(actual, expected)
    x[0, 0, 0] = np.nan
    rows, columns = np.nonzero(np.isnan(compiled(x, w))[0, ..., 0])
    assert len(rows) == 9 and set(rows) == set(columns) == {0, 1, 383}


def test_upsampled_passes_do_four_ninths_of_the_arithmetic():
    x, w = make_normal_arrays((1, 8, 8, 4), (3, 3, 4, 4))
    step = jax.value_and_grad(lambda x, w: jconv.conv(x, w, upsample=2).sum(), (0, 1))
    flop_counts = [selected.problem.geometry.flops for selected in jconv.explain(step, x, w)]
    assert flop_counts == [2 * 16 * 16 * 4 * 4 * 4] * 3


@pytest.mark.parametrize("dtype", ["int8", "bfloat16", "float8_e4m3fn", "complex64"])
def test_sums_of_small_integers_are_exact(dtype):
    rng = np.random.default_rng(0)
    x, w = (rng.integers(-15, 16, shape).astype(float) for shape in ((1, 4, 2), (3, 2, 2)))
    options = {"out_dtype": {"int8": "int32", "complex64": dtype}.get(dtype, "float32")}
    narrow_x, narrow_w = jnp.asarray(x, dtype), jnp.asarray(w, dtype)
    actual = jconv.conv(narrow_x, narrow_w, upsample=2, **options)
    np.testing.assert_array_equal(actual, compute_passes(x, w, [(1, 1)], upsample=2)[0])
    actual = jconv.conv_transpose(narrow_x, narrow_w, padding_mode="replicate", **options)
    np.testing.assert_array_equal(actual, compute_passes(x, w, [(1, 1)], "replicate")[1](x)[0])


def test_jvp_vmap_scan_and_export():
    options = LAYER_OPTIONS["both"]
    x, w, tangent = make_normal_arrays((2, 3, 4, 2), (3, 3, 2, 2), (3, 3, 2, 2))
    layer = functools.partial(jconv.conv, **options)
    y, y_tangent = (compute_same_passes(x, each, **options)[0] for each in (w, tangent))
    assert_close(jax.jvp(functools.partial(layer, x), (w,), (tangent,))[1], y_tangent)
    assert_close(jax.vmap(layer, (None, 0))(x, np.stack([w, tangent])), np.stack([y, y_tangent]))
    assert_close(lax.map(lambda example: layer(example, w), x), y)
    types = jax.export.symbolic_args_specs((x, w), ("n, h, _, _", None), constraints=["h >= 2"])
    assert_close(jax.export.export(jax.jit(layer))(*types).call(x, w), y)


@pytest.mark.parametrize(
    "implementation",
    ["lax", pytest.param("gpu_interpret", marks=pytest.mark.kernel)],
)
def test_other_backends_run_the_merged_filter(implementation):
    x, w = make_normal_arrays((1, 4, 4, 32), (3, 3, 32, 32))
    layer = functools.partial(jconv.conv, implementation=implementation, **LAYER_OPTIONS["both"])
    ((conv_kind, algorithm),) = list_passes(layer, x, w)
    assert conv_kind == "input_grad" and (algorithm == "lax") == (implementation == "lax")
    assert_close(layer(x, w), compute_same_passes(x, w, "reflect", 2)[0], tolerance=2e-3)


@pytest.mark.parametrize(
    ("name", "axis_type", "spec"),
    [
        make_case(name, axis_type, spec, is_default=(i + j + k) % 4 == 0)
        for i, name in enumerate(LAYER_OPTIONS)
        for j, axis_type in enumerate([EXPLICIT, AUTO])
        for k, spec in enumerate([P("d", "m"), P("d"), P("d", None, None, "m")])
    ],
    ids=str,
)
def test_sharded_gradients_match_reference(name, axis_type, spec):
    x, w = make_normal_arrays((4, 8, 4, 2), (3, 3, 2, 2))
    y, compute_gradients = compute_same_passes(x, w, **LAYER_OPTIONS[name])
    step = jax.grad(lambda x, w: jnp.sum(jconv.conv(x, w, **LAYER_OPTIONS[name]) ** 2), (0, 1))
    mesh, arrays = shard_arrays(axis_type, (x, w), (spec, P()))
    with jax.set_mesh(mesh):
        compiled = jax.jit(step).lower(*arrays).compile()
    for actual, expected in zip(compiled(*arrays), compute_gradients(2 * y)):
        assert_close(actual, expected)
    if spec == P("d") or (axis_type, spec) == (EXPLICIT, P("d", "m")):  # otherwise XLA may gather
        assert get_collective_sizes(compiled).get("all-gather", 0) < x.size


def test_adjoint_on_an_explicit_mesh_and_in_shard_map():
    x, w = make_normal_arrays((4, 8, 4, 2), (3, 3, 2, 2))
    expected, _ = compute_same_passes(x, w, "circular")[1](x)
    layer = functools.partial(jconv.conv_transpose, padding_mode="circular")
    mesh, arrays = shard_arrays(EXPLICIT, (x, w), (P("d", "m"), P()))
    with jax.set_mesh(mesh):
        actual = layer(*arrays)
        assert actual.sharding.spec == P("d", "m", None, None)
        per_shard = jax.jit(jax.shard_map(layer, out_specs=P("d")))
        assert_close(per_shard(jax.reshard(arrays[0], P("d")), arrays[1]), expected)
    assert_close(actual, expected)


@pytest.mark.parametrize(
    "options",
    [{}, {"padding": "REFLECT"}, {"padding": 1, "input_dilation": 2}],
    ids=["default", "reflect", "input_dilation"],
)
def test_flax_layers_equal_flax_on_the_enlarged_input(options):
    (x,) = make_normal_arrays((2, 3, 4, 2))
    enlarged = x.repeat(2, 1).repeat(3, 2)
    stock = linen.Conv(3, (3, 3), **options)
    params = stock.init(jax.random.key(0), enlarged)
    expected = stock.apply(params, enlarged)
    layer = jconv.linen.Conv(3, (3, 3), upsample=(2, 3), **options)
    assert_trees_close(layer.apply(params, x), expected)
    layer = jconv.nnx.Conv(2, 3, (3, 3), upsample=(2, 3), rngs=nnx.Rngs(0), **options)
    layer.kernel[...] = params["params"]["kernel"]
    assert_trees_close(layer(x), expected)


@pytest.mark.parametrize("groups", [1, 2])
def test_upsampling_with_channels_first(groups):
    x, w = make_normal_arrays((2, 3, 4, 4), (3, 3, 4 // groups, 6))
    y, compute_gradients = compute_passes(x, w, SAME, "circular", 2, groups=groups)

    def run_layer(x, w):
        options = {"groups": groups, "padding_mode": "circular", "upsample": 2, "layout": "NCHW"}
        y = jconv.conv(x.transpose(0, 3, 1, 2), w.transpose(3, 2, 0, 1), **options)
        return y.transpose(0, 2, 3, 1)

    step = jax.jit(jax.grad(lambda x, w: jnp.sum(run_layer(x, w) ** 2) / 2, (0, 1)))
    for actual, expected in zip(step(x, w), compute_gradients(y)):
        assert_close(actual, expected)


def test_prepared_weights_and_empty_batch():
    x, w = make_normal_arrays((2, 3, 4, 2), (3, 3, 2, 2))
    actual = jconv.conv(x, jconv.prepare(w, x.shape), upsample=2)
    assert_close(actual, compute_same_passes(x, w, upsample=2)[0])
    assert jconv.conv(x[:0], w, **LAYER_OPTIONS["both"]).shape == (0, 6, 8, 2)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"padding_mode": ["circular"]}, "has 1 entries for a 2-D"),
        ({"padding_mode": ["circular", "mirror"]}, r"padding_mode\[1\]='mirror'"),
        ({"upsample": 0}, "upsample=0 must be at least 1"),
        ({"upsample": (2, 2, 2)}, "has 3 entries for a 2-D"),
    ],
)
def test_invalid_option_raises(options, message):
    with pytest.raises(ValueError, match=message):
        jconv.conv(np.ones((1, 4, 4, 1)), np.ones((3, 3, 1, 1)), **options)
