import pytest

from runner.engines.vllm.worker_faults import cause_of

DIED = RuntimeError("Engine core initialization failed. See root cause above.")
NO_NVCC = "Could not find nvcc and default cuda_home='/usr/local/cuda' doesn't exist"


def logged(error, level="ERROR"):
    return f"(EngineCore pid=7) {level} 03-04 10:00:00 [core.py:1] {error}\n"


@pytest.mark.parametrize(
    ("log", "advice"),
    [
        (logged(f"RuntimeError: {NO_NVCC}"), "CUDA toolkit's bin folder on PATH"),
        (logged("torch._inductor.exc.InductorError: RuntimeError: Failed to find C compiler."), "Install gcc"),
        (
            "main.c:5:10: fatal error: Python.h: No such file or directory\n"
            + logged("subprocess.CalledProcessError: Command '['gcc']' returned non-zero exit status 1."),
            "python3-dev",
        ),
    ],
)
def test_a_missing_compiler_is_named_with_what_to_install(log, advice):
    cause = cause_of(DIED, log)
    assert advice in cause
    assert cause.endswith(log.strip().partition("[core.py:1] ")[2])


def test_a_kernel_that_vllm_did_without_is_not_blamed():
    log = logged(f"Failed to initialize a workspace: {NO_NVCC}", "WARNING") + logged("ValueError: too wide")
    assert cause_of(DIED, log) == "ValueError: too wide"
