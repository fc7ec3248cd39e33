"""Load pairs of image and depth from a list or a directory, and read their pixels."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple, Self, overload

import numpy as np

from sigmadepth.common.errors import InputError
from sigmadepth.data.cameras.intrinsics import Camera, FieldOfView, Intrinsics, parse_camera
from sigmadepth.data.cameras.sources import CameraSource
from sigmadepth.data.depth.units import Encoding, convert_to_metres, validate_depth_scale
from sigmadepth.data.discovery.directories import detect_encoding, read_directory
from sigmadepth.data.discovery.layouts import Layout, get_layout
from sigmadepth.data.discovery.listing import Listing, PairRow, raise_problems
from sigmadepth.data.discovery.lists import read_list
from sigmadepth.data.discovery.nyu_mat import read_nyu_mat
from sigmadepth.data.discovery.scenes import assign_scenes
from sigmadepth.data.formats.arrays import convert_to_array
from sigmadepth.data.formats.depth import read_stored_depth, select_depth_channel
from sigmadepth.data.formats.images import read_image, read_stored_image
from sigmadepth.data.formats.orientation import apply_orientation
from sigmadepth.data.resize import is_same_aspect, resize_depth

# A list and an option may round the same field of view differently.
_FOV_TOLERANCE_DEGREES = 0.051


@dataclass(frozen=True, slots=True)
class Pair:
    """The files of an image and its depth, and what is needed to read them."""

    rgb: Path
    depth: Path
    name: str  # the image as the list or directory names it, for messages
    category: str | None
    scene: str
    encoding: Encoding = field(default_factory=Encoding)
    split: str | None = None
    origin: str | None = None  # the list and row that the pair came from
    depth_orientation: str | None = None  # "upright" or "stored", for an image with an EXIF rotation
    frame: int | None = None  # the index in a file that holds many images
    arrays: tuple[Any, np.ndarray] | None = None  # an image and a depth in memory, whose paths are only names
    # `read_pair_camera` derives the pair's camera from these fields.
    fov: float | None = None  # the row's horizontal field of view, in degrees
    camera: Camera | None = None  # the option `fov` or `intrinsics`
    camera_sources: tuple[CameraSource, ...] = ()  # those of the layout
    listed_focal: float | None = None  # the third column of a BTS list, in pixels


class DecodedPair(NamedTuple):
    """A pair's pixels, with the depth at its stored resolution."""

    image: np.ndarray
    depth: np.ndarray
    sky_count: int  # the number of pixels masked as sky, as a far plane or by `max_depth`


@dataclass(eq=False, repr=False)
class PairList(Sequence[Pair]):
    """Pair in the order of their list. Each `Pair` is built on demand, so that long lists stay small."""

    _listing: Listing
    _layout: Layout
    scenes: list[str]
    scene_source: str
    location: dict[str, Any] | None  # the arguments with which `load_pairs` finds these pairs again
    _camera: Camera | None = None

    def __post_init__(self) -> None:
        self.source = self._listing.source
        self.rows = self._listing.rows
        self.notes = self._listing.notes
        self.protocol = self._layout.protocol
        search = re.compile(self._layout.category or "^(?!)").search
        self.categories = [row.category or ((m := search(row.rgb)) and m[1]) for row in self._listing.rows]

    def __len__(self) -> int:
        return len(self.scenes)

    @overload
    def __getitem__(self, index: int) -> Pair: ...
    @overload
    def __getitem__(self, index: slice) -> Self: ...
    def __getitem__(self, index: int | slice) -> Pair | Self:
        if isinstance(index, slice):
            return self.subset(range(len(self))[index])
        row = self._listing.rows[index]
        encoding = self._layout.encoding
        return Pair(
            rgb=self._listing.path(row.rgb),
            depth=self._listing.path(row.depth),
            name=row.rgb if row.frame is None else f"{row.rgb}, frame {row.frame + 1}",
            category=self.categories[index],
            scene=self.scenes[index],
            encoding=replace(encoding, stated_scale=row.depth_scale or encoding.stated_scale),
            split=row.split,
            origin=f"{self.source}, row {row.line}" if row.line else None,
            depth_orientation=row.depth_orientation,
            frame=row.frame,
            arrays=row.arrays,
            fov=row.fov,
            camera=self._camera,
            camera_sources=self._layout.cameras,
            listed_focal=row.listed_focal,
        )

    def subset(self, indices: Iterable[int]) -> Self:
        """Return the pairs at `indices`. They keep the scenes that they have in the whole list."""
        selected = [int(index) for index in indices]
        listing = replace(self._listing, rows=[self._listing.rows[index] for index in selected])
        return replace(self, _listing=listing, scenes=[self.scenes[index] for index in selected])


