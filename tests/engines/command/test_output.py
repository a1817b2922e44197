"""What a script prints gives the right time, or no time at all."""

import json
import math
import random

import pytest
from megatron_logs import line

from runner.engines.command.output import read_output
from runner.engines.worker_protocol import RunFailed
from runner.resolve.spec import resolve

ARCH = {"name": "tiny", "family": "llama", "layers": 2, "hidden": 64, "heads": 8, "vocab": 100}
TEXT = {"step_time_ms": r"took ([\d.]+) ms", "loss": r"loss (\d+\.\d\d)\b"}
TOLD = "train {steps}"


@pytest.fixture
def read(tmp_path):
    def of(lines, argv="train", patterns=None, json_keys=None, **values):
        text = "".join(f"{one if isinstance(one, str) else json.dumps(one)}\n" for one in lines)
        (log := tmp_path / "0.log").write_text(text)
        engine = {"name": "command", "per": "node", "argv": argv, "patterns": patterns, "json_keys": json_keys}
        return read_output(resolve({"arch": ARCH, "engine": engine, **values}), {0: log})

    return of


def failure(read, *arguments, **values):
    with pytest.raises(RunFailed) as raised:
        read(*arguments, **values)
    return raised.value.status, str(raised.value)


def order(ranks, steps, how):
    """Pairs of a rank and its step, as they reach the output."""
    chance = random.Random(0)
    lags = {"in step": [0] * ranks, "one ahead": [-4.5] + [0] * ranks, "one by one": range(0, ranks * steps, steps)}
    lag = lags.get(how) or [chance.uniform(0, 6) for _ in range(ranks)]
    pairs = [(rank, step) for rank in range(ranks) for step in range(steps)]
    return sorted(pairs, key=lambda pair: pair[1] + lag[pair[0]] + chance.random() / 2)


ORDERS = pytest.mark.parametrize("how", ["in step", "one ahead", "one by one", "ragged"])
LENGTHS = pytest.mark.parametrize("length", [{}, {"iters": 10}, {"iters": 4}, {"argv": TOLD}], ids=str)


@ORDERS
@LENGTHS
@pytest.mark.parametrize("ranks", [2, 8])
def test_the_warm_up_of_ranks_that_do_not_name_themselves_is_never_timed(read, how, length, ranks):
    lines = [{"step_time_s": 4 if step < 3 else 0.25} for _, step in order(ranks, 13, how)]
    assert read(lines, gpus=ranks, **length).samples["step_time_s"] == [0.25] * length.get("iters", 10)


@ORDERS
@pytest.mark.parametrize(
    "form",
    [
        '{{"rank": {rank}, "step_time_ms": {ms}}}',
        '{{"local_rank": {rank}, "step_time_ms": {ms}}}',
        '{{"step": {step}, "step_time_ms": {ms}}}',
        '[default{rank}]:{{"step_time_ms": {ms}}}',
        '[1,{rank}]<stdout>:{{"step_time_ms": {ms}}}',
        '[rank{rank}]: {{"step_time_ms": {ms}}}',
        " {rank}: took {ms} ms",
        "[{rank}] took {ms} ms",
        "12:00 rank {rank} took {ms} ms",
    ],
)
def test_ranks_that_can_be_told_apart_are_as_slow_as_the_slowest(read, how, form):
    lines = [form.format(rank=rank, step=step, ms=100 * rank + step + 1) for rank, step in order(4, 13, how)]
    measured = read(lines, gpus=4, patterns=TEXT if "took" in form else None)
    assert measured.samples["step_time_s"] == pytest.approx([(301 + step) / 1000 for step in range(3, 13)])


@pytest.mark.parametrize("steps", [13, 16, 40, 104])
@pytest.mark.parametrize("gpus", [2, 8])
@pytest.mark.parametrize(("first_s", "noise"), [(9, 0.2), (1, 0.02)])
def test_a_script_where_one_rank_prints_keeps_every_step(read, steps, gpus, first_s, noise):
    chance = random.Random(steps)
    times = [first_s, *(1 + chance.uniform(-noise, noise) for _ in range(steps - 1))]
    lines = [{"step_time_s": time} for time in times]
    assert read(lines, gpus=gpus).samples["step_time_s"] == times[3:]
    assert read(lines, TOLD, gpus=gpus, iters=steps - 3).samples["step_time_s"] == times[3:]


def test_numbers_that_are_no_ranks_do_not_part_the_lines(read):
    assert read([f"{step}: took 5 ms" for step in range(13)], gpus=16, patterns=TEXT).method["timed_steps"] == 10
    adapters = [{"rank": 16, "step_time_s": 4 if step < 3 else 1} for _, step in order(2, 13, "in step")]
    assert read(adapters, gpus=2).samples["step_time_s"] == [1] * 10


