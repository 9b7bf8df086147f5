"""How the command line names host paths, and shows a guest's text."""

import json
import pty

import pytest

from harness import all_shown, assert_refused

pytestmark = pytest.mark.once


@pytest.mark.no_vm
@pytest.mark.parametrize("given, host, guest", [
    (".:/task/p", "", "/task/p"),
    ("at 12:30:45", "at 12:30:45", "/task/at 12:30:45"),
    ("at 12:30:45:/a:b", "at 12:30:45", "/a:b"),
])
def test_a_colon_splits_at_the_shortest_path_that_exists(mayfly, tmp_path, given, host, guest):
    (tmp_path / ".:/task").mkdir(parents=True)
    (tmp_path / ".:/task/p").symlink_to(tmp_path.parent)
    (tmp_path / "at 12:30:45").touch()
    assert mayfly.run("--dry-run", "--audit", "log", "--in", given, "true").returncode == 0
    request = json.loads((tmp_path / "log").read_text().splitlines()[0])
    assert request["inputs"] == [{"host": str(tmp_path / host), "guest": guest}]


@pytest.mark.no_vm
@pytest.mark.parametrize("other", ["a/./same", "a//same", "link/same"])
def test_two_outputs_cannot_be_one_file(mayfly, tmp_path, other):
    (tmp_path / "a").mkdir()
    (tmp_path / "link").symlink_to("a")
    assert_refused(mayfly.run("--out", "f:a/same", "--out", f"g:{other}", "true"), "two outputs")


def test_a_result_cannot_steer_a_terminal(mayfly):
    text = "\x9b2J\u202e"
    master, terminal = pty.openpty()
    mayfly.run("--json", "printf", text, stdout=terminal)
    shown = all_shown(master, terminal)
    assert shown.isascii() and json.loads(shown)["stdout"] == text
    assert_refused(mayfly.run("--in", "a\u202e", "true"), "a\\u202e")
