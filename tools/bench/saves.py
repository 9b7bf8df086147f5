"""Usage: saves.py kvm|vmless [--rounds N] [--paused N]

On kvm: what a save costs for its VM's size and for what was dirtied, and what a resume and a fork
cost beside a fresh start. On both: what paused sandboxes leave running, and take of the memory.
`vmless` is the engine of tests/vmless, which has all of a sandbox's processes but no VM.
"""

import argparse
import json
import os
import tempfile
import time
from pathlib import Path

from costs import kibibytes
from timing import BUILD, MAYFLY, Contender, checked, compare

FORKS = 20
# It answers through a pipe, to show that it is alive and has all of its memory.
PYTHON = """import os
data = os.urandom(1 << 20) * 64
os.mkfifo('/tmp/size')
while True:
    with open('/tmp/size', 'w') as pipe:
        pipe.write(f'{len(data)}\\n')
"""
ASK = "until [ -p /tmp/size ]; do sleep 0.2; done; head -1 /tmp/size"


class Host:
    def __init__(self, engine: str, home: Path) -> None:
        self.program = str(BUILD / "tests/vmless/mayfly") if engine == "vmless" else MAYFLY
        self.home = home
        os.environ.update(MAYFLY_HOME=str(home), MAYFLY_ENGINE=engine.replace("vmless", "qemu"))

    def __call__(self, *words: str) -> str:
        return checked([self.program, *words]).stdout.decode().strip()

    def timed(self, *words: str) -> tuple[float, str]:
        start = time.perf_counter()
        output = self(*words)
        return time.perf_counter() - start, output

    def start_python(self) -> str:
        sandbox = self("create", "--lifetime", "1h")
        self("exec", "-d", sandbox, "--", "python3", "-c", PYTHON)
        self.check_python(sandbox)
        return sandbox

    def check_python(self, sandbox: str) -> None:
        assert self("exec", sandbox, "--", "sh", "-c", ASK) == str(64 << 20)

    def processes(self) -> list[Path]:
        """mayfly's own, of any state folder."""
        found = []
        for process in Path("/proc").glob("[0-9]*"):
            try:
                if "(mayfly" in (stat := (process / "stat").read_text()) and ") Z " not in stat:
                    found.append(process)
            except OSError:
                pass
        return found


def measure_saves(host: Host, rounds: int) -> None:
    sandboxes = {f"Idle, with {size}": host("create", "--memory", size, "--lifetime", "1h")
                 for size in ("512M", "8G")}
    sandboxes["512M, with a 64 MiB Python process"] = host.start_python()
    sizes = {}

    def save(name: str) -> Contender:
        def contender() -> float:
            seconds, snapshot = host.timed("snapshot", "create", sandboxes[name], "timed")
            sizes[name] = (host.home / "sandboxes" / snapshot / "snapshot").stat().st_size
            host("snapshot", "remove", snapshot)
            return seconds

        return contender

    compare("`snapshot create`", {name: save(name) for name in sandboxes}, rounds)
    print(f"\n{'The snapshot':56}{'MiB':>10}")
    for name, size in sizes.items():
        print(f"  {name:54}{size / (1 << 20):10.1f}")
    host("kill", *sandboxes.values())


def measure_starts(host: Host, rounds: int) -> None:
    """Each start is timed until a first command has run, so that no cost is merely put off."""
    original = host.start_python()
    private: list[int] = []

    def use(sandboxes: list[str]) -> float:
        return sum(host.timed("exec", each, "--", "true")[0] for each in sandboxes)

    def fresh() -> float:
        seconds, sandbox = host.timed("create")
        seconds += use([sandbox])
        host("kill", sandbox)
        return seconds

    def resume() -> float:
        host("pause", original)
        return host.timed("resume", original)[0] + use([original])

    def fork() -> float:
        before = set(host.processes())
        seconds, output = host.timed("fork", original, "--count", str(FORKS))
        seconds += use(forks := output.split())
        host.check_python(forks[-1])
        private.append(sum(kibibytes((each / "status").read_text(), "RssAnon")
                           for each in set(host.processes()) - before))
        host("kill", *forks)
        return seconds / FORKS

    compare("A start, then `true`", {
        "`create`": fresh,
        "`resume`, with a 64 MiB Python process": resume,
        f"Each of {FORKS} forks of it, the save included": fork}, rounds)
    print(f"  Each fork has {max(private) / FORKS / 1024:.1f} MiB of memory to itself")
    host.check_python(original)
    host("kill", original)


def measure_paused(host: Host, count: int, *options: str) -> None:
    def held() -> int:
        """KiB that the kernel cannot drop, without the files of a state folder on a tmpfs."""
        return kibibytes(Path("/proc/meminfo").read_text(), "AnonPages", "PageTables",
                         "KernelStack")

    processes, before = set(host.processes()), held()
    for _ in range(count):
        host("pause", *options, host("create"))
    listed = json.loads(host("ps", "--json"))
    assert [each["state"] for each in listed] == ["paused"] * count
    stored = sum(path.stat().st_blocks for path in host.home.glob("sandboxes/*/snapshot")) // 2
    print(f"\nWith {count} paused sandboxes")
    print(f"  {'New processes':54}{len(set(host.processes()) - processes):10}")
    print(f"  {'Memory held on the host, in KiB for each':54}{(held() - before) / count:10.1f}")
    print(f"  {'Snapshot, in KiB for each':54}{stored / count:10.1f}", flush=True)
    host("resume", listed[0]["id"])
    host("exec", listed[0]["id"], "--", "true")
    host("kill", listed[0]["id"])


def main() -> None:
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("engine", choices=["kvm", "vmless"])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--paused", type=int, default=1000)
    arguments = parser.parse_args()

    with tempfile.TemporaryDirectory() as folder:
        host = Host(arguments.engine, Path(folder) / "state")
        try:
            if arguments.engine == "kvm":
                measure_saves(host, arguments.rounds)
                measure_starts(host, arguments.rounds)
                measure_paused(host, arguments.paused)
            else:
                measure_paused(host, arguments.paused, "--disk-only")
        finally:
            if running := [each["id"] for each in json.loads(host("ps", "--json"))
                           if each["state"] == "running"]:
                host("kill", *running)


if __name__ == "__main__":
    main()
