"""Read a table of measured points: x, y and a distance."""

import logging
import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from sigmadepth.common.errors import InputError
from sigmadepth.common.files import read_text
from sigmadepth.data.discovery.names import PHOTO_SUFFIXES, get_suffix
from sigmadepth.data.formats.tables import UNIT_PATTERN, Schema, TableReader, get_unit_scale, parse_number

log = logging.getLogger(__name__)

TABLE_SUFFIXES = frozenset({".csv", ".tsv", ".txt"})
_AXES = [("x", "y"), ("u", "v"), ("pixelx", "pixely"), ("col(umn)?", "row")]
_SCHEMA = Schema(
    titles={name: name for names in _AXES for name in names}
    | {"metres": rf"depth|z|distance|dist|d|range|{UNIT_PATTERN}", "unit": "units?"}
    | {"photo": r"(image|img|photo|frame|file|rgb)(id|name|path|number|index)?"},
    required=[(*names, "metres") for names in _AXES],
    value=re.compile(rf"(?i)([-+]?[.,]?\d(?:[\d.,'’]|\s\d{{3}})*(?:e[-+]?\d+)?)\s*({UNIT_PATTERN})?"),
    is_numeric=True,
)


def read_point_table(path: Path, depth_scale: float | None) -> tuple[np.ndarray, list[int], bool]:
    """Return x, y and metres [N, 3], the line of each point, and whether all their units were stated."""
    table = TableReader(read_text(path, 32 * 2**20), _SCHEMA)
    rows = dict(table.read_rows())
    if table.skipped_rows:
        log.warning("%s: skipped a total or a comment in %s", path, ", ".join(table.skipped_rows[:5]))
    if {table.units.get(name, "") for names in _AXES for name in names} - {"", "px", "pixel", "pixels"}:
        raise InputError("its header gives a position that is not in pixels; expected x,y,metres")
    columns = list(zip(*rows.values(), strict=True)) or [()] * (len(table.header) + 3)
    for index in set(range(len(table.header))) - set(table.required) if rows else ():
        _validate_other_column(table, index, columns)
    points = []
    for line, cells in rows.items():
        x, y, distance = (cells[index] for index in table.required)
        # An empty cell in a unit column is an unknown unit, since it may mean "as above".
        unit = cells[table.columns["unit"]] or "?" if "unit" in table.columns else ""
        try:
            metres, scale = parse_distance(distance, unit, table.units.get("metres", ""), depth_scale)
            points.append((parse_number(x, "x"), parse_number(y, "y"), metres, scale or 0))
        except InputError as error:
            raise InputError(f"row {line}: {error}") from error
    values = np.array(points).reshape(-1, 4)
    # Only pixels and small units reach the thousands.
    for index in table.required[: 3 if (values[:, 3] >= 100).any() else 2]:
        validate_separators(columns[index])
    return values[:, :3], list(rows), bool(values[:, 3].all())


def parse_distance(
    text: str, row_unit: str = "", title_unit: str = "", depth_scale: float | None = None
) -> tuple[float, float | None]:
    """Return the metres in a distance such as "2,5" or "250 cm", and the units per metre that were stated."""
    number, cell_unit = match.groups("") if (match := _SCHEMA.value.fullmatch(text)) else (text, "")
    units = [unit for unit in (cell_unit or title_unit, row_unit) if unit]
    scales = {get_unit_scale(unit.lower()) for unit in units}
    if None in scales or len(scales) > 1:
        raise InputError(f"expected one unit of m, cm, mm, ft, in or yd, but got {' and '.join(units)}")
    scale = scales.pop() if scales else depth_scale
    if depth_scale and scale and not cell_unit and abs(scale / depth_scale - 1) > 0.001:
        raise InputError(f"its unit is {units[0]}, but depth_scale is {depth_scale:g}; remove one of them")
    return parse_number(number, "distance") / (scale or 1), scale


def validate_separators(cells: Sequence[str]) -> None:
    """Refuse numbers such as 1,250, unless another of `cells` shows that its separator is a decimal one."""
    for separator, other in (".,", ",."):
        numbers = [cell for cell in cells if separator in cell and other not in cell]
        if numbers and all(re.fullmatch(r"([1-9][.,]|[1-9]\d,)\d{3}\D*", cell) for cell in numbers):
            raise InputError(f"'{numbers[0]}' can be read in two ways; write no thousands separator")


def _validate_other_column(table: TableReader, index: int, columns: list[tuple[str, ...]]) -> None:
    """Refuse a column that cannot be ignored without changing the meaning of the points."""
    cells = set(columns[index]) - {""}
    if len(cells) > 1 and (index == table.columns.get("photo") or get_suffix(min(cells)) in PHOTO_SUFFIXES):
        raise InputError(f"holds the points of {len(cells)} photos; expected one file for each photo")
    if cells and index != table.columns.get("unit") and all(get_unit_scale(cell.lower()) for cell in cells):
        raise InputError(f"the column '{table.header[index]}' holds units; name it unit, or remove it")
    if table.delimiter == "," and index == max(table.required) + 1:
        # `20,40,2,5` under `x,y,metres,note` is ambiguous, unless a row such as `20,40,2.5,7` explains it.
        pairs = zip(columns[table.required[2]], columns[index], strict=True)
        distances = [distance for distance, cell in pairs if _SCHEMA.value.fullmatch(cell)]
        if distances and all(map(str.isdecimal, distances)) and min(map(float, distances)) < 100:
            raise InputError(
                f"the distance {distances[0]} and the number under '{table.header[index]}' may be one number "
                "with a decimal comma; use decimal points, as in 2.0, or separate the cells by semicolons"
            )
