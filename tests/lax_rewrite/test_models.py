"""``accelerate`` on unedited models of four libraries."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen, nnx
from flax.training.train_state import TrainState

import jconv
from jconv import accelerate
from jconv.dispatch.report import record_selections
from tests.support.helpers import (
    assert_trees_close,
    check_replaced,
    list_primitives,
    make_normal_arrays,
)

(X,) = make_normal_arrays((2, 6, 6, 4))


@pytest.fixture(autouse=True)
def allow_rank_promotion():
    with jax.numpy_rank_promotion("allow"):
        yield


def get_fused_ops(fn, *args):
    return [entry.problem.fused_op_names for entry in jconv.explain(fn, *args)]


def test_linen_train_state_matches_jit_and_is_traced_once():
    depthwise = linen.Conv(8, (3, 3), feature_group_count=8, padding="CIRCULAR")
    model = linen.Sequential(
        [linen.Conv(8, (3, 3), 2), linen.gelu, depthwise, linen.ConvTranspose(4, (3, 3), 2)]
    )
    variables, traces = model.init(jax.random.key(0), X), []

    def step(state, x):
        traces.append(None)
        loss = jax.grad(lambda p: jnp.mean(state.apply_fn(p, x) ** 2))
        return state.apply_gradients(grads=loss(state.params))

    assert get_fused_ops(accelerate(model.apply), variables, X[0]) == [
        ["bias", "gelu"],
        *[["bias"]] * 2,
    ]
    actual = expected = TrainState.create(apply_fn=model.apply, params=variables, tx=optax.sgd(0.1))
    accelerated, jitted = accelerate(step), jax.jit(step)
    assert "conv_general_dilated" not in list_primitives(accelerated, actual, X)
    for index in range(3):
        if index == 1:
            traces.clear()
        actual, expected = accelerated(actual, X), jitted(expected, X)
    assert actual.step == 3 and not traces
    assert_trees_close(actual.params, expected.params)


class Net(nnx.Module):
    def __init__(self):
        rngs = nnx.Rngs(0)
        self.conv = nnx.Conv(4, 4, (3, 3), feature_group_count=2, use_bias=False, rngs=rngs)
        self.norm, self.drop = nnx.BatchNorm(4, rngs=rngs), nnx.Dropout(0.3, rngs=rngs)
        self.up = nnx.ConvTranspose(4, 4, (3, 3), 2, rngs=rngs)
        self.tied = self.conv

    def __call__(self, x):
        return self.tied(nnx.relu(self.up(self.drop(self.norm(self.conv(x))))))


def get_float_state(*models):
    return nnx.state(models, nnx.Any(nnx.Param, nnx.BatchStat))


class SmallNet(nnx.Module):
    """Has shared parameters, updated state and constant state, and compiles quickly."""

    def __init__(self):
        self.conv = nnx.Conv(4, 4, (1, 1), use_bias=False, rngs=nnx.Rngs(0))
        self.tied = self.conv
        self.mean = nnx.BatchStat(jnp.zeros(()))
        self.constant = nnx.Variable(jnp.ones(()))

    def __call__(self, x):
        self.mean[...] += x.mean()
        return self.tied(x) * self.constant[...]


def train_step(model, optimizer, x):
    loss, grads = nnx.value_and_grad(lambda model: jnp.mean(model(x) ** 2))(model)
    optimizer.update(model, grads)
    return loss


def run_training(bind_step):
    """The losses and the final state, where ``bind_step(model, optimizer)`` is a function of x."""
    model = SmallNet()
    optimizer = nnx.Optimizer(model, optax.sgd(0.1, 0.9), wrt=nnx.Param)
    step = bind_step(model, optimizer)
    losses = [step(X) for _ in range(3)]
    assert optimizer.step[...] == 3 and model.tied is model.conv
    return losses, nnx.state(model)


@pytest.fixture(scope="module")
def expected_training():
    with jax.numpy_rank_promotion("allow"):
        return run_training(lambda *models: functools.partial(nnx.jit(train_step), *models))


graph_jit = functools.partial(nnx.jit, graph=True, graph_updates=True)
cached_partial = functools.partial(nnx.cached_partial, graph=True, graph_updates=True)
NNX_WRAPPERS = {
    "plain": accelerate,
    "donated": accelerate(donate_argnums=(0, 1)),
    "outside jit": lambda f: accelerate(nnx.jit(f, graph=True, graph_updates=False)),
    "outside donating jit": lambda f: accelerate(accelerate(graph_jit(f, donate_argnums=(0, 1)))),
    "inside jit": lambda f: nnx.jit(accelerate(f)),
}


@pytest.mark.parametrize("name", NNX_WRAPPERS)
def test_nnx_model_and_optimizer_are_updated_in_place(name, expected_training):
    traces, initial_kernels = [], []

    def step(model, optimizer, x):
        traces.append(None)
        return train_step(model, optimizer, x)

    def bind_step(model, optimizer):
        initial_kernels.append(model.conv.kernel.get_value())
        return functools.partial(NNX_WRAPPERS[name](step), model, optimizer)

    with record_selections() as choices:
        assert_trees_close(run_training(bind_step), expected_training)
    assert choices and len(traces) == 1
    assert initial_kernels[0].is_deleted() == ("donat" in name)


@pytest.mark.parametrize("is_outside", [True, False])
def test_nnx_cached_partial(is_outside, expected_training):
    def bind_step(*models):
        if is_outside:
            return accelerate(cached_partial(graph_jit(train_step), *models))
        return cached_partial(accelerate(train_step), *models)

    with record_selections() as choices:
        assert_trees_close(run_training(bind_step), expected_training)
    assert choices


def test_nnx_model_with_flag_keeps_identity_and_unchanged_arrays():
    def update(model, x, is_training):
        if is_training:
            model(x)
        return model

    model, accelerated = SmallNet(), accelerate(update)
    kernel = model.conv.kernel.get_value()
    for is_training in (True, False, True):
        assert accelerated(model, X, is_training) is model
    assert model.mean[...] == pytest.approx(2 * X.mean(), rel=1e-4)
    assert model.conv.kernel.get_value() is kernel


def test_failed_call_leaves_nnx_model_intact():
    def fail(model, x, scale):
        model(x * scale)
        raise RuntimeError("after the update")

    model = SmallNet()
    with pytest.raises(RuntimeError, match="after the update"):
        accelerate(fail, donate_argnums=0)(model, X, 2.0)
    assert_trees_close(nnx.state(model), nnx.state(SmallNet()), 0)


def test_nnx_state_is_a_value_as_under_jit():
    graphdef, state = nnx.split(SmallNet())
    accelerate(lambda state, x: nnx.merge(graphdef, state)(x))(state, X)
    assert state["mean"][...] == 0


def test_lowering_reads_the_current_weights_of_a_bound_model():
    layer = nnx.Conv(4, 4, (1, 1), rngs=nnx.Rngs(0))
    accelerated = accelerate(layer)
    accelerated.lower(X)
    layer.bias[...] += 1
    assert_trees_close(accelerated.lower(X).compile()(X), layer(X))


@pytest.mark.parametrize(
    "bind",
    [lambda m: m.__call__, lambda m: functools.partial(SmallNet.__call__, m)],
    ids=["method", "partial"],
)
def test_bound_nnx_model_is_read_and_updated(bind):
    actual, expected = SmallNet(), SmallNet()
    accelerated = accelerate(bind(actual))
    for _ in range(2):
        for model in (actual, expected):
            model.conv.kernel[...] *= 2
        assert_trees_close((accelerated(X), nnx.state(actual)), (expected(X), nnx.state(expected)))


def test_nnx_model_as_function_follows_train_and_eval_modes():
    actual, expected = Net(), Net()
    accelerated = accelerate(actual)
    for set_mode in (Net.train, Net.train, Net.eval):
        for model in (actual, expected):
            set_mode(model)
            model.conv.kernel[...] *= 2
        assert_trees_close(
            (accelerated(X), get_float_state(actual)), (expected(X), get_float_state(expected))
        )
    assert get_fused_ops(accelerated, X) == [[], ["bias", "relu"], []]
    gradients = (jax.jit(jax.grad(lambda x, f=f: f(x).sum()))(X) for f in (accelerated, expected))
    assert_trees_close(*gradients)
    assert_trees_close(accelerated(X), expected(X))  # no tracer has leaked into the model


def test_nnx_grad_of_accelerated_function():
    actual, expected = (
        nnx.grad(lambda model, f=f: f(model, X).sum())(SmallNet())
        for f in (accelerate(SmallNet.__call__), SmallNet.__call__)
    )
    assert_trees_close(actual, expected)


@pytest.mark.integration
def test_equinox_model_and_filter_jit():
    import equinox as eqx

    key, nn = jax.random.key(0), eqx.nn
    model = nn.Sequential(
        [
            nn.Conv2d(6, 4, 3, groups=2, key=key),
            nn.Lambda(jax.nn.relu),
            nn.ConvTranspose2d(4, 4, 3, 2, output_padding=1, key=key),
        ]
    )
    gradient = eqx.filter_jit(eqx.filter_grad(lambda m, x: jnp.sum(jax.vmap(m)(x) ** 2)))
    assert get_fused_ops(accelerate(jax.vmap(model)), X) == [["bias", "relu"], ["bias"]]
    check_replaced(accelerate(model), model.__call__, X[0])
    check_replaced(lambda x: accelerate(gradient)(model, x), lambda x: gradient(model, x), X)


@pytest.mark.integration
def test_equinox_scalar_fields_are_not_differentiated():
    import equinox as eqx

    def step(model, x, key):
        grads = eqx.filter_grad(lambda model: model(x, key=key).sum())(model)
        return eqx.apply_updates(model, grads)

    model = accelerate(step)(eqx.nn.Dropout(0.25), X, jax.random.key(0))
    assert type(model.p) is float and model.p == 0.25 and model.inference is False


def make_keras_model():
    import keras

    keras.utils.set_random_seed(0)
    layers = [
        keras.Input(X.shape[1:]),
        keras.layers.Conv2D(4, 3, activation="relu"),
        keras.layers.DepthwiseConv2D(3, padding="same", use_bias=False),
        keras.layers.BatchNormalization(),
        keras.layers.Conv2DTranspose(4, 3),
    ]
    return keras.Sequential(layers)


def make_small_keras_model():
    import keras

    keras.utils.set_random_seed(0)
    model = keras.Sequential([keras.Input(X.shape[1:]), keras.layers.Conv2D(4, 1)])
    model.compile("sgd", "mse")
    return model


@pytest.mark.integration
def test_keras_model_is_read_and_updated():
    actual, expected = make_keras_model(), make_keras_model()
    accelerated = accelerate(actual)
    assert get_fused_ops(accelerated, X) == [["bias", "relu"], [], ["bias"]]
    for training in (False, True, False):
        assert_trees_close(accelerated(X, training=training), expected(X, training=training))
        assert_trees_close(actual.get_weights(), expected.get_weights())
        for model in (actual, expected):
            model.set_weights([2 * w for w in model.get_weights()])


@pytest.mark.integration
def test_keras_fit_with_accelerated_train_step():
    actual, expected = make_small_keras_model(), make_small_keras_model()
    actual.train_step = accelerate(actual.train_step)
    with record_selections() as choices:
        for model in (actual, expected):
            model.fit(X, np.tanh(X), epochs=2, shuffle=False, verbose=0)
    assert {choice.problem.conv_kind for choice in choices} == {"forward", "filter_grad"}
    assert_trees_close(actual.get_weights(), expected.get_weights())


@pytest.mark.integration
def test_keras_loops_are_rejected_and_leave_the_model_intact():
    model = make_small_keras_model()
    weights = model.get_weights()
    model.make_train_function()
    for fn in (model.fit, model.predict, model.train_function):
        with pytest.raises(TypeError, match=r"accelerate\(model.train_step\)"):
            accelerate(fn)
    with pytest.raises(TypeError):
        accelerate(lambda model, x: model.fit(x, x, verbose=0))(model, X)
    assert_trees_close(model.get_weights(), weights, 0)
    assert np.isfinite(model.fit(X, X, verbose=0).history["loss"]).all()


@pytest.mark.integration
def test_keras_metric_and_variable_are_updated():
    import keras

    def update(metric, scale, x):
        metric.update_state(x * scale)
        scale.assign(2 * scale)

    metric, scale, accelerated = keras.metrics.Sum(), keras.Variable(1.0), accelerate(update)
    for _ in range(2):
        accelerated(metric, scale, jnp.ones(3))
    assert (float(metric.result()), float(scale.value)) == (9, 4)


@pytest.mark.integration
def test_unbuilt_keras_layer_is_rejected():
    import keras

    with pytest.raises(ValueError, match="build it first"):
        accelerate(keras.layers.Conv2D(4, 3))(X)
