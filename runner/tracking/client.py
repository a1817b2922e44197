"""Talks to W&B, or writes its offline runs. Import it only in the environment that `process` prepares."""

import contextlib
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import wandb

from runner.core.result import SUCCESSES, Result
from runner.tracking import content
from runner.tracking.charts import FRONT, Overview, Row, front
from runner.tracking.ledger import Ledger
from runner.tracking.options import Tracking
from runner.tracking.source import Source, digest

DEFAULT_PROJECT = "meshrunner"
ANSWER_S = 20
UPLOAD_S = 90
MOST_CHART_POINTS = 2000

# W&B would otherwise describe the submitting machine, its packages, code and console, none of which is the run's.
_NOTHING_BUT_RESULTS: dict[str, Any] = {
    "x_disable_stats": True,
    "x_disable_meta": True,
    "x_disable_machine_info": True,
    "x_save_requirements": False,
    "disable_git": True,
    "disable_code": True,
    "save_code": False,
    "sagemaker_disable": True,
    "console": "off",
    "host": "",
    "symlink": False,
}


class Client:
    def __init__(self, folder: Path, options: Tracking, identity: str) -> None:
        timeouts = {"init_timeout": ANSWER_S, "finish_timeout": UPLOAD_S, "finish_timeout_raises": True}
        settings = wandb.setup(wandb.Settings(**_NOTHING_BUT_RESULTS, **timeouts, silent=True)).settings
        self.folder, self._tags = folder, [*options.tags, *(settings.run_tags or ())]
        self.project, self.entity = (
            options.project or settings.project or DEFAULT_PROJECT,
            options.entity or settings.entity,
        )
        self.disabled = settings.mode == "disabled"
        self.asked_offline = options.offline or settings.mode in ("offline", "dryrun")
        self.online = not (self.disabled or self.asked_offline) and wandb.login(prompt=False, verify=False)
        server = settings.base_url if self.online else "offline"
        chosen = options.group or settings.run_group
        self.ledger = Ledger(folder / "wandb" / "published" / digest(server, self.entity, self.project, chosen))
        # Kept, so that a folder which is renamed stays one group.
        self.group = self.ledger.get("group") or self.ledger.put("group", chosen or f"{folder.name:.100}-{identity:.8}")
        self._seed = identity, chosen

    def send_point(self, place: str, result: Result, source: Source) -> bool:
        """Says whether there was anything new to send."""
        tuned = source.tuned.get(place, {})
        run_id, fingerprint = digest(self._seed, place), digest(result.model_dump_json(), *filter(None, [tuned]))
        if self.ledger.get(run_id) == fingerprint:
            return False
        name, tags = content.name(result, source.shared_overrides), [result.status, content.kind(result)]
        with self._run(run_id, name, "point", tags, content.config(result), result.status in SUCCESSES) as run:
            run.define_metric("steps/*", summary="none")
            for step, values in content.history(result):
                run.log(values, step=step)
            summary = content.summary(result) | tuned
            for key in {"reason"} & set(run.summary.keys()) - set(summary):  # left by an attempt that failed
                del run.summary[key]
            run.summary.update(summary)
        self.ledger.put(run_id, fingerprint)
        return True

    def send_overview(self, seen: Overview) -> bool:
        run_id, fingerprint = digest(self._seed), digest(seen.rows, *filter(None, [seen.summary]))
        if self.ledger.get(run_id) == fingerprint:
            return False
        drawn: dict[str, Any] = {"results": _table(seen.rows, list(dict.fromkeys(k for row in seen.rows for k in row)))}
        for number, chart in enumerate(seen.charts):
            rows, draw = (front(chart), wandb.plot.line) if chart.section == FRONT else (chart.rows, wandb.plot.scatter)
            step = -(-len(rows) // MOST_CHART_POINTS)
            title = f"The front: {chart.title}" if chart.section == FRONT else chart.title
            drawn[f"charts/{number}"] = draw(
                _table(rows[::step], ["point", chart.x, chart.y]), chart.x, chart.y, title=title
            )
        with self._run(run_id, f"{self.group:.100} (all points)", "sweep", ["sweep"], {}, True) as run:
            run.log(drawn)
            statuses = [row["status"] for row in seen.rows]
            run.summary.update({f"points/{status}": statuses.count(status) for status in set(statuses)})
            run.summary.update({"points/all": len(statuses), **seen.summary})
        self.ledger.put(run_id, fingerprint)
        return True

    def save_dashboard(self, seen: Overview) -> str:
        """Its address. It is saved again only where the data calls for other panels, so users' edits mostly stay."""
        panels = digest([chart.title for chart in seen.charts], seen.varied, seen.outcomes, seen.series, *seen.summary)
        if not (url := self.ledger.get("dashboard")) or self.ledger.get("panels") != panels:
            from runner.tracking.dashboard import dashboard  # late: it takes a second, and needs a server

            made = dashboard(seen, self.ledger.get("entity") or "", self.project, self.group)
            if url:
                made, sections = type(made).from_url(url), made.sections
                made.sections = sections
            url = self.ledger.put("dashboard", made.save().url)
            self.ledger.put("panels", panels)
        return url

    @contextlib.contextmanager
    def _run(
        self, run_id: str, name: str, job_type: str, tags: Sequence[str], config: dict[str, Any], succeeded: bool
    ) -> Iterator[wandb.Run]:
        if not self.online:  # an offline run cannot be resumed, so it is written anew
            for stale in self.folder.glob(f"wandb/offline-run-*-{run_id}"):
                shutil.rmtree(stale)
        run = wandb.init(
            id=run_id,
            name=name,
            entity=self.entity,
            project=self.project,
            group=self.group,
            job_type=job_type,
            tags=[*tags, *self._tags],
            config=config,
            dir=self.folder,
            mode="online" if self.online else "offline",
            resume="allow" if self.online else None,
            allow_val_change=True,
            reinit="create_new",
            settings=wandb.Settings(**_NOTHING_BUT_RESULTS, use_dot_wandb=False),
        )
        yield run
        entity, url = run.entity, self.online and run.url
        run.finish(exit_code=int(not succeeded))
        if url:
            self.ledger.put("entity", entity)
            self.ledger.put("url", url)


def _table(rows: Sequence[Row], columns: list[str]) -> wandb.Table:
    wandb.Table.MAX_ROWS = wandb.Table.MAX_ARTIFACT_ROWS
    return wandb.Table(columns=[*columns], data=[[row.get(column) for column in columns] for row in rows])
