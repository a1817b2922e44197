"""A dataset as the requests of a served load: each row's prompt, its answer, and when it arrived."""

import hashlib
import random
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import numpy as np

from runner.core.errors import Malformed
from runner.core.examples import RecordedRequests
from runner.core.rate_search import HIGHEST_RATE, LOWEST_RATE
from runner.core.traffic import encode
from runner.datasets.census import SAMPLE_ROWS, length_columns, token_counts
from runner.datasets.files import Numbers, RowFile, read_once
from runner.datasets.forms import BadRow, Content, Form, by_usual_name, content_of, form_of, images_of

USUAL_TIMED_ROWS = 20_000
"""Of a recording, the first so many are replayed unless `requests` is given."""
SECONDS_A_UNIT = {
    **dict.fromkeys(("arrival_s", "timestamp_s", "time_s", "arrival_time_s"), 1.0),
    **dict.fromkeys(("arrival_ms", "timestamp_ms", "time_ms", "arrival_time_ms"), 1e-3),
    **dict.fromkeys(("timestamp", "arrival", "arrival_time", "arrived_at", "time"), None),
}
"""By the name of a column of arrivals. Public traces count a bare `timestamp` in seconds and in milliseconds."""
_EPOCH_S = 1e9
"""Since 2001, a Unix time in seconds has ten digits."""


@dataclass(frozen=True)
class Found:
    recorded: RecordedRequests
    input_len: int
    output_len: int
    """With `input_len`, the rounded means."""
    shortest_prompt: int
    column: str
    tokenized: bool
    rate: float | None
    why_no_rate: str

    @property
    def digest(self) -> str:
        """It starts with a letter, so that it stays text."""
        return "x" + hashlib.sha256(self.recorded.sample.encode()).hexdigest()[:15]

    def own_rate(self) -> float:
        if self.rate is None:
            raise Malformed(self.why_no_rate)
        return self.rate


def read_requests(
    path: Path, column: str | None, tokenizer: str | None, output_len: int, count: int | None, seed: int, *, timed: bool
) -> Found:
    """A row that has no answer gets one of `output_len` tokens. Unless `timed`, any times of arrival are not read."""
    choices = column, tokenizer, output_len, count if timed else None, seed, timed
    return read_once(path, choices, lambda file: _read(file, *choices))


def _read(
    file: RowFile, column: str | None, tokenizer: str | None, output_len: int, count: int | None, seed: int, timed: bool
) -> Found:
    form, spelled = form_of(file, column, served=True), by_usual_name(file.columns)
    lengths = length_columns(file, form) if form.are_lengths else None
    total = len(lengths[0]) if lengths else len(file.sizes(form.columns))
    times, rate, why_no_rate = None, None, ""
    if name := next((name for name in SECONDS_A_UNIT if timed and name in spelled), None):
        times, unit_s = _arrivals(file, spelled[name], total, SECONDS_A_UNIT[name])
        order = np.argsort(times, kind="stable")[: count or USUAL_TIMED_ROWS]
        times = times[order]
        span = float(times[-1] - times[0])
        if not span:
            raise file.fault(f"`{spelled[name]}` is the same in all rows. Give concurrency={len(order)} for a burst.")
        rate = unit_s and float(f"{(len(order) - 1) / (span * unit_s):.6g}")
        why = "could count seconds or milliseconds. Name it `arrival_s` or `arrival_ms`, or give rate=."
        if rate and not LOWEST_RATE <= rate <= HIGHEST_RATE:
            why = (
                f"gives {rate:g} requests a second, and a rate is from {LOWEST_RATE} to {HIGHEST_RATE:,.0f}. "
                "Give rate=, to which the times are then stretched."
            )
            rate = None
        why_no_rate = str(file.fault(f"`{spelled[name]}` {why}"))
    else:
        order = np.array(random.Random(seed).sample(range(total), min(total, SAMPLE_ROWS)))
    rows = np.sort(order)
    both, tokenized = ([part[rows] for part in lengths], False) if lengths else _counted(file, form, rows, tokenizer)
    answers = both[1] if len(both) > 1 else np.zeros(len(rows))
    for place in np.flatnonzero(both[0] < 1)[:1].tolist():
        raise file.fault("its prompt has no tokens. Take the row out.", int(rows[place]))
    # A request that failed or was cut off in a recording still had its prompt computed.
    answers = np.maximum(answers, 1) if lengths and len(both) > 1 else np.where(answers > 0, answers, output_len)
    inputs, outputs = (part[np.searchsorted(rows, order)].astype(np.int64) for part in (both[0], answers))
    recorded = RecordedRequests(
        rows=total,
        kept=len(order),
        longest=int((inputs + outputs).max()),
        timed=times is not None,
        sample=encode(inputs, outputs, times),
    )
    means = round(inputs.mean()), round(outputs.mean())
    return Found(recorded, *means, int(inputs.min()), "+".join(form.parts), tokenized, rate, why_no_rate)


def _arrivals(file: RowFile, column: str, total: int, unit_s: float | None) -> tuple[Numbers, float | None]:
    """With the seconds in one of their units, where that is known."""
    if _moment(next(file.take([0], [column])).get(column)) is not None:
        moments = [_moment(row.get(column)) for row in file.take(range(total), [column])]
        if None in moments:
            raise file.fault(f"`{column}` is no date and time, such as 2026-05-01 12:00:00.25.", moments.index(None))
        return np.array(moments), 1.0
    times = file.numbers(column, whole=False)
    for row in np.flatnonzero(~np.isfinite(times))[:1].tolist():
        raise file.fault(f"`{column}` is not finite.", row)
    since_1970 = (unit for unit in (1.0, 1e-3, 1e-6, 1e-9) if _EPOCH_S <= times.min() * unit < 10 * _EPOCH_S)
    return times, unit_s or next(since_1970, None)


def _moment(cell: Any) -> float | None:
    """Seconds since 1970, of a date and time."""
    try:
        moment = datetime.fromisoformat(cell.strip()) if isinstance(cell, str) and ":" in cell else cell
    except ValueError:
        return None
    return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp() if isinstance(moment, datetime) else None


def _counted(file: RowFile, form: Form, rows: Numbers, tokenizer: str | None) -> tuple[list[Numbers], bool]:
    """The tokens of prompts and of answers, and whether any were text. A chat's answer is its last assistant's turn."""
    prompts: list[Content] = []
    wholes: list[Content] = []
    for row, cells in zip(rows.tolist(), file.take(rows.tolist(), form.columns), strict=True):
        try:
            content, inline = content_of(cells, form)
            if images_of(cells, form, inline):
                raise BadRow("it has an image, and a served load is of text alone")
        except BadRow as fault:
            raise file.fault(f"{fault}.", row) from None
        prompts.append(_prompt(content))
        wholes.append(content)
    answered = [place for place, prompt in enumerate(prompts) if prompt is not wholes[place]]
    places: Sequence[int] = [*rows, *rows[answered]]
    counts = np.array(token_counts(file, places, [*prompts, *(wholes[place] for place in answered)], tokenizer), float)
    answers = np.zeros(len(rows))
    answers[answered] = np.maximum(counts[len(rows) :] - counts[answered], 1)
    return [counts[: len(rows)], answers], not all(isinstance(content, int) for content in wholes)


def _prompt(content: Content) -> Content:
    """The content itself, if it has no answer."""
    if not isinstance(content, dict):
        return content
    *earlier, last = content["conversation"] or [{}]
    if last.get("role") != "assistant" or not earlier:
        content["add_generation_prompt"] = True
        return content
    return content | {"conversation": earlier, "add_generation_prompt": True}
