"""An instance of the pretend AWS, brought to life in QEMU with the real user data."""

import json
import socket
import subprocess
import time
from dataclasses import replace
from datetime import UTC, datetime
from urllib.parse import urlsplit

from gpuherd.agent.protocol import store_keys
from gpuherd.agent.store import file_set, objects
from gpuherd.core.backends.aws.backend import AwsBackend
from gpuherd.core.backends.aws.host_keys import verified_host_key
from gpuherd.core.backends.interface import LiveNode
from gpuherd.core.inventory import Inventory
from gpuherd.core.ssh.link import ssh_command
from gpuherd.core.ssh.route import pinned_route
from gpuherd.infra.aws.user_data import user_data
from gpuherd.provision.cluster.nodes import Nodes
from gpuherd.provision.cluster.stack import Stack
from gpuherd.provision.jobs.submit import submit
from gpuherd.provision.workload.definition import load
from tests.hosts import free_port
from tests.infra.aws.virtual_image import MOCKS
from tests.rig import until

PATIENCE = 600


class Forwarded(AwsBackend):
    """Finds the node at QEMU's port on loopback, and never at an address that moto made up."""

    def __init__(self, inventory, port):
        super().__init__(inventory)
        self.node = replace(inventory.nodes[0], host="127.0.0.1", port=port, private_address="127.0.0.1")
        self.launched = datetime.now(UTC)

    def live_nodes(self):
        return [LiveNode(self.node, "running")]

    def route(self, node, progress):
        host_key = verified_host_key(self.account, self.inventory, self.node, self.launched, progress)
        return pinned_route(self.node, self.node.id, host_key)


class VirtualNode:
    def __init__(self, project, cloud, image):
        self.project, self.cloud, self.image, self.qemu = project, cloud, image, None
        self.inventory = Inventory.from_output(project.inventory())
        self.store, node = AwsBackend(self.inventory).store(), self.inventory.nodes[0]
        self.id, self.folder = node.id, project.root / "guest"
        self.console = self.folder / "console.txt"
        cloud.arrange(metadata={"instance-id": node.id})
        settings = json.loads(self.store.get(store_keys.SETTINGS))
        self.store.put(store_keys.SETTINGS, json.dumps(settings | {"gpus": 0}).encode())  # No driver to wait for.
        (seed := self.folder / "seed").mkdir(parents=True)
        (seed / "meta-data").write_text(f"instance-id: {node.id}\n")
        (seed / "user-data").write_text(user_data(self.inventory.store, self.inventory.region, node.user, node.name))
        subprocess.run(["cp", "--sparse=always", image / "disk", self.folder], check=True)

    def boot(self):
        """Returns once the node has admitted our key and its guard has opened the ledger."""
        before, self.monitor = self.ledger().get("boot"), free_port()
        self.backend = Forwarded(self.inventory, free_port())
        ways = (
            f"hostfwd=tcp:127.0.0.1:{self.backend.node.port}-:22,"
            f"guestfwd=tcp:{MOCKS}:80-cmd:nc -N 127.0.0.1 {urlsplit(self.cloud.url).port}"
        )
        options = [
            ("-accel", "tcg"),
            ("-m", "1G"),
            ("-display", "none"),
            ("-kernel", self.image / "vmlinuz"),
            ("-initrd", self.image / "initrd.img"),
            # The image has none of AppArmor's tools, which Docker would ask for.
            ("-append", "root=/dev/vda rw apparmor=0 console=ttyS0 quiet systemd.journald.forward_to_console=1"),
            ("-drive", "file=disk,format=raw,if=virtio"),
            ("-drive", "driver=vvfat,dir=seed,label=cidata,read-only=on,if=virtio"),
            ("-device", "virtio-rng-pci"),
            ("-nic", f"user,model=virtio-net-pci,restrict=on,ipv6=off,{ways}"),
            ("-chardev", f"file,id=console,path={self.console.name},append=on"),
            ("-serial", "chardev:console"),
            ("-qmp", f"tcp:127.0.0.1:{self.monitor},server=on,wait=off"),
        ]
        command = ["qemu-system-x86_64", "-nodefaults", *(word for option in options for word in option)]
        self.qemu = subprocess.Popen(command, cwd=self.folder, stdin=subprocess.DEVNULL)
        self.wait_for(lambda: self.ledger().get("boot") not in (before, ""))
        self.route = self.backend.route(self.backend.node, print)

    def wait_for(self, condition):
        def holds():
            assert self.qemu.poll() is None, "the guest is off"
            return condition()

        return until(lambda: holds() or time.sleep(1), PATIENCE)  # The guest needs the cores more.

    def ssh(self, script):
        """Runs in the guest, and returns what it printed."""
        command = [*ssh_command(self.route, ConnectTimeout="120", ServerAliveInterval="30"), script]
        return subprocess.check_output(command, stdin=subprocess.DEVNULL, text=True).strip()

    def detach(self, workload):
        """As `fab deploy --detach` does it. Returns the job's id."""
        with Nodes(Stack(), self.inventory) as cluster:
            cluster.backend = self.backend
            return submit(cluster, load(str(workload)))["id"]

    def press_power_button(self):
        with socket.create_connection(("127.0.0.1", self.monitor)) as line, line.makefile("rw") as monitor:
            for command in ("qmp_capabilities", "system_powerdown"):
                print(json.dumps({"execute": command}), file=monitor, flush=True)
                assert "return" in next(said for said in map(json.loads, monitor) if said.keys() & {"return", "error"})

    def wait_until_off(self):
        assert self.qemu.wait(PATIENCE) == 0

    def ledger(self):
        return objects.read(self.store, store_keys.ledger(self.id))

    def record(self, job):
        return objects.read(self.store, store_keys.record(job, "node0"))

    def mirrored(self, job):
        """Path -> content, from the store."""
        prefix = store_keys.file_set(job, "node0")
        return {
            path: b"".join(self.store.get(file_set.part_key(prefix, digest)) for digest, _ in entry["parts"])
            for path, entry in file_set.contents(self.store, prefix).items()
        }

    def close(self):
        if self.qemu:
            self.qemu.kill()
            self.qemu.wait()
            print(self.console.read_text(errors="replace"))  # Shown if the test has failed.
        (self.folder / "disk").unlink()
