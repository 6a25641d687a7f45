"""``jconv.conv_general_dilated`` against lax."""

import functools
import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx
from jax import P, lax

import jconv
from jconv.autotuning import random_problems
from tests.support import lax_cases
from tests.support.helpers import (
    assert_trees_close,
    list_passes,
    list_primitives,
    make_normal_arrays,
    make_seeds,
)

NHWC = ("NHWC", "HWIO", "NHWC")


def add_gradients(conv):
    def compute_output_and_grads(lhs, rhs):
        y, vjp = jax.vjp(conv, lhs, rhs)
        return y, vjp(jnp.cos(jnp.arange(y.size, dtype=y.dtype).reshape(y.shape)))

    return compute_output_and_grads


@pytest.mark.parametrize("seed", make_seeds(10, 80))
def test_random_call_and_its_gradients_match_lax(seed):
    shapes, options = lax_cases.generate_call(seed)
    args = make_normal_arrays(*shapes)
    jconv_function, lax_function, reference_function = (
        add_gradients(functools.partial(conv, **options))
        for conv in (
            jconv.conv_general_dilated,
            lax.conv_general_dilated,
            lax_cases.run_prepadded_lax_conv,
        )
    )
    expected = jax.jit(reference_function)(*args)
    assert_trees_close(jax.jit(jconv_function)(*args), expected, 1e-5)
    assert_trees_close(jconv.accelerate(lax_function)(*args), expected, 1e-5)
    if expected[0].size and expected[0].ndim > 2:
        for fn in (jconv_function, jconv.accelerate(lax_function)):
            assert "conv_general_dilated" not in list_primitives(fn, *args)


def test_signature_matches_lax():
    actual, expected = (
        [
            (parameter.name, parameter.default, parameter.kind)
            for parameter in inspect.signature(function).parameters.values()
        ]
        for function in (jconv.conv_general_dilated, lax.conv_general_dilated)
    )
    assert actual == expected


