"""One estimate: where its time and memory go, whether it fits, and what holds it back."""

from collections.abc import Callable, Mapping
from typing import Any

from rich.text import Text

from runner.core.limits import LatencyLimits
from runner.core.metrics import METRICS
from runner.core.result import Result
from runner.core.spec import LIMIT_KEYS
from runner.planning.plan import TRAINING_HEADROOM
from runner.reporting.columns import MEMORY, label_of, memory_label
from runner.reporting.console import console, gibibytes, quantity, seconds, span
from runner.reporting.dataset_words import dataset_words
from runner.reporting.heading import heading, host_words, misfit_words, overload_words, profile_words
from runner.reporting.table import Column, Table

BAR_WIDTH = 24
PARTS = {
    "compute": "compute",
    "prefill": "prefill",
    "decode": "decode",
    "tp": "tensor-parallel communication",
    "sp": "Ulysses communication",
    "cp": "ring communication",
    "ep": "expert communication",
    "pp": "sends between stages",
    "dp": "data-parallel communication",
    "host": "waiting for the host",
    "offload": "transfers to and from the host",
    "bubble": "pipeline bubble",
    "optimizer": "optimizer",
    "stragglers": "waiting for the slowest rank",
    "data": "waiting for data",
    "idle": "idle",
    "communication": "communication of unnamed groups",
    "queue": "waiting in the queue",
    "kv_cache": "KV cache",
    "reserve": "allocator's reserve",
}
"""The parts of a breakdown, in words."""
_REMEDIES = {
    "tp": "a smaller tp, inside one node",
    "sp": "a smaller sp, inside one node",
    "cp": "a smaller cp",
    "ep": "a smaller ep, inside one node",
    "pp": "fewer stages or virtual stages",
    "dp": "a larger batch or a lower ZeRO stage",
    "host": "more work in each pass",
    "offload": "more recompute, or more GPUs in place of offload",
    "bubble": "more micro-batches or fewer stages",
    "optimizer": "zero=1 or a larger global batch",
}
_MEMORY_ROWS = {
    "device_memory_gib": memory_label("device"),
    MEMORY: memory_label("tensors"),
    "host_memory_gib": label_of("host_memory_gib"),
}
_USEFUL = ("compute", "prefill", "decode")


def show_estimate(result: Result) -> None:
    console.print(heading(result.spec, result.model, {}, predicted=True), style="bold")
    if result.workload.has("graph"):
        from runner.reporting.rlhf_table import show_rlhf_estimate  # late: no other estimate should wait for it

        show_rlhf_estimate(result)
        return
    predicted = result.predicted
    time_parts = parts_table("time", predicted["breakdown_s"], seconds)
    for table in (
        _figures(result),
        time_parts,
        parts_table("memory of the fullest GPU", predicted["memory_gib"], gibibytes),
    ):
        table.show()
        console.print()
    for sentence in dataset_words(result.spec):
        console.print(sentence)
    console.print(fit_words(result.spec, predicted))
    for sentence in _breaches(result):
        console.print(sentence, style="yellow")
    if overload := overload_words(result):
        console.print(overload, style="yellow")
    console.print(_bottleneck(predicted["breakdown_s"]))
    console.print(profile_words(predicted, "the", result.spec.get("profile")), style="dim")


def _breaches(result: Result) -> list[str]:
    predicted, limits = result.predicted, LatencyLimits.of(result.spec)
    if (share := predicted.get("within_limits_share")) is not None:
        short = f"It would keep the limits for {share:.1%} of requests, short of {limits.percentile:g}%."
        return [short] * (not limits.kept(share, keeps_up=True))
    given = ((name, key, result.spec.get(key)) for name, key in LIMIT_KEYS.items())
    return [
        f"It would break {key}={limit:g}." for name, key, limit in given if limit and predicted.get(name, 0) > limit
    ]


