"""The training loop, which every stage uses."""
