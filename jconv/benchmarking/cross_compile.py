"""GPU compilation on a host without a GPU. It requires jax[cuda13] and nvidia-cuda-nvdisasm."""

from __future__ import annotations

import functools
import importlib.util
import os
import re
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import jax
from jax.experimental import topologies

from jconv.benchmarking.kernel_resources import (
    RESERVED_SHARED_BYTES_PER_BLOCK,
    KernelResources,
    parse_kernel_dump,
)
from pallas_kernels.gpu import device_info
from pallas_kernels.gpu.device_info import (
    REGISTERS_PER_SM,
    SHARED_MEMORY_BYTES_PER_SM,
    THREADS_PER_SM,
)

# The groups are the name and the hash of a Mosaic GPU kernel in HLO.
_KERNEL_CALL = re.compile(r'op_name="[^"]*?(\w+)/mpmd_map".*?kernel_hash = "(.*?)", ')

# Mosaic GPU compiles a kernel once per process, and therefore dumps it only once.
_resources_by_name_and_hash: dict[tuple[str, str], KernelResources] = {}


class GpuDataSheet(NamedTuple):
    """A GPU model's figures, from NVIDIA's data sheet."""

    kind: str
    compute_capability_major: int
    sm_count: int
    bytes_per_second: float
    flops_per_second: float  # of dense 16-bit matrix products; TF32 reaches half of it


H100 = GpuDataSheet(
    device_info.DEVICE_KIND,
    9,
    device_info.SM_COUNT,
    device_info.MEMORY_BYTES_PER_SECOND,
    device_info.FLOPS_PER_SECOND,
)
B200 = GpuDataSheet("NVIDIA B200", 10, 148, 8e12, 2250e12)


def is_available() -> bool:
    """Return whether JAX's CUDA plugin and NVIDIA's compiler packages are installed."""
    return all(importlib.util.find_spec(package) for package in ("jax_cuda13_plugin", "nvidia"))


@functools.cache
def _get_compile_only_device(device: GpuDataSheet) -> jax.Device:
    max_shared_bytes_per_block = SHARED_MEMORY_BYTES_PER_SM - RESERVED_SHARED_BYTES_PER_BLOCK
    config = f"""
        platform_name: "CUDA" device_description_str: "{device.kind}"
        dnn_version_info {{ major: 9 minor: 20 }}
        gpu_device_info {{
          cuda_compute_capability {{
            major: {device.compute_capability_major} feature_extension: ACCELERATED_FEATURES
          }}
          core_count: {device.sm_count} fpus_per_core: 128 clock_rate_ghz: 1.98
          threads_per_warp: 32 threads_per_block_limit: 1024
          threads_per_core_limit: {THREADS_PER_SM}
          block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
          registers_per_core_limit: {REGISTERS_PER_SM} registers_per_block_limit: {REGISTERS_PER_SM}
          shared_memory_per_block: 49152 shared_memory_per_block_optin: {max_shared_bytes_per_block}
          shared_memory_per_core: {SHARED_MEMORY_BYTES_PER_SM} l2_cache_size: 52428800
          memory_bandwidth: {device.bytes_per_second:.0f} device_memory_size: 80000000000
        }}"""
    topology = topologies.get_topology_desc(platform="cuda", target_config=config, topology="1x1x1")
    return topology.devices[0]


def lower_for_gpu(
    function: Callable[..., Any], *args: object, device: GpuDataSheet = H100
) -> jax.stages.Lowered:
    """Lower ``function`` for ``device``, with the shapes and dtypes of the pytrees ``args``.

    A process can compile for only one ``device``.
    """
    gpu = _get_compile_only_device(device)
    sharding = jax.NamedSharding(jax.sharding.Mesh([gpu], ("gpu",)), jax.P())
    types = jax.tree.map(
        lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding), args
    )
    with jax.default_device(gpu):  # Mosaic GPU takes the architecture from the default device
        return jax.jit(lambda *arrays: function(*arrays)).lower(*types)


def compile_kernels(
    function: Callable[..., Any], *args: object, device: GpuDataSheet = H100
) -> list[KernelResources]:
    """Compile ``function(*args)`` for ``device``, and describe each of its Mosaic GPU kernels.

    The kernels' names must differ, and this process must not have compiled them in another way.
    """
    with tempfile.TemporaryDirectory() as dump_directory:
        os.environ["MOSAIC_GPU_DUMP_TO"] = dump_directory
        try:
            hlo = lower_for_gpu(function, *args, device=device).compile().as_text() or ""
        finally:
            del os.environ["MOSAIC_GPU_DUMP_TO"]
        keys = _KERNEL_CALL.findall(hlo)
        for name, kernel_hash in keys:
            for ptx_path in Path(dump_directory).glob(f"{name}_*.ptx"):
                _resources_by_name_and_hash[name, kernel_hash] = parse_kernel_dump(name, ptx_path)
    return [_resources_by_name_and_hash[key] for key in keys]
