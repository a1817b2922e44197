"""What one command of a script does: bash's builtins, its functions, and the programs that start other commands."""

import posixpath
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import takewhile
from pathlib import Path
from typing import NamedTuple, Protocol

from runner.core.user_files import read_at_most
from runner.engines.scripts import slurm
from runner.engines.scripts.conditions import Status, holds
from runner.engines.scripts.programs import printed
from runner.engines.scripts.state import State, Value
from runner.engines.scripts.unknowns import MARK, Unknown
from runner.engines.scripts.variables import Variables

LARGEST_BYTES = 2**20
DEEPEST = 20
_SHELLS = ("bash", "sh", "zsh")
_SCRIPT_ENDS = (".sh", ".slurm", ".sbatch")
_SUCCEED = (
    ":",
    "true",
    "set",
    "mkdir",
    "touch",
    "chmod",
    "rm",
    "cp",
    "ln",
    "ulimit",
    "module",
    "conda",
    "trap",
    "wait",
)
_ACTIVATES = re.compile(r"activate|\.bashrc|\.bash_profile|profile(\.d/.*)?$|conda\.sh|/lmod/|setvars\.sh")
"""A file that sets a job's software up, and none of its settings."""


class Gone(Exception):
    """The branch that is being followed goes no further from here."""


class CommandEffect(NamedTuple):
    status: Status = True
    printed: str = ""


@dataclass(frozen=True)
class Started:
    """A program that the script would start."""

    argv: Sequence[str]
    """After the words of whatever started the shell that starts it, such as `srun ... bash -c`."""
    line: int
    state: State
    allocation: Mapping[str, str]
    """The options of sbatch."""


class Statements(Protocol):
    variables: Variables
    line: int
    left: dict[str, list[State]]

    def run_text(self, text: str, where: str | None = None) -> Status: ...

    def frame(self, kind: str, run: Callable[[], object]) -> None: ...

    def subshell(self, run: Callable[[], object]) -> None: ...

    def fault(self, what: str) -> Exception: ...


def script_text(path: Path) -> str:
    text = read_at_most(path, LARGEST_BYTES, limit_of="a script").decode("utf-8-sig", errors="replace")
    return MARK.sub("?", text.replace("\r\n", "\n"))


def _command_text_at(words: Sequence[str]) -> int | None:
    """The place after a shell's own `-c`. One that follows a script's name is the script's."""
    options = takewhile(lambda word: not word.endswith(_SCRIPT_ENDS), words[:-1])
    return next((place for place, flag in enumerate(options, 1) if re.fullmatch(r"-[a-z]*c", flag)), None)


def _settings_in(starter: Sequence[str]) -> dict[str, str]:
    """As in `env TP=4`, `docker run -e TP=4` or `sbatch --export=ALL,TP=4`."""
    listed = (re.split(r",(?=\w+=)", word.removeprefix("--export=")) for word in starter)
    return {found[1]: found[2] for words in listed for word in words if (found := re.fullmatch(r"(\w+)=(.*)", word))}


