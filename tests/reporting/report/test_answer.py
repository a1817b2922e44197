from report_results import load, result

from runner.reporting.report.markdown import markdown
from runner.reporting.report.of_results import of_results


def answers(*results):
    return [section.answer for section in of_results("sweep", results).sections]


def told(answer):
    return " ".join(answer.sentences)


def test_it_names_the_fastest_its_lead_and_its_command():
    (answer,) = answers(result(4.0, tp=1), result(2.0, tp=4), result(2.5, tp=2), result(status="oom", tp=8))
    assert (answer.lead, answer.layouts, answer.kind.key) == ("Fastest", ["tp=4"], "gpu")
    assert answer.sentences[0] == "25% faster than the next, tp=2, and 2.00 times as fast as the slowest."
    assert answer.facts[0][:2] == ("tokens/s", "4,000")
    assert "23% apart" in told(answer)  # 2.475 s over 2.02 s
    assert "The most for each GPU comes from tp=1: 2,000 tokens/s, against 1,000." in answer.sentences
    assert "Not ranked: 1 oom." in answer.sentences
    assert [command.text for command in answer.commands] == ["python -m runner arch=toy tp=4"]


def test_a_lead_is_clear_only_across_repeats():
    (once,) = answers(result(2.0, tp=2), result(3.0, tp=1))
    (often,) = answers(
        *(result(time_s + n / 100, tp=tp, repeat=n) for tp, time_s in ((2, 2), (1, 3)) for n in range(3))
    )
    assert (once.certainty, once.settled) == ("Ahead in one run", False)
    assert (often.certainty, often.settled, often.facts[1].value) == ("Clear lead", True, "2.01 s")


def test_a_tie_is_said_as_a_tie():
    (answer,) = answers(result(2.0, tp=1, spread=0.05), result(2.1, tp=2, spread=0.05), result(4.0, tp=4))
    assert (answer.lead, answer.layouts, answer.certainty) == ("2 tied for fastest", ["tp=1", "tp=2"], "A tie")
    assert "tp=2 needs the least memory: 8.00 GiB" in told(answer)


def test_without_intervals_no_certainty_is_claimed():
    (answer,) = answers(result(2.0, tp=2, spread=0), result(3.0, tp=1, spread=0))
    assert (answer.certainty, answer.settled) == ("Certainty unknown", False)


def test_a_repeat_that_failed_counts_against_the_best():
    (answer,) = answers(result(2.0, tp=2), result(status="oom", tp=2, repeat=1), result(3.0, tp=1))
    assert "Other repeats of tp=2 did not finish: 1 oom." in answer.sentences


def test_models_are_never_ranked_against_each_other():
    results = [
        result(time_s, arch=arch, tp=tp) for arch, tp, time_s in (("a", 1, 1), ("a", 2, 2), ("b", 1, 9), ("b", 2, 8))
    ]
    document = of_results("sweep", [*results, result(status="oom", arch="c", tp=1)])
    assert [(one.name, one.answer.layouts) for one in document.sections] == [("arch=a", ["tp=1"]), ("arch=b", ["tp=2"])]
    assert document.warnings == ["No point can be ranked for arch=c."]


def test_predictions_and_each_device_stay_apart():
    found = answers(result(2.0), result(2.0, device="cpu"), result(status="estimated"))
    assert [answer.kind.words for answer in found] == [
        "Measured on GPUs",
        "Measured on the CPU, not on GPUs",
        "Predicted, not measured",
    ]


def test_a_prediction_never_settles_a_choice():
    (answer,) = answers(result(status="estimated", zero=0), result(status="estimated", zero=1))
    assert (answer.lead, answer.certainty, answer.settled) == ("Predicted fastest", "Too close to call", False)


def test_a_load_is_chosen_by_what_it_serves_in_time():
    (answer,) = answers(load(1, 100, 0.1, within=1), load(4, 300, 0.3, within=0.96), load(16, 400, 2, within=0.9))
    assert answer.layouts == ["concurrency=4"]
    assert "2.88 requests/s within max_ttft_s=0.5" in told(answer)
    assert "for 95% of requests. The next heavier load, concurrency=16, does not." in told(answer)
    (unlimited,) = answers(load(1, 100, 0.1), load(16, 400, 2))
    assert (unlimited.lead, unlimited.layouts) == ("Highest throughput", ["concurrency=16"])


def test_a_fastest_batch_that_breaks_a_limit_is_told_first():
    batches = [
        result(1.0, workload="generate", batch=batch, max_ttft_s=0.5, metrics={"ttft_s": batch / 10})
        for batch in (4, 8)
    ]
    assert answers(*batches)[0].sentences[0] == (
        "It does not keep max_ttft_s=0.5. The fastest that does is batch=4, at 400 tokens/s."
    )


def test_a_sweep_in_which_nothing_ran_says_so():
    (answer,) = answers(result(status="oom", tp=1), result(status="crashed", tp=2))
    assert (answer.lead, answer.layouts) == ("None of the 2 points can be ranked", ["1 oom, 1 crashed"])


def test_the_summary_has_the_answer_and_keeps_names_as_text():
    name = "<b>`a|b`</b>"
    results = [result(2.0, env={"A": "1"}), result(4.0, arch="toy"), result(status="oom", tp=2)]
    results[0].overrides[1:] = [f"env.A={name}"]
    lines = markdown(of_results("*sweep*", results)).splitlines()
    assert "**Fastest:** `` env.A=<b>`a|b`</b> ``" in lines
    assert "| 1 | `` env.A=<b>`a\\|b`</b> `` | 4,000 | 2.00 s | 1.98 s to 2.02 s | 16.0 GiB |" in "\n".join(lines)
    assert "\\*sweep\\* · 3 points: 2 ok, 1 oom" in lines
    assert "- `tp=2`: oom. It ended as oom." in lines
    assert "python -m runner arch=toy 'env.A=<b>`a|b`</b>'" in lines
