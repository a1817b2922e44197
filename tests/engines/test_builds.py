import re

import pytest
from commands import ROOT

from runner.engines.builds import BUILDS, TORCH, Build, Card


@pytest.mark.parametrize("cuda", ["12.6", "12.9", "13.0"])
@pytest.mark.engine
def test_the_builds_serve_the_cards_that_torch_says(cuda):
    import torch

    compiled = torch.cuda.PYTORCH_RELEASES_CODE_CC[cuda]["x86_64"]
    build = BUILDS[f"cu{cuda.replace('.', '')}"]
    assert set(build.archs) == {f"sm_{code}" for code in compiled}
    for card in (37, 52, 60, 61, 70, 75, 80, 86, 89, 90, 100, 103, 120, 121):
        runs = any(card in torch.cuda.DEVICE_REQUIREMENT[code] for code in compiled)
        assert build.has_kernels(Card("a card", "nvidia", f"sm_{card}")) == runs, card


def test_ptx_runs_on_any_later_card():
    build = Build("own", "nvidia", 12, ("sm_80", "sm_90a", "compute_90"))
    served = [build.has_kernels(Card("a card", "nvidia", arch)) for arch in ("sm_75", "sm_89", "sm_90", "sm_100")]
    assert served == [False, True, True, True]


def test_the_gpu_builds_are_of_the_torch_that_is_tested():
    assert re.findall(r"^torch==(.*)", (ROOT / "constraints.txt").read_text(), re.MULTILINE) == [TORCH]
