"""Send a job's results from runs/ to a node, exactly as the job left them."""

from contextlib import suppress

from gpuherd.agent.jobs import result_frames
from gpuherd.agent.jobs.results import Listing, only_grows
from gpuherd.agent.protocol.advice import fab
from gpuherd.agent.protocol.errors import JobError
from gpuherd.agent.protocol.frames import Message
from gpuherd.agent.protocol.records import JobRecord
from gpuherd.agent.protocol.replies import FileFrame, Stamps
from gpuherd.core.errors import explained
from gpuherd.core.ssh.link import Link

from ..cluster.destroyed import holder_of
from ..cluster.nodes import Nodes
from ..progress import Meter
from ..results import download, receiver
from ..results.stored import StoredCopy


def bring_all(origin: Nodes, job: JobRecord) -> None:
    """Fetch every result of a job whose store the nodes do not read, also what it is to `leave`."""
    with explained(origin.stack.given):
        download.fetch(origin, job)
        if not download.is_fetched(job, origin.stack.runs):
            raise JobError(f"Some results of job {job['id']} are only on a stopped node.", f"Run: {fab('start')}")
        if job.get("leave"):
            download.fetch(origin, job, only=["*"])


def results(origin: Nodes, job: JobRecord, node: str, copy: StoredCopy | None) -> Listing:
    """One node's results in runs/. Empty if nobody knows what the job left there."""
    stamps, folder = _stamps_at_end(origin, job, node), download.node_folder(job, node, origin.stack.runs)
    on_outputs = fab("deploy", "WORKLOAD", input=f"NAME=runs/{job['id']}/node0/outputs")
    remedy = f"Give what you have of its outputs to a new job: {on_outputs}"
    if stamps is None and copy and copy.has_all_files(job):
        stamps = {path: entry["stamp"] for path, entry in copy.files.items()}
    if stamps is None:
        if copy and copy.is_cut_short:
            raise JobError(f"Job {job['id']} was cleaned off {node} before a store had all its files.", remedy)
        return {}
    listing, lacking = receiver.as_received(folder, stamps)
    if lacking and job["cluster"] != origin.inventory.cluster:  # A host or a store keeps them after a destroy.
        with suppress(download.Incomplete):
            download.fetch(origin, job, only=["*"])
        listing, lacking = receiver.as_received(folder, stamps)
    if lacking := [path for path in lacking if not only_grows(path)]:
        raise JobError(
            f"The results of job {job['id']} have to be sent from here, and {folder / lacking[0]} is missing or "
            "has been edited.",
            f"Put that file back. {remedy}",
        )
    return listing


def _stamps_at_end(origin: Nodes, job: JobRecord, node: str) -> Stamps | None:
    """What the job left on one of its nodes, by the word of that node. None if it is gone, or does not know."""
    with holder_of(origin, job) as holder:
        if holder.inventory.cluster != job["cluster"] or not (node in holder.running or holder.backend.allots()):
            return None
        return holder.link(node).agent().stamps_at_end(job["id"])


def send(link: Link, opening: Message, listing: Listing, meter: Meter) -> None:
    """`opening` says where the files go. A failure on the node shows at the link's next call."""

    def put(frame: FileFrame, data: bytes) -> None:
        link.put(dict(frame), data)
        meter.expect(frame.get("bytes", 0))
        meter.advance(len(data) + frame.get("hole", 0))

    link.put(opening)
    result_frames.send(put, listing, {}, {})
