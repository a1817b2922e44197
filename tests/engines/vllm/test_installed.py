import sys

import pytest
from vllm_specs import spec

from runner.core.errors import Malformed
from runner.engines.vllm import installed
from runner.engines.vllm.adapter import Vllm

CUDA, ROCM, CPU = "0.31.0", "0.31.0+rocm721", "0.31.0+cpu"


def python_with(tmp_path, version):
    """An interpreter that sees this vLLM's metadata."""
    (tmp_path / "vllm-0.31.0.dist-info").mkdir()
    (tmp_path / "vllm-0.31.0.dist-info/METADATA").write_text(f"Name: vllm\nVersion: {version}\n")
    python = tmp_path / "python"
    python.write_text(f'#!/bin/sh\nPYTHONPATH="{tmp_path}" exec "{sys.executable}" "$@"\n')
    python.chmod(0o755)
    return str(python)


@pytest.mark.parametrize(
    ("version", "device", "vendor", "mend"),
    [
        (CPU, "cuda", "nvidia", "DEVICE=cuda`, or give"),
        (CPU, "cuda", None, "DEVICE=cuda` or `make engines DEVICE=rocm"),
        (CUDA, "cuda", "amd", "DEVICE=rocm"),
        (CUDA, "cpu", "cpu", "DEVICE=cpu"),
    ],
)
def test_a_build_for_another_device_is_refused(tmp_path, version, device, vendor, mend):
    with pytest.raises(Malformed, match=mend):
        installed.check_build(python_with(tmp_path, version), device, vendor)


@pytest.mark.parametrize(("version", "device"), [(CUDA, "cuda"), (ROCM, "cuda"), (CPU, "cpu")])
def test_a_run_goes_ahead_on_its_own_kind_of_build(tmp_path, version, device):
    assert Vllm().check_installed(spec(engine={"python": python_with(tmp_path, version)}, device=device)) is None


def test_an_old_release_is_refused_for_a_run_and_does_not_stop_a_plan(tmp_path):
    old = spec(engine={"python": python_with(tmp_path, "0.11.0+cpu")})
    with pytest.raises(Malformed, match=r"has vLLM 0\.11\.0\+cpu, and engine=vllm needs"):
        Vllm().check_installed(old)
    assert Vllm().check(old) is None


def test_an_interpreter_inside_a_container_is_left_to_its_worker():
    assert Vllm().check_installed(spec(engine={"python": "/inside/a/container/python"})) is None


@pytest.mark.parametrize(
    ("version", "vendor", "device"),
    [(CPU, "nvidia", "cuda"), (CPU, "amd", "rocm"), (CUDA, "amd", "rocm"), (ROCM, "nvidia", "cuda")],
)
def test_doctor_is_told_the_command_that_mends_a_wrong_build(version, vendor, device):
    (fault,) = Vllm().diagnose({"vllm": version}, vendor)
    assert fault.endswith(f"`make engines DEVICE={device}`.")


@pytest.mark.parametrize(("version", "vendor"), [(CUDA, "nvidia"), (ROCM, "amd"), (CPU, None), (CUDA, None)])
def test_doctor_finds_no_fault_in_a_right_build_or_on_a_login_node(version, vendor):
    assert Vllm().diagnose({"vllm": version}, vendor) == []
