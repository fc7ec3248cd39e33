"""Utilities for nested scores (pytrees): dicts, lists and named tuples of arrays with one row per image."""

from collections.abc import Sequence

import numpy as np
import torch
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map


def copy_rows_to_host[Tree](*batches: Tree) -> list[Tree]:
    """Return a tree of float64 arrays for each image of `batches`, whose leaves are tensors [B, ...] or None.

    All tensors are transferred in a single copy, since each copy synchronises.
    """
    tensors = [leaf for leaf in tree_leaves(batches) if leaf is not None]
    values = torch.cat([tensor.double().flatten() for tensor in tensors]).cpu()
    chunks = iter(values.split([tensor.numel() for tensor in tensors]))
    images = []
    for leaves, structure in map(tree_flatten, batches):
        arrays = [None if leaf is None else next(chunks).view(leaf.shape).numpy() for leaf in leaves]
        for row in range(len(leaves[0])):
            images.append(structure.unflatten([None if array is None else array[row] for array in arrays]))
    return images


def average_trees[Tree](trees: Sequence[Tree], weights: Sequence[float] | None = None) -> Tree:
    """Return the mean of each leaf over `trees`, optionally weighted per tree by `weights`."""
    return tree_map(lambda *leaves: np.average(leaves, 0, weights), *trees)
