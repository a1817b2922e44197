"""Bash's grammar, from tree-sitter."""

import functools
from collections.abc import Iterator

import tree_sitter_bash
from tree_sitter import Language, Node, Parser


@functools.cache
def _parser() -> Parser:
    return Parser(Language(tree_sitter_bash.language()))


def parse(text: str) -> Node:
    return _parser().parse(text.encode()).root_node


def text_of(node: Node | None) -> str:
    return node.text.decode() if node and node.text else ""


def parts(node: Node) -> list[Node]:
    return [child for child in node.named_children if child.type != "comment"]


def field(node: Node, name: str) -> Node:
    child = node.child_by_field_name(name)
    assert child, f"{node.type} has no {name}"
    return child


def faults(node: Node) -> Iterator[Node]:
    """The innermost places that do not parse."""
    if node.has_error:
        inner = [fault for child in node.children for fault in faults(child)]
        yield from inner or [node]
