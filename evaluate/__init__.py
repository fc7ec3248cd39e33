"""Evaluation against ground-truth depth: per-image metrics, summaries and verdicts."""
