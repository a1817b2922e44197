"""The lengths of a file's examples: of all where that is cheap, and otherwise of a seeded sample."""

import functools
import hashlib
import random
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from runner.core.batches import Document, encode
from runner.core.examples import Examples
from runner.core.model import Model
from runner.core.record import LARGEST_COUNT
from runner.datasets import pixels
from runner.datasets.files import Numbers, RowFile, read_once
from runner.datasets.forms import BadRow, Content, Form, content_of, form_of, has_images, images_of
from runner.datasets.tokenizer import Refused, count_tokens

SAMPLE_ROWS = 4096
LARGEST_ROWS = 64
"""These are counted beside a sample, which would miss the row that decides the memory."""
MOST_COUNTED_BYTES = 2**26
"""Of text. A sample of long rows has fewer."""
FEWEST_SAMPLE_ROWS = 128


@dataclass(frozen=True, eq=False)
class Census:
    """From the shortest example to the longest."""

    lengths: Numbers
    weights: Numbers
    """How many rows each stands for."""
    images: Sequence[tuple[int, ...]]
    """Empty where no example has any."""
    rows: int
    counted: int
    column: str
    """As `dataset_column` would name what was read."""
    tokenized: bool = False

    @property
    def longest(self) -> int:
        return int(self.lengths[-1])

    @functools.cached_property
    def digest(self) -> str:
        """The same for the same examples, in any order and format. It starts with a letter, so that it stays text."""
        lengths, places = np.unique(self.lengths, return_inverse=True)
        counts = np.array([lengths, np.bincount(places, self.weights)], "<f8").tobytes()
        return "x" + hashlib.sha256(counts + repr(list(self.images)).encode()).hexdigest()[:15]

    @functools.lru_cache(maxsize=64)  # noqa: B019 (`census` keeps it anyway)
    def examples(self, seq_len: int) -> Examples:
        first = int(np.searchsorted(self.lengths, seq_len, side="right"))
        kept = [self._document(row).cut(seq_len).tokens for row in range(first, len(self.images))] or seq_len
        return Examples(
            rows=self.rows,
            counted=self.counted,
            tokens=round(float(self.lengths @ self.weights)),
            longest=self.longest,
            cut_rows=round(self.weights[first:].sum()),
            cut_tokens=round(float((self.lengths[first:] - kept) @ self.weights[first:])),
            sample=self._sample,
        )

    @functools.cached_property
    def _sample(self) -> str:
        """Evenly spaced quantiles, whose mean is far nearer the file's than that of as many random rows."""
        count = min(self.rows, SAMPLE_ROWS)
        rows = np.searchsorted(np.cumsum(self.weights), (np.arange(count) + 0.5) * self.rows / count).tolist()
        fullest = sorted(range(len(self.images)), key=lambda row: sum(self.images[row]))[-LARGEST_ROWS:]
        return encode(map(self._document, rows), map(self._document, {len(self.lengths) - 1, *fullest}))

    def _document(self, row: int) -> Document:
        return Document(int(self.lengths[row]), self.images[row] if self.images else ())


def census(
    path: Path, column: str | None, tokenizer: str | None, model: Model, visual_tokens: int | None, seed: int
) -> Census:
    key = column, tokenizer, visual_tokens, seed, model.family, model.vision
    return read_once(path, key, lambda file: _read(file, column, tokenizer, model, visual_tokens, seed))


