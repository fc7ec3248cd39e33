"""The operations in plain PyTorch: the specification, and the path for float64, export and other devices."""
