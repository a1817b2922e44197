"""A fixed batch of requests, from prompt to last token."""

from runner.estimate.generation import Generation
from runner.estimate.layouts import Layouts
from runner.estimate.setting import Setting
from runner.estimate.workloads.costs import Costs, slowed


def cost(setting: Setting, layouts: Layouts) -> Costs:
    """It fits if the whole batch does at once. `ttft_s` is until the last request has its first token."""
    batch = Generation(setting, layouts).estimate()
    token_times_s = slowed(setting, {"ttft_s": batch.ttft_s, "tpot_s": batch.tpot_s})
    lasting = {name: batch.memory_bytes[name] for name in ("weights", "buffers", "context")}
    return Costs(
        breakdown_s=slowed(setting, batch.breakdown_s),
        memory_bytes=batch.memory_bytes,
        least_bytes=lasting | {"kv_cache": batch.least_bytes - lasting["weights"], "reserve": 0.0},
        fits=batch.largest_batch >= layouts.batch,
        metrics=token_times_s | {"largest_batch": batch.largest_batch, "cached_tokens": batch.cached_tokens},
        device_s=lambda other: sum(Generation(other, layouts).estimate().breakdown_s.values()),
    )
