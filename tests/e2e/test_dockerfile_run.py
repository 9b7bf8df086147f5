"""`mayfly image build` with a Dockerfile: the steps that start a VM."""

import hashlib
import json
import signal

import pytest

import oci
from dockerfiles import SMALL, Project, outcomes
from harness import descendants, is_running, wait_until
from upstreams import Authority, Server, Web, offline, pinned

CANARY = "the-real-value-of-the-secret"


@pytest.fixture
def project(fresh_mayfly):
    return Project(fresh_mayfly)


@pytest.mark.long_on_kvm
def test_a_step_runs_with_its_mounts_once(project):
    project.write({"src/a": "1"})
    text = """
        FROM base
        ARG A=argument B=argument
        ENV B=env
        WORKDIR /srv/w
        RUN --mount=source=src,target=m/src --mount=type=tmpfs,target=m/src/t \\
            --mount=type=cache,target=/var/cache/c --mount=from=base,source=/etc/group,target=g \\
            --mount=type=secret,id=absent <<EOF\n#!/bin/sh -e
            echo $A $B $(cat m/src/a) $(grep staff g) $(ls -A /) >seen
            touch m/src/t/x /var/cache/c/x; rm /bin/wget
            ! touch m/src/b\nEOF
    """
    result = project.build(text)
    assert project.added(result) == {
        "srv/w": "/",
        "srv/w/seen": "argument env 1 staff:x:50:app bin dev etc lib proc srv sys tmp usr var\n"}
    assert "bin/wget" not in oci.outline(project.mayfly, result["built"])
    assert "A=argument" not in result["built"]["env"]
    again = project.build(text + "CMD true", "--allow", "unneeded.test")
    assert again["built"]["digest"] == result["built"]["digest"]
    start, = project.events("start")
    assert start["id"] == result["steps"][-1]["sandbox"] and start["start"] == "cold"
    assert not list(project.mayfly.home.glob("templates/*"))


@pytest.mark.long
@pytest.mark.once
def test_only_the_steps_after_a_change_run(project):
    project.write({"lent": "1"})
    text = """FROM base
              RUN cat /proc/sys/kernel/random/uuid >/first
              ARG A=1
              USER app
              RUN --mount=target=/m,source=lent echo $A $(id -u) $(cat /m) %s >/tmp/last"""
    first = project.added(project.build(text % "a", size=()))
    assert first["tmp/last"] == "1 1000 1 a\n"
    for args, word, lent in (((), "b", "1"), (("--build-arg", "A=2"), "b", "1"), ((), "b", "2")):
        project.write({"lent": lent})
        result = project.build(text % word, *args)
        assert outcomes(result, "RUN") == ["cached", "done"]
        assert project.added(result) == {**first, "tmp/last": f"{1 + bool(args)} 1000 {lent} b\n"}
    assert len(project.events("start")) == 5
    assert project.added(project.build(text % "a", "--no-cache"))["first"] != first["first"]
    assert project.mayfly.output("cat /tmp/last", "--image", "built") == "1 1000 2 a\n"


@pytest.mark.once
def test_a_failure_names_its_line_and_the_hosts_that_it_needs(project):
    done = project("FROM base\nRUN wget http://a.test/; wget -Y off http://b.test/;"
                   " wget http://c.test:81/; echo -e 'x\\033]0;y'; exit 7")
    assert done.returncode == 7 and "    x\\u001b]0;y\n" in done.stderr
    assert done.stderr.splitlines()[-1] == (
        "mayfly: Dockerfile: line 2: the command exited with 7. The build was denied egress, and "
        "may need --allow a.test --allow b.test --allow c.test:81")
    assert oci.names(project.mayfly) == ["default", "base"]


