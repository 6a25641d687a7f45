"""Assigns the stored values and the sums of a region to kernels."""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Iterable, Sequence

from jax.extend.core import JaxprEqn, Literal

from jconv.algorithms.cpu.fused import ConvKernel
from jconv.cpu_kernels.codegen.kernel import MAX_BUFFER_COUNT
from jconv.cpu_kernels.programs.program import Extent, ProgramShape
from jconv.fusion import jaxprs, shapes
from jconv.fusion.expressions import ExpressionGraph, Operand
from jconv.fusion.jaxprs import Atom

_MAX_CONV_BUFFER_COUNT = 10  # a convolution's own operands and results, and the workspace


@dataclasses.dataclass(eq=False)
class KernelGroup:
    """What one kernel computes.

    Attributes:
        eqn: The convolution's equation, or that of the first of ``roots``.
        program_shape: That of ``roots``; None if the kernel can have none.
        roots: The stored values and the sums that it computes, after the convolution.
        inputs: The arrays that its programs load.
        dependencies: The kernels whose results it reads, directly or through XLA's operations.
    """

    eqn: JaxprEqn
    conv: ConvKernel | None
    program_shape: ProgramShape | None
    roots: list[Atom] = dataclasses.field(default_factory=list)
    inputs: list[Operand] = dataclasses.field(default_factory=list)
    dependencies: set[KernelGroup] = dataclasses.field(default_factory=set)

    @property
    def conv_output(self) -> Atom | None:
        """The convolution's result, if ``roots`` may read it while it is in the cache."""
        return self.eqn.outvars[0] if self.conv and self.program_shape else None

    def has_buffers_for(self, extra_count: int = 0) -> bool:
        """Whether the kernel, with ``extra_count`` more buffers, is within the limit on them."""
        buffer_count = _MAX_CONV_BUFFER_COUNT + len(self.inputs) + len(self.roots) + extra_count
        return buffer_count <= MAX_BUFFER_COUNT


def list_expression_inputs(graph: ExpressionGraph, operands: Iterable[Operand]) -> list[Operand]:
    """The arrays that a program loads to compute ``operands``."""
    inputs, visited, pending = [], set(), list(operands)
    while pending:
        operand = pending.pop()
        if isinstance(operand.atom, Literal) or operand in visited:
            continue
        visited.add(operand)
        if operand.broadcast.extent is Extent.FULL and graph.is_inlined(operand.atom):
            pending += graph.operands[operand.atom]
        else:
            inputs.append(operand)
    return inputs


def make_full_operand(var: Atom) -> Operand:
    return Operand(var, shapes.Broadcast(Extent.FULL, var.aval.shape))


def group_into_kernels(
    eqns: Sequence[JaxprEqn], graph: ExpressionGraph, convolutions: dict[int, ConvKernel]
) -> list[KernelGroup]:
    """The kernels of ``eqns``. ``convolutions`` has those that accept programs, by ``id``."""
    grouper = _Grouper(graph)
    for eqn in eqns:
        result = eqn.outvars[0] if eqn.outvars else None
        if id(eqn) in convolutions:
            grouper.add_convolution(eqn, convolutions[id(eqn)])
        elif result in graph.sums:
            grouper.add_root(eqn, [make_full_operand(eqn.invars[0])])
        elif result in graph.stored:
            grouper.add_root(eqn, graph.operands[result])
        else:
            grouper.add_plain_equation(eqn)
    return grouper.groups


class _Grouper:
    """Adds each root to the first kernel that has one of its arrays in the cache anyway."""

    def __init__(self, graph: ExpressionGraph) -> None:
        self._graph = graph
        self.groups: list[KernelGroup] = []
        self._dependencies: dict[Atom, set[KernelGroup]] = collections.defaultdict(set)
        self._writers: dict[Atom, KernelGroup] = {}  # of the arrays that later roots may join
        self._readers: dict[Atom, list[KernelGroup]] = collections.defaultdict(list)

    def _get_dependencies(self, atoms: Iterable[Atom]) -> set[KernelGroup]:
        return set().union(*(self._dependencies[var] for var in jaxprs.get_variables(atoms)))

    def add_plain_equation(self, eqn: JaxprEqn) -> None:
        self._dependencies.update(dict.fromkeys(eqn.outvars, self._get_dependencies(eqn.invars)))

    def add_convolution(self, eqn: JaxprEqn, conv: ConvKernel) -> None:
        output: Atom = eqn.outvars[0]
        program_shape = self._graph.program_shapes.get(output)
        is_image = conv.result_names[0] == "output" and conv.accepts_output_program
        if not is_image or program_shape != shapes.get_channels_last_shape(output.aval.shape):
            program_shape = None
        group = KernelGroup(
            eqn, conv, program_shape, dependencies=self._get_dependencies(eqn.invars)
        )
        for index in self._graph.list_computed_operands(eqn):
            group.inputs += list_expression_inputs(
                self._graph, [make_full_operand(eqn.invars[index])]
            )
        self.groups.append(group)
        self._dependencies.update({var: {group} for var in eqn.outvars})
        if program_shape:
            self._writers[output] = group

    def add_root(self, eqn: JaxprEqn, operands: Sequence[Operand]) -> None:
        graph, root = self._graph, eqn.outvars[0]
        inputs = list_expression_inputs(graph, operands)
        program_shape = graph.program_shapes[eqn.invars[0] if root in graph.sums else root]
        arrays = [each.atom for each in inputs if each.broadcast.extent is Extent.FULL]
        candidates = [self._writers[var] for var in arrays if var in self._writers]
        candidates += [group for var in arrays for group in reversed(self._readers[var])]
        group = next((each for each in candidates if self._can_join(each, root, inputs)), None)
        if group is None:
            group = KernelGroup(eqn, None, program_shape)
            self.groups.append(group)
        external_inputs = self._remove_internal_inputs(group, inputs)
        group.roots.append(root)
        group.inputs += [each for each in external_inputs if each not in group.inputs]
        group.dependencies |= self._get_dependencies(each.atom for each in external_inputs)
        self._dependencies[root] = {group}
        if root in graph.stored:
            self._writers[root] = group
        for var in arrays:
            if group not in self._readers[var]:
                self._readers[var].append(group)

    def _remove_internal_inputs(
        self, group: KernelGroup, inputs: Iterable[Operand]
    ) -> list[Operand]:
        """``inputs`` without the arrays that ``group`` has in registers."""
        return [
            each
            for each in inputs
            if each.broadcast.extent is not Extent.FULL or self._writers.get(each.atom) is not group
        ]

    def _can_join(self, group: KernelGroup, root: Atom, inputs: Sequence[Operand]) -> bool:
        sums = self._graph.sums
        # A convolution's tile may have only some of a row's channels.
        if group.conv and root in sums and sums[root].broadcast.extent is Extent.ROW:
            return False
        external_inputs = self._remove_internal_inputs(group, inputs)
        if not group.has_buffers_for(len(external_inputs) + 1):
            return False
        visited: set[KernelGroup] = set()
        pending = self._get_dependencies(each.atom for each in external_inputs)
        while pending and group not in pending:
            visited |= pending
            pending = set().union(*(each.dependencies for each in pending)) - visited
        return not pending
