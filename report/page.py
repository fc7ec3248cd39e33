"""Renders the self-contained HTML report of a run."""

import base64
import io
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import matplotlib
from jinja2 import Environment
from matplotlib.figure import Figure
from matplotlib.text import Text

from sigmadepth.common.fonts import choose_font, get_default_font
from sigmadepth.common.output_files import stage_output_file
from sigmadepth.evaluate.metrics.methods import SIRMSE_INDEX
from sigmadepth.evaluate.ood import OodScorer
from sigmadepth.evaluate.scoring import ImageScores, Scorer
from sigmadepth.evaluate.verdicts import find_sole_member, format_verdicts
from sigmadepth.ood.reconstruction import RawReconstruction
from sigmadepth.report import pictures, plots
from sigmadepth.report.exports import ExportTarget, write_files
from sigmadepth.report.tables import (
    ARROW_LEGEND,
    WORST_IMAGE_COUNT,
    build_depth_tables,
    build_ood_tables,
    format_scored_notice,
    format_seen_notice,
    get_prediction_name,
    select_display_methods,
)

TEMPLATE_PATH = Path(__file__).with_name("page.html")
# Labels contain user file names, in which dollar signs must not be parsed as mathtext.
MATPLOTLIB_STYLE: Any = {"text.parse_math": False, "axes.formatter.use_mathtext": False, "font.size": 9}
_COLOUR_LEGEND = (
    "Grey pixels have no true depth. Cyan and pink ones lie beyond the tips of a colour bar, whose label says "
    "how far."
)


class _ReportFigure(NamedTuple):
    title: str
    caption: str
    figure: Figure
    # The format of the embedded image: "png" or "jpeg".
    image_format: str = "png"


def write_report(
    path: Path,
    scorer: Scorer,
    scores: Sequence[ImageScores],
    summary: dict[str, Any],
    ood: OodScorer | None = None,
    export: ExportTarget | None = None,
) -> None:
    """Write the HTML report to `path`.

    Args:
        path: The output file.
        scorer: The scorer of a run, used to predict the example images.
        scores: The result of `scorer.score()`.
        summary: The summary of `scores`, with the key "ood" if `ood` is set.
        ood: If set, adds the section on out-of-distribution detection.
        export: If set, each figure is also written to its directory.
    """
    run = scorer.run
    tables = {table.title: table for table in build_depth_tables(summary)}
    ranked = _sort_by_descending_error(scores)
    files = []
    assert run is not None

    def build_section(titles: Iterable[str], figures: Iterable[_ReportFigure]) -> list[Any]:
        items: list[Any] = [tables.pop(title) for title in titles if title in tables]
        for title, caption, figure, image_format in figures:
            _apply_fallback_fonts(figure)
            content = _encode_figure(figure, image_format)
            data_url = f"data:image/{image_format};base64,{base64.b64encode(content).decode()}"
            width = round(90 * figure.get_figwidth())
            items.append({"title": title, "caption": caption, "source": data_url, "width": width})
            if export is not None and image_format == "png":
                files.append((title, {"png": content, "pdf": _encode_figure(figure, "pdf")}))
            elif export is not None:
                files.append((title, {"jpg": content}))
        return items

    with matplotlib.rc_context(MATPLOTLIB_STYLE):
        sections = {
            "Worst images": build_section(["Worst images"], [_create_worst_error_figure(scorer, ranked)]),
            "Accuracy": build_section(
                ["Depth", "Gain on the base", "Measured points", "Members", "Room experts"], []
            ),
            "Uncertainty": build_section(
                ["Uncertainty", "Scale and shape"], _create_uncertainty_figures(scores, summary)
            ),
            "Examples": build_section([], _create_example_figures(scorer, ranked)),
            "Filters": build_section(["Filters"], _create_filter_figures(scorer, ranked)),
            "Training": build_section([], _create_training_figures(run.read_histories(), run.meta.rule)),
            "Unfamiliar images": [
                *build_ood_tables(summary["ood"]),
                *build_section([], _create_ood_figures(ood)),
            ]
            if ood
            else [],
        }
    page = (
        Environment(autoescape=True)
        .from_string(TEMPLATE_PATH.read_text("utf-8"))
        .render(
            name=run.directory.resolve().name,
            data=scorer.pairs.source.name,
            manifest=run.manifest,
            scored=format_scored_notice(summary),
            seen=format_seen_notice(summary),
            verdicts=format_verdicts(summary),
            directions=ARROW_LEGEND,
            summary=summary,
            prediction=get_prediction_name(summary),
            sole_member=find_sole_member(summary),
            sections={title: items for title, items in sections.items() if items},
        )
    )
    with stage_output_file(path) as temporary_path:
        temporary_path.write_text(page, encoding="utf-8", errors="backslashreplace")
    if export is not None:
        write_files(export, files)


def write_example(path: Path, scorer: Scorer, scores: Sequence[ImageScores]) -> None:
    """Save a figure of the predictions for the image with the median siRMSE."""
    image = _select_median_image(_sort_by_descending_error(scores))
    with matplotlib.rc_context(MATPLOTLIB_STYLE), stage_output_file(path) as temporary_path:
        figure = pictures.plot_prediction_maps(scorer, image.index, show_members=False)
        _apply_fallback_fonts(figure)
        figure.savefig(temporary_path, dpi=110)


def _apply_fallback_fonts(figure: Figure) -> None:
    """Make users' names legible whose characters the default font lacks."""
    for label in figure.findobj(Text):
        text, font = choose_font(label.get_text())
        label.set_text(text)
        if font != get_default_font():
            label.get_fontproperties().set_file(font)


