"""What a guest sees of an imported image."""

import os
import random
import tarfile
from concurrent.futures import ThreadPoolExecutor

import pytest

import oci
import registries
from harness import BUILD, assert_refused
from oci import busybox, file, folder, hardlink, symlink, tar

TOOLS = busybox("cat", "find", "id", "ls", "sha256sum", "sort", "stat", "touch", "wc")
ACCOUNTS = [file("etc/passwd", "root:x:0:0::/root:/bin/sh\napp:x:1234:2345::/home/app:/bin/sh\n"),
            file("etc/group", "root:x:0:\napp:x:2345:\nextra:x:77:app\n")]
NOISE = random.Random(1).randbytes(300000)


@pytest.mark.long_on_kvm
def test_the_kernel_reads_what_the_layers_say(fresh_mayfly, tmp_path):
    holed = NOISE[:70000] + bytes(200000) + b"end"
    many = [file(f"many/{n:050}", str(n)) for n in range(2000)]
    path = oci.layout(
        tmp_path / "image",
        tar(*TOOLS, *many, file("t/x"), file("t/d/old"), folder("m/d", 0o1777), folder("m/d/e"),
            file("m/setuid", NOISE, mode=0o4711, uid=100000, gid=7), file("m/holed", holed),
            oci.entry("m/disk", tarfile.BLKTYPE, devmajor=259, devminor=300),
            oci.entry("m/pipe", tarfile.FIFOTYPE), symlink("m/link", "setuid", uid=5)),
        tar(file("t/.wh.x"), file("t/d/new"), file("t/d/.wh..wh..opq"),
            hardlink("m/two", "m/setuid")),
    )
    oci.stored(fresh_mayfly, "import", "test", path)
    script = f"""find /t -type f; cd /m; stat -c '%n %A %u:%g %h %t,%T %Y' d disk link pipe two
                 sha256sum link holed; cat /many/{1999:050}; echo; ls /many | wc -l"""
    assert fresh_mayfly.output(script, "--image", "test").splitlines() == [
        "/t/d/new",
        "d drwxrwxrwt 0:0 3 0,0 1700000000",
        "disk brw-r--r-- 0:0 1 103,12c 1700000000",
        "link lrwxrwxrwx 5:0 1 0,0 1700000000",
        "pipe prw-r--r-- 0:0 1 0,0 1700000000",
        "two -rws--x--x 100000:7 2 0,0 1700000000",
        oci.digest(NOISE)[7:] + "  link", oci.digest(holed)[7:] + "  holed", "1999", "2000",
    ]


@pytest.mark.once
def test_the_config_applies_for_an_ordinary_user():
    layer = tar(*TOOLS, *ACCOUNTS, folder("srv/app", 0o700, uid=1234, gid=2345),
                file("opt/bin/greet", '#!/bin/sh\necho "$WORD" "$@"', mode=0o755))
    config = {"User": "app", "WorkingDir": "/srv/app", "Env": ["PATH=/opt/bin:/bin", "WORD=a b"],
              "Entrypoint": ["greet", "entry"], "Cmd": ["cmd"]}
    with oci.unprivileged() as mayfly:
        oci.stored(mayfly, "import", "app", oci.layout(mayfly.cwd / "image", layer, config=config))
        script = "id -u; id -G; pwd; echo $HOME $PATH; touch mine; stat -c '%a %U' .; greet"
        assert mayfly.output(script, "--image", "app").splitlines() == [
            "1234", "2345 77", "/srv/app", "/home/app /opt/bin:/bin", "700 app", "a b"]
        assert mayfly.run("--image", "app").stdout == "a b entry cmd\n"
        assert mayfly.output("id -u; pwd; greet", "--image", "app", "--user", "0", "--workdir", "/",
                             "--env", "WORD=c") == "0\n/\nc\n"


@pytest.mark.once
def test_an_empty_entrypoint_leaves_the_cmd(fresh_mayfly, tmp_path):
    config = {"Entrypoint": [""], "Cmd": ["sh", "-c", "echo cmd"]}
    path = oci.layout(tmp_path / "image", tar(*TOOLS), config=config)
    oci.stored(fresh_mayfly, "import", "app", path)
    assert fresh_mayfly.run("--image", "app").stdout == "cmd\n"


def import_with_workdir(mayfly, workdir):
    layer = tar(*TOOLS, file("app/own", "own"), file("app/f", "old"), file("app/src/old"))
    path = oci.layout(mayfly.cwd / "image", layer, config={"WorkingDir": workdir})
    oci.stored(mayfly, "import", "app", path)
    for name in "f", "project/a", "src/new", "bin/mine":
        (mayfly.cwd / name).parent.mkdir(exist_ok=True)
        (mayfly.cwd / name).write_text(name + "\n")


@pytest.mark.once
def test_inputs_are_in_task_and_in_the_images_workdir(fresh_mayfly):
    import_with_workdir(fresh_mayfly, "/app")
    script = "pwd; cat f /task/f own; echo; find project src -type f; echo b >project/a; echo 2 >>f"
    assert fresh_mayfly.output(
        script, "--image", "app", "--in", "f", "--in", "project", "--in", "src",
        "--out", "f:back", "--changes", "project:changed").splitlines() == [
        "/app", "f", "f", "own", "project/a", "src/new"]
    assert (fresh_mayfly.cwd / "back").read_text() == "f\n2\n"
    assert (fresh_mayfly.cwd / "changed/files/a").read_text() == "b\n"


