"""Takes a command's arguments apart into flags, the folder and overrides."""

import itertools
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from runner.cli.keys import chosen_of
from runner.cli.overrides import in_grammar
from runner.core.errors import Malformed, suggest
from runner.core.overrides import by_key
from runner.core.paths import CONF_VARIABLE

MOST_ARGUMENTS = 1000
LONGEST_ARGUMENT = 100_000
_KEY = re.compile(r"(\+{0,2}|~)[\w./@-]+")
_VALUE_FLAGS = {"--config-dir": "dir", "-cd": "dir", "--config-name": "name", "-cn": "name"}


@dataclass
class CommandLine:
    overrides: list[str] = field(default_factory=list)
    out: str | None = None
    multirun: bool = False
    config_name: str = "config"


def parse_argv(argv: Sequence[str]) -> CommandLine:
    """`--config-dir` joins the user's config folders, for child processes too."""
    if len(argv) > MOST_ARGUMENTS or any(len(argument) > LONGEST_ARGUMENT for argument in argv):
        raise Malformed(
            f"A command takes at most {MOST_ARGUMENTS} arguments of {LONGEST_ARGUMENT} characters. Use points=FILE."
        )
    line, rest, chosen = CommandLine(), iter(argv), chosen_of(by_key(argv))
    for argument in rest:
        key, has_value, value = argument.partition("=")
        if argument in ("-m", "--multirun"):
            line.multirun = True
        elif key in _VALUE_FLAGS:
            if not (value := value if has_value else next(rest, "")):
                raise Malformed(f"{key} needs a value.")
            if _VALUE_FLAGS[key] == "name":
                line.config_name = value
            elif Path(value).is_dir():
                os.environ[CONF_VARIABLE] = os.pathsep.join(
                    [str(Path(value).absolute()), os.environ.get(CONF_VARIABLE, "")]
                )
            else:
                raise Malformed(f"{key} {value} is not a folder.")
        elif argument.startswith("-"):
            flags = suggest(key, ["--multirun", "--help", "--cfg", *_VALUE_FLAGS])
            raise Malformed(f"{argument[:80]} is not a flag. Settings are written key=value. {flags}")
        elif not _KEY.fullmatch(key) or not (has_value or key.startswith("~")):
            raise Malformed(
                f"'{argument[:80]}' is not a setting. Write key=value, with no spaces round the = or after a comma."
            )
        elif key.lstrip("+") in ("out", "hydra.run.dir", "hydra.sweep.dir") and (
            key.endswith("out") or "${" not in value
        ):
            if not value:
                raise Malformed("out= needs a folder.")
            line.out = value
        else:
            line.overrides.append(in_grammar(argument, chosen))
    return line


def config_flags(argv: Sequence[str]) -> list[str]:
    """`--config-dir` with its value, which the printed commands need too."""
    return [
        argument
        for last, argument in itertools.pairwise(["", *argv])
        if "dir" in (_VALUE_FLAGS.get(argument.partition("=")[0]), _VALUE_FLAGS.get(last))
    ]
