"""The settings in a row. Each of its cells is read, known not to matter, or refused by name."""

import difflib
import math
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from typing import Any

from runner.core.errors import BadInput
from runner.core.overrides import format_value
from runner.core.secrets import without_secrets
from runner.core.training import USUAL_LORA
from runner.core.workloads import WORKLOADS
from runner.tables.columns import COLUMNS, IGNORE
from runner.tables.csv_files import Row, proper_name
from runner.tables.headers import INPUTS, header, with_role
from runner.tables.measurements import gibibytes
from runner.tables.unpredicted import is_first_format

_TRUTH = dict.fromkeys(("true", "t", "yes", "y", "1", "1.0", "on"), True)
_TRUTH |= dict.fromkeys(("false", "f", "no", "n", "0", "0.0", "off"), False)
_UNSTATED = frozenset(("", "-", "n/a", "#n/a", "na", "null", "nan", "unknown", "auto"))
_OFF = frozenset((*(word for word, truth in _TRUTH.items() if not truth), "none", "disabled"))
_AS_MODELLED = {
    "pipeline_schedule": ("1f1b",),
}
"""Settings that we have no key for, at the values that the estimator takes for granted."""
_ON_AS_MODELLED = ("bf16", "mixed_precision", "amp", "cuda_graph", "cuda_graphs", "use_cache", "kv_cache", "nvlink")
"""Switches that make another job when they are off."""
_WORK = [name for name, column in COLUMNS.items() if column.knob and column.knob.role == "work" and column.knob.needs]


def without_ignored(row: Row, ignored: Collection[str] = ()) -> Row:
    """Without the columns that these names, or its own `ignore` cell, say do not matter."""
    if not (ignored or row.get(IGNORE)):
        return row
    names = {*map(proper_name, (*ignored, *row.get(IGNORE, "").split(",")))}
    return {column: cell for column, cell in row.items() if proper_name(column) not in names}


def read_settings(row: Row) -> dict[str, Any]:
    """By our names, with `workload` always among them. Raises BadInput for a setting that would be dropped."""
    given: dict[str, Any] = {}
    columns: dict[str, str] = {}
    unknown = []
    for column, (role, name, _) in with_role(tuple(row), "input", "unknown"):
        if not (cell := row[column]):
            continue
        if role == "input":
            if (value := _value(name, column, cell)) is None:
                continue
            if given.setdefault(name, value) != value:
                other = columns[name]
                raise BadInput(f"{other}={row[other][:40]} and {column}={cell[:40]} disagree. Keep one of them.")
            columns[name] = column
        elif _is_set(column, cell) and not (is_first_format(row) and _is_number(cell)):
            unknown.append(column)  # Meshrunner 0.1 wrote a script's own metrics with nothing to mark them
    if unknown:
        raise BadInput(_unknown_fault({column: row[column] for column in unknown}))
    workload = given["workload"] = given.get("workload") or _likeliest_workload(given)
    if workload not in WORKLOADS:
        raise BadInput(f"workload={workload[:40]} is not one of {', '.join(WORKLOADS)}.")
    for name in _foreign_columns(workload).intersection(given):
        _drop_foreign(given, name, columns[name])
    return given


def generates(row: Row) -> bool:
    """Whether it is of a workload that is timed by its latency. It need not be valid."""
    stated = {header(column).name: cell.strip().lower() for column, cell in row.items() if cell}
    workload = WORKLOADS.get(stated.get("workload", "")) or WORKLOADS[_likeliest_workload(stated)]
    return workload.has("latency")


def unread_columns(rows: Sequence[Row], ignored: Collection[str] = ()) -> tuple[list[str], list[str]]:
    """Of those that hold anything: the ones that do not matter, and the unknown ones that some row has off."""
    harmless: dict[str, bool] = {}
    off: dict[str, bool] = {}
    for row in rows:
        kept = without_ignored(row, ignored)
        if kept is not row:
            harmless |= {column: True for column, cell in row.items() if cell and column not in kept}
        for column, (role, _, _) in with_role(tuple(kept), "harmless", "unknown"):
            if (cell := row[column]) and column not in harmless:
                if role == "unknown" and not _is_set(column, cell):
                    off[column] = True
                elif role == "harmless" or (is_first_format(row) and _is_number(cell)):
                    harmless[column] = True
    in_order = dict.fromkeys(column for columns in dict.fromkeys(map(tuple, rows)) for column in columns)
    return [column for column in in_order if column in harmless], list(off)


