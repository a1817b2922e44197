"""Results with chosen times, for what reads results and should not wait for an engine."""

import functools
import math

import yaml

from runner.core.paths import CONF
from runner.core.result import Result
from runner.core.store import write_result
from runner.engines.collect import with_times
from runner.resolve.spec import resolve


@functools.cache
def _spec():
    values = {"arch": yaml.safe_load((CONF / "arch" / "llama.yaml").read_text()), "engine": {"name": "autosp"}}
    return resolve(values | {"device": "cuda"}).model_dump(mode="json")


def made(time_s=1.0, *, status="ok", steps=None, environment=None, metrics=None, **settings):
    """`settings` change the spec: `tp=2`, or `launcher__nodelist="a"` for a group's key."""
    spec = dict(_spec())
    for key, value in settings.items():
        group, _, inner = key.partition("__")
        spec[group] = (spec[group] or {}) | {inner: value} if inner else value
    overrides = [f"{key.replace('__', '.')}={value}" for key, value in settings.items()]
    result = Result(status=status, spec=spec, overrides=overrides, environment=environment or {})
    if status == "estimated":
        predicted = {"step_time_s": time_s, "fits": True} | (metrics or {})
        return result.model_copy(update={"predicted": predicted, "spec": spec | {"engine": {"name": "estimator"}}})
    if status != "ok":
        return result.model_copy(update={"reason": f"It ended as {status}."})
    steps = steps or [1 + 0.002 * (step % 3 - 1) for step in range(12)]
    result = result.model_copy(update={"metrics": metrics or {}})
    return with_times(result, {"step_time_s": [time_s * step for step in steps]})


def noisy(chance, time_s, noise, **settings):
    return made(time_s * math.exp(chance.gauss(0, noise)), **settings)


def stored(folder, results):
    for number, result in enumerate(results):
        write_result(folder / str(number), result)
    return folder
