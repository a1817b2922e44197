"""The search for the highest rate that one replica serves within the limits.

One run loads the model and goes from rate to rate by itself. Each load that it measured then becomes a point.
"""

import contextlib
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from runner.calibration.calibrate import calibrate
from runner.calibration.observations import of_result
from runner.core.errors import BadInput
from runner.core.knobs import top_level
from runner.core.limits import LatencyLimits
from runner.core.overrides import format_overrides, has_own_root
from runner.core.point import Point, write_point
from runner.core.rate_search import bracket, next_rate
from runner.core.result import Result
from runner.core.spec import RunSpec
from runner.core.store import write_result
from runner.core.sweep import Sweep
from runner.engines.base import load_engine
from runner.estimate.constants import shipped
from runner.launch.duration import expected_s, time_limit_s
from runner.launch.outcome import measured_result
from runner.planning.export import export_winner
from runner.planning.serving.first_load import first_load
from runner.resolve.freeze import Cluster, freeze
from runner.resolve.request import Request
from runner.tuning.record import Outcome, Rates, Stop, Tuning
from runner.tuning.rounds import CALIBRATION_FILE, HOUR_S, MOST_FAILURES, Round
from runner.tuning.space import TuningSpace
from runner.tuning.trials import held_s

USUAL_LOADS = 6
"""Two bracket the rate within 20%, and four halve that to 2%. A run's time limit is sized for so many."""
_SEARCH = "engine.rate_search"


