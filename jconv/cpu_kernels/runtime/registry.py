"""Generated kernels as targets of XLA's foreign function interface (FFI)."""

from __future__ import annotations

import ctypes
import functools
import hashlib
import importlib.resources
import threading
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from jconv.cpu_kernels.codegen.kernel import Kernel, Stage, format_module
from jconv.cpu_kernels.machine import Machine

FFI_VERSION = (0, 4)  # that dispatcher.ll declares. XLA's later minor versions are compatible.

_HANDLER = """
declare ptr @dispatch_call(ptr, ptr)
define ptr @handle_call(ptr %frame) {
  %error = call ptr @dispatch_call(ptr %frame, ptr @kernel)
  ret ptr %error
}
"""

_lock = threading.RLock()
# By target name. XLA cannot unregister a handler, so its code stays loaded.
_libraries: dict[str, Any] = {}


@functools.cache
def get_host_machine() -> Machine:
    from jconv.cpu_kernels.runtime import compiler

    return compiler.detect_host()


@functools.cache
def _load_dispatcher() -> Any:
    from jconv.cpu_kernels.runtime import compiler

    source = importlib.resources.files(__package__).joinpath("dispatcher.ll").read_text("utf-8")
    object_code = compiler.compile_object(source, get_host_machine())
    return compiler.load_library("dispatcher", object_code, ["dispatch_call", "api_version"], {})


def register_kernel(kernel: Kernel, huge_page_bytes: Sequence[int] = ()) -> str:
    """Compiles ``kernel`` for this process, and returns its FFI target name.

    The name holds a hash of the IR, so a program in JAX's persistent cache finds the same code.
    """
    from jconv.cpu_kernels.runtime import compiler

    source = format_module(kernel, huge_page_bytes) + _HANDLER
    name = f"jconv_{kernel.name}_{hashlib.sha256(source.encode()).hexdigest()[:16]}"
    with _lock:
        if name not in _libraries:
            imports = {"dispatch_call": _load_dispatcher()["dispatch_call"]}
            object_code = compiler.compile_object(source, kernel.machine)
            library = compiler.load_library(name, object_code, ["handle_call"], imports)
            _libraries[name] = library
            handler = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p)(library["handle_call"])
            jax.ffi.register_ffi_target(name, jax.ffi.pycapsule(handler), platform="cpu")
    return name


def _query_ffi_version() -> tuple[int, int]:
    """XLA's version, which it passes to a handler at registration."""
    jax.devices("cpu")  # JAX defers registration until the backend exists
    stages = [Stage(lambda builder: None, 1)]
    register_kernel(Kernel("version_query", get_host_machine(), np.dtype("float32"), {}, stages))
    major, minor = (ctypes.c_int32 * 2).from_address(_load_dispatcher()["api_version"])
    return major, minor


@functools.cache
def get_unavailable_reason() -> str | None:
    """Why this process cannot run generated kernels."""
    try:
        major, minor = _query_ffi_version()
    except (ImportError, OSError, RuntimeError) as error:
        return f"generated kernels cannot run here: {error}"
    if major != FFI_VERSION[0] or minor < FFI_VERSION[1]:
        return f"generated kernels do not know version {major}.{minor} of XLA's FFI"
    return None
