"""How far a time may be off. Each part has its own doubt, so an estimate that rests on doubtful parts is less sure."""

from runner.estimate.setting import Setting
from runner.estimate.values import Values, any_, exp, maximum

Z_90 = 1.645
# Standard deviations of a part's logarithm. Their common scale is fitted, and is in the calibration.
PART_DOUBT = {
    **dict.fromkeys(("compute", "prefill", "decode", "bubble"), 0.05),
    **dict.fromkeys(("tp", "sp", "optimizer", "stragglers", "host"), 0.35),
    **dict.fromkeys(("cp", "ep", "pp", "dp"), 0.6),
}
COMMON_DOUBT = 0.06
THROTTLE_DOUBT = 0.2
"""Times the share of ample power that the device lacks: cooling and the data decide how far its clock falls."""
EXPERTS_DOUBT = 0.1
NARROW_DOUBT = 0.04
UNKNOWN_FRAMEWORK_DOUBT = {"train": 0.1, "forward": 0.1, "generate": 0.22}
GUESS_DOUBT = 0.04
AMD_DOUBT = 0.12
CPU_DOUBT = 0.7
PROFILED_CPU_DOUBT = 0.1
"""What timings leave of that: caches, page faults and other processes."""


def doubt(setting: Setting, breakdown_s: dict[str, Values], time_s: Values, profiled_share: Values = None) -> Values:
    """The standard deviation of the time's logarithm, before the calibration's scale.

    Doubts about the device's own speed hold only for the share of the time that no profile has sampled.
    """
    parts_s2 = sum((PART_DOUBT[name] * seconds) ** 2 for name, seconds in breakdown_s.items() if any_(seconds))
    lacking = maximum(1 - setting.device.watts_per_tflops / setting.constants.ample_watts_per_tflops, 0.0)
    of_device = (
        (THROTTLE_DOUBT * lacking) ** 2
        + NARROW_DOUBT**2 * (setting.device.weight_bytes < setting.device.value_bytes)
        + AMD_DOUBT**2 * setting.device.amd
        + CPU_DOUBT**2 * setting.device.cpu
    )
    if profiled_share is not None:
        of_device = (
            of_device * (1 - profiled_share) ** 2 + (PROFILED_CPU_DOUBT * profiled_share) ** 2 * setting.device.cpu
        )
        parts_s2 = parts_s2 - (PART_DOUBT["compute"] * profiled_share * breakdown_s.get("compute", 0.0)) ** 2
    rest = (
        COMMON_DOUBT**2
        + of_device
        + EXPERTS_DOUBT**2 * (setting.shape.moe_layers > 0)
        + UNKNOWN_FRAMEWORK_DOUBT[setting.workload] ** 2 * (1 - setting.framework.known)
        + GUESS_DOUBT**2 * setting.guesses
    )
    return (parts_s2 / (time_s * time_s) + rest) ** 0.5


def interval(
    setting: Setting, breakdown_s: dict[str, Values], time_s: Values, profiled_share: Values = None
) -> tuple[Values, Values]:
    """90% of runs should lie inside."""
    factor = exp(Z_90 * setting.interval_scale * doubt(setting, breakdown_s, time_s, profiled_share))
    return time_s / factor, time_s * factor
