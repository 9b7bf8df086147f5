"""Python cells: with the default image's IPython, with the newest one, and with none."""

import json
import os
import re
import subprocess
from pathlib import Path

import pytest
from cells import Notebook, new_context, newest_packages, sandboxes_without_vms
from harness import PATIENCE

pytestmark = pytest.mark.no_vm
NEWEST = pytest.param("newest", marks=pytest.mark.long)

# They run in order, and must give what a real ipykernel gives.
CELLS = [
    "x = 6 * 7", "x", "_ + 1", "Out[2], In[1]", "x;", "x  # a comment;", "", "None", "# nothing",
    "\n    import math\n    if x:\n        y = math.floor(2.5)\n    y\n    ",
    "\tz = 1\n\tz", ">>> 1 + 2", "a = 1\r\nb = '''x\r\ny'''\r\nlen(b)",
    "{'key': list(range(40)), 'other': {3, 1, 2}}", "int, 1e-7, b'\\xff'",
    "import sys; print('é😀', end=''); print('bad', file=sys.stderr)",
    "!echo one; echo two >&2", "!echo {x} $x", "for n in 1, 2:\n    !echo {n}",
    "!exit 3\n_exit_code",
    "files = !printf 'a\\nb\\n'\nfiles, len(files.s)", "!!echo listed",
    "%%bash\nfor n in 1 2; do echo $n; done\necho err >&2", "%%bash\nexit 4",
    "%%sh -s $x\necho $1", "%%bash --out kept\necho text", "len(kept)",
    "%%writefile made.py\nvalue = 5", "import made; made.value", "%run made.py\nvalue",
    "%load_ext autoreload\n%autoreload 2", "%env COLOUR=blue", "!echo $COLOUR",
    "%%capture got\nprint('hidden'); display(1)", "got.stdout, len(got.outputs)",
    "%%html\n<b>x</b>", "%%markdown\n# x", "%%latex\n$x$", "%%javascript\nalert(1)",
    "%who_ls int", "%xdel z", "z", "%precision 2", "1 / 3", "_ = %precision",
    "from IPython.display import *\n"
    "display(HTML('<i>a</i>'), Markdown('*b*'), Math('c'), JSON({'d': 1}))",
    "SVG('<svg xmlns=\"http://www.w3.org/2000/svg\"/>')", "Image(b'\\x89PNG\\r\\n', format='png')",
    "display({'text/latex': 'x', 'application/x-own+json': {'a': 1}}, raw=True)",
    "class Both:\n    def _repr_mimebundle_(self, **_): return {'text/html': 'h'}\n"
    "    def __repr__(self): return 'Both'\nBoth()",
    "class Own:\n    def _ipython_display_(self): display(7)\nOwn()",
    "class Bad:\n    def __repr__(self): raise KeyError('no')\nBad()",
    "bar = display(0, display_id=True); display(10)\nfor n in 1, 2: bar.update(n)",
    "for n in range(3):\n    clear_output(wait=True)\n    display(n)",
    "display(1); clear_output(); display(2); clear_output(wait=True)",
    "import asyncio\nasync def double(n):\n    await asyncio.sleep(0)\n    return 2 * n\n"
    "await asyncio.gather(double(1), double(2))",
    "task = asyncio.create_task(double(4))", "await task",
    "async with asyncio.Lock():\n    print('locked')",
    "import threading\nt = threading.Thread(target=print, args=['thread']); t.start(); t.join()",
    "def square(n): return n * n",
    "import inspect, pickle\ninspect.getsource(square), pickle.loads(pickle.dumps(square))(2)",
    "__name__, __IPYTHON__, hasattr(get_ipython(), 'kernel')",
    "print('before'); 1 / 0; print('after')", "1 +", "if x:\nx", "raise ValueError('é\\n2')",
    "input('name? ')", "import getpass; getpass.getpass()", "raise KeyboardInterrupt",
    "from __future__ import annotations", "def f(a: Missing): pass\nf.__annotations__",
    "get_ipython().ast_node_interactivity = 'all'", "1\n2", "%reset -f", "x",
]
MEMBERS = {"text/plain": "text", "text/html": "html", "text/markdown": "markdown",
           "text/latex": "latex", "image/png": "png", "image/svg+xml": "svg",
           "application/json": "json", "application/javascript": "javascript"}


