"""Where one rank's time went, by its trace. Workers import this, so it needs the standard library alone.

Every moment belongs to one part. On a GPU that is decided by what the device does, and on a CPU by what the host does.
"""

import bisect
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from runner.engines.kineto.spans import Span, Spans, length, union, without

MARK = "meshrunner::"
"""Before the name of a part, in the annotations that our workers add."""
STEP, DATA, OPTIMIZER = "step", "data", "optimizer"
WORK = ("compute", OPTIMIZER, "host", DATA, "offload")
"""The parts in which a rank waits for no other."""
UNNAMED = "communication"
"""That of a group whose purpose the trace does not tell."""
MICROSECOND_S = 1e-6
_MEGATRON_GROUPS = {
    "EXPERT_DATA_PARALLEL": "expert_dp",
    "EXPERT_TENSOR_PARALLEL": "expert_tp",
    "EXPERT_TENSOR_MODEL_PIPELINE": "ep+pp",
    "EXPERT": "ep",
    "TENSOR_AND_CONTEXT": "tp+cp",
    "TENSOR_AND_DATA": "tp+dp",
    "TENSOR": "tp",
    "PIPELINE": "pp",
    "CONTEXT": "cp",
    "DATA_PARALLEL": "dp",
    "EMBEDDING": "embedding",
    "MODEL_PARALLEL": "tp+pp",
}
"""By the first of these that Megatron's own name holds."""
_ON_THE_DEVICE = ("kernel", "gpu_memcpy", "gpu_memset")
_LAUNCHES = ("cuda_runtime", "cuda_driver")
_COMMUNICATES = re.compile(r"[nr]ccl|userbuffers|deep_ep::", re.IGNORECASE)
_LEAVES_THE_DEVICE = re.compile(r"HtoD|DtoH|HostToDevice|DeviceToHost")
_THEIR_MARKS = {"enumerate(DataLoader)": DATA, "Optimizer.step#": OPTIMIZER, "ProfilerStep#": STEP}
"""How torch's own annotations begin."""


def megatron_group(description: str, otherwise: str) -> str:
    return next((name for part, name in _MEGATRON_GROUPS.items() if part in description), otherwise)


class Event(NamedTuple):
    start: float
    end: float
    kind: str
    name: str
    thread: Any
    args: Mapping[str, Any]


