"""Prepared weights give the results of the array, and supply their transform to matching calls."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P

import jconv
from tests.support import quantized_reference, reference
from tests.support.helpers import assert_trees_close, make_normal_arrays
from tests.support.meshes import AUTO, EXPLICIT, shard_arrays

LAYERS = {
    "1-D": ((2, 90, 4), (33, 2, 6), {"padding": 7, "groups": 2}),
    "2-D": ((1, 12, 11, 8), (5, 5, 8, 6), {"padding": 1}),
    "strided": ((2, 61, 6), (17, 3, 4), {"padding": 2, "stride": 2, "groups": 2}),
    "dilated": ((1, 6, 5, 7, 3), (3, 2, 3, 3, 4), {"padding": 2, "dilation": 2}),
}


def make_prepared_layer(case):
    x_shape, w_shape, options = LAYERS[case]
    x, w = make_normal_arrays(x_shape, w_shape)
    return x, w, jconv.prepare(w, x_shape, **options, implementation="fft"), options


def list_transform_uses(fn, *args):
    """For each pass of ``fn(*args)``, its algorithm and whether it reads transformed weights."""
    report = jconv.explain(fn, *args)
    return [(each.algorithm, bool(each.problem.weight_transform)) for each in report]


def compute_reference(x, w, padding, **options):
    return reference.compute_forward(x, w, pads=padding, **options)


@pytest.mark.parametrize("case", LAYERS)
def test_transform_is_used_under_jit_at_any_batch_size(case):
    x, w, prepared, options = make_prepared_layer(case)
    (bias,) = make_normal_arrays(w.shape[-1:])
    layer = jax.jit(lambda x, w: jconv.conv(x, w, bias, activation="relu", **options))
    for inputs in (x, np.concatenate([x, -x, 2 * x])):
        assert list_transform_uses(layer, inputs, prepared) == [("fft", True)]
        reference.assert_close(
            layer(inputs, prepared), np.maximum(compute_reference(inputs, w, **options) + bias, 0)
        )
    assert list_transform_uses(jax.vmap(layer, (0, None)), x[:, None], prepared)[0][1]


@pytest.mark.parametrize("implementation", ["winograd", "fft"])
@pytest.mark.parametrize("is_in_weights", [False, True])
def test_nan_reaches_the_same_outputs_as_in_lax(implementation, is_in_weights):
    x, w, _, options = make_prepared_layer("2-D")
    options = options | {"padding": 0}
    (w if is_in_weights else x).flat[w.size // 2] = np.nan
    actual = jconv.conv(
        x,
        jconv.prepare(w, x.shape, **options, implementation=implementation),
        **options,
        implementation=implementation,
    )
    expected = jconv.conv(x, w, **options, implementation="lax")
    np.testing.assert_allclose(actual, expected, 1e-4, 1e-4)


@pytest.mark.parametrize(
    ("x_shape", "w_shape", "expected"),
    [
        ((1, 28, 28, 128), (3, 3, 128, 128), ("winograd", False)),
        ((1, 65536, 1), (16384, 1, 1), ("fft", True)),
    ],
)
def test_fast_math_holds_for_every_call_with_the_weights(x_shape, w_shape, expected):
    x, w = make_normal_arrays(x_shape, w_shape)
    prepared = jconv.prepare(w, x.shape, fast_math=True)
    assert list_transform_uses(jconv.conv, x, prepared) == [expected]
    assert list_transform_uses(jconv.conv, x, jconv.prepare(w, x.shape)) == [("direct", False)]


@pytest.mark.parametrize(
    "modify_call",
    [
        lambda x: (x[:, 2:], {}),
        lambda x: (x, {"precision": "highest"}),
        lambda x: (x, {"implementation": "matmul"}),
        lambda x: (x, {"padding_mode": "reflect"}),
        lambda x: (x + 1j, {}),
    ],
    ids=["size", "precision", "implementation", "padding mode", "dtype"],
)
def test_mismatched_call_uses_untransformed_weights(modify_call):
    x, w, prepared, options = make_prepared_layer("2-D")
    x, extra_options = modify_call(x)
    layer = functools.partial(jconv.conv, **options, **extra_options)
    assert not list_transform_uses(layer, x, prepared)[0][1]
    assert_trees_close(layer(x, prepared), layer(x, w, fast_math=True), 0)


@pytest.mark.parametrize("mesh_or_platform", [EXPLICIT, AUTO, "cuda"])
def test_prepared_weights_work_on_meshes_and_other_platforms(mesh_or_platform, select_for_platform):
    x, w, prepared, options = make_prepared_layer("2-D")
    x = np.concatenate([x] * 4)
    if mesh_or_platform == "cuda":
        select_for_platform(mesh_or_platform)
    else:
        _, (x,) = shard_arrays(mesh_or_platform, [x], [P("d")])
    actual = jax.jit(functools.partial(jconv.conv, **options))(x, prepared)
    reference.assert_close(actual, compute_reference(x, w, **options))


def test_export_and_autotune_keep_the_transform():
    x, w, prepared, options = make_prepared_layer("2-D")
    layer = jax.jit(functools.partial(jconv.conv, **options))
    x_type = jax.ShapeDtypeStruct((*jax.export.symbolic_shape("n"), *x.shape[1:]), x.dtype)
    exported = jax.export.export(jax.jit(lambda x: layer(x, prepared)))(x_type)
    reference.assert_close(exported.call(x), compute_reference(x, w, **options))
    (selected,) = jconv.autotune(layer, x, prepared)
    assert selected.problem.weight_transform and selected.benchmark_result is None


def test_options_must_match_those_given_to_prepare():
    x, w = make_normal_arrays((1, 4, 9, 9), (6, 4, 3, 3))
    prepared = jconv.prepare(w, x.shape, stride=2, layout="NCHW")
    assert (prepared.shape, prepared.dtype) == (w.shape, w.dtype)
    assert_trees_close(
        *(jconv.conv(x, weights, stride=2, layout="NCHW") for weights in (prepared, w))
    )
    with pytest.raises(
        ValueError, match=r"prepared with stride=\(2, 2\), but this call has \(1, 1\)"
    ):
        jconv.conv(x, prepared, layout="NCHW")
    with pytest.raises(TypeError, match="w is a Prepared"):
        jconv.conv_transpose(x, prepared)


def test_prepared_weights_work_under_transformations():
    x, w, prepared, options = make_prepared_layer("2-D")
    layer = functools.partial(jconv.conv, x, **options)
    prepare_weights = functools.partial(
        jconv.prepare, input_shape=x.shape, **options, implementation="fft"
    )

    def compute_loss(x, w):
        return jnp.sum(jnp.sin(jconv.conv(x, w, **options)))

    assert_trees_close(
        jax.jit(jax.grad(compute_loss))(x, prepared), jax.jit(jax.grad(compute_loss))(x, w)
    )
    assert_trees_close(
        jax.jit(jax.grad(lambda w: compute_loss(x, prepare_weights(w))))(w),
        jax.jit(jax.grad(compute_loss, 1))(x, w),
    )
    transposes = (
        jax.linear_transpose(functools.partial(jconv.conv, w=weights, **options), x)
        for weights in (prepared, w)
    )
    assert_trees_close(*(transpose(layer(w)) for transpose in transposes))
    stacked_weights = np.stack([w, -w])
    assert_trees_close(
        jax.vmap(layer)(jax.vmap(prepare_weights)(stacked_weights)),
        jax.vmap(layer)(stacked_weights),
    )
    assert_trees_close(
        jax.lax.map(layer, jax.vmap(prepare_weights)(stacked_weights)),
        jax.vmap(layer)(stacked_weights),
    )
    with pytest.raises(TypeError, match="prepared weights are constant"):
        jax.grad(compute_loss, 1)(x, prepared)


@pytest.mark.parametrize("scheme", ["uint8", "int8", "int16"])
def test_prepared_quantized_weights_are_bit_exact(scheme):
    (x, w, bias), keywords = quantized_reference.make_random_layer(
        scheme, (2, 7, 6, 4), (3, 3, 4, 5)
    )
    options = {"kernel_layout": "OHWI", "padding": 1}
    prepared = jconv.prepare(w.transpose(3, 0, 1, 2), (1, 5, 5, 4), **options)
    run_layer = jax.jit(lambda x, w: jconv.quantized_conv(x, w, bias, **keywords, **options))
    actual = run_layer(x, prepared)
    expected = quantized_reference.quantized_conv(x, w, bias, **keywords, padding=1)
    np.testing.assert_array_equal(actual, expected, strict=True)
