"""The secret goes where its client put the placeholder, and ordinary requests are not refused."""

import base64
import gzip
import json
import re
import time
from types import SimpleNamespace

import pytest
from egress_guest import Guest, denied, governed
from harness import PATIENCE, Mayfly, assert_refused
from policies import Governed
from upstreams import Authority, Server, Web, pinned

TOKEN = "the/token+on-the-host"
AWS = {"AccessKeyId": "ASIAFIRST", "SecretAccessKey": "first/secret", "SessionToken": "first-token"}
ONE_OF_EACH = {"plain": {}, "named": {"header": "X-Team"}, "formatted": {"format": "Token {}"},
               "basic": {"basic_user": "task"}, "fixed": {"header": "Authorization"}}


class Service(Web):
    do_LIST = do_QUERY = Web.do_GET

    def on_labelled(self):
        body = f"<{self.headers['Authorization']}>".encode()
        self.reply(gzip.compress(b"text", mtime=0) if "gzip" in self.query else body,
                   Content_Encoding=self.query)

    def on_object(self):
        """A small object, with its checksum as S3 gives it for a range that covers it all."""
        self.reply(b"0123456789", 206, Content_Range="bytes 0-9/10",
                   X_Amz_Checksum_CRC32="poTHxg==")

    def on_second(self):
        self.reply(b"56789", 206, Content_Range="bytes 5-9/10")

    def on_split(self):
        """What looks like a gRPC message that ends inside the credential, and later the rest."""
        text = f"{self.headers['Authorization']}\n".encode()
        self.begin(Content_Type="application/grpc", Content_Length=5 + len(text))
        self.wfile.write(b"\0\0\0\0\x14" + text[:20])
        self.server.go_on.acquire(timeout=PATIENCE)
        self.wfile.write(text[20:])

    def on_quoted(self):
        """Basic credentials, as they came and decoded, both cut short."""
        encoded = self.headers["Authorization"].split()[1]
        self.reply(f"{encoded[:-8]} {base64.b64decode(encoded).decode()[:-2]} end".encode())

    def on_everything(self):
        self.reply(f"{self.headers}{self.server.stored}".encode())


@pytest.fixture(scope="module")
def world(tmp_path_factory, shared_home):
    """A guest in which the first segment of a path chooses the secret."""
    folder = tmp_path_factory.mktemp("placeholders")
    authority = Authority(folder / "ca.pem")
    (folder / "aws.json").write_text(json.dumps({**AWS, "Expiration": "2020-01-01T00:00:00+00:00"},
                                                indent=4))
    secrets = {name: {"from_env": "TOKEN", "guest_env": name.upper(), **more}
               for name, more in ONE_OF_EACH.items()}
    secrets["aws"] = {"type": "aws", "from_file": "aws.json"}
    (folder / "lasting.json").write_text(json.dumps({**AWS, "Expiration": "2100-01-01T00:00:00Z"}))
    secrets["flaky"] = {"type": "aws", "ttl": "1ms", "from_command": [
        "sh", "-c", "echo >>logins && cat lasting.json && rm lasting.json"]}
    with (Server(Service, authority.context("api.test", "port.test", "*.example.test")) as api,
          Server(Service) as plain):
        env = {"TOKEN": TOKEN, "SSL_CERT_FILE": str(authority.path)}
        mayfly = governed(Mayfly(shared_home, folder), env, secrets=secrets, egress=[
            *(pinned("api.test", api, secret=name, paths=[f"/{name}/*"]) for name in secrets),
            pinned("my_acct.example.test", api, paths=["/debug/*"]),
            pinned("my_acct.example.test", api, secret="plain", paths=["/*"]),
            pinned("port.test", api, secret="plain", guest_port=8443),
            pinned("web.test", plain, methods=["GET", "LIST"], paths=["/v1/*"], guest_port=8080)])
        with Guest(mayfly) as guest:
            def sent(path, *headers):
                assert guest.get(f"https://api.test:{api.port}{path}", "GET", *headers)[-2:] == "ok"
                return api.seen[-1]["headers"]

            yield SimpleNamespace(guest=guest, api=api, plain=plain, sent=sent, folder=folder,
                                  env=guest.eval("dict(os.environ)"),
                                  url=f"https://api.test:{api.port}")


