"""Keras and Equinox layers agree with jconv, with arguments mapped as in docs/porting.md."""

import jax
import numpy as np
import pytest

import jconv
from tests.support.helpers import assert_trees_close, make_normal_arrays

pytestmark = pytest.mark.integration


@pytest.mark.parametrize(
    ("layer_name", "keras_options", "jconv_options"),
    [
        ("Conv2D", {"strides": 2, "groups": 2}, {"stride": 2, "groups": 2, "padding": "VALID"}),
        (
            "Conv2D",
            {"data_format": "channels_first", "padding": "same", "activation": "relu"},
            {"layout": "channels_first", "kernel_layout": "HWIO", "activation": "relu"},
        ),
        ("Conv1D", {"padding": "causal", "dilation_rate": 2}, {"padding": "CAUSAL", "dilation": 2}),
        ("DepthwiseConv2D", {"depth_multiplier": 2, "padding": "same"}, {"groups": 6}),
        ("Conv2DTranspose", {"strides": 2, "padding": "same"}, {"stride": 2}),
        ("Conv2DTranspose", {"strides": 2}, {"stride": 2, "padding": "VALID"}),
    ],
)
def test_keras_layer_matches(layer_name, keras_options, jconv_options):
    keras = pytest.importorskip("keras")
    is_depthwise = layer_name == "DepthwiseConv2D"
    if not is_depthwise:
        keras_options = {"filters": 4, **keras_options}
    # A random initializer would be compiled for each shape.
    initializer = {"depthwise_initializer" if is_depthwise else "kernel_initializer": "zeros"}
    layer = getattr(keras.layers, layer_name)(kernel_size=3, **keras_options, **initializer)
    (x,) = make_normal_arrays((2, 7, 6) if layer_name == "Conv1D" else (2, 6, 7, 6))
    layer.build(x.shape)
    w, bias = make_normal_arrays(layer.kernel.shape, layer.bias.shape, seed=1)
    layer.set_weights([w, bias])
    if is_depthwise:
        w = w.reshape(3, 3, 1, -1)
    function = jconv.conv_transpose if layer_name == "Conv2DTranspose" else jconv.conv
    assert_trees_close(function(x, w, bias, **jconv_options), layer(x))


@pytest.mark.parametrize(
    "options",
    [
        {"stride": 2, "groups": 2, "padding": "SAME_LOWER"},
        {"dilation": 2, "padding": 1, "padding_mode": "REPLICATE"},
    ],
)
def test_equinox_conv_matches(options):
    equinox = pytest.importorskip("equinox")
    layer = equinox.nn.Conv2d(4, 4, 3, **options, key=jax.random.key(0))
    (x,) = make_normal_arrays((4, 6, 7))
    actual = jconv.conv(x[None], layer.weight, layer.bias.ravel(), layout="NCHW", **options)
    assert_trees_close(actual[0], layer(x))


def test_equinox_conv_transpose_matches():
    equinox = pytest.importorskip("equinox")
    options = {"stride": 2, "padding": 1, "output_padding": 1}
    layer = equinox.nn.ConvTranspose2d(4, 4, 3, **options, key=jax.random.key(0))
    (x,) = make_normal_arrays((4, 6, 7))
    w = np.asarray(layer.weight)[..., ::-1, ::-1].swapaxes(0, 1)
    actual = jconv.conv_transpose(x[None], w, layer.bias.ravel(), layout="NCHW", **options)
    assert_trees_close(actual[0], layer(x))
