"""Fits each timed GPU's kernel rates to NVIDIA's timings, and scores them on shapes that were kept out of the fit.

python benchmarks/kernel_refit.py [--timings FOLDER] [--write] exits 1 on a missed target. It needs the tables of
aiconfigurator-core 0.12.0: importable, or anywhere under FOLDER, such as an environment of its own.
"""

import argparse
import importlib.util
import json
import math
import sys
from dataclasses import astuple, fields
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from kernel_timings import FAMILIES, GPUS, Family, Tables, gemms, with_loads
from scipy.optimize import least_squares

from runner.core.hardware import Hardware, load_preset
from runner.estimate.constants import Constants, priors
from runner.estimate.device import describe
from runner.estimate.frameworks import Framework
from runner.estimate.kernels import Kernels
from runner.estimate.rates import (
    FITTED,
    AttentionRates,
    Chip,
    DecodeRates,
    ExpertRates,
    Figures,
    FusedRates,
    GemmRates,
    kind_of,
)

TARGETS = {"GEMM": 0.08, "attention": 0.12, "experts": 0.20}
CREDIT = (
    "Fitted by benchmarks/kernel_refit.py to the kernel timings of aiconfigurator-core 0.12.0, "
    "Copyright NVIDIA Corporation & Affiliates, under the Apache License 2.0. "
    "A family's numbers are the fields of its class in runner/estimate/rates.py, in order."
)
SAMPLE_ROWS = 2000
"""Of each family on each GPU: so many to fit, and so many to score."""
FEWEST_ROWS = 200
"""Of a server, for it to have rates of its own."""
LASTING_MS = 10.0
"""A GEMM that takes longer was repeated for long enough to meet the power limit."""
PRIOR_WEIGHT = 0.15
"""A factor of e from its start costs a parameter as much as an error of 15% costs a row."""
STARTS: dict[type, dict[str, tuple[float, float, float]]] = {
    GemmRates: {
        "speed": (0.9, 0.1, 1.15),
        "ramp_depth": (100, 1, 2000),
        "tail_waves": (0.2, 0.01, 1),
        "padding": (0.3, 0.01, 1),
        "memory_share": (0.8, 0.2, 0.95),
        "activation_cost": (1, 0.3, 6),
        "ridge": (0.5, 0.05, 3),
        "latency_s": (3e-6, 5e-7, 3e-5),
        "chain_s": (3e-8, 1e-9, 1e-6),
        "cast_share": (0.6, 0.1, 0.95),
    },
    AttentionRates: {
        "speed": (0.8, 0.2, 1.6),
        "softmax_width": (64, 4, 2000),
        "ramp_keys": (250, 10, 2000),
        "tail_waves": (0.5, 0.05, 2),
        "least_waves": (0.1, 0.005, 1),
        "least_queries": (64, 2, 256),
        "latency_s": (8e-6, 1e-6, 3e-5),
        "query_passes": (0.3, 0.01, 8),
        "cache_passes": (3, 0.01, 16),
    },
    FusedRates: {
        "traffic": (1, 0.1, 10),
        "products": (1, 0.2, 20),
        "launches": (1, 0.1, 10),
        "step_s": (1e-8, 1e-10, 1e-6),
    },
    DecodeRates: {
        "memory_share": (0.85, 0.2, 0.95),
        "value_s": (2e-11, 1e-12, 1e-9),
        "speed": (0.7, 0.05, 2),
        "ridge": (0.5, 0.05, 3),
        "head_s": (1e-6, 1e-8, 1e-4),
        "latency_s": (8e-6, 1e-6, 3e-5),
        "chain_s": (5e-8, 1e-9, 2e-6),
    },
}
"""Each parameter's start, and the least and the most that physics allows."""
STARTS[ExpertRates] = STARTS[GemmRates] | {
    "traffic": (1, 0.05, 4),
    "launches": (1, 0.05, 4),
    "foreign_passes": (1, 0.01, 8),
}


def find_timings(given: Path | None) -> Path:
    package = importlib.util.find_spec("aiconfigurator_core")
    folder = given or (Path(package.origin).parent if package and package.origin else None)
    if folder and (found := next(folder.rglob("h100_sxm/gemm"), None)):
        return found.parent.parent
    sys.exit("No kernel timings were found. Install aiconfigurator-core==0.12.0 anywhere, and give --timings FOLDER.")


