"""The grading example, and a call from a container."""

import json
import os
import shutil
import subprocess

import pytest

from harness import PATIENCE, ROOT, Mayfly
from server import Server

EXAMPLES = ROOT / "tools/examples"
VERDICTS = {"right": "right", "roots": "right", "misses-squares": "wrong", "crashes": "crashed",
            "never-ends": "too slow", "hoards": "out of memory", "seeks-answers": "wrong"}


def client(server, *command, timeout=PATIENCE):
    env = {"PATH": os.environ["PATH"], "MAYFLY_API_KEY": server.key}
    done = subprocess.run(command, env=env, cwd=server.mayfly.cwd, timeout=timeout,
                          capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.long
@pytest.mark.once
@pytest.mark.parametrize("count", [4, 7])
def test_solutions_are_graded_on_the_host(mayfly, count):
    grading = EXAMPLES / "grading"
    with Server(mayfly, {"extends": str(grading / "policy.json")}, "--max-memory", "512M",
                "--queue", "0") as server:
        client(server, grading / "make_exercise.py", "exercise", "--count", str(count))
        printed = client(server, grading / "grade.py", "exercise", "--url", server.url, "--jobs=3")
    marks = [json.loads(line) for line in printed.splitlines()]
    assert [mark["verdict"] for mark in marks] == list(VERDICTS.values())[:count]
    cases = json.loads((mayfly.cwd / "exercise/cases.json").read_text())
    assert marks[2]["passed"] == sum(int(case["expected"]) % 2 == 0 for case in cases)


# Both ends of the link are in network namespaces that are made here.
FROM_A_CONTAINER = """
    trap 'kill $server $container; wait' EXIT
    ip() { busybox ip "$@"; }
    unshare -n sleep 600 & container=$!
    until [ "$(readlink /proc/$container/ns/net)" != "$(readlink /proc/$$/ns/net)" ]; do :; done
    inside() { nsenter --net=/proc/$container/ns/net "$@"; }
    ip link add type veth
    ip link set veth1 netns $container
    ip address add 172.17.0.1/16 dev veth0
    ip link set veth0 up
    inside busybox ip address add 172.17.0.2/16 dev veth1
    inside busybox ip link set veth1 up

    "$1" serve --policy "$2" --listen 172.17.0.1:8080 --expose-emulation --pool 0 >&2 & server=$!
    inside curl -sS --noproxy '*' --retry 100 --retry-delay 1 --retry-connrefused \\
        --resolve host.docker.internal:8080:172.17.0.1 -H "X-API-KEY: $MAYFLY_API_KEY" \\
        -F file=@invoice.pdf -F task=1 http://host.docker.internal:8080/v1/tools/read-invoice
"""


@pytest.mark.long
@pytest.mark.once
def test_a_container_calls_a_tool_across_its_bridge(mayfly):
    subprocess.run([EXAMPLES / "invoice/make_invoice.py", mayfly.cwd / "invoice.pdf"], check=True)
    unshare = Mayfly(mayfly.home, mayfly.cwd, shutil.which("unshare"))
    as_user = ["--map-current-user", "--keep-caps"] if os.geteuid() else []
    done = unshare("-n", *as_user, "bash", "-ec", FROM_A_CONTAINER, "bash", mayfly.program,
                   EXAMPLES / "invoice/policy.json", env={"MAYFLY_API_KEY": "k" * 40})
    assert done.stdout and json.loads(done.stdout)["output"]["total"] == 1210, done.stderr
