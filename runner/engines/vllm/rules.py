"""The layouts that vLLM can load."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from runner.core.errors import BadInput
from runner.core.hf.unquantised import layer_matrices
from runner.core.model import ATTENDING, Model
from runner.core.quantisation import Scheme
from runner.core.rule import Rule
from runner.core.spec import RunSpec
from runner.engines.vllm.capacity import Demand, over_limits
from runner.engines.vllm.options import VllmOptions
from runner.engines.vllm.quantisation import posed_config, source_scheme, wide_matrices
from runner.engines.vllm.unmodelled import SEQUENCE_LIMITS

VOCAB_PADDING = 64
FINEST_EXPERT_GROUP = 32
_REFINING_METHODS = ("fp8", "awq", "gptq")
"""For these, vLLM cuts the groups or blocks of an expert finer until they fit a rank's share."""

RULES = (
    Rule(
        "dp",
        "vllm measures one replica",
        lambda s: s.dp == 1,
        "engine=vllm measures one replica, and gpus={s.gpus} with tp={s.tp} and pp={s.pp} makes dp={s.dp} of them.",
    ),
    Rule(
        "ep",
        "vllm needs ep=1 or ep=tp",
        lambda s: (s.ep == 1) | (s.ep == s.tp),
        "vLLM spreads experts over a whole tensor-parallel group, and ep={s.ep} is not tp={s.tp}.",
    ),
    Rule(
        "tp",
        "tp must divide the padded vocabulary",
        lambda s: math.ceil(s.arch.vocab / VOCAB_PADDING) * VOCAB_PADDING % s.tp == 0,
        f"vLLM pads vocab={{s.arch.vocab}} to a multiple of {VOCAB_PADDING}, which tp={{s.tp}} does not divide.",
    ),
    Rule(
        "tp",
        "each rank needs a KV head of its own",
        lambda s: (s.arch.family not in ("gpt_oss", "param2moe")) | (s.tp <= s.arch.kv_heads),
        "vLLM's {s.arch.family} cannot copy KV heads, and tp={s.tp} is above kv_heads={s.arch.kv_heads}.",
    ),
    Rule(
        "pp",
        "the ranks of a gpt-oss must divide an expert's width",
        lambda s: (s.arch.family != "gpt_oss") | (s.arch.expert_ffn_hidden % (s.tp * s.pp) == 0),
        "vLLM's gpt-oss needs tp={s.tp} times pp={s.pp} to divide expert_ffn_hidden={s.arch.expert_ffn_hidden}.",
    ),
)


@dataclass(frozen=True)
class _Width:
    """A side of some matrices, which tensor parallelism cuts."""

    name: str
    size: int
    weight: str
    """The name of one of those matrices."""
    grouped: bool = True
    """Whether it is the input of one of them. Groups lie along inputs, and blocks along both sides."""
    routed: bool = False

    def ranks(self, s: Any) -> Any:
        """How many it is cut over. Expert parallelism keeps each expert whole."""
        return 1 + (s.tp - 1) * (s.ep == 1) if self.routed else s.tp


def width_rules(spec: RunSpec) -> Iterator[Rule]:
    """Each rank holds an equal share of a matrix, with whole groups or blocks of the weights that share a scale."""
    arch, posed = spec.arch, Scheme.of(posed_config(spec))
    widths, stored = _cut_widths(arch), source_scheme(spec)
    narrow = widths
    if wide := wide_matrices(spec):
        names = {name for _, name in layer_matrices(arch.architecture).keys() - wide}
        narrow = [width for width in widths if width.weight in names]
    if posed.group:
        _refuse_part_groups(spec, narrow, posed.group)
    for width in widths:
        # Dummy weights stand for their source's checkpoint, so a layout has to suit both.
        yield _share_rule(width, math.lcm(_unit(width, posed), _unit(width, stored)) if width in narrow else 1)


