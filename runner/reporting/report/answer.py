"""The answer that a report opens with: the best layout, by how much, and how certain that is."""

from collections import Counter
from collections.abc import Sequence

from runner.comparing.entries import CPU, PREDICTED, STEPS, Entry
from runner.core.limits import LatencyLimits
from runner.core.spec import LIMIT_KEYS
from runner.reporting.columns import MEMORY, further_metrics, label_of, tail_of
from runner.reporting.console import command, figure, gibibytes, quantity, seconds, span
from runner.reporting.dataset_words import dataset_words
from runner.reporting.heading import price_words
from runner.reporting.report.document import Answer, Fact, ShellLine
from runner.reporting.report.entries import reason_of

MOST_TIED_NAMES = 4
WIDEST_TIE = 0.1
"""Points whose speeds differ by more are not alike, however their intervals overlap."""


def answer(ranked: Sequence[Entry], unranked: Sequence[Entry] = ()) -> Answer:
    """Of one kind of work, best first."""
    best = ranked[0]
    tied = [entry for entry in ranked if entry.tied and entry.place == best.place] or [best]
    certainty, settled = "", False
    sentences: list[str] = []
    if len(ranked) == 1:
        lead = "The only one left" if unranked else "One estimate" if best.kind is PREDICTED else "One run"
    elif best.has("load"):
        lead, sentences = _of_loads(ranked)
    elif best.kind is PREDICTED:
        lead, (certainty, sentences) = "Predicted fastest", of_predictions(ranked)
    else:
        lead = f"{len(tied)} {'may be' if _too_noisy(tied) else 'tied for'} fastest" if len(tied) > 1 else "Fastest"
        certainty, settled, sentences = _of_measurements(ranked, tied)
    return Answer(
        lead,
        [entry.name for entry in tied[:MOST_TIED_NAMES]],
        best.kind,
        certainty,
        settled,
        [*_breach(ranked), *sentences, *trade_offs(ranked), *_cautions(best, unranked), *dataset_words(best.spec)],
        facts(best),
        _rerun(best, "the first" if len(tied) > 1 else "it"),
    )


def no_answer(entries: Sequence[Entry]) -> Answer:
    first = entries[0]
    if len(entries) == 1:
        return Answer(
            "Its outcome",
            [first.status],
            first.kind,
            sentences=reason_of(first).splitlines()[:1],
            commands=_rerun(first, "it"),
        )
    sentences = [f"{first.label}: {line}" for line in reason_of(first).splitlines()[:1]]
    return Answer(
        f"None of the {len(entries):,} points can be ranked", [totals(entries)], first.kind, sentences=sentences
    )


def totals(entries: Sequence[Entry]) -> str:
    return ", ".join(
        f"{number:,} {status}" for status, number in Counter(entry.status for entry in entries).most_common()
    )


def facts(entry: Entry) -> list[Fact]:
    figures, level = entry.figures, entry.kind and entry.kind.interval
    shown = []
    if entry.rate:
        ends = f"{level}: {' to '.join(map(figure, entry.rates))}" if entry.rates else ""
        shown.append(Fact(entry.unit, figure(entry.rate), ends))
    if entry.time_key in figures:
        ends = f"{level}: {span(entry.time_key, entry.interval_s)}" if entry.interval_s else ""
        shown.append(Fact(entry.time_label, seconds(entry.time_s), ends))
    for name in (name for name in further_metrics(entry) if name in figures):
        tail = figures.get(tail_of(name) or "")
        shown.append(
            Fact(label_of(name), quantity(name, figures[name]), f"p99: {quantity(name, tail)}" if tail else "")
        )
    if entry.memory_gib:
        note = "on the fullest device" if entry.memory_kind == "device" else f"{entry.memory_kind}, fullest rank"
        shown.append(Fact(label_of(MEMORY), gibibytes(entry.memory_gib), note))
    return shown


def cost_facts(gpu_hours: float, cost: float | None, work: str, price: float | None) -> list[Fact]:
    costs = [Fact("cost", figure(cost), f"for {work}{price_words(price)}")] if cost else []
    return [Fact("GPU-hours", figure(gpu_hours), f"for {work}"), *costs]


