"""`mayfly audit report` and `audit show --follow`, and what is recorded for an auditor."""

import base64
import html
import json
import os
import re
import signal
import subprocess
import sys

import pytest
from audit_logs import fill, sha256, shown
from browser import Browser
from e2b_api import Box
from harness import PATIENCE, ROOT, assert_refused, wait_until
from native_api import audit_records, shared_server
from policies import Governed, assert_denied, tool
from server import Server
from task_logs import answered, egress, run, write_log
from upstreams import Authority, Server as Upstream, Web, offline, pinned

EXAMPLE = ROOT / "tools/examples/invoice"
HOSTILE = "</pre><script>document.title='x'</script><img src=x>\x1b[2J\u202e\x9b\r\nX forged"
PAYMENT = '{"to":"Acme Ltd","amount":4416.26}'


def report(governed, *args, task=None, status=0):
    done = governed("audit", "report", "--task", task or governed.task, *args)
    assert done.returncode == status, done.stderr
    return done.stdout


def assert_in_order(text, *parts):
    for part in parts:
        assert part in text, (part, text)
        text = text.partition(part)[2]


def assert_inert(text):
    assert not re.search("[\x00-\x09\x0b-\x1f\x7f-\x9f\u202a-\u202e]", text)


@pytest.mark.no_vm
def test_the_story_of_a_task_across_rotated_logs(vmless_mayfly, tmp_path):
    governed = Governed(vmless_mayfly, audit={"rotate_size": "2K"}, tools={
        "read": tool("cp in/a.pdf total; echo 1", accepts=["*.pdf"], returns=["total"]),
        "pay": tool("cat", approval=True), "mail": tool("cat"),
    }, sequences=[{"after": "read", "deny": "mail"}])
    (tmp_path / "inbox/a.pdf").write_text("bill")
    task = ["--task", governed.task]
    assert governed.call("read", *task, "--in", "inbox/a.pdf", "--out", "total:reports/t")["ok"]
    assert governed.call("mail", "--task", "another", "--input", '"not in this story"')["ok"]
    assert not governed.call("mail", *task)["ok"]
    assert answered(governed, "allow", "call", "pay", *task, "--input", PAYMENT)["ok"]
    assert not answered(governed, "deny", "call", "pay", *task, "--input", '{"to":"thief"}')["ok"]
    assert len(list(tmp_path.glob("audit.jsonl.*.gz"))) > 3

    story = [
        "chain holds", "4 asked for, 2 started", "1 went in, 1 came out", "call 3, by the host's",
        PAYMENT, "What was denied", "call 2, the tool mail", "call 4, the tool pay: refused by",
        "Call 1", "the tool read", f"(uid {os.getuid()})", str(tmp_path / "inbox/a.pdf"),
        "tools.read", "Files went in", sha256(b"bill"), "Files came out", sha256(b"bill"),
        "exit status", "guest>", "destroyed", "Call 2", "Denied by the rule", "sequences[0]",
        "Call 3", "Held for approval", "Approved", "checked", PAYMENT, "virtual machine started",
        "Call 4", "Approval was refused", '{"to":"thief"}', "Nothing ran", "End of the report"]
    assert_in_order(report(governed), *story)
    assert report(governed, "--html", "page.html") == ""
    assert_in_order(html.unescape((tmp_path / "page.html").read_text()), *story)
    assert (tmp_path / "page.html").stat().st_mode & 0o777 == 0o600
    assert "another" not in report(governed)

    before = governed.log.read_bytes()
    assert_refused(governed("audit", "report", *task, "--html", "audit.jsonl"), "not an HTML page")
    assert governed.log.read_bytes() == before
    assert_refused(governed("audit", "report"), "--task")
    assert_refused(governed("audit", "report", "--task", "none"), "no record of the task 'none'")


