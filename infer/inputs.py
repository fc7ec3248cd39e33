"""Decodes, crops and resizes images for a model."""

import io
import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import IO, Any, NamedTuple, Self

import numpy as np
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from sigmadepth.common.errors import InputError
from sigmadepth.common.resize import MAX_WORKING_PIXELS, limit_pixel_count
from sigmadepth.common.scene_region import SceneRegion, find_scene_region, hide_transparent_pixels
from sigmadepth.data.cameras.intrinsics import Camera, ExifLens, Intrinsics
from sigmadepth.data.formats.arrays import ARRAY_SUFFIXES, convert_to_array
from sigmadepth.data.formats.images import ImageLike, read_image
from sigmadepth.data.formats.video import is_video
from sigmadepth.data.limits import MAX_PIXELS
from sigmadepth.data.points.measurements import MeasuredPoints
from sigmadepth.data.samples import create_image_tensor
from sigmadepth.ensemble.members import Photo, Prediction
from sigmadepth.ensemble.model import Ensemble
from sigmadepth.infer.reduced_decoding import DecodedPhoto, read_reduced

# A reduced photo is still large enough for a preview, and its short side is 1.5 times the input's long side.
_MIN_SIDE = 600
_OVERSAMPLING = 1.5


def crop_prediction(prediction: Prediction, region: SceneRegion | None) -> Prediction:
    """Crop an external member's `prediction`, which covers the whole photo at any size, to `region`."""
    if region is None:
        return prediction
    height, width = prediction.depth.shape
    if height == width:  # a network's square output is a stretched copy of the photo
        height, width = (round(side * width / min(region.photo_size)) for side in region.photo_size)

    def crop_map(values: Tensor) -> Tensor:
        # Nearest-neighbour, since interpolation would mix missing and valid values.
        stretched = F.interpolate(values[None, None], (height, width), mode="nearest-exact")[0, 0]
        return stretched[region.scale_box((height, width))]

    variance = None if prediction.variance is None else crop_map(prediction.variance)
    return prediction._replace(depth=crop_map(prediction.depth), variance=variance)


type ImageInput = ImageLike | Photo | bytes | IO[bytes] | Tensor


def is_batch(images: object) -> bool:
    """Return whether `images` is an array or a tensor with a batch axis."""
    return getattr(images, "ndim", None) == 4


def load_into_memory(image: Any) -> ImageInput:
    """Convert a binary file object to bytes, and a tensor on any device to an array. Return other inputs as is."""
    if isinstance(image, Tensor):
        return convert_to_array(image)
    if hasattr(image, "read"):
        if isinstance(image, io.TextIOBase):
            raise InputError("expected a binary file object, but got one in text mode; open it with 'rb'")
        # Like Pillow, read from the start, so that a buffer that was just written or read is accepted.
        if hasattr(image, "seekable") and image.seekable():
            image.seek(0)
        image = image.read()
    return bytes(image) if isinstance(image, bytearray | memoryview) else image


def get_image_path(image: ImageInput) -> Path | None:
    return Path(image) if isinstance(image, str | os.PathLike) else getattr(image, "path", None)


class PreparedImage(NamedTuple):
    """The input of `Predictor.submit_batch`. All pixel arrays are EXIF-oriented uint8 [H, W, 3]."""

    resized: np.ndarray  # the networks' input, which shows only the scene
    size: tuple[int, int]  # the photo's original height and width
    thumbnail: np.ndarray  # the photo at up to a megapixel
    photo: Photo | None = None  # the scene at full resolution, if a member needs it
    region: SceneRegion | None = None  # None if the whole photo shows the scene
    camera: Camera | None = None  # describes the uncropped photo
    measured: MeasuredPoints | None = None
    path: Path | None = None

    @property
    def scene_size(self) -> tuple[int, int]:
        return self.size if self.region is None else self.region.size

    @property
    def scene_camera(self) -> Intrinsics | None:
        return get_scene_camera(self.camera, self.size, self.region)

    def with_camera(self, camera: Camera | None) -> Self:
        """Attach `camera`, which describes the uncropped photo. Raise `InputError` if it does not match `size`."""
        if camera is None:
            return self
        intrinsics = get_scene_camera(camera, self.size, self.region)
        return self._replace(camera=camera, photo=self.photo and replace(self.photo, camera=intrinsics))


