"""Pinhole cameras from arguments, calibration files and EXIF tags. Sizes are (height, width)."""

import json
import math
import re
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field, replace
from numbers import Real
from pathlib import Path
from typing import Any, Self

import cv2
import numpy as np
from PIL import ExifTags, Image

from sigmadepth.common.errors import InputError
from sigmadepth.common.files import read_text, wrap_read_errors
from sigmadepth.data.cameras.calibration_files import parse_calibration
from sigmadepth.data.formats.images import open_image
from sigmadepth.data.resize import is_same_aspect

FOV_RANGE = (5, 170)  # degrees
_MAX_FILE_BYTES = 8 * 2**20  # Record3D and nerfstudio store every frame's pose in the same file
_MM_PER_RESOLUTION_UNIT = {2: 25.4, 3: 10.0, 4: 1.0, 5: 0.001}
_PANORAMA_XMP = re.compile(rb":(ProjectionType\W+(equirect|cylind)|FullPanoWidthPixels)", re.IGNORECASE)


@dataclass(frozen=True)
class Intrinsics:
    """Focal lengths and principal point, in pixels of the upright image. The first pixel's centre is (0, 0)."""

    fx: float
    fy: float
    cx: float
    cy: float
    # Stored runs from video hash the repr, so it omits these fields.
    size: tuple[int, int] | None = field(default=None, repr=False, compare=False)
    crop: tuple[int, int, int, int] | None = field(default=None, repr=False)  # top, left, height, width
    distortion: tuple[float, ...] = field(default=(), repr=False)  # OpenCV's coefficients, if significant
    source: str = field(default="argument", repr=False, compare=False)  # or "exif"

    @classmethod
    def parse(cls, value: Any) -> Self:
        """Read `fx,fy,cx,cy[,width,height]` or a matrix, as numbers or text, or a calibration's path or dict."""
        if isinstance(value, dict):
            name = json.dumps(value, default=float)
        else:
            name = str(value if isinstance(value, str | Path) else np.asarray(value).tolist())
        file = Path(name).expanduser()
        is_text = isinstance(value, dict) or re.fullmatch(r"[-+.,;\deE\s\[\]]+", name)
        text = name if is_text else read_text(file, _MAX_FILE_BYTES)
        try:
            cameras = parse_calibration(text, file.suffix.lower())
            lens = cls(*cameras[0])
            if np.ptp([camera[:4] for camera in cameras], axis=0).max() > 0.02 * lens.fx:
                raise InputError(f"has {len(cameras)} cameras that differ; keep only the images' camera")
            _validate_fov(2 * max(lens.cx, lens.cy, 0), lens.fx, min_degrees=0)
            if not 1 / 4 <= lens.fx / lens.fy <= 4:
                raise InputError("fx and fy are implausibly far apart; the order is fx,fy,cx,cy, in pixels")
            # A pinhole describes the lens if distortion moves no ray on the diagonal by over 2%.
            x, y = np.linspace(0, (lens.cx, lens.cy), 8).T
            pinhole = replace(lens, distortion=())
            return pinhole if np.allclose(pinhole.compute_rays(x, y), lens.compute_rays(x, y), 0.02) else lens
        except InputError as error:
            raise InputError(f"{name}: {error}") from error

    @classmethod
    def from_focal(cls, focal: float, height: int, width: int, source: str = "argument") -> Self:
        """Return a centred pinhole with square pixels and the focal length `focal` in pixels."""
        return cls(focal, focal, (width - 1) / 2, (height - 1) / 2, (height, width), source=source)

    def to_dict(self) -> dict[str, Any]:
        """Return a calibration that JSON can store and `parse` can read."""
        fields: dict[str, Any] = {"intrinsics": [float(n) for n in (self.fx, self.fy, self.cx, self.cy)]}
        if self.size:
            fields["resolution"] = [int(side) for side in self.size[::-1]]
        if self.crop:
            fields["roi"] = dict(zip(("y_offset", "x_offset", "height", "width"), self.crop, strict=True))
        if self.distortion:
            fields["distortion_coefficients"] = list(self.distortion)
        return fields

    @property
    def fov(self) -> float | None:
        """The horizontal field of view in degrees of a centred pinhole with this `fx`, if `size` is known."""
        return math.degrees(2 * math.atan(self.size[1] / 2 / self.fx)) if self.size else None

    def compute_rays(self, x: Any, y: Any) -> tuple[np.ndarray, np.ndarray]:
        """Return X / Z and Y / Z of the rays through the pixels at `x` and `y`, with distortion removed."""
        rays = ((x - self.cx) / self.fx, (y - self.cy) / self.fy)
        if not any(self.distortion) or not np.size(x):
            return rays
        model = (np.eye(3), np.pad(self.distortion, (0, 14))[:14])
        ideal = cv2.undistortImagePoints(np.column_stack(rays), *model, criteria=(3, 100, 1e-4))[:, 0]
        index = np.hypot(*rays).argmax()  # the iteration fails at the outermost pixel first
        projected = cv2.projectPoints(np.append(ideal[index], 1), np.zeros(3), np.zeros(3), *model)[0]
        if not np.allclose(projected, np.column_stack(rays)[index], atol=0.01):
            raise InputError("the distortion is too strong to invert; rectify the images")
        return ideal[:, 0], ideal[:, 1]

    def crop_to_region(self, top: int, left: int, height: int, width: int) -> Self:
        """Return the intrinsics of a region of the image."""
        return replace(self, cx=self.cx - left, cy=self.cy - top, size=(height, width), crop=None)

    def resize_to(self, old_size: tuple[int, int], new_size: tuple[int, int]) -> Self:
        """Return the intrinsics of an image after it is resized from `old_size` to `new_size`."""
        scale_y, scale_x = np.divide(new_size, old_size).tolist()
        cx = (self.cx + 0.5) * scale_x - 0.5
        cy = (self.cy + 0.5) * scale_y - 0.5
        return replace(self, fx=self.fx * scale_x, fy=self.fy * scale_y, cx=cx, cy=cy, size=new_size)

    def get_intrinsics(self, height: int, width: int) -> Self:
        """Return the intrinsics of a `width`×`height` image: the calibrated frame or its `crop`, maybe resized."""
        size = (height, width)
        region = self.crop if self.crop and self.size != size else (0, 0, *(self.size or size))
        if not is_same_aspect(region[2:], size):
            raise InputError(
                f"the intrinsics are for a {region[3]}×{region[2]} image, and this one is {width}×{height}, "
                "so it is cropped, rotated or from another camera mode"
            )
        lens = self.crop_to_region(*region)
        lens = lens if lens.size == size else lens.resize_to(region[2:], size)  # rounding would change a hash
        _validate_fov(width, lens.fx)
        _validate_fov(height, lens.fy)
        # A resize displaces the principal point equally on both axes, and a crop or a decentred lens does not.
        centre = np.array([2 * self.cy + 1, 2 * self.cx + 1])
        offsets = centre / size - 1
        is_resized = abs(offsets).min() > min(0.04 + np.ptp(offsets) + 1 / min(size), 0.4)
        is_rotated = abs(offsets).min() > 0.16 and abs(centre[::-1] / size - 1).max() < 0.08
        if self.size is None and (is_resized or is_rotated or abs(offsets).max() > 1):
            raise InputError(
                f"the principal point ({self.cx:g}, {self.cy:g}) suggests another resolution or orientation than "
                f"{width}×{height}; state the calibrated size, as in fx,fy,cx,cy,width,height"
            )
        return lens


