"""A served load, in its steady state: a request takes as long as a batch of all those that run beside it.

The figures mean what a measured load's do. Times are medians over requests unless named as means, and at a rate a
request's clock starts when it is due. `length_spread` moves neither the mean nor the median length, so it is not used.
"""

import math
from typing import NamedTuple

from runner.core.workloads import LOAD_S
from runner.estimate.layouts import Layouts
from runner.estimate.setting import Setting
from runner.estimate.values import Values, any_, ceil, floor, log, maximum, minimum, where
from runner.estimate.workloads import generate
from runner.estimate.workloads.costs import QUEUE, Costs

CLIENTS_SIGMA, RATE_SIGMA = 0.35, 0.9
"""Wide, as nothing is fitted to a served load. At a rate an error feeds itself: slower answers mean more at once."""


class SteadyState(NamedTuple):
    """Of all replicas together."""

    running: Values
    """Requests whose caches are on the GPUs at once."""
    batch: Costs
    """Of so many requests."""
    alone: Costs
    """Of one request on each replica."""

    @property
    def service_s(self) -> Values:
        return sum(self.batch.breakdown_s.values())

    @property
    def most_per_s(self) -> Values:
        return self.running / self.service_s  # Little's law


def cost(setting: Setting, layouts: Layouts) -> Costs:
    """It fits if every request in flight has room for its cache. `keeps_up` is false at a rate that is too high."""
    state, at_a_rate = _steady_state(setting, layouts), layouts.rate < math.inf
    service_s, most_per_s, room = state.service_s, state.most_per_s, state.alone.metrics["largest_batch"]
    clients = where(at_a_rate, state.running, minimum(layouts.concurrency, layouts.requests))
    counted = layouts.requests < math.inf
    requests = where(counted, layouts.requests, LOAD_S * where(at_a_rate, layouts.rate, 0.0))
    # Beyond what the server can answer, the wait grows evenly from the first request to the last.
    backlog_s = maximum(requests - state.running, 0.0) * maximum(1 / most_per_s - 1 / layouts.rate, 0.0) / 2
    queue_s = where(at_a_rate, backlog_s, (clients - state.running) / most_per_s)
    # Throughput covers the time from the first arrival to the last token, so a short load falls short of its rate.
    duration_s = maximum(requests - 1, 0.0) / layouts.rate + service_s + 2 * backlog_s
    requests_per_s = where(at_a_rate & counted, requests / duration_s, minimum(layouts.rate, most_per_s))

    median_s, mean_s = _first_token_s(state, burst_share=where(at_a_rate, 0.0, clients / layouts.requests))
    later_tokens = maximum(layouts.output_len - 1, 1.0)
    metrics = {
        "ttft_s": queue_s + median_s,
        "ttft_mean_s": queue_s + mean_s,
        "tpot_s": (service_s - median_s) / later_tokens,
        "tpot_mean_s": (service_s - mean_s) / later_tokens,
        "requests_per_s": requests_per_s,
        "tokens_per_s": requests_per_s * layouts.output_len,
        "largest_batch": room,
        "keeps_up": where(at_a_rate, most_per_s >= layouts.rate, True),
    }
    return state.batch._replace(
        breakdown_s=state.batch.breakdown_s | {QUEUE: queue_s},
        fits=room >= clients,
        metrics=metrics,
        sigma=where(at_a_rate, RATE_SIGMA, CLIENTS_SIGMA),
    )


def _steady_state(setting: Setting, layouts: Layouts) -> SteadyState:
    """As many run as the clients and the KV cache allow. At a rate, the fewest of those that keep up with it."""
    alone = generate.cost(setting, layouts.replace(batch=layouts.dp))
    room, clients = alone.metrics["largest_batch"], minimum(layouts.concurrency, layouts.requests)
    # Where not even one request has room, the times are told as if they had.
    most = minimum(clients, where(room, room, where(clients < math.inf, clients, layouts.dp)))

    def state(each: Values) -> SteadyState:
        running = minimum(each * layouts.dp, most)
        return SteadyState(running, generate.cost(setting, layouts.replace(batch=running)), alone)

    enough = ceil(most / layouts.dp)
    too_few = where(layouts.rate < math.inf, 0.0, enough - 1)
    while any_(enough - too_few > 1):  # bisection, over the requests on each replica
        middle = maximum(floor(((too_few + 1) * enough) ** 0.5), too_few + 1)
        keeps_up = state(middle).most_per_s >= layouts.rate
        too_few, enough = where(keeps_up, too_few, minimum(middle, enough - 1)), where(keeps_up, middle, enough)
    return state(enough)


def _first_token_s(state: SteadyState, burst_share: Values) -> tuple[Values, Values]:
    """The median and the mean, once admitted. `burst_share` of the requests arrive together, as the clients start."""
    prompt_s, last_s = state.alone.metrics["ttft_s"], state.batch.metrics["ttft_s"]
    utilisation = minimum(last_s / state.service_s, 0.99)
    mean_wait_s = prompt_s * utilisation / (2 * (1 - utilisation))  # M/D/1, by Pollaczek and Khinchine
    # The share `utilisation` of the prompts wait at all, for a time that is about exponential.
    median_wait_s = mean_wait_s / utilisation * log(maximum(2 * utilisation, 1.0))
    median_s, mean_s = (
        minimum(prompt_s + wait_s + state.batch.metrics["tpot_s"], last_s) for wait_s in (median_wait_s, mean_wait_s)
    )
    # The first tokens of a burst come evenly, until the last prompt is done.
    burst_median_s = last_s * (1 - 0.5 / maximum(burst_share, 0.5))
    return maximum(median_s, burst_median_s), mean_s + burst_share * maximum(last_s / 2 - mean_s, 0.0)


def copies_for(rate: float, requests_per_s: Values) -> Values:
    """How many copies of a layout it takes to keep up with a rate, if each answers so many requests a second."""
    return ceil(rate / requests_per_s)
