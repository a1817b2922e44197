"""One module a verb, each with `main(argv) -> exit code`."""

from typing import NamedTuple


class Verb(NamedTuple):
    takes: str
    does: str
    module: str | None = None
    """Where its name is not the verb's."""
    one_value: str = "Give one."
    """The way out for a key with several values, since -m is none under a verb."""
    starts_runs: bool = False


VERBS = {
    "plan": Verb(
        "OVERRIDES",
        "rank every valid layout by prediction, or find the GPUs that a deadline needs",
        one_value="Give one, or leave a layout key out and the plan tries all.",
    ),
    "explain": Verb("SCRIPT|LOG|DIR [OVERRIDES]", "say where a job's time and memory go, and what would be faster"),
    "rehearse": Verb("[-m] OVERRIDES", "trace the real engine's step at full size, with no GPU"),
    "export": Verb("OVERRIDES", "write the flags, config or batch script that a real job needs to run a layout"),
    "profile": Verb(
        "OVERRIDES",
        "time operators and collectives here, for the estimator",
        one_value="Give one; `profile` times the shapes around it too.",
        starts_runs=True,
    ),
    "tune": Verb(
        "OVERRIDES",
        "plan, measure the best few, calibrate, and repeat",
        one_value="Give one, or leave a layout key out and `tune` chooses.",
        starts_runs=True,
    ),
    "calibrate": Verb("RUNS.csv|DIR... --out FILE", "fit the estimator to measured runs"),
    "predict": Verb("RUNS.csv --out OUT.csv", "add predictions to a table of runs"),
    "import": Verb("LOG OVERRIDES", "turn a Megatron log from elsewhere into a result", "import_log"),
    "status": Verb("DIR", "show how a run or sweep stands"),
    "resume": Verb("DIR", "run what a sweep still lacks, and wait for it"),
    "cancel": Verb("DIR", "stop a run or sweep"),
    "report": Verb("DIR", "write the HTML report and Markdown summary of a run, sweep or plan"),
    "publish": Verb("DIR", "export a run, sweep or plan to W&B"),
    "compare": Verb("BASE NEW", "check two runs or sweeps for a regression"),
    "doctor": Verb("", "say what works here, and how to get the rest"),
}
