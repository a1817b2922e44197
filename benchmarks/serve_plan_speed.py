"""CPU time of a plan for a served load, side by side with aiconfigurator's search for the same job.

python benchmarks/serve_plan_speed.py PATH    PATH is the `aiconfigurator` program, release 0.12.0

Both are whole commands, and have their bytecode cached as installed packages do. It exits 1 on a missed target.
"""

import os
import sys
import tempfile
from pathlib import Path
from statistics import median

from process_cost import cost

OURS = "-m runner plan arch=qwen3-32b hardware=h200 gpus=8 workload=serve input_len=4000 output_len=500"
OUR_LIMITS = "max_ttft_s=1 max_tpot_s=0.03"
THEIRS = "cli default --model-path Qwen/Qwen3-32B --total-gpus 8 --system h200_sxm --isl 4000 --osl 500"
THEIR_LIMITS = "--ttft 1000 --tpot 30"
ROUNDS, TARGET = 5, 10


def main(program: str) -> int:
    peer = Path(program).absolute()
    with tempfile.TemporaryDirectory() as folder:
        os.environ |= {"PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": folder}
        rounds = [
            (
                cost(f"{OURS} {OUR_LIMITS}".split(), folder)[0],
                cost([str(peer), *f"{THEIRS} {THEIR_LIMITS}".split()], folder, python=peer.with_name("python"))[0],
            )
            for _ in range(ROUNDS + 1)
        ]
    our_s, their_s = map(median, zip(*rounds[1:], strict=True))  # the first round fills the cache
    print(f"ours {our_s:.2f} s, aiconfigurator {their_s:.2f} s: {their_s / our_s:.1f} times (target: {TARGET})")
    return int(their_s / our_s < TARGET)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
