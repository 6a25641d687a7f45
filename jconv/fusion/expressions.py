"""The fusible equations of a region as expressions, and which of their values are stored."""

from __future__ import annotations

import collections
from collections.abc import Hashable, Iterable, Sequence
from typing import NamedTuple

from jax.extend.core import JaxprEqn, Literal

from jconv.core.arguments import Shape
from jconv.cpu_kernels.programs.program import DTYPE, SLOW_OPERATION_CYCLES, Extent, ProgramShape
from jconv.fusion import jaxprs, operations, shapes
from jconv.fusion.jaxprs import Atom
from jconv.fusion.shapes import Broadcast

# Beyond these, an expression is stored, so that a kernel's buffers and its code stay bounded.
_MAX_EXPRESSION_OPERANDS = 12
_MAX_EXPRESSION_EQUATIONS = 64


class Operand(NamedTuple):
    """An operand of an expression.

    Attributes:
        aligned_shape: The shape of ``atom`` at the rank of the result, unless it is ``FULL``.
    """

    atom: Atom
    broadcast: Broadcast
    aligned_shape: Shape = ()


class Sum(NamedTuple):
    """A ``reduce_sum`` equation, of which a kernel sums the axes that ``broadcast`` lacks."""

    eqn: JaxprEqn
    broadcast: Broadcast


