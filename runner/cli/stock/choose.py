"""Which of Meshrunner's launchers stands for a Hydra launcher."""

from collections.abc import Sequence
from dataclasses import replace

from runner.cli.stock.carrier import Carrier
from runner.cli.stock.waiting import Waiting
from runner.core.errors import Malformed
from runner.resolve.freeze import Cluster
from runner.resolve.request import Request


def carried(carrier: Carrier, requests: Sequence[Request]) -> tuple[Cluster, list[Request]]:
    """Where the requests run, and the requests with that place's options."""
    if others := {str(request.values["launcher"].get("name")) for request in requests} - {"local"}:
        if carrier.target.endswith(".BasicLauncher"):  # it places nothing itself
            return Cluster.of(requests), list(requests)
        raise Malformed(f"hydra/launcher={carrier.name} and launcher={min(others)} both say where runs go. Give one.")
    if not carrier.target.endswith("submitit_launcher.SlurmLauncher"):
        return Cluster(Waiting(carrier)), list(requests)
    from runner.cli.stock.slurm import StockSlurm  # late: it imports submitit

    launcher = StockSlurm(carrier)
    return Cluster(launcher), [
        replace(
            request,
            values={**request.values, "launcher": launcher.options(request.values["launcher"].get("memory_gib"))},
        )
        for request in requests
    ]
