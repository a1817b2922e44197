"""The simulation against vLLM's real Scheduler, request by request and step by step."""

import json
import math
import random
import subprocess
from pathlib import Path

import pytest

from runner.engines.base import default_interpreter
from runner.estimate.serving.kv_pool import PoolShape
from runner.estimate.serving.scheduler import Policy, Scheduler
from runner.estimate.serving.simulation import Clients, simulate

pytestmark = pytest.mark.engine
LOADS = 200


def seeded_load(seed):
    draw, count = random.Random(seed), 40
    block_tokens, prefix_len = draw.choice([16, 16, 32, 128]), draw.choice([0, draw.randint(1, 300)])
    input_lens = [prefix_len + draw.randint(1, 400) for _ in range(count)]
    output_lens = [draw.randint(1, 160) for _ in range(count)]
    longest = math.ceil(max(map(sum, zip(input_lens, output_lens, strict=True))) / block_tokens)
    max_seqs, at_a_rate = draw.randint(2, 24), seed % 2
    return {
        "input_lens": input_lens,
        "output_lens": output_lens,
        "due": sorted(draw.randint(0, 600) * at_a_rate for _ in range(count)),
        "clients": count if at_a_rate else draw.randint(2, count),
        "max_seqs": max_seqs,
        "max_batched_tokens": draw.choice([max_seqs, 64, 256, 1024]),
        "block_tokens": block_tokens,
        "blocks": round(longest * draw.choice([1, 1.5, 2, 3, 5, 40])),
        "prefix_len": prefix_len,
        "caches": seed % 4 > 0,
    }


class Watched(Scheduler):
    def advance(self, steps, begun, ended):
        tokens = dict.fromkeys(self._decoding, 1) | {request: new for request, new, _ in self.chunks}
        self.steps += [{str(request): new for request, new in tokens.items()}] * steps
        super().advance(steps, begun, ended)


def simulated(load):
    pool = PoolShape(load["blocks"], load["block_tokens"], prefix_len=load["prefix_len"], caches=load["caches"])
    rank = Watched(Policy(load["max_seqs"], load["max_batched_tokens"]), pool, load["input_lens"], load["output_lens"])
    rank.steps = []
    served = simulate([rank], lambda *_: 1.0, Clients(load["due"], load["clients"], [0.0] * len(load["due"])))
    return {"steps": rank.steps, "preemptions": served.preemptions}


def test_it_schedules_the_same_tokens_of_each_request_in_every_step(tmp_path):
    loads, asked, answered = [seeded_load(seed) for seed in range(LOADS)], tmp_path / "in.json", tmp_path / "out.json"
    asked.write_text(json.dumps(loads))
    oracle = Path(__file__).with_name("vllm_oracle.py")
    subprocess.run([default_interpreter("vllm"), oracle, asked, answered], check=True)
    real = json.loads(answered.read_text())
    assert [seed for seed, load in enumerate(loads) if simulated(load) != real[seed]] == []
    sharing = [steps for load, steps in zip(loads, real, strict=True) if load["caches"] and load["prefix_len"] >= 128]
    assert sum(steps["preemptions"] > 0 for steps in sharing) > 10
