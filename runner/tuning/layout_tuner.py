"""The search for the best layout: reads the sweep so far, and says which points come next or how it ended."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np

from runner.core.errors import BadInput, Malformed
from runner.core.point import Point
from runner.core.result import Result
from runner.core.spec import RunSpec, stated
from runner.core.statistics import Z_975
from runner.core.sweep import Sweep
from runner.core.workloads import WORKLOADS
from runner.estimate.constants import Calibration, shipped
from runner.estimate.setting import Setting
from runner.launch.duration import expected_s
from runner.planning.export import export_winner
from runner.planning.measuring import runnable
from runner.planning.search import search
from runner.resolve.freeze import Cluster, freeze
from runner.resolve.spec import resolve
from runner.tuning.acquisition import Suggestion, advise
from runner.tuning.belief import Trial
from runner.tuning.options import CLUSTER_RUNS_A_ROUND
from runner.tuning.record import Outcome, Stop, Tuning
from runner.tuning.rounds import CALIBRATION_FILE, HOUR_S, MOST_FAILURES, Round
from runner.tuning.space import TuningSpace
from runner.tuning.trials import held_s, trial_of


class LayoutTuner:
    def __init__(self, folder: Path, tuning: Tuning, cluster: Cluster) -> None:
        self.folder, self.tuning, self.cluster = folder.absolute(), tuning, cluster
        self.space = TuningSpace.of(tuning, cluster)
        self._first_offer = self.space.candidates(Setting.of(self.space.spec, self.space.base))

    def first_round(self, *, dry_run: bool = False) -> Round:
        first = self._decide(None, dry_run=dry_run)
        if isinstance(first, Outcome):
            raise BadInput(
                f"max_gpu_hours={self.tuning.options.max_gpu_hours} does not cover one run, and a run of these "
                f"layouts is predicted to take {first.grid_gpu_hours / first.grid:.2g} on average. Raise it, or "
                "shorten the runs with iters=."
            )
        if all(point.status for point in first.points):
            raise BadInput(str(first.points[0].reason))
        return first

    def next_round(self, sweep: Sweep) -> Round | Outcome:
        return self._decide(sweep, dry_run=False)

    def _decide(self, sweep: Sweep | None, *, dry_run: bool) -> Round | Outcome:
        space, options = self.space, self.tuning.options
        results = [sweep.result(n) or point.ended("crashed") for n, point in enumerate(sweep.points)] if sweep else []
        trials = [trial_of(result, space.layout_of(result.spec, list(self._first_offer))) for result in results]
        usual = CLUSTER_RUNS_A_ROUND if self.cluster.launcher.detached else 1
        count = min(options.runs_a_round or usual, options.max_runs - len(trials))
        candidates = space.candidates if trials else lambda _: self._first_offer
        suggestion = advise(space.spec, space.base, trials, candidates, options, max(count, 1), allowed=self._allows)
        if not (trials or suggestion.layouts):
            raise BadInput(self._objection({key: column[0].item() for key, column in self._first_offer.items()}))
        clock = _Clock(space, results, [held_s(sweep.point_folder(n)) for n in range(len(results))] if sweep else [])

        stop = self._reason_to_stop(trials, suggestion)
        if stop is None:
            points = self._frozen(suggestion.layouts, suggestion.calibration, len(results), dry_run=dry_run)
            if points := clock.affordable(points, options.max_gpu_hours):
                return Round(points, [_as_typed(layout) for layout in suggestion.layouts[: len(points)]])
        return self._outcome(stop or "gpu_hours", results, trials, suggestion, clock)

    def _allows(self, layout: Mapping[str, Any]) -> bool:
        return not self._objection(layout)

    def _objection(self, layout: Mapping[str, Any]) -> str | None:
        """An engine may refuse a layout that its rules let through, and that should cost no run."""
        request = self.space.request(layout, None)
        try:
            resolve(self.cluster.values(request, request.values["device"]), request.explicit_keys)
        except Malformed:
            raise
        except BadInput as error:
            return str(error)
        return None

    def _reason_to_stop(self, trials: Sequence[Trial], suggestion: Suggestion) -> Stop | None:
        failed = [trial.status == "failed" for trial in trials]
        if sum(failed[-MOST_FAILURES:]) == MOST_FAILURES or (failed and all(failed) and not suggestion.layouts):
            return "failures"
        if not suggestion.layouts:
            feasible = any(trial.qualifies(self.space.spec) for trial in trials)
            return "infeasible" if not feasible else "confident" if suggestion.rival else "exhausted"
        return "runs" if len(trials) >= self.tuning.options.max_runs else None

    def _frozen(
        self, layouts: Sequence[Mapping[str, Any]], calibration: Calibration, done: int, *, dry_run: bool
    ) -> list[Point]:
        """Each names the calibration of its time, so that the prediction from before it ran can be made again."""
        path = None
        if calibration.constants != shipped().constants:
            path = self.folder / "calibrations" / f"after-{done}.json"
            path.parent.mkdir(parents=True, exist_ok=True)
            calibration.write(path)
        requests = [self.space.request(layout, path) for layout in layouts]
        # The search weighs each layout's chance to fit, which is finer than pruning.
        return freeze(requests, self.cluster, prune=False, dry_run=dry_run, may_leave_gpus=False)

    def _outcome(
        self,
        stop: Stop,
        results: Sequence[Result],
        trials: Sequence[Trial],
        suggestion: Suggestion,
        clock: "_Clock",
    ) -> Outcome:
        qualified = [number for number, trial in enumerate(trials) if trial.qualifies(self.space.spec)]
        winner, runner_up, *_ = *sorted(qualified, key=lambda number: trials[number].measured["cost"]), None, None
        lead: dict[str, Any] = {}
        if winner is not None and runner_up is not None:
            first, second = trials[winner], trials[runner_up]
            ratio = second.measured["cost"] / first.measured["cost"]
            lead = {"lead": ratio - 1, "tied": bool(np.log(ratio) <= Z_975 * (first.noise + second.noise))}
        if any(trial.evidence for trial in trials):
            suggestion.calibration.write(self.folder / CALIBRATION_FILE)
        grid, grid_gpu_hours = clock.grid(Setting.of(self.space.spec, suggestion.calibration))
        return Outcome(
            stop=stop,
            winner=winner,
            layout=None if winner is None else _as_typed(trials[winner].layout),
            runner_up=runner_up,
            over_limits=[n for n, trial in enumerate(trials) if trial.status == "ok" and n not in qualified],
            rival=suggestion.rival and _as_typed(suggestion.rival),
            rival_chance=suggestion.rival_chance,
            chance=suggestion.chance,
            runs=len(trials),
            gpu_hours=clock.spent_gpu_hours,
            grid=grid,
            grid_gpu_hours=grid_gpu_hours,
            exports=[] if winner is None else self._export(results[winner]),
            **lead,
        )

    def _export(self, winner: Result) -> list[str]:
        return export_winner(RunSpec.parse(winner.spec), self.folder, winner)


def _as_typed(layout: Mapping[str, Any]) -> dict[str, Any]:
    return runnable(stated(layout))


class _Clock:
    """GPU-hours: those spent, and those that other runs would take."""

    def __init__(self, space: TuningSpace, results: Sequence[Result], held: Sequence[float]) -> None:
        self._space = space
        both = list(zip(results, held, strict=True))
        self.spent_gpu_hours = sum(result.spec["gpus"] * seconds for result, seconds in both) / HOUR_S
        # What a time limit is sized for is on the long side. The runs so far say by how much.
        self._shares = [
            seconds / expected_s(Point(overrides=[], spec=result.spec).run_spec(), result.metrics[result.time_key])
            for result, seconds in both
            if seconds and result.time_key in result.metrics
        ]

    def _gpu_hours(self, gpus: float, run_s: float) -> float:
        return gpus * run_s * median(self._shares or [1.0]) / HOUR_S

    def affordable(self, points: Sequence[Point], budget: float | None) -> list[Point]:
        kept, total = [], self.spent_gpu_hours
        for point in points:
            if point.status is None:
                time_s = point.predicted.get(WORKLOADS[point.spec["workload"]].time_metric) or 0.0
                total += self._gpu_hours(point.spec["gpus"], expected_s(point.run_spec(), time_s))
            if budget is not None and total > budget:
                break
            kept.append(point)
        return kept

    def grid(self, setting: Setting) -> tuple[int, float]:
        """A run takes longer as its step does, so a few steps stand for all."""
        count, total, spec = 0, 0.0, self._space.spec
        for ranked in filter(len, search(self._space.space, setting).fitting):
            steps_s = np.geomspace(ranked.estimate.time_s.min(), ranked.estimate.time_s.max(), 30)
            runs_s = np.interp(ranked.estimate.time_s, steps_s, [expected_s(spec, float(step_s)) for step_s in steps_s])
            count, total = count + len(ranked), total + self._gpu_hours(1, float((ranked.layouts.gpus * runs_s).sum()))
        return count, total
