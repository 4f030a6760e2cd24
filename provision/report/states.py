"""A job's state as people read it."""

from gpuherd.agent.protocol.batches import STOPPED_EARLY
from gpuherd.agent.protocol.frames import Message
from gpuherd.agent.protocol.records import JobRecord


def shown(job: JobRecord | Message) -> str:
    return "stopped early" if job["state"] == "cancelled" and job.get("cause") == STOPPED_EARLY else job["state"]
