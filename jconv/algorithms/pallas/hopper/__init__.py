"""The algorithms that run Mosaic GPU kernels, in order of preference."""

from jconv.algorithms.pallas.hopper import depthwise, gemm

ALGORITHMS = (
    depthwise.DEPTHWISE,
    depthwise.DEPTHWISE_PADDED,
    gemm.TOEPLITZ,
    gemm.GROUPED,
    gemm.DENSE,
    gemm.BATCH_MAJOR,
)
