"""The time and memory of one call by itself, for an array of layouts. Every figure comes from `cost.evaluate`."""

from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np

from runner.core.call_graph import Call
from runner.core.errors import BadInput
from runner.core.knobs import with_keys
from runner.core.layout import COMMON_RULES
from runner.core.record import PluginConfig
from runner.core.rlhf import CALL_WORKLOADS
from runner.core.rule import Rule
from runner.core.spec import LAYOUT_KEYS, PLACED_KEYS, SCHEDULER_KEYS, RunSpec
from runner.core.training import FULL
from runner.estimate.constants import Calibration
from runner.estimate.cost import Estimate, evaluate, with_timings
from runner.estimate.framework_rules import framework_rules
from runner.estimate.intervals import Z_90
from runner.estimate.layouts import Layouts
from runner.estimate.setting import Setting, capacity_gib, given_switches, options_of
from runner.estimate.values import Values, ceil, maximum
from runner.rlhf.cost.lengths import Lengths, lengths
from runner.rlhf.cost.rollout import AnswerGroup, slowest_replica
from runner.rlhf.cost.trainer import TRAINER, as_trainers_run, controller_s

_OF_THE_TRAINER = ("framework", "flash_attention")
"""Generation is the usual server's, whatever these say."""
_OF_THE_SERVER = ("eager",)
"""A trainer's passes have sequences of any length, which no graph can hold."""
_PLACED = ("optimizer_offload", "memory_share")
"""Each call's placement decides these, and takes them as its defaults."""
STATE = ("weights", "gradients", "optimizer")
"""The parts of memory that last between a model's calls."""


class Cost(NamedTuple):
    """Memory is that of the fullest rank."""

    run_s: Values
    low_s: Values
    high_s: Values
    total_gib: Values
    """Tensors and context; for generation, the share of the GPU that the server takes."""
    weights_gib: Values
    gradients_gib: Values = 0.0
    optimizer_gib: Values = 0.0
    offloaded_gib: Values = 0.0
    """What it keeps on the host even while it runs."""
    waves: Values = 1.0


