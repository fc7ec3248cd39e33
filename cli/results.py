"""Print verdicts and tables and write them to files, in the main process only."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from sigmadepth.cli.options import OUTPUT_SECTION
from sigmadepth.cli.terminal import print_escaped
from sigmadepth.common.progress import is_main_process

if TYPE_CHECKING:
    from sigmadepth.report.exports import ExportTarget
    from sigmadepth.report.tables import MetricsTable


ExportDirectory = Annotated[
    Path | None,
    typer.Option(
        "--export",
        metavar="DIRECTORY",
        help="Also write each table to this directory as CSV and LaTeX, and any figures as image files.",
        rich_help_panel=OUTPUT_SECTION,
    ),
]


def validate_result_paths(*files: Path | None, export: Path | None = None) -> None:
    """Raise `InputError` before the computation if `files` or the `export` directory cannot be written."""
    from sigmadepth.common.output_files import validate_output_paths

    validate_output_paths(*files, *(export / name for name in ("depth.csv", "depth.tex") if export))


def emit_results(
    tables: Sequence["MetricsTable"],
    summary: dict[str, Any],
    json_file: Path | None = None,
    export: "ExportTarget | None" = None,
) -> None:
    from sigmadepth.common.output_files import write_results
    from sigmadepth.report.exports import export_tables

    if not is_main_process():
        return
    try:
        _print_results(tables, summary)
    finally:  # a reader such as `head` may have closed the pipe
        if json_file is not None:
            write_results(json_file, summary)
        if export is not None:
            export_tables(export, tables, summary.get("per_image"))


def _print_results(tables: Sequence["MetricsTable"], summary: dict[str, Any]) -> None:
    from sigmadepth.evaluate.verdicts import format_verdicts
    from sigmadepth.report.tables import ARROW_LEGEND, format_seen_notice

    if "seen_in_training" in summary:
        print_escaped(format_seen_notice(summary))
        print_escaped("")
    for verdict in format_verdicts(summary):
        print_escaped(f"{verdict.question} {verdict.answer}")
        print_escaped(f"  {verdict.evidence}")
    print_escaped(ARROW_LEGEND)
    for table in tables:
        # Never wrapped or cut to the terminal's width, which would garble metrics.
        widths = [max(map(len, column)) for column in zip(table.header, *table.cells, strict=True)]
        print_escaped("")
        print_escaped(table.title)
        for first_cell, *other_cells in (table.header, ["─" * width for width in widths], *table.cells):
            print_escaped("  ".join([first_cell.ljust(widths[0]), *map(str.rjust, other_cells, widths[1:])]))
        if table.note:
            print_escaped(table.note)
