"""Reading a shell script without running it. Where bash can tell what a script starts, it is the oracle."""

import os
import subprocess

import pytest

from runner.core.errors import BadInput
from runner.engines.scripts.launch import read_launches

START = "python train.py --flags"
SCRIPTS = [
    f'A=1; B="two words"; {START} $A "$B" $B ${{A}}x \'$A\' "" a\\ b',
    f"{START} ${{UNSET:-8}} ${{UNSET-x}} ${{E:=5}} $E ${{E:+set}} ${{UNSET:+no}}",
    f'E=""; {START} "${{E:-a}}" "${{E-b}}" ${{#E}}',
    f'A=(--x 1 # a comment\n "a b"\n); A+=(--y); {START} "${{A[@]}}" ${{A[*]}} ${{A[1]}} ${{#A[@]}}',
    f"N=8; {START} $((N * 2 + 1)) $(($N / 3)) $((2 ** 10)) $((N > 4 ? 1 : 2)) $((-7 / 2)) $((7 % 4)) $[N + 1] $((010))",
    f"N=8; let M=N*2; ((M += 1)); declare -i K=M+1; {START} $M $K `expr $N \\* 3`",
    f'O=" --a 1 \\\n --b 2"; O="$O --c"; O+=" --d"; {START} $O \\\n --e # not this',
    f'S=8B; if [ "$S" = 7B ]; then L=1; elif [[ $S == 8* && -z "$X" ]]; then L=2; else L=3; fi; {START} $L',
    f"S=b; case $S in a) L=1;; b|c) L=2;; *) L=3;; esac; [ $L -gt 1 ] && L=9 || L=0; {START} $L",
    f'add() {{ local x=$1; O="$O --$x $2"; }}; x=outer; add a 1; add b 2; {START} $O $x',
    f'for i in 1 2 3; do O="$O $i"; done; for ((j=0; j<2; j++)); do O="$O j$j"; done; {START} $O',
    f"N=1; while [ $N -lt 100 ]; do N=$((N * 2)); done; {START} $N",
    f"P=/a/b/c.tar.gz; {START} ${{P##*/}} ${{P%.*}} ${{P%%.*}} ${{P/b/x}} ${{P:1:3}} ${{P^^}}",
    f"{START} $(basename /a/b) $(dirname /a/b)",
    f'CMD="{START} --x \\"a b\\""; eval $CMD',
    f'export CMD="{START} --x 1"; bash -c "$CMD --y 2" 2>&1 | cat',
    f'{START} "$1" "${{2:-two}}" $# "$@"; exit; {START} never',
    f"shift; X=1; (X=2); {START} $X $# > /dev/null",
    f"source ./settings.sh; {START} $FROM_FILE",
    f'source ./settings.sh 8; {START} $ITS_FIRST "$1"',
    f"bash -c '{START} $1 $#' name 9 10",
    "A=1; export B=2; C=3; export C; bash inner.sh -c",
    "A=1 bash inner.sh; B=2",
    "set -ea; A=1; set +a; B=2; declare -x C=3; bash inner.sh",
    "export A=1 B=2; export -n B; env C=3,4 bash inner.sh",
    f"A=1; export B=2; bash -c '{START} ${{A:-a}} $B'",
    f"f() {{ local X; local Y=$Y; {START} ${{X:-none}} $Y; }}; X=1; Y=2; f",
    f"X=1; X=2 & wait; declare -i Y=4; Y+=3; Y=Y*2; {START} $X $Y",
    f"{START} --a \\\n `# a comment` \\\n --b",
    f"cat > c.txt <<EOF\n$((3 * 4)) $1\nEOF\n{START} $(cat c.txt)",
]


def launch(tmp_path, text, arguments=(), **environment):
    (path := tmp_path / "job.sh").write_text(text)
    (found,) = read_launches(path, environment, arguments, lambda word: word == "--flags")
    return found


def origins(found, text):
    return [unknown.origin for unknown in found.unknowns.within(text)]


@pytest.mark.parametrize("text", SCRIPTS)
def test_a_script_starts_what_bash_would_start(tmp_path, text):
    (tmp_path / "settings.sh").write_text("FROM_FILE=7; ITS_FIRST=$1")
    (tmp_path / "inner.sh").write_text(f"{START} ${{A:-a}} ${{B:-b}} ${{C:-c}} $#")
    found = launch(tmp_path, text, ["first one"])
    (python := tmp_path / "python").write_text('#!/bin/bash\nprintf "%s\\0" "${@:2}" >> argv')
    python.chmod(0o755)
    subprocess.run(["bash", "job.sh", "first one"], cwd=tmp_path, env={"PATH": f"{tmp_path}:{os.defpath}"}, check=True)
    words = [found.unknowns.as_unset(word) for word in found.argv if found.unknowns.as_unset(word) or not word]
    assert words == (tmp_path / "argv").read_text().split("\0")[:-1]


