"""Writes tables as CSV and LaTeX, and figures as image files, for use in a spreadsheet or a paper."""

import csv
import io
import re
from collections.abc import Iterable, Mapping, Sequence
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple
from unicodedata import normalize

from sigmadepth.common.output_files import delete_outdated_files, stage_output_file, validate_output_paths
from sigmadepth.report.tables import MetricsTable
from sigmadepth.store.run import Run
from sigmadepth.store.tensors import compute_digest

_LATEX_ESCAPES = str.maketrans(
    {char: "\\" + char for char in "&%$#_{}"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "`": r"\textasciigrave{}"}
    # At the start of a row, these would be parsed as arguments of the preceding line break.
    | {"[": "{[}", "*": "{*}"}
    # With babel's German option, this would be parsed as an umlaut.
    | {'"': r"\texttt{\char34}"}
    | {"δ": r"$\delta$", "↓": r"$\downarrow$", "↑": r"$\uparrow$", "±": r"$\pm$", "–": "--"}
)
# The accents and the non-ASCII letters that pdfLaTeX supports without a package.
_PDFLATEX_ACCENTS = "\u0300\u0301\u0302\u0303\u0304\u0306\u0307\u0308\u030a\u030b\u030c\u0327"
_PDFLATEX_LETTERS = "ßæÆœŒøØłŁı"


class ExportTarget(NamedTuple):
    """An output directory. `source` is a digest of the model and the data that the results describe."""

    directory: Path
    source: str


def create_export_target(directory: Path | None, model: object, data: object) -> ExportTarget | None:
    """Return the export target for the results of `model` on `data`, or None if `directory` is None.

    Args:
        directory: The output directory.
        model: A run, or any other identifier of the model.
        data: An identifier of the dataset.
    """
    if isinstance(model, Run):  # excludes detectors, since adding one invalidates no table
        model = model.manifest.model_dump_json(include={"members", "meta", "distilled"})
    return None if directory is None else ExportTarget(directory, compute_digest(model, data))


def export_tables(
    export: ExportTarget, tables: Iterable[MetricsTable], per_image: Sequence[dict[str, Any]] | None
) -> None:
    files = [(table.title, {"csv": format_csv(table), "tex": format_latex(table)}) for table in tables]
    if per_image:
        files.append(
            ("Per image", {"csv": _encode_csv([per_image[0], *(image.values() for image in per_image)])})
        )
    write_files(export, files)


def write_files(export: ExportTarget, files: Iterable[tuple[str, Mapping[str, bytes]]]) -> None:
    """Write each title's contents by suffix: "Room experts" gives room_experts.csv and room_experts.tex.

    Files previously exported for a different `export.source` are deleted, unless the user has modified them.
    """
    paths: dict[Path, bytes] = {}
    used_stems: set[str] = set()
    for title, contents in files:
        slug = "_".join(re.findall(r"[^\W_]+", title.casefold()))[:60]
        stem = next(
            stem
            for number in count(1)
            if (stem := slug if number == 1 else f"{slug}_{number}") not in used_stems
        )
        used_stems.add(stem)
        paths |= {export.directory / f"{stem}.{suffix}": content for suffix, content in contents.items()}
    validate_output_paths(*paths)
    for path, content in paths.items():
        with stage_output_file(path, export.source) as temporary_path:
            temporary_path.write_bytes(content)
    delete_outdated_files(export.directory, export.source)


def format_csv(table: MetricsTable) -> bytes:
    """Return `table` with JSON key names and unrounded values. `_std` columns are deviations over seeds."""
    std_keys = table.keys if table.std else ()
    header = [table.name_header, *table.keys, *(f"{key}_std" for key in std_keys)]
    rows = [
        [name, *map(values.get, table.keys), *(table.get_std(name, key) for key in std_keys)]
        for name, values in table.rows
    ]
    return _encode_csv([header, *rows])


def _encode_csv(rows: Iterable[Iterable[Any]]) -> bytes:
    def escape_formula(cell: Any) -> Any:
        """Prefix a string that a spreadsheet would evaluate as a formula (CSV injection)."""
        return f"'{cell}" if isinstance(cell, str) and re.match(r"\s*[=+\-@]|[\t\r]", cell) else cell

    text = io.StringIO()
    csv.writer(text, quoting=csv.QUOTE_NONNUMERIC).writerows(map(escape_formula, row) for row in rows)
    # Excel needs the byte order mark to read UTF-8.
    return text.getvalue().encode("utf-8-sig", "backslashreplace")


def format_latex(table: MetricsTable) -> bytes:
    r"""Return a `tabular` for `\input`, which needs no package."""
    header, *rows = (
        " & ".join([_escape_latex(name), *(re.sub("^-", "$-$", _escape_latex(value)) for value in values)])
        + r" \\"
        for name, *values in (table.header, *table.cells)
    )
    lines = [
        rf"\begin{{tabular}}{{l{'r' * len(table.keys)}}}",
        r"\hline",
        header,
        r"\hline",
        *rows,
        r"\hline",
    ]
    return "\n".join([*lines, r"\end{tabular}", ""]).encode()


def _escape_latex(text: str) -> str:
    printable = "".join(char if char.isprintable() else " " for char in normalize("NFC", text))
    # Two hyphens would become one dash.
    escaped = "-{}".join(part.translate(_LATEX_ESCAPES) for part in re.split(r"-(?=-)", printable))
    return "".join(
        char if _is_pdflatex_supported(char) else _format_unicode_fallback(char) for char in escaped
    )


def _is_pdflatex_supported(char: str) -> bool:
    is_accented = char < "\u0180" and normalize("NFD", char).rstrip(_PDFLATEX_ACCENTS).isascii()
    return is_accented or char in _PDFLATEX_LETTERS


def _format_unicode_fallback(char: str) -> str:
    """Emit `char` for XeLaTeX and LuaLaTeX, and its code point for pdfLaTeX, which would fail on it."""
    return rf"\ifdefined\Umathchar {char}\else(U+{ord(char):04X})\fi{{}}"
