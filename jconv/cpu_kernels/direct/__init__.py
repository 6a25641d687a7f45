"""Kernels that compute direct sums, for every family of layers."""
