"""Each cell of a row is read, known not to matter, or refused by name."""

import csv

import pytest
from estimate_specs import spec_of

from runner.cli.verbs.predict import main
from runner.core.errors import BadInput
from runner.core.result import Result
from runner.core.spec import KNOBS
from runner.estimate.predict import predict
from runner.tables.columns import COLUMNS, result_row
from runner.tables.csv_files import write_table
from runner.tables.headers import header
from runner.tables.measurements import measurements
from runner.tables.predict import predict_rows
from runner.tables.runs import read_runs, run_of

MODEL = {"gpu": "a100-80gb", "layers": "24", "hidden": "2048", "heads": "16", "vocab": "32000"}
TRAINING = MODEL | {"gpus": "16", "tp": "2", "seq_len": "2048", "global_batch": "64", "micro_batch": "2"}
GENERATION = MODEL | {"batch": "4", "input_len": "256", "output_len": "32"}


def without(row, *names):
    return {name: cell for name, cell in row.items() if name not in names}


def answer(row):
    return predict_rows([row])[0]


def test_every_knob_of_a_single_run_is_a_column_under_each_of_its_names():
    knobs = [knob for knob in KNOBS.values() if knob.needs != "graph"]
    assert {knob.name for knob in knobs} <= COLUMNS.keys()
    for knob in knobs:
        assert {header(name).name for name in (knob.name, knob.key, *knob.columns)} == {knob.name}


def test_the_usual_names_give_the_same_answer():
    usual = {"GPU type": "a100-80gb", "num_layers": "24", "hidden_size": "2048", "num_attention_heads": "16"}
    usual |= {"vocab_size": "32000", "num_gpus": "16", "--tensor-model-parallel-size": "2", "seq_length": "2k"}
    assert answer(usual | {"global_batch_size": "64", "mbs": "2"}) == answer(TRAINING)


def test_nodes_accumulation_and_checkpointing_give_the_keys_that_follow_from_them():
    implying = {"num_nodes": "2", "gradient_accumulation_steps": "4", "gradient_checkpointing": "True"}
    spec = run_of(without(TRAINING, "gpus", "global_batch") | implying).spec
    assert (spec.gpus, spec.global_batch, spec.recompute) == (16, 8 * 2 * 4, "full")
    assert run_of(without(TRAINING, "micro_batch") | implying).spec.micro_batch == 2


@pytest.mark.parametrize(
    ("row", "named"),
    [
        (TRAINING | {"peft": "dora"}, "peft=dora"),
        (TRAINING | {"lora_rank": "8"}, "lora_rank=8 belongs to peft"),
        (TRAINING | {"freeze_vision": "true"}, "freeze_vision=true"),
        (TRAINING | {"first_stage_layers": "1"}, "first_stage_layers=1"),
        (TRAINING | {"optimizer_name": "muon"}, "optimizer_name=muon"),
        (TRAINING | {"loss_parallel": "yes"}, "loss_parallel=yes"),
        (TRAINING | {"gpu_tflops": "150"}, "gpu_tflops=150"),
        (TRAINING | {"nvlink": "false"}, "nvlink=false"),
        (TRAINING | {"optimizer": "lion"}, "optimizer=lion"),
        (TRAINING | {"precision": "fp4"}, "precision=fp4"),
        (TRAINING | {"top_k": "2"}, "top_k=2 needs experts"),
        (TRAINING | {"memory_kind": "smi"}, "memory_kind=smi"),
        (without(TRAINING, "global_batch") | {"global_bach": "64"}, "Did you mean global_batch?"),
        (without(TRAINING, "global_batch") | {"batch_size": "64"}, "batch_size=64 could be global_batch or micro"),
        (TRAINING | {"tp_size": "4"}, "tp=2 and tp_size=4 disagree"),
        (TRAINING | {"gradient_accumulation_steps": "3"}, "global_batch=64 is not gradient_accumulation_steps=3"),
        (TRAINING | {"nodes": "4"}, "nodes=4 does not go with gpus=16"),
        (TRAINING | {"gradient_checkpointing": "true", "recompute": "none"}, "disagree"),
        (TRAINING | {"framework": "megatron-deepspeed", "pp": "2", "zero": "2"}, "cannot run zero=2"),
        (GENERATION | {"zero": "3"}, "zero=3 means nothing to workload=generate"),
        (GENERATION | {"workload": "generate", "rate": "2"}, "rate=2 means nothing"),
        (without(GENERATION, "batch") | {"workload": "serve"}, "rate or concurrency"),
    ],
)
def test_a_row_of_a_job_that_we_cannot_express_gets_the_reason_and_no_figure(row, named):
    cells = answer(row)
    assert named in cells.pop("prediction_reason")
    assert set(cells.values()) == {None}


