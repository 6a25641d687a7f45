"""The keys of the autotuning cache: a problem's key, and the versions that validation holds for."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import importlib
import importlib.metadata
import json

import jax
import jaxlib

from jconv.core.activations import Activation
from jconv.core.problem import Problem
from jconv.version import __version__

type JsonValue = bool | int | float | str | list[JsonValue] | dict[str, JsonValue] | None
type JsonObject = dict[str, JsonValue]

_CUDA_MAJOR_VERSIONS = (13, 12)
# For each platform, the library that lax calls and the distributions that may provide it.
_VENDOR_LIBRARIES = {
    "cuda": ("cudnn", [f"nvidia-cudnn-cu{major}" for major in _CUDA_MAJOR_VERSIONS]),
    "tpu": ("libtpu", ["libtpu", "libtpu-nightly"]),
}


def make_cache_key(problem: Problem) -> JsonObject:
    """The stored identity of ``problem``, whose sizes must be static.

    These keys and values are a file format: changing one requires a new ``cache.FORMAT_VERSION``.
    The memory layout is omitted, as benchmarks use the canonical layout. The batch size is rounded
    up to a power of two, so that similar batch sizes share a result.
    """
    geometry = problem.geometry
    return {
        "pass": problem.conv_kind,
        "max_batch": 1 << (int(geometry.batch) - 1).bit_length(),
        "input_size": [int(size) for size in geometry.input_size],
        "in_channels": int(geometry.in_channels),
        "out_channels": int(geometry.out_channels),
        "kernel_size": [int(size) for size in geometry.kernel_size],
        "stride": [int(step) for step in geometry.stride],
        "dilation": [int(step) for step in geometry.dilation],
        "padding": [[int(low), int(high)] for low, high in geometry.pads],
        "groups": int(geometry.groups),
        "dtype": problem.dtype.name,
        "out_dtype": problem.out_dtype.name,
        "precision": problem.precision.name.lower(),
        "fast_math": bool(problem.fast_math),
        "segmented": bool(problem.is_segmented),
        "bias": bool(problem.has_bias),
        "residual": bool(problem.has_residual),
        "activation": _serialize_activation(problem.activation),
        "requantize": problem.requantization_mode,
        "returns_preactivation": bool(problem.returns_preactivation),
        "activation_grad": _serialize_activation(problem.activation_grad),
        "returns_bias_grad": bool(problem.returns_bias_grad),
        "returns_preactivation_grad": bool(problem.returns_preactivation_grad),
    }


def _serialize_activation(activation: Activation | None) -> str | None:
    if activation is None:
        return None
    constants = [f"{name}={value!r}" for name, value in sorted(activation.constants)]
    return " ".join([activation.name, *constants])


def make_file_name(problem: Problem) -> str:
    """The name of the cache file for ``problem``: its pass, its input size and a key digest."""
    key = make_cache_key(problem)
    digest = hashlib.sha256(json.dumps(key, sort_keys=True).encode()).hexdigest()[:16]
    sizes = "x".join(map(str, (*problem.geometry.input_size, problem.geometry.in_channels)))
    return f"{key['pass']}_{sizes}_{digest}.json"


def make_version_key(platform: str) -> str:
    """The versions of jax, jaxlib, jconv and the vendor library of ``platform``, as one name."""
    versions = {"jax": jax.__version__, "jaxlib": jaxlib.__version__, "jconv": __version__}
    if platform in _VENDOR_LIBRARIES:
        library, _ = _VENDOR_LIBRARIES[platform]
        versions[library] = _get_vendor_library_version(platform)
    return "_".join(f"{name}-{version}" for name, version in versions.items())


@functools.cache
def _get_vendor_library_version(platform: str) -> str:
    """This initializes no backend, as ``jconv check`` must leave the device to its worker."""
    _, distributions = _VENDOR_LIBRARIES[platform]
    for distribution in distributions:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            return importlib.metadata.version(distribution)
    if platform == "cuda":  # a system-wide cuDNN, whose version only JAX's plugin reports
        for major in _CUDA_MAJOR_VERSIONS:
            with contextlib.suppress(ImportError, AttributeError, RuntimeError):
                plugin = importlib.import_module(f"jax_cuda{major}_plugin._versions")
                return str(plugin.cudnn_get_version())
    return "unknown"