def starts(family: str) -> Any:
    kind = kind_of(family)
    return kind(**{name: start for name, (start, _, _) in STARTS[kind].items()})


def burst_constants() -> Constants:
    """Those of a kernel that is timed alone."""
    alone = dict.fromkeys(("matmul_efficiency", "narrow_efficiency", "attention_speed", "memory_speed"), 1.0)
    return Constants(**priors().constants | alone | {"cache_speed": 1.0, "power_exponent": 0.0})


def predicted_ms(family: Family, hardware: Hardware, families: dict[str, Any], columns: dict[str, Any]) -> Any:
    """By the cost model itself."""
    unfitted = {name: starts(name) for name in ("gemm", "attention", "decode", "experts")}
    run = {"kv_precision": None, "training": False} | family.run
    device = describe(hardware, family.precision, **run, chip=Chip(unfitted | families))
    kernels = Kernels(device, Framework(), burst_constants(), 1.0)
    return 1e3 * kernels.run(family.operators(columns, kernels), backward=False).forward_s


def columns_of(rows: pd.DataFrame) -> dict[str, Any]:
    return {str(name): column.to_numpy(float) for name, column in rows.select_dtypes("number").items()}


def sampled(rows: pd.DataFrame) -> pd.DataFrame:
    return with_loads(rows.sample(min(len(rows), SAMPLE_ROWS), random_state=0))


def from_l2(rows: pd.DataFrame, hardware: Hardware) -> pd.Series:
    """Rows that found in the L2 cache what a real step reads from memory, where that read would weigh."""
    if "reread_bytes" not in rows:
        return pd.Series(data=False, index=rows.index)
    read_ms = rows.read_bytes / hardware.memory_gb_s / 1e6
    return (rows.reread_bytes < GPUS[hardware.name].l2_mib * 2**20) & (read_ms > 0.25 * rows.latency)


def fit(family: Family, hardware: Hardware, families: dict[str, Any], rows: pd.DataFrame) -> Any:
    """From the family's rates among `families`, if it has any."""
    rows = sampled(rows[~from_l2(rows, hardware)])
    kind, columns = kind_of(family.name), columns_of(rows)
    _, least, most = np.log([STARTS[kind][field.name] for field in fields(kind)]).T
    start = np.clip(np.log(astuple(families.get(family.name) or starts(family.name))), least, most)
    # Most rows are smaller than any model's, so those that are not count double.
    weights = np.where(rows.eval(family.real), 1.0, 0.5)

    def residuals(logs: Any) -> Any:
        trial = families | {family.name: kind(*np.exp(logs).tolist())}
        errors = np.log(predicted_ms(family, hardware, trial, columns) / columns["latency"])
        robust = np.sign(errors) * np.sqrt(np.hypot(errors, 0.03) - 0.03)  # squared, about the absolute error
        return np.concatenate([np.sqrt(weights) * robust, math.sqrt(PRIOR_WEIGHT) * (logs - start)])

    best = least_squares(residuals, start, bounds=(least, most), max_nfev=40, ftol=1e-4).x
    return kind(*(float(f"{value:.3g}") for value in np.exp(best)))


def usual(rows: pd.DataFrame) -> pd.DataFrame:
    """Of the backend that a server mostly picks for experts, with `ep` and without. Others are for odd shapes."""
    if "backend" not in rows:
        return rows
    return rows[rows.backend == rows.groupby(rows.moe_ep_size > 1).backend.transform(lambda names: names.mode()[0])]


def fit_family(family: Family, hardware: Hardware, earlier: dict[str, Any], rows: pd.DataFrame) -> dict[str, Any]:
    """Its rates for all servers together, and those of each server that has enough timings."""
    common = {family.name: fit(family, hardware, earlier, rows)}
    servers = rows.groupby("engine") if family.by_server and rows.engine.nunique() > 1 else ()
    return common | {
        f"{server}/{family.name}": fit(family, hardware, earlier | common, usual(own))
        for server, own in servers
        if len(own) >= FEWEST_ROWS
    }


