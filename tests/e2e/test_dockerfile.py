"""`mayfly image build` with a Dockerfile: the steps that need no VM."""

import bz2
import json
import lzma
import os
import pty
import threading

import pytest

import oci
from dockerfiles import Project, outcomes
from harness import all_shown, assert_refused
from oci import file, folder, hardlink, symlink, tar
from registries import scripted, serving

pytestmark = pytest.mark.no_vm


@pytest.fixture
def project(fresh_mayfly):
    return Project(fresh_mayfly)


def test_where_copies_land(project):
    project.write({"a.txt": "a", "b.txt": "b", "[id].js": "i", "d/e/f": "f", "d/.hidden": "h",
                   "root/lib/so": "s"})
    os.symlink("/etc/passwd", project.path / "d/link")
    os.link(project.path / "d/e/f", project.path / "d/same")
    os.symlink("/d/e/../../a.txt", project.path / "alias")
    result = project.build("""
        FROM base
        WORKDIR /w
        COPY a.txt renamed
        COPY *.txt absent* [id].js many/
        COPY d .
        COPY alias /srv
        COPY ["b.txt", "/lib/with space"]
        COPY root/ /
        ARG WHO=you
        COPY <<one <<'two' /notes/\n$WHO\none\n$WHO\ntwo
    """)
    assert project.added(result) == {
        "w": "/", "w/renamed": "a", "w/many": "/", "w/many/a.txt": "a", "w/many/b.txt": "b",
        "w/many/[id].js": "i", "w/e": "/", "w/e/f": "f", "w/same": "= w/e/f", "w/.hidden": "h",
        "w/link": "-> /etc/passwd", "srv/alias": "a", "usr/lib/with space": "b", "usr/lib/so": "s",
        "notes": "/", "notes/one": "you\n", "notes/two": "$WHO\n"}


def test_owners_and_modes(project):
    project.write({"f": "", "d/x": ""})
    for path, mode in {"f": 0o640, "d": 0o700, "d/x": 0o700, ".": 0o700}.items():
        os.chmod(project.path / path, mode)
    result = project.build("""
        FROM base AS first
        COPY --chown=5:6 d /kept
        FROM base
        COPY f /srv/
        COPY . /all
        COPY --chown=app f /new/f
        COPY --chown=app:staff --chmod=4755 f /tmp/
        COPY --chown=9 --chmod=u=rwX,go=rX d /d
        COPY --from=first /kept /kept
        USER app
        WORKDIR /srv/own
    """)
    assert project.owners(result).items() >= {
        "srv": "7:8 750", "srv/f": "0:0 640", "all": "0:0 755", "all/d": "0:0 700",
        "new": "1000:1001 755", "new/f": "1000:1001 640", "tmp": "0:0 1777",
        "tmp/f": "1000:50 4755", "d": "9:9 755", "d/x": "9:9 755", "kept": "5:6 700",
        "kept/x": "5:6 700", "srv/own": "1000:1001 755"}.items()


def test_add_unpacks_archives_by_their_content(project):
    archive = tar(file("tmp/a", "1", uid=3, mode=0o600), hardlink("b", "tmp/a"), symlink("c", "b"))
    files = {"plain": archive, "z.tgz": oci.gz(archive), "x": lzma.compress(archive),
             "b": bz2.compress(archive), "text.tar.gz": oci.gz(b"text" * 200), "empty.tar": b""}
    for name, data in files.items():
        (project.path / name).write_bytes(data)
    result = project.build("""
        FROM base
        ADD plain /
        ADD z.tgz /z
        ADD x b text.tar.gz empty.tar /both/
        ADD --unpack=false plain /packed
        COPY plain /copied
    """)
    unpacked = {"b": "1", "tmp/a": "= {}b", "c": "-> b"}
    assert project.added(result) == {
        **{place + path: text.format(place) for path, text in unpacked.items()
           for place in ("", "z/", "both/")},
        **dict.fromkeys(["z", "z/tmp", "both", "both/tmp"], "/"), "both/empty.tar": "",
        "both/text.tar.gz": files["text.tar.gz"].decode("latin-1"),
        **dict.fromkeys(["packed", "copied"], archive.decode("latin-1"))}
    assert project.owners(result).items() >= {"tmp": "0:0 1777", "b": "3:0 600"}.items()

    for hostile in (tar(file("../../up")), tar(file("a", "x" * 9000))[:4000]):
        (project.path / "bad").write_bytes(hostile)
        assert_refused(project("FROM base\nADD bad /a/b/", "-q"), "line 2", "cannot unpack bad")


