"""What a hostile key can take through E2B's template API, beyond what its policy gives it."""

import os
import random
import socket

import pytest

import registries
from harness import wait_until
from oci import file, tar
from registries import AUTH, PASSWORD, USER, scripted
from test_e2b_templates import FOREVER, POLICY, Build, copy_of, events, serve
from test_image_pull import guarded_by

pytestmark = pytest.mark.once


def run(command, **fields):
    return {"type": "RUN", "args": [command], **fields}


def size_of(paths):
    return sum(path.stat().st_size for path in paths)


@pytest.mark.no_vm
def test_a_pull_stops_soon_after_the_quota(fresh_mayfly, tmp_path):
    layer = tar(file("a", random.Random(1).randbytes(6 << 20)))
    layout = registries.serving([layer], tmp_path / "image")
    with scripted(guarded_by(AUTH, layout)) as registry, \
            serve(fresh_mayfly, images=[f"{registry.address}/*"], pull=True,
                  sessions={"templates": {"max_size": "1M"}}) as server:
        own = {"type": "registry", "username": USER, "password": PASSWORD}
        build = Build(server, "a").start(fromImage=f"{registry.address}/app", fromImageRegistry=own)
        assert "far over the key's quota of 1M" in build.failure()


@pytest.mark.long
def test_steps_that_run_again_leave_no_layers_behind(fresh_mayfly):
    noise = run("busybox head -c 2000000 /dev/urandom >~/noise", force=True)
    with serve(fresh_mayfly) as server:
        sizes = []
        for _ in range(3):
            # A build that fails names no image, so only its steps can free anything.
            assert "'exit 1'" in Build(server, "a").start(noise, run("exit 1")).failure()
            sizes.append(size_of(fresh_mayfly.home.glob("images/blobs/*")))
        assert sizes[0] > 2000000 and sizes[2] < sizes[0] + 100000


@pytest.mark.long
def test_the_records_of_cached_steps_are_bounded(fresh_mayfly):
    data = tar(file("a", "x"))
    with serve(fresh_mayfly) as server:
        large = [{"type": "ENV", "args": [f"A{n}", "x" * 100000]} for n in range(4)]
        assert Build(server, "base").start(*large).failure() is None
        build = Build(server, "a")
        build.upload(data)
        assert build.start(*[copy_of(data)] * 60, fromTemplate="base").failure() is None
        assert size_of(fresh_mayfly.home.glob("images/**/*.json")) < 17 << 20


@pytest.mark.no_vm
def test_an_upload_that_stalls_keeps_no_replaced_copy(fresh_mayfly):
    def deleted():
        folder = f"/proc/{server.process.pid}/fd"
        links = [os.path.realpath(f"{folder}/{fd}") for fd in os.listdir(folder)]
        return [link for link in links if "/uploads/" in link and link.endswith("(deleted)")]

    if os.geteuid() != 0:
        pytest.skip("only root can list the server's descriptors")
    with serve(fresh_mayfly) as server:
        build, data = Build(server, "a"), b"x" * 1000
        assert build.upload(data).status == 200
        target = build.link(data)["url"].removeprefix(server.url)
        with socket.create_connection(server.address.split(":")) as stalled:
            head = f"PUT {target} HTTP/1.1\r\nHost: a\r\nContent-Length: 2\r\n\r\n"
            stalled.sendall(head.encode() + b"x")
            wait_until(lambda: len([*fresh_mayfly.home.glob("e2b/*/uploads/*")]) == 2)
            assert build.upload(data).status == 200
            assert deleted() == []


@pytest.mark.no_vm
def test_a_long_user_name_cannot_multiply_a_request(fresh_mayfly):
    homes = {"type": "ENV", "args": ["A", "$HOME" * 10000]}
    with serve(fresh_mayfly) as server:
        build = Build(server, "a").start({"type": "USER", "args": ["u" * 10000]}, homes)
        assert "name has at most" in build.failure()


@pytest.mark.long
def test_a_build_that_waits_gets_the_policy_of_its_turn(fresh_mayfly):
    with serve(fresh_mayfly) as server:
        first = Build(server, "a").start(FOREVER).await_line("running")
        queued = Build(server, "b").start(run("echo ran"))
        server.write_policy(POLICY | {"images": ["default"]})
        server.reload()
        assert server.request("DELETE", first.path).status == 204
        assert '"images"' in (queued.failure() or "it was built")
        assert events(server, "template")[-1]["action"] == "error"


@pytest.mark.long
def test_a_log_has_no_control_character(fresh_mayfly):
    with serve(fresh_mayfly) as server:
        command = r"printf 'a\033[1mb\302\2331mc\377d\n' # " + "\x1b[2J"
        build = Build(server, "a").start(run(command))
        assert build.failure() is None
        logs = build.status()["logs"]
        assert "a[1mb\\u009b1mc\ufffdd" in logs and "\x1b" not in "".join(logs)
