"""Package managers and SDKs work through the broker unchanged, with credentials that they lack."""

import shutil
import tarfile
from pathlib import Path

import pytest
from egress_guest import governed
from package_indexes import apt_index, npm_index, python_index
from test_workloads import image  # noqa: F401
from upstreams import Authority, Files, Proxy, Server

pytestmark = pytest.mark.long

BEARER = "Bearer for-the-index"


@pytest.fixture
def index(mayfly, tmp_path):
    """https://index.test, behind a company's proxy and CA. run() gives a script's output."""
    tls = Authority(tmp_path / "company.pem").context("index.test")
    with Server(Files, tls, files={}) as server, Server(Proxy, target=server.port) as proxy:
        policy = governed(
            mayfly, {"TOKEN": BEARER.split()[1]}, secrets={"s": {"from_env": "TOKEN"}},
            images=["*"], limits={"timeout": "20m", "memory": "1G"},
            egress=[{"host": "index.test", "secret": "s"}],
            network={"proxy": f"http://127.0.0.1:{proxy.port}", "ca_file": "company.pem"})

        def run(script, *options):
            result = policy.run("--timeout", "20m", *options, "sh", "-ec", script, timeout=1500)
            assert result["ok"] and result["denials"] == [], result
            assert {seen["headers"]["Authorization"] for seen in server.seen} == {BEARER}
            return result["stdout"]

        server.run = run
        yield server


def test_pip(index):
    index.files.update(python_index())
    script = "pip install -q --index-url https://index.test/simple hello; python3 -m hello"
    assert index.run(script) == "installed\n"


def test_apt(index, tmp_path):
    index.files.update(apt_index(tmp_path))
    script = """echo 'deb [trusted=yes] https://index.test/ ./' >/etc/apt/sources.list
        { apt-get update; apt-get install -y hello; } >&2; cat /opt/hello"""
    assert index.run(script) == "installed\n"


def test_requests_and_node(index, image):  # noqa: F811
    index.files["/page"] = b"served"
    script = """python3 -c 'import requests; print(requests.get("https://index.test/page").text)'
        node -e 'require("https").get("https://index.test/page", r => r.pipe(process.stdout))'; echo
        node -e 'fetch("https://index.test/page").then(r => r.text()).then(console.log)'"""
    assert index.run(script, *image, "--user", "user").split() == ["served"] * 3


def test_npm(index, image, tmp_path):  # noqa: F811
    """The host's npm, on the image's Node. Debian's keeps its modules beside it."""
    npm = Path(shutil.which("npm")).resolve().parents[1]
    with tarfile.open(tmp_path / "inbox/npm.tar", "w") as archive:
        archive.add(npm if (npm / "node_modules/semver").exists() else npm.parent)
    index.files.update(npm_index("https://index.test"))
    script = f"""tar -xf npm.tar -C /
        node {npm}/bin/npm-cli.js install --registry https://index.test --no-audit @scope/hello >&2
        node -e 'require("@scope/hello")'"""
    assert index.run(script, *image, "--in", "inbox/npm.tar") == "installed\n"
