"""`mayfly image pull`. Every registry here is on loopback."""

import base64
import json
import os
import pty
import random
import shutil
import socket
import threading

import pytest

import oci
import registries
from harness import all_shown, assert_refused, descendants, is_running, wait_until
from native_api import write_policy
from oci import ARCH, FOREIGN, file, tar, tool
from registries import AUTH, PASSWORD, USER, docker_registry, scripted

pytestmark = pytest.mark.once

NOISE = random.Random(1).randbytes(3000000)
LAYERS = [tar(file("a", "1"), file("b", NOISE)), tar(file(".wh.b"), file("c", "3"))]
TREE = {"a": "1", "c": "3"}


@pytest.fixture
def docker_config(tmp_path, monkeypatch):
    """Writes Docker's config file. Until then there is none, whatever the user has."""
    for name in "DOCKER_CONFIG", "XDG_CONFIG_HOME", "XDG_RUNTIME_DIR":
        monkeypatch.setenv(name, str(tmp_path))
    monkeypatch.delenv("REGISTRY_AUTH_FILE", raising=False)
    return lambda **config: (tmp_path / "config.json").write_text(json.dumps(config))


@pytest.fixture
def mayfly(fresh_mayfly, docker_config):
    return fresh_mayfly


@pytest.fixture(scope="module")
def tls(tmp_path_factory):
    return registries.make_certificate(tmp_path_factory.mktemp("tls"))


@pytest.fixture(scope="module")
def layout(tmp_path_factory):
    return registries.serving(LAYERS, tmp_path_factory.mktemp("layout"), config={"User": "app"})


def push(path, name, *options):
    tool("skopeo", "--insecure-policy", "copy", "--all", "--dest-tls-verify=false", *options,
         f"oci:{path}", f"docker://{name}")


@pytest.fixture(scope="module")
def storage(tmp_path_factory):
    return tmp_path_factory.mktemp("storage")


@pytest.fixture(scope="module")
def registry(tmp_path_factory, storage, layout):
    """An open docker-registry whose storage holds team/app:1."""
    with docker_registry(tmp_path_factory.mktemp("registry"), storage) as address:
        push(layout.path, f"{address}/team/app:1")
        yield address


def pulled(mayfly, name, *args, **options):
    record = oci.stored(mayfly, "pull", name, *args, **options)
    assert oci.outline(mayfly, record) == TREE
    return record


def refused(mayfly, name, *words, **options):
    before = oci.store_files(mayfly)
    done = mayfly("image", "pull", name, **options)
    assert_refused(done, *words)
    assert oci.store_files(mayfly) == before
    return done.stderr


@pytest.mark.no_vm
def test_by_tag_and_by_digest(mayfly, registry, layout):
    record = pulled(mayfly, f"{registry}/team/app:1")
    manifest = layout.entries[0]["digest"]
    assert (record["user"], record["manifest_digest"]) == ("app", manifest)
    assert pulled(mayfly, f"{registry}/team/app:x@{manifest}")["digest"] == record["digest"]
    assert oci.stored(mayfly, "import", "local", layout.path)["digest"] == record["digest"]
    assert oci.names(mayfly) == [
        "default", f"{registry}/team/app:1", f"{registry}/team/app@{manifest}", "local"]


@pytest.mark.no_vm
@pytest.mark.parametrize("options", [["--format", "v2s2"], ["--dest-compress-format", "zstd"]],
                         ids=["docker", "zstd"])
def test_an_index_of_platforms(mayfly, registry, tmp_path, options):
    made = oci.Layout(tmp_path / "image")
    layers = [tar(file("a", "1"), file(".wh." + options[1])), tar(file("c", "3"))]
    made.tag(made.index(**{
        f"linux_{FOREIGN}": made.image([tar(file("other"))], architecture=FOREIGN, pack=bytes),
        f"linux_{ARCH}": made.image(layers, pack=bytes)}))
    push(made.path, f"{registry}/{options[1]}", *options)
    pulled(mayfly, f"{registry}/{options[1]}")


@pytest.mark.no_vm
def test_a_wrong_architecture_fetches_no_layer(mayfly, tmp_path):
    foreign = registries.serving(LAYERS, tmp_path / "image", architecture=FOREIGN)
    with scripted(lambda request: request.reply(200, request.content(foreign))) as server:
        refused(mayfly, f"{server.address}/app", "wrong architecture", FOREIGN)
    assert len(server.seen) == 2