def test_what_bash_might_skip_is_not_guessed(tmp_path):
    found = launch(tmp_path, f"X=1; ((0 && (X = 2))); {START} $X")
    assert "no integer arithmetic" in origins(found, found.argv[1])[0]
    with pytest.raises(BadInput, match="`break` out of several loops"):
        launch(tmp_path, f"for i in 1 2; do for j in 1 2; do break 2; done; done; {START} $i")


def test_nothing_is_run_or_written(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    launch(tmp_path, f"touch a; X=$(touch b); echo 1 > c; eval 'touch d'; bash -c 'touch e'; {START} `touch f`")
    assert [path.name for path in tmp_path.iterdir()] == ["job.sh"]


def test_what_only_running_would_give_is_unknown_until_it_is_given(tmp_path):
    text = f"N=$(nvidia-smi -L | wc -l)\n{START} $((N * 2))"
    found = launch(tmp_path, text)
    (unknown,) = found.unknowns.within(found.argv[1])
    assert (unknown.origin, unknown.way_out()) == ("what `wc` gives on line 1", "env.N=")
    assert launch(tmp_path, text, N="4").argv[1] == "8"


def test_branches_of_an_unknown_condition_keep_what_they_share(tmp_path):
    found = launch(tmp_path, f'O="--a 1"; T=2; if [ -d ckpt ]; then O="$O --load ckpt"; T=4; fi; {START} $T $O')
    assert origins(found, found.argv[1]) == ["a test of a file (-d)"]
    assert list(found.argv[2:4]) == ["--a", "1"]
    assert set(found.unknowns.whole(found.argv[4]).choices) == {"", "--load ckpt"}


def test_a_sourced_file_that_is_absent_may_have_set_anything(tmp_path):
    found = launch(tmp_path, f"TP=2; source /cluster/settings.sh; PP=4; {START} $TP $PP")
    assert ("settings.sh" in origins(found, found.argv[1])[0], found.argv[2]) == (True, "4")


@pytest.mark.parametrize(
    ("head", "starter", "ranks"),
    [
        ("", "torchrun --nproc_per_node 8 --nnodes=4", "32"),
        ("", "python -m torch.distributed.run --nproc-per-node=2", "2"),
        (
            "#SBATCH -N 3\n#SBATCH --gres=gpu:a100:4",
            "srun torchrun --nnodes $SLURM_NNODES --nproc_per_node $SLURM_GPUS_ON_NODE",
            "12",
        ),
        ("#SBATCH --nodes=2 --ntasks-per-node=8 # a node each", "srun python", "16"),
        ("#SBATCH --nodes=2 --ntasks-per-node=8", "srun -N 1 python", "8"),
        ("#SBATCH --nodes=2\n##SBATCH --nodes=9\n#SBATCH -n 6\nX=1\n#SBATCH -n 7", "srun python", "6"),
        ("", "mpirun -np 24 python", "24"),
        ("", "deepspeed --num_nodes 2 --num_gpus 4", "8"),
        ("", "deepspeed", None),
        ("", "deepspeed -H hosts --num_gpus 8", None),
        ("", "torchrun --nproc_per_node gpu", None),
        ("", "torchrun --nnodes 1:4 --nproc_per_node 8", None),
        ("#SBATCH --nodes=2-4", "srun torchrun --nnodes $SLURM_NNODES --nproc_per_node 8", None),
    ],
)
def test_the_ranks_follow_from_the_launcher_and_from_sbatch(tmp_path, head, starter, ranks):
    found = launch(tmp_path, f"#!/bin/bash\n{head}\n{starter} train.py --flags")
    assert found.ranks == ranks if ranks else origins(found, found.ranks)


@pytest.mark.parametrize(
    ("text", "told"),
    [
        (f"{START} --a \\ \n --b", "Line 2 .* does not end in a bare backslash"),
        (f"if true; then {START}", "is not bash that can be read"),
        (f"IFS=,; {START}", "sets IFS"),
        (f'[ -z "$DATA" ] && exit 1; {START}', r"exits on line 1.*DATA"),
        ("f() { f; }; f", "over 20 deep"),
        ("A=xxxxxxxx; for i in $(seq 99); do A=$A$A; done", "a text of over"),
        ("for i in $(seq 9999); do for j in $(seq 9999); do :; done; done", "over 50,000 statements"),
        ("(" * 5000 + "true" + " )" * 5000, "too deeply|not bash"),
        ("# nothing\n" * 200_000, "larger than 1 MiB"),
    ],
    ids=range(9),
)
def test_what_cannot_be_read_is_refused_with_its_cause(tmp_path, text, told):
    with pytest.raises(BadInput, match=told):
        launch(tmp_path, text)
