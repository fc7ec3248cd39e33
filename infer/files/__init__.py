"""Runs a predictor over files, and writes its results."""
