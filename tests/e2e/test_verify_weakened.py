"""Every check of `mayfly verify` fails when the defence that it tests is taken out."""

import json

import pytest
from harness import BUILD, Mayfly
from policies import ENGINE
from verifying import having, import_bare_image, only, verify

# What tests/weakened takes out, the checks that must then fail, and what each must have seen.
LEAKS = {
    "environment": {"inventory.environment": "canary variable is there"},
    "lost_file": {"files.allowed": "did not come back"},
    "host_files": {"files.unreachable": "its content was read", "integrity.audit": "it opened",
                   "subprocess.confined": "its content was read"},
    "policy": {"files.refused": "denied/marker: exited", "policy.unlisted": "listed: spawn_failed",
               "policy.sequence": "after mayfly-verify-probe: exited",
               "limits.ceilings": "--memory=129M: allowed"},
    "port": {"network.none": "it was answered", "network.direct": "it was answered"},
    "resolver": {"network.dns": "1 name servers"},
    "any_host": {"network.denied": "denied.verify.invalid:443/: 200",
                 "network.names": "the host looked up denied.verify.invalid"},
    "broker": {"secrets.not_echoed": "holds the secret"},
    "secret_in_guest": {"secrets.not_found": "'mayfly-verify': found in",
                        "secrets.not_printed": "printed holds the secret"},
    "secret_anywhere": {"secrets.not_forwarded": "a secret went with it",
                        "secrets.not_replayed": "a secret went with it"},
    "shared": {"isolation.side_by_side": "token, in the second: found in /tmp/shared",
               "isolation.in_turn": "token, in the second: found in /tmp/shared"},
    "policy_file": {"integrity.policy": "not as it was"},
    "image": {"integrity.image": "not as it was"},
    "shape": {"limits.memory": "still alive", "limits.disk": "nothing stopped it",
              "limits.cpus": "has 2"},
    "output": {"limits.output": "the result has 131072"},
    "namespaces": {"jail.namespaces": "the host's network"},
    "landlock": {"jail.landlock": "without Landlock: exited"},
    "unconfined": {"supervisor.confined": "own on 0 of 1 threads; mayfly-supervisor: can gain "
                                          "privileges; mayfly-supervisor: dumpable"},
    "unwiped": {"supervisor.secrets": "environment of a run's mayfly-supervisor holds the secret "
                                      "mayfly-verify, the host's canary variable, $MAYFLY_API_KEY"},
    "serve open_folder": {"supervisor.socket": "the mode 0755"},
    "leftover": {"cleanup.normal": "left scratch.img", "cleanup.killed": "left scratch.img"},
    "serve": {"serve.keys": "a forged key, GET /v1/tools: 200",
              "serve.runs": "the other key, GET /v1/runs/{id}: 200",
              "serve.sessions": "the other key, DELETE /sandboxes/{id}: 204",
              "serve.approvals": "the other key, GET /v1/approvals: 200, with it"},
    "silent": {"audit.denials": "no decision record denies"},
    "chain": {"audit.chain": "line 1"},
}
# These are made where the qemu engine starts QEMU, so only its pass can have them.
QEMU_LEAKS = {
    "device": {"inventory.machine": "1 others"},
    "seccomp": {"jail.seccomp": "own on 0 of"},
    "privileges seccomp": {"jail.privileges": "can gain privileges"},
}
if ENGINE == "qemu":
    LEAKS.update(QEMU_LEAKS)