def basic(pair):
    return "Basic " + base64.b64encode(pair.encode()).decode()


@pytest.mark.once
def test_the_secret_takes_the_placeholders_place(world):
    held = world.env["PLAIN"]
    for name, form in [
        ("Authorization", "Token {}"), ("authorization", 'Token token="{}"'), ("xi-api-key", "{}"),
        ("X-Vault-Token", "{}"), ("Ocp-Apim-Subscription-Key", "{}"), ("apikey", "{}"),
        ("X-Auth", "key={}"), ("X-Acme-Api-Key", "{}"), ("Authorization", "DeepL-Auth-Key {}"),
        ("CF-Access-Client-Secret", "{}"),
    ]:
        seen = world.sent("/plain/", f"{name}: {form.format(held)}")
        assert seen.get_all(name) == [form.format(TOKEN)] and str(seen).count(TOKEN) == 1
    for pair in "bot:{}", "{}:", "{}:x-oauth-basic":
        seen = world.sent("/plain/", f"Authorization: {basic(pair.format(held))}")
        assert seen.get_all("Authorization") == [basic(pair.format(TOKEN))]
    url = world.url.replace("//", "//x:$PLAIN@")
    assert world.guest.sh(f"curl -sS {url}/plain/echo") == f"<Basic {'*' * 32}>"
    assert world.api.seen[-1]["headers"]["Authorization"] == basic(f"x:{TOKEN}")


@pytest.mark.once
def test_it_goes_in_no_header_that_is_echoed_or_stored(world):
    names = """User-Agent Referer Origin Cookie X-Request-Id Idempotency-Key X-Amz-Meta-Api-Key
        x-goog-meta-token X-Ms-Documentdb-PartitionKey Sec-WebSocket-Key X-Cache-Key
        X-Amz-Server-Side-Encryption-Customer-Key X-Bz-Info-Key X-Bz-Info-Api-Key X-Monkey Ce-Token
        Upstash-Forward-Authorization Spb-Authorization X-Forwarded-Authorization""".split()
    held = world.env["PLAIN"]
    seen = world.sent("/plain/", *(f"{name}: {held}" for name in names),
                      f"X-Api-Key: {'a' * 300}{held}", f"X-Token: {world.env['NAMED']}")
    assert [name for name, value in seen.items() if TOKEN in value] == ["Authorization"]
    assert seen["Authorization"] == f"Bearer {TOKEN}"


@pytest.mark.once
def test_the_guest_cannot_shift_the_secret_or_have_it_decoded(world):
    held = world.env["PLAIN"]
    forms = "Basic {}", "basic  {}", "Bearer ....{}", "Bearer {}Og==", "a" * 17 + " {}", "a b {}"
    pairs = "a:b{}", "{}a:b", "{}", "a" * 65 + ":{}"
    seen = world.sent("/plain/", *(f"X-Auth: {form.format(held)}" for form in forms),
                      *(f"X-Auth: {basic(pair.format(held))}" for pair in pairs))
    assert seen.get_all("X-Auth") == [*(form.format(held) for form in forms),
                                      *(basic(pair.format(held)) for pair in pairs)]
    assert seen["Authorization"] == f"Bearer {TOKEN}"


@pytest.mark.once
def test_the_guests_own_key_does_not_travel_with_the_secret(world):
    seen = world.sent("/plain/", "Authorization: Bearer mine", "X-Api-Key: mine",
                      f"X-Api-Key: {world.env['PLAIN']}", "x-api-key: mine")
    assert seen.get_all("X-Api-Key") == [TOKEN] and "mine" not in str(seen)
    seen = world.sent("/named/", "X-Team: mine", f"X-Team: {world.env['NAMED']}")
    assert seen.get_all("X-Team") == [TOKEN]
    for pair in "mine:{}", "{}:mine":
        seen = world.sent("/fixed/", f"Authorization: {basic(pair.format(world.env['FIXED']))}")
        assert seen.get_all("Authorization") == [f"Bearer {TOKEN}"]


