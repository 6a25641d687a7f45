"""From a group of operations to its programs, and to the equation that calls its kernel."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Hashable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import JaxprEqn, Literal, Primitive
from jax.interpreters import mlir
from jax.sharding import ManualAxisType

from jconv.algorithms.cpu.fused import FusedKernel
from jconv.core import jax_internals
from jconv.core.arguments import Shape
from jconv.cpu_kernels.programs.program import (
    Constant,
    Extent,
    Input,
    Instruction,
    Operation,
    Output,
    Program,
    ProgramShape,
)
from jconv.fusion import grouping, operations
from jconv.fusion.expressions import ExpressionGraph, Operand
from jconv.fusion.grouping import KernelGroup
from jconv.fusion.jaxprs import Atom


class _Argument(NamedTuple):
    """An operand's buffer. It is reshaped to ``shapes[0]`` and broadcast to ``shapes[1]``."""

    buffer: str
    shapes: tuple[Shape, Shape] | None = None


class _Result(NamedTuple):
    """A result's buffer, which is reshaped to ``shape`` and then summed over ``summed_axes``."""

    buffer: str
    shape: Shape
    summed_axes: Shape = ()


@dataclasses.dataclass(frozen=True)
class KernelCall:
    """A kernel, and how an equation's operands and results map to its buffers."""

    kernel: FusedKernel
    arguments: tuple[_Argument, ...]
    results: tuple[_Result, ...]

    def run(self, *arrays: Array) -> list[Array]:
        buffers = {}
        for (name, shapes), array in zip(self.arguments, arrays):
            buffers[name] = (
                jnp.broadcast_to(array.reshape(shapes[0]), shapes[1]).ravel() if shapes else array
            )
        outputs = self.kernel.run(buffers)
        return [
            lax.reduce_sum(outputs[name].reshape(shape), axes) for name, shape, axes in self.results
        ]


class _ProgramBuilder:
    """Builds the program ``name``. Equal instructions are emitted once.

    Args:
        roots: The stored values that this program computes, in place of loading them.
    """

    def __init__(self, graph: ExpressionGraph, name: str, roots: Collection[Atom] = ()) -> None:
        self._graph, self._name, self._roots = graph, name, roots
        self._instructions: list[Instruction] = []
        self._indices: dict[Any, int] = {}
        self._outputs: list[Output] = []
        self.inputs: list[Operand] = []

    def _add_instruction(self, instruction: Instruction) -> int:
        key = type(instruction), instruction
        if key not in self._indices:
            self._indices[key] = len(self._instructions)
            self._instructions.append(instruction)
        return self._indices[key]

    def add_operand(self, operand: Operand) -> int:
        """The index of the instruction that computes or loads ``operand``."""
        atom, extent = operand.atom, operand.broadcast.extent
        dtype = atom.aval.dtype
        if isinstance(atom, Literal):
            return self._add_instruction(Constant(np.asarray(atom.val, dtype).tobytes(), dtype))
        if operand in self._indices:
            return self._indices[operand]
        if extent is Extent.FULL and (self._graph.is_inlined(atom) or atom in self._roots):
            eqn = self._graph.producers[atom]
            operands = tuple(map(self.add_operand, self._graph.operands[atom]))
            operation = Operation(eqn.primitive.name, operands, dtype, eqn.params.get("y", 0))
            index = operands[0] if operations.is_identity(eqn) else self._add_instruction(operation)
        else:
            index = self._add_instruction(Input(len(self.inputs), extent, dtype))
            self.inputs.append(operand)
        self._indices[operand] = index
        return index

    def add_output(self, var: Atom, extent: Extent = Extent.FULL) -> int:
        """The index of the output that stores ``var``, or sums it to ``extent``."""
        output = Output(self.add_operand(grouping.make_full_operand(var)), extent)
        if output not in self._outputs:
            self._outputs.append(output)
        return self._outputs.index(output)

    def build(self, shape: ProgramShape) -> tuple[Program, list[tuple[_Argument, Atom]]]:
        """The program, and each of its arguments with the variable to pass."""
        program = Program(self._name, shape, tuple(self._instructions), tuple(self._outputs))
        return program, [
            (
                _Argument(name, (each.aligned_shape or each.broadcast.shape, each.broadcast.shape)),
                each.atom,
            )
            for name, each in zip(program.inputs, self.inputs)
        ]


