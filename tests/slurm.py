"""A real Slurm on loopback: munge, slurmctld, three slurmd with pretend GPUs, and an sshd for its login node."""

import contextlib
import os
import shutil
import signal
import socket
import subprocess

import pytest

from gpuherd.agent.system import processes
from tests.hosts import STUDENT, free_port, private_mounts
from tests.rig import until

PROGRAMS = os.environ["PATH"] + os.pathsep + "/usr/sbin"
ARRAY_SIZE = 4
# n3 does not see the shared folder. Jobs in `offline` reach no package index. Those in `urgent` preempt all others.
_CONF = """
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={port}
SlurmUser=root
AuthInfo=socket={folder}/munge.socket,cred_expire=5
CommunicationParameters=NoInAddrAny,NoCtldInAddrAny
StateSaveLocation={folder}/state
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/%n.pid
SlurmdSpoolDir={folder}/%n
SlurmdParameters=config_overrides
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
TaskProlog={folder}/prolog
MpiDefault=none
MailProg=/bin/true
SelectType=select/cons_tres
SelectTypeParameters=CR_Core_Memory
DefMemPerCPU=2200
JobAcctGatherType=jobacct_gather/linux
JobAcctGatherParams=OverMemoryKill
JobAcctGatherFrequency=task=2
SchedulerParameters=sched_interval=1,bf_interval=2,batch_sched_delay=0,sched_min_interval=0
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
MessageTimeout=5
EnforcePartLimits=ALL
ReturnToService=2
MaxArraySize={array_size}
GresTypes=gpu
{nodes}
PartitionName=gpu Nodes=n[1-2] Default=YES MaxTime=2:00:00
PartitionName=short Nodes=n[1-2] MaxTime=1
PartitionName=offline Nodes=n[1-2]
PartitionName=urgent Nodes=n[1-2] PriorityTier=2
PartitionName=scavenge Nodes=n[1-2] PreemptMode=CANCEL
PartitionName=private Nodes=n[1-2] AllowAccounts=nlp
PartitionName=apart Nodes=n3
"""
_PROLOG = """#!/bin/sh
[ "$SLURM_JOB_PARTITION" != offline ] || printf 'export %s\\n' UV_OFFLINE=1 PIP_NO_INDEX=1
"""
_SMI = """#!/bin/sh
case $1 in
--query-gpu=index,uuid,*) for n in 0 1; do echo "$n, GPU-$n, 550.54.15, 15360, 7.5, Tesla T4"; done ;;
esac
"""


