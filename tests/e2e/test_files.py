"""--in, --out and --changes."""

import base64
import hashlib
import json
import os
import random
import socket

import pytest
from harness import assert_refused
from trees import describe, make_project, read_files, skipped, write_files

BARE_REPOSITORY = {"HEAD": "mine", "objects/x": "mine", "refs/x": "mine"}


def sha256(data):
    return hashlib.sha256(data).hexdigest()


@pytest.mark.once
def test_script_keeps_its_mode_and_time(mayfly, tmp_path):
    script = tmp_path / "tool.sh"
    script.write_text('#!/bin/sh\nstat -c "%a %Y %U" "$0"; touch "$0"\n')
    script.chmod(0o755)
    os.utime(script, (0, 1500000000))
    done = mayfly.run("--user", "user", "--in", script, "./tool.sh")
    assert (done.stdout, done.stderr) == ("755 1500000000 user\n", "")


@pytest.mark.long_on_kvm
def test_sizes_survive_both_ways(mayfly, tmp_path):
    files = {f"f{size}": random.Random(size).randbytes(size) for size in (0, 4096, 65537, 15000000)}
    copies = []
    for name, data in files.items():
        (tmp_path / name).write_bytes(data)
        copies += ["--in", name, "--out", f"{name}:back/{name}"]
    result = mayfly.json(*copies, "--timeout", "4m", "md5sum", *files)
    assert result["stdout"].split()[::2] == [hashlib.md5(d).hexdigest() for d in files.values()]
    assert result["files"] == [
        {"path": name, "size": len(data), "sha256": sha256(data)} for name, data in files.items()]
    assert all((tmp_path / "back" / name).read_bytes() == data for name, data in files.items())


def test_project_is_the_same_tree_both_ways(mayfly, tmp_path, monkeypatch):
    make_project(tmp_path / "project")
    monkeypatch.chdir(tmp_path / "project")
    with socket.socket(socket.AF_UNIX) as daemon:
        daemon.bind("daemon.sock")
    os.mkfifo("queue")
    expected = describe(tmp_path / "project")
    del expected["daemon.sock"], expected["queue"], expected["absolute"]

    result = mayfly.result("cp -a project copy", "--in", "project/", "--out", "copy")
    assert result["ok"] and describe(tmp_path / "copy") == expected
    assert result["skipped"] == [
        {"path": "copy/absolute", "reason": "link_leads_out", "direction": "out"},
        {"path": "/task/project/daemon.sock", "reason": "special_file", "direction": "in"},
        {"path": "/task/project/queue", "reason": "special_file", "direction": "in"}]
    assert (tmp_path / "copy/sparse").stat().st_blocks < 1024
    listed = {base64.b64decode(file["path_base64"]) if "path_base64" in file
              else file["path"].encode(): file["sha256"] for file in result["files"]}
    assert listed == {b"copy/" + os.fsencode(path): sha256(content[0])
                      for path, (_, _, content) in expected.items() if isinstance(content, tuple)}


@pytest.mark.once
def test_ways_to_name_the_two_ends(mayfly, tmp_path):
    write_files(tmp_path, {"a": "1", "at 10:00": "2", "dir/b": "3", "work/c": "4", "work/old": ""})
    (tmp_path / "link").symlink_to("a")
    args = ["--in", "../a:/new/deep/x", "--in", "../a:/opt/", "--in", "../a:rel", "--in", "../link",
            "--in", "../at 10:00", "--in", "../at 10:00:/opt/y", "--in", "../dir:/bin", "--in", ".",
            "--in", "/dev/stdin:piped", "--workdir", "/srv", "--out", "all:old",
            "--out", r"/task/at 10\:00", "--out", "/task/last", "--out", "/proc/version:x/y/z"]
    script = """cat /new/deep/x /opt/a rel /task/link /task/at* /opt/y /usr/bin/b /task/work/c \
        piped >all; ln -s /srv/rel /task/last"""
    mayfly.output(script, *args, cwd=tmp_path / "work", input="5")
    files = read_files(tmp_path / "work")
    assert files.pop("x/y/z").startswith("Linux")
    assert files == {"c": "4", "old": "111122345", "at 10:00": "2", "last": "1"}


