"""Finds the constants with which the cost model predicts as release 0.1 did, for runner/estimate/format_1.py.

python benchmarks/format_1_refit.py [--write]

Both predict a grid of usual jobs, and nothing measured is used. It needs the repository's history.
"""

import argparse
import csv
import json
import tempfile
from collections.abc import Iterator, Sequence
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
from against_release import run_in, unpack_release

from runner.estimate import format_1
from runner.estimate.constants import Calibration, definitions, shipped
from runner.estimate.fit import Fit, Observation
from runner.estimate.prior import GAUSSIAN_TAILS, Floats, Prior
from runner.tables.csv_files import Row
from runner.tables.runs import run_of

RENAMED = {
    "matmul_efficiency": "matmul_efficiency",
    "attention_speed": "attention_efficiency",
    "memory_speed": "memory_efficiency",
    "cache_speed": "cache_efficiency",
    "link_speed": "link_efficiency",
    "pcie_speed": "pcie_efficiency",
}
"""Each is now a factor on a timed kernel's speed, and was a share of the peak."""
RESHAPED = ("kernel_latency_s", "portable_attention_efficiency")
"""They mean what they did, and stand beside other terms."""
STAND_INS = {
    "tail_waves": ("matmul_efficiency", "memory_speed"),
    "ramp_depth": ("matmul_efficiency",),
    "product_latency_s": ("kernel_latency_s",),
    "attention_ramp_keys": ("attention_speed",),
    "collective_latency_s": ("kernel_latency_s",),
    "link_hop_s": ("link_speed",),
}
"""For each that the timings have replaced, those that move predictions most like it."""
NUDGE = 1.5
GPUS = ("a100-80gb", "h100-80gb", "h200", "b200", "mi300x", "l40s")
_SIZES = ("layers", "hidden", "ffn_hidden", "heads", "kv_heads")
SMALL, MIDDLE, LARGE = (
    dict(zip(_SIZES, sizes, strict=True)) | {"vocab": 100_000}
    for sizes in ((24, 2048, 5632, 16, 16), (40, 5120, 13824, 40, 8), (64, 7168, 20480, 56, 8))
)


def jobs() -> Iterator[dict[str, Any]]:
    meshes = ((SMALL, 1, 1, 2), (SMALL, 2, 1, 4), (SMALL, 1, 1, 32), (MIDDLE, 4, 2, 32), (LARGE, 8, 4, 128))
    for gpu in GPUS:
        for (model, tp, pp, gpus), seq_len in product(meshes, (2048, 8192)):
            work = {"gpu": gpu, **model, "gpus": gpus, "seq_len": seq_len, "global_batch": 4 * gpus, "micro_batch": 1}
            yield work | {"framework": "megatron-core", "tp": tp, "pp": pp, "zero": 1, "recompute": "none"}
            yield work | {"framework": "pytorch-fsdp", "tp": 1, "pp": 1, "zero": 3, "recompute": "full"}
        for (model, tp), batch, input_len in product(((SMALL, 1), (MIDDLE, 2), (LARGE, 8)), (1, 8, 64), (256, 1024)):
            work = {"gpu": gpu, **model, "gpus": tp, "tp": tp, "batch": batch, "input_len": input_len}
            yield work | {"framework": "vllm", "output_len": 256}


def predicted_by_release(release: Path, rows: Sequence[dict[str, Any]], constants: dict[str, float]) -> list[Row]:
    """The jobs, as if that release's predictions had been measured."""
    table, calibration = release / "jobs.csv", release / "calibration.json"
    calibration.write_text(json.dumps({"format": 1, "constants": constants}))
    with table.open("w", newline="") as file:
        writer = csv.DictWriter(file, list({key: None for row in rows for key in row}))
        writer.writeheader()
        writer.writerows(rows)
    run_in(release, f"predict {table} --calibration {calibration} --out {release / 'predicted.csv'}")
    with (release / "predicted.csv").open(newline="") as file:
        return [_as_measured(*pair) for pair in zip(rows, csv.DictReader(file), strict=True)]


