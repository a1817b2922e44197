"""`doctor`"""

import re
import shutil
import sys
from collections import Counter
from collections.abc import Iterator

from rich.table import Table
from rich.text import Text

from runner.cli.help import version_text
from runner.cli.verbs.parser import parser_for
from runner.core.errors import BadInput
from runner.core.hardware import match_preset
from runner.core.plugins import registered
from runner.core.processor import processor_name
from runner.engines.base import Engine, default_interpreter, load_engine
from runner.engines.builds import OLDEST_DRIVERS, Cards, listed
from runner.engines.probe import Interpreter, probe, probe_torch
from runner.launch import machine
from runner.launch.base import load_launcher
from runner.launch.cards import find_cards
from runner.launch.fitness import torch_fault, without_a_build
from runner.reporting.console import console

OK, MISSING, FAULTY = Text("ok", "green"), Text("missing", "yellow"), Text("faulty", "red")
Finding = tuple[str, Text, str]


def main(argv: list[str]) -> int:
    parser = parser_for("doctor")
    parser.add_argument("python", nargs="?", metavar="engine.python=PATH", help="ask this interpreter instead")
    python = parser.parse_args(argv).python
    if python and re.match(r"[\w.]+=", python) and not python.startswith("engine.python="):
        raise BadInput(f"{python[:80]} means nothing to `doctor`, which takes only engine.python=PATH.")
    table = Table.grid(padding=(0, 2))
    for column in range(3):
        table.add_column(overflow="fold", no_wrap=column < 2)
    cards = find_cards()
    for part, state, detail in (
        *_devices(cards),
        *_engines(python and python.removeprefix("engine.python="), cards),
        *_launchers(),
    ):
        table.add_row(part, state, Text(detail))
    console.print(f"{version_text()} on Python {sys.version.split()[0]}", style="bold")
    console.print(table)
    return 0


def _devices(cards: Cards) -> Iterator[Finding]:
    yield "device=cpu", OK, f"{len(machine.usable_cores())} cores of {processor_name()}"
    for (name, memory_gib), count in Counter((gpu.name, gpu.memory_gib) for gpu in machine.visible_gpus()).items():
        preset = match_preset(name, memory_gib)
        known = f"hardware={preset.name}" if preset else "no hardware preset matches, so no MFU or prediction"
        yield "device=cuda", OK, f"{count} x {name}{f', driver {cards.driver}' if cards.driver else ''}; {known}"
    if cards.kinds and not cards.here:
        yield "device=cuda", OK, f"None here, but launcher=slurm reaches {listed(cards.kinds)}."
    elif not machine.visible_gpus():
        yield "device=cuda", MISSING, "No GPU is visible. Small presets run on the CPU; estimates need hardware=NAME."


def _engines(python: str | None, cards: Cards) -> Iterator[Finding]:
    for name in sorted(registered("engine")):
        try:
            if load_engine(name).hidden:
                continue
            if not load_engine(name).measures:
                yield f"engine={name}", OK, "needs no device"
                continue
            interpreter = probe(shutil.which(python) or python if python else default_interpreter(name), name)
            faults = _faults(load_engine(name), interpreter, cards)
        except BadInput as error:
            yield f"engine={name}", MISSING, str(error)
            continue
        yield f"engine={name}", FAULTY if faults else OK, "\n".join([_describe(interpreter, cards), *faults])


def _faults(engine: Engine, interpreter: Interpreter, cards: Cards) -> list[str]:
    fault, of_engine = (
        torch_fault(interpreter, cards),
        engine.diagnose(interpreter.packages, _vendor(interpreter, cards)),
    )
    if of_engine and (hopeless := without_a_build(interpreter, cards)):  # the engine's advice could not help
        return [fault or hopeless]
    return [fault, *of_engine] if fault else of_engine


def _vendor(interpreter: Interpreter, cards: Cards) -> str | None:
    """Where a cluster has both vendors' GPUs, or does not say whose it has, the installed build settles it."""
    built = probe_torch(interpreter.path).build.vendor if cards.kinds and "torch" in interpreter.packages else None
    return built if built and any(card.vendor in (built, None) for card in cards.kinds) else cards.vendor


def _describe(interpreter: Interpreter, cards: Cards) -> str:
    versions = [f"{package} {version}" for package, version in interpreter.packages.items()]
    text = f"{', '.join([*versions, f'Python {interpreter.version}'])} in {interpreter.path}"
    if "torch" not in interpreter.packages:
        return text
    if not interpreter.gpu_build:
        return f"{text} (its torch is for CPUs only)"
    if not cards.here and (oldest := OLDEST_DRIVERS.get(probe_torch(interpreter.path).build.cuda or 0)):
        return f"{text} (it needs NVIDIA's driver {oldest} or later, which `doctor` checks on a GPU node)"
    return text


def _launchers() -> Iterator[Finding]:
    for name in sorted(registered("launcher")):
        try:
            yield f"launcher={name}", OK, load_launcher(name).diagnose()
        except BadInput as error:
            yield f"launcher={name}", MISSING, str(error)
