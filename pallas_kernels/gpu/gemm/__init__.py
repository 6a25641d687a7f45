"""Dense, grouped, strided and transposed convolutions on Hopper's tensor cores, channels-last."""

from pallas_kernels.gpu.gemm.filter_grad import compute_filter_grad
from pallas_kernels.gpu.gemm.filter_grad_config import GemmFilterGradPlan, get_filter_grad_plans
from pallas_kernels.gpu.gemm.forward import compute_conv
from pallas_kernels.gpu.gemm.forward_config import GemmForwardPlan, get_forward_plans
from pallas_kernels.gpu.gemm.problem import GemmProblem

__all__ = [
    "GemmFilterGradPlan",
    "GemmForwardPlan",
    "GemmProblem",
    "compute_conv",
    "compute_filter_grad",
    "get_filter_grad_plans",
    "get_forward_plans",
]
