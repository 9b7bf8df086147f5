"""Package managers, git, psql and Chromium work in a guest that has no proxy variable.

Each is set up as its own manual says, with the placeholder in $TOKEN where a password would go.
Each server answers only to the real token, in the form in which that client sends a credential.
"""

import base64
import os
import subprocess
from pathlib import Path

import package_indexes as indexes
import pytest
from e2b_api import plant
from egress_guest import governed
from harness import ROOT
from postgres import postgres
from trees import write_files
from upstreams import Authority, Files, Git, Server, pinned

pytestmark = [pytest.mark.long, pytest.mark.once]

HOST = "private.clients.test"
TOKEN = "the-token-on-the-host"
BASIC = "Basic " + base64.b64encode(f"bot:{TOKEN}".encode()).decode()
PRELUDE = "unset $(env | grep -io '^[a-z_]*proxy'); cd\n"


class Private(Files):
    """The server's `files`, for those who send its `authorization`."""

    def on_other(self):
        if self.headers["Authorization"] != self.server.authorization:
            return self.reply(b"", 401, WWW_Authenticate='Basic realm="test"')
        super().on_other()


@pytest.fixture(scope="module")
def image(tmp_path_factory):
    folder = tmp_path_factory.mktemp("clients")
    subprocess.run([ROOT / "images/recipe", "build", Path(__file__).with_name("clients"), folder],
                   check=True)
    return folder / "clients"


@pytest.fixture
def tls(tmp_path):
    """The servers' CA is in company.pem. Only the broker is told to trust it."""
    return Authority(tmp_path / "company.pem").context(HOST)


@pytest.fixture
def sandbox(mayfly, image):
    """Runs a script as an ordinary user under the rules, and returns the result."""
    plant(mayfly, "clients", image)

    def run(script, rules, *inputs):
        policy = governed(
            mayfly, {"TOKEN": TOKEN}, egress=rules, images=["clients"],
            secrets={"token": {"from_env": "TOKEN", "guest_env": "TOKEN"}},
            inputs=list(map(os.fspath, inputs)) or ["inbox"],
            limits={"timeout": "30m", "memory": "2G"})
        result = policy.run("--image", "clients", "--user", "user", "--memory", "2G", "--timeout",
                            "30m", *(f"--in={path}" for path in inputs), "sh", "-ec",
                            PRELUDE + script, timeout=1900)
        assert result["ok"], f"{result['error']} {result['denials']}\n{result['stderr']}"
        assert TOKEN not in str(result) + policy.log.read_text()
        assert (mayfly.cwd / "lookups").read_text() == ""
        return result
    return run


def with_secret(server):
    return [pinned(HOST, server, secret="token", ca_file="company.pem")]


@pytest.fixture
def index(sandbox, tls):
    """A private index. run() gives the output of a script, in which it is at $URL."""
    with Server(Private, tls, files={}, authorization=BASIC) as server:
        def run(script, *inputs):
            result = sandbox(f"URL={server.url}\n{script}", with_secret(server), *inputs)
            assert result["denials"] == []
            return result["stdout"]

        server.url, server.run = f"https://{HOST}:{server.port}", run
        yield server


def test_pip(index):
    index.files = indexes.python_index()
    assert index.run("""pip install --index-url "https://bot:$TOKEN@${URL#*//}/simple" hello >&2
        python3 -m hello""") == "installed\n"


def test_uv(index):
    index.files = indexes.python_index()
    uv = subprocess.check_output([ROOT / "tests/clients/uv"], text=True).strip()
    assert index.run("""export UV_INDEX_PRIVATE_USERNAME=bot UV_INDEX_PRIVATE_PASSWORD=$TOKEN
        /task/uv venv; /task/uv pip install --default-index private=$URL/simple hello
        .venv/bin/python -m hello""", uv) == "installed\n"


def test_npm(index):
    index.files, index.authorization = indexes.npm_index(index.url), f"Bearer {TOKEN}"
    assert index.run("""printf '%s\\n' registry=$URL "${URL#https:}/:_authToken=$TOKEN" >.npmrc
        npm install @scope/hello >&2; node -e 'require("@scope/hello")'""") == "installed\n"


def test_cargo(index):
    index.files, index.authorization = indexes.cargo_index(index.url), TOKEN
    assert index.run("""export CARGO_REGISTRIES_PRIVATE_INDEX=sparse+$URL/
        export CARGO_REGISTRIES_PRIVATE_TOKEN=$TOKEN
        export CARGO_REGISTRIES_PRIVATE_CREDENTIAL_PROVIDER=cargo:token
        cargo new --vcs none app; cd app; cargo add --registry private hello
        echo 'fn main() { println!("{}", hello::TEXT) }' >src/main.rs
        cargo run""") == "installed\n"


