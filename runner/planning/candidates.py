"""The layouts worth an estimate, as arrays and stage by stage. The knobs say what is tried; see `Knob.stage`."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from runner.core.errors import BadInput
from runner.core.knobs import Knob, top_level, with_keys
from runner.core.layout import WHOLE_ROUNDS
from runner.core.record import PluginConfig
from runner.core.rule import Rule
from runner.core.spec import PLAIN_LAYOUT, SEARCHED_KNOBS, RunSpec, foreign_keys
from runner.core.workloads import WORKLOADS
from runner.estimate.layouts import Layouts, take

Columns = dict[str, Any]
"""`gpus`, and each knob by its name: an array, or one value for all."""
Mask = NDArray[np.bool_]
BLOCK = 2**17
"""Candidates that exist at once, which bounds a plan's memory."""
MOST_CANDIDATES = 10**8


class Candidates:
    """It gives only valid layouts, none of them twice, and counts the others under the first rule that they break."""

    def __init__(self, spec: RunSpec, held: Mapping[str, Any], rules: Callable[[RunSpec], Sequence[Rule]]) -> None:
        """`held` has the keys that are not searched. `rules` is asked again for each choice of the switches."""
        foreign = {key: off for key, off in PLAIN_LAYOUT.items() if key in foreign_keys(spec.workload)}
        self._spec = spec.model_copy(update=top_level(held) | foreign)  # an RLHF call's spec has its iteration's keys
        self._held, self._rules = held, rules
        self._knobs = [knob for knob in SEARCHED_KNOBS if knob.serves(spec.workload)]
        self._switches = [knob for knob in self._knobs if knob.role == "software"]
        self._free = [knob for knob in self._knobs if knob.key not in held]
        self._by_switches: dict[tuple[Any, ...], tuple[dict[str, Any], Sequence[Rule]]] = {}
        self.crossed = [knob for knob in self._knobs if knob.stage == "crossed"]
        alone = [knob for knob in self._free if knob.stage == "alone"]
        self.savers = [knob for knob in alone if knob.saves_memory]
        self.refined = [knob for knob in alone if not knob.saves_memory]
        """With `savers`, the knobs that `meshes` leaves idle, and that `varied` is for."""
        # The largest effects come first, since they decide which meshes are worth the other knobs: the switches, then
        # what every layout needs a value of, and last what only adjusts a layout, as `recompute_layers` does.
        self.refined.sort(key=lambda knob: (knob.role != "software", knob.blank is not None))
        self.dropped = Counter[str]()

    def meshes(self, sizes: Sequence[int]) -> Iterator[Layouts]:
        """In blocks: every mesh of so many GPUs, with every choice of the crossed knobs."""
        for columns in self._blocks(sizes):
            if (layouts := self._valid(columns)) is not None:
                yield layouts

    def saving(self, sizes: Sequence[int]) -> Iterator[Layouts]:
        """The same again, with all the memory savers on that each can take together, at their last values."""
        for block in self._blocks(sizes) if self.savers else ():
            columns = block | self.idle_savers()
            for knob in self.savers:
                on = columns | {knob.name: self._tries(knob)[-1]}
                allowed = self._sift(on, [knob], Counter())
                columns[knob.name] = np.where(allowed, on[knob.name], columns[knob.name])
            if (layouts := self._valid(_take(columns, self._saves(columns)))) is not None:
                yield layouts

    def varied(self, layouts: Layouts, knob: Knob) -> Iterator[Layouts]:
        """These layouts with each other value of one knob. Call it once for a knob, and for the savers first."""
        return (varied for varied, _ in self.varied_from(layouts, knob))

    def varied_from(self, layouts: Layouts, knob: Knob) -> Iterator[tuple[Layouts, NDArray[np.intp]]]:
        """The same, with the row of `layouts` that each comes from."""
        columns, values = self._columns(layouts), self._tries(knob)
        had = values[-1] if knob.saves_memory else knob.idle(self._spec)
        rows = np.flatnonzero(np.broadcast_to(columns[knob.name] == had, len(layouts)))
        others = [value for value in values if value != had]
        step = max(BLOCK // max(len(rows), 1), 1)
        for start in range(0, len(others), step):
            part = others[start : start + step]
            sources = np.repeat(rows, len(part))
            tried = _take(columns, sources) | {knob.name: np.tile(part, len(rows))}
            if knob.saves_memory:  # with none on, it is one of `meshes`
                saves = self._saves(tried)
                tried, sources = _take(tried, saves), sources[saves]
            if (valid := self._sift(tried, self._free, self.dropped)).any():
                yield self._layouts(tried, valid), sources[valid]

    def open_to(self, layouts: Layouts, knob: Knob) -> Mask:
        """Those in which some value of the knob has anything to act on."""
        applies = np.full(len(layouts), knob.applies is None or knob.saves_memory)
        s = SimpleNamespace(**dict(self._spec) | self._columns(layouts))
        for value in self._tries(knob):
            if knob.applies and value != knob.idle(self._spec):
                setattr(s, knob.name, value)
                applies |= knob.applies(s)
        return applies

    def _columns(self, layouts: Layouts) -> Columns:
        return {"gpus": layouts.gpus} | {knob.name: getattr(layouts, knob.name) for knob in self._knobs}

    def idle_savers(self) -> dict[str, Any]:
        return {knob.name: knob.idle(self._spec) for knob in self.savers}

    def _saves(self, columns: Columns) -> Mask:
        saves = np.zeros(len(columns["gpus"]), bool)
        for name, idle in self.idle_savers().items():
            saves |= columns[name] != idle
        return saves

    def _tries(self, knob: Knob, s: Any = None) -> Sequence[Any]:
        if knob.key in self._held:
            return [self._held[knob.key]]
        assert knob.tries
        return knob.tries(s or self._spec)

    def _blocks(self, sizes: Sequence[int]) -> Iterator[Columns]:
        of_mesh = [knob for knob in self._knobs if knob.stage == "mesh" and knob.key != "dp"]
        if not (meshes := [mesh for gpus in sizes for mesh in self._meshes(of_mesh, gpus)]):
            return
        s = self._spec.model_copy(update={"gpus": math.lcm(*{mesh[0] for mesh in meshes})})
        axes = [self._tries(knob, s) for knob in self.crossed]
        each = math.prod(map(len, axes))
        if len(meshes) * each > MOST_CANDIDATES:
            raise BadInput(
                f"There are {len(meshes) * each:,} layouts to try, and a plan takes at most {MOST_CANDIDATES:,}. "
                "Hold a key fixed, such as cp=1."
            )
        choices = dict(zip(self.crossed, map(np.ravel, np.meshgrid(*axes, indexing="ij")), strict=True))
        resting = {knob.name: self._held.get(knob.key, knob.off) for knob in self._knobs if knob.stage == "alone"}
        resting |= {knob.name: knob.idle(self._spec) for knob in self.refined}
        names, step = ("gpus", *(knob.name for knob in of_mesh), "dp"), max(BLOCK // each, 1)
        for start in range(0, len(meshes), step):
            part = meshes[start : start + step]
            by_name = zip(names, zip(*part, strict=True), strict=True)
            columns = resting | {name: np.repeat(column, each) for name, column in by_name}
            for knob, column in choices.items():
                for_each_replica = knob.role == "work" and knob.key not in self._held
                tiled = np.tile(column, len(part))
                columns[knob.name] = tiled * columns["dp"] if for_each_replica else tiled
            yield columns

    def _meshes(self, knobs: Sequence[Knob], gpus: int) -> Iterator[tuple[Any, ...]]:
        """The GPUs, a value for each knob, and `dp`, which takes what the other degrees leave."""
        s = SimpleNamespace(**dict(self._spec) | {"gpus": gpus})

        def extend(chosen: tuple[Any, ...], left: int) -> Iterator[tuple[Any, ...]]:
            if len(chosen) == len(knobs):
                if left == self._held.get("dp", left):
                    yield gpus, *chosen, left
                return
            knob = knobs[len(chosen)]
            for value in self._tries(knob, s):
                if left % (ranks := value if knob.role == "degree" else 1) == 0:
                    setattr(s, knob.name, value)
                    yield from extend((*chosen, value), left // ranks)

        return extend((), gpus)

    def _valid(self, columns: Columns) -> Layouts | None:
        valid = self._sift(columns, self._free, self.dropped)
        return self._layouts(columns, valid) if valid.any() else None

    def _layouts(self, columns: Columns, valid: Mask) -> Layouts:
        return Layouts.of(self._spec, **_take({name: columns[name] for name in columns if name != "gpus"}, valid))

    def _sift(self, columns: Columns, knobs: Iterable[Knob], dropped: Counter[str]) -> Mask:
        """Which keep the rules. One with a knob on where it does not apply is a repeat, and is not counted."""
        kept, conditions = np.ones(len(columns["gpus"]), bool), [(knob, knob.applies) for knob in knobs if knob.applies]
        for rows, switches in self._alike_in_software(columns):
            work, rules = self._under(switches)
            group = _take(columns, rows)
            s, valid = SimpleNamespace(**work | group), kept[rows]
            for knob, applies in conditions:
                if group[knob.name] is not None:
                    valid &= (group[knob.name] == knob.idle(self._spec)) | applies(s)
            for rule in rules:
                broken = valid & np.logical_not(rule.holds(s))
                if count := int(np.count_nonzero(broken)):
                    dropped[rule.summary] += count
                    valid &= ~broken
            kept[rows] = valid
        return kept

    def _alike_in_software(self, columns: Columns) -> Iterator[tuple[Any, tuple[Any, ...]]]:
        """The rows that share the values of all switches, and those values. An engine's rules may depend on them."""
        switches = [columns[knob.name] for knob in self._switches]
        if not (varying := [column for column in switches if type(column) is np.ndarray]):
            yield slice(None), tuple(switches)
        elif len(varying[0]):
            order = np.lexsort(varying)
            changes = np.logical_or.reduce([column[order][1:] != column[order][:-1] for column in varying])
            for rows in np.split(order, 1 + np.flatnonzero(changes)):
                yield rows, tuple(take(column, rows[0]) for column in switches)

    def _under(self, switches: tuple[Any, ...]) -> tuple[dict[str, Any], Sequence[Rule]]:
        """The spec's fields, and its rules, with the switches set so."""
        if switches not in self._by_switches:
            spec, pairs = self._spec, zip(self._switches, switches, strict=True)
            if chosen := {knob.key: on for knob, value in pairs if (on := knob.stated(value)) is not None}:
                engine = with_keys({"engine": dict(spec.engine)}, chosen)["engine"]
                spec = spec.model_copy(update={"engine": PluginConfig(**engine)})
            self._by_switches[switches] = dict(spec), (*self._rules(spec), *self._own_rules())
        return self._by_switches[switches]

    def _own_rules(self) -> Iterator[Rule]:
        """Of layouts that could run, but that no plan should offer."""
        spec = self._spec
        if WORKLOADS[spec.workload].has("batch"):
            fault = "batch={s.batch} leaves some of the dp={s.dp} replicas with no request."
            yield Rule("batch", "each replica needs a request", lambda s: s.batch >= s.dp, fault)
        if WORKLOADS[spec.workload].has("backward") and "vpp" not in self._held:
            yield WHOLE_ROUNDS


def _take(columns: Columns, rows: Any) -> Columns:
    return {name: take(column, rows) for name, column in columns.items()}


def joined(parts: Sequence[Layouts]) -> Layouts:
    """Blocks of one search, as one."""
    lengths = [len(part) for part in parts]

    def join(values: Sequence[Any]) -> Any:
        if all(type(value) is not np.ndarray and value == values[0] for value in values):
            return values[0]
        return np.concatenate([np.broadcast_to(*pair) for pair in zip(values, lengths, strict=True)])

    return Layouts(**{name: join([getattr(part, name) for part in parts]) for name in vars(parts[0])})
