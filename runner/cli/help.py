"""`--help`, made without importing Hydra or pydantic."""

import importlib.metadata
import textwrap
from collections import defaultdict
from collections.abc import Iterable

from runner.cli.declarations import declarations, meanings
from runner.cli.verbs import VERBS
from runner.core.paths import GROUPS, PACKAGE, group_options
from runner.core.workloads import WORKLOADS

_EXAMPLES = """\
  python -m runner arch=qwen2vl sp=2                  one measured run, here
  python -m runner -m arch=qwen2vl,internvl sp=1,2    a sweep, here
  python -m runner -m arch=qwen2vl-7b seq_len=65536 sp=2,4,8 launcher=slurm
  python -m runner engine=estimator arch=llama3-70b hardware=h100-80gb gpus=256 tp=4 pp=4
  python -m runner plan arch=llama3-70b hardware=h100-80gb gpus=256"""
_VALUES = """\
  Values may be written as in seq_len=128k total_tokens=15T time_limit_s=10m precision=bfloat16 hardware=H100.
  `VERB --help` lists a verb's own keys, and docs/reference.md explains them all."""
_FLAGS = """\
  -m, --multirun       sweep over comma-separated values
  --config-dir DIR     your own YAML files, in DIR/arch, DIR/hardware and so on (or set MESHRUNNER_CONF)
  --cfg job            show the composed config and run nothing
  -sc install=bash     shell completion, for bash, zsh or fish: eval "$(meshrunner -sc install=bash)"
  --hydra-help         Hydra's other flags"""


def version_text() -> str:
    return f"Meshrunner {importlib.metadata.version('meshrunner')}"


def help_text() -> str:
    verbs = "\n".join(f"  {f'{name} {verb.takes}':38}{verb.does}" for name, verb in VERBS.items())
    groups = "\n".join(_row(group, options) for group in GROUPS if (options := group_options(group)))
    sections = {
        "Examples": _EXAMPLES,
        "Verbs": verbs,
        "Groups (group=option)": groups,
        "Keys (key=value)": f"{_keys()}\n{_VALUES}",
        "Flags": _FLAGS,
    }
    opening = "Meshrunner predicts, measures and compares parallel layouts of large models."
    usage = "usage: python -m runner [VERB] [-m] [KEY=VALUE ...]"
    closing = "Exit code: 0 done, 1 a run failed, 2 bad input."
    return "\n\n".join([opening, usage, *(f"{title}:\n{body}" for title, body in sections.items()), closing])


def key_lines(record: type) -> str:
    """Each key of a record, with its meaning."""
    return "\n".join(_row(key, meaning.split(), 21) for key, meaning in meanings(record).items())


def _keys() -> str:
    rows: dict[str, list[str]] = defaultdict(list)
    for key, (_, role, needs) in declarations(PACKAGE / "core" / "spec.py", "RunSpec").items():
        if key in GROUPS:
            continue
        if role == "degree" or key == "gpus":
            rows["degrees"].append(key)
        elif role is None:
            rows["a run"].append(f"{key}.NAME" if key == "env" else key)
        elif role == "layout" and needs != "graph":
            rows["layout"].append(key)
        else:
            workloads = [name for name, workload in WORKLOADS.items() if needs in workload.traits]
            rows[" ".join(workloads) or "any work"].append(key)
    rows["degrees"].append("(the product of the others, so give gpus or dp)")
    rows["a run"] = rows.pop("a run")
    of_a_command = declarations(PACKAGE / "cli" / "command_options.py", "CommandOptions")
    rows["a command"] = [key for key in of_a_command if key not in GROUPS]
    rows["software"] = [f"engine.{key}" for key in declarations(PACKAGE / "core" / "software.py", "Software")]
    rows["a group's own"] = [f"{group}.KEY" for group in ("arch", "engine", "launcher", "hardware", "tracking")]
    return "\n".join(_row(label, keys, max(map(len, rows)) + 2) for label, keys in rows.items())


def _row(label: str, items: Iterable[str], width: int = 13) -> str:
    first, later = f"  {label:{width - 1}} ", " " * (width + 2)
    return textwrap.fill(" ".join(items), 110, initial_indent=first, subsequent_indent=later, break_on_hyphens=False)
