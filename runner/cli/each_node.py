"""`each_node=true`: a point for each node that the launcher offers."""

import json
import re
from collections.abc import Sequence
from typing import Any

from runner.cli.grid import refuse_too_many
from runner.cli.overrides import quoted
from runner.core.errors import BadInput
from runner.core.point import Point
from runner.launch.base import Launcher, Node, launcher_choice
from runner.resolve.request import Request


class EachNode:
    def __init__(self, requests: Sequence[Request], launcher: Launcher, repeats: int) -> None:
        self._launcher = launcher
        keys = [json.dumps(request.values["launcher"]) for request in requests]
        offered = {key: launcher.nodes(launcher_choice(key)) for key in dict.fromkeys(keys)}
        refuse_too_many(repeats * sum(len(offered[key]) for key in keys))
        self._nodes: list[Node] = []
        self.requests: list[Request] = []
        self.firsts: list[int] = []
        """Where each of the given requests begins among them."""
        for request, key in zip(requests, keys, strict=True):
            self.firsts.append(len(self.requests))
            self._nodes += offered[key]
            self.requests += [_sent_to(node, request) for node in offered[key]]

    def checked(self, points: Sequence[Point]) -> list[Point]:
        """The frozen points of `requests`, with those ended whose node cannot take a job."""
        for point in points:
            if point.status == "estimated":
                raise BadInput(
                    f"each_node=true measures nodes, and engine={point.spec['engine']['name']} runs on none. "
                    "Choose another engine."
                )
            if point.status is None and (size := self._launcher.allocation(spec := point.run_spec())).nodes > 1:
                raise BadInput(
                    f"each_node=true runs a point on one node, and gpus={spec.gpus} takes {size.nodes}. "
                    f"Try gpus={spec.gpus // size.nodes}."
                )
        ended = [
            point.model_copy(update={"status": "invalid", "reason": node.trouble}) if node.trouble else point
            for point, node in zip(points, self._nodes, strict=True)
        ]
        if all(point.status == "invalid" for point in ended):
            raise BadInput(
                f"each_node=true runs a point on one node, and none can take it. The first: {ended[0].reason}"
            )
        return ended


def _sent_to(node: Node, request: Request) -> Request:
    overrides = request.overrides_but([f"launcher.{key}" for key in node.address])
    overrides += [f"launcher.{key}={_formatted(value)}" for key, value in node.address.items() if value is not None]
    advice = {key: value for key, value in node.advice.items() if f"launcher.{key}" not in request.explicit_keys}
    return Request(overrides, {**request.values, "launcher": {**request.values["launcher"], **advice, **node.address}})


def _formatted(value: Any) -> str:
    if isinstance(value, list):
        return f"[{','.join(map(_formatted, value))}]"
    return quoted(value) if isinstance(value, str) and not re.fullmatch(r"[A-Za-z][\w.@-]*", value) else str(value)
