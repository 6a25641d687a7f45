"""Convolution kernels for CPUs, generated as LLVM IR and called through XLA's FFI.

The package imports nothing from the rest of jconv, and llvmlite only when a kernel is compiled.
"""
