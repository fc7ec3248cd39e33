"""The dependence of a run's metric scale on the camera's focal length and aspect ratio."""

import math
from collections import defaultdict
from collections.abc import Sequence
from statistics import fmean, pvariance
from typing import Annotated, NamedTuple, Self

import numpy as np
import torch
from pydantic import Field, NonNegativeFloat, PositiveInt
from torch import Tensor

from sigmadepth.common.settings import Settings
from sigmadepth.data.cameras.intrinsics import Intrinsics

type Size = tuple[int, int]
type Range = tuple[float, float]

# A network that was trained for one lens underestimates depth by about this power of the zoom.
TYPICAL_ZOOM_RESPONSE = 0.5
# An unknown camera's focal length is the training camera's within a factor of 2, at one standard deviation.
_UNKNOWN_ZOOM_VARIANCE = math.log(2) ** 2
# The standard deviation of a response that is extrapolated beyond the crops on which it was measured.
_EXTRAPOLATED_RESPONSE_SIGMA = 0.25
# Cameras whose zooms differ by less than this count as one.
SAME_ZOOM_TOLERANCE = 0.02
_MAX_CAMERA_COUNT = 32
# The fraction of frames at each end that does not count towards a range.
_TAIL_FRACTION = 0.05


class Lens(NamedTuple):
    """An image's viewing angles, in coordinates that resizing preserves.

    Attributes:
        zoom: The log of the focal length over the square root of the image's area, both in pixels.
        aspect: Half the log of the width over the height.
        zoom_variance: The variance of `zoom`, which is 0 for a known camera.
    """

    zoom: float
    aspect: float
    zoom_variance: float = 0.0

    @classmethod
    def from_focal(cls, focal: Sequence[float], size: Sequence[int]) -> Self:
        """Return the lens of an image of `size` (height, width) with the focal lengths `focal` (fx, fy)."""
        return cls(math.log(math.prod(focal) / math.prod(size)) / 2, _compute_aspect(size))

    def crop(self, size: Sequence[int], crop_size: Sequence[int]) -> "Lens":
        """Return the lens of a crop of `crop_size` from an image of `size`."""
        zoom = self.zoom + math.log(math.prod(size) / math.prod(crop_size)) / 2
        return Lens(zoom, _compute_aspect(crop_size), self.zoom_variance)

    @property
    def is_known(self) -> bool:
        return self.zoom_variance <= SAME_ZOOM_TOLERANCE**2

    def create_intrinsics(self, size: Sequence[int]) -> Intrinsics:
        """Return the centred camera with square pixels that has this zoom in an image of `size`."""
        height, width = size
        focal = math.exp(self.zoom) * math.sqrt(height * width)
        return Intrinsics.from_focal(focal, height, width, "assumed")


class SeenCamera(Settings):
    """The frames of one size, in either orientation, with the mean and the variance of their `Lens.zoom`."""

    sides: tuple[PositiveInt, PositiveInt]  # the shorter first
    zoom: float = 0.0
    zoom_variance: NonNegativeFloat = 0.0


