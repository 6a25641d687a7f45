"""The properties of a TPU that the kernels depend on, from JAX's hardware table."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.pallas import tpu as pltpu
from jax.sharding import AbstractDevice, AbstractMesh

from pallas_kernels.common.index_math import round_up

LANE_COUNT = 128

_MAX_VMEM_BUDGET_BYTES = 48 << 20
_OPERAND_DTYPES = np.dtype(np.float32), np.dtype(jnp.bfloat16), np.dtype(np.int8)


class TpuDeviceInfo(NamedTuple):
    """A TPU, or the interpreter that simulates one."""

    vmem_bytes: int  # per core
    core_count: int  # cores that share a kernel's grid
    sublane_count: int  # rows in a 32-bit vector register
    mxu_size: int  # rows and columns of the matrix unit
    mxu_dtypes: tuple[np.dtype, ...]  # operand dtypes that the matrix unit supports
    interpret: bool = False

    @property
    def vmem_budget_bytes(self) -> int:
        """The limit on a kernel's own VMEM estimate. The compiler's limit is 25% higher."""
        return min(self.vmem_bytes * 3 // 4, _MAX_VMEM_BUDGET_BYTES)

    def get_tile_rows(self, *dtypes: np.dtype) -> int:
        """Return the row count of a hardware tile of the narrowest of ``dtypes``."""
        return self.sublane_count * 4 // min(dtype.itemsize for dtype in dtypes)

    def get_tiled_bytes(self, shape: Sequence[int], dtype: np.dtype) -> int:
        """Return the VMEM size of an array of ``shape`` and ``dtype``.

        The last two axes are padded to whole hardware tiles.
        """
        *leading_shape, rows, columns = shape
        padded_size = round_up(rows, self.get_tile_rows(dtype)) * round_up(columns, LANE_COUNT)
        return math.prod(leading_shape) * padded_size * dtype.itemsize


# Two cores, so that data races are detected, and every dtype.
INTERPRETER = TpuDeviceInfo(
    vmem_bytes=16 << 20,
    core_count=2,
    sublane_count=8,
    mxu_size=128,
    mxu_dtypes=_OPERAND_DTYPES,
    interpret=True,
)


@functools.cache
def get_device_info(device_kind: str) -> TpuDeviceInfo | None:
    """Return the properties of ``device_kind``, or None if JAX's table does not have it."""
    # JAX's only public lookup by device kind reads the kind from the current abstract mesh.
    device = AbstractDevice(device_kind, num_cores=1, platform="tpu")
    with jax.sharding.use_abstract_mesh(AbstractMesh((), (), abstract_device=device)):
        try:
            info = pltpu.get_tpu_info()
        except ValueError:
            return None
    version = info.chip_version
    has_megacore = isinstance(version, pltpu.ChipVersion) and version.supports_megacore
    return TpuDeviceInfo(
        vmem_bytes=info.vmem_capacity_bytes,
        core_count=2 if has_megacore else info.num_cores,
        sublane_count=info.num_sublanes,
        mxu_size=info.mxu_column_size,
        mxu_dtypes=tuple(
            dtype for dtype in _OPERAND_DTYPES if info.is_matmul_supported(dtype, dtype)
        ),
    )