@pytest.mark.no_vm
def test_a_broken_chain_is_reported_with_the_story(mayfly, tmp_path):
    governed = Governed(mayfly, commands=["true"])
    fill(governed, 3, "--task", "t")
    lines = governed.log.read_bytes().splitlines(keepends=True)
    changed = lines[3].replace(b'true"', b'trux"')
    governed.log.write_bytes(b"".join([*lines[:3], changed, *lines[4:]]))
    assert_in_order(report(governed, task="t", status=125), "BROKEN", "line 4 was changed",
                    "Call 2", "may be forged", "trux", "Call 3")
    governed.log.write_bytes(b"".join(lines[:-2]))
    assert "BROKEN" in report(governed, "--html", "-", task="t", status=125)

    (tmp_path / "copy").write_bytes(b"".join(lines))
    assert_in_order(report(governed, "copy", task="t"), "chain holds", "not keyed", "is a copy")
    (tmp_path / "key").write_text("k" * 32)
    keyed = ["--audit", "keyed.jsonl", "--audit-key", "key"]
    fill(governed, 1, "--task", "t", *keyed)
    assert "only a holder of the audit key" in report(governed, *keyed, task="t")
    assert "chain holds" not in report(governed, *keyed[:2], task="t", status=125)


def hostile_log(governed):
    stream = {"size": 9, "sha256": "0" * 64, "text": HOSTILE}
    write_log(governed.log, run(
        1, egress(1, "a.test:80", "GET", "/" + HOSTILE), egress(2, HOSTILE, "DNS", verdict="deny"),
        [{"event": "files", "direction": "out", "files": [{**stream, "path": HOSTILE}]},
         {"event": "exit", "stdout": stream, "exit_code": HOSTILE},
         {"event": HOSTILE, HOSTILE: HOSTILE}],
        command=["sh", HOSTILE], labels={HOSTILE: HOSTILE}, task="<b>\u202e"))


@pytest.mark.no_vm
def test_a_guests_text_stays_text(mayfly):
    governed = Governed(mayfly)
    hostile_log(governed)
    text = report(governed, task="<b>\u202e")
    assert_inert(text)
    assert "guest> X forged" in text and "\nX forged" not in text and "\\u001b[2J\\u202e" in text
    page = report(governed, "--html", "-", task="<b>\u202e")
    assert_inert(page)
    assert "<script" not in page and "<img" not in page and "default-src 'none'" in page


@pytest.mark.no_vm
def test_records_of_any_shape_are_survived(mayfly):
    """Whoever can write a log that has no key can also give it a sound chain."""
    governed = Governed(mayfly)
    events = ("request decision approval start files egress egress_end command exit code allow "
              "port port_traffic snapshot volume close discard result teardown").split()
    keys = ("caller by command input stdout files omitted grants limits labels cut error volumes "
            "allow secrets tool target path request verdict purpose reason session changes").split()
    values = None, 1, -1, "x\0", True, [], [None, 1, {"kind": 1}], {}, {"text": 1, "a": None}
    for value in values:
        odd = [{"event": event, "id": "1", "task": "t", **dict.fromkeys(keys, value), **more}
               for more in ({}, {"verdict": "allow"}) for event in events]
        write_log(governed.log, odd)
        assert report(governed, task="t").endswith("End of the report.\n")
        assert governed("policy", "suggest", "--task", "t").returncode in (0, 125)


@pytest.mark.no_vm
@pytest.mark.long
def test_memory_does_not_grow_with_the_task(mayfly):
    governed = Governed(mayfly)
    requests = (egress(n, f"h{n}.test:80", "GET", "/") for n in range(100_000))
    others = (each for n in range(1, 30_000) for each in run(n))
    write_log(governed.log, [*run(0, *requests), *others])
    mayfly.prefix = ["sh", "-c", 'ulimit -v 40000; exec "$@"', "sh"]
    assert_in_order(report(governed, task="t"), "30000 asked for", "and 99900 more",
                    "1000000 bytes sent", "h199.test", "only counted", "Call 30000")
    assert_refused(governed("policy", "suggest", "--task", "t"), "over 5000 different")


@pytest.mark.no_vm
@pytest.mark.parametrize("audit, kept", [({}, 65536), ({"input": "hash"}, 0),
                                         ({"input": "full"}, 70002)])
