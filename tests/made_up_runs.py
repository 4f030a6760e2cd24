"""Folders like those in runs/, with made-up readings: for hardware and lengths that tests cannot have."""

import functools
import json
import struct

import numpy as np
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import masked_crc32c

from gpuherd.agent.telemetry import sampler

BEGAN = 1_800_000_000.0
BUSY_GPU = {
    "utilisation": 98,
    "memory_mib": 60000,
    "memory_total_mib": 81559,
    "sm_mhz": 1700,
    "power_w": 650,
    "power_limit_w": 700,
    "temperature_c": 64,
    "throttle": 0x4,
    "in_job": 1,
}
CALM_HOST = {
    "cores": 16,
    "cpu": 12,
    "iowait": 0,
    "memory_mib": 6000,
    "memory_total_mib": 64000,
    "disk_read_bps": 0,
    "disk_write_bps": 1000,
    "net_received_bps": 1e6,
    "net_sent_bps": 1e6,
    "link_gbps": None,
    "job_cores": 1,
    "job_busiest_thread": 0.5,
    "job_cpu_wait": 0,
    "job_send_queue": 0,
}


@functools.cache
def _header(size):
    length = struct.pack("<Q", size)
    return length + struct.pack("<I", masked_crc32c(length))


def scalar_record(tag, time, step, value):
    """With no checksum of the message, which takes Python too long and which the reader does not use."""
    summary = Summary(value=[Summary.Value(tag=tag, simple_value=value)])
    message = Event(wall_time=time, step=step, summary=summary).SerializeToString()
    return _header(len(message)) + message + bytes(4)


def concurrent(gpus=1, cpus=1, memory=0, **job):
    """The keys of a job that had one of the four cards of node2, or a share of it."""
    needs = {"nodes": 1, "gpus": gpus, "cpus": cpus, "memory": memory}
    return {"needs": needs, "node_share": gpus / 4, "on": ["node2"], **job}


class MadeUpRun:
    """A reading is a number, None, or a function of the share of the script's time that has passed."""

    def __init__(self, folder, nodes=1, seconds=600, setup=60, every=5, on=None, **job):
        """`on` names the nodes that it ran on."""
        self.folder, self.seconds, self.started = folder, seconds, BEGAN + setup
        self.shares = np.arange(every, seconds, every) / seconds
        hourly, ended = job.get("hourly_usd", 3.6), None if job.get("state") == "running" else self.started + seconds
        record = {
            "version": 1,
            "id": folder.name,
            "workload": "made-up",
            "command": "python train.py",
            "vars": {},
            "state": "succeeded",
            "nodes": [f"node{index}" for index in range(nodes)] if on is None else on,
            "submitted": BEGAN,
            "attempts": [{"began": BEGAN, "started": self.started, "ended": ended}],
            "seconds": setup + seconds,
            "hourly_usd": hourly,
            "cost_usd": (setup + seconds) / 3600 * hourly,
        }
        folder.mkdir(parents=True)
        (folder / "job.json").write_text(json.dumps(record | job))

    def _write(self, node, name, readings):
        rows = [
            {"time": self.started + share * self.seconds}
            | {column: value(share) if callable(value) else value for column, value in readings.items()}
            for share in self.shares.tolist()
        ]
        (self.folder / f"node{node}").mkdir(exist_ok=True)
        sampler.append(self.folder / f"node{node}" / "telemetry" / name, rows)
        return self

    def gpu(self, number=0, node=0, name="NVIDIA H100", **readings):
        self._write(node, sampler.GPUS, {"gpu": number, **BUSY_GPU, **readings})
        sampler.append(self.folder / f"node{node}" / "telemetry" / sampler.NAMES, [{"gpu": number, "name": name}])
        return self

    def host(self, node=0, **readings):
        return self._write(node, sampler.HOST, CALM_HOST | readings)

    def curve(self, tag, value, node=0, points=100, steps=2000, during=(0, 1), folder="outputs/tensorboard"):
        """Here a function is of the share of the steps. `during` is the share of the script's time that they take."""
        path = self.folder / f"node{node}" / folder / "events.out.tfevents.1.host"
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("ab") as file:
            for share in (np.arange(1, points + 1) / points).tolist():
                time = self.started + self.seconds * (during[0] + share * (during[1] - during[0]))
                file.write(scalar_record(tag, time, round(share * steps), value(share) if callable(value) else value))
        return self

    def timings(self, node=0, step=0.3, data=0.0, comm=0.0, **options):
        for tag, value in (("time/step", step), ("time/data_wait", data), ("time/comm_wait", comm)):
            self.curve(tag, value, node, **options)
        return self
