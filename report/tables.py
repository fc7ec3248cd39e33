"""Builds the metric tables for the terminal, the report and exported files."""

import math
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from sigmadepth.evaluate.verdicts import find_sole_member
from sigmadepth.report.columns import COLUMNS, METHOD_DESCRIPTIONS, TableColumn

DEPTH_COLUMNS = ("sirmse", "rmse", "mae", "rel", "delta1", "delta2", "delta3", "edge_f1")
_INTERVAL_SCORE_COLUMNS = ("interval_score", "interval_score_constant")
UNCERTAINTY_COLUMNS = (
    "pa",
    "pu",
    "pavpu",
    "ause",
    "aurg",
    "nll",
    "coverage50",
    "coverage90",
    *_INTERVAL_SCORE_COLUMNS,
)
COMPONENT_COLUMNS = ("coverage90", "width90", "width90_constant", *_INTERVAL_SCORE_COLUMNS, "ranking")
POINT_COLUMNS = ("sirmse", "rmse", "rel", "delta1", "coverage90", "width90")
ROBUSTNESS_COLUMNS = (
    "scale_ratio",
    "rel",
    "coverage90",
    "width90",
    "flagged",
    "rel_no_camera",
    "coverage90_no_camera",
    "width90_no_camera",
)
OOD_COLUMNS = ("auroc", "aupr_in", "aupr_out", "fpr95", "flagged_familiar", "flagged_unfamiliar")
WORST_IMAGE_COUNT = 5
ARROW_LEGEND = "In the tables, ↓ means that lower is better, and ↑ that higher is."


class MetricsTable(NamedTuple):
    """Metrics by row name.

    Attributes:
        title: Also determines the names of the exported files.
        name_header: The heading of the column of row names.
        keys: The metrics to show, in column order.
        rows: The name and the metrics of each row. Names may repeat.
        std: The standard deviations over seeds, by row name and key.
        note: The caption.
    """

    title: str
    name_header: str
    keys: Collection[str]
    rows: Collection[tuple[str, Mapping[str, Any]]]
    std: Mapping[str, Mapping[str, Any]] = {}
    note: str = ""

    @property
    def header(self) -> list[str]:
        return [self.name_header, *(_get_column(key).label for key in self.keys)]

    @property
    def cells(self) -> list[list[str]]:
        return [
            [name, *(_format_cell(key, values.get(key), self.get_std(name, key)) for key in self.keys)]
            for name, values in self.rows
        ]

    def get_std(self, name: str, key: str) -> float | None:
        return self.std.get(name, {}).get(key)

    @property
    def terms(self) -> dict[str, str]:
        """The descriptions of the table's methods and columns."""
        methods = [name for name, _ in self.rows if self.title == "Depth" and name in METHOD_DESCRIPTIONS]
        columns = {
            column.label: column.description for column in map(_get_column, self.keys) if column.description
        }
        return {name: METHOD_DESCRIPTIONS[name] for name in methods} | columns


def _get_column(key: str) -> TableColumn:
    return COLUMNS.get(key) or TableColumn(key.replace("_", " "))


def _format_cell(key: str, value: float | None, std: float | None) -> str:
    format_spec = _get_column(key).format_spec
    if value is None:
        return "–"
    return f"{value:{format_spec}}" + (
        "" if std is None or key == "images" else f" ± {std:{format_spec.lstrip('+')}}"
    )


def format_seen_notice(summary: dict[str, Any]) -> str:
    """Return the sentence that states how many scored images overlap with the model's training data."""
    image_count = summary["images"]
    seen_count = summary["seen"]
    trained_count = summary["seen_in_training"]
    if seen_count is None:
        return f"The model does not record its training images, so it may have seen some of these {image_count} images."
    unknown_members = ", ".join(summary["members_of_unknown_data"])
    caveat = (
        f" It is not known what these members were trained on: {unknown_members}." if unknown_members else ""
    )
    if not seen_count:
        return f"The run has seen 0 of these {image_count} images.{caveat}"
    if not (trained_count or summary["meta_fitted_to_held_out"]):
        return (
            f"The run has seen {seen_count} of these {image_count} images, but only to calibrate sigma. "
            f"No network trained on them, and the scores of sigma are optimistic.{caveat}"
        )
    held_out_count = seen_count - trained_count
    counts_by_clause = {
        f"it trained on {trained_count}": trained_count,
        f"its meta-model and calibration were fitted to {held_out_count}": held_out_count,
    }
    details = ", and ".join(clause for clause, count in counts_by_clause.items() if count)
    return f"The run has seen {seen_count} of these {image_count} images: {details}. The scores are optimistic.{caveat}"


