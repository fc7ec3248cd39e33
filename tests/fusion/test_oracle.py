import math

import torch

from sigmadepth import fusion


def test_ties_nans_and_invalid_pixels(run):
    pixels = [(5, 3, 1), (9, 1, 1), (math.nan, 7, 4), (math.nan,) * 3, (1, 2, 3), (1, 2, 3)]
    depths = torch.tensor(pixels).T.reshape(1, 3, 1, -1)
    target = torch.tensor([[[2.0, 1, 1, 1, 0, 3]]])
    mask = torch.tensor([[[True] * 5 + [False]]])
    indices = run(fusion.oracle_argmin, depths, target, mask=mask)
    assert indices.dtype == torch.uint8
    assert indices.flatten().tolist() == [1, 1, 2, 0, 255, 255]


def test_oracle_argmin_returns_max_index(run):
    depths = torch.arange(1.0, 256).view(1, 255, 1, 1)
    assert run(fusion.oracle_argmin, depths, torch.full((1, 1, 1), 300.0)).item() == 254
