"""Read lists of pairs: CSV with or without a header, and the text lists of CIL, BTS, TUM and Monodepth2."""

import re
import sys
from functools import lru_cache
from pathlib import Path

from sigmadepth.common.errors import InputError
from sigmadepth.common.files import read_text
from sigmadepth.common.paths import casefold_name
from sigmadepth.data.cameras.intrinsics import FieldOfView
from sigmadepth.data.depth.units import validate_depth_scale
from sigmadepth.data.discovery.layouts import Layout
from sigmadepth.data.discovery.listing import Listing, PairRow
from sigmadepth.data.discovery.names import DATA_SUFFIXES, SPREADSHEET_SUFFIXES, rank_name
from sigmadepth.data.formats.tables import Schema, TableReader, get_unit_scale, parse_number
from sigmadepth.data.limits import MAX_LIST_BYTES, MAX_PAIRS

_FILE = rf"(?:None|.*?\.(?i:{'|'.join(name[1:] for name in DATA_SUFFIXES)}))"
_SCHEMA = Schema(
    titles={
        "rgb": r"(rgb|image|img|colou?r|photo|rgbimage)s?(path|file|filename|name)?",
        "depth": r"(depth|depthmap|depthimage|gt|groundtruth|gtdepth)s?(path|file|filename|name)?",
        "category": r"category|class|room(type|category)|scene(type|category)",
        "scene": r"(scene|sequence)(id|name)?",
        "split": r"split",
        "depth_scale": r"(depth)?scale|unitspermet(re|er)",
        "unit": r"(depth)?units?",
        "depth_orientation": r"depthorientation",
        "fov": r"(h|horizontal)?(fov|fieldofview)x?(deg|degrees)?",
    },
    required=[("rgb", "depth")],
    value=re.compile(_FILE),
)
_MISSING_VALUES = frozenset({"", "na", "n/a", "#n/a", "nan", "none", "null", "-"})
# `rgb depth …` of CIL and BTS, `time rgb time depth` of TUM, or `0 depth/0.png 0 rgb/0.png` of ICL-NUIM.
_SPACED_ROW = re.compile(
    rf"(\d+\.\d+ |\d+ (?=[./]*(?:depth|rgb)/))?({_FILE}) (?(1)[\d.]+ )({_FILE})(?: (.*))?"
)
_BTS_FOCAL = re.compile(r"[1-9]\d{1,3}(\.\d+)?")
# Any other note in the title, as in `fov (vertical)`, names another angle.
_FOV_UNITS = frozenset({"", "°", "deg", "degrees", "horizontal"})
_MONODEPTH2_ROW = re.compile(r"\s*(\S*/)?([^/\s]+_sync)[ \t]+(\d+)[ \t]+([lr])(?!\S)")


def read_list(path: Path, layout: Layout) -> Listing:
    """Return the rows of the list at `path`. Each row that cannot be parsed is one of its `problems`."""
    if path.suffix.lower() in DATA_SUFFIXES | SPREADSHEET_SUFFIXES:
        raise InputError(f"{path}: is a single file or a spreadsheet; pass its directory, or save it as CSV")
    text = read_text(path, MAX_LIST_BYTES)
    if max(text.count("\n"), text.count("\r")) > MAX_PAIRS + 1:
        raise InputError(f"{path}: over the limit of {MAX_PAIRS:,} rows")
    listing = Listing(path, [])
    try:
        (_read_monodepth2 if _MONODEPTH2_ROW.match(text, 0, 1000) else _read_table)(listing, text, layout)
    except InputError as error:
        raise InputError(f"{path}: {error}") from error
    return listing


def _set_roots(listing: Listing, layout: Layout, sample_files: list[str]) -> None:
    """Set the base of all paths to the list's directory or its parent. A choice per row could mix up files."""
    directory = listing.source.absolute().parent
    for base in (directory, directory.parent, directory):
        listing.roots = [base, *(base / root for root in layout.roots if (base / root).is_dir())]
        if any(map(listing.find, sample_files)):
            return


