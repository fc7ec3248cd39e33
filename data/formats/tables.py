"""Read delimited text against a declared schema. Pair lists and point tables both use this reader."""

import csv
import re
from collections.abc import Iterator
from functools import lru_cache
from itertools import islice, takewhile
from typing import NamedTuple

from sigmadepth.common.errors import InputError

_UNITS_PER_METRE = {
    r"m|met(?:re|er)s?": 1.0,
    r"cm|centimet(?:re|er)s?": 100.0,
    r"mm|millimet(?:re|er)s?": 1000.0,
    r"ft|feet|foot": 1 / 0.3048,
    r"in|inch(?:es)?": 1 / 0.0254,
    r"yds?|yards?": 1 / 0.9144,
}
UNIT_PATTERN = "|".join(_UNITS_PER_METRE)
_TITLE = re.compile(rf"(?s)(.*?)(?:\s*[(\[](.*)[)\]]|[\s_](?:in[\s_])?(px|{UNIT_PATTERN}))?")
_THOUSANDS_SEPARATOR = re.compile(r"[\s'’](?=\d{3})|[.,](?=\d{3}[.,])")
_TOTAL_LABELS = frozenset({"total", "totals", "total:", "grand total", "sum", "mean", "average"})


class Schema(NamedTuple):
    titles: dict[str, str]  # each column's pattern, for a title in lower case without separators or unit
    required: list[tuple[str, ...]]  # a header has exactly one of these sets of columns
    value: re.Pattern[str]  # matches a cell of a required column
    is_numeric: bool = False  # if so, cells reveal neither the order of the columns nor a row of totals


@lru_cache(maxsize=256)
def get_unit_scale(unit: str) -> float | None:
    """Return the units per metre of a unit such as "mm", or None if it is unknown."""
    return next((scale for names, scale in _UNITS_PER_METRE.items() if re.fullmatch(names, unit)), None)


def parse_number(text: str, name: str) -> float:
    """Convert the value of `name`, whose last comma or point is its decimal separator."""
    try:
        return float(_THOUSANDS_SEPARATOR.sub("", text).replace(",", "."))
    except ValueError:
        raise InputError(f"{name} '{text[:40]}' is not a number") from None


