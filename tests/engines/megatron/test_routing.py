"""Where tokens go in a mixture of experts with random weights."""

import json

import pytest

from runner.core.errors import BadInput
from runner.engines.base import load_engine
from runner.engines.megatron.flags import megatron_flags

pytestmark = pytest.mark.engine

FORCE = "--moe-router-force-load-balancing"
EXPERTS, TOKENS, TOP_K = 16, 512, 2
COUNT_TOKENS = """
import json, os, sys

if "runner.engines.megatron.worker" in sys.orig_argv:
    import torch

    def count(module, given, routed):
        if type(module).__name__ == "TopKRouter" and module.layer_number > 1:
            with open(os.environ["COUNTS"], "a") as file:
                file.write(json.dumps(routed[1].sum(0).tolist()) + "\\n")

    torch.nn.modules.module.register_module_forward_hook(count)
"""


def routed(meshrunner, tmp_path, *words):
    """The result, and the busiest expert's tokens over the mean in each pass through a router after the first."""
    (tmp_path / "sitecustomize.py").write_text(COUNT_TOKENS)
    result = meshrunner(
        *("engine=megatron", "device=cpu", "arch=moe", "arch.layers=2", "arch.hidden=256", "arch.vocab=512"),
        *(f"arch.experts={EXPERTS}", f"arch.top_k={TOP_K}", "arch.expert_ffn_hidden=16", f"seq_len={TOKENS}"),
        *(
            "micro_batch=1",
            "warmup=1",
            "iters=1",
            f"env.PYTHONPATH={tmp_path}",
            f"env.COUNTS={tmp_path}/counts",
            *words,
        ),
    ).result
    assert result["status"] == "ok", result["reason"]
    counts = [json.loads(line) for line in (tmp_path / "counts").read_text().splitlines()]
    assert {(len(one), sum(one)) for one in counts} == {(EXPERTS, TOKENS * TOP_K)}
    return result, [max(one) * EXPERTS / sum(one) for one in counts]


def test_tokens_go_evenly_to_the_experts(meshrunner, tmp_path):
    result, busiest = routed(meshrunner, tmp_path, "recompute=full")
    assert max(busiest) < 1.5  # an expert's count is 64, with a standard deviation of 7.5
    assert result["method"]["routing"] == "balanced"
    assert result["predicted"]


def test_a_router_that_is_left_alone_collapses_and_is_not_predicted(meshrunner, tmp_path):
    result, busiest = routed(meshrunner, tmp_path, "engine.balanced_routing=false")
    assert min(busiest) > 2
    assert result["method"]["routing"] == "router"
    assert result["predicted"] == {}


def test_a_code_base_that_cannot_force_it_says_so(spec_of, deepspeed, tmp_path):
    engine, spec = load_engine("megatron"), spec_of("moe", options=deepspeed)
    job = engine.command(spec, tmp_path).job
    assert (job["method"], FORCE in job["flags"], engine.predictable(spec)) == ({"routing": "router"}, False, False)
    with pytest.raises(BadInput, match=f"engine.balanced_routing=true needs {FORCE}"):
        spec_of("moe", options=deepspeed | {"balanced_routing": True})


@pytest.mark.parametrize("options", [{}, {"balanced_routing": True}, {"extra_args": [FORCE]}])
def test_the_flags_for_a_real_job_never_force_it(spec_of, options):
    assert FORCE not in megatron_flags(spec_of("moe", options=options))


@pytest.mark.parametrize(("balanced", "flag"), [(False, FORCE), (None, "--moe-router-force-biased=1")])
def test_an_extra_flag_cannot_make_the_record_false(spec_of, balanced, flag):
    with pytest.raises(BadInput, match=r"set it with engine\.balanced_routing="):
        spec_of("moe", options={"balanced_routing": balanced, "extra_args": [flag]})
