"""Counts what a sandbox costs on the kvm engine: VM exits, host system calls and memory.

These carry over from the lab to hardware. Both kinds of count need root.
"""

import argparse
import json
import os
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from timing import MAYFLY, checked

RUN = [MAYFLY, "run", "--engine", "kvm"]
EVENTS = {"kvm:kvm_exit": "VM exits", "kvm:kvm_page_fault": "  of which page faults",
          "raw_syscalls:sys_enter": "host system calls"}
GUEST_MEMORY = 512 << 20
IDLE_SECONDS = 20
SUPERVISOR = "mayfly-supervis"


def perf_stat(*arguments: str) -> dict[str, str]:
    with tempfile.NamedTemporaryFile("r") as log:
        checked(["perf", "stat", "-x,", "-o", log.name, "-e", ",".join(EVENTS), *arguments])
        return {row[2]: row[0] for row in (line.split(",") for line in log) if len(row) > 2}


def count_events(command: list[str], rounds: int = 5) -> None:
    counts = perf_stat("-r", str(rounds), *RUN, *command)
    print(f"\nFor one `mayfly run -- {' '.join(command)}`, as the mean of {rounds}")
    for event, name in EVENTS.items():
        print(f"  {name:54}{counts[event]:>10}")


def kibibytes(text: str, *fields: str) -> int:
    """The sum of those fields of a file in /proc."""
    rows = (line.split() for line in text.splitlines())
    return sum(int(row[1]) for row in rows if row and row[0].rstrip(":") in fields)


def children(process: Path) -> dict[str, Path]:
    """By the name that each has in /proc, which is cut to 15 characters."""
    pids = (process / "task" / process.name / "children").read_text().split()
    return {Path("/proc", pid, "comm").read_text().strip(): Path("/proc", pid) for pid in pids}


def mean(processes: list[Path], field: str) -> int:
    return sum(kibibytes((each / "smaps_rollup").read_text(), field)
               for each in processes) // len(processes)


def private_memory(process: Path) -> tuple[int, int]:
    """The KiB that a monitor has written: in its guest's memory, and elsewhere."""
    mappings: list[tuple[int, bool, int]] = []
    for words in map(str.split, (process / "smaps").read_text().splitlines()):
        if not words[0].endswith(":"):
            start, is_template = int(words[0].split("-")[0], 16), "/templates/" in "".join(words)
        elif words[0] == "Anonymous:":
            mappings.append((start, is_template, int(words[1])))
    # The guest's memory starts with a page of the template.
    base = min(start for start, is_template, _ in mappings if is_template)
    guest = sum(size for start, _, size in mappings if base <= start < base + GUEST_MEMORY)
    return guest, sum(size for _, _, size in mappings) - guest


def start_idle() -> "subprocess.Popen[bytes]":
    task = subprocess.Popen([*RUN, "--timeout", "none", "cat"], stdin=subprocess.PIPE,
                            stdout=subprocess.PIPE, bufsize=0)
    assert task.stdin and task.stdout
    task.stdin.write(b".")
    assert task.stdout.read(1) == b"."
    return task


def start_ms(rounds: int = 11) -> float:
    results = [json.loads(checked([*RUN, "--json", "true"]).stdout) for _ in range(rounds)]
    return statistics.median(float(result["usage"]["start_ms"]) for result in results)


def measure_idle(count: int) -> None:
    def available() -> int:
        return kibibytes(Path("/proc/meminfo").read_text(), "MemAvailable")

    alone, before = start_ms(), available()
    tasks = [start_idle() for _ in range(count)]
    used = (before - available()) // count
    time.sleep(IDLE_SECONDS)
    exits = int(perf_stat("-a", "sleep", str(IDLE_SECONDS))["kvm:kvm_exit"])
    callers = [Path("/proc", str(task.pid)) for task in tasks]
    supervisors = [children(caller)[SUPERVISOR] for caller in callers]
    monitors = [next(iter(children(each).values())) for each in supervisors]
    guest, own = private_memory(monitors[-1])

    print(f"\nFor each of {count} runs that wait in `cat`")
    for name, value in {
        "guest pages dirtied": guest // 4,
        "the monitor's private KiB, guest pages aside": own,
        "PSS of the monitor with its guest, in KiB": mean(monitors, "Pss"),
        "PSS of its supervisor, in KiB": mean(supervisors, "Pss"),
        "PSS of its `mayfly run`, in KiB": mean(callers, "Pss"),
        "fall in the host's available KiB, its kernel's too": used,
        "VM exits a second": round(exits / count / IDLE_SECONDS, 2),
        "start time beside them, over start time alone": round(start_ms() / alone, 2),
    }.items():
        print(f"  {name:54}{value:10}", flush=True)
    for task in tasks:
        task.terminate()
    for task in tasks:
        task.wait()


def supervisor_of(sandbox: str) -> Path:
    """The process that listens on its control socket."""
    with socket.socket(socket.AF_UNIX) as control:
        control.connect(f"{os.environ['MAYFLY_HOME']}/sandboxes/{sandbox}/control")
        credentials = control.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
    return Path("/proc", str(int.from_bytes(credentials[:4], sys.byteorder)))


def measure_sessions(count: int = 20) -> None:
    sandboxes = [checked([MAYFLY, "create", "--engine", "kvm"]).stdout.decode().strip()
                 for _ in range(count)]
    try:
        for sandbox in sandboxes:
            checked([MAYFLY, "exec", "-n", sandbox, "--", "true"])
        supervisors = [supervisor_of(sandbox) for sandbox in sandboxes]
        recorders = [children(each)["mayfly-recorder"] for each in supervisors]
        print(f"\nFor each of {count} idle sessions, after one command")
        for name, processes in {"supervisor": supervisors, "recorder": recorders}.items():
            print(f"  {f'PSS of its {name}, in KiB':54}{mean(processes, 'Pss'):10}", flush=True)
    finally:
        checked([MAYFLY, "kill", *sandboxes])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--clones", type=int, default=200)
    clones = parser.parse_args().clones
    if os.geteuid() != 0:
        print("\nRun as root to count VM exits, system calls and memory too.", file=sys.stderr)
        return

    with tempfile.TemporaryDirectory() as home:
        os.environ["MAYFLY_HOME"] = home
        checked([*RUN, "true"])
        count_events(["true"])
        count_events(["python3", "-c", "1"])
        measure_idle(clones)
        measure_sessions()


if __name__ == "__main__":
    main()
