"""The words and columns of a plan for a served load, for the terminal and the report."""

from collections.abc import Mapping
from typing import Any

from runner.comparing.entries import Entry, engine_of
from runner.core.limits import LatencyLimits
from runner.core.overrides import format_overrides, has_own_root
from runner.planning.plan import Candidate, Plan
from runner.reporting.columns import COSTS, metric_column
from runner.reporting.console import figure, quantity, seconds
from runner.reporting.heading import layout_words
from runner.reporting.table import Column

_HIGHEST = {"highest_rate_per_s": ("rate", "requests/s"), "highest_concurrency": ("concurrency", "clients")}


def is_simulated(plan: Plan) -> bool:
    """An older plan of a served load ranks batches of requests in flight."""
    return any(highest_of(candidate.predicted) for candidate in plan.best)


def highest_of(figures: Mapping[str, Any]) -> str | None:
    """The name under which they give the heaviest load that keeps the limits."""
    return next((name for name in _HIGHEST if name in figures), None)


def load_unit(figures: Mapping[str, Any]) -> str:
    return _HIGHEST.get(highest_of(figures) or "", ("", ""))[1]


def replicas_of(layout: Mapping[str, Any]) -> int:
    """Data-parallel ranks that share experts are one replica."""
    return int(layout["dp"] // max(layout["ep"] // layout["tp"], 1))


def replica_words(layout: Mapping[str, Any]) -> str:
    """Of one replica."""
    return " ".join(layout_words({**layout, "dp": layout["dp"] // replicas_of(layout)}))


def deployment_words(layout: Mapping[str, Any]) -> str:
    replicas, gpus = replicas_of(layout), layout["gpus"]
    each = f"{gpus // replicas} GPU{'s' * (gpus > replicas)}"
    return f"{replicas:,} replica{'s' * (replicas > 1)} of {each}, with {replica_words(layout)}"


def capacity_words(plan: Plan) -> list[str]:
    """What the best layout is predicted to serve, and how sure that is."""
    best = plan.best[0]
    figures, name = best.predicted, highest_of(best.predicted)
    assert name
    (key, unit), gpus = _HIGHEST[name], best.layout["gpus"]
    low, high = (quantity(name, figures[f"{name}_{end}"]) for end in ("low", "high"))
    each = f", or {figure(figures[name] / gpus)} a GPU" * (gpus > 1)
    within = " within the limits" * LatencyLimits.of(plan.spec).any
    sentences = [
        f"It serves up to {quantity(name, figures[name])} {unit}{within} (90% interval {low} to {high}){each}."
    ]
    if given := (plan.load or {}).get(key):
        (asked,) = format_overrides({key: given})
        if given > figures[name]:
            sentences.append(f"So it probably falls short of {asked}, though the interval allows that it may not.")
        elif given > figures[f"{name}_low"]:
            sentences.append(f"The low end is under {asked}, so measure it before you rely on it.")
    return sentences


def tuning_overrides(plan: Plan) -> list[str] | None:
    """For `tune`, which finds the best layout's highest rate by measurement. None where it cannot."""
    best = plan.best[0]
    measures = engine_of(plan.spec).measures and best.layout["ep"] <= best.layout["tp"]
    if not measures or "rate" not in best.layout or (plan.load or {}).get("concurrency"):
        return None
    # A limit that was cut to the prediction would cap a faster server.
    open_keys = ("rate=",) if plan.spec["max_seqs"] else ("rate=", "max_seqs=")
    overrides = [override for override in best.overrides if not override.startswith(open_keys)]
    # A root config may be what gave the rate.
    return overrides + ["rate=null"] * has_own_root(overrides)


def waits_words(plan: Plan, candidate: Candidate) -> str:
    figures, limits = candidate.predicted, LatencyLimits.of(plan.spec)
    load = " ".join(
        format_overrides({key: candidate.layout[key] for key, _ in _HIGHEST.values() if key in candidate.layout})
    )
    times = [
        f"{kind.upper()} {seconds(figures[name])}"
        for kind in ("ttft", "tpot")
        if (name := f"{kind}_percentile_s") in figures
    ]
    return f"At {load}, the p{limits.percentile:g} is {' and '.join(times)}."


def served_columns(plan: Plan) -> list[Column[Entry]]:
    name, at = highest_of(plan.best[0].predicted), f"p{LatencyLimits.of(plan.spec).percentile:g}"
    assert name
    return [
        Column("GPUs", lambda entry: entry.gpus),
        metric_column(name, f"most\n{load_unit(plan.best[0].predicted)}"),
        metric_column("ttft_percentile_s", f"TTFT\n{at}"),
        metric_column("tpot_percentile_s", f"TPOT\n{at}"),
        Column("tokens/s\na GPU", lambda entry: entry.figures["tokens_per_s"] / entry.gpus, figure),
        *COSTS[2:],
    ]
