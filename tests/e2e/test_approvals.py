"""Calls that wait for a person."""

import hashlib
import json
import signal
import subprocess

import pytest

from harness import assert_refused, is_running, wait_until
from policies import Governed, assert_denied, finish, tool

pytestmark = pytest.mark.once

RULE = "tools.pay.approval"
PAY = {"pay": tool("cat", approval=True, accepts=["*"])}


def pending(governed):
    return json.loads(governed("approvals", "list", "--json").stdout)


@pytest.fixture
def ask():
    """Starts a call, and returns it with its request once that waits."""
    started = []

    def ask(governed, *args, **options):
        process = governed.popen(*args, **options)
        started.append(process)
        [request] = wait_until(lambda: process.poll() is None and [
            each for each in pending(governed) if each["caller"]["pid"] == process.pid])
        return process, request

    yield ask
    for process in started:
        process.kill()
        process.wait()


def test_an_approval_covers_one_request_once(mayfly, tmp_path, ask):
    governed = Governed(mayfly, tools=PAY)
    (tmp_path / "inbox/a").write_text("bill")
    args = ["call", "pay", "--input", '{"to": "a\\u202e\\u009b"}', "--in", "inbox/a"]
    first, request = ask(governed, *args)
    second, twin = ask(governed, *args)
    assert request["files"] == [
        {"path": "/task/in/a", "size": 4, "sha256": hashlib.sha256(b"bill").hexdigest()}]
    shown = governed("approvals", "list").stdout
    assert shown.isascii() and 'input: {"to":"a\\u202e\\u009b"}' in shown
    assert governed.events("start") == []

    assert governed("approvals", "allow", request["id"]).returncode == 0
    assert_refused(governed("approvals", "deny", request["id"]), "no call")
    assert finish(first)["output"] == {"to": "a\u202e\x9b"}
    assert_refused(governed("approvals", "allow", request["id"]), "no call")
    assert pending(governed) == [twin]

    governed("approvals", "deny", twin["id"], "--reason", "paid already")
    result = finish(second)
    assert_denied(result, RULE, "approval_denied")
    assert "paid already" in result["error"]["message"]
    assert [(event["id"], event["answer"], "uid" in event["by"])
            for event in governed.events("approval")] == [
        (request["id"], "allowed", True), (twin["id"], "denied", True)]


def test_a_file_that_changes_after_it_was_shown_is_denied(mayfly, tmp_path, ask):
    governed = Governed(mayfly, tools=PAY)
    (tmp_path / "inbox/a").write_text("10")
    call, request = ask(governed, "call", "pay", "--in", "inbox/a")
    (tmp_path / "inbox/a").write_text("99")
    governed("approvals", "allow", request["id"])
    result = finish(call)
    assert (result["status"], result["error"]["code"]) == ("denied", "approval_stale")
    assert governed.events("start") == []


@pytest.mark.no_vm
def test_a_request_that_was_edited_to_look_harmless_is_not_run(mayfly, ask):
    governed = Governed(mayfly, tools=PAY)
    call, request = ask(governed, "call", "pay", "--input", "[9999999]")
    file = mayfly.home / "approvals" / request["id"]
    with open(file, "r+b") as stream:
        stream.write(file.read_bytes().replace(b"[9999999]", b"[1]      "))
    governed("approvals", "allow", request["id"])
    assert finish(call)["error"]["code"] == "approval_error"


@pytest.mark.no_vm
@pytest.mark.parametrize("hook, status", [(["false"], 1), (["sleep", "100"], 137),
                                          (["./none"], 127)])
def test_no_answer_means_denied_whatever_the_hook_does(mayfly, hook, status):
    governed = Governed(mayfly, tools=PAY, approvals={"timeout": "200ms", "hook": hook})
    done = governed("call", "pay")
    assert_denied({**json.loads(done.stdout), "returncode": done.returncode}, RULE,
                  "approval_expired")
    assert ("cannot start the approval hook" in done.stderr) if status == 127 else not done.stderr
    [event] = governed.events("approval")
    assert (event["answer"], event["hook_status"]) == ("expired", status)
    assert_refused(governed("approvals", "allow", event["id"]), "no call")


