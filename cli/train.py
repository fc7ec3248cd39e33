"""The commands that train: `train`, `tables` and `demo`."""

from functools import partial
from pathlib import Path
from typing import Annotated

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
    apply_device,
)
from sigmadepth.cli.results import emit_results, validate_result_paths
from sigmadepth.cli.terminal import print_escaped
from sigmadepth.common.progress import is_main_process

Preset = Annotated[
    str | None,
    typer.Option(
        metavar="NAME",
        help="default, fast, detail, depth-anything, tiny, small, large or paper.",
        show_default=False,
        rich_help_panel=MODEL_SECTION,
    ),
]
ConfigFile = Annotated[
    Path | None,
    typer.Option(
        "--config",
        metavar="FILE.yaml",
        help="Settings that replace the preset's.",
        rich_help_panel=MODEL_SECTION,
    ),
]


def train(
    data: Data,
    out: Annotated[Path, typer.Option(metavar="RUN", help="The run directory to make, or to resume.")],
    preset: Preset = None,
    config: ConfigFile = None,
    depth_scale: DepthScale = None,
    layout: LayoutName = None,
    max_depth: MaxDepth = None,
    fov: Fov = None,
    intrinsics: CameraIntrinsics = None,
    device: Device = None,
) -> None:
    """Train the members, the meta-model and the detector. Run it again to resume."""
    from sigmadepth.data.pairs import load_pairs
    from sigmadepth.store.config_files import load_resume_config

    apply_device(device)
    settings = load_resume_config(out / "config.yaml", preset, config)
    pairs = load_pairs(
        data, depth_scale=depth_scale, layout=layout, max_depth=max_depth, fov=fov, intrinsics=intrinsics
    )

    from sigmadepth.train import pipeline  # slow to import, so validate the input first

    pipeline.train(pairs, out, settings)
    if is_main_process():
        print_escaped(f"The run in {out} is ready for `sigmadepth predict` and `sigmadepth report`.")


def tables(
    data: Data,
    out: Annotated[
        Path,
        typer.Option(
            metavar="DIR", help="Holds one run for each seed, and the tables as JSON, CSV and LaTeX."
        ),
    ],
    test: Annotated[
        Path | None,
        typer.Option(
            metavar="LIST_OR_DIRECTORY", help="The pairs to score. By default, each run's held-out pairs."
        ),
    ] = None,
    seeds: Annotated[int, typer.Option(min=1, help="How many runs to train.")] = 3,
    preset: Preset = None,
    config: ConfigFile = None,
    depth_scale: DepthScale = None,
    layout: LayoutName = None,
    max_depth: MaxDepth = None,
    fov: Fov = None,
    intrinsics: CameraIntrinsics = None,
    device: Device = None,
) -> None:
    """Train several seeds, and print the paper's Tables 1, 2 and 4 with mean and spread."""
    from sigmadepth.data.pairs import load_pairs
    from sigmadepth.store.config_files import load_resume_config

    apply_device(device)
    validate_result_paths(out / "tables.json", export=out)
    settings = load_resume_config(min(out.glob("seed*"), default=out) / "config.yaml", preset, config)
    load_source = partial(
        load_pairs,
        depth_scale=depth_scale,
        layout=layout,
        max_depth=max_depth,
        fov=fov,
        intrinsics=intrinsics,
    )
    pairs = load_source(data)
    test_pairs = load_source(test) if test else None

    from sigmadepth.cli.seeds import train_and_score
    from sigmadepth.report.exports import create_export_target
    from sigmadepth.report.tables import build_depth_tables

    summary = train_and_score(pairs, test_pairs, out, settings, seeds)
    emit_results(
        build_depth_tables(summary),
        summary,
        out / "tables.json",
        create_export_target(out, (settings, seeds), test),
    )


def demo(
    out: Annotated[Path, typer.Option(metavar="RUN", help="The run directory.")] = Path("runs/demo"),
    device: Device = None,
) -> None:
    """Train, fuse and reconstruct on rendered rooms, offline."""
    from sigmadepth.cli.demo import FIGURE_NAME, REPORT_NAME, SCENE_DIRECTORY_NAME, WALK_FIGURE_NAME, run_demo
    from sigmadepth.report.tables import build_depth_tables

    apply_device(device)
    summary = run_demo(out)
    emit_results(build_depth_tables(summary)[:1], summary)
    print_escaped(
        f"See {FIGURE_NAME}, {WALK_FIGURE_NAME}, {REPORT_NAME} and {SCENE_DIRECTORY_NAME}/mesh.glb in {out}"
    )
