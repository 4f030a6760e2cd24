"""The agent's requests as typed methods. Each has the signature of the `Server` method that answers it on the node."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Concatenate, ParamSpec, TypeVar, cast

from gpuherd.agent.protocol.frames import Message
from gpuherd.agent.serve import Server

Arguments = ParamSpec("Arguments")
Reply = TypeVar("Reply")


def _remote(
    method: Callable[Concatenate[Server, Arguments], Reply],
) -> Callable[Concatenate["AgentClient", Arguments], Reply]:
    def send(client: "AgentClient", /, *arguments: Arguments.args, **named: Arguments.kwargs) -> Reply:
        reply: Reply = client.call(method.__name__, arguments=arguments, **named)
        return reply

    return send


@dataclass(frozen=True)
class AgentClient:
    call: Callable[..., Any]

    offer = _remote(Server.offer)
    size = _remote(Server.size)
    enqueue = _remote(Server.enqueue)
    unfinished = _remote(Server.unfinished)
    attend = _remote(Server.attend)
    pause = _remote(Server.pause)
    withdraw = _remote(Server.withdraw)
    await_start = _remote(Server.await_start)
    jobs = _remote(Server.jobs)
    queued_request = _remote(Server.queued_request)
    ledgers = _remote(Server.ledgers)
    holds = _remote(Server.holds)
    hold = _remote(Server.hold)
    restore = _remote(Server.restore)
    records = _remote(Server.records)
    glance = _remote(Server.glance)
    metrics = _remote(Server.metrics)
    curves = _remote(Server.curves)
    stop_early = _remote(Server.stop_early)
    request = _remote(Server.request)
    follow = _remote(Server.follow)
    cancel = _remote(Server.cancel)
    command = _remote(Server.command)
    build = _remote(Server.build)
    service = _remote(Server.service)
    start_service = _remote(Server.start_service)
    stop_services = _remote(Server.stop_services)
    facts = _remote(Server.facts)
    home_file = _remote(Server.home_file)
    clean = _remote(Server.clean)
    leave = _remote(Server.leave)
    sync_workspace = _remote(Server.sync_workspace)
    has_workspace = _remote(Server.has_workspace)
    fetch = _remote(Server.fetch)
    code = _remote(Server.code)
    tail = _remote(Server.tail)
    shell = _remote(Server.shell)
    has_outputs = _remote(Server.has_outputs)
    stage = _remote(Server.stage)
    take_blobs = _remote(Server.take_blobs)
    stamps_at_end = _remote(Server.stamps_at_end)


def ahead(request: Callable[[AgentClient], object]) -> Message:
    """The request that this function makes, as a message for a call's `then`."""
    return cast(Message, request(AgentClient(lambda do, **arguments: {"do": do, **arguments})))
