"""A comparison, for the terminal and as Markdown."""

import math
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from operator import attrgetter, itemgetter
from typing import Any, NamedTuple

from rich.text import Text

from runner.comparing.comparison import ComparedPoint, Comparison, Series, failures
from runner.comparing.entries import EXACT, Entry, failure_of
from runner.comparing.interleaving import why_unrepeatable
from runner.comparing.noise import THRESHOLD, Noise, Ratio, Verdict
from runner.core.metrics import metric_of
from runner.reporting.columns import MEMORY
from runner.reporting.console import command, console, labels, printable, quantity
from runner.reporting.heading import unmodelled_words
from runner.reporting.markup import as_code, escaped
from runner.reporting.table import Column, Table

MOST_ROWS = 40
VERDICT_STYLES = {"worse": "bold red", "unclear": "yellow", "better": "green", "changed": "", "same": ""}
"""In the order in which they are shown."""
_BEGAN_TO_FAIL = "began to fail"


class _Line(NamedTuple):
    """Of one point, or of all together."""

    name: str
    ratio: Ratio
    verdict: Verdict
    base: float | None = None
    new: float | None = None
    memory_ratio: float | None = None
    machine: float | None = None


def interval(ratio: Ratio) -> str:
    return f"{ratio.low:.3f} to {ratio.high:.3f}"


def noise_note(noise: Noise, over: str) -> str:
    source = {
        "repeats": "measured from the repeats",
        "spread": f"estimated from the spread over the {over}",
        "reference": "estimated from how the reference workload wandered within the runs",
        "assumed": "assumed (repeats=3 measures it)",
    }[noise.source]
    return f"Run-to-run noise: {noise.deviation:.1%}, {source}. Runs with unsteady steps get wider intervals."


def conclusion(comparison: Comparison) -> str:
    limit = f"{comparison.threshold * 100:g}%"
    faults = [
        f"{_points(count)} {fate}"
        for count, fate in (
            (comparison.count("worse"), f"got worse by more than {limit} and more than the noise"),
            (len(comparison.began_to_fail), _BEGAN_TO_FAIL),
        )
        if count
    ]
    faults += [f"the points together got worse by more than {limit}"] * comparison.worse_overall
    if faults:
        return f"Regression: {'; '.join(faults)}."
    if not comparison.series:
        return "Nothing could be compared: no point has a figure on both sides."
    if unclear := comparison.unclear:
        return (
            f"No regression is certain: the runs cannot tell whether {_points(len(unclear))} got worse by over {limit}."
        )
    better = comparison.count("better")
    return f"No regression of more than {limit}{f'; {_points(better)} got better' * bool(better)}."


def _how_to_settle(comparison: Comparison, settling: Sequence[str]) -> tuple[str, str] | None:
    """A sentence, and the command that follows it, if any."""
    if not comparison.unclear:
        return None
    if reason := next(filter(None, map(why_unrepeatable, comparison.unclear)), None):
        return f"Repeats of both sides in turn would settle what is unclear, but {reason}.", ""
    return "This settles what is unclear, by running both sides in turn as they now are on disk:", command(settling)


def _points(count: int) -> str:
    return f"{count} point{'s' * (count != 1)}"


def _tables(comparison: Comparison) -> Iterator[Table[Any]]:
    fates = list(_fates(comparison))
    points = [row.new for series in comparison.series for row in series.rows] + [point for point, *_ in fates]
    names = dict(zip(points, labels([point.overrides for point in points]), strict=True))
    for series in comparison.series:
        yield _ratios(series, names)
    if fates:
        rows = [(names[point], fate, detail) for point, fate, detail in fates[:MOST_ROWS]]
        notes = [f"And {len(fates) - MOST_ROWS} more."] * (len(fates) > MOST_ROWS)
        yield Table(
            _word_columns("point", "", "detail"),
            rows,
            "Other points",
            notes,
            lambda row: VERDICT_STYLES["worse"] * (row[1] == _BEGAN_TO_FAIL),
        )
    if changes := [(key, _values(old), _values(new)) for key, (old, new) in comparison.changes.items()]:
        yield Table(_word_columns("", "base", "new"), changes, "What else changed")


def _word_columns(*titles: str) -> list[Column[Sequence[str]]]:
    return [Column(title, itemgetter(index), left=True) for index, title in enumerate(titles)]


