"""Reads the log of Megatron-LM, Megatron-DeepSpeed, Megatron Bridge, NeMo 2, Primus or a fork, from 2021 on."""

import math
import re
from bisect import bisect_left
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from runner.core.progress import doing
from runner.engines.logs import megatron_arguments, megatron_endings
from runner.engines.logs.megatron_arguments import Listing, with_all_dots
from runner.engines.logs.megatron_timers import Timers
from runner.engines.logs.text import blocks, lines_with

GIB = 2**30
_MARKS = (
    *("iteration", " memory (", "Effective Tera", "skipped=", "- arguments -"),
    *("] datetime", "Trainer.fit` stopped", *megatron_arguments.MARKS, *megatron_endings.MARKS),
)
_COLOUR = re.compile(r"\x1b\[[0-9;]*m")
_ITERATION = re.compile(r"iteration[\s:]*(\d{1,18})\s*/[^|]{0,40}\|")
_STRAY_TIME = re.compile(r"elapsed time per iteration[^|:]{0,8}:")
_NEMO_TIME = "train step timing in s"
_TIME_UNITS_S = {
    **{f"elapsed time per iteration {unit}": 1e-3 for unit in ("(ms)", "ms")},
    **{f"elapsed time per iteration {unit}": 1.0 for unit in ("(s)", "s")},
    _NEMO_TIME: 1.0,
}
_LOSS_NAMES = ("lm loss", "lm-loss", "loss", "reduced train loss")
_TFLOPS_NAMES = ("throughput per gpu (tflop/s/gpu)", "tflops", "tflops per gpu")
_FINISHED = re.compile(r"\[after training is done\]|\[exiting program |trainer\.fit` stopped")
_MEMORY = re.compile(r"(?:\[rank (\d{1,9})\] \()?after \d+ iterations\)? memory \((mb|gb)\)((?: \| [a-z -]+: [\d.]+)+)")
_MEMORY_NAMES = {
    "max allocated": "peak_memory_gib",
    "mem-max-allocated-gigabytes": "peak_memory_gib",
    "max reserved": "peak_reserved_gib",
    "mem-max-reserved-gigabytes": "peak_reserved_gib",
}
_NEMO_MEMORY_NAMES = {
    "max memory allocated": "peak_memory_gib",
    "max memory reserved": "peak_reserved_gib",
}
_MEMORY_UNITS_BYTES = {"mb": 2**20, "gb": 1e9}  # as report_memory of Megatron-LM and of Megatron Bridge divide
_DEEPSPEED_SKIPS = re.compile(r"step=(\d{1,18}), skipped=(\d{1,18})")
_OLD_TFLOPS = re.compile(r"effective tera flops per gpu: (\d+\.?\d*)")


class LoggedIteration(NamedTuple):
    """One line of progress. With a log interval above 1, its figures are means over the steps since the last."""

    number: int
    seconds: float
    loss: float | None
    """NaN where a whole line has none: Megatron prints a loss only if it compares as above zero."""
    grad_norm: float | None
    tflops: float | None
    loss_scale: float | None
    global_batch: int | None
    seq_len: int | None
    skipped: bool

    @property
    def values(self) -> dict[str, float]:
        """By the names of their metrics. A long log could not afford to keep these."""
        figures = (("loss", self.loss), ("grad_norm", self.grad_norm), ("megatron_tflops_per_gpu", self.tflops))
        return {name: value for name, value in figures if value is not None}


class Unread(NamedTuple):
    """A step's line whose time could not be read."""

    after: int
    """How many lines were read before it."""
    number: int | None
    text: str


@dataclass
class MegatronLog:
    """One start of the training script."""

    listing: Listing = field(default_factory=Listing)
    iterations: list[LoggedIteration] = field(default_factory=list)
    unread: list[Unread] = field(default_factory=list)
    memory: dict[int, dict[str, float]] = field(default_factory=dict)
    """By rank. Megatron prints it for the first data-parallel replica."""
    deepspeed: bool = False
    nemo: bool = False
    error: tuple[str, str] | None = None
    """The status and the text of what ended it after its last iteration."""
    finished: bool = False
    earlier_starts: int = 0
    timers: Timers = field(default_factory=Timers)


