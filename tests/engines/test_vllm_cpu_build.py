"""The vLLM that `make` compiles, on each kind of x86 CPU. vLLM loads another library for each."""

import subprocess

import pytest
from commands import ROOT

pytestmark = pytest.mark.engine

PYTHON = ROOT / (".venv-vllm-cpu" if (ROOT / ".venv-vllm-cpu").exists() else ".venv-vllm") / "bin/python"
RUN_A_KERNEL = """
import sys, torch
if kind := sys.argv[1:]:
    torch.cpu._is_avx512_supported = lambda: True
    torch.cpu._is_avx512_bf16_supported = lambda: kind == ["bf16"]
from vllm.platforms import current_platform
current_platform.import_kernels()
import vllm._C
gate_and_value, found = torch.linspace(-3, 3, 128).view(2, 64), torch.empty(2, 32)
torch.ops._C.silu_and_mul(found, gate_and_value)
torch.testing.assert_close(found, torch.nn.functional.silu(gate_and_value[:, :32]) * gate_and_value[:, 32:])
print("AVX-512" if torch.cpu._is_avx512_supported() else "AVX2")
"""


@pytest.mark.parametrize(
    ("command", "seen"),
    [
        (["qemu-x86_64", "-cpu", "Haswell", PYTHON, "-c", RUN_A_KERNEL], "AVX2"),
        # QEMU cannot present AVX-512, and the machine may lack it. The kernels are the same, so vLLM is only told so.
        ([PYTHON, "-c", RUN_A_KERNEL, "plain"], "AVX-512"),
        ([PYTHON, "-c", RUN_A_KERNEL, "bf16"], "AVX-512"),
    ],
    ids=["avx2", "avx512", "avx512-bf16"],
)
def test_its_kernels_load_once_and_compute(command, seen):
    ran = subprocess.run(command, capture_output=True, text=True)
    assert (ran.returncode, ran.stdout.split()[-1:]) == (0, [seen]), ran.stderr[-3000:]
    assert "Failed to import from vllm._C" not in ran.stdout + ran.stderr
