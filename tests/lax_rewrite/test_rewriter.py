"""``accelerate``: the convolutions that it replaces, and the operations that it fuses."""

import functools

import jax
import jax.numpy as jnp
import pytest
from jax import P, lax
from jax.scipy import signal

import jconv
from jconv import accelerate
from jconv.core import activations
from tests.support.helpers import (
    assert_trees_close,
    check_replaced,
    list_primitives,
    make_case,
    make_covering_cases,
    make_normal_arrays,
    run_lax_conv,
)

NHWC = ("NHWC", "HWIO", "NHWC")
X, W, BIAS = (array / 3 for array in make_normal_arrays((4, 6, 6, 4), (3, 3, 4, 4), (4,)))


def make_value_and_grad(fn):
    return lambda *args: jax.value_and_grad(lambda args: (jnp.sin(fn(*args)) + 1).sum())(args)


def run_layer(x, w, bias):
    return jax.nn.relu(run_lax_conv(x, w) + bias[None, None, None])


def get_fused_ops(fn, *args):
    return [selected.problem.fused_op_names for selected in jconv.explain(accelerate(fn), *args)]


custom_vjp_layer = jax.custom_vjp(run_layer)
custom_vjp_layer.defvjp(
    lambda *args: (run_layer(*args), args), lambda args, dy: jax.vjp(run_layer, *args)[1](2 * dy)
)
custom_jvp_layer = jax.custom_jvp(run_layer)
custom_jvp_layer.defjvp(
    lambda args, tangents: jax.jvp(run_layer, args, tuple(2 * tangent for tangent in tangents))
)
identity_with_conv_gradient = jax.custom_vjp(lambda x, w, bias: x)
identity_with_conv_gradient.defvjp(
    lambda *args: (args[0], args), lambda args, dy: (run_lax_conv(dy, args[1]), None, None)
)


def solve_linear_system(x, w, bias):
    def matvec(vector):
        return vector + run_lax_conv(vector, w) / 100

    return lax.custom_linear_solve(
        matvec,
        x,
        lambda fn, vector: 2 * vector - fn(vector),
        lambda fn, vector: 2 * vector - fn(vector),
    )


ENCLOSED_LAYERS = {
    "plain": run_layer,
    "jit": jax.jit(run_layer),
    "scan": lambda x, w, bias: lax.scan(lambda x, _: (run_layer(x, w, bias), None), x, length=2)[0],
    "cond": lambda *args: lax.cond(
        args[0].sum() > 0, run_layer, lambda *args: -run_layer(*args), *args
    ),
    "remat": jax.checkpoint(lambda *args: jnp.tanh(run_layer(*args))),
    "custom_vjp": custom_vjp_layer,
    "custom_vjp in jit": jax.jit(custom_vjp_layer),
    "custom_jvp": custom_jvp_layer,
    "only in a rule": identity_with_conv_gradient,
    "linear solve": solve_linear_system,
    "vmap": lambda x, w, bias: jax.vmap(run_layer, (0, None, None))(x[:, None], w, bias),
    "already accelerated": accelerate(jax.jit(run_layer)),
}


@pytest.mark.parametrize(("name", "is_inside"), make_covering_cases(ENCLOSED_LAYERS, [True, False]))
def test_enclosed_convolution_is_replaced_inside_and_outside_grad(name, is_inside):
    fn = ENCLOSED_LAYERS[name]
    lax_grad = make_value_and_grad(fn)
    accelerated = make_value_and_grad(accelerate(fn)) if is_inside else accelerate(lax_grad)
    check_replaced(accelerated, lax_grad, X, W, BIAS)


TRANSFORMS = {
    "jit": jax.jit,
    "while": lambda fn: (
        lambda x, w, bias: lax.while_loop(
            lambda carry: carry[0] < 2, lambda carry: (carry[0] + 1, fn(carry[1], w, bias)), (0, x)
        )
    ),
    "jvp": lambda fn: lambda *args: jax.jvp(fn, args, args),
    "per example": lambda fn: (
        lambda x, w, bias: jax.vmap(make_value_and_grad(fn), (0, None, None))(x[:, None], w, bias)
    ),
    "ensemble": lambda fn: (
        lambda x, w, bias: jax.vmap(make_value_and_grad(fn), (None, 0, None))(x, w[None], bias)
    ),
    "second order": lambda fn: make_value_and_grad(
        lambda *args: make_value_and_grad(fn)(*args)[1][1]
    ),
}


