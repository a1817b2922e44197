import pytest

from runner.engines.logs.custom import MOST_METRICS, as_steps, json_records, pattern_records
from runner.engines.logs.steps import Step, measure_steps
from runner.engines.worker_protocol import RunFailed

PATTERNS = {"step_time_ms": r"took (\S+) ms", "loss": r"loss=(\S+)"}


def steps_of(records):
    return as_steps([record.values for record in records])


@pytest.fixture
def log(tmp_path):
    def of(*lines):
        (path := tmp_path / "log").write_text("\n".join(lines))
        return path

    return of


def test_json_is_found_among_other_output(log):
    path = log(
        'config: {"lr": "high", "layers": [1]}',
        '12:00 INFO {"t": 0.5, "loss": 3, "note": "a"} done',
        '{"t": 0.1, "skipped": true}',
        '{"t": 0.25, "loss"',
        '{"a":' * 100_000,
    )
    assert steps_of(json_records(path, {"step_time_s": "t"})) == [Step(0.5, {"loss": 3}), Step(0.1, {}, skipped=True)]


@pytest.mark.parametrize(
    "lines",
    [
        ("took 500 ms loss=3", "took 250 ms loss=2"),
        ("loss=3", "took 500 ms", "loss=2", "took 250 ms"),
        ("took 500 ms", "loss=3", "took n/a ms", "took 250 ms", "loss=2"),
    ],
)
def test_a_value_joins_its_step_wherever_it_is_printed(log, lines):
    assert steps_of(pattern_records(log(*lines), PATTERNS)) == [Step(0.5, {"loss": 3}), Step(0.25, {"loss": 2})]


def test_rates_are_medians_memory_the_highest_and_the_rest_the_last():
    steps = [Step(1, dict.fromkeys(("images_per_s", "cache_gib", "accuracy"), value)) for value in (99, 1, 9, 5, 4, 2)]
    assert measure_steps(steps, 1).metrics == {"step_time_s": 1, "images_per_s": 4, "cache_gib": 9, "accuracy": 2}


def test_a_last_loss_that_is_no_number_is_divergence(log):
    with pytest.raises(RunFailed, match="loss is nan") as failure:
        measure_steps(steps_of(json_records(log('{"step_time_s": 1, "loss": NaN}'), {})), warmup=3)
    assert failure.value.status == "diverged"


def test_endless_names_do_not_become_metrics():
    steps = as_steps([{"step_time_s": 1, f"name{number}": 1, "=cmd()": 1} for number in range(1000)])
    assert {name for step in steps for name in step.values} == {f"name{number}" for number in range(MOST_METRICS)}