def test_an_approval_records_the_input_but_no_variable(vmless_mayfly, tmp_path, audit, kept):
    governed = Governed(vmless_mayfly, audit=audit, commands=["true"], tools={
        "pay": tool("true", approval=True, accepts=["*/"], env={"PIN": "tool-value"}),
    }, sequences=[{"after": "pay", "approve": "@run"}])
    for number in range(102):
        (tmp_path / f"inbox/{number}").write_text("x")
    value = json.dumps("a" * 70000)
    assert answered(governed, "allow", "call", "pay", "--task", "t", "--input", value,
                    "--in", "inbox")["ok"]
    assert answered(governed, "allow", "run", "--json", "-n", "--task", "t", "-e", "A=run-value",
                    "true")["ok"]
    call, command = governed.events("approval")
    assert (call["input"]["size"], call["input"]["sha256"]) == (70002, sha256(value.encode()))
    assert call["input"].get("text", "") == value[:kept]
    assert (len(call["files"]), call["omitted"]["count"], command["command"]) == (100, 2, ["true"])
    assert "-value" not in governed.log.read_text()


NOISY = 'seq 9999 >&2; echo "key $KEY" >&2; printf "x%s\\n" Traceback >&2; read code; exit $code'


@pytest.mark.no_vm
def test_the_operator_reads_a_failed_tools_stderr(vmless_mayfly):
    tools = {"t": tool(NOISY, env={"KEY": "hunter2hunter2"})}
    governed = Governed(vmless_mayfly, tools=tools)
    assert governed.call("t", "--input", "0")["ok"]
    failed = governed.call("t", "--input", "3", "--task", governed.task)
    assert failed["exit_code"] == 3 and "xTraceback" not in json.dumps(failed)
    passed, failed = (event["stderr"] for event in governed.events("result"))
    assert "tail" not in passed and len(failed["tail"]) == 4096
    assert failed["tail"].endswith("9999\nkey **************\nxTraceback\n")
    assert_in_order(report(governed), "error output", "guest> xTraceback", "only its end")

    governed = Governed(vmless_mayfly, tools=tools, audit={"output": "hash"})
    governed.call("t", "--input", "3")
    assert "tail" not in governed.events("result")[-1]["stderr"]


@pytest.mark.no_vm
def test_the_caller_never_reads_a_failed_tools_stderr(vmless_mayfly):
    with shared_server(vmless_mayfly, {"tools": {"t": tool(NOISY)}}) as server:
        pending = server.post("/v1/tools/t", {"input": 3}, headers={"Prefer": "respond-async"})
        result = server.outcome(pending)
        assert result.json["exit_code"] == 3
        logs = server.get(f"/v1/runs/{result.json['id']}/logs")
        assert logs.status == 403 and b"xTraceback" not in result.body + logs.body
        assert "xTraceback" not in server.log_file.read_text()
        own = audit_records(server, server.key, event="result")
        assert own and "xTraceback" not in json.dumps(own)
        assert "xTraceback" in json.dumps(audit_records(server, server.admin))

    governed = Governed(vmless_mayfly, tools={"t": tool(NOISY)})
    mcp = governed.popen("mcp", "--task", "mcp", stdin=subprocess.PIPE)
    for method, params in [("initialize", {"protocolVersion": "2025-11-25", "capabilities": {}}),
                           ("tools/call", {"name": "t", "arguments": {}})]:
        request = {"jsonrpc": "2.0", "id": 1, "method": method, "params": params}
        print(json.dumps(request), file=mcp.stdin, flush=True)
        answer = mcp.stdout.readline()
    assert json.loads(answer)["result"]["isError"]
    assert "xTraceback" not in answer + "".join(mcp.communicate(timeout=PATIENCE))
    assert "xTraceback" in governed.events("result")[-1]["stderr"]["tail"]