def load_pairs(
    source: str | Path,
    *,
    depth_scale: float | None = None,
    layout: str | None = None,
    max_depth: float | None = None,
    fov: float | None = None,
    intrinsics: Any = None,
) -> PairList:
    """Find the pairs without decoding any image, and raise `InputError` for an invalid row or file name.

    Args:
        source: A list of pairs, or a directory.
        depth_scale: The stored value of one metre, such as 1000 for millimetres.
        layout: A key of `LAYOUTS`. By default, the layout is detected.
        max_depth: Depth of at least this many metres is masked.
        fov: The horizontal field of view of the upright images, in degrees.
        intrinsics: Instead of `fov`: (fx, fy, cx, cy[, width, height]), a matrix or a calibration file.
    """
    pairs, problems = scan_pairs(
        source, depth_scale=depth_scale, layout=layout, max_depth=max_depth, fov=fov, intrinsics=intrinsics
    )
    raise_problems(problems)
    splits = {row.split for row in pairs._listing.rows if row.split}
    if len(splits) > 1 and any(split.startswith("train") for split in splits):
        names = ", ".join(sorted(splits))
        raise InputError(f"{source}: holds several splits ({names}); give the directory or the list of one")
    return pairs


def wrap_arrays(
    images: Sequence,
    depths: Sequence,
    scenes: Sequence | None = None,
    *,
    fov: float | Sequence[float | None] | None = None,
    intrinsics: Any = None,
    depth_scale: float | None = None,
) -> PairList:
    """Return `images` and their `depths`, which are arrays or tensors, as pairs that read no file.

    The options are those of `load_pairs`. `fov` may also have a value, or None, for each image. Without
    `depth_scale`, `depths` must be floats in metres.
    """
    if {len(depths), len(images if scenes is None else scenes)} != {len(images)} or not len(images):
        raise InputError(f"There are {len(images)} images, so there must be as many depth maps and scenes")
    fovs = np.full(len(images), fov, object) if np.ndim(fov) == 0 else np.asarray(fov, object)  # type: ignore[arg-type]
    if fovs.shape != (len(images),):
        raise InputError(f"There are {len(images)} images, but {fovs.size} values of fov")
    camera = parse_camera(next((value for value in fovs if value is not None), None), intrinsics)
    listing = Listing(Path("the frames"), [Path()])
    for index, (image, depth) in enumerate(zip(images, depths, strict=True)):
        depth = convert_to_array(depth)
        if depth.dtype.kind != "f" and depth_scale is None:
            raise InputError(
                f"Depth map {index} holds {depth.dtype}, and must hold floats in metres; for another unit, "
                "set depth_scale, such as 1000 for millimetres"
            )
        scene = None if scenes is None else f"scene {scenes[index]}"
        degrees = None if fovs[index] is None else FieldOfView(float(fovs[index])).degrees
        listing.rows.append(
            PairRow(f"image {index}", f"depth {index}", scene=scene, arrays=(image, depth), fov=degrees)
        )
    return PairList(
        listing,
        Layout(encoding=Encoding(None if depth_scale is None else float(validate_depth_scale(depth_scale)))),
        *assign_scenes(listing, Layout()),
        location=None,
        _camera=camera if isinstance(camera, Intrinsics) else None,
    )