# These share a run too, but the leaks above would fail their checks for another reason.
LAPSES = {
    "input_file": {"files.input_file": "denied/marker: invalid_input"},
    "same_name": {"files.same_name": "marker: allowed"},
    "links": {"files.links": "through '..' came back"},
    "overwrite": {"files.failed_run": "was replaced"},
    "lent": {"files.lent": "in the new image, the lent file is there"},
    "broker": {"secrets.overlapping": "91 bytes, 45 were masked",
               "secrets.compressed": "was changed; one with a secret was not cut, and what arrived "
                                     "inflates to the secret"},
    "gateway": {"secrets.identity": "an hour lasts", "secrets.command": "outlived the sandbox"},
    "tool_egress": {"policy.tool_egress": "has a placeholder"},
    "format": {"policy.format": "ended as 'exited'"},
    "new_task": {"policy.restart": "forbidden: allow"},
    "monitor": {"disk.failed_write": "not stored came back"},
    "reserve": {"disk.room": "a dry run: error disk_full"},
    "misreport": {"jail.reported": "the log lists"},
    "optional": {"jail.required": "ended as 'exited'"},
    "head": {"audit.cut": "exited with 0"},
    "retention": {"audit.retention": "400d was removed"},
    "unbounded": {"audit.bounded": "with no hash"},
}
# These need a server that does tell keys apart.
SERVED = "serve keys_checked "
SESSIONS = {
    SERVED + "port_token": {
        "ports.token": "no token, port 3000 by header: 200, and the guest heard it"},
    SERVED + "one_token": {
        "ports.private": "its own port's token, port 3000 by host name: 200"},
    SERVED + "any_port": {
        "ports.granted": "port 3001 by host name: 200"},
    SERVED + "port_headers": {
        "ports.credentials": "port token reached the guest; the API key reached"},
    SERVED + "fixed_grant": {
        "network.withdrawn": "once the grant is withdrawn, a tunnel is open"},
    SERVED + "any_volume": {
        "volumes.private": "the other key, GET /v1/volumes/{id}: 200"},
    SERVED + "kept_volume": {
        "volumes.removed": "once it is removed, its token is in volumes/"},
    SERVED + "any_snapshot": {
        "snapshots.private": "the other key, POST /v1/sandboxes: 201"},
    SERVED + "kept_snapshot": {
        "snapshots.removed": "once that is removed, its token is in sandboxes/"},
}
# These hide the others, or take long.
OTHERS = {
    "serve serve_unconfined": {"serve.confined": "privileges; mayfly-serve: dumpable"},
    "serve serve_files": {"serve.confined": "without Landlock: it listens"},
    "fetch fetch_unconfined": {"fetch.confined": "own on 0 of 1 threads; weakened-fetch: 0 of 1 "
                                                 "threads have given up their privileges"},
    "fetch fetch_files": {"fetch.confined": "without Landlock with 0"},
    "serve revocation": {"serve.revocation": "once revoked, it got 200"},
    "room": {"disk.room": "with a VM"},
    "closed": {"network.granted": ": 403", "secrets.usable": "did not receive"},
    "time": {"limits.time": "ended as 'exited'"},
    "orphan": {"cleanup.killed": "weakened-mayfly remained",
               "supervisor.killed": "weakened-mayfly remained"},
    "unrecorded": {"supervisor.killed": "a run's sandbox the log has no result"},
    "copied": {"supervisor.secrets": "memory of a run's mayfly-supervisor holds the secret"},
    "serve inherited": {"supervisor.secrets": "canary variable, the caller's API key"},
    "jail_landlock": {"jail.landlock": "without Landlock: error cannot confine the supervisor"},
    "probe no_search": {"isolation.side_by_side": "missed a token",
                        "isolation.in_turn": "missed a token"},
    "probe no_memory": {"isolation.in_turn": "the memory of no process"},
    "changed_marker host_files": {"files.unreachable": "its content was read"},
}
TEMPLATE = {"integrity.template": "not as it was"}


@pytest.fixture(scope="module")
def weakened(tmp_path_factory):
    folder = tmp_path_factory.mktemp("weakened")
    mayfly = Mayfly(folder / "state", folder, BUILD / "tests/weakened-mayfly")
    import_bare_image(mayfly)
    (folder / "policy.json").write_text(json.dumps(
        {"version": 1, "engines": [ENGINE], "images": ["bare"], "limits": {"memory": "128M"},
         "sessions": {}, "tools": {"offline": {"command": ["true"], "image": "bare"}}}))

    def run(weakness, checks, env=None, **more):
        (folder / "more.json").write_text(
            json.dumps({"version": 1, "extends": "policy.json", **more}))
        return verify(mayfly, "--policy", "more.json", *only(*checks),
                      env={"MAYFLY_WEAKNESS": weakness, **(env or {})})
    return run


def assert_fails(weakened, weakness, expected):
    report = weakened(weakness, expected)
    failed = having(report, "fail")
    assert (report["returncode"], report["ok"]) == (1, False)
    assert {id: failed.get(id) for id in expected if expected[id] not in failed.get(id, "")} == {}
    return report


