"""What a policy lets a request do."""

import json
import os
import time

import pytest

import oci
import registries
from harness import assert_refused
from policies import ENGINE, Governed, assert_denied, finish, tool

once = pytest.mark.once


@pytest.mark.once
def test_a_granted_command_runs_within_the_ceilings_and_another_does_not(mayfly, tmp_path):
    governed = Governed(mayfly, commands=["sh"], limits={"timeout": "3s"})
    (tmp_path / "inbox/a").write_text("text")
    result = governed.run("--in", "inbox/a", "--out", "a:reports/new/a", "sh", "-c", "sleep 100")
    assert (result["status"], result["returncode"]) == ("timed_out", 124)
    assert (tmp_path / "reports/new/a").read_text() == "text"
    assert_refused(governed("run", "bash", "-c", "true"), "denied", '"commands"', "'bash'")
    assert [event["verdict"] for event in governed.events("decision")] == ["allow", "deny"]
    assert len(governed.events("start")) == 1


def test_auto_is_judged_by_the_engine_that_it_chooses(mayfly):
    auto = {"env": {"MAYFLY_ENGINE": "auto"}}
    kvm_only = Governed(mayfly, commands=["true"], engines=["kvm"]).run("--dry-run", "true", **auto)
    if mayfly("run", "--engine", "kvm", "--dry-run", "true").returncode == 0:
        assert kvm_only["sandbox"]["engine"] == "kvm" and kvm_only["ok"]
    else:
        assert_denied(kvm_only, "engines")
        assert "kvm cannot be used" in kvm_only["error"]["message"]
    qemu_only = Governed(mayfly, commands=["true"], engines=["qemu"])
    assert_denied(qemu_only.run("--engine", "kvm", "true"), "engines")
    done = Governed(mayfly, commands=["true"])("run", "true", **auto)
    assert (done.returncode, done.stderr) == (0, "")


@pytest.mark.no_vm
@pytest.mark.parametrize("args, rule", [
    (["--memory", "2G"], "limits.memory"),
    (["--cpus", "2"], "limits.cpus"),
    (["--timeout", "none"], "limits.timeout"),
    (["--max-output", "17M"], "limits.max_output"),
    (["--image", "other"], "images"),
    (["--image", "localhost:1/listed:1"], "pull"),
    (["--allow-weak-jail"], "allow_weak_jail"),
    (["--changes", "elsewhere"], "outputs"),
])
def test_a_denial_names_the_rule(mayfly, args, rule):
    governed = Governed(mayfly, commands=["true"], limits={"memory": "1G"},
                        images=["default", "localhost:1/listed:1"])
    assert_denied(governed.run(*args, "true"), rule)


@pytest.mark.no_vm
def test_an_empty_policy_grants_nothing_and_a_broken_one_runs_nothing(mayfly, tmp_path):
    (tmp_path / "p.json").write_text('{"version": 1}')
    assert_denied(mayfly.json("--policy", "p.json", "true"), "commands")
    (tmp_path / "p.json").write_text('{"version": 1, "commands": ["*"]}')
    assert_denied(mayfly.json("--policy", "p.json", "true"), "engines")
    assert_refused(mayfly.run("--policy", "p.json", "--policy", "q.json", "true"), "twice")
    (tmp_path / "p.json").write_text('{"version": 1,\n"command": ["*"]}')
    assert_refused(mayfly.run("--policy", "p.json", "true"), "line 2", '"command"')
    assert_refused(mayfly.run("true", env={"MAYFLY_POLICY": "none.json"}), "none.json")


@pytest.mark.no_vm
def test_building_an_image_is_governed_too(mayfly):
    governed = Governed(mayfly, commands=["*"])
    assert_denied(governed.result("image", "build", "made", "--json", "--", "true"), "build")
    assert governed.events("request")[0]["build_name"] == "made"
    governed = Governed(mayfly, commands=["*"], build=True, images=["*"],
                        tools={"t": tool("true", image="made")})
    assert_denied(governed.result("image", "build", "made", "--json", "--dry-run", "--", "true"),
                  "tools.t.image")


@once
def test_an_image_is_pulled_only_if_the_policy_says_so(fresh_mayfly, tmp_path):
    layout = registries.serving([oci.tar(*oci.busybox("cat"))], tmp_path / "image")
    with registries.scripted(lambda request: request.reply(200, request.content(layout))) as server:
        policy = {"images": [f"{server.address}/*"],
                  "tools": {"t": tool("cat", image=f"{server.address}/app:1")}}
        assert_denied(Governed(fresh_mayfly, **policy).call("t"), "pull")
        governed = Governed(fresh_mayfly, **policy, pull=True)
        assert governed.call("t", "--dry-run")["ok"] and not server.seen
        assert governed.call("t", "--input", "[1]")["output"] == [1]
    assert Governed(fresh_mayfly, **policy).call("t", "--dry-run")["ok"]


