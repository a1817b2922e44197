"""The forms in which a row gives an example: which columns are read, and what they hold."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from runner.core.errors import suggest
from runner.datasets.files import Row, RowFile
from runner.datasets.tokenizer import MAY_BE_PLAIN

LENGTH_COLUMNS = ("length", "len", "tokens", "num_tokens", "n_tokens", "token_count", "seq_len", "total_tokens")
SPLIT_LENGTHS = (
    *(("input_len", "output_len"), ("prompt_tokens", "completion_tokens"), ("input_tokens", "output_tokens")),
    *(("input_length", "output_length"), ("request_tokens", "response_tokens"), ("contexttokens", "generatedtokens")),
)
"""A request's two lengths. To train on it is to train on their sum."""
CHAT_COLUMNS = ("messages", "conversations", "conversation")
PAIRS = (
    *(("prompt", "completion"), ("prompt", "response"), ("instruction", "output"), ("instruction", "response")),
    *(("question", "answer"), ("input", "output")),
)
IMAGE_COLUMNS = ("image_sizes", "image_size", "images", "image")
_SIDES = (("image_width", "image_height"), ("width", "height"))
_ROLES = {"human": "user", "gpt": "assistant", "function_call": "assistant", "observation": "tool"}
"""ShareGPT's."""
_NAME = re.compile(r"[A-Za-z_][\w.-]{0,31}", re.ASCII)

Size = tuple[int, int] | None
"""An image's width and height in pixels, where the row gives them."""
Content = int | str | dict[str, Any]
"""A count of tokens, plain text, or the arguments of a chat template."""


class BadRow(Exception):
    """Its message holds none of the row's text."""


class Form(NamedTuple):
    parts: tuple[str, ...]
    """The columns of the example, as the file spells them."""
    are_lengths: bool
    beside: Mapping[str, str]
    """Those that add to it where a row has them, by their usual names."""

    @property
    def columns(self) -> list[str]:
        return list(dict.fromkeys([*self.parts, *self.beside.values()]))


def by_usual_name(columns: Sequence[str]) -> dict[str, str]:
    return {name.strip().lower().replace(" ", "_"): name for name in columns}


def form_of(file: RowFile, chosen: str | None, *, served: bool = False) -> Form:
    """`chosen` is a column, or two joined by `+`. A `served` load takes a request's two lengths before their total."""
    totals = [(name,) for name in LENGTH_COLUMNS]
    lengths = [*SPLIT_LENGTHS, *totals] if served else [*totals, *SPLIT_LENGTHS]
    usual = [*lengths, *((name,) for name in ("input_ids", *CHAT_COLUMNS)), *PAIRS, ("text",), ("content",)]

    def is_header(names: list[str]) -> bool:
        if chosen is not None:
            return chosen in names or chosen.partition("+")[0] in names
        return any(by_usual_name(names).keys() >= {*form} for form in usual)

    file.pass_title(is_header)
    spelled = by_usual_name(file.columns)
    # The first line of a CSV file with no header is the user's text, so only what looks like a name is shown.
    shown = [name for name in file.columns if _NAME.fullmatch(name)][:20]
    if chosen is not None:
        parts = (chosen,) if chosen in file.columns else tuple(chosen.split("+", 1))
        for name in (name for name in parts if name not in file.columns):
            raise file.fault(f"it has no column `{name}`, which dataset_column names. {suggest(name, shown)}")
    elif found := next((names for names in usual if spelled.keys() >= {*names}), None):
        parts = tuple(spelled[name] for name in found)
    else:
        raise file.fault(
            f"it has no column of lengths or text{', only ' * bool(shown)}{', '.join(shown)}. "
            "It needs `length`, `input_ids`, `text`, `messages`, `conversations`, `prompt` and `completion`, or "
            "`instruction` and `output`. Or name yours, with dataset_column=NAME." + file.names_hint
        )
    for name in (name for name in parts if file.columns.count(name) > 1):
        raise file.fault(f"it has two columns `{name}`. Take one out.")
    first = next(file.take([0], parts), None)
    if first is None:
        raise file.fault("it has no rows.")
    cells = [first.get(name) for name in parts]
    named = all(name in map(spelled.get, (*LENGTH_COLUMNS, *sum(SPLIT_LENGTHS, ()))) for name in parts)
    are_lengths = not any(isinstance(cell, list) for cell in cells) and (
        named or (chosen is not None and all(re.fullmatch(r"\s*\d+(\.0*)?\s*", str(cell)) for cell in cells))
    )
    extras = [*IMAGE_COLUMNS, *sum(_SIDES, ())]
    if not are_lengths:
        extras += ["system", "tools", *["input", "history"] * (parts[0] == spelled.get("instruction"))]
        extras += ["context"] * (parts[0] in (spelled.get("instruction"), spelled.get("question")))
        spelled = {name: name for name in extras * file.open_ended} | spelled
    beside = {name: spelled[name] for name in extras if name in spelled and spelled[name] not in parts}
    return Form(parts, are_lengths, beside)


def has_images(form: Form) -> bool:
    return any(name in form.beside for name in (*IMAGE_COLUMNS, *sum(_SIDES, ())))


