"""The words and the table of a plan that compares clusters, for the terminal and the report."""

from runner.planning.plan import Candidate, Plan
from runner.reporting.console import figure, seconds
from runner.reporting.plan_rows import cluster_name
from runner.reporting.served_plan import highest_of, load_unit
from runner.reporting.table import Column, Table

NOTABLE_SHARE = 0.02


def verdict(plan: Plan) -> tuple[str, str]:
    """What the first cluster is, and its name."""
    best, days = plan.best[0], plan.deadline_days
    lead = "Cheapest" if best.cost else "Fewest GPU-hours"
    deadline = f"{days or 0:g} day{'s' * (days != 1)}"
    if plan.is_late(best):
        lead = f"No cluster keeps the deadline of {deadline}. The quickest"
    elif days and any(_cost(other) < _cost(best) for other, _ in _cheaper_sizes(plan)):
        lead = f"Of the smallest clusters that finish within {deadline}, the best"
    elif days:
        lead = f"{lead} within {deadline}"
    return lead, cluster_name(best)


def cautions(plan: Plan) -> list[str]:
    best, deadline, sentences = plan.best[0], plan.deadline_days, []
    if plan.is_late(best) and "global_batch" in plan.fixed:
        sentences.append("A larger global_batch would keep more GPUs busy.")
    elif deadline and not plan.is_late(best) and (ends := best.interval("days")) and ends[1] > deadline:
        sentences.append(f"It may take up to {figure(ends[1])} days, so measure it before you rely on the deadline.")
    for larger, saved in _cheaper_sizes(plan):
        total = f"cost {figure(larger.cost)}" if larger.cost else f"take {figure(larger.gpu_hours)} GPU-hours"
        sentences.append(
            f"{cluster_name(larger)} would {total} in {figure(larger.days or 0)} days, which is {saved:.0%} less "
            "than the fewest of that kind. That count has a better layout."
        )
    if not best.cost and len(set(map(_kind, plan.best))) > 1:
        sentences.append("GPU-hours of different GPUs differ in price. Give price_per_gpu_hour, with one for each.")
    return sentences


def _cheaper_sizes(plan: Plan) -> list[tuple[Candidate, float]]:
    """For each kind, a count that was tried and costs notably less than its fewest, with the share that it saves."""
    found = []
    for fewest in plan.best:
        in_time = [other for other in plan.other_sizes if _kind(other) == _kind(fewest) and not plan.is_late(other)]
        if (other := min(in_time, key=_cost, default=None)) and _cost(other) < (1 - NOTABLE_SHARE) * _cost(fewest):
            found.append((other, 1 - _cost(other) / _cost(fewest)))
    return found


def _kind(candidate: Candidate) -> str | None:
    return candidate.cluster.spec["hardware"]["name"] if candidate.cluster else None


def brief(plan: Plan) -> list[str]:
    """The assumptions, without those that are said of another cluster than the first."""
    others = tuple(f"{cluster_name(other)}: " for other in plan.best[1:] if other.cluster)
    return [sentence for sentence in plan.assumptions if not sentence.startswith(others)]


def batches_differ(plan: Plan) -> bool:
    return len({candidate.layout.get("global_batch") for candidate in plan.best}) > 1


def _cost(candidate: Candidate) -> float:
    return candidate.cost or candidate.gpu_hours


def table(plan: Plan) -> Table[Candidate]:
    def with_interval(name: str, title: str) -> list[Column[Candidate]]:
        return [
            Column(title, lambda one: getattr(one, name), figure, optional=True),
            Column(
                "90% interval", lambda one: one.interval(name), lambda ends: "-".join(map(figure, ends)), optional=True
            ),
        ]

    columns: list[Column[Candidate]] = [
        Column("cluster", cluster_name, left=True),
        Column("batch", lambda one: one.layout.get("global_batch") if batches_differ(plan) else None, optional=True),
        Column(
            f"most\n{load_unit(plan.best[0].predicted)}",
            lambda one: one.predicted.get(highest_of(one.predicted) or ""),
            figure,
            optional=True,
        ),
        Column("TTFT", lambda one: one.predicted.get("ttft_percentile_s"), seconds, optional=True),
        Column("TPOT", lambda one: one.predicted.get("tpot_percentile_s"), seconds, optional=True),
        Column("tokens/s\na GPU", lambda one: one.predicted["tokens_per_s"] / one.layout["gpus"], figure),
        *with_interval("days", "days"),
        Column("price", lambda one: one.cluster and one.cluster.price_per_gpu_hour, "{:g}".format, optional=True),
        *with_interval(*(("cost", "cost") if plan.best[0].cost else ("gpu_hours", "GPU-hours"))),
        Column("", lambda one: "late" if plan.is_late(one) else "tight" * one.tight or None, left=True, optional=True),
    ]
    return Table(columns, plan.best, style=lambda one: "yellow" * plan.is_late(one))
