"""What `predict` and `calibrate` say of the columns that they did not read, and of the values that they assumed."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence

from runner.tables.csv_files import Row
from runner.tables.settings import unread_columns

MOST_NAMES, MOST_VALUES = 40, 3


def ignored_lines(rows: Sequence[Row], ignored: Collection[str] = ()) -> list[str]:
    titles = ("Ignored columns", "Columns that are not modelled, and were ignored where they are off")
    return [
        f"{title}: {_listed([name[:80] for name in names], MOST_NAMES)}"
        for title, names in zip(titles, unread_columns(rows, ignored), strict=True)
        if names
    ]


def assumed_lines(assumed: Iterable[Mapping[str, str]]) -> list[str]:
    """Of what was assumed for each run. The keys that the same number of runs left unstated share a line."""
    values: dict[str, Counter[str]] = defaultdict(Counter)
    for of_run in assumed:
        for key, value in of_run.items():
            values[key][value] += 1
    by_count = defaultdict(list)
    for key, counts in values.items():
        commonest = [value for value, _ in counts.most_common()]
        by_count[counts.total()].append(
            f"{key}={'/'.join(commonest[:MOST_VALUES])}{'/...' * (len(counts) > MOST_VALUES)}"
        )
    return [
        f"Assumed in {count} run{'s' * (count > 1)}: {' '.join(by_count[count])}" for count in sorted(by_count)[::-1]
    ]


def _listed(names: Sequence[str], most: int) -> str:
    return ", ".join(names[:most]) + f" and {len(names) - most} more" * (len(names) > most)
