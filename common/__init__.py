"""Utilities that every other package uses: errors, files, threads, processes and drawing."""