def of_predictions(ranked: Sequence[Entry], *, whole: bool = True) -> tuple[str, list[str]]:
    """How certain the lead is, and why. Unless `whole`, these are only the best few."""
    (best, second), following = ranked[:2], "the next" if whole else "the next of the shortlist"
    sentences = [_margin(best, second, "Predicted to be ", following) + _over_the_slowest(ranked) * whole + "."]
    if not best.rates:
        return "", sentences
    slowest = best.rates[0]
    if close := sum(entry.rates is not None and entry.rates[1] >= slowest for entry in ranked[1:]):
        others = "that of the next" if close == 1 else f"those of {close:,} others{' on the shortlist' * (not whole)}"
        return "Too close to call", [*sentences, f"Its 90% interval overlaps {others}, so measure before you choose."]
    return "Predicted lead", [*sentences, "No other 90% interval reaches its own. One run would confirm it."]


def trade_offs(ranked: Sequence[Entry]) -> list[str]:
    """Who wins by another measure."""
    best, sentences = ranked[0], []
    each = {entry: entry.rate / entry.gpus for entry in ranked if entry.gpus}
    if best in each and best.unit == "tokens/s" and best.kind is not CPU:
        thriftiest = max(each, key=each.__getitem__)
        if thriftiest.gpus != best.gpus:
            rates = f"{figure(each[thriftiest])} tokens/s, against {figure(each[best])}"
            sentences.append(f"The most for each GPU comes from {thriftiest.name}: {rates}.")
    if best.has("latency"):
        quickest = min(ranked, key=lambda entry: entry.time_s)
        if quickest is not best:
            latency = seconds(quickest.time_s)
            sentences.append(
                f"The lowest latency is {latency}, with {quickest.name}, at {figure(quickest.rate)} {best.unit}."
            )
    elif best.unit != STEPS and len({entry.spec.get("global_batch") for entry in ranked}) > 1:
        sentences.append(
            f"The points differ in global batch, so their steps are not the same work. Rank is by {best.unit}."
        )
    return sentences


def _rerun(entry: Entry, which: str) -> list[ShellLine]:
    purpose = f"Import {which} again" if "imported_from" in entry.first.environment else f"Rerun {which}"
    purpose = f"Rehearse {which} again" if entry.first.rehearsal else purpose
    return [ShellLine(purpose, command(entry.overrides))]


def _of_measurements(ranked: Sequence[Entry], tied: Sequence[Entry]) -> tuple[str, bool, list[str]]:
    best, rest = ranked[0], [entry for entry in ranked if entry not in tied]
    compared = [*tied, *rest[:1]]
    noise = ["These intervals cover the noise within one run. Add repeats=3 to cover that between runs too."]
    if repeated := all(len(entry.results) > 1 for entry in compared):
        noise = [f"The intervals are across {min(len(entry.results) for entry in compared)} separate runs of each."]
    if _too_noisy(tied):
        repeats = max(2 * max(len(entry.results) for entry in tied), 3)
        wide = f"They differ by up to {_ahead(best, tied[-1])}, and their 95% intervals are so wide that they overlap."
        return "Too noisy to tell", False, [f"Run them again with more repeats: repeats={repeats}.", wide]
    if len(tied) > 1:
        sentences = [
            f"They lie within {_ahead(best, tied[-1])} and their 95% intervals overlap, so none is shown to lead."
        ]
        if all(entry.memory_gib for entry in tied):
            leanest = min(tied, key=lambda entry: entry.memory_gib or 0)
            peak = f"{gibibytes(leanest.memory_gib or 0)} ({leanest.memory_kind})"
            sentences.append(f"Of them, {leanest.name} needs the least memory: {peak}.")
        beyond = [_margin(best, rest[0], "The first is ") + "."] if rest else []
        return "A tie", False, [*sentences, *beyond, *noise]
    margin = _margin(best, rest[0]) + _over_the_slowest(ranked) + "."
    if not (best.rates and rest[0].rates):
        return "Certainty unknown", False, [margin, "One of the two has no interval, so that could be noise."]
    least = best.rates[0] / rest[0].rates[1] - 1
    apart = f"The two 95% intervals are {_percent(least)} apart at their nearest."
    return "Clear lead" if repeated else "Ahead in one run", repeated, [margin, apart, *noise]


