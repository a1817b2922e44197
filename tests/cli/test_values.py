"""Text arrives as it was typed, and people's spellings of numbers and names are read, by every way in."""

import json
import shlex
from pathlib import Path

import pytest
import yaml
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from runner import api
from runner.cli.compose import one_request
from runner.core.errors import BadInput
from runner.core.spec import RunSpec

ESTIMATE = ["engine=estimator", "arch=llama", "hardware=h100-80gb"]
TEXTS = ["1.10", "1e9", "True", "true", "007", "010", "1_000", "12:00:00", "16:00", "no", "on", "+5", "1.", "inf", "5"]


@pytest.fixture
def own(tmp_path, monkeypatch):
    """Writes one of the user's config files."""
    monkeypatch.setenv("MESHRUNNER_CONF", str(tmp_path / "conf"))

    def write(name, text):
        (tmp_path / "conf" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "conf" / name).write_text(text, encoding="utf-8")

    return write


@pytest.fixture
def swept(in_process):
    """The results of a command, in the order of its points."""

    def call(*words, out="out"):
        code, text = in_process(*ESTIMATE, *words, f"out={out}")
        assert code == 0, text
        paths = sorted(Path(out).glob("[0-9]*/result.json"), key=lambda path: int(path.parent.name))
        return [json.loads(path.read_text()) for path in paths or [Path(out, "result.json")]]

    return call


def values(*words):
    return one_request(words)[0].values


def test_text_in_an_override_arrives_as_typed_and_is_recorded_so():
    words = [f"env.V{n}={text}" for n, text in enumerate(TEXTS)]
    request, _ = one_request(words)
    assert list(request.values["env"].values()) == TEXTS
    assert request.overrides == words


def test_lists_mappings_names_and_tags_arrive_as_typed():
    words = ["engine=command", f"engine.argv=[{','.join(TEXTS)},null]", "launcher=slurm", "launcher.account=1e3"]
    words += ["launcher.sbatch={comment:1.50,exclusive:True,begin:16:00}", "launcher.setup=False", "arch.name=3.10"]
    request, controls = one_request([*words, "tracking=wandb", "tracking.tags=[1.10,2]", "tracking.group=1e5"])
    launcher = request.values["launcher"]
    assert request.values["engine"]["argv"] == [*TEXTS, "null"]
    assert (launcher["account"], launcher["setup"], request.values["arch"]["name"]) == ("1e3", "False", "3.10")
    assert launcher["sbatch"] == {"comment": "1.50", "exclusive": True, "begin": "16:00"}
    assert (controls.tracking.tags, controls.tracking.group) == (["1.10", "2"], "1e5")
    assert values(*request.overrides) == request.values


def test_text_in_a_yaml_file_arrives_as_typed(own):
    own("launcher/night.yaml", "defaults: [slurm, _self_]\naccount: 0123\nrequeue: no\nsbatch: {time: 8:00:00}\n")
    lines = "".join(f"  V{n}: {text}\n" for n, text in enumerate(TEXTS))
    own("experiment/1.10.yaml", f"\ufeff# @package _global_\nseed: 010\nenv:\n{lines}  NO: ''\n")
    found = values("launcher=night", "+experiment=1.10")
    assert [found["launcher"][key] for key in ("account", "requeue", "sbatch")] == ["0123", False, {"time": "8:00:00"}]
    assert (list(found["env"].values()), list(found["env"])[-1], found["seed"]) == ([*TEXTS, ""], "NO", 10)


def test_a_stock_launchers_settings_arrive_as_typed(in_process, own):
    settings = "{timeout_min: 30, additional_parameters: {time: 2:00:00, exclusive: True, nice: 5}}"
    own("experiment/a.yaml", f"# @package _global_\nhydra: {{launcher: {settings}}}")
    words = ["+experiment=a", "hydra/launcher=submitit_slurm", "hydra.launcher.comment=1.10"]
    shown = yaml.safe_load(in_process(*words, "--cfg", "hydra", "-p", "hydra.launcher")[1])
    assert (shown["timeout_min"], shown["comment"]) == (30, "1.10")
    assert shown["additional_parameters"] == {"time": "2:00:00", "exclusive": True, "nice": 5}


def test_what_is_handed_on_to_vllm_is_typed_by_its_looks_unless_quoted(own):
    own("engine/served.yaml", "defaults: [vllm, _self_]\nargs: {a: 0.90, b: '1.10', c: True, d: 1e3}\n")
    found = values("engine=served", "engine.args.e=0.50", "engine.args.f='1.10'", "engine.args.g={h:[False]}")
    expected = {"a": 0.9, "b": "1.10", "c": True, "d": 1000.0, "e": 0.5, "f": "1.10", "g": {"h": [False]}}
    assert repr(found["engine"]["args"]) == repr(expected)


