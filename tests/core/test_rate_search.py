import pytest

from runner.core.rate_search import FEWEST_FAILURES, bracket, next_rate, rounded_down


def searched(first, highest):
    verdicts, rate = [], first
    while rate is not None:
        verdicts.append((rate, rate <= highest))
        rate = next_rate(verdicts, 0.02)
    return verdicts


@pytest.mark.parametrize(("highest", "most_loads"), [(10.5, 6), (8.7, 6), (30, 11), (1.0, 12)])
def test_it_brackets_the_highest_rate_and_sooner_from_a_good_prediction(highest, most_loads):
    verdicts = searched(10, highest)
    kept, broken = bracket(verdicts)
    assert kept <= highest < broken <= 1.021 * kept and len(verdicts) <= most_loads


def test_it_gives_up_on_limits_that_no_rate_keeps():
    verdicts = searched(10, 0)
    assert len(verdicts) == FEWEST_FAILURES and bracket(verdicts)[0] == 0


def test_a_lucky_load_above_a_failure_does_not_count():
    assert bracket([(8, True), (9, False), (10, True)]) == (8, 9)


def test_a_kept_rate_is_never_rounded_up():
    assert [rounded_down(rate) for rate in (6.659, 0.3, 1299.9)] == [6.65, 0.3, 1290]