class Commands:
    def __init__(self, shell: Statements, script: Path) -> None:
        self.functions: dict[str, Callable[[], Status]] = {}
        self.started: list[Started] = []
        """Those with a flag, since only they can be a launch."""
        self.exits: list[int] = []
        self._shell, self._variables, self._folder = shell, shell.variables, script.absolute().parent
        self._outer: list[str] = []
        self._allocation: dict[str, str] = {}
        self._locals: list[dict[str, Value | None]] = []
        self._depth, self._script = 0, script
        shell.variables.state.variables.setdefault("PWD", (str(Path.cwd()),))

    def run_script(self, text: str, name: str, arguments: Sequence[str], options: Sequence[str] = ()) -> None:
        """In the present shell. `options` are those that sbatch was given."""
        if asked := slurm.options([*slurm.directives(text), *options]):
            self._allocation, self._variables.under_slurm = asked, True
            of_the_job = slurm.job_variables(asked).items()
            self._variables.state.variables |= {key: (self._variables.given.get(key, n),) for key, n in of_the_job}
        self._variables.state.arguments = tuple(arguments)
        self._variables.state.variables |= {"0": (name,), "BASH_SOURCE": (name,)}
        self._shell.run_text(text, name)

    def run(self, argv: Sequence[str], given: str | None) -> CommandEffect:
        """`given` is its standard input."""
        while argv and not self._variables.resolved(argv[0]):
            argv = argv[1:]
        if self._depth > DEEPEST:
            raise self._shell.fault(f"nests functions or scripts over {DEEPEST} deep")
        self._depth += 1
        try:
            return self._outcome(argv[0], list(argv[1:]), given) if argv else CommandEffect()
        finally:
            self._depth -= 1

    def make_local(self, name: str, *, keeps_value: bool) -> None:
        """An assignment to it may still read the outer value."""
        if self._locals and name not in self._locals[-1]:
            variables = self._variables.state.variables
            self._locals[-1][name] = variables.get(name)
            variables |= {} if keeps_value else {name: ()}

    def declare(self, words: Sequence[str]) -> set[str]:
        """As in `export "$setting"`. Gives the names."""
        for name, equals, value in (word.partition("=") for word in words):
            if MARK.search(self._variables.resolved(name)):
                self._lose_track(f"the export on line {self._shell.line}")
            elif equals:
                self._variables.set(name, value)
        return {word.partition("=")[0] for word in words}

    def path_of(self, path: str) -> str:
        here = "" if MARK.match(path) else str(self._variables.parameter("PWD"))
        return posixpath.normpath(posixpath.join(here, path))

    def config(self, path: str, state: State | None = None) -> str | None:
        """What the script has written there, or else a JSON file that is here."""
        outer, self._variables.state = self._variables.state, state or self._variables.state
        written = self._variables.state.files.get(self.path_of(path))
        found = self._find(path) if written is None and path.endswith(".json") else None
        self._variables.state = outer
        return script_text(found) if found else written

    def _find(self, path: str) -> Path | None:
        """A script is started from its own folder, or from one above. One whose folder is unknown may be beside it."""
        known = MARK.split(path)[-1].lstrip("/") if MARK.search(path) else path.removeprefix(f"{Path.cwd()}/")
        places = [Path(self.path_of(path)), *(folder / known for folder in (self._folder, *self._folder.parents[:3]))]
        return next((place for place in places if posixpath.isfile(place)), None)

    def _outcome(self, name: str, words: list[str], given: str | None) -> CommandEffect:
        shell, variables, state = self._shell, self._variables, self._variables.state
        if name.startswith("--"):
            raise shell.fault(f"starts with {name[:40]}, so the line before it does not end in a bare backslash")
        if name in self.functions:
            return CommandEffect(self._call(name, words))
        match name, words:
            case "exit", _:
                self.exits.append(shell.line)
                raise Gone
            case (("break" | "continue"), [loops]) if loops != "1":
                raise shell.fault(f"has a `{name}` out of several loops, which cannot be read without running it")
            case (("return" | "break" | "continue"), _):
                shell.left[name].append(state)
                raise Gone
            case "eval", _:
                return CommandEffect(shell.run_text(" ".join(words)))
            case (("source" | "."), [path, *arguments]):
                self._source(path, arguments)
            case (("cd" | "pushd"), [*_, path]):
                variables.state.variables["PWD"] = (self.path_of(path),)
            case "shift", _:
                state.arguments = state.arguments[int(words[0]) if "".join(words).isdecimal() else 1 :]
            case "set", ["--", *arguments]:
                state.arguments = tuple(arguments)
            case "set", _ if sign := re.search(r"(?:^| )([-+])(?:[a-z]*a|[a-z]*o allexport)", " ".join(words)):
                state.exports_all = sign[1] == "-"
            case "let", _:
                variables.arithmetic(",".join(words))
            case "test", _:
                return CommandEffect(holds(words, variables, patterns=False))
            case "getopts", _ if not state.arguments:
                return CommandEffect(False)
            case (("read" | "readarray" | "mapfile" | "getopts"), _) | ("printf", ["-v", *_]):
                unknown = Unknown(f"what `{name}` gives on line {shell.line}")
                for target in [*filter(str.isidentifier, words), *["OPTARG"] * (name == "getopts")]:
                    variables.set(target, variables.unknowns.mark(unknown))
                return CommandEffect(unknown)
            case "false", _:
                return CommandEffect(False)
            case _ if name not in _SUCCEED:
                return self._program([name, *words], given)
        return CommandEffect()

    def _call(self, name: str, words: Sequence[str]) -> Status:
        variables, outer = self._variables, self._variables.state.arguments
        variables.state.arguments = tuple(words)
        self._locals.append({})
        try:
            self._shell.frame("return", self.functions[name])
        finally:
            for local, value in self._locals.pop().items():
                variables.state.variables.pop(local, None)
                variables.state.variables |= {} if value is None else {local: value}
        variables.state.arguments = outer
        return Unknown(f"what {name} returns")

    def _source(self, path: str, arguments: Sequence[str]) -> None:
        if _ACTIVATES.search(path):
            return
        if found := self._find(path):
            outer = self._variables.state.arguments
            self._variables.state.arguments = tuple(arguments) or outer
            self._shell.frame("return", lambda: self._shell.run_text(script_text(found), str(found)))
            if arguments:
                self._variables.state.arguments = outer
        else:
            self._lose_track(f"{MARK.sub('...', posixpath.basename(path))[:60]} (sourced, and not found here)")

    def _lose_track(self, culprit: str) -> None:
        """It may have set any variable, but for those that the user or Slurm gave."""
        state, given = self._variables.state, self._variables.given
        kept = (name for name in state.variables if name in ("0", "BASH_SOURCE", "PWD") or name.startswith("SLURM"))
        state.variables = {name: state.variables[name] for name in kept} | {name: (given[name],) for name in given}
        state.unread = culprit

    def _program(self, argv: Sequence[str], given: str | None) -> CommandEffect:
        if (output := printed(argv, given, self._variables, self.config)) is not None:
            return CommandEffect(True, output)
        name = posixpath.basename(MARK.sub("...", argv[0]))[:40]
        if name == "tee" and given is not None:
            self._variables.state.files[self.path_of(argv[-1])] = given
        elif name == "sed" and any(word.startswith("-i") for word in argv):
            edited = self._variables.unknowns.mark(Unknown(f"the edit on line {self._shell.line}"))
            self._variables.state.files[self.path_of(argv[-1])] = edited
        elif not self._runs_a_script(argv, given) and name != "printf" and any(word[:2] == "--" for word in argv):
            state = self._variables.state.copy()
            self.started.append(Started([*self._outer, *argv], self._shell.line, state, self._allocation))
        unknown = Unknown(f"what `{name}` gives on line {self._shell.line}")
        return CommandEffect(unknown, self._variables.unknowns.mark(unknown))

    def _runs_a_script(self, argv: Sequence[str], given: str | None) -> bool:
        """Follows `bash -c TEXT`, `bash FILE` and `sbatch`, whatever starts them."""
        for place, word in enumerate(argv):
            program, rest = posixpath.basename(word), argv[place + 1 :]
            if program in _SHELLS and (text_at := _command_text_at(rest)):
                self._inside(argv[:place], partial(self._run_command_text, *rest[text_at:]))
                return True
            if program.endswith(_SCRIPT_ENDS) and not any(one.endswith(".py") for one in argv[:place]):
                written = self._variables.state.files.get(self.path_of(word))
                found = self._find(word) if written is None else None
                if found and found.samefile(self._script):  # it queues its own next job
                    return True
                if text := script_text(found) if found else written:
                    options = argv[1:place] if argv[0] == "sbatch" else ()
                    self._inside(argv[:place], lambda: self.run_script(text, str(found or word), rest, options))  # noqa: B023
                    return True
        if argv[0] == "sbatch" and given:
            self._inside((), lambda: self.run_script(given, "its batch script", (), argv[1:]))
            return True
        return False

    def _run_command_text(self, text: str, _name: str = "", *arguments: str) -> None:
        """As `bash -c TEXT NAME ARGUMENTS` does."""
        self._variables.state.arguments = arguments
        self._shell.run_text(text)

    def _inside(self, starter: Sequence[str], run: Callable[[], object]) -> None:
        outer, allocation, under_slurm = self._outer, self._allocation, self._variables.under_slurm
        self._outer, self._variables.under_slurm = [*outer, *starter], under_slurm or "srun" in starter

        def in_a_new_process() -> None:
            self._variables.start_process(_settings_in(starter))
            run()

        try:
            self._shell.subshell(in_a_new_process)
        finally:
            self._outer, self._allocation, self._variables.under_slurm = outer, allocation, under_slurm
