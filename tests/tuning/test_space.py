import pytest

from runner import api
from runner.cli.compose import one_request
from runner.estimate.predict import predict
from runner.estimate.setting import Setting
from runner.resolve.freeze import Cluster
from runner.resolve.spec import resolve
from runner.tuning.acquisition import advise
from runner.tuning.belief import Trial
from runner.tuning.options import TuneOptions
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


MESH = ["engine=megatron", "arch=llama3-8b", "hardware=h100-80gb", "gpus=8", "dp=8", "zero=1", "micro_batch=1"]
MESH += ["global_batch=64", "engine.optimizer_offload=false", "engine.activation_offload=false"]


def short_of_memory(share, *more):
    """With GPUs that hold this share of what the layout without recompute is predicted to need."""
    return [*MESH, *more, f"hardware.memory_gib={predict(api.spec(*MESH, *more))['device_memory_gib'] * share:.2f}"]


@pytest.mark.parametrize(("share", "is_tried"), [(0.99, True), (0.8, True), (0.45, False)])
def test_a_layout_that_is_predicted_too_large_is_tried_for_its_gain_unless_it_is_far_too_large(share, is_tried):
    request, _ = one_request(words := short_of_memory(share, "seq_len=65536"), "tune")
    predicted = predict(api.spec(*words))
    assert not predicted["fits"] and predicted["would_prune"] == (share < 0.9)
    cluster = Cluster.of([request])
    space, trials = TuningSpace.of(new_tuning(request, cluster), cluster), []
    offer = space.candidates(Setting.of(space.spec))
    while len(trials) < 6 and (
        layouts := advise(space.spec, space.base, trials, lambda _: offer, TuneOptions()).layouts
    ):
        rate = predict(api.spec(*space.request(layouts[0], None).overrides))["tokens_per_s"]
        trials.append(Trial(layouts[0], "ok", {"cost": 8 / rate}))
    assert trials and any(trial.layout["recompute"] == "none" for trial in trials) == is_tried


def test_where_all_is_in_doubt_it_tries_what_may_fit_and_says_so(in_process):
    code, text = in_process("tune", *short_of_memory(0.99), "recompute=none", "launcher=slurm", "dry_run=true")
    assert code == 0 and "It may not fit" in text, text
    code, text = in_process("tune", *short_of_memory(0.9), "recompute=none", "launcher=slurm", "dry_run=true")
    assert code == 2 and "is predicted to fit" in text


def test_a_round_is_announced_in_the_words_that_ask_for_it(in_process):
    words = ["engine=megatron", "arch=llama3-8b", "hardware=h100-80gb", "gpus=8", "tp=2", "launcher=slurm"]
    code, text = in_process("tune", *words, "dry_run=true")
    assert code == 0 and "engine.tp_overlap=true, predicted" in " ".join(text.split()), text
