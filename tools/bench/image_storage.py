"""Measures what images cost in the store, and how long a layer takes to add.

Sizes are the growth of the store's files, and do not depend on the machine. Times are CPU seconds,
and only their ratios mean anything.
"""

import argparse
import gzip
import os
import shutil
import tarfile
import tempfile
from pathlib import Path

from image_import import measure, write_layer, write_layout
from timing import MAYFLY, SHIPPED, checked

STEPS = [
    ("The first, which copies `default` into the store", "echo >/first"),
    ("Adds a file of 6 bytes", "echo hello >/hello"),
    ("Adds 1 MiB of random bytes", "head -c 1M /dev/urandom >/noise"),
    ("Deletes the largest program", "rm /usr/bin/$(ls -S /usr/bin | head -1)"),
    ("Changes `/etc/passwd`", "echo app:x:5:5::/:/bin/sh >>/etc/passwd"),
]


def store_size(home: Path) -> int:
    return sum(path.stat().st_size for path in (home / "images").rglob("*") if path.is_file())


def measure_builds(home: Path, engine: str) -> None:
    def build(name: str, *scripts: str) -> None:
        before = store_size(home)
        for script in scripts:
            checked([MAYFLY, "image", "build", f"built{store_size(home)}", "--engine", engine,
                     "--cold", "--timeout", "5m", "--", "sh", "-c", script])
        added = store_size(home) - before
        share = added / (SHIPPED / "default.sqfs").stat().st_size
        print(f"| {name} | {added / 1024:,.0f} KiB | {share:.2%} |", flush=True)

    print("| A build on `default` | Adds to the store | Of `default` |\n|---|---|---|")
    for name, script in STEPS:
        build(name, script)
    build("Ten that each add a small file", *(f"echo {n} >/hello" for n in range(10)))


def write_small_layer(path: Path, number: int) -> None:
    path.write_bytes(gzip.compress(tarfile.TarInfo(f"folder0/added{number}").tobuf()))


def measure_imports(folder: Path) -> None:
    write_layer(folder / "0", 100_000, 1000, 100)
    for number in range(1, 128):
        write_small_layer(folder / str(number), number)
    print("\n| An import of 100,000 files | CPU seconds | Ratio |\n|---|---|---|")
    flat = None
    for count in (1, 10, 30, 128):
        write_layout(folder / "layout", *(folder / str(number) for number in range(count)))
        cpu = measure([MAYFLY, "image", "import", "-q", "bench", str(folder / "layout")],
                      folder / "state")[1]
        flat = flat or cpu
        print(f"| Layers: {count} | {cpu:.2f} | {cpu / flat:.1f} |", flush=True)
        shutil.rmtree(folder / "layout")
        shutil.rmtree(folder / "state")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("engine")
    engine = parser.parse_args().engine
    with tempfile.TemporaryDirectory(dir="/var/tmp") as name:
        os.environ["MAYFLY_HOME"] = f"{name}/home"
        measure_builds(Path(name) / "home", engine)
        measure_imports(Path(name))


if __name__ == "__main__":
    main()
