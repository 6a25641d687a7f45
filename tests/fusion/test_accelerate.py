"""`accelerate` fuses the operations around the convolutions of unedited models."""

import collections
import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx
from jax import P, lax
from jax.flatten_util import ravel_pytree

import jconv
from tests.support import fuzz_fusion
from tests.support.helpers import assert_trees_close, make_normal_arrays, make_seeds, run_lax_conv
from tests.support.meshes import EXPLICIT, shard_arrays

X, W = make_normal_arrays((4, 8, 8, 16), (3, 3, 16, 16))


class InvertedResidual(linen.Module):
    is_training: bool = True
    axis_name: str | None = None

    @linen.compact
    def __call__(self, x):
        def apply_layer(x, features, size, stride=1, groups=1):
            x = linen.Conv(
                features, (size, size), stride, feature_group_count=groups, use_bias=False
            )(x)
            return linen.BatchNorm(not self.is_training, axis_name=self.axis_name)(x)

        x = apply_layer(x, 16, 3, stride=2, groups=16)
        y = linen.relu6(apply_layer(x, 40, 1))
        y = linen.silu(apply_layer(y, 40, 3, groups=40))
        return x + apply_layer(y, 16, 1)


def assert_steps_close(actual, expected):
    """As whole vectors, since some statistics and gradients are zero but for rounding."""
    for actual_part, expected_part in zip((*actual[0], actual[1]), (*expected[0], expected[1])):
        assert_trees_close(ravel_pytree(actual_part)[0], ravel_pytree(expected_part)[0])


def count_kernels(compiled):
    return collections.Counter(re.findall(r'target="jconv_([a-z]+)', compiled.as_text()))


def differentiate(loss):
    return jax.value_and_grad(loss, has_aux=True)


def make_linen_loss(model):
    def compute_loss(variables, x):
        y, state = model.apply(variables, x, mutable="batch_stats")
        return jnp.sum(y**3), state

    return compute_loss


@pytest.fixture(scope="module")
def variables():
    return jax.jit(InvertedResidual().init)(jax.random.key(0), X)


@pytest.mark.parametrize("is_training", [True, False])
@pytest.mark.parametrize("is_inside_grad", [True, False])
def test_a_linen_block_needs_one_kernel_for_each_direction(variables, is_training, is_inside_grad):
    loss = make_linen_loss(InvertedResidual(is_training))
    step = (
        jax.jit(differentiate(jconv.accelerate(loss)))
        if is_inside_grad
        else jconv.accelerate(differentiate(loss))
    )
    compiled = step.lower(variables, X).compile()
    assert_steps_close(compiled(variables, X), jax.jit(differentiate(loss))(variables, X))
    kernel_counts = count_kernels(compiled)
    assert kernel_counts["direct"] == 8 and kernel_counts["program"] <= 3
    assert "elementwise x" in str(jconv.explain(step, variables, X))


def test_statistics_that_are_summed_across_devices(variables):
    loss = make_linen_loss(InvertedResidual(axis_name="d"))

    @functools.partial(jax.shard_map, in_specs=(P(), P("d")), out_specs=P())
    def compute_total_loss(variables, x):
        value, state = loss(variables, x)
        return lax.psum(value, "d"), state

    mesh, (x,) = shard_arrays(EXPLICIT, [X], [P("d")])
    expected = jax.jit(differentiate(make_linen_loss(InvertedResidual())))(variables, X)
    with jax.set_mesh(mesh):
        compiled = jconv.accelerate(differentiate(compute_total_loss)).lower(variables, x).compile()
        assert_steps_close(compiled(variables, x), expected)
    assert count_kernels(compiled)["direct"] == 8


def test_an_nnx_model_updates_its_running_statistics():
    def make_model():
        rngs = nnx.Rngs(0)
        convolutions = [nnx.Conv(16, 16, (3, 3), rngs=rngs) for _ in range(2)]
        return nnx.Sequential(
            convolutions[0], nnx.BatchNorm(16, rngs=rngs), nnx.relu, convolutions[1]
        )

    step = nnx.grad(lambda model, x: jnp.sum(jnp.sin(model(x))))
    model, expected_model = make_model(), make_model()
    assert_trees_close(
        jconv.accelerate(step)(model, X).layers[3], nnx.jit(step)(expected_model, X).layers[3]
    )
    assert_trees_close(nnx.state(model), nnx.state(expected_model))
    assert "elementwise x" in str(jconv.explain(jconv.accelerate(step), model, X))


