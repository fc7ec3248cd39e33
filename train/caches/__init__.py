"""Disk caches of encoder features, embeddings and member predictions."""
