from runner.core import progress


def test_only_work_that_lasts_says_what_it_is_at(monkeypatch, capsys):
    now = iter([0, 1, 11, 12, 22])
    monkeypatch.setattr(progress.time, "monotonic", lambda: next(now))
    progress.doing("unseen, as in the Python API")
    with progress.progress_shown():
        for step in "abcd":
            progress.doing(step)
    monkeypatch.undo()
    assert capsys.readouterr() == ("", "b (11 s)\nd (22 s)\n")
