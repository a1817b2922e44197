"""`doctor` and a local run, given a torch that cannot use the GPUs. The GPUs and the packages' files are made up."""

import venv

import pytest
from made_up_gpus import B200, H100, V100, build_driver_library, show_gpus

from runner.launch import cards, fitness, machine
from runner.reporting.console import console
from runner.resolve.spec import resolve

CUDA_13, CUDA_12, ROCM, CPU = "cuda = '13.0'", "cuda = '12.6'", "hip = '7.2.53211'", "cuda = hip = None"
NEW, OLD = {"driver": "580.95.05", "cards": [H100]}, {"driver": "570.133.20", "cards": [H100]}


@pytest.fixture
def python_with(tmp_path, monkeypatch):
    """Makes an interpreter in the place of the checkout's own, on a machine with the given GPUs."""
    monkeypatch.setenv("PATH", str(tmp_path / "programs"))
    monkeypatch.setattr(console, "width", 1000)
    monkeypatch.setattr(fitness, "CHECKOUT", tmp_path)
    monkeypatch.setattr(cards, "AMD_NODES", tmp_path / "kfd")

    def made(torch, gpus, place=".venv", library=b"", amd=(), **versions):
        show_gpus(tmp_path / "programs", **gpus)
        for number, target in enumerate((0, *amd)):
            (tmp_path / "kfd" / str(number)).mkdir(parents=True)
            (tmp_path / "kfd" / str(number) / "properties").write_text(f"simd_count 8\ngfx_target_version {target}\n")
        names = [name for name, _ in gpus.get("cards", ())] + ["AMD GPU" for _ in amd]
        monkeypatch.setattr(machine, "visible_gpus", lambda: [machine.Gpu("0", "0", name) for name in names])
        cards.local_cards.cache_clear()
        venv.create(tmp_path / place, symlinks=True)
        (site,) = (tmp_path / place).glob("lib/python*/site-packages")
        for name, version in {"torch": "2.13.0", "deepspeed": "1", "transformers": "5", **versions}.items():
            (site / f"{name}-{version}.dist-info").mkdir()
            (site / f"{name}-{version}.dist-info/METADATA").write_text(f"Name: {name}\nVersion: {version}\n")
        (site / "torch/lib").mkdir(parents=True)
        (site / "torch/version.py").write_text(torch)
        (site / "torch/lib/libtorch_python.so").write_bytes(library)
        return str(tmp_path / place / "bin/python")

    yield made
    cards.local_cards.cache_clear()


@pytest.fixture
def doctor(in_process):
    def row(python, engine):
        code, text = in_process("doctor", f"engine.python={python}")
        assert code == 0
        return " ".join(text.partition(f"\nengine={engine} ")[2].split("\nengine=")[0].split("\nlauncher=")[0].split())

    return row


def refusal(python, **keys):
    arch = {"family": "llama", "layers": 1, "hidden": 64, "heads": 2, "vocab": 64}
    return fitness.gpu_refusal(resolve({"arch": arch, "engine": {"name": "autosp", "python": python}, **keys}, []))


@pytest.mark.parametrize(
    ("torch", "machine_has", "fault", "remedy"),
    [
        (CUDA_13, {"gpus": OLD}, "driver 580 or later, and this machine has 570.133.20", "DEVICE=cu126`."),
        (CUDA_13, {"gpus": NEW | {"cards": [V100]}}, "no kernels for Tesla V100-SXM2-32GB (sm_70)", "DEVICE=cu126`."),
        (CUDA_12, {"gpus": NEW | {"cards": [B200]}}, "no kernels for NVIDIA B200 (sm_100)", "DEVICE=cuda`."),
        (CUDA_13, {"gpus": OLD | {"cards": [B200]}}, "driver 580 or later", "DEVICE=cu129`."),
        (CUDA_12, {"gpus": OLD | {"driver": "470.256.02"}}, "driver 525 or later", "Upgrade it to 525 or later."),
        (CUDA_13, {"gpus": NEW, "library": b"\1\0sm_80 sm_86\0"}, "no kernels for NVIDIA H100", "DEVICE=cuda`."),
        (CPU, {"gpus": NEW}, "built for CPUs only", "Run `make engines DEVICE=cuda`."),
        (ROCM, {"gpus": NEW}, "built for AMD's GPUs", "Run `make engines DEVICE=cuda`."),
        (CUDA_13, {"gpus": {}, "amd": [90010]}, "AMD GPU (gfx90a)", "Run `make engines DEVICE=rocm`."),
        (CUDA_13, {"gpus": {}, "amd": [90012]}, "built for NVIDIA's GPUs", "has kernels for AMD GPU (gfx90c)."),
        (
            CUDA_13,
            {"gpus": OLD, "place": "my env"},
            "driver 580 or later",
            "python' -m pip install torch==2.13.0+cu126 --extra-index-url https://download.pytorch.org/whl/cu126`.",
        ),
    ],
)
def test_doctor_and_a_run_name_the_fault_and_its_remedy_alike(python_with, doctor, torch, machine_has, fault, remedy):
    python = python_with(torch, **machine_has)
    row, refused = doctor(python, "autosp"), refusal(python)
    assert fault in refused
    assert refused.endswith(remedy)
    assert row.startswith("faulty")
    assert row.endswith(refused)


