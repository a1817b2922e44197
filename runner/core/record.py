"""The base of all frozen, validated data, and how its faults are told to users."""

import contextlib
from collections.abc import Mapping
from typing import Annotated, Any, Self, get_args

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from runner.core.errors import BadInput, Malformed, suggest
from runner.core.kinds import kind_of_records
from runner.core.spelling import Spelled, amount, length, seconds

LARGEST_COUNT = 2**31

# Strict, or `sp=true` would be read as 1.
Count = Annotated[int, Field(strict=True, ge=1, le=LARGEST_COUNT)]
CountOrZero = Annotated[int, Field(strict=True, ge=0, le=LARGEST_COUNT)]
Positive = Annotated[float, Field(strict=True, gt=0, allow_inf_nan=False)]
Length = Annotated[Count, Spelled(length)]
"""Tokens of a sequence, where 8k is 8,192."""
LengthOrZero = Annotated[CountOrZero, Spelled(length)]
Amount = Annotated[Count, Spelled(amount)]
"""A total, where 10k is 10,000."""
Seconds = Annotated[Positive, Spelled(seconds)]
"""Also written as 200ms, 10m or 1:30:00."""


class Record(BaseModel):
    """Frozen data in which an unknown key is an error. A field's docstring is its documentation."""

    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True)

    @classmethod
    def parse(cls, values: Mapping[str, Any], prefix: str = "") -> Self:
        """Validates a user's values, however spelled; `prefix` is what they type before each key, such as 'arch.'."""
        with contextlib.suppress(ValidationError):  # nearly all are in their stored form already
            return cls.model_validate(values)
        try:
            return cls.model_validate(kind_of_records(cls).read(values))
        except ValidationError as error:
            faults = {fault["loc"]: _describe(cls, fault, prefix) for fault in error.errors()}
            kind = BadInput if all(fault["type"] == "value_error" for fault in error.errors()) else Malformed
            raise kind("\n".join(list(faults.values())[:5])) from None


def _describe(record: type[BaseModel], fault: Mapping[str, Any], prefix: str) -> str:
    path = [str(part) for part in fault["loc"]]
    key = prefix + ".".join(path)
    match fault["type"]:
        case "extra_forbidden":
            return f"{key} is not a key. {suggest(path[-1], _keys_at(record, path[:-1]))}"
        case "missing":
            return f"{key} is needed. Give {key}=VALUE."
        case "value_error":
            return str(fault["ctx"]["error"])
        case "int_type" | "float_type" if isinstance(fault["input"], str):
            try:
                kind_of_records(record).at(path).scalar(fault["input"])
            except ValueError as error:
                return f"{key}={fault['input'][:80]} is not valid: {error}."
    return f"{key}={str(fault['input'])[:80]} is not valid: {fault['msg'].replace('Input', 'it', 1)}."


def _keys_at(record: Any, path: list[str]) -> list[str]:
    for name in path:
        annotation = record.model_fields[name].annotation if name in record.model_fields else None
        inner = (kind for kind in (annotation, *get_args(annotation)) if hasattr(kind, "model_fields"))
        record = next(inner, record)
    return list(record.model_fields)


class PluginConfig(Record):
    """The chosen engine or launcher with its options, stored so that it opens where that plugin is absent."""

    model_config = ConfigDict(extra="allow")

    name: str