def make_kernel_equation(
    graph: ExpressionGraph, group: KernelGroup, used: Collection[Atom]
) -> JaxprEqn:
    """The equation that computes ``group``. Of its values, only those in ``used`` are results."""
    arguments: list[tuple[_Argument, Atom]] = []
    results: dict[Atom, _Result] = {}
    programs: dict[str, Any] = {"output_program": None}
    overwrites_output = False
    if conv := group.conv:
        computed_indices = graph.list_computed_operands(group.eqn)
        for index, (name, atom) in enumerate(zip(conv.operand_names, group.eqn.invars)):
            if index not in computed_indices:
                arguments.append((_Argument(name), atom))
                continue
            builder = _ProgramBuilder(graph, name)
            builder.add_output(atom)
            programs[f"{name}_program"], program_arguments = builder.build(
                graph.program_shapes[atom]
            )
            arguments += program_arguments
        outvars: Sequence[Atom] = group.eqn.outvars
        results = {
            var: _Result(name, var.aval.shape) for name, var in zip(conv.result_names, outvars)
        }
        overwrites_output = bool(group.roots) and group.conv_output not in used
        if overwrites_output:
            del results[group.conv_output]
    if group.roots:
        programs["output_program"], program_arguments, program_results = _build_output_program(
            graph, group, used
        )
        arguments += program_arguments
        results |= program_results

    kernel = FusedKernel(group.conv, overwrites_output=overwrites_output, **programs)
    call = KernelCall(kernel, tuple(argument for argument, _ in arguments), tuple(results.values()))
    return replace_with_call(group.eqn, call, [atom for _, atom in arguments], list(results))


def replace_with_call(
    eqn: JaxprEqn, call: Hashable, invars: Sequence[Atom], outvars: Sequence[Atom]
) -> JaxprEqn:
    """An equation at the source location of ``eqn`` that computes ``call.run(*invars)``."""
    params = {"call": call, "result_avals": tuple(var.aval for var in outvars)}
    return eqn.replace(
        primitive=kernel_call_p, invars=list(invars), outvars=list(outvars), params=params
    )


def _build_output_program(
    graph: ExpressionGraph, group: KernelGroup, used: Collection[Atom]
) -> tuple[Program, list[tuple[_Argument, Atom]], dict[Atom, _Result]]:
    """The program for the roots of ``group``, its arguments, and its results."""
    assert group.program_shape
    builder = _ProgramBuilder(graph, "program", group.roots)
    if group.conv_output:
        builder.add_operand(grouping.make_full_operand(group.conv_output))
    outputs: dict[Atom, tuple[int, Shape, Shape]] = {}
    for root in group.roots:
        if root in graph.sums:
            eqn, (extent, shape) = graph.sums[root]
            outputs[root] = (
                builder.add_output(eqn.invars[0], extent),
                shape,
                tuple(eqn.params["axes"]),
            )
        elif root in used:
            outputs[root] = builder.add_output(root), root.aval.shape, ()
    program, arguments = builder.build(group.program_shape)
    names = list(program.outputs_by_name)
    results = {
        root: _Result(names[index], shape, axes) for root, (index, shape, axes) in outputs.items()
    }
    return program, arguments[1:] if group.conv_output else arguments, results


def _lower_kernel_call(ctx: Any, *values: Any, call: KernelCall, result_avals: Any) -> Any:
    # Varying axes were checked when the region was traced; a kernel need not track them.
    avals = [aval.update(manual_axis_type=ManualAxisType()) for aval in ctx.avals_in]
    return jax_internals.lower_function(ctx, call.run, avals, *values)


# It exists only while a region is lowered. JAX lowers equal calls once.
kernel_call_p = Primitive("jconv_kernel_call")
kernel_call_p.multiple_results = True
kernel_call_p.def_abstract_eval(lambda *_, call, result_avals: result_avals)
mlir.register_lowering(kernel_call_p, _lower_kernel_call)
