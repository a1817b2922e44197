"""Help, `--cfg`, completion and the reference follow from the declarations."""

import os
import re
import shutil
import subprocess
import sys

from commands import ROOT

from runner.cli.keys import OF_VERBS

ASKED = """
import runpy
from runner.cli.completion import candidates
from runner.cli.main import dispatch

dispatch(["--help"])
dispatch(["engine=estimator", "twist=3", "env.A=${twist}", "env.B=${engine.polish}", "--cfg", "job", "--resolve"])
print(candidates([], "twi"), candidates(["engine=estimator"], "engine.polish="))
print(*runpy.run_path("scripts/reference.py")["page"](), sep="\\n")
"""
MADE_UP = {
    "spec.py": ("    iters: ", 'twist: Annotated[Count, Knob("layout", "backward", columns=("twist_size",))] = 1'),
    "software.py": ("    framework: ", 'polish: Annotated[bool | None, Knob("software", "decoding")] = None'),
}


def test_a_made_up_knob_needs_only_its_declaration(tmp_path):
    for folder in ("runner", "conf", "scripts"):
        shutil.copytree(ROOT / folder, tmp_path / folder)
    for name, (before, field) in MADE_UP.items():
        path = tmp_path / "runner" / "core" / name
        path.write_text(path.read_text().replace(before, f'    {field}\n    """Made up."""\n{before}', 1))
    env = os.environ | {"PYTHONPATH": str(tmp_path)}
    ran = subprocess.run([sys.executable, "-c", ASKED], cwd=tmp_path, env=env, capture_output=True, text=True)
    assert ran.returncode == 0, ran.stderr
    shown, _, rest = ran.stdout.partition("Exit code:")
    assert {"twist", "engine.polish"} <= set(shown.split())
    for line in (
        "twist: 3",
        "  A: 3",
        "  polish: null",
        "['twist='] ['engine.polish=false', 'engine.polish=true']",
        "| `twist` | `1` | Made up. |",
        "| `engine.polish` |  | Made up. |",
    ):
        assert line in rest.splitlines()
    engines = re.search(r"^\| `twist` \| train, rlhf \| (.*) \| `twist_size` \|$", rest, re.MULTILINE)[1].split(", ")
    assert ("estimator" in engines, "megatron" in engines) == (True, False)


def test_a_verbs_help_has_each_of_its_keys(in_process):
    for verb, record in OF_VERBS.items():
        code, text = in_process(verb, "--help")
        assert code == 0
        assert record.model_fields.keys() <= set(text.split())
