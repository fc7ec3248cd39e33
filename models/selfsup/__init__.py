"""Geometry, pose and losses for learning depth from video."""
