"""The jobs of tools/deploy on a real Nomad. The last test kills a node, so the order matters."""

import hashlib
import json
import re
import select
import signal
import subprocess
from pathlib import Path

import pytest
from cluster import DOMAIN, REGISTRY, Cluster
from harness import PATIENCE, ROOT, wait_until
from network import WORK
from nomad import DEPLOY, poll

HOSTILE = "$(echo a) `echo b`; \"'\\ {{ env \"HOME\" }} * --help"


@pytest.fixture(scope="module")
def cluster():
    made = Cluster()
    yield made
    made.close()


@pytest.fixture(scope="module")
def sdk(cluster):
    """Calls a scenario of sdk.mjs."""
    env = {"E2B_API_URL": cluster.proxy.url, "E2B_API_KEY": cluster.key,
           "NODE_EXTRA_CA_CERTS": WORK / "proxy.crt"}
    command = [ROOT / "tests/clients/node", Path(__file__).with_name("sdk.mjs")]
    with subprocess.Popen(command, env=env, text=True, bufsize=1, stdin=subprocess.PIPE,
                          stdout=subprocess.PIPE) as node:
        def call(*words):
            print(json.dumps(words), file=node.stdin)
            assert select.select([node.stdout], [], [], 2 * PATIENCE)[0]
            answer = json.loads(node.stdout.readline())
            assert "error" not in answer, answer["error"]
            return answer["value"]

        yield call
        node.kill()


@pytest.fixture(scope="module")
def boxes(cluster, sdk):
    """A sandbox on each node, by the node's name. The proxy takes the nodes in turn."""
    made = {node_of(box): box for box in (sdk("create", "base", {"n": str(n)}) for n in range(2))}
    assert sorted(made) == cluster.nodes
    return made


@pytest.fixture(scope="module")
def caller(cluster):
    """A token with only the rights that the manual gives to callers."""
    cluster.nomad("acl", "policy", "apply", "caller", "caller.policy.hcl")
    return cluster.nomad.api("acl/token", {"Type": "client", "Policies": ["caller"]})["SecretID"]


def node_of(name):
    return re.fullmatch("([0-9a-f]{8})-[0-9a-f]{32}", name)[1]


def on(node):
    return {"Mayfly-Node": node}


def dispatch(cluster, caller, payload, **meta):
    words = [f"-meta={key}={value}" for key, value in meta.items()]
    done = cluster.nomad("job", "dispatch", "-detach", *words, "mayfly-task", "-", input=payload,
                         token=caller)
    return re.search(r"Dispatched Job ID = (\S+)", done.stdout)[1]


def result_of(cluster, caller, job, allocations=1):
    """Fetched as the manual says."""
    poll(lambda: len(cluster.nomad.allocations(job)) >= allocations
         and cluster.nomad.api(f"job/{job}")["Status"] == "dead")
    newest = cluster.nomad("job", "allocs", "-t", "{{(index . 0).ID}}", job, token=caller).stdout
    done = cluster.nomad("alloc", "fs", newest.strip(), "alloc/data/result.json", token=caller)
    result = json.loads(done.stdout)
    allocation = cluster.nomad.api(f"allocation/{newest.strip()}")
    assert allocation["ClientStatus"] == ("complete" if result["ok"] else "failed")
    assert allocation["TaskStates"]["task"]["Restarts"] == 0
    assert len(cluster.nomad.allocations(job)) == allocations
    return result


def test_nomad_looked_for_no_cloud_and_made_no_control_group(cluster):
    for client in cluster.clients:
        log = (WORK / f"{client.name}.log").read_text()
        skipped = re.search(r"skipped_fingerprinters=(.*)", log)
        assert set(re.findall(r"\w+", skipped[1])) == {
            "env_aws", "env_gce", "env_azure", "env_digitalocean", "consul", "vault"}
    # Under cgroup v1, a process that is exiting shows as in the root group, so look again.
    own = set(Path("/proc/self/cgroup").read_text().split())
    wait_until(lambda: own == set(subprocess.run("cat /proc/[0-9]*/cgroup", shell=True, text=True,
                                                 capture_output=True).stdout.split()), 10)


