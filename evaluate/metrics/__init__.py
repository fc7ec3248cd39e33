"""Per-image metrics and their aggregation over a dataset."""
