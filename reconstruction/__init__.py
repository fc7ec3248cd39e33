"""Fuse the views of a video into steady depth and one 3D model."""
