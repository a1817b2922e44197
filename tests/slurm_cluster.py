"""A real Slurm cluster of two nodes, in network, mount and host-name namespaces of its own. It needs root.

Run this file for a shell on its login node. Each node has 4 CPUs and 2 GPUs, which exist only for Slurm to count.
"""

import contextlib
import os
import shutil
import stat
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

NODES = {"node1": "127.0.0.1", "node2": "127.0.0.2"}
ARRAY_LIMIT = 4
SLURM_CONF = """
ClusterName=test
SlurmctldHost=login(127.0.0.1)
SlurmUser=root
AuthInfo=socket={home}/munge.socket
StateSaveLocation={home}/state
SlurmctldPidFile={home}/slurmctld.pid
SlurmctldLogFile={home}/slurmctld.log
SlurmdSpoolDir={home}/spool-%n
SlurmdPidFile={home}/slurmd-%n.pid
SlurmdLogFile={home}/slurmd-%n.log
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0,sched_interval=1,sched_min_interval=0
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU_Memory
DefMemPerCPU=2000
JobAcctGatherType=jobacct_gather/linux
JobAcctGatherFrequency=task=1
JobAcctGatherParams=OverMemoryKill
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
KillWait=5
ReturnToService=2
MaxArraySize={array_limit}
GresTypes=gpu
{accounting}
NodeName=DEFAULT CPUs=4 RealMemory=10000 Gres=gpu:a100_40gb:2
NodeName=node1 NodeHostname=login NodeAddr=127.0.0.1 Port=17001 Features=fast
NodeName=node2 NodeHostname=login NodeAddr=127.0.0.2 Port=17002
PartitionName=main Nodes=node1,node2 Default=YES PriorityTier=1
PartitionName=urgent Nodes=node1,node2 PriorityTier=2 PreemptMode=OFF
"""
ACCOUNTING = """AccountingStorageType=accounting_storage/slurmdbd
AccountingStorageHost=127.0.0.1
AccountingStorageEnforce=limits
AccountingStoragePass={home}/munge.socket"""
SLURMDBD_CONF = """
AuthInfo=socket={home}/munge.socket
DbdHost=login
DbdAddr=127.0.0.1
SlurmUser=root
PidFile={home}/slurmdbd.pid
LogFile={home}/slurmdbd.log
StorageType=accounting_storage/mysql
StorageHost=127.0.0.1
StorageUser=root
"""


