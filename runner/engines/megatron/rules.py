"""The layouts that Megatron can run. Each rule names, in a comment, the part of Megatron that enforces it."""

from collections import Counter
from collections.abc import Callable
from typing import Any

from runner.core.layout import RING_NEEDS_TRANSFORMER_ENGINE, WHOLE_ROUNDS, expert_tp, shard_copies
from runner.core.recompute import ALTERNATE, recomputes
from runner.core.rule import Rule
from runner.core.software import KERNELS_OFF, lacks_transformer_engine
from runner.core.spec import KNOBS
from runner.core.stages import BALANCED, given_ends, is_even
from runner.engines.megatron.code_base import DEEPSPEED, kind_of, knows
from runner.engines.megatron.kernels import builds_in_shards
from runner.engines.megatron.pipeline import LAYOUT_FLAG
from runner.engines.megatron.worker_job import FSDP_FLAG

DEEPEP_RANKS = (2, 4, 8, 16, 24, 32, 64, 128, 144, 160)
"""Those that every release of DeepEP has a config for: `get_dispatch_config` in its buffer.py."""
DEEPEP_NODE = 8
"""It takes each run of so many ranks to share a node."""


def _deepspeed(s: Any) -> bool:
    return DEEPSPEED in (kind_of(getattr(s.engine, "code_base", None)), getattr(s.engine, "framework", None))


def _knows(s: Any, flag: str) -> bool:
    return knows(getattr(s.engine, "code_base", None), flag)


def _needs_no_layout(s: Any) -> Any:
    """Where an end's layers are given, only the flags can tell, and `lacking.py` asks them."""
    first, last = given_ends(s)
    places = s.arch.layers + 2 * bool(getattr(s.engine, "ends_as_layers", None))
    return (places % (s.pp * s.vpp) == 0) | (first != BALANCED) | (last != BALANCED)


def _delayed(s: Any) -> bool:
    return getattr(s.engine, "fp8_recipe", None) in (None, "delayed")


def _groups_experts(s: Any) -> bool:
    absent = getattr(s.engine, KERNELS_OFF, None) or ()
    return KNOBS["engine.fusions.grouped_experts"].of(s) is not False and "grouped_experts" not in absent


def _splits_heads(s: Any) -> Any:
    return (s.arch.heads % s.tp == 0) & ((s.arch.kv_heads % s.tp == 0) | (s.tp % s.arch.kv_heads == 0))


def _splits_widths(s: Any) -> Any:
    arch = s.arch
    plain = arch.ffn_hidden if "P" in arch.mlp_letters else 0
    projections = (
        0 if arch.kv_lora_rank or "A" not in arch.mixer_letters else (arch.heads + 2 * arch.kv_heads) * arch.head_dim
    )
    whole = [width % s.tp == 0 for width in (plain, arch.shared_expert_ffn_hidden, projections)]
    return whole[0] & whole[1] & whole[2] & (not arch.experts or arch.expert_ffn_hidden % expert_tp(s) == 0)


def _can_be_built(s: Any) -> Any:
    """Unless it is built in shards, a rank has all its weights on the device before FSDP shards them."""
    if s.device == "cpu" or s.hardware is None or builds_in_shards(s, not lacks_transformer_engine(dict(s.engine))):
        return True
    split = Counter[str]()
    for block, repeats in s.arch.architecture.blocks:
        for weight in block.weights:
            split[weight.split] += repeats * weight.copies * weight.size * (not weight.tied)
    held = split["whole"] + split["tp"] / s.tp + split["experts"] / (s.ep * expert_tp(s))
    return (s.zero < 3) | (held * (4 if s.precision == "fp32" else 2) < s.hardware.memory_gib * 2**30)


def _fits_deepep(s: Any) -> Any:
    ranks, node = s.ep * expert_tp(s), s.hardware.gpus_per_node if s.hardware else DEEPEP_NODE
    return (sum(ranks == count for count in DEEPEP_RANKS) > 0) & ((ranks <= node) | (node == DEEPEP_NODE))


def _of_deepspeed(key: str, summary: str, holds: Any, fault: str) -> Rule:
    return Rule(key, summary, lambda s: holds(s) if _deepspeed(s) else True, f"Megatron-DeepSpeed {fault}")


def _of_core(key: str, summary: str, holds: Any, fault: str) -> Rule:
    """Of megatron-core and Megatron-LM."""
    return Rule(key, summary, lambda s: _deepspeed(s) or holds(s), fault)


def _beside(switch: str, value: object, key: str, summary: str, holds: Callable[[Any], Any], fault: str) -> Rule:
    """What a switch under `engine.` needs of `key` where it has this value. Megatron-DeepSpeed refuses the switch."""
    typed = f"engine.{switch}={str(value).lower()}"
    return Rule(
        key,
        summary,
        lambda s: getattr(s.engine, switch, None) != value or _deepspeed(s) or holds(s),
        f"{typed} {fault}",
    )


