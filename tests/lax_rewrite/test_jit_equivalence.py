"""Seeded random functions and call sequences: ``accelerate`` against ``jax.jit``."""

import contextlib
import functools
import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jconv import accelerate
from tests.support.helpers import make_seeds

# Each maps an array and two scalars to an array. Some need the value of n or inspect its type.
OPERATIONS = [
    lambda x, a, n: jnp.convolve(x, jnp.arange(3, dtype=x.dtype), "same"),
    lambda x, a, n: x * a,
    lambda x, a, n: x + n,
    lambda x, a, n: x * (2 if isinstance(a, int) else 3),
    lambda x, a, n: x + isinstance(n, int),
    lambda x, a, n: jnp.where(a, x, -x),
    lambda x, a, n: jax.jit(lambda x, a: x - a, donate_argnums=0)(x, a * 1),
    lambda x, a, n: x[:n].sum() + x,
    lambda x, a, n: x + 1 if n > 1 else x,
]
RESULT_BUILDERS = [
    lambda y, x, a, n: y,
    lambda y, x, a, n: (y, x, a),
    lambda y, x, a, n: {"y": y, "next": n + 1, "size": y.size, "none": None},
    lambda y, x, a, n: [y, 0.5, np.ones(2), np.float16(2)],
]
OPTIONS = [
    {},
    {},
    {"static_argnums": 2},
    {"static_argnames": "n", "donate_argnums": 0},
    {"donate_argnames": "x"},
]
SCALARS = [0, 1, 3, 0.5, 2.0, True, np.float32(2), np.int8(2), np.ones((), np.float32)]


def make_function(seed):
    generator = random.Random(seed)
    operations = [OPERATIONS[0], *generator.sample(OPERATIONS[1:], 2)]
    generator.shuffle(operations)
    build_result = generator.choice(RESULT_BUILDERS)

    def run_operations(x, a, n):
        y = functools.reduce(lambda y, operation: operation(y, a, n), operations, x)
        return build_result(y, x, a, n)

    return run_operations


def make_array(kind):
    values = np.arange(4, dtype=np.int32 if kind == "int" else np.float32)
    if kind == "sharded":
        mesh = jax.make_mesh((2,), ("data",), (jax.sharding.AxisType.Auto,))
        return jax.device_put(values, jax.NamedSharding(mesh, jax.P("data")))
    if kind == "committed":
        return jax.device_put(values, jax.devices()[1])
    if kind == "weak":
        return jnp.full(4, 2.0)
    return values if kind == "numpy" else jnp.array(values)


@contextlib.contextmanager
def record_compilations():
    events = []

    def record_event(event, duration, **metadata):
        if event.endswith("backend_compile_duration"):
            events.append(event)

    jax.monitoring.register_event_duration_secs_listener(record_event)
    try:
        yield events
    finally:
        jax.monitoring.unregister_event_duration_listener(record_event)


def describe_leaf(leaf):
    if not isinstance(leaf, jax.Array):
        return type(leaf), np.asarray(leaf).tolist()
    return leaf.tolist(), leaf.dtype, leaf.weak_type, leaf.sharding, leaf.committed


def run_call(fn, call):
    """Everything observable about one call, and the number of compilations."""
    kind, a, n, uses_keyword = call
    x = make_array(kind)
    with record_compilations() as compilations:
        result = fn(x, a, n=n) if uses_keyword else fn(x, a, n)
    leaves, treedef = jax.tree.flatten(result)
    is_donated = isinstance(x, jax.Array) and x.is_deleted()
    return (treedef, list(map(describe_leaf, leaves)), is_donated), len(compilations)


def generate_calls(generator):
    """Six calls with two kinds of array, so that some repeat a signature."""
    kinds = generator.sample(["float", "int", "numpy", "weak", "sharded", "committed"], 2)
    scalars, uses_keyword = generator.sample(SCALARS, 2), generator.random() < 0.3
    return [
        (generator.choice(kinds), generator.choice(scalars), generator.randint(1, 3), uses_keyword)
        for _ in range(6)
    ]


@pytest.mark.filterwarnings("ignore:Some donated buffers were not usable")
@pytest.mark.parametrize("seed", make_seeds(6, 200))
def test_call_sequence_matches_jit(seed):
    generator = random.Random(-seed)
    options, style = generator.choice(OPTIONS), ["plain", "jitted", "rewrapped"][seed % 3]
    jitted, fn = jax.jit(make_function(seed), **options), make_function(seed)
    accelerated = (
        accelerate(jax.jit(fn, **options)) if style == "jitted" else accelerate(fn, **options)
    )
    for call in generate_calls(generator):
        if style == "rewrapped":
            accelerated = accelerate(fn, **options)
        try:
            expected, expected_compilations = run_call(jitted, call)
        except (TypeError, IndexError) as error:  # the function needs the value of n
            if style == "jitted":
                with pytest.raises(type(error)):
                    run_call(accelerated, call)
                continue
            expected, _ = run_call(accelerate(make_function(seed), **options), call)
            assert run_call(accelerated, call)[0] == expected
        else:
            actual, compilations = run_call(accelerated, call)
            assert actual == expected
            assert compilations <= expected_compilations


def test_compilations_are_recorded():
    with record_compilations() as compilations:
        jax.jit(lambda x: x + 1)(1)
    assert len(compilations) == 1
