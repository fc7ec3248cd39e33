"""`sigmadepth predict`."""

import time
from collections import Counter
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from sigmadepth.cli.options import (
    CAMERA_SECTION,
    OUTPUT_SECTION,
    Device,
    Distilled,
    MemberDirectories,
    Model,
    OutputKind,
    PrecisionName,
    parse_member_directories,
)
from sigmadepth.cli.terminal import print_escaped
from sigmadepth.common.errors import InputError
from sigmadepth.common.progress import show_progress, track_progress

if TYPE_CHECKING:
    from sigmadepth.infer import Predictor
    from sigmadepth.infer.files.jobs import PredictionOutcome
    from sigmadepth.infer.files.point_files import PointFiles

_POINTS_SECTION = "Measured points"
_CLOUD_SECTION = "Point cloud"
_MAX_PRINTED_REJECTIONS = 5
_DESCRIPTION_BY_UNIT = {"relative": "relative depth (no unit)", "metres": "depth and sigma in metres"}


def predict(
    inputs: Annotated[
        list[str],
        typer.Argument(metavar="INPUT...", help="Photos, videos, directories or quoted glob patterns."),
    ],
    out: Annotated[Path, typer.Option(metavar="DIR", help="The directory for the results.")],
    model: Model = None,
    member: MemberDirectories = None,
    output: OutputKind = None,
    distilled: Distilled = False,
    device: Device = None,
    points: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE_OR_DIRECTORY",
            help="Measured distances that correct the depth: a CSV of x, y and metres, or a sparse or coarse "
            "depth file. For several photos, a directory with a file named like each.",
            rich_help_panel=_POINTS_SECTION,
        ),
    ] = None,
    sensor_noise: Annotated[
        float | None,
        typer.Option(
            metavar="FRACTION",
            help="The points' standard deviation as a fraction of depth, such as 0.01.",
            rich_help_panel=_POINTS_SECTION,
        ),
    ] = None,
    depth_scale: Annotated[
        float | None,
        typer.Option(
            metavar="UNITS_PER_METRE",
            help="The points' unit, such as 1000 for millimetres.",
            rich_help_panel=_POINTS_SECTION,
        ),
    ] = None,
    layout: Annotated[
        str | None,
        typer.Option(
            metavar="NAME",
            help="Read depth files as this data set does. `sigmadepth train --help` lists the names.",
            rich_help_panel=_POINTS_SECTION,
        ),
    ] = None,
    max_depth: Annotated[
        float | None,
        typer.Option(
            metavar="METRES",
            help="Ignore points at or beyond this distance.",
            rich_help_panel=_POINTS_SECTION,
        ),
    ] = None,
    along_ray: Annotated[
        bool,
        typer.Option(
            "--along-ray",
            help="The points are straight-line distances from the camera, as from a tape or a laser meter.",
            rich_help_panel=_POINTS_SECTION,
        ),
    ] = False,
    previews: Annotated[
        bool, typer.Option(help="Draw each result with colour bars.", rich_help_panel=OUTPUT_SECTION)
    ] = True,
    colour_range: Annotated[
        tuple[float, float] | None,
        typer.Option(
            metavar="NEAR FAR", help="One depth range for all previews.", rich_help_panel=OUTPUT_SECTION
        ),
    ] = None,
    png: Annotated[
        bool,
        typer.Option(
            "--png", help="Also write depth as 16-bit PNG, in millimetres.", rich_help_panel=OUTPUT_SECTION
        ),
    ] = False,
    png_scale: Annotated[
        float | None,
        typer.Option(
            metavar="UNITS_PER_METRE",
            help="As --png, in another unit, such as 256.",
            rich_help_panel=OUTPUT_SECTION,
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
    sigma_parts: Annotated[
        bool,
        typer.Option(
            "--sigma-parts",
            help="Also write sigma's parts: noise, disagreement and shape.",
            rich_help_panel=OUTPUT_SECTION,
        ),
    ] = False,
    weights: Annotated[
        bool,
        typer.Option("--weights", help="Also write each member's weights.", rich_help_panel=OUTPUT_SECTION),
    ] = False,
    ply: Annotated[
        bool,
        typer.Option(
            "--ply",
            help="Also write a point cloud; needs EXIF, --fov or --intrinsics.",
            rich_help_panel=_CLOUD_SECTION,
        ),
    ] = False,
    fov: Annotated[
        float | None,
        typer.Option(
            metavar="DEGREES",
            help="Horizontal field of view, which sets the metric scale.",
            rich_help_panel=CAMERA_SECTION,
        ),
    ] = None,
    intrinsics: Annotated[
        str | None,
        typer.Option(
            metavar="FX,FY,CX,CY",
            help="In pixels; or a camera's calibration file.",
            rich_help_panel=CAMERA_SECTION,
        ),
    ] = None,
    max_sigma: Annotated[
        float | None,
        typer.Option(
            metavar="FRACTION",
            help="Leave out of the point cloud what has a shape sigma over this fraction of depth. "
            "A model without a calibrated shape sigma goes by its whole sigma.",
            rich_help_panel=_CLOUD_SECTION,
        ),
    ] = None,
    voxel: Annotated[
        float | None,
        typer.Option(
            metavar="METRES",
            help="Thin the point cloud to one point in each such cube.",
            rich_help_panel=_CLOUD_SECTION,
        ),
    ] = None,
    ply_step: Annotated[
        int,
        typer.Option(
            metavar="N",
            help="Thin the point cloud to every Nth row and column.",
            rich_help_panel=_CLOUD_SECTION,
        ),
    ] = 1,
    kaggle: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE.csv", help="Also write an ETHZ CIL submission.", rich_help_panel=OUTPUT_SECTION
        ),
    ] = None,
    every: Annotated[int, typer.Option(metavar="N", help="Take every Nth frame of a video.")] = 1,
    precision: PrecisionName = None,
) -> None:
    """Depth and its uncertainty for photos and videos."""
    start_time = time.perf_counter()
    from sigmadepth.data.cameras.intrinsics import parse_camera
    from sigmadepth.infer.files.clouds import PointCloudOptions
    from sigmadepth.infer.files.jobs import find_inputs, predict_files
    from sigmadepth.infer.files.outputs import OutputOptions

    camera = parse_camera(fov, intrinsics)
    cloud = PointCloudOptions(max_sigma, ply_step, voxel)
    # --fov and --intrinsics imply --ply, unless they are passed for --along-ray.
    ply = ply or (camera is not None and not along_ray)
    if not ply and cloud != PointCloudOptions():
        raise InputError("Each of --max-sigma, --voxel and --ply-step goes with --ply")
    point_files = _create_point_files(points, sensor_noise, depth_scale, layout, max_depth, along_ray)
    outputs = OutputOptions(
        previews=previews,
        colour_range=colour_range,
        png_scale=1000 if png and png_scale is None else png_scale,
        interval=interval,
        sigma_parts=sigma_parts,
        weights=weights,
        cloud=cloud if ply else None,
        camera=camera,
        kaggle=kaggle,
        every=every,
    )
    outputs.require_metres_if_needed(relative=model is None)
    for name, directory in parse_member_directories(member).items():
        if out.resolve().is_relative_to(Path(directory).expanduser().resolve()):
            raise InputError(
                f"{out} holds the predictions of '{name}', which new results would replace. Choose another --out."
            )
    sources, input_errors = find_inputs(inputs)
    for error_message in input_errors:
        print_escaped(f"Problem: {error_message}", err=True)
    if not sources:
        raise typer.Exit(1)
    if point_files is not None:
        sources = point_files.match_sources(sources, inputs)
    predictor = load_predictor(model, distilled, device, output, member, precision)
    success_counts: Counter[str] = Counter()
    frame_count = 0
    loaded_time = time.perf_counter()
    # Closing the generator on Ctrl-C or SIGTERM removes its temporary files.
    with closing(predict_files(predictor, sources, out, outputs, point_files, len(input_errors))) as outcomes:
        for outcome in track_progress(outcomes, "Predicting", len(sources)):
            _print_outcome(outcome, points)
            if outcome.error_message is None:
                success_counts[_DESCRIPTION_BY_UNIT[outcome.info["unit"]]] += 1
                frame_count += outcome.info.get("frames", 1)
    description = (
        " and ".join(f"{kind} for {count}" for kind, count in success_counts.items()) or "results for 0"
    )
    print_escaped(f"Wrote {description} of {len(sources) + len(input_errors)} input(s) to {out}")
    if frame_count:
        item_name = "photo" if frame_count == success_counts.total() else "photo or frame"
        seconds = (time.perf_counter() - loaded_time) / frame_count
        print_escaped(
            f"That took {seconds:.3g} s for each {item_name}, after {loaded_time - start_time:.1f} s to start."
        )
    if input_errors or success_counts.total() < len(sources):
        raise typer.Exit(1)


