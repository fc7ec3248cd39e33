"""Convert pairs of image and depth to tensors of a fixed size."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.data import Dataset, get_worker_info

from sigmadepth.common.resize import match_aspect_ratio
from sigmadepth.common.scene_region import SceneRegion, find_scene_region
from sigmadepth.data.pairs import Pair, read_pair
from sigmadepth.data.resize import resize_depth
from sigmadepth.data.views import View

type Sample = dict[str, Tensor]
# The size limit of the sample cache, divided among a loader's worker processes. The cache of full-resolution
# photos has a separate limit of the same size.
MAX_CACHE_BYTES = 1 << 30


def create_image_tensor(image: np.ndarray, size: tuple[int, int]) -> Tensor:
    """Resize a uint8 image [H, W, 3] to uint8 [3, *size], in the same way for training and prediction."""
    pixels = torch.from_numpy(np.require(image, requirements=["C", "W"])).permute(2, 0, 1)
    return F.interpolate(pixels[None], size, mode="bilinear", antialias=True)[0]


def create_target_tensor(depth: np.ndarray, size: tuple[int, int]) -> Tensor:
    """Resize measured depth [H, W] to `size`, without blending values or losing sparse points."""
    return torch.from_numpy(resize_depth(depth, size))


def crop_to_scene(image: np.ndarray, depth: np.ndarray) -> tuple[np.ndarray, np.ndarray, SceneRegion | None]:
    """Return the RGB that prediction takes from an RGB(A) `image`, its `depth` (0 if transparent) and its region."""
    region = find_scene_region(image)
    if region is None:
        return image, depth, None
    depth = depth * region.build_mask(depth.shape)
    return region.extract_scene(image), depth[region.scale_box(depth.shape)].copy(), region


class PairSamples(Dataset[Sample]):
    """A data set of pairs, cropped to their scene and resized. `load_with_photo` records its crops in `regions`.

    A sample's `image` is uint8 [3, *image_size], and its `target` is in metres [*target_size], 0 where invalid.
    With `keep_aspect`, both have about that many pixels at the pair's aspect ratio. A pair whose index is in
    `views` is replaced by that view of it.
    """

    def __init__(
        self,
        pairs: Sequence[Pair],
        image_size: tuple[int, int],
        target_size: tuple[int, int],
        keep_aspect: bool = False,
        views: Mapping[int, View] | None = None,
    ) -> None:
        self.pairs = pairs
        self.views = views or {}
        self.image_size = image_size
        self.target_size = target_size
        self.keep_aspect = keep_aspect
        self._sample_cache: dict[int, Sample] = {}
        self._photos: dict[int, np.ndarray] = {}
        self.regions: dict[int, SceneRegion] = {}
        self._photo_bytes = 0
        self._cache_capacity = MAX_CACHE_BYTES // (3 * math.prod(image_size) + 4 * math.prod(target_size))

    def __len__(self) -> int:
        return len(self.pairs)

    def __getitem__(self, index: int) -> Sample:
        return dict(self._sample_cache.get(index) or self._create_sample(index, *self._read_scene(index)[:2]))

    def load_with_photo(self, index: int) -> tuple[Sample, np.ndarray]:
        """Return a sample and its upright photo, uint8 [H, W, 3], decoding the files only once."""
        if index in self._photos:
            return self[index], self._photos[index]
        image, depth, region = self._read_scene(index)
        if region is not None:
            self.regions[index] = replace(region, opaque=None)
        if self._photo_bytes + image.nbytes <= MAX_CACHE_BYTES:
            self._photo_bytes += image.nbytes
            self._photos[index] = image
        return dict(self._sample_cache.get(index) or self._create_sample(index, image, depth)), image

    def _read_scene(self, index: int) -> tuple[np.ndarray, np.ndarray, SceneRegion | None]:
        image, depth, region = crop_to_scene(*read_pair(self.pairs[index], keep_alpha=True))
        return (
            (*self.views[index].apply(image, depth), None) if index in self.views else (image, depth, region)
        )

    def _create_sample(self, index: int, image: np.ndarray, depth: np.ndarray) -> Sample:
        image_size = self.image_size
        target_size = self.target_size
        if self.keep_aspect:
            image_size = match_aspect_ratio(image_size, image.shape[:2])
            target_size = match_aspect_ratio(target_size, image_size)
        target = create_target_tensor(depth, target_size)
        sample = {"image": create_image_tensor(image, image_size), "target": target}
        worker = get_worker_info()
        if len(self._sample_cache) * (worker.num_workers if worker else 1) < self._cache_capacity:
            self._sample_cache[index] = sample
        return sample
