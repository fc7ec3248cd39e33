"""Options that several commands share."""

from pathlib import Path
from typing import Annotated, Literal

import typer

# The titles of the help's sections.
DATA_SECTION = "Data format"
CAMERA_SECTION = "Camera"
MODEL_SECTION = "Model"
OUTPUT_SECTION = "Output files"
_PREDICTIONS_SECTION = "Directory of predictions"

Data = Annotated[
    Path,
    typer.Option(
        "--data", metavar="LIST_OR_DIRECTORY", help="Pairs of image and depth: a list, or a directory."
    ),
]
DepthScale = Annotated[
    float | None,
    typer.Option(
        "--depth-scale",
        metavar="UNITS_PER_METRE",
        help="Stored value of one metre, such as 1000 for millimetres. Integer depth needs this, "
        "a layout, or a depth_scale column.",
        rich_help_panel=DATA_SECTION,
    ),
]
MaxDepth = Annotated[
    float | None,
    typer.Option(
        "--max-depth",
        metavar="METRES",
        help="Ignore measured depth at or beyond this distance. Sky and far planes are masked "
        "even without this option; pass inf to keep them.",
        rich_help_panel=DATA_SECTION,
    ),
]
LayoutName = Annotated[
    str | None,
    typer.Option(
        "--layout",
        metavar="NAME",
        help="A known data set or export, which sets file names, units and evaluation protocol: cil, nyu, "
        "nyu-densedepth, nyu-h5, nyu-mat, nyu-mat-train, nyu-mat-test, kitti, kitti-selfsup, kitti-eigen, "
        "vkitti, sunrgbd, tum, diode, diode-outdoor, scannet, arkitscenes, arkitscenes-highres, hypersim, "
        "middlebury, realsense, ros, azure-kinect, zed, polycam, stray-scanner or milliseconds.",
        rich_help_panel=DATA_SECTION,
    ),
]
Fov = Annotated[
    float | None,
    typer.Option(
        "--fov",
        metavar="DEGREES",
        help="The images' horizontal field of view. By default, it comes from a fov column, the layout, "
        "the export's calibration file or EXIF.",
        rich_help_panel=CAMERA_SECTION,
    ),
]
CameraIntrinsics = Annotated[
    str | None,
    typer.Option(
        "--intrinsics",
        metavar="FX,FY,CX,CY",
        help="Instead of --fov: the images' camera in pixels, or its calibration file.",
        rich_help_panel=CAMERA_SECTION,
    ),
]
JsonFile = Annotated[
    Path | None,
    typer.Option(
        "--json",
        metavar="FILE",
        help="Also write the results to this file as JSON.",
        rich_help_panel=OUTPUT_SECTION,
    ),
]
Model = Annotated[
    str | None,
    typer.Option(
        "--model",
        metavar="RUN_OR_CHECKPOINT",
        help="A run or a depth checkpoint, as a directory or a Hub id. "
        "Without one, Intel/dpt-large gives relative depth, not metres.",
        rich_help_panel=MODEL_SECTION,
    ),
]
OutputKind = Annotated[
    Literal["metres", "relative", "inverse"] | None,
    typer.Option(
        "--output",
        help="What a checkpoint predicts, if its config does not say.",
        rich_help_panel=MODEL_SECTION,
    ),
]
MemberDirectories = Annotated[
    list[str] | None,
    typer.Option(
        "--member",
        metavar="NAME=DIRECTORY",
        help="The predictions of a member that the run was calibrated with; repeatable.",
        rich_help_panel=MODEL_SECTION,
    ),
]
Device = Annotated[
    str | None,
    typer.Option(
        "--device",
        metavar="NAME",
        help="Such as cpu, cuda or cuda:1. The default is a GPU if there is one.",
        rich_help_panel=MODEL_SECTION,
    ),
]
PrecisionName = Annotated[
    Literal["auto", "float32", "bfloat16", "int8"] | None,
    typer.Option(
        "--precision",
        help="int8 is faster on a CPU, and slightly less accurate.",
        show_default=False,
        rich_help_panel=MODEL_SECTION,
    ),
]
Distilled = Annotated[
    bool,
    typer.Option("--distilled", help="Use the run's single distilled model.", rich_help_panel=MODEL_SECTION),
]
PredictionScale = Annotated[
    float | None,
    typer.Option(
        metavar="UNITS_PER_METRE",
        help="For a directory of predictions that are not floats in metres.",
        rich_help_panel=_PREDICTIONS_SECTION,
    ),
]
Align = Annotated[
    Literal["median", "inverse"] | None,
    typer.Option(
        help="For a directory of predictions with no unit: fit each to its truth by the median (depth up to "
        "a scale) or by least squares (inverse depth up to a scale and a shift).",
        rich_help_panel=_PREDICTIONS_SECTION,
    ),
]


def apply_device(device: str | None) -> None:
    """Train and evaluate on the value of `--device`."""
    if device is not None:
        from sigmadepth.common.processes import select_device

        select_device(device)


def parse_member_directories(members: list[str] | None) -> dict[str, str]:
    """Parse the NAME=DIRECTORY values of `--member`."""
    directories = dict(member.partition("=")[::2] for member in members or [])
    if len(directories) < len(members or []) or not all(directories.values()):
        raise typer.BadParameter("expected NAME=DIRECTORY, with a unique NAME", param_hint="--member")
    return directories