@pytest.mark.no_vm
def test_links_and_dots_do_not_lead_out_of_a_folder(mayfly, tmp_path):
    governed = Governed(mayfly, commands=["true"])
    (tmp_path / "inbox2").mkdir()
    for name in "secret", "inbox2/a", "inbox/a":
        (tmp_path / name).write_text("x")
    (tmp_path / "inbox/link").symlink_to("../secret")
    (tmp_path / "inbox/up").symlink_to("..")
    (tmp_path / "reports/up").symlink_to("..")
    (tmp_path / "alias").symlink_to("inbox")
    for path in "secret", "inbox/link", "inbox/../secret", "inbox/up/secret", "inbox2/a", ".":
        assert_denied(governed.run("--in", path, "true"), "inputs")
    assert_denied(governed.run("--in", "/dev/stdin", "true", input=b"x"), "inputs")
    for path in "new", "reports/../new", "reports/up/new", "reports/up/a/b", "reports2", "inbox/a":
        assert_denied(governed.run("--out", f"a:{path}", "true"), "outputs")
    assert not governed.run("--out", "a:reports/none/../../new", "--dry-run", "true")["ok"]
    assert governed.run("--in", "alias/a", "--out", "a:inbox/up/reports/a", "--dry-run",
                        "true")["ok"]


@pytest.mark.no_vm
def test_a_denial_does_not_tell_what_exists(mayfly, tmp_path):
    governed = Governed(mayfly, commands=["true"], tools={"t": tool("true", accepts=["*.pdf"])})
    assert_denied(governed.run("--in", "none", "true"), "inputs")
    assert_denied(governed.call("t", "--in", "/dev/null"), "inputs")
    assert_denied(governed.run("--out", "a:policy.json/a", "true"), "outputs")
    assert_denied(governed.run("--changes", ".", "true"), "outputs")
    for result in (governed.run("--in", "inbox/none.pdf", "true"),
                   governed.call("t", "--in", "inbox/none.pdf")):
        assert result["error"]["code"] == "bad_path"
        assert "No such file" in result["error"]["message"]
    assert len(governed.events("result")) == 6 and governed.events("start") == []


@pytest.mark.no_vm
def test_no_output_replaces_the_policy_or_the_log(mayfly):
    governed = Governed(mayfly, commands=["true"], outputs=["."])
    for path in "policy.json", "audit.jsonl", ".":
        assert_denied(governed.run("--overwrite", "--out", f"a:{path}", "true"), "outputs")
    assert governed.run("--out", "a", "--dry-run", "true")["ok"]


@once
def test_no_output_redirects_a_path_of_the_policy(mayfly, tmp_path):
    governed = Governed(mayfly, commands=["sh"], outputs=["reports", "conf"],
                        inputs=["reports/a/checked"])
    (tmp_path / "secret").write_text("x")
    result = governed.run("--out", "a:reports/a", "--out", "a:reports/b", "sh", "-c",
                          "mkdir a; ln -s ../.. a/checked")
    assert_denied(governed.run("--in", "secret", "--dry-run", "sh"), "inputs")
    assert [(each["code"], "reports/a" in each["message"]) for each in result["file_errors"]] == [
        ("symbolic_link", True)]
    assert os.listdir(tmp_path / "reports/b") == []
    assert result["skipped"][0]["reason"] == "link_leads_out"

    (tmp_path / "conf").mkdir()
    (tmp_path / "conf/p.json").symlink_to("../live.json")
    (tmp_path / "live.json").write_text(json.dumps({
        "version": 1, "extends": str(tmp_path / "policy.json"),
        "approvals": {"hook": [str(tmp_path / "reports/hook")]}}))
    for path in "conf", "reports/hook":
        assert_denied(governed.run("--policy", "conf/p.json", "--overwrite", "--out", f"a:{path}",
                                   "--dry-run", "sh"), "outputs")


@pytest.mark.no_vm
def test_a_pipe_is_not_opened_to_be_judged(mayfly, tmp_path):
    governed = Governed(mayfly, commands=["true"])
    for name in "fifo", "inbox/fifo":
        os.mkfifo(tmp_path / name)
    assert_denied(governed.run("--in", "fifo", "true", timeout=30), "inputs")
    assert "a pipe" in governed.run("--in", "inbox/fifo", "true", timeout=30)["error"]["message"]


@pytest.mark.no_vm
def test_a_name_that_is_not_utf8_is_denied_in_valid_json(mayfly):
    governed = Governed(mayfly)
    assert governed.run(b"a\xff\x1b")["denials"][0]["target"] == "a\ufffd\x1b"
    assert governed.events("request")[0]["command"] == ["a\ufffd\x1b"]


