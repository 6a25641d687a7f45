"""The registry of algorithms, which selection, the tests, ``check`` and ``bench`` all read."""

from jconv.algorithms import cpu
from jconv.algorithms.base import Algorithm
from jconv.algorithms.pallas import hopper, tpu
from jconv.algorithms.xla import fft, im2col_gemm, lax_conv, shift_add

# In order of preference.
ALGORITHMS: dict[str, Algorithm] = {
    algorithm.name: algorithm
    for algorithm in (
        *hopper.ALGORITHMS,
        *tpu.ALGORITHMS,
        fft.ALGORITHM,
        *cpu.ALGORITHMS,
        shift_add.ALGORITHM,
        im2col_gemm.ALGORITHM,
        lax_conv.ALGORITHM,
    )
}

__all__ = ["ALGORITHMS", "Algorithm"]
