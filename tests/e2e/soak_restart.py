"""A server is killed at random moments, and started again, while clients keep it busy.

`make soak` runs the test in this file, and SOAK_SEED chooses the clients' work and the moments.
test_serve_restart.py runs a short one. Sandboxes are those of tests/vmless. Every command appends
a token of its own to a file of the host, which shows how often it ran, whatever mayfly says.
"""

import base64
import collections
import contextlib
import ctypes
import http.client
import itertools
import json
import os
import random
import signal
import struct
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import upstreams
from e2b_api import Box, read_message
from harness import PATIENCE, descendants, is_running, wait_until
from policies import tool
from server import Server

SANDBOX_CLIENTS = 3
RUN_CLIENTS = 8
# Room for the clients' sandboxes and a few runs, so that the others queue.
FLAGS = "--pool", 1, "--max-memory", "768M", "--keys", "keys.json"
SIGNING = {"SIGNING": "whsec_" + base64.b64encode(bytes(range(24))).decode()}
CUT_OFF = OSError, http.client.HTTPException, struct.error
PR_SET_CHILD_SUBREAPER = 36


def script(token, chance):
    return f"echo {token} >>/shared/ran; sleep {chance.choice([0, 0, 0.05, 0.3])}; echo {token}"


class Receiver(upstreams.Web):
    def on_hook(self):
        """Refuses some first attempts, so that kills find webhooks that await their retry."""
        whole = len(self.body) == int(self.headers["Content-Length"])
        run = self.headers["webhook-id"]
        self.server.attempts[run] += 1
        if accepted := whole and (self.server.attempts[run] > 1 or run[-1] > "5"):
            self.server.delivered[run].append(json.loads(self.body)["data"])
        self.reply(b"", 200 if accepted else 500)


