"""The text of one LLVM function, with its integer arithmetic and control flow.

An index is a Python int where it is static. Otherwise it carries bounds, so that tests and loops
which the bounds decide are never emitted. Control flow is written with generators that yield once:
``for index in function.emit_loop(0, count): ...`` emits the body inside a loop.
"""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import re
from collections.abc import Iterator, Mapping, Sequence


@dataclasses.dataclass(frozen=True, slots=True)
class Value:
    """An SSA value or a constant. It formats as a typed operand."""

    type: str
    name: str

    def __str__(self) -> str:
        return f"{self.type} {self.name}"


@dataclasses.dataclass(frozen=True, slots=True)
class DynamicIndex:
    """A 64-bit integer from ``lower`` to ``upper`` inclusive. Arithmetic emits instructions."""

    function: Function
    name: str
    lower: int
    upper: int

    def __str__(self) -> str:
        return self.name

    def __add__(self, other: Index) -> Index:
        if other == 0:
            return self
        bounds = self.lower + get_lower_bound(other), self.upper + get_upper_bound(other)
        return self.function.emit_index(f"add nsw i64 {self}, {other}", *bounds)

    def __mul__(self, factor: Index) -> Index:
        if factor == 1:
            return self
        factors = get_lower_bound(factor), get_upper_bound(factor)
        products = [bound * other for bound in (self.lower, self.upper) for other in factors]
        instruction = f"mul nsw i64 {self}, {factor}"
        return self.function.emit_index(instruction, min(products), max(products))

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> Index:
        return self * -1

    def __sub__(self, other: Index) -> Index:
        return self + -other

    def __rsub__(self, other: int) -> Index:
        return -self + other

    def __floordiv__(self, divisor: int) -> Index:
        """Unsigned division: the value must not be negative."""
        if divisor == 1:
            return self
        bounds = max(self.lower, 0) // divisor, max(self.upper, 0) // divisor
        return self.function.emit_index(f"udiv i64 {self}, {divisor}", *bounds)

    def __mod__(self, divisor: int) -> Index:
        """Unsigned remainder: the value must not be negative."""
        if self.upper < divisor:
            return self
        return self.function.emit_index(f"urem i64 {self}, {divisor}", 0, divisor - 1)


type Index = int | DynamicIndex
type Condition = bool | Value


def get_lower_bound(index: Index) -> int:
    return index if isinstance(index, int) else index.lower


def get_upper_bound(index: Index) -> int:
    return index if isinstance(index, int) else index.upper


def unravel_index(index: Index, shape: Sequence[int]) -> list[Index]:
    """The row-major coordinates of ``index`` in ``shape``."""
    coordinates = []
    for size in reversed(shape):
        coordinates.append(index % size)
        index //= size
    return coordinates[::-1]


def compute_offset(coordinates: Sequence[Index], strides: Sequence[int]) -> Index:
    return sum(coordinate * stride for coordinate, stride in zip(coordinates, strides))