def _encode_figure(figure: Figure, image_format: str) -> bytes:
    buffer = io.BytesIO()
    options: dict[str, Any] = {"pil_kwargs": {"quality": 85}} if image_format == "jpeg" else {}
    figure.savefig(buffer, format=image_format, dpi=130, **options)
    return buffer.getvalue()


def _sort_by_descending_error(scores: Iterable[ImageScores]) -> list[ImageScores]:
    return sorted(scores, key=lambda image: -image.methods["meta"].metrics[SIRMSE_INDEX])


def _select_median_image(ranked: Sequence[ImageScores]) -> ImageScores:
    return ranked[(len(ranked) - 1) // 2]


def _create_worst_error_figure(scorer: Scorer, ranked: Sequence[ImageScores]) -> _ReportFigure:
    figure = pictures.plot_error_maps(scorer, [image.index for image in ranked[:WORST_IMAGE_COUNT]])
    caption = f"These are the rows of the table, in order. {_COLOUR_LEGEND}"
    return _ReportFigure("Errors of the worst images", caption, figure, "jpeg")


def _create_example_figures(scorer: Scorer, ranked: Sequence[ImageScores]) -> Iterator[_ReportFigure]:
    examples = {
        "Typical image": _select_median_image(ranked),
        "Best image": ranked[-1],
        "Worst image": ranked[0],
    }
    for group in sorted({image.group for image in ranked if image.group is not None}):
        examples[f"Typical image of {group}"] = _select_median_image(
            [image for image in ranked if image.group == group]
        )
    legend_text = _COLOUR_LEGEND
    if len(scorer.ensemble.active_names) > 1:
        legend_text += (
            " The lower rows show the weight of each member that has any, with its mean and standard deviation, "
            "and its sigma. "
            "Unless the weights are equal, a map shows the heaviest member in its frame's colour, and ties in grey."
        )
    for title, image in examples.items():
        sirmse = image.methods["meta"].metrics[SIRMSE_INDEX]
        caption = f"{scorer.pairs[image.index].name} has an siRMSE of {sirmse:.3f}. {legend_text}"
        yield _ReportFigure(
            title, caption.strip(), pictures.plot_prediction_maps(scorer, image.index), "jpeg"
        )
        legend_text = ""


def _create_filter_figures(scorer: Scorer, ranked: Sequence[ImageScores]) -> Iterator[_ReportFigure]:
    for member_index in scorer.filtered_member_indices[1:]:
        member = scorer.records[member_index]
        for description, image in (("a typical", _select_median_image(ranked)), ("the worst", ranked[0])):
            caption = (
                f"The member {member.name} was trained with the filter {member.filter}. Each row gives it "
                f"{scorer.pairs[image.index].name} under one filter."
            )
            figure = pictures.plot_filter_maps(scorer, member_index, image.index)
            yield _ReportFigure(f"{member.name} on {description} image", caption, figure, "jpeg")


def _create_uncertainty_figures(
    scores: Sequence[ImageScores], summary: dict[str, Any]
) -> Iterator[_ReportFigure]:
    methods = select_display_methods(summary)
    yield _ReportFigure(
        "Calibration",
        "On the diagonal, intervals hold as often as they say. Below it they are too narrow.",
        plots.plot_calibration(methods),
    )
    names = {get_prediction_name(summary) if key == "meta" else key: key for key in scores[0].methods}
    uncertainties: dict[str, Any] = {
        name: [image.methods[key].uncertainty for image in scores]
        for name, key in names.items()
        if "pavpu" in methods.get(name, ())
    }
    yield _ReportFigure(
        "Sparsification",
        "The error that is left as the least certain pixels are removed. A solid line that stays level is a sigma "
        "that ranks no better than chance. AUSE is the area between a solid line and its dashed one.",
        plots.plot_sparsification(uncertainties),
    )


def _create_training_figures(histories: dict[str, dict[str, Any]], rule: str) -> Iterator[_ReportFigure]:
    if rule != "unet":  # any U-Net that was trained lost to a fixed rule
        histories = {name: history for name, history in histories.items() if not name.startswith("meta")}
    if histories:
        caption = (
            "Each stage is validated on held-out images: a room expert on those of its group, and a meta-model on "
            "those of its fold. Epoch 0 is before training, and is left out where it would flatten the curves."
        )
        yield _ReportFigure("Learning curves", caption, plots.plot_learning_curves(histories))
    if "meta0" in histories:
        caption = "The weights that the first meta-model gives the members on held-out images."
        yield _ReportFigure("Weights during training", caption, plots.plot_weight_curves(histories["meta0"]))


def _create_ood_figures(ood: OodScorer) -> Iterator[_ReportFigure]:
    yield _ReportFigure(
        "Scores", "Images to the right of the threshold are flagged.", plots.plot_score_histograms(ood)
    )
    yield _ReportFigure("ROC curves", "Nearer the top left corner is better.", plots.plot_roc_curves(ood))
    for detector in ood.detector_set.detectors.values():
        if isinstance(detector, RawReconstruction):
            caption = "Each image, the image decoder's copy of it, and their difference."
            yield _ReportFigure(
                "Reconstructions", caption, pictures.plot_reconstructions(ood, detector), "jpeg"
            )
            break
    name = str(ood.run.manifest.default_detector)
    caption = (
        f"The familiar images that {name} scores highest, and the unfamiliar ones that it scores lowest."
    )
    yield _ReportFigure("Worst cases", caption, pictures.plot_ood_failures(ood, name), "jpeg")