def get_prediction_name(summary: dict[str, Any]) -> str:
    """Return the display name of the method "meta"."""
    return "ensemble" if len(summary["members"]) > 1 else "model"


def select_display_methods(summary: dict[str, Any], metrics: dict[str, Any] | None = None) -> dict[str, Any]:
    """Return the methods of `metrics` (by default, of `summary`) by display name.

    With one member, the rules and oracles equal the base and are omitted. The base is included only if it differs
    from the prediction, as after sharpening.
    """
    metrics = summary if metrics is None else metrics
    summary_methods = summary["methods"]
    names = list(summary_methods) if len(summary["members"]) > 1 else ["meta"]
    if names == ["meta"] and not math.isclose(
        summary_methods.get("base", summary_methods["meta"])["rel"],
        summary_methods["meta"]["rel"],
        rel_tol=1e-5,
    ):
        names.append("base")
    methods = {
        get_prediction_name(summary) if name == "meta" else name: metrics["methods"][name] for name in names
    }
    return methods | ({"distilled": metrics["distilled"]} if metrics.get("distilled") else {})


def format_scored_notice(summary: dict[str, Any]) -> str:
    """Return the sentences that state the image, scene and seed counts."""
    sentences = [
        f"{_format_count(summary['images'], 'image')} of {_format_count(summary['scenes'], 'scene')} scored."
    ]
    if summary["skipped"]:
        sentences.append(f"{summary['skipped']} more have no valid depth.")
    if "seeds" in summary:
        sentences.append(
            f"Each figure is the mean ± the standard deviation over {_format_count(summary['seeds'], 'seed')}."
        )
    return " ".join(sentences)


