"""Compilation of generated kernels, and their registration as XLA custom calls."""
