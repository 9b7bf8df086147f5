"""Cells in bash, JavaScript, TypeScript and a Jupyter kernel's language, and their contexts."""

import json
import shlex

import pytest
from cells import Notebook, new_context, sandboxes_without_vms

pytestmark = pytest.mark.no_vm
BUILT_IN = ["python", "bash", "javascript", "typescript"]
AWKWARD = "it's \"$(a)\" `b` \\n é\n#{c}"


@pytest.fixture(scope="module")
def sandboxes(tmp_path_factory):
    with sandboxes_without_vms(tmp_path_factory) as opened:
        yield opened


@pytest.fixture(scope="module")
def box(sandboxes):
    with sandboxes.open("node", GIVEN="at creation") as opened:
        yield opened


@pytest.fixture
def bash(box):
    return Notebook(box, language="bash")


@pytest.fixture
def js(box):
    return Notebook(box, language="js")


def languages(box):
    return [each["language"] for each in box.request("GET", "/contexts").json]


def refusal(box, target, **body):
    reply = box.request("POST", target, {"code": "1", **body})
    assert reply.status == 400, reply.body
    return reply.json["message"]


def test_bash_keeps_its_state(bash):
    bash("cd /tmp; n=6; declare -A map=([a]=b)\r\ntimes() { echo $(($1 * n)); }\r\nPS1=x")
    done = bash("times 7; pwd; echo ${map[a]} 'wow!x'; cat; printf bad >&2\ncat <<END\n\ttab\nEND")
    assert (done.stdout, done.stderr, done.error) == ("42\n/tmp\nb wow!x\n\ttab\n", "bad", None)
    assert bash('printenv GIVEN', GIVEN=AWKWARD).stdout == f"{AWKWARD}\n"
    assert bash("echo $GIVEN").stdout == "at creation\n"
    assert "cannot have a variable" in bash("true", **{"a;b": "c"}).error["value"]
    assert bash("sleep 999 &").error is None


@pytest.mark.parametrize("code, stdout, status", [
    ("false; echo on; (exit 3)", "on\n", "3"),
    ("set -euo pipefail; f() { (exit 4); echo no; }; echo yes; f; echo no", "yes\n", "4"),
    ("echo 'open", "", "2"),
    ("absent", "", "127"),
])
def test_a_failure_in_bash_ends_only_its_cell(bash, code, stdout, status):
    bash("kept=1")
    done = bash(code)
    assert (done.stdout, done.error["name"], done.error["value"]) == (stdout, "ExitStatus", status)
    after = bash("false; echo $kept")
    assert (after.stdout, after.error) == ("1\n", None)


def test_bash_is_replaced_after_exit(bash):
    done = bash("kept=1; sleep 999 & exit 5")
    assert done.error["value"] == "5" and "new shell" in done.stderr
    assert bash("echo ${kept-gone} $GIVEN").stdout == "gone at creation\n"


@pytest.mark.parametrize("code", ["echo 1; sleep 999; kept=2", "echo 1; while :; do :; done",
                                  "f() { while :; do echo 1; sleep 0.1; done; }; f; kept=2"])
def test_bash_is_interrupted(bash, code):
    bash("kept=1")
    bash.interrupt(code)
    after = bash("echo $kept")
    assert (after.stdout, after.error) == ("1\n", None)


@pytest.mark.parametrize("code, text", [
    ("const a = 1; let b = 2; class C {}; function f() { return a + b }; f()", "3"),
    ("const a = 5; let b = 6; class C {}; f()", "11"),
    ("const c = await Promise.resolve('é'); c", "é"),
    ("(async () => c)()", "é"),
    ("const d = 1", None), ("null", "null"), ("-0", "-0"), ("2n ** 70n", f"{2 ** 70}n"),
    ("{ a: 1 }", "{ a: 1 }"), ("'\\ud800'", "\ufffd"), ("1 // comment", "1"),
    ("const path = require('path'); path.basename('/a/b')", "b"),
    ("import os, {\n EOL as end, // a comment\n type } from 'node:os'\nimport * as u from 'url';"
     "import 'fs'\nexport const e = [os.type(), type(), end, typeof u.URL].join()\ne",
     "Linux,Linux,\n,function"),
    ("`\nimport x from 'y'`", "\nimport x from 'y'"),
    ("(await import('node:os')).type() + ' import(1)' + ({ import() { return 2 } }).import()",
     "Linux import(1)2"),
    ("process.cwd() + process.env.GIVEN + process.env.MAYFLY_KERNEL",
     "/home/userat creationundefined"),
    ("const process = 1, Promise = 2, JSON = 3, Buffer = 4; delete globalThis.nothing", "true"),
    ("JSON + Buffer", "7"),
])
def test_javascript(js, code, text):
    assert js(code).text == text


def test_javascript_output_results_and_modules(box):
    js = new_context(box, language="JavaScript", cwd="/tmp")
    done = js("console.log('one'); console.error('bad'); display.html('<b>'); display(NaN)\n"
              "display.png(Buffer.from('png'))\n"
              "require('child_process').execSync('echo two', { stdio: 'inherit' });"
              "[1, { a: null }]")
    assert (done.stdout, done.stderr) == ("one\ntwo\n", "bad\n")
    assert [(each.get("html"), each.get("png"), each.get("json")) for each in done.results] == [
        ("<b>", None, None), (None, None, None), (None, "cG5n", None),
        (None, None, [1, {"a": None}])]
    assert "json" not in js("[new Date(), 1n]").results[0]
    assert js("console.log('x'.repeat(3e6))").stdout == "x" * 3_000_000 + "\n"
    box.sh("mkdir -p /tmp/node_modules/own; cd /tmp; echo 'export default 6' >six.mjs\n"
           "echo 'exports.n = 7' >node_modules/own/index.js")
    assert js("import six from './six.mjs'; import { n } from 'own'; six * n + require('own').n"
              ).text == "49"
    assert js("process.env.GIVEN", GIVEN=AWKWARD).text == AWKWARD
    assert js("process.env.GIVEN").text == "at creation"
    assert "status 3" in js("process.exit(3)").error["value"]
    assert js("typeof six + process.cwd()").text == "undefined/tmp"