def _validate_fov(side: float, focal: float, min_degrees: float = 1) -> None:
    degrees = math.degrees(2 * math.atan(side / 2 / focal))
    if not min_degrees <= degrees <= 140:  # the widest rectilinear lenses cover about 130 degrees
        raise InputError(
            f"a focal length of {focal:g} gives an implausible field of view of {degrees:.3g} degrees; intrinsics "
            "are in pixels, not millimetres (fx = focal length × image width / sensor width)"
        )


@dataclass(frozen=True)
class FieldOfView:
    """The horizontal field of view of the upright image, for a camera with square pixels and a centred lens."""

    degrees: float

    def __post_init__(self) -> None:
        if not FOV_RANGE[0] <= self.degrees <= FOV_RANGE[1]:
            raise InputError(
                f"fov must be from {FOV_RANGE[0]} to {FOV_RANGE[1]} degrees, but got {self.degrees:g}"
            )

    def get_intrinsics(self, height: int, width: int) -> Intrinsics:
        focal = width / 2 / math.tan(math.radians(self.degrees) / 2)
        return Intrinsics.from_focal(focal, height, width)


@dataclass(frozen=True)
class ExifLens:
    """A photo's recorded focal length as a fraction of its diagonal, which rotating and resizing preserve."""

    focal_per_diagonal: float

    @staticmethod
    def read(photo: Any, camera: "Camera | None" = None) -> "Camera":
        """Return `camera`, or else the lens in the EXIF tags of `photo`: a path, a binary stream or a PIL image."""
        name = photo if isinstance(photo, Path) else "the image"
        with nullcontext(photo) if isinstance(photo, Image.Image) else open_image(photo, name) as image:
            if _PANORAMA_XMP.search(image.info.get("xmp") or b""):
                raise InputError(f"{name}: is a panorama (GPano tags), which no pinhole camera describes")
            try:
                return camera or ExifLens(_compute_focal_per_diagonal(image))
            except InputError as error:
                advice = "set fov or intrinsics (pass --fov or --intrinsics to a command)"
                raise InputError(f"{name}: {error}; {advice}") from error

    @staticmethod
    def find(image: Image.Image) -> "Camera | None":
        """Return the lens in the EXIF tags of `image`, or None if they are missing, damaged or do not apply."""
        with suppress(InputError), wrap_read_errors("the image"):
            return ExifLens.read(image)
        return None

    def get_intrinsics(self, height: int, width: int) -> Intrinsics:
        focal = self.focal_per_diagonal * math.hypot(height, width)
        return Intrinsics.from_focal(focal, height, width, "exif")


