"""How long the slowest replica of a server takes over its answers.

It is the fluid limit of the serving simulation, to which a test holds it. A search costs thousands of layouts at once.
"""

from typing import NamedTuple

from runner.estimate.cost import evaluate
from runner.estimate.layouts import Layouts
from runner.estimate.server_limits import limits
from runner.estimate.setting import Setting
from runner.estimate.values import Values, any_, ceil, maximum, minimum, where
from runner.rlhf.cost.lengths import Lengths, largest_of, running
from runner.rlhf.cost.trainer import sampling_s


class AnswerGroup(NamedTuple):
    """The answers to one prompt."""

    size: int
    correlation: float
    """Of their lengths, if they all go to one replica; or else 0."""


def slowest_replica(setting: Setting, layouts: Layouts, lengths: Lengths, group: AnswerGroup) -> tuple[Values, Values]:
    """Its seconds and most waves. It has the most tokens and the longest answer. Its batch thins as caches grow."""
    answers, most_seqs = ceil(layouts.batch / layouts.dp), limits(setting, layouts).max_seqs
    # Answers that are alike vary as fewer would: Kish's design effect.
    lead = largest_of(layouts.dp) * (1 + (minimum(group.size, answers) - 1) * group.correlation) ** 0.5

    def with_room(requests: Values, largest_batch: Values) -> Values:
        return minimum(minimum(requests, most_seqs), where(largest_batch, largest_batch / layouts.dp, requests))

    prefill = evaluate(setting, layouts.replace(output_len=1))
    run_s, most_waves, token_s = prefill.time_s, 1.0, prefill.time_s / (answers * layouts.input_len)
    crowded_out = minimum(answers, most_seqs) - with_room(answers, prefill.largest_batch)
    for stretch in lengths.stretches:
        requests, context = ceil(running(stretch, answers, lead)), layouts.input_len + stretch.start
        grown = layouts.replace(batch=requests * layouts.dp, input_len=context, output_len=stretch.steps + 1)
        decoding, waves = evaluate(setting, grown), 1.0
        at_once = with_room(requests, decoding.largest_batch)
        if any_(at_once < requests):
            # One that waits takes the place of the first that ends. Those that are cut off end together, as a wave.
            waves = requests / at_once
            waves = waves + min(lengths.longest_share / max(stretch.unfinished, 1e-9), 1.0) * (ceil(waves) - waves)
            decoding = evaluate(setting, grown.replace(batch=ceil(requests / waves - 1e-9) * layouts.dp))
        run_s = run_s + waves * stretch.steps * (decoding.tpot_s + sampling_s(setting, layouts.gpus, requests / waves))
        # One that is preempted as the others grow loses its cache, and is prefilled again.
        before, crowded_out = crowded_out, minimum(requests, most_seqs) - at_once
        run_s = run_s + maximum(crowded_out - before, 0.0) * context * token_s
        most_waves = maximum(most_waves, ceil(waves))
    return run_s, most_waves
