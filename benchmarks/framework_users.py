"""Which sources use each thing that is written of a framework, and the frameworks without what one source uses."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from random import Random
from typing import Any, NamedTuple

from published import Published, by_source

from runner.core.errors import BadInput
from runner.estimate.constants import priors
from runner.estimate.cost import estimate
from runner.estimate.framework_entries import UNKNOWN, FrameworkEntry, all_entries, entry_for, lineage
from runner.estimate.frameworks import FACTS, framework_for
from runner.estimate.layouts import Layouts
from runner.estimate.predict import figures
from runner.estimate.runs import Run
from runner.tables.csv_files import Row

LOADS_A_CASE = 4
"""Of a source's served loads that share software, a GPU and a precision. Each takes a simulation."""


class Statement(NamedTuple):
    entry: str
    case: int
    """0 for the entry's own keys, and then each of its `when`."""
    fact: str


class FrameworkUsers:
    """A source uses a statement if any of its predictions changes without it.

    What is written of an unknown framework is held against all sources, with their frameworks hidden.
    """

    def __init__(self, runs: Sequence[Published], hidden: Sequence[Published]) -> None:
        self.of_entries: dict[str, set[str]] = defaultdict(set)
        cases: dict[str, list[list[Published]]] = defaultdict(list)
        for alike in [*_alike(runs), *_alike(hidden)]:
            for entry in lineage(entry_for(alike[0].row["framework"])):
                self.of_entries[entry.name].add(alike[0].authors)
                cases[entry.name].append(alike)
        self._figures: dict[int, object] = {}
        self.of_statements = {statement: self._users(statement, cases[statement.entry]) for statement in _statements()}

    def written_for(self, authors: str) -> list[Statement]:
        return [statement for statement, users in self.of_statements.items() if users == {authors}]

    def framework_without(self, authors: str, framework: str) -> str:
        """The nearest entry that another source uses. With none, the framework is unknown."""
        shared = (entry.name for entry in lineage(entry_for(framework)) if self.of_entries[entry.name] - {authors})
        return [UNKNOWN, *shared][-1]

    def rows_without(self, authors: str, rows: Sequence[Row]) -> list[Row]:
        return [row | {"framework": self.framework_without(authors, row["framework"])} for row in rows]

    def _users(self, statement: Statement, cases: Sequence[Sequence[Published]]) -> set[str]:
        before = [alike[0].run.setting(priors()).framework for alike in cases]
        with unwritten([statement]):
            touched = [alike for alike, old in zip(cases, before, strict=True) if _framework(alike[0].run) != old]
        users: set[str] = set()
        for one in (one for alike in touched for one in alike):
            if one.authors in users:
                continue
            if id(one) not in self._figures:
                self._figures[id(one)] = _figures(one.run)
            with unwritten([statement]):
                if _figures(one.run) != self._figures[id(one)]:
                    users.add(one.authors)
        return users


@contextmanager
def unwritten(statements: Collection[Statement]) -> Iterator[None]:
    """Meanwhile the estimator knows none of them."""
    entries, kept = all_entries(), dict(all_entries())
    for name in {statement.entry for statement in statements}:
        own, *when = (
            {key: value for key, value in case.items() if Statement(name, place, key) not in statements}
            for place, case in enumerate(_cases(kept[name]))
        )
        entries[name] = kept[name]._replace(keys=own | {"when": when})
    _forget()
    try:
        yield
    finally:
        entries.update(kept)
        _forget()


def _forget() -> None:
    entry_for.cache_clear()
    framework_for.cache_clear()


def _cases(entry: FrameworkEntry) -> list[dict[str, Any]]:
    return [entry.keys, *entry.keys.get("when", ())]


def _statements() -> Iterator[Statement]:
    for entry in list(all_entries().values()):
        for place, case in enumerate(_cases(entry)):
            yield from (Statement(entry.name, place, key) for key in case if key in FACTS)


def _alike(runs: Sequence[Published]) -> Iterator[list[Published]]:
    """Groups of a source's runs for which the same is written."""
    for own in by_source(runs).values():
        groups = defaultdict(list)
        for one in own:
            spec = one.run.spec
            groups[id(spec.engine), spec.precision, spec.workload, one.row["gpu"]].append(one)
        for group in groups.values():
            yield Random(0).sample(group, min(len(group), LOADS_A_CASE) if group[0].is_load else len(group))


def _framework(run: Run) -> object:
    try:
        return run.setting(priors()).framework
    except BadInput as refusal:
        return str(refusal)


def _figures(run: Run) -> object:
    try:
        return figures(run.spec.workload, estimate(run.setting(priors()), Layouts.of(run.spec)))
    except BadInput as refusal:
        return str(refusal)
