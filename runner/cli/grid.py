"""Expands a sweep's overrides into points: grids, paired values, cases, a file of points and files' own sweeps."""

import itertools
import math
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser

from runner.cli.command_options import CommandOptions
from runner.cli.compose import Composer
from runner.cli.keys import kind_at
from runner.cli.overrides import flattened, format_for_hydra, in_grammar, parse
from runner.core.errors import Malformed, suggest
from runner.core.kinds import KeyPath, Kind
from runner.core.overrides import key_of
from runner.core.user_files import read_at_most
from runner.core.yaml_files import read_yaml

MOST_POINTS = 100_000
LARGEST_POINTS_FILE_BYTES = 2**24
Axis = list[tuple[str, ...]]
"""The alternatives along one dimension; each is the overrides that it adds to a point."""


def expand(overrides: Sequence[str], options: CommandOptions, composer: Composer) -> list[list[str]]:
    """In the order of Hydra's basic sweeper: the last override moves fastest."""
    axes = {
        key_of(override): _axis(override, composer)
        for override in overrides
        if key_of(override) not in CommandOptions.model_fields
    }
    pairs = [key for key in options.paired if isinstance(key, str)]
    for keys in filter(None, [pairs, *(keys for keys in options.paired if not isinstance(keys, str))]):
        _pair(axes, keys)
    listed = [_listed(options.points, axes, composer)] if options.points else []
    if options.cases is not None:
        listed.append(_cases(options.cases, [*axes.values(), *listed], composer))
    # A listed point's own values come last, and so win over those given for all.
    dimensions = [*axes.values(), *listed]
    refuse_too_many(math.prod(map(len, dimensions)) * options.repeats)
    return [
        list({key_of(override): override for part in parts for override in part}.values())
        for parts in itertools.product(*dimensions)
    ]


def with_own_sweeps(
    points: Sequence[list[str]],
    taken: list[str],
    arguments: Collection[str],
    options: CommandOptions,
    composer: Composer,
) -> list[list[str]]:
    """Each point becomes those of the `hydra.sweeper.params` that its own groups bring.

    `taken` are the params that the points came from. They give way to a file's own, and those to `arguments`.
    """

    def under(point: list[str], taken: list[str]) -> Iterator[list[str]]:
        params = composer.base(point).params
        if params == taken:
            yield point
            return
        outdated = {key_of(override) for override in taken if override not in params} - {*map(key_of, arguments)}
        kept = [override for override in point if key_of(override) not in outdated]
        held = {*map(key_of, kept)}
        axes = [_axis(composer.accepted(override), composer) for override in params if key_of(override) not in held]
        for parts in itertools.product(*axes):
            yield from under([*kept, *itertools.chain(*parts)], params)

    expanded = list(itertools.islice((inner for point in points for inner in under(point, taken)), MOST_POINTS + 1))
    refuse_too_many(len(expanded) * options.repeats)
    # Points that differed only in a key which their file sweeps anew have become the same.
    return expanded if expanded == points else list(map(list, dict.fromkeys(map(tuple, expanded))))


def refuse_too_many(count: int) -> None:
    if count > MOST_POINTS:
        raise Malformed(f"The sweep has over {MOST_POINTS:,} points, the most that one takes. Try `plan`, or split it.")


def _axis(override: str, composer: Composer) -> Axis:
    parsed = (
        OverridesParser.create(composer.loader).parse_overrides([override])[0]
        if "glob(" in override
        else parse(override)
    )
    if not parsed.is_sweep_override():
        return [(override,)]
    if not parsed.is_discrete_sweep():
        raise Malformed(f"{override.lstrip('+')} is not a list of values. Give a list such as 1,2,4, or range(1,9).")
    if parsed.is_range_sweep():  # Hydra would spell a shuffled range out before it could be counted
        span: Any = parsed.value()
        if not span.step:
            raise Malformed(f"{override.lstrip('+')} has a step of 0.")
        refuse_too_many(int((span.stop - span.start) / span.step))
    axis: Axis = [(f"{parsed.get_key_element()}={value}",) for value in parsed.sweep_string_iterator()]
    if not axis:
        raise Malformed(f"{override.lstrip('+')} has no values.")
    return axis


def _pair(axes: dict[str, Axis], keys: Sequence[str]) -> None:
    for key in keys:
        if key not in axes or keys.count(key) > 1:
            raise Malformed(f"paired names {key}, which is not swept, or is paired twice. {suggest(key, axes)}")
    if len({len(axes[key]) for key in keys}) > 1:
        counts = ", ".join(f"{key} has {len(axes[key])}" for key in keys)
        raise Malformed(f"Paired keys need equally many values, and {counts}.")
    axes[keys[0]] = [tuple(itertools.chain(*together)) for together in zip(*(axes[key] for key in keys), strict=True)]
    for key in keys[1:]:
        del axes[key]


def _cases(cases: Sequence[Any], others: Iterable[Axis], composer: Composer) -> Axis:
    keys = ("batch", "input_len", "output_len")
    for key in sorted(
        {key_of(override) for axis in others for choice in axis for override in choice}.intersection(keys)
    ):
        raise Malformed(f"{key} is given, and so is cases, which sets it. Give only one of them.")
    for case in cases or [cases]:
        if not isinstance(case, list) or len(case) != len(keys) or any(isinstance(n, list | dict | None) for n in case):
            raise Malformed(
                f"cases holds {str(case)[:80]}, and a case is [batch,input_len,output_len]. "
                "Give a list of them, such as cases=[[8,512,128],[1,128,32]]."
            )
    return [_overrides(zip(keys, case, strict=True), composer) for case in cases]


def _listed(given: str, axes: Mapping[str, Axis], composer: Composer) -> Axis:
    if given.startswith("["):
        path, content = Path("the list"), given.encode()
    else:
        path = Path(given).expanduser()
        content = read_at_most(path, LARGEST_POINTS_FILE_BYTES, limit_of="a file of points", key="points=")
    listed = read_yaml(content, path, _kind_in_a_point)
    if isinstance(listed, dict) and list(listed) == ["points"]:
        listed = listed["points"]
    if not isinstance(listed, list) or all(point is None for point in listed):
        raise Malformed(f"points={path} must hold a list of points, such as `- {{tp: 2, pp: 4}}`.")
    swept = {key_of(override) for axis in axes.values() if len(axis) > 1 for override in axis[0]}
    axis = []
    for number, point in enumerate(listed, 1):
        if point is None:
            continue
        if not isinstance(point, dict):
            raise Malformed(f"Point {number} of {path} is not a mapping of keys to values, such as `{{tp: 2, pp: 4}}`.")
        values: dict[str, Any] = {}
        for key, value in flattened(point):
            if key_of(key) in swept or CommandOptions.owns(key) or key_of(key).startswith(("hydra.", "hydra/")):
                raise Malformed(f"Point {number} of {path} sets {key}, which is swept or set for the whole command.")
            if key in values:
                raise Malformed(f"Point {number} of {path} sets {key} twice. Keep one of them.")
            values[key] = value
        axis.append(_overrides(values.items(), composer))
    return axis


def _kind_in_a_point(path: KeyPath) -> Kind:
    keys = path[2:] if path[:1] == ("points",) else path[1:]
    return kind_at([part for key in keys for part in (key_of(key).split(".") if isinstance(key, str) else [key])])


def _overrides(values: Iterable[tuple[str, Any]], composer: Composer) -> tuple[str, ...]:
    return tuple(composer.accepted(in_grammar(f"{key}={format_for_hydra(value)}")) for key, value in values)
