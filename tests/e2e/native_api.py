"""The native API's sandboxes and keys, for tests."""

import contextlib
import json
from urllib.parse import urlencode

from policies import ENGINES
from server import Server


def create_key(mayfly, name, *flags):
    done = mayfly("key", "create", name, "--keys", "keys.json", *flags)
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


def write_policy(mayfly, name, **policy):
    path = mayfly.cwd / name
    path.write_text(json.dumps({"version": 1, "engines": ENGINES, "images": ["default"], **policy}))
    return path


class Bare(Server):
    """A server with no --audit, so that each policy chooses its log."""

    def __init__(self, mayfly, *args, **options):
        class WithoutAudit(type(mayfly)):
            def _prepare(self, words, settings):
                at = words.index("--audit") if "--audit" in words else len(words)
                return super()._prepare([*words[:at], *words[at + 2:]], settings)

        other = object.__new__(WithoutAudit)
        other.__dict__.update(mayfly.__dict__)
        super().__init__(other, *args, **options)


@contextlib.contextmanager
def shared_server(mayfly, policy, *flags, kind=Server):
    """A server whose own key is ann's. It also has the keys `bob` and `admin`."""
    ann, bob = create_key(mayfly, "ann"), create_key(mayfly, "bob")
    admin = create_key(mayfly, "admin", "--admin")
    with kind(mayfly, policy, "--keys", "keys.json", "--pool", 0, *flags, key=None) as server:
        server.key, server.bob, server.admin = ann, bob, admin
        yield server


class Sandbox:
    """A new sandbox, or the one that `about` describes. It is killed at the end of a `with`."""

    def __init__(self, server, key=None, about=None, **fields):
        self.server = server
        self.key = key or server.key
        if not about:
            reply = server.post("/v1/sandboxes", fields, key=self.key)
            assert reply.status == 201, reply.body
            about = reply.json
        self.about = about
        self.id = about["id"]
        self.path = f"/v1/sandboxes/{self.id}"

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.request("DELETE")

    def request(self, method, rest="", body=None, key=None):
        return self.server.request(method, self.path + rest, body, key=key or self.key)

    def post(self, action, **fields):
        return self.request("POST", f"/{action}", fields)

    def put(self, path, content, **query):
        return self.request("PUT", "/files?" + urlencode({"path": path, **query}), content)

    def read(self, path):
        return self.request("GET", "/files?" + urlencode({"path": path}))

    def sh(self, script):
        result = self.post("exec", command=["sh", "-c", script]).json
        assert result["ok"], result
        return result["stdout"]


def listed(server, query="", key=None, kind="sandboxes"):
    reply = server.get(f"/v1/{kind}?{query}", key=key or server.key)
    assert reply.status == 200, reply.body
    return [each["id"] for each in reply.json[kind]]


def audit_pages(server, key, /, **query):
    """Each page of GET /v1/audit, to the log's end."""
    while True:
        reply = server.get("/v1/audit?" + urlencode(query), key=key)
        assert reply.status == 200, reply.body
        yield reply.json
        if not reply.json["more"]:
            return
        query["cursor"] = reply.json["next"]


def audit_records(server, key, /, **query):
    return [record for page in audit_pages(server, key, **query) for record in page["records"]]