def _print_outcome(outcome: "PredictionOutcome", points: Path | None) -> None:
    from sigmadepth.infer.files.outputs import OOD_WARNING

    source = outcome.source
    point_info = outcome.info.get("points")
    if outcome.error_message is not None:
        print_escaped(f"Problem: {outcome.error_message}", err=True)
        return
    if outcome.stem != source.stem:
        print_escaped(f"{source}: its name is taken, so its results are {outcome.stem}_*")
    if "frames" not in outcome.info and (invalid_fraction := 1 - outcome.info["valid_fraction"]):
        print_escaped(
            f"{source}: {invalid_fraction:.1%} of its pixels are transparent or black bars, and have no depth"
        )
    if outcome.info["unfamiliar"]:
        print_escaped(f"{source}: unfamiliar. {OOD_WARNING}")
    if points is not None and point_info is None:
        print_escaped(f"{source}: has no points in {points}, so its depth is the model's alone")
    elif point_info is not None and point_info["rejected"]:
        print_escaped(
            f"{source}: rejected {point_info['rejected']} of {point_info['given']} points, which do not fit the rest"
        )
        # More outliers than this are only drawn in the preview.
        for point in (
            point_info["rejected_points"] if point_info["rejected"] <= _MAX_PRINTED_REJECTIONS else []
        ):
            row = f"row {point['row']}, " if "row" in point else ""
            explanation = (
                "but the pixel shows no scene"
                if point["depth"] is None
                else f"expected {point['depth']:.3g} m"
            )
            print_escaped(
                f"  {row}x {point['x']:g}, y {point['y']:g}: measured {point['metres']:.3g} m, {explanation}"
            )
    elif point_info is not None and points is not None and not points.is_dir():
        print_escaped(f"{source}: used {point_info['used']} of {point_info['given']} points")


