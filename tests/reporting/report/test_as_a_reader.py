"""The page as someone meets it who was sent it, on a laptop and on a phone."""

import json
import shlex
import shutil
from pathlib import Path

import pytest
from browser import chromium
from commands import Meshrunner
from report_results import result, stored

H100 = "hardware=h100-80gb"
COMMANDS = {
    "plan": f"plan arch=llama3-70b {H100} gpus=256 price_per_gpu_hour=2.5 total_tokens=1e12",
    "clusters": f"plan arch=llama3-8b {H100},b200 total_tokens=1T deadline_days=30 price_per_gpu_hour=2.5,5",
    "generate": f"plan arch=llama3-8b {H100} workload=generate",
    "serve": f"plan arch=llama3-8b {H100} workload=serve rate=20 max_ttft_s=1 max_tpot_s=0.03",
    "rlhf": f"plan arch=llama3.2-1b {H100} gpus=8 workload=rlhf algorithm=grpo",
    "sweep": f"-m engine=estimator arch=llama3-70b {H100} gpus=64,256 tp=4,8 pp=2,4 recompute=none,full zero=1 "
    "global_batch=512 micro_batch=1 seq_len=8192 sequence_parallel=true",
}
REPEATS_S = {1: (1.0, 1.002), 2: (0.9, 1.5), 4: (2.0, 2.004), 8: (2.9, 3.3)}
OVERPRINTED = """plot => {
  const boxes = [...plot.querySelectorAll("text")].filter(text => text.textContent.trim())
    .map(text => [text.textContent, text.getBoundingClientRect()]).filter(([, box]) => box.width);
  const own = plot.getBoundingClientRect();
  const over = (a, b) => Math.min(a.right, b.right) - Math.max(a.left, b.left) > 3
    && Math.min(a.bottom, b.bottom) - Math.max(a.top, b.top) > 4;
  return boxes.filter(([, box], n) => box.left < own.left - 2 || box.right > own.right + 2
    || boxes.slice(n + 1).some(([, other]) => over(box, other))).map(([text]) => text);
}"""


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    """Runs each command once, and gives its folder."""
    with Meshrunner(tmp_path_factory.mktemp("pages")) as meshrunner:
        folders = {name: meshrunner(*line.split(), out=name).out for name, line in COMMANDS.items()}
        metrics = {"peak_memory_gib": 0.05, "first_grad_norm": 2.0}
        runs = [result(s, tp=tp, repeat=n, metrics=metrics) for tp in REPEATS_S for n, s in enumerate(REPEATS_S[tp])]
        folders["noisy"] = stored(meshrunner.folder / "noisy", runs)
        for name in ("plan", "tune"):
            sample = Path(__file__).parents[2] / "stored" / "format-1" / name
            folders[f"old {name}"] = shutil.copytree(sample, meshrunner.folder / f"old {name}")
        for name in ("noisy", "old plan", "old tune"):
            assert meshrunner("report", folders[name]).code == 0
        yield folders


@pytest.fixture(scope="module")
def browser():
    with chromium() as context:
        yield context


@pytest.fixture(scope="module", params=[1366, 390])
def pages(request, browser, made):
    context = browser.browser.new_context(
        offline=True, viewport={"width": request.param, "height": 800}, has_touch=request.param < 600
    )
    yield context, {}
    context.close()


@pytest.fixture
def visit(pages, made):
    """A page stays open for the next test, with its filter cleared."""
    (context, opened), faults = pages, []

    def page_of(name):
        if name not in opened:
            opened[name] = context.new_page()
            opened[name].on("pageerror", lambda error: faults.append(str(error)))
            opened[name].goto((made[name] / "report.html").as_uri())
        opened[name].evaluate("() => { find('#filter').value = ''; table.sort = null; arrange(); }")
        return opened[name]

    yield page_of
    assert not faults


def column(page, title):
    titles = page.locator("#points th").all_text_contents()
    return page.locator(f"#points td:nth-child({titles.index(title) + 1})").all_text_contents()


def numbers(page, title):
    return [float(text.split()[0].replace(",", "")) for text in column(page, title)]


