"""Runs Python programs that use E2B's SDKs, which come from PyPI, against a server."""

import subprocess

from harness import ROOT

CLIENTS = ROOT / "tests/clients"
PYTHON = ["/usr/bin/python3", "-S"]


def environment(server, *pins):
    """`pins` name files of tests/clients."""
    packages = subprocess.run([CLIENTS / "pinned", *(CLIENTS / f"{name}.txt" for name in pins)],
                              check=True, stdout=subprocess.PIPE, text=True).stdout.strip()
    return {"E2B_API_URL": server.url, "E2B_SANDBOX_URL": server.url, "E2B_API_KEY": server.key,
            "E2B_VOLUME_API_URL": server.url, "E2B_DOMAIN": "e2b.invalid", "PYTHONPATH": packages,
            "PYTHONDONTWRITEBYTECODE": "1", "HOME": str(server.mayfly.cwd)}