def test_no_job_holds_a_secret_and_no_other_user_can_read_one(cluster):
    jobs = str([cluster.nomad.api(f"job/mayfly-{job}") for job in ("serve", "task", "proxy")])
    for secret in hashlib.sha256(cluster.key.encode()).hexdigest(), "PRIVATE KEY", "5a" * 32:
        assert secret not in jobs
    client = cluster.clients[0]
    files = client.run("find", client.folder, "-path", "*/secrets/*", "-type", "f").decode().split()
    assert {"node.key", "proxy.key", "keys.json"} <= {Path(file).name for file in files}
    for file in files:
        stranger = "setpriv", "--reuid=1", "--regid=1", "--clear-groups"
        client.run(*stranger, "test", "!", "-r", file)


def test_an_image_must_be_named_by_digest(cluster):
    refused = cluster.nomad.run_job("serve", check=False, images=[f"{REGISTRY}/served:latest"])
    assert refused.returncode != 0 and "by its digest" in refused.stderr


def test_batch_tasks(cluster, caller):
    script = f"cat /name; cat <<'END'\n{HOSTILE}\nEND\n"
    jobs = [dispatch(cluster, caller, script, program="sh", image=cluster.batch_image),
            dispatch(cluster, caller, json.dumps({"text": HOSTILE}), tool="echo"),
            dispatch(cluster, caller, "sleep 600", program="sh", timeout="1s", memory="128M")]
    pulled, called, late = (result_of(cluster, caller, job) for job in jobs)
    assert (pulled["stdout"], pulled["sandbox"]["engine"]) == (f"batch{HOSTILE}\n", "qemu"), pulled
    assert called["output"] == {"text": HOSTILE}
    assert late["status"] == "timed_out"
    requests = [each for client in cluster.clients for each in cluster.audited(client, "request")]
    assert sorted(each["labels"]["dispatch"] for each in requests) == sorted(jobs)


def test_meta_is_only_data(cluster, caller):
    cases = [({"program": HOSTILE}, "denied", HOSTILE), ({"tool": "--help"}, "denied", "--help"),
             ({"program": "sh", "timeout": "1s --help"}, "bad_usage", "1s --help"),
             ({"program": "sh", "image": f"{REGISTRY}/batch:latest"}, "bad_usage", "digest"),
             ({"program": "sh", "tool": "echo"}, "bad_usage", "one of"),
             ({"program": "${attr.kernel.name} ${NOMAD_TOKEN}"}, "denied", "linux ${NOMAD_TOKEN}"),
             ({"tool": "once"}, "denied", "names no task")]
    jobs = [dispatch(cluster, caller, "", **meta) for meta, _, _ in cases]
    for job, (meta, code, words) in zip(jobs, cases):
        result = result_of(cluster, caller, job)
        said = result["error"]["message"] + "".join(d["target"] for d in result.get("denials", []))
        assert result["error"]["code"] == code and words in said, result


def test_a_caller_can_neither_submit_jobs_nor_read_secrets(cluster, caller):
    serve = cluster.nomad.allocations("mayfly-serve")[0]["ID"]
    for words in (("job", "run", DEPLOY / "proxy.nomad.hcl"),
                  ("var", "get", "nomad/jobs/mayfly-serve"),
                  ("alloc", "fs", serve, "serve/secrets/node.key")):
        done = cluster.nomad(*words, token=caller, check=False)
        assert re.search("Permission denied|secret file prohibited", done.stdout + done.stderr)