@pytest.mark.integration
def test_a_channels_first_equinox_model():
    import equinox

    layers = (
        equinox.nn.Conv2d(8, 16, 3, padding=1, key=jax.random.key(0)),
        equinox.nn.GroupNorm(4, 16),
    )

    def compute_loss(layers, x):
        return jnp.sum(jax.vmap(lambda each: jax.nn.silu(layers[1](layers[0](each))))(x) ** 2)

    with jax.numpy_rank_promotion("allow"):
        compiled = jconv.accelerate(jax.grad(compute_loss)).lower(layers, X).compile()
        assert_trees_close(compiled(layers, X), jax.jit(jax.grad(compute_loss))(layers, X), 1e-3)
    assert count_kernels(compiled)["program"]


@pytest.mark.integration
def test_a_keras_model():
    import keras

    layers = keras.layers
    model = keras.Sequential(
        [
            keras.Input(X.shape[1:]),
            layers.Conv2D(16, 3),
            layers.BatchNormalization(),
            layers.ReLU(),
            layers.Conv2D(8, 1),
        ]
    )
    trainable, state = (
        [each.value for each in group]
        for group in (model.trainable_variables, model.non_trainable_variables)
    )

    def compute_loss(trainable, x):
        y, new_state = model.stateless_call(trainable, state, x, training=True)
        return jnp.sum(y**2), new_state

    step = jconv.accelerate(differentiate(compute_loss))
    with jax.numpy_rank_promotion("allow"):
        (actual, gradients), (expected, expected_gradients) = (
            step(trainable, X),
            jax.jit(differentiate(compute_loss))(trainable, X),
        )
        assert "sums of output" in str(jconv.explain(step, trainable, X))
    assert_trees_close((actual, gradients[2:]), (expected, expected_gradients[2:]), 1e-3)


SPECIAL_VALUES = [0.0, -0.0, np.inf, -np.inf, np.nan, 88.7, -87.0, 1e30, -1e30, 1e-20, 9.0, -3.0]


@pytest.mark.parametrize(
    "function",
    [
        jnp.exp,
        jnp.tanh,
        lax.logistic,
        lax.erf,
        lax.erfc,
        lax.rsqrt,
        jnp.sqrt,
        jax.nn.relu6,
        lambda x: jnp.maximum(1.0, x),
    ],
    ids=lambda function: function.__name__,
)
def test_special_values_match_xla(function):
    values = np.float32([*SPECIAL_VALUES, *np.linspace(-6, 6, 500)]).reshape(1, 8, 8, 8)

    def run_layer(x, w, values):
        return run_lax_conv(x, w), function(values)

    args = X[:1], W[..., :8], values
    compiled = jconv.accelerate(run_layer).lower(*args).compile()
    assert count_kernels(compiled)["program"] == 1
    np.testing.assert_allclose(compiled(*args)[1], jax.jit(function)(values), 1e-5, 1e-37)


@pytest.mark.parametrize("padding", ["SAME", "VALID", ((1, 1), (2, 0))])
def test_max_pooling_breaks_ties_as_xla_does(padding):
    def run_layers(x, values):
        y, pull_back = jax.vjp(
            lambda values: linen.max_pool(values, (3, 3), (2, 1), padding), values
        )
        return run_lax_conv(x, W), y, pull_back(jnp.arange(y.size, dtype="f4").reshape(y.shape))[0]

    choices = np.float32([0, 0, 0, 1, 1, 2, -np.inf, np.inf])
    values = np.random.default_rng(0).choice(choices, (2, 7, 6, 20))
    values[0, 3, 3, :10] = np.nan
    compiled = jconv.accelerate(run_layers).lower(X, values).compile()
    assert count_kernels(compiled)["max"] == 2
    jax.tree.map(
        np.testing.assert_array_equal, compiled(X, values)[1:], jax.jit(run_layers)(X, values)[1:]
    )


