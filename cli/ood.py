"""`sigmadepth ood fit` and `sigmadepth ood evaluate`."""

from pathlib import Path
from typing import Annotated

import typer

from sigmadepth.cli.options import (
    CameraIntrinsics,
    Data,
    DepthScale,
    Device,
    Fov,
    JsonFile,
    LayoutName,
    MaxDepth,
    MemberDirectories,
    apply_device,
    parse_member_directories,
)
from sigmadepth.cli.results import ExportDirectory, emit_results, validate_result_paths

OOD_SECTION = "Unfamiliar images"

RunDirectory = Annotated[Path, typer.Argument(metavar="RUN", help="A run directory.")]
ProtocolName = Annotated[
    str | None,
    typer.Option(
        "--protocol",
        metavar="NAME",
        help="nyu-places, kitti-places, kitti-india, kitti-vkitti, or a YAML file.",
        rich_help_panel=OOD_SECTION,
    ),
]
Corruptions = Annotated[
    bool,
    typer.Option(
        "--corruptions",
        help="Also score darkened, blurred and noisy copies of the data.",
        rich_help_panel=OOD_SECTION,
    ),
]


def fit(
    run: RunDirectory,
    data: Data,
    method: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="A detector, or all; repeatable. By default, the run's default."),
    ] = None,
    config: Annotated[
        Path | None, typer.Option(metavar="FILE.yaml", help="Changes to the run's ood and runtime settings.")
    ] = None,
    depth_scale: DepthScale = None,
    layout: LayoutName = None,
    max_depth: MaxDepth = None,
    fov: Fov = None,
    intrinsics: CameraIntrinsics = None,
    device: Device = None,
) -> None:
    """Fit detectors of unfamiliar images to the run's training data. Fitted ones change only with --config."""
    from sigmadepth.data.pairs import load_pairs

    apply_device(device)
    pairs = load_pairs(
        data, depth_scale=depth_scale, layout=layout, max_depth=max_depth, fov=fov, intrinsics=intrinsics
    )

    from sigmadepth.train.detector_fitting import fit_detectors

    fit_detectors(run, pairs, method or (), config)


def evaluate(
    run: RunDirectory,
    data: Data,
    ood: Annotated[
        Path,
        typer.Option(
            metavar="DIRECTORY", help="Images unlike the training data.", rich_help_panel=OOD_SECTION
        ),
    ],
    member: MemberDirectories = None,
    protocol: ProtocolName = None,
    corruptions: Corruptions = False,
    json_file: JsonFile = None,
    export: ExportDirectory = None,
    depth_scale: DepthScale = None,
    layout: LayoutName = None,
    max_depth: MaxDepth = None,
    fov: Fov = None,
    intrinsics: CameraIntrinsics = None,
    device: Device = None,
) -> None:
    """Score every fitted detector: AUROC, both AUPRs and FPR95."""
    from sigmadepth.data.pairs import load_pairs
    from sigmadepth.store.run import Run

    apply_device(device)
    validate_result_paths(json_file, export=export)
    loaded_run = Run.open(run)
    pairs = load_pairs(
        data, depth_scale=depth_scale, layout=layout, max_depth=max_depth, fov=fov, intrinsics=intrinsics
    )

    from sigmadepth.evaluate.ood import OodScorer
    from sigmadepth.evaluate.ood_protocol import load_protocol
    from sigmadepth.report.exports import create_export_target
    from sigmadepth.report.tables import build_ood_tables

    summary = OodScorer(
        loaded_run, pairs, ood, load_protocol(protocol), parse_member_directories(member)
    ).compute_summary(corruptions)
    emit_results(
        build_ood_tables(summary),
        summary,
        json_file,
        create_export_target(export, loaded_run, pairs.location),
    )
