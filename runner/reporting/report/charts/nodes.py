"""The same run on many nodes: which of them are slow."""

from runner.comparing.entries import kind_of
from runner.comparing.nodes import NodeCheck, Peers
from runner.reporting.console import printable
from runner.reporting.report.charts import marks
from runner.reporting.report.document import Chart

MOST_CHARTS = 4
MOST_NODES = 16


def findings(check: NodeCheck | None) -> list[str]:
    if check is None:
        return []
    nodes = [node for peers in check.peers for node in peers.nodes]
    nodes_by_finding = {
        "Slow nodes": [node.name for node in nodes if node.verdict == "worse"],
        "Nodes that may be slow": [node.name for node in nodes if node.verdict == "unclear"],
        "Nodes where a run failed or did not start": list(check.failed),
    }
    return [
        printable(f"{what}: {', '.join(dict.fromkeys(names))}.") for what, names in nodes_by_finding.items() if names
    ]


def ratios(check: NodeCheck | None) -> list[Chart]:
    return [_ratios(peers) for peers in check.peers[:MOST_CHARTS]] if check else []


def _ratios(peers: Peers) -> Chart:
    shown, kind = peers.nodes[:MOST_NODES], kind_of(peers.example)
    names = [printable(node.name) + " (slow)" * (node.verdict == "worse") for node in shown]
    values = [node.ratio.value for node in shown]
    dots = {"type": "scatter", "mode": "markers", "x": values, "y": list(range(len(shown))), "hoverinfo": "x"}
    whiskers = marks.errors(values, [(node.ratio.low, node.ratio.high) for node in shown], color=marks.MUTED)
    data = [dots | {"marker": marks.marker(kind), "error_x": whiskers}, marks.guide("usual", [1, 1], [-1, len(shown)])]
    x = marks.axis(marks.measure([kind], "time, over the median of the other nodes"))
    caption = f"The slowest {len(shown)} of {len(peers.nodes):,} like nodes, with 95% intervals."
    return Chart(
        "Nodes", caption, [kind], marks.plot(data, x, marks.rows(names), marks.rows_height(names), showlegend=False)
    )
