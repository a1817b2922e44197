"""What a tuning run adds to the report of its sweep: how the search went, and how it ended."""

from collections.abc import Sequence
from dataclasses import replace

from runner.comparing.entries import Entry, kinds_of
from runner.core.result import Result
from runner.reporting.report.charts import marks
from runner.reporting.report.charts.marks import Spec
from runner.reporting.report.document import Chart, Report
from runner.reporting.tune_table import outcome_words, tuned_rates
from runner.tuning.record import Tuning


def with_tuning(document: Report, tuning: Tuning, results: dict[int, Result]) -> Report:
    """`results` are by their runs' numbers."""
    first, *others = document.sections
    answer = replace(first.answer, sentences=[*outcome_words(tuning), *first.answer.sentences])
    charts = [*filter(None, [_progress(tuning, results)]), *first.charts]
    return replace(document, sections=[replace(first, answer=answer, charts=charts), *others])


def _progress(tuning: Tuning, results: dict[int, Result]) -> Chart | None:
    if not (rates := tuned_rates(results, by_load=tuning.searches_a_rate)):
        return None
    entries = {number: Entry([result]) for number, result in results.items()}
    kinds, unit = kinds_of(entries.values()), "requests/s" if tuning.searches_a_rate else "tokens/s a GPU"

    def dots(name: str, numbers: Sequence[int], marker: Spec) -> list[Spec]:
        y = [rates[number].rate if number in rates else 0 for number in numbers]
        hovers = [marks.text(" ".join([f"#{n}", entries[n].status, *entries[n].overrides]), 60) for n in numbers]
        dotted = {"type": "scatter", "mode": "markers", "name": name, "x": list(numbers), "y": y, "marker": marker}
        return [dotted | {"hoverinfo": "text", "hovertext": hovers, "cliponaxis": False}] * bool(numbers)

    best = {number: one.best for number, one in rates.items() if one.best}
    line = {"color": marks.KIND_COLOURS[kinds[0]], "shape": "hv", "width": 2}
    data: list[Spec] = [
        {"type": "scatter", "mode": "lines", "name": "best so far", "x": [*best], "y": [*best.values()], "line": line}
    ]
    data += dots(kinds[0].adjective, [n for n in rates if entries[n].keeps_limits], marks.marker(kinds[0]))
    over = marks.marker(kinds[0]) | {"color": marks.MUTED, "symbol": "triangle-up"}
    data += dots("over the limits", [n for n in rates if not entries[n].keeps_limits], over)
    data += dots("failed", [n for n in results if n not in rates], over | {"symbol": "x"})
    x = marks.axis("run", dtick=max(len(results) // 10, 1), range=[-0.5, max(results) + 0.5])
    drawn = marks.plot(data, x, marks.axis(marks.measure(kinds, unit), rangemode="tozero"), 280, showlegend=True)
    return Chart("How the tuning went", "Each run, in the order in which it was chosen.", kinds, drawn, wide=True)
