"""``accelerate`` has the interface of ``jax.jit``: options, stages, debugging and dispatch."""

import functools
import gc
import sys
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jconv
from jconv import accelerate
from tests.support.helpers import (
    assert_trees_close,
    list_primitives,
    make_normal_arrays,
    run_lax_conv,
)

X, W = map(jnp.asarray, make_normal_arrays((2, 6, 6, 4), (3, 3, 4, 4)))


def convolve(x, w):
    return run_lax_conv(x, w)


@pytest.mark.parametrize("fn", [convolve, jax.jit(convolve)], ids=["plain", "jitted"])
def test_stages_and_export(fn):
    accelerated, expected = accelerate(fn), run_lax_conv(X, W)
    assert "jconv" in str(accelerated.trace(X, W).jaxpr)
    assert accelerated.eval_shape(X, w=W) == jax.jit(convolve).eval_shape(X, w=W)
    assert_trees_close(accelerated.lower(X, W).compile()(X, W), expected)
    exported = jax.export.export(accelerated)(X, W)
    assert exported.fun_name == accelerated.__name__ == "convolve"
    assert_trees_close(exported.call(X, W), expected)


def test_implementation_selects_the_algorithm_of_every_pass():
    accelerated = accelerate(convolve, implementation="matmul")
    explanation = jconv.explain(jax.value_and_grad(lambda *a: accelerated(*a).sum(), (0, 1)), X, W)
    assert [entry.algorithm for entry in explanation] == ["matmul"] * 3


def test_method_decorator():
    class Layer:
        stride = 2

        @accelerate(static_argnums=0)
        def apply(self, x):
            return x[:: self.stride]

        @functools.partial(jax.jit, static_argnums=0, donate_argnums=1)
        def scale(self, x):
            return x * self.stride

        @accelerate
        def apply_undeclared(self, x):
            return x

    x = jnp.arange(4)
    assert Layer().apply(x).tolist() == Layer.apply(Layer(), x).tolist() == [0, 2]
    with pytest.raises(TypeError, match=r"argument self .* static_argnums=0"):
        Layer().apply_undeclared(x)
    assert accelerate(Layer().scale)(x).tolist() == [0, 2, 4, 6] and x.is_deleted()


def test_jitted_function_keeps_its_shardings_and_options():
    mesh = jax.make_mesh((2,), ("data",), (jax.sharding.AxisType.Auto,))
    sharded, replicated = jax.NamedSharding(mesh, jax.P("data")), jax.NamedSharding(mesh, jax.P())
    jitted = jax.jit(
        lambda x, stride, w, unused: (run_lax_conv(x, w, stride), w),
        static_argnums=1,
        in_shardings=(sharded, replicated, None),
        out_shardings=(replicated, jax.NamedSharding(mesh, jax.P(None, None, "data"))),
        keep_unused=True,
        compiler_options={"xla_embed_ir_in_executable": True},
    )
    args = X, 2, W, 1.0
    actual, expected = accelerate(jitted)(*args), jitted(*args)
    assert_trees_close(actual, expected)
    assert [y.sharding for y in actual] == [y.sharding for y in expected]
    compiled = [f.lower(*args).compile() for f in (accelerate(jitted), jitted)]
    assert compiled[0].input_shardings == compiled[1].input_shardings


@pytest.mark.parametrize("wrap", [jax.jit, accelerate])
def test_options_are_added_to_those_of_a_wrapped_function(wrap):
    inner = wrap(lambda x, a, b: x * isinstance(a, int) * isinstance(b, int), static_argnums=1)
    assert accelerate(inner, static_argnames="b")(1.0, 2, 3) == 1


def test_decorated_jitted_function_is_not_unwrapped():
    inner = accelerate(jax.jit(lambda x: x + 1))
    outer = jax.jit(functools.wraps(inner)(lambda x: 10 * inner(x)))
    assert accelerate(outer)(1) == 20


def test_disable_jit_runs_the_function_on_concrete_values():
    accelerated = accelerate(lambda x, mode: float(x.sum()) * len(mode))
    with jax.disable_jit():
        assert accelerated(jnp.ones(2), "abc") == 6


@pytest.mark.parametrize("mode", [1, "static"])
@pytest.mark.parametrize("transform", [lambda f: f, jax.value_and_grad], ids=["call", "grad"])
def test_debug_nans_names_the_operation(transform, mode):
    accelerated = accelerate(lambda x, mode: jnp.log(-jnp.convolve(x, x)).sum())
    with jax.debug_nans(True), pytest.raises(FloatingPointError, match="encountered in log"):
        transform(accelerated)(jnp.ones(2), mode)


def test_x64_setting_is_read_on_every_call():
    accelerated, x = accelerate(jnp.convolve), np.ones(3)
    assert accelerated(x, x).dtype == jnp.float32
    with jax.enable_x64(True):
        assert accelerated(x, x).dtype == jnp.float64


def test_references_and_effects(capfd):
    def accumulate(total, x):
        total[...] += run_lax_conv(x, W).sum()
        jax.debug.print("ran")

    total, accelerated = jax.new_ref(jnp.zeros(())), accelerate(accumulate)
    for _ in range(2):
        accelerated(total, X)
    jax.effects_barrier()
    assert_trees_close(total[...], 2 * run_lax_conv(X, W).sum())
    assert capfd.readouterr().out == "ran\n" * 2


def test_function_is_traced_once_under_grad():
    traces = []
    accelerated = accelerate(lambda x: traces.append(None) or jnp.convolve(x, x).sum())
    for scale in range(3):
        jax.grad(accelerated)(jnp.ones(2) * scale)
    assert len(traces) == 1
    assert "conv_general_dilated" not in list_primitives(jax.grad(accelerated), jnp.ones(2))


@pytest.mark.parametrize("mode", [1, "static"])
def test_clear_cache_rereads_closures(mode):
    scales = [1]
    accelerated = accelerate(lambda x, mode: x * scales[-1])
    accelerated(1, mode)
    scales.append(2)
    assert accelerated(1, mode) == 1
    accelerated.clear_cache()
    assert accelerated(1, mode) == 2


def test_caches_do_not_keep_the_function_alive():
    def double(x, mode):
        return 2 * x

    reference = weakref.ref(double)
    accelerate(double)(1, 1), accelerate(double)(1, "static")
    del double
    gc.collect()
    assert reference() is None


def test_cached_call_runs_one_python_frame():
    """All else is JAX's C++ dispatch, so the overhead does not grow with the arguments."""
    accelerated, arrays = accelerate(lambda arrays, step: arrays[0] + step), [W] * 500
    accelerated(arrays, 0)
    frames = []
    sys.setprofile(lambda frame, event, _: event == "call" and frames.append(frame.f_code.co_name))
    try:
        accelerated(arrays, 1)
    finally:
        sys.setprofile(None)
    assert frames == ["__call__"]
