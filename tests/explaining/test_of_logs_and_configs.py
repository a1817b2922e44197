import json

import pytest
from megatron_logs import arguments, line

H100 = "hardware=h100-80gb"
JOB = {"world_size": 16, "tensor_model_parallel_size": 2, "pipeline_model_parallel_size": 1, "num_layers": 32}
JOB |= {"hidden_size": 4096, "num_attention_heads": 32, "padded_vocab_size": 32000, "max_position_embeddings": 2048}
JOB |= {"seq_length": 2048, "micro_batch_size": 1, "global_batch_size": 16, "bf16": True, "fp16": False}
JOB |= {"recompute_granularity": None, "use_distributed_optimizer": True, "timing_log_level": 2}
KERNELS = ("overlap_grad_reduce", "overlap_param_gather", "bias_gelu_fusion", "gradient_accumulation_fusion")
CONFIG = {"train_batch_size": 128, "train_micro_batch_size_per_gpu": 1, "gradient_accumulation_steps": 8}
CONFIG |= {"bf16": {"enabled": True}, "fp16": {"enabled": False, "loss_scale": 0}, "gradient_clipping": 1.0}
CONFIG |= {"zero_optimization": {"stage": 3, "offload_optimizer": {"device": "cpu", "pin_memory": True}}}
LLAMA = ("arch=llama3-8b", H100, "seq_len=2048")


def table(timers):
    rows = (f"0:     {name} {'.' * (47 - len(name))}: ({low:.2f}, {high:.2f})" for name, (low, high) in timers.items())
    return "\n".join(["0: (min, max) time across ranks (ms):", *rows])


def by_rank(timers):
    rows = (
        [f"  {name}:", *(f"     rank {rank:2}: {ends[rank == 11]:.2f}" for rank in range(16))]
        for name, ends in timers.items()
    )
    return "\n".join(["times across ranks (ms):", *(row for some in rows for row in some)])


def one_line(timers):
    return "time (ms) | " + " | ".join(f"{name}: {high:.2f}" for name, (_, high) in timers.items())


def log(ms=300, timers=None, printed=table, **changes):
    steps = (f"{line(step, ms)}\n{printed(timers) if timers else ''}" for step in range(1, 6))
    return "\n".join([arguments(**JOB | dict.fromkeys(KERNELS, True) | changes), *steps])


def test_an_untuned_log_is_predicted_slower_and_gets_the_flags_that_its_megatron_lists(explain):
    tuned, untuned = (explain(log(**dict.fromkeys(KERNELS, on)), H100, name="a.log") for on in (True, False))
    assert untuned["predicted"]["step_time_s"] > 1.1 * tuned["predicted"]["step_time_s"]
    added = [flag for change in untuned["changes"] for flag in change["edit"]["add"]]
    assert {"--overlap-grad-reduce", "--overlap-param-gather"} <= set(added)
    assert not {"--sequence-parallel", "--tp-comm-overlap"} & set(added)


@pytest.mark.parametrize("printed", [table, by_rank, one_line])
def test_timers_show_a_slow_data_loader(explain, printed):
    timers = {"forward-compute": (60, 760), "backward-compute": (120, 121), "batch-generator": (1, 700)}
    found = explain(log(1000, timers, printed), H100, name="a.log")
    assert [(cause["kind"], cause["seconds"]) for cause in found["causes"][:1]] == [("data", pytest.approx(0.7))]
    assert "slow_rank" not in [cause["kind"] for cause in found["causes"]]
    assert "The data loader takes 700 ms a step (70%). That explains" in found["text"]
    assert found["changes"][0]["gain"] < 0.3  # no change touches the wait


@pytest.mark.parametrize(("printed", "rank"), [(table, None), (by_rank, 11)])
def test_timers_show_a_slow_rank(explain, printed, rank):
    timers = {"forward-compute": (60, 180), "backward-compute": (120, 360), "batch-generator": (1, 1)}
    first = explain(log(660, timers, printed), H100, name="a.log")["causes"][0]
    assert (first["kind"], first["seconds"], first["rank"]) == ("slow_rank", pytest.approx(0.36), rank)


def test_the_last_stage_of_a_pipeline_is_no_slow_rank(explain):
    timers = {"forward-compute": (100, 130), "backward-compute": (200, 260)}
    found = explain(log(500, timers, pipeline_model_parallel_size=8, padded_vocab_size=64000), H100, name="a.log")
    assert "slow_rank" not in [cause["kind"] for cause in found["causes"]]


def test_a_gap_that_nothing_explains_gets_the_next_step(explain):
    assert "--timing-log-level 2" in explain(log(5000, timing_log_level=0), H100, name="a.log")["text"]


def test_a_log_that_ran_out_of_memory_gets_only_what_needs_less(explain):
    text = f"{arguments(**JOB)}\ntorch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB"
    changes = explain(text, H100, name="a.log")["changes"]
    assert changes
    assert all(change["memory_gib"] < 0 for change in changes)


