"""`import LOG OVERRIDES`"""

from pathlib import Path

from runner.cli.compose import one_request
from runner.cli.finish import finish
from runner.cli.verbs.parser import parser_for
from runner.core.errors import BadInput
from runner.core.overrides import key_of
from runner.core.paths import own_configs
from runner.core.progress import progress_shown
from runner.core.result import Result
from runner.core.secrets import refuse_secrets
from runner.core.store import write_result
from runner.core.sweep import refuse_used
from runner.engines.logs.megatron import read_megatron_log
from runner.engines.megatron.described import ENGINE
from runner.engines.megatron.imported import FOR_PREDICTION, import_log
from runner.reporting.console import console, printable


def main(argv: list[str]) -> int:
    parser = parser_for("import")
    parser.add_argument("log", type=Path, metavar="LOG", help="what Megatron printed; it may be gzipped")
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE", help="what the log does not say, and out=DIR")
    arguments = parser.parse_args(["--help"] if {"-h", "--help"} & set(argv) else argv[:1])
    arguments.overrides = argv[1:]  # with the flags of a run, such as --config-dir
    if not arguments.log.exists():
        raise BadInput(f"{arguments.log} does not exist. Give the log first: `import LOG key=value ...`.")
    names_engine = any(key_of(override) == "engine" for override in arguments.overrides)
    request, options = one_request([*[f"engine={ENGINE}"] * (not names_engine), *arguments.overrides], "import")
    options.refuse_all_but(verb="import")
    refuse_secrets(request.values)
    refuse_used(folder := options.folder())

    with progress_shown():
        result = import_log(arguments.log, read_megatron_log(arguments.log), request.values, request.explicit_keys)
    result.environment.update({"own_configs": configs} if (configs := own_configs()) else {})
    write_result(folder, result.model_copy(update={"overrides": list(request.overrides)}))
    console.print(printable(f"Imported from {arguments.log}: these are the log's figures, and nothing ran here."))
    code = finish(folder, tracking=options.tracking)
    if advice := _what_to_add(result):
        console.print(printable(advice))
    return code


def _what_to_add(result: Result) -> str | None:
    if "unmodelled" in result.method:  # no key would help, and the summary names the reason
        return None
    unstated = result.method.get("unstated")
    use, keys = ("`calibrate`", unstated) if unstated else ("a prediction", FOR_PREDICTION)
    if result.status == "ok" and (missing := [f"{key}=" for key in keys if key not in result.spec]):
        return f"For {use}, import it with what the log does not say: {' '.join(missing)}"
    return None
