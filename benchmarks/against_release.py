"""CPU time of estimates, plans and sweeps, beside the last release's. Exits 1 where one costs over 1.1 times as much.

Both run in this interpreter, turn by turn, and each figure is the least of several. It needs the repository's history.
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path
from unittest import mock

from process_cost import cost

ROOT = Path(__file__).resolve().parents[1]
RELEASE = "1a26597"
MOST = 1.1
ROUNDS = 7
ESTIMATE = "engine=estimator hardware=h100-80gb"
GRID = "gpus=64 global_batch=256 zero=1 tp=1,2,4,8 pp=1,2,4,8,16 micro_batch=1"
COMMANDS = {
    "estimate, training": f"{ESTIMATE} arch=llama3-70b gpus=64 tp=8 pp=2 zero=1 global_batch=256",
    "estimate, generation": f"{ESTIMATE} arch=mixtral-8x7b workload=generate tp=4 batch=32",
    "estimate, RLHF": f"{ESTIMATE} arch=llama3-8b workload=rlhf gpus=16",
    "plan, 64 GPUs": "plan arch=llama3-70b hardware=h100-80gb gpus=64",
    "plan, experts on 2,048 GPUs": "plan arch=deepseek-v3 hardware=h200 gpus=2048",
    "plan, generation": "plan arch=qwen3-32b hardware=h200 workload=generate gpus=8",
    "plan, RLHF": "plan arch=qwen3-32b hardware=h200 workload=rlhf gpus=128",
    "sweep, 40 points": f"-m {ESTIMATE} arch=llama3-8b,llama3-70b {GRID}",
    "sweep, 1,000 points": f"-m {ESTIMATE} arch=llama3-8b,llama3-70b {GRID} seq_len=range(1024,2624,64)",
}


def unpack_release(folder: Path) -> Path:
    archive = subprocess.run(["git", "archive", RELEASE], cwd=ROOT, check=True, capture_output=True).stdout
    subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
    return folder


def run_in(tree: Path, command: str) -> float:
    """Gives its CPU seconds."""
    path = os.pathsep.join([str(tree), str(tree / "plugins")])
    with tempfile.TemporaryDirectory() as folder, mock.patch.dict(os.environ, PYTHONPATH=path):
        return cost(["-m", "runner", *command.split()], folder)[0]


def main() -> int:
    ratios = []
    with tempfile.TemporaryDirectory() as folder:
        release = unpack_release(Path(folder))
        print(f"| command | last release | now | ratio (at most {MOST}) |\n|---|--:|--:|--:|")
        for name, command in COMMANDS.items():
            rounds = [(run_in(release, command), run_in(ROOT, command)) for _ in range(ROUNDS)]
            then, now = map(min, zip(*rounds, strict=True))
            ratios.append(now / then)
            print(f"| {name} | {then:.2f} s | {now:.2f} s | {ratios[-1]:.2f} |", flush=True)
    return int(max(ratios) > MOST)


if __name__ == "__main__":
    sys.exit(main())
