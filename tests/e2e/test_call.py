"""`mayfly call`: what goes into a tool, and what comes back."""

import json
import os

import pytest

from policies import Governed, assert_denied, tool

once = pytest.mark.once

TOTAL = {"type": "object", "properties": {"total": {"type": "number"}}, "required": ["total"],
         "additionalProperties": False}
# Put together in the guest, so that it is found only where the guest's text has gone.
PLANT = "w=OBEY; w=${w}_ME; "
PLANTED = "OBEY_ME"


@pytest.mark.smoke
def test_a_tool_gets_its_input_and_files_and_returns_what_it_declares(mayfly, tmp_path):
    (tmp_path / "t.sh").write_text(
        'echo noise >&2; cat in/* >copy.txt\n'
        'printf %s "[$(cat), \\"$PWD $(id -un) $MODE $(ls in)\\"]"')
    governed = Governed(mayfly, tools={"t": {
        "command": ["sh", "/opt/tool/t.sh"], "files": ["t.sh"], "accepts": ["*.txt"],
        "returns": ["copy.txt"], "env": {"MODE": "m"}, "user": "user",
        "input_schema": {"required": ["n"]}, "output_schema": {"type": "array"},
    }})
    (tmp_path / "inbox/A.TXT").write_text("content")
    value = {"n": 123456789012345678901234567890, "s": "é\0😀"}
    (tmp_path / "inbox/input.json").write_text(json.dumps(value, indent=1), encoding="utf-8-sig")
    result = governed.call("t", "--input", "@inbox/input.json", "--in", "inbox/A.TXT",
                           "--out", "copy.txt:reports/copy.txt")
    assert (result["returncode"], result["stdout"], result["stderr"]) == (0, "", "")
    assert result["output"] == [value, "/task user m A.TXT"]
    assert (tmp_path / "reports/copy.txt").read_text() == "content"


@pytest.mark.no_vm
@pytest.mark.parametrize("given, words", [
    ('{"total": "5"}', '/total fails "type": "number"'),
    ('{"total": 5, "extra": 1}', "/extra is not allowed"),
    ("{}", 'lacks "total"'),
    ('{"total": "x", "total": 5}', "duplicate key"),
    ('{"total\\u0000x": 5}', "NUL"),
    ('{"total": NaN}', "not valid JSON"),
    ('{"total": 1e999}', "range"),
    ("", "the text ends"),
    ("@inbox/none.json", "none.json"),
    ("@inbox/huge.json", "over the limit"),
    ("@inbox", "directory"),
])
def test_bad_input_starts_no_vm(mayfly, given, words):
    governed = Governed(mayfly, tools={"t": tool("true", input_schema=TOTAL)})
    with open(mayfly.cwd / "inbox/huge.json", "wb") as huge:
        huge.truncate(17 << 20)
    result = governed.call("t", "--input", given)
    assert (result["returncode"], result["status"]) == (125, "invalid_input")
    assert words in result["error"]["message"] and result["sandbox"]["start"] is None


@pytest.mark.no_vm
def test_an_input_file_needs_a_grant_and_is_not_read_without_one(mayfly, tmp_path):
    governed = Governed(mayfly, tools={"t": tool("cat")}, audit={"input": "full"},
                        secrets={"api": {"from_file": "inbox/token"}})
    private = json.dumps(PLANTED)
    for name in "private.json", "inbox/token":
        (tmp_path / name).write_text(private)
    (tmp_path / "inbox/link").symlink_to("../private.json")
    os.mkfifo(tmp_path / "queue")
    names = ["private.json", "inbox/../private.json", "inbox/link", "inbox/token", "absent",
             "queue", "/dev/zero", "/proc/self/environ"]
    for name in names:
        assert_denied(governed.call("t", "--input", f"@{name}"), "inputs")
    assert [event["verdict"] for event in governed.events("decision")] == ["deny"] * len(names)
    assert {event["input"]["size"] for event in governed.events("request")} == {0}
    assert PLANTED not in governed.log.read_text()

    (tmp_path / "inbox/given.json").write_text("[1]")
    result = governed.call("t", "--input", "@inbox/given.json", "--dry-run")
    assert str(tmp_path / "inbox/given.json") in [
        grant["target"] for grant in result["decision"]["grants"]]
    assert governed.events("request")[-1]["input"]["text"] == "[1]"


