"""The lowering of a region: on one CPU, its operations are grouped into generated kernels."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

from jax.extend import core
from jax.extend.core import Jaxpr, JaxprEqn
from jax.interpreters import mlir

from jconv.algorithms.cpu.fused import ConvKernel
from jconv.core import jax_internals
from jconv.core.problem import Problem
from jconv.core.target import Target
from jconv.cpu_kernels.runtime import registry
from jconv.dispatch import report
from jconv.fusion import backward_merging, grouping, jaxprs, kernel_calls, pooling
from jconv.fusion.expressions import ExpressionGraph
from jconv.fusion.grouping import KernelGroup
from jconv.fusion.jaxprs import Atom
from jconv.fusion.region import region_p
from jconv.primitive import conv_p
from jconv.primitive.backward import backward_p
from jconv.primitive.lowering import Dispatcher, EquationLowering


def _lower_region(ctx: Any, *values: Any, jaxpr: Jaxpr) -> Any:
    return mlir.lower_fun(core.jaxpr_as_fun(jaxpr), multiple_results=True)(ctx, *values)


def _lower_region_for_cpu(ctx: Any, *values: Any, jaxpr: Jaxpr) -> Any:
    lowering = EquationLowering(ctx, "cpu", None)
    target = lowering.dispatcher.target
    if lowering.is_partitioned or target.is_portable or registry.get_unavailable_reason():
        return _lower_region(ctx, *values, jaxpr=jaxpr)

    def run_fused(*arrays: Any) -> list[Any]:
        body, constants = jaxprs.hoist_constants(jaxprs.expand_placeholders(jaxpr))
        return core.jaxpr_as_fun(fuse_jaxpr(body, target))(*constants, *arrays)

    return mlir.lower_fun(run_fused, multiple_results=True)(ctx, *values)


def fuse_jaxpr(jaxpr: Jaxpr, target: Target) -> Jaxpr:
    """``jaxpr``, which has no constants, with kernel calls in place of what they compute."""
    jaxpr = jaxprs.remove_dead_code(jaxprs.inline_calls(jaxpr, inlines_custom_rules=True))
    eqns = backward_merging.merge_backward_passes(jaxpr.eqns)
    convolutions, selections, loaded_operands = {}, {}, {}
    for eqn in (each for each in eqns if each.primitive in (conv_p, backward_p)):
        if selected := _select_kernel(
            eqn.params["problem"], Dispatcher(target, eqn.params["implementation"])
        ):
            convolutions[id(eqn)], selections[id(eqn)] = selected
            names = convolutions[id(eqn)].operand_names
            loaded_operands[id(eqn)] = [
                index for index, name in enumerate(names) if name in ("x", "y")
            ]

    graph = ExpressionGraph(eqns, jaxpr.outvars, loaded_operands)
    groups = grouping.group_into_kernels(eqns, graph, convolutions)
    if not all(group.has_buffers_for() for group in groups):  # as for dozens of combined masks
        return jaxpr
    plain_eqns = [
        eqn for eqn in eqns if id(eqn) not in convolutions and _is_left_to_xla(eqn, graph)
    ]
    used = _find_used_values(groups, plain_eqns, jaxpr.outvars)
    kernel_eqns = {
        id(group.eqn): kernel_calls.make_kernel_equation(graph, group, used) for group in groups
    }
    for key, kernel_eqn in kernel_eqns.items():
        for selection in selections.get(key, ()):
            names = kernel_eqn.params["call"].kernel.program_names
            report.report_selection(dataclasses.replace(selection, fused_program_names=names))

    kept = {id(eqn): pooling.replace_max_pool(eqn) for eqn in plain_eqns} | kernel_eqns
    fused_eqns = jaxprs.sort_topologically([kept[id(eqn)] for eqn in eqns if id(eqn) in kept])
    return jax_internals.make_jaxpr(jaxpr, jaxpr.invars, jaxpr.outvars, fused_eqns)


def _select_kernel(
    problem: Any, dispatcher: Dispatcher
) -> tuple[ConvKernel, list[report.Selection]] | None:
    """The kernel for the pass or backward pass ``problem``, if programs can be fused into it."""
    layer = problem if isinstance(problem, Problem) else problem.layer
    if layer.geometry.is_empty or layer != dataclasses.replace(
        dispatcher.localize_problem(layer), mesh_axes=layer.mesh_axes
    ):
        return None
    passes = [problem] if isinstance(problem, Problem) else problem.list_passes()
    selections = [dispatcher.select_algorithm(dispatcher.localize_problem(each)) for each in passes]
    algorithms = {selection.algorithm for selection in selections}
    if len(algorithms) != 1:
        return None
    kernel = ConvKernel(problem, algorithms.pop())
    return (kernel, selections) if kernel.accepts_programs else None


def _is_left_to_xla(eqn: JaxprEqn, graph: ExpressionGraph) -> bool:
    is_fused = any(var in graph.operands or var in graph.sums for var in eqn.outvars)
    return not is_fused or id(eqn) in graph.plain_eqns


def _find_used_values(
    groups: Sequence[KernelGroup], plain_eqns: Sequence[JaxprEqn], outvars: Sequence[Atom]
) -> set[Atom]:
    """The values that are read from memory, outside the kernel that computes them."""
    atoms = [*outvars, *(atom for eqn in plain_eqns for atom in eqn.invars)]
    for group in groups:
        atoms += [operand.atom for operand in group.inputs]
        atoms += group.eqn.invars if group.conv else []
    return set(jaxprs.get_variables(atoms))


mlir.register_lowering(region_p, _lower_region)
mlir.register_lowering(region_p, _lower_region_for_cpu, "cpu")