@pytest.fixture(scope="module")
def sandboxes(tmp_path_factory):
    with sandboxes_without_vms(tmp_path_factory) as opened:
        yield opened


@pytest.fixture(scope="module", params=["debian", NEWEST, "plain"])
def cell(sandboxes, request):
    with sandboxes.open(request.param, GIVEN="at creation") as box:
        yield Notebook(box)


@pytest.fixture(scope="module", params=["debian", NEWEST])
def ipython(sandboxes, request):
    with sandboxes.open(request.param) as box:
        yield Notebook(box)


def shown_by_jupyter(messages):
    """What a notebook has under the cell when it ends."""
    streams, results, error, must_clear = {"stdout": "", "stderr": ""}, {}, None, False
    for kind, content in messages:
        if kind == "stream":
            streams[content["name"]] += content["text"].replace("\r\n", "\n")
        elif kind == "error":
            error = content["ename"]
        elif kind == "clear_output":
            must_clear = content["wait"]
            results = results if must_clear else {}
        elif "data" in content:
            results, must_clear = {} if must_clear else results, False
            result = {MEMBERS[name]: value.strip() if name == "image/png" else value
                      for name, value in content["data"].items() if name in MEMBERS}
            if extra := {name: content["data"][name] for name in content["data"].keys() - MEMBERS}:
                result["extra"] = extra
            key = content.get("transient", {}).get("display_id", object())
            results[key] = {**result, "is_main_result": kind == "execute_result"}
    return streams["stdout"], streams["stderr"], [*results.values()], error


def shown_by_mayfly(execution, expected):
    """Without what mayfly adds: `json` for a list or dict, and a string's text has no quotes."""
    results = [{name: value for name, value in each.items() if name != "type"}
               for each in execution.results]
    for ours, theirs in zip(results, expected):
        if "json" not in theirs:
            ours.pop("json", None)
        if theirs.get("text") == repr(ours.get("text")):
            ours["text"] = theirs["text"]
    return execution.stdout, execution.stderr, results, execution.error and execution.error["name"]


@pytest.mark.long
@pytest.mark.parametrize("software", ["debian", "newest"])
def test_cells_give_what_a_real_ipykernel_gives(sandboxes, software, tmp_path):
    reference = subprocess.run(
        ["/usr/bin/python3", Path(__file__).with_name("jupyter_reference.py")], cwd=tmp_path,
        env={"PATH": os.defpath, "HOME": tmp_path, "PYTHONPATH": newest_packages()}, check=True,
        input=json.dumps(CELLS), text=True, stdout=subprocess.PIPE, timeout=PATIENCE)
    with sandboxes.open(software) as box:
        differences = {}
        for code, messages in zip(CELLS, json.loads(reference.stdout), strict=True):
            theirs = shown_by_jupyter(messages)
            if (ours := shown_by_mayfly(Notebook(box)(code), theirs[2])) != theirs:
                differences[code] = ours, theirs
    assert not differences, "\n".join(map(repr, differences.items()))


def test_magics_and_help(ipython):
    assert ipython("\ufeff  found = !echo a\r\n  found").text == "['a']"
    assert ipython("%%bash\r\necho $((6 * 7))\r\n").stdout == "42\n"
    timed = ipython("%time 6 * 7")
    assert timed.text == "42" and "Wall time" in timed.stdout
    assert "per loop" in ipython("%timeit -n1 -r1 pass").stdout
    [page] = ipython("def f(a):\n    'Its help.'\nf?").results
    assert re.search(r"Signature: f\(a\)\nDocstring: Its help", page["text"])
    assert ipython("%nothing").error["name"] == "UsageError"
    assert ipython("%matplotlib inline\n!read answer\n_exit_code").text == "1"


def test_a_traceback_shows_the_cells_lines_and_nothing_of_ours(cell):
    cell("def ask():\n    return input()")
    error = cell("a = 1\nask()").error
    assert "return input()" in error["traceback"]
    assert "mayfly" not in error["traceback"] and "\x1b" not in error["traceback"]
    assert cell("try: ask()\nexcept EOFError: print('nobody')").stdout == "nobody\n"
    assert cell("import io, sys; sys.stdin = io.StringIO('typed')\n"
                "answer = input(); sys.stdin = sys.__stdin__; answer").text == "typed"


