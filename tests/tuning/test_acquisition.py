import itertools

import numpy as np
import pytest
from estimate_specs import spec_of
from planted_runs import cluster_with, timed, training, under

from runner.estimate.constants import shipped
from runner.estimate.fit import Observation
from runner.estimate.runs import Run
from runner.tuning.acquisition import advise
from runner.tuning.belief import Trial
from runner.tuning.forecast import Forecast
from runner.tuning.options import TuneOptions

SPEC = training(global_batch=256)
GRID = [
    {"tp": tp, "pp": pp, "dp": 64 // (tp * pp), "zero": zero, "recompute": recompute, "micro_batch": size}
    for tp, pp, zero, recompute, size in itertools.product((1, 2, 4, 8), (1, 2, 4), (1, 3), ("none", "full"), (1, 2, 4))
    if zero == 1 or pp == 1
]


def offered(grid):
    return lambda _: {key: np.array([layout[key] for layout in grid]) for key in grid[0]}


def on(cluster, slower=lambda layout: 1):
    def measure(layout):
        spec = SPEC.model_copy(update=layout)
        if not under(cluster, spec).fits:
            return Trial(layout, "oom", evidence=Observation(Run(spec, status="oom")))
        run = timed(spec, cluster, slower(layout))
        return Trial(layout, "ok", {"cost": run.run.measured["step_time_s"] * 64 / (256 * 4096)}, evidence=run)

    return measure


def tune(measure, spec=SPEC, grid=GRID, **options):
    attempts = []
    while layouts := advise(spec, shipped(), attempts, offered(grid), TuneOptions(**options)).layouts:
        attempts += map(measure, layouts)
    return attempts


def least(attempts):
    return min(one.measured["cost"] for one in attempts if one.status == "ok")


@pytest.mark.parametrize("factors", [{}, {"network_efficiency": 0.25}, {"network_efficiency": 2}, {"slowdown": 20}])
def test_it_finds_the_best_in_a_handful_of_runs_and_stops(factors):
    measure = on(cluster_with(**factors))
    attempts = tune(measure)
    assert least(attempts) <= 1.02 * least(map(measure, GRID))
    assert 3 <= len(attempts) <= 12
    assert len({str(one.layout) for one in attempts}) == len(attempts)


def test_it_learns_from_running_out_of_memory():
    measure = on(cluster_with(kept_activations=2.2))
    attempts = tune(measure)
    assert 1 <= sum(one.status == "oom" for one in attempts) <= 4
    assert least(attempts) <= 1.03 * least(map(measure, GRID))


def test_it_leaves_a_value_that_is_slow_for_a_reason_outside_the_model():
    favourite = tune(on(shipped()))[0].layout["zero"]
    measure = on(shipped(), lambda layout: 1.4 if layout["zero"] == favourite else 1)
    assert least(tune(measure)) <= 1.05 * least(map(measure, GRID))


def test_a_crash_rules_out_its_layout_and_says_nothing_else():
    first, second = GRID[20], GRID[21]
    known = [on(shipped())(first)]
    after_crash = advise(SPEC, shipped(), [*known, Trial(second, "failed")], offered(GRID), TuneOptions(), 3)
    without_it = advise(SPEC, shipped(), known, offered([one for one in GRID if one != second]), TuneOptions(), 3)
    assert (after_crash.layouts, after_crash.calibration) == (without_it.layouts, without_it.calibration)


def test_a_wider_margin_stops_sooner():
    measure = on(shipped())
    assert 2 <= len(tune(measure, margin=0.2)) < len(tune(measure, margin=0.01))


def test_two_runs_that_agree_with_the_model_do_not_end_the_search():
    measure = on(shipped())
    assert advise(SPEC, shipped(), tune(measure)[:2], offered(GRID), TuneOptions()).layouts


def test_the_chance_is_that_of_any_layout_and_leaves_out_those_that_are_refused():
    known = [on(shipped())(advise(SPEC, shipped(), [], offered(GRID), TuneOptions()).layouts[0])]
    found = advise(SPEC, shipped(), known, offered(GRID), TuneOptions())
    alone = advise(SPEC, shipped(), known, offered(GRID), TuneOptions(), allowed=lambda one: one == found.rival)
    assert alone.chance == alone.rival_chance == found.rival_chance < found.chance - 0.05


def test_recompute_is_a_part_of_the_time_with_a_doubt_of_its_own():
    grid = [{"dp": 64, "recompute": recompute} for recompute in ("none", "full")]
    shares = Forecast.of(SPEC, shipped(), offered(grid)(None)).time_shares
    assert sum(shares.values()) == pytest.approx(1)
    # A second forward pass, beside one forward and a backward of twice its cost; the head is not redone.
    assert shares["recompute"] / shares["compute"] == pytest.approx([0, 0.3], abs=0.05)


def test_a_round_holds_different_layouts():
    layouts = advise(SPEC, shipped(), [], offered(GRID), TuneOptions(), 4).layouts
    assert len({str(layout) for layout in layouts}) == 4


def test_the_winner_keeps_a_limit_that_the_prediction_thought_was_far():
    spec = spec_of("llama3-8b", workload="generate", input_len=1024, output_len=128, max_tpot_s=0.02)
    cluster, grid = cluster_with(slowdown=1.5), [{"batch": 4 * n} for n in range(1, 80)]

    def measure(layout):
        found = under(cluster, spec.model_copy(update=layout))
        return Trial(layout, "ok", {"cost": found.time_s / layout["batch"] / 128, "tpot_s": found.tpot_s})

    attempts = tune(measure, spec, grid)
    assert not attempts[0].qualifies(spec)
    kept, best = ([one for one in some if one.qualifies(spec)] for some in (attempts, map(measure, grid)))
    assert least(kept) <= 1.03 * least(best)
    assert len(attempts) <= 7