def test_an_imported_folder_is_explained_as_its_log_is(explain, in_process, tmp_path):
    found = explain(log(1000, {"batch-generator": (1, 700)}), H100, name="a.log")
    in_process("import", "a.log", H100, "out=imported")
    assert in_process("explain", "imported", "out=again")[0] == 0
    again = json.loads((tmp_path / "again" / "explain.json").read_text())
    assert (again["predicted"], again["causes"][0]) == (found["predicted"], found["causes"][0])
    assert "cannot change a run that is over" in in_process("explain", "imported", "tp=4")[1]


def test_a_config_gives_the_gpus_and_gets_edits_of_its_own_settings(explain):
    found = explain(json.dumps(CONFIG), *LLAMA, "recompute=full", name="ds.json")
    spec, edits = found["spec"], [change["edit"] for change in found["changes"]]
    assert (spec["gpus"], spec["zero"], spec["precision"], spec["engine"]["optimizer_offload"]) == (16, 3, "bf16", True)
    assert {"zero_optimization.offload_optimizer.device": "none"} in [edit["config"] for edit in edits]
    assert ["recompute=none"] in [edit["overrides"] for edit in edits]
    batch = next(edit["config"] for edit in edits if "train_micro_batch_size_per_gpu" in edit["config"])
    assert batch["train_micro_batch_size_per_gpu"] * batch["gradient_accumulation_steps"] == 8


def test_an_automatic_batch_follows_from_the_others_and_a_given_one_that_differs_is_named(explain):
    text = json.dumps(CONFIG | {"train_batch_size": "auto"})
    assert explain(text, *LLAMA, "gpus=8", name="ds.json")["spec"]["global_batch"] == 64
    remarks = explain(text, *LLAMA, "gpus=8", "global_batch=32", name="ds.json")["remarks"]
    assert "The batch that you gave takes 4 steps of accumulation, and the config has 8." in remarks


@pytest.mark.parametrize("degree", ["tp=2", "pp=2", "cp=2"])
def test_a_configs_batch_is_shared_among_the_replicas_that_the_degrees_leave(explain, degree):
    text = json.dumps(CONFIG | {"train_batch_size": "auto", "zero_optimization": {"stage": 1}})
    for size in ("gpus=8", "dp=4"):
        spec = explain(text, *LLAMA, size, degree, "engine.framework=deepspeed", name="ds.json")["spec"]
        assert (spec["gpus"], spec["global_batch"]) == (8, 4 * 8)


def test_a_config_that_leaves_its_stage_open_keeps_its_offload(explain):
    text = json.dumps(CONFIG | {"zero_optimization": CONFIG["zero_optimization"] | {"stage": "auto"}})
    engine = explain(text, *LLAMA, "zero=3", name="ds.json")["spec"]["engine"]
    assert (engine["optimizer_offload"], engine["overlap"]) == (True, True)


def test_a_dataset_stands_only_for_the_length_that_a_config_lacks(explain, tmp_path):
    (tmp_path / "data.jsonl").write_text("\n".join(json.dumps({"input_ids": [1] * 100}) for _ in range(256)))
    assert "Give arch= hardware=\n" in explain(json.dumps(CONFIG), "dataset=data.jsonl", name="ds.json")
    assert explain(json.dumps(CONFIG), *LLAMA[:2], "dataset=data.jsonl", name="ds.json")["spec"]["seq_len"] >= 100


def test_what_a_config_leaves_to_its_trainer_is_asked_for(explain):
    text = json.dumps(dict.fromkeys(list(CONFIG)[:3], "auto") | {"bf16": {"enabled": "auto"}})
    assert "Give gpus= global_batch= micro_batch= precision=" in explain(text, *LLAMA, name="ds.json")
    found = explain(text, *LLAMA, "gpus=8", "global_batch=8", "micro_batch=1", "precision=bf16", name="ds.json")
    assert found["spec"]["engine"]["framework"] == "transformers-deepspeed"


@pytest.mark.parametrize(
    ("config", "overrides", "told"),
    [
        (CONFIG, LLAMA[1:], "Give arch="),
        (CONFIG, (*LLAMA, "tp=0"), "tp=0 is not valid"),
        (CONFIG, (*LLAMA, "gpus=many"), "gpus=many is not valid"),
        (CONFIG | {"train_batch_size": "auto"}, (*LLAMA, "gpus=2", "tp=4"), "gpus=2 is not a multiple of tp=4"),
        (
            CONFIG | {"curriculum_learning": {"enabled": True, "min_difficulty": 8}},
            LLAMA,
            "--ignore curriculum_learning",
        ),
        (
            CONFIG | {"zero_optimization": {"stage": 3, "offload_param": {"device": "nvme"}}},
            LLAMA,
            "offload_param.device",
        ),
        (CONFIG | {"fp16": {"enabled": True}}, LLAMA, "both fp16 and bf16"),
        ([], LLAMA, "is not a DeepSpeed config"),
    ],
)
def test_a_config_that_says_too_little_or_too_much_is_refused(explain, config, overrides, told):
    assert told in " ".join(explain(json.dumps(config), *overrides, name="ds.json").split())