@pytest.mark.parametrize(
    "cells",
    [
        {"peft": "none", "lora_rank": "0", "param_offload": "false", "shard_group": "N/A", "optimizer": "AdamW"},
        {"Run name": "lora-7", "job_id": "18", "date": "2026-01-02", "# rack": "r7", "note_cooling": "water"},
        {"mfu": "0.4", "tokens/s/gpu": "3100", "train_loss": "2.1", "learning_rate": "3e-4", "seed": "1"},
        {"tp_size": "2", "ds_sequence_parallel_size": ""},
    ],
    ids=["off", "labels", "results", "agreeing"],
)
def test_what_is_off_or_does_not_matter_changes_nothing(cells):
    assert answer(TRAINING | cells) == answer(TRAINING)
    assert answer(TRAINING)["predicted_step_time_s"] > 0


def test_a_reason_shows_no_secret():
    reason = answer(TRAINING | {"hf_token": "q8Zr2LmX0pW4vT6yB1nC"})["prediction_reason"]
    assert ("hf_token" in reason, "q8Zr2" in reason) == (True, False)


def test_a_usual_choice_is_not_assumed_of_a_framework_that_lacks_it():
    specs = [run_of(TRAINING | {"framework": name}).spec for name in ("nemo", "deepspeed")]
    assert [spec.sequence_parallel for spec in specs] == [True, False]


def test_a_row_has_the_defaults_of_a_command():
    spec = run_of(MODEL | {"seq_len": "512", "experts": "8", "top_k": "2", "ep": "4"}).spec
    assert (spec.dp, spec.gpus, spec.global_batch) == (4, 4, 4)


def test_a_served_row_is_predicted_as_a_served_load():
    load = {"workload": "serve", "concurrency": 48, "requests": 480, "input_len": 900, "output_len": 200}
    spec = spec_of("llama3-8b", **load)
    row = result_row(Result(status="estimated", spec=spec.model_dump(mode="json"), predicted=(served := predict(spec))))
    cells = answer({name: str(cell) for name, cell in without(row, "workload").items() if cell is not None})
    for name in ("latency_s", "ttft_s", "tpot_s", "tokens_per_s"):
        assert cells[f"predicted_{name}"] == pytest.approx(served[name])


@pytest.mark.parametrize(
    ("column", "cell", "value"),
    [
        ("step_time_s", "1.75 s", 1.75),
        ("step_time_s", "450ms", 0.45),
        ("step_time_s", "1m30s", 90),
        ("Step time (ms)", "450", 0.45),
        ("step_time_s [ms]", "450", 0.45),
        ("iteration_time_ms", "2 s", 2),
        ("step time", "3 min", 180),
        ("peak_memory_gib", "61 GiB", 61),
        ("peak_memory_mib", "62464", 61),
        ("peak_memory_bytes", str(3 * 2**30), 3),
    ],
)
def test_units_are_read_from_cells_and_headers(column, cell, value):
    assert list(measurements({column: cell}).values.values()) == [pytest.approx(value)]


