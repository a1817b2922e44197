"""The jobs that a framework cannot run. Its entry declares them, and they are rules like an engine's."""

from functools import cache
from typing import Any, Literal, Self

from pydantic import model_validator

from runner.core.errors import BadInput, either, suggest
from runner.core.overrides import format_value
from runner.core.recompute import USUAL_MODULES, recomputes
from runner.core.record import Record
from runner.core.rule import Rule
from runner.core.software import switch
from runner.core.spec import KNOBS, LAYOUT_KEYS, RunSpec
from runner.core.workloads import WORKLOADS, Trait
from runner.estimate.framework_entries import entry_for, framework_of, lineage
from runner.estimate.setting import given_switches, options_of

_LACKING: dict[Trait, str] = {"backward": "train", "decoding": "generate"}
_SWITCHES = tuple(key for key, knob in KNOBS.items() if knob.role == "software")
_RULED = (*LAYOUT_KEYS, *_SWITCHES, "precision")
_OVERLAP_NEEDS_SHARDS = Rule(
    "sequence_parallel",
    "tp_overlap needs sequence parallelism",
    lambda s: not switch(s, "tp_overlap") or s.sequence_parallel | (s.tp == 1),
    "engine.tp_overlap=true overlaps the collectives of sequence parallelism, and sequence_parallel=false.",
)
"""In every framework. At tp=1 there is nothing to overlap, so a sweep over tp may keep the switch."""


class DeclaredRule(Record):
    """One of an entry's `rules`."""

    key: str
    """A layout key, `precision`, or a switch such as `engine.optimizer_offload`."""
    only: tuple[bool | int | str, ...] = ()
    """The values that the knob may have. One that may be null may always be that, and 0 alone allows no count."""
    never: tuple[bool | int | str, ...] = ()
    """In place of `only`, those that it may not have."""
    multiple_of: str | None = None
    """Or it may be a multiple of this knob."""
    beside: str | None = None
    """The rule holds only where this knob is on."""
    without: str | None = None
    """Or only where this knob or switch is false or 0."""
    source: str
    """Where the framework's code or docs say so."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if bool(self.only) == bool(self.never):
            raise ValueError(f"The rule of {self.key} needs values in one of `only` and `never`.")
        return self


class DeclaredLimits(Record):
    rules: tuple[DeclaredRule, ...] = ()
    lacks: Literal["backward", "decoding"] | None = None
    """The entry describes no workload with this trait."""
    untried: tuple[str, ...] = ()


def framework_rules(spec: RunSpec) -> tuple[Rule, ...]:
    """Those of the framework that the spec is costed as, for `enforce` or a search. The common ones are not among them.

    Raises BadInput for a workload or a given switch that the framework cannot run in any layout. A graph of calls has
    no rules: each call has its own.
    """
    if WORKLOADS[spec.workload].has("graph"):
        return ()
    rules = _rules(_framework(spec), spec.workload)
    for knob, _ in given_switches(options_of(spec)):
        if knob.tries and knob.key not in untried_knobs(spec):  # a search asks again with each value that it tries
            continue
        for rule in (rule for rule in rules if rule.key == knob.key and not rule.holds(spec)):
            raise BadInput(rule.fault.format(s=spec))
    return rules


def untried_knobs(spec: RunSpec) -> tuple[str, ...]:
    """Those that the spec's framework is not known to have, and that a plan therefore leaves off."""
    limits = _limits(_framework(spec))
    always = (rule.key for rule in limits.rules if not (rule.beside or rule.without))
    return *limits.untried, *(key for key in always if key in _SWITCHES)


def _framework(spec: RunSpec) -> str:
    return getattr(spec.engine, "framework", None) or framework_of(spec.engine.name, spec.workload)


@cache
def _limits(framework: str) -> DeclaredLimits:
    entry = entry_for(framework)
    declared = {key: value for link in lineage(entry) for key, value in link.keys.items()}
    limits = DeclaredLimits.parse(
        {key: declared[key] for key in DeclaredLimits.model_fields if key in declared}, f"{entry.path}: {entry.name}."
    )
    for key in (key for key in limits.untried if key not in _RULED):
        raise entry.fault(f"has {key} in untried, which is no knob. {suggest(key, _RULED)}")
    return limits


