"""The runs of one `profile` command: a point for each part that the store still lacks."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from runner.core.errors import BadInput, Malformed, either
from runner.core.point import Point
from runner.core.record import PluginConfig
from runner.core.spec import PLAIN_LAYOUT, RunSpec
from runner.core.workloads import WORKLOADS
from runner.engines.base import engines_by_preference, interpreter, load_engine
from runner.engines.probe import probe_for
from runner.engines.profile.one_rank import ENGINE
from runner.estimate.measured import store
from runner.estimate.measured.layers import PIECES, layers_timing
from runner.estimate.measured.store import Timing
from runner.launch.base import Launcher
from runner.profiling.collectives import wanted_collectives
from runner.profiling.operators import wanted_operators
from runner.profiling.options import ProfileOptions
from runner.profiling.work import BUDGET_S, Work, cpu_ranks
from runner.resolve.freeze import Cluster
from runner.resolve.provenance import provenance
from runner.resolve.request import Request
from runner.resolve.spec import resolve

BUDGET_SHARES = {"operators": 6, "collectives": 3, "layers": 1}
"""Of the budget, for each run of a part."""
LAYER_STEPS_S = {"cpu": 1.5, "cuda": 10.0}
"""More than this adds nothing to the timing of one set of layers."""
START_UP_S = 900


class _Run(NamedTuple):
    part: str
    label: str
    spec: RunSpec
    wanted: Sequence[Timing]


def missing_points(work: Work, options: ProfileOptions, launcher: Launcher, *, dry_run: bool) -> list[Point]:
    """Raises BadInput where none of them could run."""
    pin = None if options.refresh else store.newest_pin(work.folder)
    known = store.load(pin).timings if pin else {}
    runs = [run for run in _runs(work, launcher) if run.part in options.parts]
    runs = [run._replace(wanted=[one for one in run.wanted if not one.met_by(known.get(one.key))]) for run in runs]
    runs = [run for run in runs if run.wanted]
    device, shares = str(work.spec.device), sum(BUDGET_SHARES[run.part] for run in runs)
    points = []
    for part, label, spec, wanted in runs:
        budget_s = (options.budget_s or BUDGET_S[device]) * BUDGET_SHARES[part] / shares
        settings: dict[str, Any] = {
            "part": part,
            "root": str(work.root),
            "software": work.software,
            "python": work.python,
        }
        settings["wanted"] = [timing.model_dump(mode="json", exclude_defaults=True) for timing in wanted]
        budget_s = min(budget_s, LAYER_STEPS_S[device]) if part == "layers" else budget_s
        spec = spec.model_copy(update={"budget_s": budget_s, "time_limit_s": START_UP_S + 2 * budget_s})
        if part == "layers":
            spec = _standing_in(spec, settings, spec.gpus if device == "cpu" else 1)
        else:
            spec = spec.model_copy(update={"engine": PluginConfig(name=ENGINE, **settings)})
        points.append(_point(spec, [part, label], launcher, dry_run=dry_run))
    if points and all(point.status for point in points):
        raise BadInput(str(points[0].reason))
    return points


def one_rank_point(request: Request, cluster: Cluster, *, dry_run: bool) -> Point:
    """On the CPU where that was asked for, or where there is no GPU and the model is small."""
    whole = resolve(cluster.values(request, request.values.get("device") or "cuda"), request.explicit_keys)
    engine = load_engine(whole.engine.name)
    if not (engine.supports_fake_collectives and engine.predictable(whole)):
        able = (name for name, other in engines_by_preference().items() if other.supports_fake_collectives)
        offered = either(f"engine={name}" for name in able)
        raise BadInput(f"engine={whole.engine.name} as given cannot run one rank alone. Try {offered}.")
    if not request.values.get("device") and whole.arch.small and cluster.launcher.gpus(whole) == 0:
        whole = resolve(cluster.values(request, "cpu"), request.explicit_keys)
    spec = _standing_in(whole, {"part": "rank", "python": interpreter(whole)}, 1)
    point = _point(spec, request.overrides, cluster.launcher, dry_run=dry_run)
    if point.status:
        raise BadInput(str(point.reason))
    return point


def _runs(work: Work, launcher: Launcher) -> Iterator[_Run]:
    spec, on_cpu = work.spec, work.spec.device == "cpu"

    def on(ranks: int) -> RunSpec:
        return spec.model_copy(update=PLAIN_LAYOUT | {"dp": ranks, "gpus": ranks})

    operators = wanted_operators(work.likely)
    for ranks in dict.fromkeys([1, cpu_ranks(spec, work.asked_gpus) if on_cpu else 1]):
        shared = {"ranks": ranks} if on_cpu else {}
        wanted = [timing.model_copy(update={"shape": timing.shape | shared}) for timing in operators]
        yield _Run("operators", f"on {ranks} rank{'s' * (ranks > 1)}", on(ranks), wanted)
    for run in work.layer_runs:
        trains = WORKLOADS[run.workload].has("backward")
        timing = layers_timing(run, probe_for(run).packages).asking(PIECES[:: 1 if trains else 2])
        degrees = "".join(f" {key}={getattr(run, key)}" for key in ("tp", "sp", "ep", "dp") if getattr(run, key) > 1)
        yield _Run("layers", f"of {run.engine.name}, hidden={run.arch.hidden}{degrees}", run, [timing])
    node = getattr(spec.launcher, "gpus_per_node", None)
    here = node or (max(cpu_ranks(spec, None), 2) if on_cpu else launcher.gpus(_profiling(on(1), work.python)) or 1)
    if (ranks := min(here, work.asked_gpus or here)) > 1:
        yield _Run("collectives", "within a node", on(ranks), wanted_collectives(work.hardware, ranks, 1))
    if node and (work.asked_gpus or 2 * node) > node:
        yield _Run("collectives", "across nodes", on(2 * node), wanted_collectives(work.hardware, node, 2))


def _profiling(spec: RunSpec, python: str) -> RunSpec:
    return spec.model_copy(update={"engine": PluginConfig(name=ENGINE, part="operators", python=python)})


def _standing_in(whole: RunSpec, options: Mapping[str, Any], ranks: int) -> RunSpec:
    """The spec that runs the whole's own engine on all its ranks, or on the first alone."""
    run = {"engine": whole.engine.model_dump(mode="json"), "gpus": whole.gpus}
    return whole.model_copy(update={"engine": PluginConfig(name=ENGINE, run=run, **options), "gpus": ranks})


def _point(spec: RunSpec, overrides: Sequence[str], launcher: Launcher, *, dry_run: bool) -> Point:
    model = load_engine(ENGINE).describe(spec)
    point = Point(overrides=list(overrides), spec=spec.model_dump(mode="json"), model=model, environment=provenance())
    try:
        launcher.check(spec, dry_run=dry_run)
    except Malformed:
        raise
    except BadInput as error:
        return point.model_copy(update={"status": "invalid", "reason": str(error)})
    return point
