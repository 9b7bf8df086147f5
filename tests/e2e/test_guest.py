"""The guest is an ordinary Linux system."""

from pathlib import Path

import pytest
from saving import Host

CHECKS = Path(__file__).with_name("in_guest.py")
KERNEL_CHECKS = CHECKS.with_name("in_guest_kernel.py")


@pytest.mark.long_on_kvm
@pytest.mark.parametrize("user", ["root", "user"])
def test_what_programs_expect(mayfly, user):
    done = mayfly.run("--user", user, "--timeout", "4m", "--in", CHECKS, "python3", CHECKS.name)
    assert done.returncode == 0, done.stderr
    assert len(done.stdout.split()) == CHECKS.read_text().count("\ndef check_")


@pytest.mark.long_on_kvm
def test_what_programs_expect_of_the_kernel(mayfly):
    done = mayfly.run("--timeout", "4m", "--in", KERNEL_CHECKS, "python3", KERNEL_CHECKS.name)
    assert done.returncode == 0, done.stderr
    assert len(done.stdout.split()) == KERNEL_CHECKS.read_text().count("\ndef check_")


@pytest.mark.long
@pytest.mark.once
def test_a_build_keeps_its_changes_to_var_lib(fresh_mayfly):
    change = "cd /var/lib; rm -r apt shells.state; mv pam moved; mkdir new; echo kept >new/file"
    done = fresh_mayfly("image", "build", "changed", "--", "sh", "-ec", change)
    assert done.returncode == 0, done.stderr
    look = "cd /var/lib; cat new/file; ls -d apt pam shells.state moved/auth 2>&-; true"
    assert fresh_mayfly.output(look, "--image", "changed").split() == ["kept", "moved/auth"]


def after_a_boot_from_disk(host, change, look, *options):
    """Runs `change` in a new sandbox, and returns the words that `look` prints after the boot."""
    box = host.create(*options)
    host.sh(box, change)
    host.ok("pause", "--disk-only", box)
    host.ok("resume", box)
    return host.sh(box, look).split()


@pytest.mark.long
@pytest.mark.once
def test_var_lib_is_found_again_behind_a_link(mayfly):
    change = "echo kept >/var/lib/file; mkdir /data; mv /var /data/var; ln -s /data/var /var"
    look = "cd /var/lib; cat file; ls pam/auth"
    with Host(mayfly) as host:
        assert after_a_boot_from_disk(host, change, look) == ["kept", "pam/auth"]


@pytest.mark.long
@pytest.mark.once
def test_a_var_lib_that_the_sandbox_made_stays_an_ordinary_folder(mayfly):
    change = "mkdir /var/lib /var/lib/own; echo kept >/var/lib/own/file"
    look = "cd /var/lib; mv own moved; cat moved/file"
    with Host(mayfly) as host:
        host.ok("image", "build", "bare", "--", "rm", "-r", "/var/lib")
        assert after_a_boot_from_disk(host, change, look, "--image", "bare") == ["kept"]


@pytest.mark.once
def test_group_0_opens_no_disk(mayfly):
    """A user with no account is in that group."""
    script = r"id -g; find /dev \( -type b -o -name '*control' \) \( -readable -o -writable \)"
    assert mayfly.output(script, "--user", "4321") == "0\n"


@pytest.mark.once
@pytest.mark.parametrize("user", ["root", "user"])
def test_dev_links(mayfly, user):
    script = """cat <(echo a); echo b | cat /dev/stdin
        cat /dev/stdin >/dev/stdout; echo d >/dev/stderr"""
    done = mayfly.run("--user", user, "bash", "-c", script, input="c\n")
    assert (done.stdout, done.stderr) == ("a\nb\nc\n", "d\n")


@pytest.mark.once
def test_process_starts_clean(mayfly):
    script = "umask; ls /proc/$$/fd; exec grep -E '^(Sig(Blk|Ign)|NoNewPrivs)' /proc/self/status"
    assert mayfly.output(script).split() == [
        "0022", "0", "1", "2", "SigBlk:", "0" * 16, "SigIgn:", "0" * 16, "NoNewPrivs:", "0"]


@pytest.mark.once
@pytest.mark.parametrize("user, expected", [
    ("user", "1000 1000 /home/user"),
    ("1000:staff", "1000 50 /home/user"),
    ("4321", "4321 0 /"),
])
def test_users(mayfly, user, expected):
    assert mayfly.output("echo $(id -u) $(id -G) $HOME", "--user", user) == expected + "\n"
