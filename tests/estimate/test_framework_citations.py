"""Each fact of a framework cites the code that it describes."""

import re
import subprocess
import sys
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import NamedTuple

import pytest
from commands import ROOT

from runner.engines.base import default_interpreter
from runner.estimate.frameworks import FACTS

FILES = [ROOT / "runner/estimate/data/frameworks.toml", *sorted(ROOT.glob("runner/engines/*/framework.toml"))]
NEED_A_CITATION = set(FACTS) - {"state_known", "layers_known"}
CITATION = re.compile(r"([\w./]+\.(?:py|cpp|cc|cu|h|yaml)): ([\w-]+(?:\.\w+)*(?:, [\w-]+)*)")
INSTALLED = ["accelerate", "deepspeed", "megatron/core", "peft", "torch", "transformers", "vllm"]


class Line(NamedTuple):
    """One that states facts."""

    text: str
    citations: list[tuple[str, str]]
    is_of_today: bool


def lines_of(toml: str) -> Iterator[Line]:
    """A comment above covers the facts that follow it, up to any other line or one with its own citation."""
    above, in_comment = [], False
    for text in toml.splitlines():
        code, _, comment = text.partition("#")
        cited, keys = CITATION.findall(comment), set(re.findall(r"(?:^|[{,] )(\w+) = ", code))
        is_comment = bool(comment) and not code.strip()
        if is_comment:
            above = (above if in_comment else []) + cited
        elif keys & NEED_A_CITATION:
            yield Line(code.strip(), cited or above, "before" not in keys)
        if not is_comment and (cited or not keys & NEED_A_CITATION):
            above = []
        in_comment = is_comment


def uncited(toml: str) -> list[str]:
    return [line.text for line in lines_of(toml) if not line.citations]


def missing(package: str, folder: Path) -> list[str]:
    """What today's facts cite in a package that lies in this folder, and is not there."""
    lines = [line for file in FILES for line in lines_of(file.read_text()) if line.is_of_today]
    cited = {citation for line in lines for citation in line.citations if citation[0].startswith(f"{package}/")}
    assert cited
    return [
        f"{path}: {symbol}"
        for path, symbols in sorted(cited)
        for symbol in symbols.split(", ")
        if not ((folder / path).is_file() and re.search(rf"\b{re.escape(symbol)}\b", (folder / path).read_text()))
    ]


@cache
def site_packages(python: str) -> Path:
    asked = [python, "-c", "import importlib.util as u; print(u.find_spec('torch').origin)"]
    return Path(subprocess.check_output(asked, text=True).strip()).parents[1]


@pytest.mark.parametrize("file", FILES, ids=lambda file: file.parent.name)
def test_every_fact_has_a_citation(file):
    assert uncited(file.read_text()) == []


def test_a_comment_covers_only_the_adjacent_facts_below_it():
    toml = """
# The entry's own comment. ours/model.py: Model
[ours]
eager = true
layers_known = "fixed"
# ours/loss.py: tiled_loss
loss_tile = 1024
loss_peak_bytes = 4
fsdp = true  # ours/train.py: shard
dropout = true
# No path is given.
compile = true
when = [
    { before = 2025, fused_rope = false },  # nor a symbol: ours/rope.py
]
"""
    assert uncited(toml) == [
        "eager = true",
        "dropout = true",
        "compile = true",
        "{ before = 2025, fused_rope = false },",
    ]


@pytest.mark.parametrize("package", ["runner", "benchmarks"])
def test_what_is_cited_of_our_own_code_exists(package):
    assert missing(package, ROOT) == []


@pytest.mark.engine
@pytest.mark.parametrize("package", INSTALLED)
def test_what_is_cited_of_an_installed_package_exists(package):
    python = default_interpreter("vllm") if package == "vllm" else sys.executable
    assert missing(package, site_packages(python)) == []
