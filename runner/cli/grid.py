"""Expands a sweep's words into points: grids, paired values, cases, a file of points and files' own sweeps."""

import itertools
import math
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser

from runner.cli.command_options import CommandOptions
from runner.cli.compose import Composer
from runner.cli.keys import kind_at
from runner.cli.overrides import flattened, in_grammar, parse, spelled
from runner.core.errors import Malformed, suggest
from runner.core.kinds import KeyPath, Kind
from runner.core.overrides import key_of
from runner.core.user_files import read_at_most
from runner.core.yaml_files import read_yaml

MOST_POINTS = 100_000
LARGEST_POINTS_FILE_BYTES = 2**24
Axis = list[tuple[str, ...]]
"""The alternatives along one dimension; each is the words that it adds to a point."""


def expand(words: Sequence[str], controls: CommandOptions, composer: Composer) -> list[list[str]]:
    """In the order of Hydra's basic sweeper: the last word moves fastest."""
    axes = {key_of(word): _axis(word, composer) for word in words}
    for key in CommandOptions.model_fields:
        if len(axes.pop(key, ())) > 1:
            raise Malformed(f"{key} cannot be swept: it is a setting of the whole command.")
    pairs = [key for key in controls.paired if isinstance(key, str)]
    for keys in filter(None, [pairs, *(keys for keys in controls.paired if not isinstance(keys, str))]):
        _pair(axes, keys)
    listed = [_listed(Path(controls.points), axes, composer)] if controls.points else []
    if controls.cases is not None:
        listed.append(_cases(controls.cases, [*axes.values(), *listed], composer))
    # A listed point's own values come last, and so win over those given for all.
    dimensions = [*axes.values(), *listed]
    refuse_too_many(math.prod(map(len, dimensions)) * controls.repeats)
    return [
        list({key_of(word): word for part in parts for word in part}.values())
        for parts in itertools.product(*dimensions)
    ]


def with_own_sweeps(
    points: Sequence[list[str]], taken: list[str], typed: Collection[str], controls: CommandOptions, composer: Composer
) -> list[list[str]]:
    """Each point becomes those of the `hydra.sweeper.params` that its own groups bring.

    `taken` are the params that the points came from. They give way to a file's own, and those to the `typed` words.
    """

    def under(point: list[str], taken: list[str]) -> Iterator[list[str]]:
        params = composer.base(point).params
        if params == taken:
            yield point
            return
        outdated = {key_of(word) for word in taken if word not in params} - {*map(key_of, typed)}
        kept = [word for word in point if key_of(word) not in outdated]
        held = {*map(key_of, kept)}
        axes = [_axis(composer.accepted(word), composer) for word in params if key_of(word) not in held]
        for parts in itertools.product(*axes):
            yield from under([*kept, *itertools.chain(*parts)], params)

    found = list(itertools.islice((one for point in points for one in under(point, taken)), MOST_POINTS + 1))
    refuse_too_many(len(found) * controls.repeats)
    # Points that differed only in a key which their file sweeps anew have become the same.
    return found if found == points else list(map(list, dict.fromkeys(map(tuple, found))))


def refuse_too_many(count: int) -> None:
    if count > MOST_POINTS:
        raise Malformed(f"The sweep has over {MOST_POINTS:,} points, the most that one takes. Try `plan`, or split it.")


def _axis(word: str, composer: Composer) -> Axis:
    override = OverridesParser.create(composer.loader).parse_overrides([word])[0] if "glob(" in word else parse(word)
    if not override.is_sweep_override():
        return [(word,)]
    if not override.is_discrete_sweep():
        raise Malformed(f"{word.lstrip('+')} is not a list of values. Give a list such as 1,2,4, or range(1,9).")
    if override.is_range_sweep():  # Hydra would spell a shuffled range out before it could be counted
        span: Any = override.value()
        if not span.step:
            raise Malformed(f"{word.lstrip('+')} has a step of 0.")
        refuse_too_many(int((span.stop - span.start) / span.step))
    axis: Axis = [(f"{override.get_key_element()}={value}",) for value in override.sweep_string_iterator()]
    if not axis:
        raise Malformed(f"{word.lstrip('+')} has no values.")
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
    for key in sorted({key_of(word) for axis in others for words in axis for word in words}.intersection(keys)):
        raise Malformed(f"{key} is given, and so is cases, which sets it. Give only one of them.")
    for case in cases or [cases]:
        if not isinstance(case, list) or len(case) != len(keys) or any(isinstance(n, list | dict | None) for n in case):
            raise Malformed(
                f"cases holds {str(case)[:80]}, and a case is [batch,input_len,output_len]. "
                "Give a list of them, such as cases=[[8,512,128],[1,128,32]]."
            )
    return [_words(zip(keys, case, strict=True), composer) for case in cases]


def _listed(path: Path, axes: Mapping[str, Axis], composer: Composer) -> Axis:
    content = read_at_most(path, LARGEST_POINTS_FILE_BYTES, limit_of="a file of points", key="points=")
    listed = read_yaml(content, path, _kind_in_a_point)
    if isinstance(listed, dict) and list(listed) == ["points"]:
        listed = listed["points"]
    if not isinstance(listed, list) or not listed:
        raise Malformed(f"points={path} must hold a list of points, such as `- {{tp: 2, pp: 4}}`.")
    swept = {key_of(word) for axis in axes.values() if len(axis) > 1 for word in axis[0]}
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
        axis.append(_words(values.items(), composer))
    return axis


def _kind_in_a_point(path: KeyPath) -> Kind:
    keys = path[2:] if path[:1] == ("points",) else path[1:]
    return kind_at([part for key in keys for part in (key_of(key).split(".") if isinstance(key, str) else [key])])


def _words(values: Iterable[tuple[str, Any]], composer: Composer) -> tuple[str, ...]:
    return tuple(composer.accepted(in_grammar(f"{key}={spelled(value)}")) for key, value in values)
