"""Winograd's transforms along one axis, for any stride and dilation, and their vector code.

A *cell* is the outputs that one set of products gives. Each phase of a strided window has its own
Toom-Cook algorithm, and the matrices stack them. With stride 1, a dilated layer has ``dilation``
interleaved cells.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from jconv.cpu_kernels.codegen.builder import Builder, Pointer
from jconv.cpu_kernels.codegen.function import Value, compute_offset
from jconv.cpu_kernels.problem import Axis, Image
from jconv.cpu_kernels.sizes import compute_strides
from jconv.cpu_kernels.windows import Span, Window, make_window
from jconv.cpu_kernels.winograd import toom_cook


class PositionMatrix(NamedTuple):
    """Column ``j`` is the position ``grid_point * scale + origin + j * spacing`` of an image."""

    matrix: np.ndarray
    scale: int
    origin: int
    spacing: int

    def get_span(self, last_cell_start: int, needs_zeros: bool) -> Span:
        extent = last_cell_start * self.scale + (self.matrix.shape[1] - 1) * self.spacing + 1
        return Span(self.scale, self.origin, extent, needs_zeros=needs_zeros)


@dataclasses.dataclass(frozen=True, eq=False)
class AxisTransform:
    """``output = output.T @ ((weights @ w) * (source @ x))``, with a row for each product.

    Attributes:
        cell_size: The grid points of a cell, which are ``interleaving`` apart.
        growth: Of rounding errors, relative to a direct sum.
    """

    source: PositionMatrix
    weights: np.ndarray
    output: PositionMatrix
    cell_size: int
    interleaving: int
    growth: float

    @property
    def product_count(self) -> int:
        return len(self.weights)

    @property
    def period(self) -> int:
        """The grid points that a set of interleaved cells covers."""
        return self.cell_size * self.interleaving

    def get_last_cell_start(self, tile_size: int) -> int:
        return tile_size - self.period + self.interleaving - 1


def _get_window(axis: Axis, output_image: Image) -> Window:
    return make_window(axis, output_image, is_vectorized=True)  # which splits a stride into phases


def get_max_cell_size(axis: Axis, output_image: Image) -> int:
    """The largest cell that the Toom-Cook points allow; 1 if no cell saves multiplications."""
    window = _get_window(axis, output_image)
    has_regular_taps = axis.stride == 1 or window.tap_distance == window.source_scale
    if window.max_tap_count < 2 or not has_regular_taps:
        return 1
    return max(1, min(toom_cook.MAX_PRODUCTS + 1 - window.max_tap_count, window.grid_size))


@functools.lru_cache(maxsize=1024)
def make_transform(axis: Axis, output_image: Image, cell_size: int) -> AxisTransform:
    window = _get_window(axis, output_image)
    interleaving = window.tap_distance if axis.stride == 1 and cell_size > 1 else 1
    sources, weights, outputs, growth = [], [], [], 1.0
    for phase in window.phases:
        if not phase.tap_count:
            continue
        matrices = toom_cook.get_matrices(cell_size, phase.tap_count)
        distance = (
            window.tap_distance if phase.tap_count > 1 else window.source_scale * interleaving
        )
        sources += _label_columns(matrices.data, phase.source_offset, distance)
        weights += _label_columns(matrices.kernel, phase.first_tap, window.tap_increment)
        distance = window.output_scale * interleaving
        outputs += _label_columns(matrices.outputs, phase.output_offset, distance)
        growth = max(growth, matrices.growth)
    positions = {position for row in sources for position in row}
    origin = min(positions)
    spacing = math.gcd(*(position - origin for position in positions)) or 1
    source = _stack_rows(sources, range(origin, max(positions) + 1, spacing))
    output_positions = range(0, cell_size * window.output_scale * interleaving, interleaving)
    output = _stack_rows(outputs, output_positions)
    return AxisTransform(
        PositionMatrix(source, window.source_scale, origin, spacing),
        _stack_rows(weights, range(axis.kernel_size)),
        PositionMatrix(output, window.output_scale, 0, interleaving),
        cell_size, interleaving, growth,
    )  # fmt: skip


def _label_columns(matrix: np.ndarray, first: int, step: int) -> list[dict[int, float]]:
    return [{first + j * step: value for j, value in enumerate(row)} for row in matrix.tolist()]


def _stack_rows(rows: Sequence[dict[int, float]], labels: range) -> np.ndarray:
    return np.array([[row.get(label, 0.0) for label in labels] for row in rows])


def _list_passes(matrices: Sequence[np.ndarray]) -> Iterator[tuple[int, list[int]]]:
    """``(axis, shape after it)`` for each matrix that is not the number one, or for the last."""
    shape = [matrix.shape[1] for matrix in matrices]
    axes = [i for i, matrix in enumerate(matrices) if matrix.size > 1 or matrix[0, 0] != 1]
    for axis in axes or [len(matrices) - 1]:
        shape = [*shape[:axis], len(matrices[axis]), *shape[axis + 1 :]]
        yield axis, shape


def estimate_transform_cycles(matrices: Sequence[np.ndarray]) -> float:
    """For one vector of channels."""
    # Each transformed vector moves to or from the level-2 cache.
    cycles = 10.0 + 3 * max(map(math.prod, zip(*(matrix.shape for matrix in matrices))))
    for axis, shape in _list_passes(matrices):
        instruction_count = np.count_nonzero(matrices[axis]) + sum(matrices[axis].shape) + 3
        cycles += math.prod(shape) / shape[axis] * instruction_count / 2.5
    return cycles


class Strided(NamedTuple):
    """Vectors at ``pointer + sum(index * stride)``."""

    pointer: Pointer
    strides: Sequence[int]


def emit_transform(
    builder: Builder,
    matrices: Sequence[np.ndarray],
    source: Strided,
    destination: Strided,
    addend: Value | None = None,
) -> None:
    """Applies one matrix along each axis, with the intermediate results in scratch."""
    passes = list(_list_passes(matrices))
    for axis, shape in passes:
        is_last, target = axis == passes[-1][0], destination
        if not is_last:
            scratch = builder.allocate_scratch(math.prod(shape) * builder.lanes)
            target = Strided(scratch, compute_strides(shape, builder.lanes))
        line_counts = [1 if i == axis else size for i, size in enumerate(shape)]
        for line in builder.emit_nested_loops(line_counts):
            inputs = (source.pointer + compute_offset(line, source.strides)).make_opaque()
            outputs = (target.pointer + compute_offset(line, target.strides)).make_opaque()
            columns = range(matrices[axis].shape[1])
            vectors = [builder.load_vector(inputs + j * source.strides[axis]) for j in columns]
            for i, coefficients in enumerate(matrices[axis].tolist()):
                total = _emit_combination(
                    builder, coefficients, vectors, addend if is_last else None
                )
                builder.store_vector(outputs + i * target.strides[axis], total)
        source = target


def _emit_combination(
    builder: Builder, coefficients: Sequence[float], vectors: Sequence[Value], addend: Value | None
) -> Value:
    total = None
    terms = [(coefficient, v) for coefficient, v in zip(coefficients, vectors) if coefficient]
    for coefficient, vector in sorted(terms, key=lambda term: term[0] != 1):
        constant = builder.make_constant(coefficient)
        if total is None:
            total = vector if coefficient == 1 else builder.emit_binary("fmul", constant, vector)
        elif abs(coefficient) == 1:
            total = builder.emit_binary("fadd" if coefficient == 1 else "fsub", total, vector)
        else:
            total = builder.emit_multiply_add(constant, vector, total)
    total = total or builder.zero
    return builder.emit_add(total, addend) if addend else total
