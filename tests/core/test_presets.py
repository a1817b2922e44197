import pytest

from runner import api
from runner.cli.app import hydra_app
from runner.cli.compose import Composer
from runner.core.errors import BadInput
from runner.core.hardware import Hardware
from runner.core.model import Model
from runner.core.paths import CONF_VARIABLE
from runner.core.presets import read_preset

RECORDS = {"arch": Model, "hardware": Hardware}
FILES = {
    "arch/deeper": "{defaults: [llama3-8b, _self_], name: deeper, layers: 48}",
    "arch/self_first": "{defaults: [_self_, llama3-8b], layers: 48, window: 4k}",
    "arch/no_self": "{defaults: [deeper.yaml], name: 1.10, context: 8k}",
    "arch/tower": "defaults: [qwen2vl-7b, _self_]\nvision: {layers: 2}",
    "arch/two": "defaults: [qwen2vl-7b, parts/narrow@_here_, /arch/parts/short@_here_]",
    "arch/parts/narrow": "ffn_hidden: 1024",
    "arch/parts/short": "layers: 010",
    "arch/whole": "\ufeff\r\n# @package _global_\r\narch: {name: whole, layers: 3}",
    "arch/llama": "name: mine",
    "hardware/ours": "{defaults: [h100-80gb], name: ours, peak_tflops: {bf16: 900}, driver_names: [ours]}",
}


@pytest.fixture
def write(tmp_path, monkeypatch):
    monkeypatch.setenv(CONF_VARIABLE, str(tmp_path))

    def write(files):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / f"{name}.yaml").write_text(text, encoding="utf-8")

    return write


def test_a_preset_is_what_hydra_composes(write):
    write(FILES)
    names = [name for name in FILES if name.count("/") == 1] + ["arch/deepseek-v3", "arch/hf", "hardware/gb200"]
    with hydra_app() as app:
        for group, name in (name.split("/") for name in names):
            composed = Composer(app.config_loader).request([f"{group}={name}"]).values[group]
            assert read_preset(group, name, RECORDS[group]) == composed, name


def test_what_a_caller_changes_does_not_reach_the_next():
    read_preset("arch", "qwen2vl")["vision"]["layers"] = 99
    assert read_preset("arch", "qwen2vl")["vision"]["layers"] != 99


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("defaults: [ours]", "builds on ours"),
        ("defaults: [absent]", "builds on absent"),
        ("defaults: [/arch/llama]", "under another key"),
        ("defaults: [{override /engine: vllm}]", "must list other arch presets"),
        ("# @package _global_\ntp: 2", "also sets tp"),
        ("# @package engine\nlr: 2", "sets no key of arch"),
        ("layers: ${tp}", "Write the value"),
        ("- 1", "keys and values"),
    ],
)
def test_what_only_a_whole_config_could_mean_is_refused(write, text, message):
    write({"arch/ours": text})
    with pytest.raises(BadInput, match=message):
        read_preset("arch", "ours", Model)


def test_a_role_takes_a_preset_that_builds_on_another(write):
    write(FILES)
    job = {"workload": "rlhf", "arch": "llama3-8b", "hardware": "h100-80gb", "gpus": 64, "tp": 8}
    by_file = api.estimate("roles.critic=deeper", **job)
    assert by_file["step_time_s"] == api.estimate("roles.critic.layers=48", **job)["step_time_s"]
    assert by_file["step_time_s"] > api.estimate(**job)["step_time_s"]
