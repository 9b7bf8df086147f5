"""E2B's official Python SDKs against `mayfly serve`. The scenarios are in tests/clients."""

import contextlib
import re
import ssl

import pytest
from e2b_python import CLIENTS, PYTHON, environment
from harness import Mayfly
from oci import tool
from server import Server
from test_e2b_sdk import scenario_runner
from upstreams import Server as Upstream
from upstreams import Web, offline, pinned

pytestmark = pytest.mark.long
MODULE = "e2b_python_sdk"


def names(prefix):
    source = (CLIENTS / f"{MODULE}.py").read_text()
    return re.findall(rf"^(?:async )?def ({prefix}_\w+)", source, re.MULTILINE)


@contextlib.contextmanager
def sdk(mayfly, pins, *flags, env=None, tls=None):
    with Upstream(Web) as web:
        sessions = {"ports": {"allow": [8000], "public": True}, "snapshots": {"lifetime": "1d"}}
        policy = {"sessions": sessions, "volumes": {}, "limits": {"cpus": 2},
                  "egress": [pinned("a.test", web)]}
        with Server(mayfly, policy, "--pool", 0, *flags, env=offline(mayfly.cwd),
                    tls=tls) as server:
            env = {**environment(server, pins), "GRANTED_HOST": f"a.test:{web.port}", **(env or {})}
            with scenario_runner([*PYTHON, CLIENTS / "scenarios.py", MODULE], env) as run:
                yield run


@pytest.fixture(scope="module")
def newest(shared_home, tmp_path_factory):
    with sdk(Mayfly(shared_home, tmp_path_factory.mktemp("newest")), "e2b_python") as run:
        yield run


@pytest.fixture(scope="module")
def older(shared_home, tmp_path_factory):
    """Over TLS, since its code interpreter ignores E2B_SANDBOX_URL and calls https://49999-ID."""
    folder = tmp_path_factory.mktemp("older")
    certificate, key = folder / "certificate", folder / "key"
    tool("openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-subj", "/CN=test",
         "-addext", "subjectAltName=IP:127.0.0.1,DNS:*.mayfly.localhost",
         "-addext", "basicConstraints=CA:FALSE", "-keyout", key, "-out", certificate)
    with sdk(Mayfly(shared_home, folder), "openai_agents", "--tls-cert", certificate,
             "--tls-key", key, env={"SSL_CERT_FILE": str(certificate)},
             tls=ssl.create_default_context(cafile=certificate)) as run:
        yield run


@pytest.mark.parametrize("name", names("test") + names("newest"))
def test_the_newest(newest, name):
    newest(name)


@pytest.mark.once
@pytest.mark.parametrize("name", names("test"))
def test_an_older_one(older, name):
    older(name)
