import random
from collections import Counter
from types import SimpleNamespace

import numpy as np
import pytest

from runner.core.layout import COMMON_RULES
from runner.core.model import Model
from runner.core.record import PluginConfig
from runner.core.spec import LAYOUT_KEYS, RunSpec
from runner.engines.megatron.flags import megatron_flags
from runner.engines.megatron.rules import RULES

ALL_RULES = (*COMMON_RULES, *RULES)
CP_FLAG = "--context-parallel-size"


def random_spec(draw):
    def pick(*values):
        return draw.choice(values)

    experts, bias, heads = pick(0, 0, 4, 6), pick(False, False, True), pick(4, 6, 12)
    arch = Model(
        layers=pick(4, 6, 8, 12),
        hidden=24,
        head_dim=pick(2, 4),
        heads=heads,
        vocab=64,
        kv_heads=pick(1, 2, heads // 2, heads),
        ffn_hidden=pick(24, 24, 24, 18, 9),
        gated_mlp=pick(True, False),
        experts=experts,
        top_k=experts and 2,
        qkv_bias=bias,
        out_bias=bias,
        mlp_bias=bias,
    )
    layout = {"tp": pick(1, 2, 2, 3, 4), "pp": pick(1, 2, 2, 3, 4), "cp": pick(1, 1, 1, 2), "dp": pick(1, 2, 3)}
    return RunSpec(
        **layout,
        arch=arch,
        engine=PluginConfig(name="megatron"),
        device="cpu",
        precision="fp32",
        gpus=int(np.prod(list(layout.values()))),
        vpp=pick(1, 1, 1, 2, 3),
        ep=pick(1, 1, 2, 3, 4) if experts else pick(*[1] * 9, 2),
        zero=pick(0, 1),
        sequence_parallel=pick(False, True),
        recompute=pick("none", "selective", "full"),
        micro_batch=pick(1, 2),
        global_batch=pick(6, 12, 24, 24),
        seq_len=pick(24, 24, 24, 18, 15),
    )


def broken(spec):
    return [rule.summary for rule in ALL_RULES if not rule.holds(spec)]


@pytest.mark.engine
def test_we_accept_just_the_layouts_that_megatron_accepts(ask_megatron):
    draw = random.Random(0)
    # Layouts that break several rules say nothing about any one, and would be most of the sample.
    specs = [spec for _ in range(3000) if len(broken(spec := random_spec(draw))) <= 1][:400]
    specs += [spec for _ in range(100) if len(broken(spec := random_spec(draw))) > 1]
    # With no Transformer Engine here, cp is refused before the flags are written.
    lines = [[*megatron_flags(spec.model_copy(update={"cp": 1})), CP_FLAG, str(spec.cp)] for spec in specs]
    cases = [
        {"flags": flags, "gpus": spec.gpus, "vpp": spec.vpp, "start": True}
        for flags, spec in zip(lines, specs, strict=True)
    ]
    verdicts = zip(specs, lines, ask_megatron(cases), strict=True)
    assert [
        (broken(spec), refusal, flags) for spec, flags, refusal in verdicts if bool(broken(spec)) != bool(refusal)
    ] == []
    alone = Counter(tuple(broken(spec)) for spec in specs if len(broken(spec)) <= 1)
    assert alone[()] > 100
    assert len(alone) > 13


@pytest.mark.engine
def test_megatron_takes_the_flags_of_gpu_runs(spec_of, ask_megatron):
    specs = [
        spec_of("gpt3-175b", device="cuda", tp=8, pp=8, vpp=3, dp=2, sequence_parallel=True, precision="fp16"),
        spec_of(
            "llama3-405b", None, {"ends_as_layers": True}, "cuda", tp=8, pp=16, vpp=8, cp=2, zero=1, precision="fp8"
        ),
        spec_of("mistral-7b", {"window": 64, "window_layers": 24}, {"optimizer_offload": True}, "cuda", zero=1, dp=2),
        spec_of("qwen3-30b-a3b", None, {"flash_attention": False}, "cuda", tp=2, ep=8, recompute="full"),
        spec_of("deepseek-v3", device="cuda", ep=64, zero=1, recompute="selective"),
        spec_of("llama3-8b", None, {"tp_overlap": True}, "cuda", tp=2, sequence_parallel=True),
    ]
    cases = [{"flags": megatron_flags(spec), "gpus": spec.gpus, "vpp": spec.vpp, "start": False} for spec in specs]
    unsplit = [flag for flag in cases[-1]["flags"] if flag != "--sequence-parallel"]
    *verdicts, of_unsplit = ask_megatron([*cases, cases[-1] | {"flags": unsplit}])
    assert verdicts == [None] * len(specs)
    assert "overlap can happen only when sequence parallelism is enabled" in of_unsplit


@pytest.mark.parametrize("under_deepspeed", [False, True])
def test_the_rules_judge_arrays_as_they_judge_single_layouts(deepspeed, under_deepspeed):
    draw = random.Random(1)
    for _ in range(10):
        base = dict(random_spec(draw)) | {
            "engine": PluginConfig(name="megatron", **deepspeed if under_deepspeed else {})
        }
        layouts = [
            {key: getattr(spec, key) for key in (*LAYOUT_KEYS, "gpus")} for spec in map(random_spec, [draw] * 30)
        ]
        arrays = SimpleNamespace(**base | {key: np.array([one[key] for one in layouts]) for key in layouts[0]})
        for rule in RULES:
            singly = [bool(rule.holds(SimpleNamespace(**base | one))) for one in layouts]
            assert np.broadcast_to(rule.holds(arrays), len(layouts)).tolist() == singly, rule.summary