@pytest.mark.no_vm
def test_a_dry_run_says_what_would_be_granted(mayfly, tmp_path):
    governed = Governed(mayfly, commands=["sh", "touch"], limits={"memory": "256M"})
    done = governed("run", "--dry-run", "--in", "inbox", "--out", "a:reports/a", "touch", "a")
    lines = [line.split() for line in done.stdout.splitlines()]
    assert (done.returncode, lines[0]) == (0, ["allow", "(commands[1])"])
    assert ["input", str(tmp_path / "inbox"), "(inputs[0])"] in lines
    assert ["memory", "256M"] in lines
    assert [event["event"] for event in governed.events()] == ["request", "decision", "result"]
    assert os.listdir(tmp_path / "reports") == []
    assert governed("run", "--dry-run", "ls").returncode == 125
    assert_refused(mayfly.run("--dry-run", "--image", "missing", "true"), "missing")


@pytest.mark.no_vm
def test_extends_shares_a_base(mayfly, tmp_path):
    (tmp_path / "base/mail").mkdir(parents=True)
    (tmp_path / "base/base.json").write_text(json.dumps({
        "version": 1, "engines": [ENGINE], "images": ["default"], "inputs": ["mail"],
        "commands": ["*"], "limits": {"cpus": 2, "memory": "1G"},
        "tools": {"send": tool("true", accepts=["*/"]), "debug": tool("true")},
    }))
    (tmp_path / "prod.json").write_text(json.dumps({
        "version": 1, "extends": "base/base.json", "commands": [], "limits": {"memory": "128M"},
        "tools": {"send": {"approval": True}, "debug": None},
    }))
    governed = Governed(mayfly)
    prod = ["--policy", "prod.json", "--dry-run"]
    assert_denied(governed.run(*prod, "true"), "commands")
    assert_denied(governed.call(*prod, "debug"), "tools")
    result = governed.call(*prod, "send", "--in", "base/mail", "--cpus", "2")
    assert_denied(result, "tools.send.approval", "approval_required")
    assert result["decision"]["limits"]["memory"] == "128M"
    assert governed.call("--policy", "base/base.json", "--dry-run", "send")["ok"]


MAIL = {"read": tool("true"), "send": tool("true")}


@once
def test_a_sequence_binds_one_task_until_its_history_expires(fresh_mayfly):
    governed = Governed(fresh_mayfly, tools=MAIL, sequences=[{"after": "read", "deny": "send"}],
                        limits={"timeout": "30d"})
    assert_denied(governed.call("read"), "sequences")
    assert governed.call("read", "--task", "../a", "--dry-run")["ok"]
    assert governed.call("send", "--task", "../a", "--dry-run")["ok"]
    assert governed.call("read", "--task", "../a", "--timeout", "30d")["ok"]
    assert_denied(governed.call("send", "--task", "../a"), "sequences[0]")
    assert governed.call("send", "--task", "b", "--dry-run")["ok"]

    [file] = (fresh_mayfly.home / "tasks").glob("?" * 64)
    history = json.loads(file.read_text())
    assert history["version"] == 1 and file.stat().st_mtime > time.time() + 36 * 86400
    for text, words in [("{", "damaged"), (json.dumps({**history, "version": 2}), "later mayfly")]:
        file.write_text(text)
        result = governed.call("send", "--task", "../a")
        assert result["status"] == "error" and words in result["error"]["message"]
    soon = time.strftime("%Y-%m-%dT%H:%MZ", time.gmtime(time.time() + 3600))
    file.write_text(json.dumps({**history, "expires": soon}))
    assert_denied(governed.call("send", "--task", "../a"), "sequences[0]")
    kept = json.loads(file.read_text())
    assert kept["calls"] == history["calls"] and kept["expires"][:10] > soon[:10]
    file.write_text(json.dumps({**history, "expires": "2020-01-01T00:00:00.000Z"}))
    assert governed.call("send", "--task", "../a", "--dry-run")["ok"]
    for path in file, file.with_name("lock"):
        os.utime(path, (0, 0))
    governed.call("send", "--task", "b", "--dry-run")
    assert not file.exists()


@once
@pytest.mark.parametrize("cap", ["max_calls", "max_calls_per_minute"])
def test_racing_calls_do_not_pass_a_cap(mayfly, cap):
    governed = Governed(mayfly, tools=MAIL, tasks={cap: 2})
    calls = [governed.popen("call", name, "--task", governed.task) for name in [*MAIL] * 6]
    refused = [result for result in map(finish, calls) if not result["ok"]]
    assert len(refused) == 10
    for result in refused:
        assert_denied(result, f"tasks.{cap}")
