"""Each unstable JAX interface in `jax_internals` still behaves as jconv expects."""

import ast
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from jax import P, lax
from jax.experimental import checkify
from jax.extend.core import Primitive, jaxpr_as_fun
from jax.interpreters import mlir, partial_eval

import jconv
from jconv.core import jax_internals
from tests.support.meshes import AUTO, shard_arrays

X = np.ones(8, np.float32)


def trace_equation(function, *args):
    (eqn,) = jax.make_jaxpr(function)(*args).eqns
    return eqn


def test_no_other_module_imports_private_jax():
    importers = set()
    for path in Path(jconv.__file__).parent.rglob("*.py"):
        nodes = ast.walk(ast.parse(path.read_text("utf-8")))
        if any(isinstance(node, ast.ImportFrom) and "jax._src" in node.module for node in nodes):
            importers.add(path.name)
    assert importers == {"jax_internals.py"}


def test_the_lowering_context():
    observations = []

    def lower_identity(ctx, value):
        is_attached = jax_internals.get_lowering_device(ctx, "cpu") is not None
        is_export = jax_internals.is_lowering_for_export(ctx)
        observations.append((is_attached, is_export, jax_internals.get_jit_device_count(ctx)))
        return jax_internals.lower_function(ctx, lambda x: [x], ctx.avals_in, value)

    primitive = Primitive("identity")
    primitive.def_abstract_eval(lambda aval: aval)
    mlir.register_lowering(primitive, lower_identity)
    jax.jit(primitive.bind).lower(*shard_arrays(AUTO, [X], [P("d")])[1])
    jax.export.export(jax.jit(primitive.bind))(X)
    assert observations == [(True, False, 8), (False, True, 1)]


def test_checkify_and_dce_rules():
    primitive = jax_internals.make_inline_primitive("inline", jnp.negative)
    assert trace_equation(primitive.bind, X).primitive is lax.neg_p

    primitive = Primitive("nan")
    primitive.def_impl(lambda x: x * np.nan)
    primitive.def_abstract_eval(lambda aval: aval)
    jax_internals.register_nan_check(primitive)
    assert "primitive: nan" in checkify.checkify(primitive.bind, checkify.nan_checks)(X)[0].get()

    jax_internals.register_dce_rule(
        primitive, lambda is_used, eqn: ([True], eqn.replace(primitive=lax.neg_p))
    )
    jaxpr, _ = partial_eval.dce_jaxpr(jax.make_jaxpr(primitive.bind)(X), [True])
    assert jaxpr.eqns[0].primitive is lax.neg_p


def test_call_equations():
    jit_eqn, relu_eqn = trace_equation(jax.jit(lax.sin), X), trace_equation(jax.nn.relu, X)
    assert jax_internals.get_called_jaxpr(jit_eqn).eqns[0].primitive is lax.sin_p
    assert "relu" in jax_internals.get_source_location(jax_internals.get_called_jaxpr(relu_eqn))
    sharding = jax.sharding.make_single_device_sharding(jax.devices()[0])
    assert jax_internals.is_plain_jit(jit_eqn)
    assert not jax_internals.is_plain_jit(
        trace_equation(jax.jit(lax.sin, out_shardings=sharding), X)
    )
    with jax_internals.enter_equation_context(jit_eqn):
        assert jax.sharding.get_abstract_mesh().empty


def test_custom_rule_parameters():
    function = jax.custom_vjp(lax.sin)
    function.defvjp(lambda x: (x, None), lambda _, gradient: (gradient,))
    params = trace_equation(function, X).params | trace_equation(jax.nn.relu, X).params
    for name in (*jax_internals.LAZY_JAXPR_PARAMS, jax_internals.BACKWARD_RULE_PARAM):
        assert (
            jax_internals.wrap_rule(params[name], lambda rule: "wrapped").call_wrapped()
            == "wrapped"
        )


def test_control_flow_names():
    def run_control_flow(x):
        x = lax.scan(lambda carry, _: (carry, None), jax.checkpoint(jax.jit(lax.sin))(x), length=2)[
            0
        ]
        x = lax.cond(x[0] > 0, lax.sin, lax.cos, lax.while_loop(lambda x: x[0] > 1, lax.sin, x))
        return jax.shard_map(
            lax.sin, mesh=shard_arrays(AUTO, [], [])[0], in_specs=P(), out_specs=P()
        )(x)

    jaxpr = jax.make_jaxpr(lambda x: run_control_flow(jax.jit(lax.cos)(x)))(X)
    assert {eqn.primitive.name for eqn in jaxpr.eqns} >= set(
        jax_internals.CONTROL_FLOW_PRIMITIVE_NAMES
    )


def test_jaxpr_construction_and_effects():
    traced = jax.make_jaxpr(lax.sin)(X)
    rebuilt = jax_internals.make_jaxpr(traced, traced.invars, traced.outvars * 2, traced.eqns)
    assert len(jaxpr_as_fun(rebuilt)(X)) == 2
    collective = jax.make_jaxpr(lambda x: lax.psum(x, "i"), axis_env=[("i", 2)])(X)
    assert jax_internals.has_only_collective_effects(collective)
    assert not jax_internals.has_only_collective_effects(
        jax.make_jaxpr(jax.debug.print, 0)("{}", X)
    )
