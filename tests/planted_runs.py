"""Runs on a cluster whose true constants are known, since the test planted them."""

from estimate_specs import spec_of

from runner.estimate.constants import Calibration, shipped
from runner.estimate.cost import estimate
from runner.estimate.fit import Observation
from runner.estimate.layouts import Layouts
from runner.estimate.runs import Run
from runner.estimate.setting import Setting


def cluster_with(**factors):
    return Calibration(constants={name: value * factors.get(name, 1) for name, value in shipped().constants.items()})


def under(calibration, spec):
    return estimate(Setting.of(spec, calibration), Layouts.of(spec))


def training(**layout):
    return spec_of(
        "llama3-8b", **{"gpus": 64, "seq_len": 4096, "global_batch": 128, "micro_batch": 1, "zero": 1} | layout
    )


def timed(spec, cluster=None, factor=1.0, name=""):
    found = under(cluster or shipped(), spec)
    key = "latency_s" if spec.workload == "generate" else "step_time_s"
    return Observation(Run(spec, measured={key: found.time_s * factor}), name)
