"""Profiling runs, as the launcher sees them. Each writes its own timings to the store, so none needs the command."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

from pydantic import Field

from runner.core.hardware import Hardware, processor_pattern
from runner.core.result import Measurement
from runner.core.spec import KNOBS, RunSpec
from runner.engines.base import Command, Engine, EngineOptions, Resources, interpreter, load_engine
from runner.engines.collect import collect_steps, ran_on_its_hardware, reported
from runner.engines.profile.one_rank import whole_spec
from runner.engines.worker_protocol import RunFailed, read_events
from runner.estimate.measured import location, store

CPU_QUANTILE = 0.25
"""Of a short call's few samples. Their median would often be one in which another process had the core."""
ONE_RANK_NOTE = "One rank alone, with its collectives faked. Its time has no communication in it, and is no step time."


class ProfilerOptions(EngineOptions):
    part: Literal["operators", "collectives", "layers", "rank"]
    root: str | None = None
    software: str = ""
    """With `root`, where the timings go."""
    wanted: list[store.Timing] = Field(default_factory=list)
    """What to time, the most useful first."""
    run: dict[str, Any] = Field(default_factory=dict)
    """For `layers` and `rank`: the keys in which the run that is stood in for differs, such as its engine and gpus."""


class Profiler(Engine):
    Options = ProfilerOptions
    knobs = frozenset(KNOBS)  # those of the run that it stands in for, which that run's engine has checked
    blocks = None
    packages = ("torch",)
    install = "pip install torch"
    hidden = True

    def needs(self, spec: RunSpec) -> tuple[str, ...]:
        if not ProfilerOptions.of(spec).run:
            return self.packages
        return load_engine((whole := whole_spec(spec)).engine.name).needs(whole)

    def unmodelled(self, spec: RunSpec) -> Sequence[str]:
        if not ProfilerOptions.of(spec).run:
            return ()
        return load_engine((whole := whole_spec(spec)).engine.name).unmodelled(whole)

    def resources(self, spec: RunSpec) -> Resources:
        return Resources(spec.gpus, torchrun=spec.gpus > 1)

    def command(self, spec: RunSpec, folder: Path) -> Command:
        options, argv = ProfilerOptions.of(spec), [interpreter(spec), "-m", "runner.engines.profile.worker"]
        if not options.run:
            return Command(
                argv, job={"part": options.part, "wanted": [timing.model_dump() for timing in options.wanted]}
            )
        whole = whole_spec(spec)
        real = load_engine(whole.engine.name).command(whole, folder)
        job = {"part": options.part, "module": real.argv[-1], "spec": whole.model_dump(mode="json"), "job": real.job}
        return replace(real, argv=argv, env={**real.env, **_threads(whole, options.part)}, job=job)

    def collect(self, spec: RunSpec, folder: Path) -> Measurement:
        options, events = ProfilerOptions.of(spec), read_events(folder)
        if options.part == "rank":
            return _one_rank(collect_steps(spec, folder, flops=None))
        quantile = CPU_QUANTILE if spec.device == "cpu" and options.part != "layers" else 0.5
        measured, timed = reported(events), _seconds(events.get(0, []), quantile)
        timings = [
            options.wanted[index].asking(()).model_copy(update={"seconds": times}) for index, times in timed.items()
        ]
        if timings:
            place = location.device_folder(location.store_folder(options.root), hardware := _hardware(spec, measured))
            store.append(place / options.software, hardware, measured.environment | {"env": spec.env}, timings)
            measured.method["stored_in"] = str(place / options.software)
        skipped = [event["reason"] for event in events.get(0, []) if event["event"] == "untimed"]
        measured.method.update(timed=len(timings), wanted=len(options.wanted), untimed=skipped)
        return measured


def _threads(whole: RunSpec, part: str) -> dict[str, str]:
    """A rank that runs alone gets no more of a CPU than it would have among the others."""
    from runner.estimate.measured.layers import NARROW_HIDDEN  # late: every plan loads every engine

    if whole.device != "cpu" or whole.hardware is None:
        return {}
    if part == "layers" and whole.arch.hidden <= NARROW_HIDDEN:  # threads would have nothing to share
        return {"OMP_NUM_THREADS": "1"}
    if whole.launcher.name != "local" or "OMP_NUM_THREADS" in os.environ:
        return {}
    return {"OMP_NUM_THREADS": str(max(whole.hardware.compute_units // whole.gpus, 1))}


def _seconds(events: list[dict[str, Any]], quantile: float) -> dict[int, dict[str, float]]:
    """By place in `wanted`, and by pass or layer."""
    samples: dict[int, dict[str, list[float]]] = {}
    for event in (event for event in events if event["event"] == "timing"):
        for name, times in event["samples"].items():
            samples.setdefault(event["index"], {}).setdefault(name, []).extend(times)
    return {
        index: {name: max(sorted(times)[int(quantile * (len(times) - 1))], 1e-9) for name, times in by_name.items()}
        for index, by_name in samples.items()
    }


def _hardware(spec: RunSpec, measured: Measurement) -> Hardware:
    """What the timings were really made on."""
    assert spec.hardware
    hardware, seen = spec.hardware, measured.environment
    if hardware.vendor == "cpu":
        if not hardware.driver_names or hardware.describes(seen["processor"]):
            return hardware
        return hardware.model_copy(update={"driver_names": (processor_pattern(seen["processor"]),)})
    if hardware.driver_names and not ran_on_its_hardware(spec, measured):
        raise RunFailed(
            "invalid",
            f"It ran on {seen.get('device_name')}, which is not hardware={hardware.name}, so nothing was stored. "
            "Name that GPU's preset, or choose nodes that have this one.",
        )
    return hardware


def _one_rank(measured: Measurement) -> Measurement:
    """Only its time and memory mean anything: the loss comes from made-up messages, and there is no throughput."""
    from runner.estimate.residuals import RANK_TIME  # late, as above

    def kept(figures: dict[str, Any]) -> dict[str, Any]:
        names = {
            "step_time_s": RANK_TIME,
            "peak_memory_gib": None,
            "peak_reserved_gib": None,
            "rank": None,
            "host": None,
        }
        return {names[name] or name: value for name, value in figures.items() if name in names}

    sections = {name: kept(getattr(measured, name)) for name in ("metrics", "intervals", "statistics", "samples")}
    method = measured.method | {"note": ONE_RANK_NOTE}
    return measured.model_copy(update=sections | {"ranks": list(map(kept, measured.ranks)), "method": method})