class RateTuner:
    def __init__(self, folder: Path, tuning: Tuning, cluster: Cluster) -> None:
        self.folder, self.tuning, self.cluster = folder.absolute(), tuning, cluster
        self.space = TuningSpace.of(tuning, cluster)
        self._first = first_load(self.space.space, self.space.base)

    def first_round(self, *, dry_run: bool = False) -> Round:
        first = self._round(self._first.values["rate"], [], 0, 0.0, dry_run=dry_run)
        if first is None:
            raise BadInput(
                f"max_gpu_hours={self.tuning.options.max_gpu_hours} does not cover one load. Raise it, or shorten "
                f"the loads: each has requests={self._first.values['requests']}."
            )
        if first.points[0].status:
            raise BadInput(str(first.points[0].reason))
        return first

    def next_round(self, sweep: Sweep) -> Round | Outcome:
        self._add_further_loads(sweep)
        results, options = sweep.results(), self.tuning.options
        loads = {n: result for n, result in results.items() if result.status == "ok" and result.spec["rate"]}
        verdicts = [(result.spec["rate"], _kept_the_limits(result)) for result in loads.values()]
        spent = sum(point.spec["gpus"] * held_s(sweep.point_folder(n)) for n, point in enumerate(sweep.points)) / HOUR_S
        rate = next_rate(verdicts, options.margin) if verdicts else self._first.values["rate"]
        stop: Stop = "gpu_hours"
        if rate is None:
            stop = "confident" if bracket(verdicts)[0] else "infeasible"
        elif len(sweep.points) - 1 - max(loads, default=-1) >= MOST_FAILURES:
            stop = "failures"
        elif len(sweep.points) >= options.max_runs:
            stop = "runs"
        elif following := self._round(rate, verdicts, len(sweep.points), spent):
            return following
        return self._outcome(stop, loads, verdicts, len(sweep.points), spent)

    def _request(self, rate: float, unstated: Mapping[str, Any]) -> Request:
        """Its overrides ask for that one load, without the `unstated` values."""
        values, asked, path = self._first.values | {"rate": rate}, self.space.asked, None
        if self.space.base.constants != shipped().constants:
            (path := self.folder / "calibrations" / "after-0.json").parent.mkdir(parents=True, exist_ok=True)
            self.space.base.write(path)
        replaced = {*top_level(values), "gpus", "dp"}
        undone = ["gpus=null", "dp=null"] * has_own_root(asked.overrides)
        request = Request([*asked.overrides_but(replaced), *undone, *format_overrides(values)], asked.values)
        return request.with_values(
            dict.fromkeys(replaced) | values | {"calibration": path and str(path)} | dict(unstated)
        )

    def _point(self, rate: float, unstated: Mapping[str, Any], *, dry_run: bool = False) -> Point:
        requests = [self._request(rate, unstated)]
        return freeze(requests, self.cluster, prune=False, dry_run=dry_run, may_leave_gpus=False)[0]

    def _round(
        self, rate: float, verdicts: Sequence[tuple[float, bool]], done: int, spent: float, *, dry_run: bool = False
    ) -> Round | None:
        """None where the GPU-hours that are left do not cover a load."""
        options, point = self.tuning.options, self._point(rate, {}, dry_run=dry_run)
        if point.status is None:
            spec = point.run_spec()
            assert spec.requests
            left_s = ((options.max_gpu_hours or math.inf) - spent) / spec.gpus * HOUR_S
            if left_s < (one_s := expected_s(spec, 0.0)):
                return None
            all_loads = spec.model_copy(update={"requests": USUAL_LOADS * spec.requests})
            limit_s = self.space.asked.values.get("time_limit_s") or time_limit_s(all_loads, point.predicted)
            seconds = min(limit_s / 2, left_s - one_s + spec.requests / rate)
            search = {"verdicts": verdicts, "margin": options.margin, "loads": options.max_runs - done}
            point = self._point(
                rate, {_SEARCH: search | {"seconds": seconds}, "time_limit_s": limit_s}, dry_run=dry_run
            )
        return Round([point], [self._first.values | {"rate": rate}])

    def _add_further_loads(self, sweep: Sweep) -> None:
        """Those of a run that later failed too. Each result is written first, so none is ever taken to be due."""
        for number, searching in enumerate(list(sweep.points)):
            if searching.status or not (search := searching.spec["engine"].get("rate_search")):
                continue
            spec, own = searching.run_spec(), sweep.result(number)
            known = {result.spec["rate"] for result in sweep.results().values() if result.status == "ok"}
            for rate, measured in load_engine(spec.engine.name).measured_loads(spec, sweep.point_folder(number)):
                if rate not in known:
                    point = self._point(rate, {_SEARCH: search, "time_limit_s": spec.time_limit_s}, dry_run=True)
                    measured.environment.update(own.environment if own else {})
                    write_point(folder := sweep.point_folder(len(sweep.points)), point)
                    write_result(folder, measured_result(point, measured))
                    sweep.extend([point])

    def _outcome(
        self, stop: Stop, loads: Mapping[int, Result], verdicts: Sequence[tuple[float, bool]], runs: int, spent: float
    ) -> Outcome:
        observations = []
        for result in loads.values():
            with contextlib.suppress(BadInput):  # its verdict still counts, though no constant is fitted to it
                observations.append(of_result(result))
        if observations:
            calibrate(observations, self.space.base).calibration.write(self.folder / CALIBRATION_FILE)
        kept, broken = bracket(verdicts)
        winner = next((number for number, result in loads.items() if result.spec["rate"] == kept), None)
        best = None if winner is None else loads[winner]
        return Outcome(
            stop=stop,
            winner=winner,
            rates=Rates(
                kept=kept or None, broken=broken if broken < math.inf else None, predicted=self._first.highest or None
            ),
            layout=best and {key: best.spec[key] for key in self._first.values},
            over_limits=[number for number, result in loads.items() if not _kept_the_limits(result)],
            runs=runs,
            gpu_hours=spent,
            exports=export_winner(RunSpec.parse(best.spec), self.folder, best) if best else [],
        )


def _kept_the_limits(result: Result) -> bool:
    share = result.metrics.get("within_limits_share", 1.0)
    return LatencyLimits.of(result.spec).kept(share, keeps_up=result.method["kept_up"])