def filtered(page, words):
    page.fill("#filter", words)
    return page.inner_text("#shown")


def commands(page):
    lines = page.locator(".answer .command")
    return dict(zip(lines.locator("span").all_text_contents(), lines.locator("code").all_text_contents(), strict=True))


def test_the_first_command_is_that_of_the_fastest_layout_that_runs(visit):
    page = visit("plan")
    layout = {word for word in page.inner_text(".layout").split() if not word.startswith("dp=")}
    assert layout <= set(commands(page)["Measure it"].split())
    assert page.locator(".answer .command").first.is_visible()
    purpose = next(iter(commands(visit("old plan"))))
    assert purpose == "Measure it" or "the best that an engine can run, " in purpose


@pytest.mark.parametrize("name", ["plan", "sweep"])
def test_any_predicted_row_has_its_time_and_memory(visit, name):
    page = visit(name)
    page.locator("#points tbody tr").nth(7).click()
    totals = page.locator("#detail .parts tr:last-child td.number").all_inner_texts()
    assert totals == [column(page, "step time")[7], column(page, "peak memory (device)")[7]]
    assert {"compute", "weights"} <= set(page.locator("#detail .parts td:first-child").all_inner_texts())


def test_each_row_has_a_cost_whose_work_and_price_are_told(visit):
    page = visit("plan")
    assert numbers(page, "cost") == pytest.approx([2.5 * hours for hours in numbers(page, "GPU-hours")], rel=1e-4)
    for place in ("#points .caption", ".figures"):
        assert "1.00T tokens" in page.inner_text(place) and "at 2.5 a GPU-hour" in page.inner_text(place)


@pytest.mark.parametrize("name", [*COMMANDS, "noisy", "old tune"])
def test_charts_are_readable_and_a_swipe_scrolls(visit, name):
    page = visit(name)
    assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")
    plots = page.locator(".plot:visible").all()
    for plot in plots:
        title = plot.get_attribute("aria-label")[:30]
        assert (title, plot.evaluate(OVERPRINTED)) == (title, [])
        assert plot.evaluate("plot => plot._fullLayout._size.w / plot.clientWidth") > 0.4, title
        if page.viewport_size["width"] < 600:
            assert plot.evaluate("plot => plot._fullLayout.dragmode") is False
    assert plots


def test_bars_keep_their_names_and_values(visit):
    page = visit("plan")
    texts = " ".join(page.locator("figure:has(h2:text-is('Ranking')) text").all_text_contents())
    assert all(word in texts for word in page.inner_text(".layout").split())
    assert column(page, "tokens/s a GPU")[0] in texts


def test_what_would_not_fit_shows_more_than_the_gpu_has(visit):
    page = visit("sweep")
    filtered(page, "would not fit")
    assert min(numbers(page, "peak memory (device)")) > 79.1
    filtered(page, "estimated")
    assert max(numbers(page, "peak memory (device)")) < 79.3


def test_a_point_that_another_beats_is_not_tied_and_noise_asks_for_repeats(visit):
    page = visit("noisy")
    assert dict(zip(column(page, "tp"), column(page, "#"), strict=True)) == {"1": "1=", "2": "1=", "4": "3=", "8": "3="}
    assert "tied for" not in page.inner_text(".answer h2") and "repeats=4" in page.inner_text(".answer li")


def test_a_row_and_its_details_give_one_speed(visit):
    page = visit("noisy")
    page.locator("#points tbody tr").nth(1).click()
    assert page.inner_text("#detail .facts div:has(dt:text-is('tokens/s')) dd") == column(page, "tokens/s")[1]


