"""The rules that every layout must keep, and how a broken one is told."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from types import SimpleNamespace
from typing import Any, get_args

from runner.core.block import kinds
from runner.core.errors import BadInput, either
from runner.core.model import Model
from runner.core.overrides import format_value
from runner.core.recompute import has_module, recomputed
from runner.core.rule import Rule
from runner.core.software import FULL_PRECISIONS, WEIGHT_FORMAT, lacks_transformer_engine, switch
from runner.core.spec import DEGREES, KNOBS, LAYOUT_KEYS, RunSpec
from runner.core.stages import BALANCED, given_ends
from runner.core.training import TRAINING_RULES
from runner.core.workloads import WORKLOADS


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


def given(s: Any, key: str) -> Any:
    """A knob that may be null, of a spec or of arrays of layouts: its `blank` where it is."""
    return KNOBS[key].blank if (value := getattr(s, key)) is None else value


def expert_tp(s: Any) -> Any:
    """Ranks that split each routed expert, as our engines run it. For arrays too."""
    degree = given(s, "expert_tp")
    return degree + (degree == 0) * (1 + (s.ep == 1) * (s.tp - 1))


def shard_copies(s: Any) -> Any:
    """How many shard groups there are, each with all the weights. For arrays too."""
    group, replicas = given(s, "shard_group"), s.dp * s.cp * s.sp
    return replicas // (group + (group == 0) * replicas)


def _if_given(key: str, summary: str, holds: Callable[[Any], Any], fault: str) -> Rule:
    """A rule of a knob that may be null. It costs nothing where no layout gives that."""

    def holds_if_given(s: Any) -> Any:
        is_blank = given(s, key) == KNOBS[key].blank
        return is_blank is True or is_blank | holds(s)

    return Rule(key, summary, holds_if_given, fault)


def _if_on(key: str, name: str, summary: str, holds: Callable[[Any], Any], fault: str) -> Rule:
    """What a switch under `engine.` needs of `key`."""
    return Rule(key, summary, lambda s: not switch(s, name) or holds(s), fault)


def _leaves_enough(s: Any) -> Any:
    """The ranks that are not given need a layer in each virtual stage but an end, and there must be some to take it."""
    ends = given_ends(s)
    fixed = sum(layers != BALANCED for layers in ends)
    left = s.arch.layers - sum(layers * (layers != BALANCED) for layers in ends)
    return (left >= (s.pp - fixed) * s.vpp - (2 - fixed)) & ((s.pp > fixed) | (left == 0))


def _rules_of_an_end(key: str) -> Iterator[Rule]:
    typed = f"{key}={{s.{key}}}"
    yield _if_given(key, "an end's layers need a pipeline", lambda s: s.pp > 1, f"{typed} needs a pipeline, and pp=1.")
    yield _if_given(
        key,
        "ends_as_layers decides the ends",
        lambda s: not switch(s, "ends_as_layers"),
        f"{typed} and engine.ends_as_layers=true both say what that stage holds. Leave one out.",
    )
    yield _if_given(
        key,
        "each stage needs a layer",
        lambda s: getattr(s, key) >= s.vpp - 1,
        f"{typed} counts all vpp={{s.vpp}} virtual stages of the rank, and only the one at the end may be empty.",
    )
    yield _if_given(
        key,
        "the stages must hold all the layers",
        _leaves_enough,
        f"{typed} does not leave the other stages of pp={{s.pp}} and vpp={{s.vpp}} their share of the "
        "{s.arch.layers} layers.",
    )


def _has_modules(s: Any) -> Any:
    return sum(rows for name, rows in recomputed(s).items() if not has_module(s.arch, name)) == 0


_RECIPE_RULES = (
    *_rules_of_an_end("first_stage_layers"),
    *_rules_of_an_end("last_stage_layers"),
    _if_given(
        "expert_tp",
        "expert_tp needs experts",
        lambda s: s.arch.experts > 0 or s.expert_tp == 1,
        "expert_tp={s.expert_tp} splits routed experts, and arch={s.arch.name} has none.",
    ),
    _if_given(
        "expert_tp",
        "ep * expert_tp must divide the GPUs of a stage",
        lambda s: (s.gpus // s.pp) % (s.ep * expert_tp(s)) == 0,
        "ep={s.ep} times expert_tp={s.expert_tp} does not divide the GPUs of a stage (gpus={s.gpus}, pp={s.pp}).",
    ),
    _if_given(
        "expert_tp",
        "expert_tp must divide an expert",
        lambda s: s.arch.expert_ffn_hidden % expert_tp(s) == 0,
        "expert_tp={s.expert_tp} does not divide expert_ffn_hidden={s.arch.expert_ffn_hidden}.",
    ),
    _if_given(
        "shard_group",
        "shard_group needs ZeRO",
        lambda s: s.zero > 0,
        "shard_group={s.shard_group} is the group that ZeRO shards over, and zero=0. Give zero=1, 2 or 3.",
    ),
    _if_given(
        "shard_group",
        "shard_group must divide the replicas",
        lambda s: (s.dp * s.cp * s.sp) % (s.shard_group + (s.shard_group == 0)) == 0,
        "shard_group={s.shard_group} does not divide the ranks that hold the same weights "
        "(dp={s.dp} times cp={s.cp} times sp={s.sp}).",
    ),
    _if_given(
        "shard_group",
        "a shard group must hold all the experts",
        lambda s: not s.arch.experts or (s.shard_group * s.tp) % (s.ep * expert_tp(s)) == 0,
        "shard_group={s.shard_group} with tp={s.tp} does not hold whole copies of the experts, which span ep={s.ep}.",
    ),
    _if_given(
        "recompute_layers",
        "recompute_layers needs full recompute",
        lambda s: s.recompute == "full",
        "recompute_layers={s.recompute_layers} needs recompute=full, and recompute={s.recompute}.",
    ),
    _if_given(
        "recompute_modules",
        "recompute_modules needs selective recompute",
        lambda s: s.recompute == "selective",
        "recompute_modules={s.recompute_modules} needs recompute=selective, and recompute={s.recompute}.",
    ),
    _if_given(
        "recompute_modules",
        "a recomputed module must be in the model",
        _has_modules,
        "recompute_modules={s.recompute_modules} names a module that arch={s.arch.name} lacks. Leave that one out.",
    ),
    Rule(
        "quantized",
        "quantized=experts needs experts and a narrow precision",
        lambda s: s.quantized == "linear" or (s.arch.experts > 0 and s.precision not in FULL_PRECISIONS),
        "quantized=experts needs routed experts and a precision of under 16 bits, such as fp8; "
        "there are {s.arch.experts} experts, and precision={s.precision}.",
    ),
    *(
        _if_on(
            "precision",
            name,
            f"{name} needs fp8",
            lambda s: s.precision == "fp8",
            f"engine.{name} is for precision=fp8, and precision={{s.precision}}. Leave it out.",
        )
        for name in ("fp8_recipe", "fp8_params")
    ),
    *(
        _if_on(
            "precision",
            name,
            f"{name} needs a narrow precision",
            lambda s: s.precision not in FULL_PRECISIONS,
            f"engine.{name} is for weights of under 16 bits, and precision={{s.precision}}. Leave it out.",
        )
        for name in WEIGHT_FORMAT
    ),
    _if_on(
        "precision",
        "weight_bits",
        "weight_bits must suit the precision",
        lambda s: s.precision in FULL_PRECISIONS or 1 <= switch(s, "weight_bits") / int(s.precision[-1]) < 2,
        "engine.weight_bits={s.engine.weight_bits} is not a width of precision={s.precision} with its scales.",
    ),
    _if_on(
        "precision",
        "unquantized_experts_share",
        "unquantized_experts_share needs experts",
        lambda s: s.arch.experts > 0,
        "engine.unquantized_experts_share needs routed experts, and arch={s.arch.name} has none. Leave it out.",
    ),
    _if_on(
        "precision",
        "bf16_gradients",
        "bf16_gradients needs bf16",
        lambda s: s.precision not in ("fp32", "fp16"),
        "engine.bf16_gradients=true is for bf16, fp8 and fp4, and precision={s.precision}. Leave it out.",
    ),
    _if_on(
        "zero",
        "param_offload",
        "param_offload needs ZeRO 3",
        lambda s: s.zero == 3,
        "engine.param_offload=true moves a rank's shard of the weights, which zero={s.zero} does not shard.",
    ),
)


def has_recurrence(model: Model) -> bool:
    return any(block.slot == "recurrence" for block, _ in model.blocks)


def _seqs_have_tokens(s: Any) -> Any:
    if s.max_seqs is None or s.max_batched_tokens is None:
        return True
    return (s.max_batched_tokens == 0) | (s.max_seqs <= s.max_batched_tokens)


ARRIVALS_AT_A_RATE = Rule(
    "arrivals",
    "arrivals need a rate",
    lambda s: not s.arrivals or s.rate is not None,
    "arrivals={s.arrivals} needs rate=. Without one, each client sends a request when its last is answered.",
)
_LOAD_RULES = (
    Rule(
        "max_seqs",
        "each running request needs a token of the step",
        _seqs_have_tokens,
        "max_seqs={s.max_seqs} is above max_batched_tokens={s.max_batched_tokens}, and each request takes a token.",
    ),
    Rule(
        "prefix_len",
        "a prompt needs a token of its own",
        lambda s: not s.prefix_len or s.prefix_len < s.input_len,
        "prefix_len={s.prefix_len} leaves nothing of input_len={s.input_len}, which counts the prefix too.",
    ),
    Rule(
        "prefix_len",
        "a recurrence shares no prefix",
        lambda s: not s.prefix_len or not has_recurrence(s.arch),
        "prefix_len={s.prefix_len} needs cached states of the recurrent layers of arch={s.arch.name}, which are "
        "neither predicted nor measured.",
    ),
    ARRIVALS_AT_A_RATE,
    Rule(
        "arrivals",
        "recorded arrivals need a dataset",
        lambda s: s.arrivals != "recorded" or s.recorded is not None,
        "arrivals=recorded needs dataset=, a file with times of arrival.",
    ),
    Rule(
        "percentile",
        "a percentile needs a limit",
        lambda s: not s.percentile or bool(s.max_ttft_s or s.max_tpot_s),
        "percentile={s.percentile:g} says how many requests keep max_ttft_s= and max_tpot_s=, and neither is given.",
    ),
)
COMMON_RULES = (
    *_rules_of_blocks(),
    Rule(
        "pp",
        "each stage needs a layer",
        # The embedding and the head can each fill a virtual stage of their own.
        lambda s: s.pp * s.vpp <= s.arch.layers + 2 * WORKLOADS[s.workload].has("passes"),
        "pp={s.pp} with vpp={s.vpp} makes more stages than the {s.arch.layers} layers.",
    ),
    *_LOAD_RULES,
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
    *_RECIPE_RULES,
    *TRAINING_RULES,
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
    if (field := RunSpec.model_fields.get(key)) is None or getattr(spec, key) is None:  # a switch, or not given
        return []
    typed, trial = getattr(spec, key), SimpleNamespace(**dict(spec))
    if isinstance(typed, float):  # it has no next value
        return []

    def first_valid(values: Iterable[Any]) -> list[Any]:
        for value in values:
            setattr(trial, key, value)
            if all(rule.holds(trial) for rule in rules):
                return [value]
        return []

    if isinstance(typed, bool):
        return first_valid([not typed])
    if isinstance(typed, str):
        choices = [name for name in get_args(field.annotation) if key in LAYOUT_KEYS and isinstance(name, str)]
        place = choices.index(typed) if typed in choices else 0
        return first_valid(choices[:place][::-1]) + first_valid(choices[place + 1 :])
    reach = 1024
    lowest = next((bound.ge for bound in field.metadata if hasattr(bound, "ge")), 1)
    highest = min([typed + reach - 1, *(bound.le for bound in field.metadata if hasattr(bound, "le"))])
    below = [*range(typed - 1, max(typed - reach, lowest) - 1, -1), *range(min(typed - reach, reach), 0, -1)]
    return first_valid(below) + first_valid(range(typed + 1, highest + 1))
