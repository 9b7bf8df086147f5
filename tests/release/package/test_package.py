"""The ways to install mayfly, from end to end. `make test-package` builds the package first."""

import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

HERE = Path(__file__).resolve().parent
sys.path.append(str(HERE.parents[1] / "e2e"))

from harness import BUILD, ROOT, Mayfly  # noqa: E402
from installing import make, succeeded  # noqa: E402

# Only there to turn a hang into a failure.
PATIENCE = 3600
READ_INVOICE = "call --policy policy.json --task first read-invoice --in invoice.pdf"
APT = "DEBIAN_FRONTEND=noninteractive apt-get -qq --yes"


def run(*command):
    return subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True,
                          timeout=PATIENCE)


class Debian:
    """A minimal Debian 12, with the package at /mayfly.deb."""

    def __init__(self, folder):
        self.folder = folder
        succeeded(run(HERE / "root", "create", folder))
        shutil.copy(max(BUILD.glob("mayfly_*.deb"), key=lambda path: path.stat().st_mtime),
                    folder / "mayfly.deb")

    def as_root(self, script):
        return succeeded(run(HERE / "root", "run", self.folder, "bash", "-ec", script))

    def as_user(self, script):
        """With no network, and no right to root."""
        return succeeded(run(HERE / "root", "run", self.folder, "unshare", "--net",
                             "su", "--login", "user", "--command", f"set -e; {script}"))


@pytest.fixture(scope="module")
def debian():
    """With the package installed, and only what it depends on. Not in /tmp, which the lab hides."""
    folder = Path(tempfile.mkdtemp(prefix="mayfly-root.", dir="/var/tmp"))
    folder.chmod(0o755)
    try:
        system = Debian(folder)
        system.as_root(f"{APT} update; {APT} install --no-install-recommends /mayfly.deb")
        yield system
    finally:
        succeeded(run(HERE / "root", "remove", folder))


def test_the_package_runs_the_example_for_an_ordinary_user(debian):
    assert "not found" not in debian.as_root(
        "ldd /usr/lib/mayfly/mayfly-{broker,fetch,gateway,serve,verify}")
    debian.as_root(f"{APT} install --no-install-recommends"
                   " $(dpkg-query -Wf '${Recommends}' mayfly | tr -d ,)")
    assert debian.as_root("dpkg --verify mayfly; type -P gcc make python3 || true") == ""

    assert debian.as_user("id -u") != "0\n"
    result = json.loads(debian.as_user(
        f"cd /usr/share/doc/mayfly/examples/invoice; mayfly {READ_INVOICE}"))
    assert result["ok"] and result["output"]["total"] == 1210
    jail = json.loads(debian.as_user("mayfly doctor --json"))["jail"]
    assert jail["namespaces"]["ok"] and jail["seccomp"]["ok"]
    assert "unbroken" in debian.as_user("mayfly audit verify")


def test_the_service_runs_tasks_with_the_whole_jail(debian):
    debian.as_root(f"{APT} install --no-install-recommends systemd curl qemu-system-x86"
                   " ca-certificates; dpkg-reconfigure mayfly")
    assert debian.as_root("systemd-analyze verify --man=no mayfly{,-sandboxes}.service 2>&1") == ""
    debian.as_root("systemd-analyze security --offline=yes --threshold=30 mayfly.service")

    shutil.copy(HERE / "service", debian.folder / "service")
    shown = succeeded(run(ROOT / "tools/lab", "--", HERE / "root", "boot", debian.folder,
                          "/service"))
    seen = dict(line.split("=", 1) for line in shown.splitlines())
    assert seen["enabled"] == "disabled"
    for layer in ("kvm", "qemu", "seccomp", "namespaces", "landlock"):
        assert seen[f"doctor_{layer}"] == "ok"
    for jail in ("qemu", "monitor"):
        assert seen[f"{jail}_root"] == seen[f"{jail}_network"] == "own"
    assert seen["supervisor_variables"] == "HOME PATH"
    result = json.loads(seen["result"])
    assert result["ok"] and result["usage"]["max_memory_bytes"] > 0, result
    assert result["stdout"].startswith("200\n") and result["stdout"].endswith("503\n")
    assert seen["stopped"] == "success" and "unbroken" in seen["audit"]

    for event in ("restart", "crash", "upgrade"):
        assert json.loads(seen[f"after_{event}"])["stdout"] == "kept\n"
    assert "/mayfly-sandboxes.service/sandboxes/" in seen["cgroup"]
    assert seen["memory_max"].isdigit() and seen["tmp"] == "usable"
    assert seen["left"] == seen["folders"] == "" and '"reason":"shutdown"' in seen["closed"]


def test_settings_outlast_an_upgrade_and_a_purge_leaves_no_program(debian):
    debian.as_root(f"""echo '// mine' >>/etc/mayfly/policy.json
        dpkg --install /mayfly.deb; grep mine /etc/mayfly/policy.json
        {APT} remove mayfly; grep mine /etc/mayfly/policy.json
        {APT} purge mayfly""")
    assert debian.as_root("find /etc /usr -iname '*mayfly*'") == ""


def test_a_copy_built_from_git_outlives_its_checkout(tmp_path):
    checkout, prefix = tmp_path / "checkout", tmp_path / "prefix"
    succeeded(run("git", "clone", "--quiet", f"file://{ROOT}", checkout))
    succeeded(make("-j2", "install", f"PREFIX={prefix}", cwd=checkout, timeout=PATIENCE))
    shutil.rmtree(checkout)

    mayfly = Mayfly(tmp_path / "state", prefix / "share/doc/mayfly/examples/invoice",
                    prefix / "bin/mayfly")
    assert json.loads(succeeded(mayfly(*READ_INVOICE.split())))["output"]["total"] == 1210
    assert json.loads(succeeded(mayfly("jwks")))["keys"]
    assert not [path for path in prefix.rglob("*") if path.is_symlink()
                and not path.resolve(strict=True).is_relative_to(prefix)]
