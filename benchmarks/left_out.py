"""The estimator fitted to the published runs, and as it would be had it never seen one source of them.

Leaving a source out takes away all that came from it: its pull on the constants and on the intervals, its place among
what has been checked, the entry of a framework that no other source ran, and each fact of a framework that changes no
other source's predictions.
"""

import argparse
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cache, cached_property
from pathlib import Path

import numpy as np
from framework_users import FrameworkUsers, unwritten
from memory_refit import MemoryRefit
from published import Published, authors_of, by_source, published, scorer, source_weights, trusted_rows, with_few_loads
from uncertainty_refit import Miss, as_if_checked, extent, fitted_sigmas, interval_scales, load_sigmas

from runner.core.workloads import WORKLOADS
from runner.estimate.checked import Checked
from runner.estimate.constants import Calibration, definitions, priors
from runner.estimate.cost import estimate
from runner.estimate.fit import Fit, Observation
from runner.estimate.intervals import exposures
from runner.estimate.layouts import Layouts
from runner.estimate.prior import Prior
from runner.estimate.residuals import PEAK
from runner.estimate.serving.server import Load, Pace, Server
from runner.estimate.serving.tangents import NUDGE
from runner.estimate.setting import Setting
from runner.estimate.workloads.serve import step_parts_s
from runner.tables.csv_files import Row
from runner.tables.predict import predict_rows
from runner.tables.runs import run_of

SLIGHT = 0.01
"""A source with less than this share of what is known of a constant does not count among its sources."""


