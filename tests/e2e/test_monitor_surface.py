"""How much a guest can reach in the monitor, and how much a subverted monitor can reach."""

import ast
import re

import pytest

from architecture import NATIVE
from harness import BUILD, ROOT

pytestmark = pytest.mark.no_vm

FILTERS = sorted(path.stem for path in (ROOT / "vmm/jail/filters").glob("monitor*.c"))
# Offsets in struct seccomp_data
NUMBER, ARCHITECTURE, SECOND_ARGUMENT, SIXTH_ARGUMENT = 0, 4, 24, 56
PWRITEV2 = {0xC000003E: 328, 0xC00000B7: 287}[NATIVE.audit]
X32_BIT = 0x40000000
KVM_RUN, KVM_CREATE_VCPU = 0xAE80, 0xAE41
KILL_PROCESS, ALLOW = 0x80000000, 0x7FFF0000
LOAD, AND, JUMP, RETURN = 0x20, 0x54, 0x05, 0x06
TESTS = {0x15: int.__eq__, 0x25: int.__gt__, 0x35: int.__ge__}


def compiled(name):
    """The BPF that is built into the monitor, as rows of (code, if true, if false, constant)."""
    rows = re.findall(r"\{(0x\w+, .*)\},", (BUILD / f"filters/{name}.c").read_text())
    return [ast.literal_eval(row) for row in rows]


def actions(program, known, at=0, value=None):
    """All that a filter can answer for a call of which only the words in `known` are fixed."""
    code, if_true, if_false, constant = program[at]
    if code == RETURN:
        return {constant}
    if code == LOAD:
        return actions(program, known, at + 1, known.get(constant))
    if code == AND:
        return actions(program, known, at + 1, None if value is None else value & constant)
    if code == JUMP:
        skips = [constant]
    elif value is None:
        skips = [if_true, if_false]
    else:
        skips = [if_true if TESTS[code](value, constant) else if_false]
    return set().union(*(actions(program, known, at + 1 + skip, value) for skip in skips))


def allowed_calls(program, architecture=NATIVE.audit):
    answers = {number: actions(program, {ARCHITECTURE: architecture, NUMBER: number})
               for low in range(1024) for number in (low, low | X32_BIT)}
    assert set().union(*answers.values()) <= {ALLOW, KILL_PROCESS}
    return {number for number, possible in answers.items() if ALLOW in possible}


def allowed_requests(program):
    """Tries every request of KVM's, of any size, a terminal's, and each that the filter names."""
    named = {constant for *_, constant in program}
    candidates = {*named, *(each + 1 for each in named), *range(0xAE00, 0xAF00), 0x5412}
    call = {ARCHITECTURE: NATIVE.audit, NUMBER: NATIVE.ioctl}
    return {request for request in candidates
            if ALLOW in actions(program, {**call, SECOND_ARGUMENT: request})}


@pytest.mark.parametrize("name", FILTERS)
def test_a_filter_allows_at_most_16_calls(name):
    program = compiled(name)
    calls, requests = allowed_calls(program), allowed_requests(program)
    assert 0 < len(calls) <= 16
    assert not allowed_calls(program, NATIVE.compatible_audit)
    assert all(request >> 8 & 0xFF == 0xAE for request in requests)
    assert not requests & {NATIVE.identity_request, KVM_CREATE_VCPU}
    row = re.search(rf"\| `{name}` \| (\d+) \| (\d+) \| (\d+) \|",
                    (ROOT / "docs/security.md").read_text())
    assert (len(calls), len(requests)) == (int(row[1]), int(row[2 + NATIVE.filter_column]))


@pytest.mark.parametrize("name", FILTERS)
def test_a_write_takes_no_flags(name):
    """Each flag of pwritev2() leads to more of the kernel's code."""
    call = {ARCHITECTURE: NATIVE.audit, NUMBER: PWRITEV2, SIXTH_ARGUMENT + 4: 0}
    assert actions(compiled(name), {**call, SIXTH_ARGUMENT: 0}) == {ALLOW}
    for bit in range(32):
        assert actions(compiled(name), {**call, SIXTH_ARGUMENT: 1 << bit}) == {KILL_PROCESS}


def test_a_task_runs_with_two_requests():
    assert allowed_requests(compiled("monitor")) == {KVM_RUN, NATIVE.interrupt_request}


def test_the_monitor_is_under_5000_lines():
    rows = [line.split() for line in (BUILD / "monitor-lines.txt").read_text().splitlines()]
    lines = {name: int(count) for count, name in rows}
    devices = {str(path.relative_to(ROOT)) for path in (ROOT / "virtio").glob("*.[ch]")}
    assert lines.keys() >= {*devices, "vmm/monitor/main.c", "vmm/base/message.c"}
    assert lines.pop("total") == sum(lines.values()) < 5000