@pytest.mark.long
@pytest.mark.once
def test_a_step_that_was_denied_runs_again_with_a_new_grant(project, tmp_path):
    with Server(Web) as server:
        url = f"http://web.test:{server.port}/"
        text = f"FROM base\nRUN wget -O /got {url} || echo denied >/got"
        grant = ("--allow", f"web.test:{server.port}=127.0.0.1")
        assert project.added(project.build(text)) == {"got": "denied\n"}
        assert outcomes(project.build(text), "RUN") == ["cached"]
        assert project.added(project.build(text, *grant, env=offline(tmp_path))) == {"got": "ok"}
        assert outcomes(project.build(text, *grant, "--allow", "more.test"), "RUN") == ["cached"]
        assert project.added(project.build(text, "--allow", "other.test")) == {"got": "denied\n"}
        closed = project.attempt(f"FROM base\nRUN --network=none wget {url}", *grant)
        assert closed["returncode"] == 1 and len(server.seen) == 1


@pytest.mark.long
@pytest.mark.once
def test_a_narrowed_build_does_not_find_what_the_whole_policy_fetched(project, tmp_path):
    with Server(Web) as server:
        (tmp_path / "policy.json").write_text(json.dumps({
            "version": 1, "engines": ["kvm", "qemu", "libvirt"], "images": ["base"],
            "commands": ["/bin/sh"], "inputs": [str(project.path)], "build": True,
            "limits": {"timeout": "10m"},
            "egress": [pinned("web.test", server), {"host": "other.test"}]}))
        text = f"FROM base\nRUN wget -O /got http://web.test:{server.port}/ || echo denied >/got"
        for narrowing, got in (((), "ok"), (("--allow", "other.test"), "denied\n")):
            result = project.build(text, "--policy", "policy.json", *narrowing,
                                   env=offline(tmp_path))
            assert project.added(result) == {"got": got}


@pytest.mark.long
@pytest.mark.once
def test_a_secret_is_used_and_never_seen(project, tmp_path):
    authority = Authority(tmp_path / "ca.pem")
    with Server(Web, authority.context("api.test")) as server:
        (tmp_path / "policy.json").write_text(json.dumps({
            "version": 1, "engines": ["kvm", "qemu", "libvirt"], "images": ["default"],
            "commands": ["/bin/sh"], "inputs": [str(project.path)], "build": True,
            "limits": {"timeout": "10m"}, "secrets": {"API_TOKEN": {"from_env": "VALUE"}},
            "egress": [pinned("api.test", server, secret="API_TOKEN",
                              ca_file=str(authority.path))]}))
        text = f"""
            FROM default
            RUN --mount=type=secret,id=api-token,required --mount=type=secret,id=API_TOKEN,env=T \\
                --mount=type=cache,target=/c stat -c %a /run/secrets/api-token && \\
                echo $T && cat /run/secrets/api-token && echo && \\
                curl -fsS -H "Authorization: Bearer $T" https://api.test:{server.port}/ >/got
        """
        done = project(text, "--policy", "policy.json", "--json", "--progress", "plain",
                       env={**offline(tmp_path), "VALUE": CANARY})
    assert done.returncode == 0, done.stderr
    assert server.seen[0]["headers"]["Authorization"] == f"Bearer {CANARY}"
    mode, variable, content = [line.strip() for line in done.stderr.splitlines()
                               if line.startswith("    ")]
    assert mode == "400" and variable == content and content.startswith("mayfly-placeholder-")
    assert "the cache at /c starts empty and is not kept" in done.stderr
    built = json.loads(done.stdout)["built"]
    layer = oci.tar_members(oci.tool("sqfs2tar", oci.layers_of(project.mayfly, built)[-1]))
    default = oci.tar_members(oci.tool("sqfs2tar", project.mayfly.program.parent
                                       / "lib/mayfly/default.sqfs"))
    assert {path: data for path, (_, data) in layer.items()
            if path not in default or default[path][1] != data} == {"got": b"ok"}
    assert not any(word in json.dumps(built["env"]) for word in ("placeholder", "proxy", "mayfly"))
    assert not any(CANARY.encode() in data for data in oci.store_files(project.mayfly).values())


