"""A Nomad server with ACLs, and its clients, each on a machine of its own."""

import json
import subprocess
import time
import urllib.error
import urllib.request
from pathlib import Path

import network
from harness import PATIENCE, ROOT, wait_until
from network import WORK

NOMAD = WORK / "nomad"
DEPLOY = ROOT / "tools/deploy"

agents = {}


def poll(condition):
    """Gently, since the cluster needs the CPU."""
    def check():
        for machine, agent in agents.items():
            assert agent.poll() is None or not machine.has_power, f"Nomad ended on {machine.name}"
        return condition() or time.sleep(0.3)

    return wait_until(check)


def start_agent(machine, settings, *files):
    network.assert_closed(machine.enter)
    own = machine.folder / "agent.json"
    own.write_text(json.dumps({"data_dir": str(machine.folder / "data"),
                               "bind_addr": machine.address, **settings}))
    configs = [f"-config={file}" for file in (Path(__file__).with_name("agent.hcl"), *files, own)]
    with (WORK / f"{machine.name}.log").open("w") as log:
        agents[machine] = subprocess.Popen([*machine.enter, NOMAD, "agent", *configs],
                                           stdout=log, stderr=log)


class Nomad:
    def __init__(self, machine):
        self.machine = machine
        self.url = f"http://{machine.address}:4646"
        self.token = ""
        start_agent(machine, {"server": {"enabled": True, "bootstrap_expect": 1,
                                         "heartbeat_grace": "20s"}})
        poll(lambda: network.listens(machine.address, 4646))
        poll(self.has_leader)
        self.token = self.api("acl/bootstrap", {})["SecretID"]

    def has_leader(self):
        try:
            return self.api("status/leader")
        except urllib.error.HTTPError:
            return False

    def add_client(self, machine):
        start_agent(machine, {"client": {
            "servers": [self.machine.address], "network_interface": "eth0",
            "alloc_dir": str(machine.folder / "alloc"),
            "cpu_total_compute": 20000, "memory_total_mb": 16384}}, DEPLOY / "client.hcl")

    def api(self, path, body=None):
        data = None if body is None else json.dumps(body).encode()
        headers = {"X-Nomad-Token": self.token}
        request = urllib.request.Request(f"{self.url}/v1/{path}", data, headers)
        with urllib.request.urlopen(request, timeout=PATIENCE) as answer:
            return json.load(answer)

    def __call__(self, *args, check=True, token=None, **options):
        """`nomad ARGS`, from the jobs' folder."""
        env = {"NOMAD_ADDR": self.url, "NOMAD_TOKEN": token or self.token,
               "CHECKPOINT_DISABLE": "1"}
        done = subprocess.run([NOMAD, *map(str, args)], env=env, cwd=DEPLOY, capture_output=True,
                              text=True, timeout=PATIENCE, **options)
        assert not check or done.returncode == 0, done.stdout + done.stderr
        return done

    def put_variable(self, job, items):
        folder = WORK / job
        folder.mkdir(exist_ok=True)
        for name, text in items.items():
            (folder / name).write_text(text)
        self("var", "put", "-force", f"nomad/jobs/{job}",
             *(f"{name}=@{folder / name}" for name in items))

    def run_job(self, name, check=True, **variables):
        words = [f"-var={key}={value if isinstance(value, str) else json.dumps(value)}"
                 for key, value in variables.items()]
        return self("job", "run", "-detach", *words, f"{name}.nomad.hcl", check=check)

    def assert_unharmed(self, job):
        for allocation in self.allocations(job):
            for task in (allocation["TaskStates"] or {}).values():
                events = [event["DisplayMessage"] for event in task["Events"]]
                assert not task["Failed"] and not task["Restarts"], (job, events)

    def allocations(self, job):
        return self.api(f"job/{job}/allocations")
