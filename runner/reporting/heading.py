"""The words that say what a run is, and on what. Which keys they show follows from the knobs' roles."""

from collections.abc import Collection, Iterable, Mapping
from typing import Any

from runner.comparing.entries import engine_of
from runner.core.knobs import Role
from runner.core.overrides import format_overrides, switched_on
from runner.core.result import Rehearsal, Result
from runner.core.software import lacks_transformer_engine, own_engine
from runner.core.spec import IN_FLIGHT_KEYS, KNOBS, LAYOUT_KNOBS
from runner.reporting.console import count, gibibytes, printable, span


def layout_words(spec: Mapping[str, Any]) -> list[str]:
    """The overrides of its layout, searched switches included. `spec` may be a layout alone, with dotted keys."""
    nested = "engine" in spec
    layout = {knob.key: knob.of(spec) if nested else spec.get(knob.key) for knob in LAYOUT_KNOBS}
    if layout["micro_batch"] == 1:  # it is never off, but the least says nothing
        del layout["micro_batch"]
    return format_overrides(switched_on(layout))


def layout_name(layout: Mapping[str, Any]) -> str:
    """With the sequences or requests that it runs at once: a run that is not told would choose its own."""
    at_once = {key: layout[key] for key in IN_FLIGHT_KEYS if layout.get(key)}
    at_once |= {"micro_batch": 1} if layout.get("micro_batch") == 1 else {}
    return " ".join([*(layout_words(layout) or ["tp=1"]), *format_overrides(at_once)])


def work_words(spec: Mapping[str, Any], roles: tuple[Role, ...] = ("work",), but: Collection[str] = ()) -> list[str]:
    """The overrides of the work, its lengths first. A heading has the precision in its first line."""
    knobs = sorted(KNOBS.values(), key=lambda knob: knob.needs != "sequences")
    values = {knob.key: knob.of(spec) for knob in knobs if knob.role in roles and knob.key not in ("precision", *but)}
    shown = {key: value for key, value in switched_on(values).items() if value or KNOBS[key].off}
    return format_overrides({key: value for key, value in shown.items() if not isinstance(value, dict)})


def device_words(spec: Mapping[str, Any], environment: Mapping[str, Any], *, predicted: bool = False) -> str:
    if "imported_from" in environment:
        return f"imported from {environment['imported_from']}"
    gpus, hardware = spec["gpus"], (spec.get("hardware") or {}).get("name", "GPU")
    engine, on_cpu = own_engine(spec), spec["device"] == "cpu"
    predicted = predicted or not engine_of(spec).measures
    on_cpu_without = on_cpu and not predicted and "transformer_engine" in engine
    lack = " with no Transformer Engine" * (on_cpu_without or lacks_transformer_engine(engine))
    if predicted:
        return f"predicted for {gpus} x {hardware}{lack}: not a measurement"
    if on_cpu:
        return f"on the CPU, {gpus} rank{'s' * (gpus > 1)}{lack}: not a GPU measurement"
    return f"on {gpus} x {environment.get('device_name', hardware)}{lack}"


def model_words(spec: Mapping[str, Any], model: Mapping[str, Any]) -> str:
    facts = [count(model["parameters"])] if "parameters" in model else []
    facts += [f"without {setting}" for setting in model.get("left_out", ())]
    return str(spec["arch"]["name"]) + (f" ({', '.join(facts)})" if facts else "")


def heading(
    spec: Mapping[str, Any],
    model: Mapping[str, Any],
    environment: Mapping[str, Any],
    *,
    predicted: bool = False,
    rehearsal: Rehearsal | None = None,
) -> str:
    if graph := spec.get("algorithm"):  # each call has a layout of its own
        what = f"{'asynchronous ' * spec['asynchronous']}{graph['name']}"
        roles = {f"roles.{role}": arch["name"] for role, arch in spec["roles"].items()}
        overrides = [*work_words(spec, but=["asynchronous"]), *format_overrides(roles)]
    else:
        what = f"{spec['workload']} with {own_engine(spec)['name']}"
        overrides = [*layout_words(spec), *work_words(spec)]
    where = _rehearsed_words(spec) if rehearsal else device_words(spec, environment, predicted=predicted)
    lines = [f"{model_words(spec, model)} {what}, {spec['precision']}, {where}", " ".join(overrides)]
    lines += [lacking_words([rehearsal])] if rehearsal and rehearsal.lacks else []
    return printable("\n".join(lines))


