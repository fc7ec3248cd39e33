"""Renders scores as tables, plots, image grids and an HTML page."""
