"""What a table's header means: an input under any of its names, a measurement, something harmless, or unknown."""

import re
from collections.abc import Callable
from functools import lru_cache
from typing import Literal, NamedTuple

from runner.core.kinds import kind_of
from runner.core.metrics import METRICS
from runner.core.spec import RunSpec
from runner.tables.columns import ASSUMED, COLUMNS, COMPARED, GRAPH, IGNORE, REASON, CsvColumn
from runner.tables.csv_files import proper_name
from runner.tables.unpredicted import UNPREDICTED

IMPLYING = {
    name: CsvColumn(name, (name,), kind_of(kind))
    for name, kind in (("nodes", int), ("gradient_accumulation_steps", int), ("gradient_checkpointing", bool))
}
"""Inputs that are no key of a run, and from which `gpus`, `global_batch` and `recompute` follow."""
_OTHER_NAMES = {
    "gpu": "hardware gpu_type gpu_name gpu_model accelerator device_name",
    "gpus": "num_gpus n_gpus ngpus gpu_count total_gpus world_size",
    "nodes": "num_nodes n_nodes nnodes",
    "gpus_per_node": "num_gpus_per_node",
    "gradient_accumulation_steps": "grad_accum_steps grad_accum num_microbatches num_micro_batches",
    "gradient_checkpointing": "activation_checkpointing",
    "framework": "engine",
    "precision": "torch_dtype",
    "flash_attention": "use_flash_attn use_flash_attention flash_attn",
    "overlap": "overlap_grad_reduce",
    "tp_overlap": "tp_comm_overlap",
    "optimizer_offload": "optimizer_cpu_offload",
    "layers": "num_layers num_hidden_layers n_layers n_layer",
    "hidden": "hidden_size d_model n_embd",
    "ffn_hidden": "ffn_hidden_size intermediate_size d_ff",
    "heads": "num_attention_heads num_heads n_heads n_head",
    "kv_heads": "num_key_value_heads num_query_groups num_kv_heads n_kv_heads",
    "vocab": "vocab_size padded_vocab_size",
    "gated_mlp": "swiglu",
    "tied_embeddings": "tie_word_embeddings",
    "context": "max_position_embeddings",
    "window": "sliding_window",
    "rope_head_dim": "qk_rope_head_dim",
    "experts": "num_experts num_local_experts n_routed_experts",
    "top_k": "moe_router_topk num_experts_per_tok",
    "expert_ffn_hidden": "moe_ffn_hidden_size moe_intermediate_size",
    "shared_expert_ffn_hidden": "moe_shared_expert_intermediate_size shared_expert_intermediate_size",
    "dense_layers": "first_k_dense_replace",
}
"""As Megatron's arguments and transformers' configs have them, besides the names that a knob declares."""
INPUTS = IMPLYING | COLUMNS
_INPUT_NAMES = {
    **{other: name for name, others in _OTHER_NAMES.items() for other in others.split()},
    **{other: name for name, column in COLUMNS.items() if column.knob for other in column.knob.columns},
    **{".".join(column.path): name for name, column in COLUMNS.items()},
    **{name: name for name in INPUTS},
}

_STEMS = {name.removesuffix(f"_{METRICS[name].unit}"): name for name in COMPARED if METRICS[name].unit in ("s", "gib")}
_STEMS |= {
    other: _STEMS[stem]
    for stem, others in {
        "step_time": "iteration_time iter_time time_per_step time_per_iteration elapsed_time_per_iteration",
        "latency": "e2e_latency",
        "ttft": "time_to_first_token",
        "tpot": "time_per_output_token",
        "peak_memory": "peak_mem",
    }.items()
    for other in others.split()
}
_UNIT = r"us|ms|msec|s|secs?|seconds|mins?|minutes|h|hours|bytes|[kmgt]i?b"
_MEASUREMENT = re.compile(rf"({'|'.join(_STEMS)})(?:_({_UNIT}))?(?:_({_UNIT}))?")

