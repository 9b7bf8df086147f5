"""What MCP publishes of a policy: names, schemas and descriptions that every client takes."""

import json
import re

import pytest
from mcp_clients import STATELESS, assert_error, connect, text
from policies import Governed, tool
from test_mcp_wire import exchange, hello, request

pytestmark = pytest.mark.no_vm

TEXT, NUMBER = {"type": "string"}, {"type": "number"}
# A schema, a value that passes it, and one that does not. Most trip some client as they are.
CASES = {
    "escape": ({**TEXT, "pattern": r"^\d{3}\-\d{4}$"}, "555-1234", "555"),
    "brace": ({**TEXT, "pattern": r"^{a}]$"}, "{a}]", "a"),
    "range": ({**TEXT, "pattern": r"^[\w-.]+$"}, "a-b.c", "a b"),
    "letters": ({**TEXT, "pattern": r"^\p{L}+$"}, "été", "3"),
    "named": ({**TEXT, "pattern": r"^(?<x>a)\k<x>$"}, "aa", "ab"),
    "ascii": ({**TEXT, "pattern": r"^[^\d]\W$"}, "٣é", "3é"),
    "plain": ({**TEXT, "pattern": r"^[A-Z\-]{2,}\.\d+$"}, "A-B.12", "a"),
    "time": ({**TEXT, "format": "date-time"}, "2026-01-31 09:30:00", "today"),
    "cents": ({**NUMBER, "multipleOf": 0.01}, 19.99, 19.999),
    "large": ({"type": "integer", "exclusiveMinimum": 2 ** 53}, 2 ** 53 + 1, 2 ** 53),
    "unique": ({"type": "array", "uniqueItems": True}, [2 ** 53, 2 ** 53 + 1], [1, 1]),
    "tuple": ({"type": "array", "prefixItems": [TEXT], "items": NUMBER}, ["a", 1], [1]),
    "pair": ({"type": "array", "prefixItems": [TEXT, NUMBER], "items": False}, ["a", 1],
             ["a", 1, 1]),
    "none": ({"type": "array", "contains": TEXT, "minContains": 0, "maxContains": 1}, [1],
             ["a", "b"]),
    "either": ({"oneOf": [{**TEXT, "format": "date"}, {**TEXT, "format": "email"}]}, "a@b.test",
               "x"),
    "negated": ({"not": {"type": "array", "prefixItems": [TEXT]}}, [1], ["a"]),
    "branch": ({"if": {"multipleOf": 0.1}, "else": False}, 0.3, 0.35),
    "keys": ({"type": "object", "patternProperties": {r"^x\-": NUMBER},
              "additionalProperties": False}, {"x-a": 1}, {"y": 1}),
    "inherited": ({"type": "object", "properties": {"constructor": TEXT}}, {}, {"constructor": 1}),
    "twice": ({"type": "object", "required": ["a", "a"]}, {"a": 1}, {}),
    "empty": ({"anyOf": [{"enum": []}, TEXT]}, "a", 1),
    "anchored": ({"$anchor": "word", **TEXT}, "a", 1),
    "by_anchor": ({"$ref": "#word"}, "a", 1),
    "into_dropped": ({"$ref": "#/properties/tuple/prefixItems/0"}, "a", 1),
    "odd_name": ({"$ref": "#/definitions/a%20b~1c"}, 1, "a"),
}
HARD = {"$schema": "http://json-schema.org/draft-07/schema#", "$id": "https://tools.example/one",
        "type": "object", "properties": {name: case[0] for name, case in CASES.items()},
        "definitions": {"a b/c": NUMBER}}
GOOD = {name: case[1] for name, case in CASES.items()}
PAYMENT = {"type": "object", "properties": {"sum": NUMBER}, "oneOf": [
    {"properties": {"by": {"const": "card"}, "card": TEXT}, "required": ["card"]},
    {"$ref": "#/$defs/bank"}], "$defs": {"bank": {
        "properties": {"by": {"const": "bank"}, "iban": TEXT}, "required": ["iban"]}}}
TOOLS = {
    "echo": tool("cat", input_schema=HARD, output_schema=HARD),
    "good": {"command": ["printf", "%s", json.dumps(GOOD)], "output_schema": HARD},
    "emit": tool("cat", output_schema=HARD),
    # Ajv would check this with the first schema of that id.
    "other": tool("cat", output_schema={"$id": HARD["$id"], "type": "object",
                                        "properties": {"cents": TEXT}}),
    "bank.pay": tool("cat", input_schema=PAYMENT),
    "bare": tool("cat", input_schema={"type": "object", "not": {"required": ["x"]}}),
    "spaced": tool("cat", input_schema={"type": "object", "properties": {"a b": TEXT},
                                        "additionalProperties": False}),
    **{name: tool(f"printf {name}") for name in ["a.b", "a_b", "read.file", "x." * 31 + "x",
                                                 "x_" * 30 + "x.x"]},
}


def listed(governed):
    _, answer = exchange(governed, hello(), request(1, "tools/list"))
    return {each["name"]: each for each in answer["result"]["tools"]}