def _create_point_files(
    path: Path | None,
    noise: float | None,
    depth_scale: float | None,
    layout: str | None,
    max_depth: float | None,
    along_ray: bool,
) -> "PointFiles | None":
    from sigmadepth.data.depth.units import validate_depth_scale
    from sigmadepth.data.discovery.layouts import get_layout
    from sigmadepth.infer.files.point_files import PointFiles

    if path is None:
        if along_ray or {noise, depth_scale, layout, max_depth} != {None}:
            raise InputError(
                "Each of --sensor-noise, --depth-scale, --layout, --max-depth and --along-ray goes with --points"
            )
        return None
    if max_depth is not None and not max_depth > 0:
        raise InputError(f"--max-depth must be above 0 metres, not {max_depth:g}")
    scale = None if depth_scale is None else validate_depth_scale(depth_scale)
    return PointFiles(
        path, replace(get_layout(layout).encoding, stated_scale=scale, max_depth=max_depth), noise, along_ray
    )


@show_progress("Loading the model")
def load_predictor(
    model: str | None,
    distilled: bool,
    device: str | None,
    output: Any = None,
    member: list[str] | None = None,
    precision: Any = None,
) -> "Predictor":
    from sigmadepth.common.devices import validate_device
    from sigmadepth.infer import Predictor
    from sigmadepth.infer.external import validate_sources

    if device is not None:
        validate_device(device)  # before a checkpoint is downloaded
    if model is not None:
        predictor = Predictor.from_pretrained(
            model,
            device=device,
            distilled=distilled,
            members=parse_member_directories(member),
            output=output,
            precision=precision,
        )
        if predictor.manifest is not None:
            validate_sources(predictor.model)
        elif not predictor.is_relative and predictor.calibration.scenes == 0:
            print_escaped(
                "A checkpoint's sigma is not calibrated. `sigmadepth calibrate` gives one that is.", err=True
            )
        return predictor
    if distilled or output or member:
        raise InputError("Each of --distilled, --output and --member needs a --model")
    print_escaped(
        "No --model, so pretrained Intel/dpt-large gives relative depth, which has no unit without points. "
        "Its sigma is not calibrated.",
        err=True,
    )
    return Predictor.relative(device=device, precision=precision or "auto")
