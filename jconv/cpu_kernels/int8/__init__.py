"""Forward kernels for 8-bit operands, with the zero points and the requantization fused."""
