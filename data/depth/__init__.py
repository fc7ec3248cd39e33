"""Convert stored depth values to metres."""
