"""JAX's other tools treat jconv's convolutions as they treat lax's."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, serialization
from jax import lax
from jax.experimental import checkify, jet

import jconv
from tests.support import reference
from tests.support.helpers import assert_trees_close, make_normal_arrays, run_lax_conv

X, W, BIAS = make_normal_arrays((2, 8, 7, 4), (3, 3, 4, 6), (6,))


def run_jconv_layer(x, w, bias):
    return jconv.conv(x, w, bias, activation="tanh")


def run_lax_layer(x, w, bias):
    return jnp.tanh(run_lax_conv(x, w) + bias[None, None, None])


def differentiate(layer):
    return jax.grad(lambda *args: jnp.sum(layer(*args) ** 2), (0, 1, 2))


def lower_for_cuda(function, *args):
    return jax.jit(function).trace(*args).lower(lowering_platforms=("cuda",)).as_text()


def test_checkify_reports_a_nan_from_each_pass():
    def get_error(function, *args):
        return checkify.checkify(function, checkify.nan_checks)(*args)[0].get()

    def pull_back(dy):
        return jax.vjp(jconv.conv, X, np.ones_like(W))[1](dy)

    infinities = np.ones_like(X) * np.float32([np.inf, -np.inf, 1, 1])
    assert get_error(jconv.conv, X, W) is None
    assert "jconv" in get_error(jconv.conv, infinities, np.ones_like(W))
    assert "jconv" in get_error(
        pull_back, np.ones((2, 8, 7, 1), "f4") * infinities[0, 0, 0, [0, 1] * 3]
    )


@pytest.mark.parametrize(
    "transform", [lambda layer: layer, differentiate], ids=["layer", "gradient"]
)
def test_jet_gives_the_taylor_series_of_lax(transform):
    primals = (X, W / 8, BIAS)
    series = [[primal * scale for scale in (0.5, -0.25, 0.1)] for primal in primals]
    actual, expected = (
        jax.jit(functools.partial(jet.jet, transform(layer)))(primals, series)
        for layer in (run_jconv_layer, run_lax_layer)
    )
    assert_trees_close(actual, expected, 1e-3)


@pytest.mark.parametrize("options", [{}, {"stride": 2, "dilation": 2}, {"groups": 2}], ids=str)
@pytest.mark.parametrize("is_backward", [False, True], ids=["forward", "backward"])
def test_lowered_flop_count_equals_that_of_lax(options, is_backward):
    x, w = make_normal_arrays((4, 17, 16, 32), (3, 3, 32 // options.get("groups", 1), 32))

    def lower(convolve):
        layer = functools.partial(convolve, **options)
        if not is_backward:
            return jax.jit(layer).lower(x, w)
        return jax.jit(lambda x, w, dy: jax.vjp(layer, x, w)[1](dy)).lower(
            x, w, jax.eval_shape(layer, x, w)
        )

    lowered = lower(jconv.conv)
    expected = lower(run_lax_conv).cost_analysis()["flops"]
    assert lowered.cost_analysis()["flops"] == pytest.approx(expected, rel=1e-3)
    compiled = lowered.compile().as_text()
    assert "custom-call" in compiled and not re.search(r" (conditional|reduce-window)\(", compiled)


@pytest.mark.parametrize(
    ("preset", "expected"),
    [("TF32_TF32_F32", None), ("BF16_BF16_F32", None), ("F32_F32_F32", "HIGHEST")],
)
@pytest.mark.parametrize("convolve", [jconv.conv, jconv.accelerate(run_lax_conv)])
def test_precision_presets(preset, expected, convolve):
    with jax.default_matmul_precision(preset):
        text = lower_for_cuda(lambda x, w: convolve(x, w), X, W)
    assert set(re.findall(r"HIGH\w*", text)) == {expected} - {None}
    explicit = functools.partial(jconv.conv, precision=lax.DotAlgorithmPreset[preset])
    assert set(re.findall(r"HIGH\w*", lower_for_cuda(explicit, X, W))) == {expected} - {None}


@pytest.mark.parametrize("dtype", [jnp.float8_e4m3fn, jnp.float8_e5m2])
@pytest.mark.parametrize("out_dtype", [jnp.bfloat16, jnp.float32])
def test_float8_with_a_wider_result(dtype, out_dtype):
    x, w = X.astype(dtype), W.astype(dtype)
    layer = functools.partial(jconv.conv, out_dtype=out_dtype)
    actual = layer(x, w, BIAS)
    assert actual.dtype == out_dtype
    reference.assert_close(
        actual, reference.compute_forward(np.float32(x), np.float32(w), pads=1) + BIAS
    )
    assert re.search(
        r"stablehlo.convolution.*\(tensor<\S+f8E\w+>, tensor<\S+f8E", lower_for_cuda(layer, x, w)
    )

    dy = np.full(actual.shape, 2.0**-12, out_dtype)  # zero in e4m3
    gradient = jax.vjp(lambda w: layer(x * 64 if dtype == jnp.float8_e5m2 else x, w), w)[1](dy)[0]
    assert gradient.dtype == dtype and np.any(np.float32(gradient))


def test_swish_is_silu():
    np.testing.assert_array_equal(
        *(jconv.conv(X, W, activation=name) for name in ("swish", "silu"))
    )


@pytest.mark.parametrize("name", ["Conv", "ConvTranspose"])
def test_flax_layer_without_spatial_axes(name):
    x = X[:, 0, 0]
    expected_layer = getattr(linen, name)(3, ())
    params = getattr(jconv.linen, name)(3, ()).init(jax.random.key(0), x)
    actual = getattr(jconv.linen, name)(3, ()).apply(params, x)
    assert_trees_close(actual, expected_layer.apply(params, x))


def check_serialization(function, x, argument, template):
    """``function(x, argument)`` is unchanged by a checkpoint and by a serialized export."""
    expected = function(x, argument)
    restored = serialization.from_bytes(template, serialization.to_bytes(argument))
    assert_trees_close(function(x, restored), expected, 0)
    exported = jax.export.export(jax.jit(function))(x, argument)
    assert_trees_close(jax.export.deserialize(exported.serialize()).call(x, argument), expected)


def test_quant_serializes():
    quantize = functools.partial(jconv.quantize, dtype="int8")
    check_serialization(quantize, X, jconv.Quant([0.5, 0.1, 0.2, 1], 3), jconv.Quant(1.0))


@pytest.mark.parametrize("implementation", [None, "fft"])
def test_prepared_weights_serialize(implementation):
    (w,), options = make_normal_arrays((5, 5, 4, 6)), {"padding": ["SAME", (1, 2)]}
    prepare = functools.partial(jconv.prepare, implementation=implementation, **options)
    prepared = prepare(w, X.shape)
    assert bool(prepared.transformed_weights) == bool(implementation)
    check_serialization(
        functools.partial(jconv.conv, **options), X, prepared, prepare(0 * w, X.shape)
    )


def test_restoring_differently_prepared_weights_is_an_error():
    (w,) = make_normal_arrays((5, 5, 4, 6))
    stored = serialization.to_bytes(jconv.prepare(w, X.shape, implementation="fft"))
    with pytest.raises(ValueError, match="create the target with the same arguments"):
        serialization.from_bytes(jconv.prepare(w, X.shape), stored)
