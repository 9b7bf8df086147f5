"""Cells in a VM that has Debian's R kernel, Node and TypeScript."""

import pytest
from cells import Notebook, sandbox_of_recipe
from harness import ROOT

pytestmark = [pytest.mark.long, pytest.mark.once]


@pytest.fixture(scope="module")
def box(tmp_path_factory):
    with sandbox_of_recipe(tmp_path_factory, ROOT / "tests/e2e/kernels", GIVEN="first") as opened:
        yield opened


def test_r(box):
    def value(code, **env):
        done = r(code, **env)
        assert not done.error, done.error
        return done.results[0]["text"]

    r = Notebook(box, language="R")
    assert r("n <- 6; cat('é\\n')").stdout == "é\n"
    assert value("Sys.getenv('GIVEN')", GIVEN='a "b"') == r'[1] "a \"b\""'
    r.interrupt("cat(1); flush.console(); Sys.sleep(999)")
    assert value("paste(n * 7, getwd(), Sys.getenv('GIVEN'))") == '[1] "42 /home/user first"'
    assert "no" in r("stop('no')").error["value"]
    assert any(each.get("png", "").startswith("iVBOR") for each in r("plot(1:3)").results)


def test_node(box):
    js = Notebook(box, language="js")
    js("import { type } from 'node:os'; const n = await 6")
    js.interrupt("console.log(1); while (true);")
    assert js("const n = 7; type() + n + (await import('path')).sep").text == "Linux7/"
    ts = Notebook(box, language="ts")
    assert ts("import { type Stats, statSync } from 'fs'; enum E { A = 2 }").text is None
    assert ts("const s: Stats = await statSync('/'); s.isDirectory() && E.A").text == "2"
    assert ts("let a: = 1").error["name"] == "SyntaxError"


def test_pip_installs_a_package_for_the_next_line(box):
    python = Notebook(box)
    python("import zipfile\nwith zipfile.ZipFile('own-1-py3-none-any.whl', 'w') as wheel:\n"
           "    wheel.writestr('own.py', 'n = 3')\n"
           "    wheel.writestr('own-1.dist-info/METADATA', 'Name: own\\nVersion: 1')\n"
           "    wheel.writestr('own-1.dist-info/WHEEL', 'Wheel-Version: 1.0')\n"
           "    wheel.writestr('own-1.dist-info/RECORD', '')")
    assert python("%pip install --no-index own-1-py3-none-any.whl\nimport own; own.n").text == "3"
