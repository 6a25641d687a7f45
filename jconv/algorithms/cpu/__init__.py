"""The algorithms that run generated CPU kernels, in order of preference."""

from jconv.algorithms.cpu import direct, int8, winograd
from jconv.algorithms.cpu.adapter import get_unavailable_reason

ALGORITHMS = (winograd.WINOGRAD, int8.INT8, direct.DEPTHWISE, direct.DIRECT)

__all__ = ["ALGORITHMS", "get_unavailable_reason"]
