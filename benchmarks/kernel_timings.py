"""NVIDIA's kernel timings, from the tables of aiconfigurator-core 0.12.0 (Apache-2.0), as the cost model's operators.

What a timing includes is read from `collector/` in github.com/ai-dynamo/aiconfigurator. Only measured tables are read:
a folder that reuses another's has none of its own.
"""

import zlib
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cache, lru_cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from runner.core.block import Block, causal_pairs
from runner.core.blocks.delta_net import DeltaNetBlock
from runner.core.blocks.moe import MoeBlock
from runner.core.blocks.sparse_attention import SparseAttentionBlock
from runner.core.model import Model
from runner.core.presets import read_preset
from runner.estimate.block import BlockCost, RankWork, SplitWeights, cost_class
from runner.estimate.blocks.mla import LATENT_KV_HEADS
from runner.estimate.device import VALUE_BYTES
from runner.estimate.kernels import Kernels
from runner.estimate.operators import Attention, CachedAttention, Linear, LocalBatch, Operator

ENGINES = ("vllm", "sglang")
ALL_ENGINES = (*ENGINES, "trtllm")
HELD_OUT_ONE_IN = 4
GEMM_COPIES = 6
"""A GEMM is timed over at most so many copies of its weights, in turn."""
LATENT_WIDTH, LATENT_QK_DIM, LATENT_V_DIM = 576, 192, 128
"""DeepSeek-V3's, with which all latent attention was timed."""

BACKENDS = "(marlin|triton|trtllm|min_latency|deepgemm|cutlass)"
"""Of experts, as the names of their kernels give them."""


class Gpu(NamedTuple):
    folder: str
    l2_mib: int


GPUS = {
    "a100-80gb": Gpu("a100_sxm", 40),
    "l40s": Gpu("l40s", 96),
    "h100-80gb": Gpu("h100_sxm", 50),
    "h200": Gpu("h200_sxm", 50),
    "b200": Gpu("b200_sxm", 126),
    "b300": Gpu("b300_sxm", 126),
    "gb200": Gpu("gb200", 126),
    "gb300": Gpu("gb300", 126),
    "rtx-pro-6000": Gpu("rtx_pro_6000_server", 128),
}
"""By preset."""


@dataclass(frozen=True)
class Tables:
    """Those of one GPU."""

    root: Path
    preset: str

    def read(self, folder: str, name: str, *engines: str) -> pd.DataFrame:
        """Of each engine's newest release."""
        frames = []
        for engine in engines:
            paths = (self.root / GPUS[self.preset].folder / folder / engine).glob(f"*/{name}_perf.parquet")
            if path := max(paths, key=_release, default=None):
                frames.append(_parquet(path).assign(engine=engine))
        return pd.concat(frames, ignore_index=True) if frames else pd.DataFrame()


def _release(path: Path) -> list[tuple[int, str]]:
    """TensorRT-LLM 1.3.0rc23 timed only a few more models than rc20, so the larger table of a release counts."""
    numbers = [(int(part), "") for part in path.parent.name.partition("rc")[0].split(".") if part.isdigit()]
    return [*numbers, (path.stat().st_size, path.parent.name)]


@lru_cache(maxsize=6)
def _parquet(path: Path) -> pd.DataFrame:
    return pd.read_parquet(path).drop(columns=["framework", "version", "device", "op_name"])


Columns = dict[str, Any]


@dataclass(frozen=True)
class Family:
    """Timings of one kernel, and the run in which the cost model would meet it."""

    name: str
    operator: str
    """Under which its error counts."""
    rows: Callable[[Tables], pd.DataFrame]
    """With `latency` in milliseconds, and `reread_bytes` where each repetition reads the same bytes again."""
    shape: tuple[str, ...]
    """The columns that are held out together."""
    operators: Callable[[Columns, Kernels], list[Operator]]
    real: str
    """A query for the sizes that real models have."""
    precision: str = "bf16"
    run: dict[str, Any] = field(default_factory=dict)
    """Further arguments of `describe`."""
    fitted: bool = True
    """If not, its timings only check rates that come from others."""
    by_server: bool = True
    """Whether each server has kernels of its own for it. They all call the same library for a 16-bit GEMM."""

    def held_out(self, rows: pd.DataFrame) -> pd.Series:
        shapes = rows[list(self.shape)].drop_duplicates()
        hashes = [zlib.crc32(repr([int(size) for size in shape]).encode()) for shape in shapes.to_numpy()]
        shapes["held_out"] = np.argsort(np.argsort(hashes)) % HELD_OUT_ONE_IN == 0
        return rows.merge(shapes, how="left", on=list(self.shape)).held_out.set_axis(rows.index)


