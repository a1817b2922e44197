"""Arithmetic that reads the same for one layout and for an array of them.

numpy takes a microsecond a call even on a single number, so single numbers stay with Python's own operators.
A flag is 0 or 1, so that flags multiply and subtract alike in both forms.
"""

import math
from collections.abc import Sequence
from dataclasses import is_dataclass
from types import FunctionType, MethodType
from typing import Any, TypeAlias, TypeVar, cast

import numpy as np
from numpy import ndarray

Values: TypeAlias = Any
"""A number that holds for all layouts, or an array with one for each."""
GIB = 2.0**30
T = TypeVar("T")


def maximum(first: Values, second: Values) -> Values:
    if type(first) is ndarray or type(second) is ndarray:
        return np.maximum(first, second)
    return first if first > second else second


def minimum(first: Values, second: Values) -> Values:
    if type(first) is ndarray or type(second) is ndarray:
        return np.minimum(first, second)
    return first if first < second else second


def smooth_maximum(first: Values, second: Values) -> Values:
    """The 8-norm: the larger where they differ much, and 9% more where they are equal."""
    first, second = first * first, second * second
    first, second = first * first, second * second
    return (((first * first + second * second) ** 0.5) ** 0.5) ** 0.5


def where(condition: Values, chosen: Values, otherwise: Values) -> Values:
    if type(condition) is ndarray:
        return np.where(condition, chosen, otherwise)
    return chosen if condition else otherwise


def any_(condition: Values) -> bool:
    """Whether it holds for any layout; if not, the work that depends on it can be skipped."""
    if type(condition) is ndarray:
        return bool((condition.size and condition.item(0)) or condition.any())  # the first often settles it
    return bool(condition)


def dot(counts: Sequence[Values], values: Sequence[Values]) -> Values:
    """The sum of the products, with no array spent on a term that is zero for all layouts."""
    total = None
    for position, value in enumerate(values):
        if (type(value) is ndarray or value) and (type(count := counts[position]) is ndarray or count):
            total = count * value if total is None else total + count * value
    return 0.0 if total is None else total


def added(records: Sequence[T]) -> T:
    """Named tuples of one class, summed field by field."""
    if len(records) == 1:
        return records[0]
    tuples: Any = records
    return cast(T, tuples[0]._make(map(sum, zip(*tuples, strict=True))))


def ceil(value: Values) -> Values:
    return np.ceil(value) if type(value) is ndarray else float(math.ceil(value))


def floor(value: Values) -> Values:
    return np.floor(value) if type(value) is ndarray else float(math.floor(value))


def log(value: Values) -> Values:
    return np.log(value) if type(value) is ndarray else math.log(value)


def exp(value: Values) -> Values:
    return np.exp(value) if type(value) is ndarray else math.exp(value)


def stack_records(records: Sequence[T], index: Values = None) -> T:
    """Stands for many records at once: each attribute is an array over them, or the value that they all share.

    Methods run on those arrays. A class whose records differ in structure joins them in its own `stacked`.
    With an `index`, row i is `records[index[i]]`.
    """
    return cast(T, _Columns(records, np.arange(len(records)) if index is None else index))


def with_fields(record: T, **changes: Values) -> T:
    """As dataclasses.replace, which cannot take stacked records."""
    changed = object.__new__(type(record))
    vars(changed).update(vars(record), **changes)
    return changed


class _Columns:
    def __init__(self, records: Sequence[Any], index: Values) -> None:
        # Many rows hold the very same record, which is then read once.
        _, first, inverse = np.unique([id(record) for record in records], return_index=True, return_inverse=True)
        self._records, self._index = [records[position] for position in first], inverse[index]

    def __getattr__(self, name: str) -> Any:
        if type(method := getattr(type(self._records[0]), name, None)) is FunctionType:
            return MethodType(method, self)
        values = [getattr(record, name) for record in self._records]
        if values.count(values[0]) == len(values):
            column = values[0]
        elif hasattr(values[0], "stacked"):
            column = values[0].stacked(values, self._index)
        elif is_dataclass(values[0]):
            column = _Columns(values, self._index)
        else:
            column = np.array(values, dtype=str if isinstance(values[0], str) else float)[self._index]
        setattr(self, name, column)
        return column
