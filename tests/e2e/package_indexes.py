"""The files of package indexes, by path. Each index has one package, which says "installed"."""

import hashlib
import io
import json
import subprocess
import tarfile
import zipfile

from trees import write_files


def zipped(files):
    packed = io.BytesIO()
    with zipfile.ZipFile(packed, "w") as archive:
        for name, text in files.items():
            archive.writestr(name, text)
    return packed.getvalue()


def tarred(files):
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w:gz") as archive:
        for name, text in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(text)
            archive.addfile(member, io.BytesIO(text.encode()))
    return packed.getvalue()


def encoded(value):
    return json.dumps(value).encode()


def python_index():
    path = "/hello-1-py3-none-any.whl"
    return {"/simple/hello/": f'<a href="{path}">hello</a>'.encode(), path: zipped({
        "hello.py": "print('installed')",
        "hello-1.dist-info/METADATA": "Metadata-Version: 2.1\nName: hello\nVersion: 1\n",
        "hello-1.dist-info/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n",
        "hello-1.dist-info/RECORD": ""})}


def npm_index(url):
    manifest = {"name": "@scope/hello", "version": "1.0.0"}
    package = tarred({"package/package.json": json.dumps(manifest),
                      "package/index.js": "console.log('installed')"})
    manifest["dist"] = {"tarball": f"{url}/hello.tgz", "shasum": hashlib.sha1(package).hexdigest()}
    return {"/hello.tgz": package, "/@scope%2fhello": encoded({
        "name": manifest["name"], "dist-tags": {"latest": "1.0.0"},
        "versions": {"1.0.0": manifest}})}


def cargo_index(url):
    crate = tarred({"hello-1.0.0/Cargo.toml": '[package]\nname = "hello"\nversion = "1.0.0"\n',
                    "hello-1.0.0/src/lib.rs": 'pub const TEXT: &str = "installed";'})
    return {"/config.json": encoded({"dl": f"{url}/crates", "auth-required": True}),
            "/he/ll/hello": encoded({"name": "hello", "vers": "1.0.0", "deps": [], "features": {},
                                     "cksum": hashlib.sha256(crate).hexdigest(), "yanked": False}),
            "/crates/hello/1.0.0/download": crate}


def go_index():
    name = "example.test/hello"
    module = f"module {name}\n"
    return {f"/{name}/@v/list": b"v1.0.0\n",
            f"/{name}/@v/v1.0.0.info": encoded({"Version": "v1.0.0"}),
            f"/{name}/@v/v1.0.0.mod": module.encode(),
            f"/{name}/@v/v1.0.0.zip": zipped({
                f"{name}@v1.0.0/go.mod": module,
                f"{name}@v1.0.0/main.go": 'package main\nfunc main() { println("installed") }'})}


def maven_index():
    """A parent POM, which is all that Maven can use without its plug-ins from Maven Central."""
    path = "/test/hello/1/hello-1.pom"
    pom = b"""<project><modelVersion>4.0.0</modelVersion><groupId>test</groupId>
        <artifactId>hello</artifactId><version>1</version><packaging>pom</packaging>
        <properties><text>installed</text></properties></project>"""
    return {path: pom, f"{path}.sha1": hashlib.sha1(pom).hexdigest().encode()}


def apt_index(folder):
    control = "Package: hello\nVersion: 1\nArchitecture: all\nMaintainer: A\nDescription: Hello\n"
    write_files(folder / "hello", {"DEBIAN/control": control, "opt/hello": "installed\n"})
    subprocess.run(["dpkg-deb", "--root-owner-group", "--build", folder / "hello"], check=True)
    package = (folder / "hello.deb").read_bytes()
    listing = (f"{control}Filename: hello.deb\nSize: {len(package)}\n"
               f"SHA256: {hashlib.sha256(package).hexdigest()}\n")
    return {"/./Packages": listing.encode(), "/hello.deb": package}
