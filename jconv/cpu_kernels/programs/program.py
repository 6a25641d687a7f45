"""The description of an elementwise program on arrays of one size."""

from __future__ import annotations

import enum
import math
from typing import NamedTuple

import numpy as np

DTYPE = np.dtype(np.float32)  # of every output

# The approximate cycles for one vector of the operations that take many instructions.
SLOW_OPERATION_CYCLES = {
    "exp": 8,
    "logistic": 18,
    "tanh": 18,
    "erf": 36,
    "erfc": 28,
    "rsqrt": 24,
    "sqrt": 12,
    "div": 10,
}


class Extent(enum.Enum):
    """Which of the axes ``[example, position, channel]`` of a program an array has.

    The names fit channels-last data. For channels-first data the last two axes exchange roles.
    """

    SCALAR = (False, False, False)
    CHANNEL = (False, False, True)
    EXAMPLE_CHANNEL = (True, False, True)
    ROW = (True, True, False)
    FULL = (True, True, True)


class ProgramShape(NamedTuple):
    """The sizes of the axes of a ``FULL`` array. A row is the channels of one position."""

    example_count: int
    position_count: int
    channel_count: int

    def get_size(self, extent: Extent) -> int:
        return math.prod(size for size, has_axis in zip(self, extent.value) if has_axis)


class Input(NamedTuple):
    """Loads the input buffer ``index``, broadcast to the program's shape."""

    index: int  # type: ignore[assignment]
    extent: Extent
    dtype: np.dtype


class Constant(NamedTuple):
    """A number, by its bytes, which distinguish -0.0 from 0.0 and make a NaN equal itself."""

    data: bytes
    dtype: np.dtype


class Operation(NamedTuple):
    """The JAX primitive ``name``, applied to the results of the instructions ``operands``.

    ``parameter`` is the exponent of ``integer_pow``.
    """

    name: str
    operands: tuple[int, ...]
    dtype: np.dtype
    parameter: int = 0


type Instruction = Input | Constant | Operation


class Output(NamedTuple):
    """Stores the result of ``instruction``, summed over the axes that ``extent`` lacks."""

    instruction: int
    extent: Extent


class Program(NamedTuple):
    """Instructions in execution order, and outputs. ``name`` is the prefix of its buffers."""

    name: str
    shape: ProgramShape
    instructions: tuple[Instruction, ...]
    outputs: tuple[Output, ...]

    @property
    def inputs(self) -> dict[str, Input]:
        """By buffer name, in the order of their indices."""
        inputs = sorted(each for each in self.instructions if isinstance(each, Input))
        return {self.get_input_name(each): each for each in inputs}

    def get_input_name(self, instruction: Input) -> str:
        return f"{self.name}_input{instruction.index}"

    @property
    def outputs_by_name(self) -> dict[str, Output]:
        """By buffer name."""
        return {f"{self.name}_output{index}": each for index, each in enumerate(self.outputs)}

    @property
    def channel_sum_sizes(self) -> dict[str, int]:
        """The size of each output that sums over positions, and so over several tasks."""
        return {
            name: self.shape.get_size(output.extent)
            for name, output in self.outputs_by_name.items()
            if output.extent in (Extent.CHANNEL, Extent.EXAMPLE_CHANNEL)
        }

    @property
    def vector_cycles(self) -> float:
        """An estimate of the time to evaluate one vector."""
        names = (each.name for each in self.instructions if isinstance(each, Operation))
        return len(self.inputs) + sum(SLOW_OPERATION_CYCLES.get(name, 0.6) for name in names)

    def has_output(self, extent: Extent) -> bool:
        return any(output.extent is extent for output in self.outputs)