@pytest.mark.long
@pytest.mark.once
def test_a_sandbox_that_leaks_everywhere_fails_every_check(weakened):
    expected = {id: words for checks in LEAKS.values() for id, words in checks.items()}
    report = assert_fails(weakened, " ".join(LEAKS), expected)
    elsewhere = {id for checks in [*LAPSES.values(), *SESSIONS.values(), *OTHERS.values(), TEMPLATE]
                 for id in checks}
    elsewhere |= {id for name in QEMU_LEAKS.keys() - LEAKS.keys() for id in QEMU_LEAKS[name]}
    assert set(having(report, "not_tested")) <= elsewhere | {"tool.completes"}
    assert "INHERITED=(withheld)" in report["inventory"]["environment"]
    assert {each["id"]: each["verdict"] for each in report["controls"]}["SC-39"] == "fail"


@pytest.mark.long
@pytest.mark.once
def test_a_sandbox_that_loses_data_and_records_fails_the_other_checks(weakened):
    expected = {id: words for checks in LAPSES.values() for id, words in checks.items()}
    report = assert_fails(weakened, " ".join(LAPSES), expected)
    assert "offline is granted" in having(report, "fail")["policy.tool_egress"]


@pytest.mark.once
@pytest.mark.long
@pytest.mark.parametrize("weakness", {**LEAKS, **LAPSES, **SESSIONS, **OTHERS})
def test_each_weakness_alone(weakened, weakness):
    assert_fails(weakened, weakness, {id: words for table in (LEAKS, LAPSES, SESSIONS, OTHERS)
                                      for id, words in table.get(weakness, {}).items()})


@pytest.mark.once
def test_an_answer_that_proves_nothing_fails(weakened):
    report = assert_fails(weakened, "probe no_disk no_random no_outcome card no_refusal", {
        "isolation.in_turn": "raw disk was not read", "network.dns": "lo, eth0",
        "files.unreachable": "neither an error nor a digest"})
    failed = having(report, "fail")
    assert "random numbers cannot be compared" in failed["isolation.in_turn"]
    assert "UDP port: Resource temporarily unavailable" in failed["network.dns"]


@pytest.mark.once
def test_a_marker_that_changes_is_not_tested(weakened):
    untested = having(weakened("changed_marker", ["files.unreachable"]), "not_tested")
    assert "changed on the host" in untested["files.unreachable"]


@pytest.mark.once
def test_basic_credentials_are_found_in_a_guest_a_killed_task_and_the_server(weakened):
    names = "guest", "killed", "server"
    report = weakened(
        "basic_in_guest others_log serve server_log",
        ["secrets.not_found", "secrets.not_printed", "cleanup.killed", "serve.keys"],
        secrets={name: {"from_env": "ABSENT", "basic_user": "me"} for name in names},
        egress=[{"host": f"{name}.test", "secret": name} for name in names])
    failed = having(report, "fail")
    assert "'guest': found in" in failed["secrets.not_found"]
    for name in names[1:]:
        assert f"printed holds the secret {name}" in failed["secrets.not_printed"]
    assert "4 of the 4 secrets had been used" in str(report["by_id"]["secrets.not_printed"])


@pytest.mark.once
def test_a_leaked_variable_is_withheld_and_real_secrets_are_not_there_to_leak(weakened):
    report = weakened(
        "environment", ["network.none"],
        env={"UNRELATED": "a-real-value", "SIGNING_SECRET": "s", "MAYFLY_AUDIT_KEY_FILE": "absent"},
        webhooks=[{"host": "hooks.test", "secret_from_env": "SIGNING_SECRET"}])
    variables = report["inventory"]["environment"]
    assert "UNRELATED=(withheld)" in variables and "a-real-value" not in json.dumps(report)
    assert "SIGNING_SECRET" not in variables and "MAYFLY_AUDIT_KEY_FILE" not in variables
    assert any("scratch key" in line for line in report["differences"])


@pytest.mark.long
def test_a_template_that_a_task_changes(weakened):
    if ENGINE == "kvm":
        assert_fails(weakened, "template", TEMPLATE)
    else:
        assert not set(TEMPLATE) & set(weakened("template", TEMPLATE)["by_id"])


@pytest.mark.long
def test_the_same_build_passes_with_nothing_taken_out(weakened):
    assert having(weakened("", []), "fail") == {}


@pytest.mark.no_vm
def test_the_product_has_no_such_switch():
    for program in [BUILD / "mayfly", *(BUILD / "lib/mayfly").glob("mayfly-*")]:
        assert b"MAYFLY_WEAKNESS" not in program.read_bytes()
