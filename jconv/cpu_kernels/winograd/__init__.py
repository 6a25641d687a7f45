"""Kernels for Winograd's algorithm, which trades multiplications for rounding errors."""
