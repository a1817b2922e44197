"""Writes a folder's report. What builds one is imported late, so that finding it up to date costs little."""

import contextlib
import hashlib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from runner.core.errors import BadInput
from runner.core.result import Result
from runner.core.store import RESULT_FILE, write_atomically
from runner.planning.plan import Plan
from runner.reporting.console import console, printable
from runner.reporting.folder import Folder
from runner.tuning.record import Tuning

if TYPE_CHECKING:
    from runner.reporting.report.document import Report

PAGE_FILE = "report.html"
SUMMARY_FILE = "report.md"
_STAMP_WITHIN_BYTES = 256


def write_report(folder: Folder, *, force: bool = False) -> None:
    if folder.kind == "plan":
        _report_plan(folder)
    else:
        tuning = folder.tuning if folder.kind == "tuning" else None
        report_results(folder.path, folder.results, folder.faults, folder.point_count, tuning, force=force)


def report_results(
    folder: Path,
    results: Mapping[Path, Result],
    faults: Sequence[str],
    expected: int,
    tuning: Tuning | None = None,
    *,
    force: bool = False,
) -> None:
    """Unless forced, a report that was made from these very results stays."""
    files = [(place.name, (place / RESULT_FILE).stat().st_mtime_ns) for place in results]
    stamp = hashlib.sha256(repr([files, len(faults), expected, tuning and tuning.outcome]).encode()).hexdigest()
    if force or not _has_stamp(folder, stamp):
        from runner.reporting.report.of_results import of_results

        warnings = [printable(fault) for fault in faults[:5]]
        if expected > len(results):
            warnings.append(
                f"{expected - len(results):,} of {expected:,} points have no result, so the best may change."
            )
        own_configs = next(filter(None, (result.environment.get("own_configs") for result in results.values())), "")
        shown = {place: result.shown() for place, result in results.items()}
        document = of_results(_name(folder), list(shown.values()), warnings)
        if tuning and shown:
            from runner.reporting.report.of_tuning import with_tuning

            document = with_tuning(
                document, tuning, {int(place.name): one for place, one in shown.items() if place.name.isdecimal()}
            )
        _write(folder, document.using(str(own_configs)), stamp)
    _announce(folder)


def _report_plan(folder: Folder) -> None:
    name, plan = _name(folder.path), folder.plan
    if isinstance(plan, Plan):
        from runner.reporting.report.of_plan import of_plan

        document = of_plan(name, folder.path, plan)
    else:
        from runner.reporting.report.of_rlhf_plan import of_rlhf_plan

        document = of_rlhf_plan(name, plan)
    _write(folder.path, document.using(plan.own_configs), "")
    _announce(folder.path)


@contextlib.contextmanager
def as_an_extra() -> Iterator[None]:
    """The files are the record, so a report that cannot be written does not fail the work that it is about."""
    try:
        yield
    except BadInput as error:
        console.print(f"No report: {error}", style="yellow")


def _name(folder: Path) -> str:
    return printable(folder.resolve().name)


def _has_stamp(folder: Path, stamp: str) -> bool:
    with contextlib.suppress(OSError), (folder / PAGE_FILE).open("rb") as file:
        return stamp.encode() in file.read(_STAMP_WITHIN_BYTES) and (folder / SUMMARY_FILE).exists()
    return False


def _write(folder: Path, document: "Report", stamp: str) -> None:
    from runner.reporting.report.markdown import markdown
    from runner.reporting.report.page import page

    for name, text in ((SUMMARY_FILE, markdown(document)), (PAGE_FILE, page(document, stamp))):  # the stamp last
        try:
            write_atomically(folder / name, text, durable=False)
        except OSError as error:
            raise BadInput(f"{folder / name} cannot be written: {error.strerror}.") from None


def _announce(folder: Path) -> None:
    console.print(f"Report: {folder / PAGE_FILE}")
