"""A job never goes on in the wrong environment."""

import subprocess

import pytest

from runner.core.errors import BadInput
from runner.launch.slurm.setup_lines import checked


def run(folder, *lines):
    (folder / "activate").write_text("false\nready() { false; export READY=yes; }\n")  # as conda's and Lmod's are
    (folder / "job.sh").write_text("\n".join([*checked(lines), "echo ran $READY"]))
    return subprocess.run(["bash", "job.sh"], cwd=folder, capture_output=True, text=True).stdout.strip()


@pytest.mark.parametrize(
    "line", ["module load nothing", "source absent", "cd absent && source activate", "false; true", "X=$(false)"]
)
def test_the_line_that_fails_is_named(tmp_path, line):
    said = run(tmp_path, "true", line, "true")
    assert (said.endswith(f"at: {line}"), "ran" in said) == (True, False)


@pytest.mark.parametrize(
    "lines",
    [
        ("source ./activate", "ready"),
        ("false || true", "export READY=yes  # a comment"),
        ("if false; then", "exit 1", "else", "READY=yes", "fi"),
        ("read READY <<END", "yes", "END"),
        ("export \\", "READY=yes"),
    ],
)
def test_lines_that_succeed_run_as_they_were_written(tmp_path, lines):
    assert run(tmp_path, *lines) == "ran yes"


def test_directives_stay_before_the_first_command():
    assert checked(("#SBATCH --exclusive", "true"))[0] == "#SBATCH --exclusive"


def test_a_line_that_is_not_whole_is_refused():
    with pytest.raises(BadInput, match="echo 'a"):
        checked(("true", "echo 'a"))


def test_a_job_whose_setup_fails_is_crashed(on_slurm):
    ran = on_slurm("engine=trial", "launcher=slurm", "device=cpu", "launcher.setup=[true,'source env.sh',true]")
    assert (ran.code, ran.result["status"], (ran.out / "ranks").exists()) == (1, "crashed", False)
    assert "`source env.sh` failed with code 1" in ran.result["reason"]
    assert "No such file" in ran.result["reason"]
