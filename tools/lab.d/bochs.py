#!/usr/bin/python3
"""Usage: bochs.py BOOT ROOT JOB

The Intel lab's machine, for tools/lab. BOOT and ROOT are what `build` and `root` print, and JOB is
the script that the lab's init sources. Prints the job's output, and exits with its status.
"""

import contextlib
import ctypes
import os
import re
import select
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parents[2]
# Folders, at any depth, that nothing in the lab runs.
LEFT_OUT = (".git", "node_modules", "__pycache__", "obj", "san", "tidy", "cppcheck", "mypy",
            "fuzz", "corpus", "aarch64", "lab-*")
CYLINDER = 16 * 63 * 512
PR_SET_PDEATHSIG = 1

# The lab's clock advances one second for each `ips` instructions, and skips ahead when it is idle.
SETTINGS = """
cpu: model=corei7_skylake_x, count=1, ips=400000000, ignore_bad_msrs=1, reset_on_triple_fault=0
clock: sync=none, time0=utc
memory: guest=2048, host=2048
romimage: file=/usr/share/bochs/BIOS-bochs-latest, options=fastboot
vgaromimage: file=/usr/share/vgabios/vgabios.bin
vga: update_freq=1, realtime=0
display_library: term
sound: driver=dummy
plugin_ctrl: speaker=0, parallel=0, gameport=0
floppya: 1_44=boot/floppy, status=inserted, write_protected=1
boot: floppy
ata0-master: type=disk, path=root/disk, mode=volatile, journal=root.changes
ata0-slave: type=disk, path=disk, mode=flat
ata1-master: type=disk, path=boot/kernel, mode=volatile, journal=kernel.changes
com1: enabled=1, mode=file, dev=console
com2: enabled=1, mode=file, dev=stdout
com3: enabled=1, mode=file, dev=stderr
com4: enabled=1, mode=file, dev=status
log: log
error: action=ignore
panic: action=fatal
"""


def make_disk(folder: Path, script: Path) -> None:
    """The disk that holds the job, a copy of the checkout, and room for /tmp."""
    files = folder / "files"
    shutil.copytree(CHECKOUT, files / "checkout", symlinks=True, copy_function=os.link,
                    ignore=shutil.ignore_patterns(*LEFT_OUT))
    shutil.copyfile(script, files / "job")
    subprocess.run(["/sbin/mke2fs", "-q", "-t", "ext4", "-L", "job", "-E", "lazy_journal_init",
                    "-d", files, folder / "disk", f"{CYLINDER * 16000 // 1024}k"],
                   stdout=subprocess.DEVNULL, check=True)
    shutil.rmtree(files)


def open_pipe(path: Path) -> int:
    """Open for writing too, so that it reads as empty, not ended, until Bochs has opened it."""
    os.mkfifo(path)
    return os.open(path, os.O_RDWR | os.O_NONBLOCK)


def run(folder: Path) -> bytes:
    """Runs Bochs to its end, and returns what it said on its terminal."""
    outputs = {open_pipe(folder / "stdout"): sys.stdout, open_pipe(folder / "stderr"): sys.stderr}
    terminal, far_end = os.openpty()
    # Debian's build starts in its debugger, which is told to continue, and then to quit.
    (folder / "debugger").write_text("c\nq\n")
    (folder / "settings").write_text(SETTINGS)
    bochs = subprocess.Popen(
        ["bochs", "-f", "settings", "-rc", "debugger"], cwd=folder, stdin=far_end, stdout=far_end,
        stderr=far_end, env={**os.environ, "TERM": "vt100"}, start_new_session=True,
        preexec_fn=lambda: ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL))
    said = b""
    screens: list[int] = []
    while True:
        has_ended = bochs.poll() is not None
        ready = select.select([terminal, *outputs, *screens], [], [], 0 if has_ended else 0.2)[0]
        if has_ended and not set(ready) - set(screens):
            return said
        for fd in ready:
            data = b""
            with contextlib.suppress(OSError):
                data = os.read(fd, 65536)
            if fd in outputs:
                outputs[fd].buffer.write(data)
                outputs[fd].flush()
            elif fd == terminal:
                said += data
        # It draws its display on a second terminal, and stops if nobody reads that.
        if not screens and (found := re.search(rb'screen "(/dev/pts/\d+)"', said)):
            screens.append(os.open(found[1], os.O_RDWR | os.O_NOCTTY))


def main() -> int:
    boot, root, script = map(Path, sys.argv[1:])
    for number in signal.SIGTERM, signal.SIGINT:
        signal.signal(number, lambda received, _: sys.exit(128 + received))
    # In the checkout's file system, so that its files can be linked and not copied.
    (CHECKOUT / "build").mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="lab-", dir=CHECKOUT / "build") as name:
        folder = Path(name)
        (folder / "boot").symlink_to(boot)
        (folder / "root").symlink_to(root)
        make_disk(folder, script)
        for port in "console", "status", "log":
            (folder / port).touch()
        said = run(folder)
        status = (folder / "status").read_text().strip()
        if status.isdigit():
            return int(status)
        for text in said, (folder / "log").read_bytes(), (folder / "console").read_bytes():
            sys.stderr.buffer.write(text[-3000:])
    print("lab: the lab stopped before the command had finished", file=sys.stderr)
    return 125


if __name__ == "__main__":
    sys.exit(main())
