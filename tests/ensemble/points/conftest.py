import numpy as np
import pytest
import torch
from scipy.ndimage import gaussian_filter

from sigmadepth.ensemble.calibration import Calibration
from sigmadepth.ensemble.meta import Fused
from sigmadepth.infer.result import Result


class Room:
    """A slanted wall behind a box. The prediction has a scale error, an error on the box and smooth error fields."""

    def __init__(self, seed=0, size=(96, 128), sigma=0.12):
        self.rng = rng = np.random.default_rng(seed)
        y, x = np.indices(size) / np.reshape(size, (2, 1, 1))
        self.box = (abs(x - 0.4) < 0.15) & (abs(y - 0.6) < 0.2)
        self.truth = np.where(self.box, 1.5, 1 / (0.2 + 0.1 * x + 0.1 * y)).astype(np.float32)
        fields = [
            gaussian_filter(rng.normal(size=size), fraction * size[1], mode="wrap")
            for fraction in (0.12, 0.03)
        ]
        error = 0.07 * fields[0] / fields[0].std() + 0.02 * fields[1] / fields[1].std()
        error += rng.normal(0, 0.07) + rng.normal(0, 0.1) * self.box + rng.normal(0, 0.004, size)
        depth = torch.tensor(self.truth * np.exp(error), dtype=torch.float32)[None]
        variance = (sigma * depth).square()
        fused = Fused(depth, 0.75 * variance, 0.25 * variance, torch.ones(1, 1, 2, 2))
        photo = np.where(self.box[..., None], [200, 40, 40], [120, 120, 120]).astype(np.uint8)
        self.result = Result(fused, size, ("base",), Calibration(), photo=photo)

    def sample_points(self, count):
        y, x = np.divmod(self.rng.choice(self.truth.size, count, replace=False), self.truth.shape[1])
        return np.stack([x, y, self.truth[y, x]], 1)

    def compute_abs_rel(self, result):
        return np.abs(result.depth / self.truth - 1).mean()

    def compute_coverage(self, result):
        low, high = result.interval(0.9)
        return np.mean((low <= self.truth) & (self.truth <= high))


@pytest.fixture(scope="session")
def make_room():
    return Room


@pytest.fixture
def room():
    return Room()
