"""Tables of runs, through the `predict` verb."""

import csv
import runpy

import pytest
from commands import SHARED
from estimate_specs import spec_of

from runner import api
from runner.cli.verbs.predict import main
from runner.core.errors import BadInput
from runner.core.hardware import cpu_hardware
from runner.core.result import Result
from runner.estimate.constants import Calibration
from runner.estimate.predict import predict
from runner.tables.columns import result_row, spec_row
from runner.tables.csv_files import write_table

HEADER = "gpu,gpus,tp,layers,hidden,ffn_hidden,heads,kv_heads,vocab,seq_len,global_batch,zero,step_time_s,notes"
ROW = "h100-80gb,16,2,32,4096,14336,32,8,128256,4096,64,1,2.25,first"
SHOUTED = HEADER.upper().replace("_", " ")
CLEAN = f"{HEADER}\n{ROW}\n"


@pytest.fixture
def predicted(tmp_path):
    def run(table, *words):
        path, out = tmp_path / "runs.csv", tmp_path / "out.csv"
        if isinstance(table, list):
            write_table(path, table)
        else:
            path.write_bytes(table if isinstance(table, bytes) else table.encode())
        assert main([str(path), "--out", str(out), *map(str, words)]) == 0
        with out.open(newline="", encoding="utf-8") as file:
            return list(csv.DictReader(file))

    return run


def row(**changed):
    return dict(zip(HEADER.split(","), ROW.split(","), strict=True)) | changed


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace(",", ";").replace("2.25", "2,25").replace("128256", "128.256"),
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", ", "),
        CLEAN.replace("128256", '"128,256"').replace("14336", "14 336"),
        f"Runs of May, by team\n\n{SHOUTED},,\n\n{ROW},,\n,,,\n{SHOUTED},,\n",
    ],
    ids=["bom", "continental", "tabs", "spaces", "thousands", "untidy"],
)
def test_a_table_as_people_save_it_gives_what_a_clean_one_does(predicted, text):
    assert predicted(text) == predicted(CLEAN)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "has no header"),
        (HEADER, "has a header and no runs"),
        (f"{HEADER},TP\n{ROW},4", "two columns named tp"),
        (f"{HEADER}\n{ROW},more", "line 2: 15 cells under 14 columns"),
        (f"{HEADER}\n{ROW.replace('first', chr(34) + 'open')}\n{ROW}", "Check its quotes"),
        (CLEAN.replace(",", ";").replace("2.25", "2,250"), "line 2: 2,250 may have decimals or thousands"),
        (CLEAN.replace("2.25", '"2,250"'), "line 2: 2,250 may have decimals or thousands"),
        (CLEAN.replace("2.25", '"2,250 s"'), "line 2: 2,250 s may have decimals or thousands"),
        (CLEAN.encode("utf-16"), "is not UTF-8"),
    ],
)
def test_a_table_that_cannot_be_read_is_refused_with_the_cause(predicted, text, message):
    with pytest.raises(BadInput, match=message):
        predicted(text)


def test_other_columns_are_kept_in_their_order_and_a_formula_stays_text(predicted):
    (found,) = predicted(f"Ticket,{HEADER},delta\n=1+1,{ROW},-3\n")
    assert list(found)[:16] == ["Ticket", *HEADER.split(","), "delta"]
    assert (found["Ticket"], found["delta"], found["notes"]) == ("'=1+1", "-3", "first")


@pytest.mark.parametrize("cell", ["16,32,64", "32 64", "512 1024"])
def test_several_numbers_in_a_cell_are_not_read_as_one(predicted, cell):
    (found,) = predicted([row(global_batch=cell)])
    assert found["prediction_reason"].startswith(f"global_batch={cell} is not valid")


def test_a_dash_for_an_empty_cell_can_be_read_again(predicted):
    (first,) = predicted([row(recompute="-")])
    assert first["predicted_step_time_s"] and predicted([first]) == [first]


