"""Two hosts, each in namespaces of its own, whose own names resolve to 127.0.1.1 as Debian and Ubuntu have it."""

import contextlib
import subprocess
import sys

import pytest

ADDRESSES = {"alpha": "10.77.0.1", "beta": "10.77.0.2"}


@pytest.fixture
def hosts(tmp_path):
    """For each, the words that run a command there. Only a cable between the two joins them to anything."""
    with contextlib.ExitStack() as stack:
        pids = {}
        for name in ADDRESSES:
            known = {**ADDRESSES, name: "127.0.1.1", "localhost": "127.0.0.1"}
            (tmp_path / name).write_text("".join(f"{address} {host}\n" for host, address in known.items()))
            inside = f"ip link set lo up && hostname {name} && mount --bind $0 /etc/hosts && echo && exec cat"
            words = ["unshare", "--net", "--mount", "--uts", "sh", "-c", inside, tmp_path / name]
            holder = stack.enter_context(subprocess.Popen(words, stdin=subprocess.PIPE, stdout=subprocess.PIPE))
            assert holder.stdout.readline()
            pids[name] = holder.pid
        enter = {name: ["nsenter", f"--target={pid}", "--net", "--mount", "--uts"] for name, pid in pids.items()}
        cable = f"ip link add to-beta type veth peer name to-alpha netns {pids['beta']}"
        subprocess.run([*enter["alpha"], *cable.split()], check=True)
        for name, other in (("alpha", "beta"), ("beta", "alpha")):
            up = f"ip addr add {ADDRESSES[name]}/24 dev to-{other} && ip link set to-{other} up"
            subprocess.run([*enter[name], "sh", "-c", up], check=True)
        yield enter


def test_the_ranks_of_both_meet(trial, hosts):
    cases = "".join(f'{name}) exec {" ".join(enter)} sh -c "$2";;\n' for name, enter in hosts.items())
    (trial.folder / "remote").write_text(f"case $1 in\n{cases}esac\n")
    launcher = ("launcher=ssh", "launcher.hosts=[alpha,beta]", f"launcher.command=[sh,{trial.folder}/remote]")
    ran = trial("engine=trial", "engine.torchrun=true", "iters=3", "device=cpu", "dp=2", "time_limit_s=120", *launcher)
    assert (ran.code, ran.result["environment"]["hosts"]) == (0, ["alpha", "beta"]), ran.text
    assert [rank["sees"]["MESHRUNNER_ADDRESS"] for rank in ran.result["ranks"]] == list(ADDRESSES.values())


@pytest.mark.parametrize(
    ("peers", "address"),
    [([], "10.77.0.1"), (["alpha", "beta"], "10.77.0.1"), (["an-ssh-alias"], "10.77.0.1"), (["alpha"], "127.0.0.1")],
)
def test_a_node_finds_its_address_with_whatever_it_knows_of_the_others(hosts, peers, address):
    asked = f"from runner.launch.network import own_address; print(own_address({peers}))"
    found = subprocess.run([*hosts["alpha"], sys.executable, "-c", asked], capture_output=True, text=True, check=True)
    assert found.stdout.strip() == address
