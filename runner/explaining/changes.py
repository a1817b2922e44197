"""The changes that would make a job faster on the same GPUs, and leave what it trains as it is."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from runner.core.errors import BadInput
from runner.core.knobs import Knob
from runner.core.rule import Rule
from runner.core.spec import KNOBS, LAYOUT_KNOBS, RunSpec
from runner.engines.base import load_engine
from runner.estimate.cost import Estimate, estimate
from runner.estimate.intervals import ratio_interval
from runner.estimate.layouts import Layouts
from runner.estimate.setting import Setting, capacity_gib
from runner.explaining.changed import applies, as_typed, changed, is_on, off, switched_off, with_implied
from runner.explaining.explanation import Change
from runner.explaining.job import ExplainedJob
from runner.planning.make_plan import NOTABLE_SHARE
from runner.planning.plan import TRAINING_HEADROOM
from runner.planning.search import fits_the_host, headroom, search
from runner.planning.space import SearchSpace
from runner.resolve.request import Request

MOST_VETTED = 200
"""The best layouts among which one is looked for that the job's code base can run."""
_LEADS_TO: dict[str, dict[str, Any]] = {
    "recompute_layers": {"recompute": "full"},
    "recompute_modules": {"recompute": "selective"},
    "engine.tp_overlap": {"sequence_parallel": True},
    "engine.transformer_engine": {"engine.flash_attention": True},
}
"""What a knob needs of another, if it is to act."""
_FUSIONS = "engine.fusions"


class Tried(NamedTuple):
    keys: Mapping[str, Any]
    spec: RunSpec
    cost: Estimate


@dataclass(frozen=True)
class _Space(SearchSpace):
    of_code_base: Sequence[Rule] = ()

    def rules(self, spec: RunSpec) -> tuple[Rule, ...]:
        return (*super().rules(spec), *self.of_code_base)


