"""Served loads' figures at many values of the constants, for a fit, at the cost of few simulations.

A figure is taken as a power of three times: of the usual step that decodes, of the usual one with prompts, and of the
API server's reading. Simulations give the powers, and the cost model gives the times. A load is simulated anew once
those have moved far.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from runner.estimate.constants import Constants
from runner.estimate.cost import with_timings
from runner.estimate.layouts import Layouts
from runner.estimate.prior import Floats
from runner.estimate.runs import Run, stack_runs
from runner.estimate.server_step import Batch, ServerStep
from runner.estimate.serving.server import Load, Pace, Server
from runner.estimate.setting import Setting
from runner.estimate.values import Values

FIGURES = ("latency_s", "ttft_s", "ttft_mean_s", "tpot_s", "tpot_mean_s", "tokens_per_s")
_HAS_THE_DELAY = np.array([name.startswith(("latency", "ttft")) for name in FIGURES])
NUDGE, FAR = 0.15, 0.1
"""In logarithms of a time: the step that gives a power, and how far that power is trusted."""


class Tangents:
    def __init__(self, runs: Sequence[Run], settings: Sequence[Setting]) -> None:
        self._each = [(setting, Layouts.of(run.spec).as_floats()) for run, setting in zip(runs, settings, strict=True)]
        self._setting, layouts = stack_runs(runs, settings)
        self._layouts, count = layouts.as_floats(), len(runs)
        self._batches = np.ones((2, 5, count))
        self._times_s = np.full((4, count), math.nan)
        """The three, and the API server's delay, as they were in the simulation."""
        self._logs, self._powers = np.zeros((len(FIGURES), count)), np.zeros((3, len(FIGURES), count))

    def figures(self, constants: Constants, trials: int) -> dict[str, Floats]:
        """Each has a row for each trial. The first trial is where the loads are simulated."""
        times_s = self._costed_s(constants, trials)
        if len(moved := np.flatnonzero(~(abs(np.log(times_s[:3, 0] / self._times_s[:3])).max(axis=0) < FAR))):
            first = Constants(**{name: float(np.ravel(value)[0]) for name, value in vars(constants).items()})
            for place in moved.tolist():
                self._simulate(place, first)
            times_s = self._costed_s(constants, trials)
            self._times_s[:, moved] = times_s[:, 0, moved]
        moves = np.log(times_s[:3] / self._times_s[:3, None])
        figures = np.exp(self._logs[:, None] + np.einsum("kfr,ktr->ftr", self._powers, moves))
        later_s = self._setting.framework.api_server * (times_s[3] - self._times_s[3])
        figures = np.maximum(figures + _HAS_THE_DELAY[:, None, None] * later_s, figures / 10)
        return dict(zip(FIGURES, figures, strict=True))

    def _costed_s(self, constants: Constants, trials: int) -> Floats:
        setting, layouts = with_timings(replace(self._setting, constants=constants)), self._layouts
        step, host_speed = ServerStep(setting, layouts), setting.device.host_speed
        times_s: list[Values] = [step.time(Batch(*columns)).total_s for columns in self._batches]
        times_s.append((constants.api_request_s + constants.api_token_s * layouts.input_len) / host_speed)
        times_s.append(constants.api_latency_s / host_speed)
        return np.array([np.broadcast_to(each * constants.slowdown, (trials, len(self._each))) for each in times_s])

    def _simulate(self, place: int, constants: Constants) -> None:
        setting, layout = self._each[place]
        server, load = Server(with_timings(replace(setting, constants=constants)), layout), Load.of(layout)
        outcome = server.run(load)
        self._batches[:, :, place] = np.array(outcome.usual_steps.batches[:5]).T
        nudged = [server.run(load, Pace(*np.exp(NUDGE * row))) for row in np.eye(3)[: 2 + setting.framework.api_server]]
        each = [one.figures() for one in (outcome, *nudged)]
        logs = np.log([[figures.get(name, 1.0) for name in FIGURES] for figures in each])
        self._logs[:, place], self._powers[: len(nudged), :, place] = logs[0], (logs[1:] - logs[0]) / NUDGE
