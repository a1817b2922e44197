"""What profiling runs have timed, and what their store now holds."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from runner.core.result import Result
from runner.estimate.measured import store
from runner.estimate.measured.layers import LAYERS, NARROW_HIDDEN, PIECES
from runner.estimate.measured.network import COLLECTIVES, fit_link
from runner.estimate.measured.shapes import ADAM, STREAM
from runner.estimate.measured.store import Timing
from runner.reporting.console import console, figure, outcome, printable, seconds, table


def show_profiling(results: Sequence[Result]) -> None:
    for result in results:
        name, method = printable(" ".join(result.overrides)), result.method
        if result.status != "ok":
            console.print(outcome(result.status, result.reason or "", name))
            continue
        if untimed := method["untimed"]:
            console.print(printable(f"{name}: {len(untimed)} could not run, such as {untimed[0]}"), style="yellow")
        if left := method["wanted"] - method["timed"] - len(untimed):
            told = (
                f"{name}: the budget ended before {left} of {method['wanted']} shapes. Profiling again goes on there."
            )
            console.print(told, style="yellow")
    console.print(f"Timed {sum(result.method.get('timed', 0) for result in results):,} shapes.")
    for folder in dict.fromkeys(result.method["stored_in"] for result in results if "stored_in" in result.method):
        show_store(Path(folder))


def show_store(folder: Path) -> None:
    if (pin := store.newest_pin(folder)) is None:
        return
    profile = store.load(pin)
    timings, on_cpu = list(profile.timings.values()), profile.device["vendor"] == "cpu"
    where = "the CPU, not on GPUs" if on_cpu else profile.device["name"]
    console.print(printable(f"\nMeasured on {where}"), style="bold")
    _show_operators([timing for timing in timings if timing.kind not in (LAYERS, *COLLECTIVES)])
    _show_layers([timing for timing in timings if timing.kind == LAYERS])
    _show_links([timing for timing in timings if timing.kind in COLLECTIVES])
    console.print(printable(f"Profile: {folder}"))


def _show_operators(timings: Sequence[Timing]) -> None:
    groups: dict[tuple[str, str], list[Timing]] = defaultdict(list)
    for timing in timings:
        ranks = timing.shape.get("ranks", 1)
        groups[
            timing.kind,
            f"{timing.variant if timing.kind != ADAM else 'fp32'}{f', each of {ranks} ranks' * (ranks > 1)}",
        ].append(timing)
    rows = table("operator", "", "shapes", "best, forward", left=2)
    for (kind, variant), own in sorted(groups.items()):
        unit = _work(kind, own[0].shape)[1]
        best = max(_work(kind, timing.shape)[0] / timing.seconds["forward"] for timing in own)
        rows.add_row(printable(kind), printable(variant), str(len(own)), f"{figure(best)} {unit}")
    if groups:
        console.print(rows, "", sep="\n")


def _work(kind: str, shape: Mapping[str, Any]) -> tuple[float, str]:
    """What an operator gets through, in the unit of its speed."""
    if kind == STREAM:
        return shape["bytes"] / 1e9, "GB/s"
    if kind == ADAM:
        return shape["parameters"] / 1e9, "G parameters/s"
    if kind == "linear":
        return 2 * shape["rows"] * shape["inputs"] * shape["outputs"] * shape["groups"] / 1e12, "TFLOP/s"
    if kind == "decode":
        return 2 * shape["sequences"] * shape["keys"] * shape["kv_heads"] * shape["dim"] / 1e9, "G cached values/s"
    pairs = shape["sequences"] * shape["heads"] * shape["length"] ** 2 / (1 + ("causal" in shape))
    return 2 * pairs * (shape["qk_dim"] + shape["v_dim"]) / 1e12, "TFLOP/s"


def _show_layers(timings: Sequence[Timing]) -> None:
    rows = table("layers of", "", *PIECES, left=2)
    for timing in timings:
        run, hidden = timing.run, timing.run["arch"]["hidden"]
        degrees = "".join(f" {key}={run[key]}" for key in ("tp", "sp", "ep", "dp", "micro_batch") if run[key] > 1)
        what = "the host alone" if hidden <= NARROW_HIDDEN else f"hidden={hidden} seq_len={run['seq_len']}{degrees}"
        times = (seconds(timing.seconds[name]) if name in timing.seconds else "" for name in PIECES)
        rows.add_row(printable(timing.variant), printable(f"{run['arch']['family']}, {what}"), *times)
    if timings:
        console.print(rows, "", sep="\n")


def _show_links(timings: Sequence[Timing]) -> None:
    groups: dict[tuple[str, str], list[Timing]] = defaultdict(list)
    for timing in timings:
        size, local = timing.shape["size"], timing.shape["local"]
        groups[f"{size} {'within a node' if size == local else f'on {size // local} nodes'}", timing.kind].append(
            timing
        )
    rows = table("ranks", "collective", "sizes", "latency", "bandwidth", left=2)
    for (where, kind), own in sorted(groups.items()):
        link = fit_link(own)
        fitted = (f"{figure(link.latency_s * 1e6)} us", f"{figure(link.bytes_s / 1e9)} GB/s") if link else ()
        rows.add_row(where, kind, str(len(own)), *fitted)
    if groups:
        console.print(rows, "", sep="\n")
