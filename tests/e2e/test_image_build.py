"""`mayfly image build`."""

import json
import subprocess

import pytest

import oci
from harness import assert_refused
from oci import busybox, file, folder, hardlink, tar
from trees import skipped, write_files
from upstreams import Server, Web, offline, pinned

BASE = tar(*busybox("cat", "chmod", "chown", "ln", "mkdir", "mv", "rm", "sleep", "dd", "wget"),
           file("w/kept", "1", mode=0o4750, uid=9, xattrs={"user.a": "1"}),
           hardlink("w/too", "w/kept"), file("w/changed", "1"), file("w/gone"),
           file("w/" + "n" * 255),
           file("w/emptied/old"), file("w/moved/a", "1"), folder("task"))


@pytest.fixture
def mayfly(fresh_mayfly):
    oci.stored(fresh_mayfly, "import", "base", "-", "--set-env", "A=1", "--set-workdir", "/w",
               "--set-cmd", "cat changed; echo $A $B $ONLY", input=BASE)
    return fresh_mayfly


def build(mayfly, name, script, *args, **options):
    return mayfly("image", "build", name, *args, "--", "sh", "-c", script, **options)


@pytest.mark.long_on_kvm
def test_changes_become_an_image(mayfly, tmp_path):
    (tmp_path / "given").write_text("3")
    script = """set -e; echo $ONLY >changed; rm -r gone emptied n*; mkdir emptied; : >emptied/new
                mv moved renamed; ln -s kept link; ln given second
                chown 5:6 given; chmod 2755 given"""
    done = build(mayfly, "built", script, "--from", "base", "--in", "given:/w/given",
                 "--env", "ONLY=2", "--set-env", "B=4", "--json")
    assert done.returncode == 0, done.stdout
    record = json.loads(done.stdout)["built"]
    assert oci.outline(mayfly, record) == {
        **{path: kind for path, kind in oci.outline(mayfly, oci.stored(mayfly, "list")[1]).items()
           if not path.startswith("w/")},
        "w/kept": "1", "w/too": "= w/kept", "w/changed": "2\n", "w/emptied": "/",
        "w/emptied/new": "", "w/renamed": "/", "w/renamed/a": "1", "w/link": "-> kept",
        "w/given": "3", "w/second": "= w/given"}
    tree = oci.members(mayfly, record)
    kept, given = tree["w/kept"][0], tree["w/given"][0]
    assert (kept.mode, kept.uid, kept.pax_headers) == (0o4750, 9, {"SCHILY.xattr.user.a": "1"})
    assert (given.mode, given.uid, given.gid) == (0o2755, 5, 6)
    assert mayfly.run("--image", "built").stdout == "2\n1 4\n"


@pytest.mark.once
def test_what_is_copied_in_with_no_guest_path_is_only_lent(mayfly, tmp_path):
    """This image's /task is a link, and has a file of its own where one is lent."""
    oci.stored(mayfly, "import", "linked", "-", input=tar(
        *busybox("cat", "mv"), file("w/netrc", "the image's"), oci.symlink("task", "w")))
    write_files(tmp_path, {"npmrc": "token", "netrc": "token", "keys/id": "token", "tool": "1",
                           "named": "2"})
    copies = [f"--in={name}" for name in ["npmrc", "netrc", "keys", "tool", "named:/task/named"]]
    done = build(mayfly, "built", "cd /task; cat npmrc keys/id; echo >>npmrc; mv tool moved",
                 "--from", "linked", *copies, "--json")
    result = json.loads(done.stdout)
    assert result["stdout"] == "tokentoken" and "skipped /task/npmrc: " in done.stderr
    assert skipped(result) == {f"/task/{name}": "lent"
                               for name in ["npmrc", "netrc", "keys", "tool"]}
    assert {path: text for path, text in oci.outline(mayfly, result["built"]).items()
            if path.startswith("w/")} == {"w/netrc": "the image's", "w/moved": "1", "w/named": "2"}