@pytest.mark.parametrize(("name", "is_inside"), make_covering_cases(TRANSFORMS, [False, True]))
def test_inside_and_outside_other_transformations(name, is_inside):
    transform, fn = TRANSFORMS[name], jax.jit(run_layer)
    accelerated = transform(accelerate(fn)) if is_inside else accelerate(transform(fn))
    check_replaced(accelerated, transform(fn), X, W, BIAS)


def test_linear_transpose():
    def make_transpose(fn):
        return lambda x: jax.linear_transpose(lambda x: fn(x, W), x)(x)

    check_replaced(
        make_transpose(accelerate(jax.jit(run_lax_conv))), make_transpose(run_lax_conv), X
    )


@pytest.mark.parametrize("mode", ["shard_map", "Explicit"])
def test_sharded_convolution_is_replaced_and_runs_per_shard(mode):
    specs = P("d"), P(), P()
    fn = (
        jax.shard_map(run_layer, in_specs=specs, out_specs=P("d"))
        if mode == "shard_map"
        else run_layer
    )
    with jax.set_mesh(jax.make_mesh((4,), ("d",))):
        args = list(map(jax.device_put, (X, W, BIAS), specs))
        assert get_fused_ops(fn, *args) == [["bias", "relu"]]
        lax_grad = make_value_and_grad(fn)
        for accelerated in (make_value_and_grad(accelerate(fn)), accelerate(lax_grad)):
            check_replaced(accelerated, lax_grad, *args)
            assert {
                selected.problem.geometry.batch for selected in jconv.explain(accelerated, *args)
            } == {1}


LAYER_OPTIONS = [
    {},
    {"window_strides": (2, 2)},
    {"window_strides": (2, 1), "rhs_dilation": (1, 2), "feature_group_count": 2},
    {"feature_group_count": 4},
    {"lhs_dilation": (2, 2)},
]


