"""`make install` and `make deb`. tests/release/package has the slow tests, on a clean Debian."""

import json
import re
import subprocess

import pytest
from harness import BUILD, ROOT, Mayfly
from installing import make, succeeded

pytestmark = [pytest.mark.once, pytest.mark.long]

PREFIX = "/opt/my tools & more"


def files(folder):
    return {str(path.relative_to(folder)) for path in folder.rglob("*")
            if path.is_symlink() or not path.is_dir()}


@pytest.fixture(scope="module")
def prefix(tmp_path_factory):
    destination = tmp_path_factory.mktemp("destination")
    succeeded(make("install", f"DESTDIR={destination}", f"PREFIX={PREFIX}", umask=0o077))
    assert all(name.startswith(PREFIX[1:] + "/") for name in files(destination))
    return destination / PREFIX[1:]


def test_an_installed_copy_runs_its_own_example(prefix, shared_home, tmp_path):
    (tmp_path / "link").symlink_to(prefix / "bin/mayfly")
    mayfly = Mayfly(shared_home, prefix / "share/doc/mayfly/examples/invoice", tmp_path / "link")
    done = mayfly("call", "--policy", "policy.json", "--task", "installed", "read-invoice",
                  "--in", "invoice.pdf")
    assert json.loads(succeeded(done))["output"]["total"] == 1210
    succeeded(mayfly("policy", "check", prefix / "etc/mayfly/policy.json"))
    assert files(prefix / "lib/mayfly") == files(BUILD / "lib/mayfly")


def test_everyone_can_read_it_whatever_the_umask(prefix):
    modes = {str(path.relative_to(prefix)): path.stat().st_mode & 0o7777
             for path in prefix.rglob("*")}
    assert modes.pop("etc/mayfly/serve.env") == 0o600
    assert set(modes.values()) == {0o644, 0o755}


def test_the_unit_names_the_prefix_and_not_the_destination(prefix):
    unit = (prefix / "lib/systemd/system/mayfly.service").read_text()
    assert f'\nExecStart="{PREFIX}/bin/mayfly" serve' in unit
    assert f"MAYFLY_POLICY={PREFIX}/etc/mayfly/policy.json" in unit


def table(path):
    return {row[0]: row[1:] for row in (line.split("\t") for line in path.read_text().splitlines())}


def test_the_notices_describe_the_kernel_and_image_that_run(prefix, mayfly):
    notices = prefix / "share/doc/mayfly/notices"
    release, *packages = mayfly.output(
        r"uname -r; dpkg-query -Wf '${Package}\t${Version}\t${source:Package}\t${source:Version}\n'"
    ).splitlines()
    assert f"Linux version {release}." in (notices / "kernel/NOTICE").read_text()
    assert "CONFIG_VIRTIO_VSOCKETS=y" in (notices / "kernel/config").read_text()
    assert (notices / "default-image/packages.tsv").read_text().splitlines()[1:] == packages


def test_every_static_library_has_its_notice(prefix):
    commands = succeeded(make("--dry-run", "--always-make", "V=1", "all")).splitlines()
    linked = {f"lib{name}" for line in commands if " -static" in line
              for name in re.findall(r" -l(\S+)", line)}
    folder = prefix / "share/doc/mayfly/notices/libraries"
    listed = table(folder / "libraries.tsv")
    del listed["LIBRARY"]
    assert set(listed) == linked | {"libc", "libgcc"}
    for package, *_ in listed.values():
        assert "opyright" in (folder / f"{package}.copyright").read_text()


def test_reinstalling_and_uninstalling_keep_what_is_the_users(tmp_path):
    (tmp_path / "share/man/man1").mkdir(parents=True)
    (tmp_path / "share/man/man1/mayfly-wrapper.1").write_text("mine")
    (tmp_path / "etc/mayfly").mkdir(parents=True)
    (tmp_path / "etc/mayfly/policy.json").write_text("mine")
    # Under ~/.local, this is the state folder.
    (tmp_path / "share/mayfly").mkdir()
    (tmp_path / "share/mayfly/audit.jsonl").write_text("mine")
    mine = files(tmp_path)
    (tmp_path / "lib/mayfly").mkdir(parents=True)
    (tmp_path / "lib/mayfly/of-an-older-version").touch()
    (tmp_path / "bin").mkdir(mode=0o700)

    succeeded(make("install", f"PREFIX={tmp_path}"))
    assert not (tmp_path / "lib/mayfly/of-an-older-version").exists()
    assert files(tmp_path / "share/mayfly") == {"audit.jsonl"}
    assert (tmp_path / "bin").stat().st_mode & 0o777 == 0o700
    done = make("uninstall", f"PREFIX={tmp_path}")
    assert done.returncode == 0 and "Kept" in done.stderr
    assert {name: (tmp_path / name).read_text() for name in files(tmp_path)} == dict.fromkeys(
        mine, "mine")


@pytest.mark.parametrize("given, said", [
    ("~/.local", "absolute path"), ("", "absolute path"), ('/a"b', "cannot hold quotes"),
])
def test_a_bad_prefix_is_refused(tmp_path, given, said):
    for target in ("install", "uninstall"):
        done = make(target, f"DESTDIR={tmp_path}", f"PREFIX={given}")
        assert done.returncode != 0 and said in done.stderr
    assert not files(tmp_path)


def test_the_package_needs_only_what_every_engine_does():
    package = ROOT / succeeded(make("deb")).split()[-1]

    def ask(*args):
        return subprocess.check_output(["dpkg-deb", args[0], package, *args[1:]], text=True)

    def names(field):
        return {each.split()[0] for each in ask("--field", field).split(",")}

    assert names("Depends") >= {"e2fsprogs", "libc6", "libcurl4", "libmicrohttpd12", "libssl3"}
    assert not re.search("libvirt|qemu", ask("--field", "Depends"))
    assert "libvirt" not in ask("--field", "Recommends") and "libvirt0" in names("Suggests")
    assert names("Built-Using") >= {"glibc", "openssl", "bash"}
    assert ask("--info", "conffiles") == "/etc/mayfly/policy.json\n/etc/mayfly/serve.env\n"
