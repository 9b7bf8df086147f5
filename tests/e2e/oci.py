"""Makes layers and images for tests, and reads stored images back without a VM."""

import contextlib
import gzip
import hashlib
import io
import json
import os
import platform
import shutil
import struct
import subprocess
import tarfile
import tempfile
from pathlib import Path

from harness import BUILD, Mayfly
from libvirts import EMBEDDED

ARCH = {"x86_64": "amd64", "aarch64": "arm64"}[platform.machine()]
FOREIGN = "s390x"
MANIFEST = "application/vnd.oci.image.manifest.v1+json"
INDEX = "application/vnd.oci.image.index.v1+json"
NOBODY = 65534


def entry(name, kind, data=b"", mode=0o644, xattrs=None, **fields):
    info = tarfile.TarInfo(name)
    info.type, info.size, info.mode, info.mtime = kind, len(data), mode, 1700000000
    info.pax_headers = {"SCHILY.xattr." + key: value for key, value in (xattrs or {}).items()}
    for field, value in fields.items():
        setattr(info, field, value)
    return info, data


def file(name, data=b"", **fields):
    return entry(name, tarfile.REGTYPE, data.encode() if isinstance(data, str) else data, **fields)


def folder(name, mode=0o755, **fields):
    return entry(name, tarfile.DIRTYPE, mode=mode, **fields)


def symlink(name, target, **fields):
    return entry(name, tarfile.SYMTYPE, linkname=target, **fields)


def hardlink(name, target):
    return entry(name, tarfile.LNKTYPE, linkname=target)


def tar(*entries, format=tarfile.PAX_FORMAT, **options):
    out = io.BytesIO()
    with tarfile.open(fileobj=out, mode="w", format=format, **options) as archive:
        for info, data in entries:
            archive.addfile(info, io.BytesIO(data))
    return out.getvalue()


def busybox(*applets):
    """Entries for a static shell and some tools."""
    program = file("bin/busybox", Path(shutil.which("busybox")).read_bytes(), mode=0o755)
    return [program, *(symlink(f"bin/{name}", "busybox") for name in ("sh", *applets))]


