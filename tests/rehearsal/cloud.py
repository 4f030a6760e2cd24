"""Starts the pretend AWS and steers it. See `world.SETTINGS` for what can be arranged."""

import json
import os
import subprocess
import sys
import time
import urllib.request
from pathlib import Path

HERE = Path(__file__).resolve().parent
USER_KEY = "rehearsal"
ACCOUNT_ID = "123456789012"


def _start(module, *flags):
    """A server that prints its port, and ends when its input closes, however this process ends."""
    command = [sys.executable, "-m", f"tests.rehearsal.{module}", *flags]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    return subprocess.Popen(command, cwd=HERE.parents[1], start_new_session=True, **pipes)


class Cloud:
    def __init__(self, enforcing=False):
        """If it is `enforcing`, each call is held to the published policy, or to its role's."""
        self._servers = _start("server", *["--enforce"] * enforcing), _start("plugin")
        port, self._plugins_port = (int(server.stdout.readline()) for server in self._servers)
        self.url, self._clients = f"http://127.0.0.1:{port}", {}

    def close(self):
        for server in self._servers:
            server.stdout.close()
            server.stdin.close()
            server.wait()

    def environment(self, base):
        """`base` with every way to the real AWS replaced.

        With GPUHERD_REAL_PLUGIN=1, Pulumi uses its installed AWS plugin instead of the stand-in.
        """
        kept = ("AWS_REGION", "AWS_DEFAULT_REGION")
        env = {name: value for name, value in base.items() if name in kept or not name.startswith("AWS_")}
        if not env.get("GPUHERD_REAL_PLUGIN"):
            env["PATH"] = f"{HERE / 'bin'}{os.pathsep}{env['PATH']}"
            env["PULUMI_IGNORE_AMBIENT_PLUGINS"] = "false"
        direct = ",".join(filter(None, ["127.0.0.1", env.get("no_proxy") or env.get("NO_PROXY")]))
        return env | {
            "AWS_ENDPOINT_URL": self.url,
            "AWS_ACCESS_KEY_ID": USER_KEY,
            "AWS_SECRET_ACCESS_KEY": "rehearsal",
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_EC2_METADATA_SERVICE_ENDPOINT": self.metadata_url("i-0"),
            "GPUHERD_ADDRESS_URL": f"{self.url}/_rehearsal/address",
            "GPUHERD_REHEARSAL_PLUGINS": str(self._plugins_port),
            "PULUMI_DISABLE_AUTOMATIC_PLUGIN_ACQUISITION": "true",
            "PULUMI_SKIP_UPDATE_CHECK": "true",
            "no_proxy": direct,
            "NO_PROXY": direct,
        }

    def metadata_url(self, instance_id):
        return f"{self.url}/_rehearsal/imds/{instance_id}"

    def _ask(self, path, payload=None):
        request = urllib.request.Request(f"{self.url}/_rehearsal/{path}", json.dumps(payload).encode())
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as reply:
            return json.load(reply)

    def arrange(self, **settings):
        self._ask("settings", settings)

    def be_strict(self, seed):
        """Turn on all that makes AWS slow or unsteady. Forgetting and expiry need only `advance`."""
        faults = {"stale": 0.2, "throttled": 0.03, "conflicts": 0.3}
        self.arrange(
            seed=seed,
            shutdown_seconds=300,
            boot_seconds=100,
            replace_seconds=120,
            look_seconds=150,
            paged=True,
            **faults,
        )

    def advance(self, seconds):
        """Let time pass for instances, spot requests, schedules, sessions and signed addresses."""
        self._ask("advance", seconds)

    def reclaim(self, instance_id, region="us-east-1"):
        """Take a spot instance back."""
        self._ask("reclaim", {"instance": instance_id, "region": region})

    def notice(self, instance_id, seconds=120):
        """Tell a spot instance that it is going to be taken back. It is `reclaim` that does so."""
        when = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(time.time() + seconds))
        self._ask("notice", {"instance": instance_id, "notice": json.dumps({"action": "terminate", "time": when})})

    def power_off(self, instance_id, region="us-east-1"):
        """Have an instance shut itself down."""
        self._ask("power_off", {"instance": instance_id, "region": region})

    def refusals(self):
        """What the policies have refused since the last call of this."""
        return self._ask("refusals")

    def reset(self):
        self._ask("reset")

    def calls(self, key=USER_KEY):
        """The IAM actions of all requests signed with `key`, in order."""
        return [action for signer, action in self._ask("calls") if signer == key]

    def client(self, service, region="us-east-1", key="inspector"):
        """For looking and arranging. With the default key, its calls are never denied."""
        import boto3

        if (service, region, key) not in self._clients:
            keys = {"aws_access_key_id": key, "aws_secret_access_key": "inspector"}
            self._clients[service, region, key] = boto3.client(service, region, endpoint_url=self.url, **keys)
        return self._clients[service, region, key]