@pytest.mark.no_vm
def test_what_a_registry_lacks(mayfly, registry):
    refused(mayfly, f"{registry}/team/app:2", "team/app:2", "404", "manifest unknown")
    refused(mayfly, f"{registry}/team/other", "404")


@pytest.mark.no_vm
def test_nothing_listens(mayfly):
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{unheard.getsockname()[1]}"
        refused(mayfly, f"{address}/app", "cannot fetch from " + address)


@pytest.mark.no_vm
@pytest.mark.parametrize("part", ["manifest", "config", "layer"])
def test_corruption_in_the_registry(mayfly, registry, storage, layout, tmp_path, part):
    manifest = layout.read(layout.entries[0])
    digits = {"manifest": layout.entries[0], "config": manifest["config"],
              "layer": manifest["layers"][0]}[part]["digest"][7:]
    shutil.copytree(storage, tmp_path / "storage")
    blob = tmp_path / f"storage/docker/registry/v2/blobs/sha256/{digits[:2]}/{digits}/data"
    data = blob.read_bytes()
    blob.write_bytes(data[:-9] + bytes(9) if part == "layer" else data.replace(b" ", b"\t", 1))
    with docker_registry(tmp_path, tmp_path / "storage") as address:
        refused(mayfly, f"{address}/team/app@{layout.entries[0]['digest']}", "corrupt")
        refused(mayfly, f"{address}/team/app:1", "corrupt")


@pytest.fixture(scope="module")
def guarded(tmp_path_factory, registry, storage):
    """The same storage, behind a password."""
    folder = tmp_path_factory.mktemp("guarded")
    (folder / "users").write_bytes(tool("htpasswd", "-Bbn", USER, PASSWORD))
    auth = {"htpasswd": {"realm": "test", "path": str(folder / "users")}}
    with docker_registry(folder, storage, auth=auth) as address:
        yield address


@pytest.mark.no_vm
def test_basic_auth(mayfly, guarded, docker_config, tmp_path):
    name = f"{guarded}/team/app:1"
    refused(mayfly, name, "needs credentials", f"docker login {guarded}")
    docker_config(auths={guarded: {"username": USER, "password": "wrong-secret"}})
    assert "wrong-secret" not in refused(mayfly, name, "refused the credentials")
    docker_config(auths={"127.0.0.1:1": {"auth": AUTH}})
    refused(mayfly, name, "needs credentials")
    (tmp_path / "config.json").unlink()
    tool("skopeo", "login", "--tls-verify=false", "-u", USER, "-p", PASSWORD,
         "--authfile", tmp_path / "home/.docker/config.json", guarded)
    pulled(mayfly, name, env={"DOCKER_CONFIG": "", "HOME": str(tmp_path / "home")})


@pytest.mark.no_vm
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_file_saved_on_windows(mayfly, guarded, tmp_path, encoding):
    text = json.dumps({"auths": {guarded: {"auth": AUTH}}}, indent=2)
    (tmp_path / "config.json").write_text(text, encoding, newline="\r\n")
    pulled(mayfly, f"{guarded}/team/app:1")


@pytest.mark.no_vm
def test_a_broken_config_file_matters_only_when_it_is_needed(mayfly, registry, guarded, tmp_path):
    (tmp_path / "config.json").write_text('{"auths": ')
    pulled(mayfly, f"{registry}/team/app:1")
    refused(mayfly, f"{guarded}/team/app:1", str(tmp_path / "config.json"))


@pytest.mark.no_vm
def test_credential_helpers(mayfly, guarded, docker_config, tmp_path, monkeypatch):
    secret = json.dumps({"Username": USER, "Secret": PASSWORD})
    for helper, script in {
        "good": f"[ \"$1 $(cat)\" = 'get {guarded}' ] && printf %s '{secret}'",
        "empty": "echo credentials not found in native keychain; exit 1",
        "locked": "echo the keyring is locked; exit 1",
    }.items():
        (tmp_path / f"docker-credential-{helper}").write_text("#!/bin/sh\n" + script)
        (tmp_path / f"docker-credential-{helper}").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    name = f"{guarded}/team/app:1"
    for config in ({"credsStore": "good", "auths": {guarded: {}}},
                   {"credsStore": "locked", "credHelpers": {guarded: "good"}},
                   {"credsStore": "empty", "auths": {guarded: {"auth": AUTH}}}):
        docker_config(**config)
        pulled(mayfly, name)
    for helper, cause in [("locked", "the keyring is locked"), ("absent", "not in PATH"),
                          ("empty", "docker login")]:
        docker_config(credsStore=helper)
        refused(mayfly, name, cause)


