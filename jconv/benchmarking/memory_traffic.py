"""The device memory traffic of a compiled GPU program, counted from its HLO."""

from __future__ import annotations

import math
import re
from typing import NamedTuple

import jax

# The groups are the name, the result type, the opcode, the operands and the attributes.
_INSTRUCTION = re.compile(r"^\s*(?:ROOT )?(%[\w.-]+) = (.*?) ([a-z][\w-]*)\((.*?)\)(.*)$", re.M)
# The groups are the dtype, its bit width and the dimensions.
_ARRAY_TYPE = re.compile(r"\b(pred|[a-z]+(\d+))\[([\d,]*)\]")
_LAUNCH_OPCODES = ("fusion", "custom-call", "copy")
_WORKSPACE_DTYPE = "u8"


class MemoryTraffic(NamedTuple):
    """The totals for a program. The field names are JSON keys."""

    bytes: int
    launches: int


def count_memory_traffic(compiled: jax.stages.Compiled) -> MemoryTraffic:
    """Count each launch in ``compiled`` as reading its operands and writing its results once.

    The bytes exclude library workspaces.
    """
    entry_computation = (compiled.as_text() or "").partition("\nENTRY ")[2]
    bytes_by_name: dict[str, int] = {}
    total_bytes = launch_count = 0
    for name, result_type, opcode, operands, _ in _INSTRUCTION.findall(entry_computation):
        bytes_by_name[name] = _count_bytes(result_type)
        if opcode not in _LAUNCH_OPCODES:
            continue
        launch_count += 1
        accessed_names = [name, *re.findall(r"%[\w.-]+", operands)]
        total_bytes += sum(bytes_by_name[accessed] for accessed in accessed_names)
    return MemoryTraffic(total_bytes, launch_count)


def _count_bytes(hlo_type: str) -> int:
    """Return the size of the arrays in ``hlo_type``, such as ``(bf16[8,64], u8[1024])``."""
    byte_count = 0
    for dtype, bit_width, dimensions in _ARRAY_TYPE.findall(hlo_type):
        if dtype != _WORKSPACE_DTYPE:
            element_count = math.prod(int(size) for size in dimensions.split(",") if size)
            byte_count += element_count * int(bit_width or 8) // 8
    return byte_count