def test_dockerignore(project):
    project.write({".dockerignore": "Dockerfile\n.*\n**/*.log\nvendor\n!vendor/keep\n",
                   ".env": "secret", "a.log": "", "src/b.log": "", "src/c": "c",
                   "vendor/keep/d": "d", "vendor/other/e": ""})
    os.symlink(".env", project.path / "alias")
    assert project.added(project.build("FROM base\nCOPY . /a")) == {
        "a": "/", "a/alias": "-> .env", "a/src": "/", "a/src/c": "c", "a/vendor": "/",
        "a/vendor/keep": "/", "a/vendor/keep/d": "d"}
    assert project.added(project.build("FROM base\nCOPY .e* al* */*.log src/* /")) == {"c": "c"}
    for source in (".env", "alias", "src/../.env", "vendor/other/e"):
        assert_refused(project(f"FROM base\nCOPY {source} /", "-q"), "line 2", ".dockerignore")
    project.write({"Dockerfile.dockerignore": "*\n!a.log"})
    assert project.added(project.build("FROM base\nCOPY . /")) == {"a.log": ""}


def test_copy_cannot_leave_the_context(project, tmp_path):
    (tmp_path / "outside").write_text("secret")
    for name, target in {"up": "..", "relative": "../outside", "absolute": tmp_path / "outside",
                         "folder": tmp_path, "loop": "loop"}.items():
        os.symlink(target, project.path / name)
    for source in ("../outside", "/../outside", "a/../../outside", "../*", tmp_path / "outside",
                   "up/outside", "relative", "absolute", "folder/outside", "loop"):
        assert_refused(project(f"FROM base\nCOPY {source} /x", "-q"), "line 2", "the context")
    assert_refused(project("FROM base\nRUN --mount=source=..,target=/m :", "-q"), "outside")
    assert project.added(project.build("FROM base\nCOPY */outside rel* /")) == {}
    (project.path / "Dockerfile").unlink()
    os.symlink("../outside", project.path / "Dockerfile")
    assert_refused(project.mayfly("image", "build", "a", project.path), "has no Dockerfile")
    for name in ("context/Dockerfile", project.path / "absolute", "context/folder/outside",
                 "context/../context/relative"):
        done = project.mayfly("image", "build", "a", "-f", name, "context")
        assert_refused(done, "out of the context")
        assert "'secret'" not in done.stderr
    os.mkfifo(project.path / "pipe")
    assert_refused(project.mayfly("image", "build", "a", "-f", "context/pipe", "context"), "a pipe")
    project.write({"d/real": "FROM base", "../beside": "FROM base"})
    os.symlink("d/real", project.path / "inner")
    for name in ("context/inner", "context/../beside"):
        oci.stored(project.mayfly, "build", "a", "-f", name, "context")


def test_a_secret_cannot_be_an_argument_too(project):
    text, secret = "FROM base\nARG TOKEN\nENV KEPT=$TOKEN", ("--secret", "TOKEN@a.test")
    for argument in ("TOKEN", "TOKEN=hidden"):
        done = project(text, *secret, "--build-arg", argument, env={"TOKEN": "hidden"})
        assert_refused(done, "TOKEN is a --secret")
        assert "hidden" not in done.stderr
    project.build(text, *secret, "--build-arg", "TOKE=1", env={"TOKEN": "hidden"})


@pytest.mark.long
def test_the_patterns_of_an_instruction_share_one_limit(project):
    project.write({f"d/{number}": "" for number in range(2000)})
    for flag in ("", "--from=first"):
        text = f"FROM base AS first\nCOPY d /d\nFROM first\nCOPY {flag} {'d/x* ' * 6000} /"
        assert_refused(project(text, "-q"), "line 4", "too many paths")


