"""``accelerate`` on calls that ``jax.jit`` refuses: static values, and objects that go stale."""

import dataclasses
import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen

from jconv import accelerate
from tests.support.helpers import (
    assert_trees_close,
    list_primitives,
    make_normal_arrays,
    run_lax_conv,
)

X, W = map(jnp.asarray, make_normal_arrays((2, 6, 6, 4), (3, 3, 4, 4)))
ONES = jnp.ones(4)


def accelerate_and_count(fn):
    """``accelerate(fn)``, and a list with an entry for each time that ``fn`` is traced."""
    traces = []

    def record_trace(*args, **kwargs):
        traces.append(None)
        return fn(*args, **kwargs)

    return accelerate(record_trace), traces


def test_strings_flags_sizes_and_functions_are_static():
    def run_layer(x, params, stride, *, padding, negate=False, activation=abs):
        y = activation(run_lax_conv(-x if negate else x, params["w"], stride, padding))
        return {"y": y, "padding": padding, "row_count": y.shape[1]}

    accelerated, traces = accelerate_and_count(run_layer)
    calls = [{"padding": "SAME"}, {"padding": "VALID", "negate": True, "activation": jnp.tanh}]
    for _ in range(2):
        traces.clear()
        for options in calls:
            actual, expected = (f(X, {"w": W}, 2, **options) for f in (accelerated, run_layer))
            assert_trees_close(actual.pop("y"), expected.pop("y"))
            assert actual == expected and type(actual["row_count"]) is int
    assert not traces
    names = list_primitives(lambda x: accelerated(x, {"w": W}, 2, padding="SAME")["y"], X)
    assert "conv_general_dilated" not in names


@pytest.mark.parametrize("scalar_type", [int, np.int32])
def test_only_the_scalars_that_are_needed_as_values_are_static(scalar_type):
    def take_prefix(x, rate, size, step):
        return rate * x[:size] + step, step + 1

    accelerated, traces = accelerate_and_count(take_prefix)
    for step in range(8):
        if step == 2:
            traces.clear()
        args = ONES, 0.5**step, scalar_type(1 + step % 2), step
        actual, next_step = accelerated(*args)
        assert_trees_close(actual, take_prefix(*args)[0])
        assert next_step == step + 1
    assert not traces


def test_static_scalars_do_not_depend_on_earlier_calls():
    def describe(x, mode, size):
        return x[:size] if mode == 1 else x * isinstance(size, int)

    calls = [(0, 2), (1, 2), (0, 3)]
    for order in itertools.permutations(calls):
        accelerated = accelerate(describe)
        for mode, size in order:
            assert accelerated(ONES, mode, size).tolist() == ([1, 1] if mode else [0] * 4)


def test_int_that_overflows_is_static_without_affecting_other_calls():
    accelerated = accelerate(lambda n: n + 1)
    results = [accelerated(n) for n in (1, 2**40, 1)]
    assert [isinstance(result, jax.Array) for result in results] == [True, False, True]
    assert results == [2, 2**40 + 1, 2]


def test_equal_static_values_of_different_types_or_signs_are_distinguished():
    accelerated = accelerate(lambda value: repr(value) if value == value else "nan")
    values = [1, 1.0, True, 0.0, -0.0]
    assert [accelerated(value) for value in values] == list(map(repr, values))


@dataclasses.dataclass(frozen=True)
class FrozenConfig:
    scales: object


@dataclasses.dataclass
class MutableConfig:
    scales: object


class Batch:
    def get_total(self):
        return 1


def test_frozen_dataclass_is_compared_by_its_current_fields():
    accelerated = accelerate(lambda x, config: x * config.scales[0])
    config = FrozenConfig([2])
    assert accelerated(ONES, config)[0] == 2
    config.scales[0] = 3
    assert accelerated(ONES, config)[0] == 3
    assert accelerated(ONES, FrozenConfig(4 * ONES))[0] == 4


@pytest.mark.parametrize(
    "value",
    [
        jnp.float32,
        np.dtype("int8"),
        jax.nn.relu,
        jnp.add,
        jax.lax.Precision.HIGHEST,
        jax.P("data"),
        slice(2),
        functools.partial(jax.nn.gelu, approximate=False),
        linen.Sequential([linen.Dense(2), linen.relu]).apply,
        accelerate(abs),
    ],
    ids=lambda value: type(value).__name__,
)
def test_immutable_object_is_accepted(value):
    assert accelerate(lambda argument: str(argument is value))(value) == "True"


@pytest.mark.parametrize(
    "value",
    [
        Batch(),
        Batch().get_total,
        MutableConfig(1),
        FrozenConfig(np.ones(2)),
        np.random.default_rng(0),
    ],
    ids=["object", "method", "dataclass", "nested NumPy array", "random generator"],
)
def test_mutable_object_is_rejected_with_the_argument_name_and_the_fix(value):
    accelerated = accelerate(lambda x, batch: x)
    with pytest.raises(TypeError, match=r"argument batch\['a'\] .* static_argnums=1"):
        accelerated(ONES, {"a": value})
    with pytest.raises(TypeError, match=r"argument batch .* static_argnames='batch'"):
        accelerated(ONES, batch=value)


def test_mutable_result_is_rejected():
    with pytest.raises(TypeError, match="MutableConfig"):
        accelerate(MutableConfig)(ONES)


def test_declared_static_and_donated_arguments_apply_beside_inferred_static_ones():
    @accelerate(static_argnames="batch", donate_argnames="x")
    def scale(x, y, batch, mode):
        return x * y * batch.get_total() * len(mode)

    for call in (
        lambda x: scale(x, ONES, Batch(), "ab"),
        lambda x: scale(mode="ab", y=ONES, x=x, batch=Batch()),
    ):
        x = ONES + 1
        assert call(x).tolist() == [4] * 4
        assert x.is_deleted() and not ONES.is_deleted()


def test_error_of_the_function_is_raised_and_not_cached():
    accelerated, traces = accelerate_and_count(lambda x, rate, size: rate * x.reshape(size))
    accelerated(ONES, 0.1, 4)
    with pytest.raises(TypeError, match="cannot reshape"):
        accelerated(ONES, 0.2, 3)
    traces.clear()
    assert_trees_close(accelerated(ONES, 0.4, 4), 0.4 * ONES)
    assert not traces


def test_concretization_error_names_the_array_argument():
    with pytest.raises(jax.errors.TracerBoolConversionError, match="argument threshold"):
        accelerate(lambda threshold: 1 if threshold else 0)(ONES[0])


@pytest.mark.parametrize(
    ("fn", "options", "error_type", "message"),
    [
        (ONES, {}, TypeError, "pass a function"),
        (None, {}, TypeError, "pass a function"),
        (run_lax_conv, {"implementation": "fastest"}, ValueError, "implementation"),
        (run_lax_conv, {"static_argnames": "absent"}, ValueError, "absent"),
        (run_lax_conv, {"static_argnums": 0, "donate_argnums": 0}, ValueError, "intersect"),
    ],
)
def test_invalid_options_are_rejected(fn, options, error_type, message):
    with pytest.raises(error_type, match=message):
        accelerate(fn, **options)