def _as_measured(job: dict[str, Any], cells: Row) -> Row:
    time = "latency_s" if "batch" in job else "step_time_s"
    return {key: str(value) for key, value in job.items()} | {time: cells[f"predicted_{time}"]}


def plain_heirs(old: dict[str, float]) -> list[format_1.Heir]:
    """Before any fit. In that release the device waited for every scheduler, and trtllm's was always native."""
    heir, share = format_1.Heir, "overlapped_scheduler_share"
    heirs = [heir(name, old[name], {name: 1}) for name in definitions() if name in old and name not in RENAMED]
    heirs += [heir(name, 1.0, {was: 1}) for name, was in RENAMED.items()]
    heirs.append(heir("send_overlap_efficiency", old["overlap_efficiency"], {"overlap_efficiency": 1}))
    for name in ("ample_watts_per_tflops", "power_exponent"):  # with matmul_efficiency they gave one rate
        heirs.append(heir(name, old[name], {"matmul_efficiency": 0, name: 1}))
    for end in ("step_s", "request_s"):
        heirs.append(heir(f"persistent_{end}", old[f"native_{end}"], {f"native_{end}": 1}))
        heirs.append(heir(f"persistent_{end}", old[f"scheduler_{end}"] * old[share], {share: 1, f"scheduler_{end}": 1}))
    for server in ("native_step_s", share):
        heirs += [heir("exposed_scheduler_share", 1.0, {server: 0}), heir("early_start_s", 1e-9, {server: 0})]
    return heirs


def fitted_heirs(old: dict[str, float], plain: list[Row], nudged: dict[str, list[Row]]) -> list[format_1.Heir]:
    heirs, names = plain_heirs(old), list(definitions())
    start = Calibration(constants=shipped().constants | {heir.name: heir.value for heir in heirs})
    reach = np.array([2.0 * (name in (*RENAMED, *RESHAPED)) for name in names])
    spreads = np.array([constant.spread for constant in definitions().values()])

    def fit_of(rows: list[Row]) -> Fit:
        prior = Prior(start, spreads, -reach, reach, GAUSSIAN_TAILS)
        return Fit([Observation(run_of(row)) for row in rows], prior, [1.0] * len(rows))

    posterior = (fit := fit_of(plain)).posterior()
    for name in dict.fromkeys(fit.names.tolist()):
        errors = abs(np.expm1(posterior.errors[fit.names == name]))
        print(f"{name:18}median {np.median(errors):.1%}, nine in ten within {np.quantile(errors, 0.9):.1%}")
    values, slopes = posterior.calibration.constants, fit.tangent_at(posterior.log_offsets).slopes
    powers: dict[str, dict[str, float]] = {name: {} for name in names}
    for retired, stand_ins in STAND_INS.items():
        moved: Floats = (fit.errors_before - fit_of(nudged[retired]).errors_before) / np.log(NUDGE)
        columns = slopes[:, [names.index(name) for name in stand_ins]]
        for name, power in zip(stand_ins, np.linalg.lstsq(columns, moved)[0].tolist(), strict=True):
            powers[name][retired] = round(power, 3)
    return [
        heir._replace(value=values[heir.name], powers=heir.powers | powers[heir.name])
        if heir.name in (*RENAMED, *RESHAPED)
        else heir._replace(value=float(f"{heir.value:.5g}"))
        for heir in heirs
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--write", action="store_true", help=f"replace {format_1.FITTED.name}")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        release = unpack_release(Path(folder))
        stored = json.loads((release / "runner/estimate/data/shipped.json").read_text())
        old, grid = stored["constants"], list(jobs())
        nudged = {name: predicted_by_release(release, grid, {name: NUDGE * old[name]}) for name in STAND_INS}
        heirs = fitted_heirs(old, predicted_by_release(release, grid, {}), nudged)
    if arguments.write:
        kept = "".join(f' "{key}": {json.dumps(stored[key])},\n' for key in ("constants", "interval_scale"))
        lines = ",\n".join(f"  {json.dumps(heir._asdict())}" for heir in heirs)
        format_1.FITTED.write_text(f'{{\n{kept} "heirs": [\n{lines}\n ]\n}}\n', encoding="utf-8")


if __name__ == "__main__":
    main()
