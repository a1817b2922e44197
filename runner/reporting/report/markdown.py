"""A document's answers in GitHub's Markdown, for a pull request."""

import re
from collections.abc import Sequence

from runner.comparing.entries import TRACED, Entry
from runner.reporting.markup import as_code, as_shell_block, escaped
from runner.reporting.report.document import Report, Section
from runner.reporting.report.entries import reason_of
from runner.reporting.report.points import points_table
from runner.reporting.trace_table import trace_tables

MOST_ROWS = 10
MOST_SECTIONS = 8
MOST_COMMANDS = 2


def markdown(document: Report) -> str:
    lines = [f"## {_text(document.title)}", _text(document.subtitle)]
    lines += [f"> {_text(warning)}" for warning in document.warnings]
    for section in document.sections[:MOST_SECTIONS]:
        lines += [f"### {_text(section.name)}"] * (len(document.sections) > 1) + _section(section)
    if len(document.sections) > MOST_SECTIONS:
        lines.append("More kinds of work are in the HTML report.")
    if failed := [entry for entry in document.entries if not _is_listed(entry)]:
        lines.append("### Not ranked")
        lines.append("\n".join(map(_failure, failed[:MOST_ROWS])))
        lines += _more(failed)
    return "\n\n".join(filter(None, lines)) + "\n"


def _section(section: Section) -> list[str]:
    answer, ranked = section.answer, [entry for entry in section.entries if _is_listed(entry)]
    marks = [answer.kind.words if answer.kind else "", answer.certainty]
    return [
        f"**{answer.lead}:** {', '.join(map(as_code, answer.layouts))}",
        " ".join(f"**{mark}.**" for mark in marks if mark),
        "\n".join(f"- {_text(sentence)}" for sentence in answer.sentences),
        _text(section.about),
        points_table(ranked[:MOST_ROWS], brief=True).markdown() if ranked else "",
        *_more(ranked),
        *(_in_full(ranked[0]) if answer.kind is TRACED and ranked else ()),
        *(f"{_text(purpose)}:\n\n{as_shell_block(text)}" for purpose, text in answer.commands[:MOST_COMMANDS]),
    ]


def _is_listed(entry: Entry) -> bool:
    return bool(entry.rate) or entry.kind is TRACED


def _in_full(trace: Entry) -> list[str]:
    return [f"The trace of {as_code(trace.name)}:", *(table.markdown() for table in trace_tables(trace.first))]


def _failure(entry: Entry) -> str:
    return f"- {as_code(entry.label)}: {entry.status}. {_text(reason_of(entry).partition(chr(10))[0])}".rstrip()


def _more(entries: Sequence[Entry]) -> list[str]:
    return [f"{len(entries) - MOST_ROWS:,} more are in the HTML report."] * (len(entries) > MOST_ROWS)


def _text(plain: str) -> str:
    """At the start of a line, these would make a list or a heading."""
    parts = (as_code(part) if place % 2 else escaped(part) for place, part in enumerate(plain.split("`")))
    return re.sub(r"^[-+=]", r"\\\g<0>", "".join(parts))
