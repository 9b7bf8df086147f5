"""README.md and docs/ say what the product does: their commands are run, as they are written."""

import contextlib
import functools
import json
import os
import re
import signal
import subprocess
import sys

import manual
import oci
import pytest
from harness import BUILD, PATIENCE, ROOT
from manual import PAGES, blocks, prose
from oci import tool
from trees import write_files

pytestmark = pytest.mark.once

POLICY_KEYS = set(json.loads((ROOT / "vmm/policy/policy.schema.json").read_text())["properties"])
NOT_RUN = ("text", "json", "jsonc", "ini", "hcl", "xml", "nginx", "yaml", "toml")
MAKEFILES = [ROOT / "Makefile", *ROOT.glob("*/*.mk"), *ROOT.glob("*/*/*.mk")]
MAKE_INVOICE = ROOT / "tools/examples/invoice/make_invoice.py"


def furnish(folder):
    """What the pages take their reader to have: a checkout, and some files of their own."""
    write_files(folder, {
        "data.csv": "desk,640\n", "project/main.py": "old = 1\n", ".ssh/id_ed25519": "private\n",
        ".jq/DEBIAN/control":
            "Package: jq\nVersion: 1\nArchitecture: all\nMaintainer: A\nDescription: B\n",
        ".bin/docker": '#!/bin/sh\n[ "$*" = "save app:1" ] && cat "$HOME/.app.tar"\n',
    })
    for name in ("build", "images", "tools", "tests/clients/node_modules"):
        (folder / os.path.basename(name)).symlink_to(ROOT / name)
    (folder / ".bin/docker").chmod(0o755)
    (folder / "inbox").mkdir()
    tool(sys.executable, MAKE_INVOICE, folder / "invoice.pdf")
    os.link(folder / "invoice.pdf", folder / "inbox/a.pdf")
    (folder / ".jq/DEBIAN").chmod(0o755)
    tool("dpkg-deb", "--root-owner-group", "--build", folder / ".jq", folder / "jq.deb")
    layer = oci.tar(oci.file("app", "1"))
    (folder / ".app.tar").write_bytes(oci.tar(
        oci.file("layer.tar", layer), oci.file("config.json", json.dumps(oci.config_for([layer]))),
        oci.file("manifest.json", json.dumps(
            [{"Config": "config.json", "RepoTags": ["app:1"], "Layers": ["layer.tar"]}]))))


def follow(steps, tmp_path, patience=PATIENCE):
    """Takes the steps in one shell, where no other machine can be reached. Returns the faults."""
    home, record = tmp_path / "home", tmp_path / "record"
    record.mkdir()
    furnish(home)
    unshare = ["unshare", "-n"] + (["--map-current-user", "--keep-caps"] if os.geteuid() else [])
    command = [*unshare, sys.executable, ROOT / "tests/e2e/manual_hosts.py", record,
               "bash", "-c", manual.script(steps, record)]
    env = {"HOME": str(home), "PATH": f"{home}/.bin:{BUILD}:/usr/bin:/bin", "LANG": "C.UTF-8",
           # The pages' policies do not list libvirt.
           "MAYFLY_ENGINE": "qemu", "MAYFLY_CONNECT": os.environ["MAYFLY_CONNECT"]}
    with subprocess.Popen(command, cwd=home, env=env, stdin=subprocess.DEVNULL,
                          start_new_session=True) as shell:
        try:
            with contextlib.suppress(subprocess.TimeoutExpired):
                shell.wait(patience)
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(shell.pid, signal.SIGKILL)

    def report(number, what):
        step = steps[number]
        return f"{step.place}: {what}\n{step.command}\n{(record / str(number)).read_text()}"

    if shell.returncode:
        return [report(int((record / "last").read_text()), "this fails, or does not end")]
    return [report(number, "this prints something else") for number, step in enumerate(steps)
            if step.shown is not None
            and not manual.matches(step.shown, (record / str(number)).read_text())]


def pages_with(note):
    return [page for page in PAGES if any(b.is_code and b.note == note for b in blocks(page))]


@pytest.mark.parametrize("page", pages_with(""))
def test_commands_work(page, tmp_path):
    faults = follow(manual.steps(blocks(page)), tmp_path)
    assert not faults, "\n".join(faults)


@pytest.mark.long
@pytest.mark.parametrize("page", pages_with("long"))
def test_slow_commands_work(page, tmp_path):
    faults = follow(manual.steps(blocks(page), long=True), tmp_path, 10 * PATIENCE)
    assert not faults, "\n".join(faults)


