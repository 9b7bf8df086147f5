"""What is saved outlasts its host. Each step is a new boot of the lab, whose state folder is
carried to the next in a tar."""

import os
import platform
import shlex
import subprocess

import pytest
from harness import BUILD, PATIENCE, ROOT
from saving import COUNT_PROCESSES, LEAVE_PROCESS, SMALL

OLDER_CPU = {"x86_64": "max,-la57,-avx2", "aarch64": "cortex-a72"}[platform.machine()]
QUOTED_BUILD = shlex.quote(str(BUILD))
SHOW = shlex.quote(f"echo $(cat note; {COUNT_PROCESSES})")

FIRST = f"""
mayfly create --name work {shlex.join(SMALL)} >&2
mayfly exec work -- sh -c {shlex.quote(f"echo kept >note; {LEAVE_PROCESS}")}
mayfly snapshot create work ready >&2
mayfly pause work
"""

# Another build: its initramfs differs, and it ships no image.
UPGRADED = f"""
mkdir -p /tmp/new/lib/mayfly
cp {QUOTED_BUILD}/mayfly /tmp/new
find {QUOTED_BUILD}/lib/mayfly -type f ! -name '*.sqfs' -exec cp -t /tmp/new/lib/mayfly {{}} +
truncate -s +512 /tmp/new/lib/mayfly/initramfs
PATH=/tmp/new:$PATH
rm -r $MAYFLY_HOME/templates
mayfly resume work
mayfly exec work -- sh -c {SHOW}
mayfly pause work
mayfly exec "$(mayfly create --from ready)" -- sh -c {SHOW}
"""

ON_ANOTHER_CPU = f"""
sums() {{ cksum $MAYFLY_HOME/sandboxes/$(mayfly ps -q)/snapshot; }}
before=$(sums)
mayfly resume work 2>&1 || echo status $?
[ "$(sums)" = "$before" ]
mayfly resume --disk-only work
mayfly exec work -- sh -c {SHOW}
"""


def boot(script, state, **env):
    """Returns the lines that the script prints, and the state folder that it leaves."""
    whole = f"""export MAYFLY_HOME=/tmp/state MAYFLY_ENGINE=kvm PATH={QUOTED_BUILD}:$PATH
        {"tar -xC /tmp" if state else ""}
        {{ {script} }} >/tmp/printed
        cat /tmp/printed; printf '\\0'; tar -cSC /tmp --format=posix state"""
    done = subprocess.run([ROOT / "tools/lab", "--", "sh", "-ec", whole], input=state,
                          capture_output=True, env=os.environ | env, timeout=5 * PATIENCE)
    assert done.returncode == 0, done.stderr.decode()
    printed, _, state = done.stdout.partition(b"\0")
    return printed.decode().splitlines(), state


@pytest.mark.long
@pytest.mark.once
def test_a_reboot_an_upgrade_and_another_processor():
    _, state = boot(FIRST, b"")
    printed, state = boot(UPGRADED, state)
    assert printed == ["work", "kept 1", "work", "kept 1"]
    (refusal, *printed), _ = boot(ON_ANOTHER_CPU, state, LAB_CPU=OLDER_CPU)
    assert "incompatible processor" in refusal and "--disk-only" in refusal
    assert printed == ["status 125", "work", "kept 0"]