# GEMMs. A narrow one's time includes the cast of its input.


def gemms(tables: Tables, dtype: str, engines: tuple[str, ...], weight_bytes: float) -> pd.DataFrame:
    rows = tables.read("gemm", "gemm", *engines)
    rows = rows[rows.gemm_dtype == dtype]
    if dtype == "fp8_block":  # vLLM's were launched with no graph, and so time the host
        rows = rows[rows.engine != "vllm"]
    if dtype == "fp8" and (rows.engine == "trtllm").any():  # they find a scale, which the cost model adds itself
        finding = tables.read("quantize", "computescale", "trtllm").groupby(["m", "k"]).latency.min()
        found_ms = rows.join(finding.rename("finding"), on=["m", "k"]).finding.where(rows.engine == "trtllm", 0.0)
        rows = rows.assign(latency=rows.latency - found_ms)
        rows = rows[rows.latency > 0]
    return rows.assign(read_bytes=rows.n * rows.k * weight_bytes).eval(f"reread_bytes = {GEMM_COPIES} * read_bytes")


def _linear(row: Columns, _: Kernels) -> list[Operator]:
    return [Linear("timed", row["m"], row["k"], row["n"])]


def _gemm(name: str, dtype: str, precision: str, engines: tuple[str, ...] = ENGINES, **more: Any) -> Family:
    rows = partial(gemms, dtype=dtype, engines=engines, weight_bytes=VALUE_BYTES[precision])
    return Family(
        name, "GEMM", rows, ("n", "k"), _linear, "1024 <= n <= 32768 and 1024 <= k <= 32768", precision, **more
    )


# Attention. Triton's kernels are fallbacks for rare heads. TensorRT-LLM's prefill includes RoPE, and its decoding on
# an A100 is faster than memory allows, so neither is used. Times include the write to the cache.


def _attention_rows(tables: Tables, name: str, cache: str, engines: tuple[str, ...]) -> pd.DataFrame:
    rows = tables.read("attention", name, *engines)
    rows = rows[(rows.kv_cache_dtype == cache) & ~rows.kernel_source.str.contains("triton")]
    window = rows.get("window_size", pd.Series(0, rows.index)).fillna(0)
    return rows.assign(window=window.where(window > 0, 2**30), kv_heads=rows.num_key_value_heads)


def _prefill_rows(tables: Tables, cache: str, engines: tuple[str, ...]) -> pd.DataFrame:
    rows = _attention_rows(tables, "context_attention", cache, engines)
    rows = rows[rows.isl > 1]  # a lone token goes to the kernel for decoding
    return rows.assign(causal=1, v_dim=rows.head_dim, cache_width=2 * rows.kv_heads * rows.head_dim)


def _encoder_rows(tables: Tables) -> pd.DataFrame:
    rows = tables.read("encoder_attention", "encoder_attention", *ENGINES)
    if rows.empty:
        return rows
    rows = rows[~rows.kernel_source.str.contains("triton") & (rows.isl > 1)]
    return rows.assign(causal=0, v_dim=rows.head_dim, kv_heads=rows.num_heads, window=2**30, cache_width=0)


def _latent_prefill_rows(tables: Tables) -> pd.DataFrame:
    """SGLang's on Hopper are of the absorbed form, which servers do not use for prompts."""
    rows = tables.read("mla", "context_mla", "trtllm").query("kv_cache_dtype == 'bfloat16' and isl > 1")
    widths = {"head_dim": LATENT_QK_DIM, "v_dim": LATENT_V_DIM, "cache_width": LATENT_WIDTH}
    return rows.assign(causal=1, kv_heads=rows.num_heads, window=2**30, **widths)


