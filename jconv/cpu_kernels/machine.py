"""The processor that kernels are generated for."""

from __future__ import annotations

import dataclasses

import numpy as np

CACHE_LINE_BYTES = 64


@dataclasses.dataclass(frozen=True)
class Machine:
    """The parameters of planning and code generation.

    Attributes:
        triple: LLVM's target triple.
        cpu_name: LLVM's name of the processor.
        features: LLVM's comma-separated feature flags.
        vector_bytes: The width of a vector. LLVM splits one that is wider than a register.
        register_count: The number of vector registers.
        cache_bytes: The size of one core's level-2 cache.
        thread_count: The number of threads that the work is divided for.
    """

    triple: str
    cpu_name: str
    features: str
    vector_bytes: int
    register_count: int
    cache_bytes: int
    thread_count: int

    def get_lane_count(self, dtype: np.dtype) -> int:
        return self.vector_bytes // dtype.itemsize


AVX2 = Machine("x86_64-unknown-linux-gnu", "x86-64-v3", "", 32, 16, 512 << 10, 8)
AVX512 = Machine("x86_64-unknown-linux-gnu", "x86-64-v4", "", 64, 32, 1 << 20, 8)
NEON = Machine("aarch64-unknown-linux-gnu", "generic", "", 16, 32, 1 << 20, 8)
