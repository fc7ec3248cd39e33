"""Benchmarks of everything above the kernels."""
