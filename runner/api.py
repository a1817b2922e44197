"""Meshrunner from Python. Each function takes what the command line does, as strings, as keywords or as both.

    api.run("engine.loss_tile=0", arch="qwen2vl", sp=2).metrics["step_time_s"]

Bad input raises BadInput. A run that fails does not raise: its status says how it ended.
"""

import contextlib
import os
import signal
import subprocess
import sys
import warnings
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from runner.cli.argv import config_flags, parse_argv
from runner.cli.command_options import CommandOptions
from runner.cli.compose import one_request
from runner.cli.finish import finish
from runner.cli.overrides import format_for_hydra
from runner.cli.verbs.export import write_export
from runner.cli.verbs.plan import write_plan
from runner.core.errors import BadInput
from runner.core.overrides import by_key
from runner.core.paths import CONF_VARIABLE
from runner.core.result import Result
from runner.core.spec import RunSpec
from runner.core.store import RESULT_FILE, read_result
from runner.core.sweep import TABLE_FILE, load_results
from runner.launch.rank import die_with_parent
from runner.planning import space
from runner.reporting.console import console
from runner.reporting.results_table import result_rows
from runner.resolve.freeze import Cluster, freeze, spec_of
from runner.resolve.profile_snapshot import forget_snapshots
from runner.resolve.request import Request

if TYPE_CHECKING:
    import pandas as pd

__all__ = [
    "BadInput",
    "Result",
    "estimate",
    "explain",
    "export",
    "load",
    "plan",
    "rehearse",
    "run",
    "search_space",
    "spec",
    "sweep",
]
_ESTIMATOR = "estimator"


def run(*overrides: str, **keys: Any) -> Result:
    """Measures one run, under any launcher, and waits for it."""
    return _single_result(_command([], overrides, keys))


def rehearse(*overrides: str, **keys: Any) -> Result:
    """Traces one run on this machine, with no GPU. Its figures are in `traced`."""
    return _single_result(_command(["rehearse"], overrides, keys))


def sweep(*overrides: str, rehearse: bool = False, **keys: Any) -> "pd.DataFrame":
    """Measures or rehearses a sweep, and gives a row a point. A keyword with a list, tuple or range is swept."""
    swept = {
        key: values
        for key, values in keys.items()
        if isinstance(values, list | tuple | range) and not CommandOptions.owns(key)
    }
    axes = [f"{key}={','.join(map(_formatted, values))}" for key, values in swept.items()]
    fixed = {key: value for key, value in keys.items() if key not in swept}
    return load(_command(["rehearse"] * rehearse + ["-m"], [*overrides, *axes], fixed))


def estimate(*overrides: str, **keys: Any) -> dict[str, Any]:
    """The `predicted` block of `engine=estimator`. It starts no process and writes no file."""
    argv = _argv(overrides, keys)
    if (engine := by_key(argv).get("engine", _ESTIMATOR)).lower() != _ESTIMATOR:
        raise BadInput(f"engine={engine[:80]} means nothing to `estimate`. Name the software with engine.framework=.")
    with _own_environment():
        request = _request([*argv, f"engine={_ESTIMATOR}"], "estimate")
        (point,) = freeze([request], Cluster.of([request]))
    if point.status == "invalid":
        raise BadInput(point.reason)
    return point.predicted


def spec(*overrides: str, **keys: Any) -> RunSpec:
    """The validated spec of one run, with every default filled in. It starts no run and writes no file."""
    with _own_environment():
        request = _request(_argv(overrides, keys), "spec")
        return spec_of(request, Cluster.of([request]))


def search_space(*overrides: str, **keys: Any) -> space.SearchSpace:
    """What `plan` would search, for `runner.planning.search.search`. With no engine given, it is the winner's."""
    # Late: they need numpy.
    from runner.planning.contenders import searches
    from runner.planning.ranking import Ranking

    with _own_environment():
        return Ranking(searches(space.search_space(_request(_argv(overrides, keys), "plan")))[0]).lead.space


