"""`plan`: ranks every valid layout by prediction, or compares clusters by their best layouts."""

from collections.abc import Sequence
from pathlib import Path

from runner.cli.argv import config_flags, parse_argv
from runner.cli.command_options import CommandOptions
from runner.cli.finish import finish
from runner.cli.overrides import format_for_hydra, parse
from runner.cli.verbs.one_point import showed_help, unswept_request
from runner.core.errors import BadInput
from runner.core.overrides import key_of
from runner.core.progress import progress_shown
from runner.core.workloads import WORKLOADS
from runner.planning.space import search_space

MOST_CLUSTERS = 200
PRICE = "price_per_gpu_hour"
CLUSTER_KEYS = ("hardware", "gpus", PRICE)


def main(argv: list[str]) -> int:
    overrides = "as for a run. A layout key that is given is held fixed; hardware and gpus may have several values"
    if showed_help("plan", argv, overrides=overrides, page="planning"):
        return 0
    with progress_shown():
        folder, options = write_plan(argv)
    return finish(folder, tracking=options.tracking, flags=config_flags(argv))


def write_plan(argv: Sequence[str]) -> tuple[Path, CommandOptions]:
    """It shows nothing. A plan starts no run, so `dry_run` makes no difference to it."""
    typed = {key_of(override): override for override in parse_argv(argv).overrides}
    listed = {key: values for key in CLUSTER_KEYS if key in typed and (values := _values(typed[key]))}
    shared = [word for word in argv if key_of(word) not in listed]
    asked = [unswept_request("plan", [*shared, *cluster]) for cluster in _clusters(listed)]
    spaces, (_, options, folder) = [search_space(request) for request, _, _ in asked], asked[0]
    if len(spaces) == 1 and not spaces[0].options.deadline_days:
        WORKLOADS[spaces[0].spec.workload].load("planner").write_plan(spaces[0], folder)
    else:
        from runner.planning.clusters import write_comparison  # late: a refusal should not wait for numpy

        own = [override for override in spaces[0].typed if key_of(override) not in listed]
        write_comparison(spaces, [*own, *(f"{key}={','.join(values)}" for key, values in listed.items())], folder)
    return folder, options


def _values(override: str) -> list[str]:
    """Of `a,b` or `[a,b]`. Empty for one value."""
    if not (parsed := parse(override)).is_sweep_override():
        return list(map(format_for_hydra, value)) if isinstance(value := parsed.value(), list) else []
    if not parsed.is_discrete_sweep() or parsed.is_range_sweep() or "glob(" in override:
        raise BadInput(f"{override[:80]} is not a list of values. Give them with commas, as in gpus=256,512.")
    return list(parsed.sweep_string_iterator())


def _clusters(listed: dict[str, list[str]]) -> list[list[str]]:
    """The overrides of each. A price goes with its kind of GPU."""
    kinds, counts, prices = ([[f"{key}={value}"] for value in listed.get(key, ())] or [[]] for key in CLUSTER_KEYS)
    if len(prices) not in (1, len(kinds)):
        raise BadInput(f"{PRICE} has {len(prices)} values, and hardware has {len(kinds)}. Give one for each, in order.")
    if len(kinds) * len(counts) > MOST_CLUSTERS:
        raise BadInput(f"A plan compares at most {MOST_CLUSTERS} clusters, and these are {len(kinds) * len(counts):,}.")
    priced = zip(kinds, prices * (len(kinds) // len(prices)), strict=True)
    return [[*kind, *price, *count] for kind, price in priced for count in counts]
