"""These fail when an undocumented attribute that ``jit_internals`` reads has moved."""

import inspect

import jax
import jax.numpy as jnp
import pytest
from flax import nnx
from jax.experimental.layout import Format, Layout

from jconv.lax_rewrite import jit_internals


def scale(x, factor):
    return x * factor


def test_jit_function_and_options_are_recovered():
    sharding = jnp.zeros(()).sharding
    options = {
        "static_argnums": (1,),
        "static_argnames": ("factor",),
        "donate_argnums": (0,),
        "donate_argnames": ("x",),
        "in_shardings": (sharding,),
        "out_shardings": Format(Layout((1, 0)), sharding),
        "keep_unused": True,
        "compiler_options": {"xla_embed_ir_in_executable": True},
    }
    jitted = jax.jit(scale, **options)
    assert jit_internals.is_jitted(jitted) and not jit_internals.is_jitted(scale)
    assert jit_internals.get_original_function(jitted) is scale
    recovered = jit_internals.get_jit_options(jitted)
    assert {name: recovered[name] for name in options} == options


def test_no_option_of_jit_is_lost():
    recovered = jit_internals.get_jit_options(jax.jit(scale))
    _, *option_names = inspect.signature(jax.jit).parameters
    assert recovered.keys() == set(option_names)


def test_rerun_for_debug_nans_is_detected():
    observations = []

    def take_logarithm(x):
        observations.append(jit_internals.is_locating_nan())
        return jnp.log(x)

    with jax.debug_nans(True), pytest.raises(FloatingPointError):
        jax.jit(take_logarithm)(-1.0)
    assert observations == [False, True]


def make_equinox_jit(fn):
    import equinox

    return equinox.filter_jit(fn)


@pytest.mark.parametrize(
    "make_jit",
    [
        nnx.jit(graph=True, graph_updates=True),
        nnx.jit(graph=False, graph_updates=False),
        pytest.param(make_equinox_jit, marks=pytest.mark.integration),
    ],
    ids=["NNX graph", "NNX tree", "Equinox"],
)
def test_library_jit_is_replaced_in_a_copy(make_jit):
    calls = []

    def transform(function, options):
        jitted = jax.jit(function, **options)
        return lambda *args: calls.append(None) or jitted(*args)

    original = make_jit(scale)
    assert jit_internals.replace_library_jit(original, transform)(jnp.ones(()), 2) == 2
    assert original(jnp.ones(()), 2) == 2 and len(calls) == 1


def test_cached_partial_is_unpacked():
    variable, jitted = nnx.Variable(jnp.ones(())), nnx.jit(scale)
    cached = nnx.cached_partial(jitted, variable, graph=True, graph_updates=True)
    partial = jit_internals.unpack_cached_partial(cached)
    assert partial.func is jitted and partial.args[0] is variable
    assert jit_internals.unpack_cached_partial(scale) is None
