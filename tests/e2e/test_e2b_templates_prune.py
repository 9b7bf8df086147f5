"""A server's build, beside commands that free layers."""

import time

import pytest

import oci
from harness import wait_until
from test_e2b_templates import Build, serve

pytestmark = [pytest.mark.once, pytest.mark.long]


def test_a_build_outlives_its_base_and_a_prune(fresh_mayfly):
    def step(name):
        return {"type": "RUN", "args": [f"echo {name} >/tmp/{name}; echo in-{name}; sleep 4"]}

    with serve(fresh_mayfly) as server:
        build = Build(server, "app").start(step("one"), step("two"))
        build.await_line("in-one")
        assert fresh_mayfly("image", "remove", "busybox").returncode == 0
        wait_until(lambda: "in-two" in (now := build.status())["logs"]
                   or now["status"] != "building" or time.sleep(0.2))
        oci.stored(fresh_mayfly, "prune")
        assert build.failure() is None

        assert server.request("DELETE", "/templates/app").status == 204
        oci.stored(fresh_mayfly, "prune")
        assert not list(fresh_mayfly.home.glob("images/blobs/*"))