class ExpressionGraph:
    """Analyzes ``eqns``, of which ``outvars`` are the results.

    Args:
        loaded_operands: For the ``id`` of a convolution equation, the indices of the operands that
            its kernel can compute as it loads them.

    Attributes:
        operands: Those of the equation of each value that a program can compute.
        stored: The values among them that a kernel writes to memory.
        sums: By result.
        plain_eqns: The ``id`` of each elementwise equation that XLA computes as well.
    """

    def __init__(
        self,
        eqns: Sequence[JaxprEqn],
        outvars: Sequence[Atom],
        loaded_operands: dict[int, list[int]],
    ) -> None:
        self.program_shapes = shapes.infer_program_shapes(eqns)
        self.producers = {var: eqn for eqn in eqns for var in eqn.outvars}
        self.operands: dict[Atom, list[Operand]] = {}
        self.sums: dict[Atom, Sum] = {}
        self.stored: set[Atom] = set()
        self.plain_eqns: set[int] = set()
        self._eqns = eqns
        for eqn in eqns:
            self._classify_equation(eqn)
        self._loads = {
            id(eqn): self._find_loads(eqn, loaded_operands.get(id(eqn), [])) for eqn in eqns
        }
        self._store_required_values(outvars)
        self._store_shared_values()

    def is_inlined(self, atom: Atom) -> bool:
        """Whether each kernel that needs ``atom`` computes it."""
        return not isinstance(atom, Literal) and atom in self.operands and atom not in self.stored

    def list_computed_operands(self, eqn: JaxprEqn) -> list[int]:
        """The indices of the operands that the convolution ``eqn`` computes as it loads them."""
        return [index for index in self._loads[id(eqn)] if self.is_inlined(eqn.invars[index])]

    def _classify_equation(self, eqn: JaxprEqn) -> None:
        if operations.is_sum(eqn):
            operand: Atom = eqn.invars[0]
            if not isinstance(operand, Literal) and operand in self.program_shapes:
                shape = operand.aval.shape
                # A kernel has no sum to a scalar, so one keeps the last axis.
                kept_axes = set(range(len(shape))) - set(eqn.params["axes"]) or {len(shape) - 1}
                broadcast = shapes.find_broadcast(shape, kept_axes, self.program_shapes[operand])
                if broadcast and broadcast.extent is not Extent.SCALAR:
                    self.sums[eqn.outvars[0]] = Sum(eqn, broadcast)
        elif (
            eqn.outvars and eqn.outvars[0] in self.program_shapes and operations.is_elementwise(eqn)
        ):
            program_shape = self.program_shapes[eqn.outvars[0]]
            operands = [_describe_operand(eqn, atom, program_shape) for atom in eqn.invars]
            if all(operands):
                self.operands[eqn.outvars[0]] = list(filter(None, operands))

    def _find_loads(self, eqn: JaxprEqn, indices: Iterable[int]) -> list[int]:
        """Those of the operands ``indices`` that are expressions with the channels last."""
        atoms: dict[int, Atom] = {index: eqn.invars[index] for index in indices}
        return [
            index
            for index, atom in atoms.items()
            if self.is_inlined(atom)
            and self.program_shapes[atom] == shapes.get_channels_last_shape(atom.aval.shape)
        ]

    def _store_required_values(self, outvars: Sequence[Atom]) -> None:
        """Stores the values that XLA or a kernel's own buffer needs."""
        required = set(jaxprs.get_variables(outvars))
        for eqn in reversed(self._eqns):
            result: Atom = eqn.outvars[0] if eqn.outvars else None
            if result in self.sums:
                continue
            if result not in self.operands:
                loads = self._loads[id(eqn)]
                required.update(
                    jaxprs.get_variables(
                        atom for index, atom in enumerate(eqn.invars) if index not in loads
                    )
                )
                continue
            small_operands = (
                each for each in self.operands[result] if each.broadcast.extent is not Extent.FULL
            )
            required.update(jaxprs.get_variables(each.atom for each in small_operands))
            if result in required and (operations.is_identity(eqn) or result.aval.dtype != DTYPE):
                self.plain_eqns.add(id(eqn))
                required.update(jaxprs.get_variables(eqn.invars))
            elif result in required:
                self.stored.add(result)

    def _store_shared_values(self) -> None:
        """Stores a function of several arrays where the kernels that need it diverge.

        Each would otherwise read all of those arrays, as for a chain of residual additions. A slow
        function of several arrays is also stored for a convolution, which may load it repeatedly.
        """
        consumer_kernels = self._find_consumer_kernels()
        loaded = {eqn.invars[index] for eqn in self._eqns for index in self._loads[id(eqn)]}
        inputs: dict[Atom, set[Atom]] = {}
        equations: dict[Atom, set[Atom]] = {}
        for result, operands in self.operands.items():
            variables = jaxprs.get_variables(operand.atom for operand in operands)
            inputs[result] = set().union(
                *(inputs[var] if self.is_inlined(var) else {var} for var in variables)
            )
            equations[result] = {result}.union(
                *(equations[var] for var in variables if self.is_inlined(var))
            )
            full_input_count = sum(var.aval.size == result.aval.size for var in inputs[result])
            names = {self.producers[var].primitive.name for var in equations[result]}
            is_slow_load = result in loaded and not names.isdisjoint(SLOW_OPERATION_CYCLES)
            is_shared = is_slow_load or len(set(consumer_kernels[result])) > 1
            is_long = (
                len(inputs[result]) > _MAX_EXPRESSION_OPERANDS
                or len(equations[result]) > _MAX_EXPRESSION_EQUATIONS
            )
            is_storable = (
                result.aval.dtype == DTYPE and id(self.producers[result]) not in self.plain_eqns
            )
            if is_storable and (is_long or (is_shared and full_input_count > 1)):
                self.stored.add(result)

    def _find_consumer_kernels(self) -> dict[Atom, list[frozenset[Hashable]]]:
        """For each consumer of a value, an estimate of the kernels that compute it.

        Sums and stores are assumed to share a kernel if equally many kernels must precede them.
        """
        depths: dict[Atom, int] = collections.defaultdict(int)
        for eqn in self._eqns:
            depth = max((depths[var] for var in jaxprs.get_variables(eqn.invars)), default=0)
            is_large = any(map(operations.is_large, eqn.invars))
            ends_kernel = is_large and any(var not in self.operands for var in eqn.outvars)
            depths.update(dict.fromkeys(eqn.outvars, depth + ends_kernel))

        consumer_kernels: dict[Atom, list[frozenset[Hashable]]] = collections.defaultdict(list)
        for eqn in reversed(self._eqns):
            result = eqn.outvars[0] if eqn.outvars else None
            kernels: frozenset[Hashable] = frozenset([("equation", id(eqn))])
            if result in self.sums:
                kernels = frozenset([depths[result] - 1])
            elif result in self.stored:
                kernels = frozenset([depths[result]])
            elif result in self.operands:
                kernels = frozenset().union(*consumer_kernels[result])
            for var in jaxprs.get_variables(eqn.invars):
                consumer_kernels[var].append(kernels)
        return consumer_kernels


def _describe_operand(eqn: JaxprEqn, atom: Atom, program_shape: ProgramShape) -> Operand | None:
    """How the operand ``atom`` of the elementwise ``eqn`` is read, or None if a program cannot."""
    result: Atom = eqn.outvars[0]
    shape, aligned_shape = result.aval.shape, atom.aval.shape
    if atom.aval.size == result.aval.size:
        return (
            None
            if isinstance(atom, Literal)
            else Operand(atom, Broadcast(Extent.FULL, aligned_shape))
        )
    if isinstance(atom, Literal) and aligned_shape:
        return None
    if len(aligned_shape) < len(shape):
        sizes = dict(zip(eqn.params.get("broadcast_dimensions", ()), aligned_shape))
        aligned_shape = tuple(sizes.get(axis, 1) for axis in range(len(shape)))
    axes = [axis for axis, size in enumerate(aligned_shape) if size > 1]
    broadcast = shapes.find_broadcast(shape, axes, program_shape)
    return broadcast and Operand(atom, broadcast, aligned_shape)