def test_a_helpers_answer_is_trimmed_and_its_daemon_ended(mayfly, guarded, docker_config, tmp_path,
                                                          monkeypatch):
    """The daemon keeps the helper's stdout open."""
    answer = json.dumps({"Username": f"{USER} ", "Secret": f"{PASSWORD}\r\n"})
    (tmp_path / "answer").write_text(answer + "\r\n", "utf-8-sig")
    (tmp_path / "docker-credential-own").write_text(f"""#!/bin/sh
        cd {tmp_path}; setsid sleep 600 & echo $! >daemon; cat answer""")
    (tmp_path / "docker-credential-own").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    docker_config(credsStore="own")
    pulled(mayfly, f"{guarded}/team/app:1")
    assert not is_running(int((tmp_path / "daemon").read_text()))


def test_a_password_is_sent_only_for_its_own_path(mayfly, layout, docker_config):
    def answer(request):
        if request.headers.get("Authorization") == "Basic " + AUTH:
            return request.reply(200, request.content(layout))
        request.reply(401, WWW_Authenticate='Basic realm="x"')

    with scripted(answer) as server:
        host, other = server.address, {"username": "other", "password": "other"}
        docker_config(auths={f"{host}/a": other, f"{host}/team": other,
                             f"{host}/team-b": {"auth": AUTH}})
        pulled(mayfly, f"{host}/team-b/x")
        refused(mayfly, f"{host}/team-c/x", "needs credentials")
    assert {auth for _, auth, _ in server.seen} == {None, "Basic " + AUTH}


@pytest.mark.no_vm
def test_token_auth_over_tls(mayfly, registry, storage, tls, docker_config, tmp_path, monkeypatch):
    def issue(request):
        assert request.fields["service"] == "the registry"
        token = registries.sign_token(tls, request.fields["scope"])
        if request.command == "POST" and request.fields["refresh_token"] == "a&b":
            request.reply(200, {"access_token": token})
        elif request.headers.get("Authorization") == "Basic " + AUTH:
            request.reply(200, {"token": token})
        else:
            request.reply(401, {"details": "who are you?"})

    with scripted(issue, tls) as issuer, docker_registry(tmp_path, storage, tls, auth={"token": {
        "realm": f"https://{issuer.address}/token", "service": "the registry", "issuer": "test",
        "rootcertbundle": str(tls[0])}}
    ) as address:
        name = f"{address}/team/app:1"
        refused(mayfly, name, "cannot trust", "SSL_CERT_FILE")
        monkeypatch.setenv("SSL_CERT_FILE", str(tls[0]))
        refused(mayfly, name, "needs credentials", "who are you?")
        ready = registries.sign_token(tls, "repository:team/app:pull")
        for entry, asked in [({"auth": AUTH}, 1), ({"identitytoken": "a&b"}, 1),
                             ({"registrytoken": ready}, 0)]:
            issuer.seen.clear()
            docker_config(auths={f"https://{address}/v2/": entry})
            pulled(mayfly, name)
            assert len(issuer.seen) == asked
            assert mayfly("image", "remove", name).returncode == 0


@pytest.mark.no_vm
def test_anonymous_tokens_that_run_out(mayfly, layout):
    tokens = []

    def answer(request):
        if request.route == "/token":
            tokens.append(f"t{len(request.server.seen)}")
            request.reply(200, {"token": tokens[-1]})
        elif tokens and request.headers.get("Authorization") == "Bearer " + tokens.pop():
            request.reply(200, request.content(layout))
        else:
            realm = f"http://{request.server.address}/token?x=1"
            request.reply(401, WWW_Authenticate=f'Bearer realm="{realm}",scope="a:b:pull,push"')

    with scripted(answer) as server:
        pulled(mayfly, f"{server.address}/app")
    assert [auth for path, auth, _ in server.seen if path == "/token"] == [None] * 4


