"""The engine that runs a user's own script, as the launcher sees it."""

from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

from runner.core.errors import BadInput, Malformed, suggest
from runner.core.flops import step_flops
from runner.core.layout import COMMON_RULES
from runner.core.model import Model
from runner.core.result import Measurement
from runner.core.rule import Rule
from runner.core.spec import KNOBS, RunSpec
from runner.engines.base import Command, Engine, Resources, SweepPoint, interpreter, untouched_default_arch
from runner.engines.collect import machine_of, with_throughput
from runner.engines.command.options import DEFAULT_ITERS, ScriptOptions
from runner.engines.command.sweeps import refuse_unheard, refuse_unpassed
from runner.engines.command.work import placeholder_values, step_sequences, told_its_batch
from runner.engines.command.worker import OF_THE_NODE, OF_THE_PROCESS
from runner.engines.worker_machine import WATCH_AROUND
from runner.engines.worker_protocol import log_path, read_events

NO_MODEL = Model(name="script", small=True, layers=1, hidden=1, heads=1, vocab=1)
"""Stands in where the user has described none."""


class UserCommand(Engine):
    Options = ScriptOptions
    workloads = ("train", "forward")
    precisions = ("fp32", "fp16", "bf16", "fp8")
    knobs = frozenset(KNOBS) - {"dataset", "packing"}  # each has a placeholder; a script makes its own batches
    blocks = None
    optional_packages = ("torch",)

    def defaults(self, given: Mapping[str, Any], typed: Collection[str]) -> Mapping[str, Any]:
        refuse_unpassed(given, given["engine"])
        defaults: dict[str, Any] = {"arch": NO_MODEL} if untouched_default_arch(given["arch"], typed) else {}
        return defaults | ({"iters": DEFAULT_ITERS} if given["engine"].placeholders & {"iters", "steps"} else {})

    def all_rules(self, spec: RunSpec) -> tuple[Rule, ...]:
        if spec.arch == NO_MODEL:
            return tuple(rule for rule in COMMON_RULES if rule.key == "global_batch")
        return COMMON_RULES

    def check(self, spec: RunSpec) -> None:
        options = ScriptOptions.of(spec)
        if not options.argv:
            raise Malformed("engine=command needs a command, such as engine.argv='{python} train.py --tp {tp}'.")
        if spec.arch == NO_MODEL and (options.runs_arch or any("arch." in name for name in options.placeholders)):
            raise Malformed("engine.runs_arch and {arch.*} stand for a model, and none is chosen. Give arch=NAME.")
        known = {*placeholder_values(spec), *OF_THE_PROCESS, *OF_THE_NODE}
        for name in sorted(options.placeholders - known):
            raise Malformed(
                f"{{{name}}} in engine.argv has no value in this run. {suggest(name, known)} "
                f"For the text itself, write {{{{{name}}}}}."
            )
        if not Path(options.cwd).is_dir():
            raise Malformed(f"engine.cwd={options.cwd} is not a folder.")

    def check_sweep(self, points: Sequence[SweepPoint]) -> None:
        refuse_unheard(points)

    def check_tunable(self, spec: RunSpec, given: Mapping[str, Any]) -> None:
        if not (given.get("global_batch") or told_its_batch(ScriptOptions.of(spec))):
            raise BadInput(
                "`tune` compares layouts at one global batch, and none reaches the script. Put {global_batch} in "
                "engine.argv, or give the global_batch that the script always runs."
            )

    def describe(self, spec: RunSpec) -> dict[str, Any]:
        return super().describe(spec) if self.predictable(spec) else {}

    def searchable(self, spec: RunSpec) -> Collection[str]:
        passed = {"dp", *ScriptOptions.of(spec).placeholders}  # dp follows from the count of ranks
        return passed | ({"micro_batch"} if "accumulation" in passed else set())

    def predictable(self, spec: RunSpec) -> bool:
        return ScriptOptions.of(spec).runs_arch

    def resources(self, spec: RunSpec) -> Resources:
        return Resources(spec.gpus, torchrun=ScriptOptions.of(spec).per == "rank")

    def command(self, spec: RunSpec, folder: Path) -> Command:
        return Command(
            [interpreter(spec), "-m", "runner.engines.command.worker"],
            job={"values": placeholder_values(spec, str(folder)), WATCH_AROUND: spec.device == "cpu"},
        )

    def collect(self, spec: RunSpec, folder: Path) -> Measurement:
        from runner.engines.command.output import read_output  # late: every plan loads every engine

        options, events = ScriptOptions.of(spec), read_events(folder)
        logs = {rank: path for rank in events if (path := log_path(folder, rank)).exists()}
        lost = any(event.get("lost_output") for written in events.values() for event in written)
        measured = read_output(spec, logs, lost=lost)
        hosts = (event["host"] for written in events.values() for event in written if event["event"] == "start")
        measured.environment["hosts"] = list(dict.fromkeys(hosts))
        measured.method.update(machine_of(events))
        sure = options.runs_arch or told_its_batch(options)
        if not step_sequences(spec) or (not sure and measured.metrics.keys() & {"tokens_per_s", "samples_per_s"}):
            return measured
        ours = with_throughput(measured, spec, step_flops(spec) if options.runs_arch else None)
        if not (options.runs_arch or "seq_len" in options.placeholders):  # nothing says how long its sequences are
            for name in ("tokens_per_s", "tokens_per_s_per_gpu"):
                del ours.metrics[name]
                ours.intervals.pop(name, None)
            ours = ours.model_copy(update={"metrics": measured.metrics | ours.metrics})
        # Where the script printed a rate under one of our names, both are kept.
        clashing = [name for name, value in measured.metrics.items() if ours.metrics[name] != value]
        ours.metrics.update({f"script_{name}": measured.metrics[name] for name in clashing})
        ours.samples.update({f"script_{name}": ours.samples.pop(name) for name in clashing})
        return ours