class Changes:
    """`fixed_share` is the part of the real step that no change touches, such as the wait for data."""

    def __init__(self, job: ExplainedJob, fixed_share: float = 0.0) -> None:
        self._job, self._spec, self._engine = job, job.spec, load_engine(job.spec.engine.name)
        self._setting, self._moved_share = Setting.of(job.spec), 1 - fixed_share
        self.cost = estimate(self._setting, Layouts.of(job.spec))
        result = job.result
        self._ran_out = bool(result and result.status == "oom")
        peak_gib = result.metrics.get("peak_memory_gib", 0) if result and result.memory_kind == "allocated" else 0
        self._unseen_gib = max(peak_gib - self.cost.allocated_gib, 0)
        """What the run held beyond its prediction."""
        self.too_large = self._ran_out or not (self.cost.fits or (result and result.metrics))

    def single(self) -> list[Change]:
        """For each knob, its best value. A job that is too large gets those that make it fit, whatever they cost."""
        best: dict[str, Change] = {}
        for family, keys in self._candidates():
            tried = self._try(with_implied(self._spec, keys))
            change = self._change(tried) if tried and self._is_worthwhile(tried) else None
            if change and (family not in best or change.gain > best[family].gain):
                best[family] = change
        return sorted(best.values(), key=lambda change: -change.gain)

    def best_layout(self) -> Change | None:
        """With each kernel on that helps it."""
        spec, knobs = self._spec, self._knobs()
        kernels: dict[str, Any] = {}
        for key in switched_off(spec):
            tried = self._try(kernels | {key: True}, must_fit=False)
            kernels |= {key: True} if tried and self._change(tried) else {}
        blanks = [knob for knob in knobs if knob.blank is not None or knob.role == "software"]
        plain = kernels | {knob.key: off(knob) for knob in blanks if is_on(knob, spec)}
        plain |= {} if "pp" in self._job.held else {"first_stage_layers": None}
        held = {knob.key: knob.of(spec) for knob in LAYOUT_KNOBS if knob.key in self._job.held and is_on(knob, spec)}
        fixed = held | {"gpus": spec.gpus, "global_batch": spec.global_batch}
        space = _Space(
            Request([], {}), changed(spec, plain) or spec, fixed, barred=self._job.held, of_code_base=self._job.rules
        )
        ranked = search(space).safe.take(slice(MOST_VETTED))
        for layout in map(ranked.layout, range(len(ranked))):
            found = {knob.key: layout.get(knob.key, off(knob)) for knob in knobs}
            if not (keys := with_implied(spec, kernels | found)):
                return None
            if (tried := self._try(keys)) and self._change(tried):
                for key in kernels:
                    fewer = self._try({other: value for other, value in tried.keys.items() if other != key})
                    tried = fewer if fewer and fewer.cost.time_s <= tried.cost.time_s else tried
                return self._change(tried) if self._is_worthwhile(tried) else None
        return None

    def _knobs(self) -> list[Knob]:
        searchable = {*self._engine.searchable(self._spec)} - self._job.held
        return [
            knob for knob in LAYOUT_KNOBS if knob.tries and knob.key in searchable and knob.serves(self._spec.workload)
        ]

    def _candidates(self) -> Iterator[tuple[str, dict[str, Any]]]:
        """Each with the name of those that it is an alternative to."""
        spec, kernels = self._spec, switched_off(self._spec)
        fusions = {key: True for key in kernels if key.startswith(_FUSIONS) and self._helps(key)}
        yield from ((key, {key: True} | _LEADS_TO.get(key, {})) for key in kernels if not key.startswith(_FUSIONS))
        yield _FUSIONS, fusions
        for knob in self._knobs():
            assert knob.tries
            for value in (off(knob) if one == knob.blank else one for one in knob.tries(spec)):
                keys = {knob.key: value} | ({} if value == off(knob) else _LEADS_TO.get(knob.key, {}))
                after = changed(spec, keys)
                if after and (value == off(knob) or applies(knob, after)):
                    yield knob.key.partition("_")[0] if knob.key.startswith("recompute") else knob.key, keys
                    if knob.key == "tp" and value > spec.tp == 1 and KNOBS["sequence_parallel"] in self._knobs():
                        yield knob.key, keys | {"sequence_parallel": True}

    def _helps(self, key: str) -> bool:
        tried = self._try({key: True}, must_fit=False)
        return bool(tried and tried.cost.time_s < self.cost.time_s and self._change(tried))

    def _try(self, keys: Mapping[str, Any], *, must_fit: bool = True) -> Tried | None:
        """None for what is no change, cannot run, or is not predicted to fit."""
        spec = changed(self._spec, keys) if keys else None
        if not spec or not all(rule.holds(spec) for rule in (*self._engine.all_rules(spec), *self._job.rules)):
            return None
        try:
            self._engine.check(spec)
            setting, layouts = Setting.of(spec), Layouts.of(spec)
        except BadInput:
            return None
        cost = estimate(setting, layouts)
        free = headroom(setting, layouts, cost) - self._unseen_gib / capacity_gib(setting, spec.gpus)
        no_larger = cost.device_gib <= self.cost.device_gib
        roomy = free >= TRAINING_HEADROOM or (no_larger and not self.too_large)
        saves_enough = not self._ran_out or cost.device_gib < (1 - TRAINING_HEADROOM) * self.cost.device_gib
        return (
            Tried(keys, spec, cost)
            if not must_fit or (cost.fits and fits_the_host(cost) and roomy and saves_enough)
            else None
        )

    def _is_worthwhile(self, tried: Tried) -> bool:
        return self.too_large or tried.cost.time_s < (1 - NOTABLE_SHARE / 2) * self.cost.time_s

    def _change(self, tried: Tried) -> Change | None:
        if (edit := self._job.terms(self._spec, tried.spec, tried.keys)) is None:
            return None
        low, high = ratio_interval(self._setting, self.cost.breakdown_s, tried.cost.breakdown_s)
        gain, gain_low, gain_high = (
            self._moved_share * (1 - r) for r in (tried.cost.time_s / self.cost.time_s, high, low)
        )
        return Change(
            overrides=as_typed(tried.keys),
            gain=gain,
            gain_low=gain_low,
            gain_high=gain_high,
            memory_gib=tried.cost.device_gib - self.cost.device_gib,
            device_memory_gib=tried.cost.device_gib,
            edit=edit,
        )
