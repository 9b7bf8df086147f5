"""The test's own network: a bridge in the namespace that `run` made, and machines on it."""

import json
import os
import socket
import subprocess
from pathlib import Path

from harness import is_running, wait_until
from oci import tool

WORK = Path(os.environ.get("MAYFLY_CLUSTER", "/nonexistent"))
# Reserved for documentation, by RFC 5737.
SUBNET = "192.0.2"
HUB = f"{SUBNET}.1"


def assert_closed(enter=()):
    """Fails unless this is `run`'s network, or a machine on it, and no route leads further."""
    assert WORK.is_dir() and b"--inside" in Path("/proc/1/cmdline").read_bytes(), \
        "start these tests with tests/release/cluster/run"
    for family in "-4", "-6":
        for route in json.loads(tool(*enter, "ip", "-json", family, "route")):
            assert route["dst"] in (f"{SUBNET}.0/24", "fe80::/64") and "gateway" not in route, route


def make_bridge():
    tool("ip", "link", "add", "hub", "type", "bridge")
    tool("ip", "address", "add", f"{HUB}/24", "dev", "hub")
    tool("ip", "link", "set", "hub", "up")


def listens(address, port):
    with socket.socket() as probe:
        probe.settimeout(5)
        return probe.connect_ex((address, port)) == 0


def make_certificate(folder, name, *alternatives):
    """Writes NAME.crt, signed by itself, and NAME.key. Returns their texts by those names."""
    files = {suffix: folder / f"{name}.{suffix}" for suffix in ("crt", "key")}
    tool("openssl", "req", "-x509", "-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256",
         "-nodes", "-subj", f"/CN={name}", "-addext", "subjectAltName=" + ",".join(alternatives),
         "-out", files["crt"], "-keyout", files["key"])
    return {path.name: path.read_text() for path in files.values()}


class Machine:
    """Namespaces that stand for a host, with one link to the bridge."""

    def __init__(self, name, number):
        self.name = name
        self.has_power = True
        self.address = f"{SUBNET}.{number}"
        self.folder = WORK / name
        self.folder.mkdir()
        # The shell is its init, and reaps what is orphaned.
        self.holder = subprocess.Popen(
            ["unshare", "--net", "--mount", "--uts", "--ipc", "--pid", "--fork", "--kill-child",
             "--mount-proc", "sh", "-c", "mount -t sysfs sys /sys && echo && sleep infinity; exit"],
            stdout=subprocess.PIPE)
        assert self.holder.stdout.readline()
        self.init = int(tool("pgrep", "--parent", self.holder.pid))
        self.enter = ["nsenter", f"--target={self.init}",
                      "--net", "--mount", "--uts", "--ipc", "--pid"]
        tool("ip", "link", "add", name, "type", "veth", "peer", "eth0", "netns", self.init)
        tool("ip", "link", "set", name, "master", "hub", "up")
        self.run("hostname", name)
        self.run("ip", "address", "add", f"{self.address}/24", "dev", "eth0")
        for link in "lo", "eth0":
            self.run("ip", "link", "set", link, "up")

    def run(self, *command):
        return tool(*self.enter, *command)

    def pull_the_plug(self):
        """The link goes first, so that its peers hear nothing, as after a real power cut."""
        if self.has_power:
            self.has_power = False
            tool("ip", "link", "set", self.name, "down")
            self.holder.kill()
            self.holder.wait()
            wait_until(lambda: not is_running(self.init))
