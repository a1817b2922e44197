"""`explain SCRIPT|CONFIG|LOG|DIR [OVERRIDES] [-- ARGUMENTS]`"""

import argparse
from collections.abc import Sequence
from pathlib import Path

from runner.cli.compose import one_request
from runner.cli.verbs.parser import add_ignore_option, parser_for
from runner.core.errors import BadInput
from runner.core.overrides import key_of
from runner.core.progress import progress_shown
from runner.core.secrets import refuse_secrets
from runner.core.store import RESULT_FILE, read_result
from runner.engines.deepspeed_config import parse_config
from runner.engines.logs.text import opened
from runner.engines.megatron.described import ENGINE
from runner.explaining import sources
from runner.explaining.explain import explain, explain_trace
from runner.explaining.explanation import EXPLANATION_FILE, Explanation
from runner.planning.space import estimator_name
from runner.reporting.explain_table import show_explanation
from runner.resolve.request import Request

LARGEST_JSON = 2**30
_SCRIPTS = (".sh", ".bash", ".slurm", ".sbatch", ".sub", ".job", ".batch")


def main(argv: list[str]) -> int:
    with progress_shown():
        explanation, path = write_explanation(argv)
    show_explanation(explanation, path)
    return 0


def write_explanation(argv: Sequence[str]) -> tuple[Explanation, Path]:
    """It shows nothing."""
    own = argv[: argv.index("--")] if "--" in argv else argv
    parsed, overrides = _parser(full=bool({"-h", "--help"} & set(own))).parse_known_args(own)
    source = parsed.source.parent if parsed.source.name == RESULT_FILE else parsed.source
    if not source.exists():
        raise BadInput(f"{source} does not exist. Give a script, config, log or folder first, and then overrides.")
    kind = _kind(source)
    if own is not argv and kind != "script":
        raise BadInput(f"What follows -- is a script's arguments, and {source} is no script.")
    engine = estimator_name() if kind == "json" else ENGINE
    named = [f"engine={engine}"] * all(key_of(override) != "engine" for override in overrides)
    request, options = one_request([*named, *overrides], "explain")
    options.refuse_all_but(verb="explain")
    if any(key_of(override).startswith("tracking") for override in overrides):
        raise BadInput("tracking= means nothing to `explain`, which has no result to publish. Leave it out.")
    refuse_secrets(request.values)
    if ((folder := options.folder()) / EXPLANATION_FILE).exists():
        raise BadInput(f"out={folder} holds {EXPLANATION_FILE} already. Give a new folder.")
    request = Request([override for override in request.overrides if override not in named], request.values)
    explanation = _explained(source, kind, request, argv[len(own) + 1 :], parsed.ignore)
    return explanation, explanation.write(folder)


def _parser(*, full: bool) -> argparse.ArgumentParser:
    parser = parser_for("explain")
    parser.allow_abbrev, parser.epilog = False, "What follows -- is the script's own arguments. See docs/explain.md."
    parser.add_argument(
        "source",
        type=Path,
        metavar="SOURCE",
        help="a Megatron launch script or log, a DeepSpeed config, a result's folder, or a trace of torch.profiler's",
    )
    if full:  # otherwise they go to Hydra, with the flags of a run
        parser.add_argument("OVERRIDES", nargs="*", help="what the source does not say, such as hardware=h100-80gb")
    add_ignore_option(parser, "SETTING", "settings that the estimator does not know, to explain the job without")
    return parser


def _kind(source: Path) -> str:
    if source.is_dir():
        return "folder"
    with opened(source) as file:
        start = file.read(4096).lstrip()
    if source.suffix.lower() in _SCRIPTS or start.startswith(("#!", "#SBATCH")):
        return "script"
    return "json" if ".json" in (suffix.lower() for suffix in source.suffixes) else "log"


def _explained(source: Path, kind: str, request: Request, arguments: Sequence[str], ignored: list[str]) -> Explanation:
    if kind == "script":
        job = sources.job_of_script(source, arguments, request, ignored)
    elif kind == "log":
        job = sources.job_of_log(source, request, ignored)
    elif kind == "folder":
        if not (source / RESULT_FILE).exists():
            raise BadInput(f"{source} holds no {RESULT_FILE}. Give the folder of one run, or of one point of a sweep.")
        job = sources.job_of_result(read_result(source), request, ignored)
    else:
        with opened(source) as file:
            if len(text := file.read(LARGEST_JSON + 1)) > LARGEST_JSON:
                raise BadInput(f"{source} is larger than 1 GiB, the most for a trace. Profile fewer steps.")
        if isinstance(content := parse_config(text, str(source)), dict) and "traceEvents" in content:
            if given := [*request.overrides, *ignored]:
                raise BadInput(f"A trace is shown as it is, so {key_of(given[0])} means nothing to it. Leave it out.")
            return explain_trace(content, str(source))
        job = sources.job_of_config(content, str(source), request, ignored)
    return explain(job, str(source))
