"""Algorithms in plain JAX, which XLA compiles for any platform."""
