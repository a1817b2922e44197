import pytest
from made_results import made

from runner.comparing.comparison import compare
from runner.core.errors import BadInput


def verdicts(base, new, **options):
    return [row.verdict for series in compare(base, new, **options).series for row in series.rows]


def test_points_match_by_their_work_in_any_order_and_under_any_circumstances():
    elsewhere = {"launcher__name": "slurm", "engine__python": "/new/python", "time_limit_s": 60.0, "iters": 7}
    elsewhere |= {"hardware__name": "h100-80gb", "env__NCCL_ALGO": "Ring"}
    comparison = compare([made(1, sp=1), made(2, sp=2)], [made(2, sp=2, **elsewhere), made(1.5, sp=1, **elsewhere)])
    assert [row.ratio.value for row in comparison.series[0].rows] == pytest.approx([1.5, 1])
    assert comparison.changes["env.NCCL_ALGO"] == (["(none)"], ["Ring"])
    assert comparison.changes["launcher.name"] == (["local"], ["slurm"])


def test_a_circumstance_that_was_swept_tells_points_apart():
    base = [made(1, env__NCCL_ALGO="Ring"), made(2, env__NCCL_ALGO="Tree")]
    assert verdicts(base, [made(2, env__NCCL_ALGO="Tree"), made(2, env__NCCL_ALGO="Ring")]) == ["worse", "same"]


def test_runs_with_other_seeds_are_repeats():
    comparison = compare([made(1, seed=0), made(1.01, seed=1)], [made(1, seed=2)])
    assert (comparison.series[0].noise.source, len(comparison.series[0].rows[0].base.good)) == ("repeats", 2)


def test_a_group_of_options_is_listed_as_changed_only_by_those_that_were_given():
    unset = {"rope": None, "swiglu": None}
    assert compare([made(1)], [made(1, engine__fusions=unset)]).changes == {}
    changes = compare([made(1)], [made(1, engine__fusions=unset | {"rope": True})]).changes
    assert changes == {"engine.fusions": (["(none)"], ["{'rope': True}"])}


def test_an_option_that_one_version_lacks_does_not_part_them():
    assert verdicts([made(1)], [made(1, engine__brand_new=True)]) == ["same"]


def test_a_key_that_is_null_is_as_one_that_is_absent_at_any_depth():
    old, new = made(engine__fusions={"rope": True}), made(engine__fusions={"rope": True, "router": None})
    assert verdicts([old], [new]) == ["same"]
    assert verdicts([made()], [made(engine__balanced_routing=None)]) == ["same"]


def test_experts_with_balanced_routing_do_other_work_than_those_without():
    def moe(time_s, routing=None, **settings):
        return made(time_s, arch__experts=8, **settings).model_copy(
            update={"method": {"routing": routing} if routing else {}}
        )

    old, balanced = moe(1), moe(2, "balanced", engine__balanced_routing=None)
    with pytest.raises(BadInput, match=r"--ignore engine\.balanced_routing"):
        compare([old], [balanced])
    assert verdicts([old], [balanced], ignored=["engine.balanced_routing"]) == ["worse"]
    assert verdicts([old], [balanced, moe(1, "router", engine__balanced_routing=False)]) == ["same"]
    assert verdicts([balanced], [moe(2, "balanced", engine__balanced_routing=True)]) == ["same"]
    assert compare([balanced], [moe(1, status="oom", engine__balanced_routing=None)]).began_to_fail


def test_other_work_is_refused_with_the_way_to_compare_it():
    base, new = [made(1, engine__loss_tile=0)], [made(2)]
    with pytest.raises(BadInput, match=r"engine.loss_tile \(0 and 1024\).*--ignore engine.loss_tile"):
        compare(base, new)
    assert verdicts(base, new, ignored=["engine.loss_tile"]) == ["worse"]


@pytest.mark.parametrize(
    ("other", "named"), [({"device": "cpu"}, "CPU runs"), ({"status": "estimated"}, "predictions")]
)
def test_gpu_runs_are_never_compared_with_cpu_runs_or_predictions(other, named):
    with pytest.raises(BadInput, match=f"BASE holds GPU runs and NEW holds {named}"):
        compare([made()], [made(**other)], ignored=["engine"])
    with pytest.raises(BadInput, match="never done"):
        compare([made()], [made(**other)], ignored=["device"])


def test_predictions_compare_without_noise_and_only_for_one_hardware():
    base = [made(1, status="estimated", hardware__name="a")]
    assert verdicts(base, [made(1.051, status="estimated", hardware__name="a")]) == ["worse"]
    assert compare(base, [made(1, status="estimated", hardware__name="a", metrics={"fits": False})]).began_to_fail
    with pytest.raises(BadInput, match=r"--ignore hardware\.name"):
        compare(base, [made(1, status="estimated", hardware__name="b")])


@pytest.mark.parametrize("status", ["oom", "pruned", "crashed", "timeout", "diverged", "cancelled"])
def test_a_point_that_began_to_fail_is_a_regression_and_one_that_always_did_is_not(status):
    assert compare([made()], [made(status=status)]).regressed
    assert compare([made(), made()], [made(), made(status=status)]).regressed
    assert not compare([made(status=status)], [made(status=status)]).regressed
    assert compare([made(status=status)], [made()]).recovered


def test_a_point_that_became_invalid_is_known_by_its_words():
    invalid = made(status="invalid", sp=2).model_copy(update={"spec": {"sp": 2}})
    comparison = compare([made(sp=1), made(sp=2)], [made(sp=1), invalid])
    assert (len(comparison.began_to_fail), comparison.vanished, comparison.appeared) == (1, [], [])


def test_a_rate_is_worse_when_it_falls_and_memory_when_it_grows():
    base = [made(metrics={"tokens_per_s": 100.0, "peak_memory_gib": 1.0})]
    new = [made(metrics={"tokens_per_s": 200.0, "peak_memory_gib": 2.0})]
    assert verdicts(base, new, metrics=["tokens_per_s", "peak_memory_gib"]) == ["better", "worse"]
    with pytest.raises(BadInput, match="peak_memory_gib was not measured on both sides"):
        compare(base, [new[0].model_copy(update={"memory_kind": "device"})], metrics=["peak_memory_gib"])
