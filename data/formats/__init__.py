"""Decoders for images, depth maps, arrays and videos."""
