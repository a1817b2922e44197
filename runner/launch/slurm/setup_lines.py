"""The user's `setup` lines as shell text that ends the job at the first one that fails."""

import functools
import itertools
import shlex
import subprocess

from runner.core.errors import Malformed

SETUP_FAILED = "Meshrunner: setup failed with code"
# Not `set -e`, under which the harmless failures inside `module` or `conda activate` would end the job.
_CHECK = [
    "check_setup() {",
    f'  (($1 == 0 || ${{#BASH_SOURCE[@]}} > 2)) || {{ echo "{SETUP_FAILED} $1 at: $setup_line"; exit "$1"; }}',
    "}",
    "trap 'check_setup $?' ERR",
]


@functools.cache
def checked(lines: tuple[str, ...]) -> list[str]:
    """The trap catches the first half of `a; b`, and the check after each line that of `a && b`."""
    # sbatch reads #SBATCH lines only before the first command.
    comments = list(itertools.takewhile(lambda line: line.startswith("#") and "\n" not in line, lines))
    commands = [
        text
        for command in _whole_commands(lines[len(comments) :])
        for text in (f"setup_line={shlex.quote(' '.join(command.split()))}", command, "check_setup $?")
    ]
    return [*comments, *_CHECK, *commands, "trap - ERR"] if commands else comments


def _whole_commands(lines: tuple[str, ...]) -> list[str]:
    """An `if` or a here-document may take several lines, between which nothing can be put."""
    commands, begun, fault = [], [], ""
    for line in lines:
        begun.append(line)
        if not (fault := _syntax_fault(text := "\n".join(begun))):
            commands.append(text)
            begun = []
    if begun:
        raise Malformed(f"The setup line {begun[0][:80]!r} is not a whole shell command: {fault}.")
    return commands


def _syntax_fault(text: str) -> str:
    if text.endswith("\\"):
        return "it ends in a backslash"
    asked = ["/bin/bash", "-n", "-O", "extglob"]
    # An empty environment: a locale that is not installed would draw a warning too.
    said = subprocess.run(asked, input=text.encode(), env={}, capture_output=True).stderr.decode(errors="replace")
    return said.partition("\n")[0].removeprefix("/bin/bash: ")
