"""How products are grouped into vectors, and the matching layout of packed weights.

The lanes run along the output channels, which are called columns. Each vector of columns has a
*panel* of weights: one vector of 32-bit words for each step of the sum, in the order of the steps.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jconv.cpu_kernels.codegen.builder import Builder, Pointer
from jconv.cpu_kernels.codegen.function import Index, Value
from jconv.cpu_kernels.int8 import dot_products
from jconv.cpu_kernels.int8.dot_products import DotProduct
from jconv.cpu_kernels.int8.problem import INT32, Int8Problem
from jconv.cpu_kernels.int8.vectors import convert_to_float_bits, load_bytes
from jconv.cpu_kernels.machine import Machine
from jconv.cpu_kernels.partition import Range
from jconv.cpu_kernels.sizes import cdiv

MAX_UNROLLED_TAPS = 64  # along the last axis of a depthwise layer


@dataclasses.dataclass(frozen=True)
class Packing:
    """The grouping of products. It does not depend on the batch size.

    Attributes:
        dot_product: None for a depthwise layer, whose lanes each have their own input. Its words
            are float32, since one fused multiply-add is exact and cheaper than an integer one.
        merge_count: How many narrow groups are one group with block-diagonal weights.
        group_count: The number of merged groups; 1 for a depthwise layer.
        column_count: The output channels of a merged group.
        run_length: The number of terms of a sum that are contiguous in scratch memory.
        run_count: The number of such runs in a sum.
        merges_last_axis: Whether a run covers all taps of the last axis, rather than one tap.
    """

    dot_product: DotProduct | None
    lanes: int
    merge_count: int
    group_count: int
    column_count: int
    run_length: int
    run_count: int
    merges_last_axis: bool = False

    @property
    def depth(self) -> int:
        return self.dot_product.depth if self.dot_product else 1

    @property
    def has_centered_input(self) -> bool:
        """Whether the input's zero point is subtracted as it is copied, which bytes cannot hold.

        If not, a panel ends with the sum of each column, from which the sums are corrected.
        """
        return self.depth < 4

    @property
    def steps_per_run(self) -> int:
        return cdiv(self.run_length, self.depth)

    @property
    def step_count(self) -> int:
        return self.run_count * self.steps_per_run

    @property
    def panel_size(self) -> int:
        """In 32-bit words."""
        return (self.step_count + (not self.has_centered_input)) * self.lanes

    @property
    def vectors_per_group(self) -> int:
        return cdiv(self.column_count, self.lanes)

    @property
    def packed_shape(self) -> tuple[int, ...]:
        """That of all panels. It starts with ``depth`` ones, so that it identifies the layout."""
        panel_count = self.group_count * self.vectors_per_group
        return (*[1] * self.depth, panel_count, self.panel_size // self.lanes, self.lanes)


def choose_packing(problem: Int8Problem, machine: Machine) -> Packing:
    sizes, lanes = problem.sizes, machine.get_lane_count(INT32)
    groups, channels, features = sizes.group_count, sizes.group_channels, sizes.group_features
    last_axis = sizes.axes[-1]
    if channels == features == 1 and last_axis.kernel_size <= MAX_UNROLLED_TAPS:
        return Packing(None, lanes, 1, 1, groups, 1, sizes.tap_count)
    dot_product = dot_products.select_dot_product(machine, problem.has_weight_zero_point)

    def count_steps(merge_count: int) -> int:
        vector_count = groups // merge_count * cdiv(merge_count * features, lanes)
        epilogue_steps = 6
        step_count = sizes.tap_count * cdiv(merge_count * channels, dot_product.depth)
        return vector_count * (step_count + epilogue_steps)

    merge_count = min((n for n in range(1, lanes + 1) if groups % n == 0), key=count_steps)
    # A tile is contiguous along its last axis if a position has less than a vector of channels.
    is_contiguous = (
        groups == last_axis.dilation == 1
        and channels < lanes * dot_product.depth
        and last_axis.stride <= last_axis.kernel_size
    )
    merges_last_axis = is_contiguous and channels % dot_product.depth != 0
    run_taps = last_axis.kernel_size if merges_last_axis else 1
    return Packing(
        dot_product, lanes, merge_count, groups // merge_count, merge_count * features,
        merge_count * channels * run_taps, sizes.tap_count // run_taps, merges_last_axis,
    )  # fmt: skip


def pack_weights(packing: Packing, w: jax.Array) -> jax.Array:
    """All panels for int8 weights ``w`` in the canonical layout, whose zero point is 0."""
    merge_count, depth, lanes = packing.merge_count, packing.depth, packing.lanes
    # The axes are the run, the group of the row, the row, the merged group and the column.
    rows = w.reshape(packing.run_count, 1, -1, packing.group_count, packing.column_count)
    column_groups = np.arange(packing.column_count) // (packing.column_count // merge_count)
    is_on_diagonal = np.arange(merge_count).reshape(1, -1, 1, 1, 1) == column_groups
    rows = lax.collapse(jnp.where(is_on_diagonal, rows, 0), 1, 3)
    pads = [(0, 0), (0, -packing.run_length % depth), (0, 0), (0, -packing.column_count % lanes)]
    steps = jnp.pad(rows, pads).reshape(packing.step_count, depth, -1, lanes).transpose(2, 0, 3, 1)
    if packing.dot_product is None:
        words = lax.bitcast_convert_type(steps[..., 0].astype(jnp.float32), INT32)
    else:
        words = lax.bitcast_convert_type(steps.astype(packing.dot_product.element_dtype), INT32)
    if not packing.has_centered_input:
        words = jnp.concatenate([words, steps.sum((1, 3), INT32)[:, None]], axis=1)
    return words.reshape(packing.packed_shape)


class ColumnVector(NamedTuple):
    """One vector of a task's columns."""

    task_index: Index  # among the vectors of the task
    first_column: Index  # within its merged group
    first_channel: Index  # of the output
    length: int


