"""Writes docs/reference.md from the records that validate the keys. A test keeps the page current."""

from collections.abc import Iterator
from pathlib import Path

from pydantic.fields import FieldInfo

from runner.cli.command_options import CommandOptions
from runner.cli.declarations import meanings
from runner.cli.keys import NESTED, TOP_LEVEL, choices
from runner.cli.verbs import VERBS
from runner.core.knobs import Knob
from runner.core.paths import GROUPS, group_options
from runner.core.record import Record
from runner.core.software import Software
from runner.core.spec import KNOBS
from runner.core.workloads import WORKLOADS
from runner.engines.base import implemented, load_engine
from runner.launch.base import load_launcher
from runner.resolve.unheeded import NO_PART_IN_A_PREDICTION

PAGE = Path(__file__).resolve().parents[1] / "docs" / "reference.md"
TITLES = {
    "RunSpec": "Keys of a run",
    CommandOptions.__name__: "Keys of a command",
    "PlanOptions": "Keys of `plan`",
    "TuneOptions": "Keys of `tune`",
    "ProfileKeys": "Keys of `profile`",
}


def default(field: FieldInfo, meaning: str) -> str:
    """Empty where the meaning says how it is worked out."""
    if field.is_required():
        return "needed"
    plain = isinstance(field.default, str | int | float) and "unless given" not in meaning.lower()
    return f"`{str(field.default).lower() if isinstance(field.default, bool) else field.default}`" if plain else ""


def table(title: str, record: type[Record], prefix: str = "") -> Iterator[str]:
    docstrings = meanings(record)
    if prefix == "engine.":  # a switch means the same in every engine, which may add what is its own
        for name, shared in meanings(Software).items():
            added = docstrings.get(name, shared)
            docstrings[name] = added if shared in added or f"engine.{name}" not in KNOBS else f"{shared} {added}"
    yield f"\n## {title}\n\n| key | default | meaning |\n|---|---|---|"
    for name, field in record.model_fields.items():
        if name != "name" and f"{prefix}{name}" not in (*GROUPS, *NESTED):
            few = [f"`{choice}`" for choice in choices(field) if choice not in ("true", "false")]
            meaning = " ".join(filter(None, [docstrings.get(name), few and f"One of {', '.join(few)}."])).replace(
                "|", "\\|"
            )
            yield f"| `{prefix}{name}` | {default(field, meaning)} | {meaning} |"


def knob_row(knob: Knob) -> str:
    engines = [name for name in group_options("engine") if takes(name, knob)]
    workloads = list(filter(knob.serves, WORKLOADS)) if knob.needs else ["all"]
    cells = [f"`{knob.key}`", ", ".join(workloads), ", ".join(engines), ", ".join(f"`{name}`" for name in knob.columns)]
    return f"| {' | '.join(cell or 'none' for cell in cells)} |"


def takes(name: str, knob: Knob) -> bool:
    engine = load_engine(name)
    return knob.key in implemented(engine) and any(map(knob.serves, engine.workloads))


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
    yield "\n## Who takes each knob\n\nA knob is a key that changes the job. Other workloads and engines refuse it."
    yield "An engine's own page says which values it can run."
    yield "A [table of runs](predict.md) also takes the other column names."
    yield "\n| knob | workloads | engines | other column names |\n|---|---|---|---|"
    yield from map(knob_row, KNOBS.values())
    unheeded = ", ".join(f"`{key}`" for key in NO_PART_IN_A_PREDICTION)
    yield f"\nThese keys say how a run is measured, so an estimate takes them and is the same:\n{unheeded}."
    for name in group_options("engine"):
        yield from table(f"`engine={name}`", load_engine(name).Options, "engine.")
    for name in group_options("launcher"):
        yield from table(f"`launcher={name}`", load_launcher(name).Options, "launcher.")
    for group, record in NESTED.items():
        yield from table(f"`{group}`", record, f"{group}.")


if __name__ == "__main__":
    PAGE.write_text("\n".join(page()) + "\n", encoding="utf-8")