class Refit:
    def __init__(self, data: Path) -> None:
        self.data, self.runs = data, published(data)
        self._timed = [one for one in self.runs if one.run.status == "ok" and one.run.measured.keys() - {PEAK}]
        self._all, self._timed = self._timed, with_few_loads(self._timed)
        self.memory = MemoryRefit(self.runs, priors())
        each = source_weights(self._timed)
        weights = np.array([each[one.source] for one in self._timed])
        times = [Observation(replace(one.run, measured=_but_memory(one))) for one in self._timed]
        fit = Fit(times, Prior.bounded(priors(), definitions().keys() - self.memory.free), weights)
        # Leaving one source out moves the constants little, so those fits take the model as linear about the whole one.
        self._whole = fit.posterior()
        self._fit, self._weights = fit.tangent_at(self._whole.log_offsets), weights[fit.runs]
        self._authors = np.array([one.authors for one in self._timed])[fit.runs]
        self.constants, self.fitted, self._misses = cache(self._constants), cache(self._fitted), cache(self._misses_of)
        self._load_misses = cache(self._load_misses_of)

    @cached_property
    def users(self) -> FrameworkUsers:
        return FrameworkUsers(self.runs, published(self.data, hidden=["framework"]))

    def sources_of_constants(self) -> dict[str, list[str]]:
        """Those whose runs say much of each constant of time, from the one that says most."""
        told = self._weights[:, None] * (self._fit.slopes / self._whole.residual_sigmas[:, None]) ** 2
        names = sorted(set(self._authors))
        shares = np.array([told[self._authors == name].sum(axis=0) for name in names]) / (told.sum(axis=0) + 1e-9)
        return {
            constant: [names[place] for place in np.argsort(-column) if column[place] > SLIGHT]
            for constant, column in zip(definitions(), shares.T, strict=True)
        }

    @contextmanager
    def without(self, source: str, rows: Sequence[Row]) -> Iterator[tuple[list[Row], Calibration]]:
        """Meanwhile the estimator has never seen that source. Gives its rows as then read, and the constants."""
        authors = authors_of(source)
        calibration, checked = self.fitted(authors)
        with unwritten(self.users.written_for(authors)), as_if_checked(checked):
            yield self.users.rows_without(authors, rows), calibration

    def scores(self, table: str, *, left_out: bool) -> dict[str, dict[str, float | None]]:
        """As score.py gives them, for each source and as their mean."""
        scored = []
        for source, rows in scorer(self.data)["grouped"](trusted_rows(self.data)[table], "source").items():
            with self.without(source, rows) if left_out else self._as_fitted(rows) as (read, calibration):
                for row, cells in zip(rows, predict_rows(read, calibration), strict=True):
                    scored.append(row | {key: "" if value is None else str(value) for key, value in cells.items()})
        return scorer(self.data)["score"](scored)

    @contextmanager
    def _as_fitted(self, rows: Sequence[Row]) -> Iterator[tuple[list[Row], Calibration]]:
        calibration, checked = self.fitted(None)
        with as_if_checked(checked):
            yield list(rows), calibration

    def _constants(self, without: str | None) -> Calibration:
        """With the scales of memory's interval, and none yet for time's."""
        of_time = self._whole if without is None else self._fit.posterior(self._authors != without)
        of_memory = self.memory.without(without)
        constants = of_time.calibration.constants | {name: of_memory.constants[name] for name in self.memory.free}
        runs = sum(one.authors != without for one in self._timed)
        return Calibration(**of_memory.model_dump() | {"constants": constants, "runs": runs})

    def _fitted(self, without: str | None) -> tuple[Calibration, Checked]:
        """Its intervals are those that hold the other sources' runs, when each of them is left out."""
        misses = [miss for authors in sorted(set(self._authors) - {without}) for miss in self._misses(authors)]
        sigmas, fitted = fitted_sigmas(misses), self.constants(without)
        scales = fitted.interval_scale | interval_scales(misses, sigmas)
        loads = [miss for authors in sorted(set(self._authors) - {without}) for miss in self._load_misses(authors)]
        sigmas |= load_sigmas(loads, sigmas, scales)
        calibration = Calibration(**fitted.model_dump() | {"interval_scale": scales})
        return calibration, self._extent(without)._replace(sigmas=sigmas)

    def _extent(self, without: str | None) -> Checked:
        return extent([one for one in self._all if one.authors != without])

    @contextmanager
    def _unseen(
        self, authors: str, runs: Sequence[Published]
    ) -> Iterator[Iterator[tuple[Published, Setting, Layouts]]]:
        rows, calibration = self.users.rows_without(authors, [one.row for one in runs]), self.constants(authors)
        with unwritten(self.users.written_for(authors)), as_if_checked(self._extent(authors)):
            pairs = zip(runs, map(run_of, rows), strict=True)
            yield ((one, run.setting(calibration), Layouts.of(run.spec).as_floats()) for one, run in pairs)

    def _misses_of(self, authors: str) -> list[Miss]:
        runs = [one for one in self._timed if one.authors == authors and one.time_s and not one.is_load]
        weights, misses = source_weights(runs), []
        with self._unseen(authors, runs) as each:
            for one, setting, layout in each:
                cost, family = estimate(setting, layout), WORKLOADS[setting.workload].calibrated_as
                exposed = exposures(setting, layout, cost.breakdown_s)
                misses.append(Miss(family, weights[one.source], math.log(cost.time_s / one.time_s), exposed))
        return misses

    def _load_misses_of(self, authors: str) -> list[tuple[str, Miss]]:
        """By figure. The exposures are those of its steps, times the square of the power that it is of their time."""
        runs = [one for one in self._timed if one.authors == authors and one.is_load]
        weights, misses = source_weights(runs), []
        with self._unseen(authors, runs) as each:
            for one, setting, layout in each:
                server, load = Server(setting, layout), Load.of(layout)
                outcome, family = server.run(load), WORKLOADS[setting.workload].calibrated_as
                figures = outcome.figures()
                slower = server.run(load, Pace(*[math.exp(NUDGE)] * 3)).figures()
                exposed = exposures(setting, layout, step_parts_s(server, outcome))
                for name in (name for name in figures.keys() & one.run.measured.keys() if "_per_s" not in name):
                    power = math.log(slower[name] / figures[name]) / NUDGE
                    scaled = {cause: exposure * power**2 for cause, exposure in exposed.items()}
                    error = math.log(figures[name] / one.run.measured[name])
                    misses.append((name, Miss(family, weights[one.source], error, scaled)))
        return misses


def left_out(arguments: argparse.Namespace) -> Iterator[tuple[str, str, list[Row], Calibration]]:
    """A table, a source of it that has times, and its rows and constants. Use each before taking the next."""
    refit = Refit(arguments.data)
    for table, rows in trusted_rows(arguments.data).items():
        for source, own in by_source(one for one in refit.runs if one.table == table).items():
            if any(one.time_s for one in own):
                with refit.without(source, [row for row in rows if row["source"] == source]) as (read, calibration):
                    yield table, source, read, calibration


def _but_memory(one: Published) -> dict[str, float]:
    return {name: value for name, value in one.run.measured.items() if name != PEAK}
