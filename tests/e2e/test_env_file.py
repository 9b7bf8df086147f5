"""--env-file."""

import json
import os

import pytest
from harness import assert_refused
from policies import Governed, assert_denied
from trees import write_files

LINES = ["# comment", "", " \t{0}_PLAIN=a b ", "{0}_QUOTED=\"x\" # $HOME", "{0}_EMPTY=",
         "{0}_WIDE=é=🦋"]
FORMS = {"LF": ("utf-8", "", "\n"), "CRLF": ("utf-8", "\ufeff", "\r\n"), "CR": ("utf-8", "", "\r"),
         "LE": ("utf-16-le", "\ufeff", "\r\n"), "BE": ("utf-16-be", "\ufeff", "\n")}


@pytest.mark.once
def test_variables_reach_the_command(mayfly, tmp_path):
    args, expected = [], {"LATER": "file 2", "OPTION": "option", "TAKEN": "the host's"}
    for name, (encoding, mark, ending) in FORMS.items():
        (tmp_path / name).write_bytes((mark + ending.join(LINES).format(name)).encode(encoding))
        args += ["--env-file", name]
        expected |= {f"{name}_PLAIN": "a b ", f"{name}_QUOTED": '"x" # $HOME', f"{name}_EMPTY": "",
                     f"{name}_WIDE": "é=🦋"}
    (tmp_path / "empty").touch()
    (tmp_path / "1").write_text("LATER=file 1\nOPTION=file\nTAKEN \nUNSET\n"
                                + "".join(f"V{n}={'x' * 1000}\n" for n in range(250)))
    (tmp_path / "2").write_text("LATER=file 2")
    done = mayfly.run("-e", "OPTION=option", *args, "--env-file=empty", "--env-file=1",
                      "--env-file=2", "--json", "env", env={"TAKEN": "the host's"})
    pairs = [line.split("=", 1) for line in json.loads(done.stdout)["stdout"].splitlines()]
    found = dict(pairs)
    assert len(found) == len(pairs) and "UNSET" not in found and len(found["V249"]) == 1000
    assert {name: found[name] for name in expected} == expected


@pytest.mark.no_vm
@pytest.mark.parametrize("content, said", [
    (b"A=1\r\n\r\nexport B=hunter2", "vars, line 3: the name is empty or has a space"),
    (b"B =hunter2", "line 1: the name"),
    (b"=hunter2", "line 1: the name"),
    (b"A=1\nB=hunter2\xe9", "line 2: it is not text"),
    ("B=hunter2".encode("utf-16-le"), "line 1: it is not text"),
    ("B=hunter2".encode("utf-16")[:-1], "not valid UTF-16"),
    (b"\xff\xfe\x00\xd8", "not valid UTF-16"),
    (b"MAYFLY_API_KEY", "line 1: it would show the guest a secret"),
    (b"TOKEN", "line 1: it would show the guest a secret"),
    (b"#" * (256 * 1024 + 1), "vars"),
    (b"#" * (200 * 1024), "over 256K together"),
], ids=lambda value: repr(value[:20]))
def test_a_bad_file(mayfly, tmp_path, content, said):
    (tmp_path / "vars").write_bytes(content)
    done = mayfly.run("--env-file", "vars", "--env-file", "vars", "--secret", "TOKEN@a.invalid",
                      "true", env={"TOKEN": "hunter2", "MAYFLY_API_KEY": "hunter2"})
    assert_refused(done, said)
    assert "hunter2" not in done.stderr


@pytest.mark.no_vm
def test_a_file_that_cannot_be_read(mayfly):
    assert_refused(mayfly.run("--env-file", "absent", "true"), "absent", "No such file")
    assert_refused(mayfly.run("--env-file", ".", "true"), "directory")


@pytest.mark.no_vm
def test_a_policy_must_grant_the_file_and_gives_no_variable_of_the_hosts(mayfly, tmp_path):
    governed = Governed(mayfly, commands=["*"], secrets={"api": {"from_file": "inbox/secret"}})
    write_files(tmp_path, {"inbox/good": "A=1", "inbox/bare": "A=1\nHOME", "private": "UNSEEN=1",
                           "inbox/secret": "UNSEEN=1"})
    (tmp_path / "inbox/link").symlink_to("../private")
    os.mkfifo(tmp_path / "inbox/pipe")

    def run(path):
        return governed.run("--dry-run", "--env-file", "inbox/good", "--env-file", path, "true")

    assert run("inbox/good")["status"] == "allowed"
    [request] = governed.events("request")
    assert (set(request["env"]), request["env_files"]) == ({"A"}, ["inbox/good"] * 2)
    for path in "private", "absent", "inbox/link", "inbox/secret", "/proc/self/environ":
        assert_denied(run(path), "inputs")
    for path, said in [("bare", "line 2: under a policy"), ("pipe", "pipe"), ("none", "No such")]:
        assert said in run(f"inbox/{path}")["error"]["message"]
    assert "UNSEEN" not in governed.log.read_text()