class Function:
    """Collects the instructions of ``void @name(...)``. ``parameters`` maps names to types."""

    def __init__(self, name: str, parameters: Mapping[str, str]) -> None:
        self.name, self._parameters = name, list(parameters)
        self._types = dict(parameters)  # of every value so far
        self._counter = itertools.count()
        self._globals: list[str] = []
        self._allocas: list[str] = []
        self._lines: list[str] = []
        self._block_label = "entry"

    def _format_arguments(self, names: Sequence[str]) -> str:
        return ", ".join(f"{self._types[name]} {name}" for name in names)

    def _format_function(self, name: str, parameters: Sequence[str]) -> str:
        header = f"define internal void @{name}({self._format_arguments(parameters)}) #0 {{"
        return "\n".join([header, "entry:", *self._allocas, *self._lines, "ret void\n}\n"])

    def format_definitions(self) -> str:
        """The function, and the constants and functions that it uses."""
        return "\n".join([*self._globals, self._format_function(self.name, self._parameters)])

    @contextlib.contextmanager
    def outline(self) -> Iterator[None]:
        """Moves what is emitted inside to a function of its own, whose values end with it.

        Values of the surrounding code then do not compete with it for registers.
        """
        caller = self._allocas, self._lines, self._block_label
        earlier_names = set(self._types)
        self._allocas, self._lines, self._block_label = [], [], "entry"
        yield
        name = f"{self.name}.part{next(self._counter)}"
        used_names = dict.fromkeys(re.findall(r"%\w+", "\n".join(self._lines)))
        parameters = [used for used in used_names if used in earlier_names]
        self._globals.append(self._format_function(name, parameters))
        self._allocas, self._lines, self._block_label = caller
        self._lines.append(f"call void @{name}({self._format_arguments(parameters)})")

    def emit_statement(self, instruction: str) -> None:
        self._lines.append(instruction)

    def emit_value(self, result_type: str, instruction: str) -> Value:
        name = f"%v{next(self._counter)}"
        self._lines.append(f"{name} = {instruction}")
        self._types[name] = result_type
        return Value(result_type, name)

    def emit_index(self, instruction: str, lower: int, upper: int) -> Index:
        if lower == upper:
            return lower
        return DynamicIndex(self, self.emit_value("i64", instruction).name, lower, upper)

    def emit_alloca(self, allocated_type: str, alignment: int) -> str:
        """The name of a pointer to stack memory."""
        name = f"%stack{next(self._counter)}"
        self._allocas.append(f"{name} = alloca {allocated_type}, align {alignment}")
        self._types[name] = "ptr"
        return name

    def emit_minimum(self, first: Index, second: Index) -> Index:
        if get_upper_bound(first) <= get_lower_bound(second):
            return first
        if get_upper_bound(second) <= get_lower_bound(first):
            return second
        return self.emit_index(
            f"call i64 @llvm.smin.i64(i64 {first}, i64 {second})",
            min(get_lower_bound(first), get_lower_bound(second)),
            min(get_upper_bound(first), get_upper_bound(second)),
        )

    def emit_maximum(self, first: Index, second: Index) -> Index:
        if get_upper_bound(first) <= get_lower_bound(second):
            return second
        if get_upper_bound(second) <= get_lower_bound(first):
            return first
        return self.emit_index(
            f"call i64 @llvm.smax.i64(i64 {first}, i64 {second})",
            max(get_lower_bound(first), get_lower_bound(second)),
            max(get_upper_bound(first), get_upper_bound(second)),
        )

    def count_steps(self, distance: Index, step: int, limit: Index) -> Index:
        """``ceil(distance / step)``, clamped to the range from 0 to ``limit``."""
        return self.emit_minimum((self.emit_maximum(distance, 0) + (step - 1)) // step, limit)

    def emit_less(self, first: Index, second: Index) -> Condition:
        if get_upper_bound(first) < get_lower_bound(second):
            return True
        if get_lower_bound(first) >= get_upper_bound(second):
            return False
        return self.emit_value("i1", f"icmp slt i64 {first}, {second}")

    def look_up_row(self, table: Sequence[Sequence[int]], index: Index) -> list[Index]:
        """``table[index]``, for a table of constants."""
        if isinstance(index, int):
            return list(table[index])
        row: list[Index] = []
        for column in zip(*table):
            if min(column) == max(column):
                row.append(column[0])
                continue
            name = f"@{self.name}.table{next(self._counter)}"
            items = ", ".join(f"i64 {item}" for item in column)
            self._globals.append(f"{name} = private constant [{len(column)} x i64] [{items}]")
            entry = self.emit_value("ptr", f"getelementptr i64, ptr {name}, i64 {index}")
            row.append(self.emit_index(f"load i64, {entry}", min(column), max(column)))
        return row

    def _start_block(self, label: str) -> None:
        self._lines.append(f"{label}:")
        self._block_label = label

    def emit_branch(self, condition: Condition) -> Iterator[bool]:
        """Yields the value of ``condition`` in each arm that can run."""
        if isinstance(condition, bool):
            yield condition
            return
        label = f"branch{next(self._counter)}"
        self._lines.append(f"br {condition}, label %{label}.True, label %{label}.False")
        for arm in (True, False):
            self._start_block(f"{label}.{arm}")
            yield arm
            self._lines.append(f"br label %{label}.end")
        self._start_block(f"{label}.end")

    def emit_if(self, condition: Condition) -> Iterator[None]:
        for is_taken in self.emit_branch(condition):
            if is_taken:
                yield

    def emit_loop(
        self, start: Index, stop: Index, step: int = 1, is_innermost: bool = False
    ) -> Iterator[Index]:
        """Yields the index of a loop over ``range(start, stop, step)``.

        Unless the loop ``is_innermost``, an empty assembly statement hides its index from LLVM's
        loop strength reduction, which would take a third of the compile time for no gain.
        """
        first, last = get_lower_bound(start), get_upper_bound(stop) - 1
        if isinstance(start, int):
            last -= (last - start) % step
        for _ in self.emit_if(self.emit_less(start, stop)):
            if last - first < step:
                yield start
                continue
            label = f"loop{next(self._counter)}"
            incoming = f"[{start}, %{self._block_label}], [%{label}.next, %{label}.latch]"
            self._lines.append(f"br label %{label}")
            self._start_block(label)
            index = self.emit_index(f"phi i64 {incoming}", first, last)
            opaque = f'call i64 asm "", "=r,0"(i64 {index}) memory(none)'
            yield index if is_innermost else self.emit_index(opaque, first, last)
            self._lines += [
                f"br label %{label}.latch\n{label}.latch:",
                f"%{label}.next = add nsw i64 {index}, {step}",
                f"%{label}.continues = icmp slt i64 %{label}.next, {stop}",
                f"br i1 %{label}.continues, label %{label}, label %{label}.end",
            ]
            self._start_block(f"{label}.end")

    def emit_nested_loops(
        self, counts: Sequence[Index], steps: Sequence[int] = ()
    ) -> Iterator[list[Index]]:
        """Yields the indices of loops from 0 to each of ``counts``, outermost first."""
        if not counts:
            yield []
            return
        for index in self.emit_loop(0, counts[0], steps[0] if steps else 1):
            for inner_indices in self.emit_nested_loops(counts[1:], steps[1:]):
                yield [index, *inner_indices]
