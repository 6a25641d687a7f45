"""Pallas kernels for problems that are already in normal form. Nothing here imports jconv."""
