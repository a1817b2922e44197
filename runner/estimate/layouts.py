"""Many layouts of one piece of work, as a struct of arrays."""

import math
from types import NoneType
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from runner.core.knobs import Knob
from runner.core.spec import KNOBS, LAYOUT_KNOBS, RunSpec
from runner.core.training import TRAINING_KEYS
from runner.estimate.values import Values

_NOT_SIZES = (
    "precision",
    "quantized",
    *TRAINING_KEYS,
    "visual_tokens",
    "images",
    "dataset",
    "packing",
    *("length_spread", "prefix_len", "arrivals"),
)
"""The Setting holds these."""
_SIZES = [knob for knob in KNOBS.values() if knob.role == "work" and knob.needs != "graph"]
_FIELDS = {knob.name: knob for knob in (*LAYOUT_KNOBS, *_SIZES) if knob.key not in _NOT_SIZES}


def _default(knob: Knob) -> Values:
    if knob.blank is not None:
        return knob.blank
    if knob.off is not None or knob.role == "software":
        return knob.off
    return math.inf if knob.needs == "load" else 1


_DEFAULTS = {name: _default(knob) for name, knob in _FIELDS.items()}
_BLANKS = tuple(name for name, knob in _FIELDS.items() if knob.blank is not None)
_OF_THE_SPEC = tuple(name for name, knob in _FIELDS.items() if knob.role != "software")
_NOT_INTEGERS = frozenset((float, str, NoneType))
KEYS = tuple(_FIELDS)


class Layouts:
    """It has a field for each knob that a search may choose, and for the size of the work. Layouts must be valid.

    Each means what it does in RunSpec, and is one value or a 1-D array. `batch` is shared among the `dp` replicas. A
    switch of the software, such as `optimizer_offload`, is None where the setting decides. A bound of a served load
    that was not given (`rate`, `concurrency`, `requests`) is infinite. Any other null is its knob's `blank`.
    """

    def __init__(self, **values: Values) -> None:
        self.__dict__ = _DEFAULTS | values
        for name in _BLANKS:
            if self.__dict__[name] is None:
                self.__dict__[name] = _DEFAULTS[name]
        if len(self.__dict__) > len(_DEFAULTS):
            raise TypeError(f"Layouts has no field {min(values.keys() - _DEFAULTS.keys())}.")

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Values: ...

    def __repr__(self) -> str:
        return f"Layouts({', '.join(f'{name}={value!r}' for name, value in vars(self).items())})"

    @classmethod
    def of(cls, spec: RunSpec, **varied: Values) -> Self:
        """The spec's own layout, with arrays or other values for the fields in `varied`."""
        return cls(**{name: value for name in _OF_THE_SPEC if (value := getattr(spec, name)) is not None} | varied)

    def replace(self, **changes: Values) -> Self:
        return type(self)(**vars(self) | changes)

    @property
    def gpus(self) -> Values:
        return self.tp * self.pp * self.cp * self.sp * self.dp

    def __len__(self) -> int:
        return max((len(value) for value in vars(self).values() if type(value) is np.ndarray), default=1)

    def take(self, index: Any) -> Self:
        """The layouts at a slice, a mask or an array of positions; at one position, a layout of plain values."""
        return type(self)(**{key: take(value, index) for key, value in vars(self).items()})

    def as_floats(self) -> Self:
        """Products of sizes overflow integers, and mixed arrays are slow."""
        floats = object.__new__(type(self))  # every estimate passes here, and the fields are known to be right
        floats.__dict__ = {
            key: value if type(value) in _NOT_INTEGERS else _as_float(value) for key, value in vars(self).items()
        }
        return floats


def _as_float(value: Values) -> Values:
    return value if type(value) is np.ndarray and value.dtype.kind == "U" else value * 1.0


def take(value: Values, index: Any) -> Values:
    if type(value) is not np.ndarray:
        return value
    taken = value[index]
    return taken if type(taken) is np.ndarray else taken.item()
