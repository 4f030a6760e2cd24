"""Requests that are sent to a node before their answers are needed, to save round trips."""

from gpuherd.agent.jobs.results import LOGS
from gpuherd.agent.protocol.frames import Message
from gpuherd.agent.protocol.records import JobDescription, is_concurrent
from gpuherd.core.ssh.agent_client import ahead

from ..cluster.nodes import Nodes
from ..results import download


def first_requests(cluster: Nodes, job: JobDescription) -> list[Message]:
    """What following a new job, and then fetching it, will ask of the first node."""
    if cluster.inventory.guarded.capped and not cluster.inventory.store:  # It is asked for its ledger first.
        return []
    requests = [ahead(lambda agent: agent.await_start(job["id"], True))]
    shares_link = cluster.backend.allots() and job["needs"]["nodes"] > 1 and "batch_script" not in job
    if not shares_link and (len(cluster.names) == 1 or not is_concurrent(job)):
        requests.append(ahead(lambda agent: agent.follow(job["id"], dict.fromkeys(LOGS, 0), True, True)))
        requests += fetch_request(cluster, job)
    return requests


def fetch_request(cluster: Nodes, job: JobDescription) -> list[Message]:
    request = download.first_request(job, cluster.stack.runs)
    return [request] if request else []