@pytest.mark.parametrize(
    ("cells", "cause"),
    [
        ({"step_time_s": "2 GiB"}, "should be seconds"),
        ({"step_time_s": "-1"}, "above zero"),
        ({"step_time": "2"}, "neither it nor its header has a unit"),
        ({"peak_memory_gib": "61 GB"}, "61 GiB or 56.81 GiB"),
        ({"step_time_s": "2", "step_time_ms": "3000"}, "disagrees with step_time_s=2"),
    ],
)
def test_a_measurement_that_cannot_be_read_is_named(cells, cause):
    assert not measurements(cells).values
    assert cause in answer(TRAINING | cells)["prediction_reason"]


def test_a_decimal_comma_is_read_before_a_unit(tmp_path):
    (path := tmp_path / "runs.csv").write_text(
        f"{';'.join(TRAINING)};Step time\n{';'.join(TRAINING.values())};1,75 s\n"
    )
    assert run_of(read_runs(path).rows[0]).measured == {"step_time_s": 1.75}


def test_predict_says_what_it_ignored_and_assumed_and_takes_the_users_word(tmp_path, capsys):
    write_table(path := tmp_path / "runs.csv", [TRAINING | {"name": "a", "Rack No": "7", "galore": "none"}])
    argv = [str(path), "--out", str(out := tmp_path / "out.csv")]
    main(argv)
    assert "Rack No=7" in capsys.readouterr().out
    main([*argv, "--ignore", "rack no"])
    text = capsys.readouterr().out
    assert "Predicted 1 of 1" in text
    assert "Ignored columns: name, Rack No\n" in text
    assert "where they are off: galore\n" in text
    assert "Assumed in 1 run: precision=bf16 sequence_parallel=true zero=1 recompute=none" in text
    (row,) = csv.DictReader(out.read_text().splitlines())
    assert (row["Rack No"], "zero=1" in row["prediction_assumed"]) == ("7", True)
    with pytest.raises(BadInput, match="no table has such a column"):
        main([*argv, "--ignore", "shelf"])


def test_a_scripts_own_metrics_are_no_settings_in_its_table(tmp_path):
    spec = spec_of("llama3-8b", tp=2)
    metrics = {"step_time_s": 1.0, "acceptance_rate": 0.7, "tp": 9.0}
    result = Result(status="ok", spec=spec.model_dump(mode="json"), predicted=predict(spec), metrics=metrics)
    write_table(path := tmp_path / "runs.csv", [result_row(result), result_row(result) | {"galore": "true"}])
    main([str(path), "--out", str(path)])
    plain, adapted = csv.DictReader(path.read_text().splitlines())
    assert float(plain["predicted_step_time_s"]) == pytest.approx(result.predicted["step_time_s"])
    assert adapted["predicted_step_time_s"] == adapted["predicted_tokens_per_s"] == ""


def test_a_server_that_shared_its_experts_is_not_predicted_as_replicas():
    row = GENERATION | {"experts": "256", "top_k": "8", "gpus": "8", "dp": "8", "batch": "8"}
    assert not answer(row)["predicted_fits"] and answer(row | {"ep": "1"})["would_prune"]
    measured = answer(row | {"latency_s": "1.5"})
    assert measured["predicted_fits"]
    assert "dp_attention=true" in measured["prediction_assumed"]
    assert measured["predicted_latency_s"] == answer(row | {"enable_dp_attention": "true"})["predicted_latency_s"]
    assert not answer(row | {"latency_s": "1.5", "dp_attention": "false"})["predicted_fits"]
    assert answer(row | {"latency_s": "1.5", "ep": "8"})["predicted_fits"]


def test_a_row_gets_the_same_answer_beside_any_other_model():
    for layers in range(8, 40):  # models are stacked in the order of their addresses
        gpt = TRAINING | {"layers": str(layers), "gated_mlp": "false", "framework": "megatron-deepspeed"}
        mixture = TRAINING | {"layers": str(layers), "experts": "8", "top_k": "2"}
        rows = [gpt, mixture][:: (-1) ** layers]
        together = [cells["predicted_step_time_s"] for cells in predict_rows(rows)]
        assert together == pytest.approx([answer(row)["predicted_step_time_s"] for row in rows])
