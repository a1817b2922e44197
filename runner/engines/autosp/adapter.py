"""The AutoSP engine, as the launcher sees it."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from runner.core.errors import BadInput
from runner.core.result import Measurement, Result
from runner.core.software import switch
from runner.core.spec import RunSpec
from runner.core.training import TRAINING_KEYS
from runner.engines.autosp import export, stock, ulysses
from runner.engines.autosp.options import AutoSPOptions
from runner.engines.autosp.rules import RULES
from runner.engines.autosp.worker_job import PACKAGES, packages_for, ranks_that_differ
from runner.engines.base import Command, Engine, Traceable, interpreter
from runner.engines.collect import collect_steps
from runner.engines.trace.job import rehearsal_command, sharing_key


class AutoSP(Engine):
    Options = AutoSPOptions
    workloads = ("train", "forward")
    knobs = frozenset(
        (
            "sp",
            "dp",
            "zero",
            "recompute",
            "micro_batch",
            "precision",
            "global_batch",
            "seq_len",
            "visual_tokens",
            "images",
            "shard_group",
            "dataset",
            "packing",
            *TRAINING_KEYS,
        )
    )
    blocks = frozenset(("embedding", "residual", "attention", "sliding_window", "mlp", "head", "vision", "projector"))
    rules = RULES
    framework = "autosp"
    supports_fake_collectives = True
    preference = -1  # it has no tensor or pipeline parallelism, so a larger job would outgrow it
    packages = PACKAGES
    optional_packages = ("peft", "bitsandbytes")
    install = "pip install 'meshrunner[autosp]'"

    def needs(self, spec: RunSpec) -> tuple[str, ...]:
        return packages_for(spec.peft, switch(spec, "optimizer"))

    def defaults(self, given: Mapping[str, Any], typed: Collection[str]) -> Mapping[str, Any]:
        return stock.defaults(given["arch"], typed) if given["engine"].strategy == "stock" else {}

    def check(self, spec: RunSpec) -> None:
        if (accelerator := spec.env.get("DS_ACCELERATOR", spec.device)) != spec.device:
            raise BadInput(f"env.DS_ACCELERATOR={accelerator} contradicts device={spec.device}. Use device= alone.")
        (stock.check if _is_stock(spec) else ulysses.check)(spec)

    def unmodelled(self, spec: RunSpec) -> Sequence[str]:
        return ["engine.strategy=stock"] if _is_stock(spec) else []

    def counts_own_flops(self, spec: RunSpec) -> bool:
        return _is_stock(spec)

    def export(self, spec: RunSpec, result: Result | None) -> Mapping[str, str]:
        return {} if _is_stock(spec) else export.files(spec)  # the stock wrapper runs no DeepSpeed engine

    def describe(self, spec: RunSpec) -> dict[str, Any]:
        return stock.describe(spec.arch) if _is_stock(spec) else super().describe(spec)

    def command(self, spec: RunSpec, folder: Path) -> Command:
        # DeepSpeed would spend minutes compiling Muon's update for a CPU.
        eager = {"TORCHDYNAMO_DISABLE": "1"} if spec.device == "cpu" and switch(spec, "optimizer") == "muon" else {}
        return Command(
            [interpreter(spec), "-m", "runner.engines.autosp.worker"],
            env={"DS_ACCELERATOR": spec.device or "cpu", "HF_HUB_OFFLINE": "1", **eager},
            job=asdict(stock.job(spec) if _is_stock(spec) else ulysses.job(spec)),
        )

    def traceable(self, spec: RunSpec) -> Traceable | None:
        if _is_stock(spec):
            return None
        # Its trace has FlashAttention in that place.
        capped = spec.arch.family == "gemma2" and spec.device != "cpu" and spec.precision != "fp32"
        return Traceable(spec, ["FlexAttention"] * capped, sharing_key(spec))

    def rehearsal(self, spec: RunSpec, folder: Path) -> Command:
        ranks = ranks_that_differ(vars(spec))
        return rehearsal_command(spec, "runner.engines.autosp.worker_rehearsal", self.command(spec, folder), ranks)

    def collect(self, spec: RunSpec, folder: Path) -> Measurement:
        if _is_stock(spec):
            return collect_steps(spec, folder, flops=stock.flops(spec))
        return super().collect(spec, folder)


def _is_stock(spec: RunSpec) -> bool:
    return AutoSPOptions.of(spec).strategy == "stock"
