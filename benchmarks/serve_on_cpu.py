"""The highest rate that a plan predicts after calibrating on fixed batches alone, against the one that `tune` measures.

It runs vLLM's CPU build with Poisson arrivals, and needs an idle machine. It exits 1 on a missed target.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

MODEL = ("engine=vllm", "arch=llama", "device=cpu")
CASES = [[1, 64, 32], [4, 256, 16], [8, 64, 64], [16, 128, 32], [32, 32, 48], [48, 192, 24]]
LOADS = (
    "input_len=128 output_len=32 max_ttft_s=0.3 max_tpot_s=0.03",
    "input_len=400 output_len=16 max_ttft_s=0.25 max_tpot_s=0.05",
    "input_len=48 output_len=96 max_ttft_s=0.5 max_tpot_s=0.02",
)
TARGET = 0.2


def run(*words: object) -> None:
    subprocess.run([sys.executable, "-m", "runner", *map(str, words)], check=True, stdout=subprocess.DEVNULL)


def main() -> int:
    errors = []
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        run(*MODEL, f"cases={json.dumps(CASES)}", "iters=7", f"out={folder / 'batches'}")
        run("calibrate", folder / "batches", "--out", calibration := folder / "calibration.json")
        for place, load in enumerate(LOADS):
            job = [*MODEL, "workload=serve", "gpus=1", f"calibration={calibration}", *load.split()]
            run("tune", *job, "requests=400", "margin=0.05", f"out={folder / str(place)}")
            rates = json.loads((folder / str(place) / "tune.json").read_text())["outcome"]["rates"]
            errors.append(rates["predicted"] / rates["kept"] - 1)
            print(f"{load}: predicted {rates['predicted']}, measured {rates['kept']}, {errors[-1]:+.0%}", flush=True)
    return int(max(map(abs, errors)) > TARGET)


if __name__ == "__main__":
    sys.exit(main())
