"""The machine that an x86-64 guest finds. Only an x86-64 host collects these.

In the lab, a failure means that tools/lab.d/mend_svm.c does not recognise this QEMU.
"""

import os
import subprocess

import pytest

from harness import BUILD, Mayfly, assert_refused
from installing import installation


@pytest.mark.kvm
def test_interrupts_come_only_where_the_guest_allows_them(shared_home, tmp_path):
    kernel = (BUILD / "tests/interrupts").read_bytes()
    mayfly = installation(tmp_path, shared_home, "vmlinux", kernel)
    assert_refused(mayfly.run("--cold", "--disk", "8M", "--", "true"),
                   "failed to boot: each interrupt came where it was allowed")


@pytest.mark.long
@pytest.mark.kvm
def test_floating_point_on_another_cpu_does_not_disturb_a_guest(mayfly):
    def on_cpu(choose):
        return lambda: os.sched_setaffinity(0, [choose(os.sched_getaffinity(0))])

    assert mayfly.output("echo ran") == "ran\n"
    with subprocess.Popen([BUILD / "tests/reload_fpu"], preexec_fn=on_cpu(max)) as neighbour:
        try:
            for _ in range(5):
                assert mayfly.output("echo ran", preexec_fn=on_cpu(min)) == "ran\n"
            assert neighbour.poll() is None
        finally:
            neighbour.kill()


@pytest.mark.kvm
def test_a_snapshot_cannot_turn_on_nested_virtualisation(mayfly):
    usual_efer, svme = 0xd01, 0x1000
    snapshots = Mayfly(mayfly.home, mayfly.cwd, BUILD / "tests/snapshots")
    done = snapshots("save", f"swap {usual_efer:x} {usual_efer | svme:x}", "resume", "echo ran")
    assert (done.returncode, done.stdout) == (1, "") and "damaged" in done.stderr
