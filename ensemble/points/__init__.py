"""Correction of predicted depth with measured distances, by Gaussian process regression of its error."""
