"""A file of rows, in any of the formats, read in pieces. It knows nothing of what the columns mean."""

import codecs
import contextlib
import csv
import functools
import json
import re
from collections.abc import Callable, Hashable, Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any, TypeVar, cast

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from runner.core.errors import Malformed, either

MOST_FILE_GIB = 32
MOST_ROWS = 50_000_000
MOST_TITLE_LINES = 50
MOST_ROW_BYTES = 2**24
Row = dict[str, Any]
Numbers = NDArray[Any]
T = TypeVar("T")


class RowFile:
    columns: list[str]
    """As the file spells them."""
    open_ended = False
    """Whether a row may have others."""
    names_hint = ""
    """Where the names of its columns are looked for."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def pass_title(self, is_header: Callable[[list[str]], bool]) -> None:
        """Where the header is a line of the file, takes the first that will do."""

    def numbers(self, column: str, *, whole: bool = True) -> Numbers:
        """The column of every row. Raises Malformed for the first that has none. Counts are `whole`."""
        raise NotImplementedError

    def sizes(self, columns: Sequence[str]) -> Numbers:
        """About how much each row holds in these columns, at far less cost than reading it."""
        raise NotImplementedError

    def take(self, rows: Sequence[int], columns: Sequence[str]) -> Iterator[Row]:
        """`rows` rise, from 0."""
        raise NotImplementedError

    def place(self, row: int) -> str:
        return f"row {row + 1:,}"

    def fault(self, words: str, row: int | None = None) -> Malformed:
        """`words` must hold none of the file's text."""
        return Malformed(f"dataset={self.path}{'' if row is None else f', {self.place(row)}'}: {words}")

    def _no_number(self, column: str, row: int) -> Malformed:
        return self.fault(
            f"`{column}` is missing or is not a number. Write it in digits, with no mark for thousands.", row
        )

    def _refuse_too_many(self, rows: int) -> None:
        if rows > MOST_ROWS:
            raise self.fault(f"it has more than {MOST_ROWS:,} rows, the most for a dataset. Give a random part of it.")


