"""Fits the curves of runner/estimate/links.py to NVIDIA's timings, and scores them on timings kept out of the fit.

python benchmarks/collective_refit.py FOLDER [--write]

FOLDER is aiconfigurator_core/systems/data, of the wheel aiconfigurator-core 0.12.0. Exits 1 if the target is missed.
"""

import argparse
import json
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow.parquet
from scipy.optimize import least_squares

from runner.core.hardware import load_preset
from runner.estimate.collectives import Network
from runner.estimate.constants import priors
from runner.estimate.device import describe
from runner.estimate.links import FITTED, LARGEST_RING, Curve, Curves

TARGET = 0.12
CREDIT = "Fitted by benchmarks/collective_refit.py to the timings in NVIDIA's aiconfigurator-core 0.12.0 (Apache-2.0)."
LINKS = {
    "NVLink 3": {"a100_sxm": "a100-80gb"},
    "NVLink 4": {"h100_sxm": "h100-80gb", "h200_sxm": "h200"},
    "NVLink 5": {"b200_sxm": "b200", "b300_sxm": "b300", "gb200": "gb200", "gb300": "gb300"},
    "PCIe": {"rtx_pro_6000_server": "rtx-pro-6000", "l40s": "l40s"},
}
"""NVIDIA's name for each GPU, and our preset. The first gives the link's rating."""
LENDS_DISPATCH = {"dispatch": "NVLink 4", "low_latency_dispatch": "NVLink 4", "rack_dispatch": "NVLink 5"}
NCCL = {"reduce_scatter": "all_gather", "alltoall": "all_to_all"}
FP8_BYTES = 1 + 4 / 128
"""DeepEP's tests dispatch in fp8, with a scale for each 128 values, and combine in bf16."""
START = Curve(start_s=6e-6, hop_s=1e-6, share=0.8, ramp_s=5e-6, pair_excess=0.2, switch_saves=0.01)
LEAST = Curve(start_s=0.0, hop_s=0.0, share=0.05, ramp_s=0.0, pair_excess=-0.8, switch_saves=0.0)
MOST = Curve(start_s=2e-4, hop_s=2e-5, share=0.95, ramp_s=5e-4, pair_excess=2.0, switch_saves=0.45)
KEPT_OUT_GROUP = 4


class Timing(NamedTuple):
    gpu: str
    curve: str
    members: int
    bytes: float
    seconds: float
    top_k: float = 0
    nodes: int = 1

    @property
    def fitted(self) -> bool:
        """Groups of 4 and 8 got 5 and 1.4 GB/s on the L40S server, which says more of its topology than of PCIe."""
        return self.nodes == 1 and not (self.gpu == "l40s" and self.members > 2)

    @property
    def kept_out_size(self) -> bool:
        return round(np.log2(self.bytes)) % 3 == 0


def rows(folder: Path, pattern: str) -> list[dict[str, Any]]:
    """Of the newest release that has the table."""
    paths = sorted(folder.glob(pattern), key=lambda path: [int(n) for n in re.findall(r"\d+", path.parent.name)])
    return pyarrow.parquet.read_table(paths[-1]).to_pylist() if paths else []


def timings(folder: Path, gpu: str) -> Iterator[Timing]:
    """A `message_size` counts the values of the whole tensor (collector/collect_nccl.py, collect_all_reduce.py)."""
    folder = folder / gpu / "comm"
    for row in rows(folder, "nccl/*/nccl_perf.parquet"):
        if row["nccl_dtype"] == "half":
            curve = NCCL.get(row["op_name"], row["op_name"])
            yield Timing(gpu, curve, row["num_gpus"], 2 * row["message_size"], row["latency"] / 1e3)
    for engine in ("vllm", "sglang", "trtllm"):
        for row in rows(folder, f"{engine}/*/custom_allreduce_perf.parquet"):
            if "eager" not in row["kernel_source"]:
                yield Timing(gpu, "one_kernel", row["num_gpus"], 2 * row["message_size"], row["latency"] / 1e3)
    yield from deepep_timings(folder, gpu)
    for row in rows(folder, "trtllm/*/trtllm_alltoall_perf.parquet"):
        moves = row["op_name"] in ("alltoall_dispatch", "alltoall_combine")
        if moves and (row["kernel_source"], row["moe_dtype"]) == ("NVLinkTwoSided", "bfloat16"):
            size, token_bytes = row["moe_ep_size"], 2 * row["num_tokens"] * row["hidden_size"]
            yield Timing(gpu, "rack_dispatch", size, token_bytes, row["latency"] / 1e3, row["topk"])