@pytest.mark.long
def test_a_cache_mount_lasts_for_its_own_project_only(project):
    text = "FROM base\nUSER app\nRUN --mount=type=cache,target=/c,uid=1000 " \
           "echo x >>/c/n && cp /c/n /tmp/"
    assert project.added(project.build(text, name="app:1")) == {"tmp/n": "x\n"}
    assert project.added(project.build(text, "--no-cache", name="other")) == {"tmp/n": "x\nx\n"}
    moved = Project(project.mayfly, "moved")
    assert outcomes(moved.build(text, name="app:2"), "RUN") == ["cached"]
    stranger = Project(project.mayfly, "stranger")
    assert stranger.added(stranger.build(text, name="stranger")) == {"tmp/n": "x\n"}
    assert len(json.loads(project.mayfly("volume", "list", "--json").stdout)) == 2
    assert project.mayfly("image", "prune").returncode == 0
    assert json.loads(project.mayfly("volume", "list", "--json").stdout) == []


@pytest.mark.long
@pytest.mark.once
def test_add_fetches_a_url_through_egress(project, tmp_path):
    with Server(Web) as server:
        url = f"http://web.test:{server.port}"
        grant = ("--allow", f"web.test:{server.port}=127.0.0.1")
        checksum = "sha256:" + hashlib.sha256(b"ok").hexdigest()
        text = f"FROM base\nADD --checksum={checksum} {url}/a/name?query /srv"
        denied = project.attempt(text)
        assert denied["error"]["message"].endswith(f"--allow web.test:{server.port}")
        result = project.build(text, *grant, env=offline(tmp_path))
        assert project.added(result) == {"srv/name": "ok"}
        assert project.owners(result)["srv/name"] == "0:0 600"
        wider = project.build(text, *grant, "--allow", "more.test")
        assert outcomes(wider, "ADD") == ["cached"]
        assert project.attempt(text)["error"] == denied["error"]
        wrong = project.attempt(text.replace(checksum, "sha256:" + "0" * 64), *grant,
                                env=offline(tmp_path))
        assert f"has the checksum {checksum}" in wrong["error"]["message"]
        assert [request["path"] for request in server.seen] == ["/a/name?query"] * 2


@pytest.mark.long
@pytest.mark.once
def test_an_interrupted_build_keeps_its_finished_steps_and_its_name(project):
    project.build("FROM base")
    before = oci.stored(project.mayfly, "list")
    text = "FROM base\nRUN touch /first\n"
    project.write({"Dockerfile": text + "RUN --mount=type=cache,target=/c echo up; sleep 1000"})
    with project.mayfly.popen("image", "build", "built", *SMALL, project.path) as builder:
        assert "    up\n" in iter(builder.stderr.readline, "")
        others = descendants(builder.pid)
        sharing = project("FROM base\nRUN --mount=type=cache,target=/c touch /c/a", name="second")
        builder.send_signal(signal.SIGINT)
    assert builder.returncode == -signal.SIGINT
    assert sharing.returncode == 0 and "another build is using a cache" in sharing.stderr
    wait_until(lambda: not any(map(is_running, others)))
    assert oci.stored(project.mayfly, "list")[:3] == before
    assert outcomes(project.build(text), "RUN") == ["cached"]
    slow = project(text + "RUN echo last words; sleep 1000", "--timeout", "2s", "-q")
    assert (slow.returncode, slow.stderr.splitlines()) == (124, [
        "    last words", "mayfly: Dockerfile: line 3: the command timed out (--timeout 2s)"])


@pytest.mark.long
@pytest.mark.once
def test_an_emulated_step_has_one_cpu_unless_it_asks_for_more(project):
    text = "FROM base\nRUN grep -c ^processor /proc/cpuinfo >/count"
    for args, count in ((), "1\n"), (("--no-cache", "--cpus", "2"), "2\n"):
        result = project.build(text, "--engine", "qemu", *args, size=())
        assert project.added(result) == {"count": count}
