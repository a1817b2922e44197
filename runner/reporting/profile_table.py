"""What profiling runs have timed, and what their store now holds."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from runner.comparing.entries import grouped
from runner.core.result import Result
from runner.estimate.measured import store
from runner.estimate.measured.layers import LAYERS, NARROW_HIDDEN
from runner.estimate.measured.network import COLLECTIVES, fit_link
from runner.estimate.measured.shapes import ADAM, STREAM
from runner.estimate.measured.store import Timing
from runner.reporting.console import console, figure, outcome, printable, seconds
from runner.reporting.heading import layout_words
from runner.reporting.table import Column, Table


def show_profiling(results: Sequence[Result]) -> None:
    for result in results:
        name, method = printable(" ".join(result.overrides)), result.method
        if result.status != "ok":
            console.print(outcome(result.status, result.reason or "", name))
            continue
        if untimed := method["untimed"]:
            console.print(printable(f"{name}: {len(untimed)} could not run, such as {untimed[0]}"), style="yellow")
        if left := method["wanted"] - method["timed"] - len(untimed):
            unfinished = (
                f"{name}: the budget ended before {left} of {method['wanted']} shapes. Profiling again goes on there."
            )
            console.print(unfinished, style="yellow")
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
    for table in (
        _operators([timing for timing in timings if timing.kind not in (LAYERS, *COLLECTIVES)]),
        _layers([timing for timing in timings if timing.kind == LAYERS]),
        _links([timing for timing in timings if timing.kind in COLLECTIVES]),
    ):
        if table.rows:
            table.show()
            console.print()
    console.print(printable(f"Profile: {folder}"))


def _operators(timings: Sequence[Timing]) -> Table[tuple[str, str]]:
    def variant(timing: Timing) -> tuple[str, str]:
        ranks, name = timing.shape.get("ranks", 1), "fp32" if timing.kind == ADAM else timing.variant
        return timing.kind, name + f", each of {ranks} ranks" * (ranks > 1)

    def best(row: tuple[str, str]) -> str:
        speed = max(_work(row[0], timing.shape)[0] / timing.seconds["forward"] for timing in groups[row])
        return f"{figure(speed)} {_work(row[0], groups[row][0].shape)[1]}"

    groups = grouped(timings, variant)
    columns: list[Column[tuple[str, str]]] = [
        Column("operator", lambda row: row[0], left=True),
        Column("", lambda row: row[1], left=True),
        Column("shapes", lambda row: len(groups[row])),
        Column("best, forward", best),
    ]
    return Table(columns, sorted(groups))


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


def _layers(timings: Sequence[Timing]) -> Table[Timing]:
    def what(timing: Timing) -> str:
        run, hidden = timing.run, timing.run["arch"]["hidden"]
        shape = " ".join([f"hidden={hidden} seq_len={run['seq_len']}", *layout_words(run)])
        return f"{run['arch']['family']}, {'the host alone' if hidden <= NARROW_HIDDEN else shape}"

    def time_of(name: str) -> Column[Timing]:
        return Column(name, lambda timing: timing.seconds.get(name), seconds)

    names: list[Column[Timing]] = [
        Column("layers of", lambda timing: timing.variant, left=True),
        Column("", what, left=True),
    ]
    return Table([*names, *map(time_of, dict.fromkeys(name for timing in timings for name in timing.seconds))], timings)


def _links(timings: Sequence[Timing]) -> Table[tuple[str, str]]:
    def collective(timing: Timing) -> tuple[str, str]:
        size, local = timing.shape["size"], timing.shape["local"]
        return f"{size} {'within a node' if size == local else f'on {size // local} nodes'}", timing.kind

    groups = grouped(timings, collective)
    links = {row: fit_link(group) for row, group in groups.items()}
    columns: list[Column[tuple[str, str]]] = [
        Column("ranks", lambda row: row[0], left=True),
        Column("collective", lambda row: row[1], left=True),
        Column("sizes", lambda row: len(groups[row])),
        Column("latency", links.get, lambda link: f"{figure(link.latency_s * 1e6)} us"),
        Column("bandwidth", links.get, lambda link: f"{figure(link.bytes_s / 1e9)} GB/s"),
    ]
    return Table(columns, sorted(groups))