class Cluster:
    def __init__(self, accounting=False, edits=None):
        """`edits` has texts of slurm.conf, each with what to put in its place."""
        self.accounting, self._edits, self._daemons = accounting, edits or {}, {}

    def __enter__(self):
        self.home = home = Path(tempfile.mkdtemp(prefix="slurm-"))
        self.env = {"SLURM_CONF": str(home / "slurm.conf")}
        self._write_files()
        inside = "ip link set lo up && ip addr add 127.0.0.2/8 dev lo && hostname login && mount --bind $0 /etc/hosts"
        holder = ["unshare", "--net", "--mount", "--uts", "sh", "-c", f"{inside} && echo && exec cat", home / "hosts"]
        self._holder = subprocess.Popen(holder, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        assert self._holder.stdout.readline(), "The cluster's namespaces could not be made. It needs root."
        self.prefix = ["nsenter", f"--target={self._holder.pid}", "--net", "--mount", "--uts", "--wd=."]
        try:
            self._start_daemons()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        namespace = Path(f"/proc/{self._holder.pid}/ns/net").readlink()
        assert namespace != Path("/proc/self/ns/net").readlink()
        for process in psutil.process_iter():  # only what was started in the cluster's own namespace
            with contextlib.suppress(OSError, psutil.Error):
                if Path(f"/proc/{process.pid}/ns/net").readlink() == namespace:
                    process.kill()
        for process in (self._holder, *self._daemons.values()):
            process.wait()
        shutil.rmtree(self.home, ignore_errors=True)

    def _write_files(self):
        home = self.home
        accounting = ACCOUNTING.format(home=home) if self.accounting else ""
        settings = SLURM_CONF.format(home=home, accounting=accounting, array_limit=ARRAY_LIMIT)
        for old, new in self._edits.items():
            assert old in settings
            settings = settings.replace(old, new)
        (home / "slurm.conf").write_text(settings)
        (home / "slurmdbd.conf").write_text(SLURMDBD_CONF.format(home=home))
        hosts = "".join(f"{address} {name}\n" for name, address in NODES.items())
        (home / "hosts").write_text(f"127.0.0.1 login localhost\n{hosts}")
        (home / "munge.key").write_bytes(os.urandom(128))
        for private in ("munge.key", "slurmdbd.conf"):
            (home / private).chmod(0o600)
        for node in NODES:
            for index in range(2):
                os.mknod(home / f"{node}-gpu{index}", stat.S_IFCHR | 0o600, os.makedev(1, 3))
        lines = [f"NodeName={node} Name=gpu Type=a100_40gb File={home}/{node}-gpu[0-1]\n" for node in NODES]
        (home / "gres.conf").write_text("".join(lines))

    def _start_daemons(self):
        home = self.home
        files = [f"--{kind}-file={home}/munge.{kind}" for kind in ("key", "pid", "log", "seed")]
        self._daemon("munged", "munged", "--foreground", "--force", f"--socket={home}/munge.socket", *files)
        self._until(lambda: (home / "munge.socket").exists())
        if self.accounting:
            database = ["--no-defaults", "--user=root", f"--datadir={home}/db", "--innodb-log-file-size=8M"]
            self.run("mariadb-install-db", *database, "--skip-test-db")
            listening = [f"--socket={home}/db.socket", "--bind-address=127.0.0.1", "--skip-grant-tables"]
            self._daemon("database", "mariadbd", *database, *listening, "--innodb-flush-log-at-trx-commit=0")
            self._until(lambda: (home / "db.socket").exists())
            self._daemon("slurmdbd", "slurmdbd", "-D")
            self._until(lambda: ":6819" in self.run("ss", "-ltn"))
        self._daemon("slurmctld", "slurmctld", "-D", "-i")
        self._until(lambda: ":6817" in self.run("ss", "-ltn"))
        self.reset()

    def _daemon(self, name, *words):
        with (self.home / f"{name}.out").open("a") as log:
            self._daemons[name] = subprocess.Popen(
                [*self.prefix, *words], env=os.environ | self.env, stdout=log, stderr=log, start_new_session=True
            )

    def _until(self, condition):
        deadline = time.monotonic() + 90
        while not condition():
            assert time.monotonic() < deadline, [log.read_text()[-1000:] for log in self.home.glob("*.out")]
            time.sleep(0.1)

    def run(self, *words, check=True):
        ran = subprocess.run(
            [*self.prefix, *map(str, words)], env=os.environ | self.env, capture_output=True, text=True
        )
        assert not (check and ran.returncode), ran.stderr
        return ran.stdout

    def jobs(self, *fields, states="all", name=None):
        """A tuple of squeue's fields for each job whose name starts so."""
        lines = self.run("squeue", "-h", "-r", "-t", states, "-S", "i", "-o", "|".join(["%j", *fields])).splitlines()
        return [tuple(line.split("|")[1:]) for line in lines if line.startswith(name or "")]

    def kill_node(self, node):
        """As if its power had failed; Slurm is told at once, where it would notice after SlurmdTimeout."""
        doomed = [psutil.Process(self._daemons[node].pid)]
        for job, nodes in self.jobs("%A", "%N", states="running"):
            if node in self.run("scontrol", "show", "hostnames", nodes).split():
                for socket in (self.home / f"spool-{node}").glob(f"{node}_{job}.*"):
                    listening = self.run("ss", "-xlpH", "src", socket)
                    step = psutil.Process(int(listening.partition("pid=")[2].partition(",")[0]))
                    doomed += [step, *step.children(recursive=True)]
        for process in doomed:
            with contextlib.suppress(psutil.Error):
                process.kill()
        self._daemons[node].wait()
        self.run("scontrol", "update", f"NodeName={node}", "State=DOWN", "Reason=power")

    def reset(self):
        """No job is left, and both nodes are idle."""
        self.run("scancel", "--user=root")
        for node in NODES:
            if node not in self._daemons or self._daemons[node].poll() is not None:
                self._daemon(node, "slurmd", "-D", "-N", node)

        def idle():
            states = self.run("sinfo", "-h", "-N", "-p", "main", "-o", "%N %t").splitlines()
            for node, state in map(str.split, states):
                if state.startswith(("down", "drain")):
                    self.run("scontrol", "update", f"NodeName={node}", "State=RESUME", check=False)
            return all(line.endswith(" idle") for line in states)

        self._until(idle)


if __name__ == "__main__":
    with Cluster(accounting="--accounting" in sys.argv) as cluster:
        print(cluster.run("sinfo"), "Try: python -m runner -m sp=1,2,4 launcher=slurm device=cpu", sep="\n", flush=True)
        path = {"PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])}
        subprocess.run([*cluster.prefix, "bash", "--norc"], env=os.environ | cluster.env | path | {"PS1": "login$ "})
