"""The meaning of each option of the public functions."""

import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jconv
from tests.support import reference
from tests.support.helpers import make_normal_arrays, make_seeds


def test_all_passes_match_literal_values():
    x, w = np.float32([[1], [2], [3]]), np.float32([[[1]], [[-2]]])
    dy, options = np.float32([[1], [-1], [2]]), {"padding": [(1, 0)]}
    assert jconv.conv(x, w, [0.5], **options).ravel().tolist() == [-1.5, -2.5, -3.5]
    assert jconv.conv_input_grad(dy, w, x.shape, **options).ravel().tolist() == [-3, 4, -4]
    assert jconv.conv_filter_grad(x, dy, w.shape, **options).ravel().tolist() == [3, 5]
    assert jconv.conv_bias_grad(dy).tolist() == [2]


@pytest.mark.parametrize("seed", make_seeds(6, 32))
def test_all_functions_match_reference_with_random_options(seed):
    rng = random.Random(seed)
    rank, groups = rng.choice([1, 2, 2, 3]), rng.choice([1, 1, 2])
    kernel_size, stride, dilation = (
        [rng.randint(1, maximum) for _ in range(rank)] for maximum in (3, 3, 2)
    )
    pads = [(rng.randint(-1, 2), rng.randint(-1, 2)) for _ in range(rank)]
    size = [step * (taps - 1) + rng.randint(3, 6) for taps, step in zip(kernel_size, dilation)]
    in_channels, out_channels = groups * rng.randint(1, 3), groups * rng.randint(1, 3)
    batch = rng.choice([(), (2,), (2, 3)])
    x, w, bias = make_normal_arrays(
        (int(np.prod(batch)), *size, in_channels),
        (*kernel_size, in_channels // groups, out_channels),
        out_channels,
    )
    geometry_options = {"stride": stride, "dilation": dilation, "groups": groups}
    y = reference.compute_forward(x, w, pads=pads, **geometry_options)
    dy, residual = make_normal_arrays(y.shape, y.shape, seed=1)

    spatial, is_channels_first = "DHW"[-rank:], rng.random() < 0.5
    layout = f"NC{spatial}" if is_channels_first else f"N{spatial}C"
    kernel_axes = rng.sample(range(rank + 2), rank + 2)
    options = {"padding": pads, "layout": layout, **geometry_options}
    options["kernel_layout"] = "".join((spatial + "IO")[axis] for axis in kernel_axes)

    def to_caller_layout(array):
        array = np.moveaxis(array, -1, 1) if is_channels_first else array
        return array.reshape(*batch, *array.shape[1:])

    caller_w = w.transpose(kernel_axes)
    dx = reference.compute_input_grad(dy, w, x.shape, pads=pads, **geometry_options)
    dw = reference.compute_filter_grad(x, dy, w.shape, pads=pads, **geometry_options)
    dx, dw = to_caller_layout(dx), dw.transpose(kernel_axes)
    db, y = dy.reshape(-1, out_channels).sum(0, np.float64), to_caller_layout(y + bias + residual)
    x, dy, residual = map(to_caller_layout, (x, dy, residual))

    @jax.jit
    def run_all_functions():
        output, vjp = jax.vjp(
            lambda *args: jconv.conv(*args, residual=residual, **options), x, caller_w, bias
        )
        return (
            output,
            *vjp(dy),
            jconv.conv_input_grad(dy, caller_w, x.shape, **options),
            jconv.conv_filter_grad(x, dy, caller_w.shape, **options),
            jconv.conv_bias_grad(dy, layout),
            jconv.conv_transpose(dy, caller_w, output_shape=x.shape, **options),
        )

    for actual, expected in zip(run_all_functions(), [y, dx, dw, db, dx, dw, db, dx], strict=True):
        reference.assert_close(actual, expected, options)


def test_four_spatial_axes():
    x, w = make_normal_arrays((1, 3, 4, 3, 2, 2), (2, 2, 1, 2, 2, 3))
    reference.assert_close(jconv.conv(x, w, padding="VALID"), reference.compute_forward(x, w))


def test_channels_first_takes_oihw_by_default():
    x, w = make_normal_arrays((2, 5, 6, 3), (3, 2, 3, 4))
    y = jconv.conv(x.transpose(0, 3, 1, 2), w.transpose(3, 2, 0, 1), padding=1, layout="nchw")
    reference.assert_close(y.transpose(0, 2, 3, 1), reference.compute_forward(x, w, pads=1))


@pytest.mark.parametrize("layout", ["NLC", "NHC", "nwc"])
def test_any_letter_names_a_1d_axis(layout):
    x, w = make_normal_arrays((1, 5, 2), (3, 2, 2))
    y = jconv.conv(x, w, layout=layout, kernel_layout="LIO")
    reference.assert_close(y, reference.compute_forward(x, w, pads=1))


def test_numpy_values_and_mixed_entries_as_options():
    x, w = make_normal_arrays((1, 7, 8, 2), (3, 3, 1, 2))
    y = jconv.conv(
        x.tolist(), w, stride=np.array([2, 1]), dilation=np.int64(1), groups=np.int32(2),
        padding=["causal", np.array([0, 3])], activation="ReLU", implementation="LAX",
    )  # fmt: skip
    expected = reference.compute_forward(x, w, groups=2, stride=(2, 1), pads=[(2, 0), (0, 3)])
    reference.assert_close(y, np.maximum(expected, 0))


@pytest.mark.parametrize(
    ("mode", "numpy_mode"), [("reflect", "reflect"), ("replicate", "edge"), ("circular", "wrap")]
)
def test_padding_modes(mode, numpy_mode):
    x, w = make_normal_arrays((2, 5, 6, 2), (3, 3, 2, 2))
    y, vjp = jax.vjp(lambda x: jconv.conv(x, w, padding=[(2, 1), (-1, 3)], padding_mode=mode), x)
    padded = np.pad(x, [(0, 0), (2, 1), (0, 3), (0, 0)], numpy_mode)[:, :, 1:]
    reference.assert_close(y, reference.compute_forward(padded, w))
    np.testing.assert_allclose(np.vdot(vjp(y)[0], x), np.vdot(y, y), rtol=1e-5)


def test_non_square_identity_kernel_preserves_input():
    x, w = np.arange(1.0, 10).reshape(3, 3, 1), np.float32([0, 1, 0]).reshape(1, 3, 1, 1)
    np.testing.assert_array_equal(jconv.conv(x, w, padding="HALF"), x)


@pytest.mark.parametrize("implementation", [None, "lax"])
def test_negative_padding_crops_a_pointwise_layer(implementation):
    x, w = make_normal_arrays((1, 15, 6, 8), (1, 1, 8, 4))
    y = jconv.conv(x, w, padding=((0, 0), (-5, 1)), implementation=implementation)
    reference.assert_close(y, reference.compute_forward(x, w, pads=((0, 0), (-5, 1))))


@pytest.mark.parametrize(
    ("options", "size"),
    [
        ({"padding": 0}, 17),
        ({"padding": "VALID"}, 17),
        ({"padding": "SAME"}, 16),
        ({"padding": 1, "output_padding": 1}, 16),
        ({"padding": "SAME", "output_shape": 15}, 15),
        ({"padding": 0, "dilation": 3, "output_padding": 2}, 23),
    ],
)
def test_conv_transpose_output_size(options, size):
    x, w = jnp.ones((1, 8, 8, 2)), jnp.ones((3, 3, 5, 2))
    y = jax.eval_shape(lambda: jconv.conv_transpose(x, w, stride=2, **options))
    assert y.shape == (1, size, size, 5)


def test_conv_transpose_with_pytorch_weights_groups_and_output_padding():
    # w is [in_channels, out_channels / groups, height, width].
    x, w, bias = make_normal_arrays((2, 4, 5, 5), (4, 3, 3, 3), (6,))
    y = jconv.conv_transpose(
        x,
        w,
        bias,
        stride=2,
        padding=1,
        output_padding=1,
        groups=2,
        layout="NCHW",
        activation="relu",
    )
    expected = np.zeros((2, 6, 12, 12))
    for channel, row, column in np.ndindex(4, 5, 5):  # each input adds a scaled kernel
        group_channels = slice(channel // 2 * 3, channel // 2 * 3 + 3)
        patch = expected[:, group_channels, 2 * row : 2 * row + 3, 2 * column : 2 * column + 3]
        patch += np.multiply.outer(x[:, channel, row, column], w[channel])
    reference.assert_close(y, np.maximum(expected[:, :, 1:11, 1:11] + bias[:, None, None], 0))


@pytest.mark.parametrize(
    ("x_dtype", "w_dtype", "out_dtype", "expected_dtype"),
    [
        ("bfloat16", "bfloat16", None, "bfloat16"),
        ("bfloat16", "bfloat16", "float32", "float32"),
        ("float32", "float32", "bfloat16", "bfloat16"),
        ("bfloat16", "float32", None, "float32"),
        ("bfloat16", "float16", None, "float32"),
        ("int8", "float16", None, "float16"),
        ("float32", "complex64", None, "complex64"),
        ("int16", "uint8", None, "int32"),
        ("bool", "bool", None, "int32"),
        ("int8", "int8", "float32", "float32"),
    ],
)
def test_result_dtype_follows_promotion(x_dtype, w_dtype, out_dtype, expected_dtype):
    x, w = make_normal_arrays((1, 9, 4), (3, 4, 2))
    x, w = abs(3 * x).astype(x_dtype), abs(3 * w).astype(w_dtype)
    y = jconv.conv(x, w, out_dtype=out_dtype)
    assert y.dtype == expected_dtype
    reference.assert_close(y, reference.compute_forward(x, w, pads=1))


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_narrow_floats_accumulate_in_float32(dtype):
    ones = jnp.ones((1, 8192, 1), dtype)
    assert jconv.conv_filter_grad(ones, ones, (1, 1, 1)).item() == 8192
    assert jconv.conv_bias_grad(ones).item() == 8192
    assert (
        jax.grad(lambda bias: jconv.conv(ones, ones[:, :1], bias).sum())(ones[0, 0]).item() == 8192
    )


def test_gradients_work_under_strict_dtype_promotion():
    x, w, bias = make_normal_arrays((1, 4, 4, 2), (3, 3, 2, 2), (2,), dtype=jnp.bfloat16)
    with jax.numpy_dtype_promotion("strict"):
        y, vjp = jax.vjp(lambda *args: jconv.conv(*args, activation="gelu"), x, w, bias)
        assert {a.dtype for a in (y, *vjp(y))} == {x.dtype}


def test_python_scalar_does_not_promote_the_result():
    x = jnp.ones((1, 2, 1), jnp.bfloat16)
    y = jconv.conv(x, x[:, :1], residual=0.5)
    assert (y.dtype, y.ravel().tolist()) == (x.dtype, [1.5, 1.5])


def test_broadcast_residual_and_callable_activation():
    x, w, residual = make_normal_arrays((2, 3, 5), (4, 3, 3), (4, 1))
    y = jconv.conv(x, w, residual=residual, layout="NCW", activation=lambda z: z.cumsum(-1))
    expected = reference.compute_forward(x.swapaxes(1, 2), w.transpose(2, 1, 0), pads=1).swapaxes(
        1, 2
    )
    reference.assert_close(y, (expected + residual).cumsum(-1))


@pytest.mark.parametrize(
    ("name", "constants", "expected"),
    [
        ("leaky_relu", {"alpha": 0.2}, [-0.4, 3]),
        ("elu", {"alpha": 0.1}, [0.1 * np.expm1(-2), 3]),
        ("selu", {"alpha": 2, "scale": 3}, [6 * np.expm1(-2), 9]),
        ("hard_tanh", {"min": -1.5, "max": 2}, [-1.5, 2]),
    ],
)
def test_activation_constants(name, constants, expected):
    y = jconv.conv([[-2.0], [3.0]], [[[1.0]]], activation=jconv.Activation(name, **constants))
    reference.assert_close(y.ravel(), expected)


def test_empty_batch_gives_zero_parameter_gradients():
    x, w, bias = make_normal_arrays((0, 5, 5, 2), (3, 3, 2, 4), (4,))
    y, vjp = jax.vjp(jconv.conv, x, w, bias)
    dx, dw, db = vjp(y)
    assert (y.shape, dx.shape, dw.shape) == ((0, 5, 5, 4), x.shape, w.shape)
    assert not dw.any() and not db.any()
