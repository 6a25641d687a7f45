"""LLVM IR to machine code, through llvmlite. Importing this module loads LLVM."""

from __future__ import annotations

import dataclasses
import functools
import os
import platform
import sys
from collections.abc import Mapping, Sequence

import llvmlite.binding as llvm

from jconv.cpu_kernels import machine as machines
from jconv.cpu_kernels.machine import Machine

_REQUIRED_X86_FEATURES = ("avx2", "fma", "f16c")


def detect_host() -> Machine:
    """The processor of this process.

    Raises:
        OSError: The kernels do not support this operating system or processor.
    """
    triple, architecture = llvm.get_process_triple(), platform.machine().lower()
    if sys.platform not in ("linux", "darwin"):
        raise OSError(f"the operating system must be Linux or macOS, not {sys.platform}")
    features = llvm.get_host_cpu_features()
    if architecture in ("aarch64", "arm64"):
        preset = machines.NEON
    elif architecture == "x86_64" and all(map(features.get, _REQUIRED_X86_FEATURES)):
        preset = machines.AVX512 if features.get("avx512bw") else machines.AVX2
    else:
        raise OSError(
            f"the processor must be AArch64, or x86-64 with AVX2, not {llvm.get_host_cpu_name()}"
        )
    # Python 3.12, on the GPU images, lacks process_cpu_count.
    thread_count = getattr(os, "process_cpu_count", os.cpu_count)() or 1
    return dataclasses.replace(
        preset,
        triple=triple,
        cpu_name=llvm.get_host_cpu_name(),
        features=features.flatten(),
        thread_count=thread_count,
    )


@functools.cache
def _create_target_machine(triple: str, cpu_name: str, features: str) -> llvm.TargetMachine:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    return llvm.Target.from_triple(triple).create_target_machine(
        cpu_name, features, opt=2, reloc="pic", codemodel="small"
    )


def _optimize_module(source: str, machine: Machine) -> tuple[llvm.TargetMachine, llvm.ModuleRef]:
    """The IR is already unrolled and vectorized, so it needs few passes."""
    target_machine = _create_target_machine(machine.triple, machine.cpu_name, machine.features)
    module = llvm.parse_assembly(source, llvm.create_context())
    module.triple, module.data_layout = machine.triple, str(target_machine.target_data)
    module.verify()
    passes = llvm.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.add_simplify_cfg_pass()
    options = llvm.create_pipeline_tuning_options()
    passes.run(module, llvm.create_pass_builder(target_machine, options))
    return target_machine, module


def compile_object(source: str, machine: Machine) -> bytes:
    target_machine, module = _optimize_module(source, machine)
    return target_machine.emit_object(module)


def compile_assembly(source: str, machine: Machine) -> str:
    target_machine, module = _optimize_module(source, machine)
    return target_machine.emit_assembly(module)


@functools.cache
def _get_engine() -> llvm.LLJIT:
    """JITLink maps an object's sections together.

    The default linker maps each alone, and aborts the process if two are over 2 GiB apart.
    """
    return llvm.create_lljit_compiler(use_jit_link=True)


def load_library(
    name: str, object_code: bytes, exports: Sequence[str], imports: Mapping[str, int]
) -> llvm.ResourceTracker:
    """Links ``object_code`` into this process, until the result is garbage-collected."""
    library = llvm.JITLibraryBuilder().add_object_img(object_code).add_current_process()
    for symbol, address in imports.items():
        library.import_symbol(symbol, address)
    for symbol in exports:
        library.export_symbol(symbol)
    return library.link(_get_engine(), name)
