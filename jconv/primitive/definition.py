"""The primitive: how it is bound, its abstract evaluation, and its eager call."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.core import ShapedArray
from jax.extend.core import Primitive

from jconv.algorithms.candidate import INTERPRETER_PLATFORMS
from jconv.core import jax_internals
from jconv.core.operands import Operands, Outputs
from jconv.core.problem import Problem
from jconv.core.target import Target
from jconv.dispatch import selection
from jconv.primitive import sharding

conv_p = Primitive("jconv")
conv_p.multiple_results = True


def unify_varying_axes(arrays: Sequence[Array]) -> list[Array]:
    """``arrays``, all varying over the same ``shard_map`` axes. The cast transposes to a psum."""
    varying_axes = [jax.typeof(array).manual_axis_type.varying for array in arrays]
    all_axes = frozenset().union(*varying_axes)
    return [
        lax.pcast(array, tuple(all_axes - axes), to="varying") if all_axes - axes else array
        for array, axes in zip(arrays, varying_axes)
    ]


def bind_pass(
    problem: Problem, operands: Operands[Array], implementation: str | None
) -> Outputs[Array]:
    """The outputs of ``problem``, by an algorithm that is selected when the program is lowered."""
    arrays = unify_varying_axes(jax.tree.leaves(operands))
    results = conv_p.bind(*arrays, problem=problem, implementation=implementation)
    return problem.unflatten_outputs(results)


@functools.partial(jax.jit, static_argnames=("problem", "implementation"))
def _run_jitted(*arrays: Array, problem: Problem, implementation: str | None) -> list[Array]:
    return conv_p.bind(*arrays, problem=problem, implementation=implementation)


def _run_eagerly(*arrays: Array, problem: Problem, implementation: str | None) -> list[Array]:
    debug_modes = {"nan": (jax.debug_nans, jnp.isnan), "inf": (jax.debug_infs, jnp.isinf)}
    predicates = {name: predicate for name, (mode, predicate) in debug_modes.items() if mode.value}
    # Each of these modes makes a jit call the primitive eagerly, which would recurse forever.
    with jax.disable_jit(False), jax.debug_nans(False), jax.debug_infs(False):
        results = _run_jitted(*arrays, problem=problem, implementation=implementation)
        for name, is_invalid in predicates.items():
            if any(is_invalid(result).any() for result in results):
                raise FloatingPointError(f"invalid value ({name}) encountered in jconv's {problem}")
    return results


def _evaluate_abstractly(
    *avals: ShapedArray, problem: Problem, implementation: str | None
) -> tuple[list[ShapedArray], frozenset[Any]]:
    problem.geometry.check_limits()
    actual = [(aval.shape, aval.dtype) for aval in avals]
    expected = [(each.shape, each.dtype) for each in jax.tree.leaves(problem.get_operand_types())]
    if actual != expected:
        raise TypeError(f"{problem} needs operands {expected}, but got {actual}")
    if problem.mesh_axes:
        sharding.check_axis_names(problem.mesh_axes, sharding.get_mesh(avals))

    def make_aval(result_type: jax.ShapeDtypeStruct, result_sharding: Any) -> ShapedArray:
        shape, dtype = result_type.shape, result_type.dtype
        return avals[0].update(shape=shape, dtype=dtype, weak_type=False, sharding=result_sharding)

    shardings = sharding.infer_output_shardings(problem, problem.unflatten_operands(avals))
    result_avals = jax.tree.leaves(jax.tree.map(make_aval, problem.get_output_types(), shardings))
    if implementation in INTERPRETER_PLATFORMS and not problem.geometry.is_empty:
        return result_avals, _get_interpreter_effects(problem, implementation)
    return result_avals, frozenset()


@functools.lru_cache(maxsize=256)
def _get_interpreter_effects(problem: Problem, implementation: str) -> frozenset[Any]:
    """An interpreter works through callbacks, whose effects must be declared before lowering."""
    selected = selection.select_algorithm(problem, Target("cpu"), implementation)
    return frozenset(jax.make_jaxpr(selected.run)(problem.get_operand_types()).effects)


conv_p.def_impl(_run_eagerly)
conv_p.def_effectful_abstract_eval(_evaluate_abstractly)
jax_internals.register_nan_check(conv_p)
