"""Times `mayfly run` from an image of one layer, and from that image with more layers on it.

Each added layer adds a file and replaces two, in folders that every start looks in.
Only the ratios within one table mean anything.
"""

import argparse
import os
import tempfile
from pathlib import Path

from timing import MAYFLY, checked, compare, exec_to_exit


def build(engine: str, count: int, context: Path) -> str:
    """Returns the name of an image of `count` layers, of which `default` is the lowest."""
    lines = ["FROM default"]
    for number in range(2, count + 1):
        for name in f"usr/bin/step{number}", "usr/lib/step", "etc/step":
            path = context / str(number) / name
            path.parent.mkdir(parents=True)
            path.write_text(f"{number}\n")
        lines.append(f"COPY {number}/ /")
    (context / "Dockerfile").write_text("\n".join(lines))
    checked([MAYFLY, "image", "build", "layered", "-f", str(context / "Dockerfile"), str(context)])
    checked([MAYFLY, "run", "--engine", engine, "--image", "layered", "--", "test", "-b",
             f"/dev/vda{count}"])
    return "layered"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("engine", choices=["kvm", "qemu"])
    parser.add_argument("--layers", type=int, default=30)
    parser.add_argument("--rounds", type=int, default=21)
    options = parser.parse_args()

    with tempfile.TemporaryDirectory() as folder:
        os.environ["MAYFLY_HOME"] = f"{folder}/state"
        layered = build(options.engine, options.layers, Path(folder, "context"))
        images = {"1 layer": "default", f"{options.layers} layers": layered}
        for command in ["true"], ["python3", "-c", "1"]:
            compare(f"`{' '.join(command)}` on the {options.engine} engine", {
                name: exec_to_exit([MAYFLY, "run", "--engine", options.engine, "--image", image,
                                    "--", *command])
                for name, image in images.items()
            }, options.rounds)


if __name__ == "__main__":
    main()
