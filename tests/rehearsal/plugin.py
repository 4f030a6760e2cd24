"""A stand-in for `pulumi-resource-aws`, which cannot be downloaded everywhere. It talks only to loopback.

Loading the SDKs takes longer than most of Pulumi's runs need the plugin for. So they are loaded once, and
bin/pulumi-resource-aws has this process fork a plugin, which takes its AWS settings and ends with it.
"""

import functools
import gc
import importlib.metadata
import json
import os
import select
import socketserver
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

import botocore.session
import grpc
from botocore.config import Config
from botocore.exceptions import ClientError
from botocore.loaders import create_loader
from google.protobuf import empty_pb2, json_format, struct_pb2
from pulumi.runtime.proto import plugin_pb2, provider_pb2, provider_pb2_grpc

from tests.rehearsal.resources import KINDS

MODELS = create_loader()


def new_session():
    session = botocore.session.get_session()
    session.register_component("data_loader", MODELS)
    return session


def plain(struct):
    return json_format.MessageToDict(struct)


def wire(properties):
    return json_format.ParseDict(properties, struct_pb2.Struct())


def reported(method):
    @functools.wraps(method)
    def call(self, request, context):
        try:
            kind = KINDS[request.urn.split("::")[2].rpartition("$")[2].rpartition(":")[2]]
            return method(self, kind(self.client, self.region), request)
        except ClientError as error:
            context.abort(grpc.StatusCode.UNKNOWN, str(error))

    return call


class Provider(provider_pb2_grpc.ResourceProviderServicer):
    def __init__(self, endpoint):
        self.endpoint, self.session = endpoint, new_session()
        self.region, self.clients, self.lock = None, {}, threading.Lock()

    def client(self, service):
        with self.lock:
            if service not in self.clients:
                options = {"endpoint_url": self.endpoint, "config": Config(retries={"total_max_attempts": 1})}
                self.clients[service] = self.session.create_client(service, self.region, **options)
                self.clients[service].meta.events.register("needs-retry", _pause_if_throttled)
            return self.clients[service]

    def GetPluginInfo(self, request, context):
        return plugin_pb2.PluginInfo(version=importlib.metadata.version("pulumi-aws"))

    def Cancel(self, request, context):
        return empty_pb2.Empty()

    def Configure(self, request, context):
        self.region = (settings := plain(request.args)).get("region", "us-east-1")
        if allowed := settings.get("allowedAccountIds"):
            account = self.client("sts").get_caller_identity()["Account"]
            if account not in (json.loads(allowed) if isinstance(allowed, str) else allowed):
                context.abort(grpc.StatusCode.UNKNOWN, f"AWS account ID not allowed: {account}")
        return provider_pb2.ConfigureResponse()

    def Check(self, request, context):
        return provider_pb2.CheckResponse(inputs=request.news)

    CheckConfig = Check

    @reported
    def Diff(self, kind, request):
        """Against the refreshed state, as the real provider does; so drift that is not ignored shows."""
        state, wanted = plain(request.olds), plain(request.news)
        keys = (plain(request.old_inputs).keys() | wanted.keys()) - set(request.ignoreChanges)
        changed = sorted(key for key in keys if state.get(key) != wanted.get(key))
        answer = provider_pb2.DiffResponse
        return answer(
            changes=answer.DIFF_SOME if changed else answer.DIFF_NONE,
            diffs=changed,
            replaces=[key for key in changed if key not in kind.in_place],
            stables=kind.stable,
        )

    @reported
    def Create(self, kind, request):
        wanted = plain(request.properties)
        identifier = kind.create(wanted)
        return provider_pb2.CreateResponse(id=identifier, properties=wire(wanted | kind.read(identifier, wanted)))

    @reported
    def Read(self, kind, request):
        state = plain(request.properties)
        if (found := _if_there(kind, request.id, state)) is None:
            return provider_pb2.ReadResponse()
        return provider_pb2.ReadResponse(id=request.id, properties=wire(state | found), inputs=request.inputs)

    @reported
    def Update(self, kind, request):
        wanted = plain(request.news)
        kind.update(request.id, plain(request.olds), wanted)
        return provider_pb2.UpdateResponse(properties=wire(wanted | kind.read(request.id, wanted)))

    @reported
    def Delete(self, kind, request):
        state = plain(request.properties)
        if kind.deletes_unseen or _if_there(kind, request.id, state) is not None:
            kind.delete(request.id, state)
        return empty_pb2.Empty()


def _pause_if_throttled(response, **_):
    code = response and response[1].get("Error", {}).get("Code")
    # The answer to a HEAD request has no body, and so only its status for a code.
    return 0.01 if code in ("RequestLimitExceeded", "SlowDown", "Throttling", "503") else None


def _if_there(kind, identifier, state):
    try:
        return kind.read(identifier, state)
    except ClientError as error:
        if any(word in error.response["Error"]["Code"] for word in ("NotFound", "NoSuch", "Unknown", "404")):
            return None
        raise


class Plugin(socketserver.StreamRequestHandler):
    def handle(self):
        os.environ.clear()
        os.environ["no_proxy"] = "127.0.0.1"
        os.environb.update(line[:-1].split(b"=", 1) for line in iter(self.rfile.readline, b"\n"))
        if urlsplit(endpoint := os.environ.get("AWS_ENDPOINT_URL", "")).hostname != "127.0.0.1":
            self.wfile.write(b"This stand-in works only with an AWS_ENDPOINT_URL on 127.0.0.1.\n")
            return
        server = grpc.server(ThreadPoolExecutor(8))
        provider_pb2_grpc.add_ResourceProviderServicer_to_server(Provider(endpoint), server)
        port = server.add_insecure_port("127.0.0.1:0")
        server.start()
        self.wfile.write(b"%d\n" % port)
        self.rfile.read()
        os._exit(0)


if __name__ == "__main__":
    gc.disable()  # A plugin lives for seconds, and the service models are large.
    with socketserver.ForkingTCPServer(("127.0.0.1", 0), Plugin) as plugins:
        print(plugins.server_address[1], flush=True)
        for name in {"sts", *(kind.service for kind in KINDS.values())}:
            new_session().create_client(name, "us-east-1", aws_access_key_id="none", aws_secret_access_key="none")
        while sys.stdin not in select.select([sys.stdin, plugins], [], [])[0]:
            plugins.handle_request()
            plugins.collect_children()
        os._exit(0)
