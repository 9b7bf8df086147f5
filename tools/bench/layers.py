"""Times `mayfly run` from an image of one layer, and from that image with more layers on it.

Each added layer writes a file, replaces one and deletes one, in folders that every start looks in.
Only the ratios within one table mean anything.
"""

import argparse
import os
import tempfile

from timing import MAYFLY, checked, compare, exec_to_exit

STEP = "cd /usr/bin; rm -f step{previous}; echo {number} | tee step{number} /etc/step /usr/lib/step"


def build(engine: str, count: int) -> str:
    """Returns the name of an image of `count` layers, of which `default` is the lowest."""
    image = "default"
    for number in range(2, count + 1):
        checked([MAYFLY, "image", "build", "layered", "--from", image, "--engine", engine,
                 "--cold", "--", "sh", "-c", STEP.format(number=number, previous=number - 1)])
        image = "layered"
    checked([MAYFLY, "run", "--engine", engine, "--image", image, "--", "test", "-b",
             f"/dev/vda{count}"])
    return image


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("engine", choices=["kvm", "qemu"])
    parser.add_argument("--layers", type=int, default=30)
    parser.add_argument("--rounds", type=int, default=21)
    options = parser.parse_args()

    with tempfile.TemporaryDirectory() as home:
        os.environ["MAYFLY_HOME"] = home
        images = {"1 layer": "default",
                  f"{options.layers} layers": build(options.engine, options.layers)}
        for command in ["true"], ["python3", "-c", "1"]:
            compare(f"`{' '.join(command)}` on the {options.engine} engine", {
                name: exec_to_exit([MAYFLY, "run", "--engine", options.engine, "--image", image,
                                    "--", *command])
                for name, image in images.items()
            }, options.rounds)


if __name__ == "__main__":
    main()