def plan(*overrides: str, **keys: Any) -> "pd.DataFrame":
    """Ranks the layouts, and gives a row each, the best first. It writes the folder that the command does.

    With a list for `hardware` or `gpus`, or with `deadline_days`, a row is the best layout of one cluster.
    """
    with _own_environment(), console.capture():
        folder, options = write_plan(argv := _argv(overrides, keys))
        finish(folder, tracking=options.tracking, flags=config_flags(argv))
    return load(folder)


def explain(source: str | os.PathLike[str], *overrides: str, **keys: Any) -> dict[str, Any]:
    """What explain.json holds, for a script, config, log, trace or result. A script's arguments follow "--"."""
    from runner.cli.verbs.explain import write_explanation  # late: it needs numpy

    with _own_environment():
        return write_explanation([os.fspath(source), *_argv((), keys), *overrides])[0].model_dump(mode="json")


def export(*overrides: str, **keys: Any) -> list[Path]:
    """Writes what a real job needs to run one layout, and gives the files."""
    with _own_environment():
        return write_export(_argv(overrides, keys))[1]


def load(folder: str | os.PathLike[str]) -> "pd.DataFrame":
    """A run, sweep or plan, with the columns of results.csv. `attrs["folder"]` says where it is."""
    import pandas as pd

    folder = Path(folder)
    results, faults = load_results(folder)
    for fault in faults:
        warnings.warn(fault, stacklevel=2)
    if results:
        frame = pd.DataFrame(result_rows(folder, results))
    elif (folder / TABLE_FILE).exists():
        frame = pd.read_csv(folder / TABLE_FILE)
    else:
        raise BadInput(f"{folder} holds no results.")
    frame.attrs["folder"] = folder
    return frame


def _single_result(folder: Path) -> Result:
    if not (folder / RESULT_FILE).exists():
        raise BadInput(f"{folder} has no single result: it was a sweep, a dry run or not waited for. Use load().")
    return read_result(folder)


def _formatted(value: object) -> str:
    return format_for_hydra(value, from_python=True)


def _argv(overrides: Sequence[str], keys: Mapping[str, Any]) -> list[str]:
    given = {key: value for key, value in keys.items() if value is not None}
    return [*overrides, *(f"{key}={value if key == 'out' else _formatted(value)}" for key, value in given.items())]


def _request(argv: Sequence[str], verb: str) -> Request:
    request, options = one_request(argv, verb)
    options.refuse_all_but("prune", "dry_run", "repeats", verb=verb)  # these change no spec and no prediction
    return request


@contextlib.contextmanager
def _own_environment() -> Iterator[None]:
    """`--config-dir` holds for one call only, and so does the choice of timings: `profile` may add to them."""
    forget_snapshots()
    before = os.environ.get(CONF_VARIABLE)
    try:
        yield
    finally:
        os.environ.pop(CONF_VARIABLE, None)
        os.environ.update({} if before is None else {CONF_VARIABLE: before})


def _own_session() -> None:
    """Ctrl-C reaches the command once, through us; and so does our death."""
    os.setsid()
    die_with_parent(signal.SIGINT)


def _command(flags: Sequence[str], overrides: Sequence[str], keys: Mapping[str, Any]) -> Path:
    """In a process of its own, since a command takes over signals and Hydra's global state."""
    argv = _argv(overrides, keys)
    with _own_environment():
        folder = CommandOptions(out=parse_argv(argv).out).folder()
    command = [sys.executable, "-P", "-m", "runner", *flags, *argv, f"out={folder}"]
    with subprocess.Popen(
        command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True, preexec_fn=_own_session
    ) as process:
        try:
            said = process.communicate()[1]
        except KeyboardInterrupt:
            process.send_signal(signal.SIGINT)
            process.communicate()
            raise
    if process.returncode == 2:
        raise BadInput(said.strip().removeprefix("error: "))
    if process.returncode and said and not folder.exists():
        raise RuntimeError(said.strip())
    return folder
