"""The layouts that Megatron can run. Each rule names, in a comment, the part of Megatron that enforces it."""

from typing import Any

from runner.core.layout import RING_NEEDS_TRANSFORMER_ENGINE, WHOLE_ROUNDS, Rule
from runner.engines.megatron.code_base import kind_of


def _deepspeed(s: Any) -> bool:
    return kind_of(getattr(s.engine, "code_base", None)) == "megatron-deepspeed"


def pipeline_places(s: Any) -> int:
    """What the stages share out evenly."""
    return int(s.arch.layers) + 2 * getattr(s.engine, "ends_as_layers", False)


def _splits_widths(s: Any) -> Any:
    arch = s.arch
    plain = arch.ffn_hidden if arch.moe_layers < arch.layers else 0
    projections = 0 if arch.kv_lora_rank else (arch.heads + 2 * arch.kv_heads) * arch.head_dim
    whole = [width % s.tp == 0 for width in (plain, arch.shared_expert_ffn_hidden, projections)]
    return whole[0] & whole[1] & whole[2] & ((s.ep > 1) | (arch.expert_ffn_hidden % s.tp == 0))


def _of_deepspeed(key: str, summary: str, holds: Any, fault: str) -> Rule:
    return Rule(key, summary, lambda s: holds(s) if _deepspeed(s) else True, f"Megatron-DeepSpeed {fault}")


RULES = (
    Rule(
        "zero",
        "the distributed optimizer is ZeRO 1",
        lambda s: _deepspeed(s) | (s.zero <= 1),
        "zero={s.zero} needs a Megatron-DeepSpeed checkout as engine.code_base: Megatron's own optimizer is ZeRO 1.",
    ),
    Rule(
        "zero",
        "offload needs a sharded optimizer",
        lambda s: (not getattr(s.engine, "optimizer_offload", None)) | (s.zero > 0),
        "engine.optimizer_offload=true needs a sharded optimizer, and zero=0.",
    ),
    # validate_args, and GPTModelConfig for the virtual stages
    Rule(
        "pp",
        "pp must divide the layers",
        lambda s: pipeline_places(s) % s.pp == 0,
        "pp={s.pp} does not share layers={s.arch.layers} out evenly "
        "(with engine.ends_as_layers=true, the embedding and the loss count as two more).",
    ),
    Rule(
        "vpp",
        "pp * vpp must divide the layers",
        lambda s: pipeline_places(s) % (s.pp * s.vpp) == 0,
        "vpp={s.vpp} does not divide the layers of a stage (layers={s.arch.layers}, pp={s.pp}).",
    ),
    Rule(
        "cp",
        "2 * cp must divide the sequence",
        lambda s: (s.cp == 1) | (s.seq_len % (2 * s.cp) == 0),
        "seq_len={s.seq_len} is not a multiple of twice cp={s.cp}: each rank takes two equal pieces.",
    ),
    # validate_args switches it off, and runs another layout than the one that was asked for.
    Rule(
        "sequence_parallel",
        "sequence parallelism needs tp",
        lambda s: s.tp > s.sequence_parallel,
        "sequence_parallel=true works inside a tensor-parallel group, and tp=1.",
    ),
    # validate_args
    Rule(
        "sequence_parallel",
        "tp_overlap needs sequence parallelism",
        lambda s: (not getattr(s.engine, "tp_overlap", None)) | s.sequence_parallel,
        "engine.tp_overlap=true overlaps the collectives of sequence parallelism, which is off.",
    ),
    # TransformerConfig
    Rule(
        "ep",
        "experts with biases cannot be split",
        lambda s: (not (s.arch.experts and s.arch.mlp_bias)) | (s.tp == 1) | (s.ep > 1),
        "At ep=1, tp={s.tp} splits each expert, which Megatron cannot do to experts with biases.",
    ),
    # The parallel linear layers
    Rule(
        "tp",
        "tp must divide the matrices",
        _splits_widths,
        "tp={s.tp} does not divide the width of every MLP and projection (ffn_hidden={s.arch.ffn_hidden}).",
    ),
    Rule(
        "seq_len",
        "tp * cp must divide a parallel sequence",
        lambda s: s.sequence_parallel * (s.seq_len % (s.tp * s.cp)) == 0,
        "seq_len={s.seq_len} is not a multiple of tp={s.tp} times cp={s.cp}, as sequence_parallel=true needs.",
    ),
    # MoELayer
    Rule(
        "sequence_parallel",
        "experts under tp need sequence parallelism",
        lambda s: _deepspeed(s) | (not s.arch.experts) | (s.tp == 1) | s.sequence_parallel,
        "A mixture of experts at tp={s.tp} needs sequence parallelism.",
    ),
    WHOLE_ROUNDS,
    _of_deepspeed("cp", "DeepSpeed has no cp", lambda s: s.cp == 1, "cannot run cp={s.cp}."),
    _of_deepspeed(
        "vpp", "DeepSpeed has no vpp", lambda s: s.vpp == 1, "cannot run vpp={s.vpp}: its pipeline does not interleave."
    ),
    _of_deepspeed(
        "zero",
        "DeepSpeed's pipeline takes ZeRO 0 or 1",
        lambda s: (s.pp == 1) | (s.zero <= 1),
        "cannot run zero={s.zero} in a pipeline.",
    ),
    _of_deepspeed(
        "tp",
        "tp must divide the KV heads",
        lambda s: s.arch.kv_heads % s.tp == 0,
        "needs tp={s.tp} to divide kv_heads={s.arch.kv_heads}.",
    ),
    _of_deepspeed(
        "pp",
        "DeepSpeed's experts do not pipeline",
        lambda s: (not s.arch.experts) | (s.pp == 1),
        "cannot run a mixture of experts at pp={s.pp}.",
    ),
    _of_deepspeed(
        "zero",
        "DeepSpeed's experts take ZeRO 0 to 2",
        lambda s: (not s.arch.experts) | (s.zero <= 2),
        "cannot run a mixture of experts at zero={s.zero}.",
    ),
    _of_deepspeed(
        "sequence_parallel",
        "a parallel sequence must fill the table of positions",
        lambda s: s.sequence_parallel * (s.arch.positions == "learned" and s.arch.context > s.seq_len) == 0,
        "splits learned positions as it splits the sequence, so it needs arch.context={s.seq_len}.",
    ),
    _of_deepspeed("ep", "ep must divide dp", lambda s: s.dp % s.ep == 0, "needs ep={s.ep} to divide dp={s.dp}."),
    RING_NEEDS_TRANSFORMER_ENGINE,
)