@pytest.mark.long
@pytest.mark.once
@pytest.mark.parametrize("workdir, options, script, output", [
    ("", ["--in", "f", "--in", "bin"], "cat f /task/bin/mine", "f\nbin/mine\n"),
    ("/not/there", ["--in", "project", "-w", "project"], "cat a", "project/a\n"),
    ("/app", ["--in", "f:/task/f"], "cat f", "old"),
    ("/app", ["--in", "project:/app", "--in", "src"], "ls src", "old\n"),
])
def test_where_else_inputs_appear(fresh_mayfly, workdir, options, script, output):
    import_with_workdir(fresh_mayfly, workdir)
    assert fresh_mayfly.output(script, "--image", "app", *options) == output


@pytest.mark.long
@pytest.mark.once
def test_a_build_keeps_no_second_name_of_a_lent_input(fresh_mayfly):
    import_with_workdir(fresh_mayfly, "/app")
    (fresh_mayfly.cwd / "token").write_text("secret")
    done = fresh_mayfly("image", "build", "built", "--from", "app", "--in", "token", "--in",
                        "project", "--", "cat", "token", "project/a")
    assert done.returncode == 0 and done.stdout.startswith("secretproject/a"), done.stderr
    assert fresh_mayfly.output("ls", "--image", "built").split() == ["f", "own", "src"]


@pytest.mark.long_on_kvm
def test_an_image_of_one_static_program(fresh_mayfly, tmp_path):
    """It has no shell, no libc, no /etc and no mount points."""
    layer = tar(file("echo", TOOLS[0][1], mode=0o755))
    config = {"Cmd": ["/echo", "alone"], "User": "65532:65532", "WorkingDir": "/not/there"}
    path = oci.layout(tmp_path / "image", layer, config=config)
    record = oci.stored(fresh_mayfly, "import", "bare", path)
    result = fresh_mayfly.json("--image", "bare")
    assert (result["stdout"], result["ok"]) == ("alone\n", True)
    assert result["sandbox"]["image_digest"] == record["digest"]
    assert fresh_mayfly.sh("true", "--image", "bare").returncode == 127


@pytest.mark.long
def test_racing_imports_and_first_runs(fresh_mayfly, tmp_path):
    path = oci.layout(tmp_path / "image", tar(*TOOLS, file("noise", NOISE)))

    def first_use(_):
        oci.stored(fresh_mayfly, "import", "raced", path)
        return fresh_mayfly.output("sha256sum </noise", "--image", "raced", "--memory", "128M")

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(first_use, range(4))) == [oci.digest(NOISE)[7:] + "  -\n"] * 4
    templates = fresh_mayfly.home / "templates"
    assert len(list(templates.glob("*"))) == (os.environ.get("MAYFLY_ENGINE") == "kvm")
    assert fresh_mayfly("image", "remove", "raced").returncode == 0
    assert [*templates.glob("*"), *fresh_mayfly.home.glob("images/*/*")] == []


@pytest.mark.long
@pytest.mark.once
def test_racing_first_runs_pull_once(fresh_mayfly, tmp_path):
    layout = registries.serving([tar(*TOOLS)], tmp_path / "image")
    with registries.scripted(lambda request: request.reply(200, request.content(layout))) as server:
        name = f"{server.address}/app:1"
        with ThreadPoolExecutor(4) as pool:
            runs = list(pool.map(lambda _: fresh_mayfly.sh("echo ran", "--image", name), range(4)))
    assert [(done.stdout, done.stderr) for done in runs] == [("ran\n", "")] * 4
    assert len(server.seen) == 3
    assert fresh_mayfly.output("echo offline", "--image", name) == "offline\n"


@pytest.mark.no_vm
def test_a_failed_pull_is_a_result(fresh_mayfly):
    with registries.scripted(lambda request: request.reply(404)) as server:
        result = fresh_mayfly.result("true", "--image", f"{server.address}/app")
    assert (result["returncode"], result["error"]["code"]) == (125, "image_not_found")


@pytest.mark.no_vm
@pytest.mark.parametrize("name", ["pyhton", "./image.tar", "sha256:" + "0" * 64, "Local:1"])
def test_a_name_that_no_registry_is_asked_for(fresh_mayfly, tmp_path, name):
    """This copy of mayfly has no registry client, so even a fault here could not dial out."""
    fresh_mayfly.program = oci.link_or_copy(BUILD / "mayfly", tmp_path / "mayfly")
    (tmp_path / "lib/mayfly").mkdir(parents=True)
    for helper in (BUILD / "lib/mayfly").iterdir():
        if helper.name in ("mayfly-libvirt", "mayfly-monitor", "probe"):
            oci.link_or_copy(helper, tmp_path / "lib/mayfly" / helper.name)
    result = fresh_mayfly.result("true", "--image", name)
    assert (result["returncode"], result["error"]["code"]) == (125, "image_not_found")
    if name == "pyhton":
        assert_refused(fresh_mayfly.sh("true", "--image", name), "'pyhton'", "mayfly image pull")


@pytest.mark.once
def test_a_task_outlives_the_removal_of_its_image(fresh_mayfly):
    oci.stored(fresh_mayfly, "import", "brief", "-", input=tar(*TOOLS, file("noise", NOISE)))
    with fresh_mayfly.popen("run", "--image", "brief", "--", "sh", "-c",
                            "echo up; read line; sha256sum </noise", stdin=-1) as task:
        assert task.stdout.readline() == "up\n"
        assert fresh_mayfly("image", "remove", "brief").returncode == 0
        assert task.communicate("\n")[0] == oci.digest(NOISE)[7:] + "  -\n"
