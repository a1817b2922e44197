"""The published runs that the estimator is fitted to and scored on. They belong to their authors, and lie elsewhere."""

import argparse
import runpy
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from functools import cache
from pathlib import Path
from random import Random
from typing import Any, NamedTuple

import numpy as np

from runner.core.errors import BadInput
from runner.core.paths import CHECKOUT
from runner.core.workloads import WORKLOADS
from runner.estimate.constants import shipped
from runner.estimate.prior import Floats
from runner.estimate.runs import Run
from runner.tables.csv_files import Row
from runner.tables.runs import read_runs, run_of

RUNS_A_SOURCE = 8
"""A source's runs share a cluster and its faults, so together they count as this many independent ones."""
LOADS_A_SOURCE = 60
SAME_AUTHORS = {"bridge-26": "megatron-bridge", "simumax-mla": "simumax", "inferencex-aic": "inferencex"}
"""Sources that are further runs of another's cluster and software. The two are left out together."""


class Published(NamedTuple):
    table: str
    row: Row
    run: Run

    @property
    def source(self) -> str:
        return self.row["source"]

    @property
    def authors(self) -> str:
        return authors_of(self.source)

    @property
    def is_load(self) -> bool:
        return WORKLOADS[self.run.spec.workload].has("load")

    @property
    def time_s(self) -> float | None:
        return self.run.measured.get(WORKLOADS[self.run.spec.workload].time_metric) if self.run.status == "ok" else None


def authors_of(source: str) -> str:
    return SAME_AUTHORS.get(source, source)


def parser_with_data(description: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description.splitlines()[0])
    parser.add_argument("--data", type=Path, default=CHECKOUT.parent / "shared", help="has score.py and measured/")
    return parser


@cache
def scorer(data: Path) -> dict[str, Any]:
    return runpy.run_path(str(data / "score.py"))


@cache
def trusted_rows(data: Path) -> dict[str, list[Row]]:
    """By table."""
    tables = sorted((data / "measured").glob("*.csv"))
    return {table.name: scorer(data)["trusted"](read_runs(table).rows) for table in tables}


def published(data: Path, hidden: Iterable[str] = ()) -> list[Published]:
    """The trusted rows of all tables that the estimator can describe, with some columns left empty."""
    found = []
    for table, rows in trusted_rows(data).items():
        for whole in rows:
            row = {name: "" if name in hidden else cell for name, cell in whole.items()}
            try:
                run = run_of(row)
                run.setting(shipped())
            except BadInput:
                continue
            found.append(Published(table, row, run))
    return found


def by_source(runs: Iterable[Published]) -> dict[str, list[Published]]:
    sources = defaultdict(list)
    for one in runs:
        sources[one.source].append(one)
    return sources


def with_few_loads(runs: Iterable[Published]) -> list[Published]:
    """With only a seeded sample of each source's served loads, since each takes several simulations."""
    kept = []
    for own in by_source(runs).values():
        kept += Random(0).sample(own, min(len(own), LOADS_A_SOURCE)) if own[0].is_load else own
    return kept


def source_weights(runs: Iterable[Published]) -> dict[str, float]:
    """What one run of each source counts for."""
    sizes = Counter(one.source for one in runs if one.run.status == "ok")
    return {source: min(RUNS_A_SOURCE / size, 1.0) for source, size in sizes.items()}


def quantile(values: Sequence[float] | Floats, weights: Sequence[float] | Floats, share: float) -> float:
    order = np.argsort(values)
    covered = np.cumsum(np.array(weights)[order]) / sum(weights)
    return float(values[order[np.searchsorted(covered, share)]])
