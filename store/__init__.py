"""The run configuration and the run directory."""