def _read(
    file: RowFile, column: str | None, tokenizer: str | None, model: Model, visual_tokens: int | None, seed: int
) -> Census:
    form = form_of(file, column)
    sizes = functools.reduce(np.add, length_columns(file, form)) if form.are_lengths else file.sizes(form.columns)
    if form.are_lengths and (visual_tokens == 0 or not has_images(form)):
        for row in np.flatnonzero(sizes < 1)[:1].tolist():
            raise file.fault(_EMPTY, row)
        lengths, weights = np.unique(sizes, return_counts=True)
        return Census(lengths, weights.astype(float), (), len(sizes), len(sizes), "+".join(form.parts))
    rows, weights = _sampled(sizes, seed, file.sizes(form.columns) if form.are_lengths else None)
    contents: list[Content] = []
    images = []
    for row, cells in zip(rows, file.take(rows, form.columns), strict=True):
        try:
            content, inline = (int(sizes[row]), []) if form.are_lengths else content_of(cells, form)
            seen = images_of(cells, form, inline) if visual_tokens != 0 else []
            images.append(tuple(tile for size in seen for tile in pixels.tokens_of(model, size, visual_tokens)))
        except BadRow as fault:
            raise file.fault(f"{fault}.", row) from None
        contents.append(content)
    documents = []
    for row, content, count, tiles in zip(
        rows, contents, token_counts(file, rows, contents, tokenizer), images, strict=True
    ):
        if count < 1 and not (tiles and form.are_lengths):
            raise file.fault(_EMPTY, row)
        # Token ids have their images' placeholders among them already.
        whole = isinstance(content, int) and not form.are_lengths and count > sum(tiles)
        documents.append(Document(count if whole else max(count, 1) + sum(tiles), tiles))
    order = sorted(range(len(rows)), key=documents.__getitem__)
    return Census(
        lengths=np.array([documents[place].tokens for place in order], float),
        weights=weights[order],
        images=[documents[place].images for place in order] if any(images) else (),
        rows=len(sizes),
        counted=len(rows),
        column="+".join(form.parts),
        tokenized=not all(isinstance(content, int) for content in contents),
    )


_EMPTY = "it has no tokens. Take the row out."


def length_columns(file: RowFile, form: Form) -> list[Numbers]:
    parts = [file.numbers(column) for column in form.parts]
    for column, part in zip(form.parts, parts, strict=True):
        for row in np.flatnonzero((part < 0) | (part > LARGEST_COUNT // 2) | (part != np.floor(part)))[:1].tolist():
            raise file.fault(f"`{column}` is {part[row]:g}, and must be a whole count of tokens.", row)
    return parts


def _sampled(sizes: Numbers, seed: int, other_sizes: Numbers | None) -> tuple[list[int], Numbers]:
    """Rows that rise, and how many each stands for: the largest, and one from each of equal strata by size."""
    affordable = SAMPLE_ROWS if other_sizes is not None else int(MOST_COUNTED_BYTES / max(sizes.mean(), 1))
    count = min(max(affordable, FEWEST_SAMPLE_ROWS), SAMPLE_ROWS)
    if len(sizes) <= count + 2 * LARGEST_ROWS:
        return list(range(len(sizes))), np.ones(len(sizes))
    order = np.argsort(sizes, kind="stable")
    largest = order[-LARGEST_ROWS:]
    if other_sizes is not None:
        largest = np.union1d(largest, np.argsort(other_sizes, kind="stable")[-LARGEST_ROWS:])
    rest, draw = order[~np.isin(order, largest)], random.Random(seed).random
    edges = np.arange(count + 1) * len(rest) // count
    strata = np.diff(edges)
    drawn = rest[edges[:-1] + (strata * [draw() for _ in strata]).astype(int)]
    rows, weights = np.concatenate([largest, drawn]), np.concatenate([np.ones(len(largest)), strata])
    return np.sort(rows).tolist(), weights[np.argsort(rows)]


def token_counts(file: RowFile, rows: Sequence[int], contents: Sequence[Content], tokenizer: str | None) -> list[int]:
    texts = [place for place, content in enumerate(contents) if not isinstance(content, int)]
    if texts and tokenizer is None:
        raise file.fault(
            "it holds text, and this model names no tokenizer. Give tokenizer= a folder or a hub id, or give the "
            "dataset a column `length`."
        )
    try:
        counted = iter(count_tokens(tokenizer, [contents[place] for place in texts]) if texts and tokenizer else ())
    except Refused as refusal:
        raise file.fault(f"{refusal.args[1]}.", rows[texts[refusal.args[0]]]) from None
    return [content if isinstance(content, int) else next(counted) for content in contents]
