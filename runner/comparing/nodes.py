"""Finds the slow nodes among runs that differ only in where they ran."""

import json
import math
import statistics
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from runner.comparing.entries import Entry, entries_by
from runner.comparing.machine import crowding, machines_of, unsteady_level
from runner.comparing.matching import is_under, settings_of
from runner.comparing.noise import ASSUMED_NOISE, THRESHOLD, Level, Noise, Ratio, Verdict
from runner.core.result import Result
from runner.core.statistics import percentile


@dataclass(frozen=True)
class NodeTime:
    name: str
    time_s: float
    ratio: Ratio
    """Of its time to the median of the other nodes'."""
    verdict: Verdict
    reference: float | None = None
    """The same ratio for its reference workload."""


@dataclass(frozen=True)
class Peers:
    """Nodes with the same kind of device, which did the same work."""

    example: Result
    nodes: list[NodeTime]
    """The slowest first."""
    noise: Noise


@dataclass(frozen=True)
class NodeCheck:
    peers: list[Peers]
    failed: dict[str, Entry]
    """Nodes on which a run failed or could not be started, with that point's runs."""
    alone: list[str]
    """Nodes that have no peer to be compared with."""


def node_of(result: Result) -> str | None:
    """Where a run was told to go. A rehearsal goes nowhere."""
    launcher = {} if result.rehearsal else result.spec.get("launcher") or {}
    return str(launcher.get("nodelist") or ",".join(launcher.get("hosts") or ())) or None


def check_nodes(results: Iterable[Result]) -> NodeCheck | None:
    """None unless the runs were sent to different nodes."""
    placed = [result for result in results if result.status != "estimated" and node_of(result)]
    if len(set(map(node_of, placed))) < 2:
        return None
    groups: dict[tuple[str, str], dict[str, list[Result]]] = defaultdict(dict)
    failed = {}
    for (work_key, node), point in entries_by(placed, _work_and_node).items():
        if len(point.good) < len(point.results):
            failed[node] = point
        if timed := [result for result in point.good if result.metrics.get(result.time_key, 0) > 0]:
            groups[work_key, _device(timed[0])][node] = timed
    tests = sum(len(group) for group in groups.values() if len(group) > 1)
    peers = [_peers(group, tests) for group in groups.values() if len(group) > 1]
    compared = {node.name for group in peers for node in group.nodes}
    return NodeCheck(peers, failed, sorted({node for group in groups.values() for node in group} - compared))


def _work_and_node(result: Result) -> tuple[str, str]:
    work = {key: value for key, value in settings_of(result).items() if not is_under(key, ("launcher", "hardware"))}
    return json.dumps(work, sort_keys=True), str(node_of(result))


def _device(result: Result) -> str:
    return str(result.environment.get("processor" if result.spec.get("device") == "cpu" else "device_name"))


def _peers(runs: Mapping[str, list[Result]], tests: int) -> Peers:
    example = next(iter(runs.values()))[0]
    # A node's own speed is the question here, so its reference is not divided out.
    levels = {node: unsteady_level(repeats, example.time_key, ASSUMED_NOISE) for node, repeats in runs.items()}
    machines = {node: machines_of(repeats, example.time_key) for node, repeats in runs.items()}
    comparable = all(machines.values()) and len({one.kind for own in machines.values() for one in own}) == 1
    speeds = {node: statistics.fmean(one.usual for one in own) for node, own in machines.items() if comparable}
    noise = Noise.of(list(levels.values()), [level.log_value for level in levels.values()], ASSUMED_NOISE)
    ordered = sorted(levels, key=lambda node: levels[node].log_value)
    logs = [levels[node].log_value for node in ordered]
    others = len(levels) - 1
    # The median of many is as sure as the mean of 2 / pi as many.
    runs_behind = statistics.fmean(level.runs for level in levels.values()) * max(others * 2 / math.pi, min(others, 2))
    usual_step_variance = statistics.median(level.step_variance for level in levels.values())
    nodes = []
    for place, node in enumerate(ordered):
        usual = Level(percentile(logs[:place] + logs[place + 1 :], 50), runs_behind, step_variance=usual_step_variance)
        variance, slack = noise.variance(usual, levels[node]), (crowding(machines[node]), 0.0)
        ratio = noise.ratio(levels[node].log_value - usual.log_value, variance, tests, slack)
        others_speeds = [speed for other, speed in speeds.items() if other != node]
        reference = math.exp(speeds[node] - statistics.median(others_speeds)) if speeds else None
        nodes.append(NodeTime(node, levels[node].value, ratio, ratio.verdict(THRESHOLD), reference))
    return Peers(example, nodes[::-1], noise)