def _format_count(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"


def _format_depth_note(summary: dict[str, Any]) -> str:
    name = get_prediction_name(summary)
    sentences = [
        format_scored_notice(summary),
        f"The {name} is what predict gives, and is called meta in the JSON.",
    ]
    if summary["points"]:
        sentences.append(
            f"It is corrected by {max(map(int, summary['points']))} measured points, and no other row is."
        )
    elif summary["alignment"] == "inverse":
        sentences.append(
            "The depth is relative, so a scale and a shift of its inverse are fitted to each truth."
        )
    elif summary["alignment"] == "median":
        sentences.append("Each prediction is first scaled to the median of its truth.")
    if sole_member := find_sole_member(summary):
        sentences.append(f"It is {sole_member} alone, since no other member has any weight.")
    elif name == "ensemble" and summary["rule"] not in (None, "unet"):
        sentences.append(f"It applies the rule {summary['rule']} to the members that have any weight.")
    if name == "model" and "base" in select_display_methods(summary) and not summary["points"]:
        sentences.append("The run has one member, and base is its depth before the edges are sharpened.")
    return " ".join(sentences) + " The pixel oracle reads the truth." * (name == "ensemble")


def build_depth_tables(summary: dict[str, Any]) -> list[MetricsTable]:
    std = summary.get("spread", {})
    is_ensemble = len(summary["members"]) > 1
    methods = select_display_methods(summary)
    method_std = select_display_methods(summary, std) if std else {}
    gains = {
        name: row | dict(zip(("gain_low", "gain_high"), row["gain_interval"] or (), strict=False))
        for name, row in methods.items()
        if is_ensemble and "gain" in row and name != "base"
    }
    tables = [
        MetricsTable(
            "Depth", "method", DEPTH_COLUMNS, methods.items(), method_std, _format_depth_note(summary)
        ),
        MetricsTable(
            "Gain on the base",
            "method",
            ("sirmse", "gain", "gain_low", "gain_high"),
            gains.items(),
            note="The range is the gain's 95% confidence interval, from a paired bootstrap over scenes. "
            "A gain whose range includes 0 may be chance.",
        ),
        MetricsTable(
            "Uncertainty",
            "method",
            UNCERTAINTY_COLUMNS,
            [(name, row) for name, row in methods.items() if "pavpu" in row],
            method_std,
            'The columns "in 50%" and "in 90%" are the shares of pixels inside those intervals. A dash means that '
            "too few scenes were held out for one. A useful sigma has an interval score below the constant score.",
        ),
        MetricsTable(
            "Robustness",
            "photo",
            ROBUSTNESS_COLUMNS,
            summary.get("robustness", {}).items(),
            note="Zooms and other aspect ratios are centre crops of the frames, so they have other sizes.",
        ),
        MetricsTable(
            "Scale and shape",
            "error",
            COMPONENT_COLUMNS,
            _build_component_rows(methods).items(),
            _build_component_rows(method_std),
            "The scale error is one factor for each image, and the shape error is the rest. Widths and scores are "
            "those of the 90% interval in log depth, each beside that of a constant share of depth.",
        ),
        build_points_table(summary["points"], get_prediction_name(summary)),
        MetricsTable(
            "Members",
            "member",
            ("sirmse", "share"),
            summary["members"].items() if is_ensemble else (),
            std.get("members", {}),
            summary["collapse"] or "",
        ),
        MetricsTable(
            "Room experts",
            "group",
            ("images", "base", "expert", "expert_on_all"),
            summary["experts"].items(),
            std.get("experts", {}),
            "The siRMSE of the base and of each expert on the expert's own group, and of the expert on all images.",
        ),
        MetricsTable(
            "Filters",
            "member",
            next(iter(summary["filters"].values()), ()),
            summary["filters"].items(),
            std.get("filters", {}),
            "Each member's siRMSE when the scored images are filtered as the column says. Lower is better.",
        ),
        build_worst_images_table(summary),
    ]
    return [table for table in tables if table.rows]


def build_worst_images_table(summary: dict[str, Any]) -> MetricsTable:
    images = sorted(summary["per_image"] or (), key=lambda image: -(image["sirmse"] or 0))[:WORST_IMAGE_COUNT]
    rows = [(image["name"], image) for image in images]
    note = "These images have the highest siRMSE. The JSON and the exported files have a row for every image."
    return MetricsTable("Worst images", "image", ("sirmse", "rmse", "rel", "delta1"), rows, note=note)


def _build_component_rows(methods: dict[str, Any]) -> dict[str, Any]:
    return {
        f"{name}, {component}": {key: row[prefix + key] for key in COMPONENT_COLUMNS}
        for name, row in methods.items()
        for component, prefix in (("whole", ""), ("shape", "shape_"), ("scale", "scale_"))
        if "shape_ranking" in row and name != "base"
    }


def build_points_table(summary_by_count: dict[str, Any], prediction: str) -> MetricsTable:
    rows = {
        f"{count}, {prediction if name == 'meta' else name}": metrics
        for count, summary in summary_by_count.items()
        for name, metrics in summary["methods"].items()
    }
    sentences = [
        "Each image's points are taken from its truth, and its other pixels are scored. none ignores the points, "
        f"interpolation ignores the networks, and {prediction} fuses both."
    ]
    sentences += [
        f"The {prediction} refused {count} points for {summary['refused']} images, which count with median scaling."
        for count, summary in summary_by_count.items()
        if summary["refused"]
    ]
    return MetricsTable(
        "Measured points", "points, method", POINT_COLUMNS, rows.items(), note=" ".join(sentences)
    )


def build_ood_tables(summary: dict[str, Any]) -> list[MetricsTable]:
    note = (
        f"{summary['familiar']} familiar images, which count as positive, and {summary['unfamiliar']} unfamiliar. "
        f"The last two columns are the shares flagged at the run's threshold. Predictions use {summary['default']}."
    )
    if summary["seen"]:
        note = f"The run has seen {summary['seen']} of the familiar images, which flatters every detector. {note}"
    tables = [
        MetricsTable("Unfamiliar images", "detector", OOD_COLUMNS, summary["methods"].items(), note=note)
    ]
    if corruptions := summary.get("corruptions"):
        errors = ", ".join(f"{name} {score:.3f}" for name, score in corruptions["sirmse"].items())
        columns = next(iter(corruptions["methods"].values()))
        note = (
            "AUROC against the clean images, and Spearman's correlation of the score with the base's siRMSE "
            f"over the clean images and over all. Its siRMSE is: {errors}."
        )
        tables.append(
            MetricsTable("Corrupted images", "detector", columns, corruptions["methods"].items(), note=note)
        )
    return tables


def build_prediction_tables(summary: dict[str, Any]) -> list[MetricsTable]:
    conditions = {
        format_scored_notice(summary): True,
        f"Each was aligned to its truth ({summary['alignment']}).": summary["alignment"],
        f"{summary['holes']:.2%} of pixels have no prediction, and count as 1 mm.": summary["holes"],
    }
    note = " ".join(sentence for sentence, applies in conditions.items() if applies)
    methods = summary["methods"]
    tables = [MetricsTable("Depth", "method", DEPTH_COLUMNS, methods.items(), note=note)]
    if any("pavpu" in method for method in methods.values()):
        note = "Intervals are those of a Gaussian in log depth."
        tables.append(MetricsTable("Uncertainty", "method", UNCERTAINTY_COLUMNS, methods.items(), note=note))
    return [*tables, build_worst_images_table(summary)]
