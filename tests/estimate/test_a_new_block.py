"""A made-up kind of block is added to a copy of the package, as two files and one key, and nothing else is edited."""

import csv
import json

import pytest
from edited_copy import EditedCopy

KEY = '''    shift_layers: WidthOrZero = 0
    """Leading layers that mix each token with the one before it, in place of attention."""

'''
DECLARATION = """
from dataclasses import dataclass

from runner.core.block import Block, linear
from runner.core.rule import Rule


@dataclass(frozen=True, kw_only=True)
class ShiftBlock(Block):
    slot = "mixer"
    rules = (Rule("tp", "a shift splits in two at most", lambda s: s.tp <= 2, "tp={s.tp} is too many for a shift."),)

    @classmethod
    def of(cls, model):
        if model.shift_layers:
            yield cls(hidden=model.hidden), range(model.shift_layers)

    def declare_weights(self):
        return linear("shift", 2 * self.hidden, 8 * self.hidden)

    def cache_bytes(self, tokens, tp, value_bytes):
        return self.hidden * value_bytes
"""
COST = """
from runner.estimate.block import BlockCost, Tensors
from runner.estimate.operators import Linear


class ShiftCost(BlockCost):
    def operators(self, work):
        return [Linear("shift", work.shard.tokens, 2 * self.block.hidden, 8 * self.block.hidden / work.shard.tp)]

    def saved(self, work):
        return Tensors(kept_bytes=work.shard.tokens * 64 * self.block.hidden * work.device.value_bytes)
"""
USE = """
import json
from runner import api
from runner.cli.main import dispatch
from runner.core.flops import step_flops
from runner.core.spec import RunSpec

out, model = ".", ["arch=llama2-7b", "hardware=h100-80gb"]
answers = {}
for shifts in (0, 8):
    keys = [*model, f"arch.shift_layers={shifts}"]
    dispatch(["engine=estimator", *keys, "seq_len=1024", "global_batch=1", f"out={out}/train{shifts}"])
    result = json.load(open(f"{out}/train{shifts}/result.json"))
    served = api.estimate(*keys, "workload=generate", "batch=1", "input_len=900", "output_len=100")
    answers[shifts] = {"result": result, "flops": step_flops(RunSpec.parse(result["spec"])), "served": served}
    dispatch(["plan", *keys, "gpus=8", "seq_len=1024", "global_batch=8", f"out={out}/plan{shifts}"])
for name, keys in {"rule": [*model, "engine=estimator", "tp=4"], "engine": ["engine=megatron", "arch=llama"]}.items():
    try:
        dispatch([*keys, "arch.shift_layers=2", f"out={out}/{name}"])
    except api.BadInput as error:
        answers[name] = str(error)
json.dump(answers, open(f"{out}/answers.json", "w"))
"""
HIDDEN, TOKENS, SHIFTS, GIB = 4096, 1024, 8, 2**30
MORE_WEIGHTS = SHIFTS * (16 - 4) * HIDDEN**2
"""A shift has 16 h^2, where attention has 4 h^2."""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    copy = EditedCopy(tmp_path_factory.mktemp("copy"))
    (copy.folder / "runner/core/blocks/shift.py").write_text(DECLARATION)
    (copy.folder / "runner/estimate/blocks/shift.py").write_text(COST)
    copy.insert("runner/core/model.py", KEY, before="    vision: Vision | None = None\n")
    copy.run(USE)
    return copy.folder


@pytest.fixture(scope="module")
def answers(folder):
    return json.loads((folder / "answers.json").read_text())


def more(answers, *path):
    """What the new block adds to a figure."""
    without, including = answers["0"], answers[str(SHIFTS)]
    for key in path:
        without, including = without[key], including[key]
    return including - without


def test_it_is_counted(answers):
    assert more(answers, "result", "model", "parameters") == MORE_WEIGHTS
    attention_flops = SHIFTS * 3 * 2 * TOKENS**2 * HIDDEN
    assert more(answers, "flops") == pytest.approx(6 * TOKENS * MORE_WEIGHTS - attention_flops)


def test_it_takes_time(answers):
    """Its GEMMs run at a speed that an H100 can have."""
    added_s = more(answers, "result", "predicted", "breakdown_s", "compute")
    assert 400e12 < more(answers, "flops") / added_s < 1200e12
    assert more(answers, "served", "tpot_s") > 0


def test_it_takes_memory(answers):
    memory = ("result", "predicted", "memory_gib")
    assert more(answers, *memory, "weights") * GIB == pytest.approx(2 * MORE_WEIGHTS)
    assert more(answers, *memory, "optimizer") * GIB == pytest.approx(12 * MORE_WEIGHTS)
    # It keeps 64 states, where attention keeps its queries, keys, values and output.
    assert more(answers, *memory, "activations") * GIB == pytest.approx(SHIFTS * 60 * TOKENS * HIDDEN * 2, rel=0.1)


def test_its_cache_takes_the_place_of_attentions(answers):
    assert more(answers, "served", "memory_gib", "kv_cache") * GIB == pytest.approx(
        SHIFTS * (1 - 2 * 1000) * HIDDEN * 2,
        rel=0.01,  # a server keeps whole pages
    )


def test_it_is_planned_by_its_own_rules(folder, answers):
    def degrees(shifts):
        with (folder / f"plan{shifts}" / "results.csv").open() as table:
            return {int(row["tp"]) for row in csv.DictReader(table)}

    assert degrees(0) > degrees(SHIFTS) == {1, 2}
    assert answers["rule"] == "tp=4 is too many for a shift. Try tp=2."


def test_it_is_stored(answers):
    assert answers[str(SHIFTS)]["result"]["spec"]["arch"]["shift_layers"] == SHIFTS


def test_an_engine_that_does_not_list_it_refuses_it(answers):
    assert "engine=megatron" in answers["engine"] and "shift blocks" in answers["engine"]
