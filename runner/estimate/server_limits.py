"""The most sequences and tokens in one step of a server: as given, or as its framework chooses for the GPU."""

import math
from typing import NamedTuple

from runner.core.workloads import WORKLOADS
from runner.estimate.layouts import Layouts
from runner.estimate.server_step import served_expert_tp
from runner.estimate.setting import Setting
from runner.estimate.values import GIB, Values, any_, floor, maximum, minimum, where


class Limits(NamedTuple):
    """Of one scheduler. Under data-parallel attention each rank has its own."""

    max_seqs: Values
    max_batched_tokens: Values


def limits(setting: Setting, layouts: Layouts) -> Limits:
    framework, args = setting.framework, setting.arguments
    seqs, tokens = framework.max_seqs, framework.prefill_tokens
    for name, choose in (("vllm", _of_vllm), ("sglang", _of_sglang)):
        if any_(chosen := framework.usual_limits == name):
            usual = choose(setting, layouts)
            seqs, tokens = where(chosen, usual.max_seqs, seqs), where(chosen, usual.max_batched_tokens, tokens)
    given_seqs = _first(layouts.max_seqs, args.max_num_seqs)
    given_tokens = _first(layouts.max_batched_tokens, args.max_num_batched_tokens)
    # Each running sequence takes a token of every step, so the one that is not given yields to the other.
    tokens = _first(given_tokens, maximum(tokens, given_seqs))
    return Limits(_first(given_seqs, minimum(seqs, tokens)), tokens)


def _first(given: Values, otherwise: Values) -> Values:
    return where((given > 0) & (given < math.inf), given, otherwise)


def _of_vllm(setting: Setting, layouts: Layouts) -> Limits:
    """get_batch_defaults, in vllm/engine/arg_utils.py. A load has those of `vllm serve`, and a batch those of `LLM`."""
    device, offline = setting.device, not WORKLOADS[setting.workload].has("load")
    largest = device.capacity_bytes >= 160 * GIB
    large = (device.capacity_bytes >= 70 * GIB) & (setting.arguments.on_a100 == 0)
    seqs = where(large, 1024.0, 256.0)
    tokens = where(large, 16384.0, 8192.0) if offline else where(largest, 16384.0, where(large, 8192.0, 2048.0))
    if not any_(device.cpu):
        return Limits(seqs, tokens)
    cpu_seqs = 128.0 * (1 + offline) * layouts.tp * layouts.pp
    return Limits(where(device.cpu, cpu_seqs, seqs), where(device.cpu, 16 * cpu_seqs, tokens))


def _of_sglang(setting: Setting, layouts: Layouts) -> Limits:
    """chunked_prefill_size, in sglang/srt/server_args.py. Ranks of data-parallel attention share both limits out."""
    gib, ranks = setting.device.capacity_bytes / GIB, attention_ranks(setting, layouts)
    tokens = where(gib < 20, 2048.0, where(gib < 60, 4096.0, where(gib < 160, 8192.0, 16384.0)))
    return Limits(maximum(floor(setting.framework.max_seqs / ranks), 1.0), maximum(floor(tokens / ranks), 1.0))


def attention_ranks(setting: Setting, layouts: Layouts) -> Values:
    """The data-parallel ranks that share one copy of the experts."""
    return layouts.ep * served_expert_tp(setting, layouts) / layouts.tp