def _attention(row: Columns, _: Kernels) -> list[Operator]:
    length = row["isl"]
    hidden = np.maximum(length - row["window"], 0)
    pairs = np.where(row["causal"], (length * length - hidden * hidden) / 2, length * length)
    heads = row["num_heads"], row["kv_heads"], row["head_dim"], row["v_dim"]
    return [
        Attention("timed", row["batch_size"], length, pairs, length * length, *heads, cache_width=row["cache_width"])
    ]


def _with_cache(rows: pd.DataFrame, cache: str) -> pd.DataFrame:
    read_bytes = rows.batch_size * rows.keys_read * rows.cache_width * (1.0 if cache == "fp8" else 2.0)
    return rows.assign(read_bytes=read_bytes, reread_bytes=read_bytes)


def _decode_rows(tables: Tables, cache: str) -> pd.DataFrame:
    engines = ENGINES if tables.preset == "a100-80gb" else ALL_ENGINES
    rows = _attention_rows(tables, "generation_attention", cache, engines)
    keys = np.minimum(rows.step + 1, rows.window)
    return _with_cache(rows.assign(keys_read=keys, cache_width=2 * rows.kv_heads * rows.head_dim), cache)


def _latent_decode_rows(tables: Tables, cache: str) -> pd.DataFrame:
    rows = tables.read("mla", "generation_mla", "trtllm", "sglang")
    # With an fp8 cache, SGLang's FlashAttention 3 first widens all of it. The A100 has no fp8 kernel: its rows repeat.
    widens = (rows.kernel_source == "flash_attention") | (tables.preset == "a100-80gb")
    rows = rows[(rows.kv_cache_dtype == cache) & ~(widens & (cache == "fp8"))]
    rows = rows[~rows.kernel_source.str.contains("triton")]
    return _with_cache(rows.assign(keys_read=rows.step + 1, cache_width=LATENT_WIDTH, kv_heads=LATENT_KV_HEADS), cache)


def _decode(row: Columns, _: Kernels) -> list[Operator]:
    sizes = row["batch_size"], row["keys_read"], row["num_heads"], row["kv_heads"], row["cache_width"]
    return [CachedAttention("timed", *sizes)]


def _prefill(name: str, rows: Callable[[Tables], pd.DataFrame], **more: Any) -> Family:
    shape, real = ("num_heads", "kv_heads", "head_dim"), "isl >= 1024 and num_heads >= 4"
    return Family(name, "attention", rows, shape, _attention, real, **more)


def _decoding(name: str, rows: Callable[..., pd.DataFrame], cache: str) -> Family:
    shape, real = ("num_heads", "kv_heads", "cache_width"), "step >= 511 and num_heads >= 4"
    run = {"kv_precision": "fp8"} if cache == "fp8" else {}
    return Family(name, "attention", partial(rows, cache=cache), shape, _decode, real, run=run)


# Experts. A time is that of the busiest rank, from the router's scores to the weighted sum of the experts' outputs.


