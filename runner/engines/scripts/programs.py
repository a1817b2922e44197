"""The few programs whose output a launch script builds its values or its config from, and that we can work out."""

import posixpath
import re
from collections.abc import Callable, Sequence

from runner.engines.scripts.unknowns import MARK
from runner.engines.scripts.variables import Variables

_SUBSTITUTION = re.compile(r"s([/|#@])([\w <>{}\"-]+)\1([^&\\]*?)\1(g?)")
MOST_OF_A_SEQUENCE = 10_000


def printed(argv: Sequence[str], given: str | None, shell: Variables, read: Callable[[str], str | None]) -> str | None:
    """None where only running it would tell. `given` is its standard input, and `read` gives a file's text."""
    name, *words = argv
    known, here = not MARK.search("".join(words)), shell.parameter("PWD")
    operands = [word for word in words if not word.startswith("-")]
    match posixpath.basename(name), operands:
        case "echo", _:
            return " ".join(words[1:] if words[:1] in (["-n"], ["-e"]) else words) + "\n" * (words[:1] != ["-n"])
        case "pwd", _:
            return f"{here}\n"
        case "dirname", [path] if not shell.unknowns.whole(path[-1:]):
            return (posixpath.dirname(path.rstrip("/")) or ".") + "\n"
        case "basename", [path] if known:
            return posixpath.basename(path.rstrip("/")) + "\n"
        case (("realpath" | "readlink"), [path]) if known:
            return posixpath.normpath(posixpath.join(str(here), path)) + "\n"
        case "expr", _ if all(re.fullmatch(r"[-+*/%()]|-?[1-9]\d*|0", word) or MARK.search(word) for word in words):
            return shell.arithmetic(" ".join(words))
        case "bc", [] if not words and given and re.fullmatch(r"[-+*/%()\d\s]+", MARK.sub("", given)):
            return shell.arithmetic(given)
        case "seq", _ if 0 < len(words) < 4 and all(re.fullmatch(r"[1-9]\d{0,8}|0", word) for word in words):
            return _sequence(*map(int, words))
        case (("cat" | "tee"), []):
            return given
        case "cat", [path]:
            return read(path)
        case "sed", [script, *files] if {*words} - {*operands} <= {"-e"}:
            return _substituted([script, *files], given, read)
    return None


def _sequence(*numbers: int) -> str | None:
    first, step, last = (1, 1, *numbers) if len(numbers) == 1 else (numbers[0], *(1, *numbers[1:])[-2:])
    if not step or (last - first) // step > MOST_OF_A_SEQUENCE:
        return None
    return "".join(f"{number}\n" for number in range(first, last + 1, step))


def _substituted(operands: Sequence[str], text: str | None, read: Callable[[str], str | None]) -> str | None:
    """Only plain words, as a template's placeholders are."""
    scripts = [found for word in operands if (found := _SUBSTITUTION.fullmatch(word))]
    files = operands[len(scripts) :]
    if not scripts or len(files) > 1 or (text := read(files[0]) if files else text) is None:
        return None
    for _, old, new, every in (script.groups() for script in scripts):
        text = "".join(line.replace(old, new, -1 if every else 1) for line in text.splitlines(keepends=True))
    return text
