"""What an RLHF trainer does beside its models' passes. The figures, with their sources, are in trainer.toml."""

import tomllib
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

from runner.core.call_graph import Call, Graph
from runner.estimate.constants import Constants
from runner.estimate.frameworks import Framework
from runner.estimate.setting import Setting
from runner.estimate.values import Values

_ENTRIES = tomllib.loads(Path(__file__).with_suffix(".toml").read_text(encoding="utf-8"))
TRAINER = SimpleNamespace(**{name: entry["value"] for name, entry in _ENTRIES.items()})


def samples_online(graph: Graph) -> bool:
    """If not, as in DPO, it is one training loop over a dataset, with no controller and no temperature."""
    return any(call.does == "generate" for call in graph.calls)


def as_trainers_run(setting: Setting, graph: Graph, call: Call) -> Setting:
    """How a call differs from a benchmark of the same model."""
    constants = dict(vars(setting.constants))
    if call.does == "generate":
        for name in ("scheduler_request_s", "persistent_request_s"):
            constants[name] += TRAINER.log_probability_s
    else:  # no loss balances the router, so it is as uneven as when the same weights are served
        constants["expert_imbalance"] = max(constants["expert_imbalance"], constants["routing_skew"] ** 0.5)
    framework = _with_log_probabilities(setting.framework, graph, call)
    return replace(setting, framework=framework, constants=Constants(**constants))


def sampling_s(setting: Setting, gpus: Values, requests: Values) -> Values:
    """What a decoding step takes beyond a greedy one. Every rank of a replica samples from all the logits."""
    kernels = setting.kernels(setting.device, setting.framework, setting.constants, gpus)
    moved_bytes = requests * setting.shape.vocab * TRAINER.sampler_bytes
    return setting.constants.slowdown * kernels.stream(moved_bytes, TRAINER.sampler_kernels)


def _with_log_probabilities(framework: Framework, graph: Graph, call: Call) -> Framework:
    """A token's log-probability is its cross entropy, which the framework has. These are the further passes."""
    if call.does == "generate" or not samples_online(graph):
        return framework
    entropy = call.does == "score" and graph.trains(call.role)
    pass_bytes = TRAINER.temperature_bytes + entropy * TRAINER.entropy_bytes
    return replace(
        framework,
        loss_traffic_bytes=framework.loss_traffic_bytes + 2 * pass_bytes,  # half of it is the forward pass's
        loss_peak_bytes=max(framework.loss_peak_bytes, entropy * TRAINER.entropy_peak_bytes),
    )


def controller_s(graph: Graph, call: Call, sequences: int, longest_sequence: int) -> float:
    """For which a call's GPUs wait. The batch is padded on its way, though the passes then run on packed sequences."""
    if not samples_online(graph):
        return 0.0
    moving_s = sequences * longest_sequence * TRAINER.position_bytes / TRAINER.controller_bytes_s
    return float(TRAINER.call_s + moving_s + (call.does == "generate") * sequences * TRAINER.answer_s)


def sleep_s(taken_gib: float) -> float:
    """Or to wake. The weights are dropped with the cache, since new ones come anyway."""
    return float(TRAINER.sleep_s + taken_gib / TRAINER.mapped_gib_s)