@pytest.mark.long
def test_a_folder_that_is_swapped_for_a_link_meanwhile(project, tmp_path):
    project.write({f"d/sub/{number}": "own" for number in range(50)})
    (tmp_path / "outside").mkdir()
    for number in range(50):
        (tmp_path / f"outside/{number}").write_text("secret")
    os.symlink(tmp_path / "outside", project.path / "link")
    stop = threading.Event()

    def swap():
        while not stop.wait(0.0005):
            for old, new in (("d/sub", "aside"), ("link", "d/sub"), ("aside", "link")):
                os.rename(project.path / old, project.path / new)

    thread = threading.Thread(target=swap)
    thread.start()
    try:
        results = [project.attempt(f"FROM base\nCOPY {source} /x/", "--no-cache")
                   for source in ("d", "d/sub", "d/sub/*") * 20]
    finally:
        stop.set()
        thread.join()
    assert any(result["ok"] for result in results)
    stored = oci.store_files(project.mayfly)
    assert any(b"own" in data for data in stored.values())
    assert not [path for path, data in stored.items() if "blobs" in path.parts
                and b"secret" in data and path != oci.blob_of(project.mayfly, project.base)]


def test_only_what_changed_is_copied_again(project):
    text = "FROM base\nCOPY a /\nCOPY d /d"
    project.write({"a": "1", "d/b": "2"})
    first = project.build(text)
    os.utime(project.path / "a", (1, 1))
    project.write({"unused": "3"})
    again = project.build(text)
    assert outcomes(again, "COPY") == ["cached", "cached"]
    assert again["built"]["digest"] == first["built"]["digest"]
    for change in (lambda b: b.write_text("3"), lambda b: b.chmod(0o700),
                   lambda b: b.rename(b.with_name("c"))):
        change(project.path / "d/b")
        assert outcomes(project.build(text), "COPY") == ["cached", "done"]
    assert outcomes(project.build(text, "--no-cache"), "COPY") == ["done", "done"]


STAGES = """
    ARG FROM=base KIND=plain
    FROM $FROM AS One
    ARG KIND
    ARG OWN=${KIND}-$TARGETARCH TARGETOS
    ENV SEEN="$KIND $OWN $TARGETOS $FROM" KIND=env
    ARG KIND=hidden
    COPY <<EOF /one\n$KIND\nEOF
    FROM --platform=linux/s390x absent AS unneeded
    RUN false
    FROM --platform=$BUILDPLATFORM one AS two
    ENV LATER=$OWN
    FROM scratch
    COPY --from=ONE /one /
    COPY --from=2 /o* /two
    COPY --from=base /lib/../etc/group /
"""


def test_stages_and_arguments(project):
    result = project.build(STAGES)
    assert oci.outline(project.mayfly, result["built"]) == {
        "one": "env\n", "two": "env\n", "group": "root:x:0:\napp:x:1001:\nstaff:x:50:app\n"}
    assert {step["stage"] for step in result["steps"]} == {"one", "two", "stage-3"}
    result = project.build(STAGES, "--target", "two", "--build-arg", "KIND", env={"KIND": "given"})
    assert result["built"]["env"][1:] == ["SEEN=given given- linux ", "KIND=env", "LATER=given-"]
    assert_refused(project(STAGES, "--target", "unneeded"), "line 11", "linux/s390x")
    assert_refused(project(STAGES, "--target", "three"), "no stage named 'three'")
    assert_refused(project("FROM base AS a\nCOPY --from=b / /\nFROM a AS b"), "line 2", "earlier")


def test_onbuild_runs_in_the_next_build_only(project):
    project.build("FROM base\nONBUILD COPY f /$TO\nONBUILD ENV A=1\nENV TO=g", name="parent")
    assert_refused(project("FROM parent", "-q"), "line 1", "ONBUILD COPY f", "not in the context")
    project.write({"f": "1"})
    child = project.build("FROM parent", name="child")
    assert project.added(child) == {"g": "1"} and "A=1" in child["built"]["env"]
    assert len(project.build("FROM child")["steps"]) == 1


def test_nothing_runs_if_a_later_line_cannot(project):
    for line, words in {"RUN --mount=type=ssh x": "not supported", "FROM Absent": "'Absent'",
                        "RUN --mount=type=secret,id=key,required x": "--secret"}.items():
        result = project.attempt(f"FROM base\nRUN true\n{line}")
        assert (result["returncode"], result["steps"]) == (125, [])
        assert "Dockerfile: line 3: " in result["error"]["message"]
        assert words in result["error"]["message"]


