"""`sigmadepth evaluate` and `sigmadepth report`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from sigmadepth.cli.ood import OOD_SECTION, Corruptions, ProtocolName, RunDirectory
from sigmadepth.cli.options import (
    OUTPUT_SECTION,
    Align,
    CameraIntrinsics,
    DepthScale,
    Device,
    Fov,
    JsonFile,
    LayoutName,
    MaxDepth,
    MemberDirectories,
    OutputKind,
    PredictionScale,
    apply_device,
    parse_member_directories,
)
from sigmadepth.cli.results import ExportDirectory, emit_results, validate_result_paths
from sigmadepth.cli.terminal import print_escaped
from sigmadepth.common.progress import is_main_process, show_progress

if TYPE_CHECKING:
    from sigmadepth.data.pairs import PairList

TestData = Annotated[
    Path | None,
    typer.Option(
        "--data",
        metavar="LIST_OR_DIRECTORY",
        help="Pairs of image and depth: a list, or a directory. By default, the run's held-out pairs.",
    ),
]


def evaluate(
    model: Annotated[
        str,
        typer.Argument(
            metavar="RUN", help="A run, a depth checkpoint, or a directory of any tool's predictions."
        ),
    ],
    # An option takes a fixed number of values, so further values of --points are parsed as arguments.
    extra_point_counts: Annotated[list[str] | None, typer.Argument(hidden=True, metavar="N")] = None,
    data: TestData = None,
    points: Annotated[
        list[int] | None,
        typer.Option(
            metavar="N...",
            min=1,
            help="Give the model N random pixels of each truth as measured points, and score the other pixels. "
            "Several numbers, as in --points 1 8 64, share one pass of the networks.",
        ),
    ] = None,
    robustness: Annotated[
        bool,
        typer.Option(
            "--robustness",
            help="Also score a run on zoomed, cropped, dark and blurred copies, which takes nine more passes.",
        ),
    ] = False,
    json_file: JsonFile = None,
    export: ExportDirectory = None,
    member: MemberDirectories = None,
    output: OutputKind = None,
    depth_scale: DepthScale = None,
    layout: LayoutName = None,
    max_depth: MaxDepth = None,
    fov: Fov = None,
    intrinsics: CameraIntrinsics = None,
    prediction_scale: PredictionScale = None,
    align: Align = None,
    device: Device = None,
) -> None:
    """Score a run (every fusion rule, member and expert, and the uncertainty), a checkpoint, or predictions."""
    apply_device(device)
    for argument in extra_point_counts or ():
        if not (argument.isdecimal() and int(argument)):
            raise typer.BadParameter(
                f"{argument} is an extra argument. Give pairs with --data, and --points numbers above 0."
            )
    if extra_point_counts and not points:
        raise typer.BadParameter(
            f"{extra_point_counts[0]} is an extra argument. Did you mean --points {extra_point_counts[0]}?"
        )
    point_counts = [*(points or ()), *map(int, extra_point_counts or ())]
    validate_result_paths(json_file, export=export)
    pairs = _load_optional_pairs(
        data, depth_scale=depth_scale, layout=layout, max_depth=max_depth, fov=fov, intrinsics=intrinsics
    )

    from sigmadepth.evaluate.external import score_predictions
    from sigmadepth.evaluate.robustness import score_run_robustness
    from sigmadepth.evaluate.scoring import Scorer
    from sigmadepth.evaluate.seen import load_held_out_pairs
    from sigmadepth.evaluate.summary import summarise_model
    from sigmadepth.infer.untrained import build_checkpoint_ensemble
    from sigmadepth.report.exports import create_export_target
    from sigmadepth.report.tables import build_depth_tables, build_prediction_tables
    from sigmadepth.store.locate import contains_model, locate_model
    from sigmadepth.store.run import Run

    directory = Path(model).expanduser()
    located_model = None if directory.is_dir() and not contains_model(directory) else locate_model(model)
    if located_model is not None and (prediction_scale or align):
        raise typer.BadParameter(
            "--prediction-scale and --align are for directories of predictions, not for runs"
        )
    if (output and not isinstance(located_model, str)) or (member and not isinstance(located_model, Run)):
        raise typer.BadParameter("--output is only for checkpoints, and --member only for runs")
    if point_counts and located_model is None:
        raise typer.BadParameter("--points needs a run or a checkpoint, not a directory of predictions")
    if robustness and (member or not isinstance(located_model, Run)):
        raise typer.BadParameter(
            "--robustness needs a run that can predict for crops, so it takes no --member"
        )
    destination = create_export_target(export, located_model or directory.resolve(), pairs and pairs.location)
    extras = {}
    if isinstance(located_model, Run):
        pairs = load_held_out_pairs(located_model) if pairs is None else pairs
        extras = {"robustness": score_run_robustness(located_model, pairs)} if robustness else {}
        scorer = Scorer(located_model, pairs, parse_member_directories(member), point_counts)
    elif pairs is None:
        raise typer.BadParameter("required, since only a run has held-out pairs", param_hint="--data")
    elif located_model is None:
        summary = score_predictions(directory, pairs, scale=prediction_scale, align=align)
        emit_results(build_prediction_tables(summary), summary, json_file, destination)
        return
    else:
        scorer = Scorer(
            build_checkpoint_ensemble(located_model, output, mirror_check=False), pairs, points=point_counts
        )
    summary = summarise_model(scorer, scorer.score()) | extras
    emit_results(build_depth_tables(summary), summary, json_file, destination)


def report(
    run: RunDirectory,
    data: TestData = None,
    out: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE.html",
            help="By default, RUN/report.html.",
            show_default=False,
            rich_help_panel=OUTPUT_SECTION,
        ),
    ] = None,
    ood: Annotated[
        Path | None,
        typer.Option(
            metavar="DIRECTORY",
            help="Unfamiliar images, for a section on the detectors.",
            rich_help_panel=OOD_SECTION,
        ),
    ] = None,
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
    """Evaluate a run, and write one HTML page with its verdicts, tables, plots and examples."""
    from sigmadepth.store.run import Run

    apply_device(device)
    out = out or run / "report.html"
    if out.suffix.lower() not in (".html", ".htm"):
        raise typer.BadParameter(f"{out} must end in .html", param_hint="--out")
    validate_result_paths(out, json_file, export=export)
    loaded_run = Run.open(run)
    test_pairs = _load_optional_pairs(
        data, depth_scale=depth_scale, layout=layout, max_depth=max_depth, fov=fov, intrinsics=intrinsics
    )

    from sigmadepth.evaluate.ood import OodScorer
    from sigmadepth.evaluate.ood_protocol import load_protocol
    from sigmadepth.evaluate.scoring import Scorer
    from sigmadepth.evaluate.seen import load_held_out_pairs
    from sigmadepth.evaluate.summary import summarise_model
    from sigmadepth.report.exports import create_export_target
    from sigmadepth.report.page import write_report
    from sigmadepth.report.tables import build_depth_tables, build_ood_tables

    pairs = load_held_out_pairs(loaded_run) if test_pairs is None else test_pairs
    ood_scorer = (
        OodScorer(loaded_run, pairs, ood, load_protocol(protocol), parse_member_directories(member))
        if ood
        else None
    )
    scorer = Scorer(loaded_run, pairs, parse_member_directories(member))
    scores = scorer.score()
    summary = summarise_model(scorer, scores) | (
        {"ood": ood_scorer.compute_summary(corruptions)} if ood_scorer else {}
    )
    destination = create_export_target(export, loaded_run, test_pairs and test_pairs.location)
    emit_results(
        build_depth_tables(summary) + (build_ood_tables(summary["ood"]) if ood_scorer else []),
        summary,
        json_file,
        destination,
    )
    if is_main_process():
        with show_progress("Drawing the report"):
            write_report(out, scorer, scores, summary, ood_scorer, destination)
        print_escaped(f"Wrote {out}" + (f", and its tables and figures to {export}" if export else ""))


def _load_optional_pairs(data: Path | None, **options: Any) -> "PairList | None":
    from sigmadepth.data.pairs import load_pairs

    if data is not None:
        return load_pairs(data, **options)
    if flags := [f"--{name.replace('_', '-')}" for name, value in options.items() if value is not None]:
        raise typer.BadParameter(
            "needs --data. The held-out pairs are read as they were in training", param_hint=", ".join(flags)
        )
    return None
