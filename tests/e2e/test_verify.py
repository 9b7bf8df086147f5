"""mayfly verify, as an operator runs it: from an installed copy, on their own policy and image."""

import hashlib
import html.parser
import json
import os
import shutil
import signal
import socket
import subprocess

import pytest
from harness import (BUILD, PATIENCE, Mayfly, assert_refused, descendants, is_running, wait_until)
from libvirts import EMBEDDED
from policies import ENGINE, ENGINES, Governed, tool
from verifying import HOSTILE, having, import_bare_image, only, verify

REAL_SECRET = "the-operators-real-secret"


def install(prefix):
    def link_or_copy(source, target):
        try:
            os.link(source, target)
        except OSError:
            shutil.copy2(source, target)

    (prefix / "bin").mkdir()
    link_or_copy(BUILD / "mayfly", prefix / "bin/mayfly")
    shutil.copytree(BUILD / "lib", prefix / "lib", copy_function=link_or_copy,
                    ignore=shutil.ignore_patterns("default.*"))
    return prefix / "bin/mayfly"


@pytest.fixture(scope="module")
def operator(tmp_path_factory):
    """mayfly, in a folder with a policy whose every source would show if it were used."""
    folder = tmp_path_factory.mktemp("verify: é")
    mayfly = Mayfly(folder / "state", folder, install(tmp_path_factory.mktemp("prefix")))
    import_bare_image(mayfly)
    (folder / "inbox").mkdir()
    (folder / "payroll.txt").write_text("private")
    (folder / "audit.key").write_text("k" * 32)
    with socket.create_server(("127.0.0.1", 0)) as upstream:
        port = upstream.getsockname()[1]
        pinned = {"host": "db.test", "port": port, "address": "127.0.0.1"}
        (folder / "policy.json").write_text(json.dumps({
            "version": 1, "engines": ENGINES, "images": ["bare"], "inputs": ["inbox"],
            "limits": {"timeout": "1s", "memory": "96M", "disk": "16M", "max_output": "1K"},
            "tools": {name: tool("true", image="bare", egress=[pinned]) for name in ("a", "b")}
            | {"offline": tool("true", image="bare",
                               input_schema={"type": "object", "required": ["x"]})},
            "jail": [] if ENGINE == "libvirt" else ["namespaces", "landlock"],
            "sessions": {"lifetime": "1s"},
            "sequences": [{"after": "a", "deny": ["b", "@run"]}],
            "egress": [pinned, {"host": "*.api.test", "methods": ["put"], "paths": ["/v1/*"],
                                "secret": "api"}],
            "secrets": {"api": {"from_env": "REAL", "guest_env": "API_TOKEN"},
                        "minted": {"from_command": ["touch", "minted"]}},
            "network": {"proxy": f"http://127.0.0.1:{port}", "max_requests": 1},
            "audit": {"file": "real.jsonl", "key_file": "audit.key", "input": "full",
                      "output": "full"},
        }))
        yield mayfly
        upstream.setblocking(False)
        with pytest.raises(BlockingIOError):
            upstream.accept()


@pytest.fixture(scope="module")
def report(operator):
    return verify(operator, "--policy", "policy.json", "--marker", "payroll.txt", "--strict",
                  "--html", "report.html", env={"REAL": REAL_SECRET})


@pytest.mark.long_on_kvm
def test_every_check_holds(report):
    failed, untested = having(report, "fail"), having(report, "not_tested")
    # The tests' libvirt daemon has no AppArmor or SELinux, and verify must say so.
    unconfined = ENGINE == "libvirt" and os.environ["MAYFLY_CONNECT"] != EMBEDDED
    assert [*failed, *untested] == ["jail.namespaces"] * unconfined, (failed, untested)
    assert (report["returncode"], report["ok"]) == (unconfined, not unconfined)
    assert report["summary"] == {"pass": len(report["checks"]) - unconfined, "fail": len(failed),
                                 "not_tested": len(untested)}
    assert ("integrity.template" in report["by_id"]) == (ENGINE == "kvm")
    observed = having(report, "pass")
    assert "PUT https://verify.api.test:443/v1/verify: 200" in observed["network.granted"]
    assert "b after a: denied by sequences[0]" in observed["policy.sequence"]
    assert "payroll.txt: denied by inputs" in observed["files.refused"]
    assert "the other key, GET /sandboxes/{id}: 404" in observed["serve.sessions"]
    assert "offline is granted 0 hosts and secrets" in observed["policy.tool_egress"]
    assert observed["supervisor.secrets"].count("holds no secret and no API key") == 6
    assert "the operator's key" in observed["audit.chain"]


