"""The registers, spills and shared memory of a Mosaic GPU kernel, parsed from compiler logs."""

from __future__ import annotations

import re
from pathlib import Path
from typing import NamedTuple

from pallas_kernels.common.index_math import round_up
from pallas_kernels.gpu import device_info

# Blackwell has these values too, and the per-SM limits of device_info.
RESERVED_SHARED_BYTES_PER_BLOCK = 1024
_REGISTER_ALLOCATION_UNIT = 8


class KernelResources(NamedTuple):
    """The launch dimensions, resource usage and machine code of one compiled kernel."""

    name: str
    architecture: str  # such as "sm_90a"
    blocks: int  # in the grid
    threads: int  # per block
    registers: int  # per thread, at launch
    spill_bytes: int
    shared_bytes: int
    log: str  # of ptxas
    sass: str

    @property
    def blocks_per_sm(self) -> int:
        """The number of thread blocks that can be resident on one SM."""
        allocated_registers = round_up(self.registers, _REGISTER_ALLOCATION_UNIT)
        return min(
            device_info.THREADS_PER_SM // self.threads,
            device_info.REGISTERS_PER_SM // (self.threads * allocated_registers),
            device_info.SHARED_MEMORY_BYTES_PER_SM
            // (self.shared_bytes + RESERVED_SHARED_BYTES_PER_BLOCK),
        )

    @property
    def occupancy(self) -> float:
        """The fraction of an SM's threads that can be resident."""
        return self.blocks_per_sm * self.threads / device_info.THREADS_PER_SM

    def count_waves(self, sm_count: int) -> float:
        """Return the grid's size divided by the blocks that ``sm_count`` SMs hold at once."""
        return self.blocks / (self.blocks_per_sm * sm_count)


def parse_kernel_dump(name: str, ptx_path: Path) -> KernelResources:
    """Parse the files that Mosaic GPU dumped next to ``ptx_path`` for the kernel ``name``."""
    ptxas_log = ptx_path.with_suffix(".ptxas").read_text()
    mlir_log = ptx_path.with_suffix(".mlir-passes.log").read_text()
    sass_path = next(ptx_path.parent.glob(f"{ptx_path.stem}.sass*"))
    grid_variable = _find_first(r"gpu\.launch .*?blocks\(.*?\) in \(%\w+ = (%\w+)", mlir_log)
    return KernelResources(
        name,
        architecture=_find_first(r"for '(sm_\w+)'", ptxas_log),
        blocks=int(_find_first(rf"{grid_variable} = arith\.constant (\d+)", mlir_log)),
        threads=int(_find_first(r"\.maxntid (\d+)", ptx_path.read_text())),
        registers=int(_find_first(r"Used (\d+) registers", ptxas_log)),
        spill_bytes=int(_find_first(r"(\d+) bytes spill stores", ptxas_log)),
        shared_bytes=int(_find_first(r"dynamic_shared_memory_size %c(\d+)", mlir_log)),
        log=ptxas_log,
        sass=sass_path.read_text(),
    )


def _find_first(pattern: str, text: str) -> str:
    return re.findall(pattern, text)[0]
