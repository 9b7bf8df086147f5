#!/usr/bin/python3
"""Measures how `mayfly image import` grows with an image's size and its number of files.

Each case is an OCI layout of one gzip layer. Time is also given as a ratio to `gzip -t` on that
layer, which only decompresses it. Memory is the larger peak of mayfly and its converter.
"""

import argparse
import gzip
import hashlib
import io
import json
import os
import random
import shutil
import statistics
import subprocess
import sys
import tarfile
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

MAYFLY = Path(__file__).resolve().parents[2] / "build/mayfly"
MB = 1000 * 1000

# Label, files, bytes in each, files in each folder.
CASES = [
    ("100 MB", 400, MB // 4, 100),
    ("1 GB", 4000, MB // 4, 100),
    ("1 GB in one file", 1, 1000 * MB, 1),
    ("20,000 files", 20_000, 1000, 100),
    ("200,000 files", 200_000, 1000, 100),
    ("200,000 in one folder", 200_000, 1000, 200_000),
]


def content(chance: random.Random, size: int) -> Iterator[bytes]:
    """Bytes that gzip shrinks to about 40%, as it does programs."""
    for start in range(0, size, 5000):
        yield (chance.randbytes(400) * 2 + bytes(200) + chance.randbytes(1500) * 2
               + bytes(1000))[:size - start]


def write_layer(path: Path, files: int, size: int, per_folder: int) -> None:
    chance = random.Random(1)
    with io.BufferedWriter(gzip.open(path, "wb", 1), MB) as layer:  # type: ignore[arg-type]
        for number in range(files):
            info = tarfile.TarInfo(f"folder{number // per_folder}/file{number}")
            info.size = size
            layer.write(info.tobuf())
            layer.writelines(content(chance, size))
            layer.write(bytes(-size % tarfile.BLOCKSIZE))


def add_blob(layout: Path, source: Path) -> dict[str, object]:
    with source.open("rb") as data:
        digits = hashlib.file_digest(data, "sha256").hexdigest()
    size = source.stat().st_size
    os.link(source, layout / "blobs/sha256" / digits)
    return {"digest": "sha256:" + digits, "size": size}


def write_layout(layout: Path, *layers: Path) -> None:
    def document(name: str, **members: object) -> Path:
        (layout / name).write_text(json.dumps({"schemaVersion": 2, **members}))
        return layout / name

    (layout / "blobs/sha256").mkdir(parents=True)
    config = add_blob(layout, document("config", os="linux"))
    manifest = document("manifest", config=config,
                        layers=[add_blob(layout, layer) for layer in layers])
    document("index.json", manifests=[add_blob(layout, manifest)])
    document("oci-layout", imageLayoutVersion="1.0.0")


def measure(argv: list[str], home: Path) -> tuple[float, float, float]:
    """Seconds, CPU seconds and peak MiB. GNU time starts the command, because a child of Python
    would inherit Python's own peak."""
    started = time.monotonic()
    report = subprocess.run(["/usr/bin/time", "-f", "%U %S %M", *argv], text=True,
                            stderr=subprocess.PIPE, env={**os.environ, "MAYFLY_HOME": str(home)})
    if report.returncode != 0:
        sys.exit(report.stderr)
    user, system, kib = map(float, report.stderr.split())
    return time.monotonic() - started, user + system, kib / 1024


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=3, help="the median of this many is shown")
    runs = parser.parse_args().runs

    print("| Image | Seconds | CPU seconds | CPU, times `gzip -t` | Peak memory |")
    print("|---|---|---|---|---|")
    for label, *shape in CASES:
        with tempfile.TemporaryDirectory(dir="/var/tmp") as name:
            folder = Path(name)
            write_layer(folder / "layer", *shape)
            write_layout(folder / "layout", folder / "layer")
            ours = [str(MAYFLY), "image", "import", "-q", "bench", str(folder / "layout")]
            rounds = []
            for _ in range(runs):
                rounds.append((*measure(ours, folder / "state"),
                               measure(["gzip", "-t", str(folder / "layer")], folder)[1]))
                shutil.rmtree(folder / "state")  # or the next run would find its layer stored
        seconds, cpu, mib, baseline = (float(statistics.median(each)) for each in zip(*rounds))
        print(f"| {label} | {seconds:.2f} | {cpu:.2f} | {cpu / baseline:.1f} | {mib:.1f} MiB |",
              flush=True)


if __name__ == "__main__":
    main()
