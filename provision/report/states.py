"""A job's state and share as people read them. Nothing heavy is loaded for it."""

from gpuherd.agent.protocol.batches import STOPPED_EARLY
from gpuherd.agent.protocol.frames import Message
from gpuherd.agent.protocol.records import JobRecord


def booked(job: JobRecord) -> float:
    """The part of each of its cards that the job had."""
    gpus = job["needs"]["gpus"] if "needs" in job else 1
    return gpus if isinstance(gpus, float) and 0 < gpus < 1 else 1


def shown(job: JobRecord | Message) -> str:
    return "stopped early" if job["state"] == "cancelled" and job.get("cause") == STOPPED_EARLY else job["state"]
