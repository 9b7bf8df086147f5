"""The machine that an arm64 guest finds. Only an arm64 host collects these."""

import re
import subprocess

import pytest

from harness import PATIENCE


@pytest.mark.kvm
def test_dtc_finds_nothing_wrong_with_the_device_tree(mayfly):
    tree = mayfly.output("cat /sys/firmware/fdt", "--cpus", "2", "--memory", "128M", text=False)
    done = subprocess.run(["dtc", "-I", "dtb", "-O", "dts", "-W", "node_name_chars_strict"],
                          input=tree, capture_output=True, timeout=PATIENCE)
    assert (done.returncode, done.stderr) == (0, b"")
    source = done.stdout.decode()
    assert re.findall(r"(\S+) \{", source) == [
        "/", "chosen", "memory@40000000", "cpus", "cpu@0", "cpu@1", "psci", "timer",
        "interrupt-controller@8000000", "virtio@a000000", "virtio@a001000", "virtio@a002000",
        "virtio@a003000"]
    assert "reg = <0x00 0x40000000 0x00 0x8000000>;" in source
    assert source.count("dma-coherent;") == 4


def test_each_processor_gets_interrupts_and_reads_one_clock(mayfly):
    script = """for cpu in 1 0 1; do
            for line in /proc/irq/*/virtio*; do echo $cpu >$line/../smp_affinity_list; done
            taskset -c $cpu sh -c 'sleep 0.05; echo >/file; sync; date +%s%N'
        done; grep -E 'arch_timer|virtio1|Function call interrupts' /proc/interrupts"""
    lines = mayfly.output(script, "--cpus", "2", "--memory", "128M").splitlines()
    times = [int(line) for line in lines[:3]]
    assert times == sorted(set(times))
    assert [all(int(count) > 0 for count in line.split()[1:3]) for line in lines[3:]] == [True] * 3


def test_the_image_is_a_whole_arm64_debian(mayfly):
    script = """uname -m; dpkg --print-architecture; dpkg-query -Wf '${Architecture}\\n' | sort -u
        ldconfig -p | grep -c 'libc.so.6 .*AArch64'; getconf PAGESIZE; dpkg --verify dash apt sudo |
        grep -v ' /usr/share/'; apt-get -qq check && sudo -u user sudo awk 'BEGIN { print "ok" }'"""
    assert mayfly.output(script, "--timeout", "4m").split() == [
        "aarch64", "arm64", "all", "arm64", "1", "4096", "ok"]
