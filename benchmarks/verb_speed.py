"""CPU time and peak memory of every verb, at a usual size and at ten times that. Exits 1 on a missed target.

The measured sweeps that some verbs read are made up from predictions: only their size matters here.
"""

import contextlib
import os
import random
import shutil
import sys
import tempfile
import time
from pathlib import Path

from process_cost import cost, empty_app
from report_speed import as_if_measured

from runner import api
from runner.core.paths import CHECKOUT
from runner.core.store import write_result
from runner.core.sweep import load_results
from runner.engines.worker_protocol import read_events
from runner.reporting.results_table import write_results_table

MODEL = "arch=qwen3-32b hardware=h200"
SCRIPT = CHECKOUT / "examples" / "pretrain_llama3_8b.sh"
GRID = f"-m engine=estimator {MODEL} gpus=64 global_batch=256 zero=1 tp=2,4 pp=1,2,4,8,16 micro_batch=1,2"
QUICK = {
    "--help": ("--help", 0),
    "a wrong key": ("spp=2", 2),
    "a wrong layout": ("sp=16", 2),
    "status": ("status base100", 0),
}
# The words, what n counts, and its usual value.
SIZED = {
    "engine=estimator": (f"engine=estimator {MODEL} gpus={{n}} tp=4 pp=4", "GPUs", 1024),
    "plan": (f"plan {MODEL} gpus={{n}}", "GPUs", 1024),
    "plan, generation": (f"plan {MODEL} workload=generate output_len={{n}}", "tokens", 512),
    "plan, RLHF": (f"plan {MODEL} workload=rlhf gpus={{n}}", "GPUs", 128),
    "plan, served load": (f"plan {MODEL} workload=serve max_tpot_s=0.03 rate={{n}}", "requests/s", 30),
    "plan, deadline": (f"plan {MODEL} deadline_days=45 total_tokens={{n}}B", "billion tokens", 700),
    "explain": (f"explain {SCRIPT} hardware=h200 gpus={{n}} global_batch=5120", "GPUs", 32),
    "export": (f"export engine=megatron {MODEL} tp=4 pp=4 gpus={{n}}", "GPUs", 1024),
    "-m engine=estimator": (f"{GRID} seed=range({{twentieth}})", "points", 100),
    "dry_run under Slurm": (
        f"-m {MODEL} launcher=slurm dry_run=true sp=8 zero=3 dp=4 seed=range({{n}})",
        "points",
        100,
    ),
    "tune dry_run=true": (f"tune engine=megatron {MODEL} launcher=slurm dry_run=true gpus={{n}}", "GPUs", 64),
    "profile dry_run=true": (f"profile {MODEL} launcher=slurm dry_run=true gpus={{n}}", "GPUs", 64),
    "status": ("status base{n}", "points", 100),
    "resume, all done": ("resume base{n}", "points", 100),
    "cancel, all done": ("cancel base{n}", "points", 100),
    "report": ("report base{n}", "points", 100),
    "compare": ("compare base{n} new{n} --threshold 50%", "points", 100),
    "predict": ("predict base{n}/results.csv --out predicted.csv", "rows", 100),
    "calibrate": ("calibrate base{n} --out calibration{n}.json", "runs", 100),
    "publish, offline": ("publish new{n}", "points", 10),
    "import": ("import {n}.log", "lines", 100_000),
    "doctor": ("doctor", "", 0),
}
# What each function of the Python API is called with, what n counts, and its usual value.
CALLS: dict[str, tuple[str, str, int]] = {
    "estimate": (f"{MODEL} gpus={{n}} tp=4 pp=4", "GPUs", 1024),
    "plan": (f"{MODEL} gpus={{n}}", "GPUs", 1024),
    "explain": (f"{SCRIPT} hardware=h200 gpus={{n}} global_batch=5120", "GPUs", 32),
    "export": (f"engine=megatron {MODEL} tp=4 pp=4 gpus={{n}}", "GPUs", 1024),
    "sweep": (f"{GRID.removeprefix('-m ')} seed=range({{twentieth}})", "points", 100),
    "load": ("base{n}", "points", 100),
}
ENGINES = {
    "autosp": [],
    "megatron": [],
    "vllm": [],
    "command": ["engine.per=node", "engine.argv=echo 1", "engine.patterns.step_time_s='([0-9])'"],
}
LINE = (
    " iteration {0}/ 9999999 | elapsed time per iteration (ms): 812.{1} | global batch size: 256 | lm loss: 2.5E+00 |\n"
)