@pytest.mark.parametrize("written", [3, 3.0])
def test_a_row_keeps_the_seed_that_sampled_its_dataset(predicted, tmp_path, written):
    rows = (f'{{"input_ids": {[10 ** (number % 7)] * (number % 101 + 2)}}}\n' for number in range(5000))
    (path := tmp_path / "ids.jsonl").write_text("".join(rows))
    spec = api.spec(engine="estimator", arch="llama3-8b", hardware="h100-80gb", dataset=path, seed=3)
    cells = spec_row(spec.model_dump(mode="json"))
    assert cells["seed"] == 3
    (found,) = predicted([cells | {"seed": written}])
    assert float(found["predicted_step_time_s"]) == pytest.approx(predict(spec)["step_time_s"])


def test_a_row_that_cannot_be_answered_gets_a_reason_and_the_others_go_on(predicted, capsys):
    faults = [{"gpu": "tpu"}, {"tp": "3"}, {"hidden": "wide"}, {"vocab": ""}, {"gpus": "inf"}, {"kv_heads": "5"}]
    *bad, good = predicted([*(row(**fault) for fault in faults), row()])
    for found, fault in zip(bad, faults, strict=True):
        assert next(iter(fault)) in found["prediction_reason"]
        assert found["predicted_step_time_s"] == found["would_prune"] == ""
    assert good["predicted_step_time_s"]
    assert "Predicted 1 of 7 rows" in capsys.readouterr().out


def test_labels_and_measurements_are_no_inputs(predicted):
    labels = {"source": "x", "sweep": "y", "model": "deepseek-v3", "notes": "=1", "status": "oom"}
    plain, labelled = predicted([row(step_time_s=""), row(step_time_s="fast", peak_memory_gib="3", **labels)])
    assert all(plain[key] == labelled[key] for key in plain if key.startswith(("predicted", "would")))
    assert "step_time_s=fast" in labelled["prediction_reason"]


def test_memory_is_predicted_in_the_kind_that_was_measured(predicted):
    rows = predicted([row(memory_kind=kind) for kind in ("", "allocated", "reserved", "device")])
    unsaid, allocated, reserved, device = (float(found["predicted_peak_memory_gib"]) for found in rows)
    assert unsaid == allocated < reserved < device


def test_an_unknown_setting_widens_the_interval_and_prunes_nothing_that_it_could_save(predicted):
    said, unsaid = predicted([row(seq_len="49152", recompute=choice) for choice in ("none", "")])
    assert (said["would_prune"], unsaid["would_prune"]) == ("true", "false")
    said, unsaid = predicted([row(recompute=choice) for choice in ("none", "")])
    assert said["predicted_step_time_s"] == unsaid["predicted_step_time_s"]
    assert float(said["predicted_step_time_s_high"]) < float(unsaid["predicted_step_time_s_high"])


def test_the_error_is_printed_where_there_are_measurements(predicted, capsys):
    seconds = float(predicted(CLEAN)[0]["predicted_step_time_s"])
    predicted([row(step_time_s=seconds / 2)])
    assert capsys.readouterr().out.splitlines()[-1].split() == ["step_time_s", "1", "100.0%", "100.0%", "+100.0%", "0%"]


def test_a_calibration_applies_to_its_own_hardware_only(predicted, tmp_path):
    Calibration(hardware=("h100-80gb",), constants={"matmul_efficiency": 0.4}).write(tmp_path / "slow.json")
    rows = [row(), row(gpu="h200")]
    before, after = predicted(rows), predicted(rows, "--calibration", tmp_path / "slow.json")
    assert float(after[0]["predicted_step_time_s"]) > 1.5 * float(before[0]["predicted_step_time_s"])
    assert after[1]["predicted_step_time_s"] == before[1]["predicted_step_time_s"]
    assert "calibration is for h100-80gb" in after[1]["prediction_reason"]


