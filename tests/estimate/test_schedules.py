"""A schedule's formulas, against the same schedule played out pass by pass."""

from itertools import accumulate, product

import pytest

from runner.estimate.schedules import Schedule, schedule

PLAIN = [(pp, 1, micro_batches) for pp, micro_batches in product((1, 2, 3, 8), (1, 2, 5, 16))]
INTERLEAVED = [(pp, vpp, pp * rounds) for pp, vpp, rounds in product((2, 3, 8), (2, 4), (1, 2, 5))]


@pytest.mark.parametrize(("pp", "vpp", "micro_batches"), PLAIN + INTERLEAVED)
def test_the_bubble_and_the_micro_batches_in_flight_are_those_of_the_simulation(pp, vpp, micro_batches):
    formulas, passes = Schedule(pp, vpp, micro_batches), schedule(pp, vpp, micro_batches, 2)
    step, stage = max(turn.start + turn.length for turn in passes), 3 * vpp
    assert formulas.bubble_s(stage, pp * stage, 1 / vpp) == pytest.approx(step - micro_batches * stage)
    assert formulas.idle_share == pytest.approx(1 - micro_batches * stage / step)
    for rank in range(pp):
        in_order = sorted((turn for turn in passes if turn.rank == rank), key=lambda turn: turn.start)
        chunks = max(accumulate(-1 if turn.backward else 1 for turn in in_order))
        assert formulas.in_flight(rank) == pytest.approx(chunks / vpp)


def test_the_first_rank_holds_what_korthikanti_et_al_give():
    pp, vpp = 8, 3
    assert Schedule(pp, 1, 64).in_flight(0) == pp
    assert Schedule(pp, vpp, 64).in_flight(0) == pytest.approx(pp * (1 + (pp - 1) / (pp * vpp)))
