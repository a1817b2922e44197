from runner.cli.compose import one_request
from runner.estimate.setting import Setting
from runner.resolve.freeze import Cluster
from runner.resolve.spec import resolve
from runner.tuning.space import TuningSpace, new_tuning

OFFLOAD = "engine.optimizer_offload"


def first_candidate(line):
    """Its layout, and the spec that the overrides of its run ask for."""
    request, _ = one_request([*line.split(), "hardware=h100-80gb"], "tune")
    cluster = Cluster.of([request])
    space = TuningSpace.of(new_tuning(request, cluster), cluster)
    layout = {key: column[0].item() for key, column in space.candidates(Setting.of(space.spec)).items()}
    run = space.request(layout, None)
    again, _ = one_request(run.overrides)
    for asked in (run, again):
        spec = resolve(cluster.values(asked, "cuda"), asked.explicit_keys)
        assert space.layout_of(spec.model_dump(mode="json"), layout) == layout
    return layout


def test_runs_offload_only_where_memory_is_short():
    assert first_candidate("engine=megatron arch=llama3-70b gpus=8 seq_len=4096")[OFFLOAD] is True
    assert first_candidate("engine=megatron arch=llama3-8b gpus=8")[OFFLOAD] is False


def test_a_typed_key_still_wins_over_a_named_layout_in_the_command_of_a_run():
    assert first_candidate("engine=autosp arch=llama3.2-1b gpus=8 parallelism=fsdp zero=0")["zero"] == 0


def test_a_served_load_is_tuned_over_its_concurrency():
    layout = first_candidate("engine=vllm workload=serve arch=llama3-8b gpus=1 max_tpot_s=0.03")
    assert layout["concurrency"] > 1 and "batch" not in layout
