"""`mayfly policy check`, and the published schema of the file."""

import hashlib
import json

import jsonschema
import pytest

from harness import assert_refused

pytestmark = pytest.mark.no_vm

EVERY_KEY = {
    "webhooks": [{"host": "hooks.example.org", "port": 8443, "address": "10.0.0.7",
                  "secret_from_env": "HOOK_SECRET"}],
    "$schema": "./policy.schema.json",
    "version": 1,
    "description": "Every key",
    "extends": "base.json",
    "base_folder": ".",
    "engines": ["kvm", "qemu", "libvirt"],
    "allow_weak_jail": False,
    "jail": ["seccomp", "privileges", "namespaces", "landlock"],
    "images": ["default", "python:*"],
    "pull": True,
    "build": False,
    "limits": {"timeout": "2m", "cpu_time": 30, "memory": "1G", "cpus": 2, "disk": "2 GiB",
               "max_output": "1m"},
    "inputs": ["./inbox"],
    "outputs": ["./reports"],
    "commands": ["python3", "sh"],
    "sessions": {"max": 20, "lifetime": "1h", "idle": "5m",
                 "ports": {"allow": [3000], "public": False},
                 "snapshots": {"max": 5, "max_size": "2G", "lifetime": "1d"}},
    "volumes": {"max": 3, "max_size": "5G", "allow": ["work-*"], "read_only": ["cache"]},
    "tools": {
        "read": {
            "description": "Read one PDF", "command": ["python3", "/opt/tool/read.py"],
            "files": ["./read.py"], "accepts": ["*.pdf"], "returns": [], "env": {"A": "b"},
            "user": "user", "image": "python:3", "limits": {"memory": "1G"},
            "input_schema": {"type": "object"}, "output_schema": True, "approval": False,
            "requires": ["*.pdf"],
            "stderr": True, "max_calls": 5, "max_calls_per_minute": 1,
            "egress": [{"host": "api.example.org"}],
        },
    },
    "sequences": [{"after": "read", "deny": ["@run"], "approve": "*"}],
    "tasks": {"max_calls": 9, "max_calls_per_minute": 3, "expire": "1d"},
    "approvals": {"timeout": "1m 30s", "hook": ["true"]},
    "audit": {"file": "log", "key_file": "key", "input": "full", "output": "hash",
              "rotate_size": "1M", "retention": "90d"},
    "egress": [
        {"host": "*.example.org", "port": 443, "methods": ["GET"], "paths": ["/v1/*"],
         "secret": "api"},
        {"host": "db.internal", "port": 8443, "address": "10.0.0.7", "ca_file": "./ca.pem"},
        {"host": "db.internal", "port": 5432, "guest_port": 5432, "address": "10.0.0.7"},
        {"host": "bank.example", "tools_only": True},
    ],
    "network": {"max_requests": 9, "max_bytes": "1G", "idle_timeout": "1m", "issuer": "me",
                "proxy": "http://proxy.internal:3128", "no_proxy": "internal", "ca_file": "ca.pem"},
    "secrets": {
        "api": {"from_env": "API_TOKEN", "header": "Authorization", "format": "Bearer {}",
                "guest_env": "API_TOKEN"},
        "git": {"from_env": "GIT_TOKEN", "basic_user": "token"},
        "file": {"from_file": "token.txt", "ttl": "5m"},
        "minted": {"from_command": ["./mint"]},
        "identity": {"from_identity": "api.example.org"},
        "aws": {"type": "aws", "from_command": ["./mint"]},
    },
}


@pytest.fixture
def check(mayfly, tmp_path):
    """Checks a policy given as a value, text or bytes, and returns the JSON report."""
    (tmp_path / "base.json").write_text('{"version": 1}')

    def check(policy):
        if not isinstance(policy, (str, bytes)):
            policy = json.dumps(policy, indent=1)
        (tmp_path / "p.json").write_bytes(policy.encode() if isinstance(policy, str) else policy)
        done = mayfly("policy", "check", "--json", "p.json")
        report = json.loads(done.stdout)
        assert done.returncode == (0 if report["ok"] else 125)
        return report

    return check


@pytest.mark.no_vm
def test_every_key_loads(check, mayfly, tmp_path):
    assert check(EVERY_KEY)["faults"] == []
    done = mayfly("policy", "check", env={"MAYFLY_POLICY": "p.json"})
    assert (done.returncode, done.stderr) == (0, "")
    joined = (tmp_path / "base.json").read_bytes() + (tmp_path / "p.json").read_bytes()
    assert hashlib.sha256(joined).hexdigest() in done.stdout


