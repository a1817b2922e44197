"""What a plan for a served load took for granted, and what would do where nothing does."""

import math

from runner.core.overrides import format_overrides
from runner.estimate.serving.server import Server
from runner.estimate.setting import Setting
from runner.estimate.values import GIB
from runner.planning.serving.capacity import MOST_UTILISATION
from runner.planning.serving.search import Surveyed
from runner.planning.space import SearchSpace


def assumptions(space: SearchSpace, setting: Setting) -> list[str]:
    spec, limits, sentences = space.spec, setting.latency_limits, []
    if not limits.any:
        most = (
            "room for every client" if spec.concurrency and not spec.rate else f"{MOST_UTILISATION:.0%} of saturation"
        )
        sentences.append(f"No max_ttft_s= or max_tpot_s= was given, so a server may be loaded up to {most}.")
    elif not spec.percentile:
        sentences.append(f"The limits hold for {limits.percentile:g}% of requests; percentile= changes that.")
    if not (spec.arrivals or (spec.concurrency and not spec.rate)):
        sentences.append("Requests arrive at random (Poisson), and each replica gets an equal share.")
    return sentences


def ways_out(space: SearchSpace, found: Surveyed, *, enough: bool) -> list[str]:
    """`enough` says whether a layout is predicted to keep the limits at the load that was given."""
    if enough:
        return []
    if found.replicas:
        best, (key, size) = (
            found.replicas[0],
            ("rate", space.spec.rate) if space.spec.rate else ("concurrency", space.spec.concurrency),
        )
        assert size
        sharers = best.capacity.server.step.sharers
        replicas = best.layout.dp / sharers
        gpus = math.ceil(size / best.highest * replicas) * best.layout.gpus / replicas
        return [
            f"The most that gpus={best.layout.gpus:.0f} are predicted to serve within the limits is "
            f"{key}={best.highest:.3g}. With more such replicas, {key}={size:g} needs gpus={gpus:.0f}."
        ]
    if found.slow:
        alone = [server.steady(1) for server in found.slow]
        ttft_s, tpot_s = min(one.prompt_s for one in alone), min(one.tpot_s for one in alone)
        return [
            f"With one request at a time, the quickest prompt takes {ttft_s:.3g} s and the quickest whole request "
            f"{tpot_s:.3g} s a token. Raise the limits, or try more GPUs, another kind or a lower precision."
        ]
    if not found.too_large:
        return []
    leanest = min(found.too_large, key=_least_gib)
    keys = " ".join(format_overrides({key: int(getattr(leanest.layout, key)) for key in ("gpus", "tp", "pp", "ep")}))
    share_gib = leanest.memory.share * leanest.setting.device.capacity_bytes / GIB
    return [
        f"The leanest layout needs {_least_gib(leanest):,.1f} GiB of a GPU for one request, and the server may use "
        f"{share_gib:,.1f}: {keys}. Try more GPUs, a lower precision or shorter requests."
    ]


def _least_gib(server: Server) -> float:
    return float(sum(server.memory.parts(1.0, server.traffic.longest).values()) / GIB)
