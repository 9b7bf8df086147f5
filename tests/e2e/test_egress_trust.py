"""The sandbox's CA is in the guest's trust stores while it lasts, and in nothing that it leaves."""

import base64
import hashlib
import json
import sqlite3
import ssl
import struct
from pathlib import Path

import oci
import pytest
from cryptography import x509
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, pkcs12
from egress_guest import Guest, governed
from harness import Mayfly, wait_until
from upstreams import Authority

pytestmark = pytest.mark.once

FEDORA = "/etc/pki/ca-trust"
BUNDLES = ["/etc/ssl/cert.pem", f"{FEDORA}/extracted/pem/tls-ca-bundle.pem",
           "/usr/local/lib/python3.9/site-packages/certifi/cacert.pem"]
JKS = ["/etc/ssl/certs/java/cacerts", f"{FEDORA}/extracted/java/cacerts",
       "/usr/lib/jvm/java-8/jre/lib/security/cacerts"]
PKCS12 = "/opt/java/openjdk/lib/security/cacerts"


def sum_jks(body):
    return hashlib.sha1("changeit".encode("utf-16-be") + b"Mighty Aphrodite" + body).digest()


def stores(folder):
    """Paths and contents, as other images have them. Each store has one root."""
    pem = Authority(folder / "root.pem").path.read_bytes()
    root = x509.load_pem_x509_certificate(pem)
    der = root.public_bytes(Encoding.DER)
    jks = struct.pack(">4IH1sQH5sI", 0xfeedfeed, 2, 1, 2, 1, b"a", 0, 5, b"X.509", len(der)) + der
    # With no password, Java's have no MAC after the second element.
    whole = pkcs12.serialize_key_and_certificates(None, None, None, [root], NoEncryption())
    body = whole[4:11 + int.from_bytes(whole[9:11], "big")]
    return {**dict.fromkeys(BUNDLES, pem), **dict.fromkeys(JKS, jks + sum_jks(jks)),
            PKCS12: b"\x30\x82" + len(body).to_bytes(2, "big") + body,
            f"{FEDORA}/source/anchors/README": b"", "/usr/lib64/libnss3.so": b"",
            "/etc/chromium/master_preferences": b""}


def secret_policy(mayfly, **policy):
    return governed(mayfly, {"TOKEN": "the-secret"}, secrets={"s": {"from_env": "TOKEN"}},
                    egress=[{"host": "api.test", "secret": "s"}], **policy)


@pytest.fixture(scope="module")
def guest(shared_home, tmp_path_factory):
    """Its stores appear while it runs, as when a package is installed."""
    folder = tmp_path_factory.mktemp("trust")
    with Guest(secret_policy(Mayfly(shared_home, folder))) as made:
        def read(path):
            text = made.eval(f"open({path!r}, 'rb').read().hex()")
            return b"" if text.startswith("[") else bytes.fromhex(text)

        for path, content in stores(folder).items():
            made.eval(f"os.makedirs({str(Path(path).parent)!r}, exist_ok=True)")
            made.eval(f"__import__('pathlib').Path({path!r}).write_bytes({content!r})")
        made.file = read
        made.pem = read("/dev/.mayfly/ca-certificates.crt")
        made.ca = ssl.PEM_cert_to_DER_cert(made.pem.decode())
        made.holding = lambda path, part: wait_until(lambda: part in (data := read(path)) and data)
        yield made


def test_bundles_and_policies(guest):
    anchor = f"{FEDORA}/source/anchors/mayfly.pem"
    for path in "/etc/ssl/certs/ca-certificates.crt", anchor, *BUNDLES:
        assert guest.holding(path, guest.pem).count(guest.pem) == 1
    policy = json.loads(guest.holding("/etc/chromium/policies/managed/mayfly.json", b"]}"))
    assert policy["CACertificates"] == [base64.b64encode(guest.ca).decode()]


def test_openssl_finds_it_by_its_hash(guest):
    assert guest.sh("openssl verify -no-CAfile -no-CAstore $SSL_CERT_FILE").endswith(": OK\n")


def test_a_bundle_that_is_replaced_gets_it_again(guest):
    path = "/etc/ssl/certs/ca-certificates.crt"
    assert guest.sh(f"echo new >{path}.new && mv {path}.new {path}") == ""
    assert guest.holding(path, guest.pem).startswith(b"new\n")


def test_java(guest):
    for path in JKS:
        store = guest.holding(path, guest.ca)
        assert store[8:12] == b"\0\0\0\2" and store[-20:] == sum_jks(store[:-20])
    loaded = pkcs12.load_pkcs12(guest.holding(PKCS12, guest.ca), None).additional_certs
    assert len(loaded) == 2 and b"mayfly task 0" in [each.friendly_name for each in loaded]