@pytest.mark.no_vm
def test_every_fault_is_named_with_its_line(check, mayfly):
    lines = [
        ('{"version": 1, "images": ["default"],', None),
        ('"engines": ["kvm", "docker"],', "docker"),
        ('"comands": ["sh"],', '"comands": did you mean "commands"'),
        ('"limits": {"memory": "lots",', "limits.memory"),
        ('  "cpus": 1.5},', "limits.cpus"),
        ('"images": [],', 'duplicate key "images"'),
        ('"tools": {"a": {', 'lacks "command"'),
        ('  "limits": {"disk": "9G"},', "above the policy's ceiling of 1G"),
        ('  "image": "other",', "not among"),
        ('  "input_schema": {"properties": {"n":', None),
        ('    {"nullable": true}}}},', '"nullable" is not supported'),
        ('  "b c": {"command": ["x"]}},', "cannot name a tool"),
        ('"sequences": [{"after": "a", "deny": "sned"}],', '"sned"'),
        ('"audit": {"retention": 90},', "with its unit"),
        ('"egress": [{"host": "https://example.org"},', "egress[0].host"),
        ('  {"host": "a.example", "secret": "none"},', 'secret "none"'),
        ('  {"host": "a.example", "address": "0x7f.1"}],', "egress[2].address"),
        ('"secrets": {"s": {"from_env": "S", "format": "Bearer"}}}', "secrets.s.format"),
    ]
    check("\n".join(text for text, _ in lines))
    done = mayfly("policy", "check", "p.json")
    expected = [(number, words) for number, (_, words) in enumerate(lines, 1) if words]
    assert done.returncode == 125
    for said, (number, words) in zip(done.stderr.splitlines(), expected, strict=True):
        assert said.startswith(f"mayfly: p.json: line {number}: ") and words in said


@pytest.mark.no_vm
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_a_file_saved_another_way_reads_the_same(check, encoding, newline):
    text = '// head\n{"version": 1, /* a\nb */ "commands": ["a//b",],\n%s} // end'
    assert check((text % "").replace("\n", newline).encode(encoding))["ok"]
    [fault] = check((text % '"é": 1').replace("\n", newline).encode(encoding))["faults"]
    assert (fault["line"], fault["message"]) == (4, 'unknown key "é"')


@pytest.mark.no_vm
@pytest.mark.parametrize("text, line, words", [
    ("", 1, "the text ends"),
    ("[]", 1, "must be a JSON object"),
    ("{}", 1, 'lacks "version"'),
    ('{"version": 2}', 1, "version must be 1"),
    ('{"version": 1\n"images": []}', 2, "expected ','"),
    ('{"version": 1,\n"extends": "p.json"}', 2, "circle"),
    ('{"version": 1,\n"extends": "none.json"}', 2, "cannot open none.json"),
    ('{"version": 1, "commands": ["sh\\u0000x"]}', 1, "commands[0]"),
    pytest.param('{"version": 1, "a%s": 1}' % ("é" * 60), 1, "unknown key", id="cut"),
    ('{"version": 1, "limits": {"memory": 512}}', 1, "512B, and a VM needs at least 64M"),
    ('{"version": 1, "jail": ["seccomp",\n"namespace"]}', 2, "jail[1] must be seccomp, "),
    ('{"version": 1, "audit": {"retention": "6m"}}', 1, "not months"),
    ('{"version": 1, "limits": {"cpus": 99},\n'
     '"tools": {"t": {"command": ["t"], "limits": {"cpus": 33}}}}', 2, "own limit of 32"),
    pytest.param(" " * 5_000_000, 0, "over the limit", id="huge"),
])
def test_a_file_that_is_no_policy_is_refused(check, text, line, words):
    [fault] = check(text)["faults"]
    assert fault["line"] == line and words in fault["message"]


@pytest.mark.no_vm
def test_a_hook_that_is_missing_or_within_a_tasks_reach_is_pointed_out(check):
    report = check({"version": 1, "outputs": ["."], "approvals": {"hook": ["./none"]}})
    for words in "cannot start ./none", "outputs[0] lets a task write":
        assert [note for note in report["notes"] if words in note["message"]]


