"""Reads a user's YAML. A value's key decides its type, where YAML 1.1 would make 43200 of 12:00:00 and 8 of 010."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import yaml

from runner.core.errors import Malformed
from runner.core.kinds import KeyPath, Kind

MOST_ALIASED_VALUES = 100_000
_UNQUOTED = "unquoted"
_NOT_TEXT = {_UNQUOTED, *(f"tag:yaml.org,2002:{name}" for name in ("int", "float", "bool", "null"))}
_TAGS = {*_NOT_TEXT, *(f"tag:yaml.org,2002:{name}" for name in ("str", "seq", "map"))}
_NULLS = ("", "~", "null", "Null", "NULL")


class _Nodes(yaml.BaseLoader):
    def resolve(self, kind: Any, value: Any, implicit: Any) -> Any:
        return _UNQUOTED if kind is yaml.ScalarNode and implicit[0] else super().resolve(kind, value, implicit)


def read_yaml(content: bytes, path: Path, kind_at: Callable[[KeyPath], Kind]) -> Any:
    """`content` is that of the file at `path`. Raises Malformed, with the line, for a fault such as a repeated key."""
    left = iter(range(len(content) + MOST_ALIASED_VALUES))

    def fault(node: yaml.Node, what: str) -> Malformed:
        return Malformed(f"{path}, line {node.start_mark.line + 1}: {what}")

    def value(node: yaml.Node, keys: KeyPath) -> Any:
        if next(left, None) is None:
            raise Malformed(
                f"The aliases of {path} expand to over {MOST_ALIASED_VALUES:,} values, the most for a file."
            )
        if node.tag not in _TAGS:
            raise fault(node, f"the tag {node.tag[:80]} is not taken here. Write the plain value, or quote it.")
        if isinstance(node, yaml.MappingNode):
            return mapping(node, keys)
        if isinstance(node, yaml.SequenceNode):
            return [value(item, (*keys, position)) for position, item in enumerate(node.value)]
        if node.tag not in _NOT_TEXT:
            return node.value
        kind = kind_at(keys)
        an_argument = node.value and keys and type(keys[-1]) is int and str in kind.types
        return None if node.value in _NULLS and not an_argument else kind.unquoted(node.value)

    def mapping(node: yaml.MappingNode, keys: KeyPath) -> dict[str, Any]:
        values: dict[str, Any] = {}
        merged: dict[str, Any] = {}
        lines: dict[str, int] = {}
        for key, inner in node.value:
            if not isinstance(key, yaml.ScalarNode):
                raise fault(key, "a key must be a word. Quote a value that starts with { or [.")
            if key.value in lines:
                dash = " If it begins the next item of the list, put a dash before it." * (int in map(type, keys[-1:]))
                raise fault(key, f"{key.value[:80]} is repeated from line {lines[key.value]}. Keep one of them.{dash}")
            lines[key.value] = key.start_mark.line + 1
            if key.value != "<<":
                values[key.value] = value(inner, (*keys, key.value))
                continue
            for base in inner.value if isinstance(inner, yaml.SequenceNode) else [inner]:
                if not isinstance(base, yaml.MappingNode):
                    raise fault(key, "<< merges keys and values, as in `<<: *base`.")
                merged = value(base, keys) | merged
        return merged | values

    try:
        root = yaml.compose(content, _Nodes)
        return None if root is None else value(root, ())
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        cause = ", ".join(filter(None, [error.context, error.problem]))
        unseen = " It holds a no-break space, which is no space to YAML." * ("\xa0".encode() in content)
        raise Malformed(f"{path}{line} is not YAML: {cause[:200]}.{unseen}") from None
    except yaml.YAMLError as error:
        raise Malformed(f"{path} is not YAML: {str(error).splitlines()[0]}. Save it as UTF-8 text.") from None
    except RecursionError:
        raise Malformed(f"{path} nests too deeply.") from None