@dataclass(frozen=True)
class CallWork:
    """What a call has to do."""

    call: Call
    spec: RunSpec
    """As a run of its own, at the mean lengths: a batch of requests, a forward pass, or one step of training."""
    setting: Setting
    repeats: int
    """How many such runs it makes."""
    lengths: Lengths
    longest_sequence: int
    capacity_gib: float
    controller_s: float

    @classmethod
    def of(cls, spec: RunSpec, call: Call, calibration: Calibration | None = None) -> Self:
        assert spec.algorithm and spec.global_batch and spec.input_len and spec.output_len and spec.max_output_len
        sequences = spec.global_batch * (call.samples or spec.samples or 1)
        steps = (spec.mini_batches or 1) if call.does == "train" else 1
        if call.does == "generate":
            sizes = {"batch": sequences, "global_batch": None, "micro_batch": None}
        else:
            sizes = {"seq_len": spec.input_len + spec.output_len, "global_batch": sequences // steps}
            sizes |= {"input_len": None, "output_len": None}
        if call.does != "train":
            sizes |= dict.fromkeys(key for key in LAYOUT_KEYS if key not in PLACED_KEYS)
        else:
            sizes |= dict.fromkeys(SCHEDULER_KEYS)
        if call.does == "generate":
            sizes["max_seqs"] = spec.max_seqs
            sizes["max_batched_tokens"] = spec.max_batched_tokens or max(TRAINER.step_tokens, spec.max_seqs or 0)
        model = (spec.roles or {}).get(call.role, spec.arch)
        if call.does == "generate" or not spec.algorithm.trains(call.role):  # a server gets the adapters merged in
            sizes |= FULL._asdict()
        elif model.vision is None and call.role != "actor":
            sizes |= {"freeze_vision": False}
        alone = spec.model_copy(
            update={"workload": CALL_WORKLOADS[call.does], "arch": model, "engine": _software(spec, call), **sizes}
        )
        setting = as_trainers_run(with_timings(Setting.of(alone, calibration)), spec.algorithm, call)
        if call.role in spec.algorithm.scalar_heads:
            setting = replace(setting, shape=replace(setting.shape, vocab=1.0, tied_embeddings=0.0))
        answers = lengths(spec.output_len, spec.max_output_len, spec.output_spread or 0.0, sequences)
        repeats = steps * (spec.epochs or 1) if call.does == "train" else 1
        has_gib, longest = capacity_gib(setting, spec.gpus), spec.input_len + answers.longest
        waited_s = controller_s(spec.algorithm, call, sequences, longest) / setting.device.host_speed
        return cls(call, alone, setting, repeats, answers, longest, has_gib, waited_s)

    @property
    def rules(self) -> tuple[Rule, ...]:
        return (*COMMON_RULES, *framework_rules(self.spec))

    def cost(self, layouts: Layouts, memory_share: Values = 1.0) -> Cost:
        setting = replace(self.setting, framework=replace(self.setting.framework, memory_share=memory_share))
        return self._generate(setting, layouts) if self.call.does == "generate" else self._passes(setting, layouts)

    def fullest(self, layouts: Layouts) -> Estimate:
        """Sequences are packed, so time goes by their mean length; but some micro-batch holds the longest."""
        fullest_len = maximum(layouts.seq_len, ceil(self.longest_sequence / layouts.micro_batch))
        return evaluate(self.setting, layouts.replace(seq_len=fullest_len))

    def _packed(self, layouts: Layouts) -> Layouts:
        """The same tokens in fewer and longer sequences, whose attention is that of the real, unequal ones."""
        if self.spec.visual_tokens or not self.lengths.variance:  # images go by the count of sequences
            return layouts
        longer = 1 + self.lengths.variance / layouts.seq_len**2
        global_batch = layouts.global_batch / longer * (1 - 1e-12)  # so that rounding adds no micro-batch
        return layouts.replace(
            seq_len=layouts.seq_len * longer, micro_batch=layouts.micro_batch / longer, global_batch=global_batch
        )

    def _passes(self, setting: Setting, layouts: Layouts) -> Cost:
        usual, fullest = evaluate(setting, self._packed(layouts)), self.fullest(layouts)
        run_s, low_s, high_s = (self.repeats * seconds for seconds in (usual.time_s, usual.low_s, usual.high_s))
        weights_gib, gradients_gib, optimizer_gib = (fullest.memory_gib[part] for part in STATE)
        total_gib = fullest.allocated_gib + fullest.memory_gib["context"]
        return Cost(run_s, low_s, high_s, total_gib, weights_gib, gradients_gib, optimizer_gib, fullest.offloaded_gib)

    def _generate(self, setting: Setting, layouts: Layouts) -> Cost:
        whole = evaluate(setting, layouts)
        group = AnswerGroup(self.call.samples or self.spec.samples or 1, self.spec.group_correlation or 0.0)
        run_s, most_waves = slowest_replica(setting, layouts, self.lengths, group)
        alone = evaluate(setting, layouts.replace(batch=layouts.dp, output_len=self.lengths.longest))
        share_gib = setting.framework.memory_share * self.capacity_gib
        share_gib = share_gib + (1 - setting.device.cpu) * whole.memory_gib["context"]  # it lies outside the share
        # Where even one answer has no room, it is told as more than the GPU has, so that it fits nowhere.
        total_gib = np.where(alone.fits, share_gib, maximum(alone.device_gib, 1.001 * self.capacity_gib))
        tail = Z_90 * TRAINER.tail_sigma * bool(self.lengths.variance)
        spread = np.exp(np.hypot(np.log(whole.high_s / whole.time_s), tail))
        return Cost(run_s, run_s / spread, run_s * spread, total_gib, whole.memory_gib["weights"], waves=most_waves)


def _software(spec: RunSpec, call: Call) -> PluginConfig:
    """The options of one call. Raises BadInput for a switch that no call of the graph would hear."""
    assert spec.algorithm
    engine, workloads = options_of(spec), {CALL_WORKLOADS[other.does] for other in spec.algorithm.calls}
    workload = CALL_WORKLOADS[call.does]
    for knob, _ in given_switches(engine):
        heard = workloads & {CALL_WORKLOADS["generate"]} if knob.name in _OF_THE_SERVER else workloads
        if not any(map(knob.serves, heard)):
            raise BadInput(f"{knob.key} means nothing to any call of algorithm={spec.algorithm.name}. Leave it out.")
    unheard = [knob.key.removeprefix("engine.") for knob, _ in given_switches(engine) if not knob.serves(workload)]
    unheard += [*_PLACED, *(_OF_THE_TRAINER if call.does == "generate" else _OF_THE_SERVER)]
    return PluginConfig(**with_keys(engine, dict.fromkeys(unheard)))