type Camera = Intrinsics | FieldOfView | ExifLens


def parse_camera(fov: float | None, intrinsics: Any) -> Camera | None:
    """Return the camera defined by `fov` (horizontal degrees) or `intrinsics` (numbers, a matrix or a path)."""
    if fov is not None and intrinsics is not None:
        raise InputError(
            "Expected fov or intrinsics, but got both (pass either --fov or --intrinsics to a command)"
        )
    if intrinsics is not None:
        return intrinsics if isinstance(intrinsics, Intrinsics) else Intrinsics.parse(intrinsics)
    return None if fov is None else FieldOfView(fov)


def _compute_focal_per_diagonal(image: Image.Image) -> float:
    exif = image.getexif()
    tags = {ExifTags.TAGS.get(key): tag for key, tag in {**exif, **exif.get_ifd(ExifTags.IFD.Exif)}.items()}

    def get_number(name: str) -> float:
        value = tags.get(name)  # cameras write 0 or 0/0 for unknown
        return float(value) if isinstance(value, Real) and 0 < float(value) < math.inf else 0.0

    size = sorted(image.size)
    # A program that resizes a photo may leave the camera's size in these tags.
    recorded_size = sorted([int(get_number("ExifImageWidth")), int(get_number("ExifImageHeight"))])
    original = recorded_size if all(recorded_size) else size
    mm_per_unit = _MM_PER_RESOLUTION_UNIT.get(int(get_number("FocalPlaneResolutionUnit")) or 2, math.inf)
    if focal_35mm := get_number("FocalLengthIn35mmFilm"):
        # The tag refers to the whole sensor, of which 16:9 and 1:1 modes are crops. Full-frame and APS-C
        # sensors are 3:2, those of phones are 4:3, and the sizes between them have either shape.
        crop_factor = focal_35mm / (get_number("FocalLength") or math.inf)
        is_3_by_2 = 0.9 < crop_factor < 1.8 or (crop_factor < 3.5 and is_same_aspect(size, (200, 300)))
        aspect = 3 / 2 if is_3_by_2 else 4 / 3
        sensor_diagonal = max(size[0], size[1] / aspect) * math.hypot(1, aspect)
        fraction = focal_35mm / math.hypot(36, 24) * sensor_diagonal / math.hypot(*size)
    elif focal_pixels := get_number("FocalLength") * get_number("FocalPlaneXResolution") / mm_per_unit:
        # Editors rewrite the size and the modification date, but not the sensor's resolution.
        capture_time = tags.get("DateTimeOriginal")
        if original == size and capture_time and tags.get("DateTime", capture_time) != capture_time:
            raise InputError("was edited, so its EXIF focal length may be for another image size")
        fraction = focal_pixels / math.hypot(*original)
    else:
        raise InputError("has no EXIF focal length that can be converted to pixels")
    if not is_same_aspect(original, size) or size[1] > 2.5 * size[0]:
        raise InputError("was cropped or is a panorama, so its EXIF focal length does not apply")
    # Apple includes the zoom in the 35 mm equivalent. Other makers differ.
    if get_number("DigitalZoomRatio") > 1.02 and not (focal_35mm and tags.get("Make") == "Apple"):
        raise InputError("was zoomed digitally, which its EXIF focal length may not include")
    if not 1 <= math.degrees(2 * math.atan(0.5 / fraction)) <= 140:
        raise InputError("has an EXIF focal length that is implausible, or that of a fisheye lens")
    return fraction


def unproject_depth(depth: np.ndarray, mask: np.ndarray, camera: Camera) -> np.ndarray:
    """Return the pixels where `mask` is true as points [N, 3], with x to the right, y down and z forward."""
    rows, columns = np.nonzero(mask)
    x, y = camera.get_intrinsics(*depth.shape).compute_rays(columns, rows)
    z = depth[mask]
    return np.stack([x * z, y * z, z], axis=1)
