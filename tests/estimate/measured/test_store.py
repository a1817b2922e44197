import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
from made_up_profiles import H100, keep, linear

from runner.core.errors import BadInput
from runner.core.hardware import cpu_hardware, load_preset
from runner.estimate.measured import location, store


def times(pin):
    return {timing.shape["rows"]: timing.seconds for timing in store.load(pin).timings.values()}


def test_writers_that_race_lose_nothing(tmp_path):
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda rows: keep(tmp_path, [linear(rows, 8, 8, 1.0)]), range(1, 41)))
    assert times(location.find(str(tmp_path), H100)).keys() == set(range(1, 41))


def test_a_writer_that_is_shown_a_stale_listing_overwrites_nothing(tmp_path, monkeypatch):
    keep(tmp_path, [linear(1, 8, 8, 1.0)])
    with monkeypatch.context() as stale:
        stale.setattr(store, "_count", lambda _: 0)
        keep(tmp_path, [linear(2, 8, 8, 1.0)])
    assert times(location.find(str(tmp_path), H100)).keys() == {1, 2}


def test_a_pin_keeps_its_timings_and_the_newest_of_each_pass_wins(tmp_path):
    first = keep(tmp_path, [linear(1, 8, 8, 1.0, 2.0)])
    second = keep(tmp_path, [linear(1, 8, 8, 3.0)])
    assert times(first) == {1: {"forward": 1.0, "backward": 2.0}}
    assert times(second) == {1: {"forward": 3.0, "backward": 2.0}}


def test_a_pin_does_not_take_a_rebuilt_store_for_its_own(tmp_path):
    pin = keep(tmp_path / "store", [linear(1, 8, 8, 1.0)])
    shutil.rmtree(tmp_path / "store")
    keep(tmp_path / "store", [linear(1, 8, 8, 9.0)])
    with pytest.raises(BadInput, match="not there any more"):
        store.load(pin)


@pytest.mark.parametrize(
    ("timed", "other"),
    [
        (H100, load_preset("a100-80gb")),
        (H100, H100.model_copy(update={"memory_gb_s": 1000.0})),
        (cpu_hardware(8, 16.0, "AMD EPYC 7763"), cpu_hardware(8, 16.0, "AMD EPYC 9654")),
        (cpu_hardware(8, 16.0, "AMD EPYC 7763"), cpu_hardware(4, 16.0, "AMD EPYC 7763")),
    ],
)
def test_timings_are_never_applied_to_other_hardware(tmp_path, monkeypatch, timed, other):
    monkeypatch.setenv(location.STORE_VARIABLE, str(tmp_path))
    pin = keep(tmp_path, [linear(1, 8, 8, 1.0)], timed)
    assert location.find(None, timed) == pin
    assert location.find(None, other) is None
    for given in (pin, str(tmp_path)):
        with pytest.raises(BadInput, match="profile=none"):
            location.find(given, other)


def test_a_run_gets_only_its_own_torch_and_threads_and_an_estimate_any_torch(tmp_path, monkeypatch):
    monkeypatch.setenv(location.STORE_VARIABLE, str(tmp_path))
    pin = keep(tmp_path, [linear(1, 8, 8, 1.0)], software=location.software_name("2.9.0+cu128", None))

    def found(version, threads=None, any_torch=False):
        return location.find(None, H100, lambda: location.software_name(version, threads), any_torch=any_torch)

    assert found("2.9.0+cu128") == found("2.10.0", any_torch=True) == pin
    assert found("2.10.0") is found("2.9.0+cu128", "1", any_torch=True) is None


@pytest.mark.parametrize(
    ("spoil", "told"),
    [
        (lambda text: text[:-20], "damaged"),
        (lambda text: text.replace('"forward":1.0', '"forward":-1.0'), "damaged"),
        (lambda text: json.dumps(json.loads(text) | {"format": 99}), "Upgrade"),
    ],
)
def test_a_file_that_cannot_be_trusted_is_named(tmp_path, spoil, told):
    keep(tmp_path, [linear(1, 8, 8, 1.0)])
    (path,) = tmp_path.glob("*/*/1.json")
    path.write_text(spoil(path.read_text()))
    with pytest.raises(BadInput, match=rf"(?s)1\.json.*{told}.*profile=none"):
        location.find(str(tmp_path), H100)
