"""Several nodes without Slurm: a hostfile with a real sshd, mpirun and torchrun."""

import shutil
import socket
import subprocess
import sys

import pytest
from commands import TRIAL_PLUGIN, Meshrunner, processes_of, wait_for

from runner.core.errors import BadInput
from runner.core.record import PluginConfig
from runner.launch.hostfile import read_hostfile
from runner.launch.ssh import Ssh

pytestmark = pytest.mark.engine

RANKS = ("engine=trial", "engine.torchrun=true", "iters=3", "device=cpu")


@pytest.mark.parametrize(
    "text",
    [
        "a slots=2\nb slots=2\n",
        "\ufeff# ours\r\n\r\na\tSLOTS = 2 # new\r\nb slots=2 max_slots=4\r\nc slots=0",
        "a:2\nb:2",
        "a\na\nb\nb\n",
    ],
)
def test_hostfiles_of_every_dialect(tmp_path, text):
    (tmp_path / "hosts").write_text(text)
    assert read_hostfile(tmp_path / "hosts") == {"a": 2, "b": 2}


@pytest.mark.parametrize("text", ["", "-oProxyCommand=x slots=1", "a slots=many", "a; rm -r b"])
def test_what_is_not_a_host_is_refused(tmp_path, text):
    (tmp_path / "hosts").write_text(text)
    with pytest.raises(BadInput, match="host"):
        read_hostfile(tmp_path / "hosts")


@pytest.fixture
def over_ssh(trial):
    home = trial.folder
    subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", home / "key"], check=True)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    settings = f"ListenAddress 127.0.0.1:{port}\nListenAddress 127.0.0.2:{port}\nHostKey {home}/key\nPidFile none\n"
    settings += f"AuthorizedKeysFile {home}/key.pub\nStrictModes no\nSetEnv PYTHONPATH={TRIAL_PLUGIN['PYTHONPATH']}\n"
    (home / "sshd").write_text(settings)
    (home / "ssh").write_text(
        f"Port {port}\nIdentityFile {home}/key\nStrictHostKeyChecking no\nUserKnownHostsFile /dev/null\n"
    )
    subprocess.run(["mkdir", "-p", "/run/sshd"], check=True)
    with subprocess.Popen(
        [shutil.which("sshd", path="/usr/sbin"), "-D", "-f", home / "sshd", "-E", home / "sshd.log"]
    ) as server:
        wait_for(lambda: (home / "sshd.log").exists() and (home / "sshd.log").read_text().count("listening") == 2)

        def run(hosts, *words):
            (home / "hosts").write_text(hosts)
            return trial(
                *RANKS,
                "launcher=ssh",
                "launcher.hostfile=hosts",
                f"launcher.command=[ssh,-F,{home}/ssh]",
                *words,
                out="o 'ut",
            )

        yield run
        server.kill()


def test_a_run_across_the_machines_of_a_hostfile(over_ssh):
    ran = over_ssh("127.0.0.1 slots=1\n127.0.0.2 slots=1\n", "dp=2")
    assert (ran.code, len(ran.result["ranks"])) == (0, 2)
    assert not processes_of(ran.out)


def test_a_machine_that_cannot_be_reached_ends_the_run(over_ssh):
    ran = over_ssh("127.0.0.1 slots=1\n127.0.0.3 slots=1\n", "dp=2")
    assert (ran.code, ran.result["status"]) == (1, "crashed")
    assert "Connection refused" in ran.result["reason"]


STARTERS = {
    "mpirun": ["mpirun", "--allow-run-as-root", "--oversubscribe", "--mca", "oob_tcp_if_include", "lo", "-n", "2"],
    "torchrun": [
        sys.executable,
        *["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2", "--no-python"],
    ],
}


@pytest.mark.parametrize("starter", STARTERS)
def test_ranks_that_someone_else_started_make_one_run(tmp_path, starter):
    with Meshrunner(tmp_path, STARTERS[starter], TRIAL_PLUGIN) as started:
        ran = started(*RANKS, "gpus=2")
    assert (ran.code, len(ran.result["ranks"])) == (0, 2)
    assert ran.text.count("step time") == 1


def test_a_layout_must_have_as_many_ranks_as_were_started(tmp_path):
    with Meshrunner(tmp_path, STARTERS["mpirun"], TRIAL_PLUGIN) as started:
        ran = started(*RANKS)
    assert ran.code == 2
    assert "Give gpus=2" in ran.text


def test_hosts_that_are_named_take_the_place_of_a_hostfiles(tmp_path):
    (hostfile := tmp_path / "hosts").write_text("node1 slots=4\nnode2 slots=8\n")
    options = dict(Ssh().complete(PluginConfig(name="ssh", hostfile=str(hostfile), hosts=["node2"]), None, None))
    assert (options["hosts"], options["gpus_per_node"]) == (["node2"], 8)