def read_megatron_log(path: Path) -> MegatronLog:
    """Of a log that several starts were appended to, the last that got anywhere."""
    reader = _Reader()
    for block in blocks(path):
        plain = _COLOUR.sub("", block) if "\x1b" in block else block
        for line in lines_with(with_all_dots(plain.replace("\N{NO-BREAK SPACE}", " ")), _MARKS):
            reader.take(line)
        reader.log.timers.take(plain)
        doing(f"Reading the log: {len(reader.log.iterations):,} steps")
    return reader.log if _got_anywhere(reader.log) or not reader.earlier else reader.earlier


def _got_anywhere(log: MegatronLog) -> bool:
    return bool(log.iterations or log.unread or log.error)


class _Reader:
    def __init__(self) -> None:
        self.log = MegatronLog()
        self.earlier: MegatronLog | None = None
        self._deepspeed_skips = (0, 0)
        self._skipped: set[int] = set()
        self._endings = megatron_endings.Endings()

    def take(self, printed: str) -> None:
        line = printed.lower()
        if "iteration" in line and self._took_steps(line, printed):
            if not line.rstrip().endswith("|"):  # another rank's words may follow
                self._note_ending(printed.rpartition("|")[2])
        elif "- arguments -" in line:
            self._restart(Listing())
        elif "[before the start of training step]" in line and self.log.iterations:
            self._restart(self.log.listing)
        elif _FINISHED.search(line):
            self.log.finished, self.log.error = True, None
        elif "skipped=" in line and (skips := _DEEPSPEED_SKIPS.search(line)):
            self._note_skips(int(skips[1]), int(skips[2]))
        elif "effective tera" in line and self.log.iterations and (rate := _OLD_TFLOPS.search(line)):
            self.log.iterations[-1] = self.log.iterations[-1]._replace(tflops=float(rate[1]))
        elif not self.log.listing.take(line):
            self._note_ending(printed)
        if " memory (" in line:  # ranks print at once, so these share lines with each other and with anything else
            self._note_memory(line)

    def _took_steps(self, line: str, printed: str) -> bool:
        before, *steps = _ITERATION.split(line.replace("=", ":").replace("_", " "))
        for number, rest in zip(map(int, steps[::2]), steps[1::2], strict=True):
            nemo = _NEMO_TIME in rest
            # Megatron ends each field with a bar, so one that has none may be cut short. NeMo ends with a field.
            fields = _numbers(rest.split("|")[: None if nemo else -1])
            if iteration := _iteration(number, fields):
                self._add(iteration)
                if nemo:
                    self.log.nemo = True
                    self._note_peaks(0, fields, _NEMO_MEMORY_NAMES, 1)
            else:
                self._note_unread(number, printed)
        if stray := not steps and _STRAY_TIME.search(before):
            self._note_unread(None, printed)
        return bool(steps or stray)

    def _note_unread(self, number: int | None, printed: str) -> None:
        read, unread = len(self.log.iterations), self.log.unread
        # Another rank printed it too, or this is the second half of a line that other output broke in two.
        last = unread[-1].number if unread and unread[-1].after == read else None
        if (last is None or number not in (last, None)) and not (read and number == self.log.iterations[-1].number):
            unread.append(Unread(read, number, " ".join(printed[:1000].split())[:200]))

    def _restart(self, listing: Listing) -> None:
        if _got_anywhere(self.log):
            self.earlier = self.log
        starts = self.earlier.earlier_starts + 1 if self.earlier else 0
        self.log = MegatronLog(listing, earlier_starts=starts)
        self._skipped, self._deepspeed_skips = set(), (0, 0)
        self._endings = megatron_endings.Endings()

    def _add(self, iteration: LoggedIteration) -> None:
        last = self.log.iterations[-1].number if self.log.iterations else -1
        if iteration.number == last or (iteration.number < last and self._was_read(iteration)):
            return  # another rank, or a second logger, printed it too
        if iteration.number < last:
            self._restart(self.log.listing)
        # Megatron-DeepSpeed long counted no skips itself.
        skipped = any(step <= iteration.number for step in self._skipped)
        self._skipped = {step for step in self._skipped if step > iteration.number}
        self.log.iterations.append(iteration._replace(skipped=True) if skipped else iteration)
        if self.log.unread and self.log.unread[-1].number == iteration.number:
            self.log.unread.pop()
        self._endings.step()
        self.log.finished = False
        self._tell_ending()

    def _was_read(self, iteration: LoggedIteration) -> bool:
        read = self.log.iterations[bisect_left(self.log.iterations, iteration.number, key=lambda one: one.number)]
        return (read.number, read.seconds) == (iteration.number, iteration.seconds)

    def _note_skips(self, step: int, total: int) -> None:
        last_step, last_total = self._deepspeed_skips
        printed = self.log.iterations[-1].number if self.log.iterations else 0
        if total > last_total and last_step >= printed:
            self._skipped.add(step)
        self._deepspeed_skips, self.log.deepspeed = (step, total), True

    def _note_ending(self, printed: str) -> None:
        if not self.log.finished:
            self._endings.take(printed)
            self._tell_ending()

    def _tell_ending(self) -> None:
        best = self._endings.best
        self.log.error = (best.status, best.text) if best else None

    def _note_memory(self, line: str) -> None:
        for rank, unit, fields in _MEMORY.findall(line):
            self._note_peaks(int(rank or 0), _numbers(fields.split("|")), _MEMORY_NAMES, _MEMORY_UNITS_BYTES[unit])

    def _note_peaks(self, rank: int, fields: dict[str, float], names: dict[str, str], unit_bytes: float) -> None:
        for name, metric in names.items():
            if 0 < (amount := fields.get(name, 0)) < math.inf:  # a CPU run prints zeros
                peaks = self.log.memory.setdefault(rank, {})
                peaks[metric] = max(peaks.get(metric, 0), amount * unit_bytes / GIB)


