import csv
import os
import socket
import subprocess
import sys
import threading

import pytest

from gpuherd.agent.system import processes
from gpuherd.agent.telemetry import readings, sampler
from tests.rig import SHARED, until

ROW = "0, 97, 979, 81559, 1320, 698.80, 700.00, 64, 0x0000000000000024, NVIDIA H100, rev 2"


@pytest.fixture
def smi(tmp_path, monkeypatch):
    """Makes a shell script the only nvidia-smi, and returns a reader of it."""
    monkeypatch.setenv("PATH", str(tmp_path))
    ended, end = os.pipe()

    def install(script, **options):
        (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\nPATH={os.defpath}\n{script}\n")
        (tmp_path / "nvidia-smi").chmod(0o755)
        return readings.CardReader(ended, **options)

    install.end = lambda: os.write(end, b".")
    yield install
    os.close(ended)
    os.close(end)


def test_a_gpu_is_read(smi):
    cards = smi(f"echo '{ROW}'")
    assert [list(card.values()) for card in cards.read()] == [[0, 97, 979, 81559, 1320, 698.8, 700, 64, 0x24]]
    assert cards.names == {0: "NVIDIA H100, rev 2"}


@pytest.mark.parametrize(
    ("sample", "expected"),
    [
        ("nvidia-smi-h100-load.csv", {"utilisation": 100, "power_w": 698.8, "throttle": 4, "sm_mhz": 1320}),
        ("nvidia-smi-h100-idle.csv", {"utilisation": 0, "memory_mib": 0, "throttle": 0}),
        ("nvidia-smi-h100-mig-query-gpu.csv", {"utilisation": None, "power_w": pytest.approx(434, abs=1)}),
    ],
)
def test_real_output_is_read(smi, sample, expected):
    if not (path := SHARED / "samples" / sample).exists():
        pytest.skip("the nvidia-smi samples are not here")
    headings, values = list(csv.reader(path.read_text().splitlines(), skipinitialspace=True))[:2]
    named = dict(zip((each.split()[0].replace(".current.", ".") for each in headings), values, strict=True))
    (card,) = smi(f"echo '{', '.join(named[field] for field in [*readings.GPU_FIELDS.values(), 'name'])}'").read()
    assert {name: card[name] for name in expected} == expected


def test_an_old_driver_is_asked_in_its_own_words(smi):
    refusal = """echo 'Field "clocks_event_reasons.active" is not a valid field to query.'; exit 2"""
    assert smi(f"case $1 in *clocks_throttle*) echo '{ROW}';; *) {refusal};; esac").read()[0]["throttle"] == 0x24


def test_the_cards_that_still_answer_are_kept(smi):
    lost = "Unable to determine the device handle for GPU 0000:00:1C.0: Unknown Error"
    script = f"echo '{lost}'; echo '{ROW}'; echo '2, [N/A], nan, [Unknown Error], ERR!, inf, , N/A, [N/A], T4'; exit 15"
    good, bad = smi(script).read()
    assert (good["utilisation"], list(bad.values())) == (97, [2, *[None] * 8])


@pytest.mark.parametrize(
    "script", ["echo 'Failed to initialize NVML'; exit 18", r"printf '\377\0,,,,,,,,,,'", "yes", "kill -SEGV $$"]
)
def test_a_broken_nvidia_smi_gives_no_readings(smi, script):
    assert smi(script).read() == []


def test_a_missing_nvidia_smi_gives_no_readings(smi, tmp_path):
    cards = smi(f"echo '{ROW}'")
    (tmp_path / "nvidia-smi").unlink()
    assert cards.read() == []


@pytest.mark.parametrize("patience", [1, 3600], ids=["when its time is up", "when the job ends"])
def test_a_hanging_nvidia_smi_is_killed(smi, tmp_path, patience):
    pid = tmp_path / "pid"
    cards = smi(f"sleep 600 & echo $! > {pid}.new; mv {pid}.new {pid}; wait", patience=patience)
    if patience > 1:
        threading.Thread(target=lambda: until(pid.exists) and smi.end()).start()
    assert cards.read() == []
    until(lambda: not processes.inspect(int(pid.read_text())))


def test_the_host_is_read_as_rates_with_nothing_counted_twice(tmp_path, monkeypatch):
    def lay_out(n):
        files = {
            "proc/stat": f"cpu  {60 * n} 0 0 {30 * n} {10 * n} 0 0 0 0 0\n",
            "proc/meminfo": "MemTotal: 4096 kB\nMemAvailable: 1024 kB\n",
            "proc/diskstats": "".join(f"1 0 {name} 0 0 {4 * n} 0 0 0 {8 * n} 0\n" for name in ("sda", "sda1", "md0")),
            "proc/net/dev": "\n\n"
            + "".join(f"{name}:{size * n} 0 0 0 0 0 0 0 {2 * size * n}\n" for name, size in links.items()),
            "sys/block/sda/device": "",
            "sys/class/net/ens5/device": "",
            "sys/class/net/ens5/speed": "25000\n",
            "sys/class/infiniband/efa0/ports/1/hw_counters/tx_bytes": str(rdma * n),
        }
        for path, text in files.items():
            (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / path).write_text(text)
        monkeypatch.setattr(readings.time, "monotonic", lambda: 2.0 * n)

    links, rdma = {"lo": 9000, "ens5": 1000, "docker0": 900}, 0
    host = readings.Host(os.getpid(), peers=False, loopback=False, root=str(tmp_path))
    lay_out(1)
    assert host.read()["cpu"] is None
    lay_out(2)
    assert list(host.read().values())[1:10] == [60, 10, 3, 4, 1024, 2048, 500, 1000, 25]
    rdma = 10_000
    lay_out(3)
    assert host.read()["net_sent_bps"] == 15_000


def test_only_the_jobs_own_work_and_queued_bytes_are_counted():
    script = (
        "import socket, sys, time; link = socket.create_connection(('127.0.0.1', int(input())))\n"
        "link.setblocking(False); link.send(bytes(1 << 24))\n"
        "while time.process_time() < 0.2: pass\n"
        "print(flush=True); input()"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with (
        socket.create_server(("127.0.0.1", 0)) as deaf,
        subprocess.Popen([sys.executable, "-c", script], **pipes) as job,
        subprocess.Popen(["cat"], **pipes) as other,
    ):
        hosts = [readings.Host(each.pid, peers=True, loopback=True) for each in (job, other)]
        for host in hosts:
            host.read()
        print(deaf.getsockname()[1], file=job.stdin, flush=True)
        job.stdout.readline()
        busy, idle = (host.read() for host in hosts)
        job.communicate("\n")
    assert busy["job_send_queue"] > 32 << 10
    assert idle["job_send_queue"] == 0
    assert busy["job_cores"] > idle["job_cores"]


@pytest.mark.parametrize("cost", [0.003, 0.03, 0.3])
def test_dear_readings_are_spaced_out(cost):
    age = spent = 0
    while age < 86400:
        spent += cost
        age += (last := sampler.pause(age, spent))
        assert age < 120 or spent / age < 0.01
    assert last == pytest.approx(max(10, cost / sampler.CORE_SHARE))


def test_a_name_is_text_to_a_spreadsheet(tmp_path):
    sampler.append(tmp_path / "names.csv", [{"gpu": 0, "name": '=HYPERLINK("x", "y")'}])
    assert list(csv.reader((tmp_path / "names.csv").read_text().splitlines()))[1] == ["0", '\'=HYPERLINK("x", "y")']
