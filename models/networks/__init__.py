"""The depth networks, one module for each family, and the parts that they share."""
