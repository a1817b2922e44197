import numpy as np
import pytest
from scipy.stats import truncnorm

from runner.tuning.gaussian_process import GaussianProcess, KernelScales

FEATURES = np.array([[0.3, 0.0], [0.3, 0.1], [0.3, 0.2]])
TP_LIKENESS = np.array([[1, 0.5, 0.25], [0.5, 1, 0.5], [0.25, 0.5, 1]])
KERNEL = FEATURES @ FEATURES.T + 0.05**2 * TP_LIKENESS + 0.02**2 * np.eye(3)


def forecast():
    return GaussianProcess(
        np.zeros(3), FEATURES, {"tp": np.array([1, 2, 4]), "pp": np.ones(3, int)}, KernelScales(0.05, 0.02)
    )


def test_one_run_at_a_time_gives_the_textbook_posterior():
    process = forecast()
    process.observe(0, 0.2, 0.01)
    process.observe(1, 0.3, 0.01)
    gain = KERNEL[:, :2] @ np.linalg.inv(KERNEL[:2, :2] + 0.01**2 * np.eye(2))
    assert process.mean == pytest.approx(gain @ [0.2, 0.3])
    assert process.variance == pytest.approx(np.diag(KERNEL - gain @ KERNEL[:2]))


@pytest.mark.parametrize("above", [True, False])
def test_a_bound_gives_the_moments_of_a_truncated_normal(above):
    process, deviation = forecast(), KERNEL[1, 1] ** 0.5
    process.bound(1, 0.1, above=above)
    cut = truncnorm(*((0.1 / deviation, np.inf) if above else (-np.inf, 0.1 / deviation)), scale=deviation)
    assert (process.mean[1], process.variance[1]) == pytest.approx((cut.mean(), cut.var()))


def test_a_bound_far_out_in_the_tail_stays_finite():
    process = forecast()
    process.bound(0, 100.0, above=True)
    assert process.mean[0] == pytest.approx(100, rel=0.001)


def test_surprises_widen_the_doubt_but_the_first_run_does_not():
    process = forecast()
    process.observe(0, 3.0, 0.01)
    assert process.variance_inflation == 1
    process.observe(1, 2.0, 0.01)
    assert process.variance_inflation > 2