@pytest.mark.parametrize("plugins", ["", "hydra/sweeper=basic", "hydra/sweeper=basic hydra/launcher=basic"])
def test_swept_text_arrives_as_typed_and_its_recorded_command_gives_it_again(swept, own, plugins):
    own("experiment/a.yaml", "# @package _global_\nenv: {T: 1:30}\nhydra:\n sweeper:\n  params:\n   env.Y: 2.50,2.5\n")
    results = swept("-m", "+experiment=a", "env.X=1.10,True,true", "env.L=${seq_len}", "seq_len=1k", *plugins.split())
    expected = [{"T": "1:30", "Y": y, "X": x, "L": "1024"} for y in ("2.50", "2.5") for x in ("1.10", "True", "true")]
    assert [result["spec"]["env"] for result in results] == expected
    assert [values(*result["overrides"])["env"] for result in results] == expected


def test_values_arrive_as_typed_under_a_stock_launcher(meshrunner, own):
    own("experiment/a.yaml", "# @package _global_\nenv: {T: 12:00:00}\nseq_len: 2k\n")
    ran = meshrunner("-m", *ESTIMATE, "+experiment=a", "env.X=1.10", "hydra/launcher=submitit_local")
    assert [(one["spec"]["env"], one["spec"]["seq_len"]) for one in ran.results] == [
        ({"T": "12:00:00", "X": "1.10"}, 2048)
    ], ran.text


def test_a_points_file_is_read_alike(swept):
    Path("p.yaml").write_text(
        "- &first {env: {A: 1.10, B: 'null', C: ''}, seq_len: 2k, precision: float16, hardware: H200}\n"
        "- {<<: *first, seq_len: '1e3', env.D: 16:00, sequence_parallel: no}\n"
    )
    first, second = (result["spec"] for result in swept("points=p.yaml"))
    assert (first["env"], second["env"]["D"]) == ({"A": "1.10", "B": "null", "C": ""}, "16:00")
    assert (first["seq_len"], second["seq_len"]) == (2048, 1000)
    assert (second["precision"], second["hardware"]["name"]) == ("fp16", "h200")


def test_python_values_are_read_alike(tmp_path):
    keys = {"engine": "estimator", "arch": "llama", "hardware": "H100", "precision": "bfloat16"}
    spec = api.run(env={"A": "1.10", "B": True}, seq_len="2k", gpus=2.0, tp="2", out=tmp_path / "o", **keys).spec
    assert (spec["env"], spec["seq_len"], spec["gpus"], spec["tp"]) == ({"A": "1.10", "B": "True"}, 2048, 2, 2)


def test_another_hydra_app_keeps_hydras_reading(own, tmp_path):
    import hydra

    own("theirs.yaml", "time: 1:30\n")
    api.estimate(arch="llama", hardware="h100-80gb")
    with hydra.initialize_config_dir(str(tmp_path / "conf"), version_base=None):
        assert hydra.compose("theirs", ["+x=1.10"]) == {"time": 90, "x": 1.1}


SPELLINGS = {
    "seq_len=1e5": "seq_len=100000",
    "seq_len=8k": "seq_len=8192",
    "seq_len=128K": "seq_len=131072",
    "seq_len=1.5k": "seq_len=1536",
    "seq_len=1M": "seq_len=1048576",
    "seq_len=4096.0": "seq_len=4096",
    "seq_len='4_096'": "seq_len=4096",
    "arch.context=128k": "arch.context=131072",
    "engine.loss_tile=2k": "engine.loss_tile=2048",
    "iters=2k": "iters=2000",
    "arch.layers='6'": "arch.layers=6",
    "total_tokens=15T": "total_tokens=15000000000000",
    "total_tokens=1.4B": "total_tokens=1400000000",
    "time_limit_s=10m": "time_limit_s=600",
    "time_limit_s=1h30m": "time_limit_s=5400",
    "time_limit_s=1-02:00:30": "time_limit_s=93630",
    "max_ttft_s=200ms": "max_ttft_s=0.2",
    "sequence_parallel=Yes": "sequence_parallel=true",
    "profile=off": "profile=none",
    "precision=bfloat16": "precision=bf16",
    "precision=torch.float32": "precision=fp32",
    "engine.kv_precision=FP8_E4M3": "engine.kv_precision=fp8",
    "hardware=H100": "hardware=h100-80gb",
    "hardware=A100-80GB": "hardware=a100-80gb",
    "hardware=h100_80gb": "hardware=h100-80gb",
    "hardware=NVIDIA A100-SXM4-40GB": "hardware=a100-40gb",
}


@pytest.mark.parametrize(("typed", "stored"), SPELLINGS.items(), ids=SPELLINGS)
def test_a_usual_spelling_is_the_value_written_out(typed, stored):
    ours, plain = (one_request(["engine=estimator", word], "plan")[0] for word in (typed, stored))
    assert (ours.overrides[-1], repr(ours.values)) == (stored, repr(plain.values))


