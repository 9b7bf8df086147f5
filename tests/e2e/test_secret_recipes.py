"""The manual's recipes exchange an identity on the host. Only their addresses are changed here."""

import json
import os
import secrets
import subprocess
import urllib.parse

import jwt
import pytest
from egress_guest import Guest, governed
from harness import wait_until
from manual import blocks
from policies import tool
from services import fetched, free_ports, program_server, python_server
from upstreams import Authority, Files, Server, Web, pinned

pytestmark = [pytest.mark.long, pytest.mark.once]

ISSUER = "https://id.example.org"
KEY = {"AccessKeyId": "ASIAEXCHANGED", "SecretAccessKey": secrets.token_urlsafe(30),
       "SessionToken": secrets.token_urlsafe(600)}
ACCESS_TOKEN = "ya29." + secrets.token_urlsafe(700)


def shown(words):
    [text] = [block.text for block in blocks("docs/secrets.md") if words in block.text]
    return text


def recipe(words, server):
    """The policy that has these words, with its rule leading to the server."""
    policy = json.loads(shown(words))
    policy["egress"] = [pinned("service.test", server, **{
        key: value for key, value in rule.items() if key != "host"}) for rule in policy["egress"]]
    return policy


class Exchange(Web):
    """Token services that trust the server's `keys`. Each answers for the server's `audience`."""

    def admit(self, field):
        form = dict(urllib.parse.parse_qsl(self.body.decode()))
        claims = jwt.decode(form.pop(field), self.server.keys[0].key, ["RS256"], issuer=ISSUER,
                            audience=self.server.audience)
        self.server.logins.append((claims, form))

    def on_other(self):
        """AWS's. The first key has already expired, and no service takes it."""
        self.admit("WebIdentityToken")
        key = {**KEY, "Expiration": "2100-01-01T00:00:00Z"}
        if len(self.server.logins) == 1:
            key.update(SecretAccessKey="expired", Expiration="2020-01-01T00:00:00Z")
        parts = "".join(f"<{name}>{value}</{name}>" for name, value in key.items())
        action = "AssumeRoleWithWebIdentity"
        self.reply(f"<{action}Response><{action}Result><Credentials>{parts}</Credentials>"
                   f"</{action}Result></{action}Response>".encode())

    def on_token(self):
        self.admit("subject_token")
        self.reply(json.dumps({"access_token": ACCESS_TOKEN, "expires_in": 3600}).encode())


@pytest.fixture
def authority(tmp_path):
    return Authority(tmp_path / "ca.pem")


def exchange(mayfly, audience):
    keys = jwt.PyJWKSet.from_json(mayfly("jwks").stdout).keys
    return Server(Exchange, keys=keys, audience=audience, logins=[])


def test_aws(mayfly, authority, tmp_path):
    authority.context("service.test")
    library = fetched("awscli") / "lib"
    with (exchange(mayfly, "sts.amazonaws.com") as sts,
          python_server("aws", tmp_path / "ca.server",
                        {"KEY": json.dumps(KEY), "PYTHONPATH": library}) as service):
        policy = governed(mayfly, {
            "PATH": f"{library}/bin:{os.environ['PATH']}", "PYTHONPATH": str(library),
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{sts.port}", "AWS_CONFIG_FILE": os.devnull,
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull, "AWS_EC2_METADATA_DISABLED": "true",
            "SSL_CERT_FILE": str(authority.path),
        }, **recipe("assume-role-with-web-identity", service))
        with Guest(policy) as guest:
            curl = ("curl -sS -w ' %{http_code}' -d Action=ListQueues "
                    f"https://service.test:{service.port}/")
            signing = ("--aws-sigv4 aws:amz:eu-west-1:sqs "
                       "-u $AWS_ACCESS_KEY_ID:$AWS_SECRET_ACCESS_KEY")
            wait_until(lambda: guest.sh(f"{curl} {signing}") == "{} 200")
            assert guest.sh(f"{curl} {signing}") == "{} 200"
            assert guest.sh(curl) == "{} 403"
            variables = guest.sh("env")
    assert [(claims["sub"], form["Action"], form["RoleArn"]) for claims, form in sts.logins] == [
        ("run", "AssumeRoleWithWebIdentity", "arn:aws:iam::123456789012:role/agent")] * 2
    for text in *KEY.values(), "eyJ":
        assert text not in variables + policy.log.read_text()


