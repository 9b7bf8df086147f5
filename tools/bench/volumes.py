"""Usage: volumes.py [--rounds N]

On kvm: what a volume adds to a run, and how it compares with the scratch disk.
"""

import argparse
import os
import tempfile

from timing import MAYFLY, Contender, checked, compare, exec_to_exit

# The guest's clock times the work, so that the start is left out.
TIMED = """import os, sys, time
path, size, count = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
piece, start = os.urandom(size), time.perf_counter()
with open(path, 'wb', buffering=0) as file:
    for _ in range(count):
        file.write(piece)
        os.fsync(file.fileno())
os.sync()
print(time.perf_counter() - start)
os.unlink(path)
"""


def starting(*flags: str) -> Contender:
    return exec_to_exit([MAYFLY, "run", *flags, "--", "true"])


def writing(path: str, size: int, count: int) -> Contender:
    return lambda: float(checked([MAYFLY, "run", "--volume", "timed:/v", "--timeout", "10m", "--",
                                  "python3", "-c", TIMED, path, str(size), str(count)]).stdout)


def main() -> None:
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    rounds = parser.parse_args().rounds

    with tempfile.TemporaryDirectory() as folder:
        os.environ.update(MAYFLY_HOME=f"{folder}/state", MAYFLY_ENGINE="kvm")
        checked([MAYFLY, "volume", "create", "timed", "--size", "1G"])
        compare("`run -- true`", {"No volume": starting(),
                                  "A writer": starting("--volume", "timed:/v"),
                                  "A reader": starting("--volume", "timed:/v:ro")}, rounds)
        for title, size, count in ("32 MiB, synced", 16 << 20, 2), ("100 small syncs", 4096, 100):
            compare(title, {"The scratch disk, which never syncs": writing("/tmp/f", size, count),
                            "A volume": writing("/v/f", size, count)}, rounds)


if __name__ == "__main__":
    main()