def limit_rules(spec: RunSpec) -> Iterator[Rule]:
    """vLLM would queue a part of a fixed batch that is over a limit under `engine.args`."""
    for name in SEQUENCE_LIMITS if spec.workload == "generate" else ():
        if type(limit := getattr(spec.engine, "args", {}).get(name)) is int and limit > 0:
            yield _batch_rule(spec, name, limit)


def _batch_rule(spec: RunSpec, name: str, limit: int) -> Rule:
    summary, each = f"a replica's batch must be within engine.args.{name}", VllmOptions.of(spec).n
    fault = over_limits(Demand.of(spec.model_dump()), {name: limit}) or f"The batch is over {name}={limit}."
    return Rule("batch", summary, lambda s: s.batch * each <= limit * s.dp, fault)


def _cut_widths(arch: Model) -> list[_Width]:
    attention, scan, net = "attention_out", "scan_out", arch.delta_net
    widths = [
        _Width("heads * v_head_dim", arch.heads * arch.v_head_dim * bool(arch.with_mixer(ATTENDING)), attention),
        # Latent attention has a matrix for the queries alone. vLLM lets a fused one's parts straddle blocks.
        _Width("heads * head_dim", arch.heads * arch.head_dim * bool(arch.kv_lora_rank), "kv_up", grouped=False),
        _Width("mamba.width", arch.mamba.width if arch.mamba else 0, scan),
        _Width("delta_net.heads * value_dim", net.heads * net.value_dim if net else 0, scan),
        _Width("ffn_hidden", arch.ffn_hidden * ("P" in arch.mlp_letters), "mlp_down"),
        _Width("shared_expert_ffn_hidden", arch.shared_expert_ffn_hidden, "shared_down"),
        _Width("expert_ffn_hidden", arch.expert_ffn_hidden, "expert_down", routed=True),
    ]
    return [width for width in widths if width.size]


def _unit(width: _Width, scheme: Scheme) -> int:
    """What a rank's share has to be a multiple of."""
    # A checkpoint cannot have quantised a matrix that its groups do not fill.
    group = scheme.group if scheme.group and width.grouped and width.size % scheme.group == 0 else 1
    if scheme.method == "mxfp4":  # vLLM pads a rank's share of these experts
        return 1
    unit = math.lcm(group, *scheme.block)
    return math.gcd(unit, FINEST_EXPERT_GROUP) if width.routed and scheme.method in _REFINING_METHODS else unit


def _share_rule(width: _Width, unit: int) -> Rule:
    summary, fault = f"tp must divide {width.name}", f"tp={{s.tp}} does not divide {width.name}={width.size}."
    if unit > 1:
        summary = f"a rank's share of {width.name} must hold whole groups of {unit}"
        fault = (
            f"With precision={{s.precision}}, vLLM needs whole groups of {unit} weights on each rank, and "
            f"tp={{s.tp}} does not cut {width.name}={width.size} into multiples of {unit}."
        )
    if width.routed:
        fault += " With ep={s.tp} each expert stays whole."
    return Rule("tp", summary, lambda s: (width.ranks(s) == 1) | (width.size % (width.ranks(s) * unit) == 0), fault)


def _refuse_part_groups(spec: RunSpec, widths: list[_Width], group: int) -> None:
    """No layout mends a matrix that the groups do not fill."""
    arch, inputs = spec.arch, {"hidden": spec.arch.hidden}
    if any(width.weight == "kv_up" for width in widths):
        inputs |= {"q_lora_rank": arch.q_lora_rank, "kv_lora_rank": arch.kv_lora_rank}
    for name, size in (inputs | {width.name: width.size for width in widths if width.grouped}).items():
        if size % group:
            raise BadInput(
                f"With precision={spec.precision}, vLLM needs whole groups of {group} weights, and {name}={size} is "
                f"not a multiple of {group}. Try precision=fp8, or give the model's own checkpoint with arch=hf "
                "arch.source=."
            )