def runner(words: str) -> list[str]:
    return ["-m", "runner", *words.split()]


def prepare(folder: str) -> None:
    noise = random.Random(0)
    for count in (10, 100, 1000):
        made = Path(folder, f"estimates{count}")
        lengths = f"seq_len=range(1024,{1024 + count // 20 * 32},32)" if count > 10 else "tp=2"
        cost(runner(f"{GRID} {lengths} out={made}"), folder)
        for name in ("base", "new"):
            sweep = Path(shutil.copytree(made, Path(folder, f"{name}{count}")))
            for place, result in load_results(sweep)[0].items():
                result.predicted["step_time_s"] *= noise.lognormvariate(0.1, 0.02)
                spec = result.spec | {"engine": {"name": "megatron"}, "device": "cuda"}
                write_result(place, as_if_measured(result).model_copy(update={"spec": spec}))
            write_results_table(sweep, load_results(sweep)[0])
    for count in (100_000, 1_000_000):
        with Path(folder, f"{count}.log").open("w") as log:
            log.writelines(LINE.format(step + 1, noise.randrange(10)) for step in range(count))


def show_engines(folder: str) -> None:
    """A run of one step, parted by when its first rank started and ended."""
    print("\n| engine | whole run | before its process starts | after it ends |\n|---|--:|--:|--:|")
    for name, words in ENGINES.items():
        out, began = Path(folder, f"run-{name}"), time.time()
        cost([*runner(f"engine={name} arch=llama iters=1 warmup=0 out={out}"), *words], folder)
        ended, events = time.time(), read_events(out)[0]
        before_s, after_s = events[0]["at"] - began, ended - events[-1]["at"]
        print(f"| `{name}` | {ended - began:.1f} s | {before_s:.1f} s | {after_s:.1f} s |", flush=True)


def show_calls(folder: str) -> None:
    """Wall time in a process that has made the call before, as in a notebook."""
    print("\n| function | size | a call | at ten times the size |\n|---|--:|--:|--:|")
    with contextlib.chdir(folder):
        for name, (words, unit, usual) in CALLS.items():
            times_s = []
            for n in (usual // 2 if unit == "GPUs" else usual, usual, 10 * usual):
                began_s = time.perf_counter()
                getattr(api, name)(*words.format(n=n, twentieth=n // 20).split())
                times_s.append(time.perf_counter() - began_s)
            print(f"| `api.{name}` | {usual:,} {unit} | {times_s[1]:.3f} s | {times_s[2]:.3f} s |", flush=True)


def main() -> int:
    os.environ |= {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}
    with tempfile.TemporaryDirectory() as folder:
        prepare(folder)
        quick = {"an empty Hydra app": (empty_app(folder), 0)} | {
            name: (runner(words), code) for name, (words, code) in QUICK.items()
        }
        rounds = [{name: cost(words, folder, code)[0] for name, (words, code) in quick.items()} for _ in range(5)]
        least_s = {name: min(one[name] for one in rounds) for name in quick}
        ratios = {name: seconds / least_s["an empty Hydra app"] for name, seconds in least_s.items()}
        print("| start | CPU | of an empty Hydra app (at most 2) |\n|---|--:|--:|")
        for name, ratio in ratios.items():
            print(f"| {name} | {least_s[name]:.2f} s | {ratio:.1f} |")
        print("\n| command | size | CPU | at ten times the size | its memory |\n|---|--:|--:|--:|--:|")
        growths = []
        for name, (words, unit, usual) in SIZED.items():
            (small_s, _), (large_s, gib) = (
                cost(runner(words.format(n=n, twentieth=n // 20)), folder) for n in (usual, 10 * usual)
            )
            growths.append(large_s / small_s)
            size, large = (f"{usual:,} {unit}", f"{large_s:.2f} s") if usual else ("", "")
            print(f"| `{name}` | {size} | {small_s:.2f} s | {large} | {gib * 1024:.0f} MiB |", flush=True)
        show_calls(folder)
        show_engines(folder)
    return int(max(ratios.values()) > 2 or max(growths) > 11)


if __name__ == "__main__":
    sys.exit(main())
