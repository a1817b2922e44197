import pytest

from runner.core.metrics import METRICS, fitted_metrics, metric_of
from runner.core.workloads import WORKLOADS


@pytest.mark.parametrize(
    ("name", "unit", "higher_is_better"),
    [
        ("queue_wait_s", "s", False),
        ("images_per_s", "per_s", True),
        ("logged_tflops_per_gpu", "per_s", True),
        ("tflops", "per_s", True),
        ("host_gib", "gib", False),
        ("lm_loss", "exact", False),
        ("hit_share", "share", None),
        ("acceptance_rate", "count", None),
        ("tokens_per_step", "count", None),
    ],
)
def test_an_undeclared_metric_has_only_what_its_suffix_says(name, unit, higher_is_better):
    metric = metric_of(name)
    assert (metric.label, metric.unit, metric.higher_is_better) == (name, unit, higher_is_better)


def test_training_is_fitted_to_time_and_memory_and_generation_to_its_three_times():
    assert fitted_metrics("train") == ("step_time_s", "peak_memory_gib")
    assert fitted_metrics("generate") == ("latency_s", "ttft_s", "tpot_s")


def test_each_workload_is_ranked_by_a_declared_time_that_is_predicted():
    for name, workload in WORKLOADS.items():
        time = METRICS[workload.time_metric]
        assert (time.unit, time.predicted, time.serves(name)) == ("s", True, True)