def _figures(result: Result) -> Table[str]:
    each = "tokens_per_s_per_gpu"
    figures = result.predicted | {each: result.predicted["tokens_per_s"] / result.spec["gpus"]}

    def interval(name: str) -> str:
        ends = [figures[end] for end in (f"{name}_low", f"{name}_high") if end in figures]
        return span(name, ends) if len({quantity(name, end) for end in ends}) > 1 else ""

    columns: list[Column[str]] = [
        Column("", lambda name: _MEMORY_ROWS.get(name) or label_of(name), left=True),
        Column("predicted", lambda name: quantity(name, figures[name])),
        Column("90% interval", interval),
    ]
    shown = [name for name, metric in METRICS.items() if name in figures and (metric.shown != "file" or name == each)]
    shown = [name for name in shown if name not in _MEMORY_ROWS] + [name for name in _MEMORY_ROWS if figures.get(name)]
    return Table(columns, shown)


def parts_table(
    title: str, parts: Mapping[str, float], written: Callable[[float], str], kind: str = "predicted"
) -> Table[str]:
    total, whole = sum(parts.values()), "in all"
    shares = {name: amount / total for name, amount in parts.items()}
    columns: list[Column[str]] = [
        Column(title, lambda name: PARTS.get(name, name), left=True),
        Column(kind, lambda name: parts.get(name, total), written),
        Column("share", shares.get, "{:.1%}".format),
        Column("", shares.get, lambda share: "#" * round(BAR_WIDTH * share), left=True, style=lambda _: "cyan"),
    ]
    rows = [*sorted(parts, key=lambda name: -parts[name]), whole]
    return Table(columns, rows, style=lambda name: "bold" * (name == whole))


def differences(measured: Mapping[str, float], predicted: Mapping[str, float]) -> dict[str, float]:
    return {part: measured.get(part, 0) - predicted.get(part, 0) for part in {**measured, **predicted}}


def gap_words(measured: Mapping[str, float], predicted: Mapping[str, float]) -> str:
    gaps = differences(measured, predicted)
    gap = gaps[part := max(gaps, key=lambda name: abs(gaps[name]))]
    more = "more" if gap > 0 else "less"
    return f"The part that differs most is {PARTS.get(part, part)}: {seconds(abs(gap))} {more} than predicted."


def fit_words(spec: Mapping[str, Any], predicted: Mapping[str, Any]) -> Text:
    hardware = spec["hardware"]
    has_gib = hardware["memory_gib"] / (spec["gpus"] if hardware["vendor"] == "cpu" else 1)
    need = f"{gibibytes(predicted['device_memory_gib'])} of {gibibytes(has_gib)}"
    if host := host_words(predicted):
        return Text(f"{misfit_words(predicted)}. {host} On the device it needs {need}.", "red")
    if "largest_batch" in predicted and (most := predicted["largest_batch"]):
        if predicted["fits"]:
            return Text(f"It fits: {need}. The largest batch that fits at once is {most:,}.", "green")
        rest = "the batch runs in waves" if spec.get("batch") else "the others wait"
        return Text(f"Only {most:,} requests fit at once, so {rest}.", "yellow")
    if not predicted["fits"]:
        doubt = " The interval allows that it might, so a run is not pruned." * (not predicted["would_prune"])
        return Text(f"{misfit_words(predicted)}: it needs {need}.{doubt} `plan` finds the layouts that fit.", "red")
    if predicted["peak_memory_gib"] + predicted["memory_gib"].get("context", 0) > (1 - TRAINING_HEADROOM) * has_gib:
        return Text(f"It only just fits, and may run out of memory: {need}.", "yellow")
    return Text(f"It fits: {need}.", "green")


def _bottleneck(parts_s: Mapping[str, float]) -> str:
    total_s, order = sum(parts_s.values()), sorted(parts_s, key=lambda name: -parts_s[name])
    sentence = f"Bottleneck: {PARTS.get(order[0], order[0])}, {parts_s[order[0]] / total_s:.0%} of the time."
    loss = next((name for name in order if name not in _USEFUL and parts_s[name] > 0.05 * total_s), None)
    if loss and loss != order[0]:
        sentence += f" The largest overhead is {PARTS.get(loss, loss)}, {parts_s[loss] / total_s:.0%}."
    return sentence + (f" It shrinks with {_REMEDIES[loss]}." if loss in _REMEDIES else "")
