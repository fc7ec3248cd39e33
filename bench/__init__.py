"""Benchmarks. `python -m bench` measures the kernels on this machine."""
