"""A setting of a command or a YAML file is acted on, is known not to matter, or is refused by name."""

import json
from pathlib import Path

import pytest

from runner import api
from runner.cli.compose import one_request
from runner.core.software import ServerArgs, Software
from runner.core.spec import DATASET_KEYS, KNOBS, RunSpec
from runner.core.workloads import WORKLOADS
from runner.engines.base import engines_by_preference, implemented
from runner.resolve.unheeded import NO_PART_IN_A_PREDICTION

JOB = ["engine=estimator", "arch=llama3-8b", "hardware=h100-80gb"]
GLOBAL = "# @package _global_\n"
FILES = {
    "parallelism/built": "{defaults: [fsdp, _self_], dp: 4, arch: {layers: 3}, engine: {loss_tile: 512}}",
    "parallelism/half": "{tp: 2, precision: fp16, workload: forward}",
    "parallelism/stray": "{tpp: 2}",
    "hardware/stray": "{defaults: [h100-80gb], nvlink: 3}",
    "launcher/stray": "{defaults: [local], partition: gpu}",
    "experiment/headless": "tp: 2",
    "experiment/local": GLOBAL + "launcher: {name: local}",
    "experiment/tracked": GLOBAL + "tracking: {name: wandb}",
    "experiment/critic": GLOBAL + "roles: {critic: llama2-7b}",
    "experiment/variables": GLOBAL + "hydra: {job: {env_set: {NCCL_ALGO: Ring}}}",
    "experiment/called": GLOBAL + "hydra: {callbacks: {ours: {_target_: hydra.experimental.callback.Callback}}}",
    "experiment/placed": GLOBAL + "hydra: {run: {dir: 'runs/${arch.name}'}}",
}
REFUSED = {
    "+hydra.job.env_set.A=1": "hydra.job.env_set means nothing to Meshrunner's launcher. Give env.NAME=value.",
    "plan +experiment=variables": "hydra.job.env_set means nothing",
    "-m +experiment=local,variables": "hydra.job.env_set means nothing",
    "hydra.job.chdir=true": "hydra.job.chdir means nothing",
    "+hydra.job.chdri=true": "hydra.job.chdri is not a key. Did you mean chdir?",
    "+experiment=called": "hydra.callbacks means nothing",
    "-m tp=1,2 hydra.sweep.subdir=${tp}": "hydra.sweep.subdir cannot be changed",
    "+hydra.launcher.partition=gpu": "hydra.launcher.partition means nothing",
    "+hydra.sweeper.n_trials=3": "hydra.sweeper.n_trials means nothing",
    "plan hydra/launcher=submitit_slurm": "takes no hydra/launcher",
    "launcher=slurm +experiment=local": "a config file sets launcher.name=local",
    "tracking=none +experiment=tracked": "a config file sets tracking.name=wandb",
    "workload=rlhf roles.critic=llama2-7b roles.critic.layers=2": "roles.critic=llama2-7b and roles.critic.layers",
    "workload=rlhf roles.critic.layers=2 roles.critic=llama2-7b": "as in roles.critic.name=llama2-7b",
    "workload=rlhf +experiment=critic roles.critic.layers=2": "cannot both hold",
    "env.NCCL_P2P_DISABLE=1": "does not know what env.NCCL_P2P_DISABLE=1 does",
    "parallelism=stray": "tpp is not a key",
    "hardware=stray": "hardware.nvlink is not a key",
    "launcher=stray": "launcher.partition is not a key",
    "+experiment=headless": "experiment is not a key",
    "+arch@teacher=llama": "teacher is not a key",
    "tp@engine=2": "tp",
    "~tpp": "tpp",
    "plan engine.kv_precision=fp8": "engine.kv_precision=fp8 means nothing to workload=train",
    "--config-path conf --cfg job": "--config-path is not taken here",
}


@pytest.fixture(autouse=True)
def own_files(tmp_path, monkeypatch):
    for name, text in FILES.items():
        (tmp_path / "conf" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "conf" / f"{name}.yaml").write_text(text)
    monkeypatch.setenv("MESHRUNNER_CONF", str(tmp_path / "conf"))


