"""E2B's official npm clients against `mayfly serve`. The scenarios are in tests/clients."""

import base64
import contextlib
import json
import re
import select
import struct
import subprocess

import pytest
from e2b_api import plant
from harness import PATIENCE, ROOT, Mayfly
from server import Server

CLIENTS = ROOT / "tests/clients"
MODULES = ("e2b_current", "e2b_old", "e2b_interpreter")


def client(server, module):
    env = {"E2B_API_URL": server.url, "E2B_SANDBOX_URL": server.url, "E2B_API_KEY": server.key,
           "E2B_DOMAIN": "e2b.invalid"}
    return scenario_runner([CLIENTS / "node", CLIENTS / "scenarios.mjs", f"./{module}.mjs"], env)


@contextlib.contextmanager
def scenario_runner(command, env):
    """Gives a function that runs one of a module's scenarios, and returns its value."""
    with subprocess.Popen(command, env=env, text=True, bufsize=1, stdin=subprocess.PIPE,
                          stdout=subprocess.PIPE) as runner:
        def run(name):
            print(name, file=runner.stdin)
            if not select.select([runner.stdout], [], [], 2 * PATIENCE)[0]:
                runner.kill()
            answer = json.loads(runner.stdout.readline())
            assert "error" not in answer, answer["error"]
            return answer["value"]

        try:
            yield run
        finally:
            runner.kill()


@pytest.fixture(scope="module")
def clients(tmp_path_factory, shared_home):
    """Each module's client, started when it is first needed."""
    mayfly = Mayfly(shared_home, tmp_path_factory.mktemp("e2b"))
    started = {}
    policy = {"sessions": {"ports": {"allow": [3000]}}}
    with Server(mayfly, policy, "--pool", 0) as server, contextlib.ExitStack() as stack:
        def of(module):
            if module not in started:
                started[module] = stack.enter_context(client(server, module))
            return started[module]

        yield of


def scenarios():
    for module in MODULES:
        source = (CLIENTS / f"{module}.mjs").read_text()
        names = re.findall(r"^export async function (test_\w+)", source, re.MULTILINE)
        assert names, module
        for name in names:
            yield pytest.param(module, name, id=name.removeprefix("test_"))


@pytest.mark.once
@pytest.mark.parametrize("module, name", scenarios())
def test_scenario(clients, module, name):
    clients(module)(name)


@pytest.mark.kvm
@pytest.mark.long
@pytest.mark.parametrize("module, name", scenarios())
def test_scenario_on_kvm(clients, module, name):
    """Long, since Node is slow in the lab."""
    clients(module)(name)


@pytest.fixture(scope="module")
def analyst(tmp_path_factory):
    """The interpreter's client, with the data image. On kvm its imports are warm."""
    mayfly = Mayfly(tmp_path_factory.mktemp("state") / "mayfly", tmp_path_factory.mktemp("data"))
    subprocess.run([ROOT / "images/recipe", "build", "data", mayfly.cwd], check=True)
    imports = (ROOT / "images/data/warm-imports").read_text()
    plant(mayfly, "data", mayfly.cwd / "data", warm_imports=imports)
    policy = {"images": ["default", "data"], "sessions": {"snapshots": {}}}
    with Server(mayfly, policy, "--pool", 0) as server, client(server, "e2b_interpreter") as run:
        yield run


@pytest.mark.long
def test_charts(analyst):
    width, height = struct.unpack(">II", base64.b64decode(analyst("charts"))[16:24])
    assert width > height > 300


@pytest.mark.long
@pytest.mark.kvm
def test_copies_through_the_sdk_differ_in_numpy(analyst):
    analyst("copies")
