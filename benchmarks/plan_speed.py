"""CPU time and peak memory of `plan` and of one estimate, beside an empty Hydra app. Exits 1 on a missed target."""

import statistics
import sys
import tempfile

from process_cost import cost, empty_app

ROUNDS = 5
GPT3 = "arch=gpt3-175b hardware=a100-80gb gpus=1024"
ACTOR = "arch=llama3-70b hardware=h100-80gb gpus=256 global_batch=512"
PRETRAINING = "arch=llama3-70b total_tokens=15T global_batch=2048 seq_len=8192"
TIMED = {
    "estimate": f"engine=estimator {GPT3} tp=8 pp=8",
    "plan": f"plan {GPT3}",
    "plan, DeepSeek-V3": "plan arch=deepseek-v3 hardware=h100-80gb gpus=2048",
    "plan, DeepSeek-V3, estimator": "plan engine=estimator arch=deepseek-v3 hardware=h100-80gb gpus=2048",
    "training plan, 70B": f"plan {ACTOR} seq_len=2048",
    "RLHF plan, 70B": f"plan {ACTOR} workload=rlhf input_len=1024 output_len=1024",
    "sizing, three kinds": f"plan {PRETRAINING} hardware=h100-80gb,b200,mi300x deadline_days=60",
    "one of its plans": f"plan {PRETRAINING} hardware=h100-80gb gpus=4096",
}
LARGE = {
    "deepseek-v3 on 2,048": TIMED["plan, DeepSeek-V3"],
    "llama3-405b on 16,384": "plan arch=llama3-405b hardware=h100-80gb gpus=16384 seq_len=8192",
    "deepseek-v3 on 16,384": "plan arch=deepseek-v3 hardware=h100-80gb gpus=16384",
}
RATIOS = [
    ("estimate", "empty Hydra app", 3),
    ("plan", "estimate", 3),
    ("plan, DeepSeek-V3", "estimate", 4),
    ("plan, DeepSeek-V3, estimator", "estimate", 4),
    ("RLHF plan, 70B", "training plan, 70B", 10),
    ("sizing, three kinds", "one of its plans", 3 * 3),
]
MOST_GIB = 1.0


def main() -> int:
    with tempfile.TemporaryDirectory() as folder:
        commands = {"empty Hydra app": empty_app(folder)}
        commands |= {name: ["-m", "runner", *line.split()] for name, line in TIMED.items()}
        rounds = [{name: cost(words, folder)[0] for name, words in commands.items()} for _ in range(ROUNDS)]
        large = {name: cost(["-m", "runner", *line.split()], folder) for name, line in LARGE.items()}
    cpu_s = {name: statistics.median(one[name] for one in rounds) for name in commands}
    for name, seconds in cpu_s.items():
        print(f"{name:30}{seconds:6.2f} s of CPU")
    for name, base, most in RATIOS:
        print(f"{name} / {base}: {cpu_s[name] / cpu_s[base]:.2f} (at most {most})")
    for name, (seconds, gib) in large.items():
        print(f"{name:30}{seconds:6.2f} s of CPU, {gib:.2f} GiB (under {MOST_GIB:g})")
    slow = any(cpu_s[name] > most * cpu_s[base] for name, base, most in RATIOS)
    return int(slow or any(gib >= MOST_GIB for _, gib in large.values()))


if __name__ == "__main__":
    sys.exit(main())
