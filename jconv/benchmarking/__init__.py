"""Workload tables, timing against lax, the roofline model and GPU cross-compilation."""
