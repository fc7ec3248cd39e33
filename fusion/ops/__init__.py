"""The public functions: each checks its arguments, then calls the reference or launches kernels."""
