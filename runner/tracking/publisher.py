"""The process that publishes a folder: `python -m runner.tracking.publisher FOLDER OPTIONS [--follow]`.

With `--follow` it sends a running sweep's new results each time that a line of its input gives it leave: the line is
the reading of `time.monotonic` at which that ends.
"""

import os
import select
import shlex
import signal
import sys
import time
import traceback
from pathlib import Path

from runner.core.errors import BadInput
from runner.core.secrets import scrub
from runner.core.sweep import Sweep
from runner.reporting.console import command, printable
from runner.tracking.charts import overview
from runner.tracking.client import Client
from runner.tracking.options import Tracking
from runner.tracking.source import Source, of_sweep, read_source

PATIENCE_S = 120
"""For any one step. After that the alarm ends this process, wherever W&B's library is stuck."""
PATIENCE_S_PER_ROW = 0.02


def publish(folder: Path, options: Tracking) -> None:
    source = read_source(folder)
    client = Client(folder, options, source.identity)
    if client.disabled:
        print("W&B: nothing was published, since its mode is `disabled`.")
        return
    chosen, sent = source.chosen(options.most_unmeasured), 0
    for place, result in chosen.items():
        signal.alarm(PATIENCE_S)
        with client.ledger.locked():
            sent += client.send_point(place, result, source)
    everything = source.layouts or list(source.results.values())
    seen = (
        overview(everything, source.shared_overrides, list(source.tuned.values()), source.summary)
        if everything and not source.single
        else None
    )
    if seen:
        signal.alarm(round(PATIENCE_S + PATIENCE_S_PER_ROW * len(seen.rows)))
        with client.ledger.locked():
            sent += client.send_overview(seen)
    _tell(client, source, len(chosen) + bool(seen), sent)
    if len(chosen) < len(source.results):
        print(
            f"  {len(source.results) - len(chosen):,} points that never ran are only in the sweep's table. "
            "`publish --most-unmeasured N` gives more of them a run."
        )
    if seen and client.online:
        signal.alarm(PATIENCE_S)
        with client.ledger.locked():
            print(f"  Dashboard: {client.save_dashboard(seen)}")


def _tell(client: Client, source: Source, runs: int, sent: int) -> None:
    count = f"{runs} {'offline ' * (not client.online)}run{'s' * (runs != 1)} ({sent} new or changed)"
    print(printable(f"W&B: {count} in project {client.project}, group {client.group}."))
    for fault in source.faults:
        print(printable(f"  Left out: {fault}"))
    where = shlex.quote(str(client.folder))
    if not client.online:
        upload = "Upload them" if client.asked_offline else "There is no login. After `wandb login`, upload them"
        print(f"  {upload} with: wandb sync {where}/wandb/offline-run-*")
        if not source.single:
            print(f"  Or, online, with the dashboard: {command(['publish', str(client.folder)])}")
    elif url := client.ledger.get("url"):
        print(f"  {url}")


def follow(folder: Path, options: Tracking) -> None:
    sweep = Sweep.open(folder)
    client, done = Client(folder, options, sweep.identity), set[str]()
    signal.alarm(0)
    while not client.disabled and (said := os.read(0, 2**16)):
        source, until = of_sweep(sweep), float(said.split()[-1])
        for place, result in source.chosen(options.most_unmeasured).items():
            if time.monotonic() > until or select.select([0], [], [], 0)[0]:
                break
            if place not in done:
                signal.alarm(PATIENCE_S)
                with client.ledger.locked():
                    client.send_point(place, result, source)
                signal.alarm(0)
                done.add(place)


def main(folder: str, options: str, *flags: str) -> int:
    signal.alarm(PATIENCE_S)
    try:
        (follow if flags else publish)(Path(folder), Tracking.model_validate_json(options))
    except BadInput as error:
        print(f"error: {error}")
        return 2
    except Exception as error:
        print(scrub(traceback.format_exc()), file=sys.stderr)
        print(scrub(printable(f"W&B: {type(error).__name__}: {error!s:.300}")), flush=True)
        os._exit(1)  # or wandb would go on trying, at exit, to finish the run
    return 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