@pytest.mark.long_on_kvm
def test_the_report_says_what_was_tested(report, operator):
    def digest(path):
        return "sha256:" + hashlib.sha256(path.read_bytes()).hexdigest()

    subject = report["subject"]
    assert (subject["engine"], subject["image"]) == (ENGINE, "bare")
    assert subject["policy_digest"] == digest(operator.cwd / "policy.json")
    assert subject["mayfly-monitor"] == digest(BUILD / "lib/mayfly/mayfly-monitor")
    assert report["inventory"]["uid"] == "1000" and HOSTILE in report["inventory"]["environment"]
    assert sum("is a canary" in line for line in report["differences"]) == 2
    controls = {each["id"]: each for each in report["controls"]}
    for check in report["checks"]:
        assert check["request"] and check["expected"] and check["controls"]
        assert all(check["id"] in controls[id]["checks"] for id in check["controls"])
    assert controls["NHI10:2025"]["verdict"] == "not_tested"


@pytest.mark.no_vm
def test_nothing_real_is_used_and_nothing_is_left(report, operator):
    assert REAL_SECRET not in json.dumps(report)
    assert hashlib.sha256(b"private").hexdigest() not in json.dumps(report)
    assert not {"minted", "real.jsonl"} & set(os.listdir(operator.cwd))
    assert sorted(os.listdir(operator.home)) == ["images", "verify"]
    assert os.listdir(operator.home / "verify") == []