def test_nss_for_every_user(guest, tmp_path):
    for home in "/root", "/home/user":
        guest.holding(f"{home}/.pki/nssdb/pkcs11.txt", b"configdir='sql:/dev/.mayfly/nssdb'")
    assert guest.sh("cd /home/user; stat -c %U .pki .pki/nssdb/*") == "user\nuser\n"
    (tmp_path / "cert9.db").write_bytes(guest.file("/dev/.mayfly/nssdb/cert9.db"))
    database = sqlite3.connect(tmp_path / "cert9.db")
    assert database.execute("PRAGMA integrity_check").fetchall() == [("ok",)]
    assert database.execute("SELECT a11, ace536358, ace5363b4 FROM nssPublic").fetchall() == [
        (guest.ca, None, None), (None, b"\xceSCR", hashlib.sha1(guest.ca).digest())]


def test_a_patch_has_none_of_it(fresh_mayfly, tmp_path):
    """One list of modules is copied in, and the agent creates the other."""
    listed = "pki/nssdb/pkcs11.txt"
    files = {"etc/passwd": b"root:x:0:0::/home/a:/bin/sh\nalso:x:0:0::/home/b:/bin/sh\n",
             "home/a/.profile": b"", "home/b/.profile": b""}
    oci.stored(fresh_mayfly, "import", "base", "-", input=oci.tar(
        *oci.busybox("grep", "mkdir", "sleep"), *(oci.file(*each) for each in files.items())))
    (tmp_path / f"home/a/.{listed}").parent.mkdir(parents=True)
    (tmp_path / f"home/a/.{listed}").write_text("name=own\n")
    for name in "ab":
        (tmp_path / "home" / name).mkdir(exist_ok=True)
        (tmp_path / "home" / name / ".profile").touch()
    options = "--image", "base", "--secret", "TOKEN@api.test", "--in", "home:/home"
    env = {"TOKEN": "the-secret"}
    edited = f"grep -q mayfly /home/a/.{listed} && grep -q mayfly /home/b/.{listed}"
    script = f"""mkdir -p /usr/lib; : >/usr/lib/libnss3.so
        until {edited}; do sleep 0.1; done; echo name=mine >>/home/a/.{listed}"""
    assert fresh_mayfly("create", "--name", "box", *options, env=env).returncode == 0
    try:
        assert fresh_mayfly("exec", "box", "--", "sh", "-c", script).returncode == 0
        patch = fresh_mayfly("diff", "box").stdout
        assert patch.count("diff --git") == 1
        assert patch.endswith("@@ -1 +1,2 @@\n name=own\n+name=mine\n")
        assert fresh_mayfly("exec", "box", "--", "sh", "-c", edited).returncode == 0
    finally:
        fresh_mayfly("kill", "box")
    done = fresh_mayfly("run", *options, "--patch", "patch", "--", "sh", "-c", script, env=env)
    assert (done.returncode, (tmp_path / "patch").read_text()) == (0, patch)


def test_a_built_image_has_none_of_it(fresh_mayfly, tmp_path):
    files = {path[1:]: content for path, content in stores(tmp_path).items()}
    files["etc/passwd"] = b"root:x:0:0::/root:/bin/sh\n"
    files["root/.profile"] = b""
    base = oci.stored(fresh_mayfly, "import", "base", "-", input=oci.tar(
        *oci.busybox("cp", "grep"), *(oci.file(*each) for each in files.items())))
    script = f"""set -e; grep -q mayfly /root/.pki/nssdb/pkcs11.txt; grep -q mayfly {JKS[0]}
        cp {JKS[0]} /copy.jks; cp {BUNDLES[0]} /copy.pem; cp {BUNDLES[0]} /roots.bak
        cp $SSL_CERT_FILE /own"""
    done = fresh_mayfly("image", "build", "built", "--from", "base", "--secret", "TOKEN@api.test",
                        "--json", "--", "sh", "-c", script, env={"TOKEN": "the-secret"})
    assert done.returncode == 0, done.stdout
    before, after = ({path: data for path, (_, data) in oci.members(fresh_mayfly, image).items()}
                     for image in (base, json.loads(done.stdout)["built"]))
    after.pop("task", None)
    assert b"CERTIFICATE" not in after.pop("own")
    assert after == {**before, "copy.jks": files[JKS[0][1:]],
                     **dict.fromkeys(["copy.pem", "roots.bak"], files[BUNDLES[0][1:]])}

    done = fresh_mayfly("image", "build", "built", "--from", "base", "--secret", "TOKEN@api.test",
                        "--", "sh", "-c", "grep -v BEGIN $SSL_CERT_FILE >/bare",
                        env={"TOKEN": "the-secret"})
    assert done.returncode == 125 and "/bare holds the sandbox's temporary CA" in done.stderr
