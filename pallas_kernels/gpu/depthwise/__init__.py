"""Depthwise convolution in one to three dimensions, channels-last, in all three passes."""

from pallas_kernels.gpu.depthwise.backward import DepthwiseBackwardOperands, compute_backward
from pallas_kernels.gpu.depthwise.config import (
    MAX_BACKWARD_TAPS,
    MAX_TAPS,
    DepthwisePlan,
    get_plans,
)
from pallas_kernels.gpu.depthwise.filter_grad import compute_filter_grad
from pallas_kernels.gpu.depthwise.forward import compute_conv
from pallas_kernels.gpu.depthwise.problem import DepthwiseProblem

__all__ = [
    "MAX_BACKWARD_TAPS",
    "MAX_TAPS",
    "DepthwiseBackwardOperands",
    "DepthwisePlan",
    "DepthwiseProblem",
    "compute_backward",
    "compute_conv",
    "compute_filter_grad",
    "get_plans",
]
