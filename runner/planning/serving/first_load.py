"""Where a search by measurement starts: the replica that is predicted to serve most, at its highest rate."""

import math
from typing import Any, NamedTuple

from runner.core.errors import BadInput
from runner.core.rate_search import rounded, rounded_down
from runner.estimate.constants import Calibration
from runner.estimate.serving.server import STEADY_TURNS
from runner.estimate.setting import Setting
from runner.planning.search import refuse_without_layouts
from runner.planning.serving.deployments import deployments
from runner.planning.serving.make_plan import SERVER_KEYS, measuring_run
from runner.planning.serving.search import search
from runner.planning.serving.words import ways_out
from runner.planning.space import SearchSpace

FEWEST_REQUESTS = 200
"""Of these, ten lie beyond the 95th percentile."""
FEWEST_TURNS = 3
"""Times the requests in flight. In a shorter load, waits have no time to grow."""
LIGHT_SHARE = 0.25
"""Of the rate that saturates a server which is predicted to break the limits at any. The prediction may be wrong."""


class FirstLoad(NamedTuple):
    values: dict[str, Any]
    """The keys that ask for it."""
    highest: float
    """The replica's predicted rate, or 0."""


def first_load(space: SearchSpace, calibration: Calibration) -> FirstLoad:
    """`max_seqs` is left as it was given, since one that was cut to the prediction would cap a faster server."""
    found = search(space, Setting.of(space.spec, calibration), sizes_seqs=False)
    if ranked := deployments(space, found):
        server, highest = ranked[0].server, ranked[0].highest
    elif found.slow:
        server, highest = min(found.slow, key=lambda one: one.steady(1).tpot_s), 0.0
    elif found.too_large:
        name = space.spec.arch.name
        raise BadInput(
            "\n".join([f"No layout of arch={name} is predicted to fit.", *ways_out(space, found, enough=False)])
        )
    else:
        refuse_without_layouts(space, found.dropped)
    rate, replicas = highest or LIGHT_SHARE * server.saturation_per_s(), server.layout.dp
    layout = {key: int(getattr(server.layout, key)) for key in SERVER_KEYS if key != "max_seqs" or space.spec.max_seqs}
    values = measuring_run(space, layout | {"rate": rate}).values
    in_flight = server.running_at(rate) * server.layout.pp
    if space.spec.requests and space.spec.requests < FEWEST_TURNS * in_flight:
        raise BadInput(
            f"requests={space.spec.requests} would be one burst, and prove no rate: about {in_flight:.0f} "
            f"would be in flight at once. Give at least requests={FEWEST_TURNS * in_flight:.0f}, or leave it out."
        )
    requests = max(FEWEST_REQUESTS, STEADY_TURNS * in_flight)
    requests = space.spec.requests or math.ceil(max(requests, rate / replicas * space.spec.budget_s))
    own = rounded_down(highest / replicas) if highest else 0.0
    return FirstLoad(values | {"rate": own or rounded(rate / replicas), "requests": requests}, own)