def content_of(row: Row, form: Form) -> tuple[Content, list[Size]]:
    """With the images inside its messages."""
    for name in (name for name in form.parts if row.get(name) is None):
        raise BadRow(f"`{name}` is missing")
    parts = [_part(name, row[name]) for name in form.parts]
    beside = {name: row.get(column) for name, column in form.beside.items()}
    if len(parts) == 1 and isinstance(parts[0], str):
        if form.parts[0].lower() in (*CHAT_COLUMNS, "input_ids"):
            raise BadRow(f"`{form.parts[0]}` is not a list, nor one written as JSON")
        return parts[0], []
    if len(parts) == 1 and isinstance(parts[0], list) and all(type(item) in (int, str) for item in parts[0]):
        if any(type(item) is str for item in parts[0]) and form.parts[0].lower() != "tokens":
            raise BadRow(f"`{form.parts[0]}` is a list of texts, and a message needs a `role` and a `content`")
        return len(parts[0]), []
    turns: list[Any] = [{"role": "system", "content": beside["system"]}] if beside.get("system") else []
    for earlier in _listed(beside.get("history")):
        turns += [{"role": role, "content": text} for role, text in zip(("user", "assistant"), _listed(earlier))]  # noqa: B905
    for name, role, part in zip(form.parts, ("user", "assistant"), parts, strict=False):
        if isinstance(part, list):
            turns += part
        elif len(parts) == 2 and type(part) in (str, int, float):
            more = [beside.get(key) for key in ("input", "context") if role == "user" and beside.get(key)]
            turns.append({"role": role, "content": "\n".join(map(str, [part, *more]))})
        else:
            raise BadRow(f"`{name}` is neither text nor a list of messages")
    sizes: list[Size] = []
    chat: dict[str, Any] = {"conversation": [_message(turn, sizes) for turn in turns]}
    if not any(isinstance(part, list) for part in parts):
        chat[MAY_BE_PLAIN] = True
    return chat | ({"tools": _without_nulls(tools)} if (tools := _listed(beside.get("tools"))) else {}), sizes


def images_of(row: Row, form: Form, inline: Sequence[Size] = ()) -> list[Size]:
    """From the first place that gives every size, or else the first that has any image."""
    beside = {name: row.get(column) for name, column in form.beside.items()}
    places = [list(_sizes(_structured(beside.get(name)))) for name in IMAGE_COLUMNS]
    for width, height in _SIDES:
        sides = zip(_listed(beside.get(width)), _listed(beside.get(height)), strict=False)
        places.append([_size(*pair) for pair in sides])
    places = sorted([*places, list(inline)], key=lambda sizes: (-len(sizes), None in sizes))
    return places[0]


def _structured(cell: Any) -> Any:
    """A cell of a CSV file holds a list or an object as JSON."""
    if isinstance(cell, str) and re.match(r'\s*(\[\s*[\[{\]\d"]|\{\s*"(width|height)")', cell):
        try:
            return json.loads(cell)
        except (ValueError, RecursionError):
            return cell
    return cell


def _part(column: str, cell: Any) -> Any:
    """Text that happens to be JSON, as an answer may well be, stays text."""
    parsed = _structured(cell)
    first = parsed[0] if isinstance(parsed, list) and parsed else None
    is_message = isinstance(first, dict) and any(
        first.keys() >= keys for keys in ({"role", "content"}, {"from", "value"})
    )
    return parsed if is_message or column.lower() in (*CHAT_COLUMNS, "input_ids") else cell


def _listed(cell: Any) -> list[Any]:
    return cell if isinstance(cell := _structured(cell), list) else [] if cell in (None, "") else [cell]


def _without_nulls(value: Any) -> Any:
    """Parquet gives each message every key that any has, and a template asks which are there."""
    if isinstance(value, dict):
        return {key: _without_nulls(inner) for key, inner in value.items() if inner is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value


def _message(turn: Any, sizes: list[Size]) -> dict[str, Any]:
    """With its text alone. Its images are added to `sizes`."""
    turn = _without_nulls(turn) if isinstance(turn, dict) else {}
    role, content = turn.get("role", turn.get("from")), turn.get("content", turn.get("value"))
    if not isinstance(role, str) or not (isinstance(content, str | list) or turn.get("tool_calls")):
        raise BadRow("a message needs `role` and `content`, or `from` and `value`")
    texts = []
    for part in content if isinstance(content, list) else [content or ""]:
        if isinstance(part, dict) and str(part.get("type")).startswith("image"):
            sizes.extend(_sizes(part))
        elif isinstance(text := part.get("text") if isinstance(part, dict) else part, str):
            texts.append(text)
        else:
            raise BadRow("a message has a part that is neither text nor an image, which cannot be counted")
    return {**turn, "role": _ROLES.get(role, role), "content": "".join(texts)}


def _sizes(cell: Any) -> Iterator[Size]:
    if isinstance(cell, dict):
        yield _size(cell["width"], cell.get("height")) if cell.get("width") is not None else None
    elif isinstance(cell, list) and len(cell) == 2 and all(type(side) in (int, float) for side in cell):
        yield _size(*cell)
    elif isinstance(cell, list):
        yield from (size for item in cell for size in _sizes(item))
    elif isinstance(cell, str) and re.fullmatch(r"(\s*\d+\s*[xX]\s*\d+\b[\s,;]*)+", cell):
        yield from (_size(*sides) for sides in re.findall(r"(\d+)\s*[xX]\s*(\d+)", cell))
    elif cell not in (None, ""):
        yield None


def _size(*sides: Any) -> Size:
    try:
        width, height = (int(float(side)) for side in sides)
    except (TypeError, ValueError, OverflowError):
        width = height = 0
    if not 0 < min(width, height) <= max(width, height) <= 2**20:
        raise BadRow("an image's width and height must be counts of pixels")
    return width, height
