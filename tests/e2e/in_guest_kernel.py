"""Runs in a guest, as root: what programs use of a stock Debian kernel. Prints each check that
passes. The default image has no modprobe, mount or ip, so these make the system calls."""

import ctypes
import errno
import fcntl
import gzip
import os
import shutil
import socket
import stat
import struct
import subprocess
from pathlib import Path

libc = ctypes.CDLL(None, use_errno=True)
# System calls that have the same number on every architecture.
IO_URING_SETUP, LANDLOCK_CREATE_RULESET, LANDLOCK_RESTRICT_SELF = 425, 444, 446


def checked(result):
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result


def mount(kind, target, options, source="none"):
    os.makedirs(target, exist_ok=True)
    checked(libc.mount(source.encode(), str(target).encode(), kind.encode(), 0, options.encode()))


def error_of(function, *args):
    try:
        function(*args)
    except OSError as error:
        return error.errno


def in_child(function):
    if (pid := os.fork()) == 0:
        function()
        os._exit(0)
    assert os.waitpid(pid, 0)[1] == 0


def check_nothing_is_loaded_until_it_is_used():
    assert Path("/proc/modules").read_text() == ""
    assert Path(f"/lib/modules/{os.uname().release}/modules.dep").stat().st_size > 0
    assert error_of(mount, "absent", "/mnt", "") == errno.ENODEV


def check_fuse():
    def open_as_a_user():
        os.setuid(1000)
        os.open("/dev/fuse", os.O_RDWR)

    in_child(open_as_a_user)
    device = os.open("/dev/fuse", os.O_RDWR)
    mount("fuse", "/mnt/fuse", f"fd={device},rootmode=40000,user_id=0,group_id=0")
    fuse_init = 26
    assert struct.unpack_from("II", os.read(device, 1 << 20))[1] == fuse_init
    os.close(device)


def check_loop_devices():
    loop_ctl_get_free, loop_set_fd = 0x4C82, 0x4C00
    with open("/tmp/disk", "w+b") as disk:
        disk.write(b"sector".ljust(1 << 20, b"\0"))
        disk.flush()
        number = fcntl.ioctl(os.open("/dev/loop-control", os.O_RDWR), loop_ctl_get_free)
        device = os.open(f"/dev/loop{number}", os.O_RDWR)
        fcntl.ioctl(device, loop_set_fd, disk.fileno())
    assert os.read(device, 6) == b"sector"


def check_tun():
    tunsetiff, iff_tun = 0x400454CA, 1
    with open("/dev/net/tun", "r+b", 0) as device:
        fcntl.ioctl(device, tunsetiff, struct.pack("16sH22x", b"tun7", iff_tun))
        assert sorted(os.listdir("/sys/class/net")) == ["lo", "tun7"]


def check_a_bridge_loads_with_what_it_depends_on():
    siocbraddbr = 0x89A0
    with socket.socket() as any_socket:
        fcntl.ioctl(any_socket, siocbraddbr, b"br7\0".ljust(40, b"\0"))
    assert Path("/sys/class/net/br7/bridge").is_dir()


def check_landlock():
    def forbid_reading():
        read_file = struct.pack("Q", 4)
        ruleset = checked(libc.syscall(LANDLOCK_CREATE_RULESET, read_file, ctypes.c_size_t(8), 0))
        checked(libc.syscall(LANDLOCK_RESTRICT_SELF, ruleset, 0))
        assert error_of(open, "/etc/passwd") == errno.EACCES

    in_child(forbid_reading)
    assert "landlock" in Path("/sys/kernel/security/lsm").read_text()


def check_io_uring():
    os.close(checked(libc.syscall(IO_URING_SETUP, 4, ctypes.create_string_buffer(120))))


def check_an_overlay_under_var_lib():
    top = Path("/var/lib/any")
    for name in "upper", "work":
        (top / name).mkdir(parents=True)
    mount("overlay", top / "merged", f"lowerdir=/etc,upperdir={top}/upper,workdir={top}/work")
    (top / "merged/passwd").unlink()
    assert stat.S_ISCHR((top / "upper/passwd").stat().st_mode)


def check_the_images_var_lib_is_whole():
    assert subprocess.check_output(["dpkg-query", "-Wf", "${Package}", "bash"]) == b"bash"
    assert "/bin/bash" in Path("/var/lib/shells.state").read_text()
    assert Path("/var/lib/sudo/lectured").is_dir()
    subprocess.run(["update-shells"], check=True)


def check_binfmt_misc():
    Path("/proc/sys/fs/binfmt_misc/register").write_text(":shown:E::shown::/bin/cat:")
    Path("/tmp/a.shown").write_text("text")
    os.chmod("/tmp/a.shown", 0o755)
    assert subprocess.check_output(["/tmp/a.shown"]) == b"text"


def check_files_that_programs_read():
    assert b"\nCONFIG_OVERLAY_FS=y\n" in gzip.open("/proc/config.gz").read()
    assert "read_bytes" in Path("/proc/self/io").read_text()
    assert Path("/proc/swaps").read_text().count("\n") == 1


def check_control_groups_are_within_the_sandboxs_limits():
    top = Path("/sys/fs/cgroup")
    assert (top / "cgroup.controllers").read_text().split() == "cpuset cpu io memory pids".split()
    assert int((top / "memory.max").read_text()) > 0 and int((top / "pids.max").read_text()) > 0
    (top / "cgroup.subtree_control").write_text("+cpuset +cpu +io +pids")
    (top / "own").mkdir()
    for name in "cpu.max", "cpuset.cpus", "io.max", "memory.swap.max", "pids.max":
        assert (top / "own" / name).exists()


def check_the_guest_finds_its_own_address():
    # The other address is next to the guest's own, and a UDP connect() sends nothing.
    with socket.socket(type=socket.SOCK_DGRAM) as probe:
        probe.connect(("198.18.0.2", 80))
        own = probe.getsockname()[0]
    assert own == "198.18.0.1"
    with socket.create_server(("", 0)) as server:
        socket.create_connection((own, server.getsockname()[1])).close()
    assert error_of(socket.create_connection, ("198.18.0.2", 80)) == errno.ENETUNREACH
    found = socket.getaddrinfo("localhost", 80, flags=socket.AI_ADDRCONFIG)
    assert {each[4][0] for each in found} == {"127.0.0.1", "::1"}


def check_modules_load_after_the_image_has_lost_them():
    shutil.rmtree("/usr/lib/modules")
    netlink_netfilter = 12
    socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, netlink_netfilter).close()


for name, check in list(globals().items()):
    if name.startswith("check_"):
        check()
        print(name, flush=True)
