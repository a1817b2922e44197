"""`--help`, made without starting Hydra."""

import importlib.metadata
import textwrap

from runner.cli.verbs import VERBS
from runner.core.paths import group_options

GROUPS = ("arch", "parallelism", "precision", "engine", "launcher", "workload", "hardware", "tracking")
_EXAMPLES = """\
  python -m runner arch=qwen2vl sp=2                  one measured run, here
  python -m runner -m arch=qwen2vl,internvl sp=1,2    a sweep, here
  python -m runner -m arch=qwen2vl-7b seq_len=65536 sp=2,4,8 launcher=slurm
  python -m runner engine=estimator arch=llama3-70b hardware=h100-80gb gpus=256 tp=4 pp=4
  python -m runner plan arch=llama3-70b hardware=h100-80gb gpus=256"""
_KEYS = """\
  tp pp vpp cp sp ep dp gpus    parallel degrees; gpus = tp*pp*cp*sp*dp, so give gpus or dp
  zero recompute sequence_parallel micro_batch
  seq_len global_batch visual_tokens images           train and forward
  batch input_len output_len                          generate
  rate concurrency requests length_spread max_ttft_s max_tpot_s     serve, with input_len and output_len
  iters warmup                  fixed counts; by default timing stops when its interval is tight
  budget_s time_limit_s seed device calibration env.NAME
  out prune dry_run             the folder; whether to skip what cannot fit; start nothing
  repeats paired points cases   sweeps beyond a grid; cases=[[8,512,128],...] is batch, input_len, output_len
  each_node                     run on each node of a partition or hostfile, and name the slow ones
  margin chance max_runs max_gpu_hours runs_a_round   when tune stops, and how many runs start together
  arch.KEY engine.KEY launcher.KEY hardware.KEY       a group's own keys
  Values may be written as in seq_len=128k total_tokens=15T time_limit_s=10m precision=bfloat16 hardware=H100."""
_FLAGS = """\
  -m, --multirun       sweep over comma-separated values
  --config-dir DIR     your own YAML files, in DIR/arch, DIR/hardware and so on (or set MESHRUNNER_CONF)
  --cfg job            show the composed config and run nothing
  -sc install=bash     shell completion, for bash, zsh or fish: eval "$(meshrunner -sc install=bash)"
  --hydra-help         Hydra's other flags"""


def version_text() -> str:
    return f"Meshrunner {importlib.metadata.version('meshrunner')}"


def help_text() -> str:
    verbs = "\n".join(f"  {f'{name} {verb.takes}':38}{verb.does}" for name, verb in VERBS.items())
    groups = "\n".join(
        textwrap.fill(
            " ".join(options), 110, initial_indent=f"  {group:13}", subsequent_indent=" " * 15, break_on_hyphens=False
        )
        for group in GROUPS
        if (options := group_options(group))
    )
    sections = {
        "Examples": _EXAMPLES,
        "Verbs": verbs,
        "Groups (group=option)": groups,
        "Keys (key=value)": _KEYS,
        "Flags": _FLAGS,
    }
    opening = "Meshrunner predicts, measures and compares parallel layouts of large models."
    usage = "usage: python -m runner [VERB] [-m] [KEY=VALUE ...]"
    closing = "Exit code: 0 done, 1 a run failed, 2 bad input."
    return "\n\n".join([opening, usage, *(f"{title}:\n{body}" for title, body in sections.items()), closing])