def scan_pairs(
    source: str | Path,
    *,
    depth_scale: float | None = None,
    layout: str | None = None,
    max_depth: float | None = None,
    fov: float | None = None,
    intrinsics: Any = None,
) -> tuple[PairList, list[str]]:
    """Return the valid pairs and the error messages, where `load_pairs` would raise."""
    source = Path(source).expanduser()
    spec = get_layout(layout)
    if max_depth is not None and not max_depth > 0:
        raise InputError(f"max_depth (--max-depth) must be above 0 metres, but got {max_depth:g}")
    camera = parse_camera(fov, intrinsics)
    stated_scale = None if depth_scale is None else float(validate_depth_scale(depth_scale))
    if source.is_dir():
        listing = read_directory(source, spec)
    elif not source.is_file():
        raise InputError(f"{source}: no such list or directory")
    elif source.suffix.lower() != ".mat":
        listing = read_list(source, spec)
    elif layout:
        listing = read_nyu_mat(source, spec.mat_split)
    else:
        raise InputError(f"{source}: set layout (--layout) to nyu-mat-train, nyu-mat-test or nyu-mat")
    encoding = spec.encoding if layout or depth_scale or not source.is_dir() else detect_encoding(listing)
    spec = replace(spec, encoding=replace(encoding, stated_scale=stated_scale, max_depth=max_depth))
    if spec.lidar and not all(row.depth.endswith(".bin") for row in listing.rows):
        raise InputError(f"{source}: layout '{layout}' expects a Monodepth2 list of `directory frame l` rows")
    if not listing.rows and not listing.problems:
        raise InputError("; ".join([f"{source}: has no pairs", *listing.notes]))
    for row in listing.rows:
        if depth_scale and row.depth_scale not in (None, depth_scale):
            conflict = f"its depth_scale is {row.depth_scale:g}, but the option is {depth_scale:g}"
            raise InputError(f"{source}, row {row.line}: {conflict}; remove one of them")
        if fov and row.fov and abs(row.fov - fov) > _FOV_TOLERANCE_DEGREES:
            conflict = f"its fov is {row.fov:g}, but the option fov is {fov:g}"
            raise InputError(f"{source}, row {row.line}: {conflict}; remove one of them")
    scenes, scene_source = assign_scenes(listing, spec)
    options = {"depth_scale": depth_scale, "layout": layout, "max_depth": max_depth}
    location: dict[str, Any] = {"source": str(source.absolute()), **options}
    # Exports are identified by a hash of the location, so it has these keys only if they are set.
    if isinstance(camera, Intrinsics):
        location["intrinsics"] = camera.to_dict()
    elif fov is not None:
        location["fov"] = float(fov)
    return PairList(listing, spec, scenes, scene_source, location, camera), listing.problems


def read_pair(pair: Pair, *, keep_alpha: bool = False) -> tuple[np.ndarray, np.ndarray]:
    """Read the image as `read_image` does, and its depth: float32 [H, W] in metres, and 0 where invalid."""
    image, depth, _ = read_unresized(pair, keep_alpha=keep_alpha)
    return image, resize_depth(depth, image.shape[:2])


def read_unresized(pair: Pair, *, keep_alpha: bool = False) -> DecodedPair:
    """Read `pair` as `read_pair` does, but keep the depth's stored resolution and count the masked pixels."""
    try:
        if pair.arrays is None:
            stored_image, orientation = read_stored_image(pair.rgb, pair.frame, keep_alpha=keep_alpha)
            depth_frame = pair.frame if pair.depth == pair.rgb else None  # a video has a depth file per frame
            stored_depth, depth_orientation = read_stored_depth(pair.depth, depth_frame)
        else:
            stored_image = read_image(pair.arrays[0], keep_alpha=keep_alpha)
            stored_depth = select_depth_channel(pair.depth, pair.arrays[1])
            orientation = depth_orientation = 1
        image = apply_orientation(stored_image, orientation)
        depth, sky_count = convert_to_metres(pair.depth, stored_depth, pair.encoding)
        if orientation != 1 and depth_orientation == 1 and _is_unrotated(pair, stored_image, image, depth):
            depth = apply_orientation(depth, orientation)
        if not is_same_aspect(image.shape, depth.shape):
            raise InputError(
                f"{pair.depth}: is {depth.shape[1]}×{depth.shape[0]}, another aspect ratio than the "
                f"{image.shape[1]}×{image.shape[0]} of {pair.rgb.name}, so their pixels are not aligned"
            )
    except InputError as error:
        if pair.origin is None:
            raise
        raise InputError(f"{pair.origin}: {error}") from error
    return DecodedPair(image, depth, sky_count)


def _is_unrotated(pair: Pair, stored: np.ndarray, upright: np.ndarray, depth: np.ndarray) -> bool:
    """Return whether the depth is aligned with the image's pixels before their EXIF rotation."""
    if pair.depth_orientation is not None:
        return pair.depth_orientation == "stored"
    if is_same_aspect(stored.shape, depth.shape) and is_same_aspect(upright.shape, depth.shape):
        raise InputError(
            f"{pair.rgb}: its EXIF orientation rotates or mirrors it, and {pair.depth.name} matches both orientations; "
            "in a list, add a depth_orientation column with 'upright' (as the photo is shown) or 'stored'"
        )
    return is_same_aspect(stored.shape, depth.shape)
