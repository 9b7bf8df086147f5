"""Real clients of real services work in a guest, with keys that they lack and no proxy variable."""

import json
import os
import secrets
from pathlib import Path
from types import SimpleNamespace

import pytest
from egress_guest import Guest, governed
from harness import Mayfly
from services import fetched, free_ports, program_server, python_server
from upstreams import Authority, Server, Web, pinned

pytestmark = [pytest.mark.long, pytest.mark.once]

HERE = Path(__file__).parent
TOKEN = "the-token-on-the-host"
MASK = "*" * len(TOKEN)
KEY = {"AccessKeyId": "AKIATEST", "SecretAccessKey": secrets.token_urlsafe(30)}
SESSION = {**KEY, "SessionToken": secrets.token_urlsafe(600)}
ROLE = "arn:aws:iam::role/Reader"
ASSUME_ROLE = f"""import boto3, json, sys
sts = boto3.client("sts", "us-east-1", endpoint_url=sys.argv[1])
print(json.dumps(sts.assume_role(RoleArn="{ROLE}", RoleSessionName="test"), default=str))"""


class Model(Web):
    """Streams two pieces of text, as OpenAI's and Anthropic's APIs do. The second is the key."""

    def stream(self, events):
        self.begin(Transfer_Encoding="chunked", Content_Type="text/event-stream")
        for event in events:
            self.chunk(f"event: {event['type']}\ndata: {json.dumps(event)}\n\n".encode())
        self.chunk(b"")

    def on_completions(self):
        self.stream({"type": "message", "choices": [{"delta": {"content": text}}]}
                    for text in ("Hello", self.headers["Authorization"]))

    def on_messages(self):
        self.stream({"type": "content_block_delta", "delta": {"type": "text_delta", "text": text}}
                    for text in ("Hello", self.headers["Authorization"]))


def seaweedfs(folder, pem):
    """S3, IAM and STS. It checks every signature against KEY, or a key that its STS has issued."""
    def allow(**statement):
        return {"Version": "2012-10-17", "Statement": [{"Effect": "Allow", **statement}]}

    (folder / "s3.json").write_text(json.dumps({"identities": [{
        "name": "test", "actions": ["Admin"],
        "credentials": [{"accessKey": KEY["AccessKeyId"], "secretKey": KEY["SecretAccessKey"]}]}]}))
    (folder / "iam.json").write_text(json.dumps({
        "sts": {"tokenDuration": "1h", "maxSessionLength": "1h", "issuer": "test",
                "signingKey": secrets.token_hex(32)},
        "policies": [{"name": "S3", "document": allow(Action=["s3:*"], Resource=["*"])}],
        "roles": [{"roleName": "Reader", "roleArn": ROLE, "attachedPolicies": ["S3"],
                   "trustPolicy": allow(Principal="*", Action=["sts:AssumeRole"])}]}))
    names = [f"{part}.port{kind}" for part in ("master", "volume", "filer", "s3")
             for kind in ("", ".grpc")]
    ports = dict(zip(names, free_ports(len(names))))
    options = {**ports, "ip": "127.0.0.1", "dir": ".", "master.telemetry": "false", "s3": "true",
               "master.volumeSizeLimitMB": 16, "volume.max": 40, "volume.minFreeSpace": 0,
               "s3.port.iceberg": 0, "s3.config": "s3.json", "s3.iam.config": "iam.json",
               "s3.cert.file": pem, "s3.key.file": pem, "s3.localSocket": "s3.sock",
               "filer.localSocket": "filer.sock"}
    command = [fetched("seaweedfs") / "bin/weed", "-logtostderr", "server",
               *(f"-{name}={value}" for name, value in options.items())]
    return program_server(command, folder, ports["s3.port"])


