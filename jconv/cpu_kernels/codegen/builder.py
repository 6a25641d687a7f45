"""Vectors and memory for one task function of a kernel."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from jconv.cpu_kernels.codegen.function import (
    DynamicIndex,
    Function,
    Index,
    Value,
    get_lower_bound,
)
from jconv.cpu_kernels.machine import CACHE_LINE_BYTES, Machine
from jconv.cpu_kernels.sizes import round_up

# How each dtype is stored. bfloat16 is converted with integer operations, which every target has.
ELEMENT_TYPES = {
    "float64": "double",
    "float32": "float",
    "float16": "half",
    "bfloat16": "i16",
    "int32": "i32",
    "int16": "i16",
    "int8": "i8",
    "bool": "i8",
}
_INTRINSIC_SUFFIXES = {"double": "f64", "float": "f32", "half": "f16"}


@dataclasses.dataclass(frozen=True, slots=True)
class Pointer:
    """An address of elements of ``dtype``. Adding an index advances it by that many elements."""

    function: Function
    name: str
    dtype: np.dtype
    element_type: str

    def __str__(self) -> str:
        return f"ptr {self.name}"

    def __add__(self, offset: Index) -> Pointer:
        if offset == 0:
            return self
        instruction = f"getelementptr {self.element_type}, {self}, i64 {offset}"
        name = self.function.emit_value("ptr", instruction).name
        return Pointer(self.function, name, self.dtype, self.element_type)

    def make_opaque(self) -> Pointer:
        """The same address, as the base of many accesses at constant offsets.

        LLVM's loop strength reduction then analyzes one address instead of all, which is faster.
        """
        name = self.function.emit_value("ptr", f"freeze {self}").name
        return Pointer(self.function, name, self.dtype, self.element_type)


class Builder(Function):
    """Emits ``void name(ptr buffers, i64 task, ptr scratch)``.

    All vectors have ``lanes`` elements of ``dtype``. Loads and stores convert from and to the dtype
    of their pointer.
    """

    def __init__(
        self,
        name: str,
        machine: Machine,
        dtype: np.dtype,
        buffer_dtypes: Mapping[str, np.dtype],
        task_count: int,
    ) -> None:
        super().__init__(name, {"%buffers": "ptr", "%task": "i64", "%scratch": "ptr"})
        self.dtype, self.lanes = dtype, machine.get_lane_count(dtype)
        self.is_integer = dtype.kind == "i"
        self.element_type = ELEMENT_TYPES[dtype.name]
        self.vector_type = self.get_vector_type(self.element_type)
        self.zero = Value(self.vector_type, "zeroinitializer")
        self.task: Index = DynamicIndex(self, "%task", 0, task_count - 1) if task_count > 1 else 0
        self.buffers: dict[str, Pointer] = {}
        for index, (buffer_name, buffer_dtype) in enumerate(buffer_dtypes.items()):
            slot = self.emit_value("ptr", f"getelementptr ptr, ptr %buffers, i64 {index}")
            address = self.emit_value("ptr", f"load ptr, {slot}")
            self.buffers[buffer_name] = self._make_pointer(address.name, buffer_dtype)
        self._scratch_size = self._overread_size = 0

    def _make_pointer(self, name: str, dtype: np.dtype) -> Pointer:
        return Pointer(self, name, dtype, ELEMENT_TYPES[dtype.name])

    @property
    def scratch_bytes(self) -> int:
        return (self._scratch_size + self._overread_size) * self.dtype.itemsize

    def allocate_scratch(self, size: int) -> Pointer:
        """``size`` uninitialized elements, after which one more vector may be written."""
        pointer = self._make_pointer("%scratch", self.dtype) + self._scratch_size
        self._scratch_size += round_up(size + self.lanes, CACHE_LINE_BYTES // self.dtype.itemsize)
        return pointer

    def reserve_overread(self, size: int) -> None:
        """Keeps ``size`` elements after any scratch allocation readable."""
        self._overread_size = max(self._overread_size, size)

    def allocate_stack(self, size: int) -> Pointer:
        name = self.emit_alloca(f"[{size} x {self.element_type}]", CACHE_LINE_BYTES)
        return self._make_pointer(name, self.dtype)

    def get_vector_type(self, element_type: str) -> str:
        return f"<{self.lanes} x {element_type}>"

    def get_intrinsic_suffix(self, element_type: str) -> str:
        return f"v{self.lanes}{_INTRINSIC_SUFFIXES.get(element_type, element_type)}"

    def make_constant(self, number: float) -> Value:
        if self.is_integer:
            return Value(self.vector_type, f"splat ({self.element_type} {int(number)})")
        bits = int(np.float64(self.dtype.type(number)).view(np.uint64))
        return Value(self.vector_type, f"splat ({self.element_type} 0x{bits:016X})")

    def emit_binary(self, opcode: str, first: Value, second: Value | int) -> Value:
        """An instruction whose operands and result have one type. An int is a splat."""
        if isinstance(second, int):
            second = Value(first.type, f"splat ({first.type[:-1].split()[-1]} {second})")
        return self.emit_value(first.type, f"{opcode} {first}, {second.name}")

    def emit_cast(self, opcode: str, vector: Value, element_type: str) -> Value:
        result_type = self.get_vector_type(element_type)
        return self.emit_value(result_type, f"{opcode} {vector} to {result_type}")

    def emit_comparison(self, instruction: str, first: Value, second: Value) -> Value:
        return self.emit_value(self.get_vector_type("i1"), f"{instruction} {first}, {second.name}")

    def emit_select(self, condition: Value, if_true: Value, if_false: Value) -> Value:
        return self.emit_value(if_true.type, f"select {condition}, {if_true}, {if_false}")

    def emit_intrinsic(self, name: str, *operands: Value) -> Value:
        callee = f"@llvm.{name}.{self.get_intrinsic_suffix(self.element_type)}"
        arguments = ", ".join(map(str, operands))
        return self.emit_value(self.vector_type, f"call {self.vector_type} {callee}({arguments})")

    def emit_add(self, first: Value, second: Value) -> Value:
        return self.emit_binary("add" if self.is_integer else "fadd", first, second)

    def emit_multiply_add(self, first: Value, second: Value, addend: Value) -> Value:
        if self.is_integer:
            return self.emit_add(self.emit_binary("mul", first, second), addend)
        return self.emit_intrinsic("fmuladd", first, second, addend)

    def emit_shuffle(self, first: Value, second: Value | None, indices: Sequence[int]) -> Value:
        """The lanes ``indices`` of the concatenation of ``first`` and ``second``."""
        result_type = f"<{len(indices)} x {first.type.split()[-1]}"
        mask = f"<{len(indices)} x i32> <{', '.join(f'i32 {index}' for index in indices)}>"
        other = second or f"{first.type} zeroinitializer"
        return self.emit_value(result_type, f"shufflevector {first}, {other}, {mask}")

    def sum_lanes(self, vector: Value) -> Value:
        """A vector with the sum of the lanes of ``vector`` in every lane."""
        distance = self.lanes // 2
        while distance:
            partners = [lane ^ distance for lane in range(self.lanes)]
            vector = self.emit_add(vector, self.emit_shuffle(vector, None, partners))
            distance //= 2
        return vector

    def has_nan(self, vector: Value) -> Value:
        is_nan = self.emit_comparison("fcmp uno", vector, self.zero)
        callee = f"@llvm.vector.reduce.or.{self.get_intrinsic_suffix('i1')}"
        return self.emit_value("i1", f"call i1 {callee}({is_nan})")

    def broadcast_index(self, index: Index) -> Value:
        """``index`` in every lane of a vector of 32-bit integers."""
        return self._broadcast_scalar(self.emit_value("i32", f"trunc i64 {index} to i32"))

    def _broadcast_scalar(self, scalar: Value) -> Value:
        vector_type = self.get_vector_type(scalar.type)
        first = self.emit_value(vector_type, f"insertelement {vector_type} poison, {scalar}, i32 0")
        mask = f"{self.get_vector_type('i32')} zeroinitializer"
        return self.emit_value(vector_type, f"shufflevector {first}, {vector_type} poison, {mask}")

    def _get_lane_mask(self, length: Index) -> Value:
        lane_indices = ", ".join(f"i32 {lane}" for lane in range(self.lanes))
        iota = Value(self.get_vector_type("i32"), f"<{lane_indices}>")
        return self.emit_comparison("icmp slt", iota, self.broadcast_index(length))

    def clear_lanes(self, vector: Value, length: Index) -> Value:
        """``vector`` with zeros after its first ``length`` lanes."""
        if length == self.lanes:
            return vector
        return self.emit_select(self._get_lane_mask(length), vector, self.zero)

    def _load_elements(self, pointer: Pointer, length: int) -> Value:
        loaded_type = f"<{length} x {pointer.element_type}>"
        return self.emit_value(loaded_type, f"load {loaded_type}, {pointer}, align 1")

    def load_unconverted_broadcast(self, pointer: Pointer) -> Value:
        """The element at ``pointer`` in every lane, in the dtype of ``pointer``."""
        element_type = pointer.element_type
        return self._broadcast_scalar(
            self.emit_value(element_type, f"load {element_type}, {pointer}, align 1")
        )

    def load_vector(self, pointer: Pointer, length: Index | None = None) -> Value:
        """``length`` elements followed by zeros. No memory after them is read."""
        return self._widen_vector(self.load_unconverted_vector(pointer, length), pointer.dtype)

    def load_unconverted_vector(self, pointer: Pointer, length: Index | None) -> Value:
        """``length`` elements followed by zeros, in the dtype of ``pointer``."""
        if length is None or length == self.lanes:
            vector = self._load_elements(pointer, self.lanes)
        elif isinstance(length, int):
            indices = [min(lane, length) for lane in range(self.lanes)]
            vector = self.emit_shuffle(self._load_elements(pointer, length), None, indices)
        else:
            loaded_type = self.get_vector_type(pointer.element_type)
            callee = f"@llvm.masked.load.{self.get_intrinsic_suffix(pointer.element_type)}.p0"
            arguments = f"{pointer}, i32 1, {self._get_lane_mask(length)}"
            instruction = f"call {loaded_type} {callee}({arguments}, {loaded_type} zeroinitializer)"
            vector = self.emit_value(loaded_type, instruction)
        return vector

    def store_vector(self, pointer: Pointer, vector: Value, length: Index | None = None) -> None:
        """Stores the first ``length`` lanes. No memory after them is written."""
        vector = self._narrow_vector(vector, pointer.dtype)
        if isinstance(length, DynamicIndex):
            callee = f"@llvm.masked.store.{self.get_intrinsic_suffix(pointer.element_type)}.p0"
            # A masked store is slow without AVX-512, so a whole vector avoids it.
            for is_partial in self.emit_branch(self.emit_less(length, self.lanes)):
                if is_partial:
                    mask = self._get_lane_mask(length)
                    self.emit_statement(f"call void {callee}({vector}, {pointer}, i32 1, {mask})")
                else:
                    self.emit_statement(f"store {vector}, {pointer}, align 1")
            return
        if length is not None and length < self.lanes:
            vector = self.emit_shuffle(vector, None, range(length))
        self.emit_statement(f"store {vector}, {pointer}, align 1")

    def _widen_vector(self, vector: Value, dtype: np.dtype) -> Value:
        if dtype == self.dtype:
            return vector
        if dtype.name == "bfloat16":
            bits = self.emit_binary("shl", self.emit_cast("zext", vector, "i32"), 16)
            return self.emit_cast("bitcast", bits, "float")
        return self.emit_cast("sext" if self.is_integer else "fpext", vector, self.element_type)

    def _narrow_vector(self, vector: Value, dtype: np.dtype) -> Value:
        if dtype == self.dtype:
            return vector
        if dtype.name != "bfloat16":
            opcode = "trunc" if self.is_integer else "fptrunc"
            return self.emit_cast(opcode, vector, ELEMENT_TYPES[dtype.name])
        # Round to nearest, ties to even. The addition could turn a NaN into a number.
        bits = self.emit_cast("bitcast", vector, "i32")
        is_odd = self.emit_binary("and", self.emit_binary("lshr", bits, 16), 1)
        rounded = self.emit_binary("add", self.emit_binary("add", bits, 0x7FFF), is_odd)
        is_nan = self.emit_comparison("fcmp uno", vector, self.zero)
        bits = self.emit_select(is_nan, self.emit_binary("or", bits, 0x400000), rounded)
        return self.emit_cast("trunc", self.emit_binary("lshr", bits, 16), "i16")

    def emit_vector_loop(self, count: Index) -> Iterator[tuple[Index, Index]]:
        """Yields ``(offset, length)`` for the whole vectors in ``count``, and for the remainder."""
        remainder = count % self.lanes
        for offset in self.emit_loop(0, count - remainder, self.lanes, is_innermost=True):
            yield offset, self.lanes
        for _ in self.emit_if(self.emit_less(0, remainder)):
            if isinstance(remainder, DynamicIndex):
                lower = max(1, get_lower_bound(remainder))
                remainder = dataclasses.replace(remainder, lower=lower)
            yield count - remainder, remainder

    def fill_scratch(self, pointer: Pointer, count: Index, vector: Value) -> None:
        """Writes ``vector`` over ``count`` elements, rounded up to whole vectors."""
        for offset in self.emit_loop(0, count, self.lanes):
            self.store_vector(pointer + offset, vector)

    def create_variable(self, initial_value: Value) -> str:
        """A vector that loops can update. LLVM promotes it to a register."""
        variable = self.emit_alloca(self.vector_type, CACHE_LINE_BYTES)
        self.write_variable(variable, initial_value)
        return variable

    def read_variable(self, variable: str) -> Value:
        return self.emit_value(self.vector_type, f"load {self.vector_type}, ptr {variable}")

    def write_variable(self, variable: str, vector: Value) -> None:
        self.emit_statement(f"store {vector}, ptr {variable}")
