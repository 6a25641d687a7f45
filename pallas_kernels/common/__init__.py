"""Definitions that the GPU and TPU kernels share."""
