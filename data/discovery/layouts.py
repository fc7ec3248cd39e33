"""Declare how cameras and public data sets name and store their files. To add one, add an entry to `LAYOUTS`."""

import re
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from sigmadepth.common.errors import InputError
from sigmadepth.data.cameras.intrinsics import Intrinsics
from sigmadepth.data.cameras.sources import CalibrationFile, CameraSource, ListedFocal, PublishedCamera
from sigmadepth.data.depth.units import Encoding
from sigmadepth.data.protocol import Protocol


class Streams(NamedTuple):
    """Patterns for a lower-case path. The last match is replaced by its groups, which leaves a frame's name."""

    color: str
    depth: str  # registered to `color`


@dataclass(frozen=True)
class Layout:
    """The conventions of an export or a data set. Its patterns are regular expressions."""

    encoding: Encoding = field(default_factory=Encoding)
    protocol: Protocol = field(default_factory=Protocol)
    roots: tuple[str, ...] = ()  # directories beside a list that its paths may start from
    streams: tuple[Streams, ...] | None = ()  # in order of preference; () pairs by name, and None detects
    max_seconds_apart: float | None = None  # as in `match_frames`
    clock_rate: float | None = None  # as in `match_frames`
    signature: tuple[str, str] | None = None  # the depth directory and a sibling, which identify the unit
    scene: str | None = None  # a pattern for the image's path, whose first group is the scene
    category: str | None = None  # the same for the category
    category_file: str | None = None  # a file that holds the category, relative to the image's directory
    mat_split: str | None = None  # the variable of NYU's splits.mat that lists the frames
    lidar: bool = False  # the depth of a Monodepth2 list is KITTI's raw scans, not its annotated maps
    cameras: tuple[CameraSource, ...] = ()  # in order of preference


