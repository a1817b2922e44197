"""CSV files as people and spreadsheets save them."""

import csv
import io
import re
from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

from runner.core.errors import BadInput
from runner.core.store import write_atomically
from runner.core.user_files import read_at_most

Row = dict[str, str]
LARGEST_BYTES = 256 * 2**20
_SEPARATORS = ",;\t|"
_MOST_TITLE_LINES = 50
_MISSING = frozenset(("", "-", "na", "n/a", "#n/a", "nan", "null"))
_GROUPED = re.compile(r"[1-9]\d{0,2}([.,])\d{3}")
_MARKED = re.compile(r"[\d.,]{0,400}([.,])\d+([eE].*)?")
_IN_THOUSANDS = re.compile(r"[-+]?\d{1,3}(?:[.,]\d{2,3})*[.,]\d{3}")  # India writes 1,28,256
_WITH_UNIT = re.compile(r"([\d.,]{0,40}\d)([a-zµμ]{1,8})", re.IGNORECASE)
_FORMULA_STARTS = frozenset("=+-@\t\r")
_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?", re.IGNORECASE)


@dataclass(frozen=True)
class CsvTable:
    columns: list[str]
    rows: list[Row]
    lines: list[int]
    """Where in the file each row ends."""


def read_table(path: Path, known: Container[str], numeric: Container[str], fractions: Container[str] = ()) -> CsvTable:
    """The header is the first line with a few `known` columns, however they are capitalised or spaced.

    Those columns get their proper names, and `numeric` cells Python's spelling. All else is kept as it is.
    `fractions` are the numeric columns in which 2,250 could be two and a quarter.
    """
    lines = _read_lines(path)
    start, separator = _find_header(path, lines, known)
    reader = csv.reader(lines[start:], delimiter=separator, skipinitialspace=True, strict=True)
    try:
        header, *records = [(cells, start + reader.line_num) for cells in reader]
    except csv.Error as error:
        raise BadInput(f"{path}, line {start + reader.line_num}: {error}. Check its quotes.") from None
    columns = _name_columns(path, header[0], known)
    rows, numbers = [], []
    for cells, line in records:
        if any(cell.strip() for cell in cells[len(columns) :]):
            raise BadInput(
                f"{path}, line {line}: {len(cells)} cells under {len(columns)} columns. "
                f"Quote the cells that hold a {separator!r}."
            )
        if any(cell.strip() for cell in cells) and cells != header[0]:
            rows.append(dict(zip(columns, cells + [""] * (len(columns) - len(cells)), strict=False)))
            numbers.append(line)
    # A spreadsheet may save empty columns beside the table.
    unnamed = [name for name, typed in zip(columns, header[0], strict=True) if not typed.strip()]
    empty = {name for name in unnamed if not any(row[name].strip() for row in rows)}
    table = CsvTable([name for name in columns if name not in empty], rows, numbers)
    _respell(path, table, [name for name in columns if name in numeric], fractions, separator)
    return table


def write_table(path: Path, rows: Sequence[Mapping[str, object]], columns: Iterable[str] | None = None) -> None:
    """By default with every key of any row, in the order first seen. None is an empty cell."""
    names = list(dict.fromkeys(key for row in rows for key in row) if columns is None else columns)
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(map(_cell, names))
    writer.writerows(map(_cell, map(row.get, names)) for row in rows)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, text.getvalue(), durable=False)
    except OSError as error:
        raise BadInput(f"{path} cannot be written: {error.strerror}.") from None


def _cell(value: object) -> object:
    if value is True or value is False:
        return "true" if value else "false"
    # A spreadsheet would run such a cell; after an apostrophe it is text. A lone dash is an empty cell to us.
    if type(value) is str and value[:1] in _FORMULA_STARTS and value != "-" and not _NUMBER.fullmatch(value):
        return f"'{value}"
    return value


def _read_lines(path: Path) -> list[str]:
    content = read_at_most(path, LARGEST_BYTES, limit_of="a table. Split it")
    try:
        return io.StringIO(content.decode("utf-8-sig"), newline="").readlines()
    except UnicodeDecodeError as error:
        raise BadInput(f"{path} is not UTF-8 text (see byte {error.start}). Save it as 'CSV UTF-8'.") from None


