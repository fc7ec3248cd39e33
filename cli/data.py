"""The `sigmadepth data check` command."""

from pathlib import Path
from typing import Annotated, Any

import typer

from sigmadepth.cli.options import (
    OUTPUT_SECTION,
    CameraIntrinsics,
    DepthScale,
    Fov,
    JsonFile,
    LayoutName,
    MaxDepth,
)
from sigmadepth.cli.terminal import print_escaped
from sigmadepth.common.errors import InputError

_MAX_PRINTED_PROBLEMS = 50
_MAX_PRINTED_COUNTS = 30
_SHEET_PAIR_COUNT = 12


def check(
    sources: Annotated[
        list[Path],
        typer.Argument(metavar="LIST_OR_DIRECTORY...", help="Give several, to find scenes that they share."),
    ],
    depth_scale: DepthScale = None,
    layout: LayoutName = None,
    max_depth: MaxDepth = None,
    fov: Fov = None,
    intrinsics: CameraIntrinsics = None,
    json_file: JsonFile = None,
    sheet: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE.png",
            help="Draw a dozen pairs, each beside its depth.",
            rich_help_panel=OUTPUT_SECTION,
        ),
    ] = None,
) -> None:
    """Read every pair, and report what is there and what is wrong with it."""
    from sigmadepth.common.output_files import stage_output_file, validate_output_paths, write_results
    from sigmadepth.common.previews import draw_contact_sheet, draw_sheet_entry
    from sigmadepth.data.pairs import read_pair
    from sigmadepth.data.validation.check import check_data

    if sheet is not None and sheet.suffix.lower() not in {".png", ".jpg", ".jpeg"}:
        raise InputError(f"{sheet}: expected a .png or .jpg file for --sheet")
    validate_output_paths(json_file, sheet)
    summary, pairs = check_data(
        sources, depth_scale=depth_scale, layout=layout, max_depth=max_depth, fov=fov, intrinsics=intrinsics
    )
    _print_summary(summary)
    if json_file is not None:
        write_results(json_file, summary)
    if sheet is not None and pairs:
        count = min(len(pairs), _SHEET_PAIR_COUNT)
        examples = [pairs[index * len(pairs) // count] for index in range(count)]
        with stage_output_file(sheet) as temporary_path:
            draw_contact_sheet([draw_sheet_entry(*read_pair(pair), pair.name) for pair in examples]).save(
                temporary_path
            )
        print_escaped(f"Contact sheet: {sheet}")
    if summary["problems"]:
        raise typer.Exit(1)


def _format_cameras(summary: dict[str, Any]) -> str:
    entries = []
    for camera in summary["cameras"]:
        fovs = sorted(camera["fovs"], key=float)
        degrees = f"{fovs[0]}°" if len(fovs) == 1 else f"{fovs[0]}° to {fovs[-1]}°"
        entries.append(f"{degrees} across, from {camera['source']} ({sum(camera['fovs'].values())})")
    if unknown_count := summary["pairs_without_camera"]:
        entries.append(f"unknown ({unknown_count}): pass --fov or --intrinsics, or add a fov column")
    return "; ".join(entries)


def _print_summary(summary: dict[str, Any]) -> None:
    def format_counts(name: str) -> str:
        entries = [f"{key} ({count})" for key, count in summary[name].items()][:_MAX_PRINTED_COUNTS]
        return ", ".join(entries + ["…"] * (len(summary[name]) > _MAX_PRINTED_COUNTS)) or "none given"

    print_escaped(f"Pairs:       {summary['pairs']}")
    if summary["median_depth_m"] is not None:
        min_depth, median_depth, max_depth = (
            summary[f"{statistic}_depth_m"] for statistic in ("min", "median", "max")
        )
        print_escaped(f"Depth:       {min_depth:.4g} to {max_depth:.4g} m, median {median_depth:.4g} m")
        print_escaped(f"Valid:       {summary['valid_fraction']:.1%} of pixels")
        if summary["masked"]:
            print_escaped(f"Masked:      {summary['masked']}")
        print_escaped(f"Image sizes: {format_counts('image_sizes')}")
        print_escaped(f"Cameras:     {_format_cameras(summary)}")
        print_escaped(f"Categories:  {format_counts('categories')}")
        print_escaped(f"Scenes:      {summary['scenes']}, from {summary['scene_source']}")
    warnings = summary["warnings"]
    for warning in warnings:
        print_escaped(f"Warning: {warning}")
    problems = summary["problems"]
    for problem in problems[:_MAX_PRINTED_PROBLEMS]:
        print_escaped(f"Problem: {problem}", err=True)
    if len(problems) > _MAX_PRINTED_PROBLEMS:
        print_escaped(
            f"… and {len(problems) - _MAX_PRINTED_PROBLEMS} more, all of which --json lists.", err=True
        )
    status_message = f"No problems, but {len(warnings)} warning(s)." if warnings else "No problems."
    print_escaped(f"{len(problems)} problem(s)." if problems else status_message)