@pytest.mark.once
def test_a_second_key_that_a_service_needs_still_goes(world):
    """As for Supabase, Datadog, and a gateway that wants its own key beside a user's token."""
    for path, name, form, other in [("plain", "Authorization", "Bearer {}", "apikey"),
                                    ("plain", "DD-APPLICATION-KEY", "{}", "DD-API-KEY"),
                                    ("named", "X-Team", "{}", "Authorization")]:
        seen = world.sent(f"/{path}/", f"{name}: {form.format(world.env[path.upper()])}",
                          f"{other}: public")
        assert (seen[name], seen[other]) == (form.format(TOKEN), "public")


@pytest.mark.once
def test_a_user_name_cannot_push_the_secret_across_the_end_of_a_quote(world):
    for user in "a", "." * 53, "." * 54, "." * 55:
        answer = world.guest.get(f"{world.url}/plain/quoted", "GET",
                                 "Authorization: " + basic(f"{user}:{world.env['PLAIN']}"))
        assert re.fullmatch(rf"\*+ {re.escape(user)}\*+ end", answer.partition("\r\n\r\n")[2])


@pytest.mark.once
def test_no_other_spelling_or_header_gets_round_a_rules_paths(world):
    host = f"https://my_acct.example.test:{world.api.port}"
    assert world.guest.get(f"{host}/debug/echo").endswith("<None>")
    for path in "/debug%2Fecho", "/a/..%2Fdebug/echo", "//debug/echo", "/debug%255cecho":
        assert denied(world.guest.get(host + path), "an earlier rule's")
    assert denied(world.guest.get(f"{world.url}/aws/a", "PUT", "x-amz-copy-source: /b/c"),
                  "X-Amz-Copy-Source")


@pytest.mark.once
def test_a_download_is_not_taken_for_grpc_messages(world):
    host = world.url[8:]
    world.guest.start(f"GET /plain/split HTTP/1.1\r\nHost: {host}\r\n\r\n", host, "api.test")
    first = world.guest.more("Bearer ")
    world.api.go_on.release()
    assert (first + world.guest.more("\n")).endswith(f"Bearer {'*' * len(TOKEN)}\n")
    world.guest.eval("held.clear()")


@pytest.mark.once
def test_a_header_that_the_policy_describes_is_still_sent(world):
    for name, header, value in [("named", "X-Team", TOKEN),
                                ("formatted", "Authorization", f"Token {TOKEN}"),
                                ("basic", "Authorization", basic(f"task:{TOKEN}"))]:
        held = world.env[name.upper()]
        seen = world.sent(f"/{name}/", f"Authorization: Bearer {held}", f"X-Api-Key: {held}")
        assert seen.get_all(header) == [value] and seen["X-Api-Key"] == held
    assert world.sent("/named/", f"X-Team: a {world.env['NAMED']}")["X-Team"] == f"a {TOKEN}"


@pytest.mark.once
def test_base64_from_another_request_is_masked(world):
    world.api.stored = " ".join(basic(f"{user}:{TOKEN}") for user in ("a", "ab", "abc"))
    body = world.guest.get(f"{world.url}/plain/stored").partition("\r\n\r\n")[2]
    assert re.fullmatch(r"(Basic \w{3,6}\*{27,28}\w?=* ?){3}", body)


