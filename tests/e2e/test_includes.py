"""The check behind `make lint` that includes point one way."""

import subprocess
import sys

import pytest
from harness import ROOT
from trees import write_files

pytestmark = pytest.mark.no_vm


@pytest.mark.parametrize("path, header, allowed", [
    ("vmm/server/api/e2b/a.c", "vmm/base/fd.h", True),
    ("vmm/engine/a.c", "vmm/monitor/control.h", True),
    ("vmm/engine/a.c", "vmm/monitor/machine.h", False),
    ("vmm/base/a.c", "vmm/jail/jail.h", False),
    ("vmm/base/a.c", "vmm/base/../jail/jail.h", False),
    ("vmm/server/api/e2b/a.c", "vmm/server/api/native/run.h", False),
    ("vmm/monitor/a.c", "vmm/policy/policy.h", False),
    ("vmm/egress/a.c", "guest-agent/egress/relay.h", False),
    ("vmm/new/a.c", "vmm/base/fd.h", False),
])
def test_an_include(tmp_path, path, header, allowed):
    write_files(tmp_path, {path: f'#include "{header}"\n'})
    done = subprocess.run([sys.executable, ROOT / "tools/check_includes.py", path], cwd=tmp_path,
                          capture_output=True, text=True)
    assert (done.returncode, done.stderr.startswith(path)) == (int(not allowed), not allowed)
