"""A real Slurm of two nodes on this machine. Needs root, and Debian's slurmctld, slurmd, slurm-client and munge.

It has a network namespace of its own, so its ports and torch's are out of everyone else's reach.
"""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from support.runs import ROOT, wait_until

PROGRAMS = ("slurmctld", "slurmd", "sbatch", "munged", "ip", "unshare", "nsenter")


def why_unavailable():
    if missing := [program for program in PROGRAMS if not shutil.which(program)]:
        return f"Slurm is absent: no {', '.join(missing)}"
    return None if os.geteuid() == 0 else "starting Slurm's daemons needs root"


class Slurm:
    def __init__(self):
        self.folder = Path(tempfile.mkdtemp(prefix="slurm"))  # short, for the sockets' sake
        self.folder.chmod(0o755)
        self.environment = os.environ | {"SLURM_CONF": str(self.folder / "slurm.conf"), "GLOO_SOCKET_IFNAME": "lo"}
        self.environment["PATH"] = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
        self.processes = []

    def __enter__(self):
        holder = subprocess.Popen(["unshare", "--net", "sleep", "infinity"])
        self.processes.append(holder)
        wait_until(lambda: Path(f"/proc/{holder.pid}/comm").read_text() == "sleep\n")
        self.inside = ["nsenter", f"--net=/proc/{holder.pid}/ns/net"]
        self.run("ip", "link", "set", "lo", "up")
        self.run("ip", "address", "add", "127.0.0.2/8", "dev", "lo")  # with one address, Slurm resolves no name
        self._configure()
        munge = {"socket": "munge.sock", "key-file": "munge.key", "pid-file": "munge.pid", "seed-file": "munge.seed"}
        self._start("munged", "--foreground", *(f"--{flag}={self.folder / name}" for flag, name in munge.items()))
        wait_until((self.folder / "munge.sock").exists)
        self._start("slurmctld", "-D", "-c")
        for node in ("n1", "n2"):
            self._start("slurmd", "-D", "-N", node)
        wait_until(lambda: self.run("sinfo", "--noheader", "--states=idle", "--format=%D", check=False) == "2", 60)
        return self

    def __exit__(self, *_):
        self.cancel_all()
        for process in reversed(self.processes):
            process.terminate()
            process.wait()
        shutil.rmtree(self.folder)

    def run(self, *command, check=True, **variables):
        environment = self.environment | {name: str(value) for name, value in variables.items()}
        result = subprocess.run([*self.inside, *map(str, command)], env=environment, capture_output=True, text=True)
        assert result.returncode == 0 or not check, result.stderr
        return result.stdout.strip()

    def submit(self, *words, **variables):
        """Never drops this machine's caches."""
        variables = {"LOGDIR": "my logs", "DROPCACHE_CMD": "true"} | variables
        return self.run("sbatch", "--parsable", "-N", "2", "--output=job.txt", ROOT / "run.sub", *words, **variables)

    def field(self, job, name):
        return next(w for w in self.run("scontrol", "show", "job", job).split() if w.startswith(f"{name}=")).partition(
            "="
        )[2]

    def wait(self, job):
        """Returns the exit status."""
        try:
            wait_until(lambda: self.field(job, "JobState") in ("COMPLETED", "FAILED", "CANCELLED"), 600, pause=0.5)
        finally:
            print(Path("job.txt").read_text()[-6000:])
        return int(self.field(job, "ExitCode").partition(":")[0])

    def cancel_all(self):
        self.run("scancel", "--partition=test")
        wait_until(lambda: not self.run("squeue", "--noheader"), pause=0.2)

    def _start(self, *command):
        with (self.folder / "daemons.txt").open("a") as log:
            self.processes.append(
                subprocess.Popen([*self.inside, *command], env=self.environment, stdout=log, stderr=log)
            )

    def _configure(self):
        for name in ("state", "n1", "n2"):
            (self.folder / name).mkdir()
        (self.folder / "munge.key").write_bytes(os.urandom(128))
        (self.folder / "munge.key").chmod(0o600)
        settings = {
            "ClusterName": "test",
            "SlurmctldHost": "localhost(127.0.0.1)",
            "SlurmUser": "root",
            "AuthInfo": f"socket={self.folder}/munge.sock,cred_expire=5",  # a requeued job waits this long
            "CommunicationParameters": "NoCtldInAddrAny,NoInAddrAny",
            "StateSaveLocation": self.folder / "state",
            "SlurmdSpoolDir": self.folder / "%n",
            "SlurmctldPidFile": self.folder / "controller.pid",
            "SlurmdPidFile": self.folder / "%n.pid",
            "ProctrackType": "proctrack/linuxproc",
            "SelectType": "select/cons_tres",
            "SlurmdParameters": "config_overrides",
            "SchedulerParameters": "batch_sched_delay=0,sched_interval=1",
            "KillWait": 10,
            "NodeName": "n[1-2] NodeHostname=localhost NodeAddr=127.0.0.1 Port=[17001-17002] CPUs=8 RealMemory=8000",
            "PartitionName": "test Nodes=ALL Default=YES",
        }
        (self.folder / "slurm.conf").write_text("".join(f"{key}={value}\n" for key, value in settings.items()))