@pytest.mark.once
def test_unusual_requests_are_forwarded(world):
    host = f"https://my_acct.example.test:{world.api.port}"
    for method, path in (("GET", "/@acme%2Fwidget"), ("LIST", "/100%"), ("QUERY", "/a%252Fb"),
                         ("GET", "/a%5Cb/..;c%00")):
        assert world.guest.get(host + path, method).endswith("ok")
        assert (world.api.seen[-1]["method"], world.api.seen[-1]["path"]) == (method, path)
    web = f"http://web.test:{world.plain.port}"
    assert world.guest.get(f"{web}/v1/group%2fproject/50%", "LIST").endswith("ok")
    assert denied(world.guest.get(f"{web}/v1/a", "QUERY"), "method")
    assert denied(world.guest.get(f"{web}/v1/..%2fa"), "ambiguous: it has a disguised dot segment")
    assert denied(world.guest.get(f"{host}/", "trace"), "TRACE")


@pytest.mark.once
def test_an_encoding_that_hides_nothing_is_passed(world):
    for label in "aws-chunked", "UTF-8", "identity,aws-chunked":
        answer = world.guest.get(f"{world.url}/plain/labelled?{label}")
        assert f"Content-Encoding: {label}\r\n" in answer
        assert answer.endswith(f"<Bearer {'*' * len(TOKEN)}>")
    answer = world.guest.get(f"{world.url}/plain/labelled?gzip,aws-chunked")
    assert gzip.compress(b"text", mtime=0)[:10].decode("latin-1") in answer
    assert world.guest.get(f"{world.url}/plain/labelled?br,aws-chunked").startswith("HTTP/1.1 502")


@pytest.mark.once
def test_a_guest_port_answers_to_its_own_names(world):
    names = "localhost", "127.0.0.1"
    urls = " ".join(f"http://{name}:8080/v1/a" for name in (*names, "web.test"))
    assert world.guest.sh(f"curl -sS {urls} --next --noproxy '*' {urls}") == "ok" * 6
    assert {seen["headers"]["Host"] for seen in world.plain.seen} == {
        f"web.test:{world.plain.port}"}
    assert "this method" in world.guest.sh("curl -sS -X PUT localhost:8080/v1/a")
    assert "Host header" in world.guest.sh("curl -sS -H 'Host: other.test' localhost:8080/v1/a")
    world.api.seen.clear()
    urls = " ".join(f"https://{name}:8443/" for name in (*names, "port.test"))
    assert world.guest.sh(f"curl -sS {urls} http://localhost:8443/") == "ok" * 4
    assert [seen["headers"]["Authorization"] for seen in world.api.seen] == [f"Bearer {TOKEN}"] * 4


@pytest.mark.once
def test_an_aws_key_is_renewed_when_it_expires_and_never_comes_back(world):
    """test_clients_services.py has servers that verify the signatures."""
    def signed(*options):
        return world.guest.sh(f"""curl -sS --aws-sigv4 aws:amz:eu-west-1:sqs {' '.join(options)} \
            -u $AWS_ACCESS_KEY_ID:$AWS_SECRET_ACCESS_KEY {world.url}/aws/everything""")

    world.api.stored = " ".join(AWS.values())
    answers = signed("-d a=b -H 'Expect: 100-continue'")
    first = world.api.seen[-1]["headers"]
    assert re.fullmatch(r"AWS4-HMAC-SHA256 Credential=ASIAFIRST/\d{8}/eu-west-1/sqs/aws4_request, "
                        r"SignedHeaders=\S*host;x-amz-date;x-amz-security-token, Signature=\w{64}",
                        first["Authorization"])
    assert first["X-Amz-Security-Token"] == "first-token" and world.api.seen[-1]["body"] == b"a=b"
    (world.folder / "aws.json").write_text('{"AccessKeyId": "AKIANEXT", "SecretAccessKey": "next"}')
    answers += signed("-H 'X-Amz-Security-Token: mine'")
    second = world.api.seen[-1]["headers"]
    assert "=AKIANEXT/" in second["Authorization"] and "X-Amz-Security-Token" not in second
    for text in *AWS.values(), "AKIANEXT", first["Authorization"][-64:]:
        assert text not in answers + str(world.env)
    assert answers.count("Signature=" + "*" * 64) == 2

    streaming = "-H 'X-Amz-Content-SHA256: STREAMING-AWS4-HMAC-SHA256-PAYLOAD'"
    assert "aws-chunked body is malformed" in signed(streaming, "-d a=b")
    assert "over 80 MiB" in signed("-H 'Content-Length: 90000000' -d a")


