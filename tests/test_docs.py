"""The guides' commands run, the reference is current, and no link is broken."""

import re
import runpy
import shlex
import sys
from pathlib import Path

import pytest
from commands import ROOT

from runner.core.store import write_result
from runner.core.sweep import load_results
from runner.engines.collect import with_times

QUICK = "device=cpu iters=3 warmup=1"
SLOW_HOST = "device=cpu hardware.host_speed=0.003 max_tpot_s=60 max_ttft_s=60"
"""A search then starts at a rate which even a busy machine keeps."""
# Later overrides win, so these shrink each of a guide's commands to what two cores can measure. Beside each is the
# number of `ok` results that its folder then holds.
SMALL = {
    "long-context": [
        ("arch=qwen2vl seq_len=256 visual_tokens=64 gpus=2 global_batch=2 top=2", 0),
        (f"arch=qwen2vl seq_len=256 visual_tokens=64 {QUICK}", 0),
        ("", 2),
    ],
    "serving": [
        ("", 0),
        ("arch=llama input_len=32 output_len=8 tp=1 requests=12 max_seqs=4 max_runs=2 " + SLOW_HOST, 2),
    ],
    "new-cluster": [(f"arch=gpt tp=1 gpus=1 global_batch=1 repeats=1 {QUICK}", 2), ("", 2)],
    "check-a-job": [
        ("arch=llama gpus=4 tp=2 pp=2 seq_len=256 global_batch=4", 0),
        ("arch=llama gpus=2 seq_len=256 global_batch=4 top=2", 0),
        ("arch=llama seq_len=256", 0),
    ],
    "fine-tuning": [
        ("", 0),
        ("", 0),
        ("", 0),
        (f"arch=llama arch.layers=1 seq_len=128 gpus=2 zero=3 global_batch=4 hardware=detect {QUICK}", 1),
        ("", 0),
    ],
    "slow-job": [("", 0), (f"arch=llama gpus=2 tp=2 seq_len=128 {QUICK}", 0), ("", 0)],
    "grpo": [("", 0)] * 3,
    "sizing": [("", 0)] * 2,
    "upgrade-gate": [(f"arch=llama sp=1 repeats=1 {QUICK}", 1)] * 2 + [("", 1)],
}


def commands(guide):
    text = (ROOT / "docs" / "guides" / f"{guide}.md").read_text()
    return [
        shlex.split(line)[3:]
        for block in re.findall(r"```sh\n(.*?)```", text, re.DOTALL)
        for line in block.splitlines()
    ]


def run(command, argv):
    out = next((word.removeprefix("out=") for word in argv if word.startswith("out=")), None)
    ran = command(*(word for word in argv if not word.startswith("out=")), out=out)
    assert ran.code == 0, ran.text
    return ran


@pytest.fixture(autouse=True)
def examples(tmp_path):
    """A guide's commands are typed in a checkout."""
    (tmp_path / "examples").symlink_to(ROOT / "examples")


def test_every_guide_is_run():
    assert {path.stem for path in ROOT.glob("docs/guides/*.md")} == set(SMALL)


def retime(folder, step_s):
    """Two cores drift by more than a gate allows, so its real results are given steady times, and no drift."""
    for place, result in load_results(folder)[0].items():
        steady = result.model_copy(update={"metrics": {}, "method": result.method | {"machine": {}}})
        write_result(place, with_times(steady, {"step_time_s": [step_s] * 12}))


@pytest.mark.parametrize("guide", SMALL)
def test_a_guide_at_small_size(on_slurm, guide):
    for name in ("old", "new"):
        (on_slurm.folder / name).symlink_to(Path(sys.executable).parents[1])
    for argv, (small, measured) in zip(commands(guide), SMALL[guide], strict=True):
        if argv[0] == "compare":
            base, new = (on_slurm.folder / name for name in argv[1:3])
            retime(base, 1.0)
            retime(new, 1.2)
            assert on_slurm(*argv).code == 1
            retime(new, 1.02)
        ran = run(on_slurm, [*argv, *small.split()])
        if argv[0] == "rehearse":
            assert {result["status"] for result in ran.results or [ran.result]} == {"traced"}
        else:
            assert ran.statuses == ["ok"] * measured
    assert list(on_slurm.folder.glob("*/explain.json" if guide == "slow-job" else "*/report.html"))


@pytest.mark.parametrize("guide", [guide for guide in SMALL if any(small for small, _ in SMALL[guide])])
def test_a_guide_at_full_size_would_run_every_point(meshrunner, guide):
    for argv in commands(guide):
        if argv[0] == "plan":
            run(meshrunner, argv)
        elif argv[0] not in ("resume", "status", "compare", "explain"):
            dry_run = ["dry_run=true", "hardware=h100-80gb", "launcher=slurm", "each_node=false"]
            assert re.search(r"\b(\d+) of \1 points would (run|be rehearsed)", run(meshrunner, [*argv, *dry_run]).text)


def test_the_reference_is_what_the_code_gives():
    script = runpy.run_path(ROOT / "scripts" / "reference.py")
    assert script["PAGE"].read_text().splitlines() == "\n".join(script["page"]()).splitlines(), "Run `make docs`."
    assert "|  |\n" not in script["PAGE"].read_text(), "Every key needs a docstring."


@pytest.mark.parametrize("page", [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))], ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
