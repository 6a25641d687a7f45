"""Validation and benchmarking of algorithms on a device, and the cache of their results."""
