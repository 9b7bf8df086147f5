"""The machine that an x86-64 guest finds. Only an x86-64 host collects these."""

import pytest

from harness import BUILD, assert_refused
from installing import installation


@pytest.mark.kvm
def test_interrupts_come_only_where_the_guest_allows_them(shared_home, tmp_path):
    """In the lab, a failure means that tools/lab.d/mend_svm.c does not recognise this QEMU."""
    kernel = (BUILD / "tests/interrupts").read_bytes()
    mayfly = installation(tmp_path, shared_home, "vmlinux", kernel)
    assert_refused(mayfly.run("--cold", "--disk", "8M", "--", "true"),
                   "failed to boot: each interrupt came where it was allowed")
