"""Agent frameworks that have an E2B backend, as PyPI has them, each with a scripted model."""

import subprocess

import pytest
from e2b_api import plant
from e2b_python import CLIENTS, PYTHON, environment
from harness import PATIENCE, ROOT
from server import Server

pytestmark = pytest.mark.long


def run(server, program, *pins):
    done = subprocess.run([*PYTHON, program], env=environment(server, *pins), text=True,
                          capture_output=True, timeout=4 * PATIENCE, cwd=server.mayfly.cwd)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_the_example_for_smolagents(fresh_mayfly):
    subprocess.run([ROOT / "images/recipe", "build", "data", fresh_mayfly.cwd], check=True)
    plant(fresh_mayfly, "data", fresh_mayfly.cwd / "data")
    with Server(fresh_mayfly, {"images": ["data"], "sessions": {}}, "--pool", 0) as server:
        shown = run(server, ROOT / "tools/examples/smolagents/agent.py", "e2b_python", "smolagents")
        assert shown == "step 1: ran\nstep 2: failed\nstep 3: ran\n{'total': 150, 'user': 'user'}\n"
        # Three cells prepare the sandbox, and three are the steps.
        assert server.audit.read_text().count('"event":"code"') == 6
        assert server.get("/v2/sandboxes").json == []


def test_the_openai_agents_sdk(mayfly):
    with Server(mayfly, {"sessions": {"snapshots": {}}}, "--pool", 0) as server:
        run(server, CLIENTS / "openai_agent.py", "openai_agents")
        assert [each["state"] for each in server.get("/v2/sandboxes").json] == ["paused"]
