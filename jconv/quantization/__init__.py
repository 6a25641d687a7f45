"""Integer convolution, bit for bit as on-device runtimes compute it."""