def _fates(comparison: Comparison) -> Iterator[tuple[Entry, str, str]]:
    for _, new in comparison.began_to_fail:
        reason = next(result.shown().reason or "" for result in new.results if failure_of(result)).partition("\n")[0]
        yield new, _BEGAN_TO_FAIL, f"{failures(new)}{f': {reason:.120}' * bool(reason)}"
    yield from ((new, "not compared", "one side lacks the metric") for _, new in comparison.uncompared)
    yield from ((point, "vanished", "only in BASE") for point in comparison.vanished)
    for point in comparison.appeared:
        yield point, "appeared", "only in NEW" + f", and {failures(point)}" * (not point.good)
    yield from ((new, "runs now", f"was {failures(old)}") for old, new in comparison.recovered)
    yield from ((new, "fails on both sides", failures(new)) for _, new in comparison.still_failing)


def _values(values: Sequence[str]) -> str:
    return ", ".join(f"{value:.60}" for value in values[:3]) + f" and {len(values) - 3} more" * (len(values) > 3)


def _ratios(series: Series, names: Mapping[Entry, str]) -> Table[_Line]:
    metric = metric_of(series.metric)

    def order(row: ComparedPoint) -> tuple[int, float]:
        change, worst = math.log(row.ratio.value), -1 if metric.higher_is_better else 1
        size = abs(change) if row.verdict in ("better", "changed") else worst * change
        return list(VERDICT_STYLES).index(row.verdict), -size

    def line(row: ComparedPoint) -> _Line:
        runs = len(row.base.good), len(row.new.good)
        name = names[row.new] + f" ({runs[0]} and {runs[1]} runs)" * (runs != (1, 1))
        return _Line(name, row.ratio, row.verdict, row.old_value, row.new_value, row.memory_ratio, row.machine)

    shown = sorted(series.rows, key=order)[:MOST_ROWS]
    lines, net = list(map(line, shown)), any(row.net for row in shown)
    if series.overall and series.overall_verdict:
        lines.append(_Line(f"all {len(series.rows)} (geometric mean)", series.overall, series.overall_verdict))
    columns: list[Column[_Line]] = [
        Column("point", lambda line: line.name, left=True),
        *(Column(side, attrgetter(side), partial(quantity, metric.name)) for side in ("base", "new")),
        Column("machine", attrgetter("machine"), "{:.3f}".format, optional=True),
        Column("new / base" + ", net" * net, lambda line: line.ratio.value, "{:.3f}".format),
        Column("95% interval", lambda line: series.noise and line.ratio, interval, optional=True),
        Column("", lambda line: line.verdict),
    ]
    if metric.name != MEMORY and any(abs((row.memory_ratio or 1) - 1) >= 0.01 for row in shown):
        columns.append(Column(metric_of(MEMORY).label, attrgetter("memory_ratio"), lambda ratio: f"{ratio - 1:+.1%}"))
    notes = [f"{len(series.rows) - len(shown)} more points are not shown."] * (len(shown) < len(series.rows))
    notes += [noise_note(series.noise, "points")] if series.noise else []
    if any(row.machine for row in shown):
        use = "The net ratio is without it" if net else "The intervals allow for it"
        notes.append(f"The machine's own ratio is that of a reference workload, timed off the clock. {use}.")
    if series.noise and any(row.ratio.most > row.ratio.least * (1 + THRESHOLD) for row in shown if row.net):
        notes.append("Other programs were using the cores, which widens the intervals.")
    if metric.higher_is_better is None:
        notes.append(
            f"Neither a higher nor a lower {metric.label} is known to be better, so no change is a regression."
        )
    notes += [f"{names[row.new]}: {note}" for row in shown if (note := unmodelled_words(row.new.good[0]))]
    label = "peak of tensors" if metric.name == MEMORY and series.kind in EXACT else metric.label
    title = f"{label}, {series.kind.words[0].lower()}{series.kind.words[1:]}"
    return Table(columns, lines, title, notes, lambda line: VERDICT_STYLES[line.verdict])


def show_comparison(comparison: Comparison, settling: Sequence[str]) -> None:
    """`settling` is the command that would run the unclear points again."""
    for table in _tables(comparison):
        table.show()
        console.print()
    console.print(Text(conclusion(comparison), "bold red" if comparison.regressed else "bold"))
    if how := _how_to_settle(comparison, settling):
        console.print(printable("\n  ".join(filter(None, how))))


def comparison_markdown(comparison: Comparison, settling: Sequence[str] = ()) -> str:
    parts = [f"**{conclusion(comparison)}**"]
    if how := _how_to_settle(comparison, settling):
        parts.append(f"{escaped(how[0])} {how[1] and as_code(how[1])}".rstrip())
    return "\n\n".join([*parts, *(table.markdown() for table in _tables(comparison))]) + "\n"