@pytest.mark.once
def test_a_failed_renewal_keeps_the_key_and_is_not_repeated_for_each_request(world):
    started, before = time.monotonic(), len((world.folder / "logins").read_text())
    for _ in range(6):
        seen = world.sent("/flaky/", "Authorization: AWS4-HMAC-SHA256 SignedHeaders=host, "
                          "Credential=a/20260101/here/sqs/aws4_request")
        assert "=ASIAFIRST/" in seen["Authorization"]
    logins = len((world.folder / "logins").read_text())
    assert logins > 1 and logins - before <= 1 + (time.monotonic() - started) // 5


@pytest.mark.once
def test_a_checksum_comes_only_with_the_bytes_that_it_covers(world):
    def fetch(target, service, *headers):
        return world.guest.get(
            world.url + target, "GET", *headers, "Authorization: AWS4-HMAC-SHA256 "
            f"Credential=a/20260101/here/{service}/aws4_request, SignedHeaders=host, Signature=0")

    cut = fetch("/aws/object?partNumber=1", "s3", "Range: bytes=2-4")
    assert cut.endswith("\r\n234") and "Checksum" not in cut
    part = fetch("/aws/object?partNumber=1", "s3")
    assert part.endswith("\r\n0123456789") and "X-Amz-Checksum-CRC32: poTHxg==" in part
    assert fetch("/aws/second?partNumber=2", "s3").endswith("\r\n56789")
    for target, service in ("/aws/second", "s3"), ("/aws/second?partNumber=2", "sqs"):
        assert fetch(target, service).startswith("HTTP/1.1 502 ")


@pytest.mark.once
def test_an_aws_key_that_cannot_be_used_stops_the_sandbox(mayfly):
    env = governed(mayfly).env | {"MAYFLY_POLICY": "", "AWS_ACCESS_KEY_ID": ""}
    for value, words in (("hidden", "AWS_ACCESS_KEY_ID is not set"), ("{hidden", "not JSON"),
                         ('{"AccessKeyId": "hidden"}', "SecretAccessKey")):
        done = mayfly.run("--secret", "AWS_SECRET_ACCESS_KEY@aws.test", "true",
                          env=env | {"AWS_SECRET_ACCESS_KEY": value})
        assert_refused(done, words)
        assert "hidden" not in done.stderr


@pytest.mark.once
def test_an_aws_key_comes_from_the_hosts_three_variables(mayfly, tmp_path):
    """With no LD_PRELOAD, which would give the gateway every variable."""
    authority = Authority(tmp_path / "ca.pem")
    env = dict(zip(("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN"),
                   AWS.values()))
    assert mayfly.run("--secret", "AWS_SECRET_ACCESS_KEY@aws.test", "true", env=env).returncode == 0
    with Server(Web, authority.context("aws.test")) as api:
        policy = Governed(mayfly, commands=["*"], secrets={
            "aws": {"type": "aws", "from_env": "AWS_SECRET_ACCESS_KEY"}}, egress=[
            pinned("aws.test", api, secret="aws", ca_file=str(authority.path))])
        assert policy.run("curl", "-sS", "--aws-sigv4", "aws:amz:here:sqs", "-u", "a:b",
                          f"https://aws.test:{api.port}/", env=env)["stdout"] == "ok"
    headers = api.seen[0]["headers"]
    assert "=ASIAFIRST/" in headers["Authorization"]
    assert headers["X-Amz-Security-Token"] == "first-token"


@pytest.mark.no_vm
def test_an_aws_key_takes_no_header(mayfly):
    for secret, words in (({"type": "aws", "header": "A"}, "takes no"), ({"type": "gcp"}, '"aws"')):
        policy = governed(mayfly, secrets={"key": {"from_env": "KEY", **secret}})
        assert_refused(policy("run", "true"), words)
