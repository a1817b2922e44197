"""Runs whose job has other packages than the machine that submits it."""

import sys
import sysconfig
import venv
from pathlib import Path

import pytest
from commands import Meshrunner

from runner.calibration.observations import of_result
from runner.core.errors import BadInput
from runner.core.hardware import load_preset
from runner.core.result import Result
from runner.core.spec import RunSpec
from runner.engines.base import load_engine
from runner.engines.megatron.flags import megatron_flags
from runner.estimate.predict import predict
from runner.reporting.heading import heading

ON_GPUS = {"device": "cuda", "hardware": load_preset("h100-80gb")}
CONTAINERS = [{"srun_args": ["--container-image=a.sqsh"]}, {"python": "python3"}, {"sbatch": {"container": "a"}}]
LACK = "with no Transformer Engine"


def headed(spec):
    return heading(spec.model_dump(mode="json"), {}, {})


def test_a_run_with_no_transformer_engine_says_so_and_is_predicted_as_that(spec_of, plain_gpu_torch, tmp_path):
    (tmp_path / "transformer_engine.py").touch()
    plain, full = (spec_of("llama3-8b", tp=4, env=env, **ON_GPUS) for env in ({}, {"PYTHONPATH": str(tmp_path)}))
    asked = spec_of("llama3-8b", options={"transformer_engine": False}, tp=4, **ON_GPUS)
    assert [LACK in headed(spec) for spec in (plain, full, asked)] == [True, False, True]
    assert predict(plain) == predict(asked)
    assert predict(plain)["peak_memory_gib"] > predict(full)["peak_memory_gib"]
    assert plain.engine.transformer_engine is None  # the job still chooses for itself


@pytest.mark.parametrize("launcher", [{}, *CONTAINERS])
@pytest.mark.parametrize("keys", [{"precision": "fp8"}, {"cp": 2}])
def test_this_machines_packages_refuse_nothing_for_a_job_but_the_jobs_own_do(
    spec_of, plain_gpu_torch, tmp_path, launcher, keys
):
    spec = spec_of("llama3-8b", launcher={"name": "slurm"} | launcher, **keys, **ON_GPUS)
    assert "transformer_engine" in megatron_flags(spec)
    with pytest.raises(BadInput, match=r"needs Transformer Engine, which .*python.* lacks"):
        load_engine("megatron").command(spec, tmp_path)


@pytest.mark.parametrize("launcher", [{}, *CONTAINERS])
def test_this_machines_packages_are_expected_only_where_the_job_has_no_others(spec_of, plain_gpu_torch, launcher):
    assert (LACK in headed(spec_of("llama3-8b", launcher={"name": "slurm"} | launcher, **ON_GPUS))) == (not launcher)


@pytest.fixture(scope="module")
def without_torch(tmp_path_factory):
    """An interpreter with all of this one's packages but torch and the engines."""
    home = tmp_path_factory.mktemp("login")
    venv.create(home, symlinks=True)
    for entry in Path(sysconfig.get_path("purelib")).iterdir():
        if not entry.name.startswith(("torch", "functorch", "megatron", "deepspeed")):
            (next(home.glob("lib/*/site-packages")) / entry.name).symlink_to(entry)
    return home / "bin" / "python"


@pytest.fixture
def login(on_slurm, without_torch):
    """As `on_slurm`, with no torch. Its `container` words name an interpreter that exists only once a job starts."""
    in_place_of_ours = ["bash", "-c", 'exec "$0" "${@:2}"', str(without_torch)]
    with Meshrunner(on_slurm.folder, [*on_slurm.prefix, *in_place_of_ours], on_slurm.env) as command:
        image = on_slurm.folder / "image"
        command.container = (
            *("engine=megatron", "launcher=slurm", f"launcher.setup='ln -sfn {sys.prefix} {image}'"),
            *(f"{group}.python={image}/bin/python" for group in ("engine", "launcher")),
        )
        yield command


def test_a_login_node_with_no_torch_plans_and_rehearses(login):
    work = ("arch=llama3-8b", "hardware=h100-80gb", "gpus=2", "precision=fp8", "seq_len=1024")
    assert "needs torch" in login("engine=megatron").text
    for words in (("engine=megatron", "launcher=slurm"), login.container):
        ran = login(*words, *work, "tp=2", "recompute=full", "dry_run=true")
        assert "1 of 1 points would run" in ran.text, ran.text
    planned = login("plan", *login.container, *work[:2], "arch.layers=8", "gpus=2", "global_batch=8")
    assert planned.code == 0, planned.text
    assert planned.rows[0]["framework"] == "megatron"


def test_a_login_node_with_no_torch_tunes_in_a_container(login):
    small = ("arch=gpt", "arch.hidden=64", "arch.vocab=512", "seq_len=16", "warmup=1", "iters=2")
    ran = login("tune", *login.container, *small, "device=cpu", "gpus=1", "global_batch=1", "max_runs=1")
    assert ran.statuses == ["ok"], ran.text
    assert "--num-layers" in (ran.out / "winner" / "megatron_flags.txt").read_text()


def test_the_result_is_predicted_for_the_kernels_that_the_job_chose(login):
    """The cluster's GPUs exist only for Slurm, so the run ends once its worker has told what it chose."""
    ran = login(*login.container, "arch=llama", "device=cuda")
    result = Result.model_validate_json((ran.out / "result.json").read_text())
    spec = RunSpec.parse(result.spec)
    assert LACK not in ran.text.splitlines()[0]
    assert LACK in headed(spec)
    assert result.predicted == predict(spec)
    assert result.predicted != predict(load_engine("megatron").pinned(spec))
    assert "transformer_engine" not in megatron_flags(spec)

    learnt = of_result(result.model_copy(update={"status": "ok", "metrics": {"step_time_s": 1.0}})).run.spec
    assert predict(learnt)["step_time_s"] == pytest.approx(result.predicted["step_time_s"])
