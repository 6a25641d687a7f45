"""`input_scale`, `input_shift`, `input_activation` and `conv_with_moments`."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P
from jax.experimental import checkify, jet

import jconv
from tests.support import reference
from tests.support.helpers import assert_trees_close, make_normal_arrays, run_lax_conv
from tests.support.meshes import AUTO, EXPLICIT, get_collective_sizes, shard_arrays

X, W, SCALE, SHIFT = make_normal_arrays((4, 6, 5, 20), (3, 3, 20, 24), (4, 20), (20,))
ARGS = (X, W / 8, SCALE, SHIFT)


def run_jconv_layer(x, w, scale, shift, **options):
    return jconv.conv_with_moments(
        x, w, input_scale=scale, input_shift=shift, input_activation="silu", **options
    )


def run_lax_layer(x, w, scale, shift):
    y = run_lax_conv(jax.nn.silu(x * scale[:, None, None] + shift[None, None, None]), w)
    return y, y.mean((1, 2)), y.var((1, 2))


def make_loss(layer):
    return lambda *args: sum(jnp.sum(jnp.sin(result)) for result in layer(*args))


def differentiate(layer):
    return jax.grad(make_loss(layer), (0, 1, 2, 3))


def list_fused_programs(function, *args):
    return [set(selection.fused_program_names) for selection in jconv.explain(function, *args)]


@pytest.mark.parametrize("implementation", [None, "winograd", "lax"])
@pytest.mark.parametrize("is_channels_first", [False, True])
def test_results_match_the_float64_reference(implementation, is_channels_first):
    normalized = np.float64(X) * SCALE[:, None, None] + SHIFT
    y = reference.compute_forward(reference.ACTIVATIONS["silu"](normalized), W, pads=1)
    options = {"implementation": implementation}
    if is_channels_first:
        options |= {"layout": "NCHW", "kernel_layout": "HWIO"}
    axes = (0, 3, 1, 2) if is_channels_first else (0, 1, 2, 3)
    actual = jax.jit(functools.partial(run_jconv_layer, **options))(
        X.transpose(axes), W, SCALE, SHIFT
    )
    for result, expected in zip(actual, (y.transpose(axes), y.mean((1, 2)), y.var((1, 2)))):
        reference.assert_close(result, expected)


def test_both_passes_are_fused():
    assert list_fused_programs(run_jconv_layer, *ARGS) == [{"elementwise x", "sums of output"}]
    backward = {"elementwise x", "elementwise y", "elementwise output", "sums of output"}
    assert list_fused_programs(differentiate(run_jconv_layer), *ARGS)[1:] == [backward] * 2


def test_the_normalized_input_is_not_saved():
    _, pull_back = jax.eval_shape(functools.partial(jax.vjp, run_jconv_layer), *ARGS)
    assert [leaf.shape for leaf in jax.tree.leaves(pull_back)].count(X.shape) == 1


def test_padding_follows_the_shift():
    x, w = np.zeros((1, 8, 8, 8), "f4"), np.ones((3, 3, 8, 8), "f4")
    y = jconv.conv(x, w, input_shift=np.ones(8, "f4"))
    assert (y[0, 0, 0, 0], y[0, 0, 4, 0], y[0, 4, 4, 0]) == (32, 48, 72)


@pytest.mark.parametrize("implementation", [None, "lax"])
def test_the_variance_is_accurate_at_a_mean_of_1000_deviations(implementation):
    (x,) = make_normal_arrays((2, 200, 200, 8))
    w, bias = np.eye(8, dtype="f4")[None, None], np.full(8, 1000, "f4")
    y, mean, variance = jconv.conv_with_moments(x, w, bias, implementation=implementation)
    np.testing.assert_allclose(mean, np.float64(y).mean((1, 2)), 2e-7)
    np.testing.assert_allclose(variance, np.float64(y).var((1, 2)), 1e-5)


def test_moments_of_a_bfloat16_layer_are_float32():
    x, w = X[0].astype(jnp.bfloat16), W.astype(jnp.bfloat16)
    y, mean, variance = jconv.conv_with_moments(x, w)
    assert (y.dtype, mean.dtype, variance.shape) == (jnp.bfloat16, jnp.float32, (24,))
    reference.assert_close(variance, np.float64(y).var((0, 1)))


def run_in_scan(layer):
    return lambda x, *args: jax.lax.map(lambda rows: layer(rows, *args), jnp.stack([x, -x]))


def map_over_weights(layer):
    return lambda x, w, *args: jax.vmap(lambda each: layer(x, each, *args))(jnp.stack([w, 2 * w]))


def differentiate_forward(layer):
    return lambda *args: jax.jvp(layer, args, args)[1]


def compute_taylor_series(layer):
    return lambda *args: jet.jet(lambda x: layer(x, *args[1:])[:2], args[:1], [[args[0], -args[0]]])


TRANSFORMATIONS = {
    "grad": differentiate,
    "jvp": differentiate_forward,
    "jvp of grad": lambda layer: differentiate_forward(differentiate(layer)),
    "grad of grad": lambda layer: differentiate(differentiate(layer)),
    "grad of vmap": lambda layer: differentiate(map_over_weights(layer)),
    "vmap of grad": lambda layer: map_over_weights(differentiate(layer)),
    "grad of scan": lambda layer: differentiate(run_in_scan(layer)),
    "grad of checkpoint": lambda layer: differentiate(jax.checkpoint(layer)),
    "jet": compute_taylor_series,
}


@pytest.mark.parametrize("name", TRANSFORMATIONS)
def test_transformations_match_lax(name):
    actual, expected = (
        jax.jit(TRANSFORMATIONS[name](layer))(*ARGS) for layer in (run_jconv_layer, run_lax_layer)
    )
    assert_trees_close(actual, expected, 1e-3)


def test_checkify_sees_inside_a_region():
    def get_error(layer, *args):
        return checkify.checkify(layer, checkify.nan_checks)(*args)[0].get()

    assert get_error(run_jconv_layer, *ARGS) is None
    args = 0 * X, W, SCALE * np.inf, SHIFT
    assert "nan generated" in get_error(run_jconv_layer, *args)


def test_export_with_a_symbolic_batch():
    (batch,) = jax.export.symbolic_shape("b")
    types = [jax.ShapeDtypeStruct((batch, *each.shape[1:]), "f4") for each in (X, SCALE)]
    for x_type, scale_type in (types, (X, SCALE)):
        exported = jax.export.export(jax.jit(differentiate(run_jconv_layer)))(
            x_type, W, scale_type, SHIFT
        )
        assert_trees_close(exported.call(*ARGS), jax.jit(differentiate(run_lax_layer))(*ARGS))


@pytest.mark.parametrize("mode", ["Auto", "Explicit", "shard_map"])
def test_a_sharded_batch_is_not_gathered(mode):
    specs, layer = (P("d"), P(), P("d"), P()), run_jconv_layer
    mesh, sharded = shard_arrays(AUTO if mode == "Auto" else EXPLICIT, ARGS, specs)
    if mode == "shard_map":
        layer = jax.shard_map(layer, in_specs=specs, out_specs=P("d"))
    with jax.set_mesh(mesh):
        compiled = jax.jit(differentiate(layer)).lower(*sharded).compile()
        actual = compiled(*sharded)
    assert_trees_close(actual, jax.jit(differentiate(run_lax_layer))(*ARGS))
    assert get_collective_sizes(compiled).keys() == {"all-reduce"}
    assert mode != "shard_map" or "jconv_program" in compiled.as_text()


def test_errors_name_the_argument():
    with pytest.raises(ValueError, match=r"input_scale has shape \(4, 1\).*\(20,\).*\(4, 20\)"):
        jconv.conv(X, W, input_scale=np.ones((4, 1)))
    with pytest.raises(TypeError, match="dtype int32, but moments need real floats"):
        jconv.conv_with_moments(np.int8(X), np.int8(W))