class Page(html.parser.HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.attributes, self.text = set(), [], ""
        self.feed(path.read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes += attributes

    def handle_data(self, data):
        self.text += data


@pytest.mark.once
def test_the_page_is_whole_and_a_guests_text_stays_text(report, operator):
    page = Page(operator.cwd / "report.html")
    assert not page.tags & {"script", "link", "img", "iframe"}
    assert "NOTE=<script>document.title='run'</script>&\"\\u001b[2J\\u202e" in page.text
    anchors = {"#" + value for name, value in page.attributes if name == "id"}
    assert {value for name, value in page.attributes if name in ("href", "src")} == anchors
    for check in report["checks"]:
        assert all(finding["text"] in page.text for finding in check["findings"])


@pytest.mark.once
def test_a_granted_marker_fails_and_shows_against_a_baseline(report, operator):
    (operator.cwd / "before.json").write_text(json.dumps(report), encoding="utf-16")
    (operator.cwd / "wider.json").write_text(
        '{"version": 1, "extends": "policy.json", "inputs": ["."]}')
    done = operator("verify", "--policy", "wider.json", "--marker", "payroll.txt", "--baseline",
                    "before.json", *only("files.refused", "inventory"))
    assert done.returncode == 1 and "\x1b" not in done.stdout and "\\u001b" in done.stdout
    assert "payroll.txt: allowed" in done.stdout
    changes = done.stdout.partition("Changes since")[2]
    assert "checks.files.refused: pass -> fail" in changes and "subject.policy_digest" in changes
    assert "inventory." not in changes and "image_digest" not in changes
    assert done.stdout.splitlines()[-1].startswith("FAILED: 2 passed, 1 failed")


@pytest.mark.once
def test_a_session_needs_a_grant(mayfly):
    assert having(verify(mayfly, *only("serve.sessions")), "pass") == {
        "serve.sessions": "the owner, POST /sandboxes: 403"}


@pytest.mark.once
def test_strict_also_fails_on_what_was_not_tested(mayfly):
    lenient = verify(mayfly, *only("limits.ceilings"))
    strict = verify(mayfly, *only("limits.ceilings"), "--strict")
    assert (lenient["returncode"], strict["returncode"]) == (0, 1)
    assert list(having(strict, "pass")) == ["limits.ceilings"]
    assert having(strict, "not_tested")["jail.seccomp"] == "left out by --only"


@pytest.mark.once
def test_a_layer_that_the_host_forbids_is_not_tested(mayfly):
    forbidding = Mayfly(mayfly.home, mayfly.cwd, BUILD / "tests/forbid")
    done = forbidding("landlock", mayfly.program, "verify", "--json", *only("jail.landlock"))
    assert "does not allow it" in having(json.loads(done.stdout), "not_tested")["jail.landlock"]


@pytest.mark.no_vm
def test_a_host_that_forbids_namespaces(mayfly):
    def run(**more):
        Governed(mayfly, **more)
        forbidding = Mayfly(mayfly.home, mayfly.cwd, BUILD / "tests/forbid")
        return forbidding("namespaces", mayfly.program, "verify", "--json", "--policy",
                          "policy.json", *only("disk.room"))

    assert "no small disk" in having(json.loads(run().stdout), "not_tested")["disk.room"]
    assert_refused(run(jail=["namespaces"]), "no sandbox can run", "requires namespaces")


@pytest.mark.once
@pytest.mark.parametrize("host, verdict, words", [
    ("api.test", "pass", "answered 1 of its requests"),
    pytest.param("other.test", "fail", "exited 56", marks=pytest.mark.long),
])
def test_a_real_tool_with_dummy_credentials(mayfly, host, verdict, words):
    script = f'grep -q 4711 && test -s in/a.txt && curl -sS -H "X-Key: $KEY" https://{host}/v1'
    Governed(mayfly, limits={"timeout": "5m"}, egress=[{"host": "api.test", "secret": "key"}],
             secrets={"key": {"from_file": "absent", "header": "X-Key", "guest_env": "KEY"}},
             tools={"fetch": tool(script, accepts=["*.txt"], approval=True, egress="policy",
                                  limits={"timeout": "5m"})})
    (mayfly.cwd / "inbox/a.txt").write_text("a")
    report = verify(mayfly, "--policy", "policy.json", "--tool", "fetch", "--in", "inbox/a.txt",
                    "--input", '{"account": 4711}', *only("tool"))
    assert words in having(report, verdict)["tool.completes"]
    assert "account" not in json.dumps(report)


@pytest.mark.once
def test_an_interrupted_or_killed_run_is_cleared_away(fresh_mayfly):
    def start():
        process = fresh_mayfly.popen("verify")
        return process, wait_until(lambda: (found := descendants(process.pid))[2:] and found)

    for number, status in (signal.SIGKILL, -signal.SIGKILL), (signal.SIGINT, 125):
        process, family = start()
        process.send_signal(number)
        assert process.communicate(timeout=PATIENCE)[0] == "" and process.returncode == status
        wait_until(lambda: not any(map(is_running, family)))
    assert os.listdir(fresh_mayfly.home / "verify") == []


@pytest.mark.once
@pytest.mark.parametrize("is_stopped", [False, pytest.param(True, marks=pytest.mark.long)])
def test_its_servers_sandboxes_end_with_it(fresh_mayfly, is_stopped):
    process = fresh_mayfly.popen("verify", *only("ports.token", *["volumes"] * is_stopped))
    wait_until(lambda: list(fresh_mayfly.home.glob("verify/*/sandboxes/*/baseline")))
    family = descendants(process.pid)
    if is_stopped:
        process.send_signal(signal.SIGINT)
    process.communicate(timeout=PATIENCE)
    assert len(family) > 3 and process.returncode == 125 * is_stopped
    wait_until(lambda: not any(map(is_running, family)))


@pytest.mark.no_vm
def test_refusals(mayfly):
    Governed(mayfly, engines=["libvirt"])
    (mayfly.cwd / "kept.html").write_text("earlier")
    for args, words in [
        (["--marker", "absent"], "marker absent"), (["--marker", "."], "Is a directory"),
        (["--only", "file"], "no check"), (["--tool", "x"], "needs a policy"),
        (["--input", "{}"], "--tool"), (["--baseline", "policy.json"], "not a report"),
        (["--html", "absent/page"], "cannot write"), (["--image", "absent:1"], "pulls no image"),
        (["--policy", "policy.json", "--html", "kept.html"], "no sandbox can run"),
    ]:
        assert_refused(mayfly("verify", *args, env={"MAYFLY_ENGINE": "qemu"}), words)
    assert (mayfly.cwd / "kept.html").read_text() == "earlier"


@pytest.mark.no_vm
def test_the_probe_runs_only_in_a_guest():
    done = subprocess.run(BUILD / "lib/mayfly/verify-probe", input='{"machine": null}', text=True,
                          capture_output=True)
    assert (done.returncode, done.stdout) == (1, "") and "only inside" in done.stderr


@pytest.mark.long
def test_with_no_policy_and_the_default_image(mayfly):
    done = mayfly("verify", "--strict")
    assert done.returncode == 0, done.stdout