@pytest.mark.once
def test_exclude_applies_both_ways(mayfly, tmp_path):
    names = ["a.py", "a.pyc", "lib/node_modules/x", "build/x", "lib/build", "docs/tmp/x", "tmp/x"]
    write_files(tmp_path / "p", dict.fromkeys(names, ""))
    globs = [f"--exclude={glob}" for glob in ["*.pyc", "node_modules", "build/", "./docs/tmp"]]
    script = "cd p; find . -type f | sort; touch new.py new.pyc"
    seen = mayfly.output(script, "--in", "p", "--out", "p:q", *globs)
    assert seen.split() == ["./a.py", "./lib/build", "./tmp/x"]
    assert set(read_files(tmp_path / "q")) == {"a.py", "lib/build", "tmp/x", "new.py"}


@pytest.mark.once
def test_missing_output_is_an_error_and_the_rest_come_back(mayfly, tmp_path):
    result = mayfly.result("echo hi; echo 1 >here", "--out", "absent:new/absent", "--out", "here")
    assert (result["status"], result["ok"], result["returncode"]) == ("error", False, 125)
    assert result["error"]["code"] == "output_missing" and "absent" in result["error"]["message"]
    assert result["stdout"] == "hi\n" and os.listdir(tmp_path) == ["here"]


@pytest.mark.once
def test_failed_command_keeps_its_status_and_returns_its_files(mayfly, tmp_path):
    done = mayfly.sh("echo 1 >log; exit 3", "--out", "log", "--out", "report")
    assert_refused(done, "report", "does not exist", status=3)
    assert read_files(tmp_path) == {"log": "1\n"}


@pytest.mark.no_vm
def test_places_that_are_refused_before_the_task_runs(mayfly, tmp_path):
    write_files(tmp_path, {"full/file": "", "repo/.git/hooks/sample": "", "tree/.git": ""})
    write_files(tmp_path / "bare", BARE_REPOSITORY)
    (tmp_path / "link").symlink_to("full/file")
    (tmp_path / "hooks").symlink_to("repo/.git/hooks")
    before = describe(tmp_path)
    assert_refused(mayfly.sh("true", "--out", "x:full"), "full", "--overwrite")
    assert_refused(mayfly.sh("true", "--changes", "full"), "full", "--overwrite")
    assert_refused(mayfly.sh("true", "--changes", "full/file"), "needs a folder")
    assert_refused(mayfly.sh("true", "--overwrite", "--out", "x:link"), "symbolic link")
    for place in ["repo/.git", "repo/.git/hooks/new/x", "hooks/pre-commit", "tree/.git", "bare",
                  "bare/refs/x"]:
        assert_refused(mayfly.sh("true", "--overwrite", "--out", f"x:{place}"), "existing .git")
    assert describe(tmp_path) == before


@pytest.mark.once
def test_overwrite_stays_within_the_place(mayfly, tmp_path):
    mine = dict.fromkeys(["stays", "note", ".git/config", "folder/inner", "sub/inner"], "mine")
    mine.update({f".bare/{name}": text for name, text in BARE_REPOSITORY.items()})
    write_files(tmp_path / "out", {**mine, "file": "old"})
    write_files(tmp_path / "outside", {"secret": "safe"})
    (tmp_path / "out/door").symlink_to("../outside")
    (tmp_path / "out/window").symlink_to("../outside/secret")
    os.link(tmp_path / "outside/secret", tmp_path / "out/twin")
    script = """mkdir out; cd out; mkdir -p door .git/hooks .bare sub/.git; ln -s /etc/passwd note
        for name in door/secret window twin file folder .git/config .git/hooks/x .bare/config \
            sub/.git/config suid; do printf new >$name; done
        chmod 6777 suid; mknod null c 1 3; mkfifo fifo"""
    result = mayfly.result(script, "--out", "out", "--overwrite")
    assert result["returncode"] == 125 and "door" in result["error"]["message"]
    assert read_files(tmp_path / "outside") == {"secret": "safe"}
    written = ["file", "suid", "twin", "window"]
    assert read_files(tmp_path / "out") == {**mine, **dict.fromkeys(written, "new")}
    assert [file["path"] for file in result["files"]] == [f"out/{name}" for name in written]
    assert (tmp_path / "out/suid").stat().st_mode & 0o7777 == 0o775
    assert not {"null", "fifo"} & set(os.listdir(tmp_path / "out"))
    assert skipped(result) == {
        "out/.bare": "git_data", "out/.git": "git_data", "out/door": "write_failed",
        "out/fifo": "special_file", "out/folder": "write_failed", "out/note": "link_leads_out",
        "out/null": "special_file", "out/sub/.git": "write_failed"}