def test_the_filter_reads_units_signs_spaces_and_keys_with_no_column(visit):
    page = visit("plan")
    everything, fewer = filtered(page, ""), filtered(page, "memory<55")
    assert max(numbers(page, "peak memory (device)")) < 55
    assert filtered(page, "memory < 55 GiB") == filtered(page, "memory<56320MiB")
    assert fewer.startswith(filtered(page, "memory<55GiB")) and fewer != everything
    filtered(page, "memory <= 55 tp != 8")
    assert max(numbers(page, "peak memory (device)")) <= 55 and "8" not in column(page, "tp")
    assert (filtered(page, "gpus=256 seq_len=4k"), filtered(page, "gpus=8")) == (everything, "No point matches")
    page = visit("generate")
    filtered(page, "tpot<20ms ttft<1s")
    assert column(page, "TPOT") and all(text.endswith(" ms") for text in column(page, "TTFT"))
    assert max(numbers(page, "TPOT")) < 20
    assert filtered(visit("noisy"), "memory<50").startswith("No point matches, peak memory (allocated) < 50 MiB")


@pytest.mark.parametrize("words", ["speeed>3", "tp=>2", "tp>two", "memory<1s", "tp=", "<4", "recompute>3", "ttft<1"])
def test_the_filter_says_what_it_does_not_understand(visit, words):
    page = visit("generate" if "ttft" in words else "plan")
    assert (filtered(page, words), page.locator("#points tbody tr").count()) == ("", 0)
    assert page.inner_text("#misread").startswith("The filter is not understood.")


@pytest.mark.parametrize("name", ["plan", "clusters"])
def test_the_footers_command_gives_the_same_plan(visit, made, in_process, tmp_path, name):
    assert in_process(*shlex.split(visit(name).inner_text("footer dd"))[3:], "out=again")[0] == 0
    assert json.loads((tmp_path / "again/plan.json").read_text()) == json.loads((made[name] / "plan.json").read_text())


def test_the_sweep_of_the_best_needs_no_file(visit, in_process):
    line = next(line for purpose, line in commands(visit("plan")).items() if "as one sweep" in purpose)
    code, text = in_process(*shlex.split(line)[3:], "dry_run=true")
    assert (code, "5 of 5 points would run" in text) == (0, True), text


def test_an_rlhf_plan_names_its_bottleneck_and_shows_verls_command_and_both_times_of_a_call(visit):
    page = visit("rlhf")
    assert page.inner_text(".answer li").startswith("The bottleneck is actor_")
    assert page.locator(".command:has-text('verl.trainer.main_ppo')").is_visible()
    purpose = next(purpose for purpose in commands(page) if purpose.startswith("Measure actor_generate"))
    whole = purpose.partition("a predicted ")[2].partition(" in all")[0]
    assert "The command alone is predicted to take" in purpose
    assert whole.split()[0] in " ".join(page.locator("figure:has-text('Each call') text").all_text_contents())


@pytest.mark.parametrize("title", ["tokens/s", "step time", "90% interval"])
def test_a_first_click_sorts_the_best_first(visit, title):
    page = visit("sweep")
    page.click(f"#points th:has(button:text-is('{title}'))")
    assert column(page, "#")[:5] == ["1", "2", "3", "4", "5"]


def test_details_captions_and_names_say_what_is_so(visit):
    page = visit("sweep")
    page.click("#points tbody tr")
    best = page.inner_text(".layout")
    assert best in page.inner_text("figure:has(h2:text-is('Scaling')) .caption")
    filtered(page, "gpus=64")
    assert not page.locator("#detail").is_visible()
    for name in ("sweep", "plan", "noisy"):
        page = visit(name)
        page.locator("#points tbody tr").last.click()
        assert not [word for word in ("`", "first_grad_norm") if word in page.inner_text("main")]
    assert "TTFT and throughput" in visit("generate").locator("figure h2").all_text_contents()
    assert "Wait for the first token" in visit("serve").locator("figure h2").all_text_contents()


def test_clusters_are_drawn_as_cost_against_days_and_a_tuning_as_its_runs(visit):
    page = visit("clusters")
    assert page.inner_text(".answer h2") == "Cheapest within 30 days"
    assert "the deadline" in page.locator("figure:has-text('Cost against days') text").all_text_contents()
    page = visit("old tune")
    assert page.inner_text(".answer li").startswith("The tuning's winner is #")
    assert "best so far" in page.locator("figure:has-text('How the tuning went') text").all_text_contents()