class JsonLines(RowFile):
    open_ended = True

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        with path.open("rb") as file:
            head = file.read(64)
        if head.removeprefix(codecs.BOM_UTF8).lstrip().startswith(b"["):
            raise self.fault("it is one JSON array, and JSONL has an object on each line. `jq -c '.[]'` converts it.")
        self._image_at: int | None = None
        self._starts, self._sizes, self._lines = self._index(len(codecs.BOM_UTF8) * head.startswith(codecs.BOM_UTF8))
        count = len(self._starts)
        spread = [*range(0, count, -(-count // 64) or 1)]
        if self._image_at is not None:  # few rows may have one
            spread.append(int(np.searchsorted(self._starts, self._image_at, side="right")) - 1)
        self.columns = list(dict.fromkeys(key for row in self.take(spread, ()) for key in row))

    def _index(self, first: int) -> tuple[Numbers, Numbers, Numbers]:
        """Where each line that is not blank starts, its bytes, and its number from 0."""
        ends, read, count, last = [np.array([first - 1])], 0, 0, 0
        indented = [np.array([first])]
        with self.path.open("rb") as file:
            while block := file.read(2**22):
                breaks = np.flatnonzero((letters := np.frombuffer(block, np.uint8)) == ord("\n"))
                ends.append(breaks + read)
                # Only a line that begins with a space, or with the next block, may be blank.
                indented.append(breaks[letters.take(breaks + 1, mode="clip") <= ord(" ")] + read + 1)
                if self._image_at is None and (found := block.find(b'"image')) >= 0:
                    self._image_at = read + found
                read, count = read + len(block), count + len(ends[-1])
                last = ends[-1][-1] if len(ends[-1]) else last
                self._refuse_too_many(count)
                if read - last > MOST_ROW_BYTES:
                    raise self.fault(
                        f"line {count + 1:,} is longer than {MOST_ROW_BYTES >> 20} MiB, the most for a row."
                    )
            edges = np.concatenate([*ends, [read]])
            starts, sizes = edges[:-1] + 1, np.diff(edges) - 1
            kept = sizes > 0
            for line in np.flatnonzero(kept & np.isin(starts, np.concatenate(indented))).tolist():
                file.seek(starts[line])
                kept[line] = bool(file.read(sizes[line]).strip())
        return starts[kept], sizes[kept], np.flatnonzero(kept)

    def place(self, row: int) -> str:
        return f"line {self._lines[row] + 1:,}"

    def sizes(self, columns: Sequence[str]) -> Numbers:
        return self._sizes

    def take(self, rows: Sequence[int], columns: Sequence[str]) -> Iterator[Row]:
        with self.path.open("rb") as file:
            for row in rows:
                file.seek(self._starts[row])
                try:
                    value = json.loads(file.read(self._sizes[row]).decode())
                except UnicodeDecodeError:
                    raise self.fault("it is not UTF-8. Save the file as that.", row) from None
                except (ValueError, RecursionError):
                    value = None
                if not isinstance(value, dict):
                    raise self.fault("it is not a JSON object. JSONL has one whole object on each line.", row)
                yield value

    def numbers(self, column: str, *, whole: bool = True) -> Numbers:
        from pyarrow import json as arrow_json

        only = arrow_json.ParseOptions(pa.schema([(column, pa.float64())]), unexpected_field_behavior="ignore")
        blocks = arrow_json.ReadOptions(use_threads=False, block_size=max(2**20, 2 * int(self._sizes.max())))
        parts = [np.zeros(0)]
        try:
            with arrow_json.open_json(self.path, blocks, only) as batches:
                parts.extend(_floats(batch.column(0)) for batch in batches)
        except pa.ArrowInvalid:
            pass  # its message quotes the row, and counts from the start of a block
        if len(read := np.concatenate(parts)) > len(self._starts):
            raise self.fault("a line has several JSON objects. JSONL has one on each line.")
        rest = range(len(read), len(self._starts))
        values = zip(rest, self.take(rest, ()), strict=True)
        numbers = np.concatenate([read, [self._number(value, column, row) for row, value in values]])
        for row in np.flatnonzero(np.isnan(numbers))[:1].tolist():
            raise self._no_number(column, row)
        return numbers

    def _number(self, value: Row, column: str, row: int) -> float:
        try:
            return float(str(value[column]))
        except (KeyError, ValueError):
            raise self._no_number(column, row) from None


class _Columnar(RowFile):
    def _read(self, columns: Sequence[str]) -> Iterator[Any]:
        """Record batches."""
        raise NotImplementedError

    def _batches(self, columns: Sequence[str]) -> Iterator[tuple[int, Any]]:
        """Each with the number of its first row."""
        first = 0
        for batch in self._read(columns):
            self._refuse_too_many(first + len(batch))
            yield first, batch
            first += len(batch)

    def numbers(self, column: str, *, whole: bool = True) -> Numbers:
        parts = [np.zeros(0)]
        for first, batch in self._batches([column]):
            parts.append(_floats(batch.column(0), whole=whole))
            for row in np.flatnonzero(np.isnan(parts[-1]))[:1].tolist():
                raise self._no_number(column, first + row)
        return np.concatenate(parts)

    def sizes(self, columns: Sequence[str]) -> Numbers:
        return np.concatenate([np.zeros(0), *(sum(map(_sizes, batch.columns)) for _, batch in self._batches(columns))])

    def take(self, rows: Sequence[int], columns: Sequence[str]) -> Iterator[Row]:
        wanted = np.asarray(rows)
        for first, batch in self._batches(columns):
            for row in wanted[slice(*np.searchsorted(wanted, [first, first + len(batch)]))].tolist():
                yield from batch.slice(row - first, 1).to_pylist()


class Csv(_Columnar):
    names_hint = f" The header must be among its first {MOST_TITLE_LINES} lines."

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self.columns, self._delimiter, self._title_lines = [], ",", 0
        self.pass_title(lambda names: any(map(str.strip, names)))

    def pass_title(self, is_header: Callable[[list[str]], bool]) -> None:
        """A line as full as the one above it is a row of that table, even if a cell of it says `text`."""
        cells_above = 0
        with self.path.open(encoding="utf-8-sig", newline="") as file:
            for above, line in enumerate(islice(iter(lambda: file.readline(2**16), ""), MOST_TITLE_LINES)):
                delimiter = max(",\t;", key=line.count)
                names = next(csv.reader([line], delimiter=delimiter), [])
                cells = sum(bool(name.strip()) for name in names)
                if is_header(names) and not 1 < cells <= cells_above:
                    self.columns, self._delimiter, self._title_lines = names, delimiter, above
                    return
                cells_above = cells

    def place(self, row: int) -> str:
        return f"row {row + 1:,} below the header"

    def numbers(self, column: str, *, whole: bool = True) -> Numbers:
        numbers = super().numbers(column, whole=whole)
        if whole and len(numbers) > 5 and 0 < numbers[-1] == numbers[:-1].sum():
            raise self.fault("it is the sum of all the rows above it. Take the total out.", len(numbers) - 1)
        return numbers

    def _read(self, columns: Sequence[str]) -> Iterator[Any]:
        from pyarrow import csv as arrow_csv

        ragged = []

        def note(row: Any) -> str:
            if not row.text.strip():
                return "skip"
            ragged.append(row)
            return "error"

        blocks = arrow_csv.ReadOptions(use_threads=False, block_size=MOST_ROW_BYTES, skip_rows=self._title_lines)
        cells = arrow_csv.ParseOptions(delimiter=self._delimiter, newlines_in_values=True, invalid_row_handler=note)
        types = dict.fromkeys(self.columns, pa.binary()) | dict.fromkeys(columns, pa.string())
        try:
            with arrow_csv.open_csv(self.path, blocks, cells, arrow_csv.ConvertOptions(column_types=types)) as batches:
                for batch in batches:  # a spreadsheet saves an empty row as its separators
                    filled = np.any(list(map(_filled, batch.columns)), axis=0)
                    yield (batch if np.all(filled) else batch.filter(filled)).select(columns)
        except pa.ArrowException:
            for row in ragged[:1]:
                counts = f"it has {row.actual_columns} cells, and the header has {row.expected_columns}"
                raise self.fault(
                    f"{counts}. Quote any cell that holds the separator.", row.number - self._title_lines - 2
                ) from None
            raise


class Parquet(_Columnar):
    def __init__(self, path: Path) -> None:
        from pyarrow import _parquet  # pyarrow.parquet loads every cloud's file system, which doubles a plan's time

        super().__init__(path)
        self._reader = _parquet.ParquetReader()
        self._reader.open(str(path))
        self._refuse_too_many(self._reader.metadata.num_rows)
        self.columns = self._reader.schema_arrow.names

    def _read(self, columns: Sequence[str]) -> Iterator[Any]:
        """Without the pixels of images that the file holds."""
        paths = enumerate(self._reader.column_paths)
        leaves = [leaf for leaf, path in paths if path[0] in columns and path[1:][-1:] != ["bytes"]]
        metadata = self._reader.metadata
        rows = min(max(2**22 * metadata.num_rows // self.path.stat().st_size, 64), 2**16)
        yield from self._reader.iter_batches(rows, range(metadata.num_row_groups), leaves, use_threads=False)


def _floats(array: Any, *, whole: bool = True) -> Numbers:
    """NaN where a cell is no number. Arrow's own `to_numpy` would import pandas."""
    if not array.null_count and (pa.types.is_integer(array.type) or pa.types.is_floating(array.type)):
        return np.from_dlpack(array).astype(float)
    with contextlib.suppress(pa.ArrowException):
        if not array.null_count and not pa.types.is_boolean(array.type):
            return np.from_dlpack(array.cast(pa.int64())).astype(float)
    return np.array([_float(str(cell), whole) for cell in array.to_pylist()], float)


@functools.lru_cache(maxsize=2**16)
def _float(cell: str, whole: bool) -> float:
    """As a count, 2.000 could be two or two thousand."""
    try:
        return np.nan if whole and re.fullmatch(r"\s*\d{1,3}\.\d00\s*", cell) else float(cell)
    except ValueError:
        return np.nan


def _filled(array: Any) -> Any:
    """Whether each cell has more than spaces. Only those that begin and end with one are looked at whole."""
    _, offsets, text = array.buffers()
    edges = np.frombuffer(offsets, np.int32, len(array) + 1, 4 * array.offset)
    places, letters = np.flatnonzero(filled := np.diff(edges) > 0), np.frombuffer(text or b"", np.uint8)
    for place in places[np.maximum(letters[edges[places]], letters[edges[places + 1] - 1]) <= ord(" ")].tolist():
        filled[place] = bool(array[place].as_py().strip())
    return filled


def _sizes(array: Any) -> Any:
    """Of each row: the bytes of its text, and one for any other value."""
    from pyarrow import compute, types

    if types.is_dictionary(array.type):
        return _sizes(array.dictionary_decode())
    if types.is_struct(array.type):
        return sum(map(_sizes, array.flatten()), np.zeros(len(array)))
    if types.is_list(array.type) or types.is_large_list(array.type):
        parents = np.repeat(np.arange(len(array)), np.nan_to_num(_floats(array.value_lengths())).astype(int))
        return np.bincount(parents, _sizes(array.flatten()), len(array))
    if types.is_string(array.type) or types.is_large_string(array.type):
        return np.nan_to_num(_floats(compute.binary_length(array)))
    return np.ones(len(array))


FORMATS = {".jsonl": JsonLines, ".ndjson": JsonLines, ".json": JsonLines, ".csv": Csv, ".tsv": Csv, ".parquet": Parquet}


def open_rows(path: Path) -> RowFile:
    if not path.is_file():
        what = "is not a regular file" if path.exists() else "does not exist"
        raise Malformed(f"dataset={path} {what}. Give one JSONL, CSV or Parquet file.")
    if path.suffix.lower() not in FORMATS:
        raise Malformed(f"dataset={path} must end in {either(FORMATS)}. Unpack or convert it.")
    if path.stat().st_size > MOST_FILE_GIB << 30:
        raise Malformed(
            f"dataset={path} is larger than {MOST_FILE_GIB} GiB, the most for a dataset. Give a part of it."
        )
    return FORMATS[path.suffix.lower()](path)


def read_once(path: Path, key: Hashable, read: Callable[[RowFile], T]) -> T:
    """A file is read once for all the points of a command that agree in `key`, and again when it has changed."""
    try:
        stat = path.stat() if path.exists() else None
        if (known := (path, stat and (stat.st_mtime_ns, stat.st_size), key)) not in _READ:
            while len(_READ) >= 16:
                del _READ[next(iter(_READ))]
            if not (file := open_rows(path)).columns:
                raise file.fault("it has no rows.")
            _READ[known] = read(file)
    except OSError as error:
        raise Malformed(f"dataset={path} cannot be read: {error.strerror or 'it is damaged'}.") from None
    except (pa.ArrowException, UnicodeError):  # their messages quote the file
        whole = f"it is not UTF-8, has an open quote, or has a row of over {MOST_ROW_BYTES >> 20} MiB"
        whole = "it is damaged, or is not Parquet" if path.suffix.lower() == ".parquet" else whole
        raise Malformed(f"dataset={path} cannot be read: {whole}. Write it again.") from None
    return cast(T, _READ[known])


_READ: dict[Hashable, object] = {}
