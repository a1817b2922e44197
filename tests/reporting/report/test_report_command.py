import json
import shlex

import plotly.graph_objects as go
import pytest
from megatron_logs import line

from runner.core.sweep import Sweep

SWEEP = ("-m", "engine=estimator", "arch=llama3-8b", "hardware=h100-80gb", "gpus=8", "zero=1", "tp=2,4,5")


def test_a_sweep_ends_with_a_report_that_status_rebuilds_only_when_stale(meshrunner):
    ran = meshrunner(*SWEEP)
    page, summary = ran.out / "report.html", ran.out / "report.md"
    assert f"Report: {page}" in ran.text
    assert "3 points: 2 estimated, 1 invalid" in summary.read_text()
    written = page.stat().st_mtime_ns
    assert meshrunner("status", ran.out).code == 0
    assert page.stat().st_mtime_ns == written
    (ran.out / "0" / "result.json").write_text("{")
    meshrunner("status", ran.out)
    assert "1 of 3 points have no result" in summary.read_text()
    assert "is damaged" in page.read_text()


def test_the_printed_command_reruns_the_best_point_and_one_run_has_a_report_too(meshrunner):
    swept = meshrunner(*SWEEP)
    printed = (swept.out / "report.md").read_text().partition("```sh\n")[2].splitlines()[0]
    again = meshrunner(*shlex.split(printed)[3:])
    best = max(swept.results[:2], key=lambda result: result["predicted"]["tokens_per_s"])
    assert again.result["spec"] == best["spec"]
    assert meshrunner("report", again.out).code == 0
    assert "**One estimate:**" in (again.out / "report.md").read_text()


def test_logs_that_tell_little_are_ranked_by_what_they_do_tell(meshrunner, tmp_path):
    for name, ms in (("slow", 4000), ("fast", 2000)):
        (tmp_path / f"{name}.log").write_text("\n".join(line(n, ms + n, batch=16) for n in range(1, 9)))
        assert meshrunner("import", f"{name}.log", out=f"logs/{name}").code == 0
    assert meshrunner("report", "logs").code == 0
    summary = (tmp_path / "logs" / "report.md").read_text()
    assert "**Fastest:** `log=fast.log`" in summary
    assert "Measured, device not recorded" in summary
    assert "| samples/s |" in summary and "tokens/s" not in summary
    assert f"python -m runner import {tmp_path / 'fast.log'}" in summary


@pytest.mark.engine
def test_a_script_is_ranked_in_steps(meshrunner, tmp_path):
    (tmp_path / "step.py").write_text("import sys\nfor _ in range(6): print('{\"step_time_s\": %s}' % sys.argv[1])")
    script = ("engine=command", "engine.per=node", "engine.argv='{python} step.py {tp}'", "device=cpu")
    summary = (meshrunner("-m", *script, "tp=1,2").out / "report.md").read_text()
    assert "| # | point | steps/s | step time |" in summary
    assert "| 2 | `tp=2` | 0.500 | 2.00 s |" in summary


def test_a_plan_in_which_nothing_fits_still_has_a_report(meshrunner):
    ran = meshrunner("plan", "arch=llama3-405b", "hardware=a10g", "gpus=2")
    assert json.loads((ran.out / "plan.json").read_text())["best"] == []
    assert "No layout will do" in (ran.out / "report.md").read_text()


def test_a_row_of_totals_under_a_plans_table_is_no_layout(meshrunner):
    ran = meshrunner("plan", "arch=llama3.2-1b", "hardware=h100-80gb", "gpus=2", "global_batch=2")
    before, totals = (ran.out / "report.html").read_text(), ["" if key == "status" else "9999" for key in ran.rows[0]]
    with (ran.out / "results.csv").open("a") as file:
        print(",".join(totals), file=file)
    assert meshrunner("report", ran.out).code == 0
    assert ((ran.out / "report.html").read_text() == before) is True  # no diff of megabytes if it fails


def test_a_report_that_cannot_be_written_fails_only_the_verb(meshrunner, tmp_path):
    (tmp_path / "sweep" / "report.html").mkdir(parents=True)
    ran = meshrunner(*SWEEP, out="sweep")
    assert (ran.code, "No report:" in ran.text) == (0, True)
    asked = meshrunner("report", "sweep")
    assert (asked.code, "cannot be written" in asked.text) == (2, True)


def test_a_folder_with_nothing_to_report_is_bad_input(meshrunner):
    ran = meshrunner("report", "nowhere")
    assert ran.code == 2
    assert "nowhere holds no run or sweep, and no plan" in ran.text


