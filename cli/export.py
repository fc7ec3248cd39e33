"""`sigmadepth export` and `sigmadepth push`."""

import logging
import re
from pathlib import Path
from typing import Annotated

import typer

from sigmadepth.cli.options import Distilled, OutputKind
from sigmadepth.cli.terminal import print_escaped
from sigmadepth.common.errors import InputError
from sigmadepth.common.progress import show_progress


def export(
    model: Annotated[
        str,
        typer.Argument(
            metavar="RUN_OR_CHECKPOINT", help="A run or a depth checkpoint, as a directory or a Hub id."
        ),
    ],
    out: Annotated[Path, typer.Option(metavar="FILE.onnx", help="The file to write.")] = Path("model.onnx"),
    size: Annotated[
        list[str] | None,
        typer.Option(
            metavar="WIDTHxHEIGHT",
            help="The size of the photos, such as 1280x720. Repeat it for several. "
            "The default is that of the run's camera, or 640x480 for a checkpoint.",
        ),
    ] = None,
    batch_size: Annotated[
        int | None, typer.Option(metavar="N", help="Fix the batch size, which is otherwise dynamic.")
    ] = None,
    interval: Annotated[
        float | None, typer.Option(metavar="PROBABILITY", help="Add the outputs `low` and `high`.")
    ] = None,
    sigma_parts: Annotated[
        bool, typer.Option("--sigma-parts", help="Add the outputs `shape_sigma` and `scale_sigma`.")
    ] = False,
    views: Annotated[
        bool,
        typer.Option(help="Run a checkpoint on the mirror image too. Without that pass, its sigma is 0."),
    ] = True,
    output: OutputKind = None,
    distilled: Distilled = False,
) -> None:
    """Write a model as ONNX, and check it in onnxruntime against `predict`."""
    sizes = list(map(_parse_size, size or []))
    from sigmadepth.infer import Predictor
    from sigmadepth.infer.export import export_onnx, validate_export_path, validate_model, validate_sizes

    validate_export_path(out)
    validate_sizes(sizes, batch_size)
    validate_model(model, distilled=distilled, sigma_parts=sigma_parts, interval=interval)
    with show_progress("Loading the model"):
        predictor = Predictor.from_pretrained(
            model, "cpu", distilled=distilled, precision="float32", output=output, views=views
        )
    logging.getLogger("onnxscript").setLevel(logging.ERROR)  # it warns of each optimisation that it skips
    summary = export_onnx(
        predictor, out, sizes=sizes, batch_size=batch_size, sigma_parts=sigma_parts, interval=interval
    )
    print_escaped(f"Wrote {out}, with the outputs {', '.join(summary.output_names)}.")
    for (height, width), difference in summary.differences.items():
        print_escaped(
            f"It takes `image`, RGB from 0 to 1, [{summary.batch_size or 'batch'}, 3, {height}, {width}], "
            f"and then differs from `predict` by at most {difference:.3%}."
        )
    if "fov" in summary.input_names:
        print_escaped(
            "It also takes `fov`, the horizontal field of view in degrees or 0 if unknown, [batch]."
        )
    if predictor.calibration.scenes == 0:
        print_escaped("Its sigma is not calibrated. `sigmadepth calibrate` gives one that is.")
    if not sizes:
        print_escaped("For photos of another shape, export with --size. Stretching them changes the depth.")


def _parse_size(text: str) -> tuple[int, int]:
    """Return the height and the width."""
    if not (match := re.fullmatch(r"([0-9]{1,9})[xX×]([0-9]{1,9})", text)):
        raise InputError(f"--size must be WIDTHxHEIGHT, such as 1280x720, but got '{text}'")
    return int(match[2]), int(match[1])


def push(
    run: Annotated[Path, typer.Argument(metavar="RUN", help="A finished run directory.")],
    repo_id: Annotated[str, typer.Argument(metavar="USER/NAME", help="The model's name on the Hub.")],
    metrics: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Scores for the model card, from `evaluate --json`.")
    ] = None,
    public: Annotated[bool, typer.Option("--public", help="Let anyone download it.")] = False,
    embeddings: Annotated[
        bool,
        typer.Option(
            "--embeddings", help="Include the knn detector, with an embedding of every training image."
        ),
    ] = False,
) -> None:
    """Save a run to the Hugging Face Hub, with a model card. It is private unless you say otherwise."""
    from sigmadepth.store.hub import push_run

    url = push_run(run, repo_id, public=public, metrics=metrics, embeddings=embeddings)
    print_escaped(f"Uploaded to {url}, which is {'public' if public else 'private'}.")
