"""Lowering for a TPU on a host that has none."""

import contextlib
from typing import NamedTuple

import jax
from jax.sharding import AbstractDevice, AbstractMesh


class ChipSpec(NamedTuple):
    core_count: int  # in one device
    vmem_mebibytes: int  # per core
    sublane_count: int
    dtypes: tuple[str, ...]


# Keyed by device kind. The values are copied from JAX's hardware table.
CHIPS = {
    "TPU v2": ChipSpec(1, 16, 8, ("float32",)),
    "TPU v3": ChipSpec(1, 16, 8, ("float32",)),
    "TPU v4 lite": ChipSpec(1, 16, 8, ("float32", "bfloat16")),
    "TPU v4": ChipSpec(2, 16, 8, ("float32", "bfloat16")),
    "TPU v5 lite": ChipSpec(1, 128, 8, ("float32", "bfloat16", "int8")),
    "TPU v5p": ChipSpec(2, 64, 8, ("float32", "bfloat16", "int8")),
    "TPU v6 lite": ChipSpec(1, 128, 8, ("float32", "bfloat16", "int8")),
    "TPU7": ChipSpec(1, 64, 8, ("float32", "bfloat16")),
    "TPU7x": ChipSpec(1, 64, 8, ("float32", "bfloat16")),
    "TPU8i": ChipSpec(1, 192, 8, ("float32", "bfloat16")),
    "TPU8t": ChipSpec(1, 128, 16, ("float32", "bfloat16")),
}


def use_abstract_tpu(device_kind):
    """Return a context in which JAX lowers for ``device_kind``, or for no specific TPU if None."""
    if device_kind is None:
        return contextlib.nullcontext()
    device = AbstractDevice(device_kind, CHIPS[device_kind].core_count, "tpu")
    return jax.sharding.use_abstract_mesh(AbstractMesh((), (), abstract_device=device))


def count_lowered_kernels(device_kind, function, *args):
    """Lower ``function(*args)`` for ``device_kind``, and count its Mosaic kernels."""
    with use_abstract_tpu(device_kind):
        lowered = jax.jit(function).trace(*args).lower(lowering_platforms=("tpu",))
    return lowered.as_text().count("@tpu_custom_call")