class Clients:
    def __init__(self, server, approver, receiver):
        self.server, self.approver, self.receiver = server, approver, receiver
        self.done = threading.Event()
        self.seen = []  # a word for each thing that happened
        self.may_run = {}  # by token: how many times its command may have run
        self.answered = []  # each request that has a result: its target, body, token and result
        self.hooked = {}  # by id: the results of the runs that have a webhook

    def persist(self, call):
        """Repeats a request, as a client should, until a server has answered it."""
        deadline = time.monotonic() + PATIENCE
        while time.monotonic() < deadline:
            with contextlib.suppress(*CUT_OFF):
                if (reply := call()).status not in (429, 503):
                    return reply
            self.seen.append("retries")
            time.sleep(0.03)
        raise AssertionError("no server answered")

    def submit(self, target, body, token):
        headers = {"Idempotency-Key": token}
        return self.persist(lambda: self.server.post(target, body, headers=headers))

    def await_result(self, reply):
        while reply.status == 202:
            reply = self.persist(lambda: self.server.get(f"/v1/runs/{reply.json['id']}?wait=1s"))
        assert "id" in reply.json, reply.body
        return reply.json

    def complete(self, *request, reply=None):
        result = self.await_result(reply or self.submit(*request))
        self.answered.append((*request, result))
        return result

    def judge(self, kind, token, result):
        if result["ok"]:
            assert result["stdout"] == token + "\n", result
        else:
            assert result["error"]["code"] == "interrupted", result
        self.may_run[token] = {1} if result["ok"] else {0, 1}
        self.seen.append(kind if result["ok"] else "interrupted")

    def run(self, token, chance):
        kind = chance.choice(["waited for", "asynchronous", "with a webhook"])
        body = {"command": ["sh", "-c", script(token, chance)], "async": kind != "waited for"}
        if kind == "with a webhook":
            body["webhook"] = f"http://hooks.test:{self.receiver.port}/hook"
        result = self.complete("/v1/run", body, token)
        self.judge(kind, token, result)
        if kind == "with a webhook":
            self.hooked[result["id"]] = result

    def call_with_approval(self, token, chance):
        request = "/v1/tools/pay", {"input": token}, token
        waiting = self.submit(*request)
        assert (waiting.status, waiting.json["state"]) == (202, "awaiting_approval"), waiting.body
        time.sleep(chance.random())
        verdict = chance.choice(["allow", "allow", "deny"])
        answer = f"/v1/approvals/{waiting.json['id']}/{verdict}"
        # 404 if an earlier attempt took effect, but its server did not live to say so. If the
        # approval was lost instead, the call never ends, and nor does this.
        answered = self.persist(lambda: self.server.post(answer, key=self.approver))
        assert answered.status in (204, 404), answered.body
        result = self.complete(*request, reply=waiting)
        if verdict == "allow":
            return self.judge("approved", token, result)
        assert result["error"]["code"] == "approval_denied", result
        self.may_run[token] = {0}
        return self.seen.append("denied")

    def keep_running(self, tokens, chance):
        while not self.done.is_set():
            (self.call_with_approval if chance.random() < 0.1 else self.run)(next(tokens), chance)

    def start_command(self, box, tokens, text):
        """The pid of a command that waits. E2B's API has no idempotency key for commands, so each
        attempt has its own token."""
        for token in tokens:
            self.may_run[token] = {0, 1}
            with contextlib.suppress(*CUT_OFF), box.start(
                    f"echo {token} >>/shared/ran; {text}") as stream:
                pid = read_message(stream)["event"]["start"]["pid"]
                assert "data" in read_message(stream)["event"]
                self.may_run[token] = {1}
                return pid
            time.sleep(0.03)

    def use_sandbox(self, tokens, chance):
        """Returns the sandbox, still running, if the soak ends first."""
        name = next(tokens)
        created = self.submit("/v2/sandboxes", {"timeout": 3600, "envVars": {"NAME": name}}, name)
        box = Box(self.server, about=created.json)
        pid = self.start_command(box, tokens, "echo begun; exec sleep 3600")
        for token in itertools.islice(tokens, chance.randrange(30)):
            check = f"grep -qa NAME={name} /proc/{pid}/environ && [ $NAME = {name} ] || exit; "
            body = {"command": ["sh", "-c", check + script(token, chance)]}
            self.judge("in a sandbox", token,
                       self.complete(f"/v1/sandboxes/{box.id}/exec", body, token))
            assert self.persist(lambda: self.server.get(box.path)).json == box.about
            if self.done.is_set():
                return box
        assert self.persist(lambda: self.server.request("DELETE", box.path)).status in (204, 404)
        assert [each["reason"] for each in box.audited("close")] == ["killed"]
        return self.seen.append("sandboxes")

    def keep_using_sandboxes(self, tokens, chance):
        while not (box := self.use_sandbox(tokens, chance)):
            continue
        return box


@contextlib.contextmanager
def adopting_orphans():
    """The processes that a killed server leaves stay descendants of this one, to be counted."""
    before = set(descendants(os.getpid()))
    assert ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0) == 0
    try:
        yield lambda: [pid for pid in set(descendants(os.getpid())) - before if is_running(pid)]
    finally:
        ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 0, 0, 0, 0)
        for pid in set(descendants(os.getpid())) - before:
            with contextlib.suppress(ChildProcessError):
                os.waitpid(pid, os.WNOHANG)


def disturb(clients, kills, seed):
    """Runs the clients through `kills` restarts. Returns the sandboxes that they left running."""
    def begin(work, number):
        tokens = (f"t{number}-{count}" for count in itertools.count())
        return threads.submit(work, tokens, random.Random(f"{seed}-{number}"))

    chance = random.Random(seed)
    works = [clients.keep_using_sandboxes] * SANDBOX_CLIENTS + [clients.keep_running] * RUN_CLIENTS
    with ThreadPoolExecutor(len(works)) as threads:
        working = [begin(work, number) for number, work in enumerate(works)]
        try:
            for _ in range(kills):
                time.sleep(chance.uniform(0, 1.5))
                if any(each.done() for each in working):
                    break
                if clients.server.metric("mayfly_vms_queued"):
                    clients.seen.append("kills with runs in the queue")
                time.sleep(chance.uniform(0, 0.02))
                number = signal.SIGTERM if chance.random() < 0.2 else signal.SIGKILL
                clients.server.restart(number)
                clients.seen.append(number.name)
        finally:
            clients.done.set()
        return [each.result() for each in working][:SANDBOX_CLIENTS]


