"""The training job that a script starts: its program, its flags and its count of ranks."""

import contextlib
import posixpath
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from runner.core.errors import BadInput
from runner.engines.scripts import slurm
from runner.engines.scripts.commands import Gone, Started, script_text
from runner.engines.scripts.shell import Shell
from runner.engines.scripts.unknowns import MARK, Unknown, Unknowns
from runner.engines.scripts.variables import Variables

_TORCHRUN = ("torchrun", "torch.distributed.run", "torch.distributed.launch", "ft_launcher")


@dataclass(frozen=True)
class Launch:
    """Any text in it may hold marks of `unknowns`."""

    program: str
    argv: Sequence[str]
    """What follows the program."""
    ranks: str
    ranks_a_node: str
    """Empty where the script does not say."""
    line: int
    environment: Mapping[str, str]
    read: Callable[[str], str | None]
    """The text of a config that it names."""
    unknowns: Unknowns
    taken_as_unset: Sequence[str]


def read_launches(
    path: Path, given: Mapping[str, str], arguments: Sequence[str], is_launch: Callable[[str], bool]
) -> list[Launch]:
    """Those of the commands that have a flag for which `is_launch` holds. Raises BadInput where there is none."""
    shell = Shell(path, given)
    try:
        with contextlib.suppress(Gone):
            shell.commands.run_script(script_text(path), str(path), arguments)
    except RecursionError:
        raise BadInput(f"{path} nests its statements too deeply to be read.") from None
    launches = [_launch(shell, one) for one in shell.commands.started if _has(one.argv, shell.variables, is_launch)]
    if not launches:
        raise BadInput(f"{path} {_why_none(shell)}")
    return launches


def _has(words: Sequence[str], variables: Variables, is_launch: Callable[[str], bool]) -> bool:
    unknowns = dict.fromkeys(variables.unknowns.within("".join(words)))
    choices = [word for unknown in unknowns for choice in unknown.choices for word in choice.split()]
    return any(map(is_launch, [*words, *choices]))


def _why_none(shell: Shell) -> str:
    unset = ", ".join(list(shell.variables.taken_as_unset)[:6])
    advice = "Give its arguments after --" + f", or the variables that it reads ({unset}) as env.NAME=" * bool(unset)
    if unread := shell.variables.state.unread:
        return f"starts no training job itself, though {unread} may. Put that file beside it."
    if exits := shell.commands.exits:
        return f"exits on line {exits[-1]}, before it starts a training job. {advice}."
    return "starts no program with Megatron's flags, such as --num-layers. Give the script that does."


def _launch(shell: Shell, started: Started) -> Launch:
    argv, variables = started.argv, shell.variables
    modules = (n for n, word in enumerate(argv) if n and argv[n - 1] == "-m" and word not in _TORCHRUN)
    place = next((n for n, word in enumerate(argv) if word.endswith(".py")), next(modules, None))
    if place is None:
        unknown = next(iter(variables.unknowns.within("".join(argv))), None)
        cause = (
            f": it may depend on {unknown.origin}. Give {unknown.way_out() or 'it in the script'}" if unknown else ""
        )
        raise BadInput(f"Line {started.line} has Megatron's flags, and no Python program for them{cause}.")
    ranks, each = _ranks(argv[:place], started.allocation, variables)
    assigned = dict(word.split("=", 1) for word in argv[:place] if re.match(r"[A-Z_]+=", word))
    return Launch(
        program=posixpath.basename(MARK.sub("", argv[place])),
        argv=argv[place + 1 :],
        ranks=ranks,
        ranks_a_node=each,
        environment={name: " ".join(value) for name, value in started.state.variables.items()} | assigned,
        line=started.line,
        read=partial(shell.commands.config, state=started.state),
        unknowns=variables.unknowns,
        taken_as_unset=list(variables.taken_as_unset),
    )


def _ranks(words: Sequence[str], allocation: Mapping[str, str], variables: Variables) -> tuple[str, str]:
    """In all, and on each node. The innermost launcher decides."""
    names = [posixpath.basename(word) for word in words]

    def options_of(*programs: str) -> dict[str, str] | None:
        place = max((n for n, name in enumerate(names) if name in programs), default=None)
        return None if place is None else slurm.options([word.replace("_", "-") for word in words[place + 1 :]])

    def unknown(origin: str) -> str:
        return variables.unknowns.mark(Unknown(origin))

    def product(*factors: str) -> str:
        for factor in factors:
            if not (factor.isdecimal() or MARK.search(factor)):
                return unknown(f"`{factor[:40]}`, which is no count")
        return variables.arithmetic("*".join(factors))

    # An option of the launcher that is not known may be the one that counts.
    unsure = [variables.unknowns.whole(word) for n, word in enumerate(words) if not words[n - 1].startswith("-")]
    hidden = next((one for one in unsure if one and (one.choices or not one.unset)), None)
    if (given := options_of(*_TORCHRUN)) is not None:
        if hidden and not given.keys() >= {"nnodes", "nproc-per-node"}:
            return variables.unknowns.mark(hidden), ""
        each = given.get("nproc-per-node", "1")
        least, _, most = given.get("nnodes", "1").partition(":")
        return product(least if most in ("", least) else f"{least}:{most}", each), each
    if (given := options_of("deepspeed")) is not None:
        nodes = given.get("num-nodes", unknown("the hostfile") if "hostfile" in given or "-H" in words else "1")
        each = given.get("num-gpus", unknown("how many GPUs `deepspeed` finds"))
        return product(nodes, each), each
    if options_of("mpirun", "mpiexec") is not None:
        counts = (words[n + 1] for n, word in enumerate(words[:-1]) if word in ("-np", "-n", "--np"))
        return product(next(counts, unknown("how many slots `mpirun` finds"))), ""
    if (given := options_of("srun")) is not None:
        overruled = {"ntasks"} if given.keys() & {"nodes", "ntasks-per-node"} else set()
        asked = {key: value for key, value in allocation.items() if key not in overruled} | given
        count = slurm.tasks(asked) or unknown("how many tasks `srun` starts")
        return product(*count.split("*")), asked.get("ntasks-per-node", "")
    return variables.unknowns.mark(hidden or Unknown("how the script is started")), ""