def test_spellings_are_read_in_yaml_even_where_quoted_or_interpolated(swept, own, monkeypatch):
    monkeypatch.setenv("RANKS", "2")
    own("arch/wide.yaml", 'layers: "2"\nhidden: "512"\nheads: 8.0\nvocab: 1e3\n')
    lines = ["defaults: [{override /hardware: h100_pcie}]", "seq_len: '2k'", "time_limit_s: 1:30:00", "precision: half"]
    own("experiment/a.yaml", "\n".join(["# @package _global_", *lines, "gpus: ${oc.env:RANKS}"]))
    spec = swept("arch=wide", "+experiment=a")[0]["spec"]
    assert [spec["arch"][key] for key in ("layers", "head_dim", "vocab")] == [2, 64, 1000]
    assert [spec[key] for key in ("seq_len", "time_limit_s", "precision", "gpus")] == [2048, 5400, "fp16", 2]
    assert values("+experiment=a")["hardware"]["name"] == "h100-pcie"


def test_two_spellings_are_one_point_and_the_report_draws_them_as_numbers(swept):
    results = swept("-m", "seq_len=8k,8192,1e3,16K", "precision=bf16,bfloat16")
    assert [result["overrides"][-2] for result in results] == ["seq_len=8192", "seq_len=1000", "seq_len=16384"]
    assert "Speed against seq_len" in Path("out/report.html").read_text()


def test_ranges_and_cases_take_lengths(swept):
    assert [one["spec"]["seq_len"] for one in swept("-m", "seq_len=range(1k,3k,1k)")] == [1024, 2048]
    spec = swept("workload=generate", "cases=[[2,1k,1e2]]", out="cases")[0]["spec"]
    assert (spec["batch"], spec["input_len"], spec["output_len"]) == (2, 1024, 100)


def test_a_table_takes_them(in_process):
    rows = ["H100,4,256,8,1000,8k,bfloat16", "h100-80gb,4,256,8,1000,8192,bf16"]
    Path("t.csv").write_text("\n".join(["gpu,layers,hidden,heads,vocab,seq_len,precision", *rows]))
    assert in_process("predict", "t.csv", "--out", "o.csv")[0] == 0
    spelled, plain = (line.split(",")[7:] for line in Path("o.csv").read_text().splitlines()[1:])
    assert (spelled, float(plain[0]) > 0) == (plain, True)


REFUSED = {
    "sp=true": "sp=True is not valid",
    "tp=2.5": "tp=2.5 is not valid: it should be a whole number",
    "seq_len=1e400": "seq_len=1e400 is not valid: it is too large",
    "seq_len=0.1k": "whole number, and is 102.4",
    "seq_len=8kb": "it should be a number",
    "global_batch=2k": "could be 2000 or 2048",
    "time_limit_s=10:00": "could be 10m00s or 10h00m",
    "time_limit_s=10k": "such as 200ms",
    "time_limit_s=1h-5m": "such as 200ms",
    "engine.kv_precision=fp8_e5m2": "is not valid",
    "hardware=A100": "a100-40gb, a100-40gb-pcie, a100-80gb or a100-80gb-pcie",
    "hardware=h100-ours": "is not an option",
    "hardware=H100-40GB": "does not name one preset",
    "workload=generate cases=[[1k,8,8]]": "could be 1000 or 1024",
}


@pytest.mark.parametrize(("words", "told"), REFUSED.items(), ids=REFUSED)
def test_what_is_wrong_or_ambiguous_is_refused(in_process, words, told):
    code, text = in_process(*ESTIMATE, *shlex.split(words), "out=out")
    assert (code, told in text) == (2, True), text


@pytest.mark.parametrize(
    ("name", "text", "words", "told"),
    [
        ("p.yaml", "- tp: 1\n  seed: 1\n  tp: 2\n", "points=conf/p.yaml", "p.yaml, line 3: tp is repeated from line 1"),
        ("p.yaml", "- tp:\xa01\n  seed: 1\n", "points=conf/p.yaml", "no-break space"),
        ("p.yaml", "- {env: {A: 1}, env.A: 2}\n", "points=conf/p.yaml", "sets env.A twice"),
        ("arch/a.yaml", "layers: 2\n\nlayers: 3\n", "arch=a", "a.yaml, line 3: layers is repeated from line 1"),
        ("arch/a.yaml", "layers: 2\nlayers: 3\n", "workload=rlhf roles.critic=a", "a.yaml, line 2: layers is repeated"),
        (
            "g.yaml",
            "calls: []\ncalls: []\n",
            "workload=rlhf algorithm=conf/g.yaml",
            "g.yaml, line 2: calls is repeated",
        ),
    ],
)
def test_a_repeated_key_or_another_fault_of_a_file_is_named(in_process, own, name, text, words, told):
    own(name, text)
    code, said = in_process(*ESTIMATE, *words.split(), "out=out")
    assert (code, told in said) == (2, True), said


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=4 * settings().max_examples)
@given(st.text("0123456789._+-:eEkT", min_size=1, max_size=6))
def test_anything_like_a_number_is_the_same_text_or_the_same_length_by_either_way(text):
    request, _ = one_request([f"env.X={text}", f"seq_len={text}"])
    assert (request.values["env"]["X"], request.overrides[0]) == (text, f"env.X={text}")

    def length(given):
        try:
            return RunSpec.parse({"arch": request.values["arch"], "engine": {"name": "a"}, "seq_len": given}).seq_len
        except BadInput:
            return None

    assert length(request.values["seq_len"]) == length(text)
