"""The CPU time of `explain` on a launch script, against that of a plan for the same job. Exits 1 past 1.5 times."""

import sys
import tempfile
from pathlib import Path

from process_cost import cost

from runner.core.paths import CHECKOUT

MOST_TIMES, TRIES = 1.5, 5
LARGE = {
    "--num-layers 32": "--num-layers 126",
    "4096": "16384",
    "14336": "53248",
    "heads 32": "heads 128",
    ":-4": ":-8",
}
LARGE |= {"--nodes=8": "--nodes=1024", "* 64": "* 2", "--bf16": "--bf16 --pipeline-model-parallel-size 16"}
EXPERTS = {"--bf16": "--bf16 --num-experts 8 --expert-model-parallel-size 8 --moe-token-dispatcher-type alltoall"}
JOBS = {
    "arch=llama3-8b gpus=64 global_batch=512": {},
    "arch=llama3-405b gpus=8192 global_batch=2048": LARGE,
    "arch=mixtral-8x7b gpus=64 global_batch=512": EXPERTS,
}


def main() -> int:
    worst = 0.0
    with tempfile.TemporaryDirectory() as folder:
        for job, edits in JOBS.items():
            text = (CHECKOUT / "examples" / "pretrain_llama3_8b.sh").read_text()
            for old, new in edits.items():
                text = text.replace(old, new)
            Path(folder, "job.sh").write_text(text)
            commands = ("explain job.sh", f"plan engine=megatron {job} seq_len=8192")
            tries = [
                [cost(["-m", "runner", *words.split(), "hardware=h100-80gb"], folder)[0] for words in commands]
                for _ in range(TRIES)
            ]
            explain_s, plan_s = map(min, zip(*tries, strict=True))
            print(f"{job}: explain {explain_s:.2f} s, plan {plan_s:.2f} s, {explain_s / plan_s:.2f} times")
            worst = max(worst, explain_s / plan_s)
    return int(worst > MOST_TIMES)


if __name__ == "__main__":
    sys.exit(main())
