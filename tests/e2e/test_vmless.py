"""The engine of tests/vmless: it is kept from the host, and from what is shipped."""

import os

import pytest
from harness import BUILD, VMLESS

pytestmark = pytest.mark.no_vm


def test_it_runs_commands_and_copies_files(vmless_mayfly):
    (vmless_mayfly.cwd / "in.txt").write_text("b\na\n")
    done = vmless_mayfly.sh("cat; sort in.txt >out.txt; echo oops >&2; kill -TERM $$",
                            "--in", "in.txt", "--out", "out.txt", input="given")
    assert (done.returncode, done.stdout) == (143, "given") and "oops" in done.stderr
    assert (vmless_mayfly.cwd / "out.txt").read_text() == "a\nb\n"


def test_a_guest_has_its_own_files_and_processes_and_no_privilege(vmless_mayfly):
    spaces = ["mnt", "pid", "net"]
    script = f"""set -e
        [ ! -e /tmp/mine ]; [ ! -e {vmless_mayfly.home} ]; [ ! -w /usr ]; touch /tmp/mine
        grep -q '^CapEff:.0*$' /proc/self/status; grep -q '^NoNewPrivs:.1' /proc/self/status
        cd /proc/self/ns; readlink {' '.join(spaces)}"""
    ours = {os.readlink(f"/proc/self/ns/{name}") for name in spaces}
    for _ in range(2):
        theirs = set(vmless_mayfly.output(script).split())
        assert len(theirs) == len(spaces) and not theirs & ours


def test_no_shipped_program_has_it():
    assert b"vmless-agent" in VMLESS.read_bytes()
    for path in BUILD / "mayfly", *(BUILD / "lib/mayfly").glob("mayfly-*"):
        assert b"vmless" not in path.read_bytes(), path