def _numbers(fields: list[str]) -> dict[str, float]:
    return dict(filter(None, map(_named_number, fields)))


@lru_cache(maxsize=2**14)
def _named_number(text: str) -> tuple[str, float] | None:
    """Most fields repeat from line to line, and the steps of a long log then share their numbers."""
    name, _, value = text.rpartition(":")
    try:
        return name.strip(), float(value.partition("/")[0])  # Primus puts the running mean after a slash
    except ValueError:
        return None


def _iteration(number: int, fields: dict[str, float]) -> LoggedIteration | None:
    seconds = next((fields[name] * unit_s for name, unit_s in _TIME_UNITS_S.items() if name in fields), 0)
    if not 0 < seconds < math.inf:
        return None
    skipped = fields.get("number of skipped iterations", 0) > 0
    loss = next((fields[name] for name in _LOSS_NAMES if name in fields), None)
    whole = "number of skipped iterations" in fields
    if loss is None and whole and (fields.get("number of nan iterations") or not skipped):
        other_losses = any("loss" in name and name != "loss scale" and "balancing" not in name for name in fields)
        loss = None if other_losses else math.nan
    tokens_a_sample = fields.get("consumed tokens", 0) / (fields.get("consumed samples") or math.inf)
    return LoggedIteration(
        _count(fields.get("global step", 0)) or number,  # NeMo's iteration starts again with each epoch
        seconds,
        loss,
        fields.get("grad norm"),
        next((fields[name] for name in _TFLOPS_NAMES if 0 < fields.get(name, 0) < math.inf), None),
        fields.get("loss scale"),
        _count(fields.get("global batch size", 0)),
        _count(fields.get("actual seqlen", tokens_a_sample)),
        skipped,
    )


@lru_cache(maxsize=256)
def _count(number: float) -> int | None:
    return int(number) if number >= 1 and float(number).is_integer() else None
