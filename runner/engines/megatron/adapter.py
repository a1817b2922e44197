"""The Megatron engine, as the launcher sees it."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from runner.core.errors import Malformed
from runner.core.hf import read_model
from runner.core.layout import fill_degrees
from runner.core.model import Model
from runner.core.presets import read_preset
from runner.core.result import Measurement, Result
from runner.core.software import KERNELS_OFF
from runner.core.spec import RunSpec
from runner.engines.base import FIRST_BLOCKS, Command, Engine, Traceable, interpreter, untouched_default_arch
from runner.engines.collect import collect_steps
from runner.engines.megatron import checks, export, hybrids, rehearsal
from runner.engines.megatron.deepspeed import deepspeed_config
from runner.engines.megatron.extra_args import unmodelled_flags
from runner.engines.megatron.flags import as_argv, measuring_flags, megatron_env, optional_flags, training_flags
from runner.engines.megatron.kernels import check_kernels, choose_kernels, expected_kernels, kernels_of, with_kernels
from runner.engines.megatron.lacking import unsearchable
from runner.engines.megatron.libraries import installed
from runner.engines.megatron.options import MegatronOptions
from runner.engines.megatron.recipes import META_DEVICE_FLAG
from runner.engines.megatron.rules import RULES
from runner.engines.megatron.worker_job import Data, MegatronJob
from runner.engines.trace.job import rehearsal_command
from runner.engines.worker_timing import MOST_SKIPPED_IN_A_ROW

MOST_TIMED_STEPS = 640
"""Where no `iters` is given. Megatron indexes every sample of the run before it starts."""
REHEARSED_STEPS = 3
_CHANGES_WEIGHTS = ("init", "mup", "--spec", "fp8-param")


class Megatron(Engine):
    Options = MegatronOptions
    precisions = ("fp32", "fp16", "bf16", "fp8", "fp4")
    knobs = frozenset(
        (
            *("tp", "pp", "vpp", "cp", "ep", "dp", "zero", "sequence_parallel", "recompute", "micro_batch"),
            *("first_stage_layers", "last_stage_layers", "expert_tp", "shard_group"),
            *("recompute_layers", "recompute_modules"),
            *("precision", "global_batch", "seq_len"),
            "visual_tokens",  # resolved to 0 for a text model, and a tower is refused
        )
    )
    blocks = FIRST_BLOCKS | {"mtp"} | hybrids.BLOCKS
    rules = RULES
    framework = "megatron"
    preference = 1  # it implements the most knobs
    supports_fake_collectives = True
    packages = ("torch", "megatron-core")
    optional_packages = ("transformer-engine",)
    install = "make engines"

    def defaults(self, given: Mapping[str, Any], typed: Collection[str]) -> Mapping[str, Any]:
        if f"engine.{KERNELS_OFF}" in typed:
            raise Malformed(
                f"engine.{KERNELS_OFF} is filled in for each run. "
                "Switch a kernel off by its own key, such as engine.transformer_engine=false."
            )
        defaults: dict[str, Any] = {}
        if untouched_default_arch(given["arch"], typed):
            defaults["arch"] = read_model(read_preset("arch", "gpt", Model))
        arch = defaults.get("arch", given["arch"])
        if arch.experts and given.get("tp", 1) > 1 and not given["engine"].deepspeed:
            defaults["sequence_parallel"] = True
        if given.get("vpp", 1) > 1 and not given.get("global_batch"):  # the fewest micro-batches that it takes
            fill_degrees(layout := dict(given))
            micro_batch = given.get("micro_batch", arch.typical.micro_batch)
            defaults |= {"global_batch": layout["dp"] * given.get("pp", 1) * micro_batch, "micro_batch": micro_batch}
        return defaults

    def pinned(self, spec: RunSpec) -> RunSpec:
        return spec if spec.device == "cpu" else with_kernels(spec, expected_kernels(spec))

    def needs(self, spec: RunSpec) -> tuple[str, ...]:
        options = MegatronOptions.of(spec)
        of_checkouts = {"megatron-lm": ("torch",), "megatron-deepspeed": ("torch", "deepspeed")}
        of_muon = ["emerging-optimizers"] * (options.optimizer == "muon")
        return *of_checkouts.get(options.kind, self.packages), *of_muon, *hybrids.packages(spec.arch)

    def searchable(self, spec: RunSpec) -> Collection[str]:
        return {*super().searchable(spec)} - unsearchable(spec)

    def diagnose(self, versions: Mapping[str, str], vendor: str | None) -> list[str]:
        if vendor is None or "transformer-engine" in versions:
            return []
        fault = "Transformer Engine is absent, so Megatron is slower than in a real job and has no fp8 or cp."
        if vendor == "amd":  # PyPI's is for CUDA alone
            return [f"{fault} AMD's training containers have it. In one, run `meshrunner doctor engine.python=PATH`."]
        return [f"{fault} Run `make engines DEVICE=cuda`."]

    def predictable(self, spec: RunSpec) -> bool:
        """With random weights, a router that is left alone sends nearly all tokens to a few experts."""
        return super().predictable(spec) and (not spec.arch.experts or MegatronOptions.of(spec).balances)

    def unmodelled(self, spec: RunSpec) -> Sequence[str]:
        """Of the options that are no switch of Software, only dropout changes a step's cost."""
        dropout = getattr(spec.engine, "dropout", 0)
        return [f"engine.dropout={dropout:g}"] * (dropout > 0) + unmodelled_flags(spec)

    def describe(self, spec: RunSpec) -> dict[str, Any]:
        return {} if unmodelled_flags(spec) else super().describe(spec)

    def check(self, spec: RunSpec) -> None:
        checks.check(spec)
        options = MegatronOptions.of(spec)
        if options.data:
            from runner.engines.megatron.data import check_source  # late: it needs numpy

            check_source(_data(spec, options))

    def export(self, spec: RunSpec, result: Result | None) -> Mapping[str, str]:
        return export.files(spec)

    def real_command(self, spec: RunSpec, folder: Path) -> Command:
        return Command(export.real_argv(spec, folder), env=megatron_env(spec))

    def command(self, spec: RunSpec, folder: Path) -> Command:
        # This runs in the job, whose packages may not be those that the submitting side expected.
        check_kernels(spec, libraries := installed(spec))
        return self._worker(with_kernels(spec, choose_kernels(spec, libraries)))

    def traceable(self, spec: RunSpec) -> Traceable | None:
        return None if self.untraced(spec) else rehearsal.traceable(spec)

    def untraced(self, spec: RunSpec) -> Sequence[str]:
        part = hybrids.gpu_only(spec.arch)
        of_gpus = [f"{part.replace('A ', 'a ', 1)}, which only Transformer Engine builds"] if part else []
        return ["Megatron-DeepSpeed"] if MegatronOptions.of(spec).deepspeed else of_gpus

    def rehearsal(self, spec: RunSpec, folder: Path) -> Command:
        """Megatron first validates the real run's flags, where the trace has others."""
        traced, lacks, _ = rehearsal.traceable(spec)
        short = {"warmup": 0, "iters": REHEARSED_STEPS}
        command, real = (self._worker(run.model_copy(update=short)) for run in (traced, spec))
        job = {**command.job, "weights_by_name": False, "data": asdict(Data(None, spec.arch.vocab))}
        job["flags"] = [*job["flags"], "--num-workers", "0"]
        job["extra_args"] = rehearsal.traced_extra_args(spec)
        differs = lacks or job["extra_args"] != real.job["extra_args"]
        real_flags = [*real.job["flags"], *real.job["extra_args"]] if differs else None
        module, ranks = "runner.engines.megatron.worker_rehearsal", rehearsal.ranks_that_differ(spec)
        command = rehearsal_command(spec, module, replace(real, job=job), ranks)
        return replace(command, job={**command.job, "real_flags": real_flags})

    def _worker(self, spec: RunSpec) -> Command:
        options, kernels = MegatronOptions.of(spec), kernels_of(spec)
        method: dict[str, Any] = {} if spec.device == "cpu" else {KERNELS_OFF: kernels.off}
        method |= {"routing": "balanced" if options.balances else "router"} if spec.arch.experts else {}
        skipped = 2 * MOST_SKIPPED_IN_A_ROW * (spec.precision == "fp16")
        steps = max(spec.warmup + (spec.iters or MOST_TIMED_STEPS) + skipped, options.lr_warmup_iters) + 1
        flags = as_argv(training_flags(spec) | measuring_flags(spec, steps))
        own_init = (
            options.deepspeed or options.fp8_params or META_DEVICE_FLAG in flags or bool(hybrids.gpu_only(spec.arch))
        )
        own_init = own_init or any(part in flag for flag in options.extra_flags for part in _CHANGES_WEIGHTS)
        job = MegatronJob(
            kind=options.kind,
            code_base=options.code_base,
            packages=self.needs(spec),
            flags=flags,
            optional_flags=optional_flags(options),
            extra_args=options.extra_args,
            deepspeed=deepspeed_config(spec),
            transformer_engine=kernels.transformer_engine,
            flash_attention=kernels.flash_attention,
            weights_by_name=not own_init,
            data=_data(spec, options),
            method=method,
            traced_ranks=rehearsal.ranks_that_differ(spec) if options.profile else (),
        )
        argv = [interpreter(spec), "-m", "runner.engines.megatron.worker"]
        return Command(argv, env=megatron_env(spec), job=asdict(job))

    def collect(self, spec: RunSpec, folder: Path) -> Measurement:
        measured = collect_steps(spec, folder, None if self.unmodelled(spec) else "model")
        if flops := measured.method.get("megatron_step_flops"):
            measured.metrics["megatron_tflops_per_gpu"] = flops / spec.gpus / 1e12 / measured.metrics["step_time_s"]
        return measured


def _data(spec: RunSpec, options: MegatronOptions) -> Data:
    return Data(
        source=options.data,
        vocab=spec.arch.vocab,
        text_key=options.text_key,
        tokenizer=options.tokenizer,
        cache=options.cache,
        download_limit_s=options.download_limit_s,
    )