@pytest.mark.no_vm
def test_credentials_never_follow_a_redirect_to_another_host(mayfly, layout, docker_config):
    def front(request):
        if request.headers.get("Authorization") != "Basic " + AUTH:
            request.reply(401, WWW_Authenticate='Basic realm="x"')
        elif request.route.startswith("/v2/"):
            request.reply(302, b"moved", Location="/own" + request.path)
        else:
            request.reply(307, Location=f"http://{other.address}{request.path}?signature=secret")

    with scripted(lambda request: request.reply(200, request.content(layout))) as other, \
            scripted(front) as server:
        docker_config(auths={server.address: {"auth": AUTH}})
        pulled(mayfly, f"{server.address}/app:1")
        other.answer = lambda request: request.reply(
            401, WWW_Authenticate=f'Bearer realm="http://{other.address}/token"')
        assert "secret" not in refused(mayfly, f"{server.address}/app:2", "redirects", "401")
    assert [auth for _, auth, _ in other.seen] == [None] * 5


def guarded_by(auth, layout, scheme="Basic"):
    """A registry's answers, for a client with that password. With None, anyone gets a token."""
    basic = auth and "Basic " + auth

    def answer(request):
        sent = request.headers.get("Authorization")
        if request.route == "/token":
            request.reply(200 if sent == basic else 401, {"token": request.fields["scope"]})
        elif sent == (basic if scheme == "Basic" else
                      f"Bearer repository:{request.route[4:].rsplit('/', 2)[0]}:pull"):
            request.reply(200, request.content(layout))
        else:
            request.reply(401, WWW_Authenticate=f'{scheme} realm="http://{request.server.address}'
                                                '/token"')
    return answer


def sent_to(server):
    return {auth for _, auth, _ in server.seen if auth and auth.startswith("Basic")}


OTHER_AUTH = base64.b64encode(b"bob:other").decode()


@pytest.mark.no_vm
@pytest.mark.parametrize("auth, scheme", [(None, "Bearer"), (OTHER_AUTH, "Bearer"),
                                          (OTHER_AUTH, "Basic")])
def test_a_redirect_to_a_registry_that_wants_its_own_login(mayfly, layout, docker_config, auth,
                                                           scheme):
    def front(request):
        if request.headers.get("Authorization") != "Basic " + AUTH:
            return request.reply(401, WWW_Authenticate='Basic realm="x"')
        moved = request.path.replace("/app/", "/prod/app/")
        request.reply(307, Location=f"http://{other.address}{moved}")

    with scripted(guarded_by(auth, layout, scheme)) as other, scripted(front) as server:
        docker_config(auths={server.address: {"auth": AUTH},
                             other.address + "/prod": {"auth": auth}})
        pulled(mayfly, f"{server.address}/app:1")
        assert sent_to(other) == ({"Basic " + auth} if auth else set())
        assert {auth for _, auth, _ in server.seen} == {None, "Basic " + AUTH}
        other.answer = guarded_by("wrong", layout, scheme)
        refused(mayfly, f"{server.address}/app:2", "401")


def redirect_to(address):
    return lambda request: request.reply(307, Location=f"http://{address}{request.route}")


@pytest.mark.no_vm
def test_plain_http_does_not_expose_another_registrys_password(mayfly, layout, docker_config):
    """Whoever is on the network can forge both the redirect and the 401. 0.0.0.0 reaches our own
    listener, but is not a loopback address."""
    with scripted(guarded_by(OTHER_AUTH, layout)) as other:
        outside = f"0.0.0.0:{other.server_port}"
        docker_config(auths={outside: {"auth": OTHER_AUTH}})
        with scripted(redirect_to(outside)) as front:
            pull = ["image", "pull", f"{front.address}/app", "--plain-http"]
            done = mayfly(*pull, env={"no_proxy": "*"})
            assert other.seen and sent_to(other) == set()
            assert_refused(done, "redirects", "401")
            other.answer = guarded_by(None, layout, "Bearer")
            other.address = outside
            assert mayfly(*pull, env={"no_proxy": "*"}).returncode == 0


