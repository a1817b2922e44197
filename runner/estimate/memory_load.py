"""How near a layout is to running out of memory, as one smooth number."""

import numpy as np

from runner.core.workloads import WORKLOADS
from runner.estimate.cost import Estimate, with_timings
from runner.estimate.generation_memory import GenerationMemory
from runner.estimate.layouts import Layouts
from runner.estimate.setting import Setting, capacity_gib
from runner.estimate.values import Values, minimum


def fragments_gib(setting: Setting, cost: Estimate) -> Values:
    """The part of a step's reserve that the allocator cannot give back when the device fills up."""
    parts = cost.memory_gib
    return minimum(setting.constants.fragmentation * (parts["activations"] + parts["logits"]), parts["reserve"])


def memory_load(setting: Setting, layouts: Layouts, cost: Estimate) -> Values:
    """What the fullest rank needs over what it may have, so that a layout fits up to 1.

    An estimate's own total is no such measure: near the limit it gives back caches, or serves a batch in waves.
    """
    parts, has_gib = cost.memory_gib, capacity_gib(setting, layouts.gpus)
    workload = WORKLOADS[setting.workload]
    if not workload.has("decoding"):
        return (cost.allocated_gib + parts["context"] + fragments_gib(setting, cost)) / has_gib
    # At a rate, requests wait for room, so one at a time is all that must fit.
    clients = np.where(layouts.rate < np.inf, 1, np.minimum(layouts.concurrency, layouts.requests))
    at_once = clients if workload.has("load") else layouts.batch
    layouts = layouts.as_floats()
    return GenerationMemory(with_timings(setting).switched(layouts), layouts).load(np.ceil(at_once / layouts.dp))
