"""Pallas kernels for TPUs. They use only the constructs that docs/design.md lists."""
