"""Benchmarks, which run from a clone."""