def test_from_pulls_only_what_is_not_here(project, tmp_path):
    layout = serving([tar(folder("d"), file("d/f", "1"))], tmp_path / "layout",
                     config={"Env": ["A=1"], "Cmd": ["c"], "WorkingDir": "/d"})
    with scripted(lambda request: request.reply(200, request.content(layout))) as registry:
        text = f"FROM {registry.address}/app\nENTRYPOINT e\nCOPY <<g .\n$A\ng"
        result = project.build(text)
        seen = len(registry.seen)
        project.build(text)
        assert len(registry.seen) == seen
    assert oci.outline(project.mayfly, result["built"]) == {"d": "/", "d/f": "1", "d/g": "1\n"}
    assert result["built"]["entrypoint"] == ["/bin/sh", "-c", "e"] and "cmd" not in result["built"]


def test_a_policy_decides_the_images_and_the_context(project, tmp_path):
    oci.stored(project.mayfly, "import", "private", "-", input=tar(file("f")))
    (tmp_path / "Elsewhere").write_text("not for the caller")
    usual = {"version": 1, "images": ["base", "127.0.0.1:1/*"], "build": True,
             "inputs": [str(project.path)]}

    def attempt(text, *args, **changes):
        (tmp_path / "policy.json").write_text(json.dumps({**usual, **changes}))
        result = project.attempt(text, "--policy", "policy.json", *args)
        return result["ok"] or result["failed"]["denials"][0]["rule"]

    assert attempt("FROM scratch\nCOPY --from=base /etc /") is True
    assert attempt("FROM base", build=False) == "build"
    assert attempt("FROM base", inputs=[]) == "inputs"
    assert attempt("FROM base", "-f", "Elsewhere") == "inputs"
    assert attempt("FROM 127.0.0.1:1/a") == "pull"
    assert attempt("FROM base\nRUN true") == "commands"
    for text in ("FROM private", "FROM Absent", "FROM base\nCOPY --from=private f /",
                 "FROM base\nARG I=private\nCOPY --from=$I f /",
                 "FROM base\nRUN --mount=from=private,target=/m true"):
        assert attempt(text) == "images"
    assert_refused(project("FROM base", "--policy", "policy.json", "--build-arg", "HOME"), "=VALUE")
    assert [event["status"] for event in project.events("build")] == ["built"] + ["failed"] * 10
    assert project.mayfly("audit", "verify").returncode == 0


def test_finding_the_dockerfile(project, tmp_path):
    mayfly = project.mayfly
    project.write({"Containerfile": "FROM scratch\nUSER 1", "f": "", "g": ""})
    (tmp_path / "other").write_text("FROM scratch\nCOPY . /")
    (tmp_path / "other.dockerignore").write_text("*\n!g")
    assert oci.stored(mayfly, "build", "a", "context")["built"]["user"] == "1"
    assert oci.stored(mayfly, "build", "a", "-f", "-", "context", "--set-workdir", "/w",
                      input=b"FROM scratch\nUSER 2")["built"].items() >= {
        "user": "2", "workdir": "/w"}.items()
    built = oci.stored(mayfly, "build", "a", "-f", "other", "context")["built"]
    assert oci.outline(mayfly, built) == {"g": ""}
    for args, words in ((["other"], "use -f"), (["absent"], "absent"), (["-f", "other"], "context"),
                        (["context", "--in", "other"], "--in is only for"), ([], "not a recipe"),
                        (["--target", "a", "--", "true"], "--target is only for")):
        assert_refused(mayfly("image", "build", "a", *args), words)
    (tmp_path / "context/d").mkdir()
    assert_refused(mayfly("image", "build", "context/d"), "not a recipe")
    assert oci.stored(mayfly, "build", "a", "-f", "/dev/stdin", "context",
                      input=b"FROM scratch\nUSER 3")["built"]["user"] == "3"


def test_progress_is_text_on_a_terminal_and_in_a_log(project):
    text = "FROM base\nLABEL a=\x1b]0;title\x07\nCOPY Dockerfile /"
    assert project(text, "-q").stdout == ""
    done = project(text)
    assert [line for line in done.stderr.splitlines() if "done in" not in line] == [
        "[1/3] FROM base", "[2/3] LABEL a=\\u001b]0;title\\u0007", "[3/3] COPY Dockerfile /",
        " -> cached"]
    assert done.stdout.startswith("built  sha256:")
    master, slave = pty.openpty()
    assert project(text, stderr=slave, env={"TERM": "xterm"}).returncode == 0
    shown = all_shown(master, slave)
    assert b"[3/3] COPY Dockerfile /  \x1b[2mcached" in shown and b"\x1b]" not in shown
