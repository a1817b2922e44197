import re

import pytest
from made_results import made, stored

TRIAL = ("-m", "engine=trial", "device=cpu", "iters=10", "warmup=0", "engine.step_s=0.02")


def test_it_gates_real_sweeps_and_one_that_broke_off(trial):
    base = trial(*TRIAL, "dp=1,2").out
    new = trial(*TRIAL, "dp=1,2", "engine.step_s=0.2", "iters=6").out
    assert trial("compare", base, base).code == 0
    slower = trial("compare", base, new, "--ignore", "engine.step_s")
    assert (slower.code, "2 points got worse" in slower.text, "on the CPU" in slower.text) == (1, True, True)
    (base / "1" / "result.json").write_text("{")
    broken = trial("compare", new, base, "--ignore", "engine.step_s")
    assert broken.code == 1
    assert re.search(r"began to fail +unfinished", broken.text)


def test_it_lists_ratios_changes_and_the_fate_of_each_point(in_process, tmp_path):
    old, new = ({"versions": {"torch": version}, "created": version} for version in ("2.12", "2.13"))
    stored(tmp_path / "a", [made(sp=1, environment=old), made(sp=2), made(sp=4)])
    stored(tmp_path / "b", [made(0.5, sp=1, environment=new), made(sp=2, status="oom"), made(sp=8)])
    code, text = in_process("compare", "a", "b")
    for line in (r"sp=1 +1.00 s +500 ms +0.500 +0.473 to 0.529 +better", "sp=2 +began to fail +oom", "sp=4 +vanished"):
        assert re.search(line, text), text
    assert re.search(r"sp=8 +appeared", text)
    assert re.search(r"versions.torch +2.12 +2.13", text)
    assert (code, "created" in text) == (1, False)


def test_names_stay_text_in_markdown(in_process, tmp_path):
    for side in "ab":
        stored(tmp_path / side, [made(env__NOTE="<script>|[x](y)\n@all *_a_*")])
    assert in_process("compare", "a", "b", "--markdown", "out.md")[0] == 0
    text = (tmp_path / "out.md").read_text()
    assert text.startswith("**No regression of more than 5%.**")
    assert r"| env.NOTE=\<script\>\|\[x\](y) \@all \*\_a\_\* | 1.00 s |" in text


def test_a_gate_never_passes_on_nothing(in_process, tmp_path):
    stored(tmp_path / "failed", [made(status="crashed")])
    stored(tmp_path / "damaged", [made(), made(sp=2)])
    (tmp_path / "damaged" / "1" / "result.json").write_text("[]")
    for folder, told in (("failed", "Nothing could be compared"), ("absent", "no results"), ("damaged", "is damaged")):
        code, text = in_process("compare", folder, folder)
        assert (code, told in text) == (2, True)


@pytest.mark.parametrize(("threshold", "code"), [("10%", 1), ("0.1", 1), ("30%", 0)])
def test_the_threshold_is_a_share(in_process, tmp_path, threshold, code):
    stored(tmp_path / "a", [made(1)])
    stored(tmp_path / "b", [made(1.2)])
    assert in_process("compare", "a/0/result.json", "b", "--threshold", threshold)[0] == code


@pytest.mark.parametrize("threshold", ["5", "nan", "five"])
def test_a_threshold_that_would_pass_everything_is_refused(in_process, capsys, threshold):
    with pytest.raises(SystemExit, match="2"):
        in_process("compare", "a", "b", "--threshold", threshold)
    assert "Write it as 5% or 0.05" in capsys.readouterr().err


def test_a_secret_that_an_earlier_release_stored_is_not_shown(in_process, tmp_path):
    secrets = {side: f"{side * 6}0123456789abcdef" for side in "abc"}
    for side, secret in secrets.items():
        stored(
            tmp_path / side, [made(env__WANDB_API_KEY=secret, **{"engine__hf_token": secret} if side == "c" else {})]
        )
    stored(tmp_path / "d", [made(engine__hf_token=secrets["a"])])
    code, text = in_process("compare", "a", "b", "--markdown", "out.md")
    text += (tmp_path / "out.md").read_text() + in_process("compare", "c", "d")[1]
    assert (code, "0123456789abcdef" in text) == (0, False), text