class LensModel(Settings):
    """The cameras that a run was fitted to, and the correction of each member's scale for another lens.

    A member's log depth is corrected by the dot product of its response and `compute_features`.
    """

    # The most frequent first.
    cameras: Annotated[tuple[SeenCamera, ...], Field(min_length=1)]
    # If False, the frames' focal lengths were unknown. Zooms are then relative to theirs.
    has_focal: bool
    # The zoom that needs no correction.
    reference_zoom: float
    # The ranges of zoom and of aspect in the frames, and in the crops on which the responses were measured.
    seen_ranges: tuple[Range, Range]
    measured_ranges: tuple[Range, Range] | None = None
    responses: dict[str, tuple[float, float, float]] = Field(default_factory=dict)

    @classmethod
    def from_frames(cls, sizes: Sequence[Size], focals: Sequence[Sequence[float] | None]) -> Self:
        """Return a model without responses, from each frame's size and its (fx, fy), or None if unknown."""
        has_focal = any(focals)
        zooms = defaultdict(list)
        for size, focal in zip(sizes, focals, strict=True):
            if focal or not has_focal:
                zooms[min(size), max(size)].append(Lens.from_focal(focal, size).zoom if focal else 0.0)
        cameras = [
            SeenCamera(sides=sides, zoom=fmean(values), zoom_variance=pvariance(values))
            for sides, values in sorted(zooms.items(), key=lambda entry: (-len(entry[1]), entry[0]))
        ]
        all_zooms = [zoom for values in zooms.values() for zoom in values]
        return cls(
            cameras=tuple(cameras[:_MAX_CAMERA_COUNT]),
            has_focal=has_focal,
            reference_zoom=fmean(all_zooms),
            seen_ranges=(compute_range(all_zooms), compute_range(list(map(_compute_aspect, sizes)))),
        )

    def resolve_lens(self, size: Sequence[int], focal: Sequence[float] | None = None) -> Lens:
        """Return the lens with which to predict for an image of `size` (height, width).

        Without `focal` (fx, fy), an image with the size of a seen camera is assumed to be from that camera.
        Any other is assumed to be the largest crop of the most frequent camera, with a large variance.
        """
        if focal and self.has_focal:
            return Lens.from_focal(focal, size)
        aspect = _compute_aspect(size)
        if camera := self._find_camera(size):
            return Lens(camera.zoom, aspect, camera.zoom_variance)
        camera = self.cameras[0]
        crop_zoom = abs(abs(aspect) - _compute_aspect(camera.sides))
        return Lens(camera.zoom + crop_zoom, aspect, camera.zoom_variance + _UNKNOWN_ZOOM_VARIANCE)

    def resolve_lenses(self, size: Sequence[int], fovs: Tensor) -> Tensor:
        """Return `resolve_lens` as a tensor [B, 3], for horizontal `fovs` [B] in degrees, which are 0 if unknown."""
        assumed = self.resolve_lens(size)
        is_known = fovs > (0 if self.has_focal else math.inf)
        zoom = assumed.aspect - (2 * (fovs.where(is_known, 90).deg2rad() / 2).tan()).log()
        zeros = torch.zeros_like(fovs)
        zoom_variance = zeros.where(is_known, assumed.zoom_variance)
        return torch.stack([zoom.where(is_known, assumed.zoom), zeros + assumed.aspect, zoom_variance], 1)

    def _find_camera(self, size: Sequence[int]) -> SeenCamera | None:
        """Return the seen camera whose frames have `size` in either orientation, if there is one."""
        return next((camera for camera in self.cameras if camera.sides == (min(size), max(size))), None)

    def derive_camera(self, lens: Lens, size: Sequence[int]) -> Intrinsics | None:
        """Return the camera of an image of `size` with `lens`, or None if its focal length is unknown."""
        return lens.create_intrinsics(size) if self.has_focal and lens.is_known else None

    def compute_features(self, lenses: Tensor) -> Tensor:
        """Return the relative zoom, and how much wider and taller than the seen frames `lenses` [B, 3] are."""
        zoom, aspect, _ = lenses.unbind(1)
        low, high = self.seen_ranges[1]
        return torch.stack([zoom - self.reference_zoom, (aspect - high).relu(), (low - aspect).relu()], 1)

    def compute_log_factors(self, lenses: Tensor, names: Sequence[str]) -> Tensor:
        """Return the log of the factor [B, M] on the depth of each member in `names`, for `lenses` [B, 3]."""
        zoom, wider, taller = self.compute_features(lenses).unbind(1)
        # Python scalars, since copying a tensor of responses to a GPU would synchronise the host.
        responses = (self.responses.get(name, (0.0, 0.0, 0.0)) for name in names)
        return torch.stack(
            [first * zoom + second * wider + third * taller for first, second, third in responses], 1
        )

    def compute_scale_variance(self, lenses: Tensor) -> Tensor:
        """Return the variance [B] of the log scale that is due to an unknown lens, or to an unmeasured one."""
        zoom, aspect, zoom_variance = lenses.unbind(1)
        zoom_range, aspect_range = self.measured_ranges or self.seen_ranges
        squared_distance = (
            compute_excess(zoom, zoom_range).square() + compute_excess(aspect, aspect_range).square()
        )
        response_sigma = _EXTRAPOLATED_RESPONSE_SIGMA if self.measured_ranges else TYPICAL_ZOOM_RESPONSE
        # A member that takes the focal length has no response, but must estimate an unknown one.
        zoom_response = max([TYPICAL_ZOOM_RESPONSE, *(response[0] for response in self.responses.values())])
        return zoom_response**2 * zoom_variance + response_sigma**2 * squared_distance


def compute_range(values: Sequence[float]) -> Range:
    """Return the range of `values` without their tails."""
    low, high = np.quantile(values, (_TAIL_FRACTION, 1 - _TAIL_FRACTION), method="nearest").tolist()
    return low, high


def compute_excess(values: Tensor, limits: Range) -> Tensor:
    """Return how far `values` lie above `limits`, or a negative distance if they lie below."""
    return values - values.clamp(*limits)


def _compute_aspect(size: Sequence[int]) -> float:
    return math.log(size[1] / size[0]) / 2