@pytest.fixture(scope="module")
def world(tmp_path_factory, shared_home):
    folder, sdks = tmp_path_factory.mktemp("services"), fetched("sdks")
    authority = Authority(folder / "ca.pem")
    tls, pem = authority.context("*.services.test", "localhost"), folder / "ca.server"
    env = {"TOKEN": TOKEN, "KEY": json.dumps(SESSION), "PYTHONPATH": str(sdks / "lib"),
           "WRONG": json.dumps({**SESSION, "SecretAccessKey": "wrong"}),
           "AWS_ACCESS_KEY_ID": KEY["AccessKeyId"], "AWS_SECRET_ACCESS_KEY": KEY["SecretAccessKey"],
           "AWS_CA_BUNDLE": str(authority.path), "SSL_CERT_FILE": str(authority.path),
           "AWS_EC2_METADATA_DISABLED": "true", "AWS_SESSION_TOKEN": ""}
    env["WRONG_S3"] = json.dumps({**KEY, "SecretAccessKey": "wrong"})
    with (Server(Model, tls) as model, python_server("grpc", pem, env) as grpc,
          python_server("aws", pem, env) as aws,
          seaweedfs(tmp_path_factory.mktemp("weed"), pem) as s3):
        sources = {
            "grpc": (grpc, {"from_env": "TOKEN", "guest_env": "TOKEN"}),
            "openai": (model, {"from_env": "TOKEN", "guest_env": "OPENAI_API_KEY"}),
            "anthropic": (model, {"from_env": "TOKEN", "guest_env": "ANTHROPIC_API_KEY"}),
            "s3": (s3, {"type": "aws", "from_env": "AWS_SECRET_ACCESS_KEY"}),
            "s3-temporary": (s3, {"type": "aws", "from_command": [
                "/usr/bin/python3", "-c", ASSUME_ROLE, f"https://localhost:{s3.port}"]}),
            "s3-wrong": (s3, {"type": "aws", "from_env": "WRONG_S3"}),
            "aws": (aws, {"type": "aws", "from_env": "KEY"}),
            "aws-wrong": (aws, {"type": "aws", "from_env": "WRONG"}),
        }
        rules = [pinned(f"{name}.services.test", server, secret=name)
                 for name, (server, _) in sources.items()]
        rules[0].update(methods=["POST"], paths=["/test.Open/*"])
        inputs = [sdks / "lib.tar", HERE / "service_clients.py"]
        mayfly = governed(Mayfly(shared_home, folder), env, egress=rules,
                          secrets={name: source for name, (_, source) in sources.items()},
                          inputs=list(map(os.fspath, inputs)),
                          limits={"timeout": "20m", "memory": "1G"})
        with Guest(mayfly, "--memory", "1G", *(f"--in={path}" for path in inputs)) as guest:
            def call(function, *names, scheme="https://"):
                urls = [f"{scheme}{name}.services.test:{sources[name][0].port}" for name in names]
                script = f"PYTHONPATH=lib python3 service_clients.py {function} {' '.join(urls)}"
                printed = guest.eval(f"sh({script!r})", patience=900)
                assert not printed.endswith("[exit 1]"), printed
                return json.loads(printed.splitlines()[-1])

            assert guest.eval("sh('tar -xf lib.tar')", patience=900) == ""
            yield SimpleNamespace(call=call, guest=guest, model=model)
    assert not any(text in mayfly.log.read_text() for text in (TOKEN, *SESSION.values()))


def test_grpc(world):
    masked = f"Bearer {MASK}"
    assert world.call("call_grpc", "grpc", scheme="") == {
        "said": f"hello {masked}", "trailers": {"seen": masked},
        "chatted": [f"one {masked}", f"two {masked}"], "at_once": list(range(150)),
        "counted": list(range(300)), "size": 3 << 20, "packed": "a" * 1000,
        "failed": ["NOT_FOUND", f"none for {masked}"],
        "denied": ["PERMISSION_DENIED", "mayfly: denied: no rule allows this path"]}
    world.guest.event(path="/test.Open/Chat", verdict="allow", secret="grpc")
    world.guest.event(path="/test.Admin/Say", verdict="deny")


def test_boto3_with_s3(world):
    assert world.call("call_s3", "s3", "s3-temporary", "s3-wrong") == {
        "kinds": ["STREAMING-UNSIGNED-PAYLOAD-TRAILER", "hash", "UNSIGNED-PAYLOAD"],
        "intact": ["a b/ü+=&%41(x)~*.txt", "chunks", "signed", "trailer", "unsigned"],
        "in_parts": [True, True],
        "range": True, "found": 1, "iam": 200, "temporary": 200, "wrong": "SignatureDoesNotMatch"}
    assert not any(part in world.guest.sh("env") for part in KEY.values())


def test_boto3_with_other_services(world):
    assert world.call("call_aws", "aws") == [200] * 3
    assert world.call("call_aws", "aws-wrong") == ["403"] * 3


@pytest.mark.parametrize("sdk, path",
                         [("openai", "/chat/completions"), ("anthropic", "/v1/messages")])
def test_a_models_sdk(world, sdk, path):
    assert world.call(f"call_{sdk}", sdk) == ["Hello", f"Bearer {MASK}"]
    seen = world.model.seen[-1]
    assert (seen["path"], seen["headers"]["Authorization"]) == (path, f"Bearer {TOKEN}")
    assert "placeholder" not in str(seen["headers"])
