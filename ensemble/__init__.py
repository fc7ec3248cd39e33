"""Fusion of the members' predictions into one depth map with calibrated uncertainty."""