def _too_noisy(tied: Sequence[Entry]) -> bool:
    return tied[0].rate > (1 + WIDEST_TIE) * tied[-1].rate


def _of_loads(ranked: Sequence[Entry]) -> tuple[str, list[str]]:
    best, second = ranked[:2]
    unsure = "Throughput under load has no interval, so a small lead could be noise."
    predicted, limits = best.kind is PREDICTED, LatencyLimits.of(best.spec)
    if "goodput_per_s" not in best.figures:
        if predicted:  # an older prediction has no share within the limits
            most = f"It has the highest throughput of the loads that the server keeps up with{_within(best)}."
            return "Predicted best load", [most] * best.keeps_limits
        advice = "Waits grow with the load. Give max_ttft_s= or max_tpot_s= to choose by what is served in time."
        return "Highest throughput", [_margin(best, second) + ".", unsure, advice]
    share = f"{limits.percentile:g}% of requests"
    served = f"It serves {figure(best.figures['goodput_per_s'])} requests/s{_within(best)}."
    if not best.keeps_limits:
        return "No load keeps the limits", [
            f"None keeps up with {share}{_within(best)}. This one comes nearest.",
            served,
        ]
    failing = [entry for entry in ranked if not entry.keeps_limits and entry.rate > best.rate]
    nearest = min(failing, key=lambda entry: entry.rate, default=None)
    beyond = f"The next heavier load, {nearest.name}, does not." if nearest else "A heavier load may keep them too."
    lead = "Predicted best load" if predicted else "Most served within the limits"
    return lead, [served, f"It keeps the limits for {share}. {beyond}"]


def _within(entry: Entry) -> str:
    return f" within {limits}" if (limits := _limits(entry)) else ""


def _limits(entry: Entry) -> str:
    return " and ".join(f"{key}={entry.spec[key]:g}" for key in LIMIT_KEYS.values() if entry.spec.get(key))


def _breach(ranked: Sequence[Entry]) -> list[str]:
    """Where the fastest waits longer than was allowed. A measured load is judged by each request instead."""
    if "goodput_per_s" in ranked[0].figures or ranked[0].keeps_limits or not _limits(ranked[0]):
        return []
    keeping = next((entry for entry in ranked if entry.keeps_limits), None)
    instead = f"The fastest that does is {keeping.name}, at {figure(keeping.rate)} {keeping.unit}." if keeping else ""
    return [f"It does not keep {_limits(ranked[0])}. {instead or 'No point does.'}"]


def _cautions(best: Entry, unranked: Sequence[Entry]) -> list[str]:
    sentences = [reason] if (reason := reason_of(best)) else []
    if mishaps := [entry for entry in unranked if entry.overrides == best.overrides]:
        sentences.append(f"Other repeats of {best.name} did not finish: {totals(mishaps)}.")
    if unranked:
        sentences.append(f"Not ranked: {totals(unranked)}.")
    return sentences


def _margin(best: Entry, other: Entry, opening: str = "", following: str = "the next") -> str:
    if best.rate < other.rate * 1.0005:
        return f"{opening or 'It is '}as fast as {other.name}"
    return f"{opening}{_ahead(best, other)} faster than {following}, {other.name}"


def _over_the_slowest(ranked: Sequence[Entry]) -> str:
    spread = ranked[0].rate / ranked[-1].rate
    return f", and {figure(spread)} times as fast as the slowest" if len(ranked) > 2 and spread > 1.01 else ""


def _ahead(best: Entry, other: Entry) -> str:
    return _percent(best.rate / other.rate - 1)


def _percent(share: float) -> str:
    return f"{share:.1%}" if share < 0.0995 else f"{share:,.0%}"
