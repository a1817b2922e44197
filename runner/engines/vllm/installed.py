"""What an interpreter's vLLM takes, read from its source: importing it costs ten seconds."""

import ast
import functools
import re
import subprocess
from collections.abc import Mapping
from pathlib import Path

from runner.core.errors import Malformed, either, suggest
from runner.engines.base import load_engine
from runner.engines.probe import probe

OLDEST = (0, 31)
_GPU_VENDORS = ("nvidia", "amd")
_DEVICES = {"nvidia": "cuda", "amd": "rocm", "cpu": "cpu"}
"""For each vendor, the DEVICE of `make engines`."""
_BUILT_FOR = {"nvidia": "NVIDIA GPUs", "amd": "AMD GPUs", "cpu": "CPUs"}
_WHERE = "import importlib.util; print(importlib.util.find_spec('vllm').origin)"


def check_arguments(python: str, arguments: list[str]) -> None:
    """Says nothing where the interpreter is not at hand, as on some login nodes: its worker checks again."""
    for name in arguments:
        if (version := _usable_version(python)) and (known := _engine_arguments(python)) and name not in known:
            near = suggest(name, known)
            advice = near if near.startswith("Did") else "`vllm bench latency --help=all` lists them."
            raise Malformed(f"engine.args.{name} is not an engine argument of vLLM {version}. {advice}")


def _usable_version(python: str) -> str | None:
    version = _versions(python).get("vllm")
    # An untagged checkout calls itself 0.1.
    if version and (0, 1) < tuple(map(int, re.findall(r"\d+", version)[:2])) < OLDEST:
        raise Malformed(
            f"{python} has vLLM {version}, and engine=vllm needs {OLDEST[0]}.{OLDEST[1]} or newer. "
            "Run `make engines`, or give another interpreter with engine.python=PATH."
        )
    return version


def check_build(python: str, device: str | None, vendor: str | None) -> None:
    """A build serves one kind of device. `vendor` is that of the run's hardware, where it is known."""
    if not _usable_version(python):
        return
    versions = _versions(python)
    built, gpus = _vendor(versions), [maker for maker in _GPU_VENDORS if maker == vendor or vendor not in _GPU_VENDORS]
    needed = ["cpu"] if device == "cpu" else gpus
    if built not in needed:
        raise Malformed(
            f"{python} has vLLM {versions['vllm']}, which is built for {_BUILT_FOR[built]}, and this run is for "
            f"{either(_BUILT_FOR[maker] for maker in needed)}. "
            f"Run {either(map(_mend, needed))}, or give another interpreter with engine.python=PATH."
        )


def diagnose(versions: Mapping[str, str], vendor: str | None) -> list[str]:
    """With no GPU, any build may be right: a login node holds the one for its cluster."""
    if "vllm" not in versions or vendor is None or (built := _vendor(versions)) == vendor:
        return []
    return [
        f"vLLM {versions['vllm']} is built for {_BUILT_FOR[built]}, and this machine has {_BUILT_FOR[vendor]}. "
        f"Run {_mend(vendor)}."
    ]


def _vendor(versions: Mapping[str, str]) -> str:
    """vLLM tags the version of each build but its usual one for CUDA, and picks the CPU by that tag."""
    if "cpu" in versions["vllm"]:
        return "cpu"
    return "amd" if "rocm" in versions["vllm"] + versions.get("torch", "") else "nvidia"


def _mend(vendor: str) -> str:
    return f"`make engines DEVICE={_DEVICES[vendor]}`"


@functools.cache
def _versions(python: str) -> Mapping[str, str]:
    try:
        return probe(python, "vllm", load_engine("vllm").packages).packages
    except Malformed:
        return {}


@functools.cache
def _engine_arguments(python: str) -> frozenset[str]:
    try:
        asked = subprocess.run([python, "-P", "-c", _WHERE], capture_output=True, check=True, text=True, timeout=60)
        source = Path(asked.stdout.splitlines()[-1]).with_name("engine").joinpath("arg_utils.py").read_bytes()
    except (OSError, subprocess.SubprocessError):  # a wrapper round a container has its files elsewhere
        return frozenset()
    return argument_names(source)


def argument_names(source: bytes) -> frozenset[str]:
    """The fields of the dataclass EngineArgs."""
    classes = (node for node in ast.parse(source).body if isinstance(node, ast.ClassDef) and node.name == "EngineArgs")
    return frozenset(
        ast.unparse(line.target) for node in classes for line in node.body if isinstance(line, ast.AnnAssign)
    )