@pytest.mark.long
@pytest.mark.once
def test_an_image_can_be_built_on_itself(mayfly):
    """Its sparse file is far larger than the guest's disk."""
    for more in ("echo end | dd of=lastlog bs=1M seek=100000 status=none", ":"):
        script = f"echo building; echo more >>changed; {more}"
        done = build(mayfly, "base", script, "--from", "base")
        assert (done.returncode, done.stderr) == (0, "")
        assert done.stdout.startswith("building\nbase  sha256:")
    script = "cat changed; echo $A; dd if=lastlog bs=1M skip=100000 status=none"
    assert mayfly.output(script, "--image", "base") == "1more\nmore\n1\nend\n"
    record = oci.stored(mayfly, "list")[1]
    assert set((mayfly.home / "images/blobs").iterdir()) == {
        oci.blob_of(mayfly, record), *oci.layers_of(mayfly, record)}


@pytest.mark.once
@pytest.mark.parametrize("script, options, status", [
    (": >new; exit 3", [], 3), (": >new; sleep 100", ["--timeout", "500ms"], 124),
    (": >.wh.kept", [], 125), (": >new", ["--max-size", "1K"], 125),
])
def test_a_failed_build_changes_nothing(mayfly, script, options, status):
    before = oci.stored(mayfly, "list")
    assert build(mayfly, "base", script, "--from", "base", *options).returncode == status
    assert oci.stored(mayfly, "list") == before


@pytest.mark.once
def test_a_build_fetches_through_egress_and_keeps_no_trace_of_it(mayfly, tmp_path):
    base = oci.stored(mayfly, "list")[1]
    with Server(Web) as server:
        (tmp_path / "policy.json").write_text(json.dumps({
            "version": 1, "engines": ["kvm", "qemu", "libvirt"], "images": ["base"],
            "commands": ["sh"],
            "build": True, "egress": [pinned("web.test", server)]}))
        done = build(mayfly, "built", f"wget -q http://web.test:{server.port}/fetched",
                     "--from", "base", "--policy", "policy.json", "--json",
                     env=offline(tmp_path))
    assert done.returncode == 0, done.stdout
    record = json.loads(done.stdout)["built"]
    assert oci.outline(mayfly, record) == {**oci.outline(mayfly, base), "w/fetched": "ok"}
    assert record["env"] == base["env"]


@pytest.mark.no_vm
def test_a_missing_base(mayfly):
    assert_refused(build(mayfly, "built", "true", "--from", "absent"), "'absent'")


@pytest.mark.once
def test_a_base_that_is_replaced_meanwhile(mayfly):
    with mayfly.popen("image", "build", "built", "--from", "base", "--", "sh", "-c",
                      "echo up; read line", stdin=subprocess.PIPE) as builder:
        assert builder.stdout.readline() == "up\n"
        oci.stored(mayfly, "import", "base", "-", input=tar(file("other")))
        assert "replaced" in builder.communicate("\n")[1]
    assert (builder.returncode, oci.names(mayfly)) == (125, ["default", "base"])


@pytest.mark.long
@pytest.mark.once
def test_a_debian_package_is_added_to_the_default_image(mayfly, tmp_path):
    (tmp_path / "hello/DEBIAN").mkdir(parents=True)
    (tmp_path / "hello/DEBIAN/control").write_text(
        "Package: hello\nVersion: 1\nArchitecture: all\nMaintainer: test\nDescription: test\n")
    (tmp_path / "hello/usr/lib/python3/dist-packages").mkdir(parents=True)
    (tmp_path / "hello/usr/lib/python3/dist-packages/hello.py").write_text("print('hello')")
    oci.tool("chmod", "-R", "755", tmp_path / "hello")
    oci.tool("dpkg-deb", "--root-owner-group", "-Zgzip", "--build", tmp_path / "hello")
    setup = """dpkg -i hello.deb && rm hello.deb /etc/issue &&
               python3 -Sc "import os; os.setxattr('/etc/passwd', 'user.a', b'1'); \\
                            os.mknod('/etc/issue', 0o140644)" """
    done = build(mayfly, "more", setup, "--in", "hello.deb", "--timeout", "5m")
    assert done.returncode == 0, done.stderr
    check = """python3 -c "import hello, os; print(os.getxattr('/etc/passwd', 'user.a'))"
               ls -A; find /etc -name issue; sudo -n id -u; dpkg-query -Wf '${Status}' hello"""
    assert mayfly.output(check, "--image", "more", "--user", "user") == (
        "hello\nb'1'\n0\ninstall ok installed")