def get_scene_camera(
    camera: Camera | None, size: tuple[int, int], region: SceneRegion | None
) -> Intrinsics | None:
    """Return the intrinsics of `region`, from the `camera` of the uncropped photo of `size`."""
    if camera is None:
        return None
    intrinsics = camera.get_intrinsics(*size)
    if region is None:
        return intrinsics
    return intrinsics.crop_to_region(region.rows.start, region.columns.start, *region.size)


def read_camera(image: ImageInput, camera: Camera | None = None) -> Camera | None:
    """Return `camera` if it is set, or else the EXIF lens of `image`, or None for an array.

    Raises an `InputError` for a panorama, and for a file with neither `camera` nor a usable EXIF focal length.
    """
    source = image if isinstance(image, Image.Image) else _get_encoded_file(image)
    if source is not None:
        return ExifLens.read(source, camera)
    return camera or getattr(image, "camera", None)


def get_min_decode_side(model: Ensemble) -> int:
    """Return the side below which a photo is not reduced while it is decoded."""
    if model.members.needs_photos:
        return MAX_PIXELS
    return max(_MIN_SIDE, round(_OVERSAMPLING * max(model.image_size)))


def prepare_input(
    model: Ensemble, image: ImageInput, predictions: Mapping[str, Prediction], name: str
) -> PreparedImage:
    """Decode `image`, crop it to its scene region and resize it for `model`.

    Args:
        model: The ensemble that defines the input size.
        image: A path, encoded bytes, a binary file object, a PIL image, an array, a tensor or a `Photo`.
        predictions: The external members' predictions for the uncropped image, by name.
        name: The image's name in error messages, if `image` is bytes.
    """
    if is_video(image):
        raise InputError(
            f"{image!s}: is a video; iterate over `predictor.stream(path)` to predict its frames"
        )
    image = load_into_memory(image)
    path = get_image_path(image)
    if isinstance(image, Photo):
        predictions = {**image.predictions, **predictions}
    pixels, size, camera = _decode_image(image, name, get_min_decode_side(model))
    region = find_scene_region(pixels)
    if region is not None and pixels.shape[:2] != size:  # a reduced JPEG does not give the exact edges
        pixels, size, camera = _decode_image(image, name, MAX_PIXELS)
        region = find_scene_region(pixels)
    scene = pixels if region is None else region.extract_scene(pixels)
    photo = None
    if model.members.needs_photos:
        cropped = {member: crop_prediction(maps, region) for member, maps in predictions.items()}
        photo = Photo(scene, path, cropped, region=region)
    return PreparedImage(
        _resize_pixels(scene, model.get_input_size(size if region is None else region.size)),
        size,
        _resize_pixels(
            hide_transparent_pixels(pixels), limit_pixel_count(pixels.shape[:2], MAX_WORKING_PIXELS)
        ),
        photo,
        region,
        path=path,
    ).with_camera(camera)


def _get_encoded_file(image: ImageInput) -> Path | io.BytesIO | None:
    """Return the image file that Pillow can open, or None for decoded pixels and for a file of an array."""
    if isinstance(image, str | os.PathLike) and Path(image).suffix.lower() not in ARRAY_SUFFIXES:
        return Path(image)
    return io.BytesIO(image) if isinstance(image, bytes) else None


def _decode_image(image: Any, name: str, min_side: int) -> DecodedPhoto:
    """Decode `image`, whose pixels may be reduced to `min_side`."""
    if (file := _get_encoded_file(image)) is not None:
        return read_reduced(file, file if isinstance(file, Path) else name, min_side)
    pixels = image.pixels if isinstance(image, Photo) else read_image(image, keep_alpha=True)
    camera = ExifLens.find(image) if isinstance(image, Image.Image) else getattr(image, "camera", None)
    return DecodedPhoto(pixels, pixels.shape[:2], camera)


def _resize_pixels(pixels: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    if pixels.shape[:2] == size:
        return pixels
    return (
        create_image_tensor(pixels, (max(size[0], 1), max(size[1], 1))).permute(1, 2, 0).contiguous().numpy()
    )