class Timeline:
    def __init__(self, trace: Mapping[str, Any]) -> None:
        self._kinds: dict[str, list[Event]] = defaultdict(list)
        for event in trace["traceEvents"]:
            if event.get("ph") == "X":
                start, kind, args = float(event["ts"]), event.get("cat", "").lower(), event.get("args") or {}
                end = start + float(event["dur"])
                self._kinds[kind].append(Event(start, end, kind, event["name"], event.get("tid"), args))
        self._device = [event for kind in _ON_THE_DEVICE for event in self._kinds[kind]]
        self._launches = {event.args.get("correlation"): event for kind in _LAUNCHES for event in self._kinds[kind]}
        self._marks: dict[str, list[Event]] = defaultdict(list)
        for event in self._kinds["user_annotation"]:
            theirs = (part for start, part in _THEIR_MARKS.items() if event.name.startswith(start))
            if part := event.name.removeprefix(MARK) if event.name.startswith(MARK) else next(theirs, None):
                self._marks[part].append(event)
        self.steps = sorted(event[:2] for event in self._marks.pop(STEP, ()))
        """As the host went through them."""
        self._own_steps = any(event.name == MARK + STEP for event in self._kinds["user_annotation"])
        self._groups = [part for part in self._marks if part not in (DATA, OPTIMIZER)]
        self._by_thread = {
            (part, thread): union(event[:2] for event in events if event.thread == thread)
            for part, events in self._marks.items()
            for thread in {event.thread for event in events}
        }

    @property
    def on_gpu(self) -> bool:
        return bool(self._device)

    def whole_steps(self) -> int:
        """Those that `parts_s` covers. The device may not have finished the last that the host began."""
        return max(len(self.steps) - (self.on_gpu and not self._own_steps), 1)

    def parts_s(self) -> dict[str, float]:
        """A group's communication counts where nothing is computed beside it."""
        return {part: seconds for part, spans in self._parts().items() if (seconds := length(spans) * MICROSECOND_S)}

    def waits_s(self, group: str) -> list[float]:
        return [(end - start) * MICROSECOND_S for start, end in self._parts().get(group, ())]

    def gpu_use(self) -> dict[str, float]:
        """Seconds in which it runs a kernel that computes, and in which it does nothing.

        `overlap_share` is that of its communication in which it computes too.
        """
        events = self._counted()
        kernels = [event for event in events if event.kind == "kernel"]
        talking = union(event[:2] for event in kernels if _COMMUNICATES.search(event.name))
        computing = union(event[:2] for event in kernels if not _COMMUNICATES.search(event.name))
        idle = without(self._window(), union(event[:2] for event in events))
        overlap = {"overlap_share": 1 - length(without(talking, computing)) / length(talking)} if talking else {}
        return {"compute_s": length(computing) * MICROSECOND_S, "idle_s": length(idle) * MICROSECOND_S, **overlap}

    def _parts(self) -> dict[str, Spans]:
        if not hasattr(self, "_parted"):
            claims = self._with_gaps(self._device_claims()) if self.on_gpu else self._host_claims()
            self._parted, left = dict[str, Spans](), self._window()
            for part, spans in claims:
                rest = without(left, union(spans))
                self._parted[part], left = union([*self._parted.get(part, ()), *without(left, rest)]), rest
        return self._parted

    def _window(self) -> Spans:
        if self._own_steps or (self.steps and not self.on_gpu):
            return union(self.steps)
        events = self._counted() or self._kinds["cpu_op"]
        return [(min(event.start for event in events), max(event.end for event in events))] if events else []

    def _counted(self) -> Sequence[Event]:
        """What the device did for the whole steps."""
        if self._own_steps or len(self.steps) < 2:
            return self._device
        return [event for event in self._device if self._launch(event).start < self.steps[-1][0]]

    def _launch(self, event: Event) -> Event:
        return self._launches.get(event.args.get("correlation"), event)

    def _marked(self, event: Event, parts: Iterable[str]) -> str | None:
        """The first of the parts inside whose annotation it was launched."""
        launch = self._launch(event)
        for part in parts:
            spans = self._by_thread.get((part, launch.thread), [])
            if (place := bisect.bisect(spans, (launch.start, float("inf")))) and launch.start <= spans[place - 1][1]:
                return part
        return None

    def _device_claims(self) -> dict[str, Spans]:
        claims: dict[str, Spans] = defaultdict(list, {"compute": [], OPTIMIZER: []})
        for event in self._counted():
            if _COMMUNICATES.search(event.name):
                described = str(event.args.get("Process Group Description", ""))
                usual = "ep" if "deep_ep" in event.name else "tp" if "userbuffers" in event.name else UNNAMED
                part = self._marked(event, self._groups) or megatron_group(described, usual)
            elif _LEAVES_THE_DEVICE.search(event.name):
                part = self._marked(event, [DATA]) or "offload"
            else:
                part = self._marked(event, [OPTIMIZER]) or "compute"
            claims[part].append(event[:2])
        return claims

    def _with_gaps(self, claims: Mapping[str, Spans]) -> list[tuple[str, Iterable[Span]]]:
        """The device waits for the host until its next work is launched, and is idle in any other gap."""
        busy = union(span for spans in claims.values() for span in spans)
        launched = {event.start: self._launch(event).end for event in self._counted()}
        gaps = without(self._window(), busy)
        unlaunched = [(start, min(launched.get(end, end), end)) for start, end in gaps]
        on_host = [(part, [event[:2] for event in self._marks.get(part, ())]) for part in (DATA, OPTIMIZER)]
        return [*claims.items(), *on_host, ("host", unlaunched), ("idle", gaps)]

    def _host_claims(self) -> list[tuple[str, Iterable[Span]]]:
        """A CPU waits inside a collective's call, and runs Python between operators."""
        marked = [
            (part, [event[:2] for event in self._marks.get(part, ())]) for part in (*self._groups, DATA, OPTIMIZER)
        ]
        threads = {event.thread for event in self._kinds["user_annotation"] if not event.name.startswith("gloo:")}
        operators = [event for event in self._kinds["cpu_op"] if event.thread in threads or not threads]
        unnamed = [event[:2] for event in operators if event.name.startswith("c10d::")]
        computed = [event[:2] for event in operators if event.name.startswith("aten::")]
        return [*marked, (UNNAMED, unnamed), ("compute", computed), ("host", self._window())]
