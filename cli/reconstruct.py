"""`sigmadepth reconstruct`."""

from contextlib import ExitStack
from pathlib import Path
from typing import Annotated, Literal

import typer

from sigmadepth.cli.options import (
    CAMERA_SECTION,
    OUTPUT_SECTION,
    Device,
    Distilled,
    Model,
    OutputKind,
    PrecisionName,
)
from sigmadepth.cli.predict import load_predictor
from sigmadepth.cli.terminal import print_escaped
from sigmadepth.common.errors import InputError

_POSES_SECTION = "Poses and scale"


def reconstruct(
    frames: Annotated[
        Path, typer.Argument(metavar="VIDEO_OR_DIRECTORY", help="A walk through one scene, from one camera.")
    ],
    out: Annotated[Path, typer.Option(metavar="DIR", help="The directory for the results.")],
    every: Annotated[int, typer.Option(metavar="N", help="Take every Nth frame.")] = 1,
    max_side: Annotated[
        int, typer.Option(metavar="PIXELS", help="The long side at which frames are tracked and fused.")
    ] = 640,
    model: Model = None,
    output: OutputKind = None,
    distilled: Distilled = False,
    device: Device = None,
    precision: PrecisionName = None,
    fov: Annotated[
        float | None,
        typer.Option(
            metavar="DEGREES",
            help="The horizontal field of view. By default, it comes from the poses' file or EXIF, or is estimated.",
            rich_help_panel=CAMERA_SECTION,
        ),
    ] = None,
    intrinsics: Annotated[
        str | None,
        typer.Option(
            metavar="FX,FY,CX,CY",
            help="Instead of --fov: the camera in pixels, or its calibration file.",
            rich_help_panel=CAMERA_SECTION,
        ),
    ] = None,
    poses: Annotated[
        Path | None,
        typer.Option(
            metavar="PATH",
            help="A TUM trajectory, Stray Scanner's odometry.csv, ARKitScenes' .traj, a COLMAP model, "
            "transforms.json, or 4×4 matrices in one file or a directory. Without it, pycolmap estimates them.",
            rich_help_panel=_POSES_SECTION,
        ),
    ] = None,
    metric_poses: Annotated[
        bool | None,
        typer.Option(
            help="Whether the poses are in metres. By default they are, except from COLMAP and nerfstudio.",
            show_default=False,
            rich_help_panel=_POSES_SECTION,
        ),
    ] = None,
    pose_convention: Annotated[
        Literal["opencv", "opengl", "opencv-inverse", "opengl-inverse"] | None,
        typer.Option(
            metavar="NAME",
            help="The poses' axes, if not those of their format: opencv (y down) or opengl (y up). "
            "Append -inverse for world to camera.",
            rich_help_panel=_POSES_SECTION,
        ),
    ] = None,
    points: Annotated[
        list[str] | None,
        typer.Option(
            metavar="FRAME=FILE",
            help="Measured distances that set the scale: a frame's index or file name, and a CSV of x, y and "
            "metres; repeatable.",
            rich_help_panel=_POSES_SECTION,
        ),
    ] = None,
    interval: Annotated[
        float | None,
        typer.Option(
            metavar="PROBABILITY",
            help="Also write both ends of this interval.",
            rich_help_panel=OUTPUT_SECTION,
        ),
    ] = None,
    voxel: Annotated[
        float | None,
        typer.Option(
            metavar="METRES",
            help="The mesh's resolution. The default is a hundredth of the median depth.",
            rich_help_panel=OUTPUT_SECTION,
        ),
    ] = None,
    depth_maps: Annotated[
        bool, typer.Option(help="Write each frame's depth and sigma.", rich_help_panel=OUTPUT_SECTION)
    ] = True,
    colmap: Annotated[
        bool,
        typer.Option(
            help="Write the keyframes as a COLMAP model, for Gaussian splatting.",
            rich_help_panel=OUTPUT_SECTION,
        ),
    ] = True,
) -> None:
    """Steady depth and one 3D model from a video."""
    from sigmadepth.common.files import wrap_write_errors
    from sigmadepth.common.staging import create_staging_directory
    from sigmadepth.infer.files.outputs import OutputOptions
    from sigmadepth.reconstruction import pipeline
    from sigmadepth.reconstruction.outputs import validate_output_directory, validate_stack_space

    files = dict(entry.partition("=")[::2] for entry in points or [])
    if len(files) < len(points or []) or not all(files.values()):
        raise typer.BadParameter("expected FRAME=FILE, with a unique FRAME", param_hint="--points")
    if model is None and poses is None and not points:
        raise InputError("Without a --model, depth is relative, so its scale needs --poses or --points")
    options = OutputOptions(interval=interval, every=every)
    validate_output_directory(out, frames)
    predictor = load_predictor(model, distilled, device, output, None, precision)
    if interval is not None:
        predictor.calibration.get_half_width(interval)  # raises for an uncalibrated level
    with ExitStack() as stack:
        # The system's temporary directory may be in memory.
        with wrap_write_errors(out):
            scratch_directory = stack.enter_context(create_staging_directory(out))
        if depth_maps:
            validate_stack_space(frames, out, options)
        scene = pipeline.reconstruct(
            frames,
            predictor,
            poses,
            intrinsics,
            fov,
            every=every,
            points={int(frame) if frame.isdecimal() else frame: file for frame, file in files.items()},
            metric_poses=metric_poses,
            pose_convention=pose_convention,
            voxel_size=voxel,
            max_side=max_side,
            scratch_directory=scratch_directory,
        )
        scene.save(out, interval=interval, depth_maps=depth_maps, colmap=colmap)
    if scene.mesh is None:
        print_escaped(f"Wrote {len(scene.results) * depth_maps} independent frame(s) and no mesh to {out}")
    else:
        print_escaped(
            f"Fused {len(scene.results)} frames into a mesh of {len(scene.mesh.vertices):,} vertices, in {out}. "
            f"The scale is from the {scene.scale_source}, with a sigma of {scene.scale_sigma:.1%}."
        )