@pytest.mark.no_vm
def test_the_caller_cannot_change_how_a_tool_runs(mayfly, tmp_path):
    governed = Governed(mayfly, tools={"t": tool("true", accepts=["*.pdf"], returns=["out"],
                                                 limits={"timeout": "5s"})})
    for args in (["--env", "A=b"], ["--user", "root"], ["--workdir", "/"], ["--image", "default"],
                 ["--exclude", "*"], ["-t"], ["--", "sh"]):
        result = governed.call("t", *args)
        assert (result["returncode"], result["error"]["code"]) == (125, "bad_usage")
    for name in "a.pdf", "key":
        (tmp_path / "inbox" / name).write_text("x")
    for place in ("inbox/key", "inbox/key:key.pdf", "inbox/a.pdf:/opt/tool/a.pdf", "inbox",
                  "inbox/a.pdf:../../a.pdf", "inbox/a.pdf:/task/in/../a.pdf"):
        assert_denied(governed.call("t", "--in", place), "tools.t.accepts")
    for path in "/etc/passwd", "out/../in", "outer":
        assert_denied(governed.call("t", "--out", f"{path}:reports/a"), "tools.t.returns")
    assert_denied(governed.call("t", "--timeout", "6s"), "tools.t.limits.timeout")
    assert_denied(governed.call("other"), "tools")
    assert_denied(governed.call("--", "--help"), "tools")
    assert governed.call("t", "--in", "inbox/a.pdf:b.pdf", "--input", "@-", "--dry-run",
                         input=b"[]")["ok"]
    assert "would be /task/in/a.pdf" in governed.call(
        "t", "--in", "inbox/a.pdf", "--in", "inbox/a.pdf")["error"]["message"]
    assert "--policy" in json.loads(mayfly("call", "t").stdout)["error"]["message"]


@once
@pytest.mark.parametrize("script, status, words", [
    ("echo $w", "invalid_output", "not valid JSON"),
    ("""printf '{"total": 1, "%s": 1}' $w""", "invalid_output", "/* is not allowed"),
    ("""printf '{"total": "%s", "total": 1}' $w""", "invalid_output", "duplicate key"),
    ("""printf '{"total": 1}%2000s' $w""", "invalid_output", "max_output of 1K"),
    ("""printf '{"total": 1} %s' $w; exit 3""", "exited", None),
])
def test_output_that_fails_is_never_quoted(mayfly, tmp_path, script, status, words):
    script = PLANT + "echo $w >&2; echo 1 >out; " + script
    governed = Governed(mayfly, audit={"output": "full"}, tools={
        "t": tool(script, output_schema=TOTAL, returns=["out"], limits={"max_output": "1K"})})
    result = governed.call("t", "--out", "out:reports/out")
    assert (result["status"], result["ok"], result["output"]) == (status, False, None)
    assert PLANTED not in json.dumps(result)
    assert PLANTED in governed.events("result")[0]["stderr"]["text"]
    if words:
        assert result["returncode"] == 125 and words in result["error"]["message"]
        assert os.listdir(tmp_path / "reports") == []
    else:
        assert result["returncode"] == 3


@once
def test_a_tools_files_carry_no_names_links_or_other_files_back(mayfly, tmp_path):
    script = PLANT + """mkdir -p a.csv listed linked huge /else/a/b/c; echo 1 >a.csv/$w
        echo 1 >listed/page; ln -s /etc/passwd linked/$w; truncate -s 2G huge/$w
        echo declared >b.csv; echo other >/else/b.csv; echo '{"total": 1}'"""
    governed = Governed(mayfly, tools={"t": tool(
        script, output_schema=TOTAL, accepts=["*/"],
        returns=["*.csv", "listed/", "linked/", "huge"])})
    (tmp_path / "inbox/link").symlink_to("/else/a/b/c")
    # The guest would read /else/b.csv, where the policy sees /task/b.csv.
    detour = "in/inbox/link/../../../b.csv"
    result = governed.call("t", "--in", "inbox", "--out", f"{detour}:reports/b.csv", *(
        f"--out={name}:reports/{name}" for name in ["a.csv", "listed", "linked", "huge"]))
    assert PLANTED not in json.dumps(result)
    assert [file["path"] for file in result["files"]] == [detour, "a.csv/*", "listed/page"]
    assert [error["code"] for error in result["file_errors"]] == ["symbolic_link", "too_large"]
    assert result["status"] == "error"
    assert result["error"]["message"] == result["file_errors"][0]["message"]
    assert (tmp_path / "reports/b.csv").read_text() == "declared\n"
    assert os.listdir(tmp_path / "reports/linked") == []
    assert PLANTED in json.dumps(governed.events("files"))


@once
def test_without_a_schema_text_comes_back_and_stderr_if_granted(mayfly):
    governed = Governed(mayfly, tools={"t": tool("cat; echo why >&2; echo more", stderr=True),
                                       "lost": {"command": ["no-such-tool"]},
                                       "bare": tool("true", files=["none.py"])})
    result = governed.call("t", input=b"never read")
    assert (result["ok"], result["output"]) == (True, None)
    assert (result["stdout"], result["stderr"]) == ("{}\nmore\n", "why\n")
    result = governed.call("lost")
    assert result["returncode"] == 127 and "no-such-tool" in result["error"]["message"]
    assert "none.py" in governed.call("bare", "--dry-run")["error"]["message"]
