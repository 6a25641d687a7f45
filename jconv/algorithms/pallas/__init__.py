"""Adapters from a ``Problem`` to the kernels in ``pallas_kernels``."""