def fit_gpu(tables: Tables) -> tuple[dict[str, Any], pd.DataFrame]:
    """Its rates by family, and the error of each held-out row."""
    hardware, fitted, scored = load_preset(tables.preset), {}, []
    for family in FAMILIES:
        if (rows := family.rows(tables)).empty:
            continue
        held_out = family.held_out(rows) | (not family.fitted)
        if family.fitted:
            fitted |= fit_family(family, hardware, fitted, rows[~held_out])
        for server, shapes in sampled(rows[held_out]).groupby("engine"):
            own = {family.name: fitted[name]} if (name := f"{server}/{family.name}") in fitted else {}
            ratio = predicted_ms(family, hardware, fitted | own, columns_of(shapes)) / shapes.latency
            labels = {"gpu": tables.preset, "family": family.name, "operator": family.operator}
            real = shapes.eval(family.real) & ~from_l2(shapes, hardware)
            scored.append(pd.DataFrame(labels | {"error": abs(ratio - 1), "real": real}))
        if family.operator == "experts":  # few models were timed, so the shipped rates have seen them all
            fitted |= fit_family(family, hardware, fitted, rows)
    # Training's fp8 GEMMs are cuBLASLt's, which of the three servers only TensorRT-LLM calls.
    return fitted | ({"gemm_fp8": fitted["trtllm/gemm_fp8"]} if "trtllm/gemm_fp8" in fitted else {}), pd.concat(scored)


def watts_per_tflops(hardware: Hardware) -> float:
    return (hardware.power_w or math.inf) / (Figures.of(hardware).tflops * hardware.matmul_fraction)


def energy(tables: Tables, families: dict[str, Any]) -> float:
    """That with which the priors give the clock of its longest GEMMs. vLLM's weights are not random, and draw less."""
    hardware, constants = load_preset(tables.preset), priors().values
    rows = gemms(tables, "bfloat16", ("sglang", "trtllm"), 2.0).query(
        f"latency > {LASTING_MS} and n >= 4096 and k >= 4096"
    )
    clock = np.median(predicted_ms(FAMILIES[0], hardware, families, columns_of(rows)) / rows.latency)
    power = clock ** (1 / constants.power_exponent)
    return float(watts_per_tflops(hardware) / constants.ample_watts_per_tflops / power)


def stored_text(rates: dict[str, dict[str, Any]], energies: dict[str, float]) -> str:
    """A line for each family. One node's cooling moves its energy, so an architecture has its GPUs' median."""
    presets, gpus = {name: load_preset(name) for name in rates}, []
    for name, hardware in presets.items():
        alike = [energies[other] for other in presets if presets[other].generation == hardware.generation]
        usual = round(float(np.median(alike)), 3)
        facts = {"architecture": hardware.generation, "figures": Figures.of(hardware)._asdict(), "energy": usual}
        facts["watts_per_tflops"] = round(watts_per_tflops(hardware) / usual, 4)
        lines = ",\n".join(f'  "{family}": {json.dumps(astuple(values))}' for family, values in rates[name].items())
        gpus.append(f' "{name}": {json.dumps(facts)[:-1]}, "families": {{\n{lines}\n }}}}')
    return f'{{"credit": {json.dumps(CREDIT)},\n"gpus": {{\n' + ",\n".join(gpus) + "\n}}\n"


def medians(scored: pd.DataFrame, by: str) -> str:
    table = scored.pivot_table("error", by, "gpu", "median", margins=True, margins_name="all", sort=False).drop("all")
    return table.to_string(float_format="{:.1%}".format, na_rep="", index_names=False)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--timings", type=Path, help="a folder that holds aiconfigurator_core")
    parser.add_argument("--write", action="store_true", help=f"store the rates in {FITTED.name}")
    arguments = parser.parse_args()
    root = find_timings(arguments.timings)
    rates, energies, errors = {}, {}, []
    for preset in GPUS:
        rates[preset], held_out = fit_gpu(Tables(root, preset))
        energies[preset] = energy(Tables(root, preset), rates[preset])
        errors.append(held_out)
    scored = pd.concat(errors, ignore_index=True)
    print(f"Median error on held-out shapes:\n{medians(scored, 'family')}\n")
    print(f"On those of real models' sizes, read from memory:\n{medians(scored[scored.real], 'family')}\n")
    print(f"By operator, on all held-out shapes:\n{medians(scored, 'operator')}\n")
    missed = False
    for operator, rows in scored.groupby("operator", sort=False):
        error, target = rows.error.median(), TARGETS.get(str(operator))
        missed |= error > (target or math.inf)
        against = f" (target {target:.0%})" if target else ""
        print(f"{operator}: {error:.1%}{against}; nine in ten within {rows.error.quantile(0.9):.0%}")
    if arguments.write:
        FITTED.write_text(stored_text(rates, energies), encoding="utf-8")
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
