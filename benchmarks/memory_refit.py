"""Fits memory's constants and interval to the published runs, and scores pruning with each source left out.

python benchmarks/memory_refit.py [--data ../shared]
"""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cache
from statistics import mean
from typing import Any, NamedTuple

import numpy as np
from published import Published, authors_of, by_source, parser_with_data, published, quantile, source_weights

from runner.calibration.calibrate import cautious
from runner.estimate.constants import MEMORY_SCALES, Calibration, definitions, priors, shipped
from runner.estimate.fit import Fit, Observation
from runner.estimate.memory_interval import BELOW
from runner.estimate.prior import Prior, nudged
from runner.estimate.residuals import PEAK, Residuals
from runner.estimate.runs import Run
from runner.tables.predict import predict_rows

FITTED = "training.csv"
"""The table that the constants are fitted to, as those of time are. The interval's scales are fitted to all."""
OUTSIDE = (0.02, 0.08)
"""The shares of peaks that lie below and above the interval. Its low end prunes, so it is the more careful."""
HIDDEN = {
    "nothing": (),
    "the framework": ("framework",),
    "recompute and zero": ("recompute", "zero"),
    "those, micro_batch and sequence_parallel": ("framework", "recompute", "zero", "micro_batch", "sequence_parallel"),
}


Predicted = tuple[Published, Mapping[str, Any]]


class Score(NamedTuple):
    """Each has a flag for each run that counts towards it."""

    wrongly_pruned: list[bool]
    """Of successful training runs."""
    served_and_pruned: list[bool]
    oom_pruned: list[bool]
    inside: list[bool]


def predicted(runs: Sequence[Published], calibration: Callable[[str], Calibration]) -> list[Predicted]:
    """`calibration` gives that of each source."""
    return [
        (one, cells)
        for source, own in by_source(runs).items()
        for one, cells in zip(own, predict_rows([one.row for one in own], calibration(source)), strict=True)
        if cells["would_prune"] is not None
    ]


def score(pairs: Iterable[Predicted]) -> Score:
    found = Score([], [], [], [])
    for one, cells in pairs:
        if one.run.status == "oom":
            found.oom_pruned.append(cells["would_prune"])
        elif one.run.status == "ok":
            trained = "predicted_step_time_s" in cells
            (found.wrongly_pruned if trained else found.served_and_pruned).append(cells["would_prune"])
            if peak_gib := one.run.measured.get(PEAK):
                found.inside.append(cells[f"predicted_{PEAK}_low"] <= peak_gib <= cells[f"predicted_{PEAK}_high"])
    return found


class MemoryRefit:
    """The constants of time stay as in `base`."""

    def __init__(self, runs: Sequence[Published], base: Calibration) -> None:
        self._evidence = [one for one in runs if PEAK in one.run.measured or one.run.status == "oom"]
        free = _of_memory([one.run for one in self._evidence], base)
        unscaled = base.interval_scale | dict.fromkeys(MEMORY_SCALES, 1.0)
        constants = base.constants | {name: priors().constants[name] for name in free}
        start = Calibration(**base.model_dump() | {"constants": constants, "interval_scale": unscaled})
        each = source_weights(one for one in runs if one.table == FITTED)
        weights = [each[one.source] if one.table == FITTED else 0.0 for one in self._evidence]
        peaks = [
            replace(run, measured={PEAK: run.measured[PEAK]} if PEAK in run.measured else {})
            for _, _, run in self._evidence
        ]
        fit = Fit([Observation(run) for run in peaks], Prior.bounded(start, free), weights)
        self._fit = fit.tangent_at(fit.posterior().log_offsets)
        self._sources = np.array([one.authors for one in self._evidence])[self._fit.runs]
        self.free, self.constants, self.calibration = free, cache(self._constants), cache(self._calibration)

    def _constants(self, without: frozenset[str]) -> Calibration:
        return self._fit.posterior(~np.isin(self._sources, list(without))).calibration

    def without(self, source: str | None) -> Calibration:
        """Neither its constants nor its interval's scales have seen that source."""
        return self.calibration(frozenset([source and authors_of(source)]).intersection(self._sources))

    def _calibration(self, without: frozenset[str] = frozenset()) -> Calibration:
        """Its scales are those at which OUTSIDE holds of each source's peaks, under constants that have not seen it."""
        peaks = [one for one in self._evidence if PEAK in one.run.measured and one.authors not in without]
        pairs = predicted(peaks, lambda source: self.constants(without | {authors_of(source)}))
        sizes = Counter(one.source for one in peaks)
        weights = [sizes[one.source] ** -0.5 for one, _ in pairs]
        measured = np.array([one.run.measured[PEAK] for one, _ in pairs])
        middle, *ends = (
            np.array([cells[f"predicted_{PEAK}{end}"] for _, cells in pairs]) for end in ("", "_low", "_high")
        )
        fitted = self.constants(without)
        scales = dict(fitted.interval_scale)
        for name, end, outside in zip(MEMORY_SCALES, ends, OUTSIDE, strict=True):
            needed = (measured - middle) / (end - middle)
            scales[name] = round(cautious(max(quantile(needed, weights, 1 - outside), 0.0)), 3)
        # The shares below stand for options that these runs happen not to have used, so they never narrow.
        scales[MEMORY_SCALES[BELOW]] = max(scales[MEMORY_SCALES[BELOW]], 1.0)
        return Calibration(**fitted.model_dump() | {"interval_scale": scales})


def _of_memory(runs: Sequence[Run], base: Calibration) -> list[str]:
    """The constants that move these runs' memory, and not their time."""
    residuals, rows = Residuals(runs, base), nudged(np.zeros(len(definitions())), 0.01)
    errors = residuals.at(Prior.bounded(base).constants(rows), len(rows))
    moves, timed = errors[1:] != errors[0], np.array([name.endswith("_s") for _, name in residuals.labels])
    pairs = zip(definitions(), moves, strict=True)
    return [name for name, moved in pairs if moved[~timed].any() and not moved[timed].any()]


def show(title: str, pairs: Sequence[Predicted]) -> None:
    cells = (f"{sum(flags)}/{len(flags)} {mean(flags):6.1%}" if flags else "-" for flags in score(pairs))
    print(f"{title:44}" + "".join(f"{cell:>19}" for cell in cells))


def show_misses(pairs: Iterable[Predicted]) -> None:
    for one, cells in pairs:
        if any(score([(one, cells)]).wrongly_pruned + score([(one, cells)]).served_and_pruned):
            print(f"  pruned: {one.row['sweep']}, at {cells['predicted_device_memory_gib']:.1f} GiB")


def main() -> None:
    parser = parser_with_data(__doc__)
    arguments = parser.parse_args()

    runs = published(arguments.data)
    refit = MemoryRefit(runs, shipped())
    whole = refit.without(None)
    print(*(f"{name}={(whole.constants | whole.interval_scale)[name]:.4g}" for name in (*refit.free, *MEMORY_SCALES)))
    columns = ("trained, pruned", "served, pruned", "oom, pruned", "peak inside")
    print(f"\n{'Each source left out':44}" + "".join(f"{name:>19}" for name in columns))
    pairs = predicted(runs, refit.without)
    for source in dict.fromkeys(one.source for one, _ in pairs):
        show(source, [pair for pair in pairs if pair[0].source == source])
    print()
    show("all, fitted to all", predicted(runs, lambda _: whole))
    for name, hidden in HIDDEN.items():
        left_out = predicted(published(arguments.data, hidden), refit.without) if hidden else pairs
        show(f"all, hiding {name}", left_out)
        show_misses(left_out)


if __name__ == "__main__":
    main()
