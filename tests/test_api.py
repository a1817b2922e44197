import pytest
from made_up_profiles import keep, llama_8b_linears

from runner import api

SETTING = {"arch": "llama3-8b", "hardware": "h100-80gb", "gpus": 8}


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_an_estimate_equals_the_commands_and_writes_nothing(tmp_path):
    predicted = api.estimate("engine.flash_attention=false", tp=2, sequence_parallel=True, **SETTING)
    assert not list(tmp_path.iterdir())
    ran = api.run("engine.flash_attention=false", engine="estimator", tp=2, sequence_parallel=True, **SETTING)
    assert (ran.status, ran.predicted) == ("estimated", predicted)


@pytest.mark.parametrize("call", [api.estimate, api.run])
def test_bad_input_raises_with_the_commands_message(call):
    with pytest.raises(api.BadInput, match=r"^gpus=8 is not a multiple of tp=3"):
        call(engine="estimator", tp=3, **SETTING)


def test_a_sweep_is_a_frame_that_loads_again():
    frame = api.sweep(engine="estimator", tp=[1, 2, 3], env={"A": "1,2"}, out="a b", **SETTING)
    assert list(frame["status"]) == ["estimated", "estimated", "invalid"]
    assert frame.equals(api.load("a b"))


def test_a_plans_best_row_is_what_estimate_says_of_it():
    best = api.plan(global_batch=64, zero=1, recompute="none", sequence_parallel=False, **SETTING).iloc[0]
    keys = ["tp", "pp", "vpp", "last_stage_layers", "cp", "sp", "micro_batch"]
    layout = best.reindex(keys).dropna().to_dict()
    software = f"engine.framework={best['framework']}"
    predicted = api.estimate(software, global_batch=64, zero=1, recompute="none", **layout, **SETTING)
    assert predicted["step_time_s"] == pytest.approx(best["predicted_step_time_s"])


def test_it_works_inside_a_hydra_app_and_sees_edited_files(tmp_path, monkeypatch):
    import hydra

    (tmp_path / "hardware").mkdir()
    monkeypatch.setenv("MESHRUNNER_CONF", str(tmp_path))
    fits = []
    with hydra.initialize_config_dir(str(tmp_path), version_base=None):
        for memory_gib in (10, 1000):
            own = f"defaults: [h100-80gb, _self_]\nname: ours\nmemory_gib: {memory_gib}\n"
            (tmp_path / "hardware" / "ours.yaml").write_text(own)
            fits.append(api.estimate(arch="llama3-8b", hardware="ours")["fits"])
        assert hydra.compose(overrides=["+a=1"]) == {"a": 1}
    assert fits == [False, True]


def test_it_sees_an_edited_config_of_a_model(tmp_path):
    for layers in (2, 16):
        (tmp_path / "config.json").write_text(f'{{"model_type": "llama", "num_hidden_layers": {layers}}}')
        assert api.spec("arch.source=.", arch="hf", engine="estimator", hardware="h100-80gb").arch.layers == layers


def test_an_edit_of_one_peak_keeps_the_others_of_a_detected_device():
    detected = api.spec(arch="qwen2vl", device="cpu").hardware.peak_tflops
    edited = api.spec("hardware.peak_tflops.bf16=5", arch="qwen2vl", device="cpu").hardware.peak_tflops
    assert edited == detected | {"bf16": 5}


def test_an_estimate_uses_timings_that_were_added_since_the_last(tmp_path):
    times_s = []
    for tflops in (600, 100):
        keep(tmp_path, llama_8b_linears(tflops))
        times_s.append(api.estimate(profile=tmp_path, **SETTING)["step_time_s"])
    assert times_s[1] > times_s[0]
