"""Vite in a guest, with its default settings, and its page in Chromium on the host."""

import subprocess
import time

import pytest
from browser import Browser
from harness import ROOT, wait_until
from native_api import Sandbox
from ports import free_ports
from server import Server
from test_workloads import image  # noqa: F401
from trees import write_files

pytestmark = [pytest.mark.long, pytest.mark.once]

VITE_PORT = 5173
PROJECT = {
    "index.html": '<!doctype html><body><script type="module" src="/main.js"></script>',
    "main.js": "import text from './text.js'\n"
               "document.body.textContent = text\n"
               "import.meta.hot.accept('./text.js',"
               "  (m) => { document.body.textContent = m.default })",
    "text.js": "export default 'before'",
}


@pytest.fixture(scope="module")
def vite(image):  # noqa: F811
    return subprocess.check_output([ROOT / "tests/clients/vite/install"], text=True).strip()


def start_vite(mayfly, sandbox, vite):
    write_files(mayfly.cwd / "app", PROJECT)
    for words in [("cp", "app", f"{sandbox}:/app"),
                  ("cp", f"{vite}/node_modules", f"{sandbox}:/app/node_modules"),
                  ("exec", "-d", "-w", "/app", sandbox, "--", "node_modules/.bin/vite")]:
        done = mayfly(*words)
        assert done.returncode == 0, done.stderr
    wait_until(lambda: "Local:" in mayfly("logs", sandbox).stdout or time.sleep(1))


def await_text(browser, text):
    wait_until(lambda: text in (browser.evaluate("document.body.innerText") or "")
               or time.sleep(0.5))


def assert_hot_reload(mayfly, sandbox, browser):
    """The mark would not survive a reload of the page."""
    await_text(browser, "before")
    browser.evaluate("window.mark = 1")
    edit = mayfly("exec", sandbox, "--", "sed", "-i", "s/before/after/", "/app/text.js")
    assert edit.returncode == 0, edit.stderr
    await_text(browser, "after")
    assert browser.evaluate("window.mark") == 1


def test_through_a_published_port(mayfly, vite, tmp_path):
    [port] = free_ports(1)
    sandbox = mayfly("create", "--image", "workloads", "--memory", "1G", "-p",
                     f"{port}:{VITE_PORT}").stdout.strip()
    try:
        start_vite(mayfly, sandbox, vite)
        with Browser(tmp_path / "profile") as browser:
            browser.visit(f"http://127.0.0.1:{port}/")
            assert_hot_reload(mayfly, sandbox, browser)
    finally:
        mayfly("kill", sandbox)


def test_through_the_server(mayfly, vite, tmp_path):
    policy = {"images": ["workloads"], "limits": {"memory": "1G"}, "inputs": [str(tmp_path), vite],
              "sessions": {"ports": {"allow": [VITE_PORT]}}}
    with Server(mayfly, policy, "--pool", 0) as server, Browser(tmp_path / "profile") as browser:
        sandbox = Sandbox(server, image="workloads", memory="1G")
        start_vite(mayfly, sandbox.id, vite)
        port = server.get(f"{sandbox.path}/ports/{VITE_PORT}").json
        browser.visit(port["url"])
        await_text(browser, "needs the sandbox's token")
        browser.visit(port["link"])
        assert_hot_reload(mayfly, sandbox.id, browser)
        assert browser.evaluate("[location.href, document.cookie, document.referrer]") == [
            port["url"], "", ""]

        # Another sandbox's page is on the same site, so the browser sends it the cookie.
        load = (f"new Promise((resolve) => {{ const script = document.createElement('script');"
                f"script.src = '{port['url']}text.js'; script.onload = () => resolve('loaded');"
                "script.onerror = () => resolve('refused'); document.head.append(script) })")
        assert browser.evaluate(load) == "loaded"
        browser.visit(port["url"].replace(sandbox.id, "0" * 32))
        await_text(browser, "was not found")
        assert browser.evaluate(load) == "refused"