def deepep_timings(folder: Path, gpu: str) -> Iterator[Timing]:
    in_rack = gpu.startswith("gb")
    for curve, table, column in (("dispatch", "normal", "transmit_us"), ("low_latency_dispatch", "ll", "avg_t_us")):
        if in_rack and curve == "dispatch":
            continue
        table = f"wideep_deepep_{table}_perf.parquet"
        # Only one release has timings across nodes, and H200's copy H100's.
        across = [row for row in rows(folder, f"sglang/0.5.6*/{table}") if gpu == "h100_sxm" and row["node_num"] > 1]
        for row in rows(folder, f"sglang/*/{table}") + across:
            nodes = row["node_num"]
            # Past 4 nodes the test for throughput limits the nodes that a token may go to.
            if curve == "dispatch" and (row["dispatch_sms"] != 20 or nodes > 4):
                continue
            for way, value_bytes in (("dispatch", FP8_BYTES), ("combine", 2.0)):
                token_bytes = value_bytes * row["num_token"] * row["hidden_size"]
                seconds = (row[f"{way}_{column}"] + row.get(f"{way}_notify_us", 0.0)) / 1e6
                yield Timing(gpu, curve, nodes * (4 if in_rack else 8), token_bytes, seconds, row["num_topk"], nodes)


class Sample:
    """Timings of one curve, predicted by the estimator's own formulas."""

    def __init__(self, timed: Sequence[Timing], presets: dict[str, str]) -> None:
        self.curve, self.parts = timed[0].curve, []
        for gpu in dict.fromkeys(timing.gpu for timing in timed):
            columns = np.array([timing[2:6] for timing in timed if timing.gpu == gpu], float).T
            self.parts.append((gpu, describe(load_preset(presets[gpu]), "bf16", None, training=True), *columns))

    def ratios(self, curve: Curve) -> dict[str, Any]:
        ratios = {}
        for gpu, device, members, sent_bytes, seconds, top_k in self.parts:
            network = Network(device, priors().values, Curves(*[curve] * len(Curves._fields)))
            group = network.group(members)
            if self.curve.endswith("dispatch"):
                predicted = network.dispatch(group, sent_bytes, top_k, self.curve == "low_latency_dispatch")
            else:
                collective = "all_reduce" if self.curve == "one_kernel" else self.curve
                predicted = getattr(network, collective)(group, sent_bytes)
            ratios[gpu] = predicted / seconds
        return ratios


