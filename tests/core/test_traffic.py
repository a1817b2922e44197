import numpy as np
import pytest

from runner.core.traffic import Traffic, encode


def test_lengths_spread_evenly_about_their_means_and_the_prefix_does_not():
    inputs, outputs, _ = Traffic(100, 10, length_spread=0.5).requests(2000)
    assert set(outputs) == set(range(5, 16)) and inputs.mean() == pytest.approx(100, rel=0.02)
    assert set(Traffic(100, 10).requests(20).input_lens) == {100}
    assert Traffic(100, 10, length_spread=0.5, prefix_len=80).length_ranges[0] == (90, 110)


def test_the_seed_decides_the_load():
    first, again, other = (Traffic(100, 10, length_spread=0.5, seed=seed).requests(5) for seed in (0, 0, 1))
    assert np.array_equal(first, again)
    assert not any(np.array_equal(*pair) for pair in zip(first, other, strict=True))


def test_arrivals_are_poisson_at_exactly_the_rate_or_even():
    gaps = np.diff(Traffic(100, 10).requests(5000).due)
    assert gaps.mean() == pytest.approx(1) and gaps.std() == pytest.approx(1, rel=0.05)
    assert Traffic(100, 10).requests(1).due.tolist() == [0]
    assert Traffic(100, 10, arrivals="even").requests(3).due.tolist() == [0, 1, 2]


def test_a_recording_keeps_its_pattern_and_replicas_take_turns():
    sample = encode(np.array([10, 20, 30, 40]), np.array([1, 2, 3, 4]), np.array([100.0, 101.0, 102.0, 106.0]))
    traffic = Traffic(25, 2, arrivals="recorded", sample=sample)
    assert traffic.longest == 44
    assert traffic.requests(4).due.tolist() == [0, 0.5, 1, 3]
    inputs, _, due = traffic.requests(3, every=2)
    assert (inputs.tolist(), due.tolist()) == ([10, 30, 10], [0, 0.5, 2])
