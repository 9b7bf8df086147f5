"""Runs cells through the server, in sandboxes that are jailed processes on the host's Python."""

import contextlib
import functools
import json
import os
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path

from e2b_api import Box, plant
from harness import BUILD, ROOT, VMLESS, Mayfly
from server import Server

PACKAGES = "usr/lib/python3/dist-packages"


@dataclass
class Execution:
    events: list

    def of(self, kind):
        return [each for each in self.events if each["type"] == kind]

    @property
    def stdout(self):
        return "".join(each["text"] for each in self.of("stdout"))

    @property
    def stderr(self):
        return "".join(each["text"] for each in self.of("stderr"))

    @property
    def results(self):
        return self.of("result")

    @property
    def error(self):
        return next(iter(self.of("error")), None)

    @property
    def text(self):
        """That of the main result of a cell that must have succeeded."""
        assert not self.error, self.error
        return next((each["text"] for each in self.results if each["is_main_result"]), None)


class Notebook:
    """A sandbox's default context for a language, or the one that `context_id` names."""

    def __init__(self, box, **target):
        self.box = box
        self.target = target

    def __call__(self, code, **env):
        reply = self.box.request("POST", "/execute", {"code": code, "env_vars": env, **self.target})
        assert reply.status == 200, reply.body
        assert reply.events[-1] == {"type": "end_of_execution"}
        return Execution(reply.events)

    def interrupt(self, code):
        """Leaves the cell once it has printed, as a client does at its timeout."""
        connection = self.box.server.send("POST", "/execute", {"code": code, **self.target},
                                          self.box.headers, None)
        with contextlib.closing(connection), connection.getresponse() as response:
            assert any(json.loads(line)["type"] == "stdout" for line in response)


def new_context(box, **order):
    reply = box.request("POST", "/contexts", order)
    assert reply.status == 200, reply.body
    return Notebook(box, context_id=reply.json["id"])


@functools.cache
def newest_packages():
    found = subprocess.check_output([ROOT / "tests/clients/services", "notebook"], text=True)
    return Path(found.strip(), "lib")


def link_tree(source, target):
    same_disk = source.stat().st_dev == target.parent.stat().st_dev
    shutil.copytree(source, target, symlinks=True,
                    copy_function=os.link if same_disk else shutil.copy2)


class Sandboxes:
    """Opens sandboxes whose Python has only the packages that are asked for."""

    def __init__(self, server):
        self.server = server
        self.shared = server.mayfly.home / "shared"
        subprocess.run(["/usr/bin/python3", "-m", "venv", "--without-pip", self.shared / "python"],
                       check=True)

    @functools.cached_property
    def plain(self):
        return {}

    @functools.cached_property
    def debian(self):
        """The packages of the default image."""
        subprocess.run(["sh", "-c", f'sqfs2tar "$0" | tar -x {PACKAGES}',
                        BUILD / "lib/mayfly/default.sqfs"], cwd=self.shared, check=True)
        return {"PYTHONPATH": f"/shared/{PACKAGES}"}

    @functools.cached_property
    def newest(self):
        link_tree(newest_packages(), self.shared / "newest")
        return {"PYTHONPATH": "/shared/newest", "MPLCONFIGDIR": "/shared/matplotlib",
                "MPLBACKEND": "Agg"}

    @functools.cached_property
    def node(self):
        prefix = (ROOT / "tests/clients/node").resolve().parents[1]
        if not prefix.is_relative_to("/usr"):
            link_tree(prefix, self.shared / "node")
            prefix = "/shared/node"
        return {"PATH": f"{prefix}/bin:/usr/bin"}

    def open(self, software, **env):
        variables = {"PATH": "/shared/python/bin:/usr/bin", **getattr(self, software), **env}
        return Box(self.server, envVars=variables)


@contextlib.contextmanager
def sandboxes_without_vms(folders):
    mayfly = Mayfly(folders.mktemp("state") / "mayfly", folders.mktemp("cells"), VMLESS)
    mayfly.home.mkdir(0o700)
    (mayfly.home / "shared").mkdir()
    (mayfly.home / "shared").chmod(0o777)
    with Server(mayfly, {"sessions": {"max": 8}}, "--pool", 0, "--on-stop", "kill") as server:
        yield Sandboxes(server)


@contextlib.contextmanager
def sandbox_of_recipe(folders, recipe, **env):
    """A VM, whose image is built from a recipe's folder."""
    mayfly = Mayfly(folders.mktemp("state") / "mayfly", folders.mktemp("cells"))
    subprocess.run([ROOT / "images/recipe", "build", recipe, mayfly.cwd], check=True)
    plant(mayfly, recipe.name, mayfly.cwd / recipe.name)
    with Server(mayfly, {"images": [recipe.name], "sessions": {}}, "--pool", 0) as server:
        with Box(server, templateID=recipe.name, envVars=env) as box:
            yield box
