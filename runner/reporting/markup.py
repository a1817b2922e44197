"""Plain text in GitHub's Markdown."""

import re

_MARKUP = re.compile(r"[\\`*\[\]<>|&~@#$!]|(?<![^\W_])_|_(?![^\W_])")


def escaped(plain: str) -> str:
    """On one line, so that no name becomes markup, a mention or another cell."""
    return _MARKUP.sub(r"\\\g<0>", " ".join(plain.split()))


def as_code(plain: str) -> str:
    fence, pad = _fence(plain, 1), " " * ("`" in plain)
    return f"{fence}{pad}{' '.join(plain.split())}{pad}{fence}"


def as_shell_block(plain: str) -> str:
    fence = _fence(plain, 3)
    return f"{fence}sh\n{plain}\n{fence}"


def _fence(plain: str, shortest: int) -> str:
    return "`" * max([shortest, *(len(run) + 1 for run in re.findall("`+", plain))])
