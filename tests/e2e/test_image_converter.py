"""What holds once an image has taken over the converter, for which a test program stands in."""

import signal

import pytest

import oci
from catalogues import catalogue
from harness import BUILD, Mayfly, assert_refused
from oci import file, tar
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
    assert_refused(mayfly("image", "import", "stored", "-", input=""), "may not have")
    with scripted(lambda request: request.reply(200)) as server:
        for deed in ("stray", "early"):
            assert_refused(mayfly("image", "pull", f"{server.address}/{deed}"), "may not have")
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


BASE = tar(file("base", "1"))


@pytest.fixture
def registry(tmp_path):
    """Images on one base. Only `victim` has a harmless top layer."""
    hostile = [BASE, tar(file("exploit"))]
    with catalogue(tmp_path, victim=[BASE, tar(file("top", "2"))], plant=hostile, skip=hostile,
                   rewrite=hostile) as server:
        yield server.address


@pytest.mark.parametrize("deed, cause", [("skip", "may not have"), ("rewrite", "its digest")])
def test_a_later_blob_cannot_shape_an_earlier_layer(mayfly, registry, deed, cause):
    assert_refused(mayfly("image", "pull", f"{registry}/{deed}"), cause)
    assert oci.store_files(mayfly) == {}


def test_a_planted_layer_is_not_reused_by_another_image(mayfly, registry):
    """It claims that what it wrote is the bottom layer, after it has seen the hostile blob."""
    oci.stored(mayfly, "pull", f"{registry}/plant")
    honest = Mayfly(mayfly.home, mayfly.cwd)
    record = oci.stored(honest, "pull", f"{registry}/victim")
    assert oci.outline(honest, record) == {"base": "1", "top": "2"}