def _rehearsed_words(spec: Mapping[str, Any]) -> str:
    gpus, hardware = spec["gpus"], (spec.get("hardware") or {}).get("name", "GPU")
    place = f"{gpus} CPU rank{'s' * (gpus > 1)}" if spec["device"] == "cpu" else f"{gpus} x {hardware}"
    return f"rehearsed for {place} on fake tensors: nothing was measured"


def lacking_words(rehearsals: Iterable[Rehearsal]) -> str:
    lacks = dict.fromkeys(kernel for rehearsal in rehearsals for kernel in rehearsal.lacks)
    return printable(f"GPU-only kernels that a trace cannot use: {', '.join(lacks)}.") if lacks else ""


def unmodelled_words(result: Result) -> str:
    if not (settings := result.unmodelled):
        return ""
    does = "does" if len(settings) == 1 else "do"
    # An engine may count its own FLOPs.
    lacks = "prediction" if "mfu" in result.metrics or result.rehearsal else "prediction or MFU"
    return printable(f"It has no {lacks}: the estimator does not know what {', '.join(settings)} {does}.")


def note_of(result: Result) -> str:
    """What a reader of its figures must be told."""
    host = host_words(result.predicted) if result.traced else ""  # a trace's verdict is about the device alone
    return " ".join(filter(None, [printable(result.method.get("note") or ""), unmodelled_words(result), host]))


def price_words(price: float | None) -> str:
    return f" at {price:g} a GPU-hour" if price else ""


def misfit_words(predicted: Mapping[str, Any]) -> str:
    return "It does not fit" if predicted["would_prune"] else "It probably does not fit"


def host_words(predicted: Mapping[str, Any]) -> str:
    if predicted.get("host_fits", True):
        return ""
    need = gibibytes(predicted["host_memory_gib"])
    return f"It is predicted to need {need} of host memory on a node, which is more than the launcher allows."


def need_interval(predicted: Mapping[str, Any]) -> str:
    """To follow the memory that a run needs on the device. A stored prediction may have none."""
    ends = [predicted[end] for end in ("device_memory_gib_low", "device_memory_gib_high") if end in predicted]
    return f" (90% interval {span('device_memory_gib', ends)})" if ends else ""


def too_large_words(result: Result) -> str:
    """Of an estimate that is predicted not to fit."""
    predicted = result.predicted
    if (most := predicted.get("largest_batch")) and not host_words(predicted):
        rest = "the others would wait" if result.workload.has("load") else "the batch would run in waves"
        return f"Only {most:,} requests fit at once, so {rest}."
    interval = need_interval(predicted)
    need = f"It is predicted to need {gibibytes(predicted['device_memory_gib'])} on the device{interval}"
    doubt = ", so it may yet fit" * (not (predicted.get("would_prune", True) or host_words(predicted)))
    return f"{need}{doubt}. {host_words(predicted)}".strip()


def overload_words(result: Result) -> str:
    if result.status != "estimated" or result.predicted.get("keeps_up", True):
        return ""
    return f"It would not keep up with rate={result.spec['rate']:g}, so waits grow for as long as the load lasts."


def profile_words(predicted: Mapping[str, Any], whose: str, snapshot: str | None = None) -> str:
    """How much of a predicted time rests on measured operators; with a snapshot, where those are kept too."""
    if "profiled_share" not in predicted:
        return f"None of {whose} time rests on measured operators: `profile` times them on the hardware itself."
    where = f", from {printable(snapshot.rpartition('@')[0])}" if snapshot else "."
    return f"{predicted['profiled_share']:.0%} of {whose} time rests on measured operators and collectives{where}"
