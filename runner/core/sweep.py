"""A sweep's folder: its frozen points and their results. A single run is a sweep of one, kept at the top."""

import contextlib
import json
import os
from collections.abc import Sequence
from pathlib import Path

from runner.core.errors import BadInput, NewerFormat
from runner.core.locks import locked
from runner.core.point import FORMAT, LAUNCH_LOG, POINT_FILE, Point
from runner.core.result import Result, Status
from runner.core.store import RESULT_FILE, read_result, read_versioned, write_atomically, write_result

SWEEP_FILE = "sweep.json"
TABLE_FILE = "results.csv"
_CANCEL_FILE = ".cancel"
_LEFT_BY_AN_ATTEMPT = (RESULT_FILE, "ranks", LAUNCH_LOG, "job.json", "rendezvous.json")


def refuse_used(folder: Path) -> None:
    if folder.exists() and not folder.is_dir():
        raise BadInput(f"out={folder} is a file. Give a new or empty folder.")
    if any((folder / name).exists() for name in (RESULT_FILE, SWEEP_FILE, TABLE_FILE)) or any(
        folder.glob(f"*/{RESULT_FILE}")
    ):
        resuming = f", or go on with `resume {folder}`" * (folder / SWEEP_FILE).exists()
        raise BadInput(f"out={folder} holds results already. Give a new folder{resuming}.")


def shelve_attempt(folder: Path) -> None:
    """Moves what an earlier try left in a point's folder to `attempts/N`, so that nothing is lost or read again."""
    if left := [folder / name for name in _LEFT_BY_AN_ATTEMPT if (folder / name).exists()]:
        shelf = folder / "attempts" / str(len(list(folder.glob("attempts/*"))) + 1)
        shelf.mkdir(parents=True, exist_ok=True)
        for path in reversed(left):  # the result last: while it is there, the point is not taken to be running
            path.replace(shelf / path.name)


class Sweep:
    def __init__(self, folder: Path, identity: str, points: list[Point], *, single: bool) -> None:
        self.folder, self.identity, self.points, self.single = folder, identity, points, single
        self.damaged: dict[int, str] = {}
        """Why a point's result could not be read."""
        self._results: dict[int, Result] = {}
        self.last_cancel = self._cancel_stamp()
        """What stood in the folder when this command began."""

    @classmethod
    def create(cls, folder: Path, points: Sequence[Point], *, single: bool = False) -> "Sweep":
        """Claims a folder, and freezes the points into it."""
        refuse_used(folder)
        sweep = cls(folder.absolute(), os.urandom(4).hex(), [], single=single)
        try:
            folder.mkdir(parents=True, exist_ok=True)
            with sweep.locked():
                refuse_used(folder)  # again, now that no other command can be doing the same
                sweep.extend(points)
        except OSError as error:
            raise BadInput(f"out={folder} cannot be written: {error.strerror}.") from None
        return sweep

    @classmethod
    def open(cls, folder: Path) -> "Sweep":
        if not (folder / SWEEP_FILE).exists():
            raise BadInput(f"{folder} holds no run or sweep: it has no {SWEEP_FILE}. Give the folder that was `out=`.")
        stored = read_versioned(folder / SWEEP_FILE, FORMAT)
        points = [Point.parse(point, f"{folder / SWEEP_FILE} is damaged: ") for point in stored["points"]]
        return cls(folder.absolute(), stored["identity"], points, single=stored["single"])

    @property
    def rehearses(self) -> bool:
        return bool(self.points and self.points[0].rehearsal)

    def extend(self, points: Sequence[Point]) -> None:
        self.points += points
        newest = max((point.format for point in self.points), default=1)
        head = json.dumps({"format": newest, "identity": self.identity, "single": self.single})[:-1]
        rows = ",\n".join(point.model_dump_json() for point in self.points)
        write_atomically(self.folder / SWEEP_FILE, f'{head}, "points": [\n{rows}\n]}}\n')

    def locked(self, name: str = "sweep", *, wait: bool = True) -> contextlib.AbstractContextManager[int]:
        return locked(self.folder / f".{name}.lock", wait=wait)

    def cancel(self) -> None:
        """Tells every command that has this sweep open, and none that opens it later."""
        write_atomically(self.folder / _CANCEL_FILE, os.urandom(8).hex(), durable=False)

    @property
    def cancelled(self) -> bool:
        return self._cancel_stamp() != self.last_cancel

    def _cancel_stamp(self) -> bytes:
        try:
            return (self.folder / _CANCEL_FILE).read_bytes()
        except OSError:
            return b""

    def point_folder(self, number: int) -> Path:
        return self.folder if self.single else self.folder / str(number)

    def result(self, number: int, *, fresh: bool = False) -> Result | None:
        if fresh:
            self._results.pop(number, None)
        if number not in self._results and (self.point_folder(number) / RESULT_FILE).exists():
            try:
                self._results[number] = read_result(self.point_folder(number))
                self.damaged.pop(number, None)
            except NewerFormat:
                raise
            except BadInput as error:
                self.damaged[number] = str(error)
        return self._results.get(number)

    def results(self) -> dict[int, Result]:
        return {number: result for number in range(len(self.points)) if (result := self.result(number))}

    def settle(self, number: int, status: Status, reason: str | None) -> None:
        """Ends a point that did not write a result of its own."""
        point = self.points[number]
        result = point.ended(status, reason)
        write_result(self.point_folder(number), result, replace=point.status is not None)
        if point.status is not None:
            self._results[number] = result

    def reopen(self, number: int) -> None:
        shelve_attempt(self.point_folder(number))
        self._results.pop(number, None)
        self.damaged.pop(number, None)


def load_results(folder: Path) -> tuple[dict[Path, Result], list[str]]:
    """Every result in a folder of any kind, by its own folder; and what is wrong with each that cannot be read."""
    results, faults = {}, []
    for place, below, files in os.walk(folder):
        is_run = RESULT_FILE in files or POINT_FILE in files
        below[:] = [] if is_run else sorted(below, key=lambda name: (len(name), name))
        if RESULT_FILE in files:
            try:
                results[Path(place)] = read_result(Path(place))
            except BadInput as error:
                faults.append(str(error))
    return results, faults