@pytest.mark.no_vm
@pytest.mark.parametrize("text, fault", [
    ("```sh\nmayfly --help\nmayfly run --no-such-option | cat\ntrue\n```", "this fails"),
    ("```sh\nmayfly serve --policy absent.json &\n```", "this fails"),
    ("```console\n$ echo 'one\ntwo'\none ... three\n```", "prints something else"),
    ("```python\nprint(1)\n```\n<!-- output -->\n```text\n2\n```", "prints something else"),
], ids=["status", "server", "console", "output"])
def test_a_page_that_is_wrong_is_noticed(text, fault, tmp_path):
    [found] = follow(manual.steps(blocks("page", text)), tmp_path)
    assert fault in found


def exists(name):
    """Whether `name` is "make TARGET", a file, or FILE::TEST."""
    if name.startswith("make "):
        rules = "".join(path.read_text() for path in MAKEFILES)
        return re.search(f"(?m)^{re.escape(name.split()[1])}:", rules)
    file, _, test = name.partition("::")
    return (ROOT / file).is_file() and (not test or f"def {test}(" in (ROOT / file).read_text())


@pytest.mark.no_vm
@pytest.mark.parametrize("page", PAGES)
def test_every_block_is_accounted_for(page):
    assert not re.search(r"\n\n {4}\S.*|.*(```|~~~|<!--).*", prose(page))
    for block in blocks(page):
        assert block.is_code or block.language in NOT_RUN, block.place
        if block.note == "tested by":
            assert all(map(exists, block.detail.split(", "))), block.place
        elif block.note in ("not tested", "file"):
            assert block.detail, block.place
        else:
            assert block.note in ("", "long" if block.is_code else "output"), block.place


@pytest.mark.no_vm
@pytest.mark.parametrize("page", PAGES)
def test_json_parses_and_policies_load(page, mayfly):
    for block in blocks(page):
        if block.note == "file":
            write_files(mayfly.cwd, {block.detail: block.text})
        if block.language not in ("json", "jsonc"):
            continue
        text = "{" + block.text + "}" if block.text.startswith('"') else block.text
        if block.language == "jsonc":
            text = re.sub(r",(\s*[]}])", r"\1", re.sub(r"(?m)(^|\s)//.*", "", text))
        value = json.loads(text)
        if isinstance(value, dict) and set(value) & POLICY_KEYS - {"version"}:
            (mayfly.cwd / "shown.json").write_text(json.dumps({"version": 1, **value}))
            done = mayfly("policy", "check", "shown.json")
            assert done.returncode == 0, (block.place, done.stdout, done.stderr)


@functools.cache
def help_of(*command):
    done = subprocess.run([BUILD / "mayfly", *command, "--help"], capture_output=True, text=True)
    assert done.returncode == 0, (command, done.stderr)
    return done.stdout


def options_in(text):
    return set(re.findall(r"--[a-z][a-z-]*", text))


@pytest.mark.no_vm
@pytest.mark.parametrize("page", PAGES)
def test_options_exist(page):
    """Those of synopses, of blocks that are not run, and of commands within a sentence."""
    code = [block.text.replace("\\\n", "") for block in blocks(page)]
    code += re.findall(r"`([^`]+)`", prose(page).replace("\n", " "))
    for name, rest in re.findall(r"(?m)^(?:\$ )?mayfly ([a-z]+)(.*)", "\n".join(code)):
        own = re.split(r" -- | \| | #|&&", rest)[0]
        # Help is asked only of the command and its action, so nothing runs.
        action = re.findall(r"^ ([a-z]+)\b", own) if "Actions:" in help_of(name) else []
        known = options_in(help_of(name, *action)) | {"--help"}
        if name == "call" or action == ["build"]:
            known |= options_in(help_of("run"))
        assert options_in(own) <= known, (name, own)


@pytest.mark.no_vm
def test_every_option_of_run_is_described():
    assert options_in(help_of("run")) - options_in(prose("docs/cli.md")) <= {"--help"}


def anchors(page):
    titles = re.findall(r"(?m)^#+ (.*)", prose(page))
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


@pytest.mark.no_vm
@pytest.mark.parametrize("page", [*PAGES, "CHANGELOG.md"])
def test_links_lead_somewhere(page):
    for link in re.findall(r"\]\((?!https://)([^)\s]+)\)", prose(page)):
        file, _, anchor = link.partition("#")
        target = (ROOT / page).parent / file if file else ROOT / page
        assert target.exists() and (not anchor or anchor in anchors(target)), link


@pytest.mark.no_vm
def test_the_readme_lists_every_page():
    listed = re.findall(r"(?m)^\| \[.*?\]\((docs/[\w-]+\.md)\)", prose("README.md"))
    assert sorted(listed) == PAGES[1:]
