"""The `sigmadepth` command: argument parsing and printing."""
