"""The layouts that AutoSP cannot run. framework.toml tells the estimator the same."""

from typing import Any

from runner.core.layout import given, only
from runner.core.rule import Rule
from runner.core.software import switch


def _has(s: Any, *optimizers: str) -> bool:
    return switch(s, "optimizer") in optimizers


def _offloads(s: Any) -> bool:
    return bool(switch(s, "optimizer_offload"))


RULES = (
    # `selective` recomputes attention's scores, which the fused kernels never store.
    only("recompute", ["none", "full"], "autosp"),
    Rule(
        "zero",
        "a forward pass has only weights to shard",
        lambda s: (s.workload == "train") | (s.zero == 0) | (s.zero == 3),
        "zero={s.zero} shards nothing that workload=forward has.",
    ),
    Rule(
        "zero",
        "offload needs a sharded optimizer",
        lambda s: (not _offloads(s)) | (s.zero > 0),
        "engine.optimizer_offload=true needs a sharded optimizer, and zero=0.",
    ),
    # deepspeed/runtime/config.py asserts the next two.
    Rule(
        "zero",
        "adam_bf16 needs ZeRO",
        lambda s: (not _has(s, "adam_bf16")) | (s.zero > 0),
        "DeepSpeed keeps fp32 master weights at zero=0, so it cannot run engine.optimizer=adam_bf16 there.",
    ),
    Rule(
        "precision",
        "adam_bf16 needs bf16",
        lambda s: not _has(s, "adam_bf16") or s.precision == "bf16",
        "engine.optimizer=adam_bf16 keeps its state in bf16, so it needs precision=bf16 and not {s.precision}.",
    ),
    # For the first DeepSpeed asserts its compiled CPU Adam, and bitsandbytes has no fused 8-bit kernel for the host.
    Rule(
        "engine.optimizer_offload",
        "only fp32 state is offloaded",
        lambda s: not (_offloads(s) and _has(s, "adam_bf16", "adam_8bit")),
        "engine.optimizer_offload=true keeps fp32 state on the host, and engine.optimizer={s.engine.optimizer}. "
        "Leave one out.",
    ),
    Rule(
        "shard_group",
        "shard_group needs plain gradients on the device",
        lambda s: (not (_offloads(s) or _has(s, "muon"))) | (given(s, "shard_group") == 0),
        "shard_group={s.shard_group} cannot run with engine.optimizer_offload or engine.optimizer=muon: DeepSpeed uses "
        "a gradient for those before the groups have summed it. Leave one out.",
    ),
)
