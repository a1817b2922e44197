"""What a key takes, read off its field's type, and a user's value put in that form."""

import functools
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from pydantic import BaseModel

from runner.core.spelling import SWITCHES, Number, Spelled, number, one_of, untyped

KeyPath = Sequence[str | int]
"""The keys that lead to a value. A position in a list is a number."""
_SCALARS = (str, int, float, bool)


@dataclass(frozen=True)
class Kind:
    """With nothing set, it is that of a key which does not exist, and it leaves every value as it is."""

    types: frozenset[type] = frozenset()
    """Those of `str`, `int`, `float` and `bool` that it takes."""
    names: tuple[str, ...] = ()
    """The only words that it takes."""
    spelling: Callable[[str], Number | str] | None = None
    records: tuple[type[BaseModel], ...] = ()
    values: "Kind | None" = None
    """Of a mapping with keys of the user's choice."""
    items: "Kind | None" = None
    free: bool = False
    """It is handed on to other software, and nothing here says what it is."""

    def __or__(self, other: "Kind") -> "Kind":
        def either(left: Kind | None, right: Kind | None) -> Kind | None:
            return left | right if left and right else left or right

        return Kind(
            self.types | other.types,
            self.names + other.names,
            self.spelling or other.spelling,
            self.records + other.records,
            either(self.values, other.values),
            either(self.items, other.items),
            self.free or other.free,
        )

    @functools.cached_property
    def _fields(self) -> dict[str, "Kind"]:
        kinds: dict[str, Kind] = {}
        for record in self.records:
            for name, field in record.model_fields.items():
                kinds[name] = kinds.get(name, UNKNOWN) | kind_of(field.annotation, field.metadata)
        return kinds

    @functools.cached_property
    def _settled(self) -> frozenset[type]:
        """The types whose values need no reading."""
        taken = {NoneType, *self.types, *[int] * (float in self.types)}
        return frozenset(taken - {str} if self.spelling else taken)

    def under(self, key: str | int) -> "Kind":
        if self.free:
            return self
        if self.items and str(key).isdecimal():
            return self.items
        return self._fields.get(str(key)) or self.values or UNKNOWN

    def at(self, path: KeyPath) -> "Kind":
        return functools.reduce(Kind.under, path, self)

    def read(self, value: Any) -> Any:
        """In the form that is stored. What cannot be read stays as it is, for validation to refuse."""
        if self.free or type(value) in self._settled:
            return value
        if type(value) is dict:
            fields, other = self._fields, self.values or UNKNOWN
            return {key: item if item is None else fields.get(key, other).read(item) for key, item in value.items()}
        if type(value) is list:
            return list(map(self.items.read, value)) if self.items else value
        try:
            return self.scalar(value) if type(value) in _SCALARS else value
        except ValueError:
            return value

    def unquoted(self, text: str) -> Any:
        """Of a value with no quotes round it, which alone may be a number or a switch where text is taken too."""
        looks = untyped(text)
        unchanged = str(looks).lower() == text.lower()
        return looks if self.free or (type(looks) in self.types and unchanged) else self.read(text)

    def scalar(self, value: str | Number) -> Any:
        """Raises ValueError, with the way out, for text that should be a number and is none."""
        if not (self.types or self.names):
            return self.items.scalar(value) if self.items else value  # one value may stand for a list of one
        if not isinstance(value, str):
            if str in self.types:
                return self.scalar(str(value).lower())
            return int(value) if int in self.types and type(value) is float and value.is_integer() else value
        if str in self.types:
            return self.spelling(value) if self.spelling else value
        if name := one_of(value, self.names):
            return name
        if bool in self.types and value.lower() in SWITCHES:
            return SWITCHES[value.lower()]
        if not self.types & {int, float}:
            return value
        read = (self.spelling or number)(value)
        if type(read) is float and float not in self.types:
            raise ValueError(f"it should be a whole number, and is {read:g}")
        return read


UNKNOWN = Kind()
FREE = Kind(free=True)
TEXT = Kind(frozenset([str]))


def kind_of(annotation: Any, metadata: Iterable[object] = ()) -> Kind:
    origin, parts = get_origin(annotation), [part for part in get_args(annotation) if part is not Ellipsis]
    if spellings := [note.read for note in metadata if isinstance(note, Spelled)]:
        return replace(kind_of(annotation), spelling=spellings[-1])
    if origin is Annotated:
        return kind_of(parts[0], parts[1:])
    if origin is Literal:
        names = tuple(part for part in parts if type(part) is str)
        return Kind(frozenset(map(type, parts)) - {str}, names)
    if origin in (Union, UnionType):
        return _any_of(parts)
    if isinstance(origin, type) and issubclass(origin, Iterable) and parts:
        return Kind(values=kind_of(parts[-1])) if issubclass(origin, Mapping) else Kind(items=_any_of(parts))
    if annotation in _SCALARS:
        return Kind(frozenset([annotation]))
    if isinstance(annotation, type) and issubclass(annotation, BaseModel | os.PathLike):
        return Kind(records=(annotation,)) if issubclass(annotation, BaseModel) else TEXT
    return UNKNOWN if annotation is NoneType else FREE


def _any_of(annotations: Iterable[Any]) -> Kind:
    return functools.reduce(Kind.__or__, map(kind_of, annotations))


@functools.cache
def kind_of_records(*records: type[BaseModel]) -> Kind:
    """Of a mapping with the keys of them all."""
    return Kind(records=records)