@pytest.mark.no_vm
def test_an_answer_after_the_deadline_is_refused_though_the_caller_slept(mayfly, tmp_path):
    stop_caller = """kill -STOP $(grep -o '"pid":[0-9]*' | cut -d: -f2)"""
    hook = ["sh", "-c", stop_caller + '; echo "$MAYFLY_APPROVAL_ID" >id.new; mv id.new id']
    governed = Governed(mayfly, tools=PAY, approvals={"timeout": "300ms", "hook": hook})
    # In a session of its own, as under a service manager, where the kernel is quick to send SIGHUP
    # to a process group that has a stopped member.
    call = governed.popen("call", "pay", start_new_session=True)
    try:
        wait_until((tmp_path / "id").exists)
        wait_until(lambda: pending(governed) == [], 30)
        late = governed("approvals", "allow", (tmp_path / "id").read_text().strip())
    finally:
        call.send_signal(signal.SIGCONT)
    assert_refused(late, "no call")
    assert_denied(finish(call), RULE, "approval_expired")


def test_what_a_hook_leaves_running_lasts_as_long_as_the_call(mayfly, tmp_path):
    later = """echo $$ >pid; while kill -0 "$1" 2>/dev/null; do sleep 0.05; done
               "$0" approvals deny "$MAYFLY_APPROVAL_ID"; exec sleep 1000"""
    hook = ["sh", "-c", 'setsid sh -c "$1" "$0" $$ &', str(mayfly.program), later]
    governed = Governed(mayfly, tools=PAY, approvals={"hook": hook})
    assert_denied(governed.call("pay"), RULE, "approval_denied")
    assert not is_running(int((tmp_path / "pid").read_text()))


@pytest.mark.no_vm
def test_the_hook_is_told_the_request_as_data(mayfly, tmp_path):
    script = 'cat >told; echo noise; "$0" approvals deny "$MAYFLY_APPROVAL_ID"'
    governed = Governed(mayfly, tools=PAY,
                        approvals={"hook": ["sh", "-c", script, str(mayfly.program)]})
    result = governed.call("pay", "--input", '"$(touch owned)"')
    assert_denied(result, RULE, "approval_denied")
    told = json.loads((tmp_path / "told").read_text())
    assert (told["id"], told["tool"], told["input"]) == (result["id"], "pay", '"$(touch owned)"')
    assert not (tmp_path / "owned").exists()


@pytest.mark.no_vm
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_a_request_ends_with_its_caller(mayfly, ask, number):
    governed = Governed(mayfly, tools=PAY)
    call, request = ask(governed, "call", "pay")
    call.send_signal(number)
    assert call.wait(60) == -number
    assert pending(governed) == [] and not (mayfly.home / "approvals" / request["id"]).exists()
    assert_refused(governed("approvals", "allow", "../audit.jsonl"), "no call")


def test_history_is_consulted_before_and_after_the_answer(mayfly, tmp_path, ask):
    governed = Governed(mayfly, commands=["sh"], tools={**PAY, "read": tool("true")},
                        sequences=[{"after": "read", "deny": "pay", "approve": "@run"}])
    task = ["--task", governed.task]
    call, request = ask(governed, "call", "pay", *task)
    assert governed.call("read", *task)["ok"]
    governed("approvals", "allow", request["id"])
    assert_denied(finish(call), "sequences[0]")

    with subprocess.Popen(["echo", "echo approved"], stdout=subprocess.PIPE) as source:
        run, request = ask(governed, "run", "--json", *task, "sh", stdin=source.stdout)
    assert (request["rule"], request["input"]) == ("sequences[0]", "echo approved\n")
    governed("approvals", "allow", request["id"])
    assert finish(run)["stdout"] == "approved\n"
    assert_denied(governed.run("-t", *task, "sh"), "sequences[0]", "approval_required")