def test_go(index):
    index.files = indexes.go_index()
    assert index.run(f"""echo "machine {HOST} login bot password $TOKEN" >.netrc
        GOPROXY=$URL GONOSUMDB=example.test go install example.test/hello@v1.0.0
        go/bin/hello 2>&1""") == "installed\n"


def test_maven(index, tmp_path):
    index.files = indexes.maven_index()
    write_files(tmp_path / "inbox", {
        "settings.xml": f"""<settings>
            <mirrors><mirror><id>private</id><mirrorOf>*</mirrorOf><url>{index.url}</url></mirror>
            </mirrors><servers><server><id>private</id><username>bot</username>
            <password>${{env.TOKEN}}</password></server></servers></settings>""",
        "pom.xml": """<project><modelVersion>4.0.0</modelVersion><artifactId>app</artifactId>
            <parent><groupId>test</groupId><artifactId>hello</artifactId><version>1</version></parent>
            <packaging>pom</packaging><name>${text}</name></project>"""})
    assert "Building installed 1" in index.run(
        "cd /task/inbox; mvn --batch-mode --strict-checksums -s settings.xml validate", "inbox")


def test_apt_under_sudo(index, tmp_path):
    index.files = indexes.apt_index(tmp_path)
    assert index.run("""
        echo "machine $URL login bot password $TOKEN" | sudo tee /etc/apt/auth.conf >&2
        echo "deb [trusted=yes] $URL/ ./" | sudo tee /etc/apt/sources.list >&2
        { sudo apt-get update; sudo apt-get install -y hello; } >&2
        cat /opt/hello""") == "installed\n"


def test_git(sandbox, tls, tmp_path):
    def git(*words):
        return subprocess.check_output(["git", "-C", tmp_path, *words], text=True)

    git("init", "--bare", "--initial-branch=main", "project.git")
    with Server(Git, tls, root=str(tmp_path), authorization=BASIC) as server:
        result = sandbox(f"""url=https://bot:$TOKEN@{HOST}:{server.port}/project.git
            git init -qb main first; cd first; head -c 3M /dev/urandom >data; git add data
            git -c user.name=A -c user.email=a@localhost commit -qm First; git push $url main
            git clone $url ../second; cmp data ../second/data; git rev-parse HEAD""",
                         with_secret(server))
    assert result["stdout"] == git("-C", "project.git", "rev-parse", "main")


def test_chromium(sandbox, tls):
    """It is given no credential. Its script comes with the secret too, and sees only a mask."""
    files = {"/": b'<body><script src="/main.js"></script>', "/main.js": b"""
        const request = new XMLHttpRequest()
        request.open('GET', '/echo', false); request.send()
        document.body.textContent = `${isSecureContext} ${request.responseText.slice(1, -1)}`"""}
    with Server(Private, tls, files=files, authorization=f"Bearer {TOKEN}") as server:
        # Under emulation its child processes need more than their usual 15 s to start.
        # The resolver's rule keeps it from trying its maker's hosts.
        result = sandbox(f"""chromium --headless --disable-gpu --disable-background-networking \
            --host-resolver-rules='MAP * ~NOTFOUND, EXCLUDE {HOST}' \
            --ipc-connection-timeout=1200 --dump-dom https://{HOST}:{server.port}/""",
                         with_secret(server))
    assert f"<body>true Bearer {'*' * len(TOKEN)}</body>" in result["stdout"], result["stderr"]
    assert result["denials"] == []


def test_psql(sandbox, tls, tmp_path):
    """PostgreSQL is not HTTP, so the guest must hold the password. TLS runs from end to end."""
    password = "known-to-the-guest"
    with postgres(tmp_path, tmp_path / "company.server", password) as server:
        result = sandbox(f"""export PGPASSWORD={password} PGCHANNELBINDING=require
            export PGSSLMODE=verify-full PGSSLROOTCERT=/task/company.pem
            psql -Atw -h {HOST} -p {server.port} -U bot postgres \
            -c 'select ssl from pg_stat_ssl where pid = pg_backend_pid()'""",
                         [pinned(HOST, server)], "company.pem")
    assert (result["stdout"], result["denials"]) == ("t\n", [])


def test_psql_is_refused_under_a_rule_with_a_secret(sandbox, tls):
    """Such a rule carries only HTTP, so nothing is sent to the database."""
    with Server(Private, tls) as server:
        result = sandbox(f"""PGPASSWORD=$TOKEN psql -w -h {HOST} -p {server.port} -c 'select 1' \
            || echo $?""", with_secret(server))
    assert (result["stdout"], server.connections) == ("2\n", 0)
    assert {each["target"] for each in result["denials"]} == {f"{HOST}:{server.port}"}