class TableReader:
    """The header and the data rows of `text`. Errors do not name the file, which the caller adds.

    `columns` maps column names to indices, and `units` to the unit in their titles. `required` holds the
    indices of the required columns. Without a header, these are the first cells that match `schema.value`.
    """

    def __init__(self, text: str, schema: Schema) -> None:
        self._text = text
        self._schema = schema
        self._value_count = len(schema.required[0])
        self._hint = f"expected a header such as {','.join(schema.required[0])}"
        self.delimiter = max(";\t,| ", key=self._count_matches)
        sample = list(islice(self._parse_rows(self.delimiter), 200))
        preamble = list(takewhile(lambda row: not self._is_data(row[1]), sample))
        first_row = next((cells for _, cells in sample[len(preamble) :]), [])
        self.required = self._find_values(first_row)[: self._value_count] or [*range(self._value_count)]
        self.header: list[str] = []
        self.columns: dict[str, int] = {}
        self.units: dict[str, str] = {}
        self.skipped_rows: list[str] = []  # totals and comments that hold values
        self._preamble_end = next((line for line, cells in preamble[::-1] if self._read_header(cells)), 0)
        for line, cells in [] if self.header else preamble:
            if not self._is_title(text := self.delimiter.join(cells), bool(first_row) and len(cells) == 1):
                raise InputError(f"row {line} ('{text[:60]}') is no known header or full row; {self._hint}")
            self._preamble_end = line

    def read_rows(self) -> Iterator[tuple[int, list[str]]]:
        """Yield the line number and cells of each data row. The caller must parse or refuse every one."""
        width = len(self.header) or self.required[-1] + 1
        for line, cells in self._parse_rows(self.delimiter):
            if line <= self._preamble_end or cells == self.header:
                continue
            if self._is_annotation(cells):
                self.skipped_rows += [f"row {line}"] if self._find_values(cells) else []
            elif len(cells) > width and (self.header or self._schema.is_numeric):
                hint = f"quote any cell that contains '{self.delimiter}'" if self.header else self._hint
                raise InputError(f"row {line} has {len(cells)} cells, not {width}; {hint}")
            else:
                yield line, cells if len(cells) >= width else cells + [""] * (width - len(cells))

    def _parse_rows(self, delimiter: str, max_chars: int | None = None) -> Iterator[tuple[int, list[str]]]:
        """Yield the line number and the trimmed cells of each row that is not blank."""
        lines = (match[0] for match in re.finditer(r"[^\r\n]*(?:\r\n?|\n)|[^\r\n]+", self._text[:max_chars]))
        if delimiter == " ":
            lines = (line.replace("\t", " ") for line in lines)
        reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
        line = 1
        try:
            for record in reader:
                if reader.line_num > line and max_chars is None:
                    parts = (part.split(delimiter) for cell in record for part in cell.splitlines())
                    if any(self._is_data([*map(str.strip, part)]) for part in parts):
                        raise InputError(f"row {line} has an unmatched quote, which encloses further rows")
                cells = list(map(str.strip, record))
                while cells and cells[-1] in ("", "-"):
                    cells.pop()
                if cells:
                    yield line, cells
                line = reader.line_num + 1
        except csv.Error as error:
            raise InputError(f"row {line} cannot be parsed as CSV ({error})") from error

    def _count_matches(self, delimiter: str) -> int:
        """Count the data rows that `delimiter` gives at the start of the text, plus one for a header."""
        rows = [cells for _, cells in islice(self._parse_rows(delimiter, 100_000), 200)]
        titles = (self._match_titles(cells) for cells in rows[:10] if not cells[0].startswith("#"))
        return sum(map(self._is_data, rows)) + any(len(matches) >= self._value_count for matches in titles)

    def _find_values(self, cells: list[str]) -> list[int]:
        return [index for index, cell in enumerate(cells) if self._schema.value.fullmatch(cell)]

    def _is_data(self, cells: list[str]) -> bool:
        return cells[0].partition(" ")[0] != "#" and len(self._find_values(cells)) >= self._value_count

    def _is_annotation(self, cells: list[str]) -> bool:
        """Distinguish totals and comments from data such as `Total station,…`, `#2 door,…` and `#DIV/0!,…`."""
        if (cells[0] or next(filter(None, cells))).lower() in _TOTAL_LABELS:
            return self._schema.is_numeric or not self._find_values(cells)
        if cells[0][:1] != "#" or re.fullmatch(r"#[A-Z/0]+[!?]|#N/?[AV]|###+", cells[0]):
            return len(cells) == 1 and not re.search(r"\d|\.\w", cells[0])
        indices = {0} if 0 in self.required else set(self.required)
        return cells[0].partition(" ")[0] == "#" or indices.isdisjoint(self._find_values(cells))

    def _match_titles(self, cells: list[str]) -> list[tuple[str, int, str]]:
        """Return the column name, the index and the unit of each title that the schema declares."""
        return [
            (name, index, (parts[2] or parts[3] or (title if get_unit_scale(title) else "")).strip())
            for index, cell in enumerate(cells[:1000])
            if (parts := _TITLE.fullmatch(cell[:100].lower()))
            and (title := re.sub(r"[\s_#.-]", "", parts[1]))
            for name, pattern in self._schema.titles.items()
            if re.fullmatch(pattern, title)
        ]

    def _read_header(self, cells: list[str]) -> bool:
        """Set the columns from `cells` and return True, if they are a header."""
        is_comment = cells[0].startswith("#")  # it may be prose, such as `# rgb and depth pairs`
        if self.delimiter == " ":  # numpy.savetxt writes `# x,y,metres` above cells separated by spaces
            cells = re.findall(r"[^\s#,]+(?: [(\[].*?[)\]])?", " ".join(cells))
        matches = self._match_titles(cells)
        columns = {name: index for name, index, _ in matches}
        complete = (names for names in self._schema.required if set(names) <= set(columns))
        sets = [[columns[name] for name in names] for names in complete]
        if not sets or (is_comment and self.delimiter == " " and max(sets[0]) > self.required[-1]):
            return False
        conflicts = [(index, columns[name]) for name, index, _ in matches if index != columns[name]]
        for first, second in conflicts + [(sets[0][0], other[0]) for other in sets[1:]]:
            raise InputError(f"the columns '{cells[first]}' and '{cells[second]}' conflict; rename one")
        self.header = cells
        self.columns = columns
        self.units = {name: unit for name, _, unit in matches}
        self.required = sets[0]
        return True

    def _is_title(self, text: str, is_single_cell: bool) -> bool:
        """Distinguish a title or a comment from an unknown header or an incomplete row, in a table without a header."""
        tokens = re.split(r"[\s,;|]+", text)
        value_count = len(self._find_values(tokens))
        widths = {len(text.lstrip("# ").split(delimiter)) for delimiter in ",;\t|" + self.delimiter}
        if self._schema.is_numeric and self._value_count in widths and not value_count:
            return False
        return text[0] == "#" or (is_single_cell and value_count < min(self._value_count - 1, len(tokens)))
