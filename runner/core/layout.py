"""The rules that every layout must keep, and how a broken one is told."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from types import SimpleNamespace
from typing import Any, get_args

from runner.core.block import kinds
from runner.core.errors import BadInput, either
from runner.core.overrides import format_value
from runner.core.rule import Rule as Rule
from runner.core.software import lacks_transformer_engine
from runner.core.spec import DEGREES, LAYOUT_KEYS, RunSpec


def only(key: str, allowed: Sequence[object], engine: str) -> Rule:
    """The rule of an engine that takes just some values of a key."""
    choices = either(f"{key}={format_value(value)}" for value in allowed)
    return Rule(
        key,
        f"{engine} needs {choices}",
        lambda s: sum(getattr(s, key) == value for value in allowed) > 0,
        f"engine={engine} cannot run {key}={{s.{key}}}.",
    )


def _rules_of_blocks() -> Iterator[Rule]:
    """Each binds only the models that have a kind which declares it."""
    for rule in dict.fromkeys(rule for kind in kinds().values() for rule in kind.rules):
        names = frozenset(name for name, kind in kinds().items() if rule in kind.rules)
        yield replace(rule, holds=partial(_holds_where_present, rule, names))


def _holds_where_present(rule: Rule, names: frozenset[str], s: Any) -> Any:
    return names.isdisjoint(s.arch.architecture.kinds) or rule.holds(s)


COMMON_RULES = (
    *_rules_of_blocks(),
    Rule(
        "pp",
        "each stage needs a layer",
        # The embedding and the head can each fill a virtual stage of their own.
        lambda s: (s.pp <= s.arch.layers) & (s.pp * s.vpp <= s.arch.layers + 2),
        "pp={s.pp} with vpp={s.vpp} makes more stages than the {s.arch.layers} layers.",
    ),
    Rule(
        "vpp",
        "virtual stages need a pipeline",
        lambda s: (s.vpp == 1) | (s.pp > 1),
        "vpp={s.vpp} needs a pipeline, and pp=1.",
    ),
    Rule(
        "ep",
        "ep needs experts",
        lambda s: s.arch.experts > 0 or s.ep == 1,
        "ep={s.ep} does not divide experts={s.arch.experts}.",
    ),
    Rule(
        "global_batch",
        "dp * micro_batch must divide the global batch",
        lambda s: s.global_batch is None or s.global_batch % (s.dp * s.micro_batch) == 0,
        "global_batch={s.global_batch} is not a multiple of dp={s.dp} times micro_batch={s.micro_batch}.",
    ),
    Rule(
        "seq_len",
        "each sp and cp rank needs a token",
        lambda s: s.seq_len is None or (s.seq_len > 1) & (s.seq_len >= s.sp * s.cp),
        "seq_len={s.seq_len} is too short: it needs two tokens, and one for each of sp={s.sp} times cp={s.cp} ranks.",
    ),
)

WHOLE_ROUNDS = Rule(
    "micro_batch",
    "virtual stages need a multiple of pp micro-batches",
    lambda s: (s.vpp == 1) | (s.global_batch % (s.dp * s.micro_batch * s.pp) == 0),
    "With vpp={s.vpp}, global_batch={s.global_batch} must be a multiple of "
    "pp={s.pp} times dp={s.dp} times micro_batch={s.micro_batch}.",
)
"""Of the interleaved schedule (Narayanan et al. 2021, section 2.2.2), which Megatron runs and plans assume."""

RING_NEEDS_TRANSFORMER_ENGINE = Rule(
    "cp",
    "cp needs Transformer Engine",
    lambda s: (s.cp == 1) | (not lacks_transformer_engine(dict(s.engine))),
    "cp={s.cp} needs Transformer Engine, which is absent or switched off.",
)


def fill_degrees(settings: dict[str, Any]) -> None:
    """Sets `dp` and `gpus`, each from the other."""
    degrees = {key: settings.get(key, 1) for key in DEGREES if key != "dp"}
    replica = math.prod(degrees.values())
    product = " * ".join(f"{key}={degree}" for key, degree in degrees.items() if degree > 1) or "tp=1"
    gpus, dp, ep = settings.get("gpus"), settings.get("dp"), settings.get("ep", 1)
    if gpus and dp and gpus != replica * dp:
        raise BadInput(
            f"gpus={gpus} is not {product} * dp={dp}, which is {replica * dp}. Give only one of gpus and dp."
        )
    if gpus and gpus % replica:
        nearest = either(f"gpus={n * replica}" for n in (gpus // replica, gpus // replica + 1) if n)
        raise BadInput(f"gpus={gpus} is not a multiple of {product}. Try {nearest}.")
    # With neither given: the fewest replicas over which the experts can spread.
    settings["dp"] = dp or (gpus // replica if gpus else ep // math.gcd(ep, replica // degrees["pp"]))
    settings["gpus"] = replica * settings["dp"]


def enforce(rules: Iterable[Rule], spec: RunSpec) -> None:
    """Refuses a spec by the first rule that it breaks, with the nearest values that would do."""
    rules = tuple(rules)
    for rule in rules:
        if not rule.holds(spec):
            nearest = _nearest(rule.key, [rule, *(other for other in rules if other.holds(spec))], spec)
            advice = f" Try {either(f'{rule.key}={format_value(value)}' for value in nearest)}." if nearest else ""
            raise BadInput(rule.fault.format(s=spec) + advice)


def _nearest(key: str, rules: list[Rule], spec: RunSpec) -> list[Any]:
    """The valid values of a key that lie next below and next above the given one."""
    if (field := RunSpec.model_fields.get(key)) is None:  # a switch of the engine
        return []
    given, trial = getattr(spec, key), SimpleNamespace(**dict(spec))

    def first_valid(values: Iterable[Any]) -> list[Any]:
        for value in values:
            setattr(trial, key, value)
            if all(rule.holds(trial) for rule in rules):
                return [value]
        return []

    if isinstance(given, bool):
        return first_valid([not given])
    if isinstance(given, str):
        choices = get_args(field.annotation) if key in LAYOUT_KEYS else ()
        place = choices.index(given) if given in choices else 0
        return first_valid(choices[:place][::-1]) + first_valid(choices[place + 1 :])
    reach = 1024
    lowest = next((bound.ge for bound in field.metadata if hasattr(bound, "ge")), 1)
    highest = min([given + reach - 1, *(bound.le for bound in field.metadata if hasattr(bound, "le"))])
    below = [*range(given - 1, max(given - reach, lowest) - 1, -1), *range(min(given - reach, reach), 0, -1)]
    return first_valid(below) + first_valid(range(given + 1, highest + 1))