_OF_THE_ROW = ("status", "memory_kind", "ran_on", "routing", "overrides", "seed", UNPREDICTED, IGNORE, GRAPH)
_OUR_LABELS = ("source", "sweep", "model", "notes")
_WRITTEN = re.compile(rf"(predicted|traced|rehearsal)_.*|would_prune|headroom_share|{REASON}|{ASSUMED}")
_STATISTIC = r"mean|median|avg|average|std|min|p\d\d|total|train|training"
# Each is a whole name. A part of one would not do: `optimizer_name` and `loss_parallel` are settings.
_HARMLESS = re.compile(
    "|".join(
        (
            # Labels
            r"(#|note_|label_).*|id|name|label|tags?|notes?|comments?|remarks?|description|title|url|link|path|index|row",
            r"point|repeat|date|timestamp|author|owner|team|ticket|commit|git_(commit|sha|hash)|branch",
            r"(run|job|slurm_job|exp|experiment|trial|model|arch|cluster|host|user|project|wandb)(_?(id|name|url|dir))?",
            r"model_name_or_path|model_size|(num_|n_|total_)?(params|parameters)|(start|end)_(time|date)|created_at",
            # Results
            rf"(({_STATISTIC})_)?(ttft|tpot|itl|latency|(step_|wall_|elapsed_)?time|runtime|duration)"
            rf"(_({_STATISTIC}))?(_({_UNIT}))?",
            r"(?!gpu_|peak_)(\w+_)?(mfu|hfu|tflops|throughput|goodput|speedup|perplexity|accuracy)([_/].*)?",
            r"(\w+_)?(tokens|samples|sequences|steps)(_per_|/)(s|sec|second)([_/].*)?",
            r"((train|training|val|validation|eval|final|lm)_)?loss|measured_.*|gpu_hours|cost",
            # What changes the numbers that a job computes, or how long it goes on, and not what a step costs
            r"(min_)?(lr|learning_rate)|lr_(scheduler(_type)?|decay_style)|weight_decay|adam_(beta[12]|eps|epsilon)",
            r"clip_grad|max_grad_norm|warmup_(steps|ratio)|(max_|num_|train_)?(steps|iters)|(num_(train_)?)?epochs",
            r"rope_theta|rms_norm_eps|temperature|top_p",
        )
    )
)
_HARMLESS_KEYS = {"device", "launcher", "iters", "warmup", "budget_s", "time_limit_s"} & {*RunSpec.model_fields}


class Header(NamedTuple):
    role: Literal["input", "measurement", "row", "written", "harmless", "unknown"]
    """`row` says how the run went or how to read its row; `written` is a column that we write and never read."""
    name: str = ""
    """Ours, where we have one."""
    unit: str | None = None
    """That of a measurement's bare numbers."""


@lru_cache(maxsize=4096)
def header(typed: str) -> Header:
    name = proper_name(typed[:200])
    if name in _INPUT_NAMES:
        return Header("input", _INPUT_NAMES[name])
    if name in COMPARED:
        return Header("measurement", name, METRICS[name].unit)
    if match := _MEASUREMENT.fullmatch(name):
        stem, unit, second_unit = match.groups()
        return Header("measurement", _STEMS[stem], second_unit or unit)  # as in "step_time_s (ms)"
    if name in _OF_THE_ROW:
        return Header("row", name)
    if name in _OUR_LABELS:
        return Header("harmless", name)
    if _WRITTEN.fullmatch(name):
        return Header("written")
    return Header("harmless" if name in METRICS or name in _HARMLESS_KEYS or _HARMLESS.fullmatch(name) else "unknown")


@lru_cache(maxsize=256)
def with_role(columns: tuple[str, ...], *roles: str) -> list[tuple[str, Header]]:
    """Those of a row's columns that have one of these roles. The rows of a table share the answer."""
    return [(column, meaning) for column in columns if (meaning := header(column)).role in roles]


class _Headers:
    def __init__(self, holds: Callable[[Header], bool]) -> None:
        self._holds = holds

    def __contains__(self, name: object) -> bool:
        return self._holds(header(str(name)))


def _takes(meaning: Header, *types: type) -> bool:
    return meaning.role == "measurement" or (
        meaning.role == "input" and bool(INPUTS[meaning.name].kind.types & {*types})
    )


KNOWN = _Headers(lambda meaning: bool(meaning.name))
NUMBERS = _Headers(lambda meaning: _takes(meaning, int, float))
FRACTIONS = _Headers(lambda meaning: _takes(meaning, float))
