"""A server in its steady state, from the estimate of a batch: as many requests are in flight as the batch holds."""

import numpy as np

from runner.estimate.cost import Estimate, estimate
from runner.estimate.layouts import Layouts
from runner.estimate.setting import Setting
from runner.estimate.values import Values


def served_times_s(setting: Setting, layouts: Layouts, batch: Estimate) -> tuple[Values, Values]:
    """Mean TTFT and TPOT. A request takes as long as the batch does, but others' prompts interrupt its decoding."""
    prompt_s = estimate(setting, layouts.replace(batch=layouts.dp)).ttft_s
    prefill_share = np.minimum(batch.ttft_s / batch.time_s, 0.99)
    queue_s = prompt_s * prefill_share / (2 * (1 - prefill_share))  # M/D/1, by Pollaczek and Khinchine
    ttft_s = np.minimum(prompt_s + queue_s + batch.tpot_s, batch.ttft_s)
    return ttft_s, (batch.time_s - ttft_s) / max(layouts.output_len - 1, 1)


def copies_for(rate: float, layouts: Layouts, batch: Estimate) -> Values:
    """How many of each layout it takes to answer so many requests a second (Little's law)."""
    return np.ceil(rate * batch.time_s / layouts.batch).astype(int)