def test_an_rlhf_plan_and_the_estimate_of_its_best_draw_each_call_where_and_when_it_runs(meshrunner):
    ran = meshrunner("plan", "workload=rlhf", "arch=llama3.2-1b", "hardware=h100-80gb", "gpus=4", "global_batch=64")
    best = json.loads((ran.out / "plan.json").read_text())["placements"][0]
    alone = meshrunner(*best["overrides"])
    meshrunner("report", alone.out)
    calls = best["predicted"]["calls"]
    for folder in (ran.out, alone.out):
        data = (folder / "report.html").read_text().partition('id="data">')[2].partition("</script>")[0]
        timeline, memory = (go.Figure(chart["figure"]) for chart in json.loads(data)["sections"][0][:2])
        drawn = {
            name: (middle - gpus / 2, gpus, start_s + length_s)
            for bars in timeline.data
            for name, middle, gpus, start_s, length_s in zip(
                bars.text, bars.y, bars.width, bars.base, bars.x, strict=True
            )
        }
        for call in calls:
            assert drawn[call["name"]] == pytest.approx(
                (call["first_gpu"], call["gpus"], call["end_s"] - call["offload_s"] - call["controller_s"])
            )
        assert memory.data[1].x == pytest.approx([call["active_gib"] for call in calls])


@pytest.mark.parametrize("words", [("-m", "engine=estimator", "zero=1,3"), ("plan",)], ids=["sweep", "plan"])
def test_its_commands_find_the_users_own_configs(meshrunner, tmp_path, words):
    (own := tmp_path / "our conf" / "arch").mkdir(parents=True)
    (own / "ours.yaml").write_text("{defaults: [llama3-8b, _self_], name: ours, layers: 8}")
    ran = meshrunner(*words, "--config-dir", "our conf", "arch=ours", "hardware=h100-80gb", "gpus=2")
    assert meshrunner("report", ran.out).code == 0
    variable, _, _, _, *printed = shlex.split((ran.out / "report.md").read_text().split("```sh\n")[1].splitlines()[0])
    assert meshrunner(*printed, "dry_run=true", env=dict([variable.split("=")])).code == 0


@pytest.mark.parametrize("words", [("-m", "engine=estimator", "zero=1,3"), ("plan",)], ids=["sweep", "plan"])
def test_its_commands_ask_for_the_job_of_the_users_own_root_config(meshrunner, tmp_path, words):
    (own := tmp_path / "conf").mkdir()
    of_a_plan = ", price_per_gpu_hour: 2" * ("plan" in words)
    (own / "job.yaml").write_text(f"{{defaults: [config, _self_], seq_len: 1536{of_a_plan}}}")
    ran = meshrunner(*words, "--config-dir", "conf", "-cn", "job", "arch=llama3-8b", "hardware=h100-80gb", "gpus=8")
    variable, _, _, _, *printed = shlex.split((ran.out / "report.md").read_text().split("```sh\n")[1].splitlines()[0])
    assert printed.count("--config-name=job") == 1
    again = meshrunner(*printed, "dry_run=true", env=dict([variable.split("=")]))
    assert [point.spec["seq_len"] for point in Sweep.open(again.out).points] == [1536]


def test_a_secret_that_an_earlier_release_stored_in_a_plan_stays_out_of_its_commands(meshrunner):
    out, secret = meshrunner("plan", "arch=llama3-8b", "hardware=h100-80gb", "gpus=8", "env.NOTE=a").out, "q7Zk2pLw9xVb"
    (out / "plan.json").write_text((out / "plan.json").read_text().replace("env.NOTE=a", f"env.WANDB_KEY={secret}"))
    assert meshrunner("report", out).code == 0
    assert not [name for name in ("report.md", "report.html") if secret in (out / name).read_text()]


def test_the_rate_of_a_root_config_does_not_stop_the_tuning_that_a_plan_offers(meshrunner, tmp_path):
    (tmp_path / "conf").mkdir()
    (tmp_path / "conf" / "job.yaml").write_text("{defaults: [config, _self_], workload: serve, rate: 5}")
    ran = meshrunner("plan", "--config-dir", "conf", "-cn", "job", "arch=llama3-8b", "hardware=h100-80gb")
    printed = next(line for line in (ran.out / "report.md").read_text().splitlines() if " runner tune " in line)
    again = meshrunner(*shlex.split(printed)[4:], "--config-dir", "conf", "dry_run=true")
    assert again.code == 0, again.text
