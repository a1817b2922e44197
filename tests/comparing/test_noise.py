"""False alarms and power, counted over seeded trials whose truth is known."""

import random

import pytest
from made_results import made, noisy

from runner.comparing.comparison import compare


def alarm_share(trials, *, points=1, repeats=1, noise=0.02, slower=lambda point: 1.0):
    chance = random.Random(1)

    def side(factor):
        return [noisy(chance, factor(n), noise, seq_len=n + 1) for n in range(points) for _ in range(repeats)]

    return sum(compare(side(lambda _: 1.0), side(slower)).regressed for _ in range(trials)) / trials


def only_row(base, new, **options):
    return compare(base, new, **options).series[0].rows[0]


def test_the_interval_of_two_steady_runs_is_that_of_the_assumed_noise():
    ratio = only_row([made(1.0)], [made(1.1)]).ratio
    # 1.1 times exp(-+1.96 * sqrt(2) * 0.02)
    assert (ratio.value, ratio.low, ratio.high) == pytest.approx((1.1, 1.0407, 1.1627), abs=1e-4)


def test_a_slowdown_of_a_tenth_is_caught_nine_times_in_ten():
    assert alarm_share(500, slower=lambda _: 1.1) >= 0.9


@pytest.mark.parametrize(
    "case",
    [
        {},
        {"points": 4},
        {"points": 30},
        {"points": 30, "noise": 0.04},
        {"repeats": 3, "noise": 0.04},
        {"points": 6, "repeats": 3, "noise": 0.1},
    ],
    ids=str,
)
def test_false_alarms_stay_rare_with_many_points_and_with_more_noise_than_assumed(case):
    assert alarm_share(300 if case.get("points", 1) < 5 else 60, **case) <= 0.05


def test_repeats_find_one_slow_point_among_many():
    assert alarm_share(20, points=12, repeats=3, slower=lambda n: 1.1 if n == 3 else 1.0) >= 0.9


def test_slowdowns_of_all_sizes_do_not_pass_for_noise():
    assert alarm_share(10, points=20, slower=lambda n: 1 + 0.03 * n) == 1


def test_points_that_are_each_within_the_noise_can_be_worse_together():
    base, new = ([made(time_s, seq_len=n + 1) for n in range(4)] for time_s in (1.0, 1.06))
    comparison = compare(base, new)
    assert (comparison.count("worse"), comparison.count("unclear"), comparison.regressed) == (0, 4, True)


def test_many_steps_do_not_stand_in_for_many_runs():
    steps = [1 + 0.001 * (step % 2) for step in range(5000)]
    assert only_row([made(1.0, steps=steps)], [made(1.052, steps=steps)]).verdict == "unclear"


def test_slow_steps_in_streaks_widen_the_interval_more_than_the_same_steps_shuffled():
    steps = [1 + 0.001 * step for step in range(200)]
    shuffled = random.Random(0).sample(steps, len(steps))
    verdicts = [only_row([made(1.0, steps=own)], [made(1.1, steps=own)]).verdict for own in (steps, shuffled)]
    assert verdicts == ["unclear", "worse"]


def test_a_sure_change_below_the_threshold_is_no_regression():
    base, new = ([made(time_s * (1 + 0.001 * n)) for n in range(20)] for time_s in (1.0, 1.03))
    assert only_row(base, new).ratio.low > 1
    assert [only_row(base, new, threshold=limit).verdict for limit in (0.05, 0.02)] == ["same", "worse"]


def test_one_erratic_point_hides_no_other():
    def side(slow):
        steady = [made(1 + 0.005 * run + slow * (n == 1), seq_len=n) for n in (1, 2, 3) for run in range(3)]
        return [*steady, *(made(time_s, seq_len=9) for time_s in (1, 2, 4))]

    assert [row.verdict for row in compare(side(0), side(0.1)).series[0].rows] == ["worse", "same", "same", "unclear"]
