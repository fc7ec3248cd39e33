"""`sigmadepth calibrate`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from sigmadepth.cli.options import (
    MODEL_SECTION,
    CameraIntrinsics,
    Data,
    DepthScale,
    Device,
    Fov,
    LayoutName,
    MaxDepth,
    PrecisionName,
    apply_device,
)
from sigmadepth.cli.terminal import print_escaped
from sigmadepth.common.progress import is_main_process


def calibrate(
    members: Annotated[
        list[str],
        typer.Argument(
            metavar="MEMBER...",
            help="A run, a depth checkpoint (Hub id or directory), or NAME=DIRECTORY of predictions.",
        ),
    ],
    data: Data,
    out: Annotated[Path, typer.Option(metavar="RUN", help="The run directory to write.")],
    output: Annotated[
        list[str] | None,
        typer.Option(
            metavar="[NAME=]KIND",
            help="What a member predicts: metres, relative or inverse. Without a name, it applies to the "
            "checkpoints whose config does not say.",
            rich_help_panel=MODEL_SECTION,
        ),
    ] = None,
    depth_scale: DepthScale = None,
    layout: LayoutName = None,
    max_depth: MaxDepth = None,
    fov: Fov = None,
    intrinsics: CameraIntrinsics = None,
    device: Device = None,
    precision: PrecisionName = None,
) -> None:
    """Fuse and calibrate depth models on measured frames, without training any of them."""
    from sigmadepth.common.settings import Runtime
    from sigmadepth.data.pairs import load_pairs

    apply_device(device)
    pairs = load_pairs(
        data, depth_scale=depth_scale, layout=layout, max_depth=max_depth, fov=fov, intrinsics=intrinsics
    )
    outputs: dict[str, Any] = dict(argument.rpartition("=")[::2] for argument in output or [])

    from sigmadepth.train import calibration  # slow to import, so validate the input first

    calibration.calibrate(members, pairs, out, output=outputs, runtime=Runtime(precision=precision or "auto"))
    if is_main_process():
        print_escaped(f"Wrote {out}")