@cache
def _load(tokens: int, experts: int, top_k: int, ranks: int, distribution: str) -> tuple[float, float]:
    """The rows of the busiest rank, and its experts that have any, drawn as `collector/helper.py` draws them."""
    routed, local = tokens * top_k, experts // ranks
    if distribution == "balanced":
        stride, token = -(-experts // top_k), np.arange(tokens)[:, None]
        chosen = (token * max(stride / tokens, 1) + np.arange(top_k) * stride).astype(int) % experts
        counts = np.bincount(chosen.ravel(), minlength=experts)[:local]
        return float(counts.sum()), float(np.count_nonzero(counts))
    power, draws = 1 - float(distribution.rpartition("_")[2]), 8
    least, most = (1, tokens * 0.8) if routed > experts else (0.01, 2)
    uniform = np.random.default_rng(0).random((draws, experts))
    weights = ((most**power - least**power) * uniform + least**power) ** (1 / power)
    counts = np.minimum(np.round(weights / weights.sum(1, keepdims=True) * routed), tokens).reshape(draws, ranks, local)
    # What rounding leaves over goes to each rank in turn, and there to the idlest expert.
    spare = (routed - counts.sum((1, 2))) / ranks
    spare = np.where(spare > 0, np.ceil(spare), spare)
    busiest = counts[np.arange(draws), counts.sum(2).argmax(1)]
    rows = np.maximum(busiest.sum(1) + spare, 1)
    busy = np.minimum(np.count_nonzero(busiest, axis=1) + np.maximum(spare, 0), np.minimum(rows, local))
    return float(rows.mean()), float(busy.mean())


def _expert_rows(tables: Tables, dtypes: tuple[str, ...]) -> pd.DataFrame:
    rows = tables.read("moe", "moe", *ALL_ENGINES)
    # FlashInfer's CUTLASS kernels are a choice that few checkpoints get, and in 16 and 8 bits they were thrice as slow.
    rows = rows[~rows.kernel_source.str.contains("sglang_flashinfer_cutlass|modeloptfp8moe_flashinfer_cutlass")]
    rows = rows[rows.moe_dtype.isin(dtypes) & rows.distribution.str.fullmatch(r"balanced|power_law_[\d.]+")]
    # TensorRT-LLM has two backends for nvfp4, which differ up to fourfold. A server runs one, so the quicker counts.
    job = list(rows.columns.drop(["latency", "kernel_source"]))
    rows = rows.sort_values("latency").drop_duplicates(job).sort_index()
    rows = rows.assign(backend=rows.kernel_source.str.extract(BACKENDS, expand=False).fillna("other"))
    # Nemotron's experts have no gate, which the tables do not say.
    return rows.assign(gated=1 - (rows.inter_size.isin((1856, 2688)) | (rows.topk == 22)))


def with_loads(rows: pd.DataFrame) -> pd.DataFrame:
    """The routing of sampled rows, which is too slow to draw for all."""
    if "topk" not in rows:
        return rows
    routings = rows[["num_tokens", "num_experts", "topk", "moe_ep_size", "distribution"]].itertuples(index=False)
    routed, busy = zip(*(_load(*routing) for routing in routings), strict=True)
    return rows.assign(routed=np.maximum(routed, 1e-3), busy=np.maximum(busy, 1e-3))


def _experts(row: Columns, kernels: Kernels) -> list[Operator]:
    tokens, top_k, split, ep = row["num_tokens"], row["topk"], row["moe_tp_size"], row["moe_ep_size"]
    sizes = {"hidden": row["hidden_size"], "width": row["inter_size"], "experts": row["num_experts"], "top_k": top_k}
    cost = _block_cost(MoeBlock(**sizes, gated=row["gated"], bias=False, shared_width=0))
    shard = LocalBatch(tokens, tokens, tokens, split * ep, ep=ep, expert_tp=split)
    load = row["routed"] / (tokens * top_k / ep)
    work = RankWork(shard, kernels.device, kernels.framework, 1.0, 1.0, 1.0, 1.0, expert_load=load, serving=True)
    routing = [operator for operator in cost.operators(work) if operator.name == "routing"]
    sizes = row["routed"] / row["busy"], row["inter_size"] / split, row["busy"], tokens * top_k * (1 - 1 / ep)
    return routing + cost.mlp("expert", work, *sizes)


def _expert(name: str, precision: str, *dtypes: str, **run: Any) -> Family:
    shape = ("hidden_size", "inter_size", "num_experts", "topk")
    real = "moe_tp_size * moe_ep_size <= 8"
    return Family(name, "experts", partial(_expert_rows, dtypes=dtypes), shape, _experts, real, precision, run)


# The newer blocks. A delta net's convolution and rule were timed apart, and sparse attention only as a whole block.


def _block_cost(block: Block) -> BlockCost[Any]:
    no_weights = SplitWeights.of([])
    return cost_class(block.kind)(block, None, False, no_weights, no_weights, {}, {}, frozenset())


def _served(kernels: Kernels, sequences: Any, length: Any, **more: Any) -> RankWork:
    shard = LocalBatch(sequences, sequences * length, sequences * length, 1.0)
    sizes = length, causal_pairs(length), length * length
    return RankWork(shard, kernels.device, kernels.framework, *sizes, 1.0, serving=True, **more)


def _scan_rows(tables: Tables, phase: str) -> pd.DataFrame:
    if (rows := tables.read("linear_attention", "gdn", "vllm")).empty:
        return rows
    shape = ["engine", "batch_size", "seq_len", "num_k_heads", "head_k_dim", "num_v_heads", "head_v_dim", "d_conv"]
    kernels = rows[rows.phase == phase].groupby([*shape, "kernel_source"]).latency.median().groupby(shape)
    return kernels.sum()[kernels.size() == 2].reset_index()


def _scan(row: Columns, kernels: Kernels, *, decoding: bool) -> list[Operator]:
    heads = {"heads": row["num_v_heads"], "key_heads": row["num_k_heads"], "state": row["head_k_dim"]}
    width = row["num_v_heads"] * row["head_v_dim"]
    block = DeltaNetBlock(hidden=width, width=width, conv=row["d_conv"], fp32_state=True, **heads)
    length, cached_keys = (1.0, row["seq_len"]) if decoding else (row["seq_len"], None)
    work = _served(kernels, row["batch_size"], length, cached_keys=cached_keys)
    return [operator for operator in _block_cost(block).operators(work) if operator.name == "scan"]


def _scanning(name: str, phase: str) -> Family:
    rows, operators = partial(_scan_rows, phase=phase), partial(_scan, decoding=phase == "generation")
    return Family(name, "newer blocks", rows, ("num_k_heads", "num_v_heads"), operators, "num_v_heads >= 4")


def _sparse_rows(tables: Tables) -> pd.DataFrame:
    """Of DeepSeek-V3.2. They were launched with no graph, so the short ones time the host."""
    if (rows := tables.read("sparse_attention", "dsa_context_module", "vllm")).empty:
        return rows
    plain = "gemm_type == 'bfloat16' and kv_cache_dtype == 'bfloat16' and step == 0 and batch_size * isl >= 4096"
    return rows[rows.architecture == "DeepseekV32ForCausalLM"].query(plain)


def _sparse(row: Columns, kernels: Kernels) -> list[Operator]:
    block, _ = next(SparseAttentionBlock.of(Model.parse(read_preset("arch", "deepseek-v3.2", Model))))
    cost = _block_cost(replace(block, heads=row["num_heads"], kv_heads=row["num_heads"]))
    return cost.operators(_served(kernels, row["batch_size"], row["isl"]))


FAMILIES = (
    _gemm("gemm", "bfloat16", "bf16", by_server=False),
    _gemm("gemm_fp8", "fp8", "fp8", ALL_ENGINES),
    _gemm("gemm_fp8_block", "fp8_block", "fp8", ("sglang", "trtllm"), run={"block_scales": True}),
    _gemm("gemm_fp4", "nvfp4", "fp4", ALL_ENGINES),
    _prefill("attention", partial(_prefill_rows, cache="bfloat16", engines=("sglang",)), run={"training": True}),
    _prefill("prefill", partial(_prefill_rows, cache="bfloat16", engines=ENGINES)),
    _prefill("prefill_fp8", partial(_prefill_rows, cache="fp8", engines=ENGINES), run={"kv_precision": "fp8"}),
    _prefill("encoder", _encoder_rows, run={"training": True}, fitted=False),
    _prefill("latent_prefill", _latent_prefill_rows, fitted=False),
    _decoding("decode", _decode_rows, "bfloat16"),
    _decoding("decode_fp8", _decode_rows, "fp8"),
    _decoding("latent_decode", _latent_decode_rows, "bfloat16"),
    _decoding("latent_decode_fp8", _latent_decode_rows, "fp8"),
    _expert("experts", "bf16", "bfloat16"),
    _expert("experts_fp8", "fp8", "fp8", "fp8_block"),
    _expert("experts_fp4", "fp4", "nvfp4"),
    # Most GPUs timed int4 for one model, so the shards of that one are held out.
    replace(_expert("experts_widened", "int4", "int4_wo"), shape=("hidden_size", "inter_size", "moe_tp_size")),
    _expert("experts_widened_fp4", "fp4", "w4a16_mxfp4", weight_only=True),
    _scanning("scan", "context"),
    _scanning("scan_step", "generation"),
    Family("sparse", "newer blocks", _sparse_rows, ("num_heads",), _sparse, "num_heads >= 16"),
)