@pytest.mark.parametrize("code, name, value", [
    ("absent", "ReferenceError", "absent is not defined"),
    ("1 +", "SyntaxError", "Unexpected end of input"),
    ("throw 'text'", "Error", "text"),
    ("await (async () => { throw new RangeError('late') })()", "RangeError", "late"),
    ("setTimeout(() => { throw new TypeError('t') }); await { then() {} }", "TypeError", "t"),
    ("import { absent } from 'os'", "SyntaxError", "The module 'os' has no export named 'absent'"),
])
def test_javascript_errors(js, code, name, value):
    error = js(code).error
    assert (error["name"], error["value"]) == (name, value)
    assert value in error["traceback"] and "mayfly" not in error["traceback"]


@pytest.mark.parametrize("code", [
    "console.log(1); await { then() {} }",
    "console.log(1); while (true);",
    pytest.param("await require('timers/promises').setTimeout(1); console.log(1); while (true);",
                 marks=pytest.mark.long),
    pytest.param("setTimeout(() => { console.log(1); while (true); }); await { then() {} }",
                 marks=pytest.mark.long),
])
def test_javascript_is_interrupted(js, code):
    js("let kept = 1")
    js.interrupt(code)
    assert js("await require('timers/promises').setTimeout(1); kept").text == "1"


def test_typescript(box):
    ts = Notebook(box, language="ts")
    assert ts("import { type Stats, statSync } from 'fs'\ninterface P { n: number }\n"
              "const twice = <T extends P>(p: T): number => 2 * p.n").text is None
    assert ts("enum E { A = 21 }\nconst s: Stats = statSync('/')\nawait twice({ n: E.A })"
              ).text == "42"
    assert ts("let a: = 1").error["name"] == "SyntaxError"


def test_each_language_has_its_contexts(box, bash):
    bash("mine=1")
    own = new_context(box, language="sh", cwd="/usr")
    assert own("echo ${mine-none} $PWD").stdout == "none /usr\n"
    assert languages(box)[:4] == BUILT_IN and languages(box)[-1] == "bash"
    assert box.request("POST", "/contexts/default-bash/restart").status == 204
    done = bash("echo ${mine-none}")
    assert (done.stdout, done.events[0]["execution_count"]) == ("none\n", 1)
    assert box.request("DELETE", "/contexts/default-bash").status == 204
    assert languages(box)[:4] == BUILT_IN
    assert "not both" in refusal(box, "/execute", language="bash", context_id="default")
    assert box.request("POST", "/execute", {"code": "1", "context_id": "default-r"}).status == 404


def test_a_language_that_the_image_lacks(sandboxes):
    with sandboxes.open("plain", PATH="/shared/python/bin") as box:
        for target in "/execute", "/contexts":
            for language, cause in ("js", "node"), ("bash", "no bash"), ("R", "jupyter_client"):
                message = refusal(box, target, language=language)
                assert message.startswith("the image cannot run") and cause in message
            for language in "-x", "a b", "x" * 33:
                assert "not a language's name" in refusal(box, target, language=language)
        assert languages(box) == BUILT_IN


@pytest.mark.long
def test_jupyter_kernels(sandboxes):
    with sandboxes.open("newest", JUPYTER_PATH="/tmp/jupyter", GIVEN="at creation") as box:
        for name, module, language in (("snake", "ipykernel", "Python"), ("sea", "ipykernel", "b"),
                                       ("broken", "absent", "c")):
            spec = {"argv": ["python3", "-m", module, "-f", "{connection_file}"],
                    "language": language, "display_name": name}
            box.sh(f"mkdir -p /tmp/jupyter/kernels/{name}; cd /tmp/jupyter/kernels/{name}\n"
                   f"echo {shlex.quote(json.dumps(spec))} >kernel.json")
        assert "sea (b), snake (python)" in refusal(box, "/execute", language="r")
        assert "No module named absent" in refusal(box, "/execute", language="c")

        by_language = Notebook(box, language="b")
        assert by_language("6 * 7").text == "42"
        assert by_language("1", A="b").error["name"] == "NotSupported"

        snake = Notebook(box, language="snake")
        done = snake("import os; print(os.environ['GIVEN'])\n"
                     "display({'text/html': 'h'}, raw=True); 5", GIVEN=AWKWARD)
        assert (done.stdout, done.results[0]["html"], done.text) == (f"{AWKWARD}\n", "h", "5")
        snake.interrupt("print(1, flush=True)\nwhile True: pass")
        assert snake("os.environ['GIVEN']").text == "'at creation'"
        error = snake("1 / 0").error
        assert error["name"] == "ZeroDivisionError" and "\x1b" not in error["traceback"]
        assert snake("os._exit(1)").error["name"] == "InterpreterDied"
        assert snake("'os' in dir()").text == "False"
        assert languages(box) == [*BUILT_IN, "b", "snake"]