# Reprojected streams, and RealSense's raw depth topic. They pair only as a layout declares, never by name.
RESERVED_STREAMS = re.compile(
    r"transformed.?(colou?r|depth)|(depth|colou?r|rgb).(aligned.|registered.)?to[ _-]|depth.image_rect_raw"
)
# The streams that are neither the image nor its depth. Stereo depth belongs to the left image.
AUXILIARY_STREAMS = re.compile(
    r"(?<![a-z])(conf(idence)?|disp(arity)?|right|(label|mask|normal|instance|semantic)s?|seg(mentation)?|sigma"
    r"|flow|ir|infra(red)?|thermal|amplitude|intensity|ultra.?wide|fisheye|velodyne)(?![a-z])"
)
_COLOR = r"(rgb|colou?r|(?<!depth.)image)"
_REALSENSE = (
    Streams(_COLOR, r"(?:aligned.?depth|depth.?aligned(?!.?depth))(?:.?to.?(?:colou?r|rgb))?"),
    Streams(r"(?:aligned.?(?:colou?r|rgb)|(?:colou?r|rgb).?aligned)(?:.?to.?depth)?", "(depth)"),
)
_ROS_DEPTH = r"depth.?registered|registered.?depth|depth.to.(?:rgb|colou?r)"
_ROS = (
    Streams(r"rgb.image_rect_color", _ROS_DEPTH),
    Streams(_COLOR, _ROS_DEPTH),
    Streams(r"left.image_rect_color", _ROS_DEPTH),
    Streams(r"(?:rgb|colou?r).to.depth", "(depth)"),
)
_AZURE_KINECT = (Streams(_COLOR, "transformed.?depth"), Streams("transformed.?colou?r", "(depth)"))
_VIDEO = r"(?=\.(?:mp4|m4v|mov|mkv|webm|avi|mts|mpe?g)$)"
_STRAY_SCANNER = (Streams(_VIDEO, "(depth)"), Streams(rf"(?<![^/\n])[^/\n]+{_VIDEO}", "(depth/)"))
# The colour camera in the camera_params.m of NYU's toolbox. Its Eigen crop is in use at two sizes.
_NYU_INTRINSICS = Intrinsics(518.8579, 519.4696, 325.5824, 253.7362, (480, 640))
_NYU_CAMERAS = (
    ListedFocal(((480, 640),)),
    PublishedCamera(_NYU_INTRINSICS),
    PublishedCamera(_NYU_INTRINSICS.crop_to_region(45, 41, 426, 560)),
    PublishedCamera(_NYU_INTRINSICS.crop_to_region(44, 40, 427, 561)),
)
_TUM_CAMERAS = (
    PublishedCamera(Intrinsics(517.3, 516.5, 318.6, 255.3, (480, 640)), r"freiburg1[^/]*/rgb/[^/]+$"),
    PublishedCamera(Intrinsics(520.9, 521.0, 325.1, 249.7, (480, 640)), r"freiburg2[^/]*/rgb/[^/]+$"),
    PublishedCamera(Intrinsics(535.4, 539.2, 320.1, 247.6, (480, 640)), r"freiburg3[^/]*/rgb/[^/]+$"),
)
_KITTI_CROP_SIZE = (352, 1216)
_KITTI_SIZES = ((375, 1242), (370, 1224), (374, 1238), (370, 1226), (376, 1241), _KITTI_CROP_SIZE)
_KITTI_FILES = (  # the two colour cameras are rectified to the same intrinsics
    CalibrationFile(r"/[^/]+_sync/image_0[23]/data/[^/]+$", "/calib_cam_to_cam.txt"),
    CalibrationFile(r"/image/([^/]+_sync_image_[^/]+)\.png$", r"/intrinsics/\1.txt", _KITTI_CROP_SIZE),
)
_SCANNET_FILES = (
    CalibrationFile(r"/color/[^/]+$", "/intrinsic/intrinsic_color.txt"),
    CalibrationFile(r"/color/[^/]+$", "/intrinsic/intrinsic_depth.txt"),  # for images resized to the depth
    CalibrationFile(r"/[^/]+\.color\.jpg$", "/_info.txt"),
)
_ARKITSCENES_FILES = (
    CalibrationFile(r"/((?:\w+_)?wide)/([^/]+)\.png$", r"/\1_intrinsics/\2.pincam", has_rounded_time=True),
)
_OPEN3D_FILES = (  # from its RealSense recorder, and from its reader of recordings
    CalibrationFile(r"/color/[^/]+$", "/camera_intrinsic.json"),
    CalibrationFile(r"/color/[^/]+$", "/intrinsic.json"),
)
_REALSENSE_FILES = (*_OPEN3D_FILES, CalibrationFile(r"_Color\.png$", "_Color_metadata.csv"))
_POLYCAM_FILES = (CalibrationFile(r"(/keyframes/(?:corrected_)?)images/([^/]+)\.jpg$", r"\1cameras/\2.json"),)
_STRAY_SCANNER_FILES = (CalibrationFile(r"/rgb\.mp4$", "/camera_matrix.csv"),)
# The names of these files identify their export, so they are also read without a layout.
_DETECTED_FILES = (
    _KITTI_FILES
    + _SCANNET_FILES
    + _ARKITSCENES_FILES
    + _REALSENSE_FILES
    + _POLYCAM_FILES
    + _STRAY_SCANNER_FILES
)
_MILLIMETRES = Encoding(integer_scale=1000)
_METRES = Encoding(float_scale=1)
_NYU_ROOM = r"([a-z_]+_\d{4})[a-z]?(?:_out)?/[^/]+$"
_NYU = Layout(
    _MILLIMETRES,
    Protocol(0.001, 10, crop=(45 / 480, 471 / 480, 41 / 640, 601 / 640), cropped_size=(426, 560)),
    roots=("sync", "official_splits/test", "official_splits/train"),
    scene=_NYU_ROOM,
    category=r"(?:^|/)(?!official/|rgb/|test/|train/|val/)([a-z_]+?)(?:_\d{4}[a-z]?(?:_out)?)?/[^/]+$",
    cameras=_NYU_CAMERAS,
)
_KITTI_DRIVE = r"(\d{4}_\d\d_\d\d_drive_\d{4})_sync"
_KITTI = Layout(
    Encoding(integer_scale=256),
    Protocol(0.001, 80, crop=(0.40810811, 0.99189189, 0.03594771, 0.96405229)),
    roots=("raw", "input", "train", "val", *(f"data_depth_annotated/{end}" for end in ("", "train", "val"))),
    streams=(
        Streams(f"^.*{_KITTI_DRIVE}(/image_0[23]/)data/", f"^.*{_KITTI_DRIVE}/proj_depth/groundtruth(/)"),
        Streams(r"_sync_image(?=_\d+_image_0)", r"_sync_groundtruth_depth"),  # val_selection_cropped
    ),
    max_seconds_apart=0,
    scene=_KITTI_DRIVE,
    cameras=(*_KITTI_FILES, ListedFocal(_KITTI_SIZES)),
)
_KITTI_SCALED = replace(_KITTI.protocol, median_scaling=True)
_DIODE = Layout(
    _METRES,
    Protocol(0.001, 10),
    scene=r"(scene_\d+)/",
    cameras=(PublishedCamera(Intrinsics(886.81, 927.06, 512, 384, (768, 1024))),),
)
_TUM = Streams(r"rgb(?=/[\d.]+png$)", r"depth(?=/[\d.]+png$)")
_HYPERSIM = Streams(r"final_preview(/frame\.\d+)\.tonemap", r"geometry_hdf5(/frame\.\d+)\.depth_meters")
_POLYCAM = Streams("(images/)", "(depth/)")
_LOWRES = Streams("lowres_wide", "lowres_depth")
_ARKITSCENES = Layout(
    _MILLIMETRES, max_seconds_apart=0.002, scene=r"(\d+)_[\d.]+png$", cameras=_ARKITSCENES_FILES
)