def check_runs(clients, ran):
    """Every request is sent once more. It must get the same result, and run nothing."""
    for *request, result in clients.answered:
        assert clients.await_result(clients.submit(*request)) == result
    counts = collections.Counter(ran.read_text().split())
    assert {token: counts[token] for token in {*counts, *clients.may_run}
            if counts[token] not in clients.may_run[token]} == {}
    delivered = clients.receiver.delivered
    wait_until(lambda: all(run in delivered for run in clients.hooked))
    for run, result in clients.hooked.items():
        assert all(each == result for each in delivered[run])


def check_sandboxes(server, boxes):
    listed = [about["sandboxID"] for about in server.get("/v2/sandboxes").json]
    assert sorted(listed) == sorted(box.id for box in boxes)
    assert server.metric("mayfly_sessions") == len(boxes)
    for box in boxes:
        assert server.request("DELETE", box.path).status == 204
    server.await_metric("mayfly_vms_running", 0)
    wait_until(lambda: not list(server.mayfly.home.glob("sandboxes/*")))


def check_audit_log(server):
    verdict = server.mayfly("audit", "verify", server.audit)
    assert verdict.returncode == 0, verdict.stdout + verdict.stderr
    records = [json.loads(line) for line in server.audit.read_bytes().splitlines()]
    events = collections.Counter((record.get("id"), record["event"]) for record in records)
    started = [run for run, event in events if event == "start"]
    assert started and [run for run in started if events[run, "start"] != 1] == []
    assert [run for run in started if events[run, "result"] != 1] == []


def soak(mayfly, kills, seed):
    """Returns a count of what happened."""
    ran = mayfly.home / "shared/ran"
    ran.touch()
    ran.chmod(0o666)
    key, approver = (mayfly("key", "create", *words, "--keys", "keys.json").stdout.strip()
                     for words in (["agent"], ["boss", "--approves", "agent"]))
    receiver = upstreams.Server(Receiver, attempts=collections.Counter(),
                                delivered=collections.defaultdict(list))
    with adopting_orphans() as list_processes, receiver:
        policy = {
            "commands": ["sh"], "sessions": {}, "limits": {"memory": "128M"},
            "tools": {"pay": tool("tr -d '\"\\n' >t; echo >>t; cat t >>/shared/ran; cat t",
                                  approval=True)},
            "webhooks": [upstreams.pinned("hooks.test", receiver, secret_from_env="SIGNING")]}
        with Server(mayfly, policy, *FLAGS, key=None, env=SIGNING) as server:
            server.key, server.checks = key, False
            clients = Clients(server, approver, receiver)
            boxes = disturb(clients, kills, seed)
            server.restart(signal.SIGKILL)
            check_runs(clients, ran)
            check_sandboxes(server, boxes)
            server.stop()
            wait_until(lambda: not list_processes())
    check_audit_log(server)
    return collections.Counter(clients.seen)


def test_the_server_is_killed_fifty_times(vmless_mayfly):
    seed = os.environ.get("SOAK_SEED", "1")
    seen = soak(vmless_mayfly, 50, seed)
    print(f"\nSeed {seed}: {dict(sorted(seen.items()))}")
    assert seen["SIGKILL"] + seen["SIGTERM"] == 50
    for word in ("waited for", "asynchronous", "with a webhook", "approved", "denied",
                 "interrupted", "in a sandbox", "sandboxes", "kills with runs in the queue"):
        assert seen[word], word
