"""What a case needs of an engine, how an engine is sized for its cases, and why a case does not fit.

The adapter and the worker both use this, so it needs numpy at most.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from runner.core.traffic import Traffic

GIB = 2**30
CPU_BLOCK_TOKENS = 128
"""vLLM's block size on a CPU."""
Values = Mapping[str, Any]


@dataclass(frozen=True)
class Demand:
    length: int
    """Tokens in the longest sequence, prompt and output together."""
    sequences: int
    """How many must be able to run at once. A served load may queue, so for it this is one request's."""
    most_sequences: int
    """How many could ever be in flight."""
    prompt_tokens: int
    """Those that have to be prefilled together."""
    step_tokens: int
    """The smallest budget of tokens for one step with which the case can be run."""

    @classmethod
    def of(cls, spec: Values) -> "Demand":
        """Of a dumped RunSpec."""
        options = spec["engine"]
        prompt, output = spec["input_len"], spec["output_len"]
        if spec["workload"] == "serve":
            longest = Traffic.of(spec).longest
            most = min(spec["concurrency"] or spec["requests"], spec["requests"]) * options["n"]
            return cls(longest, options["n"], most, 0, 1 if options["chunked_prefill"] else longest)
        sequences = spec["batch"] * options["n"]
        if options["beam_search"]:  # for each token, vLLM submits every beam again as a prompt
            tokens = sequences * (prompt + output - 1)
            return cls(prompt + output, sequences, sequences, tokens, tokens)
        tokens = sequences * prompt
        if not options["chunked_prefill"]:  # vLLM then wants room for a sequence of full length, too
            return cls(prompt + output, sequences, sequences, tokens, max(tokens, prompt + output))
        # Chunks let early prompts decode while late ones wait. That is still one batch if the last prompt is in
        # before the first sequence is half done; each step also carries a token of every running sequence.
        steps = max(output // 2, 1)
        return cls(prompt + output, sequences, sequences, tokens, min(math.ceil(tokens / steps) + sequences, tokens))

    @property
    def cached_tokens(self) -> int:
        """A sequence's last token is never fed back."""
        return self.length - 1


def over_limits(demand: Demand, limits: Values) -> str | None:
    """Why the case does not fit those of vLLM's limits that are given, if it does not."""
    length = ("Prompt and output take up to {:,} tokens", demand.length)
    sequences = ("The batch has {:,} sequences to run at once", demand.sequences)
    step = ("So that no request is left in the queue, a step must take {:,} tokens", demand.step_tokens)
    needs = {
        "max_model_len": length,
        "max_num_seqs": sequences,
        "max_num_active_seqs": sequences,
        "max_num_batched_tokens": step,
        "max_num_scheduled_tokens": step,
    }
    for name, (what, needed) in needs.items():
        if (limit := limits.get(name)) and needed > limit:
            return (
                f"{what.format(needed)}, {needed - limit:,} more than {name}={limit}. "
                f"It fits with engine.args.{name}={needed}."
            )
    return None


def sized(demands: Sequence[Demand], given: Values, usual: Values) -> dict[str, int]:
    """The limits that the user has not given: vLLM's `usual` ones, raised where a case needs more."""
    length = given.get("max_model_len") or max(demand.length for demand in demands)
    sequences = given.get("max_num_seqs") or max(usual["max_num_seqs"], *(demand.sequences for demand in demands))
    # vLLM refuses a budget below max_num_seqs and, with no chunks, one below max_model_len.
    least = max(
        sequences, 0 if given["enable_chunked_prefill"] else length, *(demand.step_tokens for demand in demands)
    )
    budget = given.get("max_num_batched_tokens") or max(min(usual["max_num_batched_tokens"], sequences * length), least)
    return {
        "max_model_len": length,
        "max_num_seqs": given.get("max_num_seqs") or min(sequences, budget),
        "max_num_batched_tokens": budget,
    }


def cpu_cache_bytes(
    demands: Sequence[Demand], limits: Values, token_bytes: int, most_bytes: int, state_bytes: int = 0
) -> int:
    """A cache for the largest case that `most_bytes` can hold. Left alone, vLLM takes nearly all of the machine."""
    block = limits.get("block_size") or CPU_BLOCK_TOKENS

    def needed(length: int, sequences: int) -> int:
        # A sliding window can straddle one block more, and vLLM keeps one block of the pool empty.
        blocks = (math.ceil(length / block) + 1) * sequences + 1
        # Beside a recurrence each block is as large as a state, and a prefix cache keeps a second state.
        return blocks * block * token_bytes + (2 * sequences + 1) * state_bytes

    wanted = [
        needed(demand.length, min(demand.most_sequences, limits["max_num_seqs"]))
        for demand in demands
        if needed(demand.length, demand.sequences) <= most_bytes
    ]
    return min(max([needed(limits["max_model_len"], 1), *wanted]), most_bytes)


@dataclass(frozen=True)
class Cache:
    """The KV cache of a loaded engine. Bytes are those of the rank that has most."""

    blocks: int
    block_tokens: int
    block_bytes: int
    device_bytes: int | None
    memory_share: float | None
    """`gpu_memory_utilization`, where that decided the size."""
    counted_in_blocks: bool = False
    fitted: bool = False
    """Made just large enough for the other cases, so that its size says nothing of what else would fit."""

    def shortage(self, sequences: int, blocks_each: int) -> str | None:
        """Why these sequences cannot all be cached at once, if they cannot."""
        needed, usable = sequences * blocks_each, self.blocks - 1  # vLLM keeps one block empty
        if needed <= usable:
            return None
        missing_bytes = (needed - usable) * self.block_bytes
        ways = [f"engine.args.kv_cache_memory_bytes={(needed + 1) * self.block_bytes}"]
        if self.counted_in_blocks:
            ways = [f"engine.args.num_gpu_blocks_override={needed + 1}"]
        elif self.memory_share and self.device_bytes:
            share = math.ceil((self.memory_share + missing_bytes / self.device_bytes) * 100) / 100
            ways = [f"engine.memory_share={share}" if share < 0.98 else "a larger tp or pp"]
        if usable >= blocks_each and not self.fitted:
            ways.append(f"at most {usable // blocks_each:,} of these sequences")
        return (
            f"{sequences:,} sequences at once need {needed:,} KV blocks of {self.block_tokens} tokens, and the cache "
            f"has {usable:,}: {needed - usable:,} too few ({missing_bytes / GIB:.3g} GiB a rank). vLLM would queue or "
            f"preempt some. It fits with {', or with '.join(ways)}."
        )