def refuse_absent(ignored: Iterable[str], columns: Iterable[str]) -> None:
    names = {*map(proper_name, columns)}
    for name in (name for name in ignored if proper_name(name) not in names):
        raise BadInput(f"--ignore names {name[:80]}, and no table has such a column.{_nearest(name, names)}")


@lru_cache(maxsize=4096)
def _value(name: str, column: str, cell: str) -> Any:
    kind, text = INPUTS[name].kind, cell.strip()
    word = text.lower()
    if (word in _UNSTATED and word not in kind.names) or (name in USUAL_LORA and word in _OFF):
        return None
    if kind.items:
        return tuple(kind.items.read(part.strip()) for part in text.split(","))
    if kind.types == {bool}:
        if word not in _TRUTH:
            raise BadInput(f"{column}={cell[:80]} is neither true nor false.")
        return _TRUTH[word]
    if str in kind.types:
        return text if INPUTS[name].path[0] not in ("arch", "engine") else word
    try:
        return gibibytes(text) if name.endswith("_gib") and not _is_number(text) else kind.scalar(word)
    except ValueError as error:
        raise BadInput(f"{column}={cell[:80]} is not valid: {error}.") from None


def _is_number(cell: str) -> bool:
    try:
        return math.isfinite(float(cell))
    except ValueError:
        return False


@lru_cache(maxsize=4096)
def _is_set(column: str, cell: str) -> bool:
    """Whether a column that we do not know makes its row another job, if it is a setting."""
    name, word = proper_name(column), cell.strip().lower()
    if word in _UNSTATED - {"auto"} or word in _AS_MODELLED.get(name, ()):
        return False
    return word not in _OFF or name in _ON_AS_MODELLED


def _unknown_fault(cells: Mapping[str, str]) -> str:
    first, *others = shown = list(cells)[:8]
    settings = ", ".join(f"{column[:80]}={without_secrets(cells[column].strip(), column)[:40]}" for column in shown)
    return (
        f"The estimator does not model {settings}.{_nearest(first, INPUTS)} "
        f"If {'one' if others else 'it'} does not change the job, name its column after --ignore."
    )


def _nearest(name: str, known: Iterable[str]) -> str:
    return "".join(f" Did you mean {near}?" for near in _close_matches(proper_name(name[:80]), tuple(known)))


@lru_cache(maxsize=256)
def _close_matches(name: str, known: Sequence[str]) -> list[str]:
    return difflib.get_close_matches(name, known, n=1, cutoff=0.92)


def _likeliest_workload(given: Mapping[str, Any]) -> str:
    """The first to which most of the work that the row gives means something. What is off says nothing."""
    return _workload_for(tuple([name for name in _WORK if name in given and str(given[name]).lower() not in _OFF]))


@lru_cache(maxsize=256)
def _workload_for(work: tuple[str, ...]) -> str:
    single = (name for name, workload in WORKLOADS.items() if not workload.has("graph"))
    return min(single, key=lambda name: len(_foreign_columns(name).intersection(work)))


@lru_cache(maxsize=len(WORKLOADS))
def _foreign_columns(workload: str) -> frozenset[str]:
    def names() -> Iterator[str]:
        yield from (name for name, column in COLUMNS.items() if column.knob and not column.knob.serves(workload))
        yield from () if WORKLOADS[workload].has("passes") else ("gradient_accumulation_steps",)
        yield from () if WORKLOADS[workload].has("backward") else ("gradient_checkpointing",)

    return frozenset(names())


def _drop_foreign(given: dict[str, Any], name: str, column: str) -> None:
    """Of a key that means nothing to the row's workload, only what cannot matter may go."""
    knob, value, workload = INPUTS[name].knob, given[name], given["workload"]
    if knob and knob.role == "software" and (not value or knob.needs == "backward"):
        return  # the estimator acts on it where it can: a fusion that is off slows any pass
    if value and not (knob and knob.is_off(value)):
        typed = f"{column}={format_value(value)}"
        if knob and knob.needs == "batch" and WORKLOADS[workload].has("passes"):
            raise BadInput(f"{typed} could be global_batch or micro_batch in workload={workload}. Rename the column.")
        raise BadInput(f"{typed} means nothing to workload={workload}. Empty the cell, or give the row's workload.")
    del given[name]