def test_lines_that_ran_together_are_all_read(read):
    pairs = ['{"step_time_s": 1}{"step_time_s": 2}\n' for _ in range(13)]
    assert read(pairs, TOLD, gpus=2).samples["step_time_s"] == [2] * 10
    texts = ["rank 1 took 2 msrank 0 took 1 ms\n"] * 12 + ["rank 0 took 1 ms", "rank 1 took 2 ms"]
    assert read(texts, gpus=2, patterns=TEXT).samples["step_time_s"] == [0.002] * 10


@pytest.mark.parametrize(
    ("times", "length"),
    [
        ([1, 1, 1, 2] * 13, {}),  # a slow rank, or a slow step in four
        ([4] * 12 + [1] * 4, {}),  # four ranks of four steps
        ([4] * 12 + [1] * 39, {"iters": 10}),  # a line is missing
        ([1] * 16, {"argv": TOLD}),
    ],
)
def test_lines_that_can_be_read_in_two_ways_give_no_time(read, times, length):
    assert failure(read, [{"step_time_s": time} for time in times], gpus=4, **length)[0] == "crashed"


def with_losses(*losses):
    return [{"step_time_s": 1} | ({} if loss == "-" else {"loss": loss}) for loss in losses]


@pytest.mark.parametrize(
    ("lines", "values"),
    [
        (with_losses(2, "-", "-", 2, "-", "-", math.nan, "-"), {}),
        (with_losses(2, 2, 2, 2, math.inf, 2, 2), {}),
        (with_losses(2, 2, 2, 2, 2, 2, None), {}),
        (with_losses(2, None, 2, None, 2, None, None, None), {}),
        (with_losses(2, 2, 2, 2, 2, 2, "NaN"), {}),
        ([*with_losses(2, 2, 2, 2, 2, 2), '{"step_time_s": 1, "loss": nan}'], {}),
        (["loss 2.00 took 5 ms"] * 6 + ["loss nan took 5 ms"], {"patterns": TEXT}),
        (["loss 2.00", "took 5 ms"] * 6 + ["loss -inf"], {"patterns": TEXT}),
        (["loss 2.0 took 5 ms"] * 6 + ["loss NaN took 5 ms"], {"patterns": TEXT | {"loss": r"loss.*?([\d.]+)"}}),
        ([{"rank": r, "step_time_s": 1, "loss": r or math.nan} for r, _ in order(2, 7, "in step")], {"gpus": 2}),
    ],
)
def test_a_loss_that_stops_being_a_number_is_divergence(read, lines, values):
    assert failure(read, lines, **values)[0] == "diverged"


@pytest.mark.parametrize(
    ("lines", "loss"),
    [
        (with_losses(3, None, None, 2, None, None, 1, None, None), 1),
        (with_losses(3, "-", "-", 2, "-", "-", 1, "-", "-"), 1),
        (with_losses(None, None, None, None, None, None), None),
        (with_losses(3, 3, 3, 3, 2, "-", "-"), None),
        ([{"step_time_s": 1, "loss": math.nan, "skipped": True}, *with_losses(3, 3, 3, 3, 2, 1)], 1),
    ],
)
def test_a_loss_may_be_printed_now_and_then_and_is_never_stale(read, lines, loss):
    assert read(lines).metrics.get("loss") == loss


def test_a_time_in_both_units_counts_once(read):
    assert read([{"step_time_s": 0.25, "step_time_ms": 250}] * 6).samples["step_time_s"] == [0.25] * 3
    assert read([{"step_time_s": 0.25}, {"step_time_ms": 250}] * 6).samples["step_time_s"] == [0.25] * 3
    disagreeing = [{"step_time_s": 0.25, "step_time_ms": 7}] * 6
    assert "disagree" in failure(read, disagreeing)[1]
    assert read(disagreeing, json_keys={"step_time_ms": "step_time_ms"}).metrics == {"step_time_s": 0.007}


@pytest.mark.parametrize(
    ("lines", "values", "told"),
    [
        (with_losses(*[1] * 5), {}, "after 5 steps, and 13 were expected"),
        (with_losses(*[1] * 12), {"argv": TOLD}, "after 12 steps, and 13 were expected"),
        (with_losses(*[1] * 12), {"iters": 20}, "after 12 steps, and 23 were expected"),
        ([line(number, 100) for number in range(1, 9)], {"argv": TOLD}, "after 8 steps, and 13 were expected"),
    ],
)
def test_a_script_that_ends_early_gives_no_time(read, lines, values, told):
    status, reason = failure(read, lines, **values)
    assert status == "crashed"
    assert told in reason


def test_a_script_that_ran_all_that_it_was_told_is_not_short(read):
    assert read(with_losses(*[1] * 10), "train {iters}").method["timed_steps"] == 7
    assert read([line(number, 100) for number in range(2, 13, 2)], TOLD).method["timed_steps"] == 3
