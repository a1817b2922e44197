"""Meshrunner from Python. Each function takes what the command line does, as words, as keywords or as both.

    api.run("engine.loss_tile=0", arch="qwen2vl", sp=2).metrics["step_time_s"]

Bad input raises BadInput. A run that fails does not raise: its status says how it ended.
"""

import os
import signal
import subprocess
import sys
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from runner.cli.command_options import CommandOptions
from runner.cli.compose import one_request
from runner.cli.overrides import spelled, split
from runner.core.errors import BadInput
from runner.core.result import Result
from runner.core.store import RESULT_FILE, read_result
from runner.core.sweep import TABLE_FILE, load_results
from runner.launch.rank import die_with_parent
from runner.reporting.results_table import result_rows
from runner.resolve.freeze import Cluster, freeze

if TYPE_CHECKING:
    import pandas as pd

__all__ = ["BadInput", "Result", "estimate", "load", "plan", "run", "sweep"]


def run(*words: str, **keys: Any) -> Result:
    """Measures one run, under any launcher, and waits for it."""
    folder = _command([], words, keys)
    if not (folder / RESULT_FILE).exists():
        raise BadInput(f"{folder} has no single result: it was a sweep, a dry run or not waited for. Use load().")
    return read_result(folder)


def sweep(*words: str, **keys: Any) -> "pd.DataFrame":
    """Measures a sweep, and gives a row a point. A keyword whose value is a list, tuple or range is swept."""
    swept = {
        key: values
        for key, values in keys.items()
        if isinstance(values, list | tuple | range) and not CommandOptions.owns(key)
    }
    axes = [f"{key}={','.join(map(_spelled, values))}" for key, values in swept.items()]
    return load(_command(["-m"], [*words, *axes], {key: value for key, value in keys.items() if key not in swept}))


def estimate(*words: str, **keys: Any) -> dict[str, Any]:
    """The `predicted` block of `engine=estimator`. It starts no process and writes no file."""
    request, controls = one_request([*_words(words, keys), "engine=estimator"])
    controls.refuse_all_but("prune", "dry_run", "repeats", verb="estimate")
    (point,) = freeze([request], Cluster.of([request]))
    if point.status == "invalid":
        raise BadInput(point.reason)
    return point.predicted


def plan(*words: str, **keys: Any) -> "pd.DataFrame":
    """Ranks the layouts, and gives a row each, the best first."""
    return load(_command(["plan"], words, keys))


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


def _spelled(value: object) -> str:
    return spelled(value, from_python=True)


def _words(words: Sequence[str], keys: Mapping[str, Any]) -> list[str]:
    given = {key: value for key, value in keys.items() if value is not None}
    return [*words, *(f"{key}={value if key == 'out' else _spelled(value)}" for key, value in given.items())]


def _own_session() -> None:
    """Ctrl-C reaches the command once, through us; and so does our death."""
    os.setsid()
    die_with_parent(signal.SIGINT)


def _command(verb: Sequence[str], words: Sequence[str], keys: Mapping[str, Any]) -> Path:
    """In a process of its own, since a command takes over signals and Hydra's global state."""
    typed = _words(words, keys)
    folder = CommandOptions(out=split(typed).out).folder()
    command = [sys.executable, "-P", "-m", "runner", *verb, *typed, f"out={folder}"]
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