@pytest.mark.no_vm
def test_under_a_policy_a_redirect_does_not_borrow_a_mirrors_password(mayfly, layout, docker_config,
                                                                      hosts_toml):
    """The mirror lacks this registry's `app`, but has a private one of another registry."""
    def answer(request):
        return request.reply(404) if "ns" in request.fields else guarded_by(AUTH, layout)(request)

    with scripted(answer) as mirror, scripted(redirect_to(mirror.address)) as granted:
        docker_config(auths={mirror.address: {"auth": AUTH}})
        hosts_toml("_default", f'[host."http://{mirror.address}"]')
        write_policy(mayfly, "policy.json", images=[f"{granted.address}/*"], pull=True,
                     commands=["*"])
        done = mayfly.run("--policy", "policy.json", "--image", f"{granted.address}/app", "--", "x")
    assert sent_to(mirror) == set()
    assert_refused(done, "redirects", "401")


@pytest.mark.no_vm
@pytest.mark.parametrize("variable", ["XDG_RUNTIME_DIR", "XDG_CONFIG_HOME", "REGISTRY_AUTH_FILE"])
def test_podmans_login(mayfly, guarded, docker_config, tmp_path, variable):
    docker_config(auths={"elsewhere.example": {"auth": OTHER_AUTH}})
    written = tmp_path / "podman/containers/auth.json"
    tool("skopeo", "login", "--tls-verify=false", "--authfile", written, "-u", USER, "-p", PASSWORD,
         guarded)
    refused(mayfly, f"{guarded}/team/app:1", "needs credentials")
    value = written if variable == "REGISTRY_AUTH_FILE" else written.parent.parent
    pulled(mayfly, f"{guarded}/team/app:1", env={variable: str(value)})


@pytest.fixture
def hosts_toml(tmp_path):
    def write(registry, text, encoding="utf-8"):
        path = tmp_path / "containerd/certs.d" / registry / "hosts.toml"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text, encoding)
    return write


@pytest.mark.no_vm
def test_mirrors_are_tried_in_order_with_their_own_credentials(mayfly, layout, docker_config,
                                                               hosts_toml):
    with socket.socket() as unheard, scripted(lambda request: request.reply(404)) as empty, \
            scripted(guarded_by(OTHER_AUTH, layout)) as mirror, \
            scripted(guarded_by(AUTH, layout)) as origin:
        unheard.bind(("127.0.0.1", 0))
        docker_config(auths={origin.address: {"auth": AUTH}, mirror.address: {"auth": OTHER_AUTH}})
        hosts_toml(origin.address, f"""# mirrors
            [host."http://127.0.0.1:{unheard.getsockname()[1]}"]
            [host.'http://{empty.address}/cache']  # a comment
              capabilities = [
                "pull", "resolve",
              ]
              header = {{ x-team = ["a", "b"] }}
            [host."http://{mirror.address}"]
            """.replace("\n", "\r\n"), "utf-8-sig")
        pulled(mayfly, f"{origin.address}/app:1")
        assert origin.seen == [] and sent_to(mirror) == {"Basic " + OTHER_AUTH}
        assert empty.seen[0] == ("/cache/v2/app/manifests/1", None, None)

        docker_config(auths={origin.address: {"auth": AUTH}})
        pulled(mayfly, f"{origin.address}/app:2")
        assert sent_to(origin) == {"Basic " + AUTH}
        assert sent_to(mirror) == {"Basic " + OTHER_AUTH} and sent_to(empty) == set()


@pytest.mark.no_vm
def test_a_mirror_that_may_not_resolve_gets_no_tag(mayfly, layout, hosts_toml):
    def answer(request):
        namespaces.append(request.fields.get("ns"))
        request.reply(200, request.content(layout))

    namespaces = []
    with scripted(answer) as mirror, scripted(answer) as origin:
        hosts_toml("_default", f'[host."http://{mirror.address}"]\ncapabilities = ["pull"]')
        pulled(mayfly, f"{origin.address}/app:1")
    assert [route for route, _, _ in origin.seen] == ["/v2/app/manifests/1"]
    assert namespaces == [None] + [origin.address] * 3