def test_a_nan_stays_in_its_example():
    def run_layer(x):
        y = run_lax_conv(x, W)
        return y / jnp.sqrt(jnp.mean(y**2, (1, 2), keepdims=True))

    result = jconv.accelerate(run_layer)(jnp.asarray(X).at[1, 0, 0, 0].set(np.nan))
    assert (
        np.isnan(result).all((1, 2, 3)).tolist()
        == np.isnan(result).any((1, 2, 3)).tolist()
        == [0, 1, 0, 0]
    )


def test_a_constant_result_has_a_symbolic_zero_tangent():
    """Stock JAX never differentiates the callback, which has no derivative."""

    def run_layer(x):
        y = jnp.tanh(run_lax_conv(x, W)) * 2
        return y, lax.stop_gradient(y).sum()

    def compute_loss(layer, x):
        y, total = layer(x)
        return y.sum() * jax.pure_callback(np.sign, jax.ShapeDtypeStruct((), "f4"), total)

    actual, expected = (
        jax.grad(functools.partial(compute_loss, layer))(X / 20)
        for layer in (jconv.accelerate(run_layer), run_layer)
    )
    assert_trees_close(actual, expected)


def test_custom_derivatives_hold_at_second_order():
    def compute_loss(x):
        return jnp.sum(jax.nn.relu(run_lax_conv(x, W) * 2 + 0.0) ** 2)

    def differentiate_twice(loss):
        return jax.jit(jax.grad(lambda x: jnp.sum(jax.grad(loss)(x))))

    x = X * (np.arange(8) < 3)[None, :, None, None]  # where the sums are 0, relu's derivative is 0
    assert_trees_close(
        differentiate_twice(jconv.accelerate(compute_loss))(x), differentiate_twice(compute_loss)(x)
    )


def test_dropout_and_integer_results():
    def compute_loss(x, key):
        y = run_lax_conv(x, W)
        y = jnp.where(jax.random.bernoulli(key, 0.8, y.shape), y / 0.8, 0)
        return jnp.sum(run_lax_conv(y, W) ** 2), (y.argmax(), y > 0, 3)

    args = X, jax.random.key(0)
    actual = jax.jit(differentiate(jconv.accelerate(compute_loss)))(*args)
    assert_trees_close(actual, jax.jit(differentiate(compute_loss))(*args))


@pytest.mark.parametrize("is_boolean", [False, True])
def test_more_operands_than_a_kernel_has_buffers(is_boolean):
    def run_layer(x, masks):
        if is_boolean:
            mask = functools.reduce(jnp.logical_or, [each > 2.5 for each in masks])
        else:
            mask = sum(masks) > 0
        return jnp.where(mask, run_lax_conv(x, W), 1)

    masks = make_normal_arrays(*[X.shape] * 60)
    assert_trees_close(jconv.accelerate(run_layer)(X, masks), jax.jit(run_layer)(X, masks))


def test_linear_transpose():
    def run_layer(x):
        return 2 * run_lax_conv(x, W) + x

    actual, expected = (
        jax.linear_transpose(layer, X)(X) for layer in (jconv.accelerate(run_layer), run_layer)
    )
    assert_trees_close(actual, expected)


def test_a_vmap_axis_reaches_collectives_and_leaves_other_results_unmapped():
    def run_layer(x, w):
        y = run_lax_conv(x[None], w)
        return y - lax.pmean(y.mean((0, 1, 2), keepdims=True), "batch"), w.sum()

    def map_layer(layer):
        return jax.jit(jax.vmap(layer, (0, None), (0, None), axis_name="batch"))

    assert_trees_close(map_layer(jconv.accelerate(run_layer))(X, W), map_layer(run_layer)(X, W))


@pytest.mark.parametrize("seed", make_seeds(4, 200))
def test_random_graphs_between_guard_pages(seed):
    with jax.numpy_rank_promotion("allow"):
        assert fuzz_fusion.check_seed(seed)
