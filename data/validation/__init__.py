"""Validation of frames by their content, which `scan_dataset` applies."""
