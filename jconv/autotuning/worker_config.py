"""The environment and the JAX options that the worker inherits from its parent process."""

from __future__ import annotations

import os
import sys
from pathlib import Path
from typing import NamedTuple

import jax

# The options that decide which device runs a program and how it is compiled. Debugging options,
# such as jax_debug_nans or jax_transfer_guard, would make correct candidates fail.
_INHERITED_OPTIONS = (
    "jax_platforms",
    "jax_cuda_visible_devices",
    "jax_rocm_visible_devices",
    "jax_num_cpu_devices",
    "jax_optimization_level",
    "jax_disable_most_optimizations",
)
# The parent's share of device memory, which says nothing about what is left for the worker.
_MEMORY_FRACTION_VARIABLES = ("XLA_PYTHON_CLIENT_MEM_FRACTION", "XLA_CLIENT_MEM_FRACTION")


class WorkerConfig(NamedTuple):
    """Values of ``jax.config``, and the parent's default device as a backend and a local index."""

    options: dict[str, object]
    default_backend: str | None = None
    default_device_index: int = 0


def make_environment(platform: str | None) -> dict[str, str]:
    """The environment variables of a worker for ``platform``, or else for the default platform."""
    environment = {
        name: value for name, value in os.environ.items() if name not in _MEMORY_FRACTION_VARIABLES
    }
    package_root = Path(__file__).parents[2]
    environment["PYTHONPATH"] = os.pathsep.join(map(str, [package_root, *sys.path]))
    environment["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # the parent may hold most of the device
    environment["JCONV_TRIALS"] = "0"
    if platform:
        environment["JAX_PLATFORMS"] = platform
    return environment


def get_current_config() -> WorkerConfig:
    """The configuration of this process, read without initializing a backend."""
    values = jax.config.values
    options = {name: values[name] for name in _INHERITED_OPTIONS if name in values}
    device = values["jax_default_device"]
    if device is None or isinstance(device, str):
        return WorkerConfig(options, device)
    index = jax.local_devices(backend=device.platform).index(device)
    return WorkerConfig(options, device.platform, index)


def apply_config(config: WorkerConfig, platform: str | None) -> str:
    """Apply ``config`` in a new worker for ``platform``, and return the name of its backend."""
    options = config.options | ({"jax_platforms": platform} if platform else {})
    for name, value in options.items():
        jax.config.update(name, value)
    # An explicit ``platform`` overrides a default device of another platform.
    if config.default_backend and (not platform or config.default_backend == jax.default_backend()):
        devices = jax.local_devices(backend=config.default_backend)
        jax.config.update("jax_default_device", devices[config.default_device_index])
        return config.default_backend
    return jax.default_backend()
