"""Whether an interpreter's torch can use given GPUs and, where it cannot, the command that mends that."""

import shlex
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from runner.core.paths import CHECKOUT
from runner.core.spec import RunSpec
from runner.engines.builds import DEVICES, OLDEST_DRIVERS, PIP_WORDS, Build, Card, Cards, listed, suitable, why_none
from runner.engines.probe import Interpreter, Torch, probe_for, probe_torch
from runner.launch import machine
from runner.launch.cards import local_cards

_VENDORS = {"nvidia": "NVIDIA's GPUs", "amd": "AMD's GPUs", None: "CPUs only"}


def gpu_refusal(spec: RunSpec) -> str | None:
    """Why this run's torch can use none of this machine's GPUs, if so. None where the machine shows no GPU."""
    interpreter = probe_for(spec)  # an interpreter that lacks the engine is refused with or without GPUs
    if not machine.visible_gpus() or "torch" not in interpreter.packages:
        return None
    cards = local_cards()
    if not cards.kinds:  # NVML answers where nvidia-smi is missing
        cards = Cards((Card(machine.visible_gpus()[0].name, None, None),))
    if spec.env.keys() & {"LD_LIBRARY_PATH", "LD_PRELOAD", "VLLM_ENABLE_CUDA_COMPATIBILITY"}:
        cards = replace(cards, driver=None)  # the run may load a newer driver library than the probe did
    usable = any(not _fault(probe_torch(interpreter.path), cards, [card]) for card in cards.kinds)
    return None if usable else torch_fault(interpreter, cards)


def torch_fault(interpreter: Interpreter, cards: Cards) -> str | None:
    """What keeps an interpreter's torch from some of these GPUs, and how to mend that."""
    if not cards.kinds or "torch" not in interpreter.packages:
        return None
    torch = probe_torch(interpreter.path)
    # One torch serves one vendor, so on a cluster that has both, either will do.
    served = [card for card in cards.kinds if torch.build.vendor and card.vendor in (torch.build.vendor, None)]
    served = served or list(cards.kinds)
    if not (fault := _fault(torch, cards, served)):
        return None
    lacking = replace(cards, kinds=tuple(card for card in served if _fault(torch, cards, [card])))
    return f"The torch of {interpreter.path} {fault}. {_remedy(interpreter, cards, lacking)}"


def _fault(torch: Torch, cards: Cards, kinds: Sequence[Card]) -> str | None:
    build, has = torch.build, "this machine has" if cards.here else "the cluster has"
    if build.vendor is None or any(card.vendor not in (build.vendor, None) for card in kinds):
        return f"is built for {_VENDORS[build.vendor]}, and {has} {listed(kinds)}"
    if build.cuda and not cards.driver_runs(build.cuda) and torch.driver_cuda < build.cuda:
        needed = f"needs NVIDIA's driver {OLDEST_DRIVERS[build.cuda]} or later"
        return f"is built for CUDA {build.cuda}, which {needed}, and {has} {cards.driver}"
    if left_out := [card for card in kinds if not build.has_kernels(card)]:
        return f"has no kernels for {listed(left_out)}, which {has}"
    return None


def without_a_build(interpreter: Interpreter, cards: Cards) -> str | None:
    """Why nothing that could be installed would put this interpreter's engine on these GPUs, if so."""
    return None if suitable(_package(interpreter), cards.vendor, cards) else why_none(_package(interpreter), cards)


def _package(interpreter: Interpreter) -> str:
    """An engine that is built against one torch brings it, and so is what has to be installed."""
    return next((package for package in PIP_WORDS if package != "torch" and package in interpreter.packages), "torch")


def _remedy(interpreter: Interpreter, cards: Cards, lacking: Cards) -> str:
    package, vendor = _package(interpreter), lacking.vendor
    for build in suitable(package, vendor, cards):
        if gained := [card for card in lacking.kinds if build.has_kernels(card)]:
            serves_all = all(build.has_kernels(card) for card in cards.kinds if card.vendor == vendor)
            opening = "Run" if serves_all else f"No build serves all the GPUs. For {listed(gained)}, run"
            return f"{opening} `{_command(interpreter, package, build)}`."
    return why_none(package, lacking)


def _command(interpreter: Interpreter, package: str, build: Build) -> str:
    """`make` for the environments that it built, and pip for any other."""
    if Path(interpreter.path).absolute().parent.parent not in (CHECKOUT / ".venv", CHECKOUT / f".venv-{package}"):
        return shlex.join([interpreter.path, "-m", "pip", "install", *PIP_WORDS[package][build]])
    if build == suitable(package, build.vendor, Cards())[0]:
        return f"make engines DEVICE={DEVICES[build.vendor]}"
    # The exact build, since the command may be run on a login node, which cannot see the driver.
    return f"make engines {'' if package == 'torch' else f'{package.upper()}_'}DEVICE={build.name}"