@pytest.mark.parametrize(("line", "message"), REFUSED.items(), ids=REFUSED)
def test_refused_by_name(in_process, line, message):
    argv = line.split()
    verb = argv[:1] * (argv[0] == "plan")
    code, text = in_process(*verb, *JOB, *argv[len(verb) :], "out=out")
    assert (code, Path("out").exists()) == (2, False), text
    assert message in text


def test_doctor_takes_no_override(in_process):
    code, text = in_process("doctor", "engine=vllm")
    assert (code, "engine=vllm means nothing to `doctor`" in text) == (2, True)


def test_every_key_of_a_parallelism_preset_acts():
    spec = api.spec(*JOB, "parallelism=built")
    assert (spec.dp, spec.zero, spec.arch.layers, spec.engine.loss_tile) == (4, 3, 3, 512)


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ("", (2, "fp16", "forward")),
        ("precision=fp32 workload=train", (2, "fp32", "train")),
        ("precision=auto ~tp", (1, "bf16", "forward")),
        ("tp=null", (1, "fp16", "forward")),
        ("tp=8 tp=4", (4, "fp16", "forward")),
    ],
)
def test_the_command_wins_over_a_file_and_its_last_value_over_the_first(given, expected):
    spec = api.spec(*JOB, "parallelism=half", *given.split())
    assert (spec.tp, spec.precision, spec.workload) == expected


def test_a_group_can_be_put_under_another_key():
    assert api.spec(*JOB, "workload=rlhf", "+arch@roles.critic=llama2-7b").roles["critic"].vocab == 32000


def test_a_verb_takes_the_folder_that_a_file_names():
    assert one_request([*JOB, "+experiment=placed"], "plan")[1].out == "runs/llama3-8b"
    assert one_request([*JOB, "+experiment=placed", "out=mine"], "plan")[1].out == "mine"


def test_what_is_known_not_to_matter_changes_no_estimate(in_process):
    unheeded = [f"{key}=7" for key in NO_PART_IN_A_PREDICTION] + ["env.NCCL_DEBUG=INFO", "env.OURS=1"]
    unheeded += ["launcher.side_by_side=false", "hydra.verbose=true", "hydra/job_logging=disabled"]
    assert in_process(*JOB, *unheeded, "out=out")[0] == 0
    assert json.loads(Path("out/result.json").read_text())["predicted"] == api.estimate(*JOB)


def test_a_key_that_is_no_knob_acts_on_an_estimate_or_is_known_not_to():
    acted_on = {"arch", "engine", "launcher", "hardware", "workload", "device", "gpus", "env", "calibration", "profile"}
    acted_on |= {*DATASET_KEYS, "examples", "recorded"}
    assert RunSpec.model_fields.keys() - KNOBS.keys() - acted_on == set(NO_PART_IN_A_PREDICTION)


def test_an_estimate_is_not_given_for_another_engine():
    with pytest.raises(api.BadInput, match="engine=vllm means nothing to `estimate`"):
        api.estimate(arch="llama3-8b", hardware="h100-80gb", engine="vllm")


def test_every_engine_refuses_a_switch_that_its_workload_has_no_use_for():
    other_values = {"loss_tile": 512, "kv_precision": "fp8", "memory_share": 0.5}
    other_values |= {f"args.{name}": 64 for name, field in ServerArgs.model_fields.items() if "bool" not in str(field)}
    refused = set()
    for name, engine in engines_by_preference().items():
        for key in () if engine.hidden else sorted(implemented(engine)):
            knob, switch = KNOBS[key], key.removeprefix("engine.")
            is_flag = "." in switch or (
                switch in Software.model_fields and "bool" in str(Software.model_fields[switch])
            )
            if knob.role != "software" or not (is_flag or switch in other_values):
                continue
            for workload in (workload for workload in engine.workloads if not knob.serves(workload)):
                job = {"arch": "llama", "hardware": "h100-80gb", "engine": name, "workload": workload}
                with pytest.raises(
                    api.BadInput, match=f"{key}=.* means nothing to workload={workload}|is not impl|be False"
                ):
                    api.spec(f"{key}={other_values.get(switch, 'true')}", **job)
                refused.add(workload)
    assert refused == {
        name for name in WORKLOADS if not all(knob.serves(name) for knob in KNOBS.values() if "." in knob.key)
    }