class Slurm:
    def __init__(self, hosts, array_size=ARRAY_SIZE, variables=None):
        """`variables` are for logins."""
        if os.geteuid() or not all(shutil.which(name, path=PROGRAMS) for name in ("slurmctld", "slurmd", "munged")):
            pytest.skip("needs root, and the Slurm that scripts/test-tools installs")
        self.folder, self.shared = hosts.folder / "slurm", hosts.folder / "my scratch"
        self.marker, self.daemons = f"TEST_SLURM={self.folder}", {}
        self.env = {"PATH": PROGRAMS, "SLURM_CONF": str(self.folder / "slurm.conf"), "TEST_SLURM": str(self.folder)}
        self._configure(array_size)
        self._hosts, self._with_student = hosts, private_mounts(hosts.add_student(hosts.folder / "student/home"))
        apart = private_mounts(f"mount -t tmpfs none '{self.shared}'")
        try:
            self._start_munge()
            self.start_controller()
            for name, wrapper in (("n1", ()), ("n2", ()), ("n3", apart)):
                self._start(name, *wrapper, "slurmd", "-D", "-N", name)
            until(lambda: set(self.run("sinfo", "--noheader", "--format=%t").split()) == {"idle"}, 60)
            given = {"PATH": f"{self.folder}/bin:{PROGRAMS}", "SLURM_CONF": self.env["SLURM_CONF"]}
            self.login = hosts.sshd("login", variables={**given, **(variables or {})})
        except BaseException:
            self.close()
            raise

    def _configure(self, array_size):
        for path in (self.shared, *(self.folder / name for name in ("bin", "state", "n1", "n2", "n3"))):
            path.mkdir(parents=True)
        host = socket.gethostname().partition(".")[0]
        nodes = "\n".join(
            f"NodeName={name} NodeHostname=localhost NodeAddr=127.0.0.1 Port={free_port()} CPUs=4 RealMemory=9000{gres}"
            for name, gres in (("n1", " Gres=gpu:2"), ("n2", " Gres=gpu:2"), ("n3", ""))
        )
        text = _CONF.format(host=host, port=free_port(), folder=self.folder, array_size=array_size, nodes=nodes)
        (self.folder / "slurm.conf").write_text(text)
        (self.folder / "gres.conf").write_text("NodeName=n[1-2] Name=gpu File=/dev/tty[0-1]\n")
        (self.folder / "prolog").write_text(_PROLOG)
        (self.folder / "prolog").chmod(0o755)
        self._put_program("nvidia-smi", _SMI)

    def _put_program(self, name, text):
        (self.folder / "bin" / name).write_text(text)
        (self.folder / "bin" / name).chmod(0o755)

    @contextlib.contextmanager
    def wrapped(self, name, script):
        """Logins and their jobs find this script in place of one of Slurm's programs, which it knows as $real."""
        self._put_program(name, f"#!/bin/bash\nreal={shutil.which(name, path=PROGRAMS)}\n{script}\n")
        try:
            yield
        finally:
            (self.folder / "bin" / name).unlink()

    def _start(self, name, *command):
        command = [*self._with_student, *command]
        with (self.folder / f"{name}.log").open("a") as log:
            self.daemons[name] = subprocess.Popen(
                command, env=self.env, cwd=self.folder, stdin=subprocess.DEVNULL, stdout=log, stderr=log
            )

    def _start_munge(self):
        (self.folder / "munge.key").write_bytes(os.urandom(128))
        (self.folder / "munge.key").chmod(0o600)
        files = {"socket": "socket", "key-file": "key", "pid-file": "pid", "seed-file": "seed"}
        options = [f"--{option}={self.folder}/munge.{ending}" for option, ending in files.items()]
        self._start("munged", "munged", "--foreground", "--force", *options)
        until((self.folder / "munge.socket").exists, 30)

    def start_controller(self):
        self._start("slurmctld", "slurmctld", "-D")
        until(lambda: "UP" in self.run("scontrol", "ping", check=False), 60)

    def stop_controller(self):
        self.daemons["slurmctld"].terminate()
        self.daemons["slurmctld"].wait()

    def crash(self, node):
        """Kill all that runs on a node, have the controller give up on it, and start it again."""
        jobs = {*processes.family(self.login.marker)} & {*processes.family(f"SLURMD_NODENAME={node}")}
        stepds = {each.parent for each in jobs} & {each.pid for each in processes.family(self.marker)}
        doomed = [*processes.family(None, [self.daemons[node].pid, *stepds]), *jobs]
        for number in (signal.SIGSTOP, signal.SIGKILL):
            processes.send(doomed, number)
        self.daemons[node].wait()
        self.run("scontrol", "update", f"NodeName={node}", "State=DOWN", "Reason=crashed")
        self._start(node, "slurmd", "-D", "-b", "-N", node)

    def run(self, *command, check=True):
        done = subprocess.run(command, env=self.env, cwd=self.folder, capture_output=True, text=True)
        assert not (check and done.returncode), done.stderr
        return done.stdout.strip()

    def queue(self, columns="%i", *options):
        """A line for each job that has not ended."""
        return self.run("squeue", "--noheader", "--array", f"--format={columns}", *options).splitlines()

    def logins(self):
        return (self.login.folder / "sshd.log").read_text().count("Accepted")

    def student_login(self):
        """A block of SSH config for the ordinary user, who has the system's programs alone."""
        given = {"PATH": f"{self.folder}/bin:/usr/bin:/bin", "SLURM_CONF": self.env["SLURM_CONF"]}
        server = self._hosts.sshd("student", variables=given, wrapper=self._with_student)
        os.chown(server.home, STUDENT, STUDENT)
        return server.entry("login", user="student")

    def use(self, project, login=None, **config):
        """Bring up a stack on it, as root unless `login` is given."""
        (project.root / "ssh_config").write_text(login or self.login.entry("login"))
        project.env["GPUHERD_SSH_CONFIG"] = str(project.root / "ssh_config")
        project.up(**{"backend": "slurm", "hosts": "login", "workDir": self.shared, **config})
        return project

    def close(self):
        roots = [daemon.pid for daemon in self.daemons.values() if daemon.poll() is None]
        processes.kill_all(lambda: processes.family(self.marker, roots))
        for daemon in self.daemons.values():
            daemon.wait()