@pytest.mark.parametrize(
    ("dtype", "preferred"),
    [
        ("bfloat16", None),
        ("bfloat16", "float32"),
        ("float16", "float32"),
        ("float32", "float64"),
        ("complex64", None),
        ("int8", None),
        ("int8", "int16"),
        ("int8", "int32"),
        ("int8", "float32"),
        ("uint8", None),
        ("uint8", "int32"),
        ("uint32", None),
        ("uint32", "uint64"),
        ("int64", None),
        ("float8_e4m3fn", "float32"),
    ],
)
@pytest.mark.parametrize("groups", [1, pytest.param(4, marks=pytest.mark.exhaustive)])
def test_dtype_combination_matches_lax(dtype, preferred, groups):
    shapes = (2, 4, 7), (4, 4 // groups, 3)
    with jax.enable_x64("64" in (preferred or dtype)):
        args = random_problems.generate_arrays(
            [jax.ShapeDtypeStruct(shape, dtype) for shape in shapes]
        )
        actual, expected = (
            conv(*args, (1,), "SAME", feature_group_count=groups, preferred_element_type=preferred)
            for conv in (jconv.conv_general_dilated, lax.conv_general_dilated)
        )
    if expected.dtype.kind in "iu":  # both overflow in the same way
        np.testing.assert_array_equal(actual, expected, strict=True)
    assert_trees_close(actual, expected, 1e-2 if expected.dtype == jnp.bfloat16 else 1e-5)


@pytest.mark.parametrize(
    ("lhs", "rhs", "padding"),
    [
        ((0, 2, 5), (3, 2, 2), "SAME"),
        ((1, 2, 2), (3, 2, 5), "VALID"),
        ((1, 0, 5), (3, 0, 2), "SAME"),
        ((1, 2, 0), (3, 2, 2), [(2, 2)]),
    ],
)
def test_empty_arrays_match_lax(lhs, rhs, padding):
    actual, expected = (
        add_gradients(lambda a, b, conv=conv: conv(a, b, (1,), padding))(
            *make_normal_arrays(lhs, rhs)
        )
        for conv in (jconv.conv_general_dilated, lax.conv_general_dilated)
    )
    assert_trees_close(actual, expected, 0)


def test_weak_types_stay_weak():
    args = jnp.full((1, 1, 4), 2.0), jnp.full((1, 1, 2), 3.0), (1,), "VALID"
    actual, expected = jconv.conv_general_dilated(*args), lax.conv_general_dilated(*args)
    assert jax.typeof(actual) == jax.typeof(expected)


def test_options_as_lists_and_numpy_values():
    args = make_normal_arrays((2, 6, 6, 4), (3, 3, 2, 4))
    actual = jconv.conv_general_dilated(
        *args, np.array([2, 1]), np.array([[1, 0], [2, 2]]), [1, 2], range(1, 3), list(NHWC),
        np.int64(2), precision=["highest", "highest"],
    )  # fmt: skip
    expected = lax.conv_general_dilated(*args, (2, 1), [(1, 0), (2, 2)], (1, 2), (1, 2), NHWC, 2)
    assert_trees_close(actual, expected)


@pytest.mark.parametrize(
    "options",
    [
        {"feature_group_count": 3},
        {"lhs_dilation": (2, 2)},
        {"padding": "HALF"},
        {"window_strides": (1,)},
        {"preferred_element_type": jnp.bfloat16},
        {"dimension_numbers": ("NHWC", "HWIO", "NHW")},
    ],
    ids=str,
)
def test_errors_match_lax(options):
    args = make_normal_arrays((2, 6, 6, 4), (3, 3, 4, 4))
    options = {"window_strides": (1, 1), "padding": "SAME", "dimension_numbers": NHWC} | options
    with pytest.raises(Exception) as lax_error:
        lax.conv_general_dilated(*args, **options)
    with pytest.raises(lax_error.type) as jconv_error:
        jconv.conv_general_dilated(*args, **options)
    assert str(jconv_error.value) == str(lax_error.value)


def test_precision_reaches_the_pass():
    def get_precision(**options):
        args = *make_normal_arrays((1, 2, 5), (2, 2, 3)), (1,), "SAME"
        return jconv.explain(jconv.conv_general_dilated, *args, **options)[0].problem.precision

    assert get_precision(precision=("default", "highest")) == lax.Precision.HIGHEST
    assert get_precision() == lax.Precision.DEFAULT
    with jax.default_matmul_precision("tensorfloat32"):
        assert get_precision() == lax.Precision.HIGH


@pytest.mark.parametrize("out_sharding", [None, P("d", None, None, "m"), P()], ids=str)
def test_out_sharding_matches_lax(out_sharding):
    with jax.set_mesh(jax.make_mesh((4, 2), ("d", "m"))):
        x, w = map(jax.device_put, make_normal_arrays((4, 6, 6, 4), (3, 3, 4, 4)), (P("d"), P()))
        actual, expected = (
            conv(x, w, (1, 1), "SAME", dimension_numbers=NHWC, out_sharding=out_sharding)
            for conv in (jconv.conv_general_dilated, lax.conv_general_dilated)
        )
        assert jax.typeof(actual) == jax.typeof(expected)
    assert_trees_close(actual, expected)


def test_works_as_conv_general_dilated_of_flax_layers():
    (x,) = make_normal_arrays((2, 6, 6, 4))
    hook = {"conv_general_dilated": jconv.conv_general_dilated}
    jconv_layer, flax_layer = (
        linen.Conv(4, (3, 3), feature_group_count=4, **options) for options in (hook, {})
    )
    variables = flax_layer.init(jax.random.key(0), x)
    layers = [nnx.Conv(4, 4, (3, 3), rngs=nnx.Rngs(0), **options) for options in (hook, {})]
    assert list_passes(jconv_layer.apply, variables, x) == [("forward", "depthwise")]
    assert len(list_passes(layers[0], x)) == 1
    assert_trees_close(jconv_layer.apply(variables, x), flax_layer.apply(variables, x))
    assert_trees_close(layers[0](x), layers[1](x))


def test_export_with_symbolic_sizes():
    x, w = make_normal_arrays((2, 9, 8, 4), (3, 3, 4, 4))
    jconv_function, lax_function = (
        functools.partial(
            conv, rhs=w, window_strides=(2, 2), padding="SAME", dimension_numbers=NHWC
        )
        for conv in (jconv.conv_general_dilated, lax.conv_general_dilated)
    )
    shape = jax.export.symbolic_shape("n, h, 8, 4")
    exported = jax.export.export(jax.jit(jconv_function))(jax.ShapeDtypeStruct(shape, x.dtype))
    assert_trees_close(exported.call(x), lax_function(x))