def test_native_runs_are_spread_and_found_again_through_either_proxy(cluster):
    first, second = cluster.proxies
    later = {"Prefer": "respond-async"}
    pending = [first.sh("cat /name", later, image=cluster.served_image) for _ in range(2)]
    ids = [each.json["id"] for each in pending]
    assert sorted(map(node_of, ids)) == cluster.nodes
    assert [second.outcome(each).json["stdout"] for each in pending] == ["served"] * 2
    assert sorted(run["id"] for run in second.get("/v1/runs").json["runs"]) == sorted(ids)
    assert [first.request("DELETE", f"/v1/runs/{each}").status for each in ids] == [204, 204]
    assert first.get("/v1/runs", key="wrong").refusal == (401, "unauthorized")


def test_an_idempotency_key_leads_to_one_node_from_either_proxy(cluster):
    for key in "abcdef":
        replies = [proxy.sh("true", {"Idempotency-Key": key}, dry_run=True)
                   for proxy in cluster.proxies * 2]
        assert len({reply.json["id"] for reply in replies}) == 1


def test_a_stream_comes_as_it_is_written_and_leaving_cancels_the_run(cluster):
    body = {"command": ["sh", "-c", "echo first; sleep 1000"], "stream": True, "timeout": "20m"}
    connection = cluster.proxy.send("POST", "/v1/run", body)
    events = map(json.loads, connection.getresponse())
    run = next(events)["id"]
    assert next(event for event in events if event["event"] == "stdout")["data"] == "first\n"
    connection.close()
    owner = next(client for client in cluster.clients if client.node == node_of(run))
    ended, = poll(lambda: [each for each in cluster.audited(owner, "result") if each["id"] == run])
    assert ended["error"]["code"] == "interrupted"


def test_approvals_are_listed_together_and_answered_on_their_node(cluster):
    first, second = cluster.proxies
    pending = [first.post("/v1/tools/pay", {}, headers=on(node)) for node in cluster.nodes]
    listed = second.get("/v1/approvals", key=cluster.approver).json["approvals"]
    assert [each["id"] for each in listed] == [each.json["id"] for each in pending]
    for each, answer in zip(listed, ("allow", "deny")):
        path = f"/v1/approvals/{each['id']}/{answer}"
        assert second.post(path, {}, key=cluster.approver).status == 204
    assert [first.outcome(each).status for each in pending] == [200, 403]


def test_a_task_cannot_shed_its_history_by_changing_node(cluster):
    home, other = cluster.nodes
    replies = [cluster.proxy.post("/v1/tools/once", {"task": f"{home}-order"}, headers=on(node))
               for node in (home, home, other)]
    assert [reply.status for reply in replies] == [200, 403, 400]


def test_metrics_are_per_node(cluster):
    assert cluster.proxy.get("/metrics").refusal == (400, "bad_request")
    for node in cluster.nodes:
        page = cluster.proxy.get("/metrics", headers=on(node))
        assert page.headers["Mayfly-Node"] == node and b"mayfly_vms_running" in page.body


def test_an_update_lets_a_run_finish_and_needs_no_registry(cluster):
    def serving():
        return {each["ID"] for each in cluster.nomad.api("service/mayfly-serve")}

    before = serving()
    body = {"command": ["sh", "-c", "echo begun; sleep 12"], "stream": True}
    streams = [map(json.loads, cluster.proxy.send("POST", "/v1/run", body, on(node)).getresponse())
               for node in cluster.nodes]
    for events in streams:
        assert any(event["event"] == "stdout" for event in events)
    cluster.registry.send_signal(signal.SIGSTOP)
    cluster.run_serve("--queue", "100")
    assert [list(events)[-1]["result"]["ok"] for events in streams] == [True, True]
    poll(lambda: len(serving() - before) == 2)
    cluster.registry.send_signal(signal.SIGCONT)
    cluster.await_nodes()


def test_sessions(cluster, sdk, boxes):
    for box in boxes.values():
        sdk("use", box)
        assert sdk("old_sdk", box) == [True, box]
        assert sdk("signed_urls", box, False).startswith(cluster.proxy.url)
        assert sdk("signed_urls", box, True).startswith(f"https://49983-{box}.{DOMAIN}:")
        assert sdk("other_port", box)[0] == 403


