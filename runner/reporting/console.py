"""The terminal, and how figures are written on it."""

import os
import re
import shlex
import sys
import textwrap
from collections.abc import Callable, Sequence

from rich.console import Console
from rich.text import Text

from runner.core.metrics import metric_of
from runner.core.secrets import blanked_override


class _Console(Console):
    def on_broken_pipe(self) -> None:
        """Under `| head`, the command still finishes its runs and writes its files."""
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        self.quiet = True


# Users' text is never markup, and a path is never broken to fit a log file's assumed width.
console = _Console(
    markup=False,
    highlight=False,
    emoji=False,
    soft_wrap=True,
    width=None if sys.stdout.isatty() or "COLUMNS" in os.environ else 200,
)

WIDEST = 100
"""Columns, of a plan or an explanation."""
_SHELL_WORD = re.compile(r"""(?:--[\w-]+ (?!-))?(?:[^\s'"]|'[^']*'|"[^"]*")+""")
"""A flag stays with its value."""
_STATUS_STYLES = {"ok": "green", "estimated": "cyan", "traced": "cyan", "running": "blue"}
_STATUS_STYLES |= dict.fromkeys(("queued", "not started"), "dim")
_STATUS_STYLES |= dict.fromkeys(("invalid", "pruned", "oom", "cancelled"), "yellow")


def figure(value: float) -> str:
    """Three digits at least, and never an exponent for what is large."""
    return f"{value:,.0f}" if abs(value) >= 99.95 else f"{value:#.3g}" if value else "0"


def seconds(value: float) -> str:
    return f"{figure(value * 1000)} ms" if value < 0.9995 else f"{figure(value)} s"


def gibibytes(value: float) -> str:
    return f"{figure(value * 1024)} MiB" if value < 0.9995 else f"{figure(value)} GiB"


def in_bytes(value: float) -> str:
    return (
        f"{value:,.0f} B"
        if value < 2**10
        else f"{figure(value / 2**10)} KiB"
        if value < 2**20
        else gibibytes(value / 2**30)
    )


def count(value: float) -> str:
    """Such as 8.29B."""
    return next(
        (f"{figure(value / size)}{unit}" for size, unit in ((1e12, "T"), (1e9, "B"), (1e6, "M")) if value >= size),
        f"{value:,.0f}",
    )


_WRITTEN: dict[str, Callable[[float], str]] = {
    "s": seconds,
    "ms": lambda value: seconds(value / 1000),
    "gib": gibibytes,
    "share": "{:.1%}".format,
    "exact": "{:.6g}".format,
}


def quantity(name: str, value: float) -> str:
    """A metric, in its unit."""
    if written := _WRITTEN.get(metric_of(name).unit):
        return written(value)
    return f"{value:,.0f}" if value % 1 == 0 else figure(value)


def span(name: str, ends: Sequence[float]) -> str:
    """An interval of a metric."""
    return " to ".join(quantity(name, end) for end in ends)


def status_style(status: str) -> str:
    return _STATUS_STYLES.get(status, "red")


def outcome(status: str, reason: str, name: str = "") -> Text:
    """How a point ended, as `oom tp=2: ...`."""
    return Text.assemble((status, status_style(status)), printable(f"{f' {name}' * bool(name)}: {reason}"))


def command(argv: Sequence[str]) -> str:
    """As it can be pasted into a shell. Overrides that an earlier release stored may hold a secret."""
    return printable(shlex.join(["python", "-m", "runner", *map(blanked_override, argv)]))


def say(text: str, style: str | None = None) -> None:
    """Prints sentences, wrapped between words."""
    width = min(console.width, WIDEST)
    for line in printable(text).split("\n"):
        wrapped = textwrap.fill(line, width, subsequent_indent="  ", break_long_words=False, break_on_hyphens=False)
        console.print(wrapped, style=style)


def say_command(purpose: str, text: str) -> None:
    """Prints a command over as many lines as it needs, which a shell takes as one."""
    lines = [""]
    for word in _SHELL_WORD.findall(printable(text)):
        if lines[-1] and len(lines[-1]) + len(word) + len("       \\") >= min(console.width, WIDEST):
            lines.append("")
        lines[-1] += f" {word}"
    say(f"{purpose}:")
    console.print("   " + " \\\n     ".join(lines))


def labels(overrides: Sequence[Sequence[str]]) -> list[str]:
    """For each point, the overrides that not all points have."""
    shared = set.intersection(*map(set, overrides)) if len(set(map(tuple, overrides))) > 1 else set()
    own = ([blanked_override(word) for word in point if word not in shared] for point in overrides)
    return [printable(" ".join(words)) or "(defaults)" for words in own]


def printable(text: str) -> str:
    """Without the escape sequences that a log or a name may hold."""
    return text if text.isprintable() else re.sub(r"\x1b\[[0-9;]*[A-Za-z]|[\x00-\x08\x0b-\x1f\x7f]", "", text)
