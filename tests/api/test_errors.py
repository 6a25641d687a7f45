"""Each invalid argument raises an error that names the argument, its value and the likely fix."""

import re

import jax
import numpy as np
import pytest

import jconv

X, W, DY = (np.zeros(shape, np.float32) for shape in [(2, 8, 8, 4), (3, 3, 4, 6), (2, 8, 8, 6)])


def expect_error(*message_parts):
    return pytest.raises((ValueError, TypeError), match=".*".join(map(re.escape, message_parts)))


@pytest.mark.parametrize(
    ("changes", "message_parts"),
    [
        ({"x": X.transpose(0, 3, 1, 2)}, ['x has 8 channels in layout "NHWC"', 'is x "NCHW"?']),
        ({"x": X[0, 0]}, ["x has shape (8, 4)", "channel axis"]),
        ({"x": "photo.png"}, ["x is a str", "pass an array"]),
        ({"x": X[:, :2], "padding": "VALID"}, ["does not fit", "(2, 8)", "add padding"]),
        ({"x": X[:, :2], "padding": "VALID", "stride": 2}, ["does not fit"]),
        ({"w": W[0, 0]}, ["w has shape (4, 6)", "spatial axes"]),
        ({"w": W[:0]}, ["w has shape (0, 3, 4, 6)", "at least 1"]),
        ({"w": W[:, :, :2]}, ["w expects 2", "groups=2?"]),
        ({"w": W.transpose(3, 2, 0, 1)}, ["w expects 3", "kernel_layout"]),
        ({"bias": np.zeros(4)}, ["bias has shape (4,)", "pass shape (6,)"]),
        ({"residual": X}, ["residual has shape (2, 8, 8, 4)", "(2, 8, 8, 6)"]),
        ({"stride": 0}, ["stride=0", "at least 1"]),
        ({"stride": 1.5}, ["stride=1.5", "pass an int"]),
        ({"stride": (1, 1, 1)}, ["stride=(1, 1, 1)", "2 spatial axes"]),
        ({"dilation": (1, 0)}, ["dilation[1]=0", "at least 1"]),
        ({"groups": 4}, ["groups=4", "6 features"]),
        ({"groups": True}, ["groups=True", "pass an int"]),
        ({"padding": "SAM"}, ["padding='SAM'", "did you mean 'SAME'?"]),
        ({"padding": [(1, 1)]}, ["padding=[(1, 1)]", "for each spatial axis"]),
        ({"padding": [(1, 1, 1), 0]}, ["padding[0]=(1, 1, 1)", "(before, after)"]),
        ({"padding": None}, ["padding=None"]),
        ({"padding_mode": "edge"}, ["padding_mode='edge'", "'replicate'"]),
        ({"layout": "NHCW"}, ["layout='NHCW'", '"NCHW"']),
        ({"layout": "NWC"}, ["layout='NWC'", "use 'NHWC'"]),
        ({"kernel_layout": "HWII"}, ["kernel_layout='HWII'", "'HWIO'"]),
        ({"activation": "rleu"}, ["activation='rleu'", "did you mean 'relu'?"]),
        ({"activation": 6}, ["activation=6", "must be a name"]),
        ({"activation": "relu", "x": X * 1j}, ["activation='relu'", "complex64"]),
        ({"precision": "best"}, ["precision='best'", "'highest'"]),
        ({"out_dtype": "text"}, ["out_dtype='text'", "jnp.float32"]),
        ({"out_dtype": "float32", "x": X * 1j}, ["out_dtype=float32", "imaginary"]),
        ({"implementation": "cudnn"}, ["implementation='cudnn'", "'lax'"]),
        ({"implementation": "pallas"}, ["implementation='pallas'", "no Pallas kernel for cpu"]),
        ({"implementation": "depthwise"}, ["'depthwise'", "not 4", "implementation=None"]),
        ({"implementation": "winograd", "precision": "highest"}, ['"highest" rules it out']),
    ],
)
def test_conv_rejects_invalid_arguments(changes, message_parts):
    with expect_error(*message_parts):
        jconv.conv(**{"x": X, "w": W, **changes})


@pytest.mark.parametrize(
    ("changes", "message_parts"),
    [
        ({"x": X}, ["x has 4 channels", "axis O"]),
        ({"output_padding": 1}, ["output_padding=(1, 1)", "padding='SAME'", "output_shape"]),
        ({"output_padding": 2, "padding": 0}, ["output_padding=(2, 2)", "less than stride"]),
        ({"output_padding": 1, "output_shape": 16}, ["both set the size"]),
        ({"output_shape": (20, 16)}, ["output_shape=(20, 16)", "(15, 16)"]),
        ({"output_shape": (3, 16, 16, 4)}, ["output_shape=(3, 16, 16, 4)", "(2, _, _, 4)"]),
        ({"padding": 9}, ["leaves an output of size (-1, -1)", "less padding"]),
    ],
)
def test_conv_transpose_rejects_invalid_arguments(changes, message_parts):
    with expect_error(*message_parts):
        jconv.conv_transpose(**{"x": DY, "w": W, "stride": 2, **changes})


def test_gradient_functions_reject_invalid_shapes():
    with expect_error("dy has shape (2, 8, 8, 6)", "(2, 4, 4, 6)", "of the forward call"):
        jconv.conv_input_grad(DY, W, X.shape, stride=2)
    with expect_error("dy has shape (1, 8, 8, 6)", "(2, 8, 8, 6)"):
        jconv.conv_filter_grad(X, DY[:1], W.shape)
    with expect_error("kernel_shape=3", ".shape"):
        jconv.conv_filter_grad(X, DY, 3)
    with expect_error("dy has shape (6,)", '"NCHW"'):
        jconv.conv_bias_grad(DY[0, 0, 0], "NCHW")


@pytest.mark.parametrize(
    ("shape", "options", "message"),
    [
        ((1, 2**32, 1), {}, "the input size is 4294967296"),
        ((2**30, 4, 1), {}, "the batch is"),
        ((1, 4, 1), {"padding": 10**18}, "the padded size is"),
        ((1, 4, 1), {"padding": [(2**40, -(2**40))]}, "the padding is"),
        ((1, 4, 1), {"stride": 10**30}, "the stride is"),
    ],
)
def test_sizes_beyond_32_bit_indexing_are_rejected(shape, options, message):
    x = jax.ShapeDtypeStruct(shape, X.dtype)
    with expect_error(message, "under 2^30"):
        jax.eval_shape(lambda x: jconv.conv(x, W[0, :, :1], **options), x)


def test_traced_option_is_rejected():
    with expect_error("stride is traced", "static_argnames"):
        jax.jit(jconv.conv)(X, W, stride=2)


def test_activation_rejects_invalid_constants():
    with expect_error("'relu' got alpha=0.1", "no constants"):
        jconv.Activation("relu", alpha=0.1)
    with expect_error("min must not exceed max"):
        jconv.Activation("hard_tanh", min=2)


def test_conv_spec_rejects_invalid_arguments():
    with expect_error("groups=3", "4 channels", "features=6"):
        jconv.ConvSpec(X.shape, 6, 3, groups=3)
    with expect_error("features=0", "at least 1"):
        jconv.ConvSpec(X.shape, 0, 3)
    with expect_error("does not fit", "kernel_size covers (9, 9)"):
        jconv.ConvSpec(X.shape, 6, 9, padding="VALID")
