"""From the int32 sums of a register block to the output, as ``jconv.core.requantization`` does.

A task first derives parameters for each vector of its columns. If they show that nothing can
overflow, the vector takes a *fast path* of about twelve instructions, with the bias as the initial
value of its sums. Any other vector takes the general path, which gives the same integers.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Mapping

from jconv.cpu_kernels.codegen.builder import Builder, Pointer
from jconv.cpu_kernels.codegen.function import Index, Value
from jconv.cpu_kernels.int8.packing import ColumnVector
from jconv.cpu_kernels.int8.problem import MAX_PRODUCT, SCALING_ROWS, Int8Problem
from jconv.cpu_kernels.int8.vectors import cast_bits

type Scaler = Callable[[Value], Value]  # from sums to outputs, both int32

# The vectors that a task keeps in scratch memory for each vector of its columns.
_PARAMETERS = (
    "initial_sum", "is_fast", "low", "high",
    "even_multiplier", "odd_multiplier", "even_offset", "odd_offset", "shift",
)  # fmt: skip
# With these limits a biased sum is below 2**30, and stays in int32 with its rounding offset and
# the shifted zero point.
_MAX_FAST_SUM, _MAX_FAST_BIAS, _MAX_FAST_SHIFT = 1 << 29, 1 << 28, 21
_WORD_MASK = (1 << 32) - 1
_SIGN_BIT = -(1 << 31)
# Adding the float32 1.5 * 2**23 rounds a small float to an integer in its low bits, ties to even.
_ROUNDING_FLOAT, _ROUNDING_FLOAT_BITS = 1.5 * 2**23, 0x4B400000


class Epilogue:
    """Emits the epilogue of a task with at most ``vector_count`` vectors of columns."""

    def __init__(self, builder: Builder, problem: Int8Problem, vector_count: int) -> None:
        self._builder, self._problem = builder, problem
        self._parameters = builder.allocate_scratch(vector_count * len(_PARAMETERS) * builder.lanes)
        is_bounded = problem.term_count * MAX_PRODUCT < _MAX_FAST_SUM
        self._has_fast_path = (
            problem.requantization_mode is not None
            and is_bounded
            and not problem.sizes.has_residual
        )

    def _locate_parameter(self, task_index: Index, name: str) -> Pointer:
        row = task_index * len(_PARAMETERS) + _PARAMETERS.index(name)
        return self._parameters + row * self._builder.lanes

    def _load_parameter(self, task_index: Index, name: str) -> Value:
        return self._builder.load_vector(self._locate_parameter(task_index, name))

    def _load_channels(self, buffer_name: str, vector: ColumnVector, row: int = 0) -> Value:
        offset = row * self._problem.out_channels + vector.first_channel
        return self._builder.load_vector(self._builder.buffers[buffer_name] + offset, vector.length)

    def _load_scaling(self, vector: ColumnVector) -> dict[str, Value]:
        names = SCALING_ROWS[self._problem.requantization_mode or ""]
        return {name: self._load_channels("scaling", vector, row) for row, name in enumerate(names)}

    def load_initial_sum(self, task_index: Index) -> Value:
        """What must be added to the products of vector ``task_index`` before ``store_block``."""
        return self._load_parameter(task_index, "initial_sum")

    def derive_parameters(self, vector: ColumnVector, correction: Value) -> None:
        """``correction`` turns the sums of the products into those of the problem."""
        builder = self._builder
        has_bias = self._problem.sizes.has_bias
        sum_bias = self._load_channels("bias", vector) if has_bias else builder.zero
        parameters = {"initial_sum": builder.emit_add(correction, sum_bias)}
        if self._has_fast_path:
            scaling, bias = (
                self._load_scaling(vector),
                self._load_channels("requantization_bias", vector),
            )
            conditions = [self._is_within(each, _MAX_FAST_BIAS) for each in (sum_bias, bias)]
            if self._problem.requantization_mode == "fixed":
                conditions += self._list_fixed_point_conditions(scaling)
                parameters |= self._derive_fixed_point_parameters(scaling)
                bias = builder.emit_binary("xor", bias, _SIGN_BIT)
            is_fast = self._reduce_conditions(conditions, vector.length)
            parameters["is_fast"] = builder.emit_select(
                is_fast, builder.make_constant(1), builder.zero
            )
            parameters["initial_sum"] = builder.emit_add(
                parameters["initial_sum"], builder.emit_select(is_fast, bias, builder.zero)
            )
        for name, value in parameters.items():
            builder.store_vector(self._locate_parameter(vector.task_index, name), value)

    def _is_within(self, values: Value, limit: int) -> Value:
        """Whether each of ``values`` is in ``range(-limit, limit)``."""
        builder = self._builder
        shifted = builder.emit_binary("add", values, limit)
        return builder.emit_comparison("icmp ult", shifted, builder.make_constant(2 * limit))

    def _reduce_conditions(self, conditions: list[Value], length: int) -> Value:
        """Whether all ``conditions`` hold in the first ``length`` lanes."""
        builder = self._builder
        holds = functools.reduce(functools.partial(builder.emit_binary, "and"), conditions)
        holds = builder.emit_shuffle(
            holds, None, [min(i, length - 1) for i in range(builder.lanes)]
        )
        callee = f"@llvm.vector.reduce.and.{builder.get_intrinsic_suffix('i1')}"
        return builder.emit_value("i1", f"call i1 {callee}({holds})")

    def _widen(self, words: Value) -> Value:
        return self._builder.emit_cast("zext", words, "i64")

    def _get_offset(self, scaling: Mapping[str, Value]) -> Value:
        """The 64-bit rounding offset of a negative sum's magnitude."""
        high = self._builder.emit_binary("shl", self._widen(scaling["offset_high"]), 32)
        return self._builder.emit_binary("or", high, self._widen(scaling["offset_low"]))

    def _get_half(self, scaling: Mapping[str, Value]) -> Value:
        """Half of the divisor of LiteRT's second rounding, whose shift is ``right_shift + 1``."""
        builder = self._builder
        shift = builder.emit_binary("and", scaling["right_shift"], 31)
        return builder.emit_binary("shl", builder.make_constant(1), shift)

    def _list_fixed_point_conditions(self, scaling: Mapping[str, Value]) -> list[Value]:
        """That the scale is below 1/2 and not tiny, and that the product is rounded twice."""
        builder = self._builder
        second_rounding = builder.emit_binary("shl", self._widen(self._get_half(scaling)), 31)
        expected_offset = builder.emit_binary("add", second_rounding, (1 << 30) - 1)
        max_shift = builder.make_constant(_MAX_FAST_SHIFT)
        return [
            builder.emit_comparison("icmp eq", self._get_offset(scaling), expected_offset),
            builder.emit_comparison("icmp eq", scaling["left_shift"], builder.zero),
            builder.emit_comparison("icmp ult", scaling["right_shift"], max_shift),
            builder.emit_comparison("icmp sge", scaling["multiplier"], builder.zero),
            self._is_within(scaling["zero_point"], 256),
        ]

    def _derive_fixed_point_parameters(self, scaling: Mapping[str, Value]) -> dict[str, Value]:
        """For ``_make_fast_fixed_point_scaler``."""
        builder, emit = self._builder, self._builder.emit_binary
        shift = emit("and", emit("add", scaling["right_shift"], 1), 31)
        multiplier = self._widen(emit("shl", scaling["multiplier"], 1))
        upper_word = emit("add", self._get_half(scaling), emit("shl", scaling["zero_point"], shift))
        offset = emit("shl", self._widen(emit("sub", upper_word, 1)), 32)
        offset = emit("sub", emit("add", offset, 1 << 31), emit("shl", multiplier, 31))
        parameters = {"shift": shift}
        for name in ("low", "high"):
            parameters[name] = emit("add", scaling[name], scaling["zero_point"])
        for name, values in (("multiplier", multiplier), ("offset", offset)):
            for first_lane, parity in enumerate(("even", "odd")):
                half = builder.emit_shuffle(values, None, range(first_lane, builder.lanes, 2))
                parameters[f"{parity}_{name}"] = cast_bits(builder, half, 32)
        return parameters

    def _make_fast_fixed_point_scaler(self, vector: ColumnVector) -> Scaler:
        """Its argument is the unsigned ``sum + 2**31``, whose excess the offset takes away again.

        The upper word of ``argument * 2 * multiplier + offset`` is then LiteRT's rounded high
        product, plus the shifted zero point and the offset that rounds a negative value.
        """
        builder, emit, lanes = self._builder, self._builder.emit_binary, self._builder.lanes
        parameters = {name: self._load_parameter(vector.task_index, name) for name in _PARAMETERS}

        def multiply_add(words: Value, parity: str) -> Value:
            factors = [
                emit("and", cast_bits(builder, each, 64), _WORD_MASK)
                for each in (words, parameters[f"{parity}_multiplier"])
            ]
            offset = cast_bits(builder, parameters[f"{parity}_offset"], 64)
            return cast_bits(builder, emit("add", emit("mul", *factors), offset), 32)

        def scale(sums: Value) -> Value:
            odd_sums = builder.emit_shuffle(sums, None, [lane | 1 for lane in range(lanes)])
            upper_words = builder.emit_shuffle(
                multiply_add(sums, "even"),
                multiply_add(odd_sums, "odd"),
                [lane % 2 * lanes + (lane | 1) for lane in range(lanes)],
            )
            is_nonnegative = emit("lshr", sums, 31)
            result = emit("ashr", emit("add", upper_words, is_nonnegative), parameters["shift"])
            return self._clamp(result, parameters)

        return scale

    def _clamp(self, values: Value, bounds: Mapping[str, Value]) -> Value:
        values = self._builder.emit_intrinsic("smax", values, bounds["low"])
        return self._builder.emit_intrinsic("smin", values, bounds["high"])

    def _make_general_fixed_point_scaler(self, vector: ColumnVector) -> Scaler:
        builder, emit = self._builder, self._builder.emit_binary
        scaling, bias = (
            self._load_scaling(vector),
            self._load_channels("requantization_bias", vector),
        )
        offset = self._get_offset(scaling)

        def negate_if(condition: Value, values: Value) -> Value:
            return builder.emit_select(condition, emit("sub", builder.zero, values), values)

        def scale(sums: Value) -> Value:
            is_negative = builder.emit_comparison("icmp sle", sums, emit("xor", bias, -1))
            magnitude = negate_if(is_negative, emit("add", sums, bias))
            lost_bits = emit("and", magnitude, scaling["overflow_mask"])
            magnitude = builder.emit_select(
                builder.emit_comparison("icmp eq", lost_bits, builder.zero),
                emit("shl", magnitude, scaling["left_shift"]),
                builder.make_constant(-1),
            )
            product = emit("mul", self._widen(magnitude), self._widen(scaling["multiplier"]))
            carry = self._widen(emit("xor", is_negative, 1))
            word = emit("lshr", emit("add", emit("add", product, offset), carry), 32)
            result = emit("lshr", builder.emit_cast("trunc", word, "i32"), scaling["right_shift"])
            return emit(
                "add", self._clamp(negate_if(is_negative, result), scaling), scaling["zero_point"]
            )

        return scale

    def _make_float_scaler(self, vector: ColumnVector, is_fast: bool) -> Scaler:
        builder, emit, scaling = (
            self._builder,
            self._builder.emit_binary,
            self._load_scaling(vector),
        )
        bias = self._load_channels("requantization_bias", vector)
        multiplier = builder.emit_cast("bitcast", scaling["bits"], "float")
        low, high = (
            builder.emit_cast("sitofp", scaling[name], "float") for name in ("low", "high")
        )
        zero_point = emit("sub", scaling["zero_point"], _ROUNDING_FLOAT_BITS)

        def scale(sums: Value) -> Value:
            if not is_fast:
                sums = emit(
                    "add", *(builder.emit_cast("sext", each, "i64") for each in (sums, bias))
                )
            result = emit("fmul", builder.emit_cast("sitofp", sums, "float"), multiplier)
            for comparison, bound in (("fcmp ogt", low), ("fcmp olt", high)):
                is_inside = builder.emit_comparison(comparison, result, bound)
                result = builder.emit_select(is_inside, result, bound)
            result = emit("fadd", result, Value(result.type, f"splat (float {_ROUNDING_FLOAT})"))
            return emit("add", builder.emit_cast("bitcast", result, "i32"), zero_point)

        return scale

    def _make_scaler(self, vector: ColumnVector, is_fast: bool) -> Scaler:
        if self._problem.requantization_mode is None:
            return lambda sums: sums
        if self._problem.requantization_mode == "float":
            return self._make_float_scaler(vector, is_fast)
        if is_fast:
            return self._make_fast_fixed_point_scaler(vector)
        return self._make_general_fixed_point_scaler(vector)

    def store_block(
        self, vector: ColumnVector, sums: Pointer, position_offset: Index, position_count: Index
    ) -> None:
        """Stores ``position_count`` vectors of ``sums``, from the output's ``position_offset``."""
        builder, sizes = self._builder, self._problem.sizes
        condition: bool | Value = False
        if self._has_fast_path:
            flag_pointer = self._locate_parameter(vector.task_index, "is_fast")
            flag = builder.emit_value("i32", f"load i32, {flag_pointer}")
            condition = builder.emit_value("i1", f"icmp ne {flag}, 0")
        first_offset = position_offset + vector.first_channel
        output = builder.buffers["output"] + first_offset
        for is_fast in builder.emit_branch(condition):
            scale = self._make_scaler(vector, is_fast)
            positions: Iterable[Index] = builder.emit_loop(0, position_count, is_innermost=True)
            if is_fast and isinstance(position_count, int):  # unrolled
                positions = range(position_count)
            for position in positions:
                offset = position * sizes.axes[-1].y_stride
                values = builder.load_vector(sums + position * builder.lanes)
                if sizes.has_residual:
                    residual = builder.buffers["residual"] + first_offset + offset
                    values = builder.emit_add(values, builder.load_vector(residual, vector.length))
                builder.store_vector(output + offset, scale(values), vector.length)
