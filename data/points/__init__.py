"""Measured points and sensor depth, from arrays and files."""
