"""The winner's settings, in its engine's own terms."""

from pathlib import Path

from runner.core.result import Result
from runner.core.spec import RunSpec
from runner.core.store import write_atomically
from runner.engines.base import load_engine

WINNER_FOLDER = "winner"


def export(winner: Result, folder: Path) -> list[str]:
    """Writes the files, and gives their paths within the folder."""
    spec = RunSpec.parse(winner.spec)
    files = load_engine(spec.engine.name).export(spec, winner)
    for name, text in files.items():
        (folder / WINNER_FOLDER).mkdir(exist_ok=True)
        write_atomically(folder / WINNER_FOLDER / name, text + "\n")
    return [f"{WINNER_FOLDER}/{name}" for name in files]