def parts_of(schema):
    yield schema
    for key in "properties", "$defs":
        for part in schema.get(key, {}).values():
            yield from parts_of(part)
    for part in [*schema.get("anyOf", []), *schema.get("allOf", []), schema.get("items")]:
        if part is not None:
            yield from parts_of(part)


@pytest.mark.parametrize("kind", ["typescript-1", *(pytest.param(kind, marks=pytest.mark.long)
                                                    for kind in STATELESS)])
def test_clients_take_every_result_that_the_policy_does(vmless_mayfly, kind):
    with connect(Governed(vmless_mayfly, tools=TOOLS), kind=kind) as client:
        assert len(client.answer(client.send("list"))["tools"]) == len(TOOLS)
        result = client.call("good")
        assert "error" not in result and json.loads(text(result)) == GOOD
        assert client.call("other", cents="a")["structuredContent"] == {"cents": "a"}


def test_the_whole_schema_is_still_enforced(vmless_mayfly):
    with connect(Governed(vmless_mayfly, tools=TOOLS)) as client:
        for name, (_, _, bad) in CASES.items():
            assert_error(client.call("echo", **{name: bad}), "invalid_input")
        for name in "escape", "time", "cents", "tuple", "either":
            assert_error(client.call("emit", **{name: CASES[name][2]}), "invalid_output")
        assert client.call("bank_pay", iban="x")["structuredContent"] == {"iban": "x"}
        assert_error(client.call("bank_pay", iban="x", card="y"), "invalid_input")
        assert_error(client.call("bare", x=1), "invalid_input")
        assert_error(client.call("spaced", c=1), "invalid_input")


def test_the_list_keeps_the_rules_of_the_models_apis(mayfly):
    tools = listed(Governed(mayfly, tools=TOOLS, commands=["*"], sessions={}))
    assert len(tools) == len(TOOLS) + 8
    for name, each in tools.items():
        schema = each["inputSchema"]
        assert re.fullmatch("[A-Za-z0-9_-]{1,64}", name) and schema["type"] == "object"
        assert not {"oneOf", "anyOf", "allOf", "not", "enum", "const", "if", "$ref"} & set(schema)
        assert all(re.fullmatch("[A-Za-z0-9_.-]{1,64}", key) for key in schema["properties"])
        for part in parts_of(schema):
            assert {"object": "properties", "array": "items"}.get(part.get("type")) in {*part, None}
            re.compile(part.get("pattern", ""))

    assert tools["spaced"]["inputSchema"]["additionalProperties"] is True
    payment = tools["bank_pay"]["inputSchema"]
    assert payment["properties"] == {"sum": NUMBER, "card": TEXT, "iban": TEXT,
                                     "by": {"anyOf": [{"const": "card"}, {"const": "bank"}]}}
    assert json.loads(payment["description"].partition(": ")[2]) == {"oneOf": PAYMENT["oneOf"]}
    output = tools["echo"]["outputSchema"]["properties"]
    assert output["plain"] == CASES["plain"][0]
    assert output["cents"] == {**NUMBER, "description": 'Must also match: {"multipleOf":0.01}'}
    assert tools["echo"]["inputSchema"]["properties"]["time"] == CASES["time"][0]


def test_a_tool_with_a_dot_is_called_by_either_name(vmless_mayfly):
    governed = Governed(vmless_mayfly, tools=TOOLS, sessions={})
    renamed = {each["title"]: name for name, each in listed(governed).items()
               if "title" in each and each["title"] != "bank.pay"}
    assert len(renamed) == 4
    with connect(governed) as client:
        for own, name in [*renamed.items(), ("a_b", "a_b"), ("a.b", "a.b")]:
            assert text(client.call(name)) == own == governed.events("request")[-1]["tool"]


def test_descriptions_name_hosts_and_limits_but_no_secret(mayfly):
    governed = Governed(
        mayfly, commands=["sh"], sessions={"lifetime": "2h"},
        limits={"memory": "2G", "timeout": "30s"},
        secrets={"vault-pass": {"from_env": "HIDDEN_NAME"}},
        egress=[{"host": "*.pypi.test"}, {"host": "db.test", "port": 5432, "guest_port": 6543},
                {"host": "hooks.test", "methods": ["GET", "POST"], "paths": ["/T0/hidden-path"],
                 "secret": "vault-pass"}],
        tools={"closed": tool("true", limits={"memory": "1G", "cpu_time": "5s"}),
               "post": tool("true", egress=[{"host": "hooks.test", "methods": ["POST"]}])})
    governed.env["HIDDEN_NAME"] = "hidden-value"
    tools = listed(governed)
    for name in "shell", "run_code", "run_command":
        assert ("only these hosts: *.pypi.test, db.test:5432 (at localhost:6543), hooks.test (GET "
                "POST) (some paths). Limits: time 30s, memory 512M") in tools[name]["description"]
    assert "expires 2h after" in tools["shell"]["description"]
    assert "hosts: hooks.test (POST) (some paths)." in tools["post"]["description"]
    assert tools["closed"]["description"].endswith(
        "It has no network. Limits: time 30s, memory 1G, disk 1G, CPUs 1, CPU time 5s.")
    assert not re.search("hidden|vault", json.dumps(tools), re.IGNORECASE)