def test_google_cloud(mayfly, authority):
    with Server(Web, authority.context("service.test")) as service:
        settings = recipe("CLOUDSDK_AUTH_ACCESS_TOKEN", service)
        audience = settings["secrets"]["gcp"]["from_identity"]
        with exchange(mayfly, audience) as sts:
            before, after = shown("subject_token_type").split("https://sts.googleapis.com")
            (mayfly.cwd / "gcp-token.py").write_text(f"{before}http://127.0.0.1:{sts.port}{after}")
            result = governed(mayfly, {"SSL_CERT_FILE": str(authority.path)}, **settings).run(
                "sh", "-c", 'curl -sS -H "Authorization: Bearer $CLOUDSDK_AUTH_ACCESS_TOKEN" '
                f"https://service.test:{service.port}/echo")
    assert result["stdout"] == f"<Bearer {'*' * len(ACCESS_TOKEN)}>"
    assert service.seen[0]["headers"]["Authorization"] == f"Bearer {ACCESS_TOKEN}"
    assert [form["audience"] for _, form in sts.logins] == [audience]


@pytest.fixture
def vault(authority, tmp_path):
    """A new Vault. Its sh() runs a script as Vault's root, and `env` leads a client to it."""
    authority.context("service.test", "localhost")
    port, cluster_port = free_ports(2)
    pem, programs = str(tmp_path / "ca.server"), fetched("vault") / "bin"
    (tmp_path / "vault.json").write_text(json.dumps({
        "storage": {"inmem": {}}, "disable_mlock": True, "listener": {"tcp": {
            "address": f"127.0.0.1:{port}", "cluster_address": f"127.0.0.1:{cluster_port}",
            "tls_cert_file": pem, "tls_key_file": pem}}}))
    env = {"PATH": f"{programs}:{os.environ['PATH']}", "VAULT_ADDR": f"https://localhost:{port}",
           "VAULT_CACERT": str(authority.path), "SSL_CERT_FILE": str(authority.path)}
    root = {"HOME": str(tmp_path)}

    def sh(script):
        return subprocess.check_output(["sh", "-ec", script], env=env | root, text=True)

    with program_server([programs / "vault", "server", "-config=vault.json"], tmp_path,
                        port) as server:
        keys = json.loads(sh("vault operator init -key-shares=1 -key-threshold=1 -format=json"))
        root["VAULT_TOKEN"] = keys["root_token"]
        sh(f"vault operator unseal {keys['unseal_keys_hex'][0]}")
        server.sh, server.env = sh, env
        yield server


def test_vault(mayfly, authority, vault):
    with Server(Files, authority.context("localhost")) as site:
        issuer = f"https://localhost:{site.port}"
        discovery = mayfly("jwks", "--discovery", issuer).stdout
        site.files = {"/.well-known/openid-configuration": discovery.encode(),
                      "/jwks.json": mayfly("jwks").stdout.encode()}
        before, after = shown("vault auth enable").split(ISSUER)
        vault.sh(f"""{before}{issuer} oidc_discovery_ca_pem=@{authority.path}{after}
            vault secrets enable -path=secret kv
            vault write secret/report title=Sales
            echo 'path "secret/*" {{ capabilities = ["read"] }}' | vault policy write agent -""")
        reads = tool('curl -sS -H "X-Vault-Token: $VAULT_TOKEN" '
                     f"https://service.test:{vault.port}/v1/secret/report", egress="policy")
        settings = recipe("auth/jwt/login", vault) | {"network": {"issuer": issuer}}
        policy = governed(mayfly, vault.env, **settings, tools={"report": reads, "other": reads})
        assert json.loads(policy.call("report")["stdout"])["data"] == {"title": "Sales"}
        assert "cannot read the secret 'vault'" in policy.call("other")["error"]["message"]
    assert "hvs." not in policy.log.read_text()
