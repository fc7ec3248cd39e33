"""The neural networks. They take and return tensors, and do not depend on data sets or run directories."""