def test_a_table_of_results_gives_back_their_predictions(predicted, tmp_path):
    Calibration(constants={"link_speed": 0.3}).write(calibration := tmp_path / "Ours.json")
    specs = [
        spec_of("qwen2.5vl-7b", engine={"name": "autosp", "loss_tile": 64}, sp=4, visual_tokens=2000, images=3, zero=3),
        spec_of("qwen2vl-7b", engine={"name": "autosp"}, sp=4, visual_tokens=2000, zero=3),
        spec_of("internvl3-8b", workload="forward", tp=2, calibration=str(calibration)),
        spec_of("deepseek-v3", "gb200", gpus=512, pp=8, ep=64, precision="fp8", engine={"optimizer_offload": True}),
        spec_of("gpt3-6.7b", "l40s", tp=2, changed={"name": "Our-H100", "link_gb_s": 9.0, "power_w": None}),
        spec_of("gemma2-9b", workload="generate", input_len=9000, engine={"eager": True, "kv_precision": "fp8"}),
        spec_of("llama3-8b", workload="rlhf", algorithm="grpo", gpus=8),
        spec_of("llama", sp=2, precision="fp32").model_copy(update={"hardware": cpu_hardware(4, 16.0)}),
    ]
    results = [Result(status="estimated", spec=spec.model_dump(mode="json"), predicted=predict(spec)) for spec in specs]
    rows = [result_row(result) for result in results]
    for written, found in zip(rows, predicted(rows), strict=True):
        expected = {key: value for key, value in written.items() if key.startswith("predicted") and "fits" not in key}
        assert found["prediction_reason"] == ""
        assert {key: float(found[key]) for key in expected} == pytest.approx(expected)


def test_a_sweep_of_estimates_round_trips_through_the_command_line(meshrunner):
    swept = meshrunner("-m", "engine=estimator", "arch=mixtral-8x7b", "hardware=h200", "gpus=16", "ep=1,8", "pp=1,2")
    assert swept.statuses == ["estimated"] * 4
    assert meshrunner("predict", swept.out / "results.csv", "--out", swept.out / "again.csv").code == 0
    with (swept.out / "again.csv").open(newline="", encoding="utf-8") as file:
        again = [float(found["predicted_step_time_s"]) for found in csv.DictReader(file)]
    assert again == pytest.approx([result["predicted"]["step_time_s"] for result in swept.results])


@pytest.mark.skipif(not SHARED.is_dir(), reason="the published runs are not here")
@pytest.mark.parametrize(
    ("table", "most"),
    [
        ("training", {"time": 0.07, "memory": 0.055, "regret": 0.06, "wrong_prune": 0.01, "oom_missed": 0.2}),
        ("inference", {"time": 0.105}),
    ],
)
def test_the_shipped_constants_predict_the_published_runs(predicted, table, most):
    score = runpy.run_path(str(SHARED / "score.py"))["score"]
    found = score(predicted((SHARED / "measured" / f"{table}.csv").read_bytes()))["mean"]
    if "oom_missed" in most:
        found["oom_missed"] = 1 - found["oom_pruned"]
    assert {name: found[name] for name, limit in most.items() if found[name] > limit} == {}
    assert found["answered"] == 1
    assert 0.85 <= found["in_interval"] <= 0.95


@pytest.mark.skipif(not SHARED.is_dir(), reason="the published runs are not here")
@pytest.mark.parametrize("table", ["fine-tuning", "long-context", "recipes", "serving"])
def test_every_published_run_is_answered(predicted, table):
    header, *lines = (SHARED / "measured" / f"{table}.csv").read_bytes().splitlines(keepends=True)
    rows = predicted(b"".join([header, *lines[:: 15 if table == "serving" else 1]]))  # each load is a simulation
    assert all(cells["would_prune"] for cells in rows)


def test_a_table_of_ones_own_hardware_needs_no_yaml_file(meshrunner, predicted, tmp_path):
    (own := tmp_path / "conf" / "hardware").mkdir(parents=True)
    (own / "ours.yaml").write_text("{defaults: [h100-80gb, _self_], name: ours, link_gb_s: 50}")
    words = ["engine=estimator", "arch=llama3-8b", "hardware=ours", "tp=2,4"]
    text = (meshrunner("-m", "--config-dir", own.parent, *words).out / "results.csv").read_text()
    expected = [float(row["predicted_step_time_s"]) for row in csv.DictReader(text.splitlines())]
    assert [float(row["predicted_step_time_s"]) for row in predicted(text)] == pytest.approx(expected)