@cache
def _rules(framework: str, workload: str) -> tuple[Rule, ...]:
    entry, limits = entry_for(framework), _limits(framework)
    if limits.lacks and WORKLOADS[workload].has(limits.lacks):
        raise BadInput(
            f"engine.framework={framework} does not {_LACKING[limits.lacks]} as it is described here, so it cannot "
            f"run workload={workload}. Try engine.framework={WORKLOADS[workload].framework}."
        )
    for rule in limits.rules:
        named = (rule.key, _RULED), (rule.multiple_of, LAYOUT_KEYS), (rule.beside, LAYOUT_KEYS), (rule.without, _RULED)
        for key, known in named:
            if key is not None and key not in known:
                raise entry.fault(f"has a rule of {key}, which no rule can name there. {suggest(key, known)}")
    declared = [rule for rule in limits.rules if KNOBS[rule.key].serves(workload)]
    rules = [_rule(rule, entry.name) for rule in declared]
    for rule in declared:
        if rule.key == "recompute_modules" and rule.only and USUAL_MODULES not in rule.only:
            rules.append(_lacks_usual_modules(rule, entry.name))
    return *rules, *[_OVERLAP_NEEDS_SHARDS] * KNOBS["engine.tp_overlap"].serves(workload)


def _lacks_usual_modules(declared: DeclaredRule, framework: str) -> Rule:
    """Selective recompute that names no modules is of attention, whatever the framework calls selective."""
    choices = either(f"recompute_modules={names}" for names in declared.only)
    return Rule(
        "recompute",
        f"{framework} needs {choices} for selective recompute",
        lambda s: recomputes(s, USUAL_MODULES) == 0,
        f"engine.framework={framework} cannot run recompute=selective, which covers {USUAL_MODULES} unless told "
        f"otherwise. Its own kind is {choices}.",
    )


def _value(s: Any, key: str) -> Any:
    """Of a spec or of arrays of layouts. None is left to the framework."""
    knob = KNOBS[key]
    return getattr(s, knob.name) if hasattr(s, knob.name) else knob.of(s)


def _rule(declared: DeclaredRule, framework: str) -> Rule:
    key, beside, without, multiple_of = declared.key, declared.beside, declared.without, declared.multiple_of
    knob, listed = KNOBS[key], declared.only or declared.never

    def holds(s: Any) -> Any:
        if (value := _value(s, key)) is None:
            return True
        allowed = (sum(value == choice for choice in listed) > 0) == bool(declared.only)
        if knob.blank is not None:
            allowed = allowed | (value == knob.blank)
        if multiple_of:
            allowed = allowed | (value % getattr(s, multiple_of) == 0)
        if without:
            allowed = allowed | (_value(s, without) != 0)
        return allowed | (getattr(s, beside) == KNOBS[beside].off) if beside else allowed

    choices = [f"{key}={format_value(value)}" for value in listed]
    needs = either([*choices, f"a multiple of {multiple_of}"] if multiple_of else choices)
    needs = needs if declared.only else f"another value than {needs}"
    needs = f"{key} left out" if declared.only == (knob.blank,) and type(listed[0]) is int else needs
    # A format string would print a flag as Python does. One that breaks the rule has its other value.
    shown = format_value(listed[0] != bool(declared.only)) if type(listed[0]) is bool else f"{{s.{key}}}"
    where = f" with {other}={{s.{other}}}" if (other := beside or multiple_of) else ""
    return Rule(
        key,
        f"{framework} needs {needs}" + f" beside {beside}" * bool(beside) + f" without {without}" * bool(without),
        holds,
        f"engine.framework={framework} cannot run {key}={shown}{where}"
        + f" while {without} is off" * bool(without)
        + f": it needs {needs}.",
    )