@pytest.mark.no_vm
def test_a_server_replaces_the_registry(mayfly, layout, tls, hosts_toml):
    with scripted(lambda request: request.reply(200, request.content(layout)), tls) as server, \
            scripted(lambda request: request.reply(404)) as origin:
        settings = f'server = "{server.address}/v2/proxy"\noverride_path = true\n'
        hosts_toml(origin.address, settings)
        refused(mayfly, f"{origin.address}/app:1", "cannot trust")
        hosts_toml(origin.address, settings + f'ca = "{tls[0]}"')
        pulled(mayfly, f"{origin.address}/app:1")
        hosts_toml(origin.address, settings + "ca = oops")
        refused(mayfly, f"{origin.address}/app:2", "hosts.toml", "line 3")
    assert server.seen[0][0] == "/v2/proxy/app/manifests/1" and origin.seen == []


@pytest.mark.no_vm
def test_dockers_mirror_of_the_hub(mayfly, layout, tmp_path):
    """The proxy is ours, so that even a fault here could not dial out."""
    with scripted(lambda request: request.reply(200, request.content(layout))) as mirror:
        (tmp_path / "docker").mkdir()
        (tmp_path / "docker/daemon.json").write_text(
            json.dumps({"registry-mirrors": [f"http://{mirror.address}/"]}))
        pulled(mayfly, "python:3", env={"https_proxy": f"http://{mirror.address}", "no_proxy": "",
                                        "NO_PROXY": ""})
    assert mirror.seen[0][0] == "/v2/library/python/manifests/3"


@pytest.mark.no_vm
@pytest.mark.parametrize("location, cause", [
    ("/again", "more than 10"), ("file:///dev/null", "not an HTTP"),
])
def test_redirects_that_are_not_followed(mayfly, location, cause):
    with scripted(lambda request: request.reply(302, Location=location)) as server:
        refused(mayfly, f"{server.address}/app", cause)


@pytest.mark.no_vm
def test_plain_http_needs_loopback_or_the_option(mayfly, layout):
    """0.0.0.0 reaches our own listener, but is not a loopback address."""
    direct = {"no_proxy": "*"}
    with scripted(lambda request: request.reply(200, request.content(layout))) as server:
        outside = f"0.0.0.0:{server.server_port}"
        refused(mayfly, f"{outside}/app", "--plain-http", env=direct)
        with scripted(lambda request: request.reply(302, Location=f"http://{outside}/")) as front:
            refused(mayfly, f"{front.address}/app", "without TLS", env=direct)
        assert server.seen == []
        pulled(mayfly, f"{outside}/app", "--plain-http", env=direct)


@pytest.mark.no_vm
def test_a_token_service_without_tls_must_be_on_the_registrys_host(mayfly, layout, docker_config):
    def answer(request):
        if request.headers.get("Authorization") == "Bearer t":
            return request.reply(200, request.content(layout))
        request.reply(401, WWW_Authenticate=f'Bearer realm="http://{realm}/token"')

    with scripted(lambda request: request.reply(200, {"token": "t"})) as issuer, \
            scripted(answer) as server:
        outside, realm = f"0.0.0.0:{server.server_port}", issuer.address
        docker_config(auths={outside: {"auth": AUTH}})
        done = mayfly("image", "pull", f"{outside}/app", "--plain-http", env={"no_proxy": "*"})
        assert_refused(done, realm, "own host")
        assert issuer.seen == []
        realm = f"0.0.0.0:{issuer.server_port}"
        pulled(mayfly, f"{outside}/app", "--plain-http", env={"no_proxy": "*"})


@pytest.mark.no_vm
def test_passing_faults_are_retried(mayfly, layout):
    faults = [lambda request: request.reply(503), lambda request: request.reply(200, b"{}", cut=0),
              lambda request: request.reply(429, Retry_After=1)]

    def answer(request):
        return faults.pop(0)(request) if faults else request.reply(200, request.content(layout))

    with scripted(answer) as server:
        pulled(mayfly, f"{server.address}/app")
    assert faults == []


@pytest.mark.no_vm
@pytest.mark.parametrize("headers, tries", [({}, 5), ({"Retry_After": 3600}, 1)])
def test_retries_end(mayfly, headers, tries):
    body = {"errors": [{"message": "slow down\x1b[2J"}]}
    with scripted(lambda request: request.reply(429, body, **headers)) as server:
        refused(mayfly, f"{server.address}/app", "429: slow down?[2J")
    assert len(server.seen) == tries