@pytest.mark.parametrize(
    ("dimension_numbers", "options"),
    make_covering_cases([NHWC, ("NCHW", "OIHW", "NCHW")], LAYER_OPTIONS),
    ids=str,
)
def test_gradients_are_the_three_passes_of_one_layer(dimension_numbers, options):
    options = {"window_strides": (1, 1), "padding": [(1, 1)] * 2} | options
    sizes = {"N": 2, "C": 4, "O": 8, "I": 4 // options.get("feature_group_count", 1)}
    x_shape = [sizes.get(axis, 7) for axis in dimension_numbers[0]]
    w_shape = [sizes.get(axis, 3) for axis in dimension_numbers[1]]
    args = make_normal_arrays(x_shape, w_shape)
    fn = make_value_and_grad(
        functools.partial(lax.conv_general_dilated, dimension_numbers=dimension_numbers, **options)
    )
    problems = [selected.problem for selected in jconv.explain(accelerate(fn), *args)]
    assert sorted(problem.conv_kind for problem in problems) == [
        "filter_grad",
        "forward",
        "input_grad",
    ]
    assert len({problem.geometry for problem in problems}) == 1
    check_replaced(accelerate(fn), fn, *args)


ACTIVATIONS = {name: getattr(jax.nn, name, None) for name in activations.NAMES}
del ACTIVATIONS["relu1"]


@pytest.mark.parametrize(
    ("name", "activation"),
    [
        *ACTIVATIONS.items(),
        ("leaky_relu", lambda z: jax.nn.leaky_relu(z, 0.2)),
        ("silu", lambda z: z * jax.nn.sigmoid(z)),
    ],
)
def test_bias_and_activation_are_fused(name, activation):
    def fn(x, w, bias):
        return activation(bias.reshape(1, 1, 1, -1) + run_lax_conv(x, w))

    assert get_fused_ops(fn, X, W, BIAS) == [["bias", name]]
    assert get_fused_ops(fn, *(array.astype(jnp.bfloat16) for array in (X, W, BIAS))) == [
        ["bias", name]
    ]
    check_replaced(
        jax.jit(make_value_and_grad(accelerate(fn))),
        make_value_and_grad(fn),
        X,
        W,
        BIAS,
        tolerance=1e-5,
    )


@jax.custom_jvp
def relu(z):
    return jax.jit(jnp.maximum)(z, 0)


relu.defjvps(lambda tangent, y, z: tangent)  # straight through


@pytest.mark.parametrize(
    ("epilogue", "expected_ops"),
    [
        (lambda z, bias: jax.nn.relu(z), ["relu"]),
        (lambda z, bias: jax.nn.relu(z.reshape(-1, 4) + bias[None]), ["bias", "relu"]),
        (lambda z, bias: jax.nn.relu(z + bias.reshape(1, 1, 1, 4)) + z, []),
        (lambda z, bias: jax.nn.relu(y := z + bias.reshape(1, 1, 1, 4)) + y, ["bias"]),
        (lambda z, bias: z * (sigmoid := jax.nn.sigmoid(z)) + sigmoid, []),
        (lambda z, bias: z + bias.reshape(4, 1, 1, 1), []),
        (lambda z, bias: z.reshape(4, -1) + bias[:, None], []),
        (lambda z, bias: z + z, []),
        (lambda z, bias: z.T.reshape(-1, 4) + bias[None], []),
        (lambda z, bias: relu(z), []),
        (lambda z, bias: jnp.maximum(z, 0), []),  # whose derivative at 0 is not relu's
        (lambda z, bias: jax.nn.gelu(z, approximate=False), []),
    ],
)
def test_epilogue_is_fused_only_if_equivalent_and_without_other_consumers(epilogue, expected_ops):
    def fn(x, w, bias):
        return epilogue(run_lax_conv(x, w), bias)

    assert get_fused_ops(fn, X, W, BIAS) == [expected_ops]
    check_replaced(
        jax.jit(make_value_and_grad(accelerate(fn))), make_value_and_grad(fn), X, W, BIAS
    )


def test_sum_of_two_convolutions_is_replaced():
    def fn(x, w):
        return run_lax_conv(x, w, padding="VALID") + run_lax_conv(-x, w * w, padding="VALID")

    check_replaced(make_value_and_grad(accelerate(fn)), make_value_and_grad(fn), X[:1, :3, :3], W)


def test_checkpoint_policy_still_saves_convolutions():
    def list_backward_passes(policy):
        fn = jax.checkpoint(lambda x: jnp.sin(run_lax_conv(x, W)), policy=policy)
        _, vjp = jax.vjp(accelerate(fn), X)
        return sorted(
            selected.problem.conv_kind for selected in jconv.explain(lambda fn, x: fn(x), vjp, X)
        )

    assert list_backward_passes(jax.checkpoint_policies.dots_saveable) == ["input_grad"]
    assert list_backward_passes(jax.checkpoint_policies.nothing_saveable) == [
        "forward",
        "input_grad",
    ]


@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        (jnp.convolve, [(50,), (7,)]),
        make_case(functools.partial(jnp.correlate, mode="same"), [(7,), (50,)], is_default=False),
        (functools.partial(signal.convolve, mode="same"), [(6, 7, 8), (3, 2, 3)]),
        make_case(
            functools.partial(signal.convolve2d, mode="valid"), [(9, 8), (3, 4)], is_default=False
        ),
        (signal.correlate2d, [(9, 8), (3, 4)]),
    ],
)
def test_numpy_and_scipy_convolutions_are_replaced(function, shapes):
    check_replaced(
        accelerate(function), function, *make_normal_arrays(*shapes, dtype=jnp.complex64)
    )
    check_replaced(
        accelerate(make_value_and_grad(function)),
        make_value_and_grad(function),
        *make_normal_arrays(*shapes),
    )


def test_function_without_convolutions_is_unchanged():
    assert list_primitives(accelerate(jnp.sin), X) <= {"jit", "sin"}
    assert_trees_close(accelerate(jnp.sin)(X), jnp.sin(X), 0)
