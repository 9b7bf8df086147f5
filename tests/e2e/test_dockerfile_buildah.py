"""Dockerfiles give the trees and configs that Debian's buildah gives."""

import json
import os
import shutil
import tarfile

import pytest

import oci
from dockerfiles import BASE, Project
from oci import file, folder, symlink, tar

pytestmark = [pytest.mark.long, pytest.mark.once]

# Left out, since buildah 1.28 lacks them or departs from Docker's reference: here-documents, most
# modifiers, a backslash in ENV after "# escape=", and SHELL before CMD. Mounts are left out too:
# after one, under chroot isolation, it stores an empty tree.
CASES = {
    "settings": r"""
        FROM base
        MAINTAINER A Maintainer <a@example.test>
        ENV A=1 B="two words" C=back\ slash D='$A' E=
        ENV OLD form with  spaces and "quotes"
        ENV A=2 F=$A G=${ABSENT:-else} H=${B:+set} PATH=/opt/bin:$PATH
        LABEL "a.b"="c d" version=$A \
              # a comment
              multi="one \
        two"
        EXPOSE 80 53/udp ${A}000
        VOLUME ["/data"]
        VOLUME /one /two
        STOPSIGNAL SIGQUIT
        HEALTHCHECK --interval=1m30s --timeout=3s --start-period=5s --retries=4 CMD test -f /ok
        USER app:staff
        CMD ["a", "b $A"]
        ENTRYPOINT exec "$A"
        ONBUILD RUN echo later
    """,
    "inherited_commands": """
        FROM base AS parent
        CMD ["inherited"]
        LABEL kept=1 changed=1
        HEALTHCHECK CMD ["true"]
        FROM parent
        ENTRYPOINT ["entry"]
        LABEL changed=2
        HEALTHCHECK NONE
    """,
    "escape": "# escape=`\r\nfrom base\r\nenv A=1 `\r\n  B=2\r\ncopy a.txt `\r\n /b\r\n",
    "copies": """
        FROM base
        COPY a.txt /renamed
        COPY a.txt b.txt /both/
        COPY *.txt /srv
        COPY ["with space", "/tmp/"]
        COPY tree /tree/
        COPY tree/sub/. /lib/
        COPY t*/s?b/[d]* /deep/er/
        COPY alias /followed
        WORKDIR /w
        WORKDIR x/../y
        COPY run.sh .
        COPY ./b.txt ../up
        COPY b.txt /renamed
    """,
    "owners": """
        FROM base
        COPY --chown=app a.txt /by/name
        COPY --chown=app:staff tree /tree/
        COPY --chown=12:34 --chmod=600 b.txt /srv/
        COPY --chown=56 --chmod=0751 run.sh /tmp/
    """,
    "whole_context": "FROM scratch\nCOPY . /app/",
    "archives": """
        FROM base
        ADD files.tar.gz /
        ADD files.tar.gz a.txt /opt/here/
        ADD not-a-tar.gz /opt/
        COPY files.tar.gz /opt/
    """,
    "stages": """
        ARG BASE=base
        ARG WORD=global
        FROM $BASE AS one
        ARG WORD
        COPY --chown=3:4 tree /out/$WORD/
        FROM absent AS unneeded
        RUN false
        FROM one AS two
        COPY a.txt /out/
        FROM scratch
        ARG GIVEN=default
        COPY --from=two /out /$GIVEN/
        COPY --from=0 /out/global/sub/* /flat/
        COPY --from=base /etc/passwd /
    """,
    "onbuild": """
        FROM base AS parent
        ONBUILD COPY a.txt /from-child
        ONBUILD ENV TRIGGERED=1
        FROM parent
        ENV AFTER=$TRIGGERED
    """,
    "changes": """
        FROM base
        COPY tree /tree/
        RUN rm /tree/top /bin/wget && mv /tree/sub /moved && mkdir -m 700 /tree/sub && \\
            ln /moved/deep /hard && ln -s nowhere /dangling && mkfifo /fifo && \\
            chown 5:6 /hard && chmod 4711 /hard && rm -r /srv && echo file >/srv
        RUN ["sh", "-c", "rm -r /moved && echo $0 >>/hard", "exec form"]
    """,
    "environment": """
        FROM base
        ARG GIVEN UNSET
        ARG HIDDEN=argument
        ENV HIDDEN=env
        WORKDIR /tmp/w
        RUN chmod 777 . && echo "$GIVEN ${UNSET-unset} $HIDDEN $PWD $HOME $(id -u)" >root
        USER app
        CMD shell form
        SHELL ["/bin/sh", "-ec"]
        RUN echo "$HOME $(id -u) $(id -G) $-" >user
    """,
}
# Buildah leaves its own mount points in the image.
MOUNT_POINTS = {"dev", "proc", "sys", "run", "run/.containerenv", "etc/hosts", "etc/hostname",
                "etc/resolv.conf"}


