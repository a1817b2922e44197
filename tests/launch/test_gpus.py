"""Which GPUs a run gets. The machine's inventory is made up; the launcher and its processes are real."""

from pathlib import Path

import pytest
from commands import TRIAL_PLUGIN

from runner.core.plugins import _all_entry_points, plugin_config_folders, registered
from runner.core.sweep import load_results
from runner.engines.worker_protocol import read_events
from runner.launch import cores, machine
from runner.launch.gpu_pool import lease
from runner.launch.local import Local

GPUS = [machine.Gpu(f"GPU-{name}", f"GPU-{name}", "NVIDIA H100 80GB HBM3", 79.6) for name in ("aa1", "ab2")]


@pytest.mark.parametrize(
    ("visible", "chosen"),
    [(None, [0, 1]), ("", []), ("1,0", [1, 0]), ("0,7,1", [0]), ("-1", []), ("GPU-ab", [1]), ("GPU-a", [])],
)
def test_visible_devices_follow_cudas_rule(visible, chosen):
    assert machine.select(GPUS, visible) == [GPUS[index] for index in chosen]


@pytest.fixture
def two_sockets(tmp_path, monkeypatch):
    """16 cores a socket, with two threads each, numbered as Linux does: cpu0 and cpu32 are one core."""
    for cpu in range(64):
        (topology := tmp_path / f"cpu{cpu}" / "topology").mkdir(parents=True)
        (topology / "thread_siblings_list").write_text(f"{cpu % 32},{cpu % 32 + 32}\n")
    monkeypatch.setattr(cores, "CPUS", tmp_path)
    sockets = [machine.cpu_list("0-15,32-47\n"), machine.cpu_list("16-31,48-63\n")]
    return [machine.Gpu(str(index), str(index), "H100", 80, sockets[1 - index // 4]) for index in range(8)]


def test_each_gpu_gets_whole_cores_of_its_own_socket(two_sockets):
    shares = cores.core_shares(two_sockets, range(64))
    assert sorted(shares["0"]) == [16, 17, 18, 19, 48, 49, 50, 51]
    assert sorted(shares["4"]) == [0, 1, 2, 3, 32, 33, 34, 35]
    assert sorted(cpu for share in shares.values() for cpu in share) == list(range(64))


def test_shares_are_equal_and_split_no_core_where_the_cores_do_not_divide(two_sockets):
    shares = cores.core_shares(two_sockets[1:5], range(64))  # three GPUs on one socket, and one on the other
    assert {len(share) for share in shares.values()} == {10}
    assert all({cpu ^ 32 for cpu in share} == set(share) for share in shares.values())


def test_gpus_with_no_usable_core_near_them_get_no_share(two_sockets):
    assert not any(cores.core_shares(two_sockets, sorted(two_sockets[0].near_cpus)).values())


def test_nvml_tells_which_cpus_are_near(monkeypatch):
    import pynvml

    answers = {"Init": None, "DeviceGetCount": 1, "DeviceGetHandleByIndex": 0, "DeviceGetUUID": "GPU-a"}
    answers |= {"DeviceGetName": "H100", "DeviceGetMemoryInfo": pynvml.c_nvmlMemory_t(total=2**30)}
    for name, answer in (answers | {"DeviceGetCpuAffinity": [0b110 | 1 << 63, 1]}).items():
        monkeypatch.setattr(pynvml, f"nvml{name}", lambda *_, answer=answer: answer)
    monkeypatch.setattr(Path, "exists", lambda _: True)
    assert machine._nvidia()[0].near_cpus == {1, 2, 63, 64}


@pytest.fixture(autouse=True)
def own_locks(tmp_path, monkeypatch):
    monkeypatch.setattr("runner.launch.gpu_pool.LOCKS", tmp_path)


def test_a_gpu_is_leased_to_one_run_at_a_time_and_idle_ones_go_first():
    first = lease(GPUS, 1, busy={"GPU-aa1"})
    assert first.gpus == [GPUS[1]]
    assert lease(GPUS, 2) is None
    first.release()
    both = lease(GPUS, 2)
    assert both.gpus == GPUS
    both.release()


@pytest.fixture
def with_gpus(in_process, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", TRIAL_PLUGIN["PYTHONPATH"])
    monkeypatch.syspath_prepend(TRIAL_PLUGIN["PYTHONPATH"])
    monkeypatch.setattr(machine, "visible_gpus", lambda: GPUS)
    monkeypatch.setattr(machine, "busy_gpus", set)
    usable = machine.usable_cores()[:1] * 8
    monkeypatch.setattr(machine, "usable_cores", lambda: usable)
    monkeypatch.setattr(Local, "gpus", lambda *_: len(GPUS))

    def run(*words):
        for cache in (_all_entry_points, registered, plugin_config_folders):
            cache.cache_clear()
        in_process("-m", "engine=trial", "iters=3", "out=out", *words)
        return load_results(Path("out"))[0]

    yield run
    for cache in (_all_entry_points, registered, plugin_config_folders):
        cache.cache_clear()


def overlap(results):
    first, second = ([event["at"] for event in read_events(folder)[0]] for folder in results)
    return first[0] < second[-1] and second[0] < first[-1]


@pytest.mark.engine
def test_single_gpu_runs_go_side_by_side_on_gpus_of_their_own(with_gpus):
    results = with_gpus("seed=1,2", "engine.step_s=0.5")
    assert [one.ranks[0]["sees"]["CUDA_VISIBLE_DEVICES"] for one in results.values()] == ["GPU-aa1", "GPU-ab2"]
    assert {one.spec["hardware"]["name"] for one in results.values()} == {"h100-80gb"}
    assert overlap(results)


@pytest.mark.engine
def test_a_run_that_communicates_has_the_machine_to_itself(with_gpus):
    assert not overlap(with_gpus("dp=1,2", "engine.step_s=0.1"))


@pytest.mark.engine
def test_one_point_that_lacks_gpus_moves_a_sweep_of_small_presets_to_the_cpu(with_gpus):
    assert [one.spec["device"] for one in with_gpus("dp=1,4").values()] == ["cpu", "cpu"]


@pytest.mark.engine
def test_a_sweep_with_a_large_model_stays_on_the_gpus(with_gpus):
    results = with_gpus("arch=llama,llama3.2-1b", "dp=1,4").values()
    assert [(one.status, one.spec.get("device")) for one in results] == [("ok", "cuda"), ("invalid", None)] * 2
