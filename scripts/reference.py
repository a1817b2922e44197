"""Writes docs/reference.md from the records that validate the keys. A test keeps the page current."""

import ast
import inspect
import itertools
import textwrap
from collections.abc import Iterator
from pathlib import Path

from pydantic.fields import FieldInfo

from runner.cli.command_options import CommandOptions
from runner.cli.help import GROUPS
from runner.cli.keys import NESTED, TOP_LEVEL, choices
from runner.cli.verbs import VERBS
from runner.core.paths import group_options
from runner.core.record import Record
from runner.engines.base import load_engine
from runner.launch.base import load_launcher

PAGE = Path(__file__).resolve().parents[1] / "docs" / "reference.md"
TITLES = {
    "RunSpec": "Keys of a run",
    CommandOptions.__name__: "Keys of a command",
    "PlanOptions": "Keys of `plan`",
    "TuneOptions": "Keys of `tune`",
    "ProfileKeys": "Keys of `profile`",
}


def meanings(record: type[Record]) -> dict[str, str]:
    """Each field's docstring, which Python itself does not keep."""
    found: dict[str, str] = {}
    for base in reversed([base for base in record.__mro__ if issubclass(base, Record)]):
        body = ast.parse(textwrap.dedent(inspect.getsource(base))).body[0].body  # type: ignore[attr-defined]
        for field, after in itertools.pairwise(body):
            if isinstance(field, ast.AnnAssign) and isinstance(after, ast.Expr):
                found[ast.unparse(field.target)] = " ".join(ast.literal_eval(after.value).split())
    return found


def default(field: FieldInfo) -> str:
    if field.is_required():
        return "needed"
    plain = isinstance(field.default, str | int | float)
    return f"`{str(field.default).lower() if isinstance(field.default, bool) else field.default}`" if plain else ""


def table(title: str, record: type[Record], prefix: str = "") -> Iterator[str]:
    told = meanings(record)
    yield f"\n## {title}\n\n| key | default | meaning |\n|---|---|---|"
    for name, field in record.model_fields.items():
        if name != "name" and f"{prefix}{name}" not in (*GROUPS, *NESTED):
            few = [f"`{choice}`" for choice in choices(field) if choice not in ("true", "false")]
            meaning = " ".join(filter(None, [told.get(name), few and f"One of {', '.join(few)}."])).replace("|", "\\|")
            yield f"| `{prefix}{name}` | {default(field)} | {meaning} |"


def page() -> Iterator[str]:
    yield "# Reference\n\nEvery verb, group and key. `make docs` writes this page from the code."
    yield "Where no default is shown, the engine or the preset chooses. See also [how values are written](values.md)."
    yield "\n## Verbs\n\n| verb | does |\n|---|---|"
    yield from (
        f"| `{f'{name} {verb.takes}'.strip()}` | {verb.does} |".replace("|DIR", "\\|DIR")
        for name, verb in VERBS.items()
    )
    yield "\n## Groups\n\n| group | options |\n|---|---|"
    yield from (f"| `{group}` | {', '.join(f'`{option}`' for option in group_options(group))} |" for group in GROUPS)
    for record in TOP_LEVEL:
        yield from table(TITLES[record.__name__], record)
    for name in group_options("engine"):
        yield from table(f"`engine={name}`", load_engine(name).Options, "engine.")
    for name in group_options("launcher"):
        yield from table(f"`launcher={name}`", load_launcher(name).Options, "launcher.")
    for group, record in NESTED.items():
        yield from table(f"`{group}`", record, f"{group}.")


if __name__ == "__main__":
    PAGE.write_text("\n".join(page()) + "\n", encoding="utf-8")