LAYOUTS = {
    "cil": Layout(roots=("train", "test", "train/train", "test/test")),
    "nyu": _NYU,
    "nyu-densedepth": replace(_NYU, encoding=Encoding(integer_scale=1000, byte_scale=25.5)),
    "nyu-h5": _NYU,
    "nyu-mat": _NYU,
    "nyu-mat-train": replace(_NYU, mat_split="trainNdxs"),
    "nyu-mat-test": replace(_NYU, mat_split="testNdxs"),
    "kitti": _KITTI,
    "kitti-selfsup": replace(_KITTI, protocol=replace(_KITTI_SCALED, masks_target=False)),
    "kitti-eigen": replace(_KITTI, encoding=_METRES, protocol=_KITTI_SCALED, lidar=True),
    "vkitti": Layout(
        Encoding(integer_scale=100),
        Protocol(0.001, 80),
        scene=r"(Scene\d\d)/",
        cameras=(PublishedCamera(Intrinsics(725.0087, 725.0087, 620.5, 187, (375, 1242))),),
    ),
    "sunrgbd": Layout(
        Encoding(integer_scale=1000, rotate_bits=3),
        Protocol(0.001, 8),
        streams=(Streams(r"(/)image/[^/]+(?=\.\w+$)", r"(/)depth/[^/]+(?=\.png$)"),),
        # The frames cut from one SUN3D video are directories in a directory of their own.
        scene=r"sun3ddata/([^/]+/[^/]+)/",
        category_file="../scene.txt",
        cameras=(CalibrationFile(r"/image/[^/]+$", "/intrinsics.txt"),),
    ),
    "tum": Layout(
        Encoding(integer_scale=5000), streams=(_TUM,), max_seconds_apart=0.02, cameras=_TUM_CAMERAS
    ),
    "diode": _DIODE,
    "diode-outdoor": replace(_DIODE, protocol=Protocol(0.001, 80)),
    "scannet": Layout(_MILLIMETRES, Protocol(0.001, 10), scene=r"(scene\d{4})_\d\d/", cameras=_SCANNET_FILES),
    "arkitscenes": replace(_ARKITSCENES, streams=(_LOWRES,), signature=(_LOWRES.depth, _LOWRES.color)),
    "arkitscenes-highres": replace(_ARKITSCENES, streams=(Streams("(/)wide(/)", "(/)highres_depth(/)"),)),
    "hypersim": Layout(_METRES, streams=(_HYPERSIM,), max_seconds_apart=0, scene=r"(ai_\d{3}_\d{3})/"),
    "middlebury": Layout(
        Encoding(disparity=True),
        streams=(Streams(r"im0(?=\.png)", r"disp0(?:gt)?"),),
        cameras=(CalibrationFile(r"/im0\.png$", "/calib.txt"),),
    ),
    # The unit depends on the model and its settings.
    "realsense": Layout(streams=_REALSENSE, cameras=_REALSENSE_FILES),
    "ros": Layout(_MILLIMETRES, streams=_ROS + _REALSENSE),
    "azure-kinect": Layout(_MILLIMETRES, streams=_AZURE_KINECT, signature=("transformed_depth", "color")),
    "zed": Layout(streams=(Streams("left", "(depth)(?:_mm)?"),)),  # the unit is a setting
    "polycam": Layout(
        _MILLIMETRES, streams=(_POLYCAM,), signature=("keyframes/depth", "images"), cameras=_POLYCAM_FILES
    ),
    "stray-scanner": Layout(
        _MILLIMETRES,
        streams=_STRAY_SCANNER,
        signature=("depth", "odometry.csv"),
        cameras=_STRAY_SCANNER_FILES,
    ),
    "milliseconds": Layout(streams=None, clock_rate=1000, cameras=_DETECTED_FILES),
}
# The first exports take precedence over files that pair by name, which are their unregistered streams.
DETECTED_BEFORE_NAMES = ("ros", "realsense", "azure-kinect", "arkitscenes", "hypersim")
DETECTED_AFTER_NAMES = ("zed", "stray-scanner")


def get_layout(name: str | None) -> Layout:
    """Return the layout called `name`, or for None the default, which detects exports."""
    if name is not None and name.lower() not in LAYOUTS:
        raise InputError(f"there is no layout '{name}'; choose from {', '.join(LAYOUTS)}")
    return LAYOUTS[name.lower()] if name else Layout(streams=None, cameras=_DETECTED_FILES)
