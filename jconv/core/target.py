"""The device and the conditions that a pass is compiled for."""

from __future__ import annotations

import dataclasses
import os
from typing import Any

import jax

# Each platform that JAX lowers for, and the `platform` attribute of its devices.
BACKENDS = {"cpu": "cpu", "cuda": "gpu", "rocm": "gpu", "tpu": "tpu"}


@dataclasses.dataclass(frozen=True)
class Target:
    """What is being compiled for.

    Attributes:
        platform: ``"cpu"``, ``"cuda"``, ``"rocm"``, ``"tpu"`` or another lowering platform.
        device_kind: None when no such device is attached, as in an export.
        compute_capability: That of an attached GPU, such as ``"9.0"``.
        is_partitioned: Whether XLA is to split the pass's operations over several devices.
        is_on_one_mesh_axis: Whether those devices are known to lie along one axis of a mesh.
        is_portable: Whether the program may run in another process, as an export does.
        interpret: Whether Pallas kernels run in their interpreter.
        sm_count: The number of streaming multiprocessors of an attached GPU.
        process_count: How many processes run the program; 0 if the device is compile-only.
        owner_pid: The process that the device is attached to.
    """

    platform: str
    device_kind: str | None = None
    compute_capability: str | None = None
    is_partitioned: bool = False
    is_on_one_mesh_axis: bool = False
    is_portable: bool = False
    interpret: bool = False
    sm_count: int | None = None
    process_count: int = 1
    owner_pid: int = dataclasses.field(default=0, compare=False)

    @property
    def is_unsharded_cpu(self) -> bool:
        return self.platform == "cpu" and not self.is_partitioned

    @property
    def is_gpu(self) -> bool:
        return BACKENDS.get(self.platform) == "gpu"

    @property
    def is_compile_only(self) -> bool:
        return self.process_count == 0

    @classmethod
    def from_device(cls, platform: str, device: Any) -> Target:
        """The target for ``device``, or a portable one for ``platform`` if that is None."""
        if device is None:
            return cls(platform, is_portable=True)
        return cls(
            platform,
            device.device_kind,
            getattr(device, "compute_capability", None),
            sm_count=getattr(device, "core_count", None),
            process_count=jax.process_count() if device.client.local_devices() else 0,
            owner_pid=os.getpid(),
        )


def guess_platform() -> str:
    """The likely platform, for tracing code that chooses between two equivalent formulations.

    The real one is known only at lowering, so a wrong guess must cost only speed.
    """
    return jax.default_backend()