_OF_OLDER_CHECKOUTS = (
    _of_core(
        "pp",
        "pp * vpp must divide the layers",
        lambda s: _knows(s, LAYOUT_FLAG) or _needs_no_layout(s),
        f"pp={{s.pp}} with vpp={{s.vpp}} does not share layers={{s.arch.layers}} out evenly, and this checkout of "
        f"Megatron-LM lacks {LAYOUT_FLAG}.",
    ),
    _of_core(
        "zero",
        "the distributed optimizer is ZeRO 1",
        lambda s: _knows(s, FSDP_FLAG) or s.zero < 2,
        f"zero={{s.zero}} needs {FSDP_FLAG}, which this checkout of Megatron-LM lacks.",
    ),
)
_OF_FSDP = (
    # mcore_fsdp_adapter.py lays all ranks out as dp by tp.
    _of_core(
        "zero",
        "FSDP does not pipeline",
        lambda s: (s.zero < 2) | (s.pp == 1),
        "zero={s.zero} is Megatron's FSDP, which cannot run in a pipeline (pp={s.pp}).",
    ),
    _of_core(
        "zero",
        "FSDP must build the weights before it shards them",
        _can_be_built,
        "With learned positions, Mamba or no Transformer Engine, Megatron builds a rank's weights whole before zero=3 "
        "shards them, and at tp={s.tp} they exceed the device. Raise tp, or use a pipeline.",
    ),
    # No check of Megatron's: `_collect_main_grad_data_for_unscaling` fails on a weight of which a rank has nothing.
    _of_core(
        "zero",
        "FSDP cannot scale the loss",
        lambda s: (s.zero < 2) | (s.precision != "fp16") | (s.dp * s.cp == 1),
        "zero={s.zero} is Megatron's FSDP, whose optimizer fails at precision=fp16. Try precision=bf16, or zero=1.",
    ),
    _beside(
        "bf16_gradients",
        True,
        "zero",
        "FSDP has gradients of its own",
        lambda s: s.zero < 2,
        "is not read by Megatron's FSDP (zero={s.zero}).",
    ),
    # MegatronFSDP switches it on.
    _beside("overlap", False, "zero", "FSDP always overlaps", lambda s: s.zero < 2, "cannot hold under zero={s.zero}."),
    # HybridDeviceOptimizer pins each parameter, which a DTensor cannot be.
    _beside(
        "optimizer_offload",
        True,
        "zero",
        "FSDP cannot offload",
        lambda s: s.zero < 2,
        "does not work under Megatron's FSDP (zero={s.zero}).",
    ),
    # The guide to Megatron's FSDP: its usual allocator moves the gathered weights, and a graph needs them to stay.
    _beside(
        "eager",
        False,
        "zero",
        "FSDP has no CUDA graphs",
        lambda s: s.zero < 2,
        "asks for CUDA graphs, which are not set up under Megatron's FSDP (zero={s.zero}).",
    ),
)
_OF_SWITCHES = (
    # validate_args, and OptimizerConfig
    _beside("fp8_params", True, "zero", "fp8 weights need ZeRO", lambda s: s.zero > 0, "needs a sharded optimizer."),
    _beside(
        "fp8_params",
        True,
        "engine.optimizer_offload",
        "fp8 weights are offloaded with delayed scaling only",
        lambda s: not getattr(s.engine, "optimizer_offload", None) or _delayed(s),
        "with engine.optimizer_offload=true needs engine.fp8_recipe=delayed. Leave one of the three out.",
    ),
    _beside("optimizer", "adam_8bit", "zero", "8-bit Adam needs ZeRO", lambda s: s.zero > 0, "needs zero=1 or more."),
    _beside(
        "optimizer",
        "muon",
        "zero",
        "Muon takes ZeRO 0 or 1",
        lambda s: s.zero < 2,
        "does not work under Megatron's FSDP (zero={s.zero}).",
    ),
    # LayerWiseDistributedOptimizer
    _beside(
        "optimizer",
        "muon",
        "shard_group",
        "Muon shards over all replicas",
        lambda s: shard_copies(s) == 1,
        "cannot run with shard_group={s.shard_group}.",
    ),
    # The host's optimizer is torch's Adam, with fp32 state.
    _beside(
        "optimizer_offload",
        True,
        "engine.optimizer",
        "only plain Adam is offloaded",
        lambda s: getattr(s.engine, "optimizer", None) in (None, "adam"),
        "runs plain Adam on the host, and engine.optimizer={s.engine.optimizer}. Leave one out.",
    ),
    # DistributedOptimizer's shards of fp32 weights are views, which HybridDeviceOptimizer cannot take.
    _beside(
        "optimizer_offload",
        True,
        "precision",
        "fp32 weights are not offloaded",
        lambda s: s.precision != "fp32" or s.device == "cpu",  # there it is refused for want of a GPU
        "fails in Megatron's optimizer at precision=fp32. Try precision=bf16.",
    ),
    # TransformerConfig
    _beside(
        "activation_offload",
        True,
        "pp",
        "offloaded activations do not pipeline",
        lambda s: s.pp == 1,
        "cannot run in Megatron's pipeline (pp={s.pp}).",
    ),
    _beside(
        "activation_offload",
        True,
        "recompute",
        "offloaded activations are not recomputed",
        lambda s: s.recompute == "none",
        "cannot run with recompute={s.recompute} under Megatron.",
    ),
    _beside(
        "activation_offload",
        True,
        "engine.eager",
        "offloaded activations need two layers and no CUDA graphs",
        lambda s: getattr(s.engine, "eager", None) is not False and s.arch.layers > 1,
        "needs two layers or more, and no CUDA graphs (engine.eager=false). Leave it out.",
    ),
    _beside(
        "eager",
        False,
        "recompute",
        "CUDA graphs do not recompute layers or experts",
        lambda s: (s.recompute != "full") & (recomputes(s, "moe") == 0),
        "captures each layer and its router, so it cannot run with recompute=full, nor with moe in recompute_modules.",
    ),
    # MoEFlexTokenDispatcher, and DeepEP itself
    _beside(
        "dispatcher",
        "deepep",
        "ep",
        "DeepEP must have a config for the experts' ranks",
        _fits_deepep,
        f"needs ep={{s.ep}} times expert_tp to be one of {', '.join(map(str, DEEPEP_RANKS))}, and nodes of "
        f"{DEEPEP_NODE} GPUs where the experts span several.",
    ),
    _beside(
        "dispatcher",
        "deepep",
        "precision",
        "DeepEP sends bf16",
        lambda s: s.precision not in ("fp32", "fp16"),
        "sends tokens in bf16, and precision={s.precision}. Try precision=bf16.",
    ),
)
_OF_RECOMPUTE = (
    # TransformerConfig
    _of_core(
        "recompute_modules",
        f"Megatron has no {ALTERNATE}",
        lambda s: recomputes(s, ALTERNATE) == 0,
        f"recompute_modules={ALTERNATE} is torchtitan's policy, which Megatron lacks. Name its modules, such as mlp.",
    ),
    _of_core(
        "recompute_modules",
        "moe_act needs grouped experts",
        lambda s: _groups_experts(s) or recomputes(s, "moe_act") == 0,
        "moe_act in recompute_modules needs Transformer Engine's grouped experts (engine.fusions.grouped_experts), "
        "which are absent or switched off. Try moe in its place.",
    ),
    _of_core(
        "recompute_modules",
        "delayed scaling cannot recompute norms or activations",
        lambda s: (
            s.precision != "fp8" or not _delayed(s) or (recomputes(s, "moe_act") | recomputes(s, "layernorm")) == 0
        ),
        "recompute_modules={s.recompute_modules} cannot have layernorm or moe_act with fp8's delayed scaling. "
        "Leave those out, or try engine.fp8_recipe=tensorwise.",
    ),
    # No check of Megatron's: its checkpoint hands the MLP's bias on as an output, which is then a weight no longer.
    _of_core(
        "recompute_modules",
        "an MLP with biases cannot be recomputed alone",
        lambda s: not (s.arch.mlp_bias and s.arch.moe_layers < s.arch.layers) or recomputes(s, "mlp") == 0,
        "recompute_modules={s.recompute_modules} cannot have mlp where the MLP has biases: Megatron's backward pass "
        "then never ends. Try recompute=full, with recompute_layers.",
    ),
)
RULES = (
    Rule(
        "zero",
        "offload needs a sharded optimizer",
        lambda s: (not getattr(s.engine, "optimizer_offload", None)) | (s.zero > 0),
        "engine.optimizer_offload=true needs a sharded optimizer, and zero=0.",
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
        "expert_tp",
        "experts with biases cannot be split",
        lambda s: not (s.arch.experts and s.arch.mlp_bias) or expert_tp(s) == 1,
        "Megatron cannot split experts with biases, as expert_tp does, or tp={s.tp} at ep=1.",
    ),
    Rule(
        "tp",
        "tp must divide the heads of a model with no attention too",
        lambda s: s.arch.mixers is None or "A" in s.arch.mixer_letters or _splits_heads(s),
        "Megatron needs tp={s.tp} to suit arch.heads={s.arch.heads} and arch.kv_heads={s.arch.kv_heads}, though no "
        "layer has them. Give arch.heads={s.tp} and arch.kv_heads={s.tp}.",
    ),
    # MambaMixer
    Rule(
        "tp",
        "tp must divide Mamba's one group too",
        lambda s: s.arch.mamba is None or s.arch.mamba.groups > 1 or s.tp == 1,
        "Megatron cannot copy Mamba's one group (arch.mamba.groups=1) to each of tp={s.tp} ranks.",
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
    *_OF_OLDER_CHECKOUTS,
    *_OF_FSDP,
    *_OF_SWITCHES,
    *_OF_RECOMPUTE,
    _of_deepspeed(
        "pp", "pp must divide the layers", is_even, "needs pp={s.pp} to share layers={s.arch.layers} out evenly."
    ),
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