class TaskColumns(NamedTuple):
    """The merged ``groups`` of a task and their ``columns``, which start at a whole vector.

    ``vectors_per_group`` is the difference between the ``task_index`` of consecutive groups.
    """

    packing: Packing
    groups: Range
    columns: Range
    vectors_per_group: int

    def emit_vector_loop(
        self, builder: Builder, group: Index, offset: Index, count: Index
    ) -> Iterator[ColumnVector]:
        """Yields the vectors of ``count`` columns from ``offset``, in the task's ``group``."""
        lanes, column_count = builder.lanes, self.packing.column_count
        for vector_offset in builder.emit_loop(0, count, lanes):
            index = group * self.vectors_per_group + (offset + vector_offset) // lanes
            column = self.columns.start + offset + vector_offset
            channel = (self.groups.start + group) * column_count + column
            is_whole = column_count % lanes == 0 or builder.emit_less(
                column, column_count - lanes + 1
            )
            # A static length avoids masked accesses to bytes, which only AVX-512 has.
            for has_all_lanes in builder.emit_branch(is_whole):
                length = lanes if has_all_lanes else column_count % lanes
                yield ColumnVector(index, column, channel, length)

    def emit_task_loop(self, builder: Builder) -> Iterator[ColumnVector]:
        """Yields every vector of the task."""
        for group in builder.emit_loop(0, self.groups.length):
            yield from self.emit_vector_loop(builder, group, 0, self.columns.length)


def emit_weight_packing(
    builder: Builder, problem: Int8Problem, columns: TaskColumns, panels: Pointer
) -> None:
    """Writes the panels of ``columns`` as :func:`pack_weights` does, less any zero point."""
    packing, lanes = columns.packing, builder.lanes
    column_sums = panels + packing.step_count * lanes
    if not packing.has_centered_input:
        for vector in columns.emit_task_loop(builder):
            builder.store_vector(column_sums + vector.task_index * packing.panel_size, builder.zero)
    for run, step in builder.emit_nested_loops([packing.run_count, packing.steps_per_run]):
        destination = panels + (run * packing.steps_per_run + step) * lanes
        for vector in columns.emit_task_loop(builder):
            rows = [
                _load_weight_row(builder, problem, packing, vector, run, step * packing.depth + i)
                for i in range(packing.depth)
            ]
            panel_offset = vector.task_index * packing.panel_size
            builder.store_vector(destination + panel_offset, _combine_rows(builder, rows))
            if not packing.has_centered_input:
                total = builder.load_vector(column_sums + panel_offset)
                for row in rows:
                    total = builder.emit_add(total, row)
                builder.store_vector(column_sums + panel_offset, total)


def _load_weight_row(
    builder: Builder,
    problem: Int8Problem,
    packing: Packing,
    vector: ColumnVector,
    run: Index,
    row: Index,
) -> Value:
    """The int32 weights of term ``row`` of ``run``; zeros after the run or off the diagonal."""
    group_rows = packing.run_length // packing.merge_count
    is_masked = packing.merge_count > 1 or packing.run_length % packing.depth != 0
    source_row = run * group_rows + (row % group_rows if is_masked else row)
    source = builder.buffers["w"] + (source_row * problem.out_channels + vector.first_channel)
    weights = load_bytes(builder, source, vector.length, problem.has_unsigned_weights)
    if problem.has_weight_zero_point:
        zero_points = builder.buffers["w_zero_point"] + vector.first_channel
        weights = builder.emit_binary(
            "sub", weights, builder.load_vector(zero_points, vector.length)
        )
    if not is_masked:
        return weights
    group_columns = packing.column_count // packing.merge_count
    lane_indices = Value(weights.type, f"<{', '.join(f'i32 {i}' for i in range(builder.lanes))}>")
    first_column = builder.broadcast_index(vector.first_column - row // group_rows * group_columns)
    is_in_group = builder.emit_comparison(
        "icmp ult",
        builder.emit_add(first_column, lane_indices),
        builder.make_constant(group_columns),
    )
    return builder.emit_select(is_in_group, weights, builder.zero)


def _combine_rows(builder: Builder, rows: list[Value]) -> Value:
    """One word in each lane from the int32 ``rows``: a float32, or their low bits in order."""
    if len(rows) == 1:
        return convert_to_float_bits(builder, rows[0])
    bits = 32 // len(rows)
    word = builder.zero
    for index, row in enumerate(rows):
        field = builder.emit_binary("and", row, (1 << bits) - 1)
        word = builder.emit_binary("or", word, builder.emit_binary("shl", field, index * bits))
    return word