def test_sessions_are_listed_together(sdk, boxes):
    assert sdk("list", {}) == [sorted(boxes.values())]
    assert sdk("list", {"limit": 1}) == [[box] for box in sorted(boxes.values())]
    assert len(sum(sdk("list", {"query": {"metadata": {"n": "1"}}}), [])) == 1


def test_a_new_key_reaches_every_node_and_ends_no_session(cluster, sdk, boxes):
    key = cluster.create_key("late")
    cluster.put_keys()
    for node, box in boxes.items():
        poll(lambda: cluster.proxy.get("/v1/tools", key=key, headers=on(node)).status == 200)
        assert sdk("sh", box, "echo alive") == "alive\n"


def test_a_node_dies(cluster, caller, sdk, boxes):
    proxy, nomad = cluster.proxy, cluster.nomad
    survivor, victim = cluster.clients
    lost, kept = boxes[victim.node], boxes[survivor.node]

    # The victim has a command, a run whose client waits, a stored run and a batch task.
    sdk("begin_waiting", lost)
    started = len(cluster.audited(victim, "start"))
    long = {"command": ["sh", "-c", "sleep 1000"], "timeout": "20m", "labels": {"doomed": "yes"}}
    waiter = proxy.send("POST", "/v1/run", long, on(victim.node))
    stored = proxy.sh("true", {**on(victim.node), "Idempotency-Key": "stored"}, dry_run=True)
    stored = f"/v1/runs/{stored.json['id']}"
    assert proxy.get(stored).status == 200
    nomad("node", "eligibility", "-disable", survivor.node)
    job = dispatch(cluster, caller, "sleep 1000", program="sh", timeout="20m")
    poll(lambda: len(cluster.audited(victim, "start")) == started + 2)
    nomad("node", "eligibility", "-enable", survivor.node)
    victim.pull_the_plug()

    # Nomad has not noticed yet, or on a slow host only just.
    assert proxy.get(stored).refusal in ((503, "node_unreachable"), (410, "node_gone"))
    for _ in range(4):
        assert node_of(proxy.sh("true", dry_run=True).json["id"]) == survivor.node
    broken = waiter.getresponse()
    assert (broken.status, json.load(broken)["error"]["code"]) == (502, "node_lost")
    assert re.fullmatch("Sandbox(Unreachable|NotRunning)Error", sdk("end_waiting", lost)["name"])

    poll(lambda: proxy.get("/nodes").json["nodes"] == [survivor.node])
    gone = f"the node {victim.node} has left the cluster"
    reply = poll(lambda: (reply := proxy.get(stored)).status != 503 and reply)
    assert reply.refusal == (410, "node_gone") and gone in reply.json["error"]["message"]
    tried = sdk("try_everything", lost)
    for call in "run", "list", "read":
        assert tried[call]["name"] == "SandboxNotRunningError", tried
    for call in "run", "list", "read", "cell":
        assert gone in tried[call]["message"], tried
    assert tried["connect"]["name"] == "SandboxNotFoundError", tried
    assert tried["running"] == tried["kill"] == {"value": False}

    assert sdk("sh", kept, "echo kept") == "kept\n"
    new = sdk("create", "base", {})
    assert node_of(new) == survivor.node and sdk("sh", new, "echo new") == "new\n"
    assert sdk("list", {}) == [[new, kept]]
    assert proxy.sh("echo new").json["stdout"] == "new\n"
    again = dispatch(cluster, caller, "echo new", program="sh")
    assert result_of(cluster, caller, again)["stdout"] == "new\n"

    # Nothing that may have run was run again.
    assert result_of(cluster, caller, job, allocations=2)["error"]["code"] == "node_lost"
    labels = [each.get("labels", {}) for each in cluster.audited(survivor, "request")]
    assert not any("doomed" in each or job in each.values() for each in labels)
