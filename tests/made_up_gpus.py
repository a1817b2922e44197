"""Stand-ins for the programs that tell of GPUs, which answer as their manuals say."""

import json
import os
import shlex
import subprocess
import sys

H100 = ("NVIDIA H100 80GB HBM3", "9.0")
V100 = ("Tesla V100-SXM2-32GB", "7.0")
B200 = ("NVIDIA B200", "10.0")


def program(path, script):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{script}\n")
    path.chmod(0o755)


def build_driver_library(folder, cuda):
    """A libcuda that only tells its version, in which 12080 is 12.8. Gives the folder, for LD_LIBRARY_PATH."""
    source = f"int cuDriverGetVersion(int *version) {{ *version = {cuda}; return 0; }}"
    command = ["gcc", "-shared", "-fPIC", "-x", "c", "-", "-o", folder / "libcuda.so.1"]
    subprocess.run(command, input=source, text=True, check=True, env={"PATH": os.defpath})
    return str(folder)


def show_gpus(folder, driver=None, cards=(), nodes=()):
    """Writes nvidia-smi and sinfo. Each of `nodes` is a partition, its Gres and its features."""

    def says(lines):
        return f"printf '%s\\n' {shlex.join(lines)}" if lines else "echo 'It has failed.'; exit 9"

    with_capability = says([f"{driver}, {name}, {capability}" for name, capability in cards])
    if driver and driver < "500":
        with_capability = "echo 'Field \"compute_cap\" is not a valid field to query.'; exit 2"
    program(
        folder / "nvidia-smi",
        f"""case "$*" in
        '--query-gpu=driver_version,name,compute_cap --format=csv,noheader') {with_capability};;
        '--query-gpu=driver_version,name --format=csv,noheader') {says([f"{driver}, {name}" for name, _ in cards])};;
        *) exit 2;;
        esac""",
    )
    rows = [{"%P": partition, "%G": gres, "%f": features, "%N": "node1"} for partition, gres, features in nodes]
    program(
        folder / "sinfo",
        f'exec {shlex.quote(sys.executable)} -S -c {shlex.quote(_SINFO)} {shlex.quote(json.dumps(rows))} "$@"',
    )


_SINFO = """
import json, sys
rows = json.loads(sys.argv[1]) or sys.exit("sinfo: error: Unable to contact slurm controller")
fields = next((word[9:].split("|") for word in sys.argv if word.startswith("--format=")), [])
for row in rows:
    print("|".join(row.get(field, "64") for field in fields))
"""
