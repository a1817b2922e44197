"""Which nodes are slow, failed or were not there."""

from collections.abc import Iterable, Sequence

from runner.comparing.comparison import failures
from runner.comparing.entries import Entry, failure_of, grouped
from runner.comparing.interleaving import ROUNDS
from runner.comparing.nodes import NodeTime, Peers, check_nodes
from runner.comparing.noise import THRESHOLD
from runner.core.overrides import format_value, key_of
from runner.core.result import Result
from runner.reporting.columns import label_of
from runner.reporting.comparison_table import MOST_ROWS, VERDICT_STYLES, interval, noise_note
from runner.reporting.console import command, console, labels, printable, seconds
from runner.reporting.heading import device_words
from runner.reporting.table import Column, Table

_VERDICTS = {"worse": "slow", "unclear": "perhaps slow", "better": "fast", "same": ""}


def show_nodes(results: Iterable[Result]) -> None:
    """Shows nothing unless the runs were sent to different nodes."""
    if not (check := check_nodes(results)):
        return
    overrides = [[word for word in peers.example.overrides if not word.startswith("launcher")] for peers in check.peers]
    for peers, work in zip(check.peers, labels(overrides), strict=True):
        _show_peers(peers, work)
    for why, nodes in grouped(check.failed, lambda node: _why_absent(check.failed[node])).items():
        console.print(printable(f"{why}: {','.join(nodes)}"), style="yellow")
    if check.alone:
        console.print(printable(f"No like node to compare with: {','.join(check.alone)}"), style="dim")
    slow, unclear = (_named(check.peers, verdict) for verdict in ("worse", "unclear"))
    if unclear := [node for node in unclear if node not in slow]:
        console.print(printable(f"Perhaps slow: {','.join(unclear)}"), style="yellow")
        for peers in (peers for peers in check.peers if {*_named([peers], "unclear")} & {*unclear}):
            console.print(f"Repeats in turn settle it: {command(_again(peers))}")
    if slow:
        console.print(printable(f"Slow nodes: {','.join(slow)}"), style=VERDICT_STYLES["worse"])
    elif check.peers:
        compared = len({node.name for peers in check.peers for node in peers.nodes})
        console.print(
            f"Of the {compared} nodes compared, none is slow by more than {THRESHOLD:.0%} and more than the noise."
        )


def _again(peers: Peers) -> list[str]:
    """The overrides that run the same work on the same nodes, several times."""
    shared = [word for word in peers.example.overrides if key_of(word) not in ("launcher.nodelist", "launcher.hosts")]
    names, repeats = [node.name for node in peers.nodes], f"repeats={ROUNDS}"
    if not peers.example.spec["launcher"].get("nodelist"):
        return [*shared, f"launcher.hosts=[{','.join(map(format_value, names))}]", "each_node=true", repeats]
    return ["-m", *shared, f"launcher.nodelist={','.join(map(format_value, names))}", repeats]


def _why_absent(point: Entry) -> str:
    first = next(result for result in point.results if failure_of(result))
    if first.status == "invalid":
        return f"Not run ({(first.reason or '').rstrip('.')})"
    return "Cancelled" if first.status == "cancelled" else f"Failed ({failures(point)})"


def _named(groups: Sequence[Peers], verdict: str) -> list[str]:
    return list(dict.fromkeys(node.name for peers in groups for node in peers.nodes if node.verdict == verdict))


def _show_peers(peers: Peers, work: str) -> None:
    where = device_words(peers.example.spec, peers.example.environment)
    columns: list[Column[NodeTime]] = [
        Column("node", lambda node: node.name, left=True),
        Column(label_of(peers.example.time_key), lambda node: node.time_s, seconds),
        Column("/ the others' median", lambda node: node.ratio.value, "{:.3f}".format),
        Column("95% interval", lambda node: node.ratio, interval),
        Column("its reference", lambda node: node.reference, "{:.3f}".format, optional=True),
        Column("", lambda node: _VERDICTS[node.verdict]),
    ]
    notable = [node for place, node in enumerate(peers.nodes) if node.verdict != "same" or place < 5]
    title, notes = f"\n{len(peers.nodes)} nodes, the slowest first: {work}, {where}", [noise_note(peers.noise, "nodes")]
    Table(columns, notable[:MOST_ROWS], title, notes, lambda node: VERDICT_STYLES[node.verdict]).show()
