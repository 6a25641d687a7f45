"""Hardware constants of the H100 SXM. This module does not import Pallas."""

DEVICE_KIND = "NVIDIA H100 80GB HBM3"
SM_COUNT = 132
THREADS_PER_SM = 2048
REGISTERS_PER_SM = 65536
SHARED_MEMORY_BYTES_PER_SM = 228 << 10
# A thread block can have 227 KiB, of which 1 KiB may be allocated statically.
SHARED_MEMORY_BYTES_PER_BLOCK = 226 << 10

WARPGROUP_THREADS = 128
WGMMA_M = 64  # rows of one wgmma instruction
WGMMA_K_BYTES = 32  # its extent along the contracted axis
WGMMA_MAX_N = 256
SWIZZLE_BYTES = (128, 64, 32)  # the swizzle widths that wgmma supports, widest first
SWIZZLE_ROWS = 8  # rows of one swizzled tile in shared memory

TMA_ALIGNMENT_BYTES = 16  # of an array's strides and of a box's start
TMA_MAX_EXTENT = 256  # of a box, along each axis

# From the data sheet.
MEMORY_BYTES_PER_SECOND = 3.35e12
FLOPS_PER_SECOND = 989e12  # of dense 16-bit products; half as many in TF32

# The cost models' estimates of one SM's bandwidth. They are not measurements.
L2_BYTES_PER_CYCLE = 40
MEMORY_BYTES_PER_CYCLE = 13
