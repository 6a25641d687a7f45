"""Every use of a name or an attribute that JAX does not document as stable.

``tests/core/test_jax_internals.py`` exercises each, so that it fails when a release moves one.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

from jax._src import checkify
from jax._src.interpreters import batching
from jax.core import ShapedArray
from jax.extend import core, linear_util
from jax.extend.core.primitives import remat_p
from jax.interpreters import mlir, partial_eval
from jax.sharding import Mesh

from jconv.core.target import BACKENDS

type LoweringContext = mlir.LoweringRuleContext
# From which results are used and the equation, to which operands are used and the new equation.
type DceRule = Callable[[Sequence[bool], core.JaxprEqn], tuple[list[bool], core.JaxprEqn | None]]

# The primitives whose jaxprs are compiled by Pallas, and not by XLA.
KERNEL_PRIMITIVE_NAMES = ("pallas_call", "core_map", "mpmd_map")
# The primitives that run their jaxprs as they are, which may therefore be replaced by equivalents.
CONTROL_FLOW_PRIMITIVE_NAMES = ("jit", "scan", "while", "cond", "shard_map", remat_p.name)
# The parameters of custom_jvp and custom_vjp that hold a rule which JAX has not traced yet.
LAZY_JAXPR_PARAMS = ("jvp_jaxpr_fun", "fwd_jaxpr_thunk")
BACKWARD_RULE_PARAM = "bwd"


def get_lowering_device(ctx: LoweringContext, platform: str) -> Any:
    """A device of the kind that is compiled for, or None for another platform or an export."""
    backend: Any = ctx.module_context.backend
    if is_lowering_for_export(ctx) or backend is None:
        return None
    is_attached = backend.platform in (platform, BACKENDS.get(platform))
    return backend.devices()[0] if is_attached else None


def is_lowering_for_export(ctx: LoweringContext) -> bool:
    return ctx.module_context.lowering_parameters.for_export


def get_jit_device_count(ctx: LoweringContext) -> int | None:
    """The number of devices that the program runs on, or None inside a ``shard_map``."""
    axis_context = ctx.module_context.axis_context
    return axis_context.num_devices if isinstance(axis_context, mlir.ShardingContext) else None


def lower_function(
    ctx: LoweringContext,
    function: Callable[..., Any],
    avals: list[ShapedArray],
    *values: Any,
    mesh: Mesh | None = None,
) -> Any:
    """Lowers ``function`` in place of a primitive, with ``avals`` as the types of ``values``.

    ``custom_partitioning`` needs ``mesh``. JAX's own way to request the program's mesh applies to a
    whole primitive, and forbids lowering that for an abstract mesh.
    """
    inner_ctx = ctx.replace(avals_in=avals)
    if mesh is not None:
        module_context: Any = ctx.module_context
        axes = dataclasses.replace(
            module_context.axis_context,
            device_assignment=tuple(mesh.devices.flat),
            abstract_mesh=mesh.abstract_mesh,
        )
        inner_ctx = inner_ctx.replace(module_context=module_context.replace(axis_context=axes))
    results = mlir.lower_fun(function, multiple_results=True)(inner_ctx, *values)
    ctx.set_tokens_out(inner_ctx.tokens_out)  # which order an interpreter's callbacks
    return results


def register_nan_check(primitive: core.Primitive) -> None:
    """Makes ``checkify.nan_checks`` report a NaN in a result of ``primitive``."""
    checkify.error_checks[primitive] = functools.partial(checkify.nan_error_check, primitive)


def register_checkify_call(primitive: core.Primitive) -> None:
    """Makes ``checkify`` check the body of ``primitive``, which is its parameter ``jaxpr``."""

    def check_body(ctx: Any, error: Any, enabled_errors: Any, *values: Any, jaxpr: Any) -> Any:
        return checkify.checkify_jaxpr(ctx, jaxpr, enabled_errors, error, *values)

    checkify.error_checks[primitive] = check_body


def batch_jaxpr(
    jaxpr: core.Jaxpr, axis_data: Any, axes: Sequence[int | None]
) -> tuple[core.Jaxpr, Sequence[int | None]]:
    """``jaxpr`` mapped over its inputs' ``axes``, and the mapped axis of each result, or None."""
    return batching.batch_jaxpr2(jaxpr, axis_data, tuple(axes))


def make_jaxpr(
    template: core.Jaxpr,
    invars: Sequence[core.Var],
    outvars: Sequence[Any],
    eqns: Sequence[core.JaxprEqn],
) -> core.Jaxpr:
    """A jaxpr without constants, which has the source location of ``template``."""
    effects = frozenset().union(*(eqn.effects for eqn in eqns))
    debug_info = template.debug_info.with_unknown_names()
    return core.Jaxpr([], list(invars), list(outvars), list(eqns), effects, debug_info)


def has_only_collective_effects(jaxpr: core.Jaxpr) -> bool:
    """Whether the only effects of ``jaxpr`` are uses of the axes of ``vmap`` or ``shard_map``."""
    return all(type(effect).__name__ == "NamedAxisEffect" for effect in jaxpr.effects)


def is_plain_jit(eqn: core.JaxprEqn) -> bool:
    """Whether ``eqn`` is a ``jit`` without shardings or layouts, which only calls its body."""
    if eqn.primitive.name != "jit":
        return False
    shardings = (*eqn.params["in_shardings"], *eqn.params["out_shardings"])
    layouts = (*eqn.params["in_layouts"], *eqn.params["out_layouts"])
    return not any(layouts) and all(type(each).__name__ == "UnspecifiedValue" for each in shardings)


def register_dce_rule(primitive: core.Primitive, rule: DceRule) -> None:
    """Registers ``rule``. The arguments before the equation depend on the version of JAX."""
    partial_eval.dce_rules[primitive] = lambda used, *args: rule(used, args[-1])


def enter_equation_context(eqn: core.JaxprEqn) -> AbstractContextManager[None]:
    """The context, with its mesh and metadata, in which ``eqn`` was traced."""
    return eqn.ctx.manager


def get_called_jaxpr(eqn: core.JaxprEqn) -> core.Jaxpr | None:
    """The body of a ``jit`` or ``custom_jvp`` equation, or None for any other."""
    param = {"jit": "jaxpr", "custom_jvp_call": "call_jaxpr"}.get(eqn.primitive.name)
    return eqn.params[param].jaxpr if param else None


def get_source_location(jaxpr: core.Jaxpr) -> str:
    """The name, file and line of the function that ``jaxpr`` was traced from."""
    return jaxpr.debug_info.func_src_info


def wrap_rule(rule: Any, wrapper: Callable[..., Any]) -> Any:
    """A custom derivative ``rule`` whose calls go to ``wrapper(rule, *args)``."""
    if not isinstance(rule, linear_util.WrappedFun):
        return rule
    wrapped = functools.partial(wrapper, rule.call_wrapped)
    return linear_util.wrap_init(wrapped, debug_info=rule.debug_info)


def make_inline_primitive(name: str, function: Callable[..., Any]) -> core.Primitive:
    """A primitive whose ``bind`` calls ``function``, so that no transformation ever sees it."""

    class InlinePrimitive(core.Primitive):
        def bind(self, *operands: Any, **params: Any) -> Any:
            return function(*operands, **params)

    return InlinePrimitive(name)