def _read_table(listing: Listing, text: str, layout: Layout) -> None:
    table = TableReader(text, _SCHEMA)
    columns = table.columns
    if table.units.get("fov", "") not in _FOV_UNITS:
        del columns["fov"]
    title_unit = table.units.get("depth", "")
    without_depth = []
    for line, cells in table.read_rows():
        focal = ""
        if table.delimiter == " " and not table.header:  # the file names may contain spaces too
            match = _SPACED_ROW.fullmatch(" ".join(cells))
            cells = [match[2], match[3]] if match else ["", ""]
            focal = match.groups("")[3] if match else ""
        if not columns:
            indices = (0, 1) if table.delimiter == " " else table.required
            indices = sorted(indices, key=lambda index: (cells[index] == "None", rank_name(cells[index])))
            columns = dict(zip(("rgb", "depth"), indices, strict=True))
        values = {name: cells[index] for name, index in columns.items()}
        try:
            if values["depth"] == "None":  # BTS marks a frame without ground truth this way
                without_depth.append(f"row {line}")
            else:
                listing.rows.append(_parse_row(line, values, title_unit, focal))
        except InputError as error:
            listing.problems.append(f"{listing.source}, row {line}: {error}")
    unused = [title for index, title in enumerate(table.header) if title and index not in columns.values()]
    listing.note_skipped(unused, "column(s)")
    listing.note_skipped(without_depth, "row(s) whose depth is None")
    listing.note_skipped(table.skipped_rows, "comment(s) with a file name")
    _set_roots(listing, layout, [row.rgb for row in listing.rows[:200]])


def _parse_row(line: int, values: dict[str, str], title_unit: str, focal: str) -> PairRow:
    for name in ("rgb", "depth"):
        if "." not in values[name]:
            raise InputError(f"has no {name} file")
    orientation = _normalize_label(values.get("depth_orientation", ""))
    if orientation not in (None, "upright", "stored"):
        raise InputError(f"depth_orientation must be 'upright' or 'stored', but got '{orientation}'")
    return PairRow(
        values["rgb"].replace("\\", "/"),
        values["depth"].replace("\\", "/"),
        line,
        _normalize_label(values.get("category", "")),
        _normalize_label(values.get("scene", "")),
        _normalize_label(values.get("split", "")),
        _parse_scale(values.get("depth_scale", ""), values.get("unit") or title_unit),
        orientation,
        fov=_parse_fov(values.get("fov", "")),
        listed_focal=float(focal) if focal and _BTS_FOCAL.fullmatch(focal) else None,
    )


@lru_cache(maxsize=4096)
def _normalize_label(cell: str) -> str | None:
    label = " ".join("".join(c if c.isprintable() else " " for c in casefold_name(cell)).split())
    return None if label in _MISSING_VALUES else sys.intern(label)


@lru_cache(maxsize=64)
def _parse_scale(cell: str, depth_unit: str) -> float | None:
    if cell.lower() in _MISSING_VALUES:
        return get_unit_scale(depth_unit.lower())
    if re.fullmatch(r"[1-9]\d{0,2}[.,]\d{3}", cell):
        raise InputError(f"depth_scale '{cell}' has an ambiguous separator; write it as in 1000 or 1")
    return validate_depth_scale(parse_number(cell, "depth_scale"))


@lru_cache(maxsize=64)
def _parse_fov(cell: str) -> float | None:
    if cell.lower() in _MISSING_VALUES:
        return None
    return FieldOfView(parse_number(cell.removesuffix("°"), "fov")).degrees


def _read_monodepth2(listing: Listing, text: str, layout: Layout) -> None:
    """Read rows of `directory frame l|r`, and omit the frames for which KITTI has no annotated depth."""
    frames = []
    for line, content in enumerate(text.splitlines(), 1):
        if match := _MONODEPTH2_ROW.fullmatch(content.rstrip()):
            date, drive, frame, side = match.groups("")
            camera = "image_02" if side == "l" else "image_03"
            depth = f"{drive}/proj_depth/groundtruth/{camera}/{frame:0>10}.png"
            scan = f"{date}{drive}/velodyne_points/data/{frame:0>10}.bin"
            depths = [scan] if layout.lidar else [depth, date + depth]
            frames.append((line, f"{date}{drive}/{camera}/data/{frame:0>10}", depths))
            if layout.lidar and side == "r":
                listing.problems.append(f"{listing.source}, row {line}: only the left camera is scored")
        elif content.strip():
            listing.problems.append(f"{listing.source}, row {line}: expected `directory frame l|r`")
    _set_roots(listing, layout, [f"{stem}.{end}" for _, stem, _ in frames[:20] for end in ("png", "jpg")])
    without_depth = []
    for line, stem, depths in frames:
        if path := next(filter(listing.find, depths), depths[0] if layout.lidar else None):
            rgb = stem + (".jpg" if listing.find(stem + ".jpg") else ".png")
            listing.rows.append(PairRow(rgb, path, line))
        else:
            without_depth.append(f"row {line}")
    listing.note_skipped(without_depth, "row(s) without annotated depth")
