"""A step of training, or its forward pass alone."""

from dataclasses import replace

from runner.estimate.host_memory import step_host_bytes
from runner.estimate.layouts import Layouts
from runner.estimate.setting import Setting, capacity_gib
from runner.estimate.step import shard_step
from runner.estimate.step_memory import step_memory
from runner.estimate.step_time import StepTime
from runner.estimate.values import GIB, Values, any_, with_fields
from runner.estimate.workloads.costs import Costs, slowed


def cost(setting: Setting, layouts: Layouts) -> Costs:
    ragged = None
    if setting.ragged or setting.rows:
        from runner.estimate.workloads.on_a_dataset import DatasetStep  # late: most estimates have none

        ragged = DatasetStep(setting, layouts)
    step = ragged.worst() if ragged else shard_step(setting, layouts)
    breakdown_s = slowed(setting, ragged.breakdown(setting) if ragged else StepTime(step).breakdown())
    memory_bytes, offloaded_bytes = step_memory(step)

    def breakdown_under(other: Setting) -> dict[str, Values]:
        return ragged.breakdown(other) if ragged else StepTime(shard_step(other, layouts)).breakdown()

    looping = _with_looped_experts(setting)
    return Costs(
        breakdown_s=breakdown_s,
        memory_bytes=memory_bytes,
        host=step_host_bytes(step, offloaded_bytes),
        fits=sum(memory_bytes.values()) <= capacity_gib(setting, layouts.gpus) * GIB,
        metrics=ragged.metrics(sum(breakdown_s.values())) if ragged else {},
        device_s=lambda other: sum(breakdown_under(other).values()),
        slower_s=slowed(setting, breakdown_under(looping)) if looping else None,
    )


def _with_looped_experts(setting: Setting) -> Setting | None:
    """None unless it is open whether they are."""
    framework = setting.framework
    if not any_(loops := setting.may_loop_experts * framework.grouped_experts):
        return None
    return replace(setting, framework=with_fields(framework, grouped_experts=framework.grouped_experts * (1 - loops)))