@pytest.mark.no_vm
def test_nor_does_it_reach_a_webhook_a_stream_or_mcp_over_http(vmless_mayfly):
    signing = "whsec_" + base64.b64encode(bytes(24)).decode()
    meta = {"io.modelcontextprotocol/protocolVersion": "2026-07-28",
            "io.modelcontextprotocol/clientCapabilities": {}, "progressToken": 1}
    call = {"jsonrpc": "2.0", "id": 1, "method": "tools/call",
            "params": {"name": "t", "arguments": {}, "_meta": meta}}
    headers = {"Accept": "application/json, text/event-stream", "Mcp-Method": "tools/call",
               "MCP-Protocol-Version": "2026-07-28", "Mcp-Name": "t"}
    with Upstream(Web) as hooks, Server(
            vmless_mayfly, {"tools": {"t": tool(NOISY)},
                            "webhooks": [pinned("hooks.test", hooks, secret_from_env="SIGNING")]},
            "--pool", 0, env={"SIGNING": signing}) as server:
        server.checks = False
        server.post("/v1/tools/t", {"input": 3, "webhook": f"http://hooks.test:{hooks.port}/"})
        posted = wait_until(lambda: hooks.seen)[0]["body"]
        assert json.loads(posted)["data"]["exit_code"] == 3
        streamed = server.post("/v1/tools/t", {"input": 3, "stream": True}).body
        answered_by_mcp = server.post("/mcp", call, headers=headers).body
        assert b'"isError":true' in answered_by_mcp
        assert b"xTraceback" not in posted + streamed + answered_by_mcp
        assert server.audit.read_text().count("\\nxTraceback") >= 2


@pytest.mark.no_vm
def test_a_tool_can_require_files(mayfly, tmp_path):
    governed = Governed(mayfly, tools={
        "t": tool("true", accepts=["*"], requires=["*.pdf", "*.csv"])})
    for name in "a.PDF", "b.csv":
        (tmp_path / "inbox" / name).touch()
    assert_denied(governed.call("t"), "tools.t.requires")
    lacking = governed.call("t", "--in", "inbox/a.PDF")
    assert_denied(lacking, "tools.t.requires")
    assert "*.csv" in lacking["error"]["message"]
    assert governed.call("t", "--in", "inbox/a.PDF", "--in", "inbox/b.csv", "--dry-run")["ok"]
    governed = Governed(mayfly, tools={"t": tool("true", requires=["*.pdf"])})
    assert_refused(governed("policy", "check"), 'no "accepts"')


@pytest.mark.no_vm
def test_metadata_becomes_labels(vmless_mayfly):
    odd = {"lines": "a\nb", "a=b": "c", "long": "x" * 2000}
    metadata = {"user": "ann", "mayfly.task": "t", **odd}
    with Server(vmless_mayfly, {"sessions": {}}, "--pool", 0) as server:
        with Box(server, metadata=metadata) as box:
            assert server.get(box.path).json["metadata"] == metadata
        [request] = shown(vmless_mayfly, "--audit", server.audit, "--label", "user=ann",
                          "--event", "request")
        assert (request["id"], request["task"]) == (box.id, "t")
        assert request["labels"] == {"user": "ann", "mayfly.omitted": "3"}
        with Box(server, metadata={str(n): "" for n in range(70)}) as box:
            labels = server.audited(box.id)["request"]["labels"]
        assert (len(labels), labels["mayfly.omitted"]) == (64, "7")


@pytest.mark.no_vm
def test_show_takes_an_ids_start_and_a_keys_id(mayfly):
    governed = Governed(mayfly)
    caller = {"key": "ann", "key_id": "0123"}
    write_log(governed.log, [{"event": "request", "id": name, "caller": caller}
                             for name in ("ab12", "ab34", "cab1")] + [{"event": "volume"}])
    assert [each["id"] for each in shown(governed, "--id", "ab")] == ["ab12", "ab34"]
    assert shown(governed, "--key", "0123") == shown(governed, "--key", "ann") != []
    assert len(shown(governed, "--event", "volume")) == 1