@pytest.mark.once
def test_outputs_together_cannot_exceed_the_disk(mayfly, tmp_path):
    script = "truncate -s 1T sparse; head -c 5M /dev/zero >/dev/shm/a; mkdir /dev/shm/many;" \
             "cd /dev/shm/many; seq 3000 | xargs mkdir"
    outputs = ["sparse", "/dev/shm/a:first", "/dev/shm/a:second", "/dev/shm/many", "/dev/zero"]
    result = mayfly.result(script, "--disk", "8M", *(f"--out={name}" for name in outputs))
    assert result["returncode"] == 125
    assert [error["code"] for error in result["file_errors"]] == ["too_large"] * 3 + ["bad_path"]
    assert sorted(os.listdir(tmp_path)) == ["first", "many"]
    assert sum(path.lstat().st_blocks * 512 for path in tmp_path.rglob("*")) <= (8 << 20) + 65536


@pytest.mark.once
@pytest.mark.parametrize("size, words", [(9 << 20, "raise --disk"), (8380000, "No space left")])
def test_input_that_does_not_fit(mayfly, tmp_path, size, words):
    (tmp_path / "big").write_bytes(b"x" * size)
    assert_refused(mayfly.sh("echo ran", "--disk", "8M", "--in", "big"), "big", words)


@pytest.mark.once
def test_changes(mayfly, tmp_path):
    files = ["same", "touched", "edited", "tool", "gone", "old/a", "keep/b", "keep/c", ".git/index"]
    write_files(tmp_path / "project", dict.fromkeys(files, "1"))
    before = describe(tmp_path / "project")
    script = """cd project; touch touched; cp -p edited ../was; printf 2 >edited
        touch -r ../was edited; chmod +x tool; rm gone; mv old new; printf 2 >keep/c
        ln same twin; ln -s same link; ln -s ../changes.json up
        mkdir empty; printf 2 >.git/index; exit 1"""
    result = mayfly.result(script, "--in", "project", "--changes", "review")
    assert result["exit_code"] == 1
    assert {change["path"]: change["change"] for change in result["changes"]} == {
        "edited": "modified", "tool": "modified", "keep/c": "modified", "gone": "deleted",
        "old": "deleted", "old/a": "deleted", "new": "added", "new/a": "added", "twin": "added",
        "link": "added", "up": "added", "empty": "added"}
    assert skipped(result) == {"/task/project/.git": "git_data",
                               "/task/project/up": "link_leads_out"}
    assert not (tmp_path / "review/files/up").is_symlink()
    assert result["changes"][0] == {
        "path": "edited", "change": "modified", "type": "file", "size": 1, "sha256": sha256(b"2")}
    review = tmp_path / "review"
    assert json.loads((review / "changes.json").read_text())["changes"] == result["changes"]
    assert read_files(review / "files") == {
        "edited": "2", "tool": "1", "keep/c": "2", "new/a": "1", "twin": "1"}
    assert (review / "files/link").is_symlink() and (review / "files/empty").is_dir()
    assert describe(tmp_path / "project") == before


@pytest.mark.once
def test_changes_in_a_folder_of_the_image(mayfly):
    result = mayfly.result("rm -r /etc/sudoers.d", "--changes", "/etc/sudoers.d:review")
    changes = [(change["path"], change["change"]) for change in result["changes"]]
    assert result["ok"] and changes == [("README", "deleted"), ("user", "deleted")]


@pytest.mark.long
@pytest.mark.once
def test_list_of_changes_counts_against_the_disk(mayfly, tmp_path):
    script = r"""name=$(printf %255s | tr ' ' '\1'); for level in $(seq 14); do
        mkdir $name; cd $name; done; seq 500 | xargs touch"""
    result = mayfly.result(script, "--disk", "8M", "--changes", "review")
    assert result["error"]["code"] == "too_large" and "changes" not in result
    assert os.listdir(tmp_path / "review") == ["files"]