@pytest.fixture
def project(fresh_mayfly):
    project = Project(fresh_mayfly)
    project.write({"a.txt": "a", "b.txt": "b", "with space": "s", "run.sh": "#!/bin/sh\necho ran",
                   "tree/top": "t", "tree/sub/deep": "d", "tree/sub/x.log": "", "logs/kept.log": "",
                   "logs/other": "", ".dockerignore": "**/*.log\nlogs\n!logs/kept.log\nDockerfile"})
    for path in project.path.rglob("*"):
        path.chmod(0o755 if path.is_dir() or path.suffix == ".sh" else 0o644)
    (project.path / "b.txt").chmod(0o640)
    (project.path / "tree/empty").mkdir(0o700)
    os.symlink("sub/deep", project.path / "tree/link")
    os.symlink("tree/top", project.path / "alias")
    (project.path / "not-a-tar.gz").write_bytes(oci.gz(b"text"))
    (project.path / "files.tar.gz").write_bytes(oci.gz(tar(
        folder("etc"), file("etc/added", "1", uid=5, gid=6, mode=0o600), folder("new", 0o711),
        oci.entry("new/hard", tarfile.LNKTYPE, linkname="etc/added", uid=5, gid=6, mode=0o600),
        symlink("new/soft", "../etc/added"))))
    return project


def flatten(layout, manifest):
    """{path: (owner, mode, type, content or target)}, with each hard link as a copy."""
    tree = {}
    for layer in manifest["layers"]:
        with tarfile.open(layout / "blobs" / layer["digest"].replace(":", "/")) as archive:
            for info in sorted(archive, key=lambda info: ".wh." not in info.name):
                path = os.path.normpath(info.name).lstrip("/")
                parent, _, name = path.rpartition("/")
                gone = parent if name == ".wh..wh..opq" else path.replace(".wh.", "")
                if ".wh." in name or not info.isdir():
                    tree = {each: value for each, value in tree.items()
                            if not each.startswith(gone + "/") and (each != gone or gone == parent)}
                if info.islnk():
                    tree[path] = tree[os.path.normpath(info.linkname).lstrip("/")]
                elif ".wh." not in name and path not in (".", "", *MOUNT_POINTS):
                    data = archive.extractfile(info).read() if info.isreg() else b""
                    tree[path] = (f"{info.uid}:{info.gid}",
                                  "" if info.issym() else oct(info.mode & 0o7777), info.type,
                                  info.linkname or (data if len(data) < 99 else oci.digest(data)))
    return tree


def read_image(layout):
    def read(descriptor):
        return json.loads((layout / "blobs" / descriptor["digest"].replace(":", "/")).read_text())

    manifest = read(json.loads((layout / "index.json").read_text())["manifests"][0])
    return flatten(layout, manifest), read(manifest["config"])


def settings(document):
    config = {key: value for key, value in document["config"].items() if value}
    config.get("Labels", {}).pop("io.buildah.version", None)
    config.pop("Hostname", None)
    config["Env"] = sorted(config["Env"])
    return {"author": document.get("author"), **{key: config[key] for key in config if config[key]}}


@pytest.mark.parametrize("case", CASES)
def test_the_same_image(project, tmp_path, case):
    project.build(CASES[case], "--build-arg", "GIVEN=given")
    assert project.mayfly("image", "export", "built", "ours.tar").returncode == 0
    shutil.unpack_archive(tmp_path / "ours.tar", tmp_path / "ours")
    tree, config = read_image(tmp_path / "ours")

    def buildah(*args):
        return oci.tool("buildah", "--root", tmp_path / "root", "--runroot", tmp_path / "run",
                        "--storage-driver", "vfs", *args, cwd=tmp_path).decode().strip()

    oci.layout(tmp_path / "base", BASE, history=[{"created_by": "tar"}])
    buildah("tag", buildah("pull", "-q", "oci:base"), "base")
    # Only Docker's format has HEALTHCHECK, SHELL and ONBUILD.
    buildah("build", "--format", "docker", "--isolation", "chroot", "--pull-never", "-q",
            "-t", "built", "--build-arg", "GIVEN=given", project.path)
    buildah("push", "built", "oci:theirs")
    other = read_image(tmp_path / "theirs")[0]
    assert not [(path, tree.get(path), other.get(path)) for path in sorted({*tree, *other})
                if tree.get(path) != other.get(path)]
    theirs = json.loads(buildah("inspect", "--type", "image", "built"))["Docker"]
    assert settings(config) == settings(theirs)
