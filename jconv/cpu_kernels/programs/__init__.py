"""Elementwise programs with sums, which run inside a convolution kernel or in one of their own."""