@lru_cache(maxsize=4096)
def proper_name(name: str) -> str:
    """Such as step_time_ms, for `Step time (ms)`."""
    return re.sub(r"[-\s_()\[\]]+", "_", name.strip(" \t\r\n\"'\xa0").lower()).strip("_")


def _find_header(path: Path, lines: list[str], known: Container[str]) -> tuple[int, str]:
    for start, line in enumerate(lines[:_MOST_TITLE_LINES]):
        counts = {mark: sum(proper_name(cell) in known for cell in line[:65536].split(mark)) for mark in _SEPARATORS}
        if max(counts.values()) >= 3:
            return start, max(counts, key=counts.__getitem__)
    raise BadInput(
        f"{path} has no header in its first {_MOST_TITLE_LINES} lines. A table of runs is a CSV file with columns "
        "such as gpu, layers, hidden, heads and vocab."
    )


def _name_columns(path: Path, typed: list[str], known: Container[str]) -> list[str]:
    columns: dict[str, None] = {}
    for position, name in enumerate(typed, start=1):
        name = proper_name(name) if proper_name(name) in known else name.strip() or f"column_{position}"
        if name in columns and name in known:
            raise BadInput(f"{path} has two columns named {name}. Remove or rename one.")
        columns[f"{name}_{position}" if name in columns else name] = None
    return list(columns)


def _respell(path: Path, table: CsvTable, columns: list[str], fractions: Container[str], separator: str) -> None:
    """Takes out thousands separators, and turns decimal commas into points. A unit stays after its number."""
    distinct = {name: {row[name] for row in table.rows} for name in columns}
    if separator == "," and all(all(map(_NUMBER.fullmatch, filter(None, cells))) for cells in distinct.values()):
        return  # as in every table that was written here
    parts = {cell: _number_and_unit(cell) for cells in distinct.values() for cell in cells}
    # 1,234 is either; any other number with a mark says which the file uses.
    marks = {match[1] for number, _ in parts.values() if (match := _MARKED.fullmatch(number))
             and not _GROUPED.fullmatch(number) and number.count(match[1]) == 1}  # fmt: skip
    decimal = next(iter(marks)) if len(marks) == 1 else None

    def respelled(name: str, cell: str) -> str:
        (number, unit), mark = parts[cell], decimal
        if number.lower() in _MISSING:
            return ""
        # With commas between the cells a point is decimal, and a comma in a whole number parts thousands.
        if separator == "," and not marks and not (name in fractions and "," in number and _GROUPED.fullmatch(number)):
            mark = "."
        if mark is None and _GROUPED.fullmatch(number):
            line = next(line for row, line in zip(table.rows, table.lines, strict=True) if row[name] == cell)
            raise BadInput(f"{path}, line {line}: {cell} may have decimals or thousands. Use no thousands separators.")
        mark = mark or ("," if number.rfind(",") > number.rfind(".") else ".")
        thousands = "." if mark == "," else ","
        if thousands in number and not _IN_THOUSANDS.fullmatch(number.partition(mark)[0]):
            return cell  # such as 1,2,4, which is no number
        number = number.replace(thousands, "").replace(",", ".")
        return cell if not _NUMBER.fullmatch(number) or (unit and number in cell) else f"{number} {unit}".rstrip()

    for name, cells in distinct.items():
        changed = {cell: number for cell in sorted(cells) if (number := respelled(name, cell)) != cell}
        for row in table.rows if changed else ():
            row[name] = changed.get(row[name], row[name])


def _number_and_unit(cell: str) -> tuple[str, str]:
    """A gap between digits can part only thousands: 128 256 is a number, and 2 4 is none."""
    bare = re.sub(r"(?<!\d)[\s'\u2019_]|[\s'\u2019_](?!\d)|[\s'\u2019_](?=\d{3}(?!\d))", "", cell)
    return (match[1], match[2]) if (match := _WITH_UNIT.fullmatch(bare)) else (bare, "")