def test_only_the_last_state_of_a_display_is_sent(ipython):
    def texts(code):
        return [each["text"] for each in ipython(code).results]

    assert texts("bar = display(0, display_id=True); display('after'); bar.update(1)") == [
        "1", "after"]
    assert texts("bar.update(2); bar.update(3)") == ["3"]
    assert texts("from IPython.display import clear_output\n"
                 "for n in range(3): clear_output(wait=True); display(n)") == ["2"]


def test_state_variables_and_the_working_directory(cell):
    assert cell("\n    import os\n    kept = 1\n    os.environ['GIVEN']").text == "at creation"
    assert cell("os.environ['GIVEN']", GIVEN="once").text == "once"
    assert cell("exit(2); kept = 2").error["name"] == "SystemExit"
    assert cell("os.environ['GIVEN'], kept").text == "('at creation', 1)"
    assert cell("1", **{"A=B": "c"}).error["name"] == "ValueError"
    cell("os.mkdir('/tmp/project')\n"
         "for name in 'json', 'own': open(f'/tmp/project/{name}.py', 'w').write('mark = 5')")
    other = new_context(cell.box, cwd="/tmp/project")
    assert other("import own; own.mark, 'kept' in dir()").text == "(5, False)"


def test_output_of_threads_children_and_forks(cell):
    done = cell("import os, threading\n"
                "t = threading.Thread(target=print, args=['thread']); t.start(); t.join()\n"
                "os.system('echo child; echo bad >&2')\n"
                "if pid := os.fork(): os.waitpid(pid, 0)\n"
                "else: print('fork')\n"
                "pid > 0")
    assert (done.stdout, done.text, len(done.results)) == ("thread\nchild\nfork\n", "True", 1)
    assert "bad\n" in done.stderr


def test_asyncio(cell):
    assert cell("import asyncio\nasync def seven(): return 7\nasyncio.run(seven())").text == "7"
    assert not cell("async def later():\n    await asyncio.sleep(0.05)\n"
                    "    open('/tmp/ran', 'w').close()\n"
                    "task = asyncio.create_task(later()); await asyncio.sleep(0)").error
    assert cell.box.sh("until [ -e /tmp/ran ]; do sleep 0.05; done; echo ran") == "ran\n"


@pytest.mark.parametrize("code", [
    "print(1)\nwhile True: pass",
    "import asyncio\nwhile True: print(1); await asyncio.sleep(0.01)",
    "import subprocess; subprocess.run('echo 1; sleep 999', shell=True)",
])
def test_an_interrupt_ends_the_cell_and_keeps_its_variables(cell, code):
    cell("import asyncio, signal; kept = 5; signal.signal(signal.SIGINT, signal.SIG_IGN)")
    cell.interrupt(code)
    after = cell("await asyncio.sleep(0.05); kept")
    assert (after.text, after.stdout) == ("5", "")


@pytest.mark.parametrize("code", ["!echo 1; sleep 999", "%%bash\necho 1; sleep 999"])
def test_an_interrupt_ends_a_shell_command(ipython, code):
    ipython.interrupt(code)
    assert ipython("6 * 7").text == "42"


def test_without_ipython_a_magic_says_what_is_missing(sandboxes):
    with sandboxes.open("plain") as box:
        assert "need IPython, which the image lacks" in Notebook(box)("x = !ls").error["value"]


def test_a_users_first_package_needs_no_restart(sandboxes):
    with sandboxes.open("debian", PATH="/usr/bin", HOME="/tmp") as box:
        assert Notebook(box)("import added").error["name"] == "ModuleNotFoundError"
        box.sh("at=$(python3 -m site --user-site); mkdir -p $at; echo 'n = 3' >$at/added.py")
        assert Notebook(box)("import added; added.n").text == "3"


def test_ipythons_startup_files_run(sandboxes):
    with sandboxes.open("debian", IPYTHONDIR="/tmp/ipython") as box:
        box.sh("at=$IPYTHONDIR/profile_default/startup; mkdir -p $at; echo 'n = 3' >$at/0.py")
        assert Notebook(box)("n").text == "3"
