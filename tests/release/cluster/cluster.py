"""The jobs of tools/deploy on two clients, set up as docs/cluster.md says, with a registry."""

import json
import ssl
import subprocess

import network
import oci
from harness import Mayfly
from network import HUB, WORK, Machine
from nomad import NOMAD, Nomad, poll
from oci import tool
from policies import tool as sh_tool
from server import Server

DOMAIN = "sandboxes.test"
PORT = 8443
USER = "nobody"
STATE = WORK / "state"
MAYFLY = WORK / "build/mayfly"
REGISTRY = f"{HUB}:5000"
LOGIN = "puller:registry-password"
SETTINGS = {"mayfly": str(MAYFLY), "user": USER, "state": str(STATE), "secret_files": ["audit.key"],
            "environment": {"SSL_CERT_FILE": str(WORK / "registry.crt"), "MAYFLY_ENGINE": "qemu"}}


class Endpoint(Server):
    """A server that is running already."""

    def __init__(self, address, certificate, key):
        self.address, self.key, self.checks = address, key, False
        self.url = f"https://{address}"
        self.tls = ssl.create_default_context(cafile=certificate)


def start_registry():
    """One that needs TLS and a password."""
    network.make_certificate(WORK, "registry", f"IP:{HUB}")
    (WORK / "passwords").write_bytes(tool("htpasswd", "-nbB", *LOGIN.split(":")))
    (WORK / "registry.yml").write_text(json.dumps({
        "version": "0.1", "storage": {"filesystem": {"rootdirectory": str(WORK / "registry")}},
        "auth": {"htpasswd": {"realm": "test", "path": str(WORK / "passwords")}},
        "http": {"addr": REGISTRY, "tls": {"certificate": str(WORK / "registry.crt"),
                                           "key": str(WORK / "registry.key")}}}))
    with (WORK / "registry.out").open("w") as log:
        server = subprocess.Popen(["docker-registry", "serve", WORK / "registry.yml"],
                                  stdout=log, stderr=log)
    poll(lambda: network.listens(HUB, 5000))
    return server


def push_image(name):
    """A small image whose /name holds its name. Returns how to pull it by digest."""
    layout = oci.Layout(WORK / f"{name}.oci")
    manifest = layout.image([oci.tar(*oci.busybox("cat", "sleep"), oci.file("name", name))])
    tool("skopeo", "--insecure-policy", "copy", "--dest-tls-verify=false", f"--dest-creds={LOGIN}",
         f"oci:{layout.tag(manifest)}", f"docker://{REGISTRY}/{name}")
    return f"{REGISTRY}/{name}@{manifest['digest']}"


class Cluster:
    def __init__(self):
        network.make_bridge()
        self.registry = start_registry()
        self.served_image, self.batch_image = push_image("served"), push_image("batch")
        self.machines = [Machine("server", 2), Machine("one", 11), Machine("two", 12)]
        self.clients = self.machines[1:]
        self.nomad = Nomad(self.machines[0])
        STATE.mkdir()
        for client in self.clients:
            self.prepare(client)
            self.nomad.add_client(client)
        nodes = poll(lambda: len(found := [node for node in self.nomad.api("nodes")
                                           if node["Status"] == "ready"]) == 2 and found)
        for client in self.clients:
            client.node = next(node["ID"][:8] for node in nodes if node["Name"] == client.name)
        self.nodes = sorted(client.node for client in self.clients)

        self.mayfly = Mayfly(WORK / "operator", WORK)
        self.key = self.create_key("agent")
        self.approver = self.create_key("boss", "--approves", "agent")
        self.put_variables()
        self.run_jobs()
        self.proxies = [Endpoint(f"{client.address}:{PORT}", WORK / "proxy.crt", self.key)
                        for client in self.clients]
        self.proxy = self.proxies[0]
        self.await_nodes()

    def await_nodes(self):
        for client in self.clients:
            poll(lambda: self.is_up(client))
        for proxy in self.proxies:
            poll(lambda: proxy.get("/nodes").json["nodes"] == self.nodes)

    def close(self):
        for machine in self.machines:
            machine.pull_the_plug()
        self.registry.kill()

    def is_up(self, client):
        for job in "mayfly-proxy", "mayfly-serve":
            self.nomad.assert_unharmed(job)
        return network.listens(client.address, PORT) and network.listens(client.address, 8480)

    def prepare(self, client):
        """A state folder with the registry's password, and keepalives quicker than the manual's."""
        client.state = client.folder / "state"
        client.state.mkdir(0o700)
        user, password = LOGIN.split(":")
        tool("skopeo", "login", "--tls-verify=false", "-u", user, "-p", password, "--authfile",
             client.state / ".docker/config.json", REGISTRY)
        tool("chown", "-R", USER, client.state)
        client.run("mount", "--bind", client.state, STATE)
        for setting in "time=2", "intvl=2", "probes=3":
            client.run("sysctl", f"net.ipv4.tcp_keepalive_{setting}")

    def create_key(self, name, *options):
        done = self.mayfly("key", "create", name, "--keys", "keys.json", *options)
        assert done.returncode == 0, done.stderr
        return done.stdout.strip()

    def put_variables(self):
        policy = {
            "version": 1, "engines": ["qemu"], "commands": ["sh"], "limits": {"timeout": "20m"},
            "images": ["default", self.served_image, self.batch_image],
            "audit": {"key_file": "audit.key"},
            "tools": {"echo": sh_tool("cat"), "pay": sh_tool("echo 1", approval=True),
                      "once": sh_tool("echo 1", max_calls=1)}}
        shared = {"audit.key": "5a" * 32}
        node = network.make_certificate(WORK, "node", "DNS:mayfly-node")
        proxy = network.make_certificate(WORK, "proxy", f"DNS:*.{DOMAIN}",
                                         *(f"IP:{client.address}" for client in self.clients))
        # The server refuses to start unless this secret has reached it.
        hooks = [{"host": "hooks.test", "secret_from_env": "HOOK_SECRET"}]
        self.served = {"policy.json": json.dumps({**policy, "sessions": {}, "webhooks": hooks}),
                       "HOOK_SECRET": "whsec_ab+/Yw==", "QUOTED": "a 'b' \"c\" $d", **node,
                       **shared}
        self.put_keys()
        self.nomad.put_variable("mayfly-task", {"policy.json": json.dumps({**policy, "pull": True}),
                                                **shared})
        self.nomad.put_variable("mayfly-proxy", {**proxy, "node.crt": node["node.crt"]})

    def put_keys(self):
        self.nomad.put_variable("mayfly-serve",
                                {**self.served, "keys.json": (WORK / "keys.json").read_text()})

    def run_jobs(self):
        self.nomad.run_job("proxy")
        self.nomad("acl", "policy", "apply", "-namespace=default", "-job=mayfly-task",
                   "mayfly-task", "task.policy.hcl")
        self.nomad.run_job("task", nomad=str(NOMAD), **SETTINGS)
        self.run_serve()

    def run_serve(self, *options):
        usual = ["--expose-emulation", "--pool", "0", "--sandbox-domain", f"{DOMAIN}:{PORT}"]
        self.nomad.run_job("serve", images=[self.served_image],
                           secret_variables=["HOOK_SECRET", "QUOTED"],
                           options=[*usual, *options], **SETTINGS)

    def audited(self, client, event):
        log = client.state / "audit.jsonl"
        records = map(json.loads, log.read_bytes().split(b"\n")[:-1] if log.exists() else [])
        return [record for record in records if record["event"] == event]
