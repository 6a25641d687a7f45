"""``conv_sgd_step`` applies SGD with momentum and weight decay."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import P

import jconv
from tests.support.helpers import assert_trees_close, list_passes, make_normal_arrays
from tests.support.meshes import EXPLICIT, shard_arrays

RATES = {"momentum": 0.9, "weight_decay": 0.0005}


def test_two_steps_match_literal_values():
    x, dy = np.float32([[1], [2], [3]]), np.float32([[1], [-1], [2]])
    state = (np.float32([[[1]], [[-2]]]), np.float32([0.5])), None
    expected_states = [
        [0.69995, -2.4999, 0.3, 0.30005, 0.4999, 0.2],
        [0.12987, -3.449685, -0.08, 0.57008, 0.949785, 0.38],
    ]
    for expected in expected_states:
        state = jconv.conv_sgd_step(x, dy, *state, learning_rate=0.1, **RATES, padding=[(1, 0)])
        np.testing.assert_allclose(
            np.concatenate(jax.tree.leaves(state), None), expected, atol=1e-6
        )


@pytest.mark.parametrize("has_bias", [True, False])
def test_steps_match_optax_under_a_schedule(has_bias):
    x, w, bias, dy = make_normal_arrays((2, 6, 9, 9), (4, 3, 3, 3), (4,), (2, 4, 9, 9))
    options = {"groups": 2, "dilation": 2, "layout": "NCHW"}
    schedule = optax.exponential_decay(0.1, 1, 0.5)
    optimizer = optax.chain(
        optax.add_decayed_weights(0.05, mask=(True, False if has_bias else None)),
        optax.scale_by_learning_rate(schedule),
        optax.trace(0.9),
    )

    @jax.jit
    def step(params, velocity, rate):
        rates = {"learning_rate": rate, "momentum": 0.9, "weight_decay": 0.05}
        return jconv.conv_sgd_step(x, dy, params, velocity, **rates, **options)

    jconv_params = optax_params = (w, bias if has_bias else None)
    velocity, state = None, optimizer.init(optax_params)
    for step_index in range(3):
        jconv_params, velocity = step(jconv_params, velocity, schedule(step_index))
        gradients = jax.grad(lambda params: jnp.vdot(jconv.conv(x, *params, **options), dy))(
            optax_params
        )
        updates, state = optimizer.update(gradients, state, optax_params)
        optax_params = optax.apply_updates(optax_params, updates)
        assert_trees_close(jconv_params, optax_params, 1e-5)
    assert [conv_kind for conv_kind, _ in list_passes(step, jconv_params, velocity, 0.1)] == [
        "filter_grad"
    ]


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_donated_arrays_are_updated_in_place(dtype):
    x, dy, w, bias = map(
        jnp.array, make_normal_arrays((2, 5, 3), (2, 5, 4), (3, 3, 4), (4,), dtype=dtype)
    )
    state = (w, bias), (jnp.ones(w.shape), jnp.ones(4))
    addresses = [leaf.unsafe_buffer_pointer() for leaf in jax.tree.leaves(state)]
    step = jax.jit(
        lambda state, rate: jconv.conv_sgd_step(x, dy, *state, learning_rate=rate, **RATES),
        donate_argnums=0,
    )
    state = step(state, np.float32(0.1))
    assert [leaf.unsafe_buffer_pointer() for leaf in jax.tree.leaves(state)] == addresses


def test_sharded_batch_gives_the_unsharded_update():
    args = make_normal_arrays((8, 5, 3), (8, 5, 4), (3, 3, 4), (4,))
    specs = (P("d"), P("d"), P(), P())

    def step(x, dy, *params):
        return jconv.conv_sgd_step(x, dy, params, learning_rate=0.1)

    expected, (mesh, sharded) = step(*args), shard_arrays(EXPLICIT, args, specs)
    with jax.set_mesh(mesh):
        actual = [
            jax.jit(f)(*sharded) for f in (step, jax.shard_map(step, in_specs=specs, out_specs=P()))
        ]
    assert_trees_close(actual, [expected, expected])


X, DY, W = make_normal_arrays((2, 5, 3), (2, 5, 4), (3, 3, 4))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"params": W}, r"params must be a pair.*\(w, None\)"),
        ({"params": (W.astype(np.int8), None)}, "params must hold floats"),
        ({"velocity": (W, np.zeros(4))}, "velocity has shapes"),
        ({"dy": DY[:, 1:]}, "dy has shape"),
        ({"learning_rate": optax.constant_schedule(1)}, "call a schedule first"),
    ],
)
def test_invalid_argument_raises(changes, message):
    with pytest.raises((TypeError, ValueError), match=message):
        jconv.conv_sgd_step(**{"x": X, "dy": DY, "params": (W, None), "learning_rate": 1} | changes)