@pytest.mark.parametrize(
    ("torch", "machine_has"),
    [
        (CUDA_13, {"gpus": NEW}),
        (CUDA_12, {"gpus": OLD | {"driver": "525.60.13", "cards": [V100, ("NVIDIA L4", "8.9")]}}),
        ("cuda = '12.9'", {"gpus": OLD | {"cards": [V100]}, "library": b"\0sm_70 sm_90a compute_90\0"}),
        (ROCM, {"gpus": {}, "amd": [90402]}),
        (CPU, {"gpus": {}}),
        (ROCM, {"gpus": {"nodes": [("a*", "gpu:8", "(null)")]}}),
        (ROCM, {"gpus": {"nodes": [("a*", "gpu:a100:8", "ib"), ("b", "gpu:mi250x:8", "ib")]}}),
    ],
)
def test_a_torch_that_fits_has_no_fault(python_with, doctor, torch, machine_has):
    python = python_with(torch, **machine_has)
    assert doctor(python, "autosp").startswith("ok")
    assert refusal(python) is None


def test_a_run_is_let_through_where_it_may_work(python_with):
    python = python_with(CUDA_13, OLD)
    assert refusal(python, env={"LD_LIBRARY_PATH": "/usr/local/cuda/compat"}) is None


@pytest.mark.parametrize(("library", "state"), [(12080, "faulty"), (13000, "ok")])
def test_forward_compatibility_mends_an_old_driver(python_with, doctor, monkeypatch, tmp_path, library, state):
    monkeypatch.setenv("LD_LIBRARY_PATH", build_driver_library(tmp_path, library))
    assert doctor(python_with(CUDA_13, OLD), "autosp").startswith(state)


def test_one_old_card_among_others_is_told_but_refuses_no_run(python_with, doctor):
    python = python_with(CUDA_13, NEW | {"cards": [V100, B200]})
    assert doctor(python, "autosp").endswith("For Tesla V100-SXM2-32GB (sm_70), run `make engines DEVICE=cu126`.")
    assert refusal(python) is None


@pytest.mark.parametrize(
    ("torch", "gres", "told"),
    [
        (CPU, "gpu:h100:8", "CPUs only, and the cluster has h100 (sm_90). Run `make engines DEVICE=cuda`."),
        (CUDA_13, "gpu:tesla_v100:4", "no kernels for tesla_v100 (sm_70), which the cluster has"),
        (CUDA_13, "gpu:mi300x:8", "Run `make engines DEVICE=rocm`."),
        (CUDA_13, "gpu:h100:8", "driver 580 or later, which `doctor` checks on a GPU node"),
    ],
)
def test_a_login_node_judges_by_the_clusters_gpus(python_with, doctor, torch, gres, told):
    assert told in doctor(python_with(torch, {"nodes": [("gpu*", gres, "ib")]}), "autosp")


@pytest.mark.parametrize(
    ("engine", "torch", "gpus", "versions", "ending"),
    [
        ("vllm", CUDA_13, NEW, {"vllm": "0.31.0+cpu"}, "Run `make engines DEVICE=cuda`."),
        ("vllm", CUDA_13, OLD, {"vllm": "0.31.0"}, "Run `make engines VLLM_DEVICE=cu129`."),
        ("vllm", CUDA_12, OLD | {"cards": [V100]}, {"vllm": "0.31.0+cpu"}, "(sm_70)."),
        ("megatron", CUDA_13, NEW, {"megatron_core": "0.19.2"}, "Run `make engines DEVICE=cuda`."),
    ],
)
def test_an_engines_own_faults_are_told(python_with, doctor, engine, torch, gpus, versions, ending):
    row = doctor(python_with(torch, gpus, **versions), engine)
    assert row.startswith("faulty")
    assert row.endswith(ending)


def test_megatron_with_transformer_engine_has_no_fault(python_with, doctor):
    row = doctor(python_with(CUDA_13, NEW, megatron_core="0.19.2", transformer_engine="2.18.0"), "megatron")
    assert row.startswith("ok")
    assert "transformer-engine 2.18.0" in row
