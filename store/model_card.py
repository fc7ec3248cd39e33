"""The model card of a run: the README that the Hugging Face Hub shows."""

import html
import json
import re
from collections.abc import Collection, Iterable
from pathlib import Path

from sigmadepth.common.files import read_text, wrap_read_errors
from sigmadepth.common.redaction import PathRedactor
from sigmadepth.store.locate import HUB_PREFIX, parse_hub_id
from sigmadepth.store.members import CheckpointRecord, RunRecord
from sigmadepth.store.run import Run

_METRICS = ("sirmse", "rmse", "mae", "rel", "delta1", "delta2", "delta3")


def render_model_card(run: Run, repo_id: str, files: Collection[str], metrics: Path | None = None) -> str:
    """Return the card. `files` names what is uploaded, and `metrics` is a file from `sigmadepth evaluate --json`."""
    meta = run.meta
    manifest = run.manifest
    relative = manifest.members[0].relative
    has_interval = meta.calibration.supports_probability(0.9)
    if relative:
        summary = "Relative depth from one photo, which has no unit. Its sigma is not calibrated."
    elif has_interval:
        summary = (
            "Depth in metres from one photo, with a calibrated sigma. Its scale and its intervals hold only for "
            "cameras and scenes like those that it was trained on."
        )
    else:
        summary = "Depth in metres from one photo. Too few scenes were held out to calibrate a 90% interval."
    version = _escape_markdown(manifest.sigmadepth)
    data = manifest.data
    origin = f"Trained with sigmadepth {version} on {data.fitted} images, with {data.held_out} more held out."
    if not data.fitted:
        purpose = f"calibrated on {data.held_out} images" if data.held_out else "stored without training"
        origin = f"Made of models that were trained elsewhere, and {purpose} by sigmadepth {version}."
    if copied_names := [
        member.name for member in manifest.members if isinstance(member, CheckpointRecord | RunRecord)
    ]:
        names = _escape_markdown(", ".join(copied_names))
        origin += f" It holds the weights of {names}, which keep their own licences."
    arguments = [json.dumps(parse_hub_id(repo_id) or HUB_PREFIX + repo_id)]
    if external := manifest.list_external_members():
        origin += " Some members are not stored, and you must pass a function for each of them."
        arguments.append(f"members={{{', '.join(f'{json.dumps(member.name)}: ...' for member in external)}}}")
    example = [
        "from sigmadepth.infer import Predictor\n",
        f'result = Predictor.from_pretrained({", ".join(arguments)})("photo.jpg")',
        "depth, sigma = result.depth, result.sigma",
        *(["low, high = result.interval(0.9)"] if has_interval else []),
    ]
    sections = [
        "---\nlibrary_name: sigmadepth\npipeline_tag: depth-estimation\ntags:\n- uncertainty\n---",
        f"# {_escape_markdown(repo_id)}",
        summary,
        origin,
        describe_training_data(run, files),
        "\n".join(["```python", *example, "```"]),
        *(_render_test_scores(metrics) if metrics else []),
    ]
    if meta.rules:
        sections += [
            "## Held-out scores",
            f"The fusion rule in use is {_escape_markdown(meta.rule)}. It was chosen on these images, so its score is "
            "optimistic. The scores are scale-invariant root mean square errors, and lower is better.",
            _render_table(["rule", "sirmse"], ((name, [score]) for name, score in meta.rules.items())),
            _render_table(["member", "sirmse"], ((name, [score]) for name, score in meta.members.items())),
        ]
    return "\n\n".join(sections) + "\n"


def describe_training_data(run: Run, files: Collection[str]) -> str:
    """Describe the training-data information in `files`, apart from the networks' weights."""
    stems = {Path(name).stem for name in files}
    rooms = run.manifest.rooms
    contents = {
        "an embedding of every training image": "ood_knn" in stems,
        "the mean and covariance of the training images' embeddings": "ood_mahalanobis" in stems,
        "the mean embedding of each cluster of training images": rooms and rooms.method == "kmeans",
        "the names of the data's categories": rooms and rooms.method == "categories",
    }
    included = "; ".join(text for text, applies in contents.items() if applies)
    return "The files hold no training images." + (f" They do hold: {included}." if included else "")


def _render_test_scores(path: Path) -> list[str]:
    text = read_text(path, 2**26)
    with wrap_read_errors(path):
        scores = json.loads(text)
        rows = [(name, [method[key] for key in _METRICS]) for name, method in scores["methods"].items()]
        caveats = {
            "Each prediction was first aligned to its truth.": scores.get("relative")
            or scores.get("alignment"),
            "The run has seen some of these images, so the scores are optimistic.": scores.get("seen"),
        }
        return [
            f"## Scores on {int(scores['images'])} evaluation images",
            *(caveat for caveat, applies in caveats.items() if applies),
            _render_table(["method", *_METRICS], rows),
        ]


def _render_table(header: list[str], rows: Iterable[tuple[str, list[float]]]) -> str:
    redact = PathRedactor()
    cells = ([_escape_markdown(redact(name)), *(f"{value:.4f}" for value in values)] for name, values in rows)
    return "\n".join(f"| {' | '.join(line)} |" for line in [header, ["---"] * len(header), *cells])


def _escape_markdown(name: str) -> str:
    """Escape Markdown and HTML in `name`, since member names derive from the user's categories."""
    return re.sub(
        r"[\\`*\[\]|~]|\b_|_\b", lambda match: f"\\{match[0]}", html.escape(" ".join(name.split()), False)
    )