def test_tools_that_get_no_egress_by_default_are_named(check):
    tools = {"silent": {}, "none": {"egress": []}, "all": {"egress": "policy"}}
    policy = {"version": 1, "engines": ["kvm"], "images": ["default"],
              "tools": {name: {"command": ["x"], **more} for name, more in tools.items()}}
    assert check(policy)["notes"] == []
    for grant in {"egress": [{"host": "a.test"}]}, {"secrets": {"s": {"from_env": "S"}}}:
        report = check(policy | grant)
        [note] = report["notes"]
        assert report["ok"] and note["message"].startswith('tools.silent has no "egress"')
    [fault] = check(policy | {"tools": {"t": {"command": ["x"], "egress": "all"}}})["faults"]
    assert 'or "policy"' in fault["message"]


def test_formats_that_are_not_checked_are_named(check):
    formats = {"a": {"format": "date"}, "b": {"format": "colour"},
               "c": {"format": "cuid", "pattern": "^c"}}
    report = check({"version": 1, "engines": ["kvm"], "images": ["default"],
                    "tools": {"t": {"command": ["x"], "output_schema": {"properties": formats}}}})
    assert report["ok"] and [note["message"].split(":")[0] for note in report["notes"]] == [
        'the format "colour" is not checked', 'the format "cuid" is not checked']


@pytest.mark.parametrize("secret, words", [
    ("", None), ("whsec_c2VjcmV0", None), ("\ufeff whsec_c2VjcmV0\r\n", None),
    ("c2VjcmV0", "must be whsec_"), ("whsec_c2VjcmV0-_-_", "standard base64"),
    ("whsec_c2VjcmV0!", "standard base64"), ("whsec_\n", "standard base64")])
def test_a_webhook_secret_has_the_standard_form(check, mayfly, secret, words):
    assert check({"version": 1, "webhooks": [{"host": "a.test", "secret_from_env": "S"}]})["ok"]
    done = mayfly("policy", "check", "p.json", env={"S": secret})
    assert done.returncode == (125 if words else 0)
    assert (words or "") in done.stderr and "c2VjcmV0" not in done.stderr


@pytest.mark.no_vm
def test_a_fault_in_a_base_is_put_down_to_the_base(check, tmp_path):
    (tmp_path / "base.json").write_text('{"version": 1,\n\n"pull": "yes"}')
    [fault] = check({"version": 1, "extends": "base.json"})["faults"]
    assert (fault["file"], fault["line"]) == ("base.json", 3)


@pytest.mark.no_vm
def test_bad_usage_is_one_line(mayfly):
    assert_refused(mayfly("policy"), "--help")
    assert_refused(mayfly("policy", "check"), "needs a policy file")
    assert_refused(mayfly("policy", "check", "--fix"), "--fix")
    assert_refused(mayfly("policy", "check", "none.json"), "none.json", "No such file")


def spoiled(value):
    """Copies of a value, each with one part of another type, or one key misspelt."""
    yield [[]] if isinstance(value, (dict, bool)) else {"x": []}
    if isinstance(value, list):
        for i, item in enumerate(value):
            yield from (value[:i] + [other] + value[i + 1:] for other in spoiled(item))
    if isinstance(value, dict):
        yield {**value, "unknown": 1}
        for key, member in value.items():
            if not key.endswith("_schema"):
                yield from ({**value, key: other} for other in spoiled(member))


@pytest.mark.no_vm
def test_the_published_schema_agrees_with_the_loader(check, mayfly, tmp_path):
    schema = json.loads(mayfly("policy", "schema").stdout)
    jsonschema.Draft202012Validator.check_schema(schema)
    validator = jsonschema.Draft202012Validator(schema)
    validator.validate(EVERY_KEY)
    assert set(schema["properties"]) == set(EVERY_KEY)
    assert set(schema["$defs"]["tool"]["properties"]) == set(EVERY_KEY["tools"]["read"])
    assert check(EVERY_KEY)["ok"]
    policies = {f"{number}.json": policy for number, policy in enumerate(spoiled(EVERY_KEY))}
    for name, policy in policies.items():
        (tmp_path / name).write_text(json.dumps(policy))
    reports = mayfly("policy", "check", "--json", *policies).stdout.splitlines()
    for policy, report in zip(policies.values(), reports, strict=True):
        assert not validator.is_valid(policy) and not json.loads(report)["ok"], policy
