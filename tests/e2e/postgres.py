"""Debian's PostgreSQL on loopback. It takes only TLS, and the user `bot` with a password."""

import contextlib
import signal
import subprocess
from types import SimpleNamespace

from harness import ROOT, wait_until
from ports import free_ports


@contextlib.contextmanager
def postgres(folder, pem, password):
    """`pem` holds its certificate and key."""
    root = subprocess.check_output([ROOT / "tests/unpack", "postgresql-15", "libpq5"],
                                   text=True).strip()
    programs, data, log = f"{root}/usr/lib/postgresql/15/bin", folder / "data", folder / "log"
    # It refuses to run as root, so it gets another id in a user namespace.
    start = ["unshare", "--map-user=65534", "--map-group=65534", "sh", "-c",
             f'LD_LIBRARY_PATH=$(echo {root}/usr/lib/*-linux-gnu) exec "$@"', "sh"]
    [port] = free_ports(1)
    (folder / "password").write_text(password)
    subprocess.run([*start, f"{programs}/initdb", "--no-sync", "--no-locale", "--username=bot",
                    "--auth=scram-sha-256", f"--pwfile={folder}/password", data], check=True)
    (data / "pg_hba.conf").write_text("hostssl all bot 127.0.0.1/32 scram-sha-256\n")
    pem.chmod(0o600)
    settings = {"port": port, "listen_addresses": "127.0.0.1", "unix_socket_directories": "",
                "ssl": "on", "ssl_cert_file": pem, "ssl_key_file": pem, "jit": "off"}
    command = [*start, f"{programs}/postgres", "-D", data,
               *(f"--{name}={value}" for name, value in settings.items())]

    def is_ready():
        assert process.poll() is None, log.read_text()
        return "ready to accept connections" in log.read_text()

    with open(log, "w") as output, subprocess.Popen(command, stderr=output) as process:
        try:
            wait_until(is_ready)
            yield SimpleNamespace(port=port)
        finally:
            process.send_signal(signal.SIGINT)