@pytest.mark.no_vm
@pytest.mark.parametrize("ranges", [True, False])
def test_a_broken_download_carries_on(mayfly, layout, ranges):
    cuts = [1000000, 1500000]

    def answer(request):
        data = request.content(layout)
        start = int(request.headers.get("Range", "bytes=0-")[6:-1]) if ranges else 0
        headers = {"Content_Range": f"bytes {start}-{len(data) - 1}/{len(data)}"} if start else {}
        cut = cuts.pop(0) if cuts and len(data) > len(NOISE) else None
        request.reply(206 if start else 200, data[start:], cut, **headers)

    with scripted(answer) as server:
        pulled(mayfly, f"{server.address}/app")
    assert [asked for _, _, asked in server.seen if asked] == [
        "bytes=1000000-", "bytes=2500000-" if ranges else "bytes=1500000-"]


@pytest.mark.no_vm
@pytest.mark.parametrize("endless, cause", [("manifest", "8 MiB"), ("layer", "longer than")])
def test_an_endless_answer(mayfly, layout, endless, cause):
    def answer(request):
        data = request.content(layout)
        if endless == "layer" and len(data) < len(NOISE):
            return request.reply(200, data)
        request.reply(200, data, Content_Length=1 << 50)
        while True:
            request.wfile.write(bytes(65536))

    with scripted(answer) as server:
        refused(mayfly, f"{server.address}/app", cause)


@pytest.mark.no_vm
@pytest.mark.parametrize("body, cause", [
    (b"<html>Sign in</html>", "not a manifest"),
    ({"schemaVersion": 1, "fsLayers": []}, "schema 1"),
    ({"config": {"mediaType": "application/vnd.cncf.helm.config.v1+json"}, "layers": []}, "helm"),
    ({"manifests": [{"digest": "sha256:../../other", "size": 1}]}, "not a SHA-256"),
])
def test_an_answer_that_is_no_image(mayfly, body, cause):
    with scripted(lambda request: request.reply(200, body)) as server:
        refused(mayfly, f"{server.address}/app", cause)


@pytest.mark.no_vm
def test_pulling_again_fetches_only_what_changed(mayfly, tmp_path):
    moving = registries.serving(LAYERS, tmp_path / "image")
    with scripted(lambda request: request.reply(200, request.content(moving))) as server:
        name = f"{server.address}/app"
        first = pulled(mayfly, name)
        server.seen.clear()
        assert (pulled(mayfly, name), len(server.seen)) == (first, 1)

        blob = oci.blob_of(mayfly, first)
        blob.chmod(0o644)
        blob.write_bytes(bytes(first["size"]))
        pulled(mayfly, name)

        moving.tag(moving.image([tar(file("new"))]))
        assert oci.outline(mayfly, oci.stored(mayfly, "pull", name)) == {"new": ""}
        assert not blob.exists()


@pytest.mark.no_vm
def test_a_killed_pull_leaves_nothing(mayfly, layout):
    stalled, release = threading.Event(), threading.Event()

    def answer(request):
        data = request.content(layout)
        request.reply(200, data, 2000000)
        if len(data) > len(NOISE):
            stalled.set()
            release.wait()

    with scripted(answer) as server, mayfly.popen("image", "pull", f"{server.address}/app") as pull:
        wait_until(stalled.is_set)
        helpers = descendants(pull.pid)
        pull.kill()
        wait_until(lambda: not any(map(is_running, helpers)), 20)
        release.set()
    assert (len(helpers), oci.store_files(mayfly)) == (3, {})


@pytest.mark.no_vm
@pytest.mark.parametrize("verb", ["pull", "import"])
@pytest.mark.parametrize("options, shown", [([], True), (["--quiet"], False)])
def test_progress_on_a_terminal(mayfly, registry, layout, verb, options, shown):
    ours, theirs = pty.openpty()
    source = [layout.path] if verb == "import" else []
    done = mayfly("image", verb, f"{registry}/team/app:1", *source, *options, stderr=theirs,
                  env={"TERM": "xterm"})
    drawn = all_shown(ours, theirs)
    assert done.returncode == 0
    if shown:
        assert b"[####################] 100% of 2.9 MiB" in drawn and drawn.endswith(b"\r\x1b[K")
        assert max(map(len, drawn.replace(b"\x1b[K", b"").split(b"\r"))) < 80
    else:
        assert (drawn, done.stdout) == (b"", "")
