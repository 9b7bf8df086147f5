"""Headless Chromium, driven over its debugging pipe. It can resolve only names of loopback."""

import json
import os
import shutil
import socket
import subprocess

from harness import PATIENCE


class Browser:
    """One tab, for `with`."""

    def __init__(self, profile):
        flags = ["--headless", "--remote-debugging-pipe", f"--user-data-dir={profile}",
                 "--disable-gpu", "--disable-quic", "--no-first-run", "--no-proxy-server",
                 "--disable-background-networking", "--disable-component-update", "--disable-sync",
                 "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE *.localhost, EXCLUDE 127.0.0.1",
                 *["--no-sandbox"] * (os.geteuid() == 0)]
        assert shutil.which("chromium"), "Chromium is missing: run `tools/setup browser`"
        self.socket, theirs = socket.socketpair()
        self.socket.settimeout(PATIENCE)
        with theirs:
            self.process = subprocess.Popen(
                ["sh", "-c", 'exec chromium "$@" 3<&0 4<&0 </dev/null', "sh", *flags], stdin=theirs,
                stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        self.unread, self.number, self.session = b"", 0, {}
        target = self.call("Target.createTarget", url="about:blank")["result"]
        self.session = self.call("Target.attachToTarget", **target, flatten=True)["result"]

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        """Chromium exits when its pipe closes."""
        self.socket.close()
        self.process.wait(PATIENCE)

    def call(self, method, **params):
        self.number += 1
        request = {"id": self.number, "method": method, "params": params, **self.session}
        self.socket.sendall(json.dumps(request).encode() + b"\0")
        while True:
            while b"\0" not in self.unread:
                piece = self.socket.recv(1 << 16)
                assert piece, "Chromium has exited"
                self.unread += piece
            text, _, self.unread = self.unread.partition(b"\0")
            if (message := json.loads(text)).get("id") == self.number:
                return message

    def visit(self, url):
        self.call("Page.navigate", url=url)

    def evaluate(self, script):
        """The script's value. It is None if the script throws, or the page changes meanwhile."""
        answer = self.call("Runtime.evaluate", expression=script, awaitPromise=True,
                           returnByValue=True)
        return answer.get("result", {}).get("result", {}).get("value")