def tool(*argv, **options):
    """The stdout of a program that must succeed."""
    done = subprocess.run([str(arg) for arg in argv], capture_output=True, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


def digest(data):
    return "sha256:" + hashlib.sha256(data).hexdigest()


def gz(data):
    return gzip.compress(data, 1, mtime=0)


def config_for(layers, config=None, **fields):
    rootfs = {"type": "layers", "diff_ids": [digest(layer) for layer in layers]}
    return {"architecture": ARCH, "os": "linux", "config": config, "rootfs": rootfs, **fields}


class Layout:
    """An OCI layout in a folder."""

    def __init__(self, path):
        self.path = path
        self.entries = []
        (path / "blobs/sha256").mkdir(parents=True)
        (path / "oci-layout").write_text('{"imageLayoutVersion": "1.0.0"}')

    def file_of(self, descriptor):
        return self.path / "blobs" / descriptor["digest"].replace(":", "/")

    def read(self, descriptor):
        return json.loads(self.file_of(descriptor).read_bytes())

    def blob(self, data, media_type):
        data = data if isinstance(data, bytes) else json.dumps(data).encode()
        descriptor = {"mediaType": media_type, "digest": digest(data), "size": len(data)}
        self.file_of(descriptor).write_bytes(data)
        return descriptor

    def image(self, layers, config=None, pack=gz, **fields):
        """Adds an image's blobs, and returns its manifest's descriptor."""
        layer_type = "application/vnd.oci.image.layer.v1.tar" + ("+gzip" if pack is gz else "")
        config = config_for(layers, config, **fields)
        return self.blob({
            "schemaVersion": 2,
            "mediaType": MANIFEST,
            "config": self.blob(config, "application/vnd.oci.image.config.v1+json"),
            "layers": [self.blob(pack(layer), layer_type) for layer in layers],
        }, MANIFEST)

    def index(self, **by_platform):
        """An index of manifests, under keys such as linux_arm_v7."""
        return self.blob({"schemaVersion": 2, "mediaType": INDEX, "manifests": [
            {**manifest, "platform": dict(zip(("os", "architecture", "variant"), key.split("_")))}
            for key, manifest in by_platform.items()
        ]}, INDEX)

    def tag(self, descriptor, name="latest"):
        annotations = {"org.opencontainers.image.ref.name": name}
        self.entries.append({**descriptor, "annotations": annotations})
        index = {"schemaVersion": 2, "manifests": self.entries}
        (self.path / "index.json").write_text(json.dumps(index))
        return self.path


def layout(path, *layers, **options):
    """A layout of one image, tagged latest."""
    made = Layout(path)
    return made.tag(made.image(layers, **options))


def stored(mayfly, *args, **options):
    """The record from `mayfly image ARGS`, which must succeed and say nothing else."""
    done = mayfly("image", *args, "--json", text=False, **options)
    assert (done.returncode, done.stderr) == (0, b"")
    return json.loads(done.stdout)


def names(mayfly):
    return mayfly("image", "list", "-q").stdout.split()


def blob_of(mayfly, record):
    return mayfly.home / "images/blobs" / (record["digest"].removeprefix("sha256:") + ".sqfs")


def store_files(mayfly):
    return {path: path.read_bytes() for path in mayfly.home.rglob("*") if path.is_file()}


def store_size(mayfly):
    return sum(path.stat().st_size for path in (mayfly.home / "images").rglob("*")
               if path.is_file())


def layers_of(mayfly, record):
    """The files of an image's layers, from the bottom up."""
    return [blob_of(mayfly, layer) for layer in record.get("layers", [record])]


def masked_layers(mayfly, record):
    """The bytes of each layer as the guest reads them."""
    layers = [bytearray(path.read_bytes()) for path in layers_of(mayfly, record)]
    if len(layers) > 1:
        mask = blob_of(mayfly, record).read_bytes()[32 + 40 * len(layers):]
        for index, offset, size in struct.iter_unpack("<QQQ", mask):
            layers[index][offset:offset + size] = bytes(size)
    return layers


def tar_members(data):
    with tarfile.open(fileobj=io.BytesIO(data)) as archive:
        return {
            info.name: (info, archive.extractfile(info).read() if info.isreg() else None)
            for info in archive
        }


class Member(tarfile.TarInfo):
    def __init__(self, info, layer):
        for field in tarfile.TarInfo.__slots__:
            setattr(self, field, getattr(info, field, None))
        self.layer = layer


def members(mayfly, record):
    """The stored tree as overlayfs shows it: {path: (TarInfo, content)}. Each TarInfo's `layer` is
    the index of the layer that has it."""
    tree = {}
    for index, layer in enumerate(layers_of(mayfly, record)):
        for path, (info, data) in tar_members(tool("sqfs2tar", layer)).items():
            is_opaque = info.pax_headers.pop("SCHILY.xattr.trusted.overlay.opaque", None)
            if path in tree and tree[path][0].isdir() and (is_opaque or not info.isdir()):
                tree = {name: kept for name, kept in tree.items()
                        if not name.startswith(path + "/")}
            if info.ischr() and (info.devmajor, info.devminor) == (0, 0):
                del tree[path]  # Overlayfs would list a whiteout that hides nothing.
            else:
                tree[path] = (Member(info, index), data)
    return dict(sorted(tree.items(), key=lambda item: item[0].split("/")))


def outline(mayfly, record):
    """The stored tree: a file as its text, a folder as "/", a symbolic link as "-> TARGET" and a
    file's second name as "= FIRST"."""
    marks = {tarfile.DIRTYPE: "/", tarfile.SYMTYPE: "-> ", tarfile.LNKTYPE: "= "}
    return {
        path: data.decode("latin-1") if info.isreg() else marks.get(info.type, "?") + info.linkname
        for path, (info, data) in members(mayfly, record).items()
    }


def with_own_mounts(mayfly, script, home, **options):
    """Runs a shell script, with mayfly as $0, in a mount namespace of its own."""
    unshare = ["unshare", "-m"] + (["--map-current-user", "--keep-caps"] if os.geteuid() else [])
    return subprocess.run([*unshare, "sh", "-c", script, mayfly.program], cwd=mayfly.cwd,
                          env={**os.environ, "MAYFLY_HOME": str(home)}, capture_output=True,
                          encoding="latin-1", **options)


class Unprivileged(Mayfly):
    """The command as an ordinary user, with `place` as that user's own folder. When the tests run
    as root, it runs as nobody from a copy that nobody can reach."""

    def __init__(self, place):
        super().__init__(place / "state", place)
        self.user = {}
        if os.geteuid() == 0:
            self.user = {"user": NOBODY, "group": NOBODY, "extra_groups": []}
            if os.path.exists("/dev/kvm"):
                self.user["extra_groups"] = [os.stat("/dev/kvm").st_gid or NOBODY]
            shutil.copytree(BUILD / "lib", place / "lib", copy_function=link_or_copy,
                            ignore=shutil.ignore_patterns("default.*"))
            self.program = link_or_copy(BUILD / "mayfly", place / "mayfly")
            self.give(place)

    def give(self, *paths):
        for path in paths if self.user else ():
            os.lchown(path, NOBODY, NOBODY)

    def __call__(self, *args, **options):
        # Root's libvirt daemon would refuse this user.
        if self.user and os.environ.get("MAYFLY_ENGINE") == "libvirt":
            options["env"] = {"MAYFLY_CONNECT": EMBEDDED, **options.get("env", {})}
        return super().__call__(*args, **self.user, **options)


@contextlib.contextmanager
def unprivileged():
    with tempfile.TemporaryDirectory() as place:
        yield Unprivileged(Path(place))


def link_or_copy(source, destination):
    try:
        os.link(source, destination)
    except OSError:
        shutil.copy(source, destination)
    return destination
