"""One table of declared columns, drawn for the terminal, as Markdown, for the report's page and for W&B."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Generic, NamedTuple, TypeVar

import rich.table
from rich import box
from rich.text import Text

from runner.reporting.console import WIDEST, console, printable, say
from runner.reporting.markup import as_code, escaped

Row = TypeVar("Row")


@dataclass(frozen=True)
class Column(Generic[Row]):
    title: str
    value: Callable[[Row], Any]
    """None leaves the cell empty."""
    written: Callable[[Any], str] = str
    left: bool = False
    """Words stand on the left, and figures on the right."""
    optional: bool = False
    """Whether it is left out where all its cells are empty."""
    code: bool = False
    """Whether it holds what a user would type."""
    wraps: bool = True
    style: Callable[[Row], str] | None = None
    sorted_by: Callable[[Row], Any] | None = None
    """On the page, where that is not its value."""
    higher_is_better: bool | None = False
    """The page sorts it with the best first."""
    setting: bool = False
    """Whether it holds what was asked, and no figure."""


class Cells(NamedTuple):
    """A column, filled in."""

    column: Column[Any]
    values: list[Any]
    texts: list[str]


@dataclass(frozen=True)
class Table(Generic[Row]):
    columns: Sequence[Column[Row]]
    rows: Sequence[Row]
    title: str = ""
    notes: Sequence[str] = ()
    style: Callable[[Row], str] | None = None
    group_ends: Collection[int] = ()
    """The rows after which the terminal leaves a gap."""

    @cached_property
    def cells(self) -> list[Cells]:
        filled = []
        for column in self.columns:
            values = list(map(column.value, self.rows))
            texts = ["" if value is None else column.written(value) for value in values]
            if any(texts) or not column.optional:
                filled.append(Cells(column, values, texts))
        return filled

    def for_terminal(self) -> rich.table.Table:
        drawn = rich.table.Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
        for column, _, _ in self.cells:
            justify = "left" if column.left else "right"
            drawn.add_column(printable(column.title), justify=justify, overflow="fold", no_wrap=not column.wraps)  # type: ignore[arg-type]
        for number, row in enumerate(self.rows):
            line = [
                Text(printable(texts[number]), column.style(row) if column.style else "")
                for column, _, texts in self.cells
            ]
            drawn.add_row(*line, style=self.style(row) if self.style else None, end_section=number in self.group_ends)
        return drawn

    def show(self) -> None:
        if self.title:
            console.print(printable(self.title), style="bold")
        console.print(self.for_terminal())
        for note in self.notes:
            console.print(printable(note), style="dim")

    def show_narrow(self) -> None:
        """Within WIDEST columns."""
        console.print(self.for_terminal(), width=min(console.width, WIDEST))
        for note in self.notes:
            say(note, "dim")

    def markdown(self) -> str:
        """GitHub's, in which no cell's text becomes markup."""
        body = [
            [as_code(text).replace("|", "\\|") if column.code else escaped(text) for text in map(printable, texts)]
            for column, _, texts in self.cells
        ]
        rule = ["---" if column.left else "---:" for column, _, _ in self.cells]
        lines = [[column.title for column, _, _ in self.cells], rule, *zip(*body, strict=True)]
        grid = "\n".join(f"| {' | '.join(line)} |" for line in lines)
        heading = [f"### {escaped(printable(self.title))}"] * bool(self.title)
        return "\n\n".join([*heading, grid, *(escaped(printable(note)) for note in self.notes)])

    def for_page(self) -> list[dict[str, Any]]:
        """What the page's script sorts, filters and draws as HTML."""
        return [
            {
                "title": column.title,
                "texts": texts,
                "numeric": not column.left,
                "descending": bool(column.higher_is_better),
                "setting": column.setting,
            }
            | {"values": list(map(column.sorted_by, self.rows)) if column.sorted_by else values}
            for column, values, texts in self.cells
        ]

    def records(self) -> list[dict[str, Any]]:
        """Each row's values by their columns' titles, without the empty ones."""
        return [
            {column.title: value for column in self.columns if (value := column.value(row)) is not None}
            for row in self.rows
        ]
