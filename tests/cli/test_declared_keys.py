"""Help, `--cfg`, completion and the reference follow from the declarations."""

import re

from commands import ROOT
from edited_copy import EditedCopy

from runner.cli.command_options import CommandOptions
from runner.cli.declarations import declarations
from runner.cli.help import help_text
from runner.cli.keys import OF_VERBS
from runner.core.software import Software
from runner.core.spec import KNOBS, RunSpec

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
    copy = EditedCopy(tmp_path)
    for name, (before, field) in MADE_UP.items():
        copy.insert(f"runner/core/{name}", f'    {field}\n    """Made up."""\n', before=before)
    shown, _, rest = copy.run(ASKED).partition("Exit code:")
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


def test_help_reads_off_the_source_what_the_records_hold():
    keys = {*RunSpec.model_fields, *CommandOptions.model_fields, *(f"engine.{key}" for key in Software.model_fields)}
    assert keys <= set(help_text().replace("env.NAME", "env").split())
    declared = declarations(ROOT / "runner" / "core" / "spec.py", "RunSpec")
    read = {key: (field.role, field.needs) for key, field in declared.items() if field.role}
    assert read == {key: (knob.role, knob.needs) for key, knob in KNOBS.items() if key in RunSpec.model_fields}


def test_help_imports_neither_pydantic_nor_hydra(meshrunner):
    ran = meshrunner("--help", env={"PYTHONPROFILEIMPORTTIME": "1"})
    assert ("runner.cli.help" in ran.text, " pydantic" in ran.text, " omegaconf" in ran.text) == (True, False, False)
