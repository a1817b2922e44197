"""Shell completion of verbs, keys and options, asked for as in any Hydra app: `-sc install=bash`."""

import os
import re
from collections.abc import Sequence

from runner.cli.verbs import VERBS
from runner.core.errors import BadInput
from runner.core.paths import GROUPS, group_options

_BASH = """_meshrunner() {
  local IFS=$'\\n'
  COMPREPLY=($(COMP_LINE=${COMP_LINE:0:$COMP_POINT} "${COMP_WORDS[0]}" -sc query=bash 2>/dev/null))
}
complete -o nospace -o default -F _meshrunner meshrunner"""
_SCRIPTS = {
    "bash": _BASH,
    "zsh": f"autoload -U +X bashcompinit && bashcompinit\n{_BASH.replace('query=bash', 'query=zsh')}",
    "fish": "complete -c meshrunner -a '(COMP_LINE=(commandline -cp) meshrunner -sc query=fish 2>/dev/null)'",
}


def main(argv: Sequence[str]) -> int:
    action, _, shell = "".join(argv[:1]).partition("=")
    if action not in ("install", "query") or shell not in _SCRIPTS:
        raise BadInput('Shell completion takes install=bash, zsh or fish: eval "$(meshrunner -sc install=bash)".')
    if action == "install":
        print(_SCRIPTS[shell])
        return 0
    _, *before, current = re.split(r"\s+", os.environ.get("COMP_LINE", "").lstrip() or "meshrunner ")
    for word in candidates(before, current):
        ended = word if word.endswith(("=", ".")) or shell == "fish" else f"{word} "
        print(ended.rpartition("=")[2] if shell == "bash" and "=" in current else ended)  # bash splits words at =
    return 0


def candidates(before: Sequence[str], current: str) -> list[str]:
    """Nothing where a path is wanted, which the shell then completes itself."""
    if before and before[0] in VERBS and "OVERRIDES" not in VERBS[before[0]].takes:
        return []
    key, has_value, value = current.partition("=")
    if has_value and key in GROUPS:
        earlier = value[: value.rfind(",") + 1]
        offered = [f"{key}={earlier}{option}" for option in group_options(key)]
    else:
        from runner.cli.keys import choices, keys_under  # late: the groups' options need no pydantic

        group = key.rpartition(".")[0]
        fields = keys_under(group, dict(word.partition("=")[::2] for word in before))
        if has_value:
            offered = [f"{key}={choice}" for choice in choices(fields.get(key.rpartition(".")[2]))]
        else:
            offered = [f"{group}.{name}=".lstrip(".") for name in fields] + [*VERBS] * (not before)
            offered += [f"{name}=" for name in GROUPS] * (not group)
    return sorted({word for word in offered if word.startswith(current)})
