"""`workload=generate`: one fixed batch after another, each with new prompts."""

from array import array

from runner.core.statistics import summary
from runner.engines.vllm.capacity import Demand
from runner.engines.vllm.worker_engine import LoadedEngine
from runner.engines.vllm.worker_requests import Requests, TimedRequest, batch_times, gap_statistics, gaps_s
from runner.engines.worker_machine import MachineWatch
from runner.engines.worker_protocol import Worker
from runner.engines.worker_timing import Sampler


def measure_batch(case: Worker, engine: LoadedEngine) -> None:
    spec, source, sampler = case.spec, Requests(case.spec), Sampler(case.spec)
    beams, machine = (
        spec["engine"]["beam_search"],
        MachineWatch(computes_here=spec["device"] == "cpu" and spec["gpus"] == 1),
    )

    def run() -> list[TimedRequest]:
        requests = [source.draw() for _ in range(spec["batch"])]
        (engine.search_beams if beams else engine.run_batch)(requests)
        for request in requests:
            request.check()
        return requests

    timed, gaps, own_ttfts, cached_tokens, prefill_steps = [], array("d"), list[float](), 0, 1
    while sampler.stopped_by is None:
        machine.before()
        requests = run()
        times = {"latency_s": requests[0].last_token_s - requests[0].arrival_s} if beams else batch_times(requests)
        case.emit("step", kind="warmup" if sampler.warming_up else "timed", seconds=times["latency_s"], values={})
        if not sampler.warming_up:
            machine.after(times["latency_s"])
            timed.append(times)
            if not beams:
                gaps.extend(gaps_s(requests))
                own_ttfts += [request.first_token_s - request.arrival_s for request in requests]
                cached_tokens += sum(request.cached_tokens for request in requests)
                prefill_steps = max(
                    prefill_steps, len({token_times[0] for each in requests for token_times in each.token_times})
                )
        sampler.add(times["latency_s"])

    method = {"warmup_steps": spec["warmup"], "timed_steps": len(timed), "stopped_by": sampler.stopped_by}
    statistics = gap_statistics(gaps)
    if not beams:
        statistics["request_ttft_s"] = summary(own_ttfts)
        method |= {"cached_prompt_tokens": cached_tokens, "prefill_waves": prefill_steps}
        if prefill_steps > 1:
            method["note"] = (
                f"The prompts were prefilled in {prefill_steps} waves, so later ones waited while earlier ones began. "
                f"engine.args.max_num_batched_tokens={Demand.of(spec).prompt_tokens} makes room for all in one step."
            )
    if spec["engine"]["profile"]:
        with engine.traced(case):
            run()
    case.report(method=method)
    if spec["device"] == "cpu":  # the GPUs belong to vLLM's own processes
        case.emit("machine", **machine.evidence())
    case.emit("measured", timed=timed, statistics=statistics, ranks=engine.ranks)
