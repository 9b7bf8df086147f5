"""An identity token is exchanged on the host for a short-lived credential."""

import json
import sys

import jwt
import pytest
from egress_guest import governed
from harness import assert_refused
from policies import tool
from upstreams import Authority, Server, Web, pinned

ISSUER = "https://id.test/mayfly"
# Logs in as Vault's own client does, with the token from its file.
LOGIN = """
import json, sys, urllib.request
token = open("/dev/fd/3").read()
assert token == json.load(sys.stdin)["token"]
body = json.dumps({"role": "agent", "jwt": token}).encode()
print(json.load(urllib.request.urlopen(sys.argv[1], body))["auth"]["client_token"])
"""


class Vault(Web):
    """Gives a new credential for each token that the server's `keys` verify."""

    def on_login(self):
        token = json.loads(self.body)["jwt"]
        try:
            claims = jwt.decode(token, self.server.keys[0].key, ["RS256"], audience="vault",
                                issuer=ISSUER)
        except jwt.InvalidTokenError:
            return self.reply(b"{}", 403)
        self.server.logins.append(claims)
        credential = f"hvs.{len(self.server.logins)}"
        self.reply(json.dumps({"auth": {"client_token": credential}}).encode())


@pytest.fixture
def vault(mayfly):
    keys = jwt.PyJWKSet.from_json(mayfly("jwks").stdout).keys
    with Server(Vault, keys=keys, logins=[]) as server:
        yield server


def exchanging(mayfly, vault, api, ca, audience="vault", **more):
    login = [sys.executable, "-c", LOGIN, f"http://127.0.0.1:{vault.port}/v1/auth/jwt/login"]
    url = f"https://api.test:{api.port}"
    return governed(
        mayfly, network={"issuer": ISSUER},
        secrets={"vault": {"from_identity": audience, "from_command": login,
                           "header": "X-Vault-Token", **more}},
        egress=[pinned("api.test", api, secret="vault", ca_file=str(ca.path))],
        tools={"read": tool(f"curl -sS {url}/ {url}/; env", egress="policy")})


@pytest.mark.once
@pytest.mark.parametrize("ttl", [{}, {"ttl": "1ms"}], ids=["kept", "renewed"])
def test_the_upstream_gets_the_credential_and_the_guest_neither(mayfly, vault, tmp_path, ttl):
    ca = Authority(tmp_path / "ca.pem")
    with Server(Web, ca.context("api.test")) as api:
        policy = exchanging(mayfly, vault, api, ca, **ttl)
        result = policy.call("read")
    first, second = (seen["headers"]["X-Vault-Token"] for seen in api.seen)
    assert second == f"hvs.{len(vault.logins)}" and (first != second) == bool(ttl)
    assert {(claims["sub"], claims["id"]) for claims in vault.logins} == {
        ("tool:read", result["id"])}
    for text in (result["stdout"], policy.log.read_text()):
        assert "hvs." not in text and "eyJ" not in text


@pytest.mark.once
def test_a_refused_exchange_starts_no_command(mayfly, vault, tmp_path):
    with Server(Web) as api:
        result = exchanging(mayfly, vault, api, Authority(tmp_path / "ca.pem"), "else").call("read")
    assert "cannot read the secret 'vault'" in result["error"]["message"]
    assert len(vault.seen) == 1 and not api.seen


@pytest.mark.no_vm
def test_the_discovery_document_leads_to_the_keys(mayfly):
    for issuer in (ISSUER, ISSUER + "/"):
        document = json.loads(mayfly("jwks", "--discovery", issuer).stdout)
        assert (document["issuer"], document["jwks_uri"]) == (issuer, ISSUER + "/jwks.json")
        assert document["id_token_signing_alg_values_supported"] == ["RS256"]
    assert_refused(mayfly("jwks", "--discovery", "mayfly"), "https://")
