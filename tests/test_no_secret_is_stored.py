"""A secret is planted in each way that one can come, and then looked for in every file and in what was printed."""

import json

import pytest
from made_results import made, stored
from made_up_secrets import made_up
from megatron_logs import line

SECRET = made_up(24)
SCRIPT = ("engine=command", "engine.per=node", "device=cpu", "tracking=wandb")
PLAN = ("plan", "arch=llama3.2-1b", "hardware=h100-80gb", "gpus=1")


def holding(folder, secret=SECRET):
    return [path for path in folder.rglob("*") if path.is_file() and secret.encode() in path.read_bytes()]


@pytest.mark.parametrize(
    "words",
    [
        (*SCRIPT, "engine.argv='run --hf_token @'"),
        ("-m", *SCRIPT, "engine.argv=[run,--api-key,@]", "hydra/sweeper=basic", "hydra/launcher=basic"),
        ("-m", *SCRIPT, "engine.argv=run", "points=points.yaml"),
        (*SCRIPT, "--config-dir", "conf", "+experiment=mine"),
        (*SCRIPT, "engine.argv=run", "env.ANY=${oc.env:HF_TOKEN}"),
        (*SCRIPT, "engine.argv=run", "tracking.tags=['token=@@@']"),
        (*PLAN, "env.GITHUB_PAT=@"),
        (*PLAN, "env.GITHUB_PAT=@", "env.GITHUB_PAT=null"),
        (*PLAN, "workload=rlhf", "env.WANDB_KEY=@"),
        ("tune", "arch=llama", "launcher=slurm", "launcher.srun_args=['--export=HF_TOKEN_READ=@']"),
        ("profile", "arch=llama", "launcher=slurm", "launcher.setup=['wandb login @']"),
        ("import", "points.yaml", "engine.extra_args='--wandb-api-key @'"),
    ],
    ids=" ".join,
)
def test_a_setting_with_a_secret_is_refused_before_anything_is_written(meshrunner, tmp_path, words):
    (tmp_path / "points.yaml").write_text(f"- env: {{WANDB_KEY: {SECRET}}}")
    (tmp_path / "conf" / "experiment").mkdir(parents=True)
    own = tmp_path / "conf" / "experiment" / "mine.yaml"
    own.write_text(f"# @package _global_\nengine:\n  argv: [git, clone, 'https://{SECRET}@host/r']")
    inherited = {"HF_TOKEN": SECRET} if any("oc.env" in word for word in words) else {}
    ran = meshrunner(*(word.replace("@", SECRET) for word in words), env=inherited)
    assert (ran.code, "looks like a secret" in ran.text) == (2, True), ran.text
    assert set(holding(tmp_path)) == {own, tmp_path / "points.yaml"}


@pytest.mark.engine
def test_what_a_script_prints_of_its_secrets_reaches_no_file_page_or_wandb_run(meshrunner, tmp_path):
    from_a_file = "hf_" + made_up(34)
    (tmp_path / "token").write_text(from_a_file)
    (tmp_path / "train.py").write_text("""
import os, sys
print(dict(os.environ), "\\n", open("token").read())
print('{"step_time_s": 1}\\n' * 6)
if sys.argv[1] == "1":
    raise ValueError(os.environ["GITHUB_PAT"] + " is not " + open("token").read())
""")
    ran = meshrunner("-m", *SCRIPT, "engine.argv='{python} train.py {zero}'", "zero=0,1", env={"GITHUB_PAT": SECRET})
    assert ran.statuses == ["ok", "crashed"]
    assert {path.suffix for path in holding(ran.out, "[secret] is not [secret]")} >= {".json", ".csv", ".wandb"}
    assert (holding(tmp_path), holding(tmp_path, from_a_file)) == ([], [tmp_path / "token"])


def test_a_secret_that_an_earlier_release_stored_stays_out_of_the_views(meshrunner, tmp_path):
    results = [made(tp, tp=tp, env__WANDB_KEY=SECRET, engine__args=["--api-key", SECRET]) for tp in (1, 2)]
    folder = stored(tmp_path / "old", results)
    for verb in ("status", "report", "publish"):
        assert meshrunner(verb, folder).code == 0
    assert list(folder.glob("wandb/offline-run-*"))
    assert {path.name for path in holding(folder)} == {"result.json"}


def test_the_secrets_of_an_imported_log_or_a_table_are_not_copied(in_process, tmp_path):
    error = f"RuntimeError: 401 for https://{SECRET}@host"
    (tmp_path / "log").write_text("\n".join([f"  hf_token ....... {SECRET}", line(1, 9), line(2, 9), error]))
    in_process("import", "log", "out=out")
    assert "[secret]" in json.loads((tmp_path / "out" / "result.json").read_text())["reason"]
    header = "gpu,gpus,layers,hidden,heads,vocab,seq_len,global_batch,notes,hf_token"
    (tmp_path / "runs.csv").write_text(f"{header}\nh100-80gb,1,2,64,2,100,128,1,ran with --api-key {SECRET},{SECRET}\n")
    assert in_process("predict", "runs.csv", "--out", "out/runs.csv")[0] == 0
    assert not holding(tmp_path / "out")
