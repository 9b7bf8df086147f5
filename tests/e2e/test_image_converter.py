"""What holds once an image has taken over the converter, for which a test program stands in."""

import signal

import pytest

import oci
from harness import BUILD, assert_refused
from registries import scripted

pytestmark = pytest.mark.no_vm


@pytest.fixture
def mayfly(fresh_mayfly, tmp_path, monkeypatch):
    monkeypatch.setenv("DOCKER_CONFIG", str(tmp_path))
    (tmp_path / "lib/mayfly").mkdir(parents=True)
    oci.link_or_copy(BUILD / "tests/rogue_converter", tmp_path / "lib/mayfly/mayfly-convert")
    oci.link_or_copy(BUILD / "lib/mayfly/mayfly-fetch", tmp_path / "lib/mayfly/mayfly-fetch")
    fresh_mayfly.program = oci.link_or_copy(BUILD / "mayfly", tmp_path / "mayfly")
    return fresh_mayfly


@pytest.mark.parametrize("deed", ["exec", "core", "limit", "socket", "write", "pass"])
def test_a_call_outside_the_filter_kills_it(mayfly, deed):
    assert_refused(mayfly("image", "import", deed, "-", input=""), f"status {128 + signal.SIGSYS}")
    assert oci.store_files(mayfly) == {}


def test_it_gets_only_its_own_input(mayfly):
    assert_refused(mayfly("image", "import", "pack", "-", input=""), "may not have")
    with scripted(lambda request: request.reply(200)) as server:
        assert_refused(mayfly("image", "pull", f"{server.address}/stray"), "may not have")
    assert (server.seen, oci.store_files(mayfly)) == ([], {})


def test_it_cannot_vouch_for_bytes_that_lack_their_digest(mayfly):
    """A layer is parsed before its digest is known, so a registry could use it to take over."""
    data = bytes(3000000)
    with scripted(lambda request: request.reply(200, data)) as server:
        for deed in ("read", "peek"):
            done = mayfly("image", "pull", f"{server.address}/{deed}@{oci.digest(b'pinned')}")
            assert_refused(done, "digest")
        assert oci.store_files(mayfly) == {}
        oci.stored(mayfly, "pull", f"{server.address}/read@{oci.digest(data)}")