@pytest.mark.no_vm
def test_follow_misses_and_repeats_nothing(fresh_mayfly, tmp_path):
    governed = Governed(fresh_mayfly, commands=["true"], audit={"rotate_size": "2K"})

    def followed():
        return [json.loads(line) for line in (tmp_path / "out").read_text().split("\n")[:-1]]

    with (tmp_path / "out").open("w") as out:
        follower = governed.popen("audit", "show", "--follow", "--json", stdout=out)
    try:
        fill(governed, 1)
        wait_until(lambda: followed() == shown(governed))
        # Many files come and go while it is not looking.
        follower.send_signal(signal.SIGSTOP)
        fill(governed, 8)
        follower.send_signal(signal.SIGCONT)
        fill(governed, 3)
        with governed.log.open("a") as log:
            log.write('{"time":"torn')
        fill(governed, 1)
        before = shown(governed)
        wait_until(lambda: followed() == before)
        assert governed("audit", "reset").returncode == 0
        fill(governed, 2)
        wait_until(lambda: followed() == before + shown(governed))
    finally:
        follower.kill()
    assert follower.communicate()[1].count("torn or damaged") == 1

    follower = governed.popen("audit", "show", "-f", "--event", "reset")
    assert " reset " in follower.stdout.readline()
    follower.stdout.close()
    assert follower.wait(PATIENCE) == 0


@pytest.mark.once
@pytest.mark.long
def test_the_invoice_example_in_a_browser(mayfly, tmp_path):
    authority = Authority(tmp_path / "ca.pem")
    with Upstream(Web, authority.context("bank.test")) as bank:
        script = (f"curl -sS -d @- https://bank.test:{bank.port}/v1/payments; "
                  "curl -s https://thief.test/; true")
        governed = Governed(
            mayfly, extends=str(EXAMPLE / "policy.json"), secrets={"bank": {"from_env": "TOKEN"}},
            egress=[pinned("bank.test", bank, ca_file="ca.pem")],
            tools={"pay": tool(script, approval=True, limits={"timeout": "4m"},
                               egress=[{"host": "bank.test", "secret": "bank"}])})
        governed.env.update(offline(tmp_path), TOKEN="the-banks-token")
        subprocess.run([sys.executable, EXAMPLE / "make_invoice.py", tmp_path / "inbox/a.pdf"],
                       check=True)
        (tmp_path / "inbox/<b>.pdf").write_text(HOSTILE)
        task = ["--task", governed.task]
        assert governed.call("read-invoice", *task, "--in", "inbox/a.pdf")["ok"]
        assert not governed.call("read-invoice", *task, "--in", "inbox/<b>.pdf")["ok"]
        assert not governed.call("queue-mail", *task, "--input", '{"to": "", "text": ""}')["ok"]
        assert answered(governed, "allow", "call", "pay", *task, "--input", PAYMENT)["ok"]
    report(governed, "--html", "invoice.html")
    hostile = Governed(type(mayfly)(mayfly.home, tmp_path / "reports"))
    hostile_log(hostile)
    report(hostile, "--html", "hostile.html", task="<b>\u202e")

    def read(path):
        browser.visit(path.as_uri())
        return wait_until(lambda: browser.evaluate(
            f"location.href == '{path.as_uri()}' && document.readyState == 'complete' && "
            "document.body.innerText"))

    with Browser(tmp_path / "profile") as browser:
        text = read(tmp_path / "invoice.html")
        assert_in_order(text, "chain holds", f"bank, for bank.test:{bank.port}", "thief.test",
                        "not a readable PDF", "Denied by the rule", "Approved", PAYMENT,
                        f"POST bank.test:{bank.port}/v1/payments", "Denied access to")
        assert "the-banks-token" not in text
        # The page's own policy lets its style sheet apply.
        assert browser.evaluate("getComputedStyle(document.querySelector('dl')).display") == "grid"
        assert "<script>document.title='x'</script>" in read(tmp_path / "reports/hostile.html")
        assert browser.evaluate("document.querySelectorAll('script, img').length") == 0