def fit(timed: Sequence[Timing], presets: dict[str, str], *, sharp: bool) -> Curve:
    """A parameter that these timings cannot show stays at zero."""
    sample, sizes = Sample(timed, presets), {timing.members for timing in timed}
    free = ["start_s", "share", "ramp_s"]
    if len(sizes) > 1:
        free += ["hop_s"] if sample.curve == "low_latency_dispatch" else ["hop_s", "pair_excess"]
    if sharp and sample.curve in ("all_reduce", "one_kernel") and max(sizes) > LARGEST_RING:
        free.append("switch_saves")
    start, least, most = (np.array([getattr(curve, name) for name in free]) for curve in (START, LEAST, MOST))

    def curve(scaled: Any) -> Curve:
        return Curve(**{"hop_s": 0.0} | dict(zip(free, map(float, scaled * most), strict=True)))

    def errors(scaled: Any) -> Any:
        pull = 0.3 * (scaled - start / most)  # settles what two sizes of group leave open
        return np.concatenate([*map(np.log, sample.ratios(curve(scaled)).values()), pull])

    best = least_squares(errors, start / most, bounds=(least / most, 1.0), loss="soft_l1", f_scale=0.1)
    return Curve(*(float(f"{value:.3g}") if abs(value) > 1e-9 else 0.0 for value in curve(best.x)))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--write", action="store_true", help=f"rewrite {FITTED.name}")
    arguments = parser.parse_args()
    if missing := [gpu for gpus in LINKS.values() for gpu in gpus if not (arguments.folder / gpu / "comm").is_dir()]:
        parser.error(f"{arguments.folder} has no {missing[0]}/comm. Give aiconfigurator_core/systems/data.")

    fitted: dict[str, dict[str, Any]] = {}
    errors: dict[str, dict[tuple[str, str], list[float]]] = defaultdict(lambda: defaultdict(list))
    for link, presets in LINKS.items():
        hardware = load_preset(next(iter(presets.values())))
        fitted[link] = {"pcie": hardware.link == "pcie", "gb_s": hardware.link_gb_s}
        every, sharp = [t for gpu in presets for t in timings(arguments.folder, gpu)], link in ("NVLink 4", "NVLink 5")
        for name in dict.fromkeys(timing.curve for timing in every):
            timed = [timing for timing in every if timing.curve == name]
            fitted[link][name] = fit([timing for timing in timed if timing.fitted], presets, sharp=sharp)._asdict()
            splits = {"sizes": [t.kept_out_size and t.nodes == 1 for t in timed], "nodes": [t.nodes > 1 for t in timed]}
            if len({timing.members for timing in timed if timing.fitted}) > 2:
                splits["groups"] = [timing.members == KEPT_OUT_GROUP for timing in timed]
            for split, kept_out in splits.items():
                if not any(kept_out):
                    continue
                seen = [timing for timing, out in zip(timed, kept_out, strict=True) if timing.fitted and not out]
                unseen = Sample([timing for timing, out in zip(timed, kept_out, strict=True) if out], presets)
                for gpu, ratios in unseen.ratios(fit(seen, presets, sharp=sharp)).items():
                    errors[split][gpu, name] += list(abs(ratios - 1))
    for curves in fitted.values():
        curves |= {name: fitted[lender][name] for name, lender in LENDS_DISPATCH.items() if name not in curves}
    if arguments.write:
        text = json.dumps({"credit": CREDIT, "links": fitted}, indent=1)
        FITTED.write_text(re.sub(r"\{[^{}]*\}", lambda curve: json.dumps(json.loads(curve[0])), text) + "\n")
    return int(max(report(split, cells) for split, cells in errors.items()) > TARGET)


def report(split: str, cells: dict[tuple[str, str], list[float]]) -> float:
    def median(gpu: str | None = None, curve: str | None = None) -> float:
        keys = [key for key in cells if gpu in (None, key[0]) and curve in (None, key[1])]
        chosen = [error for key in keys for error in cells[key]]
        return float(np.median(chosen)) if chosen else np.nan

    what = {"sizes": "every third size", "groups": f"groups of {KEPT_OUT_GROUP}", "nodes": "all groups across nodes"}
    curves = [name for name in Curves._fields if any(key[1] == name for key in cells)]
    print(f"\nMedian error on {what[split]}, kept out of the fit ({sum(map(len, cells.values()))} timings)")
    print(" " * 20, *(f"{name:>10}" for name in curves), f"{'all':>10}")
    for gpu in (*dict.fromkeys(key[0] for key in cells), None):
        figures = (f"{median(gpu, name):>{max(len(name or ''), 10)}.1%}" for name in (*curves, None))
        print(f"{gpu or 'all':20}", *(figure.replace("nan%", "    ") for figure in figures))
    print(f"Target: {TARGET:.0%}")
    return median()


if __name__ == "__main__":
    raise SystemExit(main())
